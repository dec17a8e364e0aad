// Lowers an ONNX model to the IR.
#pragma once

#include "core/graph/builder.h"
#include "core/onnx/model.h"

// What the model's own names stand for in the graph.
typedef struct ow_import_request {
    const ow_model *model;
    const ow_value *inputs;  // One for each of the model's.
    const ow_value *weights; // One for each of the model's; NULL makes it a constant.
    bool is_training;        // Whether nodes follow their training_mode, or all infer.
    // Dropout's masks are drawn from these two i64 scalars. The second is the place of this batch's
    // first example in the whole batch, whose examples lie along axes of size `examples`.
    ow_value random_key, first_example;
    ow_dim examples;
} ow_import_request;

// A node in training mode asks that `running` become momentum * running + (1 - momentum) *
// estimate.
typedef struct ow_observation {
    ow_value running, estimate;
    double momentum;
    const char *origin;
} ow_observation;

typedef OW_LIST(ow_observation) ow_observations;

typedef struct ow_imported {
    ow_value *outputs; // One for each of the model's.
    ow_table names;
    ow_observations observations; // In the order of their nodes.
} ow_imported;

// The result lasts as long as the graph. After a failure its outputs may be NULL.
ow_imported ow_import(ow_graph *g, const ow_import_request *request);

// The tensor that the main graph calls `name`, or NULL.
ow_value ow_imported_value(const ow_imported *imported, const char *name);
