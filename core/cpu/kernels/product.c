#include "core/cpu/kernels/product.h"

// `rows` and `vectors` are constants, so the loops over them unroll and the sums are registers.
OW_INLINE void multiply_tile(const ow_product *p, int64_t row, int64_t column, int rows,
                             int vectors) {
    const float *a = p->a + row * p->a_row_stride, *b = p->b + column;
    const int64_t a_row_stride = p->a_row_stride, a_depth_stride = p->a_depth_stride;
    const int64_t b_stride = p->b_stride, c_stride = p->c_stride, columns = p->columns - column;
    float *c = p->c + row * c_stride + column;
    ow_vf sums[OW_TILE_ROWS][OW_TILE_VECTORS];
    OW_UNROLL
    for (int i = 0; i < rows; i++) {
        OW_UNROLL
        for (int64_t j = 0; j < vectors; j++) {
            sums[i][j] = (ow_vf){0};
            if (j * sizeof(ow_vf) % OW_CACHE_LINE == 0)
                __builtin_prefetch(c + i * c_stride + j * OW_LANES);
        }
    }
    for (int64_t k = p->depth; k > 0; k--, a += a_depth_stride, b += b_stride) {
        ow_vf from_b[OW_TILE_VECTORS];
        OW_UNROLL
        for (int64_t j = 0; j < vectors; j++)
            from_b[j] = ow_vf_load(b + j * OW_LANES);
        OW_UNROLL
        for (int i = 0; i < rows; i++) {
            ow_vf from_a = ow_vf_splat(a[i * a_row_stride]);
            OW_UNROLL
            for (int j = 0; j < vectors; j++)
                sums[i][j] = ow_vf_fma(from_a, from_b[j], sums[i][j]);
        }
    }
    const bool adds = p->adds;
    OW_UNROLL
    for (int i = 0; i < rows; i++) {
        OW_UNROLL
        for (int64_t j = 0; j < vectors; j++) {
            float *to = c + i * c_stride + j * OW_LANES;
            int64_t count = j == vectors - 1 ? columns - j * OW_LANES : OW_LANES;
            ow_vf_store_n(to, count, adds ? sums[i][j] + ow_vf_load_n(to, count) : sums[i][j]);
        }
    }
}

typedef void tile_function(const ow_product *product, int64_t row, int64_t column);

#define EACH_HEIGHT(X, vectors)                                                                    \
    X(1, vectors) X(2, vectors) X(3, vectors) X(4, vectors) X(5, vectors) X(6, vectors)
#if OW_TILE_VECTORS == 4
#define EACH_TILE(X) EACH_HEIGHT(X, 1) EACH_HEIGHT(X, 2) EACH_HEIGHT(X, 3) EACH_HEIGHT(X, 4)
#else
#define EACH_TILE(X) EACH_HEIGHT(X, 1) EACH_HEIGHT(X, 2)
#endif

#define DEFINE(rows, vectors)                                                                      \
    static void tile_##rows##_by_##vectors(const ow_product *p, int64_t row, int64_t column) {     \
        multiply_tile(p, row, column, rows, vectors);                                              \
    }
EACH_TILE(DEFINE)

#define ENTRY(rows, vectors) [(rows)-1][(vectors)-1] = tile_##rows##_by_##vectors,
static tile_function *const tiles[OW_TILE_ROWS][OW_TILE_VECTORS] = {EACH_TILE(ENTRY)};

void ow_multiply(const ow_product *product) {
    for (int64_t column = 0; column < product->columns; column += OW_TILE_COLUMNS) {
        int64_t width = ow_min_i64(product->columns - column, OW_TILE_COLUMNS);
        for (int64_t row = 0, height = 0; row < product->rows; row += height) {
            // The last two tiles share their rows, since a low one has too few sums in flight.
            int64_t left = product->rows - row;
            height = left <= OW_TILE_ROWS ? left : ow_min_i64((left + 1) / 2, OW_TILE_ROWS);
            tiles[height - 1][(width - 1) / OW_LANES](product, row, column);
        }
    }
}
