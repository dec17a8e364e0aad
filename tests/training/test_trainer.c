// What the public header promises of a trainer.
#include "tests/support/check.h"
#include "tests/support/model_case.h"
#include "tests/training/language_model.h"

#include <math.h>
#include <stdlib.h>

static ow_error err;
static test_model model;
static ow_trainer_options options;
static ow_trainer *trainer;

static void restart(void) {
    ow_trainer_destroy(trainer);
    trainer = test_trainer(test_model_load(&model), &options);
}

static void set_up(void) {
    test_model_parse(LANGUAGE_MODEL, OW_F32, &model);
    options = test_options();
    options.learning_rate = 0.02;
    trainer = NULL;
    restart();
}

static void tear_down(void) {
    ow_trainer_destroy(trainer);
    test_model_release(&model);
}

static ow_step_info step(const ow_tensor *batch) {
    ow_step_info info = OW_STEP_INFO_INIT;
    ASSERT_OK(ow_trainer_step(trainer, batch, 2, &info, &err));
    return info;
}

static ow_eval_info evaluate(ow_trainer *judged, int64_t batch_size) {
    ow_eval_info info = OW_EVAL_INFO_INIT;
    ASSERT_OK(
        ow_trainer_evaluate(judged, test_model_batch(&model, 7, 6), 2, batch_size, &info, &err));
    return info;
}

// It changes with any weight.
static double loss_now(void) {
    return evaluate(trainer, 0).loss;
}

static double loss_after_training(int64_t batch, int64_t sequence) {
    restart();
    for (int i = 0; i < 3; i++)
        step(test_model_batch(&model, batch + i, sequence - i));
    return loss_now();
}

START_TEST(the_seed_decides_the_bits_and_the_threads_do_not)
{
    double first = loss_after_training(48, 64);
    options.threads = 3;
    ck_assert(loss_after_training(48, 64) == first);
    options.seed = 1;
    ck_assert(loss_after_training(48, 64) != first);
}
END_TEST

// The parts are uneven, and the last choice leaves some empty.
START_TEST(micro_batches_give_the_result_of_the_whole_batch)
{
    options.optimizer = OW_SGD;
    options.learning_rate = 0.5;
    options.clip_norm = 0.5;
    double whole = loss_after_training(5, 6);
    options.micro_batches = 3 * _i;
    ck_assert_double_eq_tol(loss_after_training(5, 6), whole, 1e-5);
}
END_TEST

START_TEST(each_step_draws_new_masks_and_a_run_changes_nothing)
{
    options.learning_rate = 0;
    restart();
    double before = loss_now(), losses[2];
    for (int i = 0; i < 2; i++) {
        ow_tensors *ahead = test_model_run(&model, trainer, OW_RUN_GRADIENTS, 3, 5);
        losses[i] = step(test_model_batch(&model, 3, 5)).loss;
        ck_assert_double_eq_tol(losses[i], *(float *)ow_tensors_find(ahead, "loss")->data, 1e-6);
        ow_tensors_destroy(ahead);
    }
    ck_assert(losses[0] != losses[1] && loss_now() == before);
}
END_TEST

START_TEST(an_example_keeps_its_mask_in_a_larger_batch)
{
    ow_tensors *few = test_model_run(&model, trainer, OW_RUN_AS_EXPORTED, 2, 5);
    ow_tensors *more = test_model_run(&model, trainer, OW_RUN_AS_EXPORTED, 4, 5);
    const float *a = ow_tensors_find(few, "y")->data, *b = ow_tensors_find(more, "y")->data;
    for (int i = 0; i < 2 * 5 * 11; i++)
        ck_assert_float_eq_tol(a[i], b[i], 1e-5F);
    ow_tensors_destroy(few);
    ow_tensors_destroy(more);
}
END_TEST

