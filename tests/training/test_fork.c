// What a forked child can do with its parent's trainer, and what it cannot do to the parent.
#include "tests/support/folder.h"
#include "tests/support/subject.h"

#include <jansson.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#define MODEL                                                                                      \
    "input x: T[B,S,128]; weight w: T[128,128] -0.1 to 0.1;"                                       \
    "loss = ReduceMean<keepdims=0>(Sin(MatMul(x, w)))"

enum { PATIENCE_SECONDS = 20, TIME_TO_FALL_ASLEEP = 50000, STEPS = 4 };

static ow_error err;
static subject parent;

static void open_subject(subject *s) {
    ow_trainer_options options = subject_options();
    options.device = "cpu";
    options.threads = 4;
    subject_open(s, MODEL, options, 8, 64);
}

static void set_up(void) {
    open_subject(&parent);
    subject_step(&parent);
    usleep(TIME_TO_FALL_ASLEEP);
}

static void tear_down(void) {
    subject_close(&parent);
}

// The child flushes its streams as exit would, but runs none of the test's handlers.
static pid_t start_child(bool (*work)(void)) {
    (void)fflush(stdout);
    pid_t child = fork();
    if (child == 0) {
        (void)signal(SIGALRM, SIG_DFL);
        alarm(PATIENCE_SECONDS);
        bool has_passed = work();
        (void)fflush(NULL);
        _exit(!has_passed);
    }
    ck_assert_int_gt(child, 0);
    return child;
}

static void assert_in_child(bool (*work)(void)) {
    int status = -1;
    waitpid(start_child(work), &status, 0);
    ck_assert_int_eq(status, 0);
}

static bool destroy(void) {
    ow_trainer_destroy(parent.trainer);
    return true;
}

// ---- A trainer at rest

static bool train_and_save(void) {
    ow_status status = OW_OK;
    for (int i = 0; i < STEPS && status == OW_OK; i++) {
        status = ow_trainer_step(parent.trainer, parent.batch, parent.count, NULL, &err);
        usleep(TIME_TO_FALL_ASLEEP);
    }
    return status == OW_OK && count_files("/proc/self/task") >= 4 &&
           ow_trainer_save_checkpoint(parent.trainer, "child", &err) == OW_OK && destroy();
}

START_TEST(a_child_trains_as_its_parent_would)
{
    subject found;
    assert_in_child(train_and_save);
    for (int i = 0; i < STEPS; i++)
        subject_step(&parent);
    open_subject(&found);
    ASSERT_OK(ow_trainer_load_checkpoint(found.trainer, "child", &err));
    assert_moved_alike(&parent, &found, 0);
    subject_close(&found);
}
END_TEST

START_TEST(a_child_leaves_the_trace_whole)
{
    ow_profile_options profile = OW_PROFILE_OPTIONS_INIT;
    profile.trace_path = "trace.json";
    ASSERT_OK(ow_trainer_begin_profile(parent.trainer, &profile, &err));
    assert_in_child(destroy);
    subject_step(&parent);
    assert_in_child(train_and_save);
    ASSERT_OK(ow_trainer_end_profile(parent.trainer, &err));
    json_t *trace = json_load_file("trace.json", 0, NULL), *event = NULL;
    size_t index = 0, steps = 0;
    json_array_foreach(json_object_get(trace, "traceEvents"), index, event) {
        const char *name = json_string_value(json_object_get(event, "name"));
        steps += name && strcmp(name, "step") == 0;
    }
    ck_assert_uint_eq(steps, 1);
    json_decref(trace);
}
END_TEST

// ---- The checkpoint's folder

static bool is_kept_out(void) {
    return ow_trainer_save_checkpoint(parent.trainer, "run", &err) == OW_IO_ERROR &&
           strstr(err.message, "another run") && destroy();
}

static bool stay(void) {
    return raise(SIGSTOP) == 0;
}

START_TEST(a_child_neither_frees_nor_holds_the_folder)
{
    subject other;
    open_subject(&other);
    ASSERT_OK(ow_trainer_save_checkpoint(parent.trainer, "run", &err));
    assert_in_child(is_kept_out);
    ASSERT_FAILS(ow_trainer_save_checkpoint(other.trainer, "run", &err), OW_IO_ERROR,
                 "another run");
    pid_t child = start_child(stay);
    ASSERT_OK(ow_trainer_save_checkpoint(parent.trainer, "elsewhere", &err));
    ow_status status = ow_trainer_save_checkpoint(other.trainer, "run", &err);
    kill(child, SIGKILL);
    waitpid(child, NULL, 0);
    ASSERT_OK(status);
    subject_close(&other);
}
END_TEST

// ---- A trainer in a call

static bool refuses(ow_status status) {
    return status == OW_UNSUPPORTED && strstr(err.message, "forked while");
}

static bool is_refused(void) {
    ow_trainer *t = parent.trainer;
    ow_tensors *outputs = NULL;
    return refuses(ow_trainer_step(t, parent.batch, 1, NULL, &err)) &&
           refuses(ow_trainer_run(t, OW_RUN_INFERENCE, parent.batch, 1, &outputs, &err)) &&
           refuses(ow_trainer_save_checkpoint(t, "run", &err)) &&
           refuses(ow_trainer_export(t, "model.onnx", &err)) && destroy();
}

static bool fork_after_step(void *forks, const ow_step_info *info, int64_t total_steps) {
    (void)info, (void)total_steps;
    assert_in_child(is_refused);
    return ++*(int *)forks;
}

START_TEST(a_child_forked_during_a_call_is_refused)
{
    int forks = 0;
    ow_fit_options fit = OW_FIT_OPTIONS_INIT;
    fit.on_step = fork_after_step;
    fit.context = &forks;
    ASSERT_OK(ow_trainer_fit(parent.trainer, parent.batch, parent.count, &fit, &err));
    ck_assert_int_eq(forks, 1);
    assert_in_child(train_and_save);
}
END_TEST

void add_tests(TCase *tests) {
    use_scratch_folders(tests);
    tcase_add_checked_fixture(tests, set_up, tear_down);
    tcase_add_test(tests, a_child_trains_as_its_parent_would);
    tcase_add_test(tests, a_child_leaves_the_trace_whole);
    tcase_add_test(tests, a_child_neither_frees_nor_holds_the_folder);
    tcase_add_test(tests, a_child_forked_during_a_call_is_refused);
}
