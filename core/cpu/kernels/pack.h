// Brings the factors of a product into the form that product.h multiplies.
#pragma once

#include "core/cpu/kernels/product.h"

#define ow_pack_strip OW_ISA(ow_pack_strip)
#define ow_pack_panels OW_ISA(ow_pack_panels)

enum {
    OW_MOST_DEPTH = 768,
    OW_STRIP_ROWS = 48,    // Whole tiles, and whole vectors.
    OW_STRIP_PADDING = 16, // After each row, so that rows do not meet in one set of the cache.
    OW_STRIP_FLOATS = OW_STRIP_ROWS * (OW_MOST_DEPTH + OW_STRIP_PADDING),
};

// Whether factors of this type are multiplied as pairs, which halves their depth.
static inline bool ow_is_paired(ow_dtype dtype) {
#ifdef OW_HAS_PAIRS
    return dtype == OW_BF16 && ow_pairs_are_fast();
#else
    (void)dtype;
    return false;
#endif
}

static inline int64_t ow_packed_depth(ow_dtype dtype, int64_t depth) {
    return ow_is_paired(dtype) ? (depth + 1) / 2 : depth;
}

// Puts at most a strip of a[rows, depth] in `strip`.
ow_block ow_pack_strip(ow_block a, int64_t rows, int64_t depth, float *strip);

// b[depth, columns] as panel after panel, each [packed depth, OW_TILE_COLUMNS]. Overwrites `strip`.
void ow_pack_panels(ow_block b, int64_t depth, int64_t columns, float *strip, float *panels);
