#include "core/cpu/kernels/scores.h"

typedef struct buffers {
    float *keys, *values, *queries, *scores, *shares, *results;
} buffers;

static buffers carve_buffers(const ow_attention *a, ow_carver *carver) {
    buffers b;
    b.keys = ow_carve(carver, a->d * a->key_stride);
    b.values = ow_carve(carver, a->keys * a->e_stride);
    b.queries = ow_carve(carver, a->strip_rows * a->d_stride);
    b.scores = ow_carve(carver, a->strip_rows * a->key_stride);
    b.shares = ow_carve(carver, a->strip_rows);
    b.results = ow_carve(carver, a->strip_rows * a->e_stride);
    return b;
}

// Turns a row of scores into weights that are not yet divided by their sum, and drops some.
// Returns what the row's result is to be multiplied by.
static float weigh_row(const ow_attention *a, const ow_strip *strip, int64_t row, float *scores) {
    const int64_t count = strip->keys, first = strip->key;
    const uint32_t dropout_key = ow_dropout_key_of(a, strip, row), threshold = a->threshold;
    const bool drops = a->drops;
    ow_vf highest = ow_vf_splat(-INFINITY), total = {0};
    OW_EACH_VECTOR(at, count) // A NaN may get lost here, but not in the sum.
        highest = ow_vf_at_least(highest, ow_vf_load(scores + at));
    float most = ow_vf_fold(highest, ow_vf_at_least), shift = most == -INFINITY ? 0 : most;
    OW_EACH_VECTOR(at, count) {
        ow_vf weights = ow_vf_exp_of_modest(ow_vf_load(scores + at) - shift);
        total += weights;
        if (drops)
            weights = ow_vf_keep(ow_keeps_keys(dropout_key, first + at, threshold), weights);
        ow_vf_store(scores + at, weights);
    }
    float sum = ow_vf_fold(total, ow_vf_add);
    float *statistics = ow_entry_of(&a->task->outputs[1], strip, row);
    statistics[0] = most;
    statistics[1] = sum;
    return sum == 0 && (a->task->attrs.zeroes_empty_rows || count == 0) ? 0 : a->boost / sum;
}

static void attend(const ow_attention *a, const ow_strip *strip, const buffers *b) {
    ow_compute_scores(a, strip, b->keys, b->queries, b->scores);
    for (int64_t row = 0; row < strip->rows; row++)
        b->shares[row] = weigh_row(a, strip, row, b->scores + row * a->key_stride);
    ow_multiply(&(ow_product){strip->rows, a->e_stride, strip->keys, b->scores, a->key_stride, 1,
                              b->values + strip->key * a->e_stride, a->e_stride, b->results,
                              a->e_stride});
    ow_block y = ow_head_of(&a->task->outputs[0], strip->batch, strip->head, strip->query);
    for (int64_t row = 0; row < strip->rows; row++) {
        const float *result = b->results + row * a->e_stride, share = b->shares[row];
        ow_row to = {ow_block_from(y, row, 0).data, y.dtype, a->e};
        OW_EACH_VECTOR(at, to.length)
            ow_row_set(to, at, ow_vf_load(result + at) * share);
    }
}

// Strips are numbered through all heads, so a range of them changes its group seldom.
static void attend_strips(const void *context, ow_range strips, void *workspace) {
    const ow_attention *a = context;
    const buffers b = carve_buffers(a, &(ow_carver){workspace});
    int64_t sharing = a->heads / a->groups;
    for (int64_t i = strips.first; i < strips.end; i++) {
        int64_t batch = i / a->strips / a->heads, head = i / a->strips % a->heads;
        if (i == strips.first || i % (a->strips * sharing) == 0) {
            const ow_view *inputs = a->task->inputs;
            ow_block k = ow_block_transposed(ow_head_of(&inputs[OW_K], batch, head / sharing, 0));
            ow_block v = ow_head_of(&inputs[OW_V], batch, head / sharing, 0);
            ow_load_block(&k, a->d, a->keys, b.keys, a->key_stride);
            ow_load_block(&v, a->keys, a->e, b.values, a->e_stride);
        }
        ow_strip strip = ow_strip_of(a, batch, head, i % a->strips);
        attend(a, &strip, &b);
    }
}

static void run(const ow_task *task, ow_pool *pool) {
    ow_attention a = ow_attention_of(task);
    ow_pool_split(pool, a.batches * a.heads * a.strips, a.strip_rows * a.keys * OW_LANES,
                  attend_strips, &a);
}

static size_t workspace_bytes(const ow_task *task) {
    ow_attention a = ow_attention_of(task);
    ow_carver carver = {0};
    carve_buffers(&a, &carver);
    return (size_t)carver.floats * sizeof(float);
}

const ow_kernel OW_ISA(ow_attention) = {run, NULL, workspace_bytes};
