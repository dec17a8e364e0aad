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
#define ow_compute_scores OW_ISA(ow_compute_scores)

enum { OW_Q, OW_K, OW_V, OW_MASK, OW_SPANS, OW_DROPOUT_KEYS, OW_Y, OW_STATISTICS, OW_DY };

typedef struct ow_attention {
    const ow_task *task;
    int64_t batches, queries, keys, heads, groups, d, e;
    int64_t strip_rows, strips; // They depend on the shape alone.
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

// Rows of the strip's scores over `strip->keys`, padded to a whole vector with -inf.
// `keys` is f32[D, key_stride]. Leaves the strip's queries in `queries`.
void ow_compute_scores(const ow_attention *a, const ow_strip *strip, const float *keys,
                       float *queries, float *scores);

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

static inline uint32_t ow_dropout_key_of(const ow_attention *a, const ow_strip *strip,
                                         int64_t row) {
    return a->drops ? *(uint32_t *)ow_entry_of(&a->task->inputs[OW_DROPOUT_KEYS], strip, row) : 0;
}

OW_INLINE ow_vi ow_keeps_keys(uint32_t dropout_key, int64_t key, unsigned threshold) {
    return ow_vi_dropout_keeps((ow_vu){0} + dropout_key, (ow_vu)ow_vi_lanes() + (uint32_t)key,
                               threshold);
}
