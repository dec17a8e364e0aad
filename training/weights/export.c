// Writes the model with its trained weights.
#include "core/onnx/save.h"
#include "training/parallel/assemble.h"
#include "training/parallel/settle.h"
#include "training/trainer.h"
#include "training/weights/merge.h"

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
