#include "optimizers/update.h"

#include <math.h>

int ow_moment_count(const ow_trainer_options *options) {
    return options->optimizer == OW_SGD ? options->momentum != 0 : 2;
}

double ow_default_weight_decay(ow_optimizer optimizer) {
    return optimizer == OW_ADAMW ? 0.01 : 0;
}

double ow_bias_correction(const ow_trainer_options *options, int moment, int64_t step) {
    return 1 - pow(moment == 0 ? options->beta1 : options->beta2, (double)step);
}

// What a formula is given for one parameter. The scalars have that parameter's type.
typedef struct step {
    const ow_trainer_options *options;
    ow_value weight, gradient, rate, corrections[OW_MAX_MOMENTS];
    ow_value *moments;
    double decay;
} step;

// Returns the new weight, and replaces the moments.
typedef ow_value formula(ow_graph *g, step s);

static ow_value plus_decay(ow_graph *g, ow_value x, const step *s) {
    return s->decay == 0 ? x : ow_add(g, x, ow_times(g, s->weight, s->decay));
}

static ow_value squared_norm(ow_graph *g, ow_value x) {
    return ow_reshape(g, ow_reduce(g, OW_SUM_OF_SQUARES, x, OW_ALL_AXES), OW_SCALAR_SHAPE);
}

static ow_value sgd(ow_graph *g, step s) {
    ow_value direction = plus_decay(g, s.gradient, &s);
    double momentum = s.options->momentum;
    if (momentum != 0) {
        s.moments[0] = ow_add(g, ow_times(g, s.moments[0], momentum), direction);
        direction = s.options->nesterov ? ow_add(g, direction, ow_times(g, s.moments[0], momentum))
                                        : s.moments[0];
    }
    return ow_sub(g, s.weight, ow_mul(g, direction, s.rate));
}

static ow_value moving_average(ow_graph *g, ow_value average, ow_value sample, double beta) {
    ow_value kept = ow_times(g, average, beta);
    return ow_add(g, kept, ow_times(g, sample, 1 - beta));
}

// factor * (m / c1) / (sqrt(v / c2) + epsilon), with the scalars gathered first.
static ow_value adam_direction(ow_graph *g, const step *s, ow_value gradient, ow_value factor) {
    ow_value of_mean = ow_div(g, factor, s->corrections[0]), root = ow_sqrt(g, s->corrections[1]);
    ow_value of_spread = ow_div(g, ow_like(g, root, 1), root);
    ow_value *m = s->moments;
    m[0] = moving_average(g, m[0], gradient, s->options->beta1);
    m[1] = moving_average(g, m[1], ow_mul(g, gradient, gradient), s->options->beta2);
    ow_value spread = ow_plus(g, ow_mul(g, ow_sqrt(g, m[1]), of_spread), s->options->epsilon);
    return ow_mul(g, ow_div(g, m[0], spread), of_mean);
}

static ow_value adam(ow_graph *g, step s) {
    return ow_sub(g, s.weight, adam_direction(g, &s, plus_decay(g, s.gradient, &s), s.rate));
}

static ow_value adamw(ow_graph *g, step s) {
    ow_value shrunk = s.weight;
    if (s.decay != 0)
        shrunk = ow_mul(g, s.weight, ow_plus(g, ow_times(g, s.rate, -s.decay), 1));
    return ow_sub(g, shrunk, adam_direction(g, &s, s.gradient, s.rate));
}

// You et al. 2019: each tensor moves by the same share of its own norm.
static ow_value lamb(ow_graph *g, step s) {
    ow_value zero = ow_like(g, s.rate, 0), one = ow_like(g, s.rate, 1);
    ow_value of_weight = squared_norm(g, s.weight);
    ow_value direction = plus_decay(g, adam_direction(g, &s, s.gradient, one), &s);
    ow_value of_direction = squared_norm(g, direction);
    ow_value has_ratio = ow_less(g, zero, ow_binary(g, OW_OP_Min, of_weight, of_direction));
    ow_value trust = ow_where(g, has_ratio, ow_sqrt(g, ow_div(g, of_weight, of_direction)), one);
    return ow_sub(g, s.weight, ow_mul(g, direction, ow_mul(g, trust, s.rate)));
}

static formula *const formulas[] = {
    [OW_ADAMW] = adamw, [OW_ADAM] = adam, [OW_SGD] = sgd, [OW_LAMB] = lamb};

// ---- All parameters together

// The sums come last, so that they are one program.
ow_value ow_squared_norm_of(ow_graph *g, const ow_value *tensors, size_t count) {
    ow_value total = ow_scalar(g, OW_F32, 0), *squares = OW_SCRATCH(g, ow_value, count);
    for (size_t i = 0; squares && i < count; i++)
        squares[i] = tensors[i] ? squared_norm(g, tensors[i]) : total;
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
    step s = {options, p->weight, .moments = moments, .decay = p->weight_decay};
    s.rate = ow_times(g, ow_cast(g, inputs->learning_rate, dtype), p->rate_factor);
    for (int i = 0; i < OW_MAX_MOMENTS; i++) {
        moments[i] = p->moments[i];
        s.corrections[i] = ow_cast(g, inputs->corrections[i], dtype);
    }
    s.gradient = ow_mul(g, p->gradient, ow_cast(g, factor, dtype));
    ow_value weight = formulas[options->optimizer](g, s);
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
