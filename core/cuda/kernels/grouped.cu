// GroupedMatMul and GroupedWeightGrad. The rows stay where they are, and the kernels reach them
// through their moves, which are sorted by group. A block computes a square tile of one group's
// product: on tensor cores for 16-bit types, and else in plain f32.
#include "core/cuda/kernels/threads.cuh"

// The eight warps lie four down and two across.
constexpr int TILE = OW_GROUPED_TILE, WARP_ROWS = TILE / 4, WARP_COLUMNS = TILE / 2;

// The first of `count` places at which a test holds, given that it holds from there on.
template <class Test> OW_DEVICE i64 first_where(i64 count, Test holds) {
    i64 low = 0, high = count;
    while (low < high) {
        const i64 middle = (low + high) >> 1;
        if (holds(middle))
            high = middle;
        else
            low = middle + 1;
    }
    return low;
}

OW_DEVICE void group_starts(const ow_grouped_arguments &p) {
    const i64 group = thread_in_grid();
    if (group <= p.groups)
        p.starts[group] = first_where(p.rows, [&](i64 i) { return p.moves[i].target >= group; });
}

// A piece of a factor in shared memory: TILE rows or columns of the result, DEPTH deep. Its lines
// are contiguous in global memory too, and run either along the depth or across it.
template <class T, bool ALONG_DEPTH> struct panel {
    static constexpr int DEPTH = OW_GROUPED_DEPTH_BYTES / sizeof(T), PER_COPY = 16 / sizeof(T);
    static constexpr int LINES = ALONG_DEPTH ? TILE : DEPTH, LENGTH = ALONG_DEPTH ? DEPTH : TILE;
    static constexpr int COPIES = LENGTH / PER_COPY; // To a line.

    alignas(16) T items[LINES][LENGTH + PER_COPY]; // So that eight lines lie in different banks.

    OW_DEVICE const T &at(int place, int k) const {
        return ALONG_DEPTH ? items[place][k] : items[k][place];
    }

    // `address(place, k)` gives the factor's elements, of which `places` by `depth` exist. The
    // panel is complete, with zeros beyond those, after finish_copies and a barrier.
    template <class Address>
    OW_DEVICE void start_filling(i64 places, i64 depth, const void *anywhere, Address address) {
        const i64 lines = ALONG_DEPTH ? places : depth, length = ALONG_DEPTH ? depth : places;
        each<LINES * COPIES / OW_CUDA_BLOCK>([&](int turn) {
            const int index = turn * OW_CUDA_BLOCK + threadIdx.x;
            const int line = index / COPIES, first = index % COPIES * PER_COPY;
            const int count =
                line < lines && first < length ? smaller<i64>(length - first, PER_COPY) : 0;
            const T *from = count == 0    ? (const T *)anywhere
                            : ALONG_DEPTH ? address(line, first)
                                          : address(first, line);
            if ((u64)from % 16 == 0)
                start_copy(&items[line][first], from, count * sizeof(T));
            else
                each<PER_COPY>([&](int i) { items[line][first + i] = i < count ? from[i] : T(); });
        });
    }

    // Register r gets the 8 by 8 elements from place + 8 (r % 2) and k + 8 (r / 2).
    OW_DEVICE void load(u32 (&to)[4], int place, int k) const {
        const int r = lane() / 8, line = lane() % 8;
        place += r % 2 * 8 + (ALONG_DEPTH ? line : 0);
        k += r / 2 * 8 + (ALONG_DEPTH ? 0 : line);
        load_fragments<!ALONG_DEPTH>(to, &at(place, k));
    }
};

// A warp's part of the tile, spread over its lanes as multiply_fragments spreads its C.
struct warp_sums {
    static constexpr int DOWN = WARP_ROWS / 16, ACROSS = WARP_COLUMNS / 8;

    const int top = threadIdx.x / OW_CUDA_WARP / 2 * WARP_ROWS;
    const int left = threadIdx.x / OW_CUDA_WARP % 2 * WARP_COLUMNS;
    f32 parts[DOWN][ACROSS][4] = {};

    // A lane has parts of 2 DOWN rows, and of 2 ACROSS columns.
    OW_DEVICE int row(int i) const {
        return top + 8 * i + lane() / 4;
    }

    OW_DEVICE int column(int j) const {
        return left + j / 2 * 8 + lane() % 4 * 2 + j % 2;
    }

    OW_DEVICE f32 &at(int i, int j) {
        return parts[i / 2][j / 2][i % 2 * 2 + j % 2];
    }

    template <class T, bool A, bool B>
    OW_DEVICE void add(const panel<T, A> &a, const panel<T, B> &b) {
        if constexpr (OW_HAS_TENSOR_CORES && is_half<T>) {
            each<panel<T, A>::DEPTH / 16>([&](int k) {
                u32 of_a[DOWN][4], of_b[4];
                each<DOWN>([&](int i) { a.load(of_a[i], top + 16 * i, 16 * k); });
                each<ACROSS / 2>([&](int pair) {
                    b.load(of_b, left + 16 * pair, 16 * k);
                    each<2 * DOWN>([&](int n) {
                        multiply_fragments<is_same<T, bf16>>(parts[n / 2][2 * pair + n % 2],
                                                             of_a[n / 2], of_b[n % 2],
                                                             of_b[n % 2 + 2]);
                    });
                });
            });
        } else {
#pragma unroll 2
            for (int k = 0; k < panel<T, A>::DEPTH; k++) {
                f32 of_a[2 * DOWN];
                each<2 * DOWN>([&](int i) { of_a[i] = widen(a.at(row(i), k)); });
                each<2 * ACROSS>([&](int j) {
                    const f32 of_b = widen(b.at(column(j), k));
                    each<2 * DOWN>([&](int i) { at(i, j) = fma(of_a[i], of_b, at(i, j)); });
                });
            }
        }
    }

