// Validation within a run: when it happens, the best score, and stopping early.
#include "tests/training/small_run.h"

static struct {
    int count;
    int64_t steps[MOST_STEPS];
    double losses[MOST_STEPS];
    bool is_best[MOST_STEPS];
} seen;

static bool note_validation(void *context, const ow_eval_info *info, int64_t step, bool is_best) {
    (void)context;
    seen.steps[seen.count] = step;
    seen.losses[seen.count] = info->loss;
    seen.is_best[seen.count++] = is_best;
    return true;
}

// With the labels turned round, each step of training makes the validation worse.
static void open_validating(small_run *run, bool turns_labels) {
    ow_trainer_options options = test_options();
    options.learning_rate = 0.05;
    run_open_resuming(run, WEIGHTS CLASSIFIER, options);
    ow_tensor *validation = test_model_batch(&run->model, EXAMPLES, 1);
    for (int i = 0; i < EXAMPLES; i++) {
        ((int64_t *)run->data[1].data)[i] = ((const float *)run->data[0].data)[4 * i] > 0;
        ((int64_t *)validation[1].data)[i] = ((const int64_t *)run->data[1].data)[i] ^ turns_labels;
    }
    run->fit.validation_data = validation;
    run->fit.validation_count = 2;
    run->fit.on_validation = note_validation;
}

static const struct { int64_t every, steps[3]; } intervals[] = {{0, {3, 6, 9}}, {4, {4, 8, 9}}};

// The run is stopped just where a validation is due, which resuming then makes up for.
START_TEST(each_validation_happens_once)
{
    ow_error err;
    small_run run;
    seen.count = 0;
    for (int piece = 0; piece < 3; piece++) {
        open_validating(&run, false);
        run.fit.validate_every = intervals[_i].every;
        run.stop_after = intervals[_i].steps[0];
        ASSERT_OK(run_fit(&run, &err));
        ck_assert_int_eq(seen.count, piece ? 3 : 0);
        run_close(&run);
    }
    ck_assert_mem_eq(seen.steps, intervals[_i].steps, sizeof intervals[_i].steps);
    ck_assert(seen.is_best[2] && seen.losses[2] < seen.losses[0]);
}
END_TEST

START_TEST(patience_and_the_best_score_outlast_a_stop)
{
    ow_error err;
    small_run run;
    seen.count = 0;
    for (int piece = 0; piece < 3; piece++) {
        open_validating(&run, true);
        run.fit.epochs = 20;
        run.fit.patience = 2;
        run.stop_after = 7;
        ASSERT_OK(run_fit(&run, &err));
        ck_assert_int_eq(run.steps, ((int[]){7, 2, 0})[piece]);
        if (piece > 0)
            ASSERT_SAID(run, "has not fallen since step 3");
        run_close(&run);
    }
    ck_assert(seen.count == 3 && seen.is_best[0] && !seen.is_best[1] && !seen.is_best[2]);
}
END_TEST

START_TEST(bad_validation_data_is_refused_before_a_step)
{
    ow_error err;
    small_run run;
    open_validating(&run, false);
    ((int64_t *)run.fit.validation_data[1].data)[EXAMPLES - 1] = 7777;
    ASSERT_FAILS(run_fit(&run, &err), OW_INVALID_DATA, "7777");
    ck_assert(strstr(err.message, "validation data") && run.steps == 0);
    run_close(&run);
}
END_TEST

START_TEST(f1_counts_class_one_over_all_batches)
{
    static const float x[][2] = {{0, 1}, {0, 1}, {0, 1}, {1, 0}, {1, 0}, {1, 0}, {0, 1}};
    static const int64_t labels[] = {1, 1, 0, 1, 1, 0, -100};
    const ow_tensor data[] = {{"x", OW_F32, 2, {7, 2}, x}, {"labels", OW_I64, 1, {7}, labels}};
    ow_error err;
    small_run run;
    ow_trainer_options options = test_options();
    options.loss = OW_LOSS_CROSS_ENTROPY;
    run_open(&run, "input x: T[B,2]; weight w: T[1] 1 to 2; y = Mul(x, w)", options);
    ow_eval_info info = OW_EVAL_INFO_INIT;
    ASSERT_OK(ow_trainer_evaluate(run.trainer, data, 2, 3, &info, &err));
    double precision = 2.0 / 3, recall = 2.0 / 4;
    ck_assert_double_eq_tol(info.f1, 2 * precision * recall / (precision + recall), 1e-12);
    run_close(&run);
}
END_TEST

