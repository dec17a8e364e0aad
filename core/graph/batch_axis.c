#include "core/graph/batch_axis.h"

enum { MAX_DEPTH = 12 }; // Of the arithmetic on a sum or on a count that is looked through.

void ow_begin_batch_axis(ow_graph *g, ow_batch_axis *axis) {
    *axis = (ow_batch_axis){0};
    g->compilation->batch_axis = axis;
}

void ow_set_batch_size(ow_graph *g, ow_dim examples) {
    ow_batch_axis *axis = g->compilation->batch_axis;
    if (axis && ow_dim_is_constant(examples))
        *axis = (ow_batch_axis){ow_dim_symbol(&g->compilation->dims, "batches", 1),
                                examples.constant, .is_fixed = true};
    else if (axis)
        *axis = (ow_batch_axis){examples, 1};
}

void ow_end_batch_axis(ow_graph *g) {
    g->compilation->batch_axis = NULL;
}

static bool mentions_symbol(const ow_batch_axis *axis, ow_dim size) {
    return ow_dim_mentions(size, ow_dim_as_symbol(axis->symbol));
}

int ow_axis_of_examples(const ow_batch_axis *axis, ow_value x) {
    int found = OW_NO_AXIS;
    for (int i = 0; i < ow_rank(x); i++)
        if (mentions_symbol(axis, ow_size(x, i)))
            found = found == OW_NO_AXIS ? i : OW_SEVERAL_AXES;
    return found;
}

// ---- Reductions

static bool node_hides(const ow_batch_axis *axis, const ow_node *node) {
    if (ow_axis_of_examples(axis, node->outputs) != OW_NO_AXIS)
        return false;
    if (node->op == OW_OP_Input)
        return axis->is_fixed && node->outputs->reads_batch && ow_rank(node->outputs) > 0;
    bool hides =
        node->op == OW_OP_Reshape && ow_axis_of_examples(axis, node->inputs[0]) != OW_NO_AXIS;
    for (int i = 0; i < node->input_count; i++)
        hides |= node->inputs[i] && axis->hides.items[node->inputs[i]->node->id];
    return hides;
}

static bool hides_examples(ow_graph *g, ow_value x) {
    ow_batch_axis *axis = g->compilation->batch_axis;
    if (!axis || ow_failed(g) || ow_dim_value(axis->symbol) != 1 || x->varies_by_trip)
        return false;
    while (!ow_failed(g) && axis->hides.count <= (size_t)x->node->id) {
        bool hides = node_hides(axis, g->nodes.items[axis->hides.count]);
        OW_APPEND(g, &axis->hides, hides);
    }
    return !ow_failed(g) && axis->hides.items[x->node->id];
}

// A first axis of another size may run over time or over heads, unless nothing else is left.
ow_value ow_show_examples(ow_graph *g, ow_value x, ow_axes reduced) {
    if (!(reduced & 1) || !hides_examples(g, x))
        return x;
    const ow_batch_axis *axis = g->compilation->batch_axis;
    if (!ow_dim_is(ow_size(x, 0), axis->symbol_size) &&
        !ow_dim_is(ow_reduced_count(x, ~reduced), 1))
        return x;
    ow_type shown = OW_SHAPE(ow_dim_mul(ow_size(x, 0), axis->symbol));
    ow_append_axes(g, &shown, &x->type, 1, ow_rank(x));
    shown.dtype = ow_dtype_of(x);
    // It is not simplified, so that summand_of finds `x` behind it.
    return ow_emit(g, OW_OP_Reshape, NULL, &x, 1, &shown, 1);
}

// ---- Means

// If `x` adds up multiples of sums over the hidden axis, what one of those has summed. Or NULL.
static ow_value summand_of(ow_graph *g, ow_value x, int depth) {
    double factor = 0;
    ow_op op = ow_op_of(x);
    if (depth == MAX_DEPTH || !x->reads_batch)
        return NULL;
    if (op == OW_OP_Reshape && ow_axis_of_examples(g->compilation->batch_axis, x) == 0)
        return hides_examples(g, ow_operand(x, 0)) ? ow_operand(x, 0) : NULL;
    if (op == OW_OP_Add || op == OW_OP_Sub)
        return summand_of(g, ow_operand(x, 1), depth + 1)
                   ? summand_of(g, ow_operand(x, 0), depth + 1)
                   : NULL;
    if (op == OW_OP_Mul && ow_is_splat(ow_operand(x, 0), &factor))
        return summand_of(g, ow_operand(x, 1), depth + 1);
    bool is_linear = op == OW_OP_Reshape || op == OW_OP_Cast || op == OW_OP_Neg ||
                     op == OW_OP_Reduce ||
                     (op == OW_OP_Mul && ow_is_splat(ow_operand(x, 1), &factor));
    return is_linear ? summand_of(g, ow_operand(x, 0), depth + 1) : NULL;
}

// Whether it follows from sizes and constants alone, with the batch size not among them.
static bool is_steady_size(const ow_batch_axis *axis, ow_value x, int depth) {
    ow_dim elements[OW_MAX_KNOWN_DIMS];
    bool is_steady = depth < MAX_DEPTH && x->is_known_to_host && !x->reads_batch &&
                     ow_axis_of_examples(axis, x) == OW_NO_AXIS;
    for (int i = ow_op_of(x) == OW_OP_Dims ? ow_known_dims(x, elements) : 0; i-- > 0;)
        is_steady &= !mentions_symbol(axis, elements[i]);
    for (int i = 0; is_steady && i < x->node->input_count; i++)
        is_steady = is_steady_size(axis, ow_operand(x, i), depth + 1);
    return is_steady;
}

// An exporter has made a number of the count of examples, of tokens or of elements.
static bool is_count_of(const ow_batch_axis *axis, double number, ow_value summand) {
    bool is_count = axis->is_fixed && number == (double)axis->symbol_size;
    for (unsigned axes = 1; axes < 1U << ow_rank(summand); axes += 2) {
        ow_dim count = ow_reduced_count(summand, axes);
        is_count |= ow_dim_is_constant(count) && number == (double)count.constant;
    }
    return is_count || (ow_rank(summand) == 0 && number == 1);
}

ow_value ow_count_all_examples(ow_graph *g, ow_value dividend, ow_value divisor) {
    const ow_batch_axis *axis = g->compilation->batch_axis;
    if (!axis || ow_failed(g) || ow_axis_of_examples(axis, dividend) != OW_NO_AXIS)
        return divisor;
    ow_value summand = summand_of(g, dividend, 0);
    if (!summand || !is_steady_size(axis, divisor, 0))
        return divisor;
    double number = 0;
    bool is_number = ow_is_splat(divisor, &number);
    if (is_number ? !is_count_of(axis, number, summand) : ow_op_of(divisor) == OW_OP_Constant)
        return divisor;
    ow_dim count = ow_dim_mul(axis->symbol, ow_dim_of(is_number ? (int64_t)number : 1));
    ow_value all = ow_cast(g, ow_dim_scalar(g, count), ow_dtype_of(divisor));
    return is_number ? ow_expand(g, all, divisor->type) : ow_mul(g, divisor, all);
}
