// Loop and Scan. Where the number of trips is known, if only for the batch at hand, each trip is
// lowered in turn, so that its body may do whatever a graph may. Otherwise they become the IR's
// loop, as does a Scan of dynamic length whose body is plain arithmetic.
#include "core/graph/loop.h"
#include "core/onnx/lower/lowering.h"

enum { MAX_TRIPS = 8192, TRIPS_IN_BLOCK = 64 };

// The body returns the next states, and then what is to be stacked. Loop's condition is its first
// state, and the trip's number its only element.
typedef struct repetition {
    ow_site *n;
    const ow_onnx_graph *body;
    ow_dim trips;
    bool has_condition;
    int state_count, sequence_count, stack_count;
    ow_binding *inputs, *states, *elements; // The body's, and two parts of them.
    ow_value *sequences;                    // NULL in a Loop.
    ow_value *stacks;
} repetition;

static void begin(repetition *r, int first_state, int first_element) {
    ow_graph *g = r->n->g;
    r->body = ow_graph_attribute(r->n, "body");
    if (ow_failed(g))
        return;
    r->stack_count = (int)r->body->n_output - r->state_count;
    if (r->state_count < 0 || r->stack_count < 0 ||
        (int)r->body->n_input != r->state_count + r->sequence_count) {
        ow_reject(g, OW_INVALID_MODEL, "its body has the wrong number of inputs or outputs");
        return;
    }
    r->stacks = OW_SCRATCH(g, ow_value, (size_t)r->stack_count);
    r->inputs = OW_SCRATCH(g, ow_binding, r->body->n_input);
    r->states = r->inputs ? r->inputs + first_state : NULL;
    r->elements = r->inputs ? r->inputs + first_element : NULL;
}

static ow_value tensor_of(ow_graph *g, ow_binding binding, const char *what) {
    return binding.tensor ? binding.tensor
                          : ow_reject(g, OW_UNSUPPORTED, "%s must be a tensor", what);
}

// Gives the body's outputs, or NULL after a failure.
static const ow_binding *lower_trip(const repetition *r, bool runs_once) {
    ow_value gate = runs_once ? NULL : ow_scalar(r->n->g, OW_BOOL, true);
    const ow_binding *outputs = ow_lower_subgraph(r->n, r->body, r->inputs, gate);
    for (int i = 0; outputs && i < r->stack_count; i++)
        tensor_of(r->n->g, outputs[r->state_count + i], "what its body gives to be stacked");
    return ow_failed(r->n->g) ? NULL : outputs;
}

static bool goes_on(const repetition *r, const ow_binding *states) {
    ow_graph *g = r->n->g;
    ow_value condition = r->has_condition ? tensor_of(g, states[0], "its condition") : NULL;
    ow_answer answer = condition ? ow_decide(g, condition) : OW_YES;
    if (answer == OW_UNKNOWN)
        ow_reject(g, OW_UNSUPPORTED, "its condition %s must follow from %s alone",
                  ow_value_text(condition).chars,
                  g->compilation->dims.has_batch ? "shapes and inputs" : "constants");
    return answer == OW_YES && !ow_failed(g);
}

// ---- Trip by trip

// By way of a block, so that the gradient is put together from short lists of parts.
static ow_value element_of(ow_graph *g, ow_value sequence, int64_t trip, int64_t trips) {
    int64_t first = trip - trip % TRIPS_IN_BLOCK, count = ow_min_i64(TRIPS_IN_BLOCK, trips - first);
    ow_value block = ow_slice(g, sequence, 0, ow_dim_of(first), ow_dim_of(count), 1);
    return ow_squeeze(g, ow_slice(g, block, 0, ow_dim_of(trip - first), ow_dim_of(1), 1), 0);
}

// A trip that is never made tells the types of the empty stacks. Its elements are views of zero,
// not constants, so that what they index is never checked.
static void stack_nothing(const repetition *r) {
    ow_graph *g = r->n->g;
    for (int i = 0; i < r->sequence_count; i++) {
        ow_type type = r->sequences ? ow_element_type(g, r->sequences[i]) : (ow_type){OW_I64};
        ow_value zeros = ow_full(g, type, 0);
        r->elements[i].tensor = ow_emit(g, OW_OP_Detach, NULL, &zeros, 1, &type, 1);
    }
    const ow_binding *outputs = lower_trip(r, false);
    for (int i = 0; outputs && i < r->stack_count; i++) {
        ow_type one = ow_unsqueeze(g, outputs[r->state_count + i].tensor, 0)->type;
        r->stacks[i] = ow_full(g, ow_with_size(one, 0, ow_dim_of(0)), 0);
    }
}

