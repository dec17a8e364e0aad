// A new head, and other outputs for an exported model.
#include "tests/support/check.h"
#include "tests/support/model_case.h"
#include "tests/training/language_model.h"

#include <math.h>
#include <stdlib.h>

enum { EXAMPLES = 3, TOKENS = 4, WIDTH = 6, CLASSES = 5 };

#define ENCODER                                                                                    \
    "input ids: i64[B,S] below 9; input attention_mask: i64[B,S] below 2;"                         \
    "weight table: T[9,6]; weight old: T[6,2]; y = Tanh(Gather(table, ids));"                      \
    "loss = ReduceSum<keepdims=0>(MatMul(y, old))"

static const int64_t ids[EXAMPLES][TOKENS] = {{1, 2, 3, 4}, {5, 6, 0, 0}, {0, 7, 8, 2}};
static const int64_t mask[EXAMPLES][TOKENS] = {{1, 1, 1, 1}, {1, 1, 0, 0}, {0, 1, 1, 1}};
static const int64_t labels[EXAMPLES] = {4, 0, 2};
static const ow_tensor batch[] = {{"ids", OW_I64, 2, {EXAMPLES, TOKENS}, ids},
                                  {"attention_mask", OW_I64, 2, {EXAMPLES, TOKENS}, mask},
                                  {"labels", OW_I64, 1, {EXAMPLES}, labels},
                                  {"decoder_ids", OW_I64, 1, {EXAMPLES}, labels}};

static ow_error err;
static test_model draft;
static ow_head_options head;
static ow_trainer_options options;
static ow_model *headed, *saved;
static void *saved_bytes;
static ow_trainer *trainer;

static void set_up(void) {
    test_model_parse(ENCODER, OW_F32, &draft);
    head = (ow_head_options)OW_HEAD_OPTIONS_INIT;
    head.classes = CLASSES;
    options = test_options();
    options.learning_rate = 0.05;
    headed = saved = saved_bytes = NULL;
    trainer = NULL;
}

static void tear_down(void) {
    ow_trainer_destroy(trainer);
    ow_model_destroy(saved);
    free(saved_bytes);
    ow_model_destroy(headed);
    test_model_release(&draft);
}

static void use_model(const char *text) {
    test_model_release(&draft);
    test_model_parse(text, OW_F32, &draft);
}

static ow_status add_head(void) {
    ow_trainer_destroy(trainer);
    ow_model_destroy(headed);
    trainer = NULL;
    ow_status status = ow_model_add_head(test_model_load(&draft), &head, &headed, &err);
    return status == OW_OK ? ow_trainer_create(headed, &options, &trainer, &err) : status;
}

static void save(void) {
    size_t size = 0;
    ASSERT_OK(ow_trainer_export_memory(trainer, &saved_bytes, &size, &err));
    ASSERT_OK(ow_model_load_memory(saved_bytes, size, &saved, &err));
}

static ow_text names_in(const ow_model *model, ow_model_part part) {
    ow_text text = {0};
    for (size_t i = 0; ow_model_value(model, part, i); i++)
        ow_text_append(&text, "%s%s", i ? " " : "", ow_model_value(model, part, i)->name);
    return text;
}

static void assert_names(const ow_model *model, ow_model_part part, const char *expected) {
    ow_text names = names_in(model, part);
    ck_assert_str_eq(names.chars, expected);
}

static void get_output(ow_trainer *from, const char *name, void *to, size_t size) {
    ow_tensors *outputs = NULL;
    ASSERT_OK(ow_trainer_run(from, OW_RUN_INFERENCE, batch, OW_COUNT(batch), &outputs, &err));
    ow_view view = ow_tensor_view(ow_tensors_find(outputs, name));
    ck_assert_uint_eq(ow_view_bytes(&view), size);
    memcpy(to, view.data, size);
    ow_tensors_destroy(outputs);
}

static void get_weight(const char *name, void *to, size_t size) {
    ASSERT_OK(ow_trainer_get(trainer, name, OW_VALUE, OW_F32, to, size, &err));
}

