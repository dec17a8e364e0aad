// Weights by PyTorch's names: listed, read, written, loaded and saved. And parameter groups.
#include "tests/training/named.h"

// As TorchScript exports it with folding: the Linear's matrix is transposed, under another name.
static void parse_folded(void) {
    ow_onnx_graph *graph =
        parse("input ids: i64[B,S] below 5; weight model.table.weight: T[5,3];"
              "weight folded: T[3,2]; weight model.fc.bias: T[2]; weight model.limit: T[2];"
              "h = Add(model.fc.bias, MatMul(Gather(model.table.weight, ids), folded));"
              "loss = ReduceMean<keepdims=0>(Where(Less(h, model.limit), Mul(h, h), h))");
    rename_value(graph, "folded", "onnx::MatMul_7");
}

static const char *const parameters[] = {"model.table.weight", "model.fc.bias", "model.fc.weight"};

static ow_tensor vector(const char *name, const float *two) {
    return (ow_tensor){name, OW_F32, 1, {2}, two};
}

START_TEST(names_and_shapes_are_pytorchs)
{
    parse_folded();
    ow_trainer_options options = plain_options();
    options.freeze = (const char *[]){"table.weight", NULL};
    options.wrapper = "model";
    ow_trainer *trainer = new_trainer(options);
    ck_assert_str_eq(names_of(trainer), "table.weight! fc.bias limit# fc.weight");
    ck_assert_int_eq(ow_trainer_weight(trainer, 3)->shape[0], 2);
    floats matrix = get(trainer, "fc.weight", OW_VALUE);
    const float *stored = draft.weights.items[1].tensor.data;
    for (int i = 0; i < 6; i++)
        ck_assert_float_eq(matrix.at[i], stored[i % 3 * 2 + i / 3]);
    options.wrapper = "mode";
    ASSERT_FAILS(try_trainer(options), OW_INVALID_MODEL, "inside the wrapper's 'mode'");
}
END_TEST

START_TEST(weights_and_moments_carry_a_run_over)
{
    parse_folded();
    ow_trainer_options options = plain_options();
    options.optimizer = OW_SGD;
    options.momentum = 0.9;
    ow_trainer *first = new_trainer(options), *second = new_trainer(options);
    take_steps(first, 3);
    const ow_weight_info *info = NULL;
    for (size_t i = 0; (info = ow_trainer_weight(first, i)); i++)
        for (int k = 0; k < 2 && info->kind == OW_TRAINED_PARAMETER; k++) {
            ow_weight_part part = k ? OW_FIRST_MOMENT : OW_VALUE;
            floats numbers = get(first, info->name, part);
            ow_tensor tensor = {
                info->name, OW_F32, info->rank, {info->shape[0], info->shape[1]}, numbers.at};
            ASSERT_OK(ow_trainer_set(second, part, &tensor, &err));
        }
    ck_assert_double_eq(take_steps(first, 3), take_steps(second, 3));
}
END_TEST

START_TEST(a_buffer_that_is_set_reaches_graphs_that_were_compiled)
{
    parse_folded();
    ow_trainer *trainer = new_trainer(plain_options());
    double losses[2];
    for (int i = 0; i < 2; i++) {
        ow_tensor limit = {"model.limit", OW_F64, 1, {2}, (double[]){i ? 99 : -99, 0.5}};
        ASSERT_OK(ow_trainer_set(trainer, OW_VALUE, &limit, &err));
        losses[i] = loss_of(trainer);
    }
    ck_assert_double_ne(losses[0], losses[1]);
    ck_assert_float_eq(get(trainer, "model.limit", OW_VALUE).at[0], 99);
}
END_TEST

START_TEST(a_gradient_that_is_set_is_read_back_unscaled)
{
    parse_folded();
    ow_trainer_options options = plain_options();
    options.precision = _i ? OW_PRECISION_FP16 : OW_PRECISION_FP32;
    ow_trainer *trainer = new_trainer(options);
    ow_tensor gradient = vector("model.fc.bias", (float[]){3, -4});
    ASSERT_OK(ow_trainer_set(trainer, OW_GRADIENT, &gradient, &err));
    ck_assert(are_equal(get(trainer, "model.fc.bias", OW_GRADIENT), (floats){2, {3, -4}}));
    ck_assert(are_equal(get(trainer, "model.fc.weight", OW_GRADIENT), (floats){6}));
}
END_TEST

