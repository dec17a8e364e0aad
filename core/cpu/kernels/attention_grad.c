// With the weights p computed again from the statistics, and w = Dropout(p):
//   ds = scale p (Dropout(dy v') - sum(dy y))     dq = ds k     dk = ds' q     dv = w' dy
// An item owns the gradients of one group of heads. If groups are too few for the threads, items
// own dq for some strips, or dk and dv for some keys, and each computes the ds that it needs. Every
// sum still adds the same terms in the same order.
#include "core/cpu/kernels/scores.h"

enum { DQ, DK, DV };

typedef struct grad_job {
    ow_attention attention;
    int64_t parts; // Of a group's strips, and of its keys. 0 if one item does all.
} grad_job;

// What an item owns. It has dq if it has no keys, or if it is the only one.
typedef struct share {
    int64_t batch, group;
    ow_range strips, keys;
    bool has_dq;
} share;

typedef struct buffers {
    float *keys_across, *values_across, *keys, *dk, *dv; // Of the group,
    float *queries, *dy, *dq, *weights, *ds;             // and of a strip.
} buffers;

static buffers carve_buffers(const ow_attention *a, ow_carver *carver) {
    buffers b;
    b.keys_across = ow_carve(carver, a->d * a->key_stride);
    b.values_across = ow_carve(carver, a->e * a->key_stride);
    b.keys = ow_carve(carver, a->keys * a->d_stride);
    b.dk = ow_carve(carver, a->keys * a->d_stride);
    b.dv = ow_carve(carver, a->keys * a->e_stride);
    b.queries = ow_carve(carver, a->strip_rows * a->d_stride);
    b.dy = ow_carve(carver, a->strip_rows * a->e_stride);
    b.dq = ow_carve(carver, a->strip_rows * a->d_stride);
    b.weights = ow_carve(carver, a->strip_rows * a->key_stride);
    b.ds = ow_carve(carver, a->strip_rows * a->key_stride);
    return b;
}

// Each row's sum(dy y).
static void sum_slopes(const ow_attention *a, const ow_strip *strip, const float *dy, float *dots) {
    ow_block y = ow_head_of(&a->task->inputs[OW_Y], strip->batch, strip->head, strip->query);
    ow_vf lanes[OW_MOST_STRIP_ROWS];
    for (int64_t row = 0; row < strip->rows; row++, dy += a->e_stride) {
        ow_row of_y = {ow_block_from(y, row, 0).data, y.dtype, a->e};
        ow_vf sum = {0};
        OW_EACH_VECTOR(at, of_y.length)
            sum = ow_vf_fma(ow_row_get(of_y, at), ow_vf_load(dy + at), sum);
        lanes[row] = sum;
    }
    ow_vf_fold_each(lanes, strip->rows, dots, ow_vf_add);
}

// Turns the products q k' into w, and dy v' into ds.
static void differentiate_rows(const ow_attention *a, const ow_strip *strip, const buffers *b) {
    const float *statistics = ow_entry_of(&a->task->inputs[OW_STATISTICS], strip, 0);
    float dots[OW_MOST_STRIP_ROWS];
    sum_slopes(a, strip, b->dy, dots);
    for (int64_t row = 0; row < strip->rows; row++, statistics += 2) {
        const ow_query query = ow_query_of(a, strip, row);
        const bool is_zero = statistics[0] == -INFINITY && a->task->attrs.zeroes_empty_rows;
        const float most = is_zero ? 0 : statistics[0], part = is_zero ? 0 : 1 / statistics[1];
        const float boosted = part * a->boost, offset = -part * dots[row];
        float *weights = b->weights + row * a->key_stride, *ds = b->ds + row * a->key_stride;
        OW_EACH_VECTOR(at, query.keys) {
            ow_vf p_times_sum = ow_vf_exp_of_modest(ow_scores_at(&query, weights, at) - most);
            ow_vf w = ow_kept_at(&query, p_times_sum * boosted, at);
            ow_vf_store(weights + at, w);
            ow_vf_store(ds + at,
                        ow_vf_fma(w, ow_vf_load(ds + at), p_times_sum * offset) * query.scale);
        }
    }
}

