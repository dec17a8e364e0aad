// Losses of many forms, which a step in parts must add up rightly or refuse. model_case.h says how
// a row is judged.
#include "tests/support/check.h"
#include "tests/support/model_case.h"

#define H "input x: T[B,S,4]; weight w: T[4,4]; h = Tanh(MatMul(x, w));"
#define MASK "input shown: bool[B,S,1] 1 to 1 padded 0; m = Cast<to=T>(Or(shown, Less(x, 0.0)));"
#define SUM(of) "ReduceSum<keepdims=0>(" of ")"
#define MEAN(of) "ReduceMean<keepdims=0>(" of ")"
#define N "Gather(Shape(x), 0)"
#define LENGTH "Gather(Shape(x), 1)"
#define E H "e = Range(0, " N ", 1); flat = Reshape(h, [-1, 4]);"
#define AGAINST_X(of) "loss = " MEAN("Sin(Mul(x, " of "))")
#define EXPERTS E "weight experts: T[3,4,4];"
#define BY_EXPERTS(rows, ids)                                                                      \
    "Reshape(Onward_GroupedLinear(" rows ", experts, Reshape(" ids ", [-1])), Shape(x))"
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

    // Indices that lead each example to its own rows, and orders that are kept.
    {E AGAINST_X("Gather(h, e)")},
    {E AGAINST_X("Unsqueeze(Gather(flat, Add(Mul(e, " LENGTH "), Sub(" LENGTH ", 1))), [1])")},
    {E AGAINST_X("Unsqueeze(GatherND(h, Concat<axis=1>(Unsqueeze(e, [1]), Mul(Expand([0], Shape(Unsqueeze(e, [1]))), 1))), [1])")},
    {H AGAINST_X("GatherElements<axis=$A>(h, ArgMax<axis=$A>(x))"), "A=1,2"},
    {H "t = Transpose<perm=[1,0,2]>(h); loss = " MEAN("GatherElements<axis=$A>(t, ArgMax<axis=$A>(t))"), "A=0,2"},
    {H "t = Transpose<perm=[1,0,2]>(h); u = Reshape(MatMul(Reshape(t, [-1, 4]), w), Shape(t));" AGAINST_X("Transpose<perm=[1,0,2]>(u)")},
    {H "p = Reshape(h, [-1, 2]); loss = " MEAN("Mul(Slice(p, [0], [9999], [0], [2]), Slice(p, [1], [9999], [0], [2]))"), .skips_export = true},
    {H "loss = " MEAN("Sin(Concat<axis=0>(Reshape(h, [-1]), Reshape(ReduceMean(h, [1]), [-1])))")},
    {H "v = ReduceMean<keepdims=0>(h, [1, 2]); loss = MatMul(v, Sin(v))"},

    // Tokens that choose their own experts, and then tokens that go by another's choice.
    {EXPERTS "weight router: T[4,3]; shares, to = TopK(Softmax(MatMul(flat, router)), [2]);"
     "twice = Reshape(Expand(Unsqueeze(flat, [1]), [1, 2, 1]), [-1, 4]);"
     "each = Reshape(Onward_GroupedLinear(twice, experts, Reshape(to, [-1])), [-1, 2, 4]);"
     AGAINST_X("Reshape(ReduceSum(Mul(each, Unsqueeze(shares, [2])), [1]), Shape(x))"), .becomes = "GroupedWeightGrad"},
    {EXPERTS AGAINST_X(BY_EXPERTS("flat", "Transpose<perm=[1,0,2]>(Mod(ArgMax<axis=2>(x), 3))")), INTERACTS},
    {EXPERTS AGAINST_X(BY_EXPERTS("flat", "Mod(Range(0, Gather(Shape(flat), 0), 1), 3)")), INTERACTS},

    // Examples that are only exchanged, or that go by their position or their number.
    {E AGAINST_X("Gather(h, Mod(Add(e, 1), " N "))"), INTERACTS},
    {E AGAINST_X("Gather(h, Sub(e, 1))"), INTERACTS},
    {E AGAINST_X("Gather(h, Sub(Sub(" N ", 1), e))"), INTERACTS},
    {E AGAINST_X("Gather(h, $I)"), "I=0,[0]", INTERACTS},
    {E AGAINST_X("Gather(h, Div(e, 2))"), INTERACTS},
    {E AGAINST_X("Unsqueeze(Gather(flat, e), [1])"), INTERACTS},
    {E AGAINST_X("Unsqueeze(Gather(flat, Sub(Mul(e, " LENGTH "), 1)), [1])"), INTERACTS},
    {E AGAINST_X("ScatterND(h, Unsqueeze(Sub(e, 1), [1]), Sin(h))"), INTERACTS},
    {H AGAINST_X("GatherElements<axis=0>(h, Mul(Cast<to=7>(Less(x, 9.0)), 0))"), INTERACTS},
    {H AGAINST_X("Concat<axis=0>(Slice(h, [-1], [99], [0]), Slice(h, [0], [-1], [0]))"), INTERACTS},
    {H AGAINST_X("Reshape(Transpose<perm=[1,0,2]>(h), Shape(h))"), INTERACTS},
    {H AGAINST_X("Reshape(Transpose(Reshape(h, [4, -1])), Shape(h))"), INTERACTS},
    {E "loss = " MEAN("Mul(Reshape(Transpose<perm=[1,0,2]>(x), [-1, 4]), flat)"), INTERACTS},
    {E AGAINST_X("Mul(h, Cast<to=T>(Reshape(e, [-1, 1, 1])))"), INTERACTS},
    {E "weight table: T[9,1,4];" AGAINST_X("Add(h, Gather(table, e))"), INTERACTS},
    {H "weight table: T[9,1,4];" AGAINST_X("Add(h, Slice(table, [0], Slice(Shape(x), [0], [1]), [0]))"), INTERACTS},
    {H AGAINST_X("Mul(h, Cast<to=T>(Less(ArgMax<axis=2>(x), ReduceMax(ArgMax<axis=2>(x)))))"), INTERACTS},
    // Only the whole batch, of three, is longer than this slice.
    {H "loss = " MEAN("Slice(h, [0], [2], [0])"), INTERACTS},
};
// clang-format on

START_TEST(parts_add_up_or_are_refused)
{ model_case_check(&cases[_i]); }
END_TEST

void add_tests(TCase *tests) {
    tcase_add_loop_test(tests, parts_add_up_or_are_refused, 0, OW_COUNT(cases));
}
