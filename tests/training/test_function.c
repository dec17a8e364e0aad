// A model as a function of tensors that the caller keeps.
#include "tests/support/check.h"
#include "tests/support/model_text.h"

#include <math.h>
#include <stdlib.h>

#define INPUTS "input x: T[B,2]; input w: T[2]; input idle: T[2];"

enum { X, W, IDLE, INPUT_COUNT, MOST_ROWS = 4 };

static ow_error err;
static test_model model;
static ow_function *function;
static const ow_tensor *outputs;

static void open_function(const char *text) {
    test_model_parse(text, OW_F32, &model);
    ow_trainer_options options = OW_TRAINER_OPTIONS_INIT;
    options.threads = 1;
    ASSERT_OK(ow_function_create(test_model_load(&model), &options, &function, &err));
}

static void close_function(void) {
    ow_function_destroy(function);
    test_model_release(&model);
}

static ow_status forward(const float *x, int64_t rows, const float *w, const bool *given) {
    const ow_tensor inputs[] = {
        {"x", OW_F32, 2, {rows, 2}, x}, {"w", OW_F32, 1, {2}, w}, {"idle", OW_F32, 1, {2}, w}};
    ow_call call = OW_CALL_INIT;
    call.inputs = inputs;
    call.input_count = INPUT_COUNT;
    call.wanted = (bool[]){true, true, true};
    call.given = given;
    return ow_function_forward(function, &call, &outputs, &err);
}

static float output(int index, int element) {
    return ((const float *)outputs[index].data)[element];
}

START_TEST(each_call_has_its_own_addresses_sizes_and_gradients)
{
    open_function(INPUTS "y = Mul(x, w); loss = ReduceSum<keepdims=0>(Mul(y, y))");
    const float x[] = {1, 2, 3, 4, 5, 6, 7, 8}, w[] = {2, 3, 5, 7, 11}, dy[] = {1, 1, 1, 1, 1, 1};
    float dx[MOST_ROWS][2 * MOST_ROWS], dw[MOST_ROWS][2], unused[2];
    for (int call = 0; call < MOST_ROWS; call++) {
        bool is_by_y = call == MOST_ROWS - 1;
        int rows = 2 + call / 2;
        ASSERT_OK(forward(x, rows, w + call, (bool[]){is_by_y, !is_by_y}));
        ck_assert_float_eq(output(0, 3), x[3] * w[call + 1]);
        ck_assert_ptr_null(outputs[2].name);
        void *wanted[] = {dx[call], dw[call], unused};
        ASSERT_OK(ow_function_backward(function, (const void *[]){dy, dy}, wanted, &err));
        float expected = 0;
        for (int row = 0; row < rows; row++) {
            float own = x[row + row], slope = is_by_y ? 1 : 2 * own * w[call];
            ck_assert_float_eq(dx[call][row + row], slope * w[call]);
            expected += slope * own;
        }
        ck_assert_float_eq(dw[call][0], expected);
        ck_assert(wanted[X] && wanted[W] && !wanted[IDLE]);
    }
    close_function();
}
END_TEST

// The gradient of the scores takes over their memory, which the forward pass has written.
START_TEST(a_gradient_needs_no_place_before_the_backward_pass)
{
    open_function(INPUTS "loss = SoftmaxCrossEntropyLoss(Add(x, w), [0,1])");
    const float zeros[4] = {0}, one = 1;
    float dx[4], dw[2], unused[2];
    ASSERT_OK(forward(zeros, 2, zeros, (bool[]){true}));
    ck_assert_float_eq_tol(output(0, 0), logf(2), 1e-6);
    ASSERT_OK(
        ow_function_backward(function, (const void *[]){&one}, (void *[]){dx, dw, unused}, &err));
    ck_assert_float_eq_tol(dx[0], -0.25, 1e-6);
    ck_assert_float_eq_tol(dx[1], 0.25, 1e-6);
    close_function();
}
END_TEST

START_TEST(a_backward_pass_must_keep_to_its_call)
{
    open_function(INPUTS "y = Mul(x, w)");
    float numbers[2] = {1, 2}, dx[2], dw[2];
    void *wanted[] = {dx, dw, dw};
    const void *given[] = {numbers};
    ASSERT_FAILS(ow_function_backward(function, given, wanted, &err), OW_INVALID_ARGUMENT, "needs");
    ASSERT_OK(forward(numbers, 1, numbers, (bool[]){true}));
    ASSERT_FAILS(ow_function_backward(function, NULL, wanted, &err), OW_INVALID_ARGUMENT, "'y'");
    ASSERT_FAILS(ow_function_backward(function, given, NULL, &err), OW_INVALID_ARGUMENT, "'x'");
    ASSERT_OK(ow_function_backward(function, given, wanted, &err));
    ASSERT_FAILS(ow_function_backward(function, given, wanted, &err), OW_INVALID_ARGUMENT, "needs");
    close_function();
}
END_TEST

