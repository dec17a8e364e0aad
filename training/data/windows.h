// One flat run of tokens as a data set. The windows follow each other, so together they are the
// same memory with another shape.
#pragma once

#include "training/data/data.h"

// Fills in the inputs that the setup's window makes of a flat tensor of tokens, and of the tensors
// that run along with it.
OW_MUST_USE ow_status ow_cut_windows(ow_data *data, const ow_tensor *tensors, size_t count,
                                     ow_arena *arena, ow_error *err);
