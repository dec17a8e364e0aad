// Builds reductions, matrix products, gathers and scatters.
#include "core/graph/batch_axis.h"
#include "core/graph/unsigned.h"

// A node reduces one run of neighbouring axes.
static ow_value reduce_runs(ow_graph *g, ow_reduction reduction, ow_value x, ow_axes axes) {
    for (int end = ow_rank(x); end > 0; end--) {
        int axis = end;
        ow_type type = x->type;
        while (axis > 0 && (axes >> (axis - 1) & 1))
            type.dims[--axis] = ow_dim_of(1);
        if (!ow_same_shape(&type, &x->type)) {
            ow_attrs attrs = {.reduction = reduction, .axis = axis, .axis_count = end - axis};
            x = ow_build(g, OW_OP_Reduce, &attrs, &x, 1, type);
            reduction = reduction == OW_SUM_OF_SQUARES ? OW_SUM : reduction;
        }
        end = axis;
    }
    return reduction == OW_SUM_OF_SQUARES ? ow_mul(g, x, x) : x;
}

ow_value ow_reduce(ow_graph *g, ow_reduction reduction, ow_value x, ow_axes axes) {
    if (ow_dtype_of(x) == OW_U64 && (reduction == OW_MAX || reduction == OW_MIN))
        return ow_from_signed_order(g, ow_reduce(g, reduction, ow_in_signed_order(g, x), axes));
    ow_value y = reduce_runs(g, reduction, ow_show_examples(g, x, axes), axes);
    return ow_rank(x) == 0 ? ow_reshape(g, y, OW_SCALAR_SHAPE) : y;
}

ow_value ow_sum(ow_graph *g, ow_value x, ow_axes axes) {
    return ow_reduce(g, OW_SUM, x, axes);
}

ow_dim ow_reduced_count(ow_value x, ow_axes axes) {
    ow_dim count = ow_dim_of(1);
    for (int axis = 0; axis < ow_rank(x); axis++)
        if (axes >> axis & 1)
            count = ow_dim_mul(count, ow_size(x, axis));
    return count;
}

ow_value ow_mean(ow_graph *g, ow_value x, ow_axes axes) {
    ow_dim count = ow_reduced_count(x, axes);
    ow_dtype wide = ow_wide_dtype(ow_dtype_of(x)); // A count does not fit in 16 bits.
    ow_value sum = ow_sum(g, ow_cast(g, x, wide), axes);
    ow_value mean = ow_div(g, sum, ow_cast(g, ow_dim_scalar(g, count), wide));
    return ow_cast(g, mean, ow_dtype_of(x));
}

ow_value ow_total(ow_graph *g, ow_value x) {
    return ow_reshape(g, ow_sum(g, x, OW_ALL_AXES), OW_SCALAR_SHAPE);
}

ow_value ow_argmax(ow_graph *g, ow_value x, int axis) {
    axis = ow_axis(g, axis, ow_rank(x));
    x = ow_detach(g, x);
    ow_value wins = ow_equal(g, x, ow_reduce(g, OW_MAX, x, 1U << axis));
    if (ow_is_float(ow_dtype_of(x))) // The maximum of a row with a NaN equals nothing.
        wins = ow_or(g, wins, ow_not(g, ow_equal(g, x, x)));
    ow_value places = ow_positions(g, OW_I64, &x->type, axis);
    ow_value beyond = ow_dim_scalar(g, ow_size(x, axis));
    return ow_reduce(g, OW_MIN, ow_where(g, wins, places, beyond), 1U << axis);
}

ow_value ow_cumsum(ow_graph *g, ow_value x, int axis) {
    return ow_build(g, OW_OP_CumSum, &(ow_attrs){.axis = ow_axis(g, axis, ow_rank(x))}, &x, 1,
                    x->type);
}

ow_value ow_sort(ow_graph *g, ow_value x, int axis, ow_dim count, bool is_falling) {
    x = ow_move_axis(g, ow_detach(g, x), axis, -1);
    ow_value rows = ow_as_matrix(g, x, -1);
    ow_value order = ow_build(g, OW_OP_Sort, &(ow_attrs){.step = is_falling ? -1 : 1}, &rows, 1,
                              ow_with_dtype(ow_with_size(rows->type, 1, count), OW_I64));
    return ow_move_axis(g, ow_reshape(g, order, ow_with_size(x->type, -1, count)), -1, axis);
}

