// A whole run over a data set. Where it stands is all in the trainer's progress, so that a
// checkpoint from any moment, a callback's too, goes on as the run would have.
#include "training/trainer.h"

#include "training/parallel/ranks.h"
#include "training/parallel/sameness.h"
#include "training/parallel/settle.h"
#include "training/run/intake.h"
#include "training/run/memory.h"
#include "training/setup/structs.h"
#include "training/step.h"

#include <math.h>

#include "core/graph/scalar.h"

enum { CHECKED_PIECE = 64 << 10 }; // Checkpoints depend on it.

typedef struct run {
    ow_trainer *trainer;
    ow_progress *progress;
    const ow_logger *logger;
    ow_fit_options options;
    ow_arena arena; // Not the trainer's, as a callback may call the trainer too.
    ow_data data, validation;
    int64_t *order; // NULL for the data's own.
    int64_t ordered_epoch;
    int64_t last_step; // In the trainer's count.
    int64_t saved_step;
    bool is_stopped; // By a callback, on any rank.
} run;

// ---- The place in the data

// Fisher and Yates's shuffle. The seed and the epoch decide it, so no order need be stored.
static void order_epoch(run *r) {
    r->ordered_epoch = r->progress->epoch;
    uint64_t key = ow_random_key(r->trainer, OW_SHUFFLE_STREAM, r->progress->epoch);
    for (int64_t i = 0; r->order && i < r->data.examples; i++) {
        int64_t other = (int64_t)(ow_hash_of(key, (uint64_t)i) % (uint64_t)(i + 1));
        r->order[i] = r->order[other];
        r->order[other] = i;
    }
}

static ow_rows batch_from(const run *r, int64_t first) {
    return (ow_rows){r->order, first, ow_min_i64(r->options.batch_size, r->data.examples - first)};
}

static void move_on(run *r, int64_t examples) {
    r->progress->examples_taken += examples;
    if (r->progress->examples_taken >= r->data.examples) {
        r->progress->examples_taken = 0;
        r->progress->epoch++;
    }
    if (r->ordered_epoch != r->progress->epoch)
        order_epoch(r);
}

// ---- Before the first step

static ow_status check_options(const ow_fit_options *options, ow_error *err) {
    const char *fault = NULL;
    if (options->batch_size < 1)
        fault = "the batch size must be at least 1";
    else if (options->steps < 0 || options->epochs < 0 || (options->steps && options->epochs))
        fault = "give a number of steps or of epochs, not both, and not below 0";
    else if (options->checkpoint_every < 0 || options->validate_every < 0 || options->patience < 0)
        fault = "checkpoint_every, validate_every and patience must not be below 0";
    else if (options->checkpoint_every && !options->checkpoint_folder)
        fault = "checkpoint_every needs a checkpoint_folder";
    else if ((options->validate_every || options->patience) && !options->validation_data)
        fault = "validate_every and patience need validation_data";
    return fault ? ow_fail(err, OW_INVALID_ARGUMENT, "%s", fault) : OW_OK;
}

static ow_status take_data_set(run *r, const ow_tensor *tensors, size_t count, ow_data *out,
                               ow_error *err) {
    OW_CHECK(ow_take_data_in(r->trainer, OW_JOB_STEP, tensors, count, &r->arena, out, err));
    return ow_require_examples(out, err);
}

static ow_status check_validation_data(run *r, ow_error *err) {
    ow_split_batch split;
    OW_CHECK(take_data_set(r, r->options.validation_data, r->options.validation_count,
                           &r->validation, err));
    return ow_split_for_evaluation(r->trainer, &r->validation, r->options.batch_size, &split, err);
}

static void begin_run(const run *r) {
    ow_progress *progress = r->progress;
    progress->epoch += progress->examples_taken > 0;
    progress->examples_taken = 0;
    progress->run = (ow_run_record){progress->steps, progress->updates, progress->epoch};
}

static void record_data(const run *r) {
    ow_run_record *record = &r->progress->run, before = *record;
    record->examples = r->data.examples;
    record->data_checksum = (int64_t)(ow_data_checksum(&r->data, CHECKED_PIECE) % OW_MAX_COUNT);
    record->batch_size = ow_min_i64(r->options.batch_size, OW_MAX_COUNT);
    record->keeps_order = r->options.keep_order;
    if (before.examples == 0)
        return;
    if (before.data_checksum != record->data_checksum)
        ow_log(r->logger, OW_LOG_WARNING,
               "the data has changed since the checkpoint: it had %" PRId64
               " examples, and has %" PRId64 "; the place in it is kept",
               before.examples, record->examples);
    if (before.batch_size != record->batch_size)
        ow_log(r->logger, OW_LOG_WARNING,
               "the batch size was %" PRId64 " in the checkpoint, and is now %" PRId64
               "; the place in the data is kept",
               before.batch_size, record->batch_size);
    if (before.keeps_order != record->keeps_order)
        ow_log(r->logger, OW_LOG_WARNING,
               "the data was %s in the checkpoint, and is now %s; the place in it is kept",
               before.keeps_order ? "in order" : "shuffled",
               record->keeps_order ? "in order" : "shuffled");
}

