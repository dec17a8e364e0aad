// A convolutional network under the rewrites that concern it, and windows that must be refused.
#include "tests/support/subject.h"
#include "training/trainer.h"

// clang-format off
static const char network[] =
    "input image: T[B,3,S,8]; weight stem: T[16,3,3,3]; weight wide: T[16,16,3,3] -0.1 to 0.1;"
    "weight each: T[32,1,3,3]; weight gain: T[16] 0.5 to 1.5; weight bias: T[16]; weight up: T[32,2,2,2] -0.1 to 0.1;"
    "function Block(x, w, gain, bias) {"
    "  h = BatchNormalization<training_mode=1>(Conv<pads=[1,1,1,1]>(x, w), gain, bias, Mul(bias, 0.0), Abs(gain));"
    "  y = Tanh(Add(h, x)) };"
    "a = Sin(Conv<pads=[1,1,1,1]>(image, stem, bias));"
    "b = Block(Block(Block(a, wide, gain, bias), wide, gain, bias), wide, gain, bias);"
    "c = AveragePool<kernel_shape=[2,2] strides=[2,2]>(Conv<group=32 pads=[1,1,1,1]>(Concat<axis=1>(a, b), each));"
    "loss = ReduceMean<keepdims=0>(GlobalAveragePool(Sin(ConvTranspose<strides=[2,2]>(c, up))))";

#define X "input x: T[B,4,5,S]; weight w: T[6,2,3,3];"
static const struct { const char *text, *message; } refusals[] = {
    {X "y = Conv(x, w)", "do not fit"},
    {X "y = ConvTranspose<group=2>(x, w)", "do not fit"},
    {X "y = Conv<group=2 strides=[1]>(x, w)", "it needs 2 strides, not 1"},
    {X "y = Conv<group=2 strides=[1,0]>(x, w)", "its strides must be from 1"},
    {X "y = Conv<group=2 pads=[0,-1,0,0]>(x, w)", "its pads must be from 0"},
    {X "y = Conv<group=2 kernel_shape=[3,2]>(x, w)", "its kernel_shape is not that of 'w'"},
    {X "y = Conv<group=2 dilations=[3,1]>(x, w)", "its window spans 7 places of axis 2"},
    {X "y = Conv<group=2 auto_pad='SAME'>(x, w)", "auto_pad 'SAME' is not supported"},
    {X "y = Conv<group=2>(x, w, [1.0, 2.0])", "cannot take the shape"},
    {X "y = MaxPool(x)", "a size for each spatial axis"},
    {X "y = MaxPool<kernel_shape=[1,1,1,1]>(Unsqueeze(x, [2, 3]))", "must have 1 to 3 axes"},
    {X "y = AveragePool<kernel_shape=[100000,100000]>(x)", "its number of taps must be"},
    {X "y = LpPool<kernel_shape=[2,2] p=0>(x)", "its p must be from 1"},
    {X "y = LRN(x)", "its size must be from 1"},
    {X "y = Col2Im(Reshape(x, [0, 4, -1]), [3, 3], [2, 2])", "should have size 4"},
};
// clang-format on

enum { EXAMPLES = 4, HEIGHT = 12 };

static subject plain, rewritten;

static void step_both(ow_trainer_options of_plain, ow_trainer_options of_rewritten,
                      double tolerance) {
    subject_open(&plain, network, of_plain, EXAMPLES, HEIGHT);
    subject_open(&rewritten, network, of_rewritten, EXAMPLES, HEIGHT);
    subject_step(&plain);
    subject_step(&rewritten);
    assert_stepped_alike(&plain, &rewritten, tolerance);
}

static void close_both(void) {
    subject_close(&plain);
    subject_close(&rewritten);
}

static int count_transposes(const subject *s) {
    const ow_graph *g = &s->trainer->compiled[0].executable->graph;
    int count = 0;
    for (size_t i = 0; i < g->nodes.count; i++)
        count += g->nodes.items[i]->op == OW_OP_Permute;
    return count;
}

START_TEST(channels_stay_last)
{
    ow_trainer_options without = subject_options();
    without.disabled_passes = (const char *[]){"channels-last", NULL};
    step_both(without, subject_options(), 1e-3);
    ck_assert_int_eq(count_transposes(&rewritten), 1); // Of the batch.
    ck_assert_int_gt(count_transposes(&plain), 10);
    close_both();
}
END_TEST

START_TEST(recomputing_saves_memory)
{
    ow_trainer_options options = subject_options();
    options.recompute = true;
    step_both(subject_options(), options, 1e-3);
    ck_assert_uint_lt(subject_plan(&rewritten).activations, subject_plan(&plain).activations);
    close_both();
}
END_TEST

START_TEST(halves_make_nearly_the_same_step)
{
    ow_trainer_options options = subject_options();
    options.precision = _i ? OW_PRECISION_BF16 : OW_PRECISION_FP16;
    options.loss_scale = 256;
    step_both(subject_options(), options, _i ? 0.1 : 0.02);
    ck_assert(rewritten.info.loss != plain.info.loss);
    close_both();
}
END_TEST

START_TEST(a_bad_window_is_refused)
{
    test_model model;
    ow_error err = {0};
    ow_tensors *outputs = NULL;
    ow_trainer *trainer = NULL;
    ow_trainer_options options = test_options();
    test_model_parse(refusals[_i].text, OW_F32, &model);
    ow_status status = ow_trainer_create(test_model_load(&model), &options, &trainer, &err);
    if (status == OW_OK)
        status = ow_trainer_run(trainer, OW_RUN_AS_EXPORTED, test_model_batch(&model, 2, 6), 1,
                                &outputs, &err);
    ck_assert_msg(status != OW_OK && strstr(err.message, refusals[_i].message), "%s: %s",
                  refusals[_i].text, err.message);
    ow_trainer_destroy(trainer);
    test_model_release(&model);
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_test(tests, channels_stay_last);
    tcase_add_test(tests, recomputing_saves_memory);
    tcase_add_loop_test(tests, halves_make_nearly_the_same_step, 0, 2);
    tcase_add_loop_test(tests, a_bad_window_is_refused, 0, OW_COUNT(refusals));
}
