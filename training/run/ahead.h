// While the device runs one step of ow_trainer_fit, the host converts, checks and plans the next
// batch, and queues its upload. Only the settings have to wait for the running step's result.
#pragma once

#include "training/run/split.h"

// The batch that ow_trainer_fit will take next.
typedef struct ow_ahead {
    ow_rows rows; // None if it is not known.
    bool is_ready;
    ow_split_batch split;
    void *report; // On the device: the running step's, which the next batch might overwrite.
} ow_ahead;

// Waits for the report of the part that is running.
OW_MUST_USE ow_status ow_await_report(ow_trainer *trainer, const ow_split_batch *running,
                                      double *report, ow_error *err);
// Begins a step from what was done while the one before it ran, if that was for these rows.
bool ow_take_from_ahead(ow_trainer *trainer, const ow_data *data, ow_rows rows,
                        ow_split_batch *split);
