// Runs a job on a batch: finds or compiles its graph, and takes the batch in parts.
#include "training/trainer.h"

#include "optimizers/schedule.h"
#include "training/compile/scores.h"
#include "training/parallel/pipeline.h"
#include "training/parallel/replicas.h"
#include "training/parallel/sameness.h"

enum { MAX_PROBES = 128 }; // Each compiles and runs all that comes before it.

void ow_tell_of_defaults(ow_trainer *trainer, const ow_data *data) {
    trainer->has_told_of_defaults = trainer->has_told_of_defaults || ow_log_defaults(data);
}

ow_status ow_take_data(ow_trainer *trainer, ow_job job, const ow_tensor *tensors, size_t count,
                       ow_data *out, ow_error *err) {
    const ow_setup *setup = &trainer->setup;
    ow_arena_reset(&trainer->call_memory);
    size_t needed = ow_has_loss(job) ? setup->inputs.count : setup->model->inputs.count;
    ow_status status =
        ow_match_data(setup, needed, tensors, count, &trainer->call_memory, out, err);
    OW_CHECK(ow_require_same_data(setup->options.ranks, status, out, err));
    ow_tell_of_defaults(trainer, out);
    return OW_OK;
}

void ow_drop_begun_work(ow_trainer *trainer) {
    trainer->halfway = (ow_halfway){0};
    trainer->ahead.is_ready = false;
}

static void forget(ow_trainer *trainer, ow_compiled *entry) {
    ow_runtime_retire(&trainer->runtime, entry->executable);
    *entry = (ow_compiled){0};
    ow_drop_begun_work(trainer);
}

void ow_forget_executables(ow_trainer *trainer) {
    for (int i = 0; i < OW_KEPT_EXECUTABLES; i++)
        forget(trainer, &trainer->compiled[i]);
}

static ow_status compile_anew(ow_trainer *trainer, ow_recipe recipe, ow_compiled *entry,
                              ow_error *err) {
    const ow_setup *setup = &trainer->setup;
    forget(trainer, entry);
    ow_compile_request request = {setup,
                                  recipe,
                                  &trainer->batch,
                                  trainer->fetches.tensors,
                                  trainer->fetches.count,
                                  trainer->reached,
                                  trainer->has_warned_of_loss ? NULL : &setup->logger};
    ow_range_begin(&trainer->ranges, OW_COMPILING, NULL, NULL);
    ow_status status = ow_compile(&request, entry, err);
    ow_range_end(&trainer->ranges);
    trainer->has_warned_of_loss |=
        ow_has_loss(recipe.job) && !(status == OW_OK && entry->executable->readings.is_probe);
    return ow_context(err, status, "compiling '%s' for %s", setup->model->label,
                      recipe.job == OW_JOB_APPLY ? "an update"
                                                 : ow_batch_text(setup, &trainer->batch).chars);
}

static bool serves(const ow_trainer *trainer, const ow_compiled *kept, ow_recipe recipe) {
    if (!kept->executable || kept->recipe.job != recipe.job ||
        kept->recipe.recomputes != recipe.recomputes)
        return false;
    if (recipe.job == OW_JOB_APPLY)
        return memcmp(kept->updated, trainer->reached, trainer->setup.slots.count) == 0;
    return ow_executable_bind(kept->executable, &trainer->batch);
}

static ow_status find_executable(ow_trainer *trainer, ow_recipe recipe, ow_compiled *out,
                                 ow_error *err) {
    ow_compiled *kept = trainer->compiled;
    int at = 0;
    while (at < OW_KEPT_EXECUTABLES && !serves(trainer, &kept[at], recipe))
        at++;
    if (at == OW_KEPT_EXECUTABLES)
        OW_CHECK(compile_anew(trainer, recipe, &kept[--at], err));
    *out = kept[at];
    memmove(kept + 1, kept, (size_t)at * sizeof *kept);
    kept[0] = *out;
    return OW_OK;
}

