// Refuses labels that the loss would take without complaint, but that cannot be what was meant.
#pragma once

#include "training/data/data.h"

// Whether the labels stand against the tokens as the loss expects: a language model must learn the
// next token, and neither the one that it reads nor the one after next. It reads only the first
// few.
OW_MUST_USE ow_status ow_check_label_shift(const ow_data *data, ow_error *err);
