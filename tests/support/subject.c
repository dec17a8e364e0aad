#include "tests/support/subject.h"

#include <math.h>

ow_trainer_options subject_options(void) {
    ow_trainer_options options = test_options();
    options.optimizer = OW_SGD;
    options.learning_rate = 1;
    return options;
}

void subject_open(subject *s, const char *text, ow_trainer_options options, int64_t batch,
                  int64_t sequence) {
    *s = (subject){.info = OW_STEP_INFO_INIT};
    test_model_parse(text, OW_F32, &s->model);
    s->trainer = test_trainer(test_model_load(&s->model), &options);
    s->batch = test_model_batch(&s->model, batch, sequence);
    s->count = s->model.inputs.count;
}

void subject_close(subject *s) {
    ow_trainer_destroy(s->trainer);
    test_model_release(&s->model);
}

ow_tensor *subject_part(subject *s, int64_t first, int64_t examples) {
    ow_tensor *part = ow_arena_copy(&s->model.arena, s->batch, s->count * sizeof *part);
    for (ow_tensor *t = part; t < part + s->count; t++) {
        if (t->rank == 0 || t->shape[0] != s->batch[0].shape[0])
            continue;
        ow_view view = ow_tensor_view(t);
        t->data = ow_view_at(&view, first * view.strides[0]);
        t->shape[0] = examples;
    }
    return part;
}

void subject_step(subject *s) {
    ow_error err;
    if (ow_trainer_step(s->trainer, s->batch, s->count, &s->info, &err) != OW_OK)
        ck_abort_msg("%s in: %.900s", err.message, s->model.text);
}

ow_memory_info subject_plan(subject *s) {
    ow_error err;
    ow_memory_info info = OW_MEMORY_INFO_INIT;
    ASSERT_OK(ow_trainer_plan(s->trainer, s->batch, s->count, &info, &err));
    return info;
}

float *subject_get(subject *s, const char *weight, ow_weight_part part) {
    ow_error err;
    const ow_weight_info *info = NULL;
    for (size_t i = 0; (info = ow_trainer_weight(s->trainer, i)); i++)
        if (strcmp(info->name, weight) == 0)
            break;
    ck_assert_msg(info, "no weight '%s'", weight);
    size_t count = (size_t)ow_shape_elements(info->rank, info->shape);
    float *values = OW_NEW(&s->model.arena, float, count);
    ASSERT_OK(
        ow_trainer_get(s->trainer, weight, part, OW_F32, values, count * sizeof *values, &err));
    return values;
}

void assert_moved_alike(subject *expected, subject *found, double tolerance) {
    bool has_moved = false;
    for (size_t w = 0; w < expected->model.weights.count; w++) {
        const ow_tensor *weight = &expected->model.weights.items[w].tensor;
        const float *before = weight->data, *a = subject_get(expected, weight->name, OW_VALUE),
                    *b = subject_get(found, weight->name, OW_VALUE);
        int64_t count = ow_shape_elements(weight->rank, weight->shape);
        double largest = 0;
        for (int64_t i = 0; i < count; i++)
            largest = fmax(largest, fabsf(a[i] - before[i]));
        has_moved |= largest > 0;
        for (int64_t i = 0; i < count; i++)
            if (!(fabsf(a[i] - b[i]) <= tolerance * largest + 3e-7))
                ck_abort_msg("'%s' moved by %g at %" PRId64 ", not %g, in: %.1800s", weight->name,
                             b[i] - before[i], i, a[i] - before[i], found->model.text);
    }
    ck_assert_msg(has_moved, "nothing moved in: %.1800s", expected->model.text);
}

void assert_stepped_alike(subject *expected, subject *found, double tolerance) {
    double loss = expected->info.loss;
    ck_assert_double_eq_tol(found->info.loss, loss, tolerance * fmax(1, fabs(loss)));
    assert_moved_alike(expected, found, tolerance);
}
