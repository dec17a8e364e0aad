// Resuming gives the bits of an unbroken run, and tells of what has changed.
#include "tests/training/small_run.h"

enum { FP16_RECIPE = 7, RECIPES, STEPS = 9 };

static const char *const first_layer[] = {"w", NULL};

static ow_trainer_options recipe(int index) {
    ow_trainer_options options = test_options();
    options.learning_rate = 0.05;
    options.seed = UINT64_MAX;
    options.schedule = OW_SCHEDULE_COSINE;
    options.warmup_steps = 2;
    switch (index) {
    case 1: options.optimizer = OW_SGD; break;
    case 2: options.optimizer = OW_SGD, options.momentum = 0.9; break;
    case 3: options.optimizer = OW_LAMB, options.precision = OW_PRECISION_BF16; break;
    case 4: options.micro_batches = 3; break;
    case 5: options.freeze = first_layer; break;
    case 6: options.lora_rank = 2; break;
    case FP16_RECIPE: // The scale overflows, falls and grows again within the run.
        options.precision = OW_PRECISION_FP16;
        options.loss_scale = 0x1p20;
        options.loss_scale_interval = 2;
        break;
    default: break;
    }
    return options;
}

static void assert_same_step(const ow_step_info *a, const ow_step_info *b) {
    ck_assert(a->step == b->step && a->examples == b->examples && a->loss == b->loss);
    ck_assert(a->learning_rate == b->learning_rate && a->loss_scale == b->loss_scale);
}

// Each step is taken by a new trainer, so every place in an epoch is resumed from.
START_TEST(a_run_broken_at_every_step_has_the_same_bits)
{
    ow_error err;
    small_run whole, piece;
    run_open(&whole, WEIGHTS CLASSIFIER, recipe(_i));
    ASSERT_OK(run_fit(&whole, &err));
    ck_assert_int_eq(whole.steps, STEPS);
    if (_i == FP16_RECIPE)
        ck_assert(whole.infos[0].skipped && whole.infos[STEPS - 1].loss != whole.infos[0].loss);
    for (int step = 1; step <= STEPS + 1; step++) {
        run_open_resuming(&piece, WEIGHTS CLASSIFIER, recipe(_i));
        piece.stop_after = step;
        ASSERT_OK(run_fit(&piece, &err));
        ck_assert_int_eq(piece.steps, step <= STEPS);
        ASSERT_SAID(piece, step == 1 ? "starting afresh" : "resuming from 'saved'");
        ck_assert_msg(!strstr(piece.said, "checkpoint,"), "%s", piece.said);
        if (step <= STEPS)
            assert_same_step(&piece.infos[0], &whole.infos[step - 1]);
        else
            assert_state_is(piece.trainer, snapshot_of(whole.trainer));
        run_close(&piece);
    }
    run_close(&whole);
}
END_TEST

START_TEST(a_run_resumes_from_memory)
{
    ow_error err;
    small_run first, second;
    run_open(&first, WEIGHTS CLASSIFIER, recipe(0));
    run_open(&second, WEIGHTS CLASSIFIER, recipe(0));
    first.stop_after = 4;
    ASSERT_OK(run_fit(&first, &err));
    snapshot saved = snapshot_of(first.trainer);
    ASSERT_OK(ow_trainer_load_checkpoint_memory(second.trainer, saved.bytes, saved.size, &err));
    free(saved.bytes);
    second.fit.resume = true;
    ASSERT_OK(run_fit(&second, &err));
    ck_assert_int_eq(second.steps, STEPS - 4);
    run_close(&first);

    run_open(&first, WEIGHTS CLASSIFIER, recipe(0));
    ASSERT_OK(run_fit(&first, &err));
    assert_state_is(second.trainer, snapshot_of(first.trainer));
    ck_assert_int_eq(count_files("."), 0);
    run_close(&first);
    run_close(&second);
}
END_TEST

static bool roll_back_once(void *context, const ow_step_info *info, int64_t total_steps) {
    ow_error err;
    small_run *run = context;
    note_step(run, info, total_steps);
    if (run->steps == 2)
        ASSERT_OK(ow_trainer_save_checkpoint(run->trainer, "saved", &err));
    if (run->steps == 5)
        ASSERT_OK(ow_trainer_load_checkpoint(run->trainer, "saved", &err));
    return true;
}

START_TEST(a_callback_can_roll_back_into_an_earlier_epoch)
{
    ow_error err;
    small_run whole, rolled;
    run_open(&whole, WEIGHTS CLASSIFIER, recipe(0));
    run_open(&rolled, WEIGHTS CLASSIFIER, recipe(0));
    rolled.fit.on_step = roll_back_once;
    ASSERT_OK(run_fit(&whole, &err));
    ASSERT_OK(run_fit(&rolled, &err));
    ck_assert_int_eq(rolled.steps, STEPS + 3);
    assert_state_is(rolled.trainer, snapshot_of(whole.trainer));
    run_close(&whole);
    run_close(&rolled);
}
END_TEST

