// The linker sends the library's requests for memory through this file, to be counted or refused.
#include "tests/support/check.h"
#include "tests/support/folder.h"
#include "tests/support/model_case.h"
#include "tests/training/language_model.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>

static long requests, refused; // The number of the one to refuse, from 1.

#define WRAP(name, failure, parameters, arguments)                                                 \
    void *__real_##name parameters, *__wrap_##name parameters;                                     \
    void *__wrap_##name parameters {                                                               \
        return ++requests == refused ? (errno = ENOMEM, failure) : __real_##name arguments;        \
    }

WRAP(malloc, NULL, (size_t size), (size))
WRAP(calloc, NULL, (size_t count, size_t size), (count, size))
WRAP(realloc, NULL, (void *old, size_t size), (old, size))
WRAP(aligned_alloc, NULL, (size_t alignment, size_t size), (alignment, size))
WRAP(mmap, MAP_FAILED, (void *at, size_t size, int access, int flags, int file, off_t offset),
     (at, size, access, flags, file, offset))

START_TEST(a_steady_step_allocates_nothing)
{
    ow_error err = {0};
    test_model model;
    test_model_parse(LANGUAGE_MODEL, OW_F32, &model);
    ow_trainer_options options = test_options();
    options.threads = 2;
    ow_trainer *trainer = test_trainer(test_model_load(&model), &options);
    const ow_tensor *batch = test_model_batch(&model, 4, 9);
    ow_status status = OW_OK;
    for (int step = 0; step < 6 && status == OW_OK; step++) {
        if (step == 3) {
            ck_assert_int_gt(requests, 0);
            requests = 0;
        }
        status = ow_trainer_step(trainer, batch, 2, NULL, &err);
    }
    long counted = requests;
    ASSERT_OK(status);
    ck_assert_int_eq(counted, 0);
    ow_trainer_destroy(trainer);
    test_model_release(&model);
}
END_TEST

// A step that fails is tried again, as the trainer must still be whole.
static ow_status train_and_save(const void *bytes, size_t size, ow_tensor *const batches[2],
                                double *loss, ow_error *err) {
    ow_status status = OW_OK;
    ow_model *model = NULL;
    ow_trainer *trainer = NULL;
    ow_trainer_options options = test_options();
    ow_eval_info info = OW_EVAL_INFO_INIT;
    ow_tensors *outputs = NULL;
    void *saved = NULL;
    OW_TRY(ow_model_load_memory(bytes, size, &model, err));
    OW_TRY(ow_trainer_create(model, &options, &trainer, err));
    for (int i = 0; i < 2; i++)
        if (ow_trainer_step(trainer, batches[i], 2, NULL, err) == OW_OUT_OF_MEMORY)
            OW_TRY(ow_trainer_step(trainer, batches[i], 2, NULL, err));
    OW_TRY(ow_trainer_evaluate(trainer, batches[1], 2, 2, &info, err));
    OW_TRY(ow_trainer_run(trainer, OW_RUN_INFERENCE, batches[0], 2, &outputs, err));
    OW_TRY(ow_trainer_export_memory(trainer, &saved, &size, err));
    *loss = info.loss;
done:
    free(saved);
    ow_tensors_destroy(outputs);
    ow_trainer_destroy(trainer);
    ow_model_destroy(model);
    return status;
}

// Its figure is the size of what it saves.
static ow_status revise_and_save(const void *bytes, size_t size, ow_tensor *const *batches,
                                 double *figure, ow_error *err) {
    (void)batches;
    ow_status status = OW_OK;
    ow_head_options head = OW_HEAD_OPTIONS_INIT;
    head.pooling = OW_POOL_LAST;
    head.mask = "ids";
    ow_trainer_options options = test_options();
    options.exported_outputs = (const char *[]){"logits", "x", NULL};
    ow_model *model = NULL, *headed = NULL;
    ow_trainer *trainer = NULL;
    void *saved = NULL;
    OW_TRY(ow_model_load_memory(bytes, size, &model, err));
    OW_TRY(ow_model_add_head(model, &head, &headed, err));
    OW_TRY(ow_trainer_create(headed, &options, &trainer, err));
    OW_TRY(ow_trainer_export_memory(trainer, &saved, &size, err));
    *figure = (double)size;
done:
    free(saved);
    ow_trainer_destroy(trainer);
    ow_model_destroy(headed);
    ow_model_destroy(model);
    return status;
}

