// Builds the graph for each thing that a trainer can be asked to do.
#pragma once

#include "training/shares.h"

typedef enum ow_job {
    OW_JOB_INFER,      // The model's outputs, with dropout off.
    OW_JOB_FORWARD,    // The same in training mode.
    OW_JOB_EVALUATE,   // A report.
    OW_JOB_GRADIENTS,  // A report, then the gradients.
    OW_JOB_STEP,       // A report, and the update.
    OW_JOB_ACCUMULATE, // A report, and the gradients added to their sums.
    OW_JOB_APPLY, // A report, and the update from those sums, which it zeroes. It has no batch.
} ow_job;

// A report is a graph's first output for the caller: f64 numbers, so that one transfer brings all.
enum {
    OW_REPORT_LOSS,
    OW_REPORT_NORM,
    OW_REPORT_CORRECT,
    OW_REPORT_LABELS,
    OW_REPORT_LENGTH,
};

typedef struct ow_compiled {
    ow_job job;
    ow_executable *executable;
    ow_share share;       // Without its value, which is gone.
    bool predicts_tokens; // Whether its loss is one cross-entropy with many labels an example.
    bool has_tallies;     // As its last output. See scores.h.
} ow_compiled;

// `reached` has a flag for each slot. Jobs with a backward pass set it for those that get a
// gradient, and OW_JOB_APPLY updates only those. The logger may be NULL.
OW_MUST_USE ow_status ow_compile(const ow_setup *setup, ow_job job, const ow_batch *batch,
                                 bool *reached, const ow_logger *logger, ow_compiled *out,
                                 ow_error *err);

// Adds the backward pass from `loss`, whose gradient is `seed`, and gives the gradients by slot, or
// NULL after a failure. Each starts from its running sum if `accumulates`.
ow_value *ow_build_gradients(ow_graph *g, const ow_setup *setup, ow_value loss, ow_value seed,
                             bool accumulates);
// Gives them to the caller, in f32, as "grad.NAME".
void ow_output_gradients(ow_graph *g, const ow_setup *setup, const ow_value *gradients);
