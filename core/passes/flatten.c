// Products, norms and gathers work on matrices with a row for each token. This keeps the
// elementwise work between them in that shape too, so that no reshape stands in the way of fusing
// it with them, or of following a row through the network.
#include "core/passes/rules.h"

// The matrix that `x` is, with its rows spread over several axes. Or NULL.
static ow_value matrix_under(ow_value x) {
    if (!ow_is(x, OW_OP_Reshape))
        return NULL;
    ow_value source = ow_operand(x, 0);
    bool matches = ow_rank(source) == 2 && !ow_op_is(ow_op_of(source), OW_VIEW) &&
                   ow_dim_same(ow_size(source, 1), ow_size(x, -1));
    return matches ? source : NULL;
}

static bool may_need_copy(ow_value x) {
    return ow_is(x, OW_OP_Reshape) && ow_op_is(ow_op_of(ow_operand(x, 0)), OW_VIEW);
}

ow_value ow_flatten_rows(ow_graph *g, ow_value value) {
    const ow_node *node = value->node;
    if (!ow_op_is(node->op, OW_ELEMENTWISE) || ow_rank(value) <= 2)
        return NULL;
    ow_value matrix = NULL, inputs[3];
    for (int i = 0; !matrix && i < node->input_count; i++)
        matrix = matrix_under(node->inputs[i]);
    for (int i = 0; matrix && i < node->input_count; i++) {
        inputs[i] = ow_reshape(g, node->inputs[i], matrix->type);
        if (may_need_copy(inputs[i]))
            return NULL;
    }
    if (!matrix)
        return NULL;
    ow_type type = ow_with_dtype(matrix->type, ow_dtype_of(value));
    return ow_reshape(g, ow_build(g, node->op, &node->attrs, inputs, node->input_count, type),
                      value->type);
}
