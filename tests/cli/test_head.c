// --head, --outputs and --window, as a user gives them.
#include "tests/cli/command.h"

enum { ROWS = 4, LENGTH = 6 };

static const char text[ROWS * LENGTH + 1] = "onwardupwardinwardtoward";
static ow_error err;

static double evaluated(const char *flags, const char *key) {
    json_t *lines = parse_json_lines(run_command(0, ONWARD "eval --json %s", flags).out);
    double number = json_number_at(json_array_get(lines, 0), key);
    json_decref(lines);
    return number;
}

// Its output is renamed, to stand for an encoder's.
START_TEST(a_new_head_learns_and_is_saved)
{
    const ow_tensor data[] = {{"input_ids", OW_U8, 2, {ROWS, LENGTH}, text},
                              {"labels", OW_U8, 1, {ROWS}, (uint8_t[]){0, 1, 2, 1}}};
    ASSERT_OK(ow_tensors_save("words.safetensors", data, OW_COUNT(data), &err));
    outcome taken = run_command(1, ONWARD "eval model.onnx --data words.safetensors --head 3");
    ASSERT_SAYS(taken.err, "the name 'logits' is taken");
    run_command(0, "env LC_ALL=C sed -i s/logits/hidden/g model.onnx");

    run_command(0, ONWARD "train model.onnx --data words.safetensors --head 3 --head-on hidden "
                          "--head-pool mean --lora 2 --steps 60 --lr 0.02 --outputs logits "
                          "--out tuned.onnx");
    ASSERT_SAYS(run_command(0, ONWARD "inspect tuned.onnx").out,
                "outputs: 1\n  logits  f32[batch, 3]\n");
    ck_assert_double_lt(
        evaluated("tuned.onnx --data words.safetensors --loss cross-entropy", "loss"), 0.2);
}
END_TEST

START_TEST(a_wrong_name_stops_the_run_before_it_starts)
{
    outcome done = run_command(1, ONWARD "train" MODEL_AND_DATA "--outputs logit --log -");
    ASSERT_SAYS(done.err, "no tensor 'logit'; its outputs are 'logits'");
    ck_assert_str_eq(done.out, "");
    done = run_command(2, ONWARD "train" MODEL_AND_DATA "--head-pool mean");
    ASSERT_SAYS(done.err, "--head-pool applies only with --head");
}
END_TEST

START_TEST(a_flat_file_is_cut_into_windows)
{
    const ow_tensor flat = {"tokens", OW_U8, 1, {sizeof text}, text};
    ASSERT_OK(ow_tensors_save("flat.safetensors", &flat, 1, &err));
    run_command(0, ONWARD "train model.onnx --data flat.safetensors --window 6 --loss causal-lm");
    ck_assert_double_eq(
        evaluated("model.onnx --data flat.safetensors --window 6 --loss causal-lm", "examples"),
        ROWS);
}
END_TEST

void add_tests(TCase *tests) {
    use_command_folders(tests);
    tcase_add_test(tests, a_new_head_learns_and_is_saved);
    tcase_add_test(tests, a_wrong_name_stops_the_run_before_it_starts);
    tcase_add_test(tests, a_flat_file_is_cut_into_windows);
}
