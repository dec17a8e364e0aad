// Builds the graph for each thing that a trainer can be asked to do.
#pragma once

#include "gradients/backward.h"
#include "training/compile/buffers.h"
#include "training/compile/shares.h"
#include "training/parallel/stage.h"

typedef enum ow_job {
    OW_JOB_INFER,      // The model's outputs, with dropout off.
    OW_JOB_FORWARD,    // The same in training mode.
    OW_JOB_EVALUATE,   // A report.
    OW_JOB_GRADIENTS,  // A report, then the gradients.
    OW_JOB_STEP,       // A report, and the update.
    OW_JOB_ACCUMULATE, // A report, and the gradients added to their sums.
    OW_JOB_APPLY,    // A report, and the update from those sums, which it zeroes. It has no batch.
    OW_JOB_HALVES,   // The model's outputs, and later a backward pass from the caller's gradients.
    OW_JOB_DIAGNOSE, // A report, from a backward pass in which no operations are fused.
} ow_job;

static inline bool ow_has_loss(ow_job job) {
    return job != OW_JOB_INFER && job != OW_JOB_FORWARD && job != OW_JOB_HALVES &&
           job != OW_JOB_APPLY;
}

static inline bool ow_has_report(ow_job job) {
    return ow_has_loss(job) || job == OW_JOB_APPLY;
}

static inline bool ow_has_gradients(ow_job job) {
    return job != OW_JOB_INFER && job != OW_JOB_FORWARD && job != OW_JOB_EVALUATE &&
           job != OW_JOB_APPLY;
}

static inline bool ow_accumulates(ow_job job) {
    return job == OW_JOB_ACCUMULATE || job == OW_JOB_HALVES;
}

typedef struct ow_recipe {
    ow_job job;
    bool recomputes;
    bool is_measured; // Whether to plan its memory as soon as it begins. It changes no graph.
} ow_recipe;

// A report is a graph's first output for the caller: f64 numbers, so that one transfer brings all.
enum {
    OW_REPORT_LOSS,
    OW_REPORT_NORM,
    OW_REPORT_CORRECT,
    OW_REPORT_LABELS,
    OW_REPORT_LENGTH,
};

// With several ranks, OW_JOB_APPLY gives the squared norm of this rank's gradients before
// OW_UPDATE, and takes that of all from the caller.
enum { OW_OWN_SQUARES_OUTPUT = 1 };

typedef struct ow_compiled {
    ow_recipe recipe;
    ow_executable *executable;
    const bool *updated;        // By slot, for OW_JOB_APPLY.
    size_t first_fetch;         // Among the graph's outputs.
    const bool *fetch_has_rows; // Whether its first axis runs over the examples.
    bool outputs_have_rows;     // The same for all of the model's, in a job with no loss.
    ow_phase
        sums_phase; // The last that has to do with gradients: OW_BACKWARD or OW_WEIGHT_GRADIENTS.
    const size_t *passing_outputs; // From ow_mark_buckets.
    ow_share share;                // Without its value, which is gone.
    bool predicts_tokens;    // Whether its loss is one cross-entropy with many labels an example.
    bool has_tallies;        // As its last output. See scores.h.
    ow_buffer_terms buffers; // Only while it is being compiled.
    ow_borders borders;      // Of a pipeline's stage.
} ow_compiled;

typedef struct ow_compile_request {
    const ow_setup *setup;
    ow_recipe recipe;
    const ow_batch *batch;
    const ow_tensor *fetches; // Their names.
    size_t fetch_count;
    // By slot. Jobs with a backward pass set it for those that get a gradient, and OW_JOB_APPLY
    // updates only those.
    bool *reached;
    const ow_logger *logger; // May be NULL.
} ow_compile_request;

OW_MUST_USE ow_status ow_compile(const ow_compile_request *request, ow_compiled *out,
                                 ow_error *err);

// Adds the backward pass from the seeds, and gives the gradients by slot and then by the setup's
// `gradient_inputs`, or NULL after a failure. Each starts from its running sum if `accumulates`.
ow_value *ow_build_gradients(ow_graph *g, const ow_setup *setup, const ow_gradient *seeds,
                             size_t seed_count, bool accumulates);
// Gives them to the caller, in f32, as "grad.NAME".
void ow_output_gradients(ow_graph *g, const ow_setup *setup, const ow_value *gradients);