START_TEST(evaluation_counts_the_labels_whatever_the_batch_size)
{
    ow_tensors *outputs = test_model_run(&model, trainer, OW_RUN_INFERENCE, 7, 6);
    const float *logits = ow_tensors_find(outputs, "y")->data;
    const int64_t *labels = test_model_batch(&model, 7, 6)[1].data;
    double count = 0, right = 0, loss = 0;
    for (int token = 0; token < 7 * 6; token++, logits += 11) {
        if (labels[token] < 0)
            continue;
        double sum = 0, best = -INFINITY;
        for (int i = 0; i < 11; i++) {
            sum += exp((double)logits[i]);
            best = fmax(best, logits[i]);
        }
        count++;
        right += logits[labels[token]] == best;
        loss += log(sum) - logits[labels[token]];
    }
    ow_tensors_destroy(outputs);
    ow_eval_info info = evaluate(trainer, _i);
    ck_assert(info.examples == 7 && info.labels == count);
    ck_assert_double_eq_tol(info.loss, loss / count, 1e-5);
    ck_assert_double_eq_tol(info.accuracy, right / count, 1e-6);
    ck_assert_double_eq_tol(log(info.perplexity), loss / count, 1e-5);
}
END_TEST

static bool note_step(void *context, const ow_step_info *info, int64_t total_steps) {
    ow_text_append(context, "%" PRId64 "/%" PRId64 ":%" PRId64 " ", info->step, total_steps,
                   info->examples);
    return info->step < 5;
}

START_TEST(fit_visits_each_example_and_can_be_stopped)
{
    ow_text heard = {0};
    ow_fit_options fit = OW_FIT_OPTIONS_INIT;
    fit.batch_size = 3;
    fit.epochs = 4;
    fit.on_step = note_step;
    fit.context = &heard;
    double before = loss_now();
    ASSERT_OK(ow_trainer_fit(trainer, test_model_batch(&model, 7, 6), 2, &fit, &err));
    ck_assert_str_eq(heard.chars, "1/12:3 2/12:3 3/12:1 4/12:3 5/12:3 ");
    ck_assert(loss_now() < before);
}
END_TEST

START_TEST(fit_checks_the_last_example_before_the_first_step)
{
    ow_fit_options fit = OW_FIT_OPTIONS_INIT;
    fit.batch_size = 2;
    fit.keep_order = true;
    ow_tensor *data = test_model_batch(&model, 7, 6);
    ((int64_t *)data[_i].data)[7 * 6 - 1] = 11;
    double before = loss_now();
    ASSERT_FAILS(ow_trainer_fit(trainer, data, 2, &fit, &err), OW_INVALID_DATA, "11");
    ck_assert(loss_now() == before);
}
END_TEST

START_TEST(a_saved_model_gives_the_same_loss_without_dropout)
{
    double trained = loss_after_training(3, 5);
    void *bytes = NULL;
    size_t size = 0;
    ow_model *saved = NULL;
    ASSERT_OK(ow_trainer_export_memory(trainer, &bytes, &size, &err));
    ASSERT_OK(ow_model_load_memory(bytes, size, &saved, &err));
    ow_trainer *second = test_trainer(saved, &options);
    ck_assert(evaluate(second, 0).loss == trained);
    ow_tensors *outputs = test_model_run(&model, second, OW_RUN_AS_EXPORTED, 7, 6);
    ck_assert_double_eq_tol(*(float *)ow_tensors_find(outputs, "loss")->data, trained, 1e-5);
    ow_tensors_destroy(outputs);
    ow_trainer_destroy(second);
    ow_model_destroy(saved);
    free(bytes);
}
END_TEST

START_TEST(globs_choose_the_gradients)
{
    options.train = (const char *[]){"*s", "mix", NULL};
    options.freeze = (const char *[]){"t?kens", NULL};
    restart();
    ow_tensors *found = test_model_run(&model, trainer, OW_RUN_GRADIENTS, 2, 3);
    ck_assert_uint_eq(ow_tensors_count(found), 3);
    ck_assert(ow_tensors_find(found, "grad.places") && ow_tensors_find(found, "grad.mix"));
    ow_tensors_destroy(found);
}
END_TEST

