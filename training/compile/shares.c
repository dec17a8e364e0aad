#include "training/compile/shares.h"

enum { MAX_DEPTH = 2000 }; // Of the arithmetic between the sums and the loss.

typedef struct finding {
    bool varies;             // From part to part.
    bool is_pooled;          // It has no axis of examples, but was made from all of them.
    const char *interaction; // A node on the way to it at which examples meet, or NULL.
} finding;

typedef struct sharer {
    ow_graph *g;
    ow_dim examples;
    const ow_atom *symbol; // NULL if the model fixes the batch size, which hides its axis.
    finding *findings;     // By the value's id.
    ow_value *shares, *wholes;
    bool has_sums, has_fractions;
    int last_surveyed; // A node's id.
    int scalings;      // Of a share, by something that the whole batch decides.
    ow_share result;
} sharer;

static int example_axes(const sharer *s, ow_value v) {
    int count = 0;
    for (int axis = 0; axis < ow_rank(v); axis++)
        count += s->symbol && ow_dim_mentions(v->type.dims[axis], s->symbol);
    return count;
}

static bool lists_example_count(const sharer *s, ow_value v) {
    ow_dim elements[OW_MAX_KNOWN_DIMS];
    bool found = false;
    for (int i = ow_op_of(v) == OW_OP_Dims ? ow_known_dims(v, elements) : 0; i-- > 0;)
        found |= s->symbol && ow_dim_mentions(elements[i], s->symbol);
    return found;
}

// An axis that has the examples among other things may be cut, as long as each keeps a like share.
static bool slices_examples(const sharer *s, const ow_node *slice) {
    ow_dim along = ow_size(slice->inputs[0], slice->attrs.axis), each;
    if (!along.variable || !ow_dim_divides((ow_dim){0, along.variable}, s->examples, &each))
        return false;
    return ow_dim_same(along, s->examples) || along.constant != 0 || slice->attrs.step < 0 ||
           !ow_dim_divides(ow_size(slice->outputs, slice->attrs.axis), s->examples, &each);
}

// Whether a node that keeps the examples' axis also works along it.
static bool works_along_examples(const sharer *s, const ow_node *node) {
    if (!s->symbol || node->input_count == 0)
        return false;
    ow_dim along = ow_size(node->inputs[0], node->attrs.axis), last = ow_size(node->inputs[0], -1);
    switch (node->op) {
    case OW_OP_Slice: return slices_examples(s, node);
    case OW_OP_CumSum: return ow_dim_mentions(along, s->symbol);
    case OW_OP_Loop: return ow_dim_mentions(node->attrs.size, s->symbol);
    case OW_OP_Sort:
    case OW_OP_Softmax:
    case OW_OP_Norm: return ow_dim_mentions(last, s->symbol);
    default: return false;
    }
}

// Examples also meet where a tensor has two axes of them, or where a float that was made from all
// of them comes back to each.
static void survey(sharer *s, const ow_node *node) {
    int axes = example_axes(s, node->outputs);
    finding own = {.is_pooled = lists_example_count(s, node->outputs)};
    bool hides_examples = !s->symbol && node->op == OW_OP_Input && node->outputs->reads_batch &&
                          ow_rank(node->outputs) > 0;
    own.varies = axes > 0 || hides_examples || own.is_pooled;
    bool interacts = axes > 1 || works_along_examples(s, node);
    for (int i = 0; i < node->input_count; i++) {
        ow_value x = node->inputs[i];
        if (!x)
            continue;
        const finding *theirs = &s->findings[x->id];
        own.varies |= theirs->varies;
        own.is_pooled |= axes == 0 && (theirs->is_pooled || example_axes(s, x) > 0);
        own.interaction = own.interaction ? own.interaction : theirs->interaction;
        interacts |=
            axes > 0 && theirs->is_pooled && (ow_is_float(ow_dtype_of(x)) || !x->is_known_to_host);
    }
    if (interacts && !own.interaction)
        own.interaction = node->origin;
    for (int i = 0; i < node->output_count; i++)
        s->findings[node->outputs[i].id] = own;
}

static bool is_sum(ow_value v) {
    return ow_op_of(v) == OW_OP_Reduce && v->node->attrs.reduction != OW_MAX &&
           v->node->attrs.reduction != OW_MIN;
}

