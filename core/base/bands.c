#include "core/base/bands.h"

#include "core/base/numbers.h"

ow_view ow_view_part(const ow_view *view, int axis, int64_t first, int64_t count) {
    ow_view part = *view;
    part.data = ow_view_at(view, first * view->strides[axis]);
    part.shape[axis] = count;
    return part;
}

ow_bands ow_bands_of(const ow_view *view) {
    int64_t bytes = (int64_t)ow_view_bytes(view);
    if (bytes <= OW_BAND_BYTES)
        return (ow_bands){.count = 1};
    int axis = 0;
    for (int i = 1; i < view->rank; i++)
        if (view->shape[i] > 1 &&
            (view->shape[axis] == 1 || view->strides[i] > view->strides[axis]))
            axis = i;
    int64_t width = ow_max_i64(OW_BAND_BYTES / (bytes / view->shape[axis]), 1);
    return (ow_bands){axis, width, ow_ceil_div(view->shape[axis], width)};
}

ow_view ow_band(const ow_view *view, ow_bands bands, int64_t index) {
    int64_t first = index * bands.width;
    return bands.count == 1
               ? *view
               : ow_view_part(view, bands.axis, first,
                              ow_min_i64(bands.width, view->shape[bands.axis] - first));
}
