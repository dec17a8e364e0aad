#include "core/onnx/lower/scatter.h"

#include "core/onnx/lower/lowering.h"

// Sorts the rows by place, and runs through those of each place. Only the last of them, which has
// taken in all the others, is written; the rest go to a spare row.
static ow_value scatter_combined(ow_graph *g, ow_combiner *combine, ow_value base, ow_value places,
                                 ow_value rows) {
    const ow_dim zero = ow_dim_of(0), one = ow_dim_of(1), count = ow_size(places, 0);
    ow_value order = ow_sort(g, places, 0, count, false),
             spare = ow_dim_scalar(g, ow_size(base, 0));
    places = ow_gather(g, places, order);
    rows = ow_running(g, combine, ow_gather(g, rows, order), places);
    rows = combine(g, ow_gather(g, base, places), rows);
    ow_value next = ow_slice(g, ow_pad(g, places, 0, zero, one, spare), 0, one, count, 1);
    places = ow_where(g, ow_equal(g, places, next), spare, places);
    ow_value y =
        ow_scatter(g, ow_pad(g, base, 0, zero, one, ow_like(g, base, 0)), places, rows, false);
    return ow_slice(g, y, 0, zero, ow_size(base, 0), 1);
}

static ow_value larger(ow_graph *g, ow_value a, ow_value b) {
    return ow_binary(g, OW_OP_Max, a, b);
}

static ow_value smaller(ow_graph *g, ow_value a, ow_value b) {
    return ow_binary(g, OW_OP_Min, a, b);
}

// The mean of the elements that count. That of integers is rounded down.
static ow_value scatter_mean(ow_graph *g, ow_value base, ow_value base_counts, ow_value places,
                             ow_value rows, ow_value row_counts) {
    ow_dtype wide = ow_is_float(ow_dtype_of(base)) ? ow_wide_dtype(ow_dtype_of(base)) : OW_I64;
    ow_value sum = ow_only_where(g, base_counts, ow_cast(g, base, wide));
    sum = ow_scatter(g, sum, places, ow_only_where(g, row_counts, ow_cast(g, rows, wide)), true);
    ow_value count = ow_cast(g, base_counts, wide);
    count = ow_scatter(g, count, places, ow_cast(g, row_counts, wide), true);
    ow_value mean = ow_div(g, sum, count);
    if (wide == OW_I64) // Div rounds towards 0.
        mean = ow_sub(g, mean, ow_cast(g, ow_less(g, sum, ow_mul(g, mean, count)), wide));
    return ow_cast(g, mean, ow_dtype_of(base));
}

// Equal extremes share the gradient, as in PyTorch.
static ow_value scatter_extreme(ow_graph *g, ow_combiner *choose, ow_value base, ow_value places,
                                ow_value rows) {
    ow_value fixed_base = ow_detach(g, base);
    ow_value y = scatter_combined(g, choose, fixed_base, places, ow_detach(g, rows));
    ow_value base_wins = ow_equal(g, base, y),
             row_wins = ow_equal(g, rows, ow_gather(g, y, places));
    return ow_with_gradient_of(g, y, scatter_mean(g, base, base_wins, places, rows, row_wins));
}

static ow_value all_of(ow_graph *g, ow_value x) {
    return ow_full(g, ow_with_dtype(x->type, OW_BOOL), true);
}

ow_value ow_scatter_by(ow_graph *g, ow_scattering how, ow_value base, ow_value places,
                       ow_value rows) {
    switch (how) {
    case OW_SCATTER_PRODUCT: return scatter_combined(g, ow_mul, base, places, rows);
    case OW_SCATTER_MAX: return scatter_extreme(g, larger, base, places, rows);
    case OW_SCATTER_MIN: return scatter_extreme(g, smaller, base, places, rows);
    case OW_SCATTER_MEAN: {
        ow_value base_counts = all_of(g, base);
        return scatter_mean(g, base, base_counts, places, rows, all_of(g, rows));
    }
    default: return ow_scatter(g, base, places, rows, how == OW_SCATTER_SUM);
    }
}
