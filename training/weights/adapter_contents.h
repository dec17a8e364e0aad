// Chooses what an adapter's folder must hold for the base model to become the trained one.
#pragma once

#include "training/weights/save.h"

typedef OW_LIST(const char *) ow_module_list;

typedef struct ow_adapter_contents {
    ow_weight_file file;
    ow_module_list targets;        // The modules that have low-rank matrices,
    ow_module_list copied_modules; // and those that are there whole.
    ow_module_list stacks;      // The experts' weights that have low-rank matrices, in their order.
    bool are_targets_ambiguous; // PEFT would also take another module's path for a target's.
    bool are_all_fan_in;
    bool has_biases; // Outside the modules that are whole.
    const char *task_type;
} ow_adapter_contents;

// Takes its memory from the trainer's call.
OW_MUST_USE ow_status ow_choose_adapter_contents(ow_trainer *trainer, ow_adapter_contents *out,
                                                 ow_error *err);
