#include "tests/onnx/fixture.h"
#include "tests/support/random.h"

#include <sys/resource.h>
#include <unistd.h>

static const char layer[] = "input x: T[B,3]; weight w: T[3,2]; weight n: i64[2] below 9;"
                            "y = Add(MatMul(x, w), 0.5)";

START_TEST(a_model_describes_itself)
{
    ow_onnx_graph *graph = parse("input x: T[B,3]; input w: T[3,2]; weight w: T[3,2];"
                                 "weight n: i64[] below 9; y = MatMul(x, w)");
    graph->node[0]->domain = "ai.onnx";
    ASSERT_OK(load_draft());
    ck_assert_int_eq(unlink("m.onnx"), 0);
    const ow_value_info *x = ow_model_value(model, OW_INPUTS, 0);
    ck_assert(x->dtype == OW_F32 && x->rank == 2 && x->shape[0] == -1 && x->shape[1] == 3);
    ck_assert_str_eq(x->axis_names[0], "batch");
    ck_assert_ptr_null(x->axis_names[1]);
    ck_assert_int_eq(ow_model_value(model, OW_OUTPUTS, 0)->rank, -1);
    ck_assert_str_eq(ow_model_value(model, OW_PARAMETERS, 0)->name, "w");
    ck_assert_str_eq(ow_model_value(model, OW_BUFFERS, 0)->name, "n");
    for (ow_model_part part = OW_INPUTS; part <= OW_BUFFERS; part++)
        ck_assert_ptr_null(ow_model_value(model, part, 1));
    ck_assert(!ow_model_unsupported_operator(model, 0) && !ow_model_warning(model, 0));
    assert_weights_are_the_drafts();
}
END_TEST