static void unroll(const repetition *r) {
    ow_graph *g = r->n->g;
    OW_LIST(const ow_binding *) results = {0};
    int64_t most = ow_fixed(g, r->trips), trips = 0;
    for (; trips < most && goes_on(r, r->states); trips++) {
        if (trips == MAX_TRIPS)
            ow_reject(g, OW_UNSUPPORTED, "it makes more than %d trips", MAX_TRIPS);
        for (int i = 0; i < r->sequence_count; i++)
            r->elements[i].tensor = r->sequences ? element_of(g, r->sequences[i], trips, most)
                                                 : ow_dim_scalar(g, ow_dim_of(trips));
        const ow_binding *outputs = lower_trip(r, true);
        if (outputs)
            memcpy(r->states, outputs, (size_t)r->state_count * sizeof *outputs);
        OW_APPEND(g, &results, outputs);
    }
    if (trips == 0 && r->stack_count > 0)
        stack_nothing(r);
    ow_value *parts = OW_SCRATCH(g, ow_value, results.count);
    for (int i = 0; trips > 0 && i < r->stack_count && !ow_failed(g); i++) {
        for (size_t trip = 0; trip < results.count; trip++)
            parts[trip] = ow_unsqueeze(g, results.items[trip][r->state_count + i].tensor, 0);
        r->stacks[i] = ow_concat(g, parts, (int)trips, 0);
    }
}

// ---- As one loop

// The backward pass would draw other masks than the forward pass did.
static void refuse_dropout(ow_graph *g, size_t first_node) {
    for (size_t id = first_node; id < g->nodes.count; id++)
        if (g->nodes.items[id]->op == OW_OP_Dropout)
            ow_reject(g, OW_UNSUPPORTED,
                      "node '%s' draws a mask on each trip, so their number must be fixed",
                      g->nodes.items[id]->origin);
}

static bool keeps_shapes(const repetition *r, const ow_binding *next) {
    for (int i = 0; i < r->state_count; i++)
        if (!next[i].tensor || !ow_same_shape(&next[i].tensor->type, &r->states[i].tensor->type))
            return false;
    return true;
}

static void unroll_instead(const repetition *r, const ow_loop_draft *abandoned) {
    for (int i = 0; i < r->state_count && !ow_failed(r->n->g); i++)
        r->states[i].tensor = abandoned->states.items[i].outer;
    unroll(r);
}

static void roll(const repetition *r) {
    static const char what[] = "without a batch to count its trips, each state";
    ow_graph *g = r->n->g;
    int first = !r->sequences; // The condition stays what it is.
    ow_dim trips = goes_on(r, r->states) ? ow_dim_max(r->trips, ow_dim_of(0)) : ow_dim_of(0);
    ow_loop_draft d = ow_loop_begin(g, trips, 1);
    for (int i = first; i < r->state_count; i++)
        r->states[i].tensor = ow_loop_state(&d, tensor_of(g, r->states[i], what));
    for (int i = 0; i < r->sequence_count; i++)
        r->elements[i].tensor =
            ow_loop_element(&d, r->sequences ? r->sequences[i] : ow_iota(g, OW_I64, trips));
    const ow_binding *outputs = lower_trip(r, false);
    if (!outputs)
        return;
    if (g->compilation->dims.has_batch && !keeps_shapes(r, outputs)) {
        unroll_instead(r, &d);
        return;
    }
    if (r->has_condition && !ow_dim_is(trips, 0) && !goes_on(r, outputs))
        ow_reject(g, OW_UNSUPPORTED, "it must have a fixed number of trips to end early");
    refuse_dropout(g, d.first_node);
    for (int i = first; i < r->state_count; i++)
        ow_loop_set_state(&d, r->states[i].tensor, tensor_of(g, outputs[i], what));
    for (int i = 0; i < r->stack_count; i++)
        ow_loop_keep(&d, outputs[r->state_count + i].tensor);
    ow_loop_end(&d);
    for (int i = 0; i < r->stack_count; i++)
        r->stacks[i] = ow_loop_stack(&d, outputs[r->state_count + i].tensor);
    for (int i = first; i < r->state_count; i++)
        r->states[i].tensor = ow_loop_final(&d, r->states[i].tensor);
}

static bool is_among(const ow_onnx_node *node, const char *const *op_types) {
    while (*op_types && strcmp(*op_types, node->op_type) != 0)
        op_types++;
    return *op_types && (!node->domain || !node->domain[0]);
}

static bool is_constant_in(const ow_onnx_graph *body, const char *name) {
    for (size_t i = 0; i < body->n_node; i++)
        if (body->node[i]->n_output == 1 && strcmp(body->node[i]->output[0], name) == 0)
            return strcmp(body->node[i]->op_type, "Constant") == 0;
    return false;
}

