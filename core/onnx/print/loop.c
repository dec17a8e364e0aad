// Prints a Loop as ONNX's, which unlike Scan may make no trip. Its body reads the sequences, and
// what never changes, from the graph around it.
#include "core/graph/loop.h"
#include "core/onnx/print/printer.h"

typedef struct loop_printer {
    const ow_node *node;
    const ow_loop *loop;
    ow_printer inner;
    ow_name *names; // Of the node's inputs, and then of what the body sees of them.
    ow_name order;  // The place of each trip in the sequences, or NULL if that is its number.
    OW_LIST(ow_onnx_value *) inputs, outputs;
} loop_printer;

static ow_name take(loop_printer *p, const char *wish, ow_type type) {
    ow_composer *c = &p->inner.composer;
    ow_name name = ow_claim_name(c, wish);
    type.dtype = ow_held_dtype(type.dtype);
    OW_APPEND(c->g, &p->inputs, ow_declare_value(c, name, &type));
    return name;
}

static void give(loop_printer *p, ow_name name, ow_type type) {
    ow_composer *c = &p->inner.composer;
    type.dtype = ow_held_dtype(type.dtype);
    name = ow_name_and_seal(c, OW_NODE(c, "Identity", name), NULL);
    OW_APPEND(c->g, &p->outputs, ow_declare_value(c, name, &type));
}

// It returns the next states, and then all of its outputs, to be stacked.
static void print_body(loop_printer *p) {
    ow_composer *c = &p->inner.composer;
    const ow_graph *body = p->loop->body;
    int states = p->loop->state_count;
    ow_name place = take(p, "trip", (ow_type){OW_I64});
    give(p, take(p, "goes_on", (ow_type){OW_BOOL}), (ow_type){OW_BOOL});
    place = p->order ? OW_NODE(c, "Gather", p->order, place) : place;
    for (int i = 0; i < states + p->loop->sequence_count; i++)
        p->names[i] = i < states ? take(p, "state", p->node->inputs[i]->type)
                                 : OW_NODE(c, "Gather", p->names[i], place);
    ow_name_and_seal(c, place, NULL);
    for (size_t id = 0; id < body->nodes.count && !ow_failed(c->g); id++) {
        const ow_node *node = body->nodes.items[id];
        if (node->op == OW_OP_Input)
            p->inner.values[node->outputs->id] =
                (ow_printed){p->names[node->attrs.index], ow_rank(node->outputs)};
        else
            ow_print_node(&p->inner, node);
    }
    for (int i = 0; i < states + p->node->output_count && !ow_failed(c->g); i++) {
        ow_value y = body->outputs.items[i < states ? i : i - states].value;
        give(p, ow_print_in_full(&p->inner, y), y->type);
    }
}

// The two graphs share their names, but the outer one must not use what the inner one computes.
static ow_onnx_graph *compose_body(ow_composer *outer, loop_printer *p) {
    ow_composer *c = &p->inner.composer;
    *c = (ow_composer){outer->g, outer->inputs, outer->input_names, outer->input_count,
                       .names = outer->names};
    print_body(p);
    outer->names = c->names;
    ow_onnx_graph *graph = OW_MESSAGE(c, graph_proto);
    if (!graph)
        return NULL;
    graph->name = "body";
    graph->input = p->inputs.items;
    graph->n_input = p->inputs.count;
    graph->output = p->outputs.items;
    graph->n_output = p->outputs.count;
    graph->node = c->nodes.items;
    graph->n_node = c->nodes.count;
    return graph;
}

// `initial` is NULL unless the output is a state's history. A stack of no trips has lost its shape.
static ow_name print_result(ow_composer *c, const loop_printer *p, ow_value y, ow_name stack,
                            ow_name initial) {
    ow_type type = ow_with_size(y->type, 0, p->node->attrs.size);
    stack = ow_print_reshape(c, stack, &type);
    stack = p->order ? OW_NODE(c, "Gather", stack, p->order) : stack;
    if (!initial)
        return stack;
    initial = OW_NODE(c, "Unsqueeze", initial, ow_print_integers(c, &(int64_t){0}, 1));
    ow_name history = OW_NODE(c, "Concat", p->order ? stack : initial, p->order ? initial : stack);
    ow_put_int(c, "axis", 0);
    return history;
}

void ow_print_loop(ow_printer *outer, const ow_node *node) {
    enum { FIRST_STATE = 2 };
    ow_composer *c = &outer->composer;
    loop_printer p = {node, ow_loop_of(node)};
    size_t states = (size_t)p.loop->state_count, result_count = states + (size_t)node->output_count;
    p.inner.values = OW_SCRATCH(c->g, ow_printed, (size_t)p.loop->body->value_count);
    p.names = OW_SCRATCH(c->g, ow_name, (size_t)node->input_count);
    ow_name *operands = OW_SCRATCH(c->g, ow_name, FIRST_STATE + states);
    ow_name *results = OW_SCRATCH(c->g, ow_name, result_count);
    if (ow_failed(c->g))
        return;
    for (int i = 0; i < node->input_count; i++)
        p.names[i] = ow_print_in_full(outer, node->inputs[i]);
    operands[0] = ow_print_size(c, node->attrs.size);
    operands[1] = ow_print_number(c, OW_BOOL, true);
    memcpy(operands + FIRST_STATE, p.names, states * sizeof *operands);
    if (node->attrs.step < 0) {
        ow_name back = ow_print_number(c, OW_I64, -1);
        p.order = OW_NODE(c, "Range", OW_NODE(c, "Add", operands[0], back), back, back);
    }
    ow_onnx_graph *body = compose_body(c, &p);
    for (size_t i = 0; i < result_count; i++)
        results[i] = ow_claim_name(c, i < states ? "final" : "stack");
    ow_add_node(c, "Loop", operands, FIRST_STATE + states);
    ow_put_outputs(c, results, result_count);
    ow_put_graph(c, "body", body);
    for (size_t i = 0; i < (size_t)node->output_count; i++) {
        ow_value y = &node->outputs[i];
        ow_name initial = i < states ? operands[FIRST_STATE + i] : NULL;
        ow_name name = print_result(c, &p, y, results[states + i], initial);
        outer->values[y->id] = (ow_printed){ow_name_and_seal(c, name, NULL), ow_rank(y)};
    }
}
