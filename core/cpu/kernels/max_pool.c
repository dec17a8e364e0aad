// MaxPool and its gradient. The lanes are channels, and each pixel of a result has one writer.
#include "core/cpu/kernels/kernels.h"
#include "core/cpu/kernels/walk.h"

typedef struct pool_job {
    ow_walk walk;
    float *winners; // The bits of i32, laid out as y is.
} pool_job;

static void find_maxima(const pool_job *job, const ow_tap_list *list, int64_t pixel) {
    const int64_t channels = job->walk.channels;
    const float *x = ow_block_floats(job->walk.source);
    float *y = ow_block_floats(job->walk.target);
    OW_EACH_VECTOR(at, channels) {
        ow_vf best = ow_vf_splat(-INFINITY);
        ow_vi winner = (ow_vi){0} + (int32_t)(list->count ? list->taps[0].number : 0);
        for (const ow_tap *tap = list->taps; tap < list->taps + list->count; tap++) {
            ow_vf next =
                ow_vf_load_n(x + (list->origin + tap->offset) * channels + at, channels - at);
            ow_vi stays = (next <= best) | ow_vf_is_nan(best);
            best = ow_vf_select(stays, best, next);
            winner = (stays & winner) | (~stays & (int32_t)tap->number);
        }
        ow_vf_store_n(y + pixel * channels + at, channels - at, best);
        ow_vf_store_n(job->winners + pixel * channels + at, channels - at, (ow_vf)winner);
    }
}

static void collect_gradients(const pool_job *job, const ow_tap_list *list, int64_t pixel) {
    const int64_t channels = job->walk.channels;
    const float *dy = ow_block_floats(job->walk.source);
    float *dx = ow_block_floats(job->walk.target);
    OW_EACH_VECTOR(at, channels) {
        ow_vf sum = {0};
        for (const ow_tap *tap = list->taps; tap < list->taps + list->count; tap++) {
            int64_t from = (list->origin + tap->offset) * channels + at;
            ow_vi winner = (ow_vi)ow_vf_load_n(job->winners + from, channels - at);
            sum +=
                ow_vf_keep(winner == (int32_t)tap->number, ow_vf_load_n(dy + from, channels - at));
        }
        ow_vf_store_n(dx + pixel * channels + at, channels - at, sum);
    }
}

OW_INLINE void each_pixel(pool_job job, ow_range pixels, ow_tap *room,
                          void (*work)(const pool_job *, const ow_tap_list *, int64_t)) {
    ow_tap_list list = {.taps = room};
    ow_cursor cursor = ow_cursor_at(&job.walk, pixels.first);
    for (int64_t i = pixels.first; i < pixels.end; i++, ow_advance(&job.walk, &cursor)) {
        ow_list_taps(&job.walk, &cursor, &list);
        work(&job, &list, ow_target_pixel(&job.walk, &cursor));
    }
}

static void forwards(const void *job, ow_range pixels, void *workspace) {
    each_pixel(*(const pool_job *)job, pixels, workspace, find_maxima);
}

static void backwards(const void *job, ow_range pixels, void *workspace) {
    each_pixel(*(const pool_job *)job, pixels, workspace, collect_gradients);
}

static void run(const ow_task *task, ow_pool *pool) {
    const ow_geometry g = ow_geometry_of(task);
    bool is_forwards = task->op == OW_OP_MaxPool;
    for (int64_t i = 0; i < ow_walk_count(task, &g); i++) {
        pool_job job = {ow_walk_of(task, &g, i),
                        (is_forwards ? task->outputs : task->inputs)[1].data};
        ow_pool_split(pool, job.walk.pixels, (job.walk.taps + 1) * g.channels,
                      is_forwards ? forwards : backwards, &job);
    }
}

static size_t workspace_bytes(const ow_task *task) {
    return (size_t)ow_geometry_of(task).taps * sizeof(ow_tap);
}

const ow_kernel OW_ISA(ow_max_pool) = {run, NULL, workspace_bytes};
