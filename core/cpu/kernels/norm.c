// Layer and RMS normalisation, and their gradients.
#include "core/cpu/kernels/kernels.h"

enum { LEAST_CHUNK = 16 }; // Rows.

// x - mean, and 0 past the row's end.
OW_INLINE ow_vf centred_at(ow_row x, int64_t at, float mean) {
    return ow_vf_first(ow_row_get(x, at) - mean, x.length - at, 0);
}

static void norm_rows(const void *context, ow_range rows, void *workspace) {
    (void)workspace;
    const ow_task *task = context;
    const float *scale = task->inputs[1].data;
    bool has_bias = task->input_count > 2 && ow_is_present(&task->inputs[2]);
    const float *bias = has_bias ? task->inputs[2].data : NULL;
    float *statistics = task->outputs[1].data;
    for (int64_t row = rows.first; row < rows.end; row++) {
        ow_row x = ow_row_of(&task->inputs[0], row);
        float sum = 0, squares = 0;
        if (task->attrs.is_centred)
            OW_SUM_ROW(sum, at, x.length, ow_row_get(x, at));
        float mean = sum / (float)x.length;
        OW_SUM_ROW(squares, at, x.length, centred_at(x, at, mean) * centred_at(x, at, mean));
        float rstd = 1 / sqrtf(squares / (float)x.length + (float)task->attrs.epsilon);
        statistics[2 * row] = mean;
        statistics[2 * row + 1] = rstd;
        if (!ow_is_present(&task->outputs[0]))
            continue;
        ow_row y = ow_row_of(&task->outputs[0], row);
        OW_EACH_VECTOR(at, x.length) {
            ow_vf shift = bias ? ow_vf_load_n(bias + at, x.length - at) : (ow_vf){0};
            ow_vf normal = (ow_row_get(x, at) - mean) * rstd;
            ow_row_set(y, at, ow_vf_fma(normal, ow_vf_load_n(scale + at, x.length - at), shift));
        }
    }
}

static void norm(const ow_task *task, ow_pool *pool) {
    const int64_t *shape = task->inputs[0].shape;
    ow_pool_split(pool, shape[0], 3 * (shape[1] + OW_LANES), norm_rows, task);
}

// ---- Gradients. Each chunk of rows has its own sums for dscale and dbias, added up at the end.

enum { DX, DSCALE, DBIAS };

static int64_t chunk_count(const ow_task *task) {
    int64_t rows = task->inputs[0].shape[0];
    return ow_ceil_div(rows, ow_max_i64(LEAST_CHUNK, (int64_t)sqrt((double)rows)));
}

static bool wants(const ow_task *task, int output) {
    return output < task->output_count && ow_is_present(&task->outputs[output]);
}

static float *sums_of(const ow_task *task, int output, int64_t chunk) {
    int64_t row = (output - DSCALE) * chunk_count(task) + chunk;
    return (float *)task->scratch + row * task->inputs[0].shape[1];
}

// With n = (x - mean) rstd and g = dy scale:   dx = rstd (g - mean(g) - n mean(g n))
static void norm_grad_row(const ow_task *task, int64_t row, float *dscale, float *dbias) {
    const float *scale = task->inputs[2].data, *statistics = task->inputs[3].data;
    ow_row dy = ow_row_of(&task->inputs[0], row), x = ow_row_of(&task->inputs[1], row);
    float mean = statistics[2 * row], rstd = statistics[2 * row + 1];
    ow_vf sum_g = {0}, sum_gn = {0};
    OW_EACH_VECTOR(at, x.length) {
        int64_t left = x.length - at;
        ow_vf slope = ow_row_get(dy, at), n = (ow_row_get(x, at) - mean) * rstd;
        ow_vf g = slope * ow_vf_load_n(scale + at, left);
        sum_g += g;
        sum_gn = ow_vf_fma(g, n, sum_gn);
        ow_vf_store_n(dscale + at, left, ow_vf_fma(slope, n, ow_vf_load_n(dscale + at, left)));
        ow_vf_store_n(dbias + at, left, slope + ow_vf_load_n(dbias + at, left));
    }
    if (!wants(task, DX))
        return;
    ow_row dx = ow_row_of(&task->outputs[DX], row);
    float mean_g = task->attrs.is_centred ? ow_vf_fold(sum_g, ow_vf_add) / (float)x.length : 0;
    float mean_gn = ow_vf_fold(sum_gn, ow_vf_add) / (float)x.length;
    OW_EACH_VECTOR(at, x.length) {
        ow_vf n = (ow_row_get(x, at) - mean) * rstd;
        ow_vf g = ow_row_get(dy, at) * ow_vf_load_n(scale + at, x.length - at);
        ow_row_set(dx, at, (g - mean_g - n * mean_gn) * rstd);
    }
}

static void norm_grad_chunks(const void *context, ow_range chunks, void *workspace) {
    (void)workspace;
    const ow_task *task = context;
    const int64_t *shape = task->inputs[0].shape;
    for (int64_t chunk = chunks.first; chunk < chunks.end; chunk++) {
        float *dscale = sums_of(task, DSCALE, chunk), *dbias = sums_of(task, DBIAS, chunk);
        memset(dscale, 0, (size_t)shape[1] * sizeof(float));
        memset(dbias, 0, (size_t)shape[1] * sizeof(float));
        ow_range rows = ow_part(shape[0], chunk_count(task), chunk);
        for (int64_t row = rows.first; row < rows.end; row++)
            norm_grad_row(task, row, dscale, dbias);
    }
}

static void norm_grad(const ow_task *task, ow_pool *pool) {
    int64_t chunks = chunk_count(task), columns = task->inputs[0].shape[1];
    ow_pool_split(pool, chunks, 4 * columns * LEAST_CHUNK, norm_grad_chunks, task);
    for (int output = DSCALE; output <= DBIAS; output++)
        if (wants(task, output))
            ow_sum_rows(pool, sums_of(task, output, 0), chunks, columns,
                        task->outputs[output].data);
}

static size_t norm_grad_scratch_bytes(const ow_task *task) {
    return (size_t)(2 * ow_max_i64(chunk_count(task), 1) * task->inputs[0].shape[1]) *
           sizeof(float);
}

const ow_kernel OW_ISA(ow_norm) = {norm};
const ow_kernel OW_ISA(ow_norm_grad) = {norm_grad, norm_grad_scratch_bytes};
