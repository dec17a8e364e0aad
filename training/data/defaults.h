// The inputs that a file published for inference asks for, and that training data seldom holds.
// Each is the same for every example, and is what the PyTorch module assumes when it is left out.
#pragma once

#include "training/data/data.h"

// Whether an input counts along the tokens, as position_ids does, or is the same for each.
bool ow_is_ramp(const char *input);
OW_MUST_USE ow_status ow_give_ramp(ow_data *data, size_t input, int64_t length, ow_arena *arena,
                                   ow_error *err);
// Fills in an input that the caller has left out, if the file or its name gives a default.
OW_MUST_USE ow_status ow_give_default(ow_data *data, size_t input, ow_arena *arena, ow_error *err);
bool ow_log_defaults(const ow_data *data); // Whether it had any to tell of.
