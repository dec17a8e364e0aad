#include "core/graph/simplify.h"

static bool is(ow_value x, ow_op op) {
    return ow_op_of(x) == op;
}

// ---- Views

// Pairs off the axes of two shapes in runs of equal size: run i ends before `ends_a[i]` and
// `ends_b[i]`. Returns the number of runs, or -1 if the forms do not show how they pair.
static int pair_axes(const ow_type *a, const ow_type *b, int *ends_a, int *ends_b) {
    int runs = 0;
    for (int i = 0, j = 0; i < a->rank || j < b->rank; runs++) {
        ow_dim left = ow_dim_of(1), right = left, quotient;
        if (i < a->rank && ow_dim_is(a->dims[i], 1))
            i++;
        else if (j < b->rank && ow_dim_is(b->dims[j], 1))
            j++;
        else
            do {
                bool left_is_short = ow_dim_divides(right, left, &quotient);
                if (left_is_short ? i == a->rank : j == b->rank)
                    return -1;
                if (left_is_short)
                    left = ow_dim_mul(left, a->dims[i++]);
                else
                    right = ow_dim_mul(right, b->dims[j++]);
            } while (!ow_dim_same(left, right));
        ends_a[runs] = i;
        ends_b[runs] = j;
    }
    return runs;
}

// Reshapes what is repeated instead, if no new axis mixes repeated and real elements.
static ow_value reshape_under_expand(ow_graph *g, ow_value x, const ow_type *shape) {
    ow_value source = ow_operand(x, 0);
    ow_type small = *shape;
    int ends[2 * OW_MAX_RANK], new_ends[2 * OW_MAX_RANK];
    int runs = pair_axes(&x->type, shape, ends, new_ends);
    for (int run = 0, from = 0, to = 0; run < runs; from = ends[run], to = new_ends[run], run++) {
        ow_dim real = ow_type_product(&source->type, from, ends[run]);
        if (ow_dim_is(real, 1))
            for (int axis = to; axis < new_ends[run]; axis++)
                small.dims[axis] = real;
        else if (!ow_dim_same(real, ow_type_product(&x->type, from, ends[run])))
            return NULL;
    }
    if (ow_dim_is(ow_elements(source), 1))
        return ow_expand(g, ow_reshape(g, source, OW_SCALAR_SHAPE), *shape);
    return runs < 0 ? NULL : ow_expand(g, ow_reshape(g, source, small), *shape);
}

// Splits axes before they are permuted, where the split may cancel an earlier merge.
static ow_value reshape_under_permute(ow_graph *g, ow_value x, const ow_type *shape) {
    int ends[2 * OW_MAX_RANK], new_ends[2 * OW_MAX_RANK], came_from[OW_MAX_RANK];
    int runs = pair_axes(&x->type, shape, ends, new_ends);
    for (int run = 0, from = 0, to = 0; run < runs; from = ends[run], to = new_ends[run], run++) {
        if (ends[run] - from > 1)
            return NULL;
        for (int axis = to; axis < new_ends[run]; axis++)
            came_from[axis] = ends[run] > from ? x->node->attrs.order[from] : 0;
    }
    if (runs < 0)
        return NULL;
    ow_type split = {0};
    uint8_t order[OW_MAX_RANK] = {0};
    for (int old = 0; old < ow_rank(x); old++)
        for (int axis = 0; axis < shape->rank; axis++)
            if (came_from[axis] == old) {
                order[axis] = (uint8_t)split.rank;
                ow_append_axis(g, &split, shape->dims[axis]);
            }
    return ow_permute(g, ow_reshape(g, ow_operand(x, 0), split), order);
}

static ow_value simplify_reshape(ow_graph *g, ow_value x, const ow_type *shape) {
    if (ow_same_shape(&x->type, shape))
        return x;
    if (is(x, OW_OP_Reshape))
        return ow_build(g, OW_OP_Reshape, NULL, x->node->inputs, 1, *shape);
    if (is(x, OW_OP_Expand))
        return reshape_under_expand(g, x, shape);
    return is(x, OW_OP_Permute) ? reshape_under_permute(g, x, shape) : NULL;
}

