#include "training/compile/compile.h"

#include "core/runtime/prelude.h"
#include "training/compile/scores.h"
#include "training/parallel/handover.h"
#include "training/setup/state.h"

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

static void require_training(ow_graph *g, const ow_setup *setup, bool trains) {
    if (setup->model->integer_product)
        ow_reject(
            g, OW_UNSUPPORTED,
            "%s has no gradient, since the model is quantized to integers; " OW_FLOAT_FILE_ADVICE,
            setup->model->integer_product);
    if (!trains)
        ow_reject(g, OW_INVALID_MODEL, "the loss depends on no parameter that trains");
}

// Takes the report through the passes as outputs, and off the list again.
static void optimise_forward(ow_graph *g, const ow_setup *setup, ow_compiled *compiled,
                             report numbers) {
    if (numbers[OW_REPORT_LOSS] && ow_has_gradients(compiled->recipe.job))
        require_training(g, setup, numbers[OW_REPORT_LOSS]->needs_gradient);
    for (int i = 0; i < OW_REPORT_LENGTH; i++)
        if (numbers[i])
            ow_add_output(g, numbers[i], NULL, OW_TO_CALLER);
    ow_run_passes(g, OW_BEFORE_GRADIENTS, &setup->passes);
    if (setup->stage_count > 1) {
        compiled->borders = ow_keep_own_stage(g, setup);
        compiled->has_tallies &= ow_is_last_stage(setup);
        ow_find_buffer_terms(g, &compiled->buffers);
    }
    for (int i = OW_REPORT_LENGTH; i-- > 0;)
        if (numbers[i])
            numbers[i] = !ow_is_last_stage(setup) ? NULL
                         : ow_failed(g)           ? ow_stand_in(g)
                                                  : g->outputs.items[--g->outputs.count].value;
    g->outputs.count = ow_failed(g) ? 0 : g->outputs.count;
}

static bool has_rows(ow_value value, ow_dim examples) {
    ow_dim each;
    bool is_by_example = value->reads_batch || !ow_dim_is_constant(examples);
    bool has =
        is_by_example && ow_rank(value) > 0 && ow_dim_divides(ow_size(value, 0), examples, &each);
    for (int axis = 1; axis < ow_rank(value); axis++)
        has &= !ow_dim_mentions(ow_size(value, axis), ow_dim_as_symbol(examples));
    return has;
}

static void output_model(ow_graph *g, const ow_model *model, const ow_forward *forward,
                         ow_compiled *compiled) {
    compiled->outputs_have_rows = !ow_dim_is_constant(forward->examples);
    for (size_t i = 0; i < model->outputs.count && !ow_failed(g); i++) {
        compiled->outputs_have_rows &= has_rows(forward->model.outputs[i], forward->examples);
        ow_add_output(g, forward->model.outputs[i], model->outputs.items[i].name, OW_TO_CALLER);
    }
}

static void output_fetches(ow_graph *g, const ow_compile_request *request,
                           const ow_forward *forward, ow_compiled *compiled) {
    bool *by_rows = OW_LASTING(g, bool, request->fetch_count);
    compiled->fetch_has_rows = by_rows;
    compiled->first_fetch = g->outputs.count + ow_has_report(request->recipe.job);
    for (size_t i = 0; i < request->fetch_count && !ow_failed(g); i++) {
        ow_value value = ow_imported_value(&forward->model, request->fetches[i].name);
        if (!value)
            value = ow_reject(g, OW_UNSUPPORTED, "'%s' is a sequence, which cannot be fetched",
                              request->fetches[i].name);
        by_rows[i] = has_rows(value, forward->examples);
        ow_add_output(g, value, NULL, OW_TO_CALLER);
    }
}

