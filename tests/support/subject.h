// A trainer of a tiny model with one batch, for tests that reach the same step in two ways.
#pragma once

#include "tests/support/check.h"
#include "tests/support/model_case.h"

// It must not move.
typedef struct subject {
    test_model model;
    ow_trainer *trainer;
    ow_tensor *batch;
    size_t count;
    ow_step_info info; // Of the latest step.
} subject;

// SGD at a rate of 1, so that a step takes just the gradient off each weight.
ow_trainer_options subject_options(void);
void subject_open(subject *s, const char *text, ow_trainer_options options, int64_t batch,
                  int64_t sequence);
void subject_close(subject *s);

// Some examples of the batch.
ow_tensor *subject_part(subject *s, int64_t first, int64_t examples);
void subject_step(subject *s);
ow_memory_info subject_plan(subject *s);
// The subject owns the result.
float *subject_get(subject *s, const char *weight, ow_weight_part part);

// The weights must have moved, and alike, within `tolerance` of each one's largest move.
void assert_moved_alike(subject *expected, subject *found, double tolerance);
// That, and the latest losses.
void assert_stepped_alike(subject *expected, subject *found, double tolerance);
