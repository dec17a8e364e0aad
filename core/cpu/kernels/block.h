// Two-dimensional pieces of tensors, and their moves into and out of the f32 that kernels work in.
#pragma once

#include "core/base/view.h"
#include "core/cpu/vector/vector.h"

#define ow_load_block OW_ISA(ow_load_block)
#define ow_store_block OW_ISA(ow_store_block)
#define ow_copy_block OW_ISA(ow_copy_block)

typedef struct ow_block {
    char *data;
    ow_dtype dtype;
    int size;                          // Of an element.
    int64_t row_stride, column_stride; // In elements.
} ow_block;

static inline ow_block ow_block_of(const ow_view *view, int64_t offset, int row_axis,
                                   int column_axis) {
    int size = (int)ow_dtype_size(view->dtype);
    return (ow_block){(char *)view->data + offset * size, view->dtype, size,
                      view->strides[row_axis], view->strides[column_axis]};
}

// The last two axes, at position `index` among the others.
static inline ow_block ow_matrix_of(const ow_view *view, int64_t index) {
    int rank = view->rank;
    return ow_block_of(view, ow_view_offset(view, rank - 2, index), rank - 2, rank - 1);
}

static inline ow_block ow_block_of_floats(const float *data, int64_t row_stride) {
    return (ow_block){(char *)data, OW_F32, sizeof(float), row_stride, 1};
}

static inline ow_block ow_block_from(ow_block block, int64_t row, int64_t column) {
    block.data += (row * block.row_stride + column * block.column_stride) * block.size;
    return block;
}

static inline ow_block ow_block_transposed(ow_block block) {
    return (ow_block){block.data, block.dtype, block.size, block.column_stride, block.row_stride};
}

static inline float *ow_block_floats(ow_block block) {
    return (float *)(void *)block.data;
}

// Between a block and rows of lanes that lie `stride` apart. Floats are widened, a bool is 0.0 or
// 1.0, and an i32 keeps its bits. Loading fills each row up to a whole vector with zeros.
void ow_load_block(const ow_block *from, int64_t rows, int64_t columns, float *to, int64_t stride);
void ow_store_block(const float *from, int64_t stride, int64_t rows, int64_t columns,
                    const ow_block *to);

// Between blocks of any one type, which are either the same or apart.
void ow_copy_block(const ow_block *from, int64_t rows, int64_t columns, const ow_block *to);