static void build_forward(ow_graph *g, const ow_compile_request *request, ow_compiled *compiled,
                          report numbers) {
    const ow_setup *setup = request->setup;
    const ow_batch *batch = request->batch;
    const ow_logger *logger = request->logger;
    ow_job job = request->recipe.job;
    ow_executable *executable = compiled->executable;
    executable->readings = (ow_readings){.graph = g, .batch = batch};
    g->compilation->readings = &executable->readings;
    ow_forward forward =
        ow_build_forward(g, setup, batch, job != OW_JOB_INFER && job != OW_JOB_EVALUATE, logger);
    ow_end_readings(g);
    executable->input_count = batch->count;
    executable->input_types = OW_LASTING(g, ow_type, batch->count);
    for (size_t i = 0; i < batch->count && !ow_failed(g); i++)
        executable->input_types[i] = forward.inputs[i]->type;
    if (executable->readings.is_probe) {
        optimise_forward(g, setup, compiled, numbers);
        return;
    }

    if (!ow_has_loss(job))
        output_model(g, setup->model, &forward, compiled);
    output_fetches(g, request, &forward, compiled);
    if (ow_has_loss(job)) {
        compiled->share =
            ow_share_loss(g, ow_build_loss(g, setup, &forward, logger), forward.examples);
        numbers[OW_REPORT_LOSS] = compiled->share.loss;
        compiled->share.loss = NULL;
        if (!compiled->share.interaction)
            compiled->share.interaction = executable->readings.interaction;
    }
    if (ow_has_gradients(job) && job != OW_JOB_DIAGNOSE)
        compiled->buffers = ow_output_buffer_terms(g, setup, &forward.model);
    if (!compiled->share.interaction && forward.model.observations.count > 0)
        compiled->share.interaction = forward.model.observations.items[0].origin;
    if (job == OW_JOB_EVALUATE) {
        ow_add_output(g, numbers[OW_REPORT_LOSS], NULL, OW_TO_CALLER); // To show what it reads.
        ow_value tallies = ow_count_correct(g, forward.examples, compiled, numbers);
        g->outputs.count -= !ow_failed(g);
        compiled->has_tallies = tallies != NULL;
        if (tallies)
            ow_add_output(g, tallies, NULL, OW_TO_CALLER);
    }
    optimise_forward(g, setup, compiled, numbers);
}

// ---- Backward

// The slots', and then those of the inputs that the options name.
static size_t gradient_count(const ow_setup *setup) {
    return setup->slots.count + setup->gradient_inputs.count;
}

static ow_value differentiated_input(const ow_graph *g, size_t input) {
    for (size_t i = 0; i < g->nodes.count; i++) {
        const ow_attrs *attrs = &g->nodes.items[i]->attrs;
        if (attrs->is_trained && attrs->source == OW_FROM_BATCH && attrs->index == (int)input)
            return g->nodes.items[i]->outputs;
    }
    return NULL;
}

