// Adds an adapter's change to its weight, on the host.
#pragma once

#include "training/setup/lora.h"
#include "training/setup/state.h"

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
