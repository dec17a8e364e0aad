// The patterns that PyTorch exports, and near misses that a pass must not take for them.
// model_case.h says how a row is judged.
#include "tests/support/check.h"
#include "tests/support/model_case.h"

#define X "input given: T[B,S,4] -2 to 2; weight gain: T[4] 0.5 to 1.5; x = Sub(given, gain);"

// Two heads of 3 numbers: q, k and v are [B, 2, S, 3], and kt is k transposed.
#define PROJECT(name, width)                                                                       \
    "weight w" name ": T[4," #width "]; " name "0 = Reshape(MatMul(x, w" name                      \
    "), [0, 0, -1, 3]);" name " = Transpose<perm=[0,2,1,3]>(" name "0);"
#define QKV X PROJECT("q", 6) PROJECT("k", 6) PROJECT("v", 6) "kt = Transpose<perm=[0,2,3,1]>(k0);"
#define MERGE(heads) "y = Reshape(Transpose<perm=[0,2,1,3]>(" heads "), [0, 0, -1])"
#define SCORES "Mul(MatMul(q, kt), 0.5)"

// `shown` is a bool [B, 1, S, S], from causality and from padding on the side that the sweep gives.
#define SHOWN                                                                                      \
    "input attention_mask: i64[B,S] 1 to 1 $P 0; at = Range(0, Gather(Shape(x), 1), 1);"           \
    "shown = And(LessOrEqual(at, Unsqueeze(at, [1])), Cast<to=bool>(Unsqueeze(attention_mask, "    \
    "[1, 2])));"
#define GUARDED(p) "Where(IsNaN(" p "), 0.0, " p ")"

#define SQUARES_MEAN "Add(ReduceMean(Pow(x, 2.0), [-1]), 1e-6)"
#define TOKENS                                                                                     \
    "input ids: i64[B,S] below 7; input labels: i64[B,S] below 7 holed -100;"                      \
    "weight table: T[7,4]; weight bias: T[7]; h = Tanh(Gather(table, ids));"
#define LOSS(logits, labels)                                                                       \
    "loss = SoftmaxCrossEntropyLoss<ignore_index=-100>(Reshape(" logits                            \
    ", [-1, 7]), Reshape(" labels ", [-1]))"