// Epochs are counted from the place in the data, so that they hold under a new batch size.
static ow_status find_last_step(run *r, ow_error *err) {
    const ow_progress *progress = r->progress;
    int64_t batch_size = r->options.batch_size,
            epochs_left =
                ow_max_i64(r->options.epochs, 1) - (progress->epoch - progress->run.first_epoch);
    double last = (double)progress->steps;
    if (r->options.steps)
        last = (double)progress->run.first_step + (double)r->options.steps;
    else if (epochs_left > 0)
        last += (double)ow_ceil_div(r->data.examples - progress->examples_taken, batch_size) +
                (double)(epochs_left - 1) * (double)ow_ceil_div(r->data.examples, batch_size);
    if (last > (double)OW_MAX_COUNT)
        return ow_fail(err, OW_INVALID_ARGUMENT, "the %s are too many",
                       r->options.steps ? "steps" : "epochs");
    r->last_step = (int64_t)last;
    return OW_OK;
}

static void place_schedule(const run *r, bool is_resumed) {
    ow_trainer *trainer = r->trainer;
    const ow_run_record *record = &r->progress->run;
    int64_t end = record->first_update + r->last_step - record->first_step;
    if (trainer->setup.options.total_steps != 0)
        return;
    if (is_resumed && trainer->setup.options.schedule != OW_SCHEDULE_CONSTANT &&
        trainer->schedule_end != end)
        ow_log(r->logger, OW_LOG_WARNING,
               "the schedule ended at step %" PRId64 " in the checkpoint, and now ends at %" PRId64,
               trainer->schedule_end, end);
    trainer->schedule_end = end;
}

// Later epochs hold the same examples in batches of the same sizes, so one shows all faults: what
// is left of it and, if the run goes further, what lies before that.
static ow_status check_data(const run *r, ow_error *err) {
    int64_t steps = r->last_step - r->progress->steps, start = r->progress->examples_taken;
    for (int64_t at = start; at < r->data.examples && steps > 0; steps--) {
        ow_rows rows = batch_from(r, at);
        OW_CHECK(ow_check_step(r->trainer, &r->data, rows, err));
        at += rows.count;
    }
    for (int64_t at = 0; at < start && steps > 0; at += batch_from(r, at).count)
        OW_CHECK(ow_check_step(r->trainer, &r->data, batch_from(r, at), err));
    return OW_OK;
}

static ow_status find_place(run *r, ow_error *err) {
    const char *folder = r->options.checkpoint_folder;
    bool is_resumed = r->options.resume;
    if (folder)
        OW_CHECK(ow_open_run_folder(r->trainer, folder, r->options.resume, &is_resumed, err));
    if (folder && is_resumed)
        ow_log(r->logger, OW_LOG_INFO, "resuming from '%s' after step %" PRId64, folder,
               r->progress->steps);
    else if (folder && r->options.resume)
        ow_log(r->logger, OW_LOG_INFO, "'%s' holds no checkpoint; starting afresh", folder);
    if (!is_resumed)
        begin_run(r);
    r->saved_step = r->progress->steps;
    record_data(r);
    r->ordered_epoch = -1;
    move_on(r, 0); // The data may have shrunk.
    OW_CHECK(find_last_step(r, err));
    place_schedule(r, is_resumed && r->progress->steps > 0);
    if (r->progress->steps >= r->last_step)
        ow_log(r->logger, OW_LOG_INFO, "the run has already reached its end");
    return OW_OK;
}

// ---- The run

static bool is_due(const run *r, int64_t every) {
    return every > 0 && (r->progress->steps - r->progress->run.first_step) % every == 0;
}

static bool is_validation_due(const run *r) {
    const ow_progress *progress = r->progress;
    int64_t every = r->options.validate_every;
    if (!r->options.validation_data || progress->steps == progress->run.first_step ||
        progress->steps == progress->run.validated_step)
        return false;
    if (progress->steps >= r->last_step)
        return true;
    // A stop must be quick. Resuming makes up for it.
    return !r->is_stopped && (every ? is_due(r, every) : progress->examples_taken == 0);
}

