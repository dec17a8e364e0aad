// The caller's own rate and scale, fetches, and the search for a first NaN.
#include "tests/support/subject.h"

#include <math.h>
#include <stdlib.h>

#define LAYERS(size)                                                                               \
    "input x: T[" size ",S,4]; input labels: i64[" size ",S] below 4 padded -100;"                 \
    "weight w: T[4,4]; weight v: T[4,4]; h = Tanh(MatMul(x, w)); turned = Transpose(w);"           \
    "size = Shape(x); flat = Reshape(MatMul(h, v), [-1, 4]); next = Add(labels, 1);"               \
    "loss = SoftmaxCrossEntropyLoss<ignore_index=-100>(flat, Reshape(labels, [-1]))"
#define MODEL LAYERS("B")

enum { EXAMPLES = 6, LENGTH = 5 };

static ow_error err;
static subject s, other;

static ow_trainer_options in_fp16(double scale, int64_t interval) {
    ow_trainer_options options = subject_options();
    options.precision = OW_PRECISION_FP16;
    options.loss_scale = scale;
    options.loss_scale_interval = interval;
    return options;
}

START_TEST(the_callers_rate_and_scale_outlast_a_checkpoint)
{
    ow_trainer_options options = in_fp16(8, 2);
    options.schedule = OW_SCHEDULE_LINEAR;
    options.total_steps = 4;
    subject_open(&s, MODEL, options, EXAMPLES, LENGTH);
    subject_open(&other, MODEL, options, EXAMPLES, LENGTH);
    ASSERT_FAILS(ow_trainer_set_learning_rate(s.trainer, NAN, &err), OW_INVALID_ARGUMENT, "rate");
    ASSERT_FAILS(ow_trainer_set_loss_scale(s.trainer, 0, &err), OW_INVALID_ARGUMENT, "scale");
    ASSERT_OK(ow_trainer_set_learning_rate(s.trainer, 0.125, &err));
    ASSERT_OK(ow_trainer_set_loss_scale(s.trainer, 96, &err));
    const float *gradient = NULL, *before = subject_get(&s, "w", OW_VALUE);
    ASSERT_OK(ow_trainer_accumulate(s.trainer, s.batch, s.count, &err));
    ASSERT_FAILS(ow_trainer_set_loss_scale(s.trainer, 2, &err), OW_INVALID_ARGUMENT, "between");
    gradient = subject_get(&s, "w", OW_GRADIENT);
    ASSERT_OK(ow_trainer_apply(s.trainer, &s.info, &err));
    ck_assert_float_eq_tol(subject_get(&s, "w", OW_VALUE)[0], before[0] - gradient[0] / 8, 1e-6);

    void *bytes = NULL;
    size_t size = 0;
    ASSERT_OK(ow_trainer_save_checkpoint_memory(s.trainer, &bytes, &size, &err));
    ASSERT_OK(ow_trainer_load_checkpoint_memory(other.trainer, bytes, size, &err));
    free(bytes);
    subject_step(&s);
    subject_step(&other);
    assert_moved_alike(&s, &other, 0);
    ck_assert(other.info.learning_rate == 0.125 && other.info.loss_scale == 96);
    ASSERT_OK(ow_trainer_set_learning_rate(other.trainer, OW_DEFAULT, &err));
    subject_step(&other);
    ck_assert(other.info.learning_rate == 0.5 && other.info.loss_scale == 192);
    subject_close(&s);
    subject_close(&other);
}
END_TEST

START_TEST(a_dynamic_scale_falls_until_the_gradients_fit)
{
    ow_trainer_options options = in_fp16(0x1p36, 1000);
    options.max_loss_scale = options.loss_scale;
    options.micro_batches = 1 + _i;
    options.debug_nan = true; // An overflow that a lower scale cures is no fault.
    subject_open(&s, MODEL, options, EXAMPLES, LENGTH);
    subject_open(&other, MODEL, subject_options(), EXAMPLES, LENGTH);
    do {
        subject_step(&s);
        ck_assert_double_eq(s.info.loss_scale, ldexp(1, 37 - (int)s.info.step));
        ck_assert(s.info.skipped == !s.info.gradients_finite);
    } while (s.info.skipped);
    ck_assert_int_gt(s.info.step, 10);
    subject_step(&other);
    assert_stepped_alike(&other, &s, 2e-2);
    ck_assert_double_eq_tol(s.info.grad_norm, other.info.grad_norm, 1e-2);
    subject_close(&s);
    subject_close(&other);
}
END_TEST

