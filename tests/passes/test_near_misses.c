// Models that a rewrite could take for its own, or could only half understand. model_case.h says
// how a row is judged.
#include "tests/support/subject.h"

#define X "input given: T[B,S,4] -2 to 2; weight gain: T[4] 0.5 to 1.5; x = Mul(given, gain);"
#define H "input x: T[B,S,4]; weight w: T[4,4]; weight u: T[4,4]; h = MatMul(x, w);"
#define ADAPTED                                                                                    \
    "weight base: T[4,4] -3 to 3; weight p: T[4,2]; weight q: T[2,4]; w = Add(base, MatMul(p, "    \
    "q));"
#define STACK                                                                                      \
    "input to: i64[B,S] below 4; weight base: T[4,4,4]; weight p: T[4,4,2]; weight q: T[4,2,4];"   \
    "w = Add(base, Mul(MatMul(p, q), 0.5));"
#define BY_EXPERTS(w) "Onward_GroupedLinear(Reshape(x, [-1, 4]), " w ", Reshape(to, [-1]))"
#define MASK "input mask: bool[B,S] 1 to 1 $P 0;"
#define SCORES                                                                                     \
    "k = MatMul(x, u); s = MatMul(h, Transpose<perm=[0,2,1]>(k)); keys = Unsqueeze(mask, [1]);"
#define FIRST_TOKEN(of) "loss = ReduceSum<keepdims=0>(Sin(Gather<axis=1>(" of ", 0)))"
#define MEAN(of) "ReduceMean<keepdims=0>(" of ")"
#define INTERACTS .examples_interact = true

// clang-format off
static const model_case cases[] = {
    // low-rank: rounding to integers does not distribute over a sum.
    {X ADAPTED "y = Add(MatMul(x, Cast<to=T>(Cast<to=$U>(w))), MatMul(x, w))", "U=i64,bool,f64"},
    {X ADAPTED "y = Add(MatMul(x, Transpose(Slice(w, [3], [0], [0], [-2]))), ReduceSum(Sin(w)))"},
    {X "weight base: T[4]; weight p: T[4,2]; y = MatMul(x, Add(base, MatMul(p, Transpose(p))))"},
    // Of a stack, only the views that leave each matrix in its place pass its factors on.
    {X STACK "y = " BY_EXPERTS("Slice(w, [-1], [-9], [$A], [-1])"), "A=0,1,2"},
    {X STACK "y = " BY_EXPERTS("Transpose<perm=[0,2,1]>(w)")},
    {X STACK "y = Add(" BY_EXPERTS("Transpose<perm=[1,0,2]>(w)") ", " BY_EXPERTS("Transpose<perm=[2,1,0]>(w)") ")"},

    // norms: a vector along another axis or from the batch, and a scale after the bias.
    {"input given: T[B,4,4]; weight gain: T[4]; weight s: T[4,1]; y = $F(LayerNormalization(given, gain), s)", "F=Add,Mul"},
    {X "weight s: T[4]; n = Div(x, Sqrt(Add(ReduceMean(Mul(x, x), [-1]), 0.25))); y = Add(Mul(Add(n, gain), s), $V)", "V=n,s"},
    {X "n = Div(x, Sqrt(Add(ReduceMean(Mul(x, x), [-1]), 0.25))); y = Mul(n, ReduceMean(Sin(n), [0, 1]))"},
    {X "c = Sub(x, ReduceMean($V, [$A])); y = Div(c, Sqrt(Add(ReduceMean(Mul(c, c), [-1]), 0.25)))", "V=x,Sin(x) A=1,2"},
    {X "weight epsilon: T[] 0.1 to 1; y = Div(x, Sqrt(Add(ReduceMean(Mul(x, x), [-1]), epsilon)))"},

    // attention: fills that are scaled or stacked, a mask of queries, and heads in the other order.
    {H MASK SCORES "y = MatMul(Softmax(Mul(Where(keys, s, -1e9), $F)), k)", "P=blank,holed F=0.5,1e-9"},
    {H MASK SCORES "y = MatMul(Softmax(Where(keys, Where(Unsqueeze(mask, [2]), s, $L), -1e9)), k)", "P=left,blank L=-1e9,-2e9"},
    {H MASK SCORES "y = MatMul(Softmax(Where(Unsqueeze(mask, [2]), s, -1e9)), k)", "P=padded,blank"},
    {H MASK SCORES "y = MatMul(Softmax(Where(Less(s, 0.25), s, -1e9)), k)", "P=padded"},
    {H MASK SCORES "y = MatMul(Softmax(Sub(Where(keys, 0.0, -1e9), s)), k)", "P=holed"},
    {H "q = Transpose<perm=[0,2,1,3]>(Reshape(h, [0, 0, 4, 1])); pair = Slice(q, [0], [2], [1]);"
     "k = Reshape(Expand(Unsqueeze(pair, [1]), [1, 2, 1, 1, 1]), Shape(q)); v = Reshape(Expand(Unsqueeze(Sin(pair), [2]), [1, 1, 2, 1, 1]), Shape(q));"
     "y = MatMul(Softmax(MatMul(q, Transpose<perm=[0,1,3,2]>(k))), v)"},

    // rows: what is left out reads as zeros, which lie outside some functions' domains.
    {"input x: T[B,S,4] 0.9 to 1; weight w: T[4,4] 0.45 to 0.5; weight b: T[4] 1.7 to 1.8; weight place: T[1,1,4] 0 to 0.01;"
     "shift = Add(Unsqueeze(Sin(Cast<to=T>(Range(0, Gather(Shape(x), 1), 1))), [1]), place);"
     FIRST_TOKEN("$F(Sub(Sub(MatMul(x, w), Mul(shift, 0.1)), b))"), "F=Asin,Acos,Atanh,Log1p"},
    {H FIRST_TOKEN("MatMul(Reshape(Transpose<perm=[0,2,1]>(h), Shape(h)), u)")},
    {H FIRST_TOKEN("MatMul(Slice(h, [-1], [-99], [1], [-1]), u)")},
    {H FIRST_TOKEN("MatMul(Concat<axis=1>(Slice(h, [1], [99], [1]), h), u)")},
    {H FIRST_TOKEN("Add(h, Slice(MatMul(Tanh(h), u), [-1], [99], [1]))")},
    {H MASK "e = Reshape(MatMul(Tanh(h), Slice(u, [0], [1], [1])), [-1]); loss = " MEAN("Where(Reshape(mask, [-1]), e, $V)"), "P=padded,blank V=0.0,e,Sin(e)"},
    {H MASK "f = Reshape(h, [-1, 4]); e = MatMul(MatMul(f, Transpose(f)), ReduceSum<keepdims=0>(f, [1]));"
     "loss = " MEAN("Where(Reshape(mask, [-1]), e, 0.0)"), "P=padded", INTERACTS},

    // The gradient of each of two weights is the other, which the step overwrites.
    {"input x: T[B,4]; weight a: T[4]; weight b: T[4]; loss = Add(ReduceSum<keepdims=0>(Mul(a, b)), " MEAN("x") ")"},
    // Gradients that are spliced into each other's zeros: pieces that overlap, or are empty.
    {X "y = Concat<axis=2>(Slice(x, [0], [$E], [2]), Sin(Slice(x, [$F], [4], [2])), Cos(Slice(x, [1], [2], [2])))", "E=0,1,3 F=2,4"},

    // Micro-batches: a shift along the examples that no slice of their own axis shows.
    {H "loss = " MEAN("Mul(x, Slice(Pad(h, [1, 0], _, [0]), [0], [-1], [0]))"), INTERACTS},
    {H "f = Reshape(h, [-1, 4]); loss = ReduceSum<keepdims=0>(Mul(Slice(f, [1], [999], [0]), Slice(f, [0], [-1], [0])))", INTERACTS},
    {H "f = Reshape(h, [-1, 4]); loss = " MEAN("Mul(Reshape(x, [-1, 4]), Slice(f, [-1], [-999], [0], [-1]))"), INTERACTS},
    {H "a, b = Split<num_outputs=2>(Tanh(Concat<axis=0>(h, x))); loss = " MEAN("Mul(a, b)")},
};

