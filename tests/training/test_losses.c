// An attached loss gives what the same loss gives when the model spells it out.
#include "tests/support/check.h"
#include "tests/support/model_case.h"

#define LOGITS "input x: T[B,S,3] -9 to 9; weight w: T[3,4]; y = MatMul(x, w);"
#define CLASSES "input labels: i64[B,S] below 4 holed -100;"
#define TARGETS "input labels: T[B,S,4] 0 to 1;"
#define MEAN(of) "ReduceMean<keepdims=0>(" of ")"
#define ENTROPY(logits, labels)                                                                    \
    "SoftmaxCrossEntropyLoss<ignore_index=-100>(Reshape(" logits ", [-1, 4]), Reshape(" labels     \
    ", [-1]))"

static const struct {
    ow_loss loss;
    const char *model, *labels, *formula;
} cases[] = {
    {OW_LOSS_CROSS_ENTROPY, LOGITS, CLASSES, ENTROPY("y", "labels")},
    {OW_LOSS_CROSS_ENTROPY, "input x: T[B,3]; weight w: T[3,4]; y = MatMul(x, w);",
     "input labels: i64[B] below 4;", ENTROPY("y", "labels")},
    {OW_LOSS_CROSS_ENTROPY,
     "input x: T[B,S,3]; weight w: T[3,5]; y = Transpose<perm=[0,2,1]>(MatMul(x, w));",
     "input labels: i64[B,S] below 5;",
     "SoftmaxCrossEntropyLoss(y, labels)"}, // As many tokens as classes.
    {OW_LOSS_CAUSAL_LM, LOGITS, CLASSES,
     ENTROPY("Slice(y, [0], [-1], [1])", "Slice(labels, [1], [99], [1])")},
    {OW_LOSS_MSE, LOGITS, TARGETS, MEAN("Pow(Sub(y, labels), 2.0)")},
    {OW_LOSS_L1, LOGITS, TARGETS, MEAN("Abs(Sub(y, labels))")},
    {OW_LOSS_BCE, LOGITS, TARGETS, MEAN("Sub(Log(Add(Exp(y), 1.0)), Mul(y, labels))")},
};

START_TEST(an_attached_loss_matches_its_formula)
{
    test_model bare, spelled;
    test_model_parse(cases[_i].model, OW_F32, &bare);
    test_model_parse(ow_arena_format(&bare.arena, "%s%s loss = %s", cases[_i].model,
                                     cases[_i].labels, cases[_i].formula),
                     OW_F32, &spelled);
    ow_trainer_options options = test_options();
    ow_trainer *plain = test_trainer(test_model_load(&spelled), &options);
    options.loss = cases[_i].loss;
    ow_trainer *attached = test_trainer(test_model_load(&bare), &options);
    ck_assert_str_eq(ow_trainer_input_names(attached)[1], "labels");

    ow_tensors *expected = test_model_run(&spelled, plain, OW_RUN_GRADIENTS, 3, 5);
    ow_tensors *found = test_model_run(&spelled, attached, OW_RUN_GRADIENTS, 3, 5);
    ck_assert_float_eq_tol(*(float *)ow_tensors_find(found, "loss")->data,
                           *(float *)ow_tensors_find(expected, "loss")->data, 1e-4F);
    const float *a = ow_tensors_find(found, "grad.w")->data;
    const float *b = ow_tensors_find(expected, "grad.w")->data;
    for (int i = 0; i < 3 * 4; i++)
        ck_assert_float_eq_tol(a[i], b[i], 1e-4F);

    ow_tensors_destroy(expected);
    ow_tensors_destroy(found);
    ow_trainer_destroy(plain);
    ow_trainer_destroy(attached);
    test_model_release(&bare);
    test_model_release(&spelled);
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_loop_test(tests, an_attached_loss_matches_its_formula, 0, OW_COUNT(cases));
}
