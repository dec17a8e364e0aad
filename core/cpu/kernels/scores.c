#include "core/cpu/kernels/scores.h"

static bool has_input(const ow_task *task, int input) {
    return input < task->input_count && ow_is_present(&task->inputs[input]);
}

ow_attention ow_attention_of(const ow_task *task) {
    const int64_t *q = task->inputs[OW_Q].shape, *v = task->inputs[OW_V].shape;
    ow_attention a = {task, q[0], q[1], v[1], q[2], v[2], q[3], v[3]};
    // Low strips follow a causal mask closely, and high ones use each packed key more often.
    a.strip_rows = a.queries <= 256 ? 16 : 48;
    a.strips = ow_ceil_div(a.queries, a.strip_rows);
    a.d_stride = ow_round_up(a.d, OW_LANES);
    a.e_stride = ow_round_up(a.e, OW_LANES);
    a.key_stride = ow_round_up(a.keys, 32) + 16; // An odd number of lines spreads over the cache.
    a.has_mask = has_input(task, OW_MASK);
    a.has_spans = has_input(task, OW_SPANS);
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

void ow_compute_scores(const ow_attention *a, const ow_strip *strip, const float *keys,
                       float *queries, float *scores) {
    const ow_view *inputs = a->task->inputs;
    const int64_t count = strip->keys;
    ow_block q = ow_head_of(&inputs[OW_Q], strip->batch, strip->head, strip->query);
    ow_load_block(&q, strip->rows, a->d, queries, a->d_stride);
    ow_multiply(&(ow_product){strip->rows, ow_round_up(count, OW_LANES), a->d, queries, a->d_stride,
                              1, keys + strip->key, a->key_stride, scores, a->key_stride});
    const ow_vf scale = ow_vf_splat(a->scale);
    for (int64_t row = 0; row < strip->rows; row++, scores += a->key_stride) {
        const float *mask = a->has_mask ? ow_entry_of(&inputs[OW_MASK], strip, row) : NULL;
        OW_EACH_VECTOR(at, count) {
            ow_vf shift = mask ? ow_vf_load_n(mask + strip->key + at, count - at) : (ow_vf){0};
            ow_vf score = ow_vf_fma(ow_vf_load(scores + at), scale, shift);
            ow_vf_store(scores + at, ow_vf_first(score, count - at, -INFINITY));
        }
    }
}
