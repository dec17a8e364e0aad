// Cuts a view into bands, so that work on a large tensor needs no memory of its size.
#pragma once

#include "core/base/view.h"

enum { OW_BAND_BYTES = 4 << 20 };

// The places from `first` on along one axis.
ow_view ow_view_part(const ow_view *view, int axis, int64_t first, int64_t count);

typedef struct ow_bands {
    int axis;
    int64_t width, count;
} ow_bands;

// Each band of this view lies together in memory, and has about OW_BAND_BYTES.
ow_bands ow_bands_of(const ow_view *view);
// Of any view that has the same shape.
ow_view ow_band(const ow_view *view, ow_bands bands, int64_t index);
