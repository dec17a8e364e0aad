// Bad values in the data are named by row before the first step, and intended ones are let through.
#include "tests/support/check.h"
#include "tests/support/devices.h"
#include "tests/support/model_case.h"

#include <math.h>
#include <sys/mman.h>

enum { ROWS = 100, WIDTH = 4, BAD_ROW = 77 };

#define INPUTS "input x: T[B,4]; input mask: T[B,4]; input ids: i64[B]; weight w: T[4,4];"
#define TABLE "weight table: T[9,4]; e = Gather(table, ids);"
#define MASKED(x) TABLE "y = Mul(Softmax(Add(Tanh(MatMul(" x ", w)), mask)), e)"

static ow_error err;
static test_model model;
static ow_trainer *trainer;
static ow_trainer_options options;
static ow_fit_options fit;
static float x[ROWS][WIDTH], mask[ROWS][WIDTH];
static int64_t ids[ROWS], labels[ROWS];
static ow_tensor data[4];
static int steps, skipped;

static bool count_step(void *context, const ow_step_info *info, int64_t total) {
    (void)context, (void)total;
    steps++;
    skipped += info->skipped;
    return true;
}

static void use_model(const char *text) {
    ow_trainer_destroy(trainer);
    test_model_release(&model);
    test_model_parse(text, OW_F32, &model);
    trainer = test_trainer(test_model_load(&model), &options);
}

// Every row's mask holds -inf.
static void set_up(void) {
    for (int row = 0; row < ROWS; row++) {
        for (int i = 0; i < WIDTH; i++)
            x[row][i] = sinf((float)(row * WIDTH + i)), mask[row][i] = i == 2 ? -INFINITY : 0;
        ids[row] = row % 9, labels[row] = row % WIDTH;
    }
    data[0] = (ow_tensor){"x", OW_F32, 2, {ROWS, WIDTH}, x};
    data[1] = (ow_tensor){"mask", OW_F32, 2, {ROWS, WIDTH}, mask};
    data[2] = (ow_tensor){"ids", OW_I64, 1, {ROWS}, ids};
    data[3] = (ow_tensor){"labels", OW_I64, 1, {ROWS}, labels};
    options = test_options();
    options.loss = OW_LOSS_CROSS_ENTROPY;
    fit = (ow_fit_options)OW_FIT_OPTIONS_INIT;
    fit.batch_size = 10;
    fit.on_step = count_step;
    steps = skipped = 0;
    test_model_parse(INPUTS MASKED("x"), OW_F32, &model);
    trainer = test_trainer(test_model_load(&model), &options);
}

static void tear_down(void) {
    ow_trainer_destroy(trainer);
    test_model_release(&model);
}

static ow_status run(void) {
    return ow_trainer_fit(trainer, data, OW_COUNT(data), &fit, &err);
}

// Past the Tanh, an infinity leaves the loss finite and spoils only the gradients.
static const struct {
    float *real, value;
    int64_t *integer, number;
    const char *cause;
    bool spoils_loss;
} faults[] = {
    {&x[BAD_ROW][3], NAN, .cause = "row 77 of 'x' holds NaN", true},
    {&x[BAD_ROW][0], INFINITY, .cause = "row 77 of 'x' holds inf"},
    {&x[BAD_ROW][1], -INFINITY, .cause = "row 77 of 'x' holds -inf"},
    {&mask[BAD_ROW][1], NAN, .cause = "row 77 of 'mask' holds NaN", true},
    {.integer = &labels[BAD_ROW], WIDTH, "row 77: input 'labels'", true},
    {.integer = &labels[BAD_ROW], -1, "row 77: input 'labels'", true},
    {.integer = &ids[BAD_ROW], 9, "row 77: input 'ids'", true},
};

static void spoil(int fault) {
    if (faults[fault].real)
        *faults[fault].real = faults[fault].value;
    else
        *faults[fault].integer = faults[fault].number;
}

START_TEST(a_bad_row_is_named_before_the_first_step)
{
    spoil(_i);
    const test_device *device = NULL;
    for (int i = 0; (device = test_device_at(i)); i++) {
        if (!device->option)
            continue;
        test_device_select(device);
        options.device = device->option;
        options.micro_batches = 1 + i % 3;
        use_model(INPUTS MASKED("x"));
        ASSERT_FAILS(run(), OW_INVALID_DATA, faults[_i].cause);
    }
    const ow_tensor *batches[] = {data, data};
    ASSERT_FAILS(ow_trainer_check_batches(trainer, batches, (size_t[]){4, 4}, 2, &err),
                 OW_INVALID_DATA, faults[_i].cause);
    ck_assert_ptr_eq(strstr(err.message, "batch 0"), err.message);
    ck_assert_int_eq(steps, 0);
    if (!faults[_i].spoils_loss)
        return;
    ASSERT_FAILS(ow_trainer_evaluate(trainer, data, OW_COUNT(data), 16, NULL, &err),
                 OW_INVALID_DATA, faults[_i].cause);
    ow_tensor validation[OW_COUNT(data)];
    memcpy(validation, data, sizeof data);
    for (size_t i = 0; i < OW_COUNT(data); i++)
        data[i].shape[0] = BAD_ROW;
    fit.validation_data = validation;
    fit.validation_count = OW_COUNT(validation);
    ASSERT_FAILS(run(), OW_INVALID_DATA, faults[_i].cause);
    ck_assert(strstr(err.message, "validation data") == err.message && steps == 0);
}
END_TEST

