#include "core/graph/loop.h"

// ---- Drafts

ow_loop_draft ow_loop_begin(ow_graph *g, ow_dim trips, int64_t step) {
    return (ow_loop_draft){g, trips, step, g->nodes.count};
}

static ow_value placeholder(ow_graph *g, ow_type type) {
    return ow_input(g, OW_FROM_LOOP, -1 - (int)g->nodes.count, type, true);
}

ow_value ow_loop_state(ow_loop_draft *d, ow_value initial) {
    ow_value state = placeholder(d->g, initial->type);
    OW_APPEND(d->g, &d->states, (ow_loop_port){initial, state, state});
    return state;
}

ow_type ow_element_type(ow_graph *g, ow_value sequence) {
    ow_type type = {ow_dtype_of(sequence)};
    ow_append_axes(g, &type, &sequence->type, 1, ow_rank(sequence));
    return type;
}

ow_value ow_loop_element(ow_loop_draft *d, ow_value sequence) {
    sequence = ow_require_size(d->g, sequence, 0, d->trips);
    ow_value element = placeholder(d->g, ow_element_type(d->g, sequence));
    OW_APPEND(d->g, &d->sequences, (ow_loop_port){sequence, element});
    return element;
}

void ow_loop_set_state(ow_loop_draft *d, ow_value state, ow_value next) {
    if (ow_dtype_of(state) != ow_dtype_of(next) || !ow_same_shape(&state->type, &next->type))
        ow_reject(d->g, OW_UNSUPPORTED, "a state of %s becomes %s, in a loop of dynamic length",
                  ow_type_text(&state->type).chars, ow_value_text(next).chars);
    for (size_t i = 0; i < d->states.count; i++)
        if (d->states.items[i].inner == state)
            d->states.items[i].next = next;
}

static ow_value sequence_of(const ow_loop_draft *d, ow_value element) {
    for (size_t i = 0; i < d->sequences.count; i++)
        if (d->sequences.items[i].inner == element)
            return d->sequences.items[i].outer;
    return NULL;
}

// The number of the node's output that holds `x`, or -1.
static int output_of(const ow_loop_draft *d, ow_value x) {
    for (size_t i = 0; i < d->states.count; i++)
        if (d->states.items[i].inner == x || d->states.items[i].next == x)
            return (int)i;
    for (size_t i = 0; i < d->kept.count; i++)
        if (d->kept.items[i] == x)
            return (int)(d->states.count + i);
    return -1;
}

void ow_loop_keep(ow_loop_draft *d, ow_value x) {
    if (!sequence_of(d, x) && output_of(d, x) < 0)
        OW_APPEND(d->g, &d->kept, x);
}

// ---- Results

ow_value ow_history(ow_graph *g, ow_value history, int64_t step, ow_history_part part) {
    ow_dim trips = ow_dim_sub(ow_size(history, 0), ow_dim_of(1));
    if (part != OW_AT_THE_END)
        return ow_slice(g, history, 0, ow_dim_of((part == OW_AFTER_EACH) == (step > 0)), trips, 1);
    ow_dim last = step > 0 ? trips : ow_dim_of(0);
    return ow_squeeze(g, ow_slice(g, history, 0, last, ow_dim_of(1), 1), 0);
}

ow_value ow_loop_final(const ow_loop_draft *d, ow_value state) {
    for (size_t i = 0; d->node && i < d->states.count; i++)
        if (d->states.items[i].inner == state)
            return ow_history(d->g, &d->node->outputs[i], d->step, OW_AT_THE_END);
    return ow_stand_in(d->g);
}

ow_value ow_loop_stack(const ow_loop_draft *d, ow_value x) {
    ow_value sequence = sequence_of(d, x);
    if (sequence || !d->node)
        return sequence ? sequence : ow_stand_in(d->g);
    int at = output_of(d, x);
    if (at >= (int)d->states.count)
        return &d->node->outputs[at];
    return ow_history(d->g, &d->node->outputs[at], d->step,
                      d->states.items[at].next == x ? OW_AFTER_EACH : OW_BEFORE_EACH);
}

// ---- Bodies

void ow_transplant(ow_graph *to, const ow_node *node, ow_value *values) {
    ow_value *inputs = OW_SCRATCH(to, ow_value, (size_t)node->input_count);
    if (ow_failed(to))
        return;
    for (int i = 0; i < node->input_count; i++)
        inputs[i] = node->inputs[i] ? values[node->inputs[i]->id] : NULL;
    const char *origin = to->origin;
    to->origin = node->origin;
    ow_copy_node(&(ow_rewriter){to}, node, inputs, &values[node->outputs->id]);
    to->origin = origin;
}

// Hands the body to the compilation, or releases it after a failure.
static const ow_loop *lasting_loop(ow_graph *g, ow_loop loop, ow_graph body) {
    ow_compilation *c = g->compilation;
    loop.body = ow_arena_copy(&c->arena, &body, sizeof body);
    if (loop.body && OW_PUSH(&c->arena, &c->bodies, loop.body))
        return ow_allocated(g, ow_arena_copy(&c->arena, &loop, sizeof loop));
    ow_graph_release(&body);
    return ow_allocated(g, NULL);
}