// Whether no trip of a Scan can need a shape, a check or a random number of its own.
static bool is_plain_scan(const repetition *r) {
    static const char *const arithmetic[] = {
        "Add", "Concat", "Constant", "Div",  "Exp",     "Gemm",      "Identity", "Log",
        "Max", "MatMul", "Min",      "Mul",  "Neg",     "Relu",      "Sigmoid",  "Sqrt",
        "Sub", "Sum",    "Tanh",     "Less", "Greater", "Transpose", "Where",    NULL};
    // The second input of these decides a shape.
    static const char *const shaping[] = {"Pad",     "ReduceSum", "Reshape",
                                          "Squeeze", "Unsqueeze", NULL};
    bool is_plain = r->sequences != NULL;
    for (int i = 0; is_plain && i < r->state_count; i++)
        is_plain = r->states[i].tensor != NULL;
    for (size_t i = 0; is_plain && i < r->body->n_node; i++) {
        const ow_onnx_node *node = r->body->node[i];
        is_plain = is_among(node, arithmetic) ||
                   (is_among(node, shaping) && node->n_input >= 2 && node->n_input <= 3 &&
                    is_constant_in(r->body, node->input[1]));
    }
    return is_plain;
}

static void repeat(const repetition *r) {
    if (ow_dim_is_constant(r->trips) || (r->n->g->compilation->dims.has_batch && !is_plain_scan(r)))
        unroll(r);
    else
        roll(r);
}

// ---- The operators

static ow_value give_results(const repetition *r, int first_state) {
    ow_site *n = r->n;
    for (int i = first_state; i < r->state_count + r->stack_count && !ow_failed(n->g); i++)
        if (i - first_state < n->output_count)
            n->outputs[i - first_state] =
                i < r->state_count ? r->states[i] : (ow_binding){r->stacks[i - r->state_count]};
    return n->outputs[0].tensor;
}

static void take_states(const repetition *r, int first_state, int first_input) {
    for (int i = first_state; i < r->state_count; i++)
        r->states[i] = *ow_any_arg(r->n, first_input + i - first_state);
}

ow_value ow_lower_loop(ow_graph *g, ow_site *n) {
    ow_dim_list limit = ow_dims_arg(n, 0, NULL);
    ow_value condition = ow_optional_arg(n, 1);
    repetition r = {n, .trips = limit.count > 0 ? limit.items[0] : ow_dim_of(INT64_MAX),
                    .has_condition = condition != NULL,
                    .state_count = (int)ow_max_i64(n->input_count - 1, 1), .sequence_count = 1};
    begin(&r, 1, 0);
    if (ow_failed(g))
        return ow_stand_in(g);
    r.states[0].tensor = condition ? condition : ow_scalar(g, OW_BOOL, true);
    take_states(&r, 1, 2);
    repeat(&r);
    return give_results(&r, 1);
}

static int64_t entry_of(ow_site *n, const char *attribute, int index) {
    const ow_onnx_attribute *list = ow_typed_attribute(n, attribute, OW_INTS_ATTRIBUTE);
    return list && (size_t)index < list->n_ints ? list->ints[index] : 0;
}

ow_value ow_lower_scan(ow_graph *g, ow_site *n) {
    int64_t count = ow_int_attribute(n, "num_scan_inputs", 0);
    if (n->scope->opset < 9)
        return ow_reject(g, OW_UNSUPPORTED, "this operator is not supported before opset 9");
    if (count < 1 || count > n->input_count)
        return ow_reject(g, OW_INVALID_MODEL, "it cannot scan %" PRId64 " of its inputs", count);
    repetition r = {n, .state_count = n->input_count - (int)count, .sequence_count = (int)count,
                    .sequences = OW_SCRATCH(g, ow_value, (size_t)count)};
    begin(&r, 0, r.state_count);
    if (ow_failed(g))
        return ow_stand_in(g);
    take_states(&r, 0, 0);
    for (int i = 0; i < r.sequence_count; i++) {
        ow_value x = ow_arg(n, r.state_count + i);
        x = ow_move_axis(g, x, ow_axis(g, entry_of(n, "scan_input_axes", i), ow_rank(x)), 0);
        r.trips = i == 0 ? ow_size(x, 0) : r.trips;
        x = ow_require_size(g, x, 0, r.trips);
        r.sequences[i] = entry_of(n, "scan_input_directions", i) ? ow_reverse(g, x, 0) : x;
    }
    repeat(&r);
    (void)ow_attribute(n, "scan_output_directions"), (void)ow_attribute(n, "scan_output_axes");
    for (int i = 0; i < r.stack_count && !ow_failed(g); i++) {
        ow_value y = r.stacks[i];
        y = entry_of(n, "scan_output_directions", i) ? ow_reverse(g, y, 0) : y;
        r.stacks[i] =
            ow_move_axis(g, y, 0, ow_axis(g, entry_of(n, "scan_output_axes", i), ow_rank(y)));
    }
    return give_results(&r, 0);
}
