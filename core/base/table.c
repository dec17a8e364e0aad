#include "core/base/table.h"

#include <string.h>
#include <xxhash.h>

typedef struct ow_table_entry {
    const void *key; // NULL in a free entry.
    size_t size;
    uint64_t hash;
    const void *value;
} entry;

// The entry that holds the key, or the free one where it belongs.
static entry *probe(const ow_table *table, const void *key, size_t size, uint64_t hash) {
    for (size_t at = hash;; at++) {
        entry *e = &table->entries[at & (table->capacity - 1)];
        if (!e->key || (e->hash == hash && e->size == size && memcmp(e->key, key, size) == 0))
            return e;
    }
}

static bool grow(ow_table *table, ow_arena *arena) {
    ow_table larger = {.count = table->count, .capacity = table->count ? 2 * table->capacity : 16};
    larger.entries = OW_NEW(arena, entry, larger.capacity);
    if (!larger.entries)
        return false;
    for (size_t i = 0; i < table->capacity; i++) {
        const entry *e = &table->entries[i];
        if (e->key)
            *probe(&larger, e->key, e->size, e->hash) = *e;
    }
    *table = larger;
    return true;
}

void *ow_table_get(const ow_table *table, const void *key, size_t size) {
    return table->count ? (void *)probe(table, key, size, XXH3_64bits(key, size))->value : NULL;
}

bool ow_table_put(ow_table *table, ow_arena *arena, const void *key, size_t size,
                  const void *value) {
    if (2 * table->count >= table->capacity && !grow(table, arena))
        return false;
    uint64_t hash = XXH3_64bits(key, size);
    entry *e = probe(table, key, size, hash);
    table->count += !e->key;
    *e = (entry){key, size, hash, value};
    return true;
}

void *ow_table_find(const ow_table *table, const char *name) {
    return ow_table_get(table, name, strlen(name));
}

bool ow_table_set(ow_table *table, ow_arena *arena, const char *name, const void *value) {
    return ow_table_put(table, arena, name, strlen(name), value);
}
