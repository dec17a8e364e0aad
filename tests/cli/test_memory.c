// A step's memory and a value's insides, as a user asks for them.
#include "tests/cli/command.h"

#define INSPECT ONWARD "inspect model.onnx --loss causal-lm "

static ow_error err;

static double planned(const char *flags, const char *key) {
    json_t *all = json_loads(run_command(0, INSPECT "--json %s", flags).out, 0, NULL);
    double number = json_number_at(json_object_get(all, "memory"), key);
    json_decref(all);
    return number;
}

START_TEST(a_plan_goes_by_axes_or_by_data)
{
    const char *axes = "--axis batch=10 --axis sequence=12";
    ck_assert_double_eq(planned(axes, "total"), planned("--data data.safetensors", "total"));
    ck_assert_double_gt(planned("--axis batch=20 --axis sequence=12", "activations"),
                        planned(axes, "activations"));
    ASSERT_SAYS(run_command(0, INSPECT "%s --micro-batches 2", axes).out, "in 2 micro-batches");
    ASSERT_SAYS(run_command(2, INSPECT "--axis batch=2").err, "add --axis sequence=N");
    ASSERT_SAYS(run_command(2, INSPECT "--axis batch=0").err, "1 or more");
}
END_TEST

START_TEST(an_axis_that_the_exporter_named_needs_no_size)
{
    const char *axes = "--axis batch=10 --axis sequence=12";
    double total = planned(axes, "total");
    run_command(0, "env LC_ALL=C sed -zEi 's/(logits.{1,16})batch/\\1dim_0/' model.onnx");
    ASSERT_SAYS(run_command(0, INSPECT).out, "logits  f32[dim_0, ");
    ck_assert_double_eq(planned(axes, "total"), total);
}
END_TEST

START_TEST(the_least_memory_that_is_named_is_enough)
{
    outcome refused = run_command(1, ONWARD "train" MODEL_AND_DATA "--memory-limit 1000");
    ASSERT_SAYS(refused.err, "the least that it needs");
    const char *least = strchr(strstr(refused.err, "the least"), '(') + 1;
    outcome done = run_command(0, ONWARD "train" MODEL_AND_DATA "--memory-limit %.*s",
                               (int)strcspn(least, " "), least);
    ASSERT_SAYS(done.err, "micro-batches");
}
END_TEST

START_TEST(a_run_saves_what_it_fetches)
{
    run_command(0, ONWARD "run model.onnx --data data.safetensors --fetch input_ids --out got");
    ow_tensors *got = NULL;
    ASSERT_OK(ow_tensors_load("got", NULL, &got, &err));
    ck_assert(ow_tensors_find(got, "logits") && ow_tensors_find(got, "input_ids"));
    ow_tensors_destroy(got);
    outcome done =
        run_command(1, ONWARD "run model.onnx --data data.safetensors --fetch z --out got");
    ASSERT_SAYS(done.err, "no value named 'z'");
}
END_TEST

START_TEST(a_run_that_diverges_names_a_node)
{
    outcome done = run_command(1, ONWARD "train" MODEL_AND_DATA "--lr 1e30 --steps 5 --debug-nan");
    ASSERT_SAYS(done.err, "is not finite: node '");
}
END_TEST

void add_tests(TCase *tests) {
    use_command_folders(tests);
    tcase_add_test(tests, a_plan_goes_by_axes_or_by_data);
    tcase_add_test(tests, an_axis_that_the_exporter_named_needs_no_size);
    tcase_add_test(tests, the_least_memory_that_is_named_is_enough);
    tcase_add_test(tests, a_run_saves_what_it_fetches);
    tcase_add_test(tests, a_run_that_diverges_names_a_node);
}
