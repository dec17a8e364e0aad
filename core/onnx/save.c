// Saves a trained model: a copy of its messages, with new weights, in inference mode.
#include "core/onnx/save.h"

#include "core/onnx/write.h"

#include <stdlib.h>

typedef struct editor {
    ow_arena *arena;
    ow_table read_names; // What any node, graph or function reads or returns.
    ow_table cut_names;  // What a Dropout has ceased to read.
} editor;

static ow_status note_names(editor *e, char *const *names, size_t count, ow_error *err) {
    for (size_t i = 0; i < count; i++)
        if (*names[i] && !ow_table_set(&e->read_names, e->arena, names[i], names[i]))
            return ow_out_of_memory(err);
    return OW_OK;
}

static ow_status note_inputs(void *context, void *message, ow_error *err) {
    const ow_onnx_node *node = message;
    return note_names(context, node->input, node->n_input, err);
}

// In inference mode a BatchNormalization has one output. Whoever reads one of its others, which
// are means and variances in turn, gets the statistic that it was given.
static ow_onnx_node *pass_on_statistic(editor *e, const ow_onnx_node *norm, size_t output) {
    ow_onnx_node *identity = OW_NEW(e->arena, ow_onnx_node, 1);
    if (identity) {
        ow__onnx__node_proto__init(identity);
        identity->op_type = "Identity";
        identity->n_input = identity->n_output = 1;
        identity->input = &norm->input[output % 2 ? 3 : 4];
        identity->output = &norm->output[output];
    }
    return identity;
}

static void remove_attribute(ow_onnx_node *node, const char *name) {
    size_t kept = 0;
    for (size_t i = 0; i < node->n_attribute; i++)
        if (strcmp(node->attribute[i]->name, name) != 0)
            node->attribute[kept++] = node->attribute[i];
    node->n_attribute = kept;
}

static ow_status switch_nodes(editor *e, ow_onnx_node ***nodes, size_t *count, ow_error *err) {
    OW_LIST(ow_onnx_node *) switched = {0};
    for (size_t i = 0; i < *count; i++) {
        ow_onnx_node *node = (*nodes)[i];
        if (!OW_PUSH(e->arena, &switched, node))
            return ow_out_of_memory(err);
        for (; ow_onnx_node_is(node, "Dropout") && node->n_input > 1; node->n_input--) {
            char *name = node->input[node->n_input - 1];
            if (!ow_table_set(&e->cut_names, e->arena, name, name))
                return ow_out_of_memory(err);
        }
        if (!ow_onnx_node_is(node, "BatchNormalization") || node->n_input != 5)
            continue;
        remove_attribute(node, "training_mode");
        for (; node->n_output > 1; node->n_output--) {
            if (!ow_table_find(&e->read_names, node->output[node->n_output - 1]))
                continue;
            ow_onnx_node *identity = pass_on_statistic(e, node, node->n_output - 1);
            if (!identity || !OW_PUSH(e->arena, &switched, identity))
                return ow_out_of_memory(err);
        }
    }
    *nodes = switched.items;
    *count = switched.count;
    return OW_OK;
}

static ow_status note_ends(void *context, void *message, ow_error *err) {
    const ow_onnx_graph *graph = message;
    for (size_t i = 0; i < graph->n_input; i++) // An initializer may be listed among them.
        OW_CHECK(note_names(context, &graph->input[i]->name, 1, err));
    for (size_t i = 0; i < graph->n_output; i++)
        OW_CHECK(note_names(context, &graph->output[i]->name, 1, err));
    return OW_OK;
}

static ow_status note_reads(editor *e, ow_onnx_model *proto, ow_error *err) {
    e->read_names = (ow_table){0};
    for (size_t i = 0; i < proto->n_functions; i++)
        OW_CHECK(note_names(e, proto->functions[i]->output, proto->functions[i]->n_output, err));
    OW_CHECK(ow_onnx_visit(&proto->base, &ow__onnx__graph_proto__descriptor, note_ends, e, err));
    return ow_onnx_visit(&proto->base, &ow__onnx__node_proto__descriptor, note_inputs, e, err);
}

static bool is_orphan(const editor *e, const char *name) {
    return name && ow_table_find(&e->cut_names, name) && !ow_table_find(&e->read_names, name);
}

