// Batch normalisation's running statistics: when they move, and where they are kept.
#include "tests/support/subject.h"

#include <math.h>
#include <stdlib.h>

#define STATISTICS                                                                                 \
    "input x: T[B,3,S] -1 to 3; input labels: i64[B,S] below 3; weight gain: T[3] 0.5 to 2;"       \
    "weight bias: T[3]; weight mean: T[3]; weight variance: T[3] 0.5 to 2;"
#define LOSS "loss = SoftmaxCrossEntropyLoss<ignore_index=-100>(h, labels)"
#define NORM(of)                                                                                   \
    "BatchNormalization<training_mode=1 momentum=0.75>(" of ", gain, bias, mean, variance);"

enum { CHANNELS = 3, EXAMPLES = 4, LENGTH = 5 };

static const char *const models[] = {
    STATISTICS "h = " NORM("x") LOSS,
    "opset 9;" STATISTICS "h, a, b, c, d = BatchNormalization<momentum=0.75>(x, gain, bias, mean, "
    "variance);" LOSS,
    "function Norm(x, gain, bias, mean, variance) { h = BatchNormalization<training_mode=@mode "
    "momentum=0.75>(x, gain, bias, Identity(mean), variance) };" STATISTICS
    "h = Norm<mode=1>(x, gain, bias, mean, variance);" LOSS,
};

static subject s;
static ow_error err;
static double mean[CHANNELS], variance[CHANNELS]; // What they should be.

static void open_with(const char *text, ow_trainer_options options) {
    subject_open(&s, text, options, EXAMPLES, LENGTH);
    for (int c = 0; c < CHANNELS; c++) {
        mean[c] = subject_get(&s, "mean", OW_VALUE)[c];
        variance[c] = subject_get(&s, "variance", OW_VALUE)[c];
    }
}

static void close_subject(void) {
    subject_close(&s);
}

// As torch.nn.BatchNorm1d on these examples.
static void expect_update(int first, int examples) {
    const float *x = s.batch[0].data;
    for (int c = 0; c < CHANNELS; c++) {
        double sum = 0, squares = 0, count = examples * LENGTH;
        for (int i = 0; i < examples * LENGTH; i++) {
            double value = x[((first + i / LENGTH) * CHANNELS + c) * LENGTH + i % LENGTH];
            sum += value;
            squares += value * value;
        }
        mean[c] = 0.75 * mean[c] + 0.25 * sum / count;
        variance[c] = 0.75 * variance[c] + 0.25 * (squares - sum * sum / count) / (count - 1);
    }
}

static void assert_statistics(const float *found_mean, const float *found_variance) {
    for (int c = 0; c < CHANNELS; c++) {
        ck_assert_double_eq_tol(found_mean[c], mean[c], 1e-5);
        ck_assert_double_eq_tol(found_variance[c], variance[c], 1e-5);
    }
}

static void assert_as_expected(void) {
    assert_statistics(subject_get(&s, "mean", OW_VALUE), subject_get(&s, "variance", OW_VALUE));
}

START_TEST(each_step_moves_them_once)
{
    ow_trainer_options options = subject_options();
    options.recompute = _i % 2;
    options.precision = _i % 2 ? OW_PRECISION_BF16 : OW_PRECISION_FP32;
    open_with(models[_i / 2], options);
    for (int step = 0; step < 2; step++) {
        subject_step(&s);
        expect_update(0, EXAMPLES);
        assert_as_expected();
    }
}
END_TEST

START_TEST(a_layer_that_is_called_twice_moves_them_twice)
{
    open_with(STATISTICS "once = " NORM("x") "again = " NORM("x") "h = Add(once, again);" LOSS,
              subject_options());
    subject_step(&s);
    expect_update(0, EXAMPLES);
    expect_update(0, EXAMPLES);
    assert_as_expected();
}
END_TEST

START_TEST(local_batches_move_them_in_turn)
{
    ow_trainer_options options = subject_options();
    options.micro_batches = 2;
    options.local_batches = true;
    open_with(models[0], options);
    for (int step = 0; step < 2; step++) {
        subject_step(&s);
        expect_update(0, 2);
        expect_update(2, 2);
        assert_as_expected();
    }
}
END_TEST

START_TEST(one_value_for_each_channel_is_refused)
{
    subject_open(&s, STATISTICS "h = " NORM("x") LOSS, subject_options(), 1, 1);
    ASSERT_FAILS(ow_trainer_step(s.trainer, s.batch, s.count, NULL, &err), OW_INVALID_DATA,
                 "has no variance");
    ASSERT_OK(ow_trainer_evaluate(s.trainer, s.batch, s.count, 0, NULL, &err));
}
END_TEST

START_TEST(a_skipped_step_moves_none)
{
    ow_trainer_options options = subject_options();
    options.micro_batches = 1 + _i % 2;
    options.local_batches = true;
    open_with(models[0], options);
    ow_tensor *sound = s.batch;
    s.batch = test_model_batch(&s.model, EXAMPLES, LENGTH);
    if (_i / 2)
        ((float *)s.batch[0].data)[EXAMPLES * CHANNELS * LENGTH - 1] = NAN;
    else
        for (int i = 0; i < EXAMPLES * LENGTH; i++)
            ((int64_t *)s.batch[1].data)[i] = -100;
    subject_step(&s);
    ck_assert(s.info.skipped);
    assert_as_expected();

    s.batch = sound; // It has left nothing behind.
    subject_step(&s);
    for (int part = 0, each = EXAMPLES / (1 + _i % 2); part * each < EXAMPLES; part++)
        expect_update(part * each, each);
    assert_as_expected();
}
END_TEST

