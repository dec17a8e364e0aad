// Where a model fixes its batch size, no size tells the axis of examples from the others, and a sum
// over one example looks like a mean over it. So a symbol whose value is 1 counts the model's
// batches, and the builder multiplies by it the first axis of what is reduced over the examples,
// and the count by which such a sum is divided. Several batches can then be added up as one.
//
// The same serves a dynamic batch of one example, whose axis a Squeeze may drop.
#pragma once

#include "core/graph/builder.h"

typedef struct ow_batch_axis {
    ow_dim symbol;       // The dynamic batch size, or else the count of fixed batches.
    int64_t symbol_size; // The examples for which each 1 of the symbol stands.
    bool is_fixed;
    OW_LIST(bool) hides; // By the node's id: whether it is by example, but has no such axis.
} ow_batch_axis;

// The builder does so between these two. The size is set once the inputs are there, before any node
// reads them; outside the two, setting it does nothing.
void ow_begin_batch_axis(ow_graph *g, ow_batch_axis *axis);
void ow_end_batch_axis(ow_graph *g);
void ow_set_batch_size(ow_graph *g, ow_dim examples);

enum { OW_NO_AXIS = -1, OW_SEVERAL_AXES = -2 };

// The axis whose size depends on the symbol.
int ow_axis_of_examples(const ow_batch_axis *axis, ow_value x);

// For the builder: what to reduce in place of `x`, and what to divide `dividend` by.
ow_value ow_show_examples(ow_graph *g, ow_value x, ow_axes reduced);
ow_value ow_count_all_examples(ow_graph *g, ow_value dividend, ow_value divisor);
