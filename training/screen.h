// Screens data for a NaN or an infinity that would cost a step or spoil an evaluation.
#pragma once

#include "training/data/batch.h"

// Fails, naming the tensor and the row, if one of these rows holds such a value and for that has a
// loss or, in a job with gradients, a gradient that is not finite. It reads no other row, so a
// mapped file takes no more memory than using the rows does. It is collective.
OW_MUST_USE ow_status ow_screen_rows(ow_trainer *trainer, bool has_gradients, const ow_data *data,
                                     ow_rows rows, ow_error *err);
