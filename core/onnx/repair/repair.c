#include "core/onnx/repair/repair.h"

ow_onnx_tensor *ow_restore_weight(ow_repair *r, const char *name, const ow_onnx_tensor *source) {
    static const ow_onnx_tensor blank = OW__ONNX__TENSOR_PROTO__INIT;
    ow_editor *e = &r->editor;
    ow_onnx_tensor *tensor = ow_arena_copy(e->arena, source ? source : &blank, sizeof blank);
    if (!ow_edit_fits(e, tensor && OW_PUSH(e->arena, &r->initializers, tensor)))
        return NULL;
    tensor->name = ow_edit_text(e, "%s", name);
    ow_edit_map(e, &r->values, tensor->name, tensor);
    ow_edit_map(e, &r->model->restored, tensor->name, source ? source->name : tensor->name);
    if (source) // What was merged into the source may have kept it from training.
        ow_edit_map(e, &r->model->restored, source->name, source->name);
    r->model->is_repaired = true;
    return tensor;
}

const char *ow_unused_name(ow_repair *r, const char *stem) {
    const char *name = NULL;
    size_t number = r->values.count;
    do
        name = ow_edit_text(&r->editor, "%s_%zu", stem, number++);
    while (ow_table_find(&r->values, name));
    ow_edit_map(&r->editor, &r->values, name, r->graph);
    return name;
}

const ow_onnx_node *ow_maker_of(const ow_repair *r, const char *value) {
    const ProtobufCMessage *maker = ow_table_find(&r->values, value);
    return maker && maker->descriptor == &ow__onnx__node_proto__descriptor ? (const void *)maker
                                                                           : NULL;
}

static void list_values(ow_repair *r) {
    ow_editor *e = &r->editor;
    const ow_onnx_graph *graph = r->graph;
    for (size_t i = 0; i < graph->n_initializer; i++) {
        ow_edit_fits(e, OW_PUSH(e->arena, &r->initializers, graph->initializer[i]));
        ow_edit_map(e, &r->values, graph->initializer[i]->name, graph->initializer[i]);
    }
    for (size_t i = 0; i < graph->n_value_info; i++)
        ow_edit_fits(e, OW_PUSH(e->arena, &r->declarations, graph->value_info[i]));
    for (size_t i = 0; i < graph->n_input; i++)
        ow_edit_map(e, &r->values, graph->input[i]->name, graph->input[i]);
    for (size_t i = 0; i < graph->n_node; i++)
        for (size_t k = 0; k < graph->node[i]->n_output; k++)
            ow_edit_map(e, &r->values, graph->node[i]->output[k], graph->node[i]);
}

ow_status ow_onnx_repair(ow_model *model, ow_error *err) {
    ow_status status = OW_OK;
    ow_repair r = {model, model->proto->graph, .editor = {&model->arena}, .err = err};
    OW_TRY(ow_export_read(model, &r.export, err));
    if (!r.export.has_signature && !r.export.is_torchscripts)
        goto done;
    list_values(&r);
    OW_TRY(ow_editor_status(&r.editor, err));
    if (r.export.has_signature)
        ow_restore_arguments(&r);
    OW_TRY(r.export.has_signature ? ow_restore_training(&r) : ow_part_aliases(&r));
    OW_TRY(ow_editor_status(&r.editor, err));
    r.graph->initializer = r.initializers.items;
    r.graph->n_initializer = r.initializers.count;
    r.graph->value_info = r.declarations.items;
    r.graph->n_value_info = r.declarations.count;
done:
    ow_arena_release(&r.export.arena);
    return status;
}