// ONNX Runtime warns of each constant that nothing reads.
static void drop_orphans(const editor *e, ow_onnx_node **nodes, size_t *count) {
    size_t kept = 0;
    for (size_t i = 0; i < *count; i++)
        if (!ow_onnx_node_is(nodes[i], "Constant") || nodes[i]->n_output != 1 ||
            !is_orphan(e, nodes[i]->output[0]))
            nodes[kept++] = nodes[i];
    *count = kept;
}

static ow_status tidy_graph(void *context, void *message, ow_error *err) {
    (void)err;
    ow_onnx_graph *graph = message;
    drop_orphans(context, graph->node, &graph->n_node);
    size_t kept = 0;
    for (size_t i = 0; i < graph->n_initializer; i++)
        if (!is_orphan(context, graph->initializer[i]->name))
            graph->initializer[kept++] = graph->initializer[i];
    graph->n_initializer = kept;
    return OW_OK;
}

static ow_status switch_graph(void *context, void *message, ow_error *err) {
    ow_onnx_graph *graph = message;
    return switch_nodes(context, &graph->node, &graph->n_node, err);
}

static ow_status switch_to_inference(ow_onnx_model *proto, ow_arena *arena, ow_error *err) {
    editor e = {arena};
    OW_CHECK(note_reads(&e, proto, err));
    OW_CHECK(
        ow_onnx_visit(&proto->base, &ow__onnx__graph_proto__descriptor, switch_graph, &e, err));
    for (size_t i = 0; i < proto->n_functions; i++) {
        ow_onnx_function *f = proto->functions[i];
        OW_CHECK(switch_nodes(&e, &f->node, &f->n_node, err));
    }
    OW_CHECK(note_reads(&e, proto, err));
    for (size_t i = 0; i < proto->n_functions; i++)
        drop_orphans(&e, proto->functions[i]->node, &proto->functions[i]->n_node);
    return ow_onnx_visit(&proto->base, &ow__onnx__graph_proto__descriptor, tidy_graph, &e, err);
}

static ow_status make_trained(const ow_model *model, ow_arena *arena, ow_onnx_model **out,
                              ow_error *err) {
    OW_CHECK(ow_onnx_copy(model->proto, arena, out, err));
    for (size_t i = 0; i < model->weights.count; i++) {
        ow_onnx_tensor *tensor = (*out)->graph->initializer[i];
        ow_view layout;
        OW_CHECK(ow_onnx_tensor_layout(tensor, &layout, err));
        ow_extent from_reader = {NULL, (int64_t)i, (int64_t)ow_view_bytes(&layout)};
        if (!ow_onnx_set_extent(tensor, from_reader, arena))
            return ow_out_of_memory(err);
    }
    return switch_to_inference(*out, arena, err);
}

ow_status ow_onnx_save(const ow_model *model, const ow_tensor_reader *weights, const char *path,
                       ow_error *err) {
    ow_arena arena = {0};
    ow_onnx_model *trained = NULL;
    ow_status status = make_trained(model, &arena, &trained, err);
    if (status == OW_OK)
        status = ow_onnx_write(model, trained, weights, path, OW_MAX_ONNX_BYTES, err);
    ow_arena_release(&arena);
    return status;
}

ow_status ow_onnx_save_memory(const ow_model *model, const ow_tensor_reader *weights, void **bytes,
                              size_t *size, ow_error *err) {
    ow_status status = OW_OK;
    ow_arena arena = {0};
    ow_onnx_model *trained = NULL;
    int64_t length = 0;
    void *buffer = NULL;
    FILE *stream = NULL;
    *bytes = NULL;
    *size = 0;

    OW_TRY(make_trained(model, &arena, &trained, err));
    OW_TRY(ow_onnx_encoded_size(trained, &length, err));
    if (length > OW_MAX_ONNX_BYTES)
        OW_TRY(ow_fail(err, OW_UNSUPPORTED,
                       "it takes %s, and protobuf's limit is 2 GiB; export it to a file",
                       ow_bytes_text((double)length).chars));
    buffer = malloc((size_t)length + 1); // The stream adds a zero.
    stream = buffer ? fmemopen(buffer, (size_t)length + 1, "w") : NULL;
    if (!stream)
        OW_TRY(ow_out_of_memory(err));
    OW_TRY(ow_onnx_encode(trained, weights, stream, err));
    OW_TRY(fflush(stream) == 0 ? OW_OK : ow_system_error(err));
    *bytes = buffer;
    *size = (size_t)length;
    buffer = NULL;
done:
    if (stream)
        fclose(stream);
    free(buffer);
    ow_arena_release(&arena);
    return ow_context(err, status, "writing the model to memory");
}
