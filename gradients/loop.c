// A loop's gradient is a loop that runs the other way, with the gradient of the body for its own.
// Its states are the gradients of the states. That of a weight is a sum over all trips, which is
// taken afterwards, in one piece.
#include "core/graph/loop.h"
#include "gradients/backward.h"
#include "gradients/rules.h"

enum { MAX_DEPTH = 10 }; // Of the sums and views around a product.

// Before the loop ends this only asks for the stack, and gives one of the same type.
static ow_value stack_of(ow_loop_draft *d, ow_value x) {
    if (d->has_ended)
        return ow_loop_stack(d, x);
    ow_loop_keep(d, x);
    ow_type type = {ow_dtype_of(x), 1, {d->trips}};
    ow_append_axes(d->g, &type, &x->type, 0, ow_rank(x));
    return ow_full(d->g, type, 0);
}

static ow_value rows_of_all_trips(ow_loop_draft *d, ow_value matrix) {
    return ow_as_matrix(d->g, stack_of(d, matrix), 2);
}

static ow_value sum_over_trips(ow_loop_draft *d, ow_value x, int depth) {
    ow_graph *g = d->g;
    ow_op op = depth < MAX_DEPTH ? ow_op_of(x) : OW_OP_Input;
    if (op == OW_OP_Add || op == OW_OP_Permute || op == OW_OP_Reshape) {
        ow_value sums[2] = {NULL};
        for (int i = 0; i < x->node->input_count; i++)
            sums[i] = sum_over_trips(d, ow_operand(x, i), depth + 1);
        return ow_build(g, op, &x->node->attrs, sums, x->node->input_count, x->type);
    }
    if (op == OW_OP_MatMul && ow_rank(x) == 2) {
        ow_value left = rows_of_all_trips(d, ow_transpose(g, ow_operand(x, 0)));
        ow_value right = rows_of_all_trips(d, ow_operand(x, 1));
        return ow_matmul(g, ow_transpose(g, left), right);
    }
    if (op == OW_OP_Scatter && x->node->attrs.adds) {
        ow_value base = ow_operand(x, 0), indices = stack_of(d, ow_operand(x, 1));
        base = ow_is_all(base, 0) ? base : sum_over_trips(d, base, depth + 1);
        return ow_scatter(g, base, indices, stack_of(d, ow_operand(x, 2)), true);
    }
    return ow_squeeze(g, ow_sum(g, stack_of(d, x), 1U << 0), 0);
}

typedef struct reversal {
    const ow_grad_args *a;
    const ow_loop *loop;
    ow_loop_draft draft;
    ow_graph trip;       // The body, followed by its backward pass.
    ow_gradient *seeds;  // By the body's outputs,
    ow_gradient *wanted; // and by its inputs.
    ow_value *values;    // By the id of a value of `trip`: what it is in the new loop.
} reversal;

static void differentiate_trip(reversal *r) {
    const ow_node *node = r->a->node;
    ow_graph *trip = &r->trip;
    for (size_t id = 0; id < trip->nodes.count; id++)
        if (trip->nodes.items[id]->op == OW_OP_Input)
            r->wanted[trip->nodes.items[id]->attrs.index].of = trip->nodes.items[id]->outputs;
    for (int i = 0; i < node->output_count; i++) {
        ow_value y = trip->outputs.items[i].value;
        bool has_seed = i < r->loop->state_count || r->a->dys[i];
        r->seeds[i].of = has_seed ? y : ow_stand_in(trip);
        r->seeds[i].is = ow_input(trip, OW_FROM_LOOP, node->input_count + i, y->type, false);
    }
    ow_differentiate(trip, r->seeds, (size_t)node->output_count, r->wanted,
                     (size_t)node->input_count);
    for (int i = 0; i < node->input_count; i++)
        if (r->wanted[i].is)
            ow_add_output(trip, r->wanted[i].is, NULL, OW_TO_CALLER);
}

static ow_value part_of(const reversal *r, ow_value history, ow_history_part part) {
    return ow_history(r->draft.g, history, r->a->attrs->step, part);
}

