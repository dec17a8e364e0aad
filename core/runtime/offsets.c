#include "core/runtime/offsets.h"

#include "core/base/numbers.h"
#include "core/runtime/backend.h"

#include <stdlib.h>

typedef struct placed {
    size_t start, end;
    int first, last;
} placed;

static int larger_first(const void *left, const void *right) {
    const ow_lifetime *a = *(ow_lifetime *const *)left, *b = *(ow_lifetime *const *)right;
    if (a->bytes != b->bytes)
        return a->bytes > b->bytes ? -1 : 1;
    return a->last != b->last ? b->last - a->last : a->first - b->first;
}

// Each buffer, the largest first, takes the lowest gap that is free for all its life. On training
// steps that comes within a few percent of the most that is ever live at once.
bool ow_assign_offsets(ow_arena *arena, ow_lifetime **buffers, size_t count, size_t *total) {
    placed *by_start = OW_NEW(arena, placed, count);
    if (!by_start)
        return false;
    if (count > 1)
        qsort(buffers, count, sizeof(ow_lifetime *), larger_first);
    *total = 0;
    for (size_t done = 0; done < count; done++) {
        ow_lifetime *buffer = buffers[done];
        size_t bytes = (size_t)ow_round_up((int64_t)buffer->bytes, OW_BUFFER_ALIGNMENT);
        size_t start = 0, at = 0;
        for (; at < done && by_start[at].start < start + bytes; at++) {
            const placed *other = &by_start[at];
            if (other->first <= buffer->last && buffer->first <= other->last && other->end > start)
                start = other->end;
        }
        while (at > 0 && by_start[at - 1].start > start)
            at--;
        memmove(&by_start[at + 1], &by_start[at], (done - at) * sizeof(placed));
        by_start[at] = (placed){start, start + bytes, buffer->first, buffer->last};
        buffer->offset = start;
        *total = start + bytes > *total ? start + bytes : *total;
    }
    return true;
}
