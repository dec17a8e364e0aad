// Random expressions over three symbols, each carried along with its value in many batches.
#include "core/graph/dim.h"
#include "tests/support/check.h"
#include "tests/support/random.h"

#include <math.h>

enum { SYMBOLS = 3, BATCHES = 40, TRIALS = 4000 };

typedef struct expression {
    ow_dim dim;
    int64_t values[BATCHES];
} expression;

typedef struct world {
    ow_arena arena;
    ow_error error;
    ow_dims dims;
    test_random random;
    expression symbols[SYMBOLS];
    bool divides_by_zero[BATCHES];
} world;

// With a batch at hand, it is batch 0.
static void begin(world *w, bool has_batch, int seed) {
    static const int64_t sizes[] = {1, 1, 2, 3, 4, 5, 6, 7, 12, 100};
    static const char *const names[SYMBOLS] = {"batch", "sequence", "past"};
    *w = (world){.dims = {&w->arena, &w->error, has_batch}, .random = {(uint64_t)seed}};
    for (int i = 0; i < SYMBOLS; i++) {
        for (int batch = 0; batch < BATCHES; batch++)
            w->symbols[i].values[batch] = RANDOM_ITEM(&w->random, sizes);
        w->symbols[i].dim = ow_dim_symbol(&w->dims, names[i], w->symbols[i].values[0]);
    }
}

// Whether the guards let this batch through.
static bool bind(world *w, int batch) {
    for (int i = 0; i < SYMBOLS; i++)
        ow_dim_as_symbol(w->symbols[i].dim)->value = w->symbols[i].values[batch];
    return ow_dims_guards_hold(&w->dims);
}

static int64_t plain_add(int64_t a, int64_t b) {
    return a + b;
}

static int64_t plain_sub(int64_t a, int64_t b) {
    return a - b;
}

static int64_t plain_mul(int64_t a, int64_t b) {
    return a * b;
}

static int64_t plain_floor_div(int64_t a, int64_t b) {
    return b ? (int64_t)floor((double)a / (double)b) : 0;
}

static int64_t plain_ceil_div(int64_t a, int64_t b) {
    return -plain_floor_div(-a, b);
}

static const struct operation {
    ow_dim (*symbolic)(ow_dim, ow_dim);
    int64_t (*plain)(int64_t, int64_t);
} operations[] = {
    {ow_dim_add, plain_add},  {ow_dim_sub, plain_sub},
    {ow_dim_mul, plain_mul},  {ow_dim_floor_div, plain_floor_div},
    {ow_dim_min, ow_min_i64}, {ow_dim_ceil_div, plain_ceil_div},
    {ow_dim_max, ow_max_i64},
};

static expression combine(world *w, const struct operation *op, expression a, expression b) {
    a.dim = op->symbolic(a.dim, b.dim);
    for (int batch = 0; batch < BATCHES; batch++) {
        a.values[batch] = op->plain(a.values[batch], b.values[batch]);
        w->divides_by_zero[batch] |= op->plain == plain_floor_div && b.values[batch] == 0;
    }
    return a;
}

static expression random_leaf(world *w, int64_t least) {
    if (random_integer(&w->random, 0, 2))
        return RANDOM_ITEM(&w->random, w->symbols);
    expression constant = {ow_dim_of(random_integer(&w->random, least, 6))};
    for (int batch = 0; batch < BATCHES; batch++)
        constant.values[batch] = constant.dim.constant;
    return constant;
}

static expression random_expression(world *w, int depth) {
    if (depth == 0 || random_integer(&w->random, 0, 5) == 0)
        return random_leaf(w, -4);
    const struct operation *op = &RANDOM_ITEM(&w->random, operations);
    expression a = random_expression(w, depth - 1);
    return combine(w, op, a,
                   op->plain == plain_ceil_div ? random_leaf(w, 1)
                                               : random_expression(w, depth - 1));
}

static bool agrees(ow_answer answer, bool truth) {
    return answer == OW_UNKNOWN || (answer == OW_YES) == truth;
}

START_TEST(values_and_answers_hold_in_every_batch_that_the_guards_admit)
{
    bool has_batch = _i;
    int admitted = 0, answered = 0;
    for (int trial = 0; trial < TRIALS; trial++) {
        world w;
        begin(&w, has_batch, trial);
        expression a = random_expression(&w, 3), b = random_expression(&w, trial % 3);
        ow_dim quotient;
        bool divides = ow_dim_divides(a.dim, b.dim, &quotient);
        ow_answer answer = (trial % 2 ? ow_dim_equals : ow_dim_at_most)(a.dim, b.dim);
        answered += answer != OW_UNKNOWN;
        ck_assert(w.error.status == OW_OK && bind(&w, 0) && (has_batch || !w.dims.guards.count));
        for (int batch = 0; batch < BATCHES; batch++) {
            int64_t x = a.values[batch], y = b.values[batch];
            if (!bind(&w, batch) || w.divides_by_zero[batch])
                continue;
            admitted++;
            if (ow_dim_value(a.dim) != x || ow_dim_value(b.dim) != y ||
                !agrees(answer, trial % 2 ? x == y : x <= y) ||
                (divides && ow_dim_value(quotient) * y != x))
                ck_abort_msg("trial %d: %s should be %" PRId64 ", and %s %" PRId64, trial,
                             ow_dim_text(a.dim).chars, x, ow_dim_text(b.dim).chars, y);
        }
        ow_arena_release(&w.arena);
    }
    ck_assert_int_ge(answered, has_batch ? TRIALS : TRIALS / 20);
    ck_assert_int_gt(admitted, TRIALS * BATCHES / 4);
}
END_TEST

