// Finds RMSNorm, and LayerNorm as opsets before 17 spell it. The bare norm is found first, and then
// takes in its scale and its bias as they come.
#include "core/passes/rules.h"

// What `v` is the mean of, along the last axis, or NULL.
static ow_value averaged(ow_value v) {
    if (!ow_is(v, OW_OP_Div) || !ow_is(ow_operand(v, 0), OW_OP_Reduce))
        return NULL;
    const ow_node *sum = ow_operand(v, 0)->node;
    ow_value x = sum->inputs[0];
    ow_dim count = ow_size(x, -1);
    bool matches = sum->attrs.reduction == OW_SUM && sum->attrs.axis == ow_rank(x) - 1 &&
                   ow_dim_is_constant(count) && ow_is_all(ow_operand(v, 1), (double)count.constant);
    return matches ? x : NULL;
}

// x / root, if root = sqrt(mean(x * x) + epsilon)
static ow_value raise_quotient(ow_graph *g, ow_value x, ow_value root) {
    if (!ow_is(root, OW_OP_Sqrt) || !ow_is(ow_operand(root, 0), OW_OP_Add))
        return NULL;
    const ow_value *terms = ow_operand(root, 0)->node->inputs;
    double epsilon = 0;
    ow_value squares = ow_is_splat(terms[1], &epsilon)   ? averaged(terms[0])
                       : ow_is_splat(terms[0], &epsilon) ? averaged(terms[1])
                                                         : NULL;
    if (!squares || !ow_is(squares, OW_OP_Mul) || ow_operand(squares, 0) != x ||
        ow_operand(squares, 1) != x)
        return NULL;
    bool is_centred =
        ow_is(x, OW_OP_Sub) && averaged(ow_unexpanded(ow_operand(x, 1))) == ow_operand(x, 0);
    return ow_norm(g, is_centred ? ow_operand(x, 0) : x, -1, NULL, NULL, epsilon, is_centred);
}

// `normed` times, or plus, a vector along the last axis.
static ow_value absorb_vector(ow_graph *g, ow_op op, ow_value normed, ow_value repeated) {
    const ow_node *norm = (ow_is(normed, OW_OP_Reshape) ? ow_operand(normed, 0) : normed)->node;
    ow_value vector = ow_unexpanded(repeated);
    ow_dim width = ow_size(normed, -1);
    if (norm->op != OW_OP_Norm || norm->inputs[2] ||
        !ow_dim_same(ow_size(norm->outputs, 1), width) ||
        !ow_dim_same(ow_size(vector, -1), width) || !ow_dim_same(ow_elements(vector), width) ||
        (op == OW_OP_Mul && !ow_is_all(norm->inputs[1], 1)))
        return NULL;
    ow_value y =
        ow_norm(g, norm->inputs[0], 1, op == OW_OP_Mul ? vector : norm->inputs[1],
                op == OW_OP_Add ? vector : NULL, norm->attrs.epsilon, norm->attrs.is_centred);
    return ow_reshape(g, y, normed->type);
}

static ow_value raise_pair(ow_graph *g, ow_op op, ow_value x, ow_value other) {
    ow_value small = ow_unexpanded(other);
    if (op == OW_OP_Div)
        return raise_quotient(g, x, small);
    if (op == OW_OP_Mul && ow_is(small, OW_OP_Div) && ow_is_all(ow_operand(small, 0), 1))
        return raise_quotient(g, x, ow_operand(small, 1));
    return absorb_vector(g, op, x, other);
}

ow_value ow_raise_norm(ow_graph *g, ow_value value) {
    ow_op op = ow_op_of(value);
    if (ow_dtype_of(value) != OW_F32 || (op != OW_OP_Mul && op != OW_OP_Div && op != OW_OP_Add))
        return NULL;
    ow_value a = ow_operand(value, 0), b = ow_operand(value, 1), raised = raise_pair(g, op, a, b);
    return raised || op == OW_OP_Div ? raised : raise_pair(g, op, b, a);
}
