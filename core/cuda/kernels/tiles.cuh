// Tiles of a matrix in shared memory, and the two products of them that attention is made of. A
// warp computes 16 rows of each: on tensor cores for 16-bit types, and else in plain f32.
#pragma once

#include "core/cuda/kernels/threads.cuh"

// 16 rows of N columns, spread over a warp as multiply_fragments spreads its C. A lane holds parts
// of two rows, its halves, and shares them with the other three lanes of its quad.
template <int N> struct strip {
    f32 parts[N / 8][4] = {};

    // Calls body(value, half, column) for this lane's elements.
    template <class Body> OW_DEVICE void visit(Body body) {
        each<N / 2>([&](int i) { body(parts[i / 4][i % 4], i % 4 / 2, column_at(i)); });
    }

    // The same with body(value, other's value, half, column).
    template <class Body> OW_DEVICE void visit(strip &other, Body body) {
        each<N / 2>([&](int i) {
            body(parts[i / 4][i % 4], other.parts[i / 4][i % 4], i % 4 / 2, column_at(i));
        });
    }

    static OW_DEVICE int column_at(int i) {
        return i / 4 * 8 + lane() % 4 * 2 + i % 2;
    }
};

constexpr int QUAD = 4;

// Within the block's rows.
OW_DEVICE int row_of_half(int half) {
    return threadIdx.x / OW_CUDA_WARP * OW_ATTENTION_WARP_ROWS + lane() / QUAD + 8 * half;
}

// Rows of SIZE elements, of which `count` exist.
template <class T> struct matrix {
    T *data;
    i64 stride;
    int count;

    OW_DEVICE matrix from_row(int row) const {
        return {data + row * stride, stride, count - row};
    }

    // Writes the block's rows, each half times its factor.
    template <int SIZE, int N> OW_DEVICE void store(const strip<N> &s, const f32 (&factors)[2]) {
        each<2>([&](int half) {
            if (row_of_half(half) >= count)
                return;
            T *row = data + row_of_half(half) * stride;
            const bool in_pairs = SIZE % 2 == 0 && (u64)row % (2 * sizeof(T)) == 0;
            each<N / 8>([&](int part) {
                const int column = s.column_at(4 * part);
                const auto value = [&](int i) {
                    return s.parts[part][2 * half + i] * factors[half];
                };
                if (in_pairs && column < SIZE)
                    write_each<2>(row + column, value);
                else
                    each<2>([&](int i) {
                        if (column + i < SIZE)
                            row[column + i] = narrow<T>(value(i));
                    });
            });
        });
    }
};

