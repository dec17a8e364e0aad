// How much device memory a job takes, and how to take a batch so that it fits.
#pragma once

#include "training/run/split.h"

// Begins a step or an accumulation in the parts that the options ask for, or that its memory needs.
// A step in several parts becomes an accumulation.
OW_MUST_USE ow_status ow_split_for_training(ow_trainer *trainer, ow_job job, const ow_data *data,
                                            ow_rows rows, ow_split_batch *split, ow_error *err);
// As ow_split_begin, for a job that moves no weight. Under a limit it takes more parts where they
// give the same result, or else recomputes, or else refuses.
OW_MUST_USE ow_status ow_split_to_fit(ow_trainer *trainer, ow_recipe recipe, const ow_data *data,
                                      ow_rows rows, int64_t parts, ow_split_batch *split,
                                      ow_error *err);
// Begins an evaluation of all the data, `batch_size` examples at a time or, for 0, all at once. It
// takes fewer if its memory needs that.
OW_MUST_USE ow_status ow_split_for_evaluation(ow_trainer *trainer, const ow_data *data,
                                              int64_t batch_size, ow_split_batch *split,
                                              ow_error *err);

void ow_drop_gradient_sums(ow_trainer *trainer); // They are zero when next needed.