START_TEST(a_batch_with_no_label_is_skipped_however_often)
{
    ow_tensor *batch = test_model_batch(&model, 1, 2);
    batch[1].data = (int64_t[]){-100, -100};
    double before = loss_now();
    for (int i = 0; i < 12; i++)
        ck_assert(step(batch).skipped);
    ck_assert(loss_now() == before);
}
END_TEST

START_TEST(ten_steps_without_finite_gradients_end_the_run)
{
    *(float *)model.weights.items[2].tensor.data = NAN;
    restart();
    const ow_tensor *batch = test_model_batch(&model, 2, 3);
    for (int i = 0; i < 9; i++)
        ck_assert(step(batch).skipped);
    ASSERT_FAILS(ow_trainer_step(trainer, batch, 2, NULL, &err), OW_DIVERGED, "finite");
}
END_TEST

START_TEST(a_batch_may_have_another_order_other_widths_and_more_tensors)
{
    const ow_tensor plain[] = {{"ids", OW_I64, 2, {1, 3}, (int64_t[]){4, 0, 10}},
                               {"labels", OW_I64, 2, {1, 3}, (int64_t[]){-100, 7, 2}}};
    const ow_tensor other[] = {{"labels", OW_I16, 2, {1, 3}, (int16_t[]){-100, 7, 2}},
                               {"unused", OW_F32, 0, {0}, (float[]){1}},
                               {"ids", OW_U8, 2, {1, 3}, (uint8_t[]){4, 0, 10}}};
    double expected = step(plain).loss;
    restart();
    ow_step_info info = OW_STEP_INFO_INIT;
    ASSERT_OK(ow_trainer_step(trainer, other, 3, &info, &err));
    ck_assert(info.loss == expected);
}
END_TEST

static const int64_t zeros[2];

// Each goes with labels of the shape [1, 2].
static const struct {
    ow_tensor ids;
    const char *named;
} bad_batches[] = {
    {{"input_ids", OW_I64, 2, {1, 2}, zeros}, "'ids'"},
    {{"ids", OW_I64, 1, {2}, zeros}, "'ids'"},
    {{"ids", OW_I64, 2, {1, -2}, zeros}, "'ids'"},
    {{"ids", OW_I64, 99, {1, 2}, zeros}, "'ids'"},
    {{"ids", OW_NO_DTYPE, 2, {1, 2}, zeros}, "'ids'"},
    {{"ids", OW_I64, 2, {1, 2}, NULL}, "'ids'"},
    {{"ids", OW_F32, 2, {1, 2}, (const float[]){1, 0.5F}}, "'ids'"},
    {{"ids", OW_I64, 2, {1, 2}, (const int64_t[]){1, 11}}, "11"},
    {{"ids", OW_I64, 2, {1, 2}, (const int64_t[]){1, -12}}, "-12"},
};

START_TEST(a_bad_batch_is_named_and_moves_nothing)
{
    const ow_tensor batch[] = {bad_batches[_i].ids, {"labels", OW_I64, 2, {1, 2}, zeros}};
    double before = loss_now();
    ow_status status = ow_trainer_step(trainer, batch, 2, NULL, &err);
    ck_assert_msg(status == OW_INVALID_DATA || status == OW_INVALID_ARGUMENT, "status %d", status);
    ck_assert_msg(strstr(err.message, bad_batches[_i].named), "%s", err.message);
    ck_assert(loss_now() == before);
    ck_assert_int_eq(step(test_model_batch(&model, 1, 2)).step, 1);
}
END_TEST

