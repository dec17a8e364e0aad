// An export can compute the right result and still train differently from its module. Each such
// change that leaves a sure sign is a row here, and gives at most one warning.
#include "core/base/numbers.h"
#include "core/base/text.h"
#include "core/onnx/storage.h"
#include "core/onnx/survey.h"

enum {
    MAX_MERGED_ELEMENTS = 1024, // The dynamo exporter merges no larger weights.
    MAX_LAYER_INPUTS = 8,
};

static const char fx_node_key[] = "pkg.torch.onnx.fx_node";

#define WITH_TORCHSCRIPT                                                                           \
    "export after model.train() with dynamo=False, do_constant_folding=False and "                 \
    "training=torch.onnx.TrainingMode.TRAINING"
#define WITH_DYNAMO "export after model.train() with optimize=False"

typedef struct evidence {
    const ow_model *model;
    ow_export *export;
    const ow_onnx_graph *graph;
    ow_error *err;
    ow_text first; // The first place where the change shows,
    int count;     // and how many there are.
} evidence;

static void found(evidence *e, const char *format, ...) OW_PRINTF(2, 3);
static void found(evidence *e, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    if (e->count++ == 0)
        vsnprintf(e->first.chars, sizeof e->first.chars, format, arguments);
    va_end(arguments);
}

static const ow_weight *weight_at(const evidence *e, const ow_onnx_node *node, size_t slot) {
    return ow_table_find(&e->model->weight_names, ow_onnx_input_name(node, slot));
}

static int64_t opset_of(const evidence *e) {
    const ow_onnx_model *proto = e->model->proto;
    return ow_onnx_standard_opset(proto->opset_import, proto->n_opset_import, 0);
}

static bool is_lost(const ow_torch_tensor *tensor) {
    return tensor && !tensor->is_kept;
}

static bool is_convolution(const ow_onnx_node *node) {
    return ow_onnx_node_is(node, "Conv") || ow_onnx_node_is(node, "ConvTranspose");
}

static ow_status find_cut_ties(evidence *e) {
    const ow_weight *weights = e->model->weights.items;
    for (size_t i = 0; i < e->model->weights.count; i++)
        if (weights[i].transpose_of >= 0)
            found(e, "'%s' is a transposed copy of '%s'", weights[i].info.name,
                  weights[weights[i].transpose_of].info.name);
    return OW_OK;
}

// TorchScript keeps the name of a merged parameter, as an Identity of the one that is left.
static ow_status find_aliases(evidence *e) {
    for (size_t i = 0; i < e->graph->n_node; i++) {
        const ow_onnx_node *node = e->graph->node[i];
        const ow_weight *weight = weight_at(e, node, 0);
        if (ow_onnx_node_is(node, "Identity") && weight && ow_is_float(weight->info.dtype) &&
            node->n_output == 1 && !ow_is_made_up(node->output[0]) &&
            ow_table_find(&e->export->reached, node->output[0]))
            found(e, "'%s' is now '%s'", node->output[0], weight->info.name);
    }
    return OW_OK;
}

static ow_status is_uniform(const evidence *e, const ow_weight *weight, bool *answer) {
    int64_t count = ow_shape_elements(weight->info.rank, weight->info.shape);
    size_t width = ow_dtype_size(weight->info.dtype);
    char elements[MAX_MERGED_ELEMENTS * sizeof(double)];
    *answer = count > 0 && count <= MAX_MERGED_ELEMENTS;
    if (*answer) {
        OW_CHECK(ow_onnx_tensor_read(e->model, weight->tensor, elements, e->err));
        *answer = memcmp(elements, elements + width, (size_t)(count - 1) * width) == 0;
    }
    return OW_OK;
}

// Dynamo notes on each node the call that it came from, with arguments such as %p_fc_bias. This is
// the first parameter there that the file has lost, unless `own` is there too.
static const ow_torch_tensor *displaced_by(const evidence *e, const ow_onnx_node *node,
                                           const ow_torch_tensor *own) {
    const ow_torch_tensor *lost = NULL;
    const char *at = ow_onnx_entry(node->metadata_props, node->n_metadata_props, fx_node_key);
    while (at && (at = strchr(at, '%'))) {
        size_t length = strcspn(++at, " ,)]}%");
        const ow_torch_tensor *argument = ow_table_get(&e->export->by_placeholder, at, length);
        if (argument == own)
            return NULL;
        if (!lost && is_lost(argument) && argument->is_parameter)
            lost = argument;
    }
    return lost;
}

