// A saved model serves what was validated, and trains on as the model that it was saved from.
#include "tests/support/model_case.h"
#include "tests/training/named.h"

#define LOSS "loss = ReduceMean<keepdims=0>(Mul(y, y))"
#define LINEAR "input x: T[B,4]; weight fc.weight: T[5,4]; h = MatMul(x, Transpose(fc.weight));"
#define NORM "weight s: T[5]; weight b: T[5]; weight m: T[5]; weight v: T[5] 1 to 2;"

static const char *const models[] = {
    LINEAR "y = Dropout(h, 0.3, true);" LOSS,
    LINEAR "y = Dropout(h, _, true);" LOSS,
    LINEAR "y = Dropout(Dropout(h, 0.3, false), 0.6, Not(false));" LOSS,
    "function Drop(a, on) { z = Dropout(a, 0.5, on) };" LINEAR
    "y = Drop(Drop(h, false), true);" LOSS,
    "opset 11;" LINEAR "y = Dropout<ratio=0.3>(h);" LOSS,
    LINEAR NORM "y, m1, v1 = BatchNormalization<training_mode=1>(h, s, b, m, v);" LOSS,
    LINEAR NORM "y = BatchNormalization(h, s, b, m, v);" LOSS,
    "input x: T[B,4]; weight a.weight: T[4,4]; weight b.weight: T[3,4]; t = Transpose(b.weight);"
    "h = MatMul(MatMul(x, Transpose(a.weight)), Transpose<perm=[1,0]>(a.weight));"
    "y = If<then_branch={z = MatMul(h, t)} else_branch={z = MatMul(x, t)}>(true);" LOSS,
    "input x: T[B,4]; weight w: bf16[5,4]; weight c: f16[5];"
    "y = Add(MatMul(x, Transpose(Cast<to=f32>(w))), Cast<to=f32>(c));" LOSS,
    "input x: f16[B,4]; weight w: f16[5,4]; h = Mul(MatMul(x, Transpose(w)), f16(0.3));"
    "y = If<then_branch={z = Add(h, f16(1.0))} else_branch={z = Neg(h)}>(true);"
    "z = Cast<to=f32>(Cast<to=f16>(y)); loss = ReduceMean<keepdims=0>(Mul(z, z))",
};

static ow_trainer *reopen(ow_trainer *trainer, ow_trainer_options options) {
    ASSERT_OK(ow_trainer_export(trainer, "saved.onnx", &err));
    ASSERT_OK(load("saved.onnx"));
    ck_assert_ptr_null(ow_model_warning(model, 0));
    ck_assert(OW_PUSH(&draft.arena, &trainers, test_trainer(model, &options)));
    return trainers.items[trainers.count - 1];
}

START_TEST(it_takes_the_same_steps)
{
    parse(models[_i]);
    ow_trainer *first = new_trainer(plain_options()), *again = reopen(first, plain_options());
    ck_assert_str_eq(names_of(again), names_of(first));
    for (int step = 0; step < 3; step++)
        ck_assert_double_eq_tol(take_steps(again, 1), take_steps(first, 1), 1e-6);
    const ow_weight_info *info = NULL;
    for (size_t i = 0; (info = ow_trainer_weight(first, i)); i++) {
        floats expected = get(first, info->name, OW_VALUE),
               found = get(again, info->name, OW_VALUE);
        ck_assert_mem_eq(ow_trainer_weight(again, i)->shape, info->shape, sizeof info->shape);
        for (size_t k = 0; k < expected.count; k++)
            ck_assert_float_eq_tol(found.at[k], expected.at[k], 1e-6F);
    }
}
END_TEST

// The steps are far too small for 16 bits.
START_TEST(run_as_it_is_it_gives_the_validated_loss)
{
    parse(models[_i / 2]);
    ow_trainer_options options = plain_options();
    options.learning_rate = 2e-5;
    options.lora_rank = _i % 2 ? 2 : 0;
    ow_trainer *first = new_trainer(options);
    double before = loss_of(first);
    take_steps(first, 10);
    double after = loss_of(first);
    ck_assert_double_gt(fabs(after - before), 1e-5 * before);
    ow_tensors *outputs =
        test_model_run(&draft, reopen(first, plain_options()), OW_RUN_AS_EXPORTED, 4, 3);
    ck_assert_double_eq_tol(*(const float *)ow_tensors_find(outputs, "loss")->data, after,
                            1e-6 * before);
    ow_tensors_destroy(outputs);
}
END_TEST

#define TINY_LOSS "loss = Mul(Cast<to=f32>(ReduceSum<keepdims=0>(Mul(h, x))), f32(1e-9))"

START_TEST(small_gradients_survive_in_f16)
{
    parse(_i ? "input x: f16[B,4] 1 to 2; weight w: T[4]; h = Cast<to=f16>(w);" TINY_LOSS
             : "input x: f16[B,4] 1 to 2; weight w: f16[4]; h = Neg(w);" TINY_LOSS);
    ow_tensors *results =
        test_model_run(&draft, new_trainer(plain_options()), OW_RUN_GRADIENTS, 1, 1);
    float size = fabsf(*(const float *)ow_tensors_find(results, "grad.w")->data);
    ck_assert(size > 0.99e-9F && size < 2.01e-9F);
    ow_tensors_destroy(results);
}
END_TEST

// Under another producer's name the file is not repaired, as it was not by the first release.
START_TEST(a_checkpoint_of_merged_parameters_opens_with_them_parted)
{
    parse("input x: T[B,4]; weight a.bias: T[4]; b.bias = Identity(a.bias);"
          "y = Add(Sin(Add(x, a.bias)), b.bias);" LOSS);
    ow_trainer_options options = plain_options();
    options.optimizer = OW_ADAMW;
    ow_trainer *merged = new_trainer(options);
    take_steps(merged, 2);
    ASSERT_OK(ow_trainer_save_checkpoint(merged, "merged", &err));
    draft.proto.producer_name = "pytorch";
    ow_trainer *parted = new_trainer(options), *again = new_trainer(options);
    ASSERT_OK(ow_trainer_load_checkpoint(parted, "merged", &err));
    ck_assert_double_eq_tol(take_steps(parted, 1), take_steps(merged, 1), 1e-6);
    ck_assert(get(parted, "a.bias", OW_VALUE).at[0] != get(parted, "b.bias", OW_VALUE).at[0]);
    ASSERT_OK(ow_trainer_save_checkpoint(parted, "parted", &err));
    ASSERT_OK(ow_trainer_load_checkpoint(again, "parted", &err));
    ck_assert(take_steps(again, 2) == take_steps(parted, 2));
}
END_TEST

void add_tests(TCase *tests) {
    use_trainers(tests);
    tcase_add_loop_test(tests, it_takes_the_same_steps, 0, OW_COUNT(models));
    tcase_add_loop_test(tests, run_as_it_is_it_gives_the_validated_loss, 0, 2 * OW_COUNT(models));
    tcase_add_loop_test(tests, small_gradients_survive_in_f16, 0, 2);
    tcase_add_test(tests, a_checkpoint_of_merged_parameters_opens_with_them_parted);
}
