// Finds where a step's first NaN comes from. The step was skipped, so the weights and the masks are
// as they were: it is run again with each operation on its own, and every result is looked at.
#pragma once

#include "training/run/split.h"

// Always fails, with what it has found.
OW_MUST_USE ow_status ow_find_first_nan(ow_trainer *trainer, const ow_data *data, ow_rows rows,
                                        int64_t parts, ow_error *err);