// Whether a size is a multiple of the number of examples, or of a selection among their elements.
static bool counts_examples(const sharer *s, ow_dim size) {
    ow_dim each, unit = s->examples;
    for (int i = 0; size.variable && i < OW_MAX_DEGREE && size.variable->terms->atoms[i]; i++) {
        const ow_atom *atom = size.variable->terms->atoms[i];
        if (atom->kind == OW_SYMBOL && s->symbol && ow_dim_mentions(atom->left, s->symbol))
            unit = ow_dim_of_atom(size.variable->owner, atom);
    }
    return ow_dim_divides(size, unit, &each) && !ow_dim_mentions(each, s->symbol);
}

// Whether the whole batch's value is the sum of the parts'.
static bool is_additive(const sharer *s, ow_value v) {
    ow_dim count[OW_MAX_KNOWN_DIMS];
    if (ow_op_of(v) == OW_OP_Dims)
        return ow_known_dims(v, count) == 1 && counts_examples(s, count[0]);
    return is_sum(v) && example_axes(s, ow_operand(v, 0)) > 0 && example_axes(s, v) == 0;
}

static ow_value total_of(sharer *s, ow_value v) {
    ow_graph *g = s->g;
    if (!v->is_known_to_host || !ow_dim_is(ow_elements(v), 1) ||
        s->result.total_count == OW_MAX_TOTALS)
        return NULL;
    int index = s->result.total_count++;
    s->result.counts_labels |= (uint64_t)v->reads_batch << index;
    ow_add_output(g, ow_cast(g, ow_reshape(g, v, OW_SCALAR_SHAPE), OW_F64), NULL, OW_TO_HOST);
    ow_value total = ow_setting(g, OW_SETTING_TOTALS + index, OW_F64);
    return ow_reshape(g, ow_cast(g, total, ow_dtype_of(v)), v->type);
}

static ow_value rebuilt(const sharer *s, ow_value v, const ow_value *inputs) {
    return ow_build(s->g, ow_op_of(v), &v->node->attrs, inputs, v->node->input_count, v->type);
}

// What `v` is for the whole batch, or NULL if the host cannot tell that from totals.
static ow_value whole(sharer *s, ow_value v, int depth) {
    if (!s->findings[v->id].varies)
        return v;
    ow_value *known = &s->wholes[v->id], inputs[3];
    if (*known || !v->is_known_to_host || example_axes(s, v) > 0 || depth > MAX_DEPTH)
        return *known;
    if (is_additive(s, v) || !s->symbol)
        return *known = total_of(s, v);
    if (!ow_op_is(ow_op_of(v), OW_ELEMENTWISE | OW_VIEW))
        return NULL;
    for (int i = 0; i < v->node->input_count; i++) {
        inputs[i] = whole(s, ow_operand(v, i), depth + 1);
        if (!inputs[i])
            return NULL;
    }
    return *known = rebuilt(s, v, inputs);
}

static ow_value share(sharer *s, ow_value v, int depth);

// The share of an operation that is linear in the operands that carry shares, or NULL.
static ow_value linear_share(sharer *s, ow_value v, int depth) {
    ow_op op = ow_op_of(v);
    ow_value inputs[2] = {NULL};
    if (op == OW_OP_Mul || op == OW_OP_Div) {
        for (int i = 1; i >= (op == OW_OP_Div); i--) {
            ow_value factor = ow_operand(v, i), rest = ow_operand(v, 1 - i);
            inputs[i] = whole(s, factor, depth);
            // With the examples' axis hidden, only a count of labels shows that `rest` is a sum.
            if (inputs[i]) {
                bool varies = s->findings[factor->id].varies;
                s->scalings += varies;
                inputs[1 - i] =
                    !s->symbol && op == OW_OP_Div && varies ? rest : share(s, rest, depth);
                return rebuilt(s, v, inputs);
            }
        }
        return NULL;
    }
    bool is_linear = op == OW_OP_Add || op == OW_OP_Sub || op == OW_OP_Neg || op == OW_OP_Cast ||
                     ow_op_is(op, OW_VIEW) ||
                     (is_sum(v) && v->node->attrs.reduction == OW_SUM && s->symbol);
    for (int i = 0; is_linear && i < v->node->input_count; i++)
        is_linear =
            example_axes(s, ow_operand(v, i)) == 0 && ow_is_float(ow_dtype_of(ow_operand(v, i)));
    for (int i = 0; is_linear && i < v->node->input_count; i++)
        inputs[i] = share(s, ow_operand(v, i), depth);
    return is_linear ? rebuilt(s, v, inputs) : NULL;
}

