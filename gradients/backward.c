#include "gradients/backward.h"

#include "gradients/rules.h"

static ow_grad_rule *rule_for(ow_op op) {
    return ow_elementwise_rules[op] ? ow_elementwise_rules[op]
           : ow_movement_rules[op]  ? ow_movement_rules[op]
                                    : ow_contraction_rules[op];
}

// Joins each long run of equal parts into one, in place, and returns how many are left. Otherwise
// the slices of a long sequence would each copy the list of all those before.
static int bundle(ow_graph *g, ow_value *parts, int count, int axis) {
    enum { RUN = 64 };
    int kept = 0;
    for (int i = 0, run = 0; i < count; i++) {
        ow_value part = parts[i];
        if (ow_dim_is(ow_size(part, axis), 0))
            continue;
        bool is_alike = run > 0 && ow_dim_same(ow_size(part, axis), ow_size(parts[kept - 1], axis));
        run = ow_is_all(part, 0) ? 0 : is_alike ? run + 1 : 1;
        parts[kept++] = part;
        if (run == RUN) {
            kept -= RUN - 1, run = 0;
            parts[kept - 1] = ow_concat(g, &parts[kept - 1], RUN, axis);
        }
    }
    return kept;
}

// The gradient of a Slice is one part between zeros. If the sum so far has zeros in that place, as
// it does for the pieces of a Split, the part takes their place and nothing is added.
static ow_value splice(ow_graph *g, ow_value sum, ow_value term) {
    const ow_node *whole = sum->node, *padded = term->node;
    int axis = whole->attrs.axis;
    if (whole->op != OW_OP_Concat || padded->op != OW_OP_Concat || padded->attrs.axis != axis)
        return NULL;
    int at = ow_is_all(padded->inputs[0], 0);
    for (int i = at + 1; i < padded->input_count; i++)
        if (!ow_is_all(padded->inputs[i], 0))
            return NULL;
    ow_value part = padded->inputs[at];
    ow_dim before = at ? ow_size(padded->inputs[0], axis) : ow_dim_of(0);
    for (int i = 0; i < whole->input_count; i++) {
        ow_dim room = ow_size(whole->inputs[i], axis);
        ow_dim after = ow_dim_sub(ow_dim_sub(room, before), ow_size(part, axis));
        if (ow_is_all(whole->inputs[i], 0) &&
            ow_dim_prove_at_most(ow_dim_of(0), before) == OW_YES &&
            ow_dim_prove_at_most(ow_dim_of(0), after) == OW_YES) {
            ow_value *parts = OW_SCRATCH(g, ow_value, (size_t)whole->input_count + 2);
            if (!parts)
                return NULL;
            memcpy(parts, whole->inputs, (size_t)i * sizeof(ow_value));
            memcpy(parts + i + 3, whole->inputs + i + 1,
                   (size_t)(whole->input_count - i - 1) * sizeof(ow_value));
            parts[i] = ow_full(g, ow_with_size(part->type, axis, before), 0);
            parts[i + 1] = part;
            parts[i + 2] = ow_full(g, ow_with_size(part->type, axis, after), 0);
            return ow_concat(g, parts, bundle(g, parts, whole->input_count + 2, axis), axis);
        }
        before = ow_dim_sub(before, room);
    }
    return NULL;
}

// sum + term, in the cheapest way for the forms that gradients take. `sum` may be NULL.
static ow_value add_gradient(ow_graph *g, ow_value sum, ow_value term) {
    if (!sum)
        return term;
    // Adding before the transposition lets the sum be made as the product is.
    if (ow_op_of(sum) == OW_OP_Permute && ow_op_of(term) == OW_OP_Permute &&
        memcmp(sum->node->attrs.order, term->node->attrs.order, OW_MAX_RANK) == 0)
        return ow_permute(g, add_gradient(g, ow_operand(sum, 0), ow_operand(term, 0)),
                          sum->node->attrs.order);
    // A few rows go straight into the sum, and not into a table of zeros first.
    if (ow_op_of(term) == OW_OP_Scatter && term->node->attrs.adds &&
        (ow_is_all(ow_operand(term, 0), 0) || ow_op_of(sum) == OW_OP_Input)) {
        ow_value base = add_gradient(g, sum, ow_operand(term, 0));
        return ow_scatter(g, base, ow_operand(term, 1), ow_operand(term, 2), true);
    }
    ow_value spliced = splice(g, sum, term);
    return spliced ? spliced : ow_add(g, sum, term);
}

static void pass_back(ow_graph *g, const ow_node *node, ow_value *gradients) {
    const ow_value *dys = &gradients[node->outputs[0].id];
    bool is_reached = false;
    for (int i = 0; i < node->output_count; i++)
        is_reached |= dys[i] != NULL;
    if (!is_reached || node->op == OW_OP_Input)
        return;
    ow_grad_rule *rule = rule_for(node->op);
    if (!rule) {
        ow_reject(g, OW_UNSUPPORTED,
                  "node '%s' has no gradient but lies between a parameter and the loss; freeze the "
                  "parameters before it",
                  node->origin);
        return;
    }
    ow_value *dx = OW_SCRATCH(g, ow_value, (size_t)node->input_count);
    if (!dx)
        return;
    g->origin = node->origin;
    rule(g, &(ow_grad_args){node, &node->attrs, node->inputs, node->outputs, dys[0], dys}, dx);
    for (int i = 0; i < node->input_count; i++) {
        ow_value x = node->inputs[i];
        if (dx[i] && x && x->needs_gradient)
            gradients[x->id] = add_gradient(g, gradients[x->id], dx[i]);
    }
}

void ow_differentiate(ow_graph *g, const ow_gradient *seeds, size_t seed_count, ow_gradient *wanted,
                      size_t wanted_count) {
    ow_value *gradients = OW_SCRATCH(g, ow_value, (size_t)g->value_count);
    size_t forward_nodes = g->nodes.count;
    if (ow_failed(g))
        return;
    g->phase = OW_BACKWARD;
    for (size_t i = 0; i < wanted_count; i++)
        if (wanted[i].of)
            gradients[wanted[i].of->id] = wanted[i].is;
    for (size_t i = 0; i < seed_count; i++) {
        ow_value *sum = &gradients[seeds[i].of->id];
        if (seeds[i].of->needs_gradient)
            *sum = add_gradient(g, *sum, seeds[i].is);
    }
    for (size_t i = forward_nodes; i-- > 0 && !ow_failed(g);)
        pass_back(g, g->nodes.items[i], gradients);
    for (size_t i = 0; i < wanted_count; i++)
        wanted[i].is = wanted[i].of ? gradients[wanted[i].of->id] : NULL;
}