    template <class Y, class RowAddress>
    OW_DEVICE void store(i64 rows, i64 columns, RowAddress address) {
        each<2 * DOWN>([&](int i) {
            if (row(i) >= rows)
                return;
            Y *to = address(row(i));
            const bool in_pairs = (u64)to % (2 * sizeof(Y)) == 0;
            each<ACROSS>([&](int pair) {
                const int j = 2 * pair;
                if (in_pairs && column(j + 1) < columns)
                    write_each<2>(to + column(j), [&](int h) { return at(i, j + h); });
                else
                    each<2>([&](int h) {
                        if (column(j + h) < columns)
                            to[column(j + h)] = narrow<Y>(at(i, j + h));
                    });
            });
        });
    }
};

// `rows` and `columns` count from the tile's corner to the result's edges. The next panels arrive
// while the present ones are multiplied.
template <class T, class Y, bool A_ALONG_DEPTH, bool B_ALONG_DEPTH, class A, class B, class Result>
OW_DEVICE void multiply_tile(i64 rows, i64 columns, i64 depth, const void *anywhere, A a_at, B b_at,
                             Result row_at) {
    struct stage {
        panel<T, A_ALONG_DEPTH> a;
        panel<T, B_ALONG_DEPTH> b;
    };
    static_assert(2 * sizeof(stage) <= OW_GROUPED_SHARED_BYTES);
    constexpr int DEPTH = panel<T, true>::DEPTH;
    stage *stages = (stage *)shared_memory();
    const auto start_filling = [&](stage &s, i64 first) {
        s.a.start_filling(rows, depth - first, anywhere,
                          [&](int row, int k) { return a_at(row, first + k); });
        s.b.start_filling(columns, depth - first, anywhere,
                          [&](int column, int k) { return b_at(column, first + k); });
    };

    warp_sums sums;
    if (depth > 0)
        start_filling(stages[0], 0);
    for (i64 step = 0; step * DEPTH < depth; step++) {
        finish_copies();
        block_barrier();
        if ((step + 1) * DEPTH < depth)
            start_filling(stages[(step + 1) % 2], (step + 1) * DEPTH);
        if (sums.top < rows && sums.left < columns)
            sums.add(stages[step % 2].a, stages[step % 2].b);
    }
    sums.store<Y>(rows, columns, row_at);
}

// The host does not know the groups' sizes. So group g gets the rows of tiles from
// starts[g] / TILE + g on, which leaves enough for it, and a block that is to spare returns at
// once.
template <class T, class Y, bool B_ALONG_DEPTH>
OW_DEVICE void grouped_product(const ow_grouped_arguments &p) {
    const u32 across = (p.columns - 1) / TILE + 1, down = blockIdx.x / across;
    const auto first_tile = [&](i64 group) { return p.starts[group] / TILE + group; };
    const i64 group = first_where(p.groups, [&](i64 i) { return first_tile(i) > down; }) - 1;
    const i64 top = p.starts[group] + (down - first_tile(group)) * TILE;
    const i64 left = (i64)(blockIdx.x % across) * TILE, rows = p.starts[group + 1] - top;
    if (rows <= 0)
        return;
    const ow_move *moves = p.moves + top;
    const T *b = (const T *)p.b.data + group * p.b.strides[0] + left * p.b.strides[2];
    multiply_tile<T, Y, true, B_ALONG_DEPTH>(
        rows, p.columns - left, p.width, p.starts,
        [&](int row, i64 k) {
            return (const T *)p.a.data + moves[row].source * p.a.strides[0] + k;
        },
        [&](int column, i64 k) { return b + k * p.b.strides[1] + column * p.b.strides[2]; },
        [&](int row) { return (Y *)p.y + moves[row].source * p.columns + left; });
}

// One block sums over all of its group's rows, in their order, so no atomics are needed.
template <class T, class Y> OW_DEVICE void grouped_weight_grad(const ow_grouped_arguments &p) {
    const u32 across = (p.columns - 1) / TILE + 1, down = (p.width - 1) / TILE + 1;
    const i64 left = (i64)(blockIdx.x % across) * TILE;
    const i64 top = (i64)(blockIdx.x / across % down) * TILE, group = blockIdx.x / across / down;
    const ow_move *moves = p.moves + p.starts[group];
    const auto row_of = [&](const ow_cuda_array &x, i64 k) {
        return (const T *)x.data + moves[k].source * x.strides[0];
    };
    multiply_tile<T, Y, false, false>(
        p.width - top, p.columns - left, p.starts[group + 1] - p.starts[group], p.starts,
        [&](int row, i64 k) { return row_of(p.a, k) + top + row; },
        [&](int column, i64 k) { return row_of(p.b, k) + left + column; },
        [&](int row) { return (Y *)p.y + (group * p.width + top + row) * p.columns + left; });
}
