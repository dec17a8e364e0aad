// What the tests of named weights share: trainers of the draft model, and their weights as floats.
#pragma once

#include "tests/onnx/fixture.h"

#include <math.h>

enum { MOST_ELEMENTS = 256 };

typedef struct floats {
    size_t count;
    float at[MOST_ELEMENTS];
} floats;

static OW_LIST(ow_trainer *) trainers;
static char heard[4096]; // The log of them all.

static inline void hear(void *context, ow_log_level level, const char *message) {
    (void)context, (void)level;
    snprintf(heard + strlen(heard), sizeof heard - strlen(heard), "%s\n", message);
}

#define ASSERT_HEARD(part) ck_assert_msg(strstr(heard, part), "no '%s' in: %s", part, heard)

static inline ow_trainer_options plain_options(void) {
    ow_trainer_options options = OW_TRAINER_OPTIONS_INIT;
    options.device = "cpu";
    options.threads = 1;
    options.learning_rate = 0.05;
    options.log = hear;
    return options;
}

static inline ow_status try_trainer(ow_trainer_options options) {
    ck_assert(OW_PUSH(&draft.arena, &trainers, NULL));
    return ow_trainer_create(test_model_load(&draft), &options, &trainers.items[trainers.count - 1],
                             &err);
}

static inline ow_trainer *new_trainer(ow_trainer_options options) {
    ASSERT_OK(try_trainer(options));
    return trainers.items[trainers.count - 1];
}

// Returns the loss before the last of them.
static inline double take_steps(ow_trainer *trainer, int count) {
    ow_step_info info = OW_STEP_INFO_INIT;
    while (count-- > 0)
        ASSERT_OK(ow_trainer_step(trainer, test_model_batch(&draft, 4, 3), draft.inputs.count,
                                  &info, &err));
    return info.loss;
}

static inline double loss_of(ow_trainer *trainer) {
    ow_eval_info info = OW_EVAL_INFO_INIT;
    ASSERT_OK(ow_trainer_evaluate(trainer, test_model_batch(&draft, 4, 3), draft.inputs.count, 0,
                                  &info, &err));
    return info.loss;
}

// With '!' after one that is frozen, '#' after a buffer, and '=' and the name that it is tied to.
static inline const char *names_of(const ow_trainer *trainer) {
    const char *names = "";
    const ow_weight_info *info = NULL;
    for (size_t i = 0; (info = ow_trainer_weight(trainer, i)); i++)
        names = ow_arena_format(&draft.arena, "%s%s%s%s%s%s", names, i ? " " : "", info->name,
                                (const char *[]){"", "!", "#"}[info->kind],
                                info->tied_to ? "=" : "", info->tied_to ? info->tied_to : "");
    return names;
}

static inline floats get(ow_trainer *trainer, const char *name, ow_weight_part part) {
    const ow_weight_info *info = NULL;
    for (size_t i = 0; (info = ow_trainer_weight(trainer, i)) && strcmp(info->name, name) != 0;)
        i++;
    ck_assert_msg(info, "there is no '%s'", name);
    floats result = {(size_t)ow_shape_elements(info->rank, info->shape)};
    ck_assert_uint_le(result.count, MOST_ELEMENTS);
    ASSERT_OK(
        ow_trainer_get(trainer, name, part, OW_F32, result.at, result.count * sizeof(float), &err));
    return result;
}

static inline bool are_equal(floats a, floats b) {
    return a.count == b.count && memcmp((void *)a.at, (void *)b.at, a.count * sizeof(float)) == 0;
}

static inline void release_trainers(void) {
    for (size_t i = 0; i < trainers.count; i++)
        ow_trainer_destroy(trainers.items[i]);
    memset(&trainers, 0, sizeof trainers);
    heard[0] = '\0';
    release_models();
}

static inline void use_trainers(TCase *tests) {
    use_scratch_folders(tests);
    tcase_add_checked_fixture(tests, NULL, release_trainers);
}
