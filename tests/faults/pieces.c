// The library's arenas once more, in which any piece may be the one that needs a new block.
#include "tests/faults/faults.h"

#define OW_REFUSES_PIECE fault_strikes(ARENA_PIECE, __func__)
#include "core/base/arena.c" // NOLINT(bugprone-suspicious-include)
