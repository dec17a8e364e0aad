// The folder in which PEFT keeps an adapter: its matrices, and a configuration in JSON.
#pragma once

#include "core/base/status.h"

#define OW_ADAPTER_WEIGHTS "adapter_model.safetensors"

// Takes an adapter's tensors, from a file in `folder`, by the configuration that lies beside it.
OW_MUST_USE ow_status ow_take_adapter(ow_trainer *trainer, const ow_tensors *tensors,
                                      const char *folder, const char *source, ow_error *err);
