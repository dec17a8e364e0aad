#include "core/base/dtype.h"
#include "tests/support/check.h"

#include <math.h>

static const struct half {
    int fraction_bits, bias;
    float (*widen)(uint16_t);
    uint16_t (*narrow)(float);
} halves[] = {{10, 15, ow_f16_to_f32, ow_f32_to_f16}, {7, 127, ow_bf16_to_f32, ow_f32_to_bf16}};

enum { SIGN = 0x8000 };

// By IEEE 754, but with the next power of two in the place of infinity.
static double value_of(const struct half *half, int bits) {
    int exponent = bits >> half->fraction_bits, one = 1 << half->fraction_bits;
    return ldexp(bits % one + (exponent ? one : 0),
                 (exponent ? exponent : 1) - half->bias - half->fraction_bits);
}

START_TEST(every_half_widens_exactly_and_narrows_to_the_nearest_even)
{
    const struct half *half = &halves[_i];
    int infinity = (2 * half->bias + 1) << half->fraction_bits;
    for (int bits = 0; bits < infinity; bits++) {
        float x = (float)value_of(half, bits);
        float tie = (float)((x + value_of(half, bits + 1)) / 2);
        if (half->widen(bits) != x || half->widen(bits | SIGN) != -x || half->narrow(x) != bits ||
            half->narrow(-x) != (bits | SIGN) || half->narrow(tie) != bits + bits % 2 ||
            half->narrow(nextafterf(tie, 0)) != bits ||
            half->narrow(nextafterf(tie, INFINITY)) != bits + 1)
            ck_abort_msg("0x%04x", bits);
    }
    ck_assert(half->widen(infinity) == INFINITY);
    ck_assert_int_eq(half->narrow(-INFINITY), infinity | SIGN);
    ck_assert(isnan(half->widen(infinity + 1)));
    ck_assert(isnan(half->widen(half->narrow(ow_f32_from_bits(0x7f800001)))));
    ck_assert(isnan(half->widen(half->narrow(ow_f32_from_bits(0xffffffff)))));
}
END_TEST

static const struct {
    ow_dtype from, to;
    ow_number given, expected;
} casts[] = {
    {OW_F32, OW_I32, {-2.75}, {.integer = -2}},
    {OW_F32, OW_BOOL, {0.25}, {.integer = 1}},
    {OW_F32, OW_BOOL, {NAN}, {.integer = 1}},
    {OW_F32, OW_I64, {NAN}, {.integer = 0}},
    {OW_F64, OW_I64, {0x1p63}, {.integer = INT64_MAX}},
    {OW_F64, OW_I64, {-INFINITY}, {.integer = INT64_MIN}},
    {OW_F64, OW_U64, {0x1p63}, {.integer = INT64_MIN}},
    {OW_F64, OW_F32, {1 + 0x1p-30}, {1}},
    {OW_I64, OW_I8, {.integer = 200}, {.integer = -56}},
    {OW_I8, OW_U16, {.integer = -1}, {.integer = 65535}},
    {OW_I64, OW_BOOL, {.integer = 256}, {.integer = 1}},
    {OW_I32, OW_F16, {.integer = 2049}, {2048}},
    {OW_U64, OW_F64, {.integer = -1}, {0x1p64}},
};

START_TEST(a_cast_truncates_wraps_or_rounds)
{
    ow_number number = casts[_i].given;
    ow_cast_numbers(casts[_i].from, casts[_i].to, &number, 1);
    ck_assert_int_eq(number.integer, casts[_i].expected.integer);
}
END_TEST

START_TEST(elements_are_read_with_their_own_type)
{
    ck_assert(ow_load_real(OW_I8, (int8_t[]){1, -3}, 1) == -3);
    ck_assert_int_eq(ow_load_integer(OW_U8, (uint8_t[]){1, 253}, 1), 253);
    ck_assert_int_eq(ow_load_integer(OW_BOOL, (uint8_t[]){7}, 0), 1);
    ck_assert_int_eq(ow_load_integer(OW_F64, (double[]){0, 41.5}, 1), 41);
}
END_TEST

START_TEST(an_unknown_type_has_no_size)
{
    static const int unknown[] = {OW_NO_DTYPE, 8, 14, 17, -1, 1 << 20};
    for (size_t i = 0; i < OW_COUNT(unknown); i++) {
        ck_assert_uint_eq(ow_dtype_size((ow_dtype)unknown[i]), 0);
        ck_assert_str_eq(ow_dtype_name((ow_dtype)unknown[i]), "?");
    }
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_loop_test(tests, every_half_widens_exactly_and_narrows_to_the_nearest_even, 0,
                        OW_COUNT(halves));
    tcase_add_loop_test(tests, a_cast_truncates_wraps_or_rounds, 0, OW_COUNT(casts));
    tcase_add_test(tests, elements_are_read_with_their_own_type);
    tcase_add_test(tests, an_unknown_type_has_no_size);
}