// ---- Matrix products

static ow_type leading_axes(ow_graph *g, ow_value x, int count) {
    ow_type shape = {ow_dtype_of(x)};
    ow_append_axes(g, &shape, &x->type, 0, count);
    return shape;
}

static ow_type stack_of(ow_graph *g, ow_type stack, ow_dim rows, ow_dim columns) {
    ow_append_axis(g, &stack, rows);
    ow_append_axis(g, &stack, columns);
    return stack;
}

ow_value ow_matmul(ow_graph *g, ow_value a, ow_value b) {
    ow_dim inner = ow_size(a, -1);
    if (ow_rank(a) == 0 || ow_rank(b) == 0 || ow_dtype_of(a) != ow_dtype_of(b) ||
        ow_dim_equals(inner, ow_size(b, ow_rank(b) == 1 ? 0 : -2)) == OW_NO)
        return ow_reject(g, OW_INVALID_MODEL, "%s cannot be multiplied by %s",
                         ow_value_text(a).chars, ow_value_text(b).chars);
    if (ow_rank(b) == 1)
        return ow_squeeze(g, ow_matmul(g, a, ow_unsqueeze(g, b, 1)), -1);
    if (ow_rank(a) == 1)
        return ow_squeeze(g, ow_matmul(g, ow_unsqueeze(g, a, 0), b), -2);
    ow_dim rows = ow_size(a, -2), columns = ow_size(b, -1);
    if (ow_rank(a) > 2 && ow_rank(b) == 2) // One tall product, whose gradient needs no sum.
        return ow_reshape(g, ow_matmul(g, ow_as_matrix(g, a, -1), b),
                          ow_with_size(a->type, -1, columns));

    ow_type of_a = leading_axes(g, a, ow_rank(a) - 2), of_b = leading_axes(g, b, ow_rank(b) - 2);
    ow_type stack = ow_broadcast_shape(g, &of_a, &of_b);
    a = ow_expand(g, a, stack_of(g, stack, rows, inner));
    b = ow_expand(g, ow_require_size(g, b, -2, inner), stack_of(g, stack, inner, columns));
    return ow_build(g, OW_OP_MatMul, NULL, (ow_value[]){a, b}, 2,
                    stack_of(g, stack, rows, columns));
}

// ---- Indices

ow_value ow_index(ow_graph *g, ow_value x, ow_dim size, bool wraps, const char *what) {
    if (ow_is_float(ow_dtype_of(x)))
        return ow_reject(g, OW_INVALID_MODEL, "the indices %s are not integers",
                         ow_value_text(x).chars);
    ow_attrs attrs = {.size = size, .wraps = wraps, .data = ow_intern(g, what, strlen(what) + 1)};
    ow_value wide = ow_cast(g, x, OW_I64);
    return ow_build(g, OW_OP_Index, &attrs, &wide, 1, wide->type);
}

ow_value ow_gather(ow_graph *g, ow_value table, ow_value indices) {
    ow_type shape = indices->type;
    ow_append_axes(g, &shape, &table->type, 1, ow_rank(table));
    ow_value matrix = ow_as_matrix(g, table, 1), list = ow_flatten(g, indices);
    ow_value rows = ow_build(g, OW_OP_Gather, NULL, (ow_value[]){matrix, list}, 2,
                             ow_with_size(matrix->type, 0, ow_size(list, 0)));
    return ow_reshape(g, rows, shape);
}

ow_value ow_scatter(ow_graph *g, ow_value base, ow_value indices, ow_value rows, bool adds) {
    if (ow_dtype_of(rows) != ow_dtype_of(base))
        return ow_reject(g, OW_INVALID_MODEL, "%s cannot be written into %s",
                         ow_value_text(rows).chars, ow_value_text(base).chars);
    ow_value matrix = ow_as_matrix(g, base, 1), list = ow_flatten(g, indices);
    rows = ow_reshape(g, rows, OW_SHAPE(ow_size(list, 0), ow_size(matrix, 1)));
    ow_value result = ow_build(g, OW_OP_Scatter, &(ow_attrs){.adds = adds},
                               (ow_value[]){matrix, list, rows}, 3, matrix->type);
    return ow_reshape(g, result, base->type);
}
