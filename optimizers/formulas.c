#include "optimizers/formulas.h"

static ow_value plus_decay(ow_graph *g, ow_value x, const ow_operands *s) {
    return s->decay == 0 ? x : ow_add(g, x, ow_times(g, s->weight, s->decay));
}

ow_value ow_squared_norm(ow_graph *g, ow_value x) {
    return ow_reshape(g, ow_reduce(g, OW_SUM_OF_SQUARES, x, OW_ALL_AXES), OW_SCALAR_SHAPE);
}

static ow_value sgd(ow_graph *g, ow_operands s) {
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
static ow_value adam_direction(ow_graph *g, const ow_operands *s, ow_value gradient,
                               ow_value factor) {
    ow_value of_mean = ow_div(g, factor, s->corrections[0]), root = ow_sqrt(g, s->corrections[1]);
    ow_value of_spread = ow_div(g, ow_like(g, root, 1), root);
    ow_value *m = s->moments;
    m[0] = moving_average(g, m[0], gradient, s->options->beta1);
    m[1] = moving_average(g, m[1], ow_mul(g, gradient, gradient), s->options->beta2);
    ow_value spread = ow_plus(g, ow_mul(g, ow_sqrt(g, m[1]), of_spread), s->options->epsilon);
    return ow_mul(g, ow_div(g, m[0], spread), of_mean);
}

static ow_value adam(ow_graph *g, ow_operands s) {
    return ow_sub(g, s.weight, adam_direction(g, &s, plus_decay(g, s.gradient, &s), s.rate));
}

static ow_value adamw(ow_graph *g, ow_operands s) {
    ow_value shrunk = s.weight;
    if (s.decay != 0)
        shrunk = ow_mul(g, s.weight, ow_plus(g, ow_times(g, s.rate, -s.decay), 1));
    return ow_sub(g, shrunk, adam_direction(g, &s, s.gradient, s.rate));
}

// You et al. 2019: each tensor moves by the same share of its own norm.
static ow_value lamb(ow_graph *g, ow_operands s) {
    ow_value zero = ow_like(g, s.rate, 0), one = ow_like(g, s.rate, 1);
    ow_value of_weight = ow_squared_norm(g, s.weight);
    ow_value direction = plus_decay(g, adam_direction(g, &s, s.gradient, one), &s);
    ow_value of_direction = ow_squared_norm(g, direction);
    ow_value has_ratio = ow_less(g, zero, ow_binary(g, OW_OP_Min, of_weight, of_direction));
    ow_value trust = ow_where(g, has_ratio, ow_sqrt(g, ow_div(g, of_weight, of_direction)), one);
    return ow_sub(g, s.weight, ow_mul(g, direction, ow_mul(g, trust, s.rate)));
}

static const ow_formula formulas[] = {
    [OW_ADAMW] = {"adamw", adamw, .moment_count = 2, .default_decay = 0.01},
    [OW_ADAM] = {"adam", adam, .moment_count = 2},
    [OW_SGD] = {"sgd", sgd, .moment_count = 1, .has_momentum = true},
    [OW_LAMB] = {"lamb", lamb, .moment_count = 2, .needs_whole_tensor = true},
};

const char *ow_optimizer_name(size_t index) {
    return index < OW_COUNT(formulas) ? formulas[index].name : NULL;
}

const ow_formula *ow_formula_of(const ow_trainer_options *options) {
    return &formulas[options->optimizer];
}

int ow_moment_count(const ow_trainer_options *options) {
    const ow_formula *formula = ow_formula_of(options);
    return formula->has_momentum && options->momentum == 0 ? 0 : formula->moment_count;
}
