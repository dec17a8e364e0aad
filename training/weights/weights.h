// What the ways of giving a trainer other weights share.
#pragma once

#include "training/setup/names.h"
#include "training/trainer.h"

// After this, writing a dense view of the slot's own type to its weight needs no more memory. The
// graphs hold a copy of a constant, so for one of those they are dropped.
OW_MUST_USE ow_status ow_prepare_to_write(ow_trainer *trainer, size_t index, ow_error *err);

// Gives each tensor to the weight that it names, or fails and changes nothing. `lora_scale` is that
// of the adapter that they are, or 0. `source` is what messages call them.
OW_MUST_USE ow_status ow_take_weights(ow_trainer *trainer, const ow_tensor *tensors, size_t count,
                                      double lora_scale, const char *source, ow_error *err);

// Takes an adapter's tensors, from a file in `folder`, by the configuration that lies beside it.
OW_MUST_USE ow_status ow_take_adapter(ow_trainer *trainer, const ow_tensors *tensors,
                                      const char *folder, const char *source, ow_error *err);

#define OW_ADAPTER_WEIGHTS "adapter_model.safetensors"

// Weights to be written under any names, each with its adapter merged. A zeroed one is empty.
typedef struct ow_weight_file {
    ow_state *state;
    OW_LIST(ow_tensor) tensors;
    OW_LIST(const ow_named_weight *) sources;
} ow_weight_file;

// Takes its memory from the trainer's call. A name that is NULL means that memory ran out.
OW_MUST_USE ow_status ow_weight_file_add(ow_trainer *trainer, ow_weight_file *file,
                                         const ow_named_weight *named, const char *name,
                                         ow_error *err);
OW_MUST_USE ow_status ow_weight_file_save(ow_weight_file *file, const char *path, ow_error *err);