START_TEST(a_loop_of_ones_own_saves_and_loads_with_its_notes)
{
    ow_error err;
    small_run first, second;
    run_open(&first, WEIGHTS CLASSIFIER, test_options());
    run_open(&second, WEIGHTS CLASSIFIER, test_options());
    ASSERT_OK(ow_trainer_set_note(first.trainer, "shard", "7 \"of\" 9\n", &err));
    ASSERT_OK(ow_trainer_set_note(first.trainer, "dropped", "soon", &err));
    ASSERT_OK(ow_trainer_set_note(first.trainer, "dropped", NULL, &err));
    ASSERT_OK(ow_trainer_set_note(second.trainer, "stale", "", &err));
    ASSERT_FAILS(ow_trainer_set_note(first.trainer, "k", "\xff", &err), OW_INVALID_ARGUMENT,
                 "UTF-8");
    for (int step = 0; step < 2; step++) {
        ASSERT_OK(ow_trainer_save_checkpoint(first.trainer, "runs/one/", &err));
        ASSERT_OK(ow_trainer_step(first.trainer, first.data, 2, NULL, &err));
    }
    ASSERT_OK(ow_trainer_load_checkpoint(second.trainer, "runs/one", &err));
    ck_assert_str_eq(ow_trainer_note(second.trainer, "shard"), "7 \"of\" 9\n");
    ck_assert_str_eq(ow_trainer_note_key(second.trainer, 0), "shard");
    ck_assert(!ow_trainer_note_key(second.trainer, 1) && !ow_trainer_note(second.trainer, "stale"));
    ASSERT_OK(ow_trainer_step(second.trainer, second.data, 2, NULL, &err));
    assert_state_is(second.trainer, snapshot_of(first.trainer));
    run_close(&first);
    run_close(&second);
}
END_TEST

static void stop_in_the_second_epoch(ow_trainer_options options) {
    ow_error err;
    small_run run;
    run_open_resuming(&run, WEIGHTS CLASSIFIER, options);
    run.stop_after = 4;
    ASSERT_OK(run_fit(&run, &err));
    run_close(&run);
}

START_TEST(a_change_is_announced_and_keeps_the_place)
{
    ow_error err;
    small_run run;
    stop_in_the_second_epoch(recipe(0));
    ow_trainer_options options = recipe(0);
    options.seed = 5;
    options.schedule = OW_SCHEDULE_LINEAR;
    run_open_resuming(&run, WEIGHTS CLASSIFIER, options);
    run.fit.batch_size = 5;
    run.fit.keep_order = true;
    *(float *)run.data[0].data += 1;
    ASSERT_FAILS(run_fit(&run, &err), OW_INVALID_CHECKPOINT, "made on other data");
    run.fit.accept_new_data = true;
    ASSERT_OK(run_fit(&run, &err));
    ASSERT_SAID(run, "seed was 18446744073709551615 in the checkpoint, and is now 5");
    ASSERT_SAID(run, "schedule was cosine in the checkpoint, and is now linear");
    ASSERT_SAID(run, "the batch size was 4 in the checkpoint, and is now 5");
    ASSERT_SAID(run, "the data was shuffled");
    ASSERT_SAID(run, "ended at step 9 in the checkpoint, and now ends at 8");
    const int64_t examples[] = {5, 1, 5, 5};
    ck_assert_int_eq(run.steps, OW_COUNT(examples));
    for (int i = 0; i < run.steps; i++)
        ck_assert(run.infos[i].step == 5 + i && run.infos[i].examples == examples[i]);
    run_close(&run);
}
END_TEST

START_TEST(data_that_ends_before_the_place_begins_the_next_epoch)
{
    ow_error err;
    small_run run;
    stop_in_the_second_epoch(recipe(0));
    run_open_resuming(&run, WEIGHTS CLASSIFIER, recipe(0));
    run.data = test_model_batch(&run.model, 3, 1);
    run.fit.accept_new_data = true;
    ASSERT_OK(run_fit(&run, &err));
    ck_assert(run.steps == 1 && run.infos[0].examples == 3);
    run_close(&run);
}
END_TEST

START_TEST(a_loss_scale_does_not_outlive_fp16)
{
    ow_error err;
    small_run run;
    stop_in_the_second_epoch(recipe(FP16_RECIPE));
    run_open_resuming(&run, WEIGHTS CLASSIFIER, recipe(0));
    ASSERT_OK(run_fit(&run, &err));
    ASSERT_SAID(run, "precision was fp16");
    ck_assert_double_eq(run.infos[0].loss_scale, 1);
    run_close(&run);
}
END_TEST

