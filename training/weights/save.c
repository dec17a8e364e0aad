#include "training/weights/save.h"

#include "core/io/tensors.h"
#include "training/parallel/assemble.h"
#include "training/parallel/settle.h"
#include "training/setup/names.h"
#include "training/trainer.h"
#include "training/weights/stream.h"

ow_status ow_weight_file_add_tensor(ow_trainer *trainer, ow_weight_file *file, ow_tensor tensor,
                                    ow_error *err) {
    file->state = &trainer->state;
    bool fits = tensor.name && OW_PUSH(&trainer->call_memory, &file->tensors, tensor) &&
                OW_PUSH(&trainer->call_memory, &file->sources, NULL);
    return fits ? OW_OK : ow_out_of_memory(err);
}

ow_status ow_weight_file_add(ow_trainer *trainer, ow_weight_file *file,
                             const ow_named_weight *named, const char *name, ow_error *err) {
    ow_tensor tensor = {name, named->info.dtype, named->info.rank};
    memcpy(tensor.shape, named->info.shape, sizeof tensor.shape);
    OW_CHECK(ow_weight_file_add_tensor(trainer, file, tensor, err));
    file->sources.items[file->sources.count - 1] = named;
    return OW_OK;
}

static ow_status write_named(void *context, size_t index, FILE *stream, ow_error *err) {
    const ow_weight_file *file = context;
    const ow_named_weight *named = file->sources.items[index];
    return ow_stream_weight(file->state, named->slot, named->info.dtype, named->is_transposed,
                            stream, err);
}

ow_status ow_weight_file_write(ow_weight_file *file, FILE *stream, ow_error *err) {
    return ow_safetensors_write(stream, file->tensors.items, file->tensors.count,
                                &(ow_tensor_writer){write_named, file}, err);
}

ow_status ow_trainer_check_names(const ow_trainer *trainer, ow_error *err) {
    const ow_setup *setup = &trainer->setup;
    ow_name_list made_up = {0};
    for (size_t i = 0; i < setup->name_count; i++) {
        const ow_slot *slot = &setup->slots.items[setup->names[i].slot];
        if (setup->names[i].is_made_up &&
            (slot->role == OW_TRAINED || slot->role == OW_UPDATED || slot->adapter))
            ow_mention(&made_up, setup->names[i].info.name);
    }
    if (made_up.count == 0)
        return OW_OK;
    return ow_fail(err, OW_UNSUPPORTED,
                   "PyTorch will not know %s, which the exporter made by folding parameters in a "
                   "way that cannot be undone; save the model as ONNX, or export it again with "
                   "onward.export, do_constant_folding=False or optimize=False",
                   ow_name_list_text(&made_up).chars);
}

void ow_warn_of_made_up_names(const ow_trainer *trainer, const char *path) {
    ow_error why;
    if (ow_trainer_check_names(trainer, &why) != OW_OK)
        ow_log(&trainer->setup.logger, OW_LOG_WARNING, "only Onward can load '%s': %s", path,
               why.message);
}

static void warn_of_lost_names(const ow_setup *setup, const char *path) {
    ow_name_list lost = {0};
    for (size_t i = 0; i < setup->model->lost_names.count; i++)
        ow_mention(&lost, setup->model->lost_names.items[i]);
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
    OW_CHECK(ow_safetensors_save(path, file.tensors.items, file.tensors.count,
                                 &(ow_tensor_writer){write_named, &file}, err));
    ow_warn_of_made_up_names(trainer, path);
    warn_of_lost_names(setup, path);
    return OW_OK;
}

ow_status ow_trainer_save_weights(ow_trainer *trainer, const char *path, ow_error *err) {
    OW_ENTER(trainer, err);
    OW_CHECK(ow_require_stages(trainer, err));
    ow_status status = ow_is_first_rank(&trainer->setup) ? save_weights(trainer, path, err) : OW_OK;
    return ow_serve_first_rank(&trainer->state, status, err);
}
