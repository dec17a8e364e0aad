// Reduce and CumSum.
#include "core/cuda/kernels/threads.cuh"

template <bool SQUARES, class T> OW_DEVICE T term_of(T x) {
    return SQUARES ? Mul<T>(x, x) : x;
}

// For an inner size of 1: each chunk is a row.
template <class T, class Y, class By, bool SQUARES>
OW_DEVICE void reduce_rows(const ow_reduce_arguments &a) {
    const i64 row = row_of_thread();
    if (row >= a.outer * a.chunks)
        return;
    const i64 begin = row % a.chunks * a.chunk;
    const T *x = (const T *)a.x + row / a.chunks * a.length + begin;
    wide<T> total = widen(from_bits<T>(a.identity));
    const row_walk<PACK_WIDTH<T>> walk(smaller(a.chunk, a.length - begin), x);
    walk([&](auto width, i64 at) {
        const auto items = read_wide<WIDTH_OF(width)>(x + at);
        each<WIDTH_OF(width)>([&](int i) { total = By()(total, term_of<SQUARES>(items[i])); });
    });
    total = combine_row(total, By());
    if (threadIdx.x == 0)
        ((Y *)a.y)[row] = narrow<Y>(total);
}

template <class T, class Y, class By, bool SQUARES>
OW_DEVICE void reduce_columns(const ow_reduce_arguments &a) {
    with_column<PACK_WIDTH<T>>(a, [&](auto width, const column_share &share) {
        constexpr int W = WIDTH_OF(width);
        pack<wide<T>, W> totals;
        each<W>([&](int i) { totals[i] = widen(from_bits<T>(a.identity)); });
#pragma unroll 4
        for (i64 at = share.begin; at < share.end; at += blockDim.y) {
            const auto items = read_wide<W>((const T *)a.x + share.from + at * a.inner);
            each<W>([&](int i) { totals[i] = By()(totals[i], term_of<SQUARES>(items[i])); });
        }
        combine_column(totals, By());
        if (share.writes)
            write_each<W>((Y *)a.y + share.to, [&](int i) { return totals[i]; });
    });
}

// A warp runs along each line.
template <class T, class Y> OW_DEVICE void cumulative_sum(const ow_reduce_arguments &a) {
    const i64 line = row_of_thread();
    if (line >= a.outer * a.inner)
        return;
    const i64 start = line / a.inner * a.length * a.inner + line % a.inner;
    wide<T> before = 0;
    for (i64 first = 0; first < a.length; first += OW_CUDA_WARP) {
        const bool exists = first + lane() < a.length;
        const i64 at = start + (first + lane()) * a.inner;
        wide<T> sum = exists ? widen(((const T *)a.x)[at]) : 0;
        for (int distance = 1; distance < OW_CUDA_WARP; distance *= 2) {
            const wide<T> earlier = shuffle(sum, larger(lane() - distance, 0));
            sum = lane() >= distance ? by_sum()(earlier, sum) : sum;
        }
        sum = by_sum()(before, sum);
        if (exists)
            ((Y *)a.y)[at] = narrow<Y>(sum);
        before = shuffle(sum, OW_CUDA_WARP - 1);
    }
}
