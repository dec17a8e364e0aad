// Profiles: their rows, the names of their layers, and their traces.
#include "tests/support/devices.h"
#include "tests/support/folder.h"
#include "tests/support/model_text.h"

#include <jansson.h>
#include <malloc.h>

enum { BATCH = 6, IN = 4, OUT = 3 };

static test_model model;
static ow_trainer *trainer;
static const ow_tensor *batch;
static ow_error err;

static void parse_model(void) {
    test_model_parse("input x: T[B,4]; weight w: T[4,3]; h = MatMul(x, w);"
                     "loss = ReduceMean<keepdims=0>(Mul(h, h))",
                     OW_F32, &model);
    batch = test_model_batch(&model, BATCH, 1);
}

static void release_all(void) {
    ow_trainer_destroy(trainer);
    trainer = NULL;
    test_model_release(&model);
}

static ow_onnx_node *product_node(void) {
    return model.proto.graph->node[0];
}

static void create_trainer(int64_t micro_batches) {
    ow_trainer_options options = OW_TRAINER_OPTIONS_INIT;
    options.device = test_device_at(0)->option;
    options.micro_batches = micro_batches;
    ASSERT_OK(ow_trainer_create(test_model_load(&model), &options, &trainer, &err));
}

static ow_status begin(int64_t first, int64_t last, const char *path) {
    ow_profile_options options = OW_PROFILE_OPTIONS_INIT;
    options.first_step = first;
    options.last_step = last;
    options.trace_path = path;
    return ow_trainer_begin_profile(trainer, &options, &err);
}

static void take_steps(int count) {
    for (int i = 0; i < count; i++)
        ASSERT_OK(ow_trainer_step(trainer, batch, 1, NULL, &err));
}

static const ow_profile_row *product_row(const char *phase) {
    const ow_profile_row *row = NULL;
    for (size_t i = 0; (row = ow_trainer_profile_row(trainer, i)); i++)
        if (strcmp(row->phase, phase) == 0 && strcmp(row->kernel, "MatMul") == 0)
            return row;
    ck_abort_msg("no product in %s", phase);
}

// ---- Rows

static const struct {
    int64_t first, last;
    int taken, counted;
} spans[] = {{0, 0, 1, 1}, {0, 0, 4, 3}, {1, 0, 4, 4}, {2, 3, 5, 2}, {3, 9, 4, 2}, {0, 3, 5, 2}};

START_TEST(rows_count_the_chosen_steps)
{
    create_trainer(1);
    ck_assert_ptr_null(ow_trainer_profile_row(trainer, 0));
    ASSERT_OK(begin(spans[_i].first, spans[_i].last, NULL));
    take_steps(spans[_i].taken);
    ASSERT_OK(ow_trainer_evaluate(trainer, batch, 1, 0, NULL, &err));
    ASSERT_OK(ow_trainer_end_profile(trainer, &err));
    take_steps(1);

    int counted = spans[_i].counted;
    ck_assert_str_eq(ow_trainer_profile_row(trainer, 0)->phase, "step");
    ck_assert_int_eq(ow_trainer_profile_row(trainer, 0)->calls, counted);
    ck_assert_int_eq(product_row("forward")->calls, counted);
    ck_assert_double_eq(product_row("forward")->flops, counted * 2 * BATCH * IN * OUT);
    ck_assert_double_eq(product_row("backward")->flops, counted * 2 * BATCH * IN * OUT);
    ck_assert_double_eq(product_row("backward")->bytes,
                        counted * 4 * (BATCH * IN + BATCH * OUT + IN * OUT));
}
END_TEST

START_TEST(one_profile_is_open_at_a_time)
{
    create_trainer(1);
    ASSERT_FAILS(ow_trainer_end_profile(trainer, &err), OW_INVALID_ARGUMENT, "no profile");
    ASSERT_FAILS(begin(3, 2, NULL), OW_INVALID_ARGUMENT, "from 3 to 2");
    ASSERT_FAILS(begin(0, 0, "missing/trace"), OW_IO_ERROR, "missing/trace");
    for (int steps = 3; steps > 1; steps--) {
        ASSERT_OK(ow_trainer_begin_profile(trainer, NULL, &err));
        ASSERT_FAILS(begin(0, 0, NULL), OW_INVALID_ARGUMENT, "already open");
        take_steps(steps);
        ASSERT_OK(ow_trainer_end_profile(trainer, &err));
        ck_assert_int_eq(product_row("forward")->calls, steps - 1);
    }
}
END_TEST

static const struct {
    char *name, *scopes;
    const char *layer;
} names[] = {
    {"/encoder/layer.11/self/query/MatMul", NULL, "encoder.layer.11.self.query"},
    {"/layers/layers.3/first/first.0/Gemm", NULL, "layers.3.first.0"},
    {"/MatMul_2", NULL, "/MatMul_2"},
    {"node_linear_7", "['', 'h.0', 'h.0.fc', 'linear_7']", "h.0.fc"},
    {"node_linear", "['', 'linear']", "node_linear"},
    {"node_linear", "'", "node_linear"},
    {"", NULL, "h"},
    {"\"caf\xc3\xa9\"\\\033[2J\xff", NULL, "\"caf\xc3\xa9\"\\?[2J?"},
};

