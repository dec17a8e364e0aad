#include "core/base/dtype.h"

#include "core/base/numbers.h"

#include <math.h>

#define AS_IS(x) (x)
#define NONZERO(x) ((x) != 0)

//    dtype, name, storage, member of ow_number, widening, narrowing
#define DTYPES(X)                                                                                  \
    X(OW_F32, "f32", float, real, AS_IS, AS_IS)                                                    \
    X(OW_F64, "f64", double, real, AS_IS, AS_IS)                                                   \
    X(OW_F16, "f16", uint16_t, real, ow_f16_to_f32, ow_f32_to_f16)                                 \
    X(OW_BF16, "bf16", uint16_t, real, ow_bf16_to_f32, ow_f32_to_bf16)                             \
    X(OW_BOOL, "bool", uint8_t, integer, NONZERO, NONZERO)                                         \
    X(OW_I8, "i8", int8_t, integer, (int64_t), AS_IS)                                              \
    X(OW_I16, "i16", int16_t, integer, AS_IS, AS_IS)                                               \
    X(OW_I32, "i32", int32_t, integer, AS_IS, AS_IS)                                               \
    X(OW_I64, "i64", int64_t, integer, AS_IS, AS_IS)                                               \
    X(OW_U8, "u8", uint8_t, integer, AS_IS, AS_IS)                                                 \
    X(OW_U16, "u16", uint16_t, integer, AS_IS, AS_IS)                                              \
    X(OW_U32, "u32", uint32_t, integer, AS_IS, AS_IS)                                              \
    X(OW_U64, "u64", uint64_t, integer, (int64_t), AS_IS)

static const struct {
    const char *name;
    size_t size;
} dtypes[] = {
#define ROW(dtype, name, storage, ...) [dtype] = {name, sizeof(storage)},
    DTYPES(ROW)
#undef ROW
};

size_t ow_dtype_size(ow_dtype dtype) {
    return (size_t)dtype < OW_COUNT(dtypes) ? dtypes[dtype].size : 0;
}

const char *ow_dtype_name(ow_dtype dtype) {
    return ow_dtype_size(dtype) ? dtypes[dtype].name : "?";
}

float ow_f16_to_f32(uint16_t x) {
    uint32_t sign = (uint32_t)(x & 0x8000) << 16, shifted = (uint32_t)(x & 0x7fff) << 13;
    if ((x & 0x7c00) == 0x7c00)
        return ow_f32_from_bits(sign | 0x7f800000 | shifted);
    float size =
        x & 0x7c00 ? ow_f32_from_bits(shifted + (112U << 23)) : (float)(x & 0x3ff) * 0x1p-24F;
    return ow_f32_from_bits(sign | ow_f32_bits(size));
}

uint16_t ow_f32_to_f16(float x) {
    uint32_t sign = ow_f32_bits(x) >> 16 & 0x8000, bits = ow_f32_bits(fabsf(x));
    if (isnan(x))
        return (uint16_t)(sign | 0x7e00);
    if (fabsf(x) >= 65520.0F)
        return (uint16_t)(sign | 0x7c00);
    if (fabsf(x) < 0x1p-14F)
        return (uint16_t)(sign | (uint32_t)lrintf(fabsf(x) * 0x1p24F));
    return (uint16_t)(sign | (bits - (112U << 23) + 0xfff + (bits >> 13 & 1)) >> 13);
}

void ow_load_numbers(ow_dtype dtype, const void *from, int64_t stride, int64_t count,
                     ow_number *to) {
    switch (dtype) {
#define LOAD(dtype, name, storage, member, widen, narrow)                                          \
    case dtype:                                                                                    \
        for (int64_t i = 0; i < count; i++)                                                        \
            to[i].member = widen(((const storage *)from)[i * stride]);                             \
        break;
        DTYPES(LOAD)
#undef LOAD
    case OW_NO_DTYPE: break;
    }
}

void ow_store_numbers(ow_dtype dtype, const ow_number *from, int64_t count, void *to,
                      int64_t stride) {
    switch (dtype) {
#define STORE(dtype, name, storage, member, widen, narrow)                                         \
    case dtype:                                                                                    \
        for (int64_t i = 0; i < count; i++)                                                        \
            ((storage *)to)[i * stride] = (storage)narrow(from[i].member);                         \
        break;
        DTYPES(STORE)
#undef STORE
    case OW_NO_DTYPE: break;
    }
}

// C leaves a float outside the integer's range undefined, so it is held at the edge.
static int64_t truncate_real(double x, ow_dtype to) {
    if (to == OW_BOOL)
        return x != 0;
    if (to == OW_U64 && x >= 0x1p63)
        return x < 0x1p64 ? (int64_t)(uint64_t)x : -1;
    return isnan(x) ? 0 : x >= 0x1p63 ? INT64_MAX : x < -0x1p63 ? INT64_MIN : (int64_t)x;
}

void ow_cast_numbers(ow_dtype from, ow_dtype to, ow_number *numbers, int64_t count) {
    if (ow_is_float(from) && !ow_is_float(to))
        for (int64_t i = 0; i < count; i++)
            numbers[i].integer = truncate_real(numbers[i].real, to);
    if (!ow_is_float(from) && ow_is_float(to))
        for (int64_t i = 0; i < count; i++)
            numbers[i].real =
                from == OW_U64 ? (double)(uint64_t)numbers[i].integer : (double)numbers[i].integer;
    switch (to) {
#define ROUND(dtype, name, storage, member, widen, narrow)                                         \
    case dtype:                                                                                    \
        for (int64_t i = 0; i < count; i++)                                                        \
            numbers[i].member = widen((storage)narrow(numbers[i].member));                         \
        break;
        DTYPES(ROUND)
#undef ROUND
    case OW_NO_DTYPE: break;
    }
}

static ow_number load_as(ow_dtype wanted, ow_dtype dtype, const void *data, int64_t index) {
    ow_number number = {0};
    ow_load_numbers(dtype, (const char *)data + index * (int64_t)ow_dtype_size(dtype), 1, 1,
                    &number);
    ow_cast_numbers(dtype, wanted, &number, 1);
    return number;
}

double ow_load_real(ow_dtype dtype, const void *data, int64_t index) {
    return load_as(OW_F64, dtype, data, index).real;
}

int64_t ow_load_integer(ow_dtype dtype, const void *data, int64_t index) {
    return load_as(OW_I64, dtype, data, index).integer;
}
