#include "core/cpu/kernels/scores.h"

static bool has_input(const ow_task *task, int input) {
    return input < task->input_count && ow_is_present(&task->inputs[input]);
}

ow_attention ow_attention_of(const ow_task *task) {
    const int64_t *q = task->inputs[OW_Q].shape, *v = task->inputs[OW_V].shape;
    ow_attention a = {task, q[0], q[1], v[1], q[2], v[2], q[3], v[3]};
    a.d_stride = ow_round_up(a.d, OW_LANES);
    a.e_stride = ow_round_up(a.e, OW_LANES);
    a.key_stride = ow_round_up(a.keys, 32) + 16; // An odd number of lines spreads over the cache.
    a.has_mask = has_input(task, OW_MASK);
    a.has_spans = has_input(task, OW_SPANS);
    // Low strips follow a causal mask closely, and high ones use each packed key more often.
    bool spans_vary = a.has_spans && task->inputs[OW_SPANS].strides[2] != 0;
    a.strip_rows = !spans_vary ? OW_MOST_STRIP_ROWS : a.queries > 128 ? 32 : 16;
    a.strips = ow_ceil_div(a.queries, a.strip_rows);
    a.drops = has_input(task, OW_DROPOUT_KEYS);
    a.scale = (float)task->attrs.scale;
    a.boost = a.drops ? (float)(1 / (1 - task->attrs.ratio)) : 1;
    a.threshold = ow_dropout_threshold(task->attrs.ratio);
    return a;
}

ow_strip ow_strip_of(const ow_attention *a, int64_t batch, int64_t head, int64_t index) {
    int64_t query = index * a->strip_rows;
    ow_strip strip = {batch, head,   query, ow_min_i64(a->strip_rows, a->queries - query),
                      0,     a->keys};
    if (!a->has_spans)
        return strip;
    int64_t first = a->keys, end = 0;
    for (int64_t row = 0; row < strip.rows; row++) {
        const int32_t *span = ow_entry_of(&a->task->inputs[OW_SPANS], &strip, row);
        first = ow_min_i64(first, span[0]);
        end = ow_max_i64(end, span[1]);
    }
    strip.key = first - first % OW_LANES;
    strip.keys = end - strip.key;
    return strip;
}

void ow_multiply_strip(const ow_attention *a, const ow_strip *strip, const ow_view *left,
                       const float *right, float *rows, float *products, ow_wishes *wishes) {
    int64_t depth = ow_row_length(left), stride = ow_round_up(depth, OW_LANES);
    ow_block block = ow_head_of(left, strip->batch, strip->head, strip->query);
    ow_load_block(&block, strip->rows, depth, rows, stride);
    ow_multiply(&(ow_product){strip->rows, ow_round_up(strip->keys, OW_LANES), depth, rows, stride,
                              1, right + strip->key, a->key_stride, products, a->key_stride,
                              .wishes = wishes});
}

void ow_wish_for_next_strip(const ow_attention *a, const ow_strip *strip,
                            const ow_view *const *views, int count, ow_wishes *wishes) {
    const ow_view *inputs = a->task->inputs;
    int64_t sharing = a->heads / a->groups;
    int64_t group =
        (strip->batch * a->groups + strip->head / sharing + 1) % (a->batches * a->groups);
    for (int input = OW_K; input <= OW_V; input++) {
        ow_block block = ow_head_of(&inputs[input], group / a->groups, group % a->groups, 0);
        ow_wish_for_part(wishes, &block, a->keys, ow_row_length(&inputs[input]),
                         sharing * a->strips,
                         strip->head % sharing * a->strips + strip->query / a->strip_rows);
    }
    int64_t query = (strip->query + strip->rows) % a->queries;
    int64_t head = (strip->batch * a->heads + strip->head + (query == 0)) % (a->batches * a->heads);
    for (int i = 0; i < count; i++)
        ow_wish_for(wishes, ow_head_of(views[i], head / a->heads, head % a->heads, query),
                    ow_min_i64(a->strip_rows, a->queries - query), ow_row_length(views[i]));
    if (a->has_mask && a->keys > 256) // A smaller mask stays in the cache from head to head.
        ow_wish_for(
            wishes,
            ow_block_of_floats((float *)ow_entry_of(&inputs[OW_MASK], strip, 0) + strip->key,
                               inputs[OW_MASK].strides[2]),
            strip->rows, strip->keys);
}
