// Writes the model with its trained weights.
#include "core/onnx/save.h"
#include "training/parallel/assemble.h"
#include "training/parallel/settle.h"
#include "training/trainer.h"
#include "training/weights/stream.h"

static const ow_model *exported(const ow_trainer *trainer) {
    return trainer->exported ? trainer->exported : trainer->setup.model;
}

// With other outputs, a model may have fewer weights.
static ow_status write_exported(void *context, size_t index, ow_dtype dtype, bool is_transposed,
                                FILE *stream, ow_error *err) {
    ow_trainer *trainer = context;
    const ow_model *model = trainer->setup.model;
    int slot = ow_onnx_weight_index(model, exported(trainer)->weights.items[index].info.name);
    int original = model->weights.items[slot].transpose_of;
    return ow_stream_weight(&trainer->state, (size_t)(original < 0 ? slot : original), dtype,
                            is_transposed != (original >= 0), stream, err);
}

static ow_weight_source weights_of(ow_trainer *trainer) {
    return (ow_weight_source){write_exported, trainer, trainer->setup.is_widened};
}

ow_status ow_trainer_export(ow_trainer *trainer, const char *path, ow_error *err) {
    OW_ENTER(trainer, err);
    OW_CHECK(ow_require_stages(trainer, err));
    ow_status status = OW_OK;
    ow_weight_source weights = weights_of(trainer);
    if (ow_is_first_rank(&trainer->setup))
        status = ow_onnx_save(exported(trainer), &weights, path, err);
    return ow_serve_first_rank(&trainer->state, status, err);
}

ow_status ow_trainer_export_memory(ow_trainer *trainer, void **bytes, size_t *size, ow_error *err) {
    *bytes = NULL;
    *size = 0;
    OW_ENTER(trainer, err);
    OW_CHECK(ow_require_stages(trainer, err));
    ow_status status = OW_OK;
    ow_weight_source weights = weights_of(trainer);
    if (ow_is_first_rank(&trainer->setup))
        status = ow_onnx_save_memory(exported(trainer), &weights, bytes, size, err);
    return ow_serve_and_share(&trainer->state, status, bytes, size, err);
}