// Whatever is no sum over examples counts by its part's size, which is exact for a term that does
// not vary, such as a penalty on the weights.
static ow_value share(sharer *s, ow_value v, int depth) {
    ow_value *known = &s->shares[v->id];
    if (!*known && s->findings[v->id].varies && depth < MAX_DEPTH)
        *known = is_additive(s, v) ? v : linear_share(s, v, depth + 1);
    s->has_sums |= *known == v;
    if (*known)
        return *known;
    s->has_fractions = true;
    if (s->symbol && s->findings[v->id].varies && !s->result.interaction)
        s->result.interaction = v->node->origin;
    ow_value fraction = ow_setting(s->g, OW_SETTING_FRACTION, OW_F32);
    return *known = ow_mul(s->g, v, ow_cast(s->g, fraction, ow_dtype_of(v)));
}

// Whether it is the same for every part. What was built after the survey is not.
static bool is_steady(const sharer *s, ow_value v) {
    return v->node->id <= s->last_surveyed && !s->findings[v->id].varies;
}

static ow_value without_trivia(const sharer *s, ow_value v) {
    for (;;) {
        ow_op op = ow_op_of(v);
        if (op == OW_OP_Mul && is_steady(s, ow_operand(v, 0)))
            v = ow_operand(v, 1);
        else if (op == OW_OP_Reshape || op == OW_OP_Cast ||
                 ((op == OW_OP_Mul || op == OW_OP_Div) && is_steady(s, ow_operand(v, 1))))
            v = ow_operand(v, 0);
        else
            return v;
    }
}

// With a fixed batch size, a mean is a sum times a number. So only a bare sum is taken for one.
static bool is_bare_sum(const sharer *s, ow_value v) {
    while (ow_op_of(v) == OW_OP_Reshape || ow_op_of(v) == OW_OP_Cast)
        v = ow_operand(v, 0);
    ow_dim each;
    return !s->symbol && is_sum(v) && s->findings[v->id].varies &&
           ow_dim_divides(ow_size(ow_operand(v, 0), 0), s->examples, &each);
}

static ow_denominator denominator_of(const sharer *s) {
    if (s->result.total_count == 0)
        return !s->has_fractions ? OW_NO_DENOMINATOR
               : s->has_sums     ? OW_SEVERAL_DENOMINATORS
                                 : OW_EXAMPLE_COUNT;
    ow_value mean = without_trivia(s, s->result.loss);
    bool is_one_mean = s->result.total_count == 1 && s->scalings == 1 && !s->has_fractions &&
                       ow_op_of(mean) == OW_OP_Div &&
                       ow_op_of(without_trivia(s, ow_operand(mean, 1))) == OW_OP_Input;
    return is_one_mean ? OW_ONE_TOTAL : OW_SEVERAL_DENOMINATORS;
}

ow_share ow_share_loss(ow_graph *g, ow_value loss, ow_dim examples) {
    size_t count = (size_t)g->value_count;
    sharer s = {g,
                examples,
                ow_dim_as_symbol(examples),
                OW_SCRATCH(g, finding, count),
                OW_SCRATCH(g, ow_value, count),
                OW_SCRATCH(g, ow_value, count),
                .last_surveyed = loss->node->id,
                .result = {loss}};
    if (ow_failed(g))
        return s.result;
    for (int i = 0; i <= s.last_surveyed; i++)
        survey(&s, g->nodes.items[i]);
    s.result.interaction = s.findings[loss->id].interaction;
    s.result.loss = is_bare_sum(&s, loss) ? loss : share(&s, loss, 0);
    s.result.has_example_axis = s.symbol != NULL;
    s.result.denominator = denominator_of(&s);
    return s.result;
}
