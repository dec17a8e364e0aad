// Losses of many forms, which a step in parts must add up rightly or warn of. model_case.h says how
// a row is judged.
#include "tests/support/check.h"
#include "tests/support/model_case.h"

#define H "input x: T[B,S,4]; weight w: T[4,4]; h = Tanh(MatMul(x, w));"
#define MASK "input shown: bool[B,S,1] 1 to 1 padded 0; m = Cast<to=T>(Or(shown, Less(x, 0.0)));"
#define SUM(of) "ReduceSum<keepdims=0>(" of ")"
#define MEAN(of) "ReduceMean<keepdims=0>(" of ")"
#define INTERACTS .examples_interact = true

// clang-format off
static const model_case cases[] = {
    {H "loss = " SUM("h")},
    {H "loss = Neg(Mul(" MEAN("h") ", 3.0))"},
    {H "loss = Add(" MEAN("h") ", " SUM("Mul(w, w)") ")"},
    {H "loss = Sub(" MEAN("ReduceSum(h, [1])") ", " MEAN("Sin(ReduceMean(h, [2]))") ")"},
    {H "loss = " SUM("ReduceMean(h, [0])")},
    {H "loss = Div(" SUM("h") ", Cast<to=T>(Gather(Shape(x), $A)))", "A=0,1"},
    {H MASK "loss = Div(" SUM("Mul(h, m)") ", " SUM("m") ")"},
    {H MASK "loss = Div(" SUM("Mul(h, m)") ", Max(" SUM("m") ", 1.0))"},
    {H MASK "loss = " MEAN("Div(ReduceSum(Mul(h, m), [1, 2]), ReduceSum(m, [1, 2]))")},
    {H MASK "loss = " SUM("Mul(h, Div(m, ReduceSum(m)))"), INTERACTS},
    {H "loss = " SUM("Div(h, Cast<to=T>(Gather(Shape(x), 0)))"), INTERACTS},
    {H "loss = " MEAN("Dropout(Transpose<perm=[1,0,2]>(h), 0.5, true)"), .skips_export = true},
    {H "loss = " MEAN("Dropout(Reshape(h, [-1, 4]), 0.5, true)"), .skips_export = true},

    {H "loss = Sqrt(" MEAN("Mul(h, h)") ")", INTERACTS},
    {H "loss = ReduceMax<keepdims=0>(h)", INTERACTS},
    {H "loss = Mul(" MEAN("h") ", " MEAN("Sin(h)") ")", INTERACTS},
    {H "loss = " MEAN("Pow(Sub(h, ReduceMean($V, [0])), 2.0)"), "V=h,x", INTERACTS},
    {H "loss = " MEAN("Mul(x, Softmax<axis=0>(h))"), INTERACTS},
    {H "loss = " MEAN("Mul(x, CumSum(h, 0))"), INTERACTS},
    {H "loss = " MEAN("Mul(x, Slice(h, [-1], [-99], [0], [-1]))"), INTERACTS},
    {H "e = ReduceSum<keepdims=0>(h, [1]); loss = " MEAN("Sin(MatMul(e, Transpose(e)))"), INTERACTS},
};
// clang-format on

START_TEST(parts_add_up_or_warn)
{ model_case_check(&cases[_i]); }
END_TEST

void add_tests(TCase *tests) {
    tcase_add_loop_test(tests, parts_add_up_or_warn, 0, OW_COUNT(cases));
}
