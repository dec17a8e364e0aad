#include "core/cpu/kernels/scores.h"

typedef struct buffers {
    float *keys, *values, *queries, *scores, *results;
} buffers;

static buffers carve_buffers(const ow_attention *a, ow_carver *carver) {
    buffers b;
    b.keys = ow_carve(carver, a->d * a->key_stride);
    b.values = ow_carve(carver, a->keys * a->e_stride);
    b.queries = ow_carve(carver, a->strip_rows * a->d_stride);
    b.scores = ow_carve(carver, a->strip_rows * a->key_stride);
    b.results = ow_carve(carver, a->strip_rows * a->e_stride);
    return b;
}

// Turns products into scores, and finds each row's greatest. A NaN may get lost here, but it will
// not in the sum.
static void score_rows(const ow_attention *a, const ow_strip *strip, float *scores, float *maxima) {
    ow_vf lanes[OW_MOST_STRIP_ROWS];
    for (int64_t row = 0; row < strip->rows; row++, scores += a->key_stride) {
        const ow_query query = ow_query_of(a, strip, row);
        ow_vf most = ow_vf_splat(-INFINITY);
        OW_EACH_VECTOR(at, query.keys) {
            ow_vf score = ow_scores_at(&query, scores, at);
            most = ow_vf_at_least(most, score);
            ow_vf_store(scores + at, score);
        }
        lanes[row] = most;
    }
    ow_vf_fold_each(lanes, strip->rows, maxima, ow_vf_at_least);
}

// Turns scores into weights that are not yet divided by their sum, and drops some.
static void weigh_rows(const ow_attention *a, const ow_strip *strip, float *scores,
                       const float *maxima, float *sums) {
    ow_vf lanes[OW_MOST_STRIP_ROWS];
    for (int64_t row = 0; row < strip->rows; row++, scores += a->key_stride) {
        const ow_query query = ow_query_of(a, strip, row);
        const float most = maxima[row] == -INFINITY ? 0 : maxima[row];
        ow_vf sum = {0};
        OW_EACH_VECTOR(at, query.keys) {
            ow_vf weights = ow_vf_exp_of_modest(ow_vf_load(scores + at) - most);
            sum += weights;
            ow_vf_store(scores + at, ow_kept_at(&query, weights, at));
        }
        lanes[row] = sum;
    }
    ow_vf_fold_each(lanes, strip->rows, sums, ow_vf_add);
}

static void attend(const ow_attention *a, const ow_strip *strip, const buffers *b) {
    const ow_task *task = a->task;
    const ow_view *const by_query[] = {&task->outputs[0], &task->inputs[OW_Q]};
    float maxima[OW_MOST_STRIP_ROWS], sums[OW_MOST_STRIP_ROWS];
    ow_wishes wishes;
    wishes.count = 0;
    ow_wish_for_next_strip(a, strip, by_query, OW_COUNT(by_query), &wishes);
    ow_multiply_strip(a, strip, &task->inputs[OW_Q], b->keys, b->queries, b->scores, &wishes);
    score_rows(a, strip, b->scores, maxima);
    weigh_rows(a, strip, b->scores, maxima, sums);
    ow_multiply(&(ow_product){strip->rows, a->e_stride, strip->keys, b->scores, a->key_stride, 1,
                              b->values + strip->key * a->e_stride, a->e_stride, b->results,
                              a->e_stride, .wishes = &wishes});
    ow_block y = ow_head_of(&task->outputs[0], strip->batch, strip->head, strip->query);
    float *statistics = ow_entry_of(&task->outputs[1], strip, 0);
    bool zeroes_empty_rows = task->attrs.zeroes_empty_rows || strip->keys == 0;
    for (int64_t row = 0; row < strip->rows; row++) {
        const float *result = b->results + row * a->e_stride;
        const float share = sums[row] == 0 && zeroes_empty_rows ? 0 : a->boost / sums[row];
        statistics[2 * row] = maxima[row];
        statistics[2 * row + 1] = sums[row];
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