#define TOKENS_OF(mask)                                                                            \
    "input ids: i64[B,S]; input attention_mask: " mask "[B,S]; weight table: T[9,6];"              \
    "x = Gather(table, ids);"
#define ATTENTION(masked)                                                                          \
    TOKENS_OF("i64")                                                                               \
    "s = MatMul(x, Transpose<perm=[0,2,1]>(x));"                                                   \
    "past = Trilu<upper=0>(Expand(true, Shape(s)));"                                               \
    "real = Cast<to=bool>(Unsqueeze(attention_mask, [1])); y = MatMul(Softmax(" masked "), x)"
#define CONVOLUTION(pads, x)                                                                       \
    TOKENS_OF("i64")                                                                               \
    "weight k: T[6,6,3]; c = Transpose<perm=[0,2,1]>(x);"                                          \
    "y = Transpose<perm=[0,2,1]>(Conv<pads=" pads ">(" x ", k))"
#define RECURRENT(direction, count, width)                                                         \
    TOKENS_OF("i64")                                                                               \
    "weight w: T[" count "," width ",6]; weight r: T[" count "," width "," width "];"              \
    "h = RNN<hidden_size=" width " layout=1 direction='" direction "'>(x, w, r);"                  \
    "y = Reshape(h, [0, 0, 6])"

// The opsets differ in how a reduction is told its axes.
static const struct {
    const char *text;
    ow_pooling pooling;
    int tokens[EXAMPLES][2]; // The first and the last whose mean is read.
    const char *features;
} poolings[] = {
    {ENCODER, OW_POOL_FIRST, {{0, 0}, {0, 0}, {1, 1}}},
    {ENCODER, OW_POOL_AUTO, {{0, 0}, {0, 0}, {1, 1}}},
    {TOKENS_OF("T") "y = Tanh(x)", OW_POOL_FIRST, {{0, 0}, {0, 0}, {1, 1}}},
    {"opset 11;" TOKENS_OF("T") "y = Tanh(x)", OW_POOL_LAST, {{3, 3}, {1, 1}, {3, 3}}},
    {ATTENTION("Where(real, s, -1e9)"), OW_POOL_AUTO, {{0, 0}, {0, 0}, {1, 1}}},
    {ATTENTION("Where(And(past, real), s, -1e9)"), OW_POOL_AUTO, {{3, 3}, {1, 1}, {3, 3}}},
    {ATTENTION("Add(Mul(s, 0.5), Mul(Cast<to=T>(Not(past)), -1e4))"),
     OW_POOL_AUTO,
     {{3, 3}, {1, 1}, {3, 3}}},
    {ATTENTION("Where(past, s, -1e9)"), OW_POOL_FIRST, {{0, 0}, {0, 0}, {1, 1}}},
    {CONVOLUTION("[1,1]", "c"), OW_POOL_AUTO, {{0, 0}, {0, 0}, {1, 1}}},
    {CONVOLUTION("[2,0]", "c"), OW_POOL_AUTO, {{3, 3}, {1, 1}, {3, 3}}},
    {CONVOLUTION("[0,0]", "Pad(c, [0,0,2,0,0,0])"), OW_POOL_AUTO, {{3, 3}, {1, 1}, {3, 3}}},
    {RECURRENT("forward", "1", "6"), OW_POOL_AUTO, {{3, 3}, {1, 1}, {3, 3}}},
    {RECURRENT("bidirectional", "2", "3"), OW_POOL_AUTO, {{0, 0}, {0, 0}, {1, 1}}},
    {ENCODER, OW_POOL_LAST, {{3, 3}, {1, 1}, {3, 3}}},
    {"input decoder_ids: i64[B];" ENCODER, OW_POOL_MEAN, {{0, 3}, {0, 1}, {1, 3}}, "y"},
    {ENCODER, OW_POOL_MEAN, {{0, 3}, {0, 1}, {1, 3}}},
    {"opset 11;" ENCODER, OW_POOL_MEAN, {{0, 3}, {0, 1}, {1, 3}}},
#define UNMASKED "input ids: i64[B,S] below 9; weight table: T[9,6]; y = Gather(table, ids)"
    {UNMASKED, OW_POOL_LAST, {{3, 3}, {3, 3}, {3, 3}}},
    {UNMASKED, OW_POOL_MEAN, {{0, 3}, {0, 3}, {0, 3}}},
    {"opset 17;" UNMASKED, OW_POOL_MEAN, {{0, 3}, {0, 3}, {0, 3}}},
};

