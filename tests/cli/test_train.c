// `onward train`: its log, progress, saved model and signals.
#include "tests/cli/command.h"

#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

#define TRAIN ONWARD "train" MODEL_AND_DATA

static json_t *logged(const char *flags) {
    outcome done = run_command(0, TRAIN "--log - %s", flags);
    return parse_json_lines(done.out);
}

static double last_loss(const char *flags) {
    json_t *log = logged(flags);
    double loss = json_number_at(json_array_get(log, json_array_size(log) - 1), "loss");
    json_decref(log);
    return loss;
}

START_TEST(the_log_has_a_line_for_each_step)
{
    json_t *log = logged("--epochs 2 --batch-size=4 --lr 0.004 --warmup 2 --schedule linear");
    const double rates[] = {0, 0.002, 0.004, 0.003, 0.002, 0.001};
    ck_assert_uint_eq(json_array_size(log), OW_COUNT(rates));
    for (size_t i = 0; i < OW_COUNT(rates); i++) {
        const json_t *line = json_array_get(log, i);
        ck_assert_double_eq(json_number_at(line, "step"), (double)i + 1);
        ck_assert_double_eq_tol(json_number_at(line, "lr"), rates[i], 1e-8);
        ck_assert_double_eq(json_number_at(line, "loss_scale"), 1);
        ck_assert_double_gt(json_number_at(line, "grad_norm"), 0);
        ck_assert_double_ge(json_number_at(line, "seconds"), 0);
        ck_assert(json_is_false(json_object_get(line, "skipped")));
    }
    json_decref(log);
}
END_TEST

// Each flag, added to those before it, must reach the trainer.
static const struct {
    const char *before, *flag;
} effects[] = {
    {"", "--seed 1"},
    {"", "--no-shuffle"},
    {"", "--optimizer lamb"},
    {"", "--weight-decay 5"},
    {"--weight-decay 5", "--no-decay '*.weight'"},
    {"", "--beta1 0.1"},
    {"", "--beta2 0.1"},
    {"", "--eps 0.1"},
    {"--optimizer sgd", "--momentum 0.9"},
    {"--optimizer sgd --momentum 0.9", "--nesterov"},
    {"--optimizer sgd", "--clip-norm 0.01"},
    {"--schedule poly", "--power 3"},
    {"--schedule poly", "--lr-end 0.0009"},
};

START_TEST(a_flag_changes_the_run)
{
    char flags[256];
    int length = snprintf(flags, sizeof flags, "--steps 3 --batch-size 2 %s ", effects[_i].before);
    double without = last_loss(flags);
    snprintf(flags + length, sizeof flags - (size_t)length, "%s", effects[_i].flag);
    ck_assert_msg(last_loss(flags) != without, "%s did nothing", effects[_i].flag);
}
END_TEST

START_TEST(the_saved_model_is_the_trained_one)
{
    double first = last_loss("--batch-size 10 --steps 1 --out weights.safetensors");
    double fourth = last_loss("--batch-size 10 --steps 4");
    ck_assert_double_lt(fourth, first - 0.1);
    run_command(0, TRAIN "--batch-size 10 --steps 3 --out tuned.onnx");
    ck_assert_int_eq(rename("tuned.onnx", "model.onnx"), 0);
    ck_assert_double_eq_tol(last_loss("--batch-size 10 --steps 1"), fourth, 1e-4);

    ow_error err;
    ow_tensors *weights = NULL;
    ASSERT_OK(ow_tensors_load("weights.safetensors", NULL, &weights, &err));
    ck_assert_ptr_nonnull(ow_tensors_find(weights, "bytes.weight"));
    ow_tensors_destroy(weights);
}
END_TEST

START_TEST(a_run_that_diverges_logs_null_and_saves_nothing)
{
    outcome done = run_command(1, TRAIN "--steps 30 --lr 1e37 --log - --out tuned.onnx");
    ASSERT_SAYS(done.out, "\"grad_norm\": null");
    ASSERT_SAYS(done.out, "\"skipped\": true");
    json_decref(parse_json_lines(done.out));
    ck_assert_int_ne(access("tuned.onnx", F_OK), 0);
}
END_TEST

static size_t lines_in_log(void) {
    json_t *log = parse_json_lines(run_command(0, "cat log").out);
    size_t count = json_array_size(log);
    json_decref(log);
    return count;
}

