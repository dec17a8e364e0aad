#include "core/base/table.h"
#include "tests/support/check.h"
#include "tests/support/random.h"

#include <stdalign.h>

enum { PIECES = 300 };

static bool is_all(const unsigned char *bytes, size_t size, int value) {
    return size == 0 || (bytes[0] == value && memcmp(bytes, bytes + 1, size - 1) == 0);
}

// Takes small and large pieces, and writes each one's number all over it.
static void take_pieces(ow_arena *arena, unsigned char **pieces) {
    static const int64_t limits[] = {1, 40, 3000, 100000};
    test_random random = {1};
    size_t sizes[PIECES];
    for (int i = 0; i < PIECES; i++) {
        int64_t limit = RANDOM_ITEM(&random, limits);
        sizes[i] = (size_t)random_integer(&random, 0, limit);
        pieces[i] = OW_NEW(arena, unsigned char, sizes[i]);
        ck_assert_ptr_nonnull(pieces[i]);
        ck_assert_uint_eq((uintptr_t)pieces[i] % alignof(max_align_t), 0);
        ck_assert(is_all(pieces[i], sizes[i], 0));
        memset(pieces[i], i % 255 + 1, sizes[i]);
    }
    for (int i = 0; i < PIECES; i++)
        ck_assert(is_all(pieces[i], sizes[i], i % 255 + 1));
}

START_TEST(pieces_are_zeroed_aligned_and_apart_and_a_reset_keeps_the_memory)
{
    ow_arena arena = {0};
    unsigned char *first[PIECES], *again[PIECES];
    take_pieces(&arena, first);
    ow_arena_reset(&arena);
    take_pieces(&arena, first);
    ow_arena_reset(&arena);
    take_pieces(&arena, again);
    ck_assert_mem_eq(first, again, sizeof first);
    ow_arena_release(&arena);
    ck_assert_ptr_null(arena.blocks);
}
END_TEST

START_TEST(sizes_that_overflow_are_refused)
{
    ow_arena arena = {0};
    ck_assert_ptr_null(ow_arena_allocate(&arena, SIZE_MAX / 2 + 2, 2));
    ck_assert_ptr_null(ow_arena_allocate(&arena, SIZE_MAX, 1));
    ck_assert_str_eq(ow_arena_format(&arena, "%s.%d", "layer", 12), "layer.12");
    ck_assert_ptr_nonnull(ow_arena_copy(&arena, NULL, 0));
    ow_arena_release(&arena);
}
END_TEST

START_TEST(a_list_keeps_its_items_as_it_grows)
{
    ow_arena arena = {0};
    OW_LIST(int64_t) squares = {0};
    for (int64_t i = 0; i < 1000; i++)
        ck_assert(OW_PUSH(&arena, &squares, i * i));
    ck_assert_uint_eq(squares.count, 1000);
    for (int64_t i = 0; i < 1000; i++)
        ck_assert_int_eq(squares.items[i], i * i);
    ow_arena_release(&arena);
}
END_TEST

START_TEST(a_table_agrees_with_an_array)
{
    enum { KEYS = 700 };
    ow_arena arena = {0};
    ow_table table = {0};
    test_random random = {2};
    const void *expected[KEYS] = {0};
    size_t count = 0;
    for (int turn = 0; turn < 3 * KEYS; turn++) {
        int key = (int)random_integer(&random, 0, KEYS - 1);
        const char *name = ow_arena_format(&arena, "%d", key);
        ck_assert_ptr_eq(ow_table_find(&table, name), expected[key]);
        count += !expected[key];
        expected[key] = name;
        ck_assert(ow_table_set(&table, &arena, name, name));
    }
    ck_assert_uint_eq(table.count, count);
    ow_arena_release(&arena);
}
END_TEST

START_TEST(keys_differ_by_their_length)
{
    static const char zeros[3] = {0};
    ow_arena arena = {0};
    ow_table table = {0};
    for (size_t size = 0; size < sizeof zeros; size++)
        ck_assert(ow_table_put(&table, &arena, zeros, size, zeros + size));
    for (size_t size = 0; size < sizeof zeros; size++)
        ck_assert_ptr_eq(ow_table_get(&table, zeros, size), zeros + size);
    ck_assert_ptr_null(ow_table_get(&table, zeros, sizeof zeros));
    ow_arena_release(&arena);
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_test(tests, pieces_are_zeroed_aligned_and_apart_and_a_reset_keeps_the_memory);
    tcase_add_test(tests, sizes_that_overflow_are_refused);
    tcase_add_test(tests, a_list_keeps_its_items_as_it_grows);
    tcase_add_test(tests, a_table_agrees_with_an_array);
    tcase_add_test(tests, keys_differ_by_their_length);
}