START_TEST(the_logits_are_a_linear_layer_on_the_pooled_tokens)
{
    use_model(poolings[_i].text);
    head.pooling = poolings[_i].pooling;
    head.features = poolings[_i].features;
    ASSERT_OK(add_head());
    float y[EXAMPLES][TOKENS][WIDTH], logits[EXAMPLES][CLASSES], w[CLASSES][WIDTH], b[CLASSES];
    get_output(trainer, "y", y, sizeof y);
    get_output(trainer, "logits", logits, sizeof logits);
    get_weight("head.weight", w, sizeof w);
    get_weight("head.bias", b, sizeof b);
    for (int e = 0; e < EXAMPLES; e++)
        for (int c = 0; c < CLASSES; c++) {
            int first = poolings[_i].tokens[e][0], last = poolings[_i].tokens[e][1];
            double sum = 0;
            for (int t = first; t <= last; t++)
                for (int k = 0; k < WIDTH; k++)
                    sum += y[e][t][k] * w[c][k];
            ck_assert_double_eq_tol(logits[e][c], sum / (last - first + 1) + b[c], 1e-5);
        }
}
END_TEST

START_TEST(the_seed_decides_a_uniform_start)
{
    enum { MANY = 200 };
    float first[MANY * WIDTH], again[MANY * WIDTH];
    head.classes = MANY;
    ASSERT_OK(add_head());
    get_weight("head.weight", first, sizeof first);
    double bound = 1 / sqrt(WIDTH), sum = 0, largest = 0;
    for (size_t i = 0; i < OW_COUNT(first); i++) {
        sum += first[i];
        largest = fmax(largest, fabsf(first[i]));
    }
    ck_assert(largest <= bound && largest > 0.98 * bound && fabs(sum) < 0.1 * bound * MANY * WIDTH);
    for (head.seed = 0; head.seed < 2; head.seed++) {
        ASSERT_OK(add_head());
        get_weight("head.weight", again, sizeof again);
        ck_assert_int_eq(first[0] == again[0], head.seed == 0);
    }
}
END_TEST

START_TEST(a_head_replaces_the_old_one_and_learns_and_is_saved)
{
    head.pooling = (ow_pooling)_i;
    ASSERT_OK(add_head());
    ow_step_info info = OW_STEP_INFO_INIT;
    while (info.step < 60)
        ASSERT_OK(ow_trainer_step(trainer, batch, OW_COUNT(batch), &info, &err));
    ck_assert_double_lt(info.loss, 0.05);

    save();
    for (size_t i = 0; i < headed->weights.count; i++)
        ck_assert_int_eq(headed->weights.items[i].is_in_head, i > 0);
    assert_names(saved, OW_OUTPUTS, "logits y");
    assert_names(saved, OW_PARAMETERS, "table head.weight head.bias");
    float trained[EXAMPLES][CLASSES], loaded[EXAMPLES][CLASSES];
    ow_trainer *reader = test_trainer(saved, &options);
    get_output(trainer, "logits", trained, sizeof trained);
    get_output(reader, "logits", loaded, sizeof loaded);
    ck_assert_mem_eq(trained, loaded, sizeof trained);
    ow_trainer_destroy(reader);
}
END_TEST

