// Runs a job on a batch: finds or compiles its graph, and takes the batch in parts.
#include "training/trainer.h"

#include "optimizers/schedule.h"
#include "training/scores.h"

ow_status ow_take_data(ow_trainer *trainer, ow_job job, const ow_tensor *tensors, size_t count,
                       ow_data *out, ow_error *err) {
    const ow_setup *setup = &trainer->setup;
    bool needs_labels = job != OW_JOB_INFER && job != OW_JOB_FORWARD;
    ow_arena_reset(&trainer->call_memory);
    return ow_match_data(setup, needs_labels ? setup->inputs.count : setup->model->inputs.count,
                         tensors, count, &trainer->call_memory, out, err);
}

static ow_status compile_anew(ow_trainer *trainer, ow_job job, ow_compiled *entry, ow_error *err) {
    const ow_setup *setup = &trainer->setup;
    if (entry->executable)
        ow_runtime_forget(&trainer->runtime, entry->executable);
    ow_executable_destroy(entry->executable);
    const ow_logger *logger = trainer->has_warned_of_loss ? NULL : &setup->logger;
    ow_range_begin(&trainer->ranges, OW_COMPILING, NULL, NULL);
    ow_status status =
        ow_compile(setup, job, &trainer->batch, trainer->reached, logger, entry, err);
    ow_range_end(&trainer->ranges);
    trainer->has_warned_of_loss |= job != OW_JOB_INFER && job != OW_JOB_FORWARD;
    return ow_context(err, status, "compiling '%s' for %s", setup->model->label,
                      job == OW_JOB_APPLY ? "an update"
                                          : ow_batch_text(setup, &trainer->batch).chars);
}

static ow_status find_executable(ow_trainer *trainer, ow_job job, ow_compiled *out, ow_error *err) {
    ow_compiled *kept = trainer->compiled;
    int at = 0;
    while (at < OW_KEPT_EXECUTABLES && !(kept[at].executable && kept[at].job == job &&
                                         ow_executable_bind(kept[at].executable, &trainer->batch)))
        at++;
    if (at == OW_KEPT_EXECUTABLES)
        OW_CHECK(compile_anew(trainer, job, &kept[--at], err));
    *out = kept[at];
    memmove(kept + 1, kept, (size_t)at * sizeof *kept);
    kept[0] = *out;
    return OW_OK;
}

ow_status ow_work_begin(ow_trainer *trainer, ow_job job, const ow_data *data, ow_rows rows,
                        ow_work *work, ow_error *err) {
    ow_arena_reset(&trainer->batch_memory);
    trainer->batch = (ow_batch){0};
    if (data)
        OW_CHECK(ow_make_batch(data, rows, trainer->backend, &trainer->batch_memory,
                               &trainer->batch, err));
    OW_CHECK(find_executable(trainer, job, &work->compiled, err));
    return ow_run_begin(&trainer->runtime, work->compiled.executable, &trainer->batch, &work->run,
                        err);
}

ow_status ow_work_run(ow_trainer *trainer, ow_work *work, const ow_number *settings,
                      ow_error *err) {
    ow_job job = work->compiled.job;
    for (int kind = 0; kind < OW_STATE_KINDS; kind++) {
        bool is_needed = kind == OW_WEIGHTS || job == OW_JOB_APPLY ||
                         job == (kind == OW_GRADIENT_SUMS ? OW_JOB_ACCUMULATE : OW_JOB_STEP);
        if (is_needed)
            OW_CHECK(ow_state_require(&trainer->state, kind, err));
    }
    OW_CHECK(ow_run_load(&work->run, trainer->state.views, settings, err));
    return ow_run_phases(&work->run, OW_FORWARD, OW_UPDATE, err);
}

// ---- Parts

static void fill_settings(const ow_trainer *trainer, ow_number *settings) {
    const ow_trainer_options *options = &trainer->setup.options;
    const ow_progress *progress = &trainer->progress;
    settings[OW_SETTING_RANDOM_KEY].integer =
        (int64_t)ow_random_key(trainer, OW_DROPOUT_STREAM, progress->steps);
    settings[OW_SETTING_LOSS_SCALE].real = progress->scaler.scale;
    settings[OW_SETTING_LEARNING_RATE].real =
        ow_scheduled_rate(options, progress->updates, trainer->schedule_end);
    for (int i = 0; i < OW_MAX_MOMENTS; i++)
        settings[OW_SETTING_CORRECTIONS + i].real =
            ow_bias_correction(options, i, progress->updates + 1);
}

static ow_status begin_part(ow_trainer *trainer, ow_split_batch *split, int64_t index,
                            ow_error *err) {
    ow_rows part = ow_part_of(split->rows, index, split->parts);
    split->settings[OW_SETTING_FIRST_EXAMPLE].integer = part.first - split->rows.first;
    split->settings[OW_SETTING_FRACTION].real =
        split->parts == 1 ? 1 : (double)part.count / (double)split->rows.count;
    return ow_work_begin(trainer, split->job, split->data, part, &split->work, err);
}

ow_status ow_split_begin(ow_trainer *trainer, ow_job job, const ow_data *data, ow_rows rows,
                         int64_t parts, ow_split_batch *split, ow_error *err) {
    *split = (ow_split_batch){job, data, rows, ow_max_i64(1, ow_min_i64(parts, rows.count))};
    fill_settings(trainer, split->settings);
    const ow_share *share = &split->work.compiled.share;
    ow_number *totals = &split->settings[OW_SETTING_TOTALS];
    for (int64_t index = 0; index < split->parts; index++) {
        OW_CHECK(begin_part(trainer, split, index, err));
        for (int i = 0; i < share->total_count; i++)
            totals[i].real += *(const double *)split->work.run.prelude[i].data;
    }
    split->has_labels = !share->counts_labels;
    for (int i = 0; i < share->total_count; i++)
        split->has_labels |= (share->counts_labels >> i & 1) && totals[i].real != 0;
    if (split->parts > 1 && share->interaction && !trainer->has_warned_of_parts) {
        trainer->has_warned_of_parts = true;
        ow_log(
            &trainer->setup.logger, OW_LOG_WARNING,
            "examples interact at node '%s', so a batch that is taken in parts does not give the "
            "whole batch's result",
            share->interaction);
    }
    return OW_OK;
}

ow_status ow_split_run(ow_trainer *trainer, ow_split_batch *split, ow_error *err) {
    for (int64_t index = 0; index < split->parts; index++) {
        if (split->parts > 1) // A lone part has already begun.
            OW_CHECK(begin_part(trainer, split, index, err));
        OW_CHECK(ow_work_run(trainer, &split->work, split->settings, err));
        if (split->job == OW_JOB_INFER || split->job == OW_JOB_FORWARD)
            continue;
        double report[OW_REPORT_LENGTH];
        OW_CHECK(ow_run_fetch(&split->work.run, 0, report, err));
        for (int i = 0; i < OW_REPORT_LENGTH; i++)
            split->report[i] += report[i];
        if (split->work.compiled.has_tallies)
            OW_CHECK(ow_add_tallies(trainer, split, err));
    }
    return OW_OK;
}
