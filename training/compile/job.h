// What a trainer can be asked to do. Each job is a graph of its own.
#pragma once

#include <stdbool.h>

typedef enum ow_job {
    OW_JOB_INFER,      // The model's outputs, with dropout off.
    OW_JOB_FORWARD,    // The same, with each node in the mode that the file gives it.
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
    OW_REPORT_CROSS_ENTROPY, // Summed over those labels, with no class weight.
    OW_REPORT_LENGTH,
};

// With several ranks, OW_JOB_APPLY gives the squared norm of this rank's gradients before
// OW_UPDATE, and takes that of all from the caller.
enum { OW_OWN_SQUARES_OUTPUT = 1 };
