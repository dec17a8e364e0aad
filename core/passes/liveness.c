#include "core/passes/liveness.h"

#include "core/passes/rules.h"

#include <math.h>

#include "core/graph/scalar.h"

enum { MAX_MASK_DEPTH = 8 };

// A row that is left out reads as zeros, or as whatever later work makes of them, and a list of
// rows may be filled up with such rows. So an operation that is not finite everywhere gets all its
// rows.
static bool takes_any_row(const ow_node *node) {
    double divisor = 0;
    switch (node->op) {
    case OW_OP_Div: return ow_is_splat(node->inputs[1], &divisor);
    case OW_OP_Acos:
    case OW_OP_Acosh:
    case OW_OP_Asin:
    case OW_OP_Atanh:
    case OW_OP_Log:
    case OW_OP_Log1p:
    case OW_OP_Sqrt:
    case OW_OP_Pow:
    case OW_OP_Rem: return false;
    case OW_OP_Norm: return node->attrs.epsilon > 0;
    case OW_OP_MatMul:
    case OW_OP_GroupedMatMul:
    case OW_OP_Gather:
    case OW_OP_CrossEntropy: return true;
    default: return ow_op_is(node->op, OW_ELEMENTWISE);
    }
}

// What the host computes is small, and is often what decides the rows.
bool ow_is_rowwise(const ow_node *node) {
    int rank = ow_rank(node->outputs);
    return (rank == 1 || rank == 2) && !node->outputs->is_known_to_host && takes_any_row(node);
}

bool ow_follows_rows(const ow_node *node, int input) {
    switch (node->op) {
    case OW_OP_MatMul:
    case OW_OP_Norm: return input == 0;
    case OW_OP_Gather: return input == 1;
    case OW_OP_GroupedMatMul: return input != 1;
    default: return true;
    }
}

static ow_row_set source(ow_graph *g, ow_liveness *l, ow_value wanted) {
    if (!wanted->is_known_to_host || ow_is_all(wanted, true) || ow_failed(g))
        return OW_ALL_ROWS;
    int at = 0;
    while (at < l->source_count && l->sources[at] != wanted)
        at++;
    if (at == OW_MAX_ROW_SOURCES)
        return OW_ALL_ROWS;
    l->sources[at] = wanted;
    l->source_count += at == l->source_count;
    return UINT64_C(1) << at;
}

// ---- What a mask shows

static ow_value only_key(ow_graph *g, ow_value x, int depth) {
    if (!ow_op_is(ow_op_of(x), OW_ELEMENTWISE) || depth == MAX_MASK_DEPTH)
        return ow_slice(g, x, -1, ow_dim_of(0), ow_dim_of(1), 1);
    ow_value inputs[3];
    for (int i = 0; i < x->node->input_count; i++)
        inputs[i] = only_key(g, ow_operand(x, i), depth + 1);
    return ow_build(g, ow_op_of(x), &x->node->attrs, inputs, x->node->input_count,
                    ow_with_size(x->type, -1, ow_dim_of(1)));
}

// True for at least the keys where `condition` has the value `wanted` for some query. It looks only
// at the parts that are the same for all queries, so the host never computes a whole mask.
static ow_value may_be(ow_graph *g, ow_value condition, bool wanted, int depth) {
    ow_value x = ow_unexpanded(condition);
    if (ow_dim_is(ow_size(x, -2), 1))
        return wanted ? x : ow_not(g, x);
    if (depth < MAX_MASK_DEPTH && ow_is(x, OW_OP_Xor) && ow_is_all(ow_operand(x, 1), true))
        return may_be(g, ow_operand(x, 0), !wanted, depth + 1);
    if (depth == MAX_MASK_DEPTH || !ow_is(x, wanted ? OW_OP_And : OW_OP_Or))
        return ow_scalar(g, OW_BOOL, true);
    ow_value first = may_be(g, ow_operand(x, 0), wanted, depth + 1);
    return ow_and(g, first, may_be(g, ow_operand(x, 1), wanted, depth + 1));
}