static json_t *load_events(const char *path) {
    json_error_t why;
    json_t *trace = json_load_file(path, 0, &why);
    ck_assert_msg(trace, "%s", why.text);
    json_t *events = json_incref(json_object_get(trace, "traceEvents"));
    json_decref(trace);
    return events;
}

static const char *text_at(const json_t *event, const char *key) {
    const char *text = json_string_value(json_object_get(event, key));
    return text ? text : "";
}

START_TEST(layers_have_the_names_of_modules)
{
    Ow__Onnx__Entry scopes = OW__ONNX__ENTRY__INIT;
    scopes.key = "pkg.torch.onnx.name_scopes";
    scopes.value = names[_i].scopes;
    product_node()->name = names[_i].name;
    product_node()->metadata_props = (Ow__Onnx__Entry *[]){&scopes};
    product_node()->n_metadata_props = scopes.value != NULL;
    create_trainer(1);
    ASSERT_OK(begin(0, 0, "trace"));
    take_steps(1);
    ASSERT_OK(ow_trainer_end_profile(trainer, &err));
    ck_assert_str_eq(product_row("forward")->layer, names[_i].layer);
    ck_assert_str_eq(product_row("backward")->layer, names[_i].layer);

    ow_text range = {0};
    ow_text_append(&range, "%s (MatMul)", names[_i].layer);
    json_t *events = load_events("trace");
    int found = 0;
    for (size_t i = 0; i < json_array_size(events); i++)
        found += strcmp(text_at(json_array_get(events, i), "name"), range.chars) == 0;
    ck_assert_int_eq(found, 2);
    json_decref(events);
}
END_TEST

// ---- Traces

START_TEST(a_trace_nests_phases_in_steps)
{
    create_trainer(2);
    ASSERT_OK(begin(1, 2, "trace"));
    take_steps(3);
    ASSERT_OK(ow_trainer_end_profile(trainer, &err));

    json_t *events = load_events("trace");
    ow_text outline = {0};
    int depth = 0;
    double latest = 0;
    for (size_t i = 1; i < json_array_size(events); i++) {
        const json_t *event = json_array_get(events, i);
        bool begins = strcmp(text_at(event, "ph"), "B") == 0;
        ck_assert_double_ge(json_number_value(json_object_get(event, "ts")), latest);
        latest = json_number_value(json_object_get(event, "ts"));
        if (begins && depth < 2)
            ow_text_append(&outline, "%s%s", depth ? " " : "\n", text_at(event, "name"));
        depth += begins ? 1 : -1;
        ck_assert(depth >= 0 && depth <= 3);
    }
    ck_assert_int_eq(depth, 0);
    ck_assert_str_eq(outline.chars,
                     "\nstep compile forward backward forward backward compile optimizer"
                     "\nstep forward backward forward backward optimizer");
    json_decref(events);
}
END_TEST

START_TEST(a_long_trace_takes_no_more_memory)
{
    create_trainer(1);
    ASSERT_OK(begin(0, 0, "trace"));
    take_steps(3);
    size_t before = mallinfo2().uordblks;
    take_steps(100);
    ck_assert_uint_lt(mallinfo2().uordblks, before + 16384);
}
END_TEST

START_TEST(a_trace_is_whole_or_absent)
{
    put_file("trace", "old", 3);
    create_trainer(1);
    take_steps(1);
    ASSERT_OK(begin(0, 0, "trace"));
    limit_file_size(5000);
    ow_status status = OW_OK;
    for (int i = 0; i < 20 && status == OW_OK; i++)
        status = ow_trainer_step(trainer, batch, 1, NULL, &err);
    limit_file_size(-1); // Room that comes back does not mend the hole.
    ASSERT_OK(status);
    take_steps(1);
    ASSERT_FAILS(ow_trainer_end_profile(trainer, &err), OW_IO_ERROR, "the trace 'trace'");

    ASSERT_OK(begin(0, 0, "trace"));
    take_steps(1);
    ow_trainer_destroy(trainer);
    trainer = NULL;
    char text[8];
    ck_assert_uint_eq(get_file("trace", text, sizeof text), 3);
    ck_assert_int_eq(count_files("."), 1);
}
END_TEST

void add_tests(TCase *tests) {
    use_scratch_folders(tests);
    tcase_add_checked_fixture(tests, parse_model, release_all);
    tcase_add_loop_test(tests, rows_count_the_chosen_steps, 0, OW_COUNT(spans));
    tcase_add_test(tests, one_profile_is_open_at_a_time);
    tcase_add_loop_test(tests, layers_have_the_names_of_modules, 0, OW_COUNT(names));
    tcase_add_test(tests, a_trace_nests_phases_in_steps);
    tcase_add_test(tests, a_long_trace_takes_no_more_memory);
    tcase_add_test(tests, a_trace_is_whole_or_absent);
}
