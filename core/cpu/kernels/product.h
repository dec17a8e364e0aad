// The matrix kernel: products of f32 operands that are near in the cache.
#pragma once

#include "core/cpu/vector/vector.h"

#define ow_multiply OW_ISA(ow_multiply)

// The piece of the result that registers hold.
enum { OW_TILE_ROWS = 6, OW_TILE_COLUMNS = OW_TILE_VECTORS * OW_LANES };

// c[rows, columns] = a[rows, depth] b[depth, columns], or c plus that if it `adds`. Each element
// is one chain of multiply-adds, so its bits do not depend on where it lies.
typedef struct ow_product {
    int64_t rows, columns, depth;
    const float *a;
    int64_t a_row_stride, a_depth_stride;
    const float *b; // Its rows are read up to a whole vector.
    int64_t b_stride;
    float *c;
    int64_t c_stride;
    bool adds;
} ow_product;

void ow_multiply(const ow_product *product);