static ow_value may_show(ow_graph *g, ow_value mask) {
    if (ow_dim_is(ow_size(mask, -2), 1))
        return ow_not(g, ow_at_most(g, mask, ow_like(g, mask, OW_MASK_HIDES)));
    double fill = 0;
    for (int i = 1; ow_is(mask, OW_OP_Where) && i <= 2; i++)
        if (ow_is_splat(ow_operand(mask, i), &fill) && fill <= OW_MASK_HIDES)
            return may_be(g, ow_operand(mask, 0), i == 2, 0);
    return ow_scalar(g, OW_BOOL, true);
}

// A query that is shown no key may weigh all of them alike. Those of an example are only left out
// if each of its queries is shown the first key, as under padding on the right.
static ow_value keys_in_use(ow_graph *g, ow_value repeated_mask) {
    ow_value mask = ow_unexpanded(repeated_mask), first = only_key(g, mask, 0);
    ow_value is_in_doubt = ow_not(g, ow_at_most(g, ow_like(g, mask, OW_MASK_SHOWS), first));
    is_in_doubt = ow_reduce(g, OW_MAX, is_in_doubt, 1U << 2);
    ow_value used = ow_reduce(g, OW_MAX, ow_or(g, may_show(g, mask), is_in_doubt), 1U << 1);
    ow_dim one = ow_dim_of(1);
    return ow_flatten(
        g, ow_expand(g, used,
                     OW_SHAPE(ow_size(repeated_mask, 0), one, one, ow_size(repeated_mask, 3))));
}

// ---- From the outputs backwards

// For a tensor of more axes, a row is a place along its first `axes` axes.
typedef struct demand {
    ow_row_set rows;
    ow_dim count;
} demand;

static void require(demand *demands, ow_value x, demand d) {
    demand *known = &demands[x->node->id];
    bool agrees = !known->rows || ow_dim_same(known->count, d.count);
    *known = (demand){agrees ? known->rows | d.rows : OW_ALL_ROWS, d.count};
}

// The number of leading axes that make up `count` rows, or -1.
static int row_axes(ow_value x, ow_dim count) {
    for (int axes = ow_rank(x); axes > 0; axes--)
        if (ow_dim_same(ow_type_product(&x->type, 0, axes), count))
            return axes;
    return -1;
}

static ow_dim tokens_of(ow_value heads) {
    return ow_type_product(&heads->type, 0, 2);
}

// A key's row is computed with its query's, so that all layers share one list of rows.
static demand demand_of_attention(ow_graph *g, ow_liveness *l, const ow_node *node, int input,
                                  demand d) {
    ow_value x = node->inputs[input], mask = node->inputs[3];
    bool is_by_token = d.rows != OW_ALL_ROWS && ow_dim_same(d.count, tokens_of(node->outputs));
    if (input > 2 || !is_by_token || (input > 0 && !mask))
        return (demand){OW_ALL_ROWS};
    if (input == 0)
        return d;
    ow_row_set keys = source(g, l, keys_in_use(g, mask));
    return (demand){keys | (ow_dim_same(tokens_of(x), d.count) ? d.rows : 0), tokens_of(x)};
}

// The rows that are read of a slice, at their places among all tokens.
static ow_value unsliced(ow_graph *g, const ow_liveness *l, const ow_node *slice, ow_row_set set) {
    ow_value wanted = ow_scalar(g, OW_BOOL, false);
    for (int i = 0; i < l->source_count; i++)
        if (set >> i & 1)
            wanted = ow_or(g, wanted, l->sources[i]);
    ow_dim start = slice->attrs.start, length = ow_size(slice->outputs, 1);
    ow_dim rest = ow_dim_sub(ow_size(slice->inputs[0], 1), ow_dim_add(start, length));
    ow_type kept = ow_with_dtype(OW_SHAPE(ow_size(slice->outputs, 0), length), OW_BOOL);
    ow_value pieces[3];
    pieces[0] = ow_full(g, ow_with_size(kept, 1, start), false);
    pieces[1] = ow_reshape(g, wanted, kept);
    pieces[2] = ow_full(g, ow_with_size(kept, 1, rest), false);
    return ow_flatten(g, ow_concat(g, pieces, OW_COUNT(pieces), 1));
}

