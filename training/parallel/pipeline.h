// Runs a batch through a pipeline, of which this rank is one stage.
#pragma once

#include "training/trainer.h"

// Takes the split's parts through this stage. A failure leaves the ranks out of step, so it ends
// the run for all.
OW_MUST_USE ow_status ow_run_pipeline(ow_trainer *trainer, ow_split_batch *split, ow_error *err);

// Gives every stage the last one's report, tallies and fetches.
OW_MUST_USE ow_status ow_join_stages(ow_trainer *trainer, ow_split_batch *split, ow_error *err);
// As ow_collect_results, but from the work of every stage.
OW_MUST_USE ow_status ow_collect_from_stages(ow_trainer *trainer, const ow_work *work,
                                             ow_tensors *all, ow_error *err);

// How many of the split's parts this rank has under way at once, at most.
int64_t ow_lanes_for(const ow_trainer *trainer, const ow_split_batch *split);

// What the stages do with a job's parts.
ow_schedule_request ow_schedule_for(const ow_setup *setup, const ow_cut *cut, ow_job job,
                                    int64_t parts);

typedef struct ow_output_range {
    size_t first, count;
} ow_output_range;

// The outputs of a stage's graph that this kind of send takes.
ow_output_range ow_outputs_sent(const ow_compiled *compiled, ow_action_kind send);

ow_activity ow_activity_of(ow_action_kind kind);