START_TEST(calls_overlap_while_their_activations_are_swapped_out)
{
    open_function(INPUTS "loss = ReduceSum<keepdims=0>(Exp(Mul(x, w)))");
    const float x[] = {1, 2, 3, 4, 5, 6}, w[] = {0.1F, 0.2F, 0.3F, 0.4F}, one = 1;
    ow_activations *held[3];
    bool is_halfway = true;
    for (int call = 0; call < 3; call++) {
        ASSERT_OK(ow_activations_create(&held[call], &err));
        ASSERT_OK(forward(x, 2 + call % 2, w + call, (bool[]){true}));
        ASSERT_OK(ow_function_swap(function, held[call], &is_halfway, &err));
        ck_assert(!is_halfway);
    }
    for (int call = 0; call < 3; call++) {
        float dx[6], dw[2], unused[2];
        ASSERT_OK(ow_function_swap(function, held[call], &is_halfway, &err));
        ck_assert(is_halfway);
        ASSERT_OK(ow_function_backward(function, (const void *[]){&one}, (void *[]){dx, dw, unused},
                                       &err));
        ck_assert_float_eq_tol(dx[2], w[call] * expf(x[2] * w[call]), 1e-5);
        ow_activations_destroy(held[call]);
    }
    close_function();
}
END_TEST

START_TEST(a_call_ends_when_it_is_cleared_or_its_plan_is_dropped)
{
    open_function(INPUTS "y = Mul(x, w)");
    enum { MANY_ROWS = 40 };
    const float x[2 * MANY_ROWS] = {0};
    ow_activations *held = NULL;
    ASSERT_OK(ow_activations_create(&held, &err));
    for (int is_cleared = 0; is_cleared < 2; is_cleared++) {
        bool is_halfway = true;
        ASSERT_OK(forward(x, 2, x, (bool[]){true}));
        ASSERT_OK(ow_function_swap(function, held, NULL, &err));
        for (int rows = 3; rows <= MANY_ROWS && !is_cleared; rows++)
            ASSERT_OK(forward(x, rows, x, (bool[]){true}));
        if (is_cleared)
            ow_activations_clear(held);
        ASSERT_OK(ow_function_swap(function, held, &is_halfway, &err));
        ck_assert(!is_halfway);
    }
    ASSERT_FAILS(ow_function_swap(function, NULL, NULL, &err), OW_INVALID_ARGUMENT, "NULL");
    ow_activations_destroy(held);
    close_function();
}
END_TEST

// The result of Tanh is both an output and what its gradient is made of. The sum is only an output.
START_TEST(a_large_call_keeps_what_its_backward_pass_reads)
{
    open_function(INPUTS "y = Tanh(Mul(x, w)); z = Add(x, w)");
    const size_t count = 8 << 20;
    float *x = malloc(count * sizeof *x), *dx = malloc(count * sizeof *dx), dw[2], unused[2];
    ck_assert(x && dx);
    for (size_t i = 0; i < count; i++)
        x[i] = 1;
    ow_activations *held = NULL;
    ASSERT_OK(ow_activations_create(&held, &err));
    ASSERT_OK(forward(x, (int64_t)count / 2, x, (bool[]){true, false}));
    ASSERT_OK(ow_function_swap(function, held, NULL, &err));
    ASSERT_OK(ow_function_swap(function, held, NULL, &err));
    ASSERT_OK(ow_function_backward(function, (const void *[]){x, NULL}, (void *[]){dx, dw, unused},
                                   &err));
    for (size_t i = 0; i < count; i += count / 1024 - 1)
        ck_assert_float_eq_tol(dx[i], 1 - tanhf(1) * tanhf(1), 1e-5);
    ow_activations_destroy(held);
    free(x);
    free(dx);
    close_function();
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_test(tests, calls_overlap_while_their_activations_are_swapped_out);
    tcase_add_test(tests, a_call_ends_when_it_is_cleared_or_its_plan_is_dropped);
    tcase_add_test(tests, a_large_call_keeps_what_its_backward_pass_reads);
    tcase_add_test(tests, each_call_has_its_own_addresses_sizes_and_gradients);
    tcase_add_test(tests, a_gradient_needs_no_place_before_the_backward_pass);
    tcase_add_test(tests, a_backward_pass_must_keep_to_its_call);
}