// A layer that is merely called twice also reads its vectors twice, but they are its own.
static ow_status find_shared_vectors(evidence *e) {
    for (size_t i = 0; i < e->graph->n_node; i++)
        for (size_t slot = 0; slot < e->graph->node[i]->n_input && slot < MAX_LAYER_INPUTS;
             slot++) {
            const ow_onnx_node *node = e->graph->node[i];
            const ow_weight *weight = weight_at(e, node, slot);
            const ow_torch_tensor *own =
                weight ? ow_table_find(&e->export->by_name, weight->info.name) : NULL;
            bool is_merged = own && own->is_parameter && displaced_by(e, node, own);
            if (is_merged)
                OW_CHECK(is_uniform(e, weight, &is_merged));
            if (is_merged)
                found(e, "node '%s' reads another layer's '%s'", node->name, weight->info.name);
        }
    return OW_OK;
}

static ow_status find_merged_parameters(evidence *e) {
    if (e->export->has_signature)
        return find_shared_vectors(e);
    return strcmp(e->model->proto->producer_name, "pytorch") == 0 ? find_aliases(e) : OW_OK;
}

static ow_status find_dropped_biases(evidence *e) {
    for (size_t i = 0; i < e->graph->n_node; i++) {
        const ow_onnx_node *node = e->graph->node[i];
        const ow_weight *weight = weight_at(e, node, 1);
        if (!(ow_onnx_node_is(node, "Gemm") || is_convolution(node)) || !weight ||
            *ow_onnx_input_name(node, 2) || !ow_ends_with(weight->torch_name, "weight"))
            continue;
        ow_text bias = {0};
        ow_text_append(&bias, "%.*sbias", (int)(strlen(weight->torch_name) - strlen("weight")),
                       weight->torch_name);
        if (is_lost(ow_table_find(&e->export->by_name, bias.chars)))
            found(e, "'%s'", bias.chars);
    }
    return OW_OK;
}

static ow_status find_folded_batch_norms(evidence *e) {
    bool has_convolution = false, has_batch_norm = false;
    for (size_t i = 0; i < e->graph->n_node; i++) {
        const ow_onnx_node *node = e->graph->node[i];
        const char *bias = ow_onnx_input_name(node, 2);
        has_convolution |= is_convolution(node);
        has_batch_norm |= ow_onnx_node_is(node, "BatchNormalization");
        // Each exporter has its own name for the bias that folding gives a convolution.
        if (is_convolution(node) &&
            (ow_starts_with(bias, "onnx::Conv") || ow_ends_with(bias, ".weight_bias")))
            found(e, "'%s'", bias);
    }
    if (e->count > 0 || !has_convolution || has_batch_norm)
        return OW_OK;
    for (size_t i = 0; i < e->export->tensors.count; i++) {
        const ow_torch_tensor *tensor = e->export->tensors.items[i];
        if (is_lost(tensor) && ow_ends_with(tensor->name, "running_mean"))
            found(e, "'%s'", tensor->name);
    }
    return OW_OK;
}

// Dynamo writes training_mode=0 for a layer that trains, though its signature tells of the update.
static ow_status find_stopped_batch_norms(evidence *e) {
    for (size_t i = 0; i < e->graph->n_node; i++) {
        const ow_onnx_node *node = e->graph->node[i];
        const ow_weight *mean =
            ow_onnx_node_is(node, "BatchNormalization") ? weight_at(e, node, 3) : NULL;
        const ow_torch_tensor *buffer =
            mean ? ow_table_find(&e->export->by_name, mean->info.name) : NULL;
        if (buffer && buffer->is_updated && !mean->is_running)
            found(e, "'%s'", buffer->name);
    }
    return OW_OK;
}

