// Scatters that combine the rows which meet at one place.
#pragma once

#include "core/graph/builder.h"

typedef enum ow_scattering {
    OW_SCATTER_OVER,
    OW_SCATTER_SUM,
    OW_SCATTER_PRODUCT,
    OW_SCATTER_MAX,
    OW_SCATTER_MIN,
    OW_SCATTER_MEAN,
} ow_scattering;

// (base[R, C], places[N], rows[N, C]). The base's own row counts as one of those that meet.
ow_value ow_scatter_by(ow_graph *g, ow_scattering how, ow_value base, ow_value places,
                       ow_value rows);
