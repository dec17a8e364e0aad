// --weights, --group and the flags of LoRA.
#include "tests/cli/command.h"

#include <unistd.h>

#define TRAIN ONWARD "train" MODEL_AND_DATA "--steps 3 --lr 0.01 "

static double loss_with(const char *flags) {
    outcome done = run_command(0, ONWARD "eval" MODEL_AND_DATA "--json %s", flags);
    json_t *lines = parse_json_lines(done.out);
    double loss = json_number_at(json_array_get(lines, 0), "loss");
    json_decref(lines);
    return loss;
}

START_TEST(an_adapter_gives_what_the_merged_weights_give)
{
    run_command(0, TRAIN "--lora 2 --lora-alpha 6 --out merged.safetensors --out-adapter lora/");
    double merged = loss_with("--weights merged.safetensors");
    ck_assert_double_lt(merged, loss_with("") - 0.01);
    ck_assert_double_eq_tol(loss_with("--weights lora"), merged, 1e-5);
}
END_TEST

START_TEST(adapters_resume_only_as_they_were)
{
    run_command(0, TRAIN "--lora 2 --steps 5 --out whole.safetensors");
    run_command(0, TRAIN "--lora 2 --checkpoint saved");
    outcome done = run_command(1, TRAIN "--lora 2 --lora-alpha 9 --checkpoint saved --resume");
    ASSERT_SAYS(done.err, "rank 2 and alpha 2, and this run has rank 2 and alpha 9");
    run_command(0, TRAIN "--lora 2 --steps 5 --checkpoint saved --resume --out parts.safetensors");
    run_command(0, "cmp whole.safetensors parts.safetensors");
}
END_TEST

START_TEST(a_group_has_its_own_rate)
{
    run_command(0, TRAIN "--out plain.safetensors --weight-decay 3");
    run_command(0, TRAIN "--out grouped.safetensors --lr 0.04 --group '*:weight-decay=3,lr=1e-2'");
    ck_assert_double_eq(loss_with("--weights grouped.safetensors"),
                        loss_with("--weights plain.safetensors"));
}
END_TEST

static const struct {
    int status;
    const char *flags, *message;
} refusals[] = {
    {2, "--group 'lr=1'", "--group takes"},
    {2, "--group '*:'", "--group takes"},
    {2, "--group '*:lr=1,'", "--group takes"},
    {2, "--group '*:lr=-1'", "--group takes"},
    {2, "--group '*:momentum=1'", "--group takes"},
    {2, "--out-adapter lora", "only with --lora"},
    {2, "--lora-alpha 2", "LoRA rank"},
    {1, "--lora 2 --lora-target nothing --out-adapter lora", "'nothing'"},
    {1, "--lora 2 --out-adapter no/lora", "no/lora"},
    {1, "--weights data.safetensors", "no tensor names a weight"},
};

START_TEST(a_mistake_is_refused_before_the_first_step)
{
    outcome done = run_command(refusals[_i].status, TRAIN "--log - %s", refusals[_i].flags);
    ASSERT_SAYS(done.err, refusals[_i].message);
    ck_assert_str_eq(done.out, "");
    ck_assert_int_ne(access("lora", F_OK), 0);
}
END_TEST

void add_tests(TCase *tests) {
    use_command_folders(tests);
    tcase_add_test(tests, an_adapter_gives_what_the_merged_weights_give);
    tcase_add_test(tests, adapters_resume_only_as_they_were);
    tcase_add_test(tests, a_group_has_its_own_rate);
    tcase_add_loop_test(tests, a_mistake_is_refused_before_the_first_step, 0, OW_COUNT(refusals));
}