static ow_status begin_work(ow_trainer *trainer, ow_recipe recipe, const ow_data *data,
                            ow_rows rows, const ow_number *settings, ow_runtime *lane,
                            ow_work *work, ow_error *err) {
    ow_arena_reset(&trainer->batch_memory);
    trainer->batch = (ow_batch){0};
    ow_drop_begun_work(trainer);
    if (data)
        OW_CHECK(ow_make_batch(data, rows, trainer->backend, &trainer->batch_memory,
                               &trainer->batch, err));
    for (int probes = 0;; probes++) {
        ow_status status = find_executable(trainer, recipe, &work->compiled, err);
        if (status == OW_INVALID_MODEL && data)
            OW_CHECK(ow_require_agreement(data, err));
        OW_CHECK(status);
        ow_executable *executable = work->compiled.executable;
        OW_CHECK(ow_run_begin(lane, executable, &trainer->batch, &work->run, err));
        if (!executable->readings.is_probe)
            return OW_OK;
        if (probes == MAX_PROBES)
            return ow_fail(err, OW_UNSUPPORTED,
                           "'%s' has more than %d shapes in a row that its weights decide",
                           trainer->setup.model->label, MAX_PROBES);
        OW_CHECK(ow_run_probe(trainer, work, settings, err));
    }
}

ow_status ow_work_load(ow_trainer *trainer, ow_work *work, const ow_number *settings,
                       ow_error *err) {
    ow_job job = work->compiled.recipe.job;
    for (int kind = 0; kind < OW_STATE_KINDS; kind++) {
        bool is_needed = kind == OW_WEIGHTS || kind == OW_NARROW_WEIGHTS || job == OW_JOB_APPLY ||
                         (ow_is_accumulated(kind) ? ow_accumulates(job) : job == OW_JOB_STEP);
        if (is_needed)
            OW_CHECK(ow_state_require(&trainer->state, kind, err));
    }
    return ow_run_load(&work->run, trainer->state.views, settings, err);
}

// ---- Parts

void ow_fill_settings(const ow_trainer *trainer, ow_number *settings) {
    const ow_trainer_options *options = &trainer->setup.options;
    const ow_progress *progress = &trainer->progress;
    settings[OW_SETTING_RANDOM_KEY].integer =
        (int64_t)ow_random_key(trainer, OW_DROPOUT_STREAM, progress->steps);
    settings[OW_SETTING_LOSS_SCALE].real = progress->scaler.scale;
    settings[OW_SETTING_LEARNING_RATE].real =
        progress->has_own_rate
            ? progress->own_rate
            : ow_scheduled_rate(options, progress->updates, trainer->schedule_end);
    for (int i = 0; i < OW_MAX_MOMENTS; i++)
        settings[OW_SETTING_CORRECTIONS + i].real =
            ow_bias_correction(options, i, progress->updates + 1);
}

static int64_t first_example(const ow_split_batch *split, ow_rows part) {
    return split->examples_before + part.first - split->rows.first;
}

ow_status ow_begin_part(ow_trainer *trainer, ow_split_batch *split, int64_t index, ow_runtime *lane,
                        ow_error *err) {
    ow_rows part = ow_part_of(split->rows, index, split->parts);
    split->settings[OW_SETTING_FIRST_EXAMPLE].integer = first_example(split, part); // For probes.
    return begin_work(trainer, split->recipe, split->data, part, split->settings, lane,
                      &split->work, err);
}

static ow_split_batch share_out(const ow_setup *setup, ow_recipe recipe, const ow_data *data,
                                ow_rows rows, int64_t parts) {
    ow_portion own = ow_portion_of(setup, recipe.job, rows, parts, setup->replica);
    ow_split_batch split = {recipe,
                            data,
                            own.rows,
                            own.parts,
                            rows.count,
                            .examples_before = own.rows.first - rows.first,
                            .whole_examples = rows.count};
    split.all_parts = split.most_parts = ow_portion_of(setup, recipe.job, rows, parts, 0).parts;
    for (int i = 1; i < setup->replica_count && ow_is_shared_job(setup, recipe.job); i++)
        split.all_parts += ow_portion_of(setup, recipe.job, rows, parts, i).parts;
    return split;
}

static ow_status check_parts(ow_trainer *trainer, ow_split_batch *split, ow_error *err) {
    for (int64_t index = 0; index < split->parts; index++) {
        size_t bytes = 0;
        OW_CHECK(ow_begin_part(trainer, split, index, &trainer->runtime, err));
        if (split->recipe.is_measured)
            OW_CHECK(ow_run_measure(&split->work.run, trainer->state.views, &bytes, err));
        bytes *= (size_t)ow_lanes_for(trainer, split);
        split->block_bytes = bytes > split->block_bytes ? bytes : split->block_bytes;
        for (int i = 0; i < split->work.compiled.share.total_count; i++)
            split->settings[OW_SETTING_TOTALS + i].real +=
                *(const double *)split->work.run.prelude[i].data;
    }
    return OW_OK;
}

