// A run keeps its work and its inputs, and its status tells the truth.
#include "core/base/view.h"
#include "tests/cli/command.h"
#include "tests/support/folder.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#define TRAIN ONWARD "train" MODEL_AND_DATA "--batch-size 4 "

// A run whose first step has ended. Its log is a pipe, so it cannot get far until it is read.
typedef struct live_run {
    pid_t child;
    FILE *log;
    int steps;
} live_run;

static live_run start_run(const char *line) {
    char whole[1024], first[512];
    unlink("log");
    ck_assert_int_eq(mkfifo("log", 0600), 0);
    snprintf(whole, sizeof whole, "%s --log - >log", line);
    live_run run = {start_command(whole), fopen("log", "r"), 1};
    ck_assert_ptr_nonnull(fgets(first, sizeof first, run.log));
    return run;
}

static outcome end_run(live_run *run) {
    for (char line[512]; fgets(line, sizeof line, run->log);)
        run->steps++;
    fclose(run->log);
    return await_command(run->child);
}

static bool exists(const char *path) {
    return access(path, F_OK) == 0;
}

// ---- Signals

static const int signals[] = {SIGINT, SIGTERM, SIGHUP, SIGUSR1, SIGUSR2, SIGXCPU};

START_TEST(a_signal_leaves_a_checkpoint_that_was_not_asked_for)
{
    signal(SIGHUP, SIG_DFL);
    ck_assert_int_eq(mkdir("a.safetensors.checkpoint", 0700), 0); // An earlier run's.
    live_run run = start_run(TRAIN "--steps 100000000 --out a.safetensors");
    ck_assert_int_eq(kill(run.child, signals[_i]), 0);
    outcome done = end_run(&run);
    ck_assert_int_eq(done.status, 128 + signals[_i]);
    ASSERT_SAYS(done.err, "--checkpoint 'a.safetensors.checkpoint-2' --resume");
    ck_assert(!exists("a.safetensors") && count_files("a.safetensors.checkpoint") == 0);
    run_command(0, TRAIN "--steps %d --out a.safetensors --resume --checkpoint %s", run.steps + 2,
                "a.safetensors.checkpoint-2");
    run_command(0, TRAIN "--steps %d --out b.safetensors", run.steps + 2);
    run_command(0, "cmp a.safetensors b.safetensors");
}
END_TEST

START_TEST(a_run_under_nohup_goes_on)
{
    live_run run = start_run("nohup " TRAIN "--steps 600 --out t.onnx");
    ck_assert_int_eq(kill(run.child, SIGHUP), 0);
    ck_assert(end_run(&run).status == 0 && run.steps == 600);
}
END_TEST

START_TEST(saves_come_by_the_clock)
{
    live_run run =
        start_run(TRAIN "--steps 100000000 --checkpoint saved --checkpoint-seconds 1e-9");
    char line[512];
    ck_assert_ptr_nonnull(fgets(line, sizeof line, run.log));
    ck_assert_int_eq(kill(run.child, SIGKILL), 0);
    end_run(&run);
    ck_assert(exists("saved/onward-checkpoint.json"));
}
END_TEST

// ---- Outputs that fail

START_TEST(a_closed_pipe_does_not_cost_the_model)
{
    live_run run = start_run(TRAIN "--steps 600 --out t.onnx");
    fclose(run.log);
    ck_assert(await_command(run.child).status == 1 && exists("t.onnx"));
}
END_TEST

START_TEST(a_file_size_limit_leaves_no_piece)
{
    ck_assert_int_eq(mkdir("out", 0700), 0);
    outcome done =
        run_command(1, "sh -c 'ulimit -f 4 && exec \"$@\"' sh " TRAIN "--out out/t.onnx");
    ASSERT_SAYS(done.err, "onward: writing 'out/t.onnx'");
    ck_assert_int_eq(count_files("out"), 0);
}
END_TEST

