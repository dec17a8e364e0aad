#include "training/run/split.h"

#include "optimizers/schedule.h"
#include "training/parallel/pipeline.h"
#include "training/parallel/replicas.h"
#include "training/parallel/settle.h"
#include "training/run/tallies.h"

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
    return ow_work_begin(trainer, split->recipe, split->data, part, split->settings, lane,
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

// What has split the batch, and how to have it whole.
static ow_text cause_of(const ow_trainer *trainer, const ow_split_batch *split) {
    const ow_setup *setup = &trainer->setup;
    ow_text text = {0};
    if (ow_takes_one_example(setup))
        ow_text_append(&text, "one at a time, as this model's fixed batch size of 1 demands; "
                              "export it with a dynamic first axis");
    else if (split->recipe.job == OW_JOB_EVALUATE)
        ow_text_append(&text, "in several batches; evaluate with a batch size of %" PRId64,
                       split->examples);
    else if (!ow_has_loss(split->recipe.job) && split->recipe.job != OW_JOB_HALVES)
        ow_text_append(&text, "in the parts that the memory limit needs; raise it");
    else if (split->all_parts == 1)
        ow_text_append(&text, "in parts that are accumulated; take one step on them all");
    else if (setup->replica_count > 1)
        ow_text_append(&text, "on several replicas; train without replicas or micro-batches");
    else
        ow_text_append(&text,
                       "in micro-batches; train without them (--recompute saves memory too)");
    return text;
}

static ow_status require_independence(ow_trainer *trainer, ow_split_batch *split, ow_error *err) {
    const ow_pending *pending = &trainer->pending;
    int64_t examples = split->examples; // With those of the caller's other parts of the step.
    if (split->recipe.job == OW_JOB_ACCUMULATE)
        examples = ow_max_i64(examples + pending->examples - pending->own_examples,
                              pending->announced_examples);
    if ((split->all_parts == 1 && examples == split->examples) ||
        trainer->setup.options.local_batches)
        return OW_OK;
    OW_CHECK(ow_work_survey(trainer, &split->work, examples, err));
    const char *node = split->work.compiled.interaction;
    if (!node)
        return OW_OK;
    return ow_fail(err, OW_UNSUPPORTED,
                   "examples interact at node '%s', so the result would change if they were taken "
                   "%s, or pass --local-batches (local_batches) to let each part be a batch of its "
                   "own",
                   node, cause_of(trainer, split).chars);
}

// Each part is begun here, and again when it runs. The first cannot run before the last is counted,
// and keeping them all begun would hold the memory that parts are there to save.
static ow_status check_parts(ow_trainer *trainer, ow_split_batch *split, ow_error *err) {
    for (int64_t index = 0; index < split->parts; index++) {
        size_t bytes = 0;
        OW_CHECK(ow_begin_part(trainer, split, index, &trainer->runtime, err));
        OW_CHECK(require_independence(trainer, split, err));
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
    ow_status status = split->parts > 0
                           ? check_parts(trainer, split, err)
                           : ow_work_begin(trainer, recipe, data,
                                           ow_very_first_part(setup, recipe.job, rows, parts),
                                           split->settings, &trainer->runtime, &split->work, err);
    OW_CHECK(ow_join_totals(trainer, split, status, err));
    const ow_share *share = &split->work.compiled.share;
    const ow_number *totals = &split->settings[OW_SETTING_TOTALS];
    split->has_labels = !share->counts_labels;
    for (int i = 0; i < share->total_count; i++)
        split->has_labels |= (share->counts_labels >> i & 1) && totals[i].real != 0;
    return OW_OK;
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
    if (split->joined)
        OW_CHECK(ow_collect_rows(&split->work, ow_part_of(split->rows, index, split->parts),
                                 split->rows, split->joined, err));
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
        if (split->recipe.job == OW_JOB_STEP)
            OW_CHECK(ow_reserve_fetches(trainer, &split->work, err));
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