START_TEST(typed_fields_hold_elements_too)
{
    ow_onnx_tensor **t = parse("weight a: f32[2]; weight b: f64[2]; weight c: i64[2];"
                               "weight d: i8[2]; weight e: f16[2]; weight f: u32[2];"
                               "weight g: bool[2]; y = Neg(a)")
                             ->initializer;
#define USE(i, field, type, ...)                                                                   \
    (t[i]->has_raw_data = false, t[i]->n_##field = 2, t[i]->field = (type[]){__VA_ARGS__})
    USE(0, float_data, float, 1.5F, -2);
    USE(1, double_data, double, 1.5, -2);
    USE(2, int64_data, int64_t, 1LL << 40, -2);
    USE(3, int32_data, int32_t, 100, -2);
    USE(4, int32_data, int32_t, 0x3e00, 0xc000);
    USE(5, uint64_data, uint64_t, 1, UINT32_MAX);
    USE(6, int32_data, int32_t, 0, 5);
    const double expected[][2] = {{1.5, -2}, {1.5, -2},       {0x1p40, -2}, {100, -2},
                                  {1.5, -2}, {1, UINT32_MAX}, {0, 1}};
    ASSERT_OK(load_draft());
    for (size_t i = 0; i < OW_COUNT(expected); i++)
        for (int k = 0; k < 2; k++)
            ck_assert_double_eq(ow_load_real(model->weights.items[i].info.dtype, elements_of(i), k),
                                expected[i][k]);
    t[0]->n_float_data = 1;
    ASSERT_FAILS(load_draft(), OW_INVALID_MODEL, "tensor 'a': it is f32[2], which takes 8 bytes");
}
END_TEST

START_TEST(every_unsupported_operator_is_named_once)
{
    ow_onnx_graph *graph =
        parse("function Unused(a) { b = Hidden(a) };"
              "function Used(a) { b = Jiggle(Wobble(a)) }; input x: T[1];"
              "h = Relu(x); y = If<then_branch={ z = Shake(Used(h)) }>(Wobble(x))");
    graph->node[0]->domain = "com.example\033";
    ASSERT_OK(load_draft());
    ow_text names = {0};
    for (size_t i = 0; ow_model_unsupported_operator(model, i); i++)
        ow_text_append(&names, "%s ", ow_model_unsupported_operator(model, i));
    ck_assert_str_eq(names.chars, "com.example?.Relu Wobble Jiggle Shake ");
}
END_TEST

START_TEST(what_onward_cannot_hold_is_refused_by_name)
{
    enum { STRING = 8, FLOAT8 = 17 };
    parse(layer)->input[0]->type->tensor_type->elem_type = STRING;
    ASSERT_FAILS(load_draft(), OW_UNSUPPORTED, "input 'x': its element type is string");
    parse(layer)->output[0]->type->tensor_type = NULL;
    ASSERT_FAILS(load_draft(), OW_UNSUPPORTED, "output 'y': it is not a dense tensor");
    parse(layer)->initializer[0]->data_type = FLOAT8;
    ASSERT_FAILS(load_draft(), OW_UNSUPPORTED, "initializer 'w': its element type is float8");
    parse(layer)->initializer[0]->n_dims = OW_MAX_RANK + 1;
    ASSERT_FAILS(load_draft(), OW_UNSUPPORTED, "initializer 'w': it has 9 axes");
    parse(layer)->initializer[0]->dims[0] = INT64_MAX;
    ASSERT_FAILS(load_draft(), OW_INVALID_MODEL, "initializer 'w': no tensor can be");
    parse(layer)->initializer[0]->dims[0] = 1LL << 40;
    ASSERT_FAILS(load_draft(), OW_INVALID_MODEL, "the file gives it 24");
    parse(layer)->initializer[1]->name = "w";
    ASSERT_FAILS(load_draft(), OW_INVALID_MODEL, "a name of its own");
}
END_TEST

#define BYTES(text) text, sizeof(text) - 1

static const struct {
    const char *bytes;
    size_t size;
    const char *cause;
} strangers[] = {
    {BYTES(""), "it is empty"},
    {BYTES("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"},
    {BYTES("PK\3\4\0\0\10\10model/data.pklFB\16"), "torch.save"},
    {BYTES("\x80\2\x8a\nl\xfc"), "torch.save"},
    {BYTES("\2\0\0\0\0\0\0\0{}"), "a safetensors file"},
    {BYTES("<!DOCTYPE html>"), "a web page"},
    {BYTES("{\"model_type\": \"gpt2\"}\n"), "it is text"},
    {BYTES("\10\10\x3a\xff\xff\xff\xff\xff\xff\xff\xff\xff\1"), "cut off"},
    {BYTES("\10\10\x3a\0\x3a\0"), "damaged"},
};

START_TEST(a_file_that_is_no_model_gets_a_hint)
{
    put_file("m.onnx", strangers[_i].bytes, strangers[_i].size);
    ASSERT_FAILS(load("m.onnx"), OW_INVALID_MODEL, strangers[_i].cause);
    ck_assert(strstr(err.message, "m.onnx") && !model);
}
END_TEST

START_TEST(a_model_that_is_cut_anywhere_is_refused)
{
    parse(layer);
    draft.proto.n_opset_import = 1;
    size_t size = 0;
    const void *bytes = test_model_bytes(&draft, &size);
    while (--size > 0)
        ASSERT_FAILS(ow_model_load_memory(bytes, size, &model, &err), OW_INVALID_MODEL, "cut off");
}
END_TEST

START_TEST(a_model_with_wrong_bytes_loads_whole_or_not_at_all)
{
    parse(layer);
    test_random random = {1};
    int loaded = 0, turns = 3000;
    for (int turn = 0; turn < turns; turn++) {
        size_t size = 0;
        uint8_t *bytes = (uint8_t *)test_model_bytes(&draft, &size);
        bytes[random_bits(&random) % size] = (uint8_t)random_bits(&random);
        ow_model_destroy(model);
        loaded += ow_model_load_memory(bytes, size, &model, &err) == OW_OK;
        for (size_t i = 0; model && i < model->weights.count; i++)
            elements_of(i);
    }
    ck_assert(loaded > 0 && loaded < turns);
}
END_TEST

static ow_status load_nested(int depth) {
    const char *text = "y = Neg(x)";
    ow_arena arena = {0};
    for (int i = 0; i < depth; i++)
        text = ow_arena_format(&arena, "y = If<then_branch={%s}>(x)", text);
    parse(text);
    ow_arena_release(&arena);
    return load_draft();
}

// Each function calls the one before it `calls` times.
static ow_status load_calls(int depth, int calls) {
    ow_arena arena = {0};
    const char *text = "function F0(a) { b = Neg(a) }";
    for (int i = 1; i < depth; i++)
        text = ow_arena_format(&arena, "%s; function F%d(a) { b = F%d(a); c = F%d(b) }", text, i,
                               i - 1, calls > 1 ? i - 1 : 0);
    parse(ow_arena_format(&arena, "%s; y = F%d(x)", text, depth - 1));
    ow_arena_release(&arena);
    return load_draft();
}

START_TEST(nesting_and_expansion_are_limited)
{
    ASSERT_OK(load_nested(OW_MAX_NESTING));
    ASSERT_FAILS(load_nested(OW_MAX_NESTING + 1), OW_UNSUPPORTED, "nest more than 32 deep");
    ASSERT_FAILS(load_nested(300), OW_UNSUPPORTED, "nest more than 32 deep");
    ASSERT_OK(load_calls(OW_MAX_NESTING, 1));
    ASSERT_FAILS(load_calls(OW_MAX_NESTING + 1, 1), OW_UNSUPPORTED, "nest more than 32 deep");
    ASSERT_FAILS(load_calls(30, 2), OW_UNSUPPORTED, "nodes");
    parse("function Again(a) { b = Again(a) }; y = Again(x)");
    draft.proto.functions[0]->node[0]->domain = "local";
    ASSERT_FAILS(load_draft(), OW_INVALID_MODEL, "'Again' calls itself");
}
END_TEST

static long peak_kilobytes(void) {
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_maxrss;
}

// The fields of a message may come in any order, so the weight's bytes can be a hole at the end.
START_TEST(weights_stay_in_the_file)
{
    enum { BYTES_OF_WEIGHT = 1 << 28 };
    static const char head[] = "\10\10\x42\2\x10\x11"           // ir_version, opset_import
                               "\x3a\x9c\x80\x80\x80\1"         // graph
                               "\x62\3\x0a\1w"                  //   output
                               "\x2a\x91\x80\x80\x80\1"         //   initializer
                               "\10\x80\x80\x80\x80\1\x10\2"    //     dims, data_type
                               "\x42\1w\x4a\x80\x80\x80\x80\1"; //  name, raw_data
    put_file("m.onnx", BYTES(head));
    ck_assert_int_eq(truncate("m.onnx", sizeof head - 1 + BYTES_OF_WEIGHT), 0);
    long before = peak_kilobytes();
    ASSERT_OK(load("m.onnx"));
    ck_assert_int_eq(model->weights.items[0].info.shape[0], BYTES_OF_WEIGHT);
    ck_assert_int_lt(peak_kilobytes() - before, BYTES_OF_WEIGHT / 1024 / 8);
}
END_TEST

void add_tests(TCase *tests) {
    use_models(tests);
    tcase_add_test(tests, a_model_describes_itself);
    tcase_add_test(tests, typed_fields_hold_elements_too);
    tcase_add_test(tests, every_unsupported_operator_is_named_once);
    tcase_add_test(tests, what_onward_cannot_hold_is_refused_by_name);
    tcase_add_loop_test(tests, a_file_that_is_no_model_gets_a_hint, 0, OW_COUNT(strangers));
    tcase_add_test(tests, a_model_that_is_cut_anywhere_is_refused);
    tcase_add_test(tests, a_model_with_wrong_bytes_loads_whole_or_not_at_all);
    tcase_add_test(tests, nesting_and_expansion_are_limited);
    tcase_add_test(tests, weights_stay_in_the_file);
}