START_TEST(what_is_not_there_is_refused)
{
    parse_folded();
    ow_trainer_options options = plain_options();
    options.optimizer = OW_SGD;
    options.freeze = (const char *[]){"*.bias", NULL};
    ow_trainer *t = new_trainer(options);
    float to[6];
    ASSERT_FAILS(ow_trainer_get(t, "fc", OW_VALUE, OW_F32, to, sizeof to, &err),
                 OW_INVALID_ARGUMENT, "no weight 'fc'");
    ASSERT_FAILS(ow_trainer_get(t, "model.fc.bias", OW_GRADIENT, OW_F32, to, 8, &err),
                 OW_INVALID_ARGUMENT, "does not train");
    ASSERT_FAILS(ow_trainer_get(t, "model.fc.weight", OW_FIRST_MOMENT, OW_F32, to, 24, &err),
                 OW_INVALID_ARGUMENT, "no first moment");
    ASSERT_FAILS(ow_trainer_get(t, "model.fc.weight", OW_VALUE, OW_F64, to, sizeof to, &err),
                 OW_INVALID_ARGUMENT, "48 bytes, not 24");
    ow_tensor as_stored = {"model.fc.weight", OW_F32, 2, {3, 2}, (float[6]){0}};
    ASSERT_FAILS(ow_trainer_set(t, OW_VALUE, &as_stored, &err), OW_INVALID_DATA, "is f32[2,3]");
}
END_TEST

// ---- Files

START_TEST(saved_weights_load_again)
{
    parse_folded();
    ow_trainer_options options = plain_options();
    options.wrapper = _i ? "model" : NULL;
    ow_trainer *trained = new_trainer(options), *fresh = new_trainer(plain_options());
    take_steps(trained, 2);
    ASSERT_OK(ow_trainer_save_weights(trained, "model.safetensors", &err));
    ow_tensors *file = NULL;
    ASSERT_OK(ow_tensors_load("model.safetensors", NULL, &file, &err));
    ck_assert_uint_eq(ow_tensors_count(file), 4);
    ck_assert_int_eq(ow_tensors_find(file, _i ? "fc.weight" : "model.fc.weight")->shape[1], 3);
    ow_tensors_destroy(file);
    ck_assert_double_ne(loss_of(fresh), loss_of(trained));
    ASSERT_OK(ow_trainer_load_weights(fresh, _i ? "." : "model.safetensors", &err));
    ck_assert_double_eq(loss_of(fresh), loss_of(trained));
    ck_assert_msg(!strstr(heard, "missing") && !strstr(heard, "load_state_dict"), "%s", heard);
}
END_TEST

START_TEST(names_may_differ_by_a_prefix)
{
    parse_folded();
    ow_trainer *trainer = new_trainer(plain_options());
    const float two[] = {7, 8};
    ow_tensor tensors[] = {vector("bert.fc.bias", two), vector("bert.pooler.bias", two)};
    ASSERT_OK(ow_trainer_set_weights(trainer, tensors, 1, &err));
    ck_assert_float_eq(get(trainer, "model.fc.bias", OW_VALUE).at[1], 8);
    ASSERT_HEARD("taking 'bert.NAME' of the tensors for 'model.NAME'");
    ASSERT_FAILS(ow_trainer_set_weights(trainer, tensors + 1, 1, &err), OW_INVALID_DATA,
                 "no tensor names a weight");
}
END_TEST

START_TEST(one_wrong_shape_changes_nothing)
{
    parse_folded();
    ow_trainer *trainer = new_trainer(plain_options());
    double before = loss_of(trainer);
    const float two[] = {7, 8};
    ow_tensor tensors[] = {vector("fc.bias", two), vector("limit", two), vector("fc.weight", two)};
    ASSERT_FAILS(ow_trainer_set_weights(trainer, tensors, 3, &err), OW_INVALID_DATA,
                 "'fc.weight' is f32[2], and the model's 'model.fc.weight' is f32[2,3]");
    ck_assert_double_eq(loss_of(trainer), before);
}
END_TEST

