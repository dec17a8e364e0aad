#include "training/compile.h"

#include "core/runtime/prelude.h"
#include "gradients/backward.h"
#include "training/scores.h"
#include "training/state.h"

typedef ow_value report[OW_REPORT_LENGTH];

static ow_value state_input(ow_graph *g, const ow_setup *setup, int kind, size_t slot) {
    return ow_input(g, OW_FROM_STATE, ow_state_index(setup, kind, slot),
                    ow_view_type(&setup->slots.items[slot].layout), false);
}

static ow_value loss_scale(ow_graph *g, const ow_setup *setup) {
    return setup->options.precision == OW_PRECISION_FP16
               ? ow_setting(g, OW_SETTING_LOSS_SCALE, OW_F32)
               : ow_scalar(g, OW_F32, 1);
}

// ---- Forward

// Takes the report through the passes as outputs, and off the list again.
static void optimise_forward(ow_graph *g, const ow_setup *setup, report numbers) {
    size_t others = g->outputs.count;
    for (int i = 0; i < OW_REPORT_LENGTH; i++)
        if (numbers[i])
            ow_add_output(g, numbers[i], NULL, OW_TO_CALLER);
    ow_run_passes(g, OW_BEFORE_GRADIENTS, &setup->passes);
    for (size_t i = 0, at = others; i < OW_REPORT_LENGTH; i++)
        if (numbers[i])
            numbers[i] = ow_failed(g) ? ow_stand_in(g) : g->outputs.items[at++].value;
    g->outputs.count = ow_failed(g) ? 0 : others;
}

static void build_forward(ow_graph *g, const ow_setup *setup, const ow_batch *batch,
                          const ow_logger *logger, ow_compiled *compiled, report numbers) {
    ow_job job = compiled->job;
    ow_executable *executable = compiled->executable;
    ow_forward forward =
        ow_build_forward(g, setup, batch, job != OW_JOB_INFER && job != OW_JOB_EVALUATE, logger);
    executable->input_count = batch->count;
    executable->input_types = OW_LASTING(g, ow_type, batch->count);
    for (size_t i = 0; i < batch->count && !ow_failed(g); i++)
        executable->input_types[i] = forward.inputs[i]->type;

    if (job == OW_JOB_INFER || job == OW_JOB_FORWARD) {
        for (size_t i = 0; i < setup->model->outputs.count && !ow_failed(g); i++)
            ow_add_output(g, forward.model.outputs[i], setup->model->outputs.items[i].name,
                          OW_TO_CALLER);
    } else {
        compiled->share =
            ow_share_loss(g, ow_build_loss(g, setup, &forward, logger), forward.examples);
        numbers[OW_REPORT_LOSS] = compiled->share.loss;
        compiled->share.loss = NULL;
    }
    if (job == OW_JOB_EVALUATE) {
        ow_add_output(g, numbers[OW_REPORT_LOSS], NULL, OW_TO_CALLER); // To show what it reads.
        ow_value tallies = ow_count_correct(g, forward.examples, compiled, numbers);
        g->outputs.count -= !ow_failed(g);
        compiled->has_tallies = tallies != NULL;
        if (tallies)
            ow_add_output(g, tallies, NULL, OW_TO_CALLER);
    }
    optimise_forward(g, setup, numbers);
}

// ---- Backward

ow_value *ow_build_gradients(ow_graph *g, const ow_setup *setup, ow_value loss, ow_value seed,
                             bool accumulates) {
    size_t count = setup->slots.count;
    if (!ow_failed(g) && !loss->needs_gradient)
        ow_reject(g, OW_INVALID_MODEL, "the loss depends on no parameter that trains");
    ow_value *weights = ow_trained_inputs(g, setup), *gradients = OW_SCRATCH(g, ow_value, count);
    ow_gradient *wanted = OW_SCRATCH(g, ow_gradient, count);
    if (ow_failed(g))
        return NULL;
    for (size_t i = 0; i < count; i++) {
        gradients[i] =
            weights[i] && accumulates ? state_input(g, setup, OW_GRADIENT_SUMS, i) : NULL;
        wanted[i] = (ow_gradient){weights[i], gradients[i]};
    }
    ow_differentiate(g, &(ow_gradient){loss, ow_cast(g, seed, ow_dtype_of(loss))}, 1, wanted,
                     count);
    for (size_t i = 0; i < count; i++)
        gradients[i] = wanted[i].is == gradients[i] ? NULL : wanted[i].is;
    return ow_failed(g) ? NULL : gradients;
}

void ow_output_gradients(ow_graph *g, const ow_setup *setup, const ow_value *gradients) {
    for (size_t i = 0; gradients && i < setup->slots.count; i++) {
        if (!gradients[i])
            continue;
        const char *name =
            ow_arena_format(&g->compilation->arena, "grad.%s", setup->slots.items[i].name);
        ow_add_output(g, ow_cast(g, gradients[i], OW_F32), ow_allocated(g, (void *)name),
                      OW_TO_CALLER);
    }
}

// ---- Update

