// Cuts a trainer's model into stages when its state is first needed.
#pragma once

#include "training/compile/job.h"
#include "training/data/batch.h"

// Cuts the model into stages, unless that is done, by the first part of these rows. Collective.
OW_MUST_USE ow_status ow_settle_stages_for(ow_trainer *trainer, ow_job job, const ow_data *data,
                                           ow_rows rows, int64_t parts, ow_error *err);
// The same for a call that has no batch.
static inline ow_status ow_require_stages(ow_trainer *trainer, ow_error *err) {
    return ow_settle_stages_for(trainer, OW_JOB_APPLY, NULL, (ow_rows){0}, 1, err);
}
