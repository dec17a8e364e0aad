// Looks through the data for values that are not finite.
#pragma once

#include "training/data/batch.h"

// In falling order of how surely each is a mistake: masks hold -inf on purpose.
typedef enum ow_nonfinite {
    OW_NAN,
    OW_PLUS_INFINITY,
    OW_MINUS_INFINITY,
    OW_NONFINITES
} ow_nonfinite;

// A bit for each ow_nonfinite that the model would get in this input for the example in `row`. A
// number that is too large for the input's type counts as the infinity that it becomes.
OW_MUST_USE ow_status ow_find_nonfinite(const ow_data *data, size_t input, int64_t row,
                                        ow_backend *backend, unsigned *found, ow_error *err);
