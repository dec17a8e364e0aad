// What attention and its gradient share. A thread packs the keys and values of one group of heads,
// and then takes the queries in strips. A strip's scores, over the keys that any of its queries
// sees, are all that ever exist of them.
#pragma once

#include "core/cpu/kernels/block.h"
#include "core/cpu/kernels/kernels.h"
#include "core/cpu/kernels/product.h"
#include "core/cpu/vector/maths.h"

#define ow_attention_of OW_ISA(ow_attention_of)
#define ow_strip_of OW_ISA(ow_strip_of)
#define ow_multiply_strip OW_ISA(ow_multiply_strip)
#define ow_wish_for_next_strip OW_ISA(ow_wish_for_next_strip)

enum { OW_Q, OW_K, OW_V, OW_MASK, OW_SPANS, OW_DROPOUT_KEYS, OW_Y, OW_STATISTICS, OW_DY };

enum { OW_MOST_STRIP_ROWS = 64 };

typedef struct ow_attention {
    const ow_task *task;
    int64_t batches, queries, keys, heads, groups, d, e;
    int64_t strip_rows, strips; // Threads have no say in them, since they decide how sums round.
    // Of rows in the workspace that run over D, E or the keys.
    int64_t d_stride, e_stride, key_stride;
    bool has_mask, has_spans, drops;
    float scale, boost; // The boost is what dropout multiplies by.
    unsigned threshold;
} ow_attention;

typedef struct ow_strip {
    int64_t batch, head, query, rows;
    int64_t key, keys; // The first is a multiple of OW_LANES.
} ow_strip;

ow_attention ow_attention_of(const ow_task *task);
ow_strip ow_strip_of(const ow_attention *a, int64_t batch, int64_t head, int64_t index);

// Sets `products` to the strip's rows of `left`, a [B, Q, H, depth], times its columns of `right`,
// an f32[depth, key_stride]. Those rows are left in `rows` as f32.
void ow_multiply_strip(const ow_attention *a, const ow_strip *strip, const ow_view *left,
                       const float *right, float *rows, float *products, ow_wishes *wishes);

// Wishes for a share of the next group's keys and values, and the next strip of each of `views`.
void ow_wish_for_next_strip(const ow_attention *a, const ow_strip *strip,
                            const ow_view *const *views, int count, ow_wishes *wishes);

// Hands out a workspace piece by piece. Without a base it only counts.
typedef struct ow_carver {
    float *base;
    int64_t floats;
} ow_carver;

static inline float *ow_carve(ow_carver *carver, int64_t floats) {
    float *piece = carver->base ? carver->base + carver->floats : NULL;
    carver->floats += ow_round_up(floats, OW_CACHE_LINE / sizeof(float));
    return piece;
}

// One head of a [B, S, H, D] from row `row` on.
static inline ow_block ow_head_of(const ow_view *view, int64_t batch, int64_t head, int64_t row) {
    int64_t offset = batch * view->strides[0] + row * view->strides[1] + head * view->strides[2];
    return ow_block_of(view, offset, 1, 3);
}

// Where a query's entry lies in a [B, H, Q, ...] of 4-byte elements.
static inline void *ow_entry_of(const ow_view *view, const ow_strip *strip, int64_t row) {
    const int64_t *strides = view->strides;
    return (float *)view->data + strip->batch * strides[0] + strip->head * strides[1] +
           (strip->query + row) * strides[2];
}

// What turns one query's products with the strip's keys into scores, and drops some of them.
typedef struct ow_query {
    const float *mask; // From the strip's first key on. May be NULL.
    int64_t keys;
    float scale;
    bool drops;
    uint32_t threshold;
    ow_vu draws; // The start of dropout's draws for the first vector of keys.
} ow_query;

OW_INLINE ow_query ow_query_of(const ow_attention *a, const ow_strip *strip, int64_t row) {
    const ow_view *inputs = a->task->inputs;
    uint32_t key = a->drops ? *(uint32_t *)ow_entry_of(&inputs[OW_DROPOUT_KEYS], strip, row) : 0;
    return (ow_query){
        a->has_mask ? (float *)ow_entry_of(&inputs[OW_MASK], strip, row) + strip->key : NULL,
        strip->keys,
        a->scale,
        a->drops,
        a->threshold,
        OW_DROPOUT_START(key + OW_DROPOUT_START(0, (uint32_t)strip->key), (ow_vu)ow_vi_lanes())};
}

// Past the last key, the scores are -inf.
OW_INLINE ow_vf ow_scores_at(const ow_query *query, const float *products, int64_t at) {
    int64_t left = query->keys - at;
    ow_vf mask = query->mask ? ow_vf_load_n(query->mask + at, left) : (ow_vf){0};
    ow_vf scores = ow_vf_fma(ow_vf_load(products + at), ow_vf_splat(query->scale), mask);
    return ow_vf_first(scores, left, -INFINITY);
}

// Zeroes the weights that are dropped.
OW_INLINE ow_vf ow_kept_at(const ow_query *query, ow_vf weights, int64_t at) {
    if (!query->drops)
        return weights;
    return ow_vf_keep(ow_vi_dropout_keeps(OW_DROPOUT_START(query->draws, (uint32_t)at), (ow_vu){0},
                                          query->threshold),
                      weights);
}
