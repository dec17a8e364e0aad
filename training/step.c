// One optimizer step, on a batch that is whole or in micro-batches.
#include "training/trainer.h"

#include "core/base/clock.h"

#include <math.h>

enum { MAX_FAILURES = 10 };

static ow_status begin_step(ow_trainer *trainer, const ow_data *data, ow_rows rows,
                            ow_split_batch *split, ow_error *err) {
    const ow_trainer_options *options = &trainer->setup.options;
    if (options->schedule != OW_SCHEDULE_CONSTANT && trainer->schedule_end == 0)
        return ow_fail(err, OW_INVALID_ARGUMENT,
                       "this schedule needs total_steps, to know where it ends");
    bool has_parts = options->micro_batches > 1;
    if (has_parts)
        OW_CHECK(ow_require_examples(data, err));
    return ow_split_begin(trainer, has_parts ? OW_JOB_ACCUMULATE : OW_JOB_STEP, data, rows,
                          options->micro_batches, split, err);
}

ow_status ow_check_step(ow_trainer *trainer, const ow_data *data, ow_rows rows, ow_error *err) {
    ow_split_batch split;
    return begin_step(trainer, data, rows, &split, err);
}

static ow_status apply_sums(ow_trainer *trainer, double *norm, ow_error *err) {
    ow_split_batch split;
    OW_CHECK(ow_split_begin(trainer, OW_JOB_APPLY, NULL, (ow_rows){0}, 1, &split, err));
    OW_CHECK(ow_split_run(trainer, &split, err));
    *norm = split.report[OW_REPORT_NORM];
    return OW_OK;
}

static ow_status record(ow_trainer *trainer, bool has_labels, ow_step_info *info, ow_error *err) {
    const ow_trainer_options *options = &trainer->setup.options;
    ow_progress *progress = &trainer->progress;
    info->step = ++progress->steps;
    info->gradients_finite = !has_labels || isfinite(info->grad_norm);
    info->skipped = !has_labels || !info->gradients_finite;
    if (!has_labels)
        return OW_OK;
    progress->updates += !info->skipped;
    bool has_failed = info->skipped && !ow_scaler_can_fall(&progress->scaler, options);
    progress->failures = has_failed ? progress->failures + 1 : 0;
    ow_scaler_update(&progress->scaler, options, info->gradients_finite);
    if (progress->failures < MAX_FAILURES)
        return OW_OK;
    return ow_fail(err, OW_DIVERGED,
                   "the gradients were not finite in %d steps in a row, up to step %" PRId64
                   "; lower the learning rate, or look for NaN in the data",
                   MAX_FAILURES, info->step);
}

static ow_status take_step(ow_trainer *trainer, const ow_data *data, ow_rows rows,
                           ow_step_info *info, ow_error *err) {
    double start = ow_seconds();
    ow_split_batch split;
    *info = (ow_step_info)OW_STEP_INFO_INIT;
    OW_CHECK(begin_step(trainer, data, rows, &split, err));
    info->examples = rows.count;
    info->learning_rate = split.settings[OW_SETTING_LEARNING_RATE].real;
    info->loss_scale = split.settings[OW_SETTING_LOSS_SCALE].real;
    info->loss = info->grad_norm = NAN;
    if (split.has_labels) {
        OW_CHECK(ow_split_run(trainer, &split, err));
        info->loss = split.report[OW_REPORT_LOSS];
        info->grad_norm = split.report[OW_REPORT_NORM];
        if (split.job == OW_JOB_ACCUMULATE)
            OW_CHECK(apply_sums(trainer, &info->grad_norm, err));
    }
    info->seconds = ow_seconds() - start;
    return record(trainer, split.has_labels, info, err);
}

ow_status ow_take_step(ow_trainer *trainer, const ow_data *data, ow_rows rows, ow_step_info *info,
                       ow_error *err) {
    ow_watch_step(trainer);
    ow_status status = take_step(trainer, data, rows, info, err);
    ow_end_watching_step(trainer);
    return status;
}

ow_status ow_trainer_step(ow_trainer *trainer, const ow_tensor *batch, size_t count,
                          ow_step_info *info, ow_error *err) {
    ow_data data;
    ow_step_info result;
    OW_CHECK(ow_take_data(trainer, OW_JOB_STEP, batch, count, &data, err));
    ow_status status = ow_take_step(trainer, &data, ow_all_rows(&data), &result, err);
    ow_write_struct(&result, info);
    return status;
}
