// Kernels compute on integers as signed ones of 64 bits, which holds every type but u64. Where the
// top bit of a u64 matters, the builder spells the operation in signed ones.
#pragma once

#include "core/graph/builder.h"

// An elementwise function of u64 operands, or NULL if the signed one gives the same bits.
ow_value ow_unsigned_function(ow_graph *g, ow_op function, ow_value a, ow_value b);

// Maps u64 to i64 so that the order is kept, and back.
ow_value ow_in_signed_order(ow_graph *g, ow_value x);
ow_value ow_from_signed_order(ow_graph *g, ow_value x);
