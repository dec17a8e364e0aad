// Elapsed time.
#pragma once

#include <time.h>

// Since some moment that stays the same while the process runs.
static inline double ow_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}
