// A plain tiled matrix product, for what cuBLASLt does not take.
#include "core/cuda/kernels/threads.cuh"

constexpr int SIDE = 16, SHARE = OW_PRODUCT_TILE / SIDE; // SIDE^2 threads compute SHARE^2 each.
static_assert(SIDE * SIDE == OW_CUDA_BLOCK);

// tile[k][i] = from[i * stride + k * depth_stride], or 0 beyond the edges.
template <class T>
OW_DEVICE void stage(wide<T> *tile, const T *from, i64 stride, i64 depth_stride, i64 count,
                     i64 depth) {
    for (int at = threadIdx.x; at < OW_PRODUCT_TILE * OW_PRODUCT_DEPTH; at += OW_CUDA_BLOCK) {
        const int i = depth_stride == 1 ? at / OW_PRODUCT_DEPTH : at % OW_PRODUCT_TILE;
        const int k = depth_stride == 1 ? at % OW_PRODUCT_DEPTH : at / OW_PRODUCT_TILE;
        tile[k * OW_PRODUCT_PITCH + i] =
            i < count && k < depth ? widen(from[i * stride + k * depth_stride]) : 0;
    }
}

template <class T> OW_DEVICE T multiply_add(T a, T b, T sum) {
    if constexpr (is_real<T>)
        return fma(a, b, sum);
    else
        return Add<T>(Mul<T>(a, b), sum);
}

template <class T, class Y> OW_DEVICE void product(const ow_product_arguments &p) {
    const u32 across = (p.columns - 1) / OW_PRODUCT_TILE + 1;
    const u32 down = (p.rows - 1) / OW_PRODUCT_TILE + 1;
    const i64 left = (i64)(blockIdx.x % across) * OW_PRODUCT_TILE;
    const i64 top = (i64)(blockIdx.x / across % down) * OW_PRODUCT_TILE;
    const i64 matrix = blockIdx.x / across / down;
    const i64 *a_strides = p.a.strides + p.batch.rank, *b_strides = p.b.strides + p.batch.rank;
    const T *a = (const T *)p.a.data + offset_of(p.batch, p.a, matrix) + top * a_strides[0];
    const T *b = (const T *)p.b.data + offset_of(p.batch, p.b, matrix) + left * b_strides[1];

    wide<T> *a_tile = (wide<T> *)shared_memory();
    wide<T> *b_tile = a_tile + OW_PRODUCT_DEPTH * OW_PRODUCT_PITCH;
    const auto row_of = [](int i) { return threadIdx.x / SIDE + i / SHARE * SIDE; };
    const auto column_of = [](int i) { return threadIdx.x % SIDE + i % SHARE * SIDE; };
    wide<T> sums[SHARE * SHARE] = {};
    for (i64 at = 0; at < p.depth; at += OW_PRODUCT_DEPTH) {
        const i64 depth = p.depth - at;
        stage(a_tile, a + at * a_strides[1], a_strides[0], a_strides[1], p.rows - top, depth);
        stage(b_tile, b + at * b_strides[0], b_strides[1], b_strides[0], p.columns - left, depth);
        block_barrier();
        for (int k = 0; k < smaller<i64>(depth, OW_PRODUCT_DEPTH); k++)
            each<SHARE * SHARE>([&](int i) {
                sums[i] = multiply_add(a_tile[k * OW_PRODUCT_PITCH + row_of(i)],
                                       b_tile[k * OW_PRODUCT_PITCH + column_of(i)], sums[i]);
            });
        block_barrier();
    }

    each<SHARE * SHARE>([&](int i) {
        const i64 row = top + row_of(i), column = left + column_of(i);
        if (row >= p.rows || column >= p.columns)
            return;
        const i64 at = (matrix * p.rows + row) * p.columns + column;
        if (p.addend)
            sums[i] = Add<wide<T>>(sums[i], widen(((const Y *)p.addend)[at]));
        ((Y *)p.y)[at] = narrow<Y>(sums[i]);
    });
}