// A slice of the second of three axes, such as a classifier's first token.
static demand demand_of_slice(ow_graph *g, ow_liveness *l, const ow_node *node, demand d) {
    ow_value x = node->inputs[0];
    if (ow_rank(x) != 3 || node->attrs.axis != 1 || node->attrs.step != 1)
        return (demand){OW_ALL_ROWS};
    if (d.rows != OW_ALL_ROWS && ow_dim_same(d.count, tokens_of(node->outputs)))
        return (demand){source(g, l, unsliced(g, l, node, d.rows)), tokens_of(x)};
    ow_type tokens = OW_SHAPE(ow_size(x, 0), ow_size(x, 1));
    ow_value place =
        ow_sub(g, ow_positions(g, OW_I64, &tokens, 1), ow_dim_scalar(g, node->attrs.start));
    ow_value is_before_end = ow_less(g, place, ow_dim_scalar(g, ow_size(node->outputs, 1)));
    ow_value is_read = ow_and(g, is_before_end, ow_at_most(g, ow_like(g, place, 0), place));
    return (demand){source(g, l, ow_flatten(g, ow_expand(g, is_read, tokens))), tokens_of(x)};
}

// A Where that keeps whole rows, such as the losses that have a label or the tokens that are
// pooled.
static demand demand_of_choice(ow_graph *g, ow_liveness *l, const ow_node *node) {
    ow_value condition = node->inputs[0];
    if (ow_rank(condition) > 1) {
        if (!ow_dim_is(ow_size(ow_unexpanded(condition), -1), 1))
            return (demand){OW_ALL_ROWS};
        condition =
            ow_expand(g, ow_unexpanded(condition), ow_with_size(condition->type, -1, ow_dim_of(1)));
    }
    return (demand){source(g, l, ow_flatten(g, condition)), ow_elements(condition)};
}

// Whether each row of the output is made from the same row of this input, and from no other.
static bool keeps_rows(const ow_node *node, int input, ow_dim count) {
    int axes = row_axes(node->outputs, count);
    if (axes < 0 || row_axes(node->inputs[input], count) < 0)
        return false;
    switch (node->op) {
    case OW_OP_Reshape: return true;
    case OW_OP_Slice:
    case OW_OP_Concat: return node->attrs.axis >= axes;
    default:
        if (ow_op_is(node->op, OW_ELEMENTWISE) && ow_rank(node->outputs) > 2)
            return takes_any_row(node);
        return axes == 1 && ow_is_rowwise(node) && ow_follows_rows(node, input);
    }
}

static demand demand_of(ow_graph *g, ow_liveness *l, const ow_node *node, int input, demand d) {
    if (node->op == OW_OP_Attention)
        return demand_of_attention(g, l, node, input, d);
    if (d.rows != OW_ALL_ROWS && keeps_rows(node, input, d.count))
        return d;
    if (node->op == OW_OP_Slice)
        return demand_of_slice(g, l, node, d);
    return node->op == OW_OP_Where && input == 1 ? demand_of_choice(g, l, node)
                                                 : (demand){OW_ALL_ROWS};
}

ow_liveness ow_find_live_rows(ow_graph *g) {
    size_t count = g->nodes.count;
    demand *demands = OW_SCRATCH(g, demand, count);
    ow_liveness l = {OW_SCRATCH(g, ow_row_set, count)};
    for (size_t i = 0; i < g->outputs.count && !ow_failed(g); i++)
        require(demands, g->outputs.items[i].value, (demand){OW_ALL_ROWS});
    for (size_t at = count; at-- > 0 && !ow_failed(g);) {
        const ow_node *node = g->nodes.items[at];
        demand d = demands[at];
        if (node->outputs->is_known_to_host || !d.rows)
            continue;
        bool is_narrowed = ow_is_rowwise(node) && ow_dim_same(d.count, ow_size(node->outputs, 0));
        l.rows[at] = is_narrowed ? d.rows : OW_ALL_ROWS;
        g->origin = node->origin;
        for (int i = 0; i < node->input_count; i++)
            if (node->inputs[i])
                require(demands, node->inputs[i], demand_of(g, &l, node, i, d));
    }
    return l;
}
