// The geometry of convolution and pooling. An image is [N, one to three spatial axes, C], with its
// channels last, so that kernels have long rows whatever its size. Windows slide over it, and the
// result has a place for each.
#pragma once

#include "core/graph/op.h"

enum { OW_WINDOW_AXES = 3 };

// Tap t of window i lies at i * stride + t * dilation - before. One outside the image reads
// nothing. There are as many windows as fit between the two paddings.
typedef struct ow_window_axis {
    int64_t taps, stride, dilation, before, after;
} ow_window_axis;

// What the `data` of such an operation points to.
typedef struct ow_window {
    int64_t groups;
    ow_window_axis axes[OW_WINDOW_AXES]; // One for each spatial axis, and then zeros.
} ow_window;

static inline int64_t ow_window_span(const ow_window_axis *axis) {
    return (axis->taps - 1) * axis->dilation + 1;
}

static inline bool ow_is_convolution(ow_op op) {
    return op == OW_OP_Conv || op == OW_OP_ConvInputGrad || op == OW_OP_ConvWeightGrad;
}

// A task's window, seen as having three spatial axes, of which the first may be of size 1.
typedef struct ow_geometry {
    const ow_view *x, *w, *y; // The operands, or the gradients that take their places.
    int64_t batch, groups;
    int64_t channels, features; // Of one group, in x and in y.
    ow_window_axis axes[OW_WINDOW_AXES];
    int64_t sizes[OW_WINDOW_AXES], counts[OW_WINDOW_AXES]; // Of x and of y,
    int64_t places, windows, taps;                         // and the products over all axes.
} ow_geometry;

ow_geometry ow_geometry_of(const ow_task *task);

// The host's evaluator for Conv and its gradients.
void ow_evaluate_convolution(const ow_task *task);
