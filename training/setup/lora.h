// Low-rank adapters (Hu et al. 2021). A layer whose matrix W is [out, in] computes with
// W + (alpha / r) B A, where A is [r, in] and B is [out, r]. They are two slots in a row.
#pragma once

#include "training/setup/state.h"

#define OW_LORA_A ".lora_A.weight"
#define OW_LORA_B ".lora_B.weight"

// Gives an adapter to each linear layer that the globs name, or to all, unless it trains in full.
OW_MUST_USE ow_status ow_add_adapters(ow_setup *setup, const char *const *globs, ow_error *err);

static inline double ow_lora_scale(const ow_trainer_options *options) {
    return options->lora_alpha / (double)options->lora_rank;
}

// The length of a weight's name without ".weight": what is left names its module.
int ow_module_length(const char *name);

// The value of the weight in `slot`, with its adapter's change. The pass "low-rank" multiplies by
// the two parts apart.
ow_value ow_adapted(ow_graph *g, const ow_setup *setup, size_t slot, ow_value weight);

// scale * B A, on the host. Both matrices are dense f64.
typedef struct ow_low_rank {
    ow_view a, b;
    double scale;
} ow_low_rank;

OW_MUST_USE ow_status ow_low_rank_make(const ow_setup *setup, size_t slot, int64_t rank,
                                       double scale, ow_arena *arena, ow_low_rank *out,
                                       ow_error *err);
// Adds it to a host view with the shape of the weight in `slot`.
void ow_low_rank_add(const ow_low_rank *change, const ow_setup *setup, size_t slot,
                     const ow_view *to);

// As ow_request for a weight, with its adapter's change if it has one.
OW_MUST_USE ow_status ow_read_merged(ow_state *state, size_t slot, const ow_view *to,
                                     ow_error *err);
