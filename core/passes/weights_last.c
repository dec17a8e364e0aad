// Moves the products that only the weights' gradients need behind the rest of the backward pass,
// into a phase of their own, so that a pipeline's earlier stage need not wait for them.
#include "core/passes/rules.h"

// By the node's id: whether an output for the caller needs it.
static bool *find_urgent(ow_graph *g) {
    bool *is_urgent = OW_SCRATCH(g, bool, g->nodes.count);
    for (size_t i = 0; !ow_failed(g) && i < g->outputs.count; i++)
        is_urgent[g->outputs.items[i].value->node->id] |= g->outputs.items[i].state < 0;
    for (size_t at = g->nodes.count; !ow_failed(g) && at-- > 0;) {
        const ow_node *node = g->nodes.items[at];
        for (int i = 0; is_urgent[at] && i < node->input_count; i++)
            if (node->inputs[i])
                is_urgent[node->inputs[i]->node->id] = true;
    }
    return is_urgent;
}

static bool is_replaced_state(const ow_table *replaced, const ow_node *node) {
    return node->op == OW_OP_Input && node->attrs.source == OW_FROM_STATE &&
           ow_table_get(replaced, &node->attrs.index, sizeof(int));
}

// Another micro-batch may run between the two phases, so the second has all that reads a running
// sum of gradients.
static bool may_wait(const ow_node *node, const ow_table *replaced) {
    bool waits = node->op == OW_OP_MatMul || ow_op_is(node->op, OW_KERNEL);
    for (int i = 0; i < node->input_count; i++) {
        const ow_node *source = node->inputs[i] ? node->inputs[i]->node : node;
        waits |= source->phase == OW_WEIGHT_GRADIENTS || is_replaced_state(replaced, source);
    }
    return waits && node->phase == OW_BACKWARD;
}

void ow_put_weights_last(ow_graph *g) {
    for (size_t i = 0; i < g->nodes.count; i++) // All its chunks would have to be kept.
        if (ow_is_head_chunk(g->nodes.items[i]))
            return;
    ow_table replaced = {0};
    for (ow_output *output = g->outputs.items; output < g->outputs.items + g->outputs.count;
         output++)
        if (!ow_table_put(&replaced, &g->arena, &output->state, sizeof(int), output))
            ow_allocated(g, NULL);
    const bool *is_urgent = find_urgent(g);
    ow_node **late = OW_SCRATCH(g, ow_node *, g->nodes.count);
    if (ow_failed(g))
        return;
    size_t early_count = 0, late_count = 0;
    for (size_t at = 0; at < g->nodes.count; at++) {
        ow_node *node = g->nodes.items[at];
        if (!is_urgent[at] && may_wait(node, &replaced)) {
            node->phase = OW_WEIGHT_GRADIENTS;
            late[late_count++] = node;
        } else {
            g->nodes.items[early_count++] = node;
        }
    }
    memcpy(g->nodes.items + early_count, late, late_count * sizeof(ow_node *));
    for (size_t at = 0; at < g->nodes.count; at++)
        g->nodes.items[at]->id = (int)at;
}
