#include "training/run/ahead.h"

#include "training/trainer.h"

// Whatever still reads the running step's tensors, or chooses by its memory, rules it out. So does
// a probe, which needs the next step's random key.
static bool may_work_ahead(const ow_trainer *trainer, const ow_split_batch *running) {
    return trainer->ahead.rows.count > 0 && running->recipe.job == OW_JOB_STEP &&
           trainer->batch.found_count == 0 && trainer->fetches.count == 0 &&
           trainer->setup.options.memory_limit == 0;
}

ow_status ow_await_report(ow_trainer *trainer, const ow_split_batch *running, double *report,
                          ow_error *err) {
    ow_backend *backend = trainer->backend;
    ow_ahead *ahead = &trainer->ahead;
    const size_t bytes = OW_REPORT_LENGTH * sizeof *report;
    // The weights have moved by now, so a lack of memory must not fail the step.
    if (!may_work_ahead(trainer, running) ||
        (!ahead->report && backend->allocate(backend, bytes, &ahead->report, NULL) != OW_OK))
        return ow_run_fetch(&running->work.run, 0, report, err);
    OW_CHECK(backend->copy(backend, ahead->report, ow_run_result(&running->work.run, 0)->data,
                           bytes, err));
    // A failure here belongs to the next step, which will meet it again.
    ahead->is_ready =
        ow_split_begin(trainer, running->recipe, running->data, ahead->rows, 1, &ahead->split,
                       NULL) == OW_OK &&
        ow_work_load(trainer, &ahead->split.work, ahead->split.settings, NULL) == OW_OK;
    return backend->download(backend, report, ahead->report, bytes, err);
}

bool ow_take_from_ahead(ow_trainer *trainer, const ow_data *data, ow_rows rows,
                        ow_split_batch *split) {
    const ow_split_batch *ready = &trainer->ahead.split;
    if (!trainer->ahead.is_ready || ready->data != data || ready->rows.first != rows.first ||
        ready->rows.count != rows.count)
        return false;
    trainer->ahead.is_ready = false;
    *split = *ready;
    ow_fill_settings(trainer, split->settings);
    return true;
}
