#include "core/graph/unsigned.h"

static ow_value flip_top_bit(ow_graph *g, ow_value x) {
    int64_t top_bit = INT64_MIN;
    ow_view view = ow_dense_view(&top_bit, OW_U64, 0, &top_bit);
    return ow_binary(g, OW_OP_Xor, x, ow_constant(g, &view));
}

ow_value ow_in_signed_order(ow_graph *g, ow_value x) {
    return ow_cast(g, flip_top_bit(g, x), OW_I64);
}

ow_value ow_from_signed_order(ow_graph *g, ow_value x) {
    return flip_top_bit(g, ow_cast(g, x, OW_U64));
}

static ow_value signed_quotient(ow_graph *g, ow_value a, ow_value b) {
    a = ow_cast(g, a, OW_I64);
    return ow_cast(g, ow_div(g, a, ow_cast(g, b, OW_I64)), OW_U64);
}

static ow_value has_top_bit(ow_graph *g, ow_value x) {
    return ow_less(g, ow_cast(g, x, OW_I64), ow_scalar(g, OW_I64, 0));
}

// Half of `a` is a signed number, and twice its quotient falls short by 1 at most. A divisor with
// the top bit goes into `a` once at most. As for signed numbers, a divisor of 0 gives 0.
static ow_value quotient(ow_graph *g, ow_value a, ow_value b) {
    ow_value zero = ow_like(g, a, 0), one = ow_like(g, a, 1);
    ow_value half = ow_sub(g, a, ow_and(g, a, one));
    half = signed_quotient(g, half, ow_like(g, a, 2));
    half = ow_where(g, has_top_bit(g, a), flip_top_bit(g, half), half);
    ow_value estimate = ow_times(g, signed_quotient(g, half, b), 2);
    estimate = ow_where(g, has_top_bit(g, b), zero, estimate);
    ow_value is_short = ow_at_most(g, b, ow_sub(g, a, ow_mul(g, estimate, b)));
    ow_value exact = ow_add(g, estimate, ow_cast(g, is_short, OW_U64));
    return ow_where(g, ow_equal(g, b, zero), zero, exact);
}

ow_value ow_unsigned_function(ow_graph *g, ow_op function, ow_value a, ow_value b) {
    switch (function) {
    case OW_OP_Abs:
    case OW_OP_Relu: return a;
    case OW_OP_Sign: return ow_cast(g, ow_cast(g, a, OW_BOOL), OW_U64);
    case OW_OP_Max: return ow_where(g, ow_less(g, a, b), b, a);
    case OW_OP_Min: return ow_where(g, ow_less(g, a, b), a, b);
    case OW_OP_Div: return quotient(g, a, b);
    case OW_OP_Rem: {
        ow_value rest = ow_sub(g, a, ow_mul(g, quotient(g, a, b), b));
        return ow_only_where(g, ow_cast(g, b, OW_BOOL), rest);
    }
    case OW_OP_Less:
    case OW_OP_LessOrEqual:
        a = ow_in_signed_order(g, a);
        return ow_binary(g, function, a, ow_in_signed_order(g, b));
    default: return NULL;
    }
}
