// Finds each weight's tensor among those of a file, which may name it otherwise.
#pragma once

#include "training/setup/setup.h"

typedef struct ow_matcher {
    ow_table by_name;
    ow_text ours, theirs; // The prefixes in which the trainer's names and the tensors' differ.
} ow_matcher;

// Borrows the tensors. Fails unless one of them names a weight.
OW_MUST_USE ow_status ow_match_weights(const ow_setup *setup, const ow_tensor *tensors,
                                       size_t count, ow_arena *arena, ow_matcher *out,
                                       ow_error *err);

// Lets the functions below find what PEFT has named after its wrappers, given the adapter's
// target_parameters.
OW_MUST_USE ow_status ow_match_wrapped(ow_matcher *m, const ow_setup *setup,
                                       const ow_table *targets, ow_arena *arena, ow_error *err);

// The tensor for the weight of this name, or NULL.
const ow_tensor *ow_tensor_for(const ow_matcher *m, const char *name);
// The same for the matrix of its adapter that has this ending, such as OW_LORA_A.
const ow_tensor *ow_matrix_for(const ow_matcher *m, const char *name, const char *ending);