START_TEST(a_fixed_batch_size_hides_no_row)
{
    spoil(_i);
    use_model(
        "input x: T[10,4]; input mask: T[10,4]; input ids: i64[10]; weight w: T[4,4];" MASKED("x"));
    ASSERT_FAILS(run(), OW_INVALID_DATA, faults[_i].cause);
}
END_TEST

START_TEST(values_that_the_model_expects_are_let_through)
{
    for (int row = 0; row < ROWS; row += 2)
        x[row][row % WIDTH] = NAN;
    options.precision = _i ? OW_PRECISION_FP16 : OW_PRECISION_FP32;
    options.loss_scale = 1024;
    use_model(INPUTS MASKED("Where(IsNaN(x), 0.0, x)"));
    fit.validation_data = data;
    fit.validation_count = OW_COUNT(data);
    ASSERT_OK(run());
    ck_assert(steps == ROWS / 10 && skipped == 0);
}
END_TEST

START_TEST(each_type_of_float_is_screened_as_the_model_gets_it)
{
    static const ow_dtype types[] = {OW_F16, OW_BF16, OW_F64};
    _Alignas(double) static char file[1 + sizeof(double[ROWS][WIDTH])]; // At an odd address.
    static double converted[ROWS][WIDTH];
    ow_view from = ow_tensor_view(data), to = from;
    to.dtype = data->dtype = types[_i];
    to.data = converted;
    data->data = file + 1;
    x[BAD_ROW][2] = -INFINITY;
    ow_view_copy(&from, &to);
    if (to.dtype == OW_F64)
        converted[BAD_ROW][2] = -1e39;
    memcpy(file + 1, converted, sizeof converted);
    ASSERT_FAILS(run(), OW_INVALID_DATA, "row 77 of 'x' holds -inf as f32");
}
END_TEST

START_TEST(a_fraction_is_no_label)
{
    float fractions[ROWS] = {[BAD_ROW] = 0.5F};
    data[3] = (ow_tensor){"labels", OW_F32, 1, {ROWS}, fractions};
    ASSERT_FAILS(run(), OW_INVALID_DATA, "row 77: the model takes 'labels' as i64");
}
END_TEST

static const char *const spelled_losses[] = {
    "Mul(p, OneHot(labels, 4, [0.0, 1.0]))",
    "GatherElements<axis=1>(p, Unsqueeze(labels, [1]))",
    "GatherElements<axis=1>(p, Unsqueeze(Where(Equal(labels, -100), 0, labels), [1]))",
};

START_TEST(a_loss_that_is_spelled_out_takes_no_label_out_of_range)
{
    ow_text text = {0};
    ow_text_append(&text,
                   "input x: T[B,4]; input labels: i64[B]; weight w: T[4,4];"
                   "p = LogSoftmax(MatMul(x, w)); loss = Neg(ReduceMean<keepdims=0>(%s))",
                   spelled_losses[_i]);
    options.loss = OW_LOSS_OF_MODEL;
    use_model(text.chars);
    for (labels[BAD_ROW] = -1; labels[BAD_ROW] <= WIDTH; labels[BAD_ROW] += WIDTH + 1)
        ASSERT_FAILS(run(), OW_INVALID_DATA, "row 77: input 'labels'");
    labels[BAD_ROW] = 0;
    ASSERT_OK(run());
}
END_TEST

// The rows between the ends lie on pages that cannot be read.
START_TEST(a_short_run_reads_no_further_than_its_checksum_does)
{
    enum { MANY = 1 << 24, PIECE = 64 << 10, PIECES = 1024 };
    const size_t bytes = sizeof(float[MANY][WIDTH]), stride = bytes / PIECES;
    char *file = mmap(NULL, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    ck_assert(file != MAP_FAILED);
    for (size_t at = 0; at < bytes; at += stride)
        ck_assert_int_eq(mprotect(file + at, PIECE, PROT_READ | PROT_WRITE), 0);
    memcpy(file, x, sizeof x);
    options.loss = OW_LOSS_MSE;
    use_model("input x: T[B,4]; weight w: T[4,4]; y = MatMul(x, w)");
    const ow_tensor large[] = {{"x", OW_F32, 2, {MANY, WIDTH}, file},
                               {"labels", OW_F32, 2, {MANY, WIDTH}, file}};
    fit.steps = 3;
    fit.keep_order = true;
    ASSERT_OK(ow_trainer_fit(trainer, large, OW_COUNT(large), &fit, &err));
    ck_assert_int_eq(steps, 3);
    munmap(file, bytes);
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_checked_fixture(tests, set_up, tear_down);
    tcase_add_loop_test(tests, a_bad_row_is_named_before_the_first_step, 0, OW_COUNT(faults));
    tcase_add_loop_test(tests, a_fixed_batch_size_hides_no_row, 0, OW_COUNT(faults));
    tcase_add_loop_test(tests, values_that_the_model_expects_are_let_through, 0, 2);
    tcase_add_loop_test(tests, each_type_of_float_is_screened_as_the_model_gets_it, 0, 3);
    tcase_add_test(tests, a_fraction_is_no_label);
    tcase_add_loop_test(tests, a_loss_that_is_spelled_out_takes_no_label_out_of_range, 0,
                        OW_COUNT(spelled_losses));
    tcase_add_test(tests, a_short_run_reads_no_further_than_its_checksum_does);
}
