// A tiny classifier with dropout, and a run of it that a test can stop, resume and compare.
#pragma once

#include "tests/support/folder.h"
#include "tests/support/model_case.h"

#include <stdio.h>
#include <stdlib.h>

enum { EXAMPLES = 10, MOST_STEPS = 64 };

#define WEIGHTS "weight w: T[4,6]; weight v: T[6,2];"
#define CLASSIFIER                                                                                 \
    "input x: T[B,4]; input labels: i64[B] below 2;"                                               \
    "loss = SoftmaxCrossEntropyLoss(MatMul(Dropout(Tanh(MatMul(x, w)), 0.25, true), v), labels)"

typedef struct small_run {
    test_model model;
    ow_trainer *trainer;
    ow_tensor *data;
    ow_fit_options fit;
    int64_t stop_after; // A step, or 0.
    int steps;
    ow_step_info infos[MOST_STEPS];
    char said[4096];
} small_run;

static inline void hear(void *context, ow_log_level level, const char *message) {
    small_run *run = context;
    size_t length = strlen(run->said);
    snprintf(run->said + length, sizeof run->said - length, "%d %s\n", level, message);
}

static inline bool note_step(void *context, const ow_step_info *info, int64_t total_steps) {
    small_run *run = context;
    ck_assert(run->steps < MOST_STEPS && info->step <= total_steps);
    run->infos[run->steps++] = *info;
    return info->step != run->stop_after;
}

// Three steps make an epoch, whose last batch is short.
static inline void run_open(small_run *run, const char *text, ow_trainer_options options) {
    *run = (small_run){.fit = OW_FIT_OPTIONS_INIT};
    test_model_parse(text, OW_F32, &run->model);
    options.log = hear;
    options.log_context = run;
    run->trainer = test_trainer(test_model_load(&run->model), &options);
    run->data = test_model_batch(&run->model, EXAMPLES, 1);
    run->fit.batch_size = 4;
    run->fit.epochs = 3;
    run->fit.on_step = note_step;
    run->fit.context = run;
}

static inline void run_open_resuming(small_run *run, const char *text, ow_trainer_options options) {
    run_open(run, text, options);
    run->fit.checkpoint_folder = "saved";
    run->fit.resume = true;
}

static inline ow_status run_fit(small_run *run, ow_error *err) {
    return ow_trainer_fit(run->trainer, run->data, run->model.inputs.count, &run->fit, err);
}

static inline void run_close(small_run *run) {
    ow_trainer_destroy(run->trainer);
    test_model_release(&run->model);
}

// All that a trainer would save.
typedef struct snapshot {
    void *bytes;
    size_t size;
} snapshot;

static inline snapshot snapshot_of(ow_trainer *trainer) {
    ow_error err;
    snapshot taken;
    ASSERT_OK(ow_trainer_save_checkpoint_memory(trainer, &taken.bytes, &taken.size, &err));
    return taken;
}

// Frees the snapshot.
static inline void assert_state_is(ow_trainer *trainer, snapshot expected) {
    snapshot found = snapshot_of(trainer);
    ck_assert_uint_eq(found.size, expected.size);
    ck_assert(memcmp(found.bytes, expected.bytes, found.size) == 0);
    free(found.bytes);
    free(expected.bytes);
}

#define ASSERT_SAID(run, part) ck_assert_msg(strstr((run).said, part), "it said: %s", (run).said)
