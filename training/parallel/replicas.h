// Replicas share out a batch, add up their gradients, and update the weights together.
#pragma once

#include "training/trainer.h"

// ---- A batch

// What one replica takes of it. One that is left idle has no part.
typedef struct ow_portion {
    ow_rows rows;
    int64_t parts;
} ow_portion;

// An accumulation has `parts` for each replica. An evaluation and a forward half have them in all.
// Any other job is run whole by every replica. No portion is larger than replica 0's.
ow_portion ow_portion_of(const ow_setup *setup, ow_job job, ow_rows rows, int64_t parts,
                         int replica);

ow_rows ow_very_first_part(const ow_setup *setup, ow_job job, ow_rows rows, int64_t parts);

static inline bool ow_is_shared_job(const ow_setup *setup, ow_job job) {
    return setup->replica_count > 1 && (ow_accumulates(job) || job == OW_JOB_EVALUATE);
}

// The functions that take a `status` are collective, and go on from this rank's share of the work,
// which ended with it. If any rank has failed, all do.

// After ow_split_begin has counted this replica's totals.
OW_MUST_USE ow_status ow_join_totals(ow_trainer *trainer, ow_split_batch *split, ow_status status,
                                     ow_error *err);
// After its parts have run: gives every replica the whole batch's report, tallies and fetches.
OW_MUST_USE ow_status ow_join_results(ow_trainer *trainer, ow_split_batch *split, ow_status status,
                                      ow_error *err);

// Puts the replicas' host tensors one after another if they have rows, and otherwise takes the
// last. An idle replica's is absent. The caller frees `joined->data`, also after a failure.
OW_MUST_USE ow_status ow_join_tensor(ow_group *replicas, const ow_view *own, bool has_rows,
                                     ow_view *joined, ow_error *err);

// ---- Gradients
//
// Until an update, the whole gradient is the sum of what all ranks hold. In a round, replicas
// exchange every bucket once: at ZeRO 2 there is one for each part, and otherwise one a step.

// Before the parts of an accumulation run, where replica 0 has this many.
void ow_expect_rounds(ow_trainer *trainer, int64_t parts, bool ends_step);

// Runs a part's work from phase `first` to its end, and starts each bucket's transfer once its
// gradients are final. `first` is at most the graph's `sums_phase`. Each part of an
// accumulation goes through here once, in order.
OW_MUST_USE ow_status ow_run_to_sums(ow_trainer *trainer, ow_work *work, ow_phase first,
                                     bool is_last_part, ow_error *err);

// Takes part in the rounds that this replica had no work for, and waits for all of them.
OW_MUST_USE ow_status ow_finish_rounds(ow_trainer *trainer, ow_status status, ow_error *err);

// Each owner sends the others its new weights.
OW_MUST_USE ow_status ow_spread_weights(ow_trainer *trainer, ow_error *err);

// ---- The update

// Makes `reached` the same on every rank. Collective.
OW_MUST_USE ow_status ow_join_reached(ow_trainer *trainer, ow_error *err);
// Runs a split of OW_JOB_APPLY. Collective.
OW_MUST_USE ow_status ow_update_together(ow_trainer *trainer, ow_split_batch *split, ow_error *err);
