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

// Turns a row of scores into w, and its row of dy v' into ds.
static void differentiate_row(const ow_attention *a, const ow_strip *strip, int64_t row, ow_row y,
                              const buffers *b) {
    const float *statistics = ow_entry_of(&a->task->inputs[OW_STATISTICS], strip, row);
    const float *dy = b->dy + row * a->e_stride, boost = a->boost, scale = a->scale;
    const bool drops = a->drops;
    const bool is_zero = statistics[0] == -INFINITY && a->task->attrs.zeroes_empty_rows;
    const float most = is_zero ? 0 : statistics[0], part = is_zero ? 0 : 1 / statistics[1];
    const uint32_t dropout_key = ow_dropout_key_of(a, strip, row), threshold = a->threshold;
    const int64_t count = strip->keys, first = strip->key;
    float *weights = b->weights + row * a->key_stride, *ds = b->ds + row * a->key_stride, dot = 0;
    OW_SUM_ROW(dot, at, y.length, ow_row_get(y, at) * ow_vf_load(dy + at));
    OW_EACH_VECTOR(at, count) {
        ow_vf p = ow_vf_exp_of_modest(ow_vf_load(weights + at) - most) * part;
        ow_vf w =
            drops ? ow_vf_keep(ow_keeps_keys(dropout_key, first + at, threshold), p * boost) : p;
        ow_vf_store(weights + at, w);
        ow_vf_store(ds + at, ow_vf_fma(w, ow_vf_load(ds + at), p * -dot) * scale);
    }
}

static void differentiate_strip(const ow_attention *a, const share *mine, const ow_strip *strip,
                                const buffers *b) {
    const ow_view *inputs = a->task->inputs;
    const int64_t rows = strip->rows, key = strip->key, keys = strip->keys;
    const int64_t d = a->d_stride, e = a->e_stride, stride = a->key_stride;
    ow_block y = ow_head_of(&inputs[OW_Y], strip->batch, strip->head, strip->query);
    ow_block dy = ow_head_of(&inputs[OW_DY], strip->batch, strip->head, strip->query);
    ow_load_block(&dy, rows, a->e, b->dy, e);
    ow_compute_scores(a, strip, b->keys_across, b->queries, b->weights);
    ow_multiply(&(ow_product){rows, ow_round_up(keys, OW_LANES), a->e, b->dy, e, 1,
                              b->values_across + key, stride, b->ds, stride});
    for (int64_t row = 0; row < rows; row++)
        differentiate_row(a, strip, row, (ow_row){ow_block_from(y, row, 0).data, y.dtype, a->e}, b);
    if (mine->has_dq) {
        ow_block dq = ow_head_of(&a->task->outputs[DQ], strip->batch, strip->head, strip->query);
        ow_multiply(&(ow_product){rows, d, keys, b->ds, stride, 1, b->keys + key * d, d, b->dq, d});
        ow_store_block(b->dq, d, rows, a->d, &dq);
    }
    if (mine->keys.end > mine->keys.first) {
        ow_multiply(&(ow_product){keys, d, rows, b->ds, 1, stride, b->queries, d, b->dk + key * d,
                                  d, .adds = true});
        ow_multiply(&(ow_product){keys, e, rows, b->weights, 1, stride, b->dy, e, b->dv + key * e,
                                  e, .adds = true});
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
