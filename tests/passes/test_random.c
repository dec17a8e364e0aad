// Seeded random graphs, in which fusions, views and the reuse of memory meet in ways that nobody
// thought of. ONWARD_TEST_GRAPHS says how many.
#include "tests/support/check.h"
#include "tests/support/model_case.h"
#include "tests/support/text.h"

#include <stdlib.h>

enum { USUAL_GRAPHS = 60, LAYERS = 9 };

// Each takes earlier values $A and $B of the shape [B, S, 4], gives another, and is smooth.
static const char *const layers[] = {
    "Add($A, $B)",
    "Mul($A, Tanh($B))",
    "Div($A, Add(Mul($B, $B), 1.0))",
    "Sub(Sin($A), row)",
    "Mul($A, Sigmoid($A))",
    "Gelu($A)",
    "Where(flag, $A, $B)",
    "Dropout($A, 0.25, true)",
    "MatMul($A, matrix)",
    "Add(MatMul($A, Transpose(matrix)), $B)",
    "Reshape(Gemm<transB=1>(Reshape($A, [-1, 4]), matrix, row), Shape($B))",
    "Softmax<axis=1>($A)",
    "Softmax($A)",
    "LayerNormalization<epsilon=0.25>($A, row, row)",
    "Mul(row, Mul($A, Reciprocal(Sqrt(Add(ReduceMean(Pow($A, 2.0), [-1]), 0.25)))))",
    "MatMul(Softmax(Mul(MatMul($A, Transpose<perm=[0,2,1]>($B)), 0.25)), $B)",
    "Sub($A, ReduceMean($B, [1]))",
    "Mul($A, Cos(ReduceSum($B, [0, 2])))",
    "Expand(Slice($A, [-1], [99], [1]), Shape($B))",
    "Sin(CumSum($A, 1))",
    "Slice($A, [-1], [-99], [1], [-1])",
    "Concat<axis=2>(Slice($A, [1], [4], [2]), Slice($B, [0], [1], [2]))",
    "Slice(Pad($A, [0, 1, 0, 0, 0, 0]), [0], [-1], [1])",
    "Reshape(Transpose<perm=[2,0,1]>($A), Shape($B))",
    "Transpose<perm=[1,0,2]>(Tanh(Transpose<perm=[1,0,2]>($A)))",
    "Gather<axis=2>($A, [3, 0, 0, 2])",
    "Add($A, Gather(matrix, ids))",
};

START_TEST(passes_change_no_result)
{
    ow_arena arena = {0};
    test_random random = {(uint64_t)_i * 1000003};
    const char *text = "input x: T[B,S,4]; input ids: i64[B,S] below 4; input flag: bool[B,S,1];"
                       "weight row: T[4]; weight matrix: T[4,4]; v0 = Mul(x, row)";
    for (int i = 1; i <= LAYERS; i++) {
        int a = i - 1 - (i > 1 && random_integer(&random, 0, 3) == 0);
        const char *operands =
            ow_arena_format(&arena, "A=v%d B=v%d", a, (int)random_integer(&random, 0, i - 1));
        text = ow_arena_format(&arena, "%s; v%d = %s", text, i,
                               sweep_apply(&arena, RANDOM_ITEM(&random, layers), operands, 0));
    }
    text = ow_arena_format(&arena, "%s; y = Add(v%d, v%d)", text, LAYERS - 1, LAYERS);
    model_case_check(&(model_case){text, .skips_export = strstr(text, "Dropout")});
    ow_arena_release(&arena);
}
END_TEST

void add_tests(TCase *tests) {
    const char *wanted = getenv("ONWARD_TEST_GRAPHS");
    tcase_add_loop_test(tests, passes_change_no_result, 0,
                        wanted ? (int)strtol(wanted, NULL, 10) : USUAL_GRAPHS);
}