// What the forward loop has kept is read, in place of being computed again.
static void connect(reversal *r, ow_value *known) {
    const ow_grad_args *a = r->a;
    ow_loop_draft *d = &r->draft;
    int states = r->loop->state_count, varying = states + r->loop->sequence_count;
    for (int i = 0; i < a->node->output_count; i++) {
        ow_value stack = ow_sibling(a->y, i), dy = a->dys[i], seed = r->seeds[i].is;
        known[r->trip.outputs.items[i].value->id] =
            ow_loop_element(d, i < states ? part_of(r, stack, OW_AFTER_EACH) : stack);
        ow_value zeros = ow_full(d->g, seed->type, 0);
        if (i < states && ow_is_float(ow_dtype_of(seed)))
            known[seed->id] = ow_loop_state(d, dy ? part_of(r, dy, OW_AT_THE_END) : zeros);
        else
            known[seed->id] = dy ? ow_loop_element(d, dy) : zeros;
    }
    for (int i = 0; i < a->node->input_count; i++) {
        ow_value whole = i < states ? part_of(r, ow_sibling(a->y, i), OW_BEFORE_EACH) : a->x[i];
        if (r->wanted[i].of)
            known[r->wanted[i].of->id] = i < varying ? ow_loop_element(d, whole) : whole;
    }
}

static void build_trip(reversal *r, const ow_value *known) {
    const int *uses = ow_count_uses(&r->trip);
    for (size_t id = 0; uses && id < r->trip.nodes.count; id++) {
        const ow_node *node = r->trip.nodes.items[id];
        if (node->op != OW_OP_Input && ow_is_live(node, uses))
            ow_transplant(r->draft.g, node, r->values);
        for (int at = node->outputs->id; at < node->outputs->id + node->output_count; at++)
            r->values[at] = known[at] ? known[at] : r->values[at];
    }
}

static void pass_states_on(reversal *r) {
    ow_loop_draft *d = &r->draft;
    for (int i = 0; i < r->loop->state_count && !ow_failed(d->g); i++) {
        ow_value state = r->values[r->seeds[i].is->id], dy = r->a->dys[i];
        ow_value next =
            r->wanted[i].is ? r->values[r->wanted[i].is->id] : ow_full(d->g, state->type, 0);
        if (dy)
            next = ow_add(d->g, next, ow_loop_element(d, part_of(r, dy, OW_BEFORE_EACH)));
        ow_loop_set_state(d, state, next);
    }
}

static void collect(reversal *r, ow_value *dx) {
    ow_loop_draft *d = &r->draft;
    int states = r->loop->state_count, varying = states + r->loop->sequence_count;
    for (int i = 0; i < r->a->node->input_count && !ow_failed(d->g); i++) {
        ow_value each = r->wanted[i].is ? r->values[r->wanted[i].is->id] : NULL;
        if (!r->a->x[i]->needs_gradient)
            continue;
        if (i < states)
            dx[i] = ow_loop_final(d, r->values[r->seeds[i].is->id]);
        else if (each)
            dx[i] = i < varying ? stack_of(d, each) : sum_over_trips(d, each, 0);
    }
}

void ow_loop_rule(ow_graph *g, const ow_grad_args *a, ow_value *dx) {
    const ow_loop *loop = ow_loop_of(a->node);
    reversal r = {a,
                  loop,
                  ow_loop_begin(g, a->attrs->size, -a->attrs->step),
                  ow_translate(loop->body, ow_copy_node, NULL),
                  OW_SCRATCH(g, ow_gradient, (size_t)a->node->output_count),
                  OW_SCRATCH(g, ow_gradient, (size_t)a->node->input_count)};
    if (!ow_failed(g))
        differentiate_trip(&r);
    ow_value *known = OW_SCRATCH(g, ow_value, (size_t)r.trip.value_count);
    r.values = OW_SCRATCH(g, ow_value, (size_t)r.trip.value_count);
    if (!ow_failed(g)) {
        connect(&r, known);
        build_trip(&r, known);
        pass_states_on(&r);
        collect(&r, dx); // The first time, to learn what the loop must keep.
        ow_loop_end(&r.draft);
        collect(&r, dx);
    }
    ow_graph_release(&r.trip);
}
