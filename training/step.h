// One optimizer step: on a whole batch, or from gradients that were added up.
#pragma once

#include "training/data/batch.h"

// Checks the rows as a step would, and changes nothing.
OW_MUST_USE ow_status ow_check_step(ow_trainer *trainer, const ow_data *data, ow_rows rows,
                                    ow_error *err);
OW_MUST_USE ow_status ow_take_step(ow_trainer *trainer, const ow_data *data, ow_rows rows,
                                   ow_step_info *info, ow_error *err);
