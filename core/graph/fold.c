#include "core/graph/evaluate.h"
#include "core/graph/simplify.h"

// Larger results are left to the run, so that compiling stays quick and small.
enum { MAX_FOLDED_ELEMENTS = 4096 };

// Computes the proposal from views of its inputs. The result lies in the graph's memory, or in
// theirs.
static bool compute(ow_graph *g, const ow_proposal *proposal, ow_view *inputs, ow_view *result) {
    ow_task task = {proposal->op, proposal->attrs, g->origin, g->phase, proposal->input_count, 1,
                    inputs,       result};
    ow_error err;
    ow_status status = ow_evaluate_in(&g->arena, &task, &err);
    if (status != OW_OK)
        ow_reject(g, status == OW_INVALID_DATA ? OW_INVALID_MODEL : status, "%s", err.message);
    return status == OW_OK;
}

static ow_value fold_constants(ow_graph *g, const ow_proposal *proposal, ow_view result) {
    // Most nodes do not fold, and must leave nothing in the graph's memory for having been tried.
    for (int i = 0; i < proposal->input_count; i++) {
        ow_view view;
        if (!ow_constant_view(proposal->inputs[i], &view) ||
            ow_view_elements(&view) > MAX_FOLDED_ELEMENTS)
            return NULL;
    }
    ow_view *inputs = OW_SCRATCH(g, ow_view, (size_t)proposal->input_count);
    for (int i = 0; inputs && i < proposal->input_count; i++)
        ow_constant_view(proposal->inputs[i], &inputs[i]);
    return inputs && compute(g, proposal, inputs, &result) ? ow_constant(g, &result) : NULL;
}

// ---- Dimensions

typedef ow_dim dim_list[OW_MAX_KNOWN_DIMS];

// An operation that only moves elements is run on their numbers in a list of them all.
static ow_value move_dims(ow_graph *g, const ow_proposal *proposal, ow_view result) {
    dim_list all, own;
    int64_t numbers[OW_MAX_KNOWN_DIMS];
    ow_view *inputs = OW_SCRATCH(g, ow_view, (size_t)proposal->input_count);
    int total = 0;
    for (int i = 0; inputs && i < proposal->input_count; i++) {
        if (i == 1 && proposal->op != OW_OP_Concat) { // The indices of a Gather or Scatter.
            if (!ow_constant_view(proposal->inputs[i], &inputs[i]))
                return NULL;
            continue;
        }
        int count = ow_known_dims(proposal->inputs[i], own);
        if (count < 0 || total + count > OW_MAX_KNOWN_DIMS)
            return NULL;
        ow_type_view(&proposal->inputs[i]->type, &inputs[i]);
        inputs[i].dtype = OW_I64;
        inputs[i].data = &numbers[total];
        for (int j = 0; j < count; j++, total++) {
            numbers[total] = total;
            all[total] = own[j];
        }
    }
    result.dtype = OW_I64;
    if (!inputs || !compute(g, proposal, inputs, &result))
        return NULL;
    for (int64_t i = 0; i < ow_view_elements(&result); i++)
        own[i] = all[((const int64_t *)result.data)[ow_view_offset(&result, result.rank, i)]];
    return ow_dims_literal(g, proposal->type, own);
}

static bool from_answer(ow_answer answer, ow_dim *out) {
    *out = ow_dim_of(answer == OW_YES);
    return answer != OW_UNKNOWN;
}

// ONNX's integer division rounds towards zero, which is the floor for sizes.
static bool divide_dims(ow_dim a, ow_dim b, ow_dim *out) {
    if (ow_dim_divides(a, b, out))
        return true;
    *out = ow_dim_floor_div(a, b);
    return ow_dim_at_most(ow_dim_of(0), a) == OW_YES && ow_dim_at_most(ow_dim_of(1), b) == OW_YES;
}

