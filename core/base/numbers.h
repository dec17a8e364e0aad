// Small integer arithmetic.
#pragma once

#include <stddef.h>
#include <stdint.h>

#define OW_COUNT(array) (sizeof(array) / sizeof((array)[0]))

static inline int64_t ow_min_i64(int64_t a, int64_t b) {
    return a < b ? a : b;
}

static inline int64_t ow_max_i64(int64_t a, int64_t b) {
    return a > b ? a : b;
}

// For a >= 0 and b > 0.
static inline int64_t ow_ceil_div(int64_t a, int64_t b) {
    return a / b + (a % b != 0);
}

static inline int64_t ow_round_up(int64_t a, int64_t multiple) {
    return ow_ceil_div(a, multiple) * multiple;
}