ow_status ow_split_begin(ow_trainer *trainer, ow_recipe recipe, const ow_data *data, ow_rows rows,
                         int64_t parts, ow_split_batch *split, ow_error *err) {
    const ow_setup *setup = &trainer->setup;
    *split = share_out(setup, recipe, data, rows, parts);
    ow_fill_settings(trainer, split->settings);
    OW_CHECK(ow_settle_stages_for(trainer, recipe.job, data, rows, parts, err));
    if (recipe.job == OW_JOB_APPLY)
        OW_CHECK(ow_join_reached(trainer, err));
    // An idle replica must still know the form of the loss.
    ow_status status =
        split->parts > 0
            ? check_parts(trainer, split, err)
            : begin_work(trainer, recipe, data, ow_very_first_part(setup, recipe.job, rows, parts),
                         split->settings, &trainer->runtime, &split->work, err);
    OW_CHECK(ow_join_totals(trainer, split, status, err));
    const ow_share *share = &split->work.compiled.share;
    const ow_number *totals = &split->settings[OW_SETTING_TOTALS];
    split->has_labels = !share->counts_labels;
    for (int i = 0; i < share->total_count; i++)
        split->has_labels |= (share->counts_labels >> i & 1) && totals[i].real != 0;
    return OW_OK;
}

void ow_warn_of_interaction(ow_trainer *trainer, const ow_split_batch *split) {
    const char *node = split->work.compiled.share.interaction;
    if (!node || trainer->has_warned_of_parts ||
        (split->all_parts == 1 && trainer->pending.examples == 0))
        return;
    trainer->has_warned_of_parts = true;
    ow_log(&trainer->setup.logger, OW_LOG_WARNING,
           "examples interact at node '%s', so a batch that is taken in parts%s does not give the "
           "whole batch's result",
           node, trainer->setup.replica_count > 1 ? ", as by replicas," : "");
}

ow_status ow_load_part(ow_trainer *trainer, ow_split_batch *split, int64_t index, ow_error *err) {
    ow_rows part = ow_part_of(split->rows, index, split->parts);
    split->settings[OW_SETTING_FIRST_EXAMPLE].integer = first_example(split, part);
    split->settings[OW_SETTING_FRACTION].real =
        split->whole_examples > 0 ? (double)part.count / (double)split->whole_examples : 1;
    return ow_work_load(trainer, &split->work, split->settings, err);
}

ow_status ow_collect_part(ow_trainer *trainer, ow_split_batch *split, int64_t index,
                          ow_error *err) {
    double report[OW_REPORT_LENGTH] = {0};
    if (ow_has_report(split->recipe.job))
        OW_CHECK(ow_await_report(trainer, split, report, err));
    for (int i = 0; i < OW_REPORT_LENGTH; i++)
        split->report[i] += report[i];
    if (split->work.compiled.has_tallies)
        OW_CHECK(ow_add_tallies(trainer, split, err));
    bool has_fetches = split->data && ow_is_last_stage(&trainer->setup);
    return has_fetches ? ow_keep_fetches(trainer, &split->work, index == 0, err) : OW_OK;
}

static ow_status run_parts(ow_trainer *trainer, ow_split_batch *split, ow_error *err) {
    if (trainer->setup.stage_count > 1 && split->parts > 0)
        return ow_run_pipeline(trainer, split, err);
    for (int64_t index = 0; index < split->parts; index++) {
        if (split->parts > 1) // A lone part has already begun.
            OW_CHECK(ow_begin_part(trainer, split, index, &trainer->runtime, err));
        OW_CHECK(ow_load_part(trainer, split, index, err));
        OW_CHECK(ow_run_to_sums(trainer, &split->work, OW_FORWARD, index + 1 == split->parts, err));
        OW_CHECK(ow_collect_part(trainer, split, index, err));
    }
    return OW_OK;
}

ow_status ow_split_run(ow_trainer *trainer, ow_split_batch *split, ow_error *err) {
    if (split->recipe.job == OW_JOB_APPLY && ow_has_peers(&trainer->setup))
        return ow_update_together(trainer, split, err);
    return ow_join_results(trainer, split, run_parts(trainer, split, err), err);
}