// Class 3 is predicted only where there is no label, so it has no part in the mean.
START_TEST(f1_of_more_classes_is_their_mean_at_any_batch_size)
{
    static const int64_t predicted[] = {0, 0, 1, 1, 2, 3, 0}, labels[] = {0, 1, 1, 1, 0, -100, 0};
    float x[7][4] = {0};
    for (int i = 0; i < 7; i++)
        x[i][predicted[i]] = 1;
    const ow_tensor data[] = {{"x", OW_F32, 2, {7, 4}, x}, {"labels", OW_I64, 1, {7}, labels}};
    ow_error err;
    small_run run;
    ow_trainer_options options = test_options();
    options.loss = OW_LOSS_CROSS_ENTROPY;
    run_open(&run, "input x: T[B,4]; weight w: T[1] 1 to 2; y = Mul(x, w)", options);
    for (int64_t batch_size = 0; batch_size < 4; batch_size++) {
        ow_eval_info info = OW_EVAL_INFO_INIT;
        ASSERT_OK(ow_trainer_evaluate(run.trainer, data, 2, batch_size, &info, &err));
        ck_assert_double_eq_tol(info.f1, (2.0 / 3 + 4.0 / 5 + 0) / 3, 1e-12);
    }
    run_close(&run);
}
END_TEST

static double validation_loss(const small_run *run) {
    ow_error err;
    ow_eval_info info = OW_EVAL_INFO_INIT;
    ASSERT_OK(ow_trainer_evaluate(run->trainer, run->fit.validation_data, 2, run->fit.batch_size,
                                  &info, &err));
    return info.loss;
}

// It stalls, or it takes its last step first, or it is to keep the last weights.
START_TEST(a_patient_run_ends_with_its_best_weights_also_after_a_stop)
{
    ow_error err;
    small_run run;
    seen.count = 0;
    for (int piece = 0; piece < 3; piece++) {
        open_validating(&run, true);
        run.fit.epochs = _i == 1 ? 3 : 20;
        run.fit.patience = 3;
        run.fit.keep_last = _i == 2;
        run.stop_after = 7;
        ASSERT_OK(run_fit(&run, &err));
        ck_assert(ow_trainer_has_finished(run.trainer) == (piece > 0));
        if (piece > 0)
            ck_assert_double_eq(validation_loss(&run), seen.losses[_i == 2 ? seen.count - 1 : 0]);
        run_close(&run);
    }
    ck_assert_double_lt(seen.losses[0], seen.losses[seen.count - 1]);
}
END_TEST

START_TEST(other_validation_data_starts_the_search_for_the_best_again)
{
    ow_error err;
    small_run run;
    seen.count = 0;
    open_validating(&run, false);
    ASSERT_OK(run_fit(&run, &err));
    run_close(&run);
    open_validating(&run, true);
    run.fit.epochs = 4;
    ASSERT_FAILS(run_fit(&run, &err), OW_INVALID_CHECKPOINT, "other validation data");
    run.fit.accept_new_data = true;
    ASSERT_OK(run_fit(&run, &err));
    ck_assert(seen.is_best[3] && seen.losses[3] > seen.losses[2]);
    run_close(&run);
}
END_TEST

START_TEST(a_run_that_has_learned_nothing_fails)
{
    ow_error err;
    small_run run;
    run_open(&run, WEIGHTS CLASSIFIER, test_options());
    memset((void *)run.data[0].data, 0, sizeof(float) * 4 * EXAMPLES);
    ASSERT_FAILS(run_fit(&run, &err), OW_INVALID_MODEL, "every gradient was 0");
    ck_assert(!ow_trainer_has_finished(run.trainer));
    run_close(&run);
}
END_TEST

void add_tests(TCase *tests) {
    use_scratch_folders(tests);
    tcase_add_loop_test(tests, each_validation_happens_once, 0, OW_COUNT(intervals));
    tcase_add_test(tests, patience_and_the_best_score_outlast_a_stop);
    tcase_add_test(tests, bad_validation_data_is_refused_before_a_step);
    tcase_add_test(tests, f1_counts_class_one_over_all_batches);
    tcase_add_test(tests, f1_of_more_classes_is_their_mean_at_any_batch_size);
    tcase_add_loop_test(tests, a_patient_run_ends_with_its_best_weights_also_after_a_stop, 0, 3);
    tcase_add_test(tests, other_validation_data_starts_the_search_for_the_best_again);
    tcase_add_test(tests, a_run_that_has_learned_nothing_fails);
}
