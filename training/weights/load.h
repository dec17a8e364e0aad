// Starts a trainer from other weights. All are matched and checked before the first is written.
#pragma once

#include "core/base/status.h"

// Gives each tensor to the weight that it names, or fails and changes nothing. `lora_scale` is that
// of the adapter that they are, or 0. `source` is what messages call them.
OW_MUST_USE ow_status ow_take_weights(ow_trainer *trainer, const ow_tensor *tensors, size_t count,
                                      double lora_scale, const char *source, ow_error *err);
