#include "core/base/arena.h"

#include <stdalign.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { BLOCK_BYTES = 64 << 10 };

typedef struct ow_arena_block {
    struct ow_arena_block *next;
    size_t used, size;
    alignas(max_align_t) char bytes[];
} block;

static block *new_block(size_t size, block *next) {
    block *fresh = malloc(sizeof(block) + size);
    if (fresh)
        *fresh = (block){.next = next, .size = size};
    return fresh;
}

void *ow_arena_allocate(ow_arena *arena, size_t count, size_t size) {
    size_t bytes = 0;
    if (__builtin_mul_overflow(count, size, &bytes) || bytes > PTRDIFF_MAX / 2)
        return NULL;
    size_t padded = (bytes + alignof(max_align_t) - 1) & ~(alignof(max_align_t) - 1);
    block *from = arena->blocks;
    if (!from || padded > from->size - from->used) {
        // A large piece gets a block of its own, behind the one that still has room.
        bool is_large = padded > BLOCK_BYTES / 4;
        block **link = is_large && from ? &from->next : &arena->blocks;
        from = new_block(is_large ? padded : BLOCK_BYTES, *link);
        if (!from)
            return NULL;
        *link = from;
    }
    char *piece = from->bytes + from->used;
    from->used += padded;
    return memset(piece, 0, bytes);
}

void *ow_arena_copy(ow_arena *arena, const void *data, size_t size) {
    void *copy = ow_arena_allocate(arena, size, 1);
    return copy && size ? memcpy(copy, data, size) : copy;
}

char *ow_arena_format(ow_arena *arena, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(NULL, 0, format, arguments);
    va_end(arguments);
    char *text = length < 0 ? NULL : ow_arena_allocate(arena, (size_t)length + 1, 1);
    if (text) {
        va_start(arguments, format);
        vsnprintf(text, (size_t)length + 1, format, arguments);
        va_end(arguments);
    }
    return text;
}

void ow_arena_reset(ow_arena *arena) {
    if (arena->blocks && !arena->blocks->next) {
        arena->blocks->used = 0;
        return;
    }
    size_t total = 0;
    for (const block *b = arena->blocks; b; b = b->next)
        total += b->size;
    ow_arena_release(arena);
    arena->blocks = total ? new_block(total, NULL) : NULL;
}

void ow_arena_release(ow_arena *arena) {
    while (arena->blocks) {
        block *next = arena->blocks->next;
        free(arena->blocks);
        arena->blocks = next;
    }
}

bool ow_list_reserve(ow_arena *arena, void *items_address, size_t count, size_t *capacity,
                     size_t item_size) {
    if (count < *capacity)
        return true;
    size_t larger = count ? 2 * count : 8;
    void *items = NULL, *moved = ow_arena_allocate(arena, larger, item_size);
    if (!moved)
        return false;
    memcpy(&items, items_address, sizeof items);
    if (count)
        memcpy(moved, items, count * item_size);
    memcpy(items_address, &moved, sizeof moved);
    *capacity = larger;
    return true;
}
