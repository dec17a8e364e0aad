// Builds elementwise operations.
#include "core/graph/batch_axis.h"
#include "core/graph/unsigned.h"

static ow_value broadcast(ow_graph *g, ow_op op, const ow_attrs *attrs, ow_value *operands,
                          int count, ow_dtype dtype) {
    ow_type shape = operands[0]->type;
    for (int i = 1; i < count; i++)
        shape = ow_broadcast_shape(g, &shape, &operands[i]->type);
    for (int i = 0; i < count; i++)
        operands[i] = ow_expand(g, operands[i], shape);
    return ow_build(g, op, attrs, operands, count, ow_with_dtype(shape, dtype));
}

static void require_same_dtype(ow_graph *g, ow_value a, ow_value b) {
    if (ow_dtype_of(a) != ow_dtype_of(b))
        ow_reject(g, OW_INVALID_MODEL, "%s and %s have different element types",
                  ow_value_text(a).chars, ow_value_text(b).chars);
}

static ow_value apply(ow_graph *g, ow_op function, ow_value *operands) {
    const ow_op_info *info = ow_op_describe(function);
    ow_dtype dtype = ow_dtype_of(operands[0]);
    if (strcmp(ow_is_float(dtype) ? info->of_reals : info->of_integers, "NONE") == 0)
        return ow_reject(g, OW_UNSUPPORTED, "%s does not take %s", info->name,
                         ow_value_text(operands[0]).chars);
    ow_value spelled =
        dtype == OW_U64 ? ow_unsigned_function(g, function, operands[0], operands[1]) : NULL;
    if (spelled)
        return spelled;
    return broadcast(g, function, NULL, operands, info->arity,
                     ow_op_is(function, OW_TEST) ? OW_BOOL : dtype);
}

ow_value ow_unary(ow_graph *g, ow_op function, ow_value x) {
    return apply(g, function, (ow_value[]){x, x});
}

ow_value ow_binary(ow_graph *g, ow_op function, ow_value a, ow_value b) {
    require_same_dtype(g, a, b);
    b = function == OW_OP_Div ? ow_count_all_examples(g, a, b) : b;
    return apply(g, function, (ow_value[]){a, b});
}

ow_value ow_cast(ow_graph *g, ow_value x, ow_dtype dtype) {
    return ow_build(g, OW_OP_Cast, NULL, &x, 1, ow_with_dtype(x->type, dtype));
}

ow_value ow_where(ow_graph *g, ow_value condition, ow_value a, ow_value b) {
    require_same_dtype(g, a, b);
    if (ow_dtype_of(condition) != OW_BOOL)
        return ow_reject(g, OW_INVALID_MODEL, "the condition %s is not bool",
                         ow_value_text(condition).chars);
    return broadcast(g, OW_OP_Where, NULL, (ow_value[]){condition, a, b}, 3, ow_dtype_of(a));
}

ow_value ow_dropout(ow_graph *g, ow_value x, ow_value keys, double ratio) {
    ow_value columns = ow_rank(x) ? ow_positions(g, OW_I32, &x->type, -1) : ow_like(g, keys, 0);
    return broadcast(g, OW_OP_Dropout, &(ow_attrs){.ratio = ratio}, (ow_value[]){x, keys, columns},
                     3, ow_dtype_of(x));
}

ow_value ow_not(ow_graph *g, ow_value x) {
    return ow_binary(g, OW_OP_Xor, x, ow_scalar(g, OW_BOOL, true));
}

ow_value ow_complement(ow_graph *g, ow_value x) {
    return ow_binary(g, OW_OP_Xor, x, ow_cast(g, ow_scalar(g, OW_I64, -1), ow_dtype_of(x)));
}

ow_value ow_times(ow_graph *g, ow_value x, double factor) {
    return ow_mul(g, x, ow_like(g, x, factor));
}

ow_value ow_plus(ow_graph *g, ow_value x, double term) {
    return ow_add(g, x, ow_like(g, x, term));
}

ow_value ow_only_where(ow_graph *g, ow_value condition, ow_value x) {
    return ow_where(g, condition, x, ow_like(g, x, 0));
}

// log(1 + exp(x)) = max(x, 0) + log(1 + exp(-|x|)), which cannot overflow. At 0, Max gives the
// slope of a half.
ow_value ow_softplus(ow_graph *g, ow_value x) {
    ow_value bend = ow_unary(g, OW_OP_Log1p, ow_exp(g, ow_neg(g, ow_abs(g, x))));
    return ow_add(g, ow_binary(g, OW_OP_Max, x, ow_like(g, x, 0)), bend);
}

ow_value ow_clamp(ow_graph *g, ow_value x, ow_value low, ow_value high) {
    if (!ow_is_float(ow_dtype_of(x))) {
        x = low ? ow_binary(g, OW_OP_Max, x, low) : x;
        return high ? ow_binary(g, OW_OP_Min, x, high) : x;
    }
    x = low ? ow_where(g, ow_less(g, x, low), low, x) : x;
    return high ? ow_where(g, ow_less(g, high, x), high, x) : x;
}

ow_value ow_with_gradient_of(ow_graph *g, ow_value x, ow_value stand_in) {
    ow_value zero = ow_sub(g, stand_in, ow_detach(g, stand_in)); // Or NaN, from an infinity.
    x = ow_detach(g, x);
    return stand_in->needs_gradient ? ow_add(g, x, ow_only_where(g, ow_equal(g, zero, zero), zero))
                                    : x;
}