START_TEST(they_move_when_accumulated_gradients_are_applied)
{
    open_with(models[0], subject_options());
    ASSERT_OK(ow_trainer_accumulate(s.trainer, subject_part(&s, 0, 2), s.count, &err));
    ow_trainer_zero_gradients(s.trainer);
    ASSERT_OK(ow_trainer_accumulate(s.trainer, subject_part(&s, 1, 3), s.count, &err));
    assert_as_expected();
    ASSERT_OK(ow_trainer_apply(s.trainer, NULL, &err));
    expect_update(1, 3);
    assert_as_expected();
}
END_TEST

START_TEST(a_forward_pass_counts_once_its_backward_pass_has_run)
{
    open_with(models[0], subject_options());
    for (int64_t first = 0; first < 2; first++) {
        ow_tensors *outputs = NULL;
        ASSERT_OK(
            ow_trainer_forward(s.trainer, subject_part(&s, first, 3), s.count, &outputs, &err));
        ow_tensors_destroy(outputs);
    }
    ow_tensor gradient = {"loss", OW_F32, .data = &(float){1}};
    ASSERT_OK(ow_trainer_backward(s.trainer, &gradient, 1, &err));
    ASSERT_OK(ow_trainer_apply(s.trainer, NULL, &err));
    expect_update(1, 3);
    assert_as_expected();
}
END_TEST

START_TEST(a_run_reports_them_and_moves_none)
{
    open_with(models[0], subject_options());
    ow_tensors *out = test_model_run(&s.model, s.trainer, OW_RUN_GRADIENTS, EXAMPLES, LENGTH);
    ow_tensors_destroy(test_model_run(&s.model, s.trainer, OW_RUN_AS_EXPORTED, EXAMPLES, LENGTH));
    assert_as_expected();
    expect_update(0, EXAMPLES);
    assert_statistics(ow_tensors_find(out, "state.mean")->data,
                      ow_tensors_find(out, "state.variance")->data);
    ck_assert_ptr_null(ow_tensors_find(out, "grad.mean"));
    ow_tensors_destroy(out);
}
END_TEST

START_TEST(a_checkpoint_holds_them)
{
    void *bytes = NULL;
    size_t size = 0;
    open_with(models[0], subject_options());
    subject_step(&s);
    ASSERT_OK(ow_trainer_save_checkpoint_memory(s.trainer, &bytes, &size, &err));
    subject_close(&s);
    open_with(models[0], subject_options());
    ASSERT_OK(ow_trainer_load_checkpoint_memory(s.trainer, bytes, size, &err));
    expect_update(0, EXAMPLES);
    assert_as_expected();
    free(bytes);
}
END_TEST

static float loss_in(ow_trainer *trainer, ow_run_mode mode) {
    ow_tensors *out = test_model_run(&s.model, trainer, mode, EXAMPLES, LENGTH);
    float loss = *(const float *)ow_tensors_find(out, "loss")->data;
    ow_tensors_destroy(out);
    return loss;
}

START_TEST(a_saved_model_infers_with_them)
{
    void *bytes = NULL;
    size_t size = 0;
    ow_model *saved = NULL;
    ow_trainer_options options = subject_options();
    open_with(models[_i], options);
    subject_step(&s);
    ASSERT_OK(ow_trainer_export_memory(s.trainer, &bytes, &size, &err));
    ASSERT_OK(ow_model_load_memory(bytes, size, &saved, &err));
    ow_trainer *again = test_trainer(saved, &options);
    float inferred = loss_in(s.trainer, OW_RUN_INFERENCE);
    ck_assert_float_eq_tol(loss_in(again, OW_RUN_AS_EXPORTED), inferred, 1e-5F);
    ck_assert_float_gt(fabsf(loss_in(s.trainer, OW_RUN_AS_EXPORTED) - inferred), 1e-3F);
    ow_trainer_destroy(again);
    ow_model_destroy(saved);
    free(bytes);
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_checked_fixture(tests, NULL, close_subject);
    tcase_add_loop_test(tests, each_step_moves_them_once, 0, 2 * OW_COUNT(models));
    tcase_add_test(tests, a_layer_that_is_called_twice_moves_them_twice);
    tcase_add_test(tests, local_batches_move_them_in_turn);
    tcase_add_test(tests, one_value_for_each_channel_is_refused);
    tcase_add_loop_test(tests, a_skipped_step_moves_none, 0, 4);
    tcase_add_test(tests, they_move_when_accumulated_gradients_are_applied);
    tcase_add_test(tests, a_forward_pass_counts_once_its_backward_pass_has_run);
    tcase_add_test(tests, a_run_reports_them_and_moves_none);
    tcase_add_test(tests, a_checkpoint_holds_them);
    tcase_add_loop_test(tests, a_saved_model_infers_with_them, 0, OW_COUNT(models));
}