START_TEST(a_fixed_scale_that_overflows_ends_the_run)
{
    subject_open(&s, MODEL, in_fp16(0x1p24, 0), EXAMPLES, LENGTH);
    for (int step = 1; step < 10; step++) {
        subject_step(&s);
        ck_assert(s.info.skipped && s.info.loss_scale == 0x1p24);
    }
    ASSERT_FAILS(ow_trainer_step(s.trainer, s.batch, s.count, NULL, &err), OW_DIVERGED, "10 steps");
    subject_close(&s);
}
END_TEST

// ---- Fetches

static const char *const fetches[] = {"h", "flat", "next", "x", "w", "turned", NULL};

static void assert_fetched(const ow_tensors *expected) {
    for (const char *const *name = fetches; *name; name++) {
        const ow_tensor *a = ow_tensors_find(expected, *name),
                        *b = ow_trainer_fetched(s.trainer, *name);
        ck_assert_msg(b && a->dtype == b->dtype && a->rank == b->rank &&
                          memcmp(a->shape, b->shape, (size_t)a->rank * sizeof(int64_t)) == 0,
                      "the shape of '%s'", *name);
        for (int64_t i = ow_shape_elements(a->rank, a->shape); i-- > 0;)
            ck_assert_msg(fabs(ow_load_real(a->dtype, a->data, i) -
                               ow_load_real(b->dtype, b->data, i)) < 1e-5,
                          "'%s' at %" PRId64, *name, i);
    }
}

// A step's values are those from before its update, in the rows without a label too.
START_TEST(a_fetch_is_the_same_from_every_call)
{
    ow_trainer_options options = subject_options();
    options.disabled_passes = (const char *[]){"all", NULL};
    subject_open(&other, MODEL, options, EXAMPLES, LENGTH);
    options = subject_options();
    options.micro_batches = _i ? 3 : 1;
    subject_open(&s, _i == 2 ? LAYERS("2") : MODEL, options, EXAMPLES, LENGTH);
    s.batch = other.batch;
    ASSERT_FAILS(ow_trainer_set_fetches(s.trainer, (const char *[]){"g", NULL}, &err),
                 OW_INVALID_MODEL, "'g'");
    ASSERT_OK(ow_trainer_set_fetches(s.trainer, fetches, &err));
    ASSERT_OK(ow_trainer_set_fetches(other.trainer, fetches, &err));
    ck_assert_ptr_null(ow_trainer_fetched(s.trainer, "h"));

    ow_tensors *expected =
        test_model_run(&other.model, other.trainer, OW_RUN_INFERENCE, EXAMPLES, LENGTH);
    ck_assert_mem_eq(ow_tensors_find(expected, "w")->data, s.model.weights.items[0].tensor.data,
                     16 * sizeof(float));
    ASSERT_OK(ow_trainer_evaluate(s.trainer, s.batch, s.count, 2, NULL, &err));
    assert_fetched(expected);
    subject_step(&s);
    assert_fetched(expected);
    subject_step(&other);
    assert_stepped_alike(&other, &s, 1e-4);

    for (int i = 0; i < EXAMPLES * LENGTH; i++)
        ((int64_t *)s.batch[1].data)[i] = -100;
    subject_step(&s);
    ck_assert(s.info.skipped && !ow_trainer_fetched(s.trainer, "h"));
    ow_tensors_destroy(expected);
    subject_close(&s);
    subject_close(&other);
}
END_TEST

// ---- Faults

#define H "input x: T[B,S,4]; weight w: T[4,4]; h = MatMul(x, w);"

static const struct {
    const char *text, *message;
} nans[] = {
    {H "loss = ReduceMean(Tanh(Log(h)))", "makes the first NaN, in its forward pass (Log)"},
    {H "loss = ReduceMean(Sqrt(Mul(Abs(h), Relu(x))))", "in its backward pass"},
    {H "loss = ReduceMean(Exp(Mul(h, 1e4)))", "first infinity, in its forward pass (Exp)"},
    {H "input z: T[B,S,4] special; loss = ReduceMean(Mul(h, z))", "reads a NaN from the batch"},
};

