// Prints Conv and its gradients. ONNX's attributes cannot follow a dynamic size, so the gradients
// are computed large enough for any, and then cut.
#include "core/graph/builder.h"
#include "core/graph/window.h"
#include "core/onnx/print/printer.h"

// Moves one axis, as ow_move_axis does.
static ow_name print_move(ow_composer *c, ow_name x, int rank, int from, int to) {
    int64_t order[OW_MAX_RANK];
    for (int axis = 0, next = 0; axis < rank; axis++) {
        next += next == from;
        order[axis] = axis == to ? from : next++;
    }
    ow_name y = OW_NODE(c, "Transpose", x);
    ow_put_ints(c, "perm", order, (size_t)rank);
    return y;
}

static ow_name print_channels_at(ow_printer *p, ow_value image, int axis) {
    int rank = ow_rank(image);
    return print_move(&p->composer, ow_print_in_full(p, image), rank, rank - 1, axis);
}

static void put_window(ow_composer *c, const ow_window *window, size_t axes) {
    int64_t strides[OW_WINDOW_AXES], dilations[OW_WINDOW_AXES], pads[2 * OW_WINDOW_AXES];
    for (size_t i = 0; i < axes; i++) {
        const ow_window_axis *a = &window->axes[i];
        strides[i] = a->stride, dilations[i] = a->dilation;
        pads[i] = a->before, pads[axes + i] = a->after;
    }
    ow_put_int(c, "group", window->groups);
    ow_put_ints(c, "strides", strides, axes);
    ow_put_ints(c, "dilations", dilations, axes);
    ow_put_ints(c, "pads", pads, 2 * axes);
}

// Keeps the first places of the spatial axes of [N, C, ...].
static ow_name print_cut(ow_composer *c, ow_name x, const ow_dim *sizes, int axes) {
    ow_name starts = ow_print_integers(c, (int64_t[OW_WINDOW_AXES]){0}, axes);
    ow_name ends = ow_print_sizes(c, sizes, axes);
    return OW_NODE(c, "Slice", x, starts, ends, ow_print_integers(c, (int64_t[]){2, 3, 4}, axes));
}

static ow_name print_conv(ow_printer *p, const ow_node *node, int axes) {
    ow_composer *c = &p->composer;
    ow_name x = print_channels_at(p, node->inputs[0], 1);
    ow_name y = OW_NODE(c, "Conv", x, ow_print_in_full(p, node->inputs[1]));
    put_window(c, node->attrs.data, (size_t)axes);
    return y;
}

// Up to a stride less one of the last places lie under no window.
static ow_name print_input_gradient(ow_printer *p, const ow_node *node, int axes) {
    ow_composer *c = &p->composer;
    ow_window window = *(const ow_window *)node->attrs.data;
    int64_t extra[OW_WINDOW_AXES];
    for (int i = 0; i < axes; i++) {
        extra[i] = window.axes[i].stride - 1;
        window.axes[i].after = 0;
    }
    ow_name dy = print_channels_at(p, node->inputs[0], 1);
    ow_name dx = OW_NODE(c, "ConvTranspose", dy, ow_print_in_full(p, node->inputs[1]));
    put_window(c, &window, (size_t)axes);
    ow_put_ints(c, "output_padding", extra, (size_t)axes);
    return print_cut(c, dx, &node->outputs->type.dims[1], axes);
}

// dy is the filter, the examples are the channels, and the strides and dilations change places.
static ow_name print_weight_gradient(ow_printer *p, const ow_node *node, int axes) {
    ow_composer *c = &p->composer;
    ow_window window = *(const ow_window *)node->attrs.data;
    ow_value image = node->inputs[0];
    ow_dim groups = ow_dim_of(window.groups), channels = ow_size(node->outputs, 1);
    ow_type grouped = OW_SHAPE(groups, channels, ow_size(image, 0));
    ow_type swapped = OW_SHAPE(channels, ow_dim_mul(groups, ow_size(image, 0)));
    ow_append_axes(c->g, &grouped, &image->type, 1, axes + 1);
    ow_append_axes(c->g, &swapped, &image->type, 1, axes + 1);
    ow_name x = print_channels_at(p, image, 0);
    if (window.groups > 1)
        x = ow_print_reshape(c, print_move(c, ow_print_reshape(c, x, &grouped), axes + 3, 1, 0),
                             &swapped);
    for (int i = 0; i < axes; i++) {
        ow_window_axis *a = &window.axes[i];
        *a = (ow_window_axis){0, a->dilation, a->stride, a->before, a->after};
    }
    ow_name dw = OW_NODE(c, "Conv", x, print_channels_at(p, node->inputs[1], 0));
    put_window(c, &window, (size_t)axes);
    return print_move(c, print_cut(c, dw, &node->outputs->type.dims[2], axes), axes + 2, 1, 0);
}

ow_name ow_print_convolution(ow_printer *p, const ow_node *node) {
    int rank = ow_rank(node->outputs), axes = rank - 2;
    if (node->op == OW_OP_ConvWeightGrad)
        return print_weight_gradient(p, node, axes);
    ow_name y =
        node->op == OW_OP_Conv ? print_conv(p, node, axes) : print_input_gradient(p, node, axes);
    return print_move(&p->composer, y, rank, 1, rank - 1);
}
