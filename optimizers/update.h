// The end of a step, as nodes of the graph: unscaling, clipping and the optimizer's formula. Fused,
// they are one pass over each parameter, after one over its gradient for the norm.
#pragma once

#include "optimizers/formulas.h"

typedef struct ow_parameter_update {
    ow_value weight, moments[OW_MAX_MOMENTS]; // Each is replaced by its new value.
    ow_value gradient;
    double rate_factor, weight_decay;
} ow_parameter_update;

// The f32 scalars that change from step to step.
typedef struct ow_update_inputs {
    ow_value learning_rate, loss_scale;
    ow_value corrections[OW_MAX_MOMENTS]; // From ow_bias_correction.
    ow_value squared_norm; // Of all scaled gradients, if some lie elsewhere. Or NULL.
} ow_update_inputs;

// 1 - beta ^ step, for the step that is being taken, counted from 1.
double ow_bias_correction(const ow_trainer_options *options, int moment, int64_t step);

// Returns the norm of all gradients, unscaled and before clipping. Unless it is finite, every
// weight and moment keeps its old value.
ow_value ow_build_update(ow_graph *g, const ow_trainer_options *options,
                         const ow_update_inputs *inputs, ow_parameter_update *parameters,
                         size_t count);

// The f32 norm of all the tensors together. Some may be NULL.
ow_value ow_norm_of(ow_graph *g, const ow_value *tensors, size_t count);
ow_value ow_squared_norm_of(ow_graph *g, const ow_value *tensors, size_t count);
