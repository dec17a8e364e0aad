// `onward schedule`.
#include "tests/cli/command.h"

#define SCHEDULE ONWARD "schedule" MODEL_AND_DATA "--pipeline 3 --micro-batches 5 "

START_TEST(a_schedule_is_drawn_as_text_and_as_svg)
{
    outcome drawn = run_command(0, SCHEDULE "--out step.svg");
    ASSERT_SAYS(drawn.out, "    0  F");
    ASSERT_SAYS(drawn.out, "    2  .");
    ASSERT_SAYS(drawn.out, "the devices are idle for");
    ASSERT_SAYS(run_command(0, "tail -n 20 step.svg").out, "</svg>");
}
END_TEST

static double figure(const char *flags, const char *key) {
    json_t *lines = parse_json_lines(run_command(0, SCHEDULE "--json %s", flags).out);
    ck_assert_uint_eq(json_array_size(json_object_get(json_array_get(lines, 0), "stages")), 3);
    double number = json_number_at(json_array_get(lines, 0), key);
    json_decref(lines);
    return number;
}

START_TEST(a_slower_link_leaves_the_devices_idle_for_longer)
{
    ck_assert_double_gt(figure("--link-speed 0.1", "idle_share"),
                        figure("--link-speed 1e4", "idle_share"));
    ck_assert_double_lt(figure("--link-speed 1e4", "seconds"),
                        figure("--link-speed 1e4 --memory-speed 10", "seconds"));
}
END_TEST

START_TEST(what_cannot_be_planned_is_refused)
{
    ASSERT_SAYS(run_command(1, ONWARD "schedule" MODEL_AND_DATA "--pipeline 60").err,
                "into 60 stages");
    ASSERT_SAYS(run_command(2, SCHEDULE "--pipeline-cut x").err, "one cut fewer than stages");
    ASSERT_SAYS(run_command(2, ONWARD "schedule model.onnx --loss causal-lm").err, "--axis");
}
END_TEST

void add_tests(TCase *tests) {
    use_command_folders(tests);
    tcase_add_test(tests, a_schedule_is_drawn_as_text_and_as_svg);
    tcase_add_test(tests, a_slower_link_leaves_the_devices_idle_for_longer);
    tcase_add_test(tests, what_cannot_be_planned_is_refused);
}
