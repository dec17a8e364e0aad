#include "training/compile/gradients.h"

#include "training/compile/forward.h"
#include "training/setup/state.h"

void ow_require_training(ow_graph *g, const ow_setup *setup, bool trains) {
    if (setup->model->integer_product)
        ow_reject(
            g, OW_UNSUPPORTED,
            "%s has no gradient, since the model is quantized to integers; " OW_FLOAT_FILE_ADVICE,
            setup->model->integer_product);
    if (!trains)
        ow_reject(g, OW_INVALID_MODEL, "the loss depends on no parameter that trains");
}

static ow_value sum_so_far(ow_graph *g, const ow_setup *setup, size_t slot) {
    return ow_input(g, OW_FROM_STATE, ow_state_index(setup, OW_GRADIENT_SUMS, slot),
                    ow_view_type(&setup->slots.items[slot].layout), false);
}

static ow_value differentiated_input(const ow_graph *g, size_t input) {
    for (size_t i = 0; i < g->nodes.count; i++) {
        const ow_attrs *attrs = &g->nodes.items[i]->attrs;
        if (attrs->is_trained && attrs->source == OW_FROM_BATCH && attrs->index == (int)input)
            return g->nodes.items[i]->outputs;
    }
    return NULL;
}

ow_value *ow_build_stage_gradients(ow_graph *g, const ow_setup *setup, const ow_gradient *seeds,
                                   size_t seed_count, bool accumulates, const ow_border *entry) {
    size_t count = ow_gradient_count(setup), slots = setup->slots.count;
    ow_value *weights = ow_trained_inputs(g, setup), *gradients = OW_SCRATCH(g, ow_value, count);
    ow_gradient *wanted = OW_SCRATCH(g, ow_gradient, count + entry->values.count);
    if (ow_failed(g))
        return NULL;
    for (size_t i = slots; i < count; i++)
        wanted[i].of = differentiated_input(g, setup->gradient_inputs.items[i - slots]);
    for (size_t i = 0; i < slots; i++) {
        gradients[i] = weights[i] && accumulates ? sum_so_far(g, setup, i) : NULL;
        wanted[i] = (ow_gradient){weights[i], gradients[i]};
    }
    for (size_t i = 0; i < entry->values.count; i++)
        wanted[count + i].of = entry->values.items[i].value;
    ow_differentiate(g, seeds, seed_count, wanted, count + entry->values.count);
    for (size_t i = 0; i < entry->values.count; i++)
        entry->values.items[i].gradient = wanted[count + i].is;
    for (size_t i = 0; i < count; i++)
        gradients[i] = wanted[i].is == gradients[i] ? NULL : wanted[i].is;
    return ow_failed(g) ? NULL : gradients;
}

ow_value *ow_build_gradients(ow_graph *g, const ow_setup *setup, const ow_gradient *seeds,
                             size_t seed_count, bool accumulates) {
    bool trains = false;
    for (size_t i = 0; i < seed_count; i++)
        trains |= seeds[i].of->needs_gradient;
    ow_require_training(g, setup, trains);
    return ow_build_stage_gradients(g, setup, seeds, seed_count, accumulates, &(ow_border){0});
}

ow_value *ow_build_gradients_from_caller(ow_graph *g, const ow_setup *setup, ow_value scale) {
    size_t count = setup->model->outputs.count;
    ow_gradient *seeds = OW_SCRATCH(g, ow_gradient, count);
    g->phase = OW_BACKWARD;
    for (size_t i = 0; i < count && !ow_failed(g); i++) {
        ow_value output = g->outputs.items[i].value;
        ow_value given = ow_input(g, OW_FROM_CALLER, (int)i, output->type, false);
        seeds[i] = (ow_gradient){output, ow_mul(g, given, ow_cast(g, scale, ow_dtype_of(given)))};
    }
    return ow_failed(g) ? NULL : ow_build_gradients(g, setup, seeds, count, true);
}

void ow_output_gradients(ow_graph *g, const ow_setup *setup, const ow_value *gradients) {
    size_t slots = setup->slots.count;
    for (size_t i = 0; gradients && i < ow_gradient_count(setup); i++) {
        if (!gradients[i])
            continue;
        const char *of = i < slots ? setup->slots.items[i].name
                                   : setup->input_names[setup->gradient_inputs.items[i - slots]];
        const char *name = ow_arena_format(&g->compilation->arena, "grad.%s", of);
        ow_add_output(g, ow_cast(g, gradients[i], OW_F32), ow_allocated(g, (void *)name),
                      OW_TO_CALLER);
    }
}
