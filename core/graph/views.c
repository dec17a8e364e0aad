// Builds views, and reasons about shapes.
#include "core/graph/builder.h"

ow_type ow_with_size(ow_type type, int axis, ow_dim size) {
    int at = axis < 0 ? axis + type.rank : axis;
    if (at >= 0 && at < type.rank)
        type.dims[at] = size;
    return type;
}

ow_type ow_with_dtype(ow_type type, ow_dtype dtype) {
    type.dtype = dtype;
    return type;
}

void ow_append_axis(ow_graph *g, ow_type *type, ow_dim size) {
    if (type->rank == OW_MAX_RANK)
        ow_reject(g, OW_UNSUPPORTED, "a tensor would have more than %d axes", OW_MAX_RANK);
    else
        type->dims[type->rank++] = size;
}

void ow_append_axes(ow_graph *g, ow_type *type, const ow_type *from, int first, int end) {
    for (int axis = first < 0 ? 0 : first; axis < end && axis < from->rank; axis++)
        ow_append_axis(g, type, from->dims[axis]);
}

int ow_axis(ow_graph *g, int64_t axis, int rank) {
    if (axis >= -rank && axis < rank)
        return (int)(axis < 0 ? axis + rank : axis);
    ow_reject(g, OW_INVALID_MODEL, "axis %" PRId64 " is out of range for rank %d", axis, rank);
    return 0;
}

static ow_value view(ow_graph *g, ow_op op, const ow_attrs *attrs, ow_value x, ow_type shape) {
    return ow_build(g, op, attrs, &x, 1, ow_with_dtype(shape, ow_dtype_of(x)));
}

// ---- Reshaping

ow_value ow_reshape(ow_graph *g, ow_value x, ow_type shape) {
    if (ow_dim_equals(ow_elements(x), ow_type_product(&shape, 0, shape.rank)) == OW_NO)
        return ow_reject(g, OW_INVALID_MODEL, "%s cannot take the shape %s", ow_value_text(x).chars,
                         ow_type_text(&shape).chars);
    return view(g, OW_OP_Reshape, NULL, x, shape);
}

ow_value ow_flatten(ow_graph *g, ow_value x) {
    return view(g, OW_OP_Reshape, NULL, x, OW_SHAPE(ow_elements(x)));
}

ow_value ow_as_matrix(ow_graph *g, ow_value x, int first_column_axis) {
    int split = first_column_axis < 0 ? first_column_axis + ow_rank(x) : first_column_axis;
    split = (int)ow_max_i64(0, ow_min_i64(split, ow_rank(x)));
    ow_dim rows = ow_type_product(&x->type, 0, split);
    ow_dim columns = ow_type_product(&x->type, split, ow_rank(x));
    return view(g, OW_OP_Reshape, NULL, x, OW_SHAPE(rows, columns));
}

ow_value ow_unsqueeze(ow_graph *g, ow_value x, int axis) {
    axis = ow_axis(g, axis, ow_rank(x) + 1);
    ow_type shape = {0};
    ow_append_axes(g, &shape, &x->type, 0, axis);
    ow_append_axis(g, &shape, ow_dim_of(1));
    ow_append_axes(g, &shape, &x->type, axis, ow_rank(x));
    return view(g, OW_OP_Reshape, NULL, x, shape);
}

ow_value ow_squeeze(ow_graph *g, ow_value x, int axis) {
    axis = ow_axis(g, axis, ow_rank(x));
    ow_type shape = {0};
    ow_append_axes(g, &shape, &x->type, 0, axis);
    ow_append_axes(g, &shape, &x->type, axis + 1, ow_rank(x));
    return view(g, OW_OP_Reshape, NULL, ow_require_size(g, x, axis, ow_dim_of(1)), shape);
}

ow_value ow_require_size(ow_graph *g, ow_value x, int axis, ow_dim size) {
    if (ow_dim_equals(ow_size(x, axis), size) == OW_NO)
        return ow_reject(g, OW_INVALID_MODEL, "axis %d of %s should have size %s", axis,
                         ow_value_text(x).chars, ow_dim_text(size).chars);
    return view(g, OW_OP_Reshape, NULL, x, ow_with_size(x->type, axis, size));
}

// ---- Reordering and cutting

ow_value ow_permute(ow_graph *g, ow_value x, const uint8_t *order) {
    ow_attrs attrs = {0};
    ow_type shape = x->type;
    for (int axis = 0; axis < shape.rank; axis++) {
        attrs.order[axis] = order[axis];
        shape.dims[axis] = x->type.dims[order[axis]];
    }
    return view(g, OW_OP_Permute, &attrs, x, shape);
}

ow_value ow_move_axis(ow_graph *g, ow_value x, int from, int to) {
    from = ow_axis(g, from, ow_rank(x));
    to = ow_axis(g, to, ow_rank(x));
    uint8_t order[OW_MAX_RANK] = {0};
    for (int axis = 0, next = 0; axis < ow_rank(x); axis++) {
        next += next == from;
        order[axis] = (uint8_t)(axis == to ? from : next++);
    }
    return ow_permute(g, x, order);
}

ow_value ow_transpose(ow_graph *g, ow_value x) {
    return ow_move_axis(g, x, -1, -2);
}

ow_value ow_slice(ow_graph *g, ow_value x, int axis, ow_dim start, ow_dim count, int64_t step) {
    ow_attrs attrs = {.axis = ow_axis(g, axis, ow_rank(x)), .start = start};
    attrs.step = ow_dim_is(count, 1) ? 1 : step;
    return view(g, OW_OP_Slice, &attrs, x, ow_with_size(x->type, axis, count));
}

