// The buffers that a step updates, such as batch normalisation's running statistics. They move when
// the weights do: until then, what the parts of a step would add to them is kept apart, as
// OW_BUFFER_CHANGES, and a step that is skipped drops it.
#pragma once

#include "training/compile/forward.h"

// A forward pass makes each buffer `kept` times what it was, plus a term that is an output of the
// graph. That is one sum even where a layer is called several times.
typedef struct ow_buffer_terms {
    size_t first_output, count;
    double *kept; // By slot.
} ow_buffer_terms;

// Adds the terms as outputs, so that the passes keep them. One of the next three must follow.
ow_buffer_terms ow_output_buffer_terms(ow_graph *g, const ow_setup *setup,
                                       const ow_imported *model);
// Finds them again, after the graph has lost some of its outputs.
void ow_find_buffer_terms(const ow_graph *g, ow_buffer_terms *terms);
// Gives the caller each new value, in f32, as "state.NAME".
void ow_report_buffers(ow_graph *g, const ow_setup *setup, ow_buffer_terms terms);
// Replaces each buffer, if the gradients' norm is finite.
void ow_update_buffers(ow_graph *g, const ow_setup *setup, ow_buffer_terms terms, ow_value norm);
// Adds to the changes, as if the earlier parts had made theirs.
void ow_accumulate_buffers(ow_graph *g, const ow_setup *setup, ow_buffer_terms terms);

// Makes the changes, if the gradients' norm is finite, and zeroes them.
void ow_apply_buffer_changes(ow_graph *g, const ow_setup *setup, ow_value norm);

// Rejects a batch from which a statistic cannot be estimated, as PyTorch does.
void ow_require_samples(ow_graph *g, const ow_imported *model);
