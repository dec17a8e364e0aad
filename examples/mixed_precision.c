// Trains a model that holds its own loss, or a language model, in fp16 with a dynamic loss scale,
// and shows how the scale moves. On a GPU the products then run on tensor cores.
//
//     mixed_precision MODEL.onnx DATA.safetensors STEPS [causal-lm]
#include "examples/example.h"

static bool report(void *last_scale, const ow_step_info *info, int64_t total_steps) {
    if (info->loss_scale != *(double *)last_scale)
        printf("step %4" PRId64 " runs with a loss scale of %.0f\n", info->step, info->loss_scale);
    *(double *)last_scale = info->loss_scale;
    if (!info->gradients_finite)
        printf("step %4" PRId64 " overflowed, and changed nothing\n", info->step);
    return print_step(NULL, info, total_steps);
}

int main(int argc, char **argv) {
    if (argc < 4 || argc > 5)
        DIE("usage: %s MODEL.onnx DATA.safetensors STEPS [causal-lm]", argv[0]);
    double last_scale = 0;
    ow_fit_options fit = OW_FIT_OPTIONS_INIT;
    fit.steps = read_count(argv[3]);
    fit.on_step = report;
    fit.context = &last_scale;

    ow_trainer_options options =
        recipe(argc > 4 ? OW_LOSS_CAUSAL_LM : OW_LOSS_OF_MODEL, 1e-4, fit.steps);
    options.precision = OW_PRECISION_FP16; // OW_PRECISION_BF16 needs none of the lines below.
    options.loss_scale = 1 << 20;          // Too high, most likely: it halves until it fits.
    options.loss_scale_interval = 200;

    ow_model *model = NULL;
    ow_trainer *trainer = NULL;
    ow_tensors *data = NULL;
    CHECK(ow_model_load(argv[1], &model, &err));
    CHECK(ow_trainer_create(model, &options, &trainer, &err));
    CHECK(ow_tensors_load(argv[2], ow_trainer_input_names(trainer), &data, &err));
    CHECK(ow_trainer_fit(trainer, ow_tensors_items(data), ow_tensors_count(data), &fit, &err));
    ow_tensors_destroy(data);
    ow_trainer_destroy(trainer);
    ow_model_destroy(model);
    return 0;
}
