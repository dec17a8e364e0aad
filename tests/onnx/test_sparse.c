// Sparse initializers, in both of ONNX's forms.
#include "tests/onnx/fixture.h"

static Ow__Onnx__SparseTensorProto sparse, *list = &sparse;
static int64_t shape[2];

// Makes the first two weights the values and the indices of a sparse w[2,3].
static int64_t *parse_sparse(const char *indices_shape) {
    ow_text text = {0};
    ow_text_append(&text,
                   "input x: T[B,2]; weight w: T[2]; weight at: i64[%s] below 1; y = MatMul(x, w)",
                   indices_shape);
    ow_onnx_graph *graph = parse(text.chars);
    ow__onnx__sparse_tensor_proto__init(&sparse);
    sparse.values = graph->initializer[0];
    sparse.indices = graph->initializer[1];
    shape[0] = 2, shape[1] = 3;
    sparse.dims = shape;
    sparse.n_dims = 2;
    graph->sparse_initializer = &list;
    graph->n_sparse_initializer = 1;
    graph->n_initializer = 0;
    return (int64_t *)draft.weights.items[1].tensor.data;
}

START_TEST(one_becomes_a_dense_parameter)
{
    const int64_t places[] = {1, 5}, coordinates[] = {0, 1, 1, 2};
    memcpy(parse_sparse(_i ? "2,2" : "2"), _i ? coordinates : places,
           _i ? sizeof coordinates : sizeof places);
    ASSERT_OK(load_draft());
    const ow_value_info *info = ow_model_value(model, OW_PARAMETERS, 0);
    ck_assert_str_eq(info->name, "w");
    ck_assert_int_eq(info->shape[1], 3);
    const float *values = draft.weights.items[0].tensor.data, *found = elements_of(0);
    const float expected[] = {0, values[0], 0, 0, 0, values[1]};
    for (size_t i = 0; i < OW_COUNT(expected); i++)
        ck_assert_float_eq(found[i], expected[i]);
}
END_TEST

START_TEST(a_damaged_one_is_refused)
{
    parse_sparse("2")[1] = 6;
    ASSERT_FAILS(load_draft(), OW_INVALID_MODEL, "'w': its index number 1 lies outside f32[2,3]");
    parse_sparse("2,2")[0] = -1;
    ASSERT_FAILS(load_draft(), OW_INVALID_MODEL, "index number 0 lies outside");
    parse_sparse("3");
    ASSERT_FAILS(load_draft(), OW_INVALID_MODEL, "its indices, i64[3], do not fit");
    parse_sparse("2");
    sparse.indices = NULL;
    ASSERT_FAILS(load_draft(), OW_INVALID_MODEL, "needs values and indices");
    parse_sparse("2");
    shape[0] = INT64_C(1) << 32;
    ASSERT_FAILS(load_draft(), OW_UNSUPPORTED, "pass the limit");
}
END_TEST

void add_tests(TCase *tests) {
    use_models(tests);
    tcase_add_loop_test(tests, one_becomes_a_dense_parameter, 0, 2);
    tcase_add_test(tests, a_damaged_one_is_refused);
}
