// Finds or compiles the graph that runs a job on some rows.
#pragma once

#include "core/runtime/run.h"
#include "training/compile/compile.h"
#include "training/data/batch.h"

enum { OW_KEPT_EXECUTABLES = 16 };

// A job that has been compiled for some rows, and whose prelude has passed them.
typedef struct ow_work {
    ow_compiled compiled;
    ow_run run;
} ow_work;

// A batch between ow_trainer_forward and ow_trainer_backward.
typedef struct ow_halfway {
    bool is_begun;
    ow_work work;     // Not loaded in a replica that is idle.
    ow_rows rows;     // This replica's,
    int64_t examples; // of this many.
} ow_halfway;

// Makes the rows the trainer's batch, and runs their prelude in `lane`. `data` is NULL for a job
// that has no batch. Only probes read the settings.
OW_MUST_USE ow_status ow_work_begin(ow_trainer *trainer, ow_recipe recipe, const ow_data *data,
                                    ow_rows rows, const ow_number *settings, ow_runtime *lane,
                                    ow_work *work, ow_error *err);
// Right after that, finds whether examples interact in a batch of so many that holds these rows.
OW_MUST_USE ow_status ow_work_survey(ow_trainer *trainer, ow_work *work, int64_t examples,
                                     ow_error *err);
// Readies the device for it.
OW_MUST_USE ow_status ow_work_load(ow_trainer *trainer, ow_work *work, const ow_number *settings,
                                   ow_error *err);
// Adds the named outputs of work that has run.
OW_MUST_USE ow_status ow_collect_results(const ow_work *work, ow_tensors *set, ow_error *err);
// The same for work on a `part` of the rows. Each output has rows, and gets room for `all` at
// first.
OW_MUST_USE ow_status ow_collect_rows(const ow_work *work, ow_rows part, ow_rows all,
                                      ow_tensors *set, ow_error *err);

// The bytes of the block that OW_JOB_APPLY needs. Work that has begun stays as it is.
OW_MUST_USE ow_status ow_measure_update(ow_trainer *trainer, size_t *bytes, ow_error *err);

// Work that was begun, and left for a later call, is void once anything else uses the runtime.
void ow_drop_begun_work(ow_trainer *trainer);
void ow_forget_executables(ow_trainer *trainer);
