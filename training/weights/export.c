// Writes a trained model, its weights, or a model with its backward pass.
#include "training/weights/weights.h"

#include "core/onnx/save.h"
#include "training/parallel/assemble.h"
#include "training/setup/lora.h"

// In the file's own type and layout.
static ow_status read_weight(void *context, size_t index, void *to, ow_error *err) {
    ow_trainer *trainer = context;
    const ow_weight *weight = &trainer->setup.model->weights.items[index];
    ow_view view = ow_dense_view(to, weight->info.dtype, weight->info.rank, weight->info.shape);
    if (weight->transpose_of >= 0) {
        view = ow_transposed_view(&view);
        index = (size_t)weight->transpose_of;
    }
    return ow_read_merged(&trainer->state, index, &view, err);
}

static const ow_model *exported(const ow_trainer *trainer) {
    return trainer->exported ? trainer->exported : trainer->setup.model;
}

// With other outputs, a model may have fewer weights.
static ow_status read_exported(void *context, size_t index, void *to, ow_error *err) {
    const ow_trainer *trainer = context;
    const char *name = exported(trainer)->weights.items[index].info.name;
    return read_weight(context, (size_t)ow_onnx_weight_index(trainer->setup.model, name), to, err);
}

ow_status ow_trainer_export(ow_trainer *trainer, const char *path, ow_error *err) {
    OW_CHECK(ow_require_stages(trainer, err));
    ow_status status = OW_OK;
    if (ow_is_first_rank(&trainer->setup))
        status =
            ow_onnx_save(exported(trainer), &(ow_tensor_reader){read_exported, trainer}, path, err);
    return ow_serve_first_rank(&trainer->state, status, err);
}

ow_status ow_trainer_export_memory(ow_trainer *trainer, void **bytes, size_t *size, ow_error *err) {
    *bytes = NULL;
    *size = 0;
    OW_CHECK(ow_require_stages(trainer, err));
    ow_status status = OW_OK;
    if (ow_is_first_rank(&trainer->setup))
        status = ow_onnx_save_memory(exported(trainer), &(ow_tensor_reader){read_exported, trainer},
                                     bytes, size, err);
    return ow_serve_and_share(&trainer->state, status, bytes, size, err);
}

// ---- Weights

ow_status ow_weight_file_add(ow_trainer *trainer, ow_weight_file *file,
                             const ow_named_weight *named, const char *name, ow_error *err) {
    ow_tensor tensor = {name, named->info.dtype, named->info.rank};
    memcpy(tensor.shape, named->info.shape, sizeof tensor.shape);
    file->state = &trainer->state;
    bool fits = name && OW_PUSH(&trainer->call_memory, &file->tensors, tensor) &&
                OW_PUSH(&trainer->call_memory, &file->sources, named);
    return fits ? OW_OK : ow_out_of_memory(err);
}

static ow_status read_named(void *context, size_t index, void *to, ow_error *err) {
    const ow_weight_file *file = context;
    const ow_named_weight *named = file->sources.items[index];
    ow_view view = ow_in_slot_shape(named, to, named->info.dtype);
    return ow_read_merged(file->state, named->slot, &view, err);
}

ow_status ow_weight_file_save(ow_weight_file *file, const char *path, ow_error *err) {
    return ow_safetensors_save(path, file->tensors.items, file->tensors.count,
                               &(ow_tensor_reader){read_named, file}, err);
}