// ROWS rows of SIZE elements, filled out with zeros to whole fragments.
template <class T, int ROWS, int SIZE> struct tile {
    static constexpr int WIDTH = OW_TILE_WIDTH(SIZE), PITCH = OW_TILE_PITCH(SIZE, (int)sizeof(T));
    static constexpr int PER_COPY = 16 / sizeof(T), COPIES = WIDTH / PER_COPY; // To a row.
    static constexpr bool ON_TENSOR_CORES = OW_HAS_TENSOR_CORES && is_half<T>;

    alignas(16) T items[ROWS][PITCH];

    // The tile is complete after finish_copies and a barrier.
    template <int THREADS> OW_DEVICE void start_filling(const matrix<T> &from) {
        constexpr bool divides = THREADS % COPIES == 0 && ROWS * COPIES % THREADS == 0;
        if (((u64)from.data | from.stride * sizeof(T)) % 16 != 0)
            fill_slowly(from);
        else if (divides && SIZE == WIDTH && from.count >= ROWS)
            start_filling_whole<divides ? THREADS / COPIES : ROWS>(from);
        else
            start_filling_edge(from);
    }

    // Nearly every tile comes this way, where a thread only steps down one column.
    template <int ROW_STEP> OW_DEVICE void start_filling_whole(const matrix<T> &from) {
        const u32 row = threadIdx.x / COPIES, column = threadIdx.x % COPIES * PER_COPY;
        const T *source = from.data + row * from.stride + column;
        each<ROWS / ROW_STEP>([&](int i) {
            start_copy(&items[row + i * ROW_STEP][column], source, 16);
            source += ROW_STEP * from.stride;
        });
    }

    OW_DEVICE void start_filling_edge(const matrix<T> &from) {
#pragma unroll 1
        for (u32 at = threadIdx.x; at < ROWS * COPIES; at += blockDim.x) {
            const int row = at / COPIES, column = at % COPIES * PER_COPY;
            const int count = row < from.count ? larger(smaller(SIZE - column, PER_COPY), 0) : 0;
            start_copy(&items[row][column], from.data + (count ? row * from.stride + column : 0),
                       count * sizeof(T));
        }
    }

    OW_DEVICE void fill_slowly(const matrix<T> &from) {
#pragma unroll 2
        for (u32 at = threadIdx.x; at < ROWS * WIDTH; at += blockDim.x) {
            const int row = at / WIDTH, column = at % WIDTH;
            const bool exists = row < from.count && column < SIZE;
            items[row][column] = exists ? from.data[row * from.stride + column] : T();
        }
    }

    // The warp's rows of this tile, times the transpose of `b`.
    template <int N> OW_DEVICE strip<N> times_transposed(const tile<T, N, SIZE> &b) const {
        strip<N> c;
        if constexpr (ON_TENSOR_CORES) {
            const int top = threadIdx.x / OW_CUDA_WARP * OW_ATTENTION_WARP_ROWS, l = lane();
            each<WIDTH / 16>([&](int k) {
                u32 left[4], right[4];
                load_fragments<false>(left, &items[top + l % 16][16 * k + l / 16 * 8]);
                each<N / 16>([&](int n) {
                    load_fragments<false>(
                        right, &b.items[16 * n + l / 16 * 8 + l % 8][16 * k + l / 8 % 2 * 8]);
                    multiply_pair(c, n, left, right);
                });
            });
        } else {
#pragma unroll 1
            for (int k = 0; k < SIZE; k += 4) {
                const pack<f32, 4> left[2] = {read_wide<4>(&items[row_of_half(0)][k]),
                                              read_wide<4>(&items[row_of_half(1)][k])};
                c.visit([&](f32 &sum, int half, int column) {
                    const auto right = read_wide<4>(&b.items[column][k]);
                    each<4>([&](int i) { sum = fma(left[half][i], right[i], sum); });
                });
            }
        }
        return c;
    }

    // c += weights times this tile.
    OW_DEVICE void add_weighted(const strip<ROWS> &weights, strip<WIDTH> &c) const {
        if constexpr (ON_TENSOR_CORES) {
            each<ROWS / 16>([&](int k) {
                u32 left[4], right[4];
                each<4>([&](int r) {
                    const f32(&part)[4] = weights.parts[2 * k + r / 2];
                    left[r] = narrow_pair<T>(part[r % 2 * 2], part[r % 2 * 2 + 1]);
                });
                each<WIDTH / 16>([&](int n) {
                    load_fragments<true>(right,
                                         &items[16 * k + lane() % 16][16 * n + lane() / 16 * 8]);
                    multiply_pair(c, n, left, right);
                });
            });
        } else {
#pragma unroll 1
            for (int holder = 0; holder < QUAD; holder++)
                each<ROWS / 4>([&](int i) {
                    const int source = lane() / QUAD * QUAD + holder;
                    const f32 left[2] = {shuffle(weights.parts[i / 2][i % 2], source),
                                         shuffle(weights.parts[i / 2][i % 2 + 2], source)};
                    const T *row = items[i / 2 * 8 + holder * 2 + i % 2];
                    each<WIDTH / 8>([&](int n) {
                        const auto right = read_wide<2>(row + c.column_at(4 * n));
                        each<4>([&](int r) {
                            c.parts[n][r] = fma(left[r / 2], right[r % 2], c.parts[n][r]);
                        });
                    });
                });
        }
    }

    // Adds to columns 16n to 16n + 15.
    template <int N>
    static OW_DEVICE void multiply_pair(strip<N> &c, int n, const u32 (&a)[4], const u32 (&b)[4]) {
        multiply_fragments<is_same<T, bf16>>(c.parts[2 * n], a, b[0], b[1]);
        multiply_fragments<is_same<T, bf16>>(c.parts[2 * n + 1], a, b[2], b[3]);
    }
};
