// Builds convolution and pooling, on images of f32 or f64 as window.h describes them.
#pragma once

#include "core/graph/builder.h"
#include "core/graph/window.h"

// Between ONNX's [N, C, ...] and an image.
static inline ow_value ow_channels_last(ow_graph *g, ow_value x) {
    return ow_move_axis(g, x, 1, -1);
}

static inline ow_value ow_channels_first(ow_graph *g, ow_value image) {
    return ow_move_axis(g, image, -1, 1);
}

// The image's type, with all the windows that fit along each spatial axis.
ow_type ow_windows_type(ow_graph *g, const ow_type *image, const ow_window *window);

// `w` is [features, channels of a group, taps...].
ow_value ow_convolve(ow_graph *g, ow_value image, ow_value w, const ow_window *window);
// The gradient, by an image of this type, of that.
ow_value ow_convolve_back(ow_graph *g, ow_value y, ow_value w, const ow_window *window,
                          ow_type image);
ow_value ow_sum_pool(ow_graph *g, ow_value image, int64_t channels, ow_window window);
// The number of each winner's tap is its sibling.
ow_value ow_max_pool(ow_graph *g, ow_value image, const ow_window *window);
void ow_spell_max_pool(ow_graph *g, ow_value image, const ow_window *window, ow_value *outputs);

// Both are [windows of one image, taps].
typedef struct ow_taps {
    ow_value places; // In row-major order, and 0 for a tap outside the image.
    ow_value is_inside;
} ow_taps;

ow_taps ow_taps_of(ow_graph *g, const ow_type *image, const ow_window *window);
