// What the host's evaluator does beyond a back end. tests/runtime/test_kernels.c judges the rest.
#include "core/graph/evaluate.h"
#include "tests/support/check.h"

#define INTEGERS(...) ((int64_t[]){__VA_ARGS__})
#define VIEW(data, dtype, ...)                                                                     \
    ow_dense_view(data, dtype, OW_COUNT(INTEGERS(__VA_ARGS__)), INTEGERS(__VA_ARGS__))
#define ASSERT_HOLDS(found, ...)                                                                   \
    ck_assert_mem_eq(found, INTEGERS(__VA_ARGS__), sizeof INTEGERS(__VA_ARGS__))

static ow_status evaluate(ow_op op, ow_attrs attrs, ow_view *inputs, int count, ow_view output,
                          ow_error *err) {
    return ow_evaluate(&(ow_task){op, attrs, "lookup", OW_FORWARD, count, 1, inputs, &output}, err);
}

START_TEST(iota_places_concat_and_a_lone_function)
{
    ow_error err = {0};
    int64_t numbers[4] = {0}, found[6] = {0};
    ASSERT_OK(evaluate(OW_OP_Iota, (ow_attrs){0}, NULL, 0, VIEW(numbers, OW_I64, 4), &err));
    ASSERT_HOLDS(numbers, 0, 1, 2, 3);

    ow_view wanted = VIEW(((bool[]){false, true, false, true}), OW_BOOL, 4);
    ASSERT_OK(evaluate(OW_OP_Places, (ow_attrs){0}, &wanted, 1, VIEW(found, OW_I64, 2), &err));
    ASSERT_HOLDS(found, 1, 3);

    ow_view parts[] = {VIEW(numbers, OW_I64, 2, 2), VIEW(numbers, OW_I64, 2, 0),
                       VIEW(INTEGERS(8, 9), OW_I64, 2, 1)};
    ASSERT_OK(evaluate(OW_OP_Concat, (ow_attrs){1}, parts, 3, VIEW(found, OW_I64, 2, 3), &err));
    ASSERT_HOLDS(found, 0, 1, 8, 2, 3, 9);

    ow_view choice[] = {wanted, VIEW(numbers, OW_I64, 4), VIEW(INTEGERS(5, 6, 7, 8), OW_I64, 4)};
    ASSERT_OK(evaluate(OW_OP_Where, (ow_attrs){0}, choice, 3, VIEW(found, OW_I64, 4), &err));
    ASSERT_HOLDS(found, 5, 1, 7, 3);
}
END_TEST

static const struct {
    int64_t index;
    bool wraps;
} bad_indices[] = {{7, false}, {7, true}, {-1, false}, {-8, true}, {INT64_MIN, true}};

START_TEST(an_index_out_of_range_is_named)
{
    ow_error err = {0};
    ow_text expected = {0};
    ow_text_append(&expected, "'lookup': the value %" PRId64 " is outside the 7 tokens",
                   bad_indices[_i].index);
    ow_attrs attrs = {.wraps = bad_indices[_i].wraps, .size = ow_dim_of(7), .data = "tokens"};
    ow_view indices = VIEW(INTEGERS(6, bad_indices[_i].index), OW_I64, 2);
    ASSERT_FAILS(evaluate(OW_OP_Index, attrs, &indices, 1, indices, &err), OW_INVALID_DATA,
                 expected.chars);
}
END_TEST

static const int64_t *viewed(ow_op op, ow_attrs attrs, ow_view *view, int64_t rows, int64_t columns,
                             int64_t *elements) {
    ck_assert(ow_apply_view(op, &attrs, view, 2, INTEGERS(rows, columns), view));
    ow_view dense = VIEW(elements, OW_I64, rows, columns);
    ow_view_copy(view, &dense);
    return elements;
}

START_TEST(views_compose)
{
    int64_t found[6] = {0};
    ow_view view = VIEW(INTEGERS(0, 1, 2, 3, 4, 5), OW_I64, 6), flat;
    ASSERT_HOLDS(viewed(OW_OP_Reshape, (ow_attrs){0}, &view, 2, 3, found), 0, 1, 2, 3, 4, 5);
    ASSERT_HOLDS(viewed(OW_OP_Permute, (ow_attrs){.order = {1, 0}}, &view, 3, 2, found), 0, 3, 1, 4,
                 2, 5);
    ck_assert(!ow_apply_view(OW_OP_Reshape, &(ow_attrs){0}, &view, 1, INTEGERS(6), &flat));
    ow_attrs backwards = {.start = ow_dim_of(2), .step = -2};
    ASSERT_HOLDS(viewed(OW_OP_Slice, backwards, &view, 2, 2, found), 2, 5, 0, 3);
    ow_attrs last = {.axis = 1, .start = ow_dim_of(1), .step = INT64_MAX};
    ASSERT_HOLDS(viewed(OW_OP_Slice, last, &view, 2, 1, found), 5, 3);
    ASSERT_HOLDS(viewed(OW_OP_Expand, (ow_attrs){0}, &view, 2, 3, found), 5, 5, 5, 3, 3, 3);
}
END_TEST

static const struct {
    int64_t strides[2]; // Of a matrix with 3 rows and 4 columns.
    bool is_matrix, has_rows, is_dense;
} layouts[] = {
    {{4, 1}, true, true, true},   {{5, 1}, true, true, false},   {{1, 3}, true, false, false},
    {{0, 1}, false, true, false}, {{-4, 1}, false, true, false}, {{8, 2}, false, false, false},
};

START_TEST(a_kernel_reads_the_layouts_that_its_row_names)
{
    ow_view view = {NULL, OW_F32, 2, {3, 4}, {layouts[_i].strides[0], layouts[_i].strides[1]}};
    ck_assert(ow_layout_suits(OW_OP_MatMul, 1, &view) == layouts[_i].is_matrix);
    ck_assert(ow_layout_suits(OW_OP_Scatter, 2, &view) == layouts[_i].has_rows);
    ck_assert(ow_layout_suits(OW_OP_Norm, 2, &view) == layouts[_i].is_dense);
    ck_assert(ow_layout_suits(OW_OP_MatMul, 5, &view));
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_test(tests, iota_places_concat_and_a_lone_function);
    tcase_add_loop_test(tests, an_index_out_of_range_is_named, 0, OW_COUNT(bad_indices));
    tcase_add_test(tests, views_compose);
    tcase_add_loop_test(tests, a_kernel_reads_the_layouts_that_its_row_names, 0, OW_COUNT(layouts));
}
