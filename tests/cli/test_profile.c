// `onward train` with --profile, --profile-steps and --trace, and under an NVTX tool.
#include "tests/cli/command.h"

#include <stdio.h>
#include <stdlib.h>

#define TRAIN ONWARD "train" MODEL_AND_DATA "--device cpu --batch-size 2 "

// The first number on the line of the table that has this name.
static double milliseconds(const char *tables, const char *name) {
    char ending[64];
    snprintf(ending, sizeof ending, "  %s\n", name);
    ASSERT_SAYS(tables, ending);
    const char *line = strstr(tables, ending);
    while (line[-1] != '\n')
        line--;
    return strtod(line, NULL);
}

START_TEST(the_tables_name_layers_and_kernels_and_add_up)
{
    outcome done = run_command(0, TRAIN "--steps 4 --profile");
    ck_assert_str_eq(done.out, "");
    ASSERT_SAYS(done.err, "the mean of 3 steps");
    ASSERT_SAYS(done.err, "GFLOP/s");
    double kernels = milliseconds(done.err, "all kernels");
    ck_assert_double_le(milliseconds(done.err, "blocks.1.mlp.2"), kernels);
    ck_assert_double_le(milliseconds(done.err, "MatMul"), kernels);
    ck_assert_double_eq_tol(kernels + milliseconds(done.err, "outside kernels"),
                            milliseconds(done.err, "step"), 0.002);
}
END_TEST

START_TEST(watching_changes_no_weight)
{
    run_command(0, TRAIN "--steps 3 --out plain.safetensors");
    outcome done = run_command(
        0, TRAIN "--steps 3 --out watched.safetensors --trace trace.json --profile-steps 2:2");
    ck_assert(!strstr(done.err, "all kernels"));
    run_command(0, "cmp plain.safetensors watched.safetensors");
    run_command(0, "grep -q 'blocks.0.qkv (MatMul)' trace.json");
    ck_assert_str_eq(run_command(0, "grep -o 'step [0-9]' trace.json").out, "step 2\n");
}
END_TEST

START_TEST(steps_that_never_come_get_a_warning)
{
    outcome done = run_command(0, TRAIN "--steps 2 --profile --profile-steps 5:6");
    ASSERT_SAYS(done.err, "warning: the run took none of the steps");
}
END_TEST

static const char *const wrong_steps[] = {
    "3", "3:", ":3", "0:3", "4:3", "-1:3", "1:2:3", "1: 2", "1:2x", "1:99999999999999999999"};

START_TEST(wrong_steps_are_refused)
{
    outcome done = run_command(2, TRAIN "--profile-steps='%s'", wrong_steps[_i]);
    ASSERT_SAYS(done.err, "such as 5:10");
}
END_TEST

START_TEST(a_trace_takes_no_other_file)
{
    ASSERT_SAYS(run_command(2, TRAIN "--trace ./model.onnx").err, "would overwrite");
    ASSERT_SAYS(run_command(2, TRAIN "--trace data.safetensors").err, "would overwrite");
    ASSERT_SAYS(run_command(2, TRAIN "--trace log --log log").err, "would overwrite");
    ASSERT_SAYS(run_command(2, TRAIN "--trace new.onnx --out new.onnx").err, "would overwrite");
    outcome done = run_command(1, TRAIN "--trace missing/trace.json --log -");
    ASSERT_SAYS(done.err, "missing/trace.json");
    ck_assert_str_eq(done.out, "");
}
END_TEST

#ifdef NVTX_TOOL
#define HEARD "env NVTX_INJECTION64_PATH='" NVTX_TOOL "' " TRAIN
#define STEP "onward FF9E9E9E step\n"
#define COMPILE "onward FF8E24AA compile\n"

START_TEST(a_tool_hears_steps_and_where_to_capture)
{
    ck_assert_str_eq(run_command(0, HEARD "--steps 2").out, COMPILE STEP STEP);
    ck_assert_str_eq(run_command(0, HEARD "--steps 4 --profile-steps 2:3").out,
                     COMPILE STEP "start profile@onward\n" STEP STEP "end\n" STEP);
    ck_assert_str_eq(run_command(0, HEARD "--steps 2 --profile-steps 2:9").out,
                     COMPILE STEP "start profile@onward\n" STEP "end\n");
}
END_TEST

START_TEST(a_tool_hears_kernels_within_phases)
{
    run_command(0, HEARD "--steps 3 --profile --profile-steps 2:2 >ranges");
    ck_assert_str_eq(run_command(0, "grep -v '>.*>' ranges").out,
                     COMPILE STEP "start profile@onward\n" STEP "onward FF43A047 step>forward\n"
                                  "onward FF1E88E5 step>backward\n"
                                  "onward FFFB8C00 step>optimizer\n"
                                  "end\n" STEP);
    outcome layer = run_command(0, "grep -F 'blocks.1.qkv (' ranges");
    ASSERT_SAYS(layer.out, "onward FF43A047 step>forward>blocks.1.qkv (MatMul)\n");
    ASSERT_SAYS(layer.out, "onward FF1E88E5 step>backward>blocks.1.qkv (MatMul)\n");
    ASSERT_SAYS(layer.out, "onward FFFB8C00 step>optimizer>blocks.1.qkv (Map)\n");
    run_command(1, "grep '>.*>.*>' ranges");
}
END_TEST
#endif

void add_tests(TCase *tests) {
    use_command_folders(tests);
    tcase_add_test(tests, the_tables_name_layers_and_kernels_and_add_up);
    tcase_add_test(tests, watching_changes_no_weight);
    tcase_add_test(tests, steps_that_never_come_get_a_warning);
    tcase_add_loop_test(tests, wrong_steps_are_refused, 0, OW_COUNT(wrong_steps));
    tcase_add_test(tests, a_trace_takes_no_other_file);
#ifdef NVTX_TOOL
    tcase_add_test(tests, a_tool_hears_steps_and_where_to_capture);
    tcase_add_test(tests, a_tool_hears_kernels_within_phases);
#endif
}