START_TEST(the_first_nan_is_named)
{
    for (int parts = 1; parts <= 2; parts++) {
        ow_trainer_options options = subject_options();
        options.debug_nan = true;
        options.micro_batches = parts;
        subject_open(&s, nans[_i].text, options, EXAMPLES, LENGTH);
        ASSERT_FAILS(ow_trainer_step(s.trainer, s.batch, s.count, &s.info, &err), OW_DIVERGED,
                     nans[_i].message);
        ck_assert(s.info.step == 1 && s.info.skipped && !s.info.gradients_finite);
        ck_assert_mem_eq(subject_get(&s, "w", OW_VALUE), s.model.weights.items[0].tensor.data,
                         16 * sizeof(float));
        subject_close(&s);
    }
}
END_TEST

// Of three parts, only the second has a negative `z`, and the caller has overwritten it since.
START_TEST(the_first_nan_is_named_when_parts_are_applied)
{
    ow_trainer_options options = subject_options();
    options.debug_nan = true;
    subject_open(&s,
                 H "input z: T[B,1,1] 1 to 2; input labels: i64[B,S] below 4; loss = "
                   "SoftmaxCrossEntropyLoss<ignore_index=-100>(Reshape(Mul(h, Sqrt(z)), [-1, 4]), "
                   "Reshape(labels, [-1]))",
                 options, EXAMPLES, LENGTH);
    for (int i = 0; i < 2 * LENGTH; i++) // On its own, the first part would divide by 0.
        ((int64_t *)s.batch[2].data)[i] = -100;
    float *z = (float *)s.batch[1].data;
    for (int step = 0; step < 2; step++) {
        z[3] = step == 0 ? -1 : 1;
        for (int64_t first = 0; first < EXAMPLES && _i; first += 2)
            ASSERT_OK(ow_trainer_announce(s.trainer, subject_part(&s, first, 2), s.count, &err));
        for (int64_t first = 0; first < EXAMPLES; first += 2)
            ASSERT_OK(ow_trainer_accumulate(s.trainer, subject_part(&s, first, 2), s.count, &err));
        z[3] = 1;
        if (step == 0)
            ASSERT_FAILS(ow_trainer_apply(s.trainer, NULL, &err), OW_DIVERGED,
                         "makes the first NaN, in its forward pass (Sqrt)");
    }
    ASSERT_OK(ow_trainer_apply(s.trainer, &s.info, &err));
    ck_assert(s.info.step == 2 && !s.info.skipped);
    subject_close(&s);
}
END_TEST

// In fp16 it may be an overflow, which only lowers the scale.
START_TEST(a_nan_in_the_callers_own_gradient_is_named)
{
    ow_trainer_options options = _i ? in_fp16(256, 100) : subject_options();
    options.debug_nan = true;
    subject_open(&s, MODEL, options, EXAMPLES, LENGTH);
    ow_tensor gradient = {"w", OW_F32, 2, {4, 4}, (float[16]){NAN}};
    ASSERT_OK(ow_trainer_set(s.trainer, OW_GRADIENT, &gradient, &err));
    ck_assert_int_eq(ow_trainer_apply(s.trainer, &s.info, &err), _i ? OW_OK : OW_DIVERGED);
    ck_assert(_i ? s.info.skipped : strstr(err.message, "ow_trainer_set") != NULL);
    subject_close(&s);
}
END_TEST

START_TEST(sizes_that_disagree_are_the_datas_fault)
{
    subject_open(&s, H "input z: T[B,S,4]; loss = ReduceMean(Mul(h, z))", subject_options(),
                 EXAMPLES, LENGTH);
    s.batch[1].shape[_i]--;
    ASSERT_FAILS(ow_trainer_step(s.trainer, s.batch, s.count, NULL, &err), OW_INVALID_DATA,
                 _i ? "'sequence' has the size 4 in 'z', but 5 in 'x'" : "'z' has 5 examples");
    ck_assert(strstr(err.message, "do not broadcast"));
    subject_close(&s);
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_test(tests, the_callers_rate_and_scale_outlast_a_checkpoint);
    tcase_add_loop_test(tests, a_dynamic_scale_falls_until_the_gradients_fit, 0, 2);
    tcase_add_test(tests, a_fixed_scale_that_overflows_ends_the_run);
    tcase_add_loop_test(tests, a_fetch_is_the_same_from_every_call, 0, 3);
    tcase_add_loop_test(tests, the_first_nan_is_named, 0, OW_COUNT(nans));
    tcase_add_loop_test(tests, the_first_nan_is_named_when_parts_are_applied, 0, 2);
    tcase_add_loop_test(tests, a_nan_in_the_callers_own_gradient_is_named, 0, 2);
    tcase_add_loop_test(tests, sizes_that_disagree_are_the_datas_fault, 0, 2);
}