START_TEST(inputs_that_disagree_are_named)
{
    ow_tensor *batch = test_model_batch(&model, 3, 5);
    step(batch);
    batch[1].shape[_i] = 2;
    ck_assert_int_ne(ow_trainer_step(trainer, batch, 2, NULL, &err), OW_OK);
    ck_assert_msg(strstr(err.message, "'ids'") && strstr(err.message, "'labels'"), "%s",
                  err.message);
}
END_TEST

START_TEST(a_sequence_past_the_table_is_refused_and_the_longest_is_not)
{
    step(test_model_batch(&model, 2, 5));
    ck_assert_int_ne(ow_trainer_step(trainer, test_model_batch(&model, 2, 65), 2, NULL, &err),
                     OW_OK);
    ck_assert_msg(strstr(err.message, "65") && strstr(err.message, "64"), "%s", err.message);
    ck_assert(!step(test_model_batch(&model, 2, 64)).skipped);
}
END_TEST

#define ASSERT_REFUSES(field, value, status, part_of_message)                                      \
    do {                                                                                           \
        ow_trainer_options bad = options;                                                          \
        ow_trainer *made = trainer;                                                                \
        bad.field = value;                                                                         \
        ASSERT_FAILS(ow_trainer_create(loaded, &bad, &made, &err), status, part_of_message);       \
        ck_assert_ptr_null(made);                                                                  \
    } while (0)

START_TEST(a_bad_option_is_named)
{
    const ow_model *loaded = test_model_load(&model);
    const char *const unknown[] = {"unheard.of", NULL}, *const everything[] = {"*", NULL};
    ASSERT_REFUSES(struct_size, 0, OW_INVALID_ARGUMENT, "struct_size");
    ASSERT_REFUSES(learning_rate, -1, OW_INVALID_ARGUMENT, "rate");
    ASSERT_REFUSES(learning_rate, NAN, OW_INVALID_ARGUMENT, "rate");
    ASSERT_REFUSES(weight_decay, -0.5, OW_INVALID_ARGUMENT, "decay");
    ASSERT_REFUSES(beta1, 1, OW_INVALID_ARGUMENT, "beta1");
    ASSERT_REFUSES(beta2, -0.1, OW_INVALID_ARGUMENT, "beta2");
    ASSERT_REFUSES(epsilon, -1, OW_INVALID_ARGUMENT, "eps");
    ASSERT_REFUSES(clip_norm, -1, OW_INVALID_ARGUMENT, "clip");
    ASSERT_REFUSES(warmup_steps, -1, OW_INVALID_ARGUMENT, "warm");
    ASSERT_REFUSES(threads, -1, OW_INVALID_ARGUMENT, "thread");
    ASSERT_REFUSES(optimizer, (ow_optimizer)99, OW_INVALID_ARGUMENT, "optimizer");
    ASSERT_REFUSES(schedule, (ow_schedule)99, OW_INVALID_ARGUMENT, "schedule");
    ASSERT_REFUSES(loss, (ow_loss)99, OW_INVALID_ARGUMENT, "loss");
    ASSERT_REFUSES(device, "abacus", OW_INVALID_ARGUMENT, "abacus");
    ASSERT_REFUSES(disabled_passes, unknown, OW_INVALID_ARGUMENT, "unheard.of");
    ASSERT_REFUSES(train, unknown, OW_INVALID_MODEL, "unheard.of");
    ASSERT_REFUSES(freeze, unknown, OW_INVALID_MODEL, "unheard.of");
    ASSERT_REFUSES(no_decay, unknown, OW_INVALID_MODEL, "unheard.of");

    options.freeze = everything;
    restart();
    ASSERT_FAILS(ow_trainer_step(trainer, test_model_batch(&model, 1, 2), 2, NULL, &err),
                 OW_INVALID_MODEL, "train");
}
END_TEST

