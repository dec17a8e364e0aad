// Products in which each row chooses its matrix.
#pragma once

#include "core/graph/builder.h"

// Row r of the result is x[r] matrices[groups[r]]. The groups must be known to be in range.
ow_value ow_grouped_matmul(ow_graph *g, ow_value x, ow_value matrices, ow_value groups);

// The same from primitives, on the inputs of such a node. It takes up to twice the arithmetic, and
// two copies of the matrices.
ow_value ow_spell_grouped_matmul(ow_graph *g, const ow_value *inputs);