static bool apply_to_dims(const ow_proposal *proposal, ow_dim a, ow_dim b, ow_dim c, ow_dim *out) {
    const ow_dim zero = ow_dim_of(0), one = ow_dim_of(1);
    switch (proposal->op) {
    case OW_OP_Add: *out = ow_dim_add(a, b); return true;
    case OW_OP_Sub: *out = ow_dim_sub(a, b); return true;
    case OW_OP_Mul: *out = ow_dim_mul(a, b); return true;
    case OW_OP_Neg: *out = ow_dim_sub(zero, a); return true;
    case OW_OP_Abs: *out = ow_dim_max(a, ow_dim_sub(zero, a)); return true;
    case OW_OP_Min: *out = ow_dim_min(a, b); return true;
    case OW_OP_Max: *out = ow_dim_max(a, b); return true;
    case OW_OP_Div: return divide_dims(a, b, out);
    case OW_OP_Rem:
        if (!divide_dims(a, b, out))
            return false;
        *out = ow_dim_sub(a, ow_dim_mul(*out, b));
        return true;
    case OW_OP_Equal: return from_answer(ow_dim_equals(a, b), out);
    case OW_OP_Less: return from_answer(ow_dim_at_most(ow_dim_add(a, one), b), out);
    case OW_OP_LessOrEqual: return from_answer(ow_dim_at_most(a, b), out);
    case OW_OP_Where: *out = ow_dim_is(a, 0) ? c : b; return true;
    case OW_OP_Cast:
        *out = a;
        if (proposal->type.dtype != OW_BOOL)
            return proposal->type.dtype == OW_I64 || proposal->type.dtype == OW_I32;
        if (!from_answer(ow_dim_equals(a, zero), out))
            return false;
        *out = ow_dim_sub(one, *out);
        return true;
    default: return false;
    }
}

static ow_value compute_dims(ow_graph *g, const ow_proposal *proposal) {
    dim_list operands[3], result;
    int count = 0;
    for (int i = 0; i < 3 && count >= 0; i++)
        count = ow_known_dims(proposal->inputs[i < proposal->input_count ? i : 0], operands[i]);
    for (int i = 0; i < count; i++)
        if (!apply_to_dims(proposal, operands[0][i], operands[1][i], operands[2][i], &result[i]))
            return NULL;
    return count < 0 ? NULL : ow_dims_literal(g, proposal->type, result);
}

static ow_value fold_dims(ow_graph *g, const ow_proposal *proposal, ow_view result) {
    ow_op op = proposal->op;
    if (ow_is_float(result.dtype) || ow_view_elements(&result) > OW_MAX_KNOWN_DIMS)
        return NULL;
    if (ow_op_is(op, OW_ELEMENTWISE))
        return compute_dims(g, proposal);
    bool only_moves = ow_op_is(op, OW_VIEW) || op == OW_OP_Concat || op == OW_OP_Gather ||
                      (op == OW_OP_Scatter && !proposal->attrs.adds);
    return only_moves ? move_dims(g, proposal, result) : NULL;
}

ow_value ow_fold(ow_graph *g, const ow_proposal *proposal) {
    bool has_dims = false;
    for (int i = 0; i < proposal->input_count; i++) {
        if (!proposal->inputs[i] ||
            !ow_op_is(ow_op_of(ow_unexpanded(proposal->inputs[i])), OW_LITERAL))
            return NULL;
        has_dims |= ow_op_of(ow_unexpanded(proposal->inputs[i])) == OW_OP_Dims;
    }
    // An Expand of a literal is itself the short form of one.
    bool can_compute = !ow_op_is(proposal->op, OW_KERNEL) && proposal->op != OW_OP_Expand &&
                       (proposal->input_count > 0 || proposal->op == OW_OP_Iota) &&
                       ow_dim_is_constant(proposal->attrs.start) &&
                       ow_dim_is_constant(proposal->attrs.size);
    ow_view result;
    if (!can_compute || !ow_fixed_view(&proposal->type, &result) ||
        ow_view_elements(&result) > MAX_FOLDED_ELEMENTS)
        return NULL;
    return has_dims ? fold_dims(g, proposal, result) : fold_constants(g, proposal, result);
}