// The signature makes a constant of each initializer that it does not list.
START_TEST(a_head_trains_unless_it_is_frozen)
{
    Ow__Onnx__Entry signature = OW__ONNX__ENTRY__INIT, *notes[] = {&signature};
    signature.key = "pkg.torch.export.ExportedProgram.graph_signature";
    signature.value = "p_table: PARAMETER target='table'";
    draft.proto.graph->metadata_props = notes;
    draft.proto.graph->n_metadata_props = 1;
    options.train = (const char *[]){"table", NULL};
    options.freeze = (const char *[]){"head.bias", NULL};
    ASSERT_OK(add_head());
    ow_tensors *found = NULL;
    ASSERT_OK(ow_trainer_run(trainer, OW_RUN_GRADIENTS, batch, OW_COUNT(batch), &found, &err));
    ck_assert(ow_tensors_find(found, "grad.table") && ow_tensors_find(found, "grad.head.weight"));
    ck_assert(!ow_tensors_find(found, "grad.head.bias"));
    ow_tensors_destroy(found);
}
END_TEST

// Never make these folders again: they stand for the checkpoints that users already have.
#define VERSION_1 ONWARD_SOURCE_DIR "/tests/training/checkpoint-1-head/"

START_TEST(a_checkpoint_of_version_1_fits_the_head_that_made_it)
{
    static const char *const folders[] = {[OW_POOL_FIRST] = VERSION_1 "first",
                                          [OW_POOL_LAST] = VERSION_1 "last",
                                          [OW_POOL_MEAN] = VERSION_1 "mean"};
    ASSERT_OK(ow_model_load(VERSION_1 "model.onnx", &saved, &err));
    ow_model *model = NULL;
    head.classes = 5;
    head.pooling = (ow_pooling)_i;
    options.optimizer = OW_SGD;
    ASSERT_OK(ow_model_add_head(saved, &head, &model, &err));
    ow_trainer *resumed = test_trainer(model, &options);
    for (int made_by = OW_POOL_FIRST; made_by <= OW_POOL_MEAN; made_by++)
        if (made_by == (_i == OW_POOL_AUTO ? OW_POOL_FIRST : _i))
            ASSERT_OK(ow_trainer_load_checkpoint(resumed, folders[made_by], &err));
        else
            ASSERT_FAILS(ow_trainer_load_checkpoint(resumed, folders[made_by], &err),
                         OW_INVALID_CHECKPOINT, "another model");
    ow_step_info info = OW_STEP_INFO_INIT;
    const ow_tensor small[] = {batch[0], batch[1], {"labels", OW_I64, 1, {EXAMPLES}, mask[1]}};
    ASSERT_OK(ow_trainer_step(resumed, small, OW_COUNT(small), &info, &err));
    ck_assert_int_eq(info.step, 3);
    ow_trainer_destroy(resumed);
    ow_model_destroy(model);
}
END_TEST

START_TEST(a_head_that_cannot_fit_is_refused)
{
    head.features = "ids";
    ASSERT_FAILS(add_head(), OW_INVALID_MODEL, "'ids' is i64[batch,sequence], but a head takes");
    head.features = "z";
    ASSERT_FAILS(add_head(), OW_INVALID_MODEL, "no tensor 'z'; its outputs are 'y', 'loss'");
    head.features = head.mask = "y";
    head.pooling = OW_POOL_MEAN;
    ASSERT_FAILS(add_head(), OW_INVALID_MODEL, "the mask 'y'");
    head.mask = NULL;
    head.classes = INT64_MAX;
    ASSERT_FAILS(add_head(), OW_UNSUPPORTED, "limit");
    head.classes = 0;
    ASSERT_FAILS(add_head(), OW_INVALID_ARGUMENT, "1 class or more");
    head.classes = 2;
    use_model("input x: T[B,3]; logits = Tanh(x); y = Sigmoid(logits)");
    ASSERT_FAILS(add_head(), OW_INVALID_MODEL, "the name 'logits' is taken");
}
END_TEST

