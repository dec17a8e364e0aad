// Adds the backward pass to a graph.
#pragma once

#include "core/graph/builder.h"

// A value, and the gradient that is given for it or found for it.
typedef struct ow_gradient {
    ow_value of, is;
} ow_gradient;

// Carries the `seeds` back to each of `wanted`, and adds what reaches it to its `is`, which may
// be NULL. The rules need no batch, and add no guard.
void ow_differentiate(ow_graph *g, const ow_gradient *seeds, size_t seed_count, ow_gradient *wanted,
                      size_t wanted_count);
