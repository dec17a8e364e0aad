#include "core/graph/window.h"

ow_geometry ow_geometry_of(const ow_task *task) {
    const ow_window *window = task->attrs.data;
    const ow_view *in = task->inputs, *out = task->outputs;
    ow_geometry g = {.groups = window->groups, .places = 1, .windows = 1, .taps = 1};
    switch (task->op) {
    case OW_OP_Conv: g.x = &in[0], g.w = &in[1], g.y = out; break;
    case OW_OP_ConvInputGrad: g.x = out, g.w = &in[1], g.y = &in[0]; break;
    case OW_OP_ConvWeightGrad: g.x = &in[0], g.w = out, g.y = &in[1]; break;
    case OW_OP_MaxPool: g.x = &in[0], g.y = out; break;
    default: g.x = out, g.y = &in[0];
    }
    int last = g.x->rank - 1;
    g.batch = g.x->shape[0];
    g.channels = g.x->shape[last] / g.groups;
    g.features = g.y->shape[last] / g.groups;
    for (int i = 0, axis = last - OW_WINDOW_AXES; i < OW_WINDOW_AXES; i++, axis++) {
        g.axes[i] = axis > 0 ? window->axes[axis - 1] : (ow_window_axis){1, 1, 1};
        g.places *= g.sizes[i] = axis > 0 ? g.x->shape[axis] : 1;
        g.windows *= g.counts[i] = axis > 0 ? g.y->shape[axis] : 1;
        g.taps *= g.axes[i].taps;
    }
    return g;
}

// ---- The evaluator. A pixel is a place of an image or of a result, counted through the batch.

// The pixel of x under a tap of a pixel of y, or -1.
static int64_t pixel_under(const ow_geometry *g, int64_t window, int64_t tap) {
    int64_t pixel = 0, step = 1;
    for (int i = OW_WINDOW_AXES - 1; i >= 0; i--) {
        const ow_window_axis *a = &g->axes[i];
        int64_t at = window % g->counts[i] * a->stride + tap % a->taps * a->dilation - a->before;
        if (at < 0 || at >= g->sizes[i])
            return -1;
        pixel += at * step;
        step *= g->sizes[i], window /= g->counts[i], tap /= a->taps;
    }
    return pixel + window * step;
}

// The pixel of y that has a tap over a pixel of x, or -1.
static int64_t window_over(const ow_geometry *g, int64_t pixel, int64_t tap) {
    int64_t window = 0, step = 1;
    for (int i = OW_WINDOW_AXES - 1; i >= 0; i--) {
        const ow_window_axis *a = &g->axes[i];
        int64_t start = pixel % g->sizes[i] + a->before - tap % a->taps * a->dilation;
        if (start < 0 || start % a->stride != 0 || start / a->stride >= g->counts[i])
            return -1;
        window += start / a->stride * step;
        step *= g->counts[i], pixel /= g->sizes[i], tap /= a->taps;
    }
    return window + pixel * step;
}

static double real_at(const ow_view *view, int64_t offset) {
    ow_number number = {0};
    ow_load_numbers(view->dtype, ow_view_at(view, offset), 1, 1, &number);
    return number.real;
}

static double of_x(const ow_geometry *g, int64_t pixel, int64_t group, int64_t channel) {
    return real_at(g->x, (pixel * g->groups + group) * g->channels + channel);
}

static double of_y(const ow_geometry *g, int64_t window, int64_t group, int64_t feature) {
    return real_at(g->y, (window * g->groups + group) * g->features + feature);
}

static double of_w(const ow_geometry *g, int64_t group, int64_t feature, int64_t channel,
                   int64_t tap) {
    return real_at(g->w, ((group * g->features + feature) * g->channels + channel) * g->taps + tap);
}

static double result_element(const ow_geometry *g, int64_t at) {
    int64_t feature = at % g->features, group = at / g->features % g->groups;
    double sum = 0;
    for (int64_t tap = 0; tap < g->taps; tap++) {
        int64_t pixel = pixel_under(g, at / g->features / g->groups, tap);
        for (int64_t channel = 0; pixel >= 0 && channel < g->channels; channel++)
            sum += of_x(g, pixel, group, channel) * of_w(g, group, feature, channel, tap);
    }
    return sum;
}

static double input_element(const ow_geometry *g, int64_t at) {
    int64_t channel = at % g->channels, group = at / g->channels % g->groups;
    double sum = 0;
    for (int64_t tap = 0; tap < g->taps; tap++) {
        int64_t window = window_over(g, at / g->channels / g->groups, tap);
        for (int64_t feature = 0; window >= 0 && feature < g->features; feature++)
            sum += of_y(g, window, group, feature) * of_w(g, group, feature, channel, tap);
    }
    return sum;
}

static double weight_element(const ow_geometry *g, int64_t at) {
    int64_t channel = at / g->taps % g->channels, filter = at / g->taps / g->channels;
    int64_t group = filter / g->features, feature = filter % g->features;
    double sum = 0;
    for (int64_t window = 0; window < g->batch * g->windows; window++) {
        int64_t pixel = pixel_under(g, window, at % g->taps);
        if (pixel >= 0)
            sum += of_x(g, pixel, group, channel) * of_y(g, window, group, feature);
    }
    return sum;
}

void ow_evaluate_convolution(const ow_task *task) {
    const ow_geometry g = ow_geometry_of(task);
    const ow_view *out = task->outputs;
    for (int64_t at = 0, count = ow_view_elements(out); at < count; at++) {
        ow_number sum = {.real = out == g.y   ? result_element(&g, at)
                                 : out == g.x ? input_element(&g, at)
                                              : weight_element(&g, at)};
        ow_cast_numbers(OW_F64, out->dtype, &sum, 1);
        ow_store_numbers(out->dtype, &sum, 1, ow_view_at(out, at), 1);
    }
}