ow_value ow_reverse(ow_graph *g, ow_value x, int axis) {
    ow_dim size = ow_size(x, axis);
    return ow_slice(g, x, axis, ow_dim_sub(size, ow_dim_of(1)), size, -1);
}

ow_value ow_detach(ow_graph *g, ow_value x) {
    return x->needs_gradient ? view(g, OW_OP_Detach, NULL, x, x->type) : x;
}

ow_value ow_afresh(ow_graph *g, ow_value x) {
    return ow_emit(g, OW_OP_Detach, &(ow_attrs){.index = 1}, &x, 1, &x->type, 1);
}

// ---- Broadcasting

static bool broadcast_size(ow_dim a, ow_dim b, ow_dim *out) {
    const ow_dim one = ow_dim_of(1);
    if (ow_dim_same(a, b) || ow_dim_is(a, 1) || ow_dim_is(b, 1)) {
        *out = ow_dim_is(a, 1) ? b : a;
        return true;
    }
    *out = ow_dim_is_constant(b) ? b : a;
    ow_answer equal = ow_dim_equals(a, b);
    if (equal == OW_UNKNOWN && !ow_dim_is_constant(*out))
        *out = ow_dim_max(a, b);
    if (equal != OW_NO)
        return true;
    bool a_repeats = ow_dim_equals(a, one) != OW_NO;
    *out = a_repeats ? b : a;
    return a_repeats || ow_dim_equals(b, one) != OW_NO;
}

static ow_type with_rank(ow_type type, int rank) {
    ow_type padded = {type.dtype, rank};
    for (int axis = 0, added = rank - type.rank; axis < rank; axis++)
        padded.dims[axis] = axis < added ? ow_dim_of(1) : type.dims[axis - added];
    return padded;
}

ow_type ow_broadcast_shape(ow_graph *g, const ow_type *a, const ow_type *b) {
    int rank = a->rank > b->rank ? a->rank : b->rank;
    ow_type shape = with_rank(*a, rank), other = with_rank(*b, rank);
    for (int axis = 0; axis < rank; axis++)
        if (!broadcast_size(shape.dims[axis], other.dims[axis], &shape.dims[axis]))
            ow_reject(g, OW_INVALID_MODEL, "the shapes of %s and %s do not broadcast",
                      ow_type_text(a).chars, ow_type_text(b).chars);
    return shape;
}

// Without a batch, an axis may be left that is 1 for some batches and the full size for others.
ow_value ow_expand(ow_graph *g, ow_value x, ow_type shape) {
    if (ow_same_shape(&x->type, &shape))
        return x;
    bool fits = ow_rank(x) <= shape.rank;
    ow_type source = with_rank(x->type, shape.rank);
    for (int axis = 0; fits && axis < shape.rank; axis++) {
        ow_dim *size = &source.dims[axis];
        if (ow_dim_is(*size, 1))
            continue;
        ow_answer equal = ow_dim_equals(*size, shape.dims[axis]);
        if (equal == OW_YES || (equal == OW_UNKNOWN && ow_dim_is_constant(*size))) {
            *size = shape.dims[axis];
        } else if (equal == OW_NO) {
            fits = ow_dim_equals(*size, ow_dim_of(1)) != OW_NO;
            *size = ow_dim_of(1);
        }
    }
    if (!fits)
        return ow_reject(g, OW_INVALID_MODEL, "%s does not broadcast to %s", ow_value_text(x).chars,
                         ow_type_text(&shape).chars);
    return view(g, OW_OP_Expand, NULL, view(g, OW_OP_Reshape, NULL, x, source), shape);
}

ow_value ow_unexpanded(ow_value x) {
    return ow_op_of(x) == OW_OP_Expand ? ow_operand(x, 0) : x;
}

// ---- Joining

ow_value ow_concat(ow_graph *g, const ow_value *parts, int count, int axis) {
    ow_value first = parts[0], *kept = OW_SCRATCH(g, ow_value, (size_t)count);
    axis = ow_axis(g, axis, ow_rank(first));
    ow_dim length = ow_dim_of(0);
    int kept_count = 0;
    for (int i = 0; i < count && !ow_failed(g); i++) {
        ow_value part = parts[i];
        if (ow_dim_is(ow_size(part, axis), 0))
            continue;
        if (ow_rank(part) != ow_rank(first) || ow_dtype_of(part) != ow_dtype_of(first))
            return ow_reject(g, OW_INVALID_MODEL, "%s and %s cannot be joined",
                             ow_value_text(first).chars, ow_value_text(part).chars);
        for (int other = 0; other < ow_rank(first); other++)
            if (other != axis)
                part = ow_require_size(g, part, other, ow_size(first, other));
        length = ow_dim_add(length, ow_size(part, axis));
        kept[kept_count++] = part;
    }
    if (kept_count <= 1)
        return kept_count ? kept[0] : first;
    return ow_build(g, OW_OP_Concat, &(ow_attrs){.axis = axis}, kept, kept_count,
                    ow_with_size(first->type, axis, length));
}

ow_value ow_pad(ow_graph *g, ow_value x, int axis, ow_dim before, ow_dim after, ow_value fill) {
    ow_value front = ow_expand(g, fill, ow_with_size(x->type, axis, before));
    ow_value back = ow_expand(g, fill, ow_with_size(x->type, axis, after));
    return ow_concat(g, (ow_value[]){front, x, back}, 3, axis);
}