static ow_value simplify_permute(ow_graph *g, ow_value x, const ow_proposal *proposal) {
    const uint8_t *order = proposal->attrs.order;
    if (is(x, OW_OP_Permute)) {
        uint8_t both[OW_MAX_RANK] = {0};
        for (int axis = 0; axis < ow_rank(x); axis++)
            both[axis] = x->node->attrs.order[order[axis]];
        return ow_permute(g, ow_operand(x, 0), both);
    }
    if (is(x, OW_OP_Expand))
        return ow_expand(g, ow_permute(g, ow_operand(x, 0), order), proposal->type);
    for (int axis = 0, last = -1; axis < ow_rank(x); axis++) {
        if (ow_dim_is(proposal->type.dims[axis], 1))
            continue;
        if (order[axis] < last)
            return NULL;
        last = order[axis];
    }
    return ow_reshape(g, x, proposal->type); // Only axes of size 1 move.
}

static ow_value simplify_slice(ow_graph *g, ow_value x, const ow_proposal *proposal) {
    const ow_attrs *attrs = &proposal->attrs;
    if (attrs->step == 1 && ow_dim_is(attrs->start, 0) && ow_same_shape(&x->type, &proposal->type))
        return x;
    if (!is(x, OW_OP_Expand))
        return NULL;
    ow_value source = ow_operand(x, 0);
    ow_dim real = ow_size(source, attrs->axis);
    if (ow_dim_is(real, 1))
        return ow_expand(g, source, proposal->type);
    if (!ow_dim_same(real, ow_size(x, attrs->axis)))
        return NULL;
    ow_dim count = proposal->type.dims[attrs->axis];
    return ow_expand(g, ow_slice(g, source, attrs->axis, attrs->start, count, attrs->step),
                     proposal->type);
}

// ---- Elementwise operations

// Where every operand repeats along an axis, the result does: computes one and repeats that.
static ow_value compute_before_expanding(ow_graph *g, const ow_proposal *proposal) {
    ow_type small = proposal->type;
    for (int axis = 0; axis < small.rank; axis++) {
        bool repeats = true;
        for (int i = 0; i < proposal->input_count; i++)
            repeats &= ow_dim_is(ow_size(ow_unexpanded(proposal->inputs[i]), axis), 1);
        if (repeats)
            small.dims[axis] = ow_dim_of(1);
    }
    if (ow_same_shape(&small, &proposal->type))
        return NULL;
    ow_value inputs[3];
    for (int i = 0; i < proposal->input_count; i++)
        inputs[i] = ow_expand(g, ow_unexpanded(proposal->inputs[i]), small);
    return ow_expand(
        g, ow_build(g, proposal->op, &proposal->attrs, inputs, proposal->input_count, small),
        proposal->type);
}

static bool is_negation(ow_value x) {
    return is(x, OW_OP_Xor) && ow_dtype_of(x) == OW_BOOL && ow_is_all(ow_operand(x, 1), true);
}

// PyTorch writes an attention row that sees no key as Where(IsNaN(p), 0, p) after a Softmax. As
// two steps the NaN would come back in the gradient, so they are always one.
static ow_value simplify_where(ow_graph *g, ow_value condition, ow_value a, ow_value b) {
    double known = 0;
    if (ow_is_splat(condition, &known))
        return known != 0 ? a : b;
    if (is_negation(condition) && ow_is_all(a, 0))
        return ow_where(g, ow_operand(condition, 0), b, a);
    ow_value softmax = is(a, OW_OP_Cast) ? ow_operand(a, 0) : a;
    if (!is(softmax, OW_OP_Softmax) || !is(condition, OW_OP_Equal) || !ow_is_all(b, 0) ||
        ow_operand(condition, 0) != a || ow_operand(condition, 1) != a)
        return NULL;
    ow_value guarded = ow_build(g, OW_OP_Softmax, &(ow_attrs){.zeroes_empty_rows = true},
                                softmax->node->inputs, 1, softmax->type);
    return ow_cast(g, guarded, ow_dtype_of(a));
}