static void warn_of_gaps(const ow_setup *setup, const char *path) {
    const ow_model *model = setup->model;
    ow_name_list made_up = {0}, lost = {0};
    for (size_t i = 0; i < setup->name_count; i++)
        if (setup->names[i].is_made_up)
            ow_mention(&made_up, setup->names[i].info.name);
    for (size_t i = 0; i < model->lost_names.count; i++)
        ow_mention(&lost, model->lost_names.items[i]);
    if (made_up.count > 0)
        ow_log(&setup->logger, OW_LOG_WARNING,
               "load_state_dict will not know %s in '%s': the exporter folded parameters in a way "
               "that "
               "cannot be undone; export with do_constant_folding=False, or with optimize=False",
               ow_name_list_text(&made_up).chars, path);
    if (lost.count > 0)
        ow_log(&setup->logger, OW_LOG_WARNING,
               "load_state_dict will miss %s in '%s', which the export does not hold as such; "
               "pass strict=False if they are unused or tied to others",
               ow_name_list_text(&lost).chars, path);
}

static ow_status save_weights(ow_trainer *trainer, const char *path, ow_error *err) {
    const ow_setup *setup = &trainer->setup;
    ow_weight_file file = {0};
    ow_arena_reset(&trainer->call_memory);
    for (size_t i = 0; i < setup->name_count; i++)
        if (!setup->slots.items[setup->names[i].slot].is_adapter)
            OW_CHECK(ow_weight_file_add(trainer, &file, &setup->names[i], setup->names[i].info.name,
                                        err));
    OW_CHECK(ow_weight_file_save(&file, path, err));
    warn_of_gaps(setup, path);
    return OW_OK;
}

ow_status ow_trainer_save_weights(ow_trainer *trainer, const char *path, ow_error *err) {
    OW_CHECK(ow_require_stages(trainer, err));
    ow_status status = ow_is_first_rank(&trainer->setup) ? save_weights(trainer, path, err) : OW_OK;
    return ow_serve_first_rank(&trainer->state, status, err);
}

// ---- The backward pass

// Other runtimes have no kernels of ours, so every composite is spelled out.
static ow_status save_gradient_graph(const ow_setup *setup, ow_graph *g, const char *path,
                                     ow_error *err) {
    g->compilation->wants_input_gradients = true;
    ow_forward forward = ow_build_forward(g, setup, NULL, true, &setup->logger);
    ow_add_output(g, ow_build_loss(g, setup, &forward, &setup->logger), "loss", OW_TO_CALLER);
    for (size_t i = 0; i < forward.input_count && !ow_failed(g);
         i++) // Kept even if nothing reads them.
        ow_add_output(g, forward.inputs[i], NULL, OW_TO_CALLER);
    ow_run_passes(g, OW_BEFORE_GRADIENTS, &(ow_pass_options){OW_ALL_PASSES});
    ow_value *inputs = OW_SCRATCH(g, ow_value, forward.input_count);
    if (!ow_failed(g)) {
        for (size_t i = 0; i < forward.input_count; i++)
            inputs[i] = g->outputs.items[1 + i].value;
        g->outputs.count = 1;
        ow_value loss = g->outputs.items[0].value;
        ow_output_gradients(
            g, setup,
            ow_build_gradients(g, setup, &(ow_gradient){loss, ow_like(g, loss, 1)}, 1, false));
    }
    OW_CHECK(ow_context(err, ow_graph_status(g, err), "differentiating '%s'", setup->model->label));
    return ow_onnx_save_graph(setup->model, g, inputs, forward.input_count, path, err);
}

ow_status ow_model_export_gradients(const ow_model *model, const ow_trainer_options *given,
                                    const char *path, ow_error *err) {
    ow_status status = OW_OK;
    ow_trainer_options options = OW_TRAINER_OPTIONS_INIT;
    ow_setup setup = {0};
    ow_executable *executable = ow_executable_create();
    OW_TRY(executable ? ow_read_struct(given, &options, "ow_trainer_options", err)
                      : ow_out_of_memory(err));
    options.lora_rank = 0;
    options.lora_alpha = 0;
    options.lora_targets = NULL;
    OW_TRY(ow_setup_init(&setup, model, &options, err));
    ow_log_model_warnings(&setup);
    OW_TRY(save_gradient_graph(&setup, &executable->graph, path, err));
done:
    ow_executable_destroy(executable);
    ow_setup_release(&setup);
    return status;
}