START_TEST(equal_polynomials_have_one_form)
{
    for (int trial = 0; trial < TRIALS / 4; trial++) {
        world w;
        begin(&w, false, trial);
        ow_dim a = random_expression(&w, 2).dim, b = random_expression(&w, 1).dim;
        ow_dim c = random_expression(&w, 1).dim, ac = ow_dim_mul(a, c), quotient;
        ck_assert(ow_dim_same(ow_dim_mul(c, ow_dim_add(a, b)), ow_dim_add(ow_dim_mul(b, c), ac)));
        ck_assert(ow_dim_same(ow_dim_sub(ow_dim_add(b, a), b), a));
        ck_assert(ow_dim_is(c, 0) ||
                  (ow_dim_divides(ac, c, &quotient) && ow_dim_same(quotient, a)));
        ow_arena_release(&w.arena);
    }
}
END_TEST

START_TEST(what_exports_compute_needs_no_guard)
{
    world w;
    begin(&w, true, 0);
    ow_dim batch = w.symbols[0].dim, sequence = w.symbols[1].dim;
    ow_dim tokens = ow_dim_mul(batch, sequence), padded = ow_dim_add(sequence, ow_dim_of(1));
    ck_assert(ow_dim_same(ow_dim_min(sequence, ow_dim_of(INT64_MAX)), sequence));
    ck_assert(ow_dim_same(ow_dim_max(sequence, ow_dim_of(INT64_MIN)), sequence));
    ck_assert(ow_dim_same(ow_dim_floor_div(tokens, batch), sequence));
    ck_assert_int_eq(ow_dim_at_most(ow_dim_of(1), tokens), OW_YES);
    ck_assert_int_eq(ow_dim_equals(padded, sequence), OW_NO);
    ck_assert_int_eq(ow_dim_equals(tokens, ow_dim_of(-1)), OW_NO);
    ck_assert_uint_eq(w.dims.guards.count, 0);

    for (int twice = 0; twice < 2; twice++)
        ck_assert_int_eq(ow_dim_at_most(sequence, ow_dim_of(1024)), OW_YES);
    ck_assert_uint_eq(w.dims.guards.count, 1);
    ow_dim_as_symbol(sequence)->value = 1024;
    ck_assert(ow_dims_guards_hold(&w.dims));
    ow_dim_as_symbol(sequence)->value = 1025;
    ck_assert(!ow_dims_guards_hold(&w.dims));
    ow_arena_release(&w.arena);
}
END_TEST

START_TEST(a_form_is_printed_and_searched)
{
    world w;
    begin(&w, false, 0);
    ow_dim batch = w.symbols[0].dim, sequence = w.symbols[1].dim;
    ow_dim half = ow_dim_floor_div(sequence, ow_dim_of(2));
    ow_dim d = ow_dim_sub(ow_dim_mul(half, batch), ow_dim_of(1));
    ow_text text = ow_dim_text(d);
    ck_assert_str_eq(text.chars, "batch*div(sequence,2)-1");
    ck_assert(ow_dim_mentions(d, ow_dim_as_symbol(sequence)));
    ck_assert(!ow_dim_mentions(d, ow_dim_as_symbol(w.symbols[2].dim)));
    ck_assert_ptr_null(ow_dim_as_symbol(half));
    ow_arena_release(&w.arena);
}
END_TEST

START_TEST(arithmetic_that_keeps_growing_is_refused)
{
    world w;
    begin(&w, false, 0);
    ow_dim d = w.symbols[0].dim;
    for (int i = 0; i < 100; i++)
        d = _i ? ow_dim_mul(d, d) : ow_dim_floor_div(d, ow_dim_add(d, w.symbols[1].dim));
    ck_assert_int_eq(w.error.status, OW_UNSUPPORTED);
    ow_arena_release(&w.arena);
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_loop_test(tests, values_and_answers_hold_in_every_batch_that_the_guards_admit, 0, 2);
    tcase_add_test(tests, equal_polynomials_have_one_form);
    tcase_add_test(tests, what_exports_compute_needs_no_guard);
    tcase_add_test(tests, a_form_is_printed_and_searched);
    tcase_add_loop_test(tests, arithmetic_that_keeps_growing_is_refused, 0, 2);
}
