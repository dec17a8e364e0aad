#include "optimizers/update.h"

#include <math.h>

double ow_bias_correction(const ow_trainer_options *options, int moment, int64_t step) {
    return 1 - pow(moment == 0 ? options->beta1 : options->beta2, (double)step);
}

// The sums come last, so that they are one program.
ow_value ow_squared_norm_of(ow_graph *g, const ow_value *tensors, size_t count) {
    ow_value total = ow_scalar(g, OW_F32, 0), *squares = OW_SCRATCH(g, ow_value, count);
    for (size_t i = 0; squares && i < count; i++)
        squares[i] = tensors[i] ? ow_squared_norm(g, tensors[i]) : total;
    for (size_t i = 0; squares && i < count; i++)
        total = ow_add(g, total, ow_cast(g, squares[i], OW_F32));
    return total;
}

ow_value ow_norm_of(ow_graph *g, const ow_value *tensors, size_t count) {
    return ow_sqrt(g, ow_squared_norm_of(g, tensors, count));
}

// As torch.nn.utils.clip_grad_norm_.
static ow_value clipping_factor(ow_graph *g, ow_value norm, double limit) {
    ow_value one = ow_like(g, norm, 1), widened_norm = ow_plus(g, norm, 1e-6);
    return limit > 0
               ? ow_binary(g, OW_OP_Min, ow_div(g, ow_like(g, norm, limit), widened_norm), one)
               : one;
}

static void update(ow_graph *g, const ow_trainer_options *options, const ow_update_inputs *inputs,
                   ow_value factor, ow_value is_finite, ow_parameter_update *p) {
    ow_dtype dtype = ow_dtype_of(p->weight);
    ow_value moments[OW_MAX_MOMENTS];
    ow_operands s = {options, p->weight, .moments = moments, .decay = p->weight_decay};
    s.rate = ow_times(g, ow_cast(g, inputs->learning_rate, dtype), p->rate_factor);
    for (int i = 0; i < OW_MAX_MOMENTS; i++) {
        moments[i] = p->moments[i];
        s.corrections[i] = ow_cast(g, inputs->corrections[i], dtype);
    }
    s.gradient = ow_mul(g, p->gradient, ow_cast(g, factor, dtype));
    ow_value weight = ow_formula_of(options)->build(g, s);
    for (int i = 0; i < ow_moment_count(options); i++)
        p->moments[i] = ow_where(g, is_finite, moments[i], p->moments[i]);
    p->weight = ow_where(g, is_finite, weight, p->weight);
}

ow_value ow_build_update(ow_graph *g, const ow_trainer_options *options,
                         const ow_update_inputs *inputs, ow_parameter_update *parameters,
                         size_t count) {
    g->phase = OW_UPDATE;
    g->origin = "gradient norm";
    ow_value *gradients = OW_SCRATCH(g, ow_value, count);
    if (!gradients)
        return ow_stand_in(g);
    for (size_t i = 0; i < count; i++)
        gradients[i] = parameters[i].gradient;
    ow_value squares =
        inputs->squared_norm ? inputs->squared_norm : ow_squared_norm_of(g, gradients, count);
    ow_value norm = ow_div(g, ow_sqrt(g, squares), inputs->loss_scale);
    ow_value factor = ow_div(g, clipping_factor(g, norm, options->clip_norm), inputs->loss_scale);
    ow_value is_finite = ow_less(g, norm, ow_like(g, norm, INFINITY));
    for (size_t i = 0; i < count; i++) {
        g->origin = parameters[i].weight->name ? parameters[i].weight->name : "update";
        update(g, options, inputs, factor, is_finite, &parameters[i]);
    }
    return norm;
}
