// Element types, and conversion between them.
#pragma once

#include "onward/onward.h"

#include <string.h>

static inline bool ow_is_half(ow_dtype dtype) {
    return dtype == OW_F16 || dtype == OW_BF16;
}

static inline bool ow_is_float(ow_dtype dtype) {
    return dtype == OW_F32 || dtype == OW_F64 || ow_is_half(dtype);
}

static inline uint32_t ow_f32_bits(float x) {
    uint32_t bits = 0;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

static inline float ow_f32_from_bits(uint32_t bits) {
    float x = 0;
    memcpy(&x, &bits, sizeof x);
    return x;
}

// Narrowing rounds to the nearest, ties to even.
float ow_f16_to_f32(uint16_t x);
uint16_t ow_f32_to_f16(float x);

static inline float ow_bf16_to_f32(uint16_t x) {
    return ow_f32_from_bits((uint32_t)x << 16);
}

static inline uint16_t ow_f32_to_bf16(float x) {
    uint32_t bits = ow_f32_bits(x);
    bool is_nan = (bits & 0x7fffffff) > 0x7f800000;
    return (uint16_t)(is_nan ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

// An element of any type, widened: `real` for the float types, `integer` for the others and bool.
typedef union ow_number {
    double real;
    int64_t integer;
} ow_number;

// `stride` counts elements. Narrowing wraps integers, and makes any nonzero a true bool.
void ow_load_numbers(ow_dtype dtype, const void *from, int64_t stride, int64_t count,
                     ow_number *to);
void ow_store_numbers(ow_dtype dtype, const ow_number *from, int64_t count, void *to,
                      int64_t stride);

// Converts in place as ONNX's Cast does, with the rounding of the type `to`.
void ow_cast_numbers(ow_dtype from, ow_dtype to, ow_number *numbers, int64_t count);

// Element `index` of a dense array.
double ow_load_real(ow_dtype dtype, const void *data, int64_t index);
int64_t ow_load_integer(ow_dtype dtype, const void *data, int64_t index);
