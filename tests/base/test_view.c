// Random strided views, against lists of their elements' offsets.
#include "core/base/view.h"
#include "tests/support/check.h"
#include "tests/support/random.h"

enum { TRIALS = 3000, RANK = 4, SIDE = 4, MOST = SIDE * SIDE * SIDE * SIDE, REACH = 16 * MOST };

// Most axes step over the next one, so that many can be merged.
static ow_view random_strides(test_random *random, ow_view view) {
    static const int64_t factors[] = {1, 1, 1, 1, 1, 2, -1, 0};
    int64_t stride = 1;
    for (int axis = view.rank - 1; axis >= 0; axis--) {
        view.strides[axis] = stride * RANDOM_ITEM(random, factors);
        stride = view.strides[axis] ? view.strides[axis] * view.shape[axis] : stride;
    }
    return view;
}

static ow_view random_view(test_random *random) {
    ow_view view = {.dtype = OW_I32, .rank = (int)random_integer(random, 0, RANK)};
    for (int axis = 0; axis < view.rank; axis++)
        view.shape[axis] = random_integer(random, 1, SIDE);
    return random_strides(random, view);
}

typedef struct offsets {
    int64_t count, at[MOST];
} offsets;

static void walk(const ow_view *view, int axis, int64_t offset, offsets *list) {
    if (axis == view->rank)
        list->at[list->count++] = offset;
    for (int64_t i = 0; axis < view->rank && i < view->shape[axis]; i++)
        walk(view, axis + 1, offset + i * view->strides[axis], list);
}

static offsets offsets_of(const ow_view *view) {
    offsets list = {0};
    walk(view, 0, 0, &list);
    return list;
}

static bool same_elements(const ow_view *a, const ow_view *b) {
    offsets left = offsets_of(a), right = offsets_of(b);
    return memcmp(&left, &right, sizeof left) == 0;
}

START_TEST(offsets_count_in_row_major_order)
{
    test_random random = {1};
    for (int trial = 0; trial < TRIALS; trial++) {
        ow_view view = random_view(&random);
        ow_view dense = ow_dense_view(NULL, view.dtype, view.rank, view.shape);
        offsets list = offsets_of(&view);
        int64_t index = random_integer(&random, 0, list.count - 1);
        ck_assert(ow_view_elements(&view) == list.count &&
                  ow_view_offset(&view, view.rank, index) == list.at[index] &&
                  ow_view_is_dense(&view) == same_elements(&view, &dense));
    }
}
END_TEST

START_TEST(coalescing_keeps_the_elements_and_leaves_nothing_to_merge)
{
    test_random random = {2};
    for (int trial = 0; trial < TRIALS; trial++) {
        ow_view a = random_view(&random), b = random_strides(&random, a), merged[] = {a, b};
        ow_views_coalesce(merged, 2);
        ck_assert(merged[0].rank >= 1 && same_elements(&a, merged) &&
                  same_elements(&b, merged + 1));
        for (int axis = 1; axis < merged[0].rank; axis++) {
            const int64_t *x = merged[0].strides + axis, *y = merged[1].strides + axis;
            int64_t size = merged[0].shape[axis];
            ck_assert(size > 1 && (x[-1] != x[0] * size || y[-1] != y[0] * size));
        }
    }
}
END_TEST

START_TEST(a_reshape_succeeds_just_when_strides_can_express_it)
{
    test_random random = {3};
    for (int trial = 0; trial < TRIALS; trial++) {
        ow_view view = random_view(&random), wanted = {.rank = RANK}, found;
        offsets list = offsets_of(&view);
        int64_t inner = 1;
        for (int axis = RANK - 1; axis >= 0; inner *= wanted.shape[axis--]) {
            int64_t left = list.count / inner, size = axis ? random_integer(&random, 1, 9) : left;
            wanted.shape[axis] = left % size ? 1 : size;
            wanted.strides[axis] = list.at[inner % list.count]; // The only stride that can work.
        }
        bool succeeds = ow_view_reshape(&view, RANK, wanted.shape, &found);
        ck_assert(succeeds == same_elements(&view, &wanted));
        ck_assert(!succeeds || same_elements(&view, &found));
    }
}
END_TEST

START_TEST(a_copy_converts_each_element)
{
    static int32_t numbers[2 * REACH];
    for (int i = 0; i < 2 * REACH; i++)
        numbers[i] = i - REACH;
    test_random random = {4};
    for (int trial = 0; trial < TRIALS; trial++) {
        double copied[MOST];
        ow_view from = random_view(&random);
        ow_view to = ow_dense_view(copied, trial % 2 ? OW_I32 : OW_F64, from.rank, from.shape);
        from.data = numbers + REACH;
        ow_view_copy(&from, &to);
        offsets list = offsets_of(&from);
        for (int64_t i = 0; i < list.count; i++)
            if (ow_load_integer(to.dtype, copied, i) != list.at[i])
                ck_abort_msg("trial %d, element %" PRId64, trial, i);
    }
}
END_TEST

START_TEST(absurd_shapes_have_no_element_count)
{
    const int64_t big = INT64_C(1) << 24;
    ck_assert_int_eq(ow_shape_elements(0, NULL), 1);
    ck_assert_int_eq(ow_shape_elements(2, (int64_t[]){big, big}), OW_MAX_ELEMENTS);
    ck_assert_int_eq(ow_shape_elements(2, (int64_t[]){big, big + 1}), -1);
    ck_assert_int_eq(ow_shape_elements(2, (int64_t[]){3, -1}), -1);
    ck_assert_int_eq(ow_shape_elements(2, (int64_t[]){0, big}), 0);
    ck_assert_int_eq(ow_shape_elements(3, (int64_t[]){0, INT64_MAX, INT64_MAX}), -1);
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_test(tests, offsets_count_in_row_major_order);
    tcase_add_test(tests, coalescing_keeps_the_elements_and_leaves_nothing_to_merge);
    tcase_add_test(tests, a_reshape_succeeds_just_when_strides_can_express_it);
    tcase_add_test(tests, a_copy_converts_each_element);
    tcase_add_test(tests, absurd_shapes_have_no_element_count);
}