static ow_value other_than(ow_value a, ow_value b, double neutral) {
    return ow_is_all(b, neutral) ? a : ow_is_all(a, neutral) ? b : NULL;
}

static ow_value simplify_elementwise(ow_graph *g, const ow_proposal *proposal) {
    ow_value a = proposal->inputs[0], b = proposal->inputs[proposal->input_count > 1];
    ow_dtype dtype = proposal->type.dtype;
    switch (proposal->op) {
    case OW_OP_Add:
    case OW_OP_Or: return other_than(a, b, 0);
    case OW_OP_Mul: return other_than(a, b, 1);
    case OW_OP_And: return dtype == OW_BOOL ? other_than(a, b, true) : NULL;
    case OW_OP_Sub: return ow_is_all(b, 0) ? a : NULL;
    case OW_OP_Div: return ow_is_all(b, 1) ? a : NULL;
    case OW_OP_Xor: return is_negation(a) && ow_is_all(b, true) ? ow_operand(a, 0) : NULL;
    case OW_OP_Dropout: return proposal->attrs.ratio == 0 ? a : NULL;
    case OW_OP_Where: return simplify_where(g, a, b, proposal->inputs[2]);
    case OW_OP_Cast:
        if (is(a, OW_OP_Cast) && ow_dtype_of(a) == OW_F32 && ow_is_half(dtype) &&
            ow_dtype_of(ow_operand(a, 0)) == dtype)
            return ow_operand(a, 0);
        return ow_dtype_of(a) == dtype ? a : NULL;
    default: return NULL;
    }
}

ow_value ow_simplify(ow_graph *g, const ow_proposal *proposal) {
    if (ow_op_is(proposal->op, OW_ELEMENTWISE)) {
        ow_value simpler = simplify_elementwise(g, proposal);
        return simpler ? simpler : compute_before_expanding(g, proposal);
    }
    if (!ow_op_is(proposal->op, OW_VIEW))
        return NULL;
    ow_value x = proposal->inputs[0];
    switch (proposal->op) {
    case OW_OP_Reshape: return simplify_reshape(g, x, &proposal->type);
    case OW_OP_Permute: return simplify_permute(g, x, proposal);
    case OW_OP_Slice: return simplify_slice(g, x, proposal);
    case OW_OP_Expand:
        if (ow_same_shape(&x->type, &proposal->type))
            return x;
        return is(x, OW_OP_Expand)
                   ? ow_build(g, OW_OP_Expand, NULL, x->node->inputs, 1, proposal->type)
                   : NULL;
    default: return NULL;
    }
}

static bool is_possible(const ow_type *type) {
    int64_t shape[OW_MAX_RANK];
    for (int axis = 0; axis < type->rank; axis++)
        shape[axis] = ow_dim_is_constant(type->dims[axis]) ? type->dims[axis].constant : 1;
    return ow_shape_elements(type->rank, shape) >= 0;
}

ow_value ow_build(ow_graph *g, ow_op op, const ow_attrs *attrs, const ow_value *inputs,
                  int input_count, ow_type type) {
    if (ow_failed(g))
        return ow_stand_in(g);
    if (!is_possible(&type))
        return ow_reject(g, OW_INVALID_MODEL, "no tensor can be %s", ow_type_text(&type).chars);
    ow_proposal proposal = {op, attrs ? *attrs : (ow_attrs){0}, inputs, input_count, type};
    ow_value value = ow_simplify(g, &proposal);
    if (!value)
        value = ow_fold(g, &proposal);
    return value ? value : ow_emit(g, op, attrs, inputs, input_count, &type, 1);
}