START_TEST(only_a_run_that_starts_replaces_the_log)
{
    run_command(0, TRAIN "--steps 3 --log log");
    save_text_rows("spoilt.safetensors", 7777);
    run_command(1, TRAIN "--data spoilt.safetensors --log log");
    ck_assert_uint_eq(lines_in_log(), 3);
    run_command(0, TRAIN "--steps 2 --log log");
    ck_assert_uint_eq(lines_in_log(), 2);
}
END_TEST

START_TEST(a_full_log_does_not_cost_the_model)
{
    outcome done = run_command(1, TRAIN "--steps 2 --log /dev/full --out tuned.onnx");
    ASSERT_SAYS(done.err, "'/dev/full' is incomplete");
    run_command(0, ONWARD "inspect tuned.onnx");
}
END_TEST

START_TEST(progress_is_plain_lines_without_a_terminal)
{
    outcome done = run_command(0, TRAIN "--steps 20 --batch-size 1");
    ck_assert_str_eq(done.out, "");
    ck_assert(!strpbrk(done.err, "\r\033"));
    ASSERT_SAYS(done.err, "\nstep  1/20  loss 5.");
    ASSERT_SAYS(done.err, "\nstep 10/20  loss ");
    ASSERT_SAYS(done.err, "\n20 steps in ");
    ASSERT_SAYS(done.err, " MiB\n");
}
END_TEST

static const unsigned short terminal_widths[] = {12, 50, 80, 200};

START_TEST(progress_is_a_bar_that_fits_the_terminal)
{
    const struct winsize size = {.ws_row = 24, .ws_col = terminal_widths[_i]};
    int terminal = posix_openpt(O_RDWR | O_NOCTTY);
    ck_assert(terminal >= 0 && unlockpt(terminal) == 0 && ioctl(terminal, TIOCSWINSZ, &size) == 0);
    run_command(0, "env TERM=xterm LC_ALL=C " TRAIN "--steps 2 2>%s", ptsname(terminal));
    char shown[4096];
    size_t length = 0;
    for (ssize_t got = 0; (got = read(terminal, shown + length, sizeof shown - 1 - length)) > 0;)
        length += (size_t)got;
    shown[length] = '\0';
    close(terminal);

    const char *first = strstr(shown, "\rstep 1/2"), *last = strstr(shown, "\rstep 2/2");
    ck_assert_msg(first && last, "%s", shown);
    ck_assert_ptr_null(memchr(first, '\n', (size_t)(last - first)));
    ck_assert_uint_lt(strcspn(first + 1, "\033"), size.ws_col);
    if (size.ws_col >= 80)
        ck_assert_msg(strstr(first, "#.") && !strstr(last, "#.") && strstr(first, " left"), "%s",
                      shown);
}
END_TEST

static const int signals[] = {SIGINT, SIGTERM};

// The log is a pipe, so that the signal comes once a step has ended.
START_TEST(a_signal_ends_the_run_after_a_whole_step)
{
    ck_assert_int_eq(mkfifo("log", 0600), 0);
    pid_t child = start_command(TRAIN "--steps 100000000 --out tuned.onnx --log - >log");
    FILE *log = fopen("log", "r");
    char line[512], expected[64];
    int steps = 0;
    for (; fgets(line, sizeof line, log); steps++) {
        json_decref(parse_json_lines(line));
        if (steps == 0)
            ck_assert_int_eq(kill(child, signals[_i]), 0);
    }
    fclose(log);
    outcome done = await_command(child);
    ck_assert_int_eq(done.status, 128 + signals[_i]);
    snprintf(expected, sizeof expected, "after step %d of", steps);
    ASSERT_SAYS(done.err, expected);
    ck_assert_int_ne(access("tuned.onnx", F_OK), 0);
}
END_TEST

void add_tests(TCase *tests) {
    use_command_folders(tests);
    tcase_add_test(tests, the_log_has_a_line_for_each_step);
    tcase_add_loop_test(tests, a_flag_changes_the_run, 0, OW_COUNT(effects));
    tcase_add_test(tests, the_saved_model_is_the_trained_one);
    tcase_add_test(tests, a_run_that_diverges_logs_null_and_saves_nothing);
    tcase_add_test(tests, only_a_run_that_starts_replaces_the_log);
    tcase_add_test(tests, a_full_log_does_not_cost_the_model);
    tcase_add_test(tests, progress_is_plain_lines_without_a_terminal);
    tcase_add_loop_test(tests, progress_is_a_bar_that_fits_the_terminal, 0,
                        OW_COUNT(terminal_widths));
    tcase_add_loop_test(tests, a_signal_ends_the_run_after_a_whole_step, 0, OW_COUNT(signals));
}
