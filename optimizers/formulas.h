// The optimizers. Each is a formula for one parameter, and a row in formulas.c.
#pragma once

#include "core/graph/builder.h"

enum { OW_MAX_MOMENTS = 2 };

// What a formula is given. The scalars have the parameter's type.
typedef struct ow_operands {
    const ow_trainer_options *options;
    ow_value weight, gradient, rate, corrections[OW_MAX_MOMENTS];
    ow_value *moments;
    double decay;
} ow_operands;

typedef struct ow_formula {
    const char *name;                              // In flags and checkpoints.
    ow_value (*build)(ow_graph *g, ow_operands s); // Returns the new weight; replaces the moments.
    int moment_count;
    double default_decay;
    bool has_momentum;       // It reads that option, and with none it keeps no moment.
    bool needs_whole_tensor; // So replicas cannot each update a shard.
} ow_formula;

// For options that have been checked.
const ow_formula *ow_formula_of(const ow_trainer_options *options);

// How many tensors of state the optimizer keeps for each parameter.
int ow_moment_count(const ow_trainer_options *options);

ow_value ow_squared_norm(ow_graph *g, ow_value x);