// A stop on any rank is a stop on all.
static ow_status share_stop(run *r, ow_error *err) {
    double stops = r->is_stopped;
    OW_CHECK(ow_group_sum(ow_world(r->trainer->setup.options.ranks), &stops, 1, err));
    r->is_stopped = stops > 0;
    return OW_OK;
}

static ow_status validate(run *r, ow_error *err) {
    ow_run_record *record = &r->progress->run;
    ow_eval_info info = OW_EVAL_INFO_INIT;
    OW_CHECK(ow_trainer_evaluate(r->trainer, r->options.validation_data,
                                 r->options.validation_count, r->options.batch_size, &info, err));
    bool is_best = isfinite(info.loss) && (!record->best_step || info.loss < record->best_loss);
    record->validated_step = r->progress->steps;
    record->validations_since_best = is_best ? 0 : record->validations_since_best + 1;
    if (is_best) {
        record->best_step = r->progress->steps;
        record->best_loss = info.loss;
    }
    r->saved_step = -1;
    if (r->options.on_validation)
        r->is_stopped |=
            !r->options.on_validation(r->options.context, &info, r->progress->steps, is_best);
    return share_stop(r, err);
}

static ow_status take_step(run *r, ow_error *err) {
    ow_step_info info;
    move_on(r, 0); // A callback may have loaded a checkpoint.
    ow_rows rows = batch_from(r, r->progress->examples_taken);
    bool is_last = r->progress->steps + 1 >= r->last_step;
    r->trainer->ahead.rows = batch_from(r, is_last ? r->data.examples : rows.first + rows.count);
    ow_status status = ow_take_step(r->trainer, &r->data, rows, &info, err);
    r->trainer->ahead.rows = (ow_rows){0};
    if (status != OW_OK && status != OW_DIVERGED)
        return status;
    move_on(r, rows.count);
    if (r->options.on_step)
        r->is_stopped = !r->options.on_step(r->options.context, &info, r->last_step);
    return status == OW_OK ? share_stop(r, err) : status;
}

static ow_status take_steps(run *r, ow_error *err) {
    const ow_run_record *record = &r->progress->run;
    for (;;) {
        if (is_validation_due(r))
            OW_CHECK(ow_context(err, validate(r, err), "validation data"));
        bool has_stalled =
            r->options.patience && record->validations_since_best >= r->options.patience;
        bool ends = r->is_stopped || has_stalled || r->progress->steps >= r->last_step;
        if (r->options.checkpoint_folder && r->saved_step != r->progress->steps &&
            (ends || is_due(r, r->options.checkpoint_every)))
            OW_CHECK(ow_save_in_folder(r->trainer, &r->trainer->checkpoints.of_run, err));
        if (has_stalled)
            ow_log(r->logger, OW_LOG_INFO,
                   "stopping early: the validation loss has not fallen since step %" PRId64,
                   record->best_step);
        if (ends)
            return OW_OK;
        OW_CHECK(take_step(r, err));
    }
}

static ow_status fit(run *r, const ow_tensor *tensors, size_t count, ow_error *err) {
    OW_CHECK(ow_require_same_run(r->trainer->setup.options.ranks, &r->options, err));
    OW_CHECK(check_options(&r->options, err));
    OW_CHECK(take_data_set(r, tensors, count, &r->data, err));
    // By rows that do not depend on where the run stands, so that a resumed one has the same
    // stages.
    OW_CHECK(ow_settle_stages_for(r->trainer, OW_JOB_ACCUMULATE, &r->data, batch_from(r, 0),
                                  r->trainer->setup.options.micro_batches, err));
    if (r->options.validation_data)
        OW_CHECK(ow_context(err, check_validation_data(r, err), "validation data"));
    r->order = r->options.keep_order ? NULL : OW_NEW(&r->arena, int64_t, (size_t)r->data.examples);
    if (!r->order && !r->options.keep_order)
        return ow_out_of_memory(err);
    OW_CHECK(find_place(r, err));
    OW_CHECK(check_data(r, err));
    return take_steps(r, err);
}

ow_status ow_trainer_fit(ow_trainer *trainer, const ow_tensor *data, size_t count,
                         const ow_fit_options *options, ow_error *err) {
    run r = {trainer, &trainer->progress, &trainer->setup.logger, OW_FIT_OPTIONS_INIT};
    OW_CHECK(ow_read_struct(options, &r.options, "ow_fit_options", err));
    if (trainer->is_fitting)
        return ow_fail(err, OW_INVALID_ARGUMENT, "a callback of ow_trainer_fit cannot call it");
    trainer->is_fitting = true;
    ow_status status = fit(&r, data, count, err);
    trainer->is_fitting = false;
    ow_drop_begun_work(trainer);
    ow_folder_release(&trainer->checkpoints.of_run);
    ow_arena_release(&r.arena);
    return status;
}