static void differentiate_strip(const ow_attention *a, const share *mine, const ow_strip *strip,
                                const buffers *b) {
    const ow_view *inputs = a->task->inputs, *outputs = a->task->outputs;
    const ow_view *const by_query[] = {&outputs[DQ], &inputs[OW_Y], &inputs[OW_DY], &inputs[OW_Q]};
    const int64_t rows = strip->rows, key = strip->key, keys = strip->keys;
    const int64_t d = a->d_stride, e = a->e_stride, stride = a->key_stride;
    ow_wishes wishes;
    wishes.count = 0;
    for (int output = DK; output <= DV; output++) {
        ow_block block = ow_head_of(&outputs[output], mine->batch, mine->group, mine->keys.first);
        ow_wish_for_part(&wishes, &block, mine->keys.end - mine->keys.first,
                         ow_row_length(&outputs[output]), a->strips, strip->query / a->strip_rows);
    }
    ow_wish_for_next_strip(a, strip, by_query, OW_COUNT(by_query), &wishes);
    ow_multiply_strip(a, strip, &inputs[OW_Q], b->keys_across, b->queries, b->weights, &wishes);
    ow_multiply_strip(a, strip, &inputs[OW_DY], b->values_across, b->dy, b->ds, &wishes);
    differentiate_rows(a, strip, b);
    if (mine->has_dq) {
        ow_block dq = ow_head_of(&outputs[DQ], strip->batch, strip->head, strip->query);
        ow_multiply(&(ow_product){rows, d, keys, b->ds, stride, 1, b->keys + key * d, d, b->dq, d,
                                  .wishes = &wishes});
        ow_store_block(b->dq, d, rows, a->d, &dq);
    }
    if (mine->keys.end > mine->keys.first) {
        ow_multiply(&(ow_product){keys, d, rows, b->ds, 1, stride, b->queries, d, b->dk + key * d,
                                  d, .adds = true, &wishes});
        ow_multiply(&(ow_product){keys, e, rows, b->weights, 1, stride, b->dy, e, b->dv + key * e,
                                  e, .adds = true, &wishes});
    }
}

static share share_of(const grad_job *job, int64_t item) {
    const ow_attention *a = &job->attention;
    int64_t each = ow_max_i64(2 * job->parts, 1), part = item % each;
    int64_t strips = a->heads / a->groups * a->strips;
    share mine = {
        item / each / a->groups, item / each % a->groups, {0, strips}, {0, a->keys}, true};
    if (part < job->parts) {
        mine.strips = ow_part(strips, job->parts, part);
        mine.keys.end = 0;
    } else if (job->parts > 0) {
        ow_range vectors = ow_part(ow_ceil_div(a->keys, OW_LANES), job->parts, part - job->parts);
        mine.keys = (ow_range){ow_min_i64(vectors.first * OW_LANES, a->keys),
                               ow_min_i64(vectors.end * OW_LANES, a->keys)};
        mine.has_dq = false;
    }
    return mine;
}

static void pack_group(const ow_attention *a, const share *mine, const buffers *b) {
    int64_t first = mine->has_dq ? 0 : mine->keys.first;
    int64_t count = (mine->has_dq ? a->keys : mine->keys.end) - first;
    ow_block k = ow_head_of(&a->task->inputs[OW_K], mine->batch, mine->group, first);
    ow_block v = ow_head_of(&a->task->inputs[OW_V], mine->batch, mine->group, first);
    ow_load_block(&k, count, a->d, b->keys, a->d_stride);
    k = ow_block_transposed(ow_block_of_floats(b->keys, a->d_stride));
    v = ow_block_transposed(v);
    ow_load_block(&k, a->d, count, b->keys_across + first, a->key_stride);
    ow_load_block(&v, a->e, count, b->values_across + first, a->key_stride);
}

static void differentiate_share(const void *context, int64_t item, void *workspace) {
    const grad_job *job = context;
    const ow_attention *a = &job->attention;
    const buffers b = carve_buffers(a, &(ow_carver){workspace});
    const share mine = share_of(job, item);
    int64_t first = mine.keys.first, count = mine.keys.end - first;
    float *dk = b.dk + first * a->d_stride, *dv = b.dv + first * a->e_stride;
    pack_group(a, &mine, &b);
    memset(dk, 0, (size_t)(count * a->d_stride) * sizeof(float));
    memset(dv, 0, (size_t)(count * a->e_stride) * sizeof(float));
    for (int64_t i = mine.strips.first; i < mine.strips.end; i++) {
        int64_t head = mine.group * (a->heads / a->groups) + i / a->strips;
        ow_strip strip = ow_strip_of(a, mine.batch, head, i % a->strips);
        if (!mine.has_dq) {
            int64_t end = ow_min_i64(strip.key + strip.keys, mine.keys.end);
            strip.key = ow_max_i64(strip.key, first);
            strip.keys = end - strip.key;
        }
        if (mine.has_dq || strip.keys > 0)
            differentiate_strip(a, &mine, &strip, &b);
    }
    ow_block to_dk = ow_head_of(&a->task->outputs[DK], mine.batch, mine.group, first);
    ow_block to_dv = ow_head_of(&a->task->outputs[DV], mine.batch, mine.group, first);
    ow_store_block(dk, a->d_stride, count, a->d, &to_dk);
    ow_store_block(dv, a->e_stride, count, a->e, &to_dv);
}

static void run(const ow_task *task, ow_pool *pool) {
    grad_job job = {ow_attention_of(task)};
    const ow_attention *a = &job.attention;
    int64_t groups = a->batches * a->groups, threads = ow_pool_threads(pool);
    if (2 * groups <= threads)
        job.parts = ow_min_i64(threads / groups, a->strips);
    ow_pool_run(pool, groups * ow_max_i64(2 * job.parts, 1), differentiate_share, &job);
}

static size_t workspace_bytes(const ow_task *task) {
    ow_attention a = ow_attention_of(task);
    ow_carver carver = {0};
    carve_buffers(&a, &carver);
    return (size_t)carver.floats * sizeof(float);
}

const ow_kernel OW_ISA(ow_attention_grad) = {run, NULL, workspace_bytes};
