// A user's program, which is both C and C++: trains model.onnx and saves tuned.onnx.
#include <onward/onward.h>

#include <stdio.h>

int main(void) {
    ow_error err;
    ow_model *model = NULL;
    ow_tensors *data = NULL;
    ow_trainer *trainer = NULL;
    ow_trainer_options options = OW_TRAINER_OPTIONS_INIT;
    options.loss = OW_LOSS_CAUSAL_LM;
    options.window = 32;
    options.device = "cpu";
    ow_fit_options fit = OW_FIT_OPTIONS_INIT;
    bool failed = ow_model_load("model.onnx", &model, &err) ||
                  ow_tensors_load("tokens.safetensors", NULL, &data, &err) ||
                  ow_trainer_create(model, &options, &trainer, &err) ||
                  ow_trainer_fit(trainer, ow_tensors_items(data), 1, &fit, &err) ||
                  ow_trainer_export(trainer, "tuned.onnx", &err);
    if (failed)
        fprintf(stderr, "%s\n", err.message);
    ow_trainer_destroy(trainer);
    ow_tensors_destroy(data);
    ow_model_destroy(model);
    return failed;
}
