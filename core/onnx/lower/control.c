// Branches and sequences. Shapes decide them all, so none is left in the graph.
#include "core/onnx/lower/lowering.h"

OW_LOWERING(identity) {
    (void)g;
    if (n->input_count == 0 || !n->inputs[0])
        return ow_arg(n, 0);
    n->outputs[0] = *n->inputs[0];
    return n->outputs[0].tensor;
}

OW_LOWERING(branch) {
    const ow_import_request *request = n->scope->importer->request;
    const ow_onnx_attribute *branches[] = {ow_attribute(n, "else_branch"),
                                           ow_attribute(n, "then_branch")};
    ow_value condition = ow_arg(n, 0), decided = ow_pinned(g, condition);
    double holds = 0;
    if (!decided || !ow_is_splat(decided, &holds))
        return ow_reject(g, OW_UNSUPPORTED, "its condition %s must follow from shapes alone",
                         ow_value_text(condition).chars);
    if (decided != condition && !g->compilation->dims.has_batch)
        ow_log(request->logger, OW_LOG_WARNING,
               "node '%s' (If) depends on a dynamic axis; the graph holds its '%s' branch alone, "
               "which axes longer than 1 take",
               g->origin, holds != 0 ? "then" : "else");
    const ow_onnx_attribute *taken = branches[holds != 0];
    const ow_onnx_graph *graph = taken ? ow_onnx_subgraph(request->model, taken) : NULL;
    if (!graph)
        return ow_reject(g, OW_INVALID_MODEL, "a branch is missing");
    ow_lower_branch(n, graph);
    return n->outputs[0].tensor;
}

// ---- Sequences

static ow_value give_sequence(ow_site *n, const ow_value *items, int count) {
    n->outputs[0] = (ow_binding){.items = items, .item_count = count};
    return NULL;
}

OW_LOWERING(sequence_construct) {
    ow_value *items = OW_SCRATCH(g, ow_value, (size_t)n->input_count);
    for (int i = 0; items && i < n->input_count; i++)
        items[i] = ow_arg(n, i);
    return give_sequence(n, items, n->input_count);
}

OW_LOWERING(split_to_sequence) {
    ow_value x = ow_arg(n, 0), given = ow_optional_arg(n, 1);
    int axis = ow_axis_attribute(n, 0, ow_rank(x));
    bool drops_axis = !ow_int_attribute(n, "keepdims", true) && !given;
    ow_dim_list sizes = ow_dims_arg(n, 1, NULL);
    if (!given || ow_rank(given) == 0) { // The size of every part but the last.
        ow_dim each = given ? sizes.items[0] : ow_dim_of(1), left = ow_size(x, axis);
        int64_t count = ow_fixed(g, ow_dim_ceil_div(left, each));
        if (count < 0 || count > OW_MAX_KNOWN_DIMS)
            return ow_reject(g, OW_UNSUPPORTED, "it makes more than %d parts", OW_MAX_KNOWN_DIMS);
        for (sizes.count = 0; sizes.count < count; left = ow_dim_sub(left, each), sizes.count++)
            sizes.items[sizes.count] = sizes.count == count - 1 ? left : each;
    }
    ow_value *parts = ow_split(g, x, axis, &sizes);
    for (int i = 0; parts && drops_axis && i < sizes.count; i++)
        parts[i] = ow_squeeze(g, parts[i], axis);
    return give_sequence(n, parts, sizes.count);
}

OW_LOWERING(sequence_at) {
    const ow_binding *sequence = ow_sequence_arg(n, 0);
    int64_t at = ow_fixed(g, ow_dims_arg(n, 1, NULL).items[0]), count = sequence->item_count;
    if (at < -count || at >= count)
        return ow_reject(g, OW_INVALID_MODEL, "the sequence has no item %" PRId64, at);
    return sequence->items[at < 0 ? at + count : at];
}

OW_LOWERING(sequence_length) {
    return ow_dim_scalar(g, ow_dim_of(ow_sequence_arg(n, 0)->item_count));
}

OW_LOWERING(concat_from_sequence) {
    const ow_binding *sequence = ow_sequence_arg(n, 0);
    ow_value *parts = OW_SCRATCH(g, ow_value, (size_t)sequence->item_count);
    if (!parts || sequence->item_count == 0)
        return ow_reject(g, OW_INVALID_MODEL, "the sequence is empty");
    bool stacks = ow_int_attribute(n, "new_axis", false);
    int axis = ow_axis_attribute(n, 0, ow_rank(sequence->items[0]) + stacks);
    for (int i = 0; i < sequence->item_count; i++)
        parts[i] = stacks ? ow_unsqueeze(g, sequence->items[i], axis) : sequence->items[i];
    return ow_concat(g, parts, sequence->item_count, axis);
}

const ow_operator ow_control_operators[] = {
    {"ConcatFromSequence", concat_from_sequence},
    {"Identity", identity},
    {"If", branch},
    {"SequenceAt", sequence_at},
    {"SequenceConstruct", sequence_construct},
    {"SequenceLength", sequence_length},
    {"SplitToSequence", split_to_sequence},
    {0},
};
