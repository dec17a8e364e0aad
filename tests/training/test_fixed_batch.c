// Several batches of a model that fixes its batch size must give the step of its dynamic twin.
#include "tests/support/subject.h"

// Each %s is the batch size.
#define MODEL                                                                                      \
    "input x: T[%s,S,4]; input labels: i64[%s,S] below 4 holed -100 blank -100;"                   \
    "input heat: T[] 2 to 3; weight w: T[4,4]; h = Tanh(MatMul(x, w));"                            \
    "each = ReduceSum<keepdims=0>(h, [1, 2]); rows = Reshape(h, [-1, 4]); loss = %s"
#define SUM(of) "ReduceSum<keepdims=0>(" of ")"
#define MEAN(of) "ReduceMean<keepdims=0>(" of ")"
#define SIZE(axis) "Cast<to=T>(Gather(Shape(x), " #axis "))"
#define ENTROPY(how) "SoftmaxCrossEntropyLoss<" how ">(rows, Reshape(labels, [-1]))"

enum { EXAMPLES = 6, LENGTH = 5 };

static const char *const exact[] = {
    SUM("h"),
    MEAN("h"),
    SUM("each"),
    MEAN("each"),
    MEAN("rows"),
    SUM("ReduceMean(h, [1])"),
    SUM("ReduceMean(h, [0])"),
    "Mul(" SUM("h") ", 0.5)",
    "Div(" SUM("h") ", 3.0)",
    "Div(" SUM("h") ", " SIZE(0) ")",
    "Div(Add(" SUM("h") ", Mul(0.5, " SUM("Sin(each)") ")), " SIZE(0) ")",
    "Div(" SUM("h") ", Mul(" SIZE(0) ", " SIZE(1) "))",
    "Div(" MEAN("h") ", 1.0)",
    "Add(" SUM("h") ", " MEAN("Sin(h)") ")",
    "Add(" SUM("h") ", " SUM("Mul(w, w)") ")",
    ENTROPY("ignore_index=-100"),
    "Mul(heat, " ENTROPY("ignore_index=-100") ")",
    "SoftmaxCrossEntropyLoss(rows, ArgMax<axis=1 keepdims=0>(rows))",
    MEAN("Sin(ReduceMean(Transpose<perm=[1,0,2]>(h), [0]))"),
};

static const char *const interacting[] = {
    "Sqrt(" MEAN("Mul(h, h)") ")",
    "ReduceMax<keepdims=0>(each)",
    MEAN("Sin(Sub(h, ReduceMean(h, [0])))"),
    MEAN("Sin(Div(h, ReduceMax(x)))"),
    MEAN("Mul(h, Softmax<axis=0>(h))"),
    MEAN("Sin(MatMul(rows, Transpose(rows)))"),
    MEAN("Mul(x, Concat<axis=0>(Slice(h, [-1], [99], [0]), Slice(h, [0], [-1], [0])))"),
};

static ow_error err;
static ow_arena arena;
static subject whole, fixed;

static void open_both(const char *loss, const char *size, bool local_batches) {
    ow_trainer_options options = subject_options();
    subject_open(&whole, ow_arena_format(&arena, MODEL, "B", "B", loss), options, EXAMPLES, LENGTH);
    options.micro_batches = 3;
    options.local_batches = local_batches;
    subject_open(&fixed, ow_arena_format(&arena, MODEL, size, size, loss), options, 1, LENGTH);
    fixed.batch = whole.batch;
}

static void close_both(void) {
    subject_close(&whole);
    subject_close(&fixed);
    ow_arena_release(&arena);
}

static double evaluated(subject *s, int64_t batch_size) {
    ow_eval_info info = OW_EVAL_INFO_INIT;
    ASSERT_OK(ow_trainer_evaluate(s->trainer, s->batch, s->count, batch_size, &info, &err));
    return info.loss;
}

START_TEST(sums_add_and_means_average)
{
    open_both(exact[_i / 2], _i % 2 ? "2" : "1", false);
    ck_assert_double_eq_tol(evaluated(&fixed, 2), evaluated(&whole, 0), 1e-4);
    subject_step(&whole);
    subject_step(&fixed);
    assert_stepped_alike(&whole, &fixed, 1e-4);
    close_both();
}
END_TEST

START_TEST(examples_that_interact_are_refused)
{
    for (int is_asked_for = 0; is_asked_for < 2; is_asked_for++) {
        open_both(interacting[_i / 2], _i % 2 ? "2" : "1", is_asked_for);
        if (is_asked_for)
            subject_step(&fixed);
        else
            ASSERT_FAILS(ow_trainer_step(fixed.trainer, fixed.batch, fixed.count, NULL, &err),
                         OW_UNSUPPORTED, "examples interact at node");
        close_both();
    }
}
END_TEST

// These make sense for one example alone, and so stand for a mean over the examples.
START_TEST(a_model_may_drop_its_axis_of_one_example)
{
    static const char *const ways[] = {"Gather(h, 0)", "Squeeze(h, [0])", "Reshape(h, [1, -1])"};
    subject_open(&whole, ow_arena_format(&arena, MODEL, "B", "B", MEAN("Sin(h)")),
                 subject_options(), EXAMPLES, LENGTH);
    const char *loss = ow_arena_format(&arena, MEAN("Sin(%s)"), ways[_i]);
    subject_open(&fixed, ow_arena_format(&arena, MODEL, "1", "1", loss), subject_options(), 1,
                 LENGTH);
    fixed.batch = whole.batch;
    subject_step(&whole);
    subject_step(&fixed);
    assert_stepped_alike(&whole, &fixed, 1e-4);
    close_both();
}
END_TEST

// Squeeze drops the axis of a dynamic batch in a part that has one example.
START_TEST(a_squeezed_part_keeps_its_sum_or_mean)
{
    const char *text =
        ow_arena_format(&arena, MODEL, "B", "B", _i ? SUM("Squeeze(each)") : MEAN("Squeeze(each)"));
    ow_trainer_options options = subject_options();
    subject_open(&whole, text, options, 3, LENGTH);
    options.micro_batches = 2;
    subject_open(&fixed, text, options, 3, LENGTH);
    subject_step(&whole);
    subject_step(&fixed);
    assert_stepped_alike(&whole, &fixed, 1e-4);
    close_both();
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_loop_test(tests, sums_add_and_means_average, 0, 2 * OW_COUNT(exact));
    tcase_add_loop_test(tests, examples_that_interact_are_refused, 0, 2 * OW_COUNT(interacting));
    tcase_add_loop_test(tests, a_model_may_drop_its_axis_of_one_example, 0, 3);
    tcase_add_loop_test(tests, a_squeezed_part_keeps_its_sum_or_mean, 0, 2);
}