void ow_copy_loop(ow_rewriter *r, const ow_node *node, const ow_value *inputs, ow_graph body,
                  ow_value *outputs) {
    ow_node changed = *node;
    changed.attrs.data = lasting_loop(r->to, *ow_loop_of(node), body);
    ow_copy_node(r, &changed, inputs, outputs);
}

typedef struct extraction {
    ow_graph body;
    bool *varies, *is_needed; // By the node's id.
    ow_value *values;         // By the value's id: what it is in the body.
    OW_LIST(ow_value) inputs;
} extraction;

static ow_value result_of(const ow_loop_draft *d, size_t index) {
    return index < d->states.count ? d->states.items[index].next
                                   : d->kept.items[index - d->states.count];
}

static void find_body(const ow_loop_draft *d, const extraction *e) {
    ow_node *const *nodes = d->g->nodes.items;
    for (size_t i = 0; i < d->states.count; i++)
        e->varies[d->states.items[i].inner->node->id] = true;
    for (size_t i = 0; i < d->sequences.count; i++)
        e->varies[d->sequences.items[i].inner->node->id] = true;
    for (size_t id = d->first_node; id < d->g->nodes.count; id++)
        for (int i = 0; i < nodes[id]->input_count; i++)
            e->varies[id] |= nodes[id]->inputs[i] && e->varies[nodes[id]->inputs[i]->node->id];
    for (size_t i = 0; i < d->states.count + d->kept.count; i++)
        e->is_needed[result_of(d, i)->node->id] = true;
    for (size_t id = d->g->nodes.count; id-- > d->first_node;)
        for (int i = 0; e->is_needed[id] && i < nodes[id]->input_count; i++)
            if (nodes[id]->inputs[i])
                e->is_needed[nodes[id]->inputs[i]->node->id] = true;
}

static void add_port(ow_graph *g, extraction *e, ow_loop_port port) {
    e->values[port.inner->id] =
        ow_input(&e->body, OW_FROM_LOOP, (int)e->inputs.count, port.inner->type, true);
    OW_APPEND(g, &e->inputs, port.outer);
}

// A number is written into the body, where it can become part of a program.
static void let_in(ow_graph *g, extraction *e, ow_value x) {
    double number = 0;
    if (!x || e->values[x->id] || ow_failed(g))
        return;
    if (!ow_is_splat(x, &number)) {
        add_port(g, e, (ow_loop_port){x, x});
        return;
    }
    ow_transplant(&e->body, ow_unexpanded(x)->node, e->values);
    ow_transplant(&e->body, x->node, e->values);
}

static ow_loop extract(const ow_loop_draft *d, extraction *e) {
    ow_graph *g = d->g;
    for (size_t i = 0; i < d->states.count; i++)
        add_port(g, e, d->states.items[i]);
    for (size_t i = 0; i < d->sequences.count; i++)
        if (e->is_needed[d->sequences.items[i].inner->node->id])
            add_port(g, e, d->sequences.items[i]);
    ow_loop loop = {NULL, (int)d->states.count, (int)e->inputs.count - (int)d->states.count};
    for (size_t id = d->first_node; id < g->nodes.count; id++) {
        const ow_node *node = g->nodes.items[id];
        if (!e->varies[id] || !e->is_needed[id] || node->op == OW_OP_Input)
            continue;
        for (int i = 0; i < node->input_count; i++)
            let_in(g, e, node->inputs[i]);
        ow_transplant(&e->body, node, e->values);
    }
    for (size_t i = 0; i < d->states.count + d->kept.count; i++) {
        let_in(g, e, result_of(d, i));
        ow_add_output(&e->body, e->values[result_of(d, i)->id], NULL, OW_TO_CALLER);
    }
    return loop;
}

void ow_loop_end(ow_loop_draft *d) {
    ow_graph *g = d->g;
    size_t count = d->states.count + d->kept.count;
    extraction e = {ow_graph_make(g->compilation), OW_SCRATCH(g, bool, g->nodes.count),
                    OW_SCRATCH(g, bool, g->nodes.count),
                    OW_SCRATCH(g, ow_value, (size_t)g->value_count)};
    ow_type *types = OW_SCRATCH(g, ow_type, count);
    d->has_ended = true;
    if (ow_failed(g) || count == 0)
        return;
    for (size_t i = 0; i < count; i++) {
        const ow_type *each = &result_of(d, i)->type;
        types[i] =
            (ow_type){each->dtype, 1, {ow_dim_add(d->trips, ow_dim_of(i < d->states.count))}};
        ow_append_axes(g, &types[i], each, 0, each->rank);
    }
    find_body(d, &e);
    ow_loop loop = extract(d, &e);
    ow_attrs attrs = {.size = d->trips, .step = d->step, .data = lasting_loop(g, loop, e.body)};
    ow_value first =
        ow_emit(g, OW_OP_Loop, &attrs, e.inputs.items, (int)e.inputs.count, types, (int)count);
    d->node = ow_failed(g) ? NULL : first->node;
}
