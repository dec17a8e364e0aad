// PyTorch holds a linear layer's matrix as [outputs, inputs], and MatMul takes [inputs, outputs].
// A saved model stores the second form as NAME::transposed, and loading makes NAME of it again.
#include "core/base/text.h"
#include "core/onnx/serving/serving.h"

static const char suffix[] = "::transposed";

static void turn_declarations(ow_onnx_value *const *values, size_t count, const ow_table *names) {
    for (size_t i = 0; i < count; i++) {
        char *name = ow_table_find(names, values[i]->name);
        const Ow__Onnx__TensorType *type = values[i]->type ? values[i]->type->tensor_type : NULL;
        if (!name)
            continue;
        values[i]->name = name;
        if (type && type->shape && type->shape->n_dim == 2) {
            Ow__Onnx__Dimension **dims = type->shape->dim, *first = dims[0];
            dims[0] = dims[1];
            dims[1] = first;
        }
    }
}

// Gives the matrices in a table their new names, and swaps their axes.
static void turn_matrices(ow_onnx_graph *graph, const ow_table *names) {
    for (size_t i = 0; i < graph->n_initializer; i++) {
        ow_onnx_tensor *tensor = graph->initializer[i];
        char *name = ow_table_find(names, tensor->name);
        if (!name)
            continue;
        int64_t rows = tensor->dims[0];
        tensor->name = name;
        tensor->dims[0] = tensor->dims[1];
        tensor->dims[1] = rows;
    }
    turn_declarations(graph->input, graph->n_input, names);
    turn_declarations(graph->value_info, graph->n_value_info, names);
}

// ---- Saving

static bool transposes_matrix(const ow_onnx_node *node) {
    const ow_onnx_attribute *perm = ow_find_attribute(node, "perm");
    return ow_onnx_node_is(node, "Transpose") && node->n_input == 1 && node->n_output == 1 &&
           (!perm || (perm->n_ints == 2 && perm->ints[0] == 1));
}

// Finds the weights that must stay as they are, because more than Transposes read them, or because
// those nodes may be the only sign of a weight's further names.
static ow_table find_pinned(ow_editor *e, const ow_model *model, const ow_onnx_graph *graph) {
    ow_table pinned = {0}, named = {0};
    ow_note_indirect_reads(e, graph, &pinned);
    for (size_t i = 0; i < graph->n_node; i++) {
        const ow_onnx_node *node = graph->node[i];
        if (!transposes_matrix(node) || ow_table_find(&pinned, node->output[0]))
            for (size_t slot = 0; slot < node->n_input; slot++)
                ow_edit_map(e, &pinned, node->input[slot], node);
    }
    for (size_t i = 0; i < model->state_dict.count; i++) {
        const char *name = model->weights.items[model->state_dict.items[i].weight].info.name;
        ow_edit_map(e, ow_table_find(&named, name) ? &pinned : &named, name, name);
    }
    return pinned;
}

void ow_fold_transposes(ow_editor *e, const ow_model *model, ow_onnx_graph *graph) {
    ow_table pinned = find_pinned(e, model, graph), turned = {0}, results = {0};
    for (size_t i = 0; i < graph->n_node; i++) {
        ow_onnx_node *node = graph->node[i];
        const char *input = ow_onnx_input_name(node, 0);
        const ow_weight *weight = ow_table_find(&model->weight_names, input);
        if (!weight || weight->input_axis < 0 || ow_table_find(&pinned, input)) {
            ow_keep_node(e, node);
            continue;
        }
        const char *name = ow_edit_text(e, "%s%s", input, suffix);
        ow_edit_map(e, &turned, input, name);
        ow_edit_map(e, &results, node->output[0], name);
    }
    ow_replace_nodes(e, &graph->node, &graph->n_node);
    ow_bypass_values(graph, &results);
    turn_matrices(graph, &turned);
}

// ---- Loading

// TorchScript's names of nodes tell their modules, so the Transpose is named after its reader.
static void restore_transpose(ow_editor *e, ow_table *pending, const char *result,
                              const char *reader) {
    const char *matrix = ow_table_find(pending, result), *last = strrchr(reader, '/');
    if (!matrix)
        return;
    ow_onnx_node *node = OW_EMIT(e, "Transpose", result, matrix);
    if (node && last)
        node->name = ow_edit_text(e, "%.*s/Transpose%s", (int)(last - reader), reader,
                                  last + strcspn(last, "_"));
    ow_edit_map(e, pending, result, NULL);
}

void ow_unfold_transposes(ow_editor *e, ow_onnx_graph *graph) {
    ow_table turned = {0}, indirect = {0};
    OW_LIST(const char *) stored = {0};
    for (size_t i = 0; i < graph->n_initializer; i++) {
        ow_onnx_tensor *tensor = graph->initializer[i];
        ow_view layout;
        if (!ow_ends_with(tensor->name, suffix) || !tensor->has_raw_data || tensor->n_dims != 2 ||
            ow_onnx_tensor_layout(tensor, &layout, NULL) != OW_OK)
            continue;
        ow_extent extent = ow_onnx_extent(tensor);
        extent.rows = layout.shape[1];
        extent.columns = layout.shape[0];
        ow_edit_fits(e, ow_onnx_set_extent(tensor, extent, e->arena) &&
                            OW_PUSH(e->arena, &stored, tensor->name));
        int length = (int)(strlen(tensor->name) - strlen(suffix));
        ow_edit_map(e, &turned, tensor->name, ow_edit_text(e, "%.*s", length, tensor->name));
    }
    if (stored.count == 0)
        return;
    turn_matrices(graph, &turned);
    ow_note_indirect_reads(e, graph, &indirect);
    for (size_t i = 0; i < stored.count; i++)
        if (ow_table_find(&indirect, stored.items[i]))
            restore_transpose(e, &turned, stored.items[i], "");
    for (size_t i = 0; i < graph->n_node; i++) {
        for (size_t slot = 0; slot < graph->node[i]->n_input; slot++)
            restore_transpose(e, &turned, graph->node[i]->input[slot], graph->node[i]->name);
        ow_keep_node(e, graph->node[i]);
    }
    ow_replace_nodes(e, &graph->node, &graph->n_node);
}