START_TEST(tied_names_are_one_weight)
{
    parse("weight a.bias: T[2]; b.bias = Identity(a.bias);"
          "loss = ReduceSum<keepdims=0>(Mul(a.bias, b.bias))");
    ow_trainer *trainer = new_trainer(plain_options());
    ck_assert_str_eq(names_of(trainer), "a.bias b.bias=a.bias");
    const float two[] = {7, 8};
    ow_tensor tensors[] = {vector("b.bias", two), vector("a.bias", (float[]){7, 9})};
    ASSERT_OK(ow_trainer_set_weights(trainer, tensors, 1, &err));
    ck_assert_ptr_null(strstr(heard, "missing"));
    ASSERT_FAILS(ow_trainer_set_weights(trainer, tensors, 2, &err), OW_INVALID_DATA, "differ");
    ck_assert_float_eq(get(trainer, "a.bias", OW_VALUE).at[1], 8);
    tensors[1].data = two;
    ASSERT_OK(ow_trainer_set_weights(trainer, tensors, 2, &err));
}
END_TEST

START_TEST(a_weight_without_a_name_is_known_early_and_still_saved)
{
    rename_value(parse("weight folded: T[2]; loss = ReduceSum<keepdims=0>(folded)"), "folded",
                 "onnx::LSTM_3");
    ow_trainer *trainer = new_trainer(plain_options());
    ASSERT_FAILS(ow_trainer_check_names(trainer, &err), OW_UNSUPPORTED, "not know 'onnx::LSTM_3'");
    ASSERT_OK(ow_trainer_save_weights(trainer, "w.safetensors", &err));
    ASSERT_HEARD("only Onward can load 'w.safetensors'");
}
END_TEST

// ---- Groups

START_TEST(a_group_steps_as_a_trainer_with_its_settings)
{
    parse_folded();
    ow_trainer_options options = plain_options(), other = options;
    options.learning_rate = 0.25;
    options.weight_decay = 0.5;
    other.learning_rate = 0.0625;
    other.weight_decay = 2;
    ow_trainer *outside = new_trainer(options), *inside = new_trainer(other);
    options.groups = (ow_parameter_group[]){{"*.fc.*", 9, 2}, {"*.fc.*", 0.0625, OW_DEFAULT}};
    options.group_count = 2;
    ow_trainer *grouped = new_trainer(options);
    for (size_t i = 0; i < trainers.count; i++)
        take_steps(trainers.items[i], 1);
    for (size_t i = 0; i < OW_COUNT(parameters); i++) {
        floats found = get(grouped, parameters[i], OW_VALUE);
        ck_assert(are_equal(found, get(outside, parameters[i], OW_VALUE)) == (i == 0));
        ck_assert(are_equal(found, get(inside, parameters[i], OW_VALUE)) == (i != 0));
    }
}
END_TEST

START_TEST(a_wrong_group_is_refused)
{
    parse_folded();
    ow_trainer_options options = plain_options();
    options.group_count = 1;
    ASSERT_FAILS(try_trainer(options), OW_INVALID_ARGUMENT, "no glob");
    options.groups = &(ow_parameter_group){"*", NAN, 0};
    ASSERT_FAILS(try_trainer(options), OW_INVALID_ARGUMENT, "from 0");
    options.groups = &(ow_parameter_group){.glob = "*", .weight_decay = 0};
    ASSERT_FAILS(try_trainer(options), OW_INVALID_ARGUMENT, "OW_DEFAULT");
    options.groups = &(ow_parameter_group){"head", 1, 0};
    ASSERT_FAILS(try_trainer(options), OW_INVALID_MODEL, "matches no parameter");
    options.learning_rate = 0;
    ASSERT_FAILS(try_trainer(options), OW_INVALID_ARGUMENT, "above 0");
}
END_TEST

void add_tests(TCase *tests) {
    use_trainers(tests);
    tcase_add_test(tests, names_and_shapes_are_pytorchs);
    tcase_add_test(tests, weights_and_moments_carry_a_run_over);
    tcase_add_test(tests, a_buffer_that_is_set_reaches_graphs_that_were_compiled);
    tcase_add_loop_test(tests, a_gradient_that_is_set_is_read_back_unscaled, 0, 2);
    tcase_add_test(tests, what_is_not_there_is_refused);
    tcase_add_loop_test(tests, saved_weights_load_again, 0, 2);
    tcase_add_test(tests, names_may_differ_by_a_prefix);
    tcase_add_test(tests, one_wrong_shape_changes_nothing);
    tcase_add_test(tests, tied_names_are_one_weight);
    tcase_add_test(tests, a_weight_without_a_name_is_known_early_and_still_saved);
    tcase_add_test(tests, a_group_steps_as_a_trainer_with_its_settings);
    tcase_add_test(tests, a_wrong_group_is_refused);
}
