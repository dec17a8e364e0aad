// Builds the graph for a job: the forward pass, and whatever of the rest the job has.
#pragma once

#include "training/compile/buffers.h"
#include "training/compile/job.h"
#include "training/compile/shares.h"
#include "training/parallel/stage.h"

typedef struct ow_compiled {
    ow_recipe recipe;
    ow_executable *executable;
    const bool *updated; // By slot, for OW_JOB_APPLY.

    size_t first_fetch;         // Among the graph's outputs.
    const bool *fetch_has_rows; // Whether its first axis runs over the examples.
    bool outputs_have_rows;     // The same for all of the model's, in a job with no loss.

    ow_dim examples;           // The size of the batch's first axis.
    const char *interaction;   // A node that makes a batch in parts differ from the whole, or NULL.
    int64_t surveyed_examples; // The most that ow_survey_whole_batch has looked at.

    ow_share share;       // Of its loss. Its value and node are gone.
    bool predicts_tokens; // Whether its loss is one cross-entropy with many labels an example.
    bool has_tallies;     // As its last output. See scores.h.

    ow_phase sums_phase; // The last that adds to gradients: OW_BACKWARD or OW_WEIGHT_GRADIENTS.
    const size_t *passing_outputs; // From ow_mark_buckets.
    ow_borders borders;            // Of a pipeline's stage.
    ow_buffer_terms buffers;       // Only while it is being compiled.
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
} ow_compile_request;

OW_MUST_USE ow_status ow_compile(const ow_compile_request *request, ow_compiled *out,
                                 ow_error *err);

// A part may be too small to show that examples interact, as when the model takes the first four of
// them, and a fixed batch size hides it. So this looks at the forward pass on the shapes of a whole
// batch of `examples`, and sets the `interaction` of what was compiled for the part.
OW_MUST_USE ow_status ow_survey_whole_batch(const ow_compile_request *part, int64_t examples,
                                            ow_compiled *compiled, ow_error *err);