static const struct {
    const char *flags, *kept;
} losses[] = {
    {"--checkpoint gone/saved --out t.onnx", "t.onnx"},
    {"--lora 2 --out-adapter gone/adapter --out t.onnx", "t.onnx"},
    {"--lora 2 --out-adapter adapter --out gone/t.onnx", "adapter/adapter_config.json"},
    {"--eval-data data.safetensors --eval-every 550 --best gone/b.onnx --out t.onnx", "t.onnx"},
    {"--lora 2 --out-adapter gone/adapter --out t.onnx", "t.onnx.checkpoint"},
};

START_TEST(one_output_that_fails_does_not_cost_the_others)
{
    char line[512];
    snprintf(line, sizeof line, TRAIN "--steps 600 %s", losses[_i].flags);
    ck_assert_int_eq(mkdir("gone", 0700), 0);
    live_run run = start_run(line);
    ck_assert_int_eq(rename("gone", "moved"), 0);
    put_file("gone", "", 0);
    outcome done = end_run(&run);
    ASSERT_SAYS(done.err, "'gone/");
    ck_assert(done.status == 1 && run.steps >= 600 && exists(losses[_i].kept));
}
END_TEST

// ---- Inputs

static const char *const clashes[] = {
    "--out ./model.onnx",
    "--out link.onnx",
    "--out hard.safetensors",
    "--weights folder --out folder/../folder/model.safetensors",
    "--weights lora --lora 2 --out-adapter lora/",
    "--eval-data dev.safetensors --trace dev.safetensors",
    "--eval-data dev.safetensors --best ./t.onnx --out folder/../t.onnx",
    "--log dangling --out t.onnx",
    "--log new --checkpoint new/",
    "--lora 2 --out-adapter folder --out folder/./adapter_model.safetensors",
    "--checkpoint folder --resume --log folder/onward-checkpoint.json",
    "--log notes.jsonl",
};

START_TEST(no_output_replaces_an_input_or_another_output)
{
    ck_assert_int_eq(mkdir("folder", 0700), 0);
    run_command(0, TRAIN "--lora 2 --out-adapter lora --out folder/model.safetensors "
                         "--checkpoint folder");
    save_text_rows("dev.safetensors", 1);
    const char notes[] = "{\"step\": 1, \"loss\": 2}\n";
    put_file("notes.jsonl", notes, strlen(notes));
    ck_assert(symlink("model.onnx", "link.onnx") == 0 && symlink("t.onnx", "dangling") == 0 &&
              link("data.safetensors", "hard.safetensors") == 0);
    const char *sums = "sh -c 'find . -type f -name \"*.*\" | sort | xargs cksum'";
    outcome before = run_command(0, "%s", sums);
    ASSERT_SAYS(run_command(2, TRAIN "%s", clashes[_i]).err, "would");
    ck_assert_str_eq(run_command(0, "%s", sums).out, before.out);
}
END_TEST

// The first is copied, and the second mapped.
static const int64_t rows[] = {1000, 100000};

START_TEST(data_that_shrinks_does_no_harm_or_is_an_error)
{
    ow_error err;
    int64_t *zeros = calloc((size_t)rows[_i], DATA_LENGTH * sizeof *zeros);
    const ow_tensor tensors[] = {{"input_ids", OW_I64, 2, {rows[_i], DATA_LENGTH}, zeros},
                                 {"labels", OW_I64, 2, {rows[_i], DATA_LENGTH}, zeros}};
    ASSERT_OK(ow_tensors_save("data.safetensors", tensors, 2, &err));
    free(zeros);
    live_run run = start_run(TRAIN "--steps 600 --out t.onnx");
    ck_assert_int_eq(truncate("data.safetensors", 8), 0);
    outcome done = end_run(&run);
    ck_assert(done.status == _i && exists("t.onnx") == !_i && exists("t.onnx.checkpoint") == _i);
    if (_i)
        ASSERT_SAYS(done.err, "data.safetensors' was overwritten");
}
END_TEST

