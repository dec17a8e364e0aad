// The caller's tensors: matched with the model's inputs, and cut into batches of its types.
#pragma once

#include "core/runtime/backend.h"
#include "core/runtime/executable.h"
#include "training/setup/setup.h"

typedef struct ow_data {
    const ow_setup *setup;
    size_t count;             // Of the setup's inputs, those that this use needs.
    const ow_tensor **inputs; // The caller's tensor for each.
    int64_t examples;         // -1 if the tensors do not agree on their first axis.
    bool *repeats;            // Whether each is one row that every example gets.
    bool *assumed;            // Whether the caller has left it to its default.
} ow_data;

// Some of a data set's examples: `count` of them, from place `first` of `order` on.
typedef struct ow_rows {
    const int64_t *order; // NULL for the data's own.
    int64_t first, count;
} ow_rows;

// Finds the first `input_count` inputs among the tensors. The result lies in `arena`.
OW_MUST_USE ow_status ow_match_data(const ow_setup *setup, size_t input_count,
                                    const ow_tensor *tensors, size_t count, ow_arena *arena,
                                    ow_data *out, ow_error *err);

// Fills in the inputs that the setup's window makes of a flat tensor of tokens.
OW_MUST_USE ow_status ow_cut_windows(ow_data *data, const ow_tensor *tensors, size_t count,
                                     ow_arena *arena, ow_error *err);
OW_MUST_USE ow_status ow_check_tensor(const ow_tensor *tensor, ow_error *err);

// Whether an input counts along the tokens, as position_ids does, or is the same for each.
bool ow_is_ramp(const char *input);
OW_MUST_USE ow_status ow_give_ramp(ow_data *data, size_t input, int64_t length, ow_arena *arena,
                                   ow_error *err);
// Fills in an input that the caller has left out, if it has a default.
OW_MUST_USE ow_status ow_give_default(ow_data *data, size_t input, ow_arena *arena, ow_error *err);
bool ow_log_defaults(const ow_data *data); // Whether it had any to tell of.

// Fails unless the data is a set of one example or more.
OW_MUST_USE ow_status ow_require_examples(const ow_data *data, ow_error *err);
// Fails if axes that should have one size do not. Some models take such data, so this only explains
// why a model has refused it.
OW_MUST_USE ow_status ow_require_agreement(const ow_data *data, ow_error *err);

// Of all of a small tensor, and of evenly spaced pieces of one that may be larger than memory.
uint64_t ow_data_checksum(const ow_data *data, int64_t piece_bytes);

static inline ow_rows ow_all_rows(const ow_data *data) {
    return (ow_rows){.count = data->examples};
}

// Part `index` of `parts`, which differ in size by at most one example.
ow_rows ow_part_of(ow_rows rows, int64_t index, int64_t parts);

// What must be gathered or converted lies in `arena`, and the rest stays where it is.
OW_MUST_USE ow_status ow_make_batch(const ow_data *data, ow_rows rows, ow_backend *backend,
                                    ow_arena *arena, ow_batch *out, ow_error *err);

// Such as "'input_ids' [8,128], 'labels' [8]".
ow_text ow_batch_text(const ow_setup *setup, const ow_batch *batch);
