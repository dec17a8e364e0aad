// A hash table from keys of any bytes to pointers, in an arena.
#pragma once

#include "core/base/arena.h"

typedef struct ow_table {
    struct ow_table_entry *entries; // A zeroed table is empty and ready.
    size_t count, capacity;
} ow_table;

void *ow_table_get(const ow_table *table, const void *key, size_t size); // Or NULL.
// Adds or replaces. Borrows the key. False when memory runs out.
OW_MUST_USE bool ow_table_put(ow_table *table, ow_arena *arena, const void *key, size_t size,
                              const void *value);

// The same with a string for a key.
void *ow_table_find(const ow_table *table, const char *name);
OW_MUST_USE bool ow_table_set(ow_table *table, ow_arena *arena, const char *name,
                              const void *value);