static ow_status find_integer_weights(evidence *e) {
    for (size_t i = 0; i < e->graph->n_node; i++) {
        const ow_weight *weight = weight_at(e, e->graph->node[i], 0);
        if (ow_onnx_node_is(e->graph->node[i], "DequantizeLinear") && weight &&
            weight->info.rank > 1)
            found(e, "'%s'", weight->info.name);
    }
    return OW_OK;
}

// Moving a parameter's elements changes nothing about how they train. Any other call does.
static ow_status find_folded_formulas(evidence *e) {
    static const char moves[] = OW_TRANSPOSING_CALLS
        "|view|_unsafe_view|reshape|squeeze|unsqueeze|"
        "slice|select|embedding|split|getitem|cat|clone|contiguous|to|_to_copy";
    for (size_t i = 0; i < e->model->weights.count; i++) {
        const ow_weight *weight = &e->model->weights.items[i];
        const ow_origin *origin = &e->export->origins[i];
        if (weight->is_parameter && origin->source_count > 0 && !strchr(weight->info.name, '.') &&
            !ow_table_find(&e->export->by_name, weight->info.name) &&
            !ow_is_named_after(weight->info.name, moves))
            found(e, "'%s' is computed from '%s'", weight->info.name, origin->parameter);
    }
    return OW_OK;
}

static ow_status find_lost_signature(evidence *e) {
    if (!e->export->lost_signature)
        return OW_OK;
    for (size_t i = 0; i < e->model->weights.count; i++)
        if (e->model->weights.items[i].is_frozen)
            found(e, "in doubt and frozen: '%s'", e->model->weights.items[i].info.name);
    if (e->count == 0)
        found(e, "as ONNX Runtime's optimizer does");
    return OW_OK;
}

static ow_status find_newer_opset(evidence *e) {
    if (opset_of(e) > OW_NEWEST_OPSET)
        found(e, "%" PRId64 ", and it knows those up to %d", opset_of(e), OW_NEWEST_OPSET);
    return OW_OK;
}

static const struct change {
    ow_status (*find)(evidence *e);
    const char *what, *effect;
    const char *advice; // NULL for the sound call of the exporter that wrote the file.
} changes[] = {
    {find_lost_signature, "a tool removed the exporter's list of parameters",
     "Onward goes by names, so a module's buffers train too",
     "train the file as it was exported, and optimize the result"},
    {find_folded_formulas, "the exporter folded formulas of parameters",
     "Their results train in the parameters' place"},
    {find_cut_ties, "the exporter cut a tie between weights", "Onward ties them again"},
    {find_merged_parameters, "the exporter merged parameters that were equal",
     "They can no longer train apart"},
    {find_dropped_biases, "the exporter dropped biases that were zero", "They cannot train"},
    {find_folded_batch_norms, "the exporter folded batch normalisation into convolutions",
     "The model trains without it", WITH_TORCHSCRIPT},
    {find_stopped_batch_norms, "the exporter put batch normalisation in inference mode",
     "It uses its running statistics and leaves them as they are", WITH_TORCHSCRIPT},
    {find_newer_opset, "the opset is newer than this Onward",
     "An operator whose meaning has changed keeps its old one",
     "export with an opset_version that it knows"},
    {find_integer_weights, "weights are quantized to integers", "They cannot train",
     OW_FLOAT_FILE_ADVICE},
};

ow_status ow_onnx_warn_of_changes(ow_model *model, ow_export *export, ow_error *err) {
    const char *sound_call =
        export->has_signature || export->lost_signature ? WITH_DYNAMO : WITH_TORCHSCRIPT;
    for (const struct change *c = changes; c < changes + OW_COUNT(changes); c++) {
        evidence e = {model, export, model->proto->graph, err};
        OW_CHECK(c->find(&e));
        if (e.count == 0)
            continue;
        if (e.count > 1)
            ow_text_append(&e.first, ", and %d more", e.count - 1);
        char *warning =
            ow_arena_format(&model->arena, "%s (%s). %s; to avoid this, %s", c->what, e.first.chars,
                            c->effect, c->advice ? c->advice : sound_call);
        if (!warning || !OW_PUSH(&model->arena, &model->warnings, warning))
            return ow_out_of_memory(err);
        ow_make_printable(warning);
    }
    return OW_OK;
}
