// Takes a batch in parts, and on several ranks, so that the results add up to the whole's.
#pragma once

#include "training/run/work.h"

typedef struct ow_split_batch {
    ow_recipe recipe;
    const ow_data *data;                     // NULL for a job that has no batch.
    ow_rows rows;                            // This replica's,
    int64_t parts;                           // in this many parts; none if it is idle.
    int64_t examples, all_parts, most_parts; // Of all replicas together, and of the busiest.
    int64_t examples_before, whole_examples; // The rows may themselves be part of a larger batch.
    ow_number settings[OW_SETTING_COUNT];
    ow_work work; // The latest part's.
    bool has_labels;
    size_t block_bytes;              // The most that a part needs, if the recipe `is_measured`.
    size_t total_bytes;              // Likewise, with the state, on the rank that needs most.
    double report[OW_REPORT_LENGTH]; // Summed over the parts.
    double *tallies;                 // Likewise, with a row for each class. May be NULL.
    int64_t classes;
    ow_tensors *joined; // Gets the rows of every part's outputs. May be NULL.
} ow_split_batch;

// Checks every part, and counts their labels. The settings are those of the trainer's next step.
// It refuses parts whose examples interact, and ends whatever work was begun before. Both are
// collective; see ow_portion_of for `parts`.
OW_MUST_USE ow_status ow_split_begin(ow_trainer *trainer, ow_recipe recipe, const ow_data *data,
                                     ow_rows rows, int64_t parts, ow_split_batch *split,
                                     ow_error *err);
OW_MUST_USE ow_status ow_split_run(ow_trainer *trainer, ow_split_batch *split, ow_error *err);
void ow_fill_settings(const ow_trainer *trainer, ow_number *settings); // All but the totals.

// The steps of one part, whose work is the split's.
OW_MUST_USE ow_status ow_begin_part(ow_trainer *trainer, ow_split_batch *split, int64_t index,
                                    ow_runtime *lane, ow_error *err);
OW_MUST_USE ow_status ow_load_part(ow_trainer *trainer, ow_split_batch *split, int64_t index,
                                   ow_error *err);
OW_MUST_USE ow_status ow_collect_part(ow_trainer *trainer, ow_split_batch *split, int64_t index,
                                      ow_error *err);
