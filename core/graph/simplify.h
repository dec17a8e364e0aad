// What ow_build tries before it adds a node. Each returns an equal value, or NULL.
#pragma once

#include "core/graph/builder.h"

// A node with one output that has not been added yet.
typedef struct ow_proposal {
    ow_op op;
    ow_attrs attrs;
    const ow_value *inputs;
    int input_count;
    ow_type type;
} ow_proposal;

// Algebra that never adds work: it cancels and merges views, and drops what changes nothing.
ow_value ow_simplify(ow_graph *g, const ow_proposal *proposal);
// Computes small results from constants, and integer results from dimensions.
ow_value ow_fold(ow_graph *g, const ow_proposal *proposal);
