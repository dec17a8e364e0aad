// The processes of a run, and this one's place among those of its host.
#pragma once

#include "training/parallel/communicator.h"
#include "training/parallel/courier.h"

#include <sys/types.h>

struct ow_ranks {
    ow_courier *courier;
    ow_group *world; // It has no device.
    int64_t tags_used;
    pid_t process;

    int local_rank;
    int cores;     // Its share of those that it may use.
    bool is_bound; // To one core of several.
};

// All the ranks, for the small things alone.
static inline ow_group *ow_world(const ow_ranks *ranks) {
    return ranks ? ranks->world : NULL;
}

// Fails in a forked child, which is no rank. Accepts NULL.
OW_MUST_USE ow_status ow_require_own_ranks(const ow_ranks *ranks, ow_error *err);

// Collective. Close the group also after a failure.
OW_MUST_USE ow_status ow_group_open_world(ow_ranks *ranks, ow_error *err);