static ow_value build_update(ow_graph *g, const ow_setup *setup, const ow_value *gradients) {
    int moments = ow_moment_count(&setup->options);
    ow_parameter_update *updates = OW_SCRATCH(g, ow_parameter_update, setup->slots.count),
                        *next = updates;
    if (!gradients || !updates)
        return NULL;
    for (size_t i = 0; i < setup->slots.count; i++) {
        const ow_slot *slot = &setup->slots.items[i];
        if (!gradients[i])
            continue;
        *next = (ow_parameter_update){ow_weight_input(g, setup, i),
                                      {NULL},
                                      gradients[i],
                                      slot->rate_factor,
                                      slot->weight_decay};
        for (int m = 0; m < moments; m++)
            next->moments[m] = state_input(g, setup, OW_MOMENTS + m, i);
        next++;
    }
    ow_update_inputs inputs = {ow_setting(g, OW_SETTING_LEARNING_RATE, OW_F32)};
    inputs.loss_scale = loss_scale(g, setup);
    for (int m = 0; m < OW_MAX_MOMENTS; m++)
        inputs.corrections[m] = ow_setting(g, OW_SETTING_CORRECTIONS + m, OW_F32);
    ow_value norm = ow_build_update(g, &setup->options, &inputs, updates, (size_t)(next - updates));

    next = updates;
    for (size_t i = 0; i < setup->slots.count; i++) {
        if (!gradients[i])
            continue;
        ow_add_output(g, next->weight, NULL, ow_state_index(setup, OW_WEIGHTS, i));
        for (int m = 0; m < moments; m++)
            ow_add_output(g, next->moments[m], NULL, ow_state_index(setup, OW_MOMENTS + m, i));
        next++;
    }
    return norm;
}

static ow_value build_apply(ow_graph *g, const ow_setup *setup, const bool *reached) {
    ow_value *sums = OW_SCRATCH(g, ow_value, setup->slots.count);
    g->phase = OW_UPDATE;
    for (size_t i = 0; sums && i < setup->slots.count; i++)
        sums[i] = reached[i] ? state_input(g, setup, OW_GRADIENT_SUMS, i) : NULL;
    ow_value norm = build_update(g, setup, sums);
    for (size_t i = 0; sums && i < setup->slots.count; i++)
        if (sums[i])
            ow_add_output(g, ow_full(g, sums[i]->type, 0), NULL,
                          ow_state_index(setup, OW_GRADIENT_SUMS, i));
    return norm;
}

static void build_backward(ow_graph *g, const ow_setup *setup, ow_job job, bool *reached,
                           report numbers) {
    ow_value scale = loss_scale(g, setup);
    ow_value *gradients =
        ow_build_gradients(g, setup, numbers[OW_REPORT_LOSS], scale, job == OW_JOB_ACCUMULATE);
    for (size_t i = 0; gradients && i < setup->slots.count; i++) {
        reached[i] |= gradients[i] != NULL;
        if (gradients[i] && job == OW_JOB_ACCUMULATE)
            ow_add_output(g, gradients[i], NULL, ow_state_index(setup, OW_GRADIENT_SUMS, i));
        if (gradients[i] && job == OW_JOB_GRADIENTS)
            gradients[i] = ow_div(g, gradients[i], ow_cast(g, scale, ow_dtype_of(gradients[i])));
    }
    if (job == OW_JOB_GRADIENTS) {
        ow_output_gradients(g, setup, gradients);
        numbers[OW_REPORT_NORM] = ow_norm_of(g, gradients, gradients ? setup->slots.count : 0);
    }
    if (job == OW_JOB_STEP)
        numbers[OW_REPORT_NORM] = build_update(g, setup, gradients);
}

// ---- The whole

static void output_report(ow_graph *g, report numbers) {
    g->origin = "report";
    for (int i = 0; i < OW_REPORT_LENGTH; i++) {
        ow_value number = numbers[i] ? ow_cast(g, numbers[i], OW_F64) : ow_scalar(g, OW_F64, 0);
        numbers[i] = ow_flatten(g, number);
    }
    ow_output first = {ow_concat(g, numbers, OW_REPORT_LENGTH, 0), NULL, OW_TO_CALLER};
    ow_add_output(g, first.value, first.name, first.state);
    if (ow_failed(g))
        return;
    memmove(g->outputs.items + 1, g->outputs.items, (g->outputs.count - 1) * sizeof first);
    g->outputs.items[0] = first;
}

ow_status ow_compile(const ow_setup *setup, ow_job job, const ow_batch *batch, bool *reached,
                     const ow_logger *logger, ow_compiled *out, ow_error *err) {
    ow_executable *executable = ow_executable_create();
    *out = (ow_compiled){job, executable};
    if (!executable)
        return ow_out_of_memory(err);
    ow_graph *g = &executable->graph;
    report numbers = {NULL};
    if (job == OW_JOB_APPLY)
        numbers[OW_REPORT_NORM] = build_apply(g, setup, reached);
    else
        build_forward(g, setup, batch, logger, out, numbers);
    if (job == OW_JOB_GRADIENTS || job == OW_JOB_STEP || job == OW_JOB_ACCUMULATE)
        build_backward(g, setup, job, reached, numbers);
    if (job != OW_JOB_INFER && job != OW_JOB_FORWARD)
        output_report(g, numbers);
    executable->prelude = ow_split_prelude(g);
    ow_run_passes(g, OW_BEFORE_PLANNING, &setup->passes);

    ow_status status = ow_graph_status(g, err);
    if (status != OW_OK) {
        ow_executable_destroy(executable);
        *out = (ow_compiled){0};
    }
    return status;
}
