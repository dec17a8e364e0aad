// What attention learns from its mask before it starts.
#include "core/cuda/kernels/threads.cuh"

OW_DEVICE void key_spans(const ow_key_spans_arguments &a) {
    const i64 row = row_of_thread();
    if (row >= a.rows)
        return;
    const f32 *mask = (const f32 *)a.mask.data + offset_of(a.leading, a.mask, row);
    i32 first = a.length, end = 0, shows = 0;
    for (i32 key = threadIdx.x; key < a.length; key += blockDim.x) {
        if (!(mask[key] <= OW_MASK_HIDES)) {
            first = smaller(first, key);
            end = key + 1;
        }
        shows |= mask[key] >= OW_MASK_SHOWS;
    }
    first = combine_row(first, by_min());
    end = combine_row(end, by_max());
    shows = combine_row(shows, by_max());
    if (threadIdx.x == 0) {
        a.spans[2 * row] = shows ? first : 0;
        a.spans[2 * row + 1] = shows ? end : a.length;
    }
}

// A block looks at one tile. Attention then skips the hidden tiles, and reads the mask only in the
// mixed ones.
OW_DEVICE void classify_tiles(const ow_mask_tiles_arguments &a) {
    const i64 *sizes = a.tiles.sizes;
    const int left = blockIdx.x % (u32)sizes[3] * OW_MASK_TILE;
    const int top = blockIdx.x / (u32)sizes[3] % (u32)sizes[2] * OW_MASK_TILE;
    const u32 matrix = blockIdx.x / (u32)sizes[3] / (u32)sizes[2];
    const int rows = smaller<int>(a.queries - top, OW_MASK_TILE);
    const int columns = smaller<int>(a.keys - left, OW_MASK_TILE);
    const auto offset_in = [&](const ow_cuda_array &array, int row) {
        return matrix / (u32)sizes[1] * array.strides[0] +
               matrix % (u32)sizes[1] * array.strides[1] + (top + row) * array.strides[2];
    };

    i32 is_needed = !a.spans.data;
    if (a.spans.data && (int)threadIdx.x < rows) {
        const i32 *span = (const i32 *)a.spans.data + offset_in(a.spans, threadIdx.x);
        is_needed = span[0] < left + columns && span[1] > left;
    }
    i32 kind = OW_TILE_HIDDEN;
    if (combine_row(is_needed, by_max())) {
        kind = OW_TILE_OPEN;
        const int column = left + smaller<int>(threadIdx.x % OW_MASK_TILE, columns - 1);
#pragma unroll 8
        for (int row = threadIdx.x / OW_MASK_TILE; row < rows; row += OW_CUDA_BLOCK / OW_MASK_TILE)
            if (((const f32 *)a.mask.data)[offset_in(a.mask, row) + column] != 0)
                kind = OW_TILE_MIXED;
        kind = combine_row(kind, by_max());
    }
    if (threadIdx.x == 0)
        a.kinds[blockIdx.x] = kind;
}
