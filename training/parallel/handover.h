// Readies the graph of an accumulation for replicas, which take its gradients while it runs.
#pragma once

#include "core/graph/builder.h"
#include "training/setup/state.h"

// For ZeRO 2. A gradient that others own is no longer added to a sum, but left in the block for
// them.
void ow_pass_gradients_on(ow_graph *g, const ow_setup *setup);

// After the last rewrite; none goes before phase `first`. Gives, by slot, one more than the number
// of the output that is left in the block, or 0.
const size_t *ow_mark_buckets(ow_graph *g, const ow_setup *setup, ow_phase first);