static const struct {
    const char *output, *inputs, *parameters;
    int64_t width;
} cuts[] = {{"y", "ids", "tokens places mix scale", 11}, {"x", "ids", "tokens places", 8}};

START_TEST(chosen_outputs_keep_only_what_they_need)
{
    use_model(LANGUAGE_MODEL);
    options.exported_outputs = (const char *[]){cuts[_i].output, NULL};
    trainer = test_trainer(test_model_load(&draft), &options);
    save();
    assert_names(saved, OW_OUTPUTS, cuts[_i].output);
    assert_names(saved, OW_INPUTS, cuts[_i].inputs);
    assert_names(saved, OW_PARAMETERS, cuts[_i].parameters);
    float results[EXAMPLES * TOKENS * 11];
    ow_trainer *reader = test_trainer(saved, &options);
    get_output(reader, cuts[_i].output, results,
               sizeof(float) * EXAMPLES * TOKENS * cuts[_i].width);
    ow_trainer_destroy(reader);
}
END_TEST

// The weight that is kept changes its place, and only a branch reads it.
START_TEST(an_inner_value_is_declared_and_gets_the_trained_weights)
{
    use_model("input ids: i64[B,S] below 9; weight old: T[6,2]; weight table: T[9,6];"
              "h = If<then_branch={a = Gather(table, ids)} else_branch={b = Gather(table, ids)}>"
              "(true); loss = ReduceSum<keepdims=0>(MatMul(h, old))");
    options.exported_outputs = (const char *[]){"h", NULL};
    trainer = test_trainer(test_model_load(&draft), &options);
    ASSERT_OK(ow_trainer_step(trainer, batch, 1, NULL, &err));
    save();
    const ow_value_info *h = ow_model_value(saved, OW_OUTPUTS, 0);
    ck_assert(h->dtype == OW_F32 && h->rank == 3 && h->shape[1] == -1 && h->shape[2] == WIDTH);
    ck_assert_str_eq(h->axis_names[1], "sequence");
    float trained[9][WIDTH], written[9][WIDTH];
    get_weight("table", trained, sizeof trained);
    assert_names(saved, OW_PARAMETERS, "table");
    ASSERT_OK(ow_onnx_tensor_read(saved, saved->weights.items[0].tensor, written, &err));
    ck_assert_mem_eq(trained, written, sizeof trained);
}
END_TEST

START_TEST(wrong_outputs_are_refused_before_training)
{
    const ow_model *model = test_model_load(&draft);
    options.exported_outputs = (const char *[]){"y", "logits", NULL};
    ASSERT_FAILS(ow_trainer_create(model, &options, &trainer, &err), OW_INVALID_MODEL,
                 "no tensor 'logits'");
    options.exported_outputs = (const char *[]){"y", "y", NULL};
    ASSERT_FAILS(ow_trainer_create(model, &options, &trainer, &err), OW_INVALID_ARGUMENT, "twice");
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_checked_fixture(tests, set_up, tear_down);
    tcase_add_loop_test(tests, the_logits_are_a_linear_layer_on_the_pooled_tokens, 0,
                        OW_COUNT(poolings));
    tcase_add_test(tests, the_seed_decides_a_uniform_start);
    tcase_add_loop_test(tests, a_head_replaces_the_old_one_and_learns_and_is_saved, OW_POOL_FIRST,
                        OW_POOL_MEAN + 1);
    tcase_add_test(tests, a_head_trains_unless_it_is_frozen);
    tcase_add_loop_test(tests, a_checkpoint_of_version_1_fits_the_head_that_made_it, OW_POOL_FIRST,
                        OW_POOL_AUTO + 1);
    tcase_add_test(tests, a_head_that_cannot_fit_is_refused);
    tcase_add_loop_test(tests, chosen_outputs_keep_only_what_they_need, 0, OW_COUNT(cuts));
    tcase_add_test(tests, an_inner_value_is_declared_and_gets_the_trained_weights);
    tcase_add_test(tests, wrong_outputs_are_refused_before_training);
}
