// Reads and writes one weight, gradient or moment, by PyTorch's name and in PyTorch's shape.
#pragma once

#include "core/base/status.h"

// After this, writing a dense view of the slot's own type to its weight needs no more memory. The
// graphs hold a copy of a constant, so for one of those they are dropped.
OW_MUST_USE ow_status ow_prepare_to_write(ow_trainer *trainer, size_t index, ow_error *err);