START_TEST(frozen_weights_are_not_saved)
{
    ow_error err;
    ow_tensors *saved = NULL;
    stop_in_the_second_epoch(recipe(5));
    ASSERT_OK(ow_tensors_load("saved/onward-save-000001.weights.safetensors", NULL, &saved, &err));
    ck_assert(ow_tensors_count(saved) == 1 && ow_tensors_find(saved, "v"));
    ow_tensors_destroy(saved);
}
END_TEST

// One buffer is folded into the graph, and one is large enough to be held on the device.
START_TEST(a_buffer_that_the_caller_set_is_saved)
{
    static const char text[] = "input x: T[B,4]; weight w: T[4]; weight small: T[1]; "
                               "weight large: T[5000,1,1]; h = Mul(x, w);"
                               "loss = ReduceMean<keepdims=0>(Where(Less(small, large), h, x))";
    static const float large[5000] = {0.5f}, small[] = {-3};
    ow_error err;
    small_run first, second;
    run_open(&first, text, test_options());
    run_open(&second, text, test_options());
    ASSERT_OK(ow_trainer_step(second.trainer, second.data, 1, NULL, &err));
    const ow_tensor set[] = {{"small", OW_F32, 1, {1}, small},
                             {"large", OW_F32, 3, {5000, 1, 1}, large}};
    ASSERT_OK(ow_trainer_set(first.trainer, OW_VALUE, &set[_i], &err));
    ASSERT_OK(ow_trainer_save_checkpoint(first.trainer, "saved", &err));
    ASSERT_OK(ow_trainer_load_checkpoint(second.trainer, "saved", &err));
    ASSERT_OK(ow_trainer_step(first.trainer, first.data, 1, NULL, &err));
    ASSERT_OK(ow_trainer_step(second.trainer, second.data, 1, NULL, &err));
    assert_state_is(second.trainer, snapshot_of(first.trainer));
    run_close(&first);
    run_close(&second);
}
END_TEST

// Never make this folder again: it stands for the checkpoints that users already have.
#define VERSION_1 ONWARD_SOURCE_DIR "/tests/training/checkpoint-1"

START_TEST(format_version_1_still_opens)
{
    static const float x[2][4] = {{1, -2, 0.5f, 0}, {0.25f, 1, -1, 2}};
    static const int64_t labels[] = {1, 0};
    const ow_tensor batch[] = {{"x", OW_F32, 2, {2, 4}, x}, {"labels", OW_I64, 1, {2}, labels}};
    ow_error err;
    ow_model *model = NULL;
    ow_trainer_options options = test_options();
    options.freeze = first_layer;
    options.learning_rate = 0.1;
    ASSERT_OK(ow_model_load(VERSION_1 "/model.onnx", &model, &err));
    ow_trainer *resumed = test_trainer(model, &options), *unbroken = test_trainer(model, &options);
    ASSERT_OK(ow_trainer_load_checkpoint(resumed, VERSION_1, &err));
    ck_assert_str_eq(ow_trainer_note(resumed, "made by"), "three steps on the test's batch");
    for (int step = 1; step <= 6; step++) {
        ow_step_info expected = OW_STEP_INFO_INIT, found = OW_STEP_INFO_INIT;
        ASSERT_OK(ow_trainer_step(unbroken, batch, 2, &expected, &err));
        if (step <= 3)
            continue;
        ASSERT_OK(ow_trainer_step(resumed, batch, 2, &found, &err));
        ck_assert_int_eq(found.step, step);
        ck_assert_double_eq_tol(found.loss, expected.loss, 1e-5);
    }
    ow_trainer_destroy(resumed);
    ow_trainer_destroy(unbroken);
    ow_model_destroy(model);
}
END_TEST

void add_tests(TCase *tests) {
    use_scratch_folders(tests);
    tcase_add_loop_test(tests, a_run_broken_at_every_step_has_the_same_bits, 0, RECIPES);
    tcase_add_test(tests, a_run_resumes_from_memory);
    tcase_add_test(tests, a_callback_can_roll_back_into_an_earlier_epoch);
    tcase_add_test(tests, a_loop_of_ones_own_saves_and_loads_with_its_notes);
    tcase_add_test(tests, a_change_is_announced_and_keeps_the_place);
    tcase_add_test(tests, data_that_ends_before_the_place_begins_the_next_epoch);
    tcase_add_test(tests, a_loss_scale_does_not_outlive_fp16);
    tcase_add_test(tests, frozen_weights_are_not_saved);
    tcase_add_loop_test(tests, a_buffer_that_the_caller_set_is_saved, 0, 2);
    tcase_add_test(tests, format_version_1_still_opens);
}
