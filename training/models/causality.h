// Tells a causal model from one whose tokens see each other, from its graph and without its
// weights.
#pragma once

#include "core/graph/builder.h"

// Whether in `features`, as [examples, tokens, width], a token sees those before it and none after
// it. The graph has no batch.
bool ow_is_causal(ow_graph *g, ow_value features);