// Each value of `entry` gets its gradient too.
static ow_value *find_gradients(ow_graph *g, const ow_setup *setup, const ow_gradient *seeds,
                                size_t seed_count, bool accumulates, const ow_border *entry) {
    size_t count = gradient_count(setup), slots = setup->slots.count;
    ow_value *weights = ow_trained_inputs(g, setup), *gradients = OW_SCRATCH(g, ow_value, count);
    ow_gradient *wanted = OW_SCRATCH(g, ow_gradient, count + entry->values.count);
    if (ow_failed(g))
        return NULL;
    for (size_t i = slots; i < count; i++)
        wanted[i].of = differentiated_input(g, setup->gradient_inputs.items[i - slots]);
    for (size_t i = 0; i < slots; i++) {
        gradients[i] =
            weights[i] && accumulates ? state_input(g, setup, OW_GRADIENT_SUMS, i) : NULL;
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
    require_training(g, setup, trains);
    return find_gradients(g, setup, seeds, seed_count, accumulates, &(ow_border){0});
}

void ow_output_gradients(ow_graph *g, const ow_setup *setup, const ow_value *gradients) {
    size_t slots = setup->slots.count;
    for (size_t i = 0; gradients && i < gradient_count(setup); i++) {
        if (!gradients[i])
            continue;
        const char *of = i < slots ? setup->slots.items[i].name
                                   : setup->input_names[setup->gradient_inputs.items[i - slots]];
        const char *name = ow_arena_format(&g->compilation->arena, "grad.%s", of);
        ow_add_output(g, ow_cast(g, gradients[i], OW_F32), ow_allocated(g, (void *)name),
                      OW_TO_CALLER);
    }
}

// ---- Update

// The tensor that an update moves: all of a slot's, or this replica's shard.
static int moved_index(const ow_setup *setup, int kind, size_t slot) {
    bool is_cut = setup->slots.items[slot].owner == OW_IN_SHARDS;
    return ow_state_index(setup, is_cut ? OW_SHARDS + kind : kind, slot);
}

static ow_value moved_input(ow_graph *g, const ow_setup *setup, int kind, size_t slot) {
    const ow_slot *held = &setup->slots.items[slot];
    if (kind == OW_WEIGHTS && held->owner != OW_IN_SHARDS)
        return ow_weight_input(g, setup, slot);
    ow_shard shard = ow_shard_of(setup, held, setup->replica);
    return ow_input(g, OW_FROM_STATE, moved_index(setup, kind, slot), ow_view_type(&shard.layout),
                    false);
}

static ow_value build_update(ow_graph *g, const ow_setup *setup, const ow_value *gradients,
                             ow_value scale, ow_value squared_norm) {
    int moments = ow_moment_count(&setup->options);
    ow_parameter_update *updates = OW_SCRATCH(g, ow_parameter_update, setup->slots.count),
                        *next = updates;
    if (!gradients || !updates)
        return NULL;
    for (size_t i = 0; i < setup->slots.count; i++) {
        const ow_slot *slot = &setup->slots.items[i];
        if (!gradients[i])
            continue;
        *next = (ow_parameter_update){moved_input(g, setup, OW_WEIGHTS, i),
                                      {NULL},
                                      gradients[i],
                                      slot->rate_factor,
                                      slot->weight_decay};
        for (int m = 0; m < moments; m++)
            next->moments[m] = moved_input(g, setup, OW_MOMENTS + m, i);
        next++;
    }
    ow_update_inputs inputs = {ow_setting(g, OW_SETTING_LEARNING_RATE, OW_F32), scale,
                               .squared_norm = squared_norm};
    for (int m = 0; m < OW_MAX_MOMENTS; m++)
        inputs.corrections[m] = ow_setting(g, OW_SETTING_CORRECTIONS + m, OW_F32);
    ow_value norm = ow_build_update(g, &setup->options, &inputs, updates, (size_t)(next - updates));

    next = updates;
    for (size_t i = 0; i < setup->slots.count; i++) {
        if (!gradients[i])
            continue;
        ow_add_output(g, next->weight, NULL, moved_index(setup, OW_WEIGHTS, i));
        if (ow_has_narrow_copy(setup, &setup->slots.items[i]))
            ow_add_output(g, ow_cast(g, next->weight, setup->passes.half), NULL,
                          moved_index(setup, OW_NARROW_WEIGHTS, i));
        for (int m = 0; m < moments; m++)
            ow_add_output(g, next->moments[m], NULL, moved_index(setup, OW_MOMENTS + m, i));
        next++;
    }
    return norm;
}

// A weight that several stages hold counts in the first.
static ow_value squared_norm_of_all_ranks(ow_graph *g, const ow_setup *setup,
                                          const ow_value *sums) {
    ow_value *counted = OW_SCRATCH(g, ow_value, setup->slots.count);
    if (ow_failed(g))
        return ow_stand_in(g);
    for (size_t i = 0; i < setup->slots.count; i++)
        counted[i] = ow_first_stage(&setup->slots.items[i]) == setup->stage ? sums[i] : NULL;
    g->phase = OW_BACKWARD;
    g->origin = "gradient norm";
    ow_add_output(g, ow_squared_norm_of(g, counted, setup->slots.count), NULL, OW_TO_CALLER);
    g->phase = OW_UPDATE;
    return ow_input(g, OW_FROM_CALLER, 0, (ow_type){OW_F32}, false);
}

static void zero_sums(ow_graph *g, const ow_setup *setup, size_t index) {
    const ow_slot *slot = &setup->slots.items[index];
    ow_view held = ow_held_layout(setup, OW_GRADIENT_SUMS, slot);
    if (ow_is_present(&held))
        ow_add_output(g, ow_full(g, ow_view_type(&held), 0), NULL,
                      ow_state_index(setup, OW_GRADIENT_SUMS, index));
}

static ow_value build_apply(ow_graph *g, const ow_setup *setup, const bool *reached) {
    ow_value *sums = OW_SCRATCH(g, ow_value, setup->slots.count);
    g->phase = OW_UPDATE;
    for (size_t i = 0; sums && i < setup->slots.count; i++)
        if (reached[i] && ow_is_updated_here(setup, &setup->slots.items[i]))
            sums[i] = moved_input(g, setup, OW_GRADIENT_SUMS, i);
    ow_value squares = ow_has_peers(setup) ? squared_norm_of_all_ranks(g, setup, sums) : NULL;
    ow_value norm =
        build_update(g, setup, sums, ow_setting(g, OW_SETTING_LOSS_SCALE, OW_F32), squares);
    for (size_t i = 0; i < setup->slots.count; i++)
        if (reached[i])
            zero_sums(g, setup, i);
    ow_apply_buffer_changes(g, setup, norm);
    return norm;
}

// The caller's gradient for each of the model's outputs, which are the graph's first.
static ow_value *gradients_from_caller(ow_graph *g, const ow_setup *setup, ow_value scale) {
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

static void build_backward(ow_graph *g, const ow_compile_request *request,
                           const ow_borders *borders, report numbers) {
    const ow_setup *setup = request->setup;
    ow_job job = request->recipe.job;
    ow_value loss = numbers[OW_REPORT_LOSS], *gradients = NULL;
    ow_value scale =
        job == OW_JOB_HALVES ? ow_setting(g, OW_SETTING_LOSS_SCALE, OW_F32) : loss_scale(g, setup);
    if (job == OW_JOB_HALVES) {
        gradients = gradients_from_caller(g, setup, scale);
    } else {
        ow_gradient own = {loss, loss ? ow_cast(g, scale, ow_dtype_of(loss)) : NULL};
        const ow_gradient *seeds = loss ? &own : ow_gradients_from_next_stage(g, &borders->exit);
        gradients = find_gradients(g, setup, seeds, loss ? 1 : borders->exit.gradient_count,
                                   ow_accumulates(job), &borders->entry);
    }
    if (!gradients)
        return;
    for (size_t i = 0; i < setup->slots.count; i++) {
        request->reached[i] |= gradients[i] != NULL;
        if (gradients[i] && ow_accumulates(job))
            ow_add_output(g, gradients[i], NULL, ow_state_index(setup, OW_GRADIENT_SUMS, i));
    }
    for (size_t i = 0; job == OW_JOB_GRADIENTS && i < gradient_count(setup); i++)
        if (gradients[i])
            gradients[i] = ow_div(g, gradients[i], ow_cast(g, scale, ow_dtype_of(gradients[i])));
    if (job == OW_JOB_GRADIENTS)
        ow_output_gradients(g, setup, gradients);
    if (!ow_accumulates(job))
        numbers[OW_REPORT_NORM] = job == OW_JOB_STEP
                                      ? build_update(g, setup, gradients, scale, NULL)
                                      : ow_norm_of(g, gradients, gradient_count(setup));
}

static void move_buffers(ow_graph *g, const ow_setup *setup, const ow_compiled *compiled,
                         ow_value norm) {
    if (compiled->recipe.job == OW_JOB_STEP)
        ow_update_buffers(g, setup, compiled->buffers, norm);
    else if (ow_accumulates(compiled->recipe.job))
        ow_accumulate_buffers(g, setup, compiled->buffers);
    else
        ow_report_buffers(g, setup, compiled->buffers);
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

// The update keeps a weight's 16-bit copy current, so no step has to make it.
static void read_narrow_copy(ow_rewriter *r, const ow_node *node, const ow_value *inputs,
                             ow_value *outputs) {
    const ow_setup *setup = r->context;
    const ow_node *source = node->op == OW_OP_Cast ? inputs[0]->node : node;
    size_t slot = (size_t)source->attrs.index;
    if (ow_dtype_of(node->outputs) == setup->passes.half && source->op == OW_OP_Input &&
        source->attrs.source == OW_FROM_STATE && slot < setup->slots.count &&
        ow_has_narrow_copy(setup, &setup->slots.items[slot]))
        outputs[0] = ow_input(r->to, OW_FROM_STATE, ow_state_index(setup, OW_NARROW_WEIGHTS, slot),
                              node->outputs->type, false);
    else
        ow_copy_node(r, node, inputs, outputs);
}

ow_status ow_compile(const ow_compile_request *request, ow_compiled *out, ow_error *err) {
    const ow_setup *setup = request->setup;
    ow_job job = request->recipe.job;
    ow_executable *executable = ow_executable_create();
    *out = (ow_compiled){request->recipe, executable};
    if (!executable)
        return ow_out_of_memory(err);
    ow_graph *g = &executable->graph;
    ow_pass_options passes = setup->passes;
    passes.recomputes = request->recipe.recomputes;
    passes.keeps_operations_apart = job == OW_JOB_DIAGNOSE;

    executable->compilation.wants_input_gradients = job == OW_JOB_GRADIENTS;
    report numbers = {NULL};
    if (job == OW_JOB_APPLY) {
        out->updated = ow_intern(g, request->reached, setup->slots.count);
        numbers[OW_REPORT_NORM] = build_apply(g, setup, request->reached);
    } else {
        build_forward(g, request, out, numbers);
    }
    if (ow_has_gradients(job) && !executable->readings.is_probe) {
        build_backward(g, request, &out->borders, numbers);
        move_buffers(g, setup, out, numbers[OW_REPORT_NORM]);
    }
    if (ow_has_report(job) && !executable->readings.is_probe)
        output_report(g, numbers);
    ow_output_crossings(g, &out->borders, ow_has_gradients(job));
    passes.puts_weights_last = ow_accumulates(job) && out->borders.entry.gradient_count > 0 &&
                               ow_puts_weights_last(setup, passes.recomputes);
    out->sums_phase = passes.puts_weights_last ? OW_WEIGHT_GRADIENTS : OW_BACKWARD;
    ow_run_passes(g, OW_AFTER_GRADIENTS, &passes);
    if (passes.half)
        ow_rewrite(g, read_narrow_copy, (void *)setup);
    if (ow_accumulates(job) && ow_passes_gradients_on(setup))
        ow_pass_gradients_on(g, setup);
    executable->prelude = ow_split_prelude(g);
    ow_run_passes(g, OW_BEFORE_PLANNING, &passes);
    if (ow_accumulates(job) && setup->replica_count > 1)
        out->passing_outputs = ow_mark_buckets(g, setup, out->sums_phase);

    ow_status status = ow_graph_status(g, err);
    if (status != OW_OK) {
        ow_executable_destroy(executable);
        *out = (ow_compiled){0};
    }
    return status;
}