START_TEST(a_model_that_is_overwritten_does_not_cost_the_run)
{
    run_command(0, "cp model.onnx copy.onnx");
    run_command(0, TRAIN "--steps 600 --out whole.safetensors");
    live_run run = start_run(TRAIN "--steps 600 --out t.onnx");
    ck_assert_int_eq(truncate("model.onnx", 8), 0);
    outcome done = end_run(&run);
    if (done.status != 0) { // Otherwise the file held nothing that had not been read.
        ASSERT_SAYS(done.err, "model.onnx' was overwritten");
        ck_assert_int_eq(rename("copy.onnx", "model.onnx"), 0);
        run_command(0, TRAIN "--steps 600 --out t.onnx --checkpoint t.onnx.checkpoint --resume");
    }
    run_command(0, ONWARD "train t.onnx --data data.safetensors --loss causal-lm --lr 0 "
                          "--out kept.safetensors");
    run_command(0, "cmp whole.safetensors kept.safetensors");
}
END_TEST

// ---- The verdict

static const char *const wild_runs[] = {
    "--steps 1 --lr 1e37", // Only the weights after the last step show it.
    "--steps 5 --lr 1e37",
    "--steps 3 --optimizer sgd --lr 1e6",
    "--steps 2 --precision fp16 --loss-scale 1e30",
};

START_TEST(a_run_that_ends_badly_leaves_the_earlier_model)
{
    run_command(0, TRAIN "--out t.onnx");
    run_command(0, "cp t.onnx good.onnx");
    run_command(1, TRAIN "--out t.onnx --checkpoint saved %s", wild_runs[_i]);
    run_command(0, "cmp t.onnx good.onnx");
    ck_assert(!exists("saved/onward-checkpoint.json") && !exists("t.onnx.checkpoint"));
}
END_TEST

START_TEST(a_run_says_if_it_will_save_nothing)
{
    ASSERT_SAYS(run_command(0, TRAIN).err, "nothing will be saved");
    ck_assert_ptr_null(strstr(run_command(0, TRAIN "--out t.onnx").err, "nothing will"));
}
END_TEST

START_TEST(a_finished_run_is_not_passed_off_as_another)
{
    save_text_rows("other.safetensors", 1);
    run_command(0, TRAIN "--checkpoint saved");
#define RESUMING TRAIN "--checkpoint saved --resume --out t.onnx "
    ASSERT_SAYS(run_command(1, RESUMING "--data other.safetensors --epochs 2").err, "--new-data");
    ASSERT_SAYS(run_command(1, RESUMING "--data other.safetensors --new-data").err, "whose data");
    ASSERT_SAYS(run_command(1, RESUMING "--lr 0.1").err, "whose learning_rate");
    ck_assert(!exists("t.onnx"));
    run_command(0, RESUMING "--data other.safetensors --new-data --epochs 2");
}
END_TEST

void add_tests(TCase *tests) {
    use_command_folders(tests);
    tcase_add_loop_test(tests, a_signal_leaves_a_checkpoint_that_was_not_asked_for, 0,
                        OW_COUNT(signals));
    tcase_add_test(tests, a_run_under_nohup_goes_on);
    tcase_add_test(tests, saves_come_by_the_clock);
    tcase_add_test(tests, a_closed_pipe_does_not_cost_the_model);
    tcase_add_test(tests, a_file_size_limit_leaves_no_piece);
    tcase_add_loop_test(tests, one_output_that_fails_does_not_cost_the_others, 0, OW_COUNT(losses));
    tcase_add_loop_test(tests, no_output_replaces_an_input_or_another_output, 0, OW_COUNT(clashes));
    tcase_add_loop_test(tests, data_that_shrinks_does_no_harm_or_is_an_error, 0, OW_COUNT(rows));
    tcase_add_test(tests, a_model_that_is_overwritten_does_not_cost_the_run);
    tcase_add_loop_test(tests, a_run_that_ends_badly_leaves_the_earlier_model, 0,
                        OW_COUNT(wild_runs));
    tcase_add_test(tests, a_run_says_if_it_will_save_nothing);
    tcase_add_test(tests, a_finished_run_is_not_passed_off_as_another);
}