START_TEST(structs_from_an_older_header_are_not_read_or_written_past_their_size)
{
    options.struct_size = offsetof(ow_trainer_options, disabled_passes);
    options.disabled_passes = (const char *[]){"unheard.of", NULL};
    restart();
    ow_step_info info = {.struct_size = offsetof(ow_step_info, grad_norm), .grad_norm = -1};
    ASSERT_OK(ow_trainer_step(trainer, test_model_batch(&model, 1, 2), 2, &info, &err));
    ck_assert(info.loss > 0 && info.grad_norm == -1);
    ck_assert_uint_eq(info.struct_size, offsetof(ow_step_info, grad_norm));
}
END_TEST

START_TEST(a_zeroed_result_is_refused_before_anything_moves)
{
    restart();
    const ow_tensor *batch = test_model_batch(&model, 1, 2);
    ow_step_info info = {0};
    ASSERT_FAILS(ow_trainer_evaluate(trainer, batch, 2, 0, &(ow_eval_info){0}, &err),
                 OW_INVALID_ARGUMENT, "ow_eval_info");
    ASSERT_FAILS(ow_trainer_plan(trainer, batch, 2, &(ow_memory_info){0}, &err),
                 OW_INVALID_ARGUMENT, "ow_memory_info");
    ASSERT_FAILS(ow_trainer_step(trainer, batch, 2, &info, &err), OW_INVALID_ARGUMENT, "_INIT");
    ASSERT_OK(ow_trainer_accumulate(trainer, batch, 2, &err));
    ASSERT_FAILS(ow_trainer_apply(trainer, &info, &err), OW_INVALID_ARGUMENT, "_INIT");
    info.struct_size = sizeof info;
    ASSERT_OK(ow_trainer_apply(trainer, &info, &err));
    ck_assert_int_eq(info.step, 1);
}
END_TEST

START_TEST(what_a_failed_call_left_null_is_refused)
{
    ow_trainer *none = NULL;
    ASSERT_FAILS(ow_trainer_create(NULL, NULL, &none, &err), OW_INVALID_ARGUMENT, "model is NULL");
    ASSERT_FAILS(ow_trainer_step(none, NULL, 0, NULL, &err), OW_INVALID_ARGUMENT,
                 "trainer is NULL");
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_checked_fixture(tests, set_up, tear_down);
    tcase_add_test(tests, the_seed_decides_the_bits_and_the_threads_do_not);
    tcase_add_loop_test(tests, micro_batches_give_the_result_of_the_whole_batch, 1, 4);
    tcase_add_test(tests, a_zeroed_result_is_refused_before_anything_moves);
    tcase_add_test(tests, what_a_failed_call_left_null_is_refused);
    tcase_add_test(tests, each_step_draws_new_masks_and_a_run_changes_nothing);
    tcase_add_test(tests, an_example_keeps_its_mask_in_a_larger_batch);
    tcase_add_loop_test(tests, evaluation_counts_the_labels_whatever_the_batch_size, 0, 4);
    tcase_add_test(tests, fit_visits_each_example_and_can_be_stopped);
    tcase_add_loop_test(tests, fit_checks_the_last_example_before_the_first_step, 0, 2);
    tcase_add_test(tests, a_saved_model_gives_the_same_loss_without_dropout);
    tcase_add_test(tests, globs_choose_the_gradients);
    tcase_add_test(tests, a_batch_with_no_label_is_skipped_however_often);
    tcase_add_test(tests, ten_steps_without_finite_gradients_end_the_run);
    tcase_add_test(tests, a_batch_may_have_another_order_other_widths_and_more_tensors);
    tcase_add_loop_test(tests, a_bad_batch_is_named_and_moves_nothing, 0, OW_COUNT(bad_batches));
    tcase_add_loop_test(tests, inputs_that_disagree_are_named, 0, 2);
    tcase_add_test(tests, a_sequence_past_the_table_is_refused_and_the_longest_is_not);
    tcase_add_test(tests, a_bad_option_is_named);
    tcase_add_test(tests, structs_from_an_older_header_are_not_read_or_written_past_their_size);
}
