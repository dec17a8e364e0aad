// Writes weights as safetensors, by PyTorch's names.
#pragma once

#include "training/setup/state.h"

#include <stdio.h>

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
// The same for a tensor that has its own data.
OW_MUST_USE ow_status ow_weight_file_add_tensor(ow_trainer *trainer, ow_weight_file *file,
                                                ow_tensor tensor, ow_error *err);
OW_MUST_USE ow_status ow_weight_file_write(ow_weight_file *file, FILE *stream, ow_error *err);

// A save keeps the work even where ow_trainer_check_names fails, and tells the log so.
void ow_warn_of_made_up_names(const ow_trainer *trainer, const char *path);
