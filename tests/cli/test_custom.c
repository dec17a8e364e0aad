// --ops with the example's library, and --grad-input.
#include "tests/cli/command.h"
#include "tests/support/model_text.h"

#include <stdio.h>

#define OPS " --ops '" ONWARD_BINARY_DIR "/examples/libsnake_operator.so' "
#define DATA " --data x.safetensors "
#define MODEL(y)                                                                                   \
    "input x: T[B,S,4]; weight a: T[4] 0.5 to 2; weight shift: T[3,5,4] 0 to 0; y = " y ";"        \
    "loss = ReduceMean<keepdims=0>(Mul(y, y))"

static void save_model(const char *path, const char *text) {
    ow_error err = {0};
    test_model model;
    test_model_parse(text, OW_F32, &model);
    for (size_t i = 0; i < model.proto.graph->n_node; i++)
        if (strcmp(model.proto.graph->node[i]->op_type, "Snake") == 0)
            model.proto.graph->node[i]->domain = "example";
    size_t size = 0;
    const void *bytes = test_model_bytes(&model, &size);
    FILE *file = fopen(path, "wb");
    ck_assert(file && fwrite(bytes, 1, size, file) == size && fclose(file) == 0);
    ASSERT_OK(ow_tensors_save("x.safetensors", test_model_batch(&model, 3, 5), 1, &err));
    test_model_release(&model);
}

static void save_models(void) {
    save_model("snake.onnx", MODEL("Snake(x, a)"));
    save_model("spelled.onnx",
               MODEL("Add(Add(x, shift), Div(Pow(Sin(Mul(a, Add(x, shift))), 2.0), a))"));
}

static void assert_same(const char *path, const char *name, const char *other_path,
                        const char *other_name) {
    ow_error err = {0};
    ow_tensors *first = NULL, *second = NULL;
    ASSERT_OK(ow_tensors_load(path, NULL, &first, &err));
    ASSERT_OK(ow_tensors_load(other_path, NULL, &second, &err));
    const ow_tensor *a = ow_tensors_find(first, name), *b = ow_tensors_find(second, other_name);
    ck_assert(a && b && a->rank == b->rank);
    for (int64_t i = 0; i < ow_shape_elements(a->rank, a->shape); i++)
        ck_assert_float_eq_tol(((const float *)a->data)[i], ((const float *)b->data)[i], 1e-5);
    ow_tensors_destroy(first);
    ow_tensors_destroy(second);
}

START_TEST(the_example_is_what_it_says)
{
    save_models();
    run_command(0, ONWARD "run snake.onnx" OPS DATA "--grads --grad-input x --out own");
    run_command(0, ONWARD "run spelled.onnx" DATA "--grads --out spelled");
    assert_same("own", "loss", "spelled", "loss");
    assert_same("own", "grad.a", "spelled", "grad.a");
    assert_same("own", "grad.x", "spelled", "grad.shift");
}
END_TEST

START_TEST(a_model_keeps_its_custom_nodes)
{
    save_models();
    run_command(0, ONWARD "train snake.onnx" OPS DATA
                          "--micro-batches 2 --outputs y --out trained.onnx");
    outcome done = run_command(0, ONWARD "inspect trained.onnx");
    ASSERT_SAYS(done.out, "unsupported operators:\n  example.Snake");
    done = run_command(0, ONWARD "inspect trained.onnx" OPS);
    ASSERT_SAYS(done.out, "unsupported operators: none");
    done = run_command(1, ONWARD "grad snake.onnx --out grad.onnx" OPS);
    ASSERT_SAYS(done.err, "is a custom operator, which has no form in standard ONNX");
    done = run_command(1, ONWARD "inspect snake.onnx --ops x.safetensors");
    ASSERT_SAYS(done.err, "loading operators from 'x.safetensors'");
}
END_TEST

START_TEST(a_gradient_model_returns_an_inputs_gradient)
{
    save_models();
    run_command(0, ONWARD "grad spelled.onnx --grad-input x --freeze '*' --out grad.onnx");
    run_command(0, ONWARD "run grad.onnx" DATA "--out exported");
    run_command(0, ONWARD "run spelled.onnx" DATA "--grads --out spelled");
    assert_same("exported", "grad.x", "spelled", "grad.shift");
    outcome done = run_command(1, ONWARD "grad model.onnx --grad-input input_ids --out grad.onnx");
    ASSERT_SAYS(done.err, "no input of floats named 'input_ids'");
}
END_TEST

void add_tests(TCase *tests) {
    use_command_folders(tests);
    tcase_add_test(tests, the_example_is_what_it_says);
    tcase_add_test(tests, a_model_keeps_its_custom_nodes);
    tcase_add_test(tests, a_gradient_model_returns_an_inputs_gradient);
}
