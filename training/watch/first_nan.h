// Finds where a step's first NaN comes from. The step was skipped, so the weights and the masks are
// as they were: it is run again with each operation on its own, and every result is looked at.
#pragma once

#include "training/run/split.h"

// What it takes to run some rows of a step again, with the same masks and denominators.
typedef struct ow_suspect {
    ow_data data;
    ow_rows rows;
    int64_t parts, examples_before, whole_examples;
    ow_number totals[OW_MAX_TOTALS];
} ow_suspect;

// `rows` are those of all replicas, and follow so many examples of the step.
ow_suspect ow_suspect_of(const ow_split_batch *split, ow_rows rows, int64_t examples_before);

// Adds a copy of a part that is about to be accumulated to those that are pending. Collective.
OW_MUST_USE ow_status ow_keep_suspect(ow_trainer *trainer, const ow_split_batch *split,
                                      ow_error *err);

// Always fails, with what it has found. `otherwise` is what it says if it finds nothing.
OW_MUST_USE ow_status ow_find_first_nan(ow_trainer *trainer, const ow_suspect *suspects,
                                        size_t count, const char *otherwise, ow_error *err);
