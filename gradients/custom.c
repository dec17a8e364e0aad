// A custom operator brings a kernel for its gradient, or has none.
#include "core/graph/custom.h"
#include "gradients/rules.h"

void ow_custom_rule(ow_graph *g, const ow_grad_args *a, ow_value *dx) {
    const ow_custom_operator *definition = ((const ow_custom_node *)a->attrs->data)->definition;
    int inputs = a->node->input_count, outputs = a->node->output_count;
    ow_value operands[3 * OW_MAX_CUSTOM_TENSORS] = {NULL};
    ow_type types[OW_MAX_CUSTOM_TENSORS] = {0};
    if (!definition->backward) {
        ow_reject(g, OW_UNSUPPORTED,
                  "node '%s' lies between a parameter and the loss, but the custom operator %s has "
                  "no backward kernel; freeze the parameters before it",
                  a->node->origin, definition->name);
        return;
    }
    for (int i = 0; i < inputs; i++) {
        operands[i] = a->x[i];
        types[i] = a->x[i] ? a->x[i]->type : (ow_type){OW_F32};
    }
    for (int i = 0; i < outputs; i++) {
        ow_value y = operands[inputs + i] = ow_sibling(a->y, i);
        operands[inputs + outputs + i] = a->dys[i] ? a->dys[i] : ow_full(g, y->type, 0);
    }
    ow_value first =
        ow_emit(g, OW_OP_CustomGrad, a->attrs, operands, inputs + 2 * outputs, types, inputs);
    for (int i = 0; i < inputs; i++)
        dx[i] = ow_sibling(first, i);
}
