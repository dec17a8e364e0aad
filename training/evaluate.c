// The calls that run the model and change nothing.
#include "training/trainer.h"

#include "core/io/tensors.h"
#include "training/parallel/pipeline.h"
#include "training/run/intake.h"
#include "training/run/memory.h"
#include "training/run/tallies.h"
#include "training/setup/structs.h"

#include <math.h>

ow_status ow_trainer_evaluate(ow_trainer *trainer, const ow_tensor *tensors, size_t count,
                              int64_t batch_size, ow_eval_info *info, ow_error *err) {
    if (batch_size < 0)
        return ow_fail(err, OW_INVALID_ARGUMENT, "the batch size must not be below 0");
    ow_data data;
    OW_CHECK(ow_take_data(trainer, OW_JOB_EVALUATE, tensors, count, &data, err));
    if (batch_size > 0 || data.examples == 0)
        OW_CHECK(ow_require_examples(&data, err));
    ow_split_batch split;
    OW_CHECK(ow_split_for_evaluation(trainer, &data, batch_size, &split, err));
    OW_CHECK(ow_split_run(trainer, &split, err));

    const ow_compiled *compiled = &split.work.compiled;
    ow_eval_info result = OW_EVAL_INFO_INIT;
    result.examples = data.examples;
    result.loss = split.report[OW_REPORT_LOSS];
    result.labels = compiled->share.total_count ? split.settings[OW_SETTING_TOTALS].real
                                                : (double)data.examples;
    result.accuracy = split.report[OW_REPORT_LABELS] > 0
                          ? split.report[OW_REPORT_CORRECT] / split.report[OW_REPORT_LABELS]
                          : NAN;
    result.perplexity = compiled->predicts_tokens ? exp(result.loss) : NAN;
    result.f1 = ow_f1_score(&split);
    ow_write_struct(&result, info);
    return OW_OK;
}

// Lowers the loss scale until the gradients are finite, as training would over several steps.
static ow_status run_until_finite(ow_trainer *trainer, ow_split_batch *split, ow_error *err) {
    const ow_trainer_options *options = &trainer->setup.options;
    ow_scaler scaler = trainer->progress.scaler;
    for (;;) {
        OW_CHECK(ow_split_run(trainer, split, err));
        if (isfinite(split->report[OW_REPORT_NORM]) || !ow_scaler_can_fall(&scaler, options))
            return OW_OK;
        ow_scaler_update(&scaler, options, false);
        split->settings[OW_SETTING_LOSS_SCALE].real = scaler.scale;
        memset(split->report, 0, sizeof split->report);
    }
}

static ow_status run(ow_trainer *trainer, ow_job job, const ow_tensor *batch, size_t count,
                     ow_tensors *set, ow_error *err) {
    ow_data data;
    ow_split_batch split;
    OW_CHECK(ow_take_data(trainer, job, batch, count, &data, err));
    OW_CHECK(ow_split_begin(trainer, (ow_recipe){job, trainer->setup.options.recompute}, &data,
                            ow_all_rows(&data), 1, &split, err));
    OW_CHECK(run_until_finite(trainer, &split, err));
    if (job == OW_JOB_GRADIENTS) {
        void *loss = NULL;
        OW_CHECK(ow_tensors_add(set, "loss", &(ow_view){.dtype = OW_F32}, &loss, err));
        *(float *)loss = (float)split.report[OW_REPORT_LOSS];
    }
    OW_CHECK(trainer->setup.stage_count > 1 ? ow_collect_from_stages(trainer, &split.work, set, err)
                                            : ow_collect_results(&split.work, set, err));
    for (size_t i = 0; i < trainer->fetches.count; i++) {
        const ow_tensor *fetched = &trainer->fetches.tensors[i];
        ow_view view = ow_tensor_view(fetched), copy = view;
        if (ow_tensors_find(set, fetched->name))
            continue;
        OW_CHECK(ow_tensors_add(set, fetched->name, &view, &copy.data, err));
        ow_view_copy(&view, &copy);
    }
    return OW_OK;
}

ow_status ow_trainer_run(ow_trainer *trainer, ow_run_mode mode, const ow_tensor *batch,
                         size_t count, ow_tensors **out, ow_error *err) {
    static const ow_job jobs[] = {[OW_RUN_INFERENCE] = OW_JOB_INFER,
                                  [OW_RUN_AS_EXPORTED] = OW_JOB_FORWARD,
                                  [OW_RUN_GRADIENTS] = OW_JOB_GRADIENTS};
    *out = NULL;
    if ((size_t)mode >= OW_COUNT(jobs))
        return ow_fail(err, OW_INVALID_ARGUMENT, "%d is no ow_run_mode", mode);
    OW_CHECK(ow_tensors_create(out, err));
    ow_status status = run(trainer, jobs[mode], batch, count, *out, err);
    if (status != OW_OK) {
        ow_tensors_destroy(*out);
        *out = NULL;
    }
    return status;
}