// clang-format off
static const model_case cases[] = {
    // Eager attention, with each kind of scale and mask.
    {QKV MERGE("MatMul(Softmax($F(MatMul(q, kt), 0.5)), v)"), "F=Mul,Div", .becomes = "Attention"},
    {QKV SHOWN MERGE("MatMul(Softmax(Add(" SCORES ", Where(shown, 0.0, lowest))), v)"), "P=padded,holed", .becomes = "Attention"},
    {QKV SHOWN MERGE("MatMul(Cast<to=T>(Softmax(Add(Where(shown, 0.0, -inf), Cast<to=T>(Mul(0.5, MatMul(q, kt)))))), v)"), "P=padded", .becomes = "Attention"},
    {QKV SHOWN MERGE("MatMul(Softmax(Where(shown, " SCORES ", $L)), v)"), "P=padded,left L=lowest,-1e9", .becomes = "Attention"},
    {QKV SHOWN MERGE("MatMul(Softmax(Where(Not(shown), $L, " SCORES ")), v)"), "P=padded,left L=lowest,-1e4"},
    {QKV "input m: T[B,S] 0 to 0 padded -1e4;" MERGE("MatMul(Softmax(Add(" SCORES ", Unsqueeze(m, [1, 2]))), v)"), .becomes = "Attention"},
    {QKV "s = MatMul(q, kt); hidden = Trilu(Expand(-inf, Shape<start=2>(s)), 1);" MERGE("MatMul(Softmax(Add(s, hidden)), v)"), .becomes = "Attention"},
    {QKV SHOWN MERGE("MatMul(Dropout(Softmax(Add(" SCORES ", Where(shown, 0.0, lowest))), 0.25, true), v)"), "P=padded", .skips_export = true, .becomes = "Attention"},
    // A trained bias, as T5 has, and a trained scale.
    {QKV "weight b: T[1,2,7,7]; s = MatMul(q, kt);" MERGE("MatMul(Softmax(Add(s, Slice(b, [0, 0], Shape<start=2>(s), [2, 3]))), v)")},
    {QKV "weight heat: T[]; " MERGE("MatMul(Softmax(Mul(MatMul(q, kt), heat)), v)")},
    // scaled_dot_product_attention. Left padding hides whole rows.
    {QKV SHOWN "p = Softmax(Add(MatMul(Mul(q, Sqrt(0.5)), Mul(kt, Sqrt(0.5))), Where(shown, 0.0, -inf)));"
     MERGE("MatMul(" GUARDED("p") ", v)"), "P=padded,left", .becomes = "Attention"},
    {QKV "size = Shape(k); flipped = Transpose<perm=[0,2,1]>(Reshape(k, Concat<axis=0>([-1], Shape<start=2>(k))));"
     "kt3 = Reshape(flipped, Gather(size, [0, 1, 3, 2]));" MERGE("MatMul(Softmax(MatMul(Mul(q, 0.75), Mul(kt3, 0.75))), v)"), .becomes = "Attention"},
    {X PROJECT("q", 12) PROJECT("k", 6) PROJECT("v", 6)
     "kk = Reshape(Expand(Unsqueeze(k, [2]), [1, 1, 2, 1, 1]), Shape(q)); vv = Reshape(Expand(Unsqueeze(v, [2]), [1, 1, 2, 1, 1]), Shape(q));"
     MERGE("MatMul(Softmax(MatMul(q, Transpose<perm=[0,1,3,2]>(kk))), vv)"), .becomes = "Attention"},
    {X PROJECT("q", 6) PROJECT("k", 3) PROJECT("v", 3) MERGE("MatMul(Softmax(MatMul(q, Transpose<perm=[0,1,3,2]>(k))), v)"), .becomes = "Attention"},
    // The operator of opset 23.
    {"opset 23;" QKV "y = Attention<scale=0.5>(q, k, v); same = MatMul(Softmax(" SCORES "), v)", .becomes = "Attention"},
    {"opset 23;" QKV SHOWN "y = Attention(q, k, v, shown); p = Softmax(Where(shown, Div(MatMul(q, kt), Sqrt(3.0)), -inf));"
     "same = MatMul(" GUARDED("p") ", v)", "P=padded", .becomes = "Attention"},
    {"opset 23;" QKV "y = Attention<is_causal=1 scale=1.0>(q, k, v); s = MatMul(q, kt);"
     "same = MatMul(Softmax(Add(s, Trilu(Expand(-inf, Shape<start=2>(s)), 1))), v)", .becomes = "Attention"},
    {"opset 23;" X PROJECT("q", 12) PROJECT("k", 6) PROJECT("v", 6) "input m: T[S,S]; y = Attention(q, k, v, m)", .becomes = "Attention"},
    {"opset 23;" X "y = Attention<q_num_heads=2 kv_num_heads=2>(x, Sin(x), Cos(x))", .becomes = "Attention"},
    // Other ranks and lengths, and near misses.
    {X "y = MatMul(Softmax(MatMul(x, Transpose<perm=[0,2,1]>(x))), x)"},
    {QKV "weight keys: T[1,2,3,6]; weight values: T[1,2,6,5]; y = MatMul(Softmax(MatMul(q, keys)), values)"},
    {QKV MERGE("MatMul(Softmax<axis=2>(" SCORES "), v)")},
    {QKV "s = " SCORES "; p = Softmax(s); y = Add(MatMul(p, v), ReduceSum(Sin($V), [3]))", "V=p,s"},
    {QKV "input m: T[S,S]; y = MatMul(Softmax(Mul(Add(MatMul(q, kt), m), 0.5)), v)"},
    {QKV "y = MatMul(Softmax(Mul(MatMul(q, kt), Reshape([0.5, 2.0], [2, 1, 1]))), v)"},

    {X "y = Mul(Mul(x, Add(Erf(Div(x, 1.4142135)), 1.0)), 0.5)", .becomes = "Gelu"},
    {X "y = Mul(Mul(x, 0.5), Add(Tanh(Mul(Add(x, Mul(Pow(x, 3.0), 0.044715)), 0.7978846)), 1.0))", .becomes = "GeluTanh"},
    {X "y = Mul(Mul(x, Add(Erf(Div(x, $R)), 1.0)), $H)", "R=1.4142135,1.5 H=0.5,0.6"},
    {X "y = Mul(Mul(0.5, x), Add(1.0, Erf(Mul(0.70710677, x))))", .becomes = "Gelu"},
    {X "y = Mul(Mul(x, 0.5), Add(Tanh(Mul(Add(x, Mul(Pow(x, $P), $C)), 0.7978846)), 1.0))", "P=3.0,2.0 C=0.044715,0.045"},
    {X "y = Mul(Mul(Sin(x), Add(Erf(Div(x, 1.4142135)), 1.0)), 0.5)"},
    {X "p = Mul(x, $P); y = Mul(Mul(p, Add(Erf(Div(p, 1.4142135)), 1.0)), 0.5)", "P=gain,x,3.0", .becomes = "Gelu"},
    {X "p = Mul(x, gain); y = Mul(p, Sigmoid(p))", .becomes = "Silu"},
    {X "s = Sigmoid(x); y = Add(Mul(x, s), $V)", "V=x,s"},
    {X "weight w: T[4,6]; weight b: T[6]; weight u: T[6,4]; y = Add(x, MatMul($F(Add(MatMul(x, w), b)), u))", "F=Relu,Gelu,Tanh"},
    {X "weight w: T[4,4]; weight b: T[4]; y = Add(x, Dropout(Add(MatMul(x, Transpose(w)), b), 0.25, true))", .skips_export = true},
    {X "weight w: T[4,12]; a, b, c = Split<axis=2 num_outputs=3>(MatMul(x, w)); y = Mul(Mul(a, Sigmoid(a)), Add(b, c))", .becomes = "Silu"},

    {X "weight s: T[4]; y = Mul(s, Mul(x, Reciprocal(Sqrt(" SQUARES_MEAN "))))", .becomes = "Norm"},
    {X "weight s: T[$W]; y = Mul(Cast<to=T>(Mul(x, Div(1.0, Sqrt(" SQUARES_MEAN ")))), s)", "W=4,1", .becomes = "Norm"},
    {X "y = Mul($V, Div($N, Sqrt(" SQUARES_MEAN ")))", "V=x,Sin(x) N=1.0,2.0"},
    {X "y = Mul(x, Reciprocal(Sqrt(Add(ReduceMean(Pow(x, 2.0), [1]), 0.1))))"},
    {"opset 13;" X "weight s: T[4]; weight b: T[4]; c = Sub(x, ReduceMean<axes=[-1]>(x));"
     "y = Add(Mul(Div(c, Sqrt(Add(ReduceMean<axes=[-1]>(Pow(c, 2.0)), 1e-5))), s), b)", .becomes = "Norm"},
    {X "weight s: T[4]; weight b: T[4]; h = Add(x, Sin(x)); y = Add(h, LayerNormalization(LayerNormalization<epsilon=1e-12>(h, s, b), s, b))"},
    // Rotary positions.
    {X "angle = Mul(Unsqueeze(Cast<to=T>(Range(0, Gather(Shape(x), 1), 1)), [1]), [1.0, 0.1, 1.0, 0.1]);"
     "y = Add(Mul(x, Cos(angle)), Mul(Concat<axis=-1>(Neg(Slice(x, [2], [4], [-1])), Slice(x, [0], [2], [-1])), Sin(angle)))"},

    // A tied head, with the labels as they are, shifted, and with the logits returned too.
    {TOKENS LOSS("MatMul(h, Transpose(table))", "labels")},
    {TOKENS "y = Add(MatMul(h, Transpose(table)), bias);" LOSS("Cast<to=T>(y)", "labels")},
    {TOKENS LOSS("MatMul(h, Transpose(table))", "Slice(Pad(Concat<axis=1>(ids, labels), [0, 0, 0, 1], -100), [1], Add(Shape<start=1>(ids), 1), [1])")},
    {TOKENS "weight head: T[7,4]; logits = Gemm<transB=1>(Reshape(h, [-1, 4]), head, bias);"
     "entropy = SoftmaxCrossEntropyLoss<ignore_index=-100>(logits, Reshape(labels, [-1])); loss = Add(Mul(entropy, 0.5), ReduceMean<keepdims=0>(Sin($V)))", "V=h,logits"},
    {TOKENS "logits = Reshape(MatMul(h, Transpose(table)), [-1, 7]);"
     "loss = Add(SoftmaxCrossEntropyLoss<ignore_index=-100>(logits, Reshape(labels, [-1])), SoftmaxCrossEntropyLoss(logits, Reshape(ids, [-1])))"},
    {TOKENS "logits = Slice(Add(MatMul(h, Transpose(table)), bias), [$A], [$E], [1], [$D]);"
     "loss = SoftmaxCrossEntropyLoss<ignore_index=-100 reduction='sum'>(Transpose<perm=[0,2,1]>(logits), Slice(labels, [$A], [$E], [1], [$D]))", "A=0,1 E=-1,9 D=1,2"},
    // A classifier on the first token.
    {TOKENS "input class: i64[B] below 7; weight head: T[4,7];" LOSS("Add(MatMul(Gather<axis=1>(h, 0), head), bias)", "class")},
    {X "input target: T[B,S,4]; loss = ReduceMean<keepdims=0>(Pow(Sub(x, target), 2.0))"},

    // Fusing must not close a cycle, outgrow a program or overwrite what is still to be read.
    {X "weight w: T[4,4]; a = Tanh(x); y = Mul(a, Sin(MatMul(a, w)))"},
    {X "a = Exp(x); y = Div(a, ReduceSum(Mul(a, a), [1]))"},
    {"weight w: T[4,4]; a = Sin(w); y = Add(Mul(a, Transpose(a)), MatMul(a, a))"},
    {"function One(x, g) { y = Add(Mul(Sin(x), g), Tanh(x)) }; function Four(x, g) { y = One(One(One(One(x, g), g), g), g) };"
     X "y = Four(Four(Four(Four(Four(x, gain), x), gain), x), gain)"},
};
// clang-format on

START_TEST(passes_change_no_result)
{ model_case_check(&cases[_i]); }
END_TEST

void add_tests(TCase *tests) {
    tcase_add_loop_test(tests, passes_change_no_result, 0, OW_COUNT(cases));
}
