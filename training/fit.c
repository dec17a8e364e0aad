// A whole run over a data set.
#include "training/trainer.h"

#include <math.h>

#include "core/graph/scalar.h"

typedef struct run {
    ow_trainer *trainer;
    ow_fit_options options;
    ow_data data;
    int64_t *order; // Of the present epoch; NULL for the data's own.
    int64_t steps;
} run;

// Fisher and Yates's shuffle. The seed and the epoch decide it, so no order need be stored.
static void order_epoch(const run *r) {
    uint64_t key = ow_random_key(r->trainer, OW_SHUFFLE_STREAM, r->trainer->progress.epoch);
    for (int64_t i = 0; r->order && i < r->data.examples; i++) {
        int64_t other = (int64_t)(ow_hash_of(key, (uint64_t)i) % (uint64_t)(i + 1));
        r->order[i] = r->order[other];
        r->order[other] = i;
    }
}

static ow_rows batch_from(const run *r, int64_t first) {
    return (ow_rows){r->order, first, ow_min_i64(r->options.batch_size, r->data.examples - first)};
}

static ow_status count_steps(run *r, ow_error *err) {
    const ow_fit_options *options = &r->options;
    if (options->batch_size < 1)
        return ow_fail(err, OW_INVALID_ARGUMENT, "the batch size must be at least 1");
    if (options->steps < 0 || options->epochs < 0 || (options->steps && options->epochs))
        return ow_fail(err, OW_INVALID_ARGUMENT,
                       "give a number of steps or of epochs, not both, and not below 0");
    r->steps = options->steps;
    if (!r->steps && __builtin_mul_overflow(ow_ceil_div(r->data.examples, options->batch_size),
                                            ow_max_i64(options->epochs, 1), &r->steps))
        return ow_fail(err, OW_INVALID_ARGUMENT, "%" PRId64 " epochs are too many",
                       options->epochs);
    return OW_OK;
}

// Later epochs hold the same examples in batches of the same sizes, so the first shows all faults.
static ow_status check_data(const run *r, ow_error *err) {
    int64_t first = 0;
    for (int64_t step = 0; step < r->steps && first < r->data.examples; step++) {
        ow_rows rows = batch_from(r, first);
        OW_CHECK(ow_check_step(r->trainer, &r->data, rows, err));
        first += rows.count;
    }
    return OW_OK;
}

static ow_status take_steps(const run *r, ow_error *err) {
    ow_progress *progress = &r->trainer->progress;
    bool goes_on = true;
    for (int64_t step = 0; step < r->steps && goes_on; step++) {
        ow_step_info info;
        ow_rows rows = batch_from(r, progress->examples_taken);
        ow_status status = ow_take_step(r->trainer, &r->data, rows, &info, err);
        if (status != OW_OK && status != OW_DIVERGED)
            return status;
        progress->examples_taken += rows.count;
        if (progress->examples_taken == r->data.examples) {
            progress->examples_taken = 0;
            progress->epoch++;
            order_epoch(r);
        }
        if (r->options.on_step)
            goes_on =
                r->options.on_step(r->options.context, &info, info.step + r->steps - step - 1);
        OW_CHECK(status);
    }
    return OW_OK;
}

static ow_status fit(run *r, const ow_tensor *tensors, size_t count, ow_arena *arena,
                     ow_error *err) {
    ow_trainer *trainer = r->trainer;
    const ow_setup *setup = &trainer->setup;
    OW_CHECK(ow_match_data(setup, setup->inputs.count, tensors, count, arena, &r->data, err));
    OW_CHECK(ow_require_examples(&r->data, err));
    OW_CHECK(count_steps(r, err));
    r->order = r->options.keep_order ? NULL : OW_NEW(arena, int64_t, (size_t)r->data.examples);
    if (!r->order && !r->options.keep_order)
        return ow_out_of_memory(err);
    if (setup->options.total_steps == 0)
        trainer->schedule_end = trainer->progress.updates + r->steps;
    trainer->progress.epoch += trainer->progress.examples_taken > 0;
    trainer->progress.examples_taken = 0;
    order_epoch(r);
    OW_CHECK(check_data(r, err));
    return take_steps(r, err);
}

ow_status ow_trainer_fit(ow_trainer *trainer, const ow_tensor *data, size_t count,
                         const ow_fit_options *options, ow_error *err) {
    run r = {trainer, OW_FIT_OPTIONS_INIT};
    OW_CHECK(ow_read_struct(options, &r.options, "ow_fit_options", err));
    ow_arena arena = {0}; // Not the trainer's, as the callback may call the trainer too.
    ow_status status = fit(&r, data, count, &arena, err);
    ow_arena_release(&arena);
    return status;
}
