// Convolution and pooling. A pixel is a place of an image, counted through the batch, and each
// element of a result, or each piece of its channels, has one thread.
#include "core/cuda/kernels/threads.cuh"

// The pixel of x under a tap of a pixel of y, or -1.
OW_DEVICE i64 pixel_under(const ow_window_arguments &a, i64 window, u32 tap) {
    i64 pixel = 0, step = 1;
    for (int i = OW_CUDA_WINDOW_AXES - 1; i >= 0; i--) {
        const ow_cuda_window_axis &axis = a.axes[i];
        const i64 at =
            window % axis.count * axis.stride + tap % axis.taps * axis.dilation - axis.before;
        if (at < 0 || at >= axis.size)
            return -1;
        pixel += at * step;
        step *= axis.size, window /= axis.count, tap /= axis.taps;
    }
    return pixel + window * step;
}

// Calls body(window, tap) for each pixel of y that has a tap over a pixel of x.
template <int AXIS = 0, class Body>
OW_DEVICE void each_window_over(const ow_window_arguments &a, const i64 *places, i64 window,
                                i64 tap, Body body) {
    if constexpr (AXIS == OW_CUDA_WINDOW_AXES) {
        body(window, tap);
    } else {
        const ow_cuda_window_axis &axis = a.axes[AXIS];
        i64 start = places[AXIS] + axis.before;
        for (u32 t = 0; t < axis.taps && start >= 0; t++, start -= axis.dilation)
            if (start % axis.stride == 0 && start / axis.stride < axis.count)
                each_window_over<AXIS + 1>(a, places, window * axis.count + start / axis.stride,
                                           tap * axis.taps + t, body);
    }
}

template <class Body>
OW_DEVICE void each_window_over_pixel(const ow_window_arguments &a, i64 pixel, Body body) {
    i64 places[OW_CUDA_WINDOW_AXES];
    for (int i = OW_CUDA_WINDOW_AXES - 1; i >= 0; pixel /= a.axes[i--].size)
        places[i] = pixel % a.axes[i].size;
    each_window_over(a, places, pixel, 0, body);
}

// Writes this thread's element of dx: the sum of term(window, tap, channel) over its windows.
template <class T, class Term>
OW_DEVICE void sum_over_windows(const ow_window_arguments &a, Term term) {
    const i64 at = thread_in_grid(), width = a.groups * a.channels;
    if (at >= a.pieces.count)
        return;
    wide<T> sum = 0;
    each_window_over_pixel(a, at / width,
                           [&](i64 window, i64 tap) { sum += term(window, tap, at % width); });
    ((T *)a.to)[at] = narrow<T>(sum);
}

// x -> patches[groups, windows, taps, channels]
template <class T> OW_DEVICE void unfold(const ow_window_arguments &a) {
    with_own_piece<T>(a.pieces, [&](auto width, i64 row, i64 channel) {
        constexpr int W = WIDTH_OF(width);
        const i64 patch = row / a.taps, group = patch / a.windows;
        const i64 pixel = pixel_under(a, patch - group * a.windows, row - patch * a.taps);
        pack<T, W> items = {};
        if (pixel >= 0)
            items = read<W>((const T *)a.from + (pixel * a.groups + group) * a.channels + channel);
        write((T *)a.to + row * a.channels + channel, items);
    });
}

// The gradient of that.
template <class T> OW_DEVICE void fold(const ow_window_arguments &a) {
    with_own_piece<T>(a.pieces, [&](auto width, i64 row, i64 channel) {
        constexpr int W = WIDTH_OF(width);
        const i64 pixel = row / a.groups, first = (row - pixel * a.groups) * a.windows;
        pack<wide<T>, W> sums = {};
        each_window_over_pixel(a, pixel, [&](i64 window, i64 tap) {
            const i64 at = ((first + window) * a.taps + tap) * a.channels + channel;
            const auto items = read_wide<W>((const T *)a.from + at);
            each<W>([&](int i) { sums[i] += items[i]; });
        });
        write_each<W>((T *)a.to + row * a.channels + channel, [&](int i) { return sums[i]; });
    });
}

// ---- Where each channel has a filter of its own, there is no product to speak of

template <class T> OW_DEVICE void depthwise(const ow_window_arguments &a) {
    const i64 at = thread_in_grid(), channel = at % a.groups;
    if (at >= a.pieces.count)
        return;
    wide<T> sum = 0;
    for (u32 tap = 0; tap < a.taps; tap++) {
        const i64 pixel = pixel_under(a, at / a.groups, tap);
        if (pixel >= 0)
            sum += widen(((const T *)a.from)[pixel * a.groups + channel]) *
                   widen(((const T *)a.other)[channel * a.taps + tap]);
    }
    ((wide<T> *)a.to)[at] = sum;
}

template <class T> OW_DEVICE void depthwise_back(const ow_window_arguments &a) {
    sum_over_windows<wide<T>>(a, [&](i64 window, i64 tap, i64 channel) {
        return widen(((const T *)a.from)[window * a.groups + channel]) *
               widen(((const T *)a.other)[channel * a.taps + tap]);
    });
}

// (x, dy) -> [chunks of the windows, channels, taps]
template <class T> OW_DEVICE void depthwise_filters(const ow_window_arguments &a) {
    const i64 at = thread_in_grid(), channel = at % a.groups;
    if (at >= a.pieces.count)
        return;
    const i64 tap = at / a.groups % a.taps, chunk = at / a.groups / a.taps;
    const i64 end = smaller((chunk + 1) * OW_FILTER_CHUNK, a.windows);
    wide<T> sum = 0;
    for (i64 window = chunk * OW_FILTER_CHUNK; window < end; window++) {
        const i64 pixel = pixel_under(a, window, tap);
        if (pixel >= 0)
            sum += widen(((const T *)a.from)[pixel * a.groups + channel]) *
                   widen(((const T *)a.other)[window * a.groups + channel]);
    }
    ((wide<T> *)a.to)[(chunk * a.groups + channel) * a.taps + tap] = sum;
}

// ---- Max pooling

OW_DEVICE void max_pool(const ow_window_arguments &a) {
    const i64 at = thread_in_grid();
    if (at >= a.pieces.count)
        return;
    f32 best = -infinity();
    i32 winner = -1;
    for (u32 tap = 0; tap < a.taps && best == best; tap++) {
        const i64 pixel = pixel_under(a, at / a.channels, tap);
        if (pixel < 0)
            continue;
        const f32 next = ((const f32 *)a.from)[pixel * a.channels + at % a.channels];
        if (winner < 0 || !(next <= best))
            best = next, winner = tap;
    }
    ((f32 *)a.to)[at] = best;
    ((i32 *)a.other)[at] = larger(winner, 0);
}

OW_DEVICE void max_pool_grad(const ow_window_arguments &a) {
    sum_over_windows<f32>(a, [&](i64 window, i64 tap, i64 channel) {
        const i64 from = window * a.channels + channel;
        return ((const i32 *)a.other)[from] == tap ? ((const f32 *)a.from)[from] : 0;
    });
}
