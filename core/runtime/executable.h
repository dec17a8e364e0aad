// A compiled graph, which serves every batch that keeps its guards.
#pragma once

#include "core/graph/graph.h"

// The tensors of one run, in the order and the element types of the graph's inputs.
typedef struct ow_batch {
    size_t count;
    ow_view *views;         // Dense. One has no address if it lies on the device alone,
    const void **on_device; // and then this has.
} ow_batch;

// It must not move, as its graphs point into it.
typedef struct ow_executable {
    ow_compilation compilation;
    ow_graph graph, prelude;
    size_t input_count;
    ow_type *input_types;
} ow_executable;

// Gives an empty graph to build in. NULL when memory runs out.
ow_executable *ow_executable_create(void);
void ow_executable_destroy(ow_executable *executable); // Accepts NULL.

// Gives the symbols the batch's sizes. False if it needs another executable.
bool ow_executable_bind(const ow_executable *executable, const ow_batch *batch);