// `a` is computed again, and also narrowed for a product. `m` is small enough to be kept.
static const char *const extremes[] = {
    "m = ReduceMean(Mul(a, ReduceMax(a, [1])), [0]);",
    "m = ReduceMin(Sub(a, ReduceMean(a, [1])), [0]);",
    "m = Min(ReduceMean(a, [0]), ReduceMean(Cos(Mul(a, 4.0)), [0]));",
};
// clang-format on

START_TEST(passes_change_no_result)
{ model_case_check(&cases[_i]); }
END_TEST

// In 16 bits a second computation rounds in other places, so its results equal no earlier extreme.
START_TEST(an_extreme_keeps_its_gradient_when_recomputed)
{
    subject plain, recomputed;
    ow_arena arena = {0};
    const char *text = ow_arena_format(
        &arena,
        "input x: T[B,4]; weight up: T[4,32]; weight down: T[32,4] -0.2 to 0.2;"
        "a = Tanh(MatMul(Sin(Sin(Sin(Sin(MatMul(x, up))))), MatMul(down, up)));"
        "rest = " MEAN("Sin(MatMul(a, down))") "; %s"
                                               "loss = Add(rest, " MEAN("Sin(MatMul(m, down))") ")",
        extremes[_i]);
    ow_trainer_options options = subject_options();
    options.precision = OW_PRECISION_BF16;
    subject_open(&plain, text, options, 32, 1);
    options.recompute = true;
    subject_open(&recomputed, text, options, 32, 1);
    subject_step(&plain);
    subject_step(&recomputed);
    assert_stepped_alike(&plain, &recomputed, 5e-2);
    subject_close(&plain);
    subject_close(&recomputed);
    ow_arena_release(&arena);
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_loop_test(tests, passes_change_no_result, 0, OW_COUNT(cases));
    tcase_add_loop_test(tests, an_extreme_keeps_its_gradient_when_recomputed, 0,
                        OW_COUNT(extremes));
}
