// Seeded random numbers, the same on every machine.
#pragma once

#include <stdint.h>

typedef struct test_random {
    uint64_t state; // Any seed.
} test_random;

// Knuth's linear congruential generator, whose strong high half is folded over the low one.
static inline uint64_t random_bits(test_random *random) {
    random->state = random->state * 6364136223846793005U + 1442695040888963407U;
    return random->state ^ random->state >> 32;
}

static inline double random_real(test_random *random, double low, double high) {
    return low + (high - low) * (double)(random_bits(random) >> 11) * 0x1p-53;
}

// Both ends are included.
static inline int64_t random_integer(test_random *random, int64_t low, int64_t high) {
    return low + (int64_t)((random_bits(random) >> 16) % (uint64_t)(high - low + 1));
}

#define RANDOM_ITEM(random, array)                                                                 \
    ((array)[random_integer(random, 0, (int64_t)(sizeof(array) / sizeof((array)[0])) - 1)])