// Its figure is an element of the merged matrix.
static ow_status adapt_and_load(const void *bytes, size_t size, ow_tensor *const *batches,
                                double *figure, ow_error *err) {
    (void)batches;
    ow_status status = OW_OK;
    ow_trainer_options options = test_options();
    ow_model *model = NULL;
    ow_trainer *plain = NULL, *adapted = NULL;
    double mix[8 * 8] = {0};
    OW_TRY(ow_model_load_memory(bytes, size, &model, err));
    OW_TRY(ow_trainer_create(model, &options, &plain, err));
    options.lora_rank = 1;
    OW_TRY(ow_trainer_create(model, &options, &adapted, err));
    ow_tensor b = {"mix.lora_B.weight", OW_F64, 2, {8, 1}, (double[8]){1}};
    OW_TRY(ow_trainer_set(adapted, OW_VALUE, &b, err));
    OW_TRY(ow_trainer_save_weights(adapted, "merged.safetensors", err));
    OW_TRY(ow_trainer_save_adapter(adapted, "adapter", err));
    OW_TRY(ow_trainer_load_weights(plain, "adapter", err));
    OW_TRY(ow_trainer_get(plain, "mix", OW_VALUE, OW_F64, mix, sizeof mix, err));
    *figure = mix[0];
done:
    ow_trainer_destroy(adapted);
    ow_trainer_destroy(plain);
    ow_model_destroy(model);
    return status;
}

static ow_status same_shape(const ow_custom_call *call, const ow_value_info *inputs,
                            ow_value_info *outputs, ow_error *err) {
    (void)call, (void)err;
    outputs[0] = inputs[0];
    return OW_OK;
}

static ow_status copy_scalar(const ow_custom_call *call, ow_error *err) {
    (void)err;
    const ow_tensor *from = call->output_gradients ? call->output_gradients : call->inputs;
    *(float *)call->results[0] = *(const float *)from->data;
    return OW_OK;
}

#define LOOPING_MODEL                                                                              \
    "input x: T[B,S,2]; weight w: T[1,8,2]; h = LSTM<layout=1>(x, w, w);"                          \
    "l = Loop<body={ takes i, on, s; t = Sin(s); gives on, t }>(Shape<end=1>(x), true, h);"        \
    "m = ReduceMean<keepdims=0>(l);"                                                               \
    "y = If<then_branch={ a = Sin(m) } else_branch={ b = Cos(m) }>(Less(m, 0.0));"                 \
    "loss = Identity(y)"

// The gradient model has a standard Identity, and the step a custom one.
static ow_status loop_and_extend(const void *bytes, size_t size, ow_tensor *const *batches,
                                 double *figure, ow_error *err) {
    static const ow_custom_operator identity = {sizeof identity, "",          "Identity", NULL,
                                                same_shape,      copy_scalar, copy_scalar};
    ow_status status = OW_OK;
    ow_trainer_options options = test_options();
    ow_step_info info = OW_STEP_INFO_INIT;
    ow_model *model = NULL, *extended = NULL;
    ow_trainer *trainer = NULL;
    OW_TRY(ow_model_load_memory(bytes, size, &model, err));
    OW_TRY(ow_model_export_gradients(model, &options, "gradients.onnx", err));
    OW_TRY(ow_model_add_operators(model, (const ow_custom_operator *[]){&identity, NULL}, &extended,
                                  err));
    OW_TRY(ow_trainer_create(extended, &options, &trainer, err));
    OW_TRY(ow_trainer_step(trainer, batches[0], 1, &info, err));
    *figure = info.grad_norm;
done:
    ow_trainer_destroy(trainer);
    ow_model_destroy(extended);
    ow_model_destroy(model);
    return status;
}

static __typeof__(train_and_save) *const programs[] = {train_and_save, revise_and_save,
                                                       adapt_and_load, loop_and_extend};

// The sanitizers see whatever leaks.
START_TEST(any_allocation_may_fail)
{
    ow_error err = {0};
    test_model model;
    test_model_parse(programs[_i] == loop_and_extend ? LOOPING_MODEL : LANGUAGE_MODEL, OW_F32,
                     &model);
    size_t size = 0;
    const void *bytes = test_model_bytes(&model, &size);
    ow_tensor *batches[] = {test_model_batch(&model, 2, 3), test_model_batch(&model, 5, 9)};
    double expected = 0, found = 0;
    requests = 0;
    ow_status status = programs[_i](bytes, size, batches, &expected, &err);
    long total = requests, failures = 0;
    ASSERT_OK(status);
    for (long number = 1; number <= total; number++) {
        requests = 0;
        refused = number;
        status = programs[_i](bytes, size, batches, &found, &err);
        refused = 0;
        failures += status != OW_OK;
        ck_assert_msg(status == OW_OK ? found == expected : status == OW_OUT_OF_MEMORY,
                      "request %ld: status %d, %s", number, status, err.message);
    }
    ck_assert_int_gt(failures, 0);
    test_model_release(&model);
}
END_TEST

void add_tests(TCase *tests) {
    use_scratch_folders(tests);
    tcase_add_test(tests, a_steady_step_allocates_nothing);
    tcase_add_loop_test(tests, any_allocation_may_fail, 0, OW_COUNT(programs));
}
