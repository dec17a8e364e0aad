// `onward train` with checkpoints, validation and TensorBoard.
#include "tests/cli/command.h"
#include "tests/support/folder.h"

#include <signal.h>
#include <stdio.h>
#include <sys/stat.h>

#define TRAIN ONWARD "train" MODEL_AND_DATA "--batch-size 4 "
#define RESUMING TRAIN "--checkpoint saved --resume "

static const int signals[] = {SIGINT, SIGTERM};

// The log is a pipe, so that the signal comes once a step has ended.
START_TEST(a_signal_saves_and_resuming_gives_the_same_bits)
{
    ck_assert_int_eq(mkfifo("log", 0600), 0);
    pid_t child = start_command(RESUMING "--steps 100000000 --log - >log");
    FILE *log = fopen("log", "r");
    int steps = 0;
    for (char line[512]; fgets(line, sizeof line, log); steps++)
        if (steps == 0)
            ck_assert_int_eq(kill(child, signals[_i]), 0);
    fclose(log);
    ck_assert_int_eq(await_command(child).status, 128 + signals[_i]);

    outcome resumed = run_command(0, RESUMING "--steps %d --log - --out a.safetensors", steps + 2);
    json_t *lines = parse_json_lines(resumed.out);
    ck_assert_uint_eq(json_array_size(lines), 2);
    json_decref(lines);
    run_command(0, TRAIN "--steps %d --out b.safetensors", steps + 2);
    run_command(0, "cmp a.safetensors b.safetensors");
}
END_TEST

START_TEST(a_finished_run_still_writes_its_model)
{
    run_command(0, RESUMING "--steps 2 --out a.safetensors");
    outcome again = run_command(0, RESUMING "--steps 2 --out b.safetensors");
    ASSERT_SAYS(again.err, "already reached its end");
    run_command(0, "cmp a.safetensors b.safetensors");
    ASSERT_SAYS(run_command(1, TRAIN "--checkpoint saved").err, "already holds one");
    ASSERT_SAYS(run_command(2, TRAIN "--resume").err, "only with --checkpoint");
}
END_TEST

START_TEST(steps_that_are_taken_again_are_logged_once)
{
    run_command(0, RESUMING "--steps 2");
    run_command(0, TRAIN "--steps 4 --log log"); // As if it had been killed after these.
    run_command(0, RESUMING "--steps 3 --log log");
    json_t *lines = parse_json_lines(run_command(0, "cat log").out);
    ck_assert_uint_eq(json_array_size(lines), 3);
    ck_assert_double_eq(json_number_at(json_array_get(lines, 2), "step"), 3);
    json_decref(lines);
}
END_TEST

// With no learning rate the first validation stays the best.
START_TEST(a_run_that_stalls_stops_and_keeps_its_best)
{
    outcome done =
        run_command(0, TRAIN "--steps 50 --lr 0 --eval-data data.safetensors --log - "
                             "--eval-every 1 --patience 1 --best best.onnx --out o.onnx");
    ASSERT_SAYS(done.err, "stopping early");
    json_t *lines = parse_json_lines(done.out);
    json_t *best = parse_json_lines(
        run_command(0, ONWARD "eval best.onnx --data data.safetensors --loss causal-lm --json")
            .out);
    ck_assert_uint_eq(json_array_size(lines), 4);
    ck_assert_double_eq_tol(json_number_at(json_array_get(lines, 1), "eval_loss"),
                            json_number_at(json_array_get(best, 0), "loss"), 1e-4);
    run_command(0, "cmp best.onnx o.onnx");
    json_decref(lines);
    json_decref(best);
}
END_TEST

START_TEST(bad_validation_data_is_named)
{
    save_text_rows("spoilt.safetensors", 7777);
    outcome done = run_command(1, TRAIN "--eval-data spoilt.safetensors --log - --tensorboard tb");
    ASSERT_SAYS(done.err, "onward: 'spoilt.safetensors'");
    ck_assert(!*done.out && count_files("tb") == 0);
}
END_TEST

START_TEST(tensorboard_gets_a_record_for_each_step_and_validation)
{
    run_command(0, TRAIN "--steps 2 --eval-data data.safetensors --tensorboard runs/one");
    run_command(0, "cat runs/one/events.out.tfevents.* >events");
    char bytes[4096];
    size_t size = get_file("events", bytes, sizeof bytes), at = 0, records = 0;
    for (uint64_t length = 0; at < size; at += sizeof length + length + 8, records++)
        memcpy(&length, bytes + at, sizeof length);
    ck_assert(at == size && records == 2 + 2 + 1); // The first two begin the file.
    ck_assert(memmem(bytes, size, "train/loss", 10) && memmem(bytes, size, "eval/perplexity", 15));
}
END_TEST

void add_tests(TCase *tests) {
    use_command_folders(tests);
    tcase_add_loop_test(tests, a_signal_saves_and_resuming_gives_the_same_bits, 0,
                        OW_COUNT(signals));
    tcase_add_test(tests, a_finished_run_still_writes_its_model);
    tcase_add_test(tests, steps_that_are_taken_again_are_logged_once);
    tcase_add_test(tests, a_run_that_stalls_stops_and_keeps_its_best);
    tcase_add_test(tests, bad_validation_data_is_named);
    tcase_add_test(tests, tensorboard_gets_a_record_for_each_step_and_validation);
}
