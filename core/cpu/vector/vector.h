// The vectors that kernels are written in. The build names the instruction set's header.
#pragma once

#include OW_VECTOR_HEADER

#include "core/base/numbers.h"

#include <math.h>

enum { OW_CACHE_LINE = 64 };

// ---- Lanes

OW_INLINE ow_vf ow_vf_select(ow_vi condition, ow_vf yes, ow_vf no) {
    return (ow_vf)((condition & (ow_vi)yes) | (~condition & (ow_vi)no));
}

// `x` where the condition holds, and 0 elsewhere.
OW_INLINE ow_vf ow_vf_keep(ow_vi condition, ow_vf x) {
    return (ow_vf)(condition & (ow_vi)x);
}

OW_INLINE ow_vi ow_vi_lanes(void) {
    static const int32_t lanes[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    ow_vi result;
    memcpy(&result, lanes, sizeof result);
    return result;
}

// The first `count` lanes of `x`, and `filler` in any others.
OW_INLINE ow_vf ow_vf_first(ow_vf x, int64_t count, float filler) {
    return count >= OW_LANES ? x
                             : ow_vf_select(ow_vi_lanes() < (int32_t)count, x, ow_vf_splat(filler));
}

OW_INLINE ow_vi ow_vf_is_nan(ow_vf x) {
    return x != x; // NOLINT(misc-redundant-expression)
}

// These two pass on a NaN from either side.
OW_INLINE ow_vf ow_vf_max(ow_vf a, ow_vf b) {
    return ow_vf_select(ow_vf_is_nan(b), b, ow_vf_at_least(a, b));
}

OW_INLINE ow_vf ow_vf_min(ow_vf a, ow_vf b) {
    return ow_vf_select(ow_vf_is_nan(b), b, ow_vf_at_most(a, b));
}

OW_INLINE ow_vf ow_vf_add(ow_vf a, ow_vf b) {
    return a + b;
}

// Combines all the lanes into one, pairwise.
OW_INLINE float ow_vf_fold(ow_vf x, ow_vf (*combine)(ow_vf, ow_vf)) {
    OW_UNROLL
    for (int width = OW_LANES; width > 1; width /= 2) {
        ow_vf low, high;
        ow_vf_zip(x, x, &low, &high);
        x = combine(low, high);
    }
    return x[0];
}

// Does the same for each of `count` vectors, at far less cost for each. It writes whole vectors of
// results.
OW_INLINE void ow_vf_fold_each(const ow_vf *vectors, int64_t count, float *results,
                               ow_vf (*combine)(ow_vf, ow_vf)) {
    for (int64_t first = 0; first < count; first += OW_LANES) {
        ow_vf level[OW_LANES];
        OW_UNROLL
        for (int i = 0; i < OW_LANES; i++)
            level[i] = vectors[ow_min_i64(first + i, count - 1)];
        OW_UNROLL
        for (int half = OW_LANES / 2; half > 0; half /= 2) {
            OW_UNROLL
            for (int i = 0; i < half; i++) {
                ow_vf low, high;
                ow_vf_zip(level[i], level[i + half], &low, &high);
                level[i] = combine(low, high);
            }
        }
        memcpy(results + first, &level[0], sizeof level[0]);
    }
}

OW_INLINE void ow_vf_transpose(ow_vf rows[OW_LANES]) {
    OW_UNROLL
    for (int width = OW_LANES; width > 1; width /= 2) {
        ow_vf zipped[OW_LANES];
        OW_UNROLL
        for (int64_t i = 0; i < OW_LANES / 2; i++)
            ow_vf_zip(rows[i], rows[i + OW_LANES / 2], &zipped[2 * i], &zipped[2 * i + 1]);
        OW_UNROLL
        for (int i = 0; i < OW_LANES; i++)
            rows[i] = zipped[i];
    }
}

// ---- Memory, which need only be aligned to its elements

typedef ow_vf ow_vf_unaligned __attribute__((aligned(4)));

OW_INLINE ow_vf ow_vf_load(const float *from) {
    return *(const ow_vf_unaligned *)from;
}

OW_INLINE void ow_vf_store(float *to, ow_vf x) {
    *(ow_vf_unaligned *)to = x;
}

// Copies fewer than OW_LANES elements. Pieces of fixed sizes need no call, which would spill every
// vector register of the loop around it.
OW_INLINE void ow_copy_part(void *to, const void *from, int64_t count, size_t size) {
    size_t at = 0;
    OW_UNROLL
    for (size_t piece = OW_LANES / 2; piece > 0; piece /= 2)
        if ((size_t)count & piece) {
            memcpy((char *)to + at, (const char *)from + at, piece * size);
            at += piece * size;
        }
}

#ifndef OW_HAS_MASKS
OW_INLINE ow_vf ow_vf_load_part(const float *from, int64_t count) {
    float lanes[OW_LANES] = {0};
    ow_copy_part(lanes, from, count, sizeof(float));
    return ow_vf_load(lanes);
}

OW_INLINE void ow_vf_store_part(float *to, int64_t count, ow_vf x) {
    float lanes[OW_LANES];
    ow_vf_store(lanes, x);
    ow_copy_part(to, lanes, count, sizeof(float));
}
#endif

// These touch only the first `count` elements if that is fewer than a vector. The rest load as 0.
OW_INLINE ow_vf ow_vf_load_n(const float *from, int64_t count) {
    return __builtin_expect(count >= OW_LANES, 1) ? ow_vf_load(from) : ow_vf_load_part(from, count);
}

OW_INLINE void ow_vf_store_n(float *to, int64_t count, ow_vf x) {
    if (__builtin_expect(count >= OW_LANES, 1))
        ow_vf_store(to, x);
    else
        ow_vf_store_part(to, count, x);
}

// ---- 16-bit floats

OW_INLINE ow_vf ow_vf_load_half(ow_dtype dtype, const uint16_t *from) {
    return dtype == OW_F16 ? ow_vf_load_f16(from) : (ow_vf)(ow_vu_load_u16(from) << 16);
}

OW_INLINE void ow_vf_store_half(ow_dtype dtype, uint16_t *to, ow_vf x) {
    if (dtype == OW_F16) {
        ow_vf_store_f16(to, x);
        return;
    }
    ow_vu bits = (ow_vu)x, rounded = bits + 0x7fff + (bits >> 16 & 1);
    ow_vf narrow = ow_vf_select(ow_vf_is_nan(x), (ow_vf)(bits | 0x400000), (ow_vf)rounded);
    ow_vu_store_u16(to, (ow_vu)narrow >> 16);
}

// ---- Rows of f32, f16 or bf16

typedef struct ow_row {
    void *data;
    ow_dtype dtype;
    int64_t length;
} ow_row;

#define OW_EACH_VECTOR(at, length) for (int64_t at = 0; at < (length); at += OW_LANES)

// The elements from `at` on. Lanes past the row's end are 0.
OW_INLINE ow_vf ow_row_get(ow_row row, int64_t at) {
    int64_t count = row.length - at;
    if (__builtin_expect(row.dtype == OW_F32, 1))
        return ow_vf_load_n((const float *)row.data + at, count);
    const uint16_t *from = (const uint16_t *)row.data + at;
    if (count >= OW_LANES)
        return ow_vf_load_half(row.dtype, from);
    uint16_t lanes[OW_LANES] = {0};
    ow_copy_part(lanes, from, count, sizeof *lanes);
    return ow_vf_load_half(row.dtype, lanes);
}

OW_INLINE void ow_row_set(ow_row row, int64_t at, ow_vf x) {
    int64_t count = row.length - at;
    if (__builtin_expect(row.dtype == OW_F32, 1)) {
        ow_vf_store_n((float *)row.data + at, count, x);
        return;
    }
    uint16_t *to = (uint16_t *)row.data + at, lanes[OW_LANES];
    ow_vf_store_half(row.dtype, count >= OW_LANES ? to : lanes, x);
    if (count < OW_LANES)
        ow_copy_part(to, lanes, count, sizeof *lanes);
}

// Sets `total` to the sum of `term`, a vector, over a row. Lanes past its end must add 0. Short
// runs are summed in float and the runs in double, so the error does not grow with the length.
#define OW_SUM_ROW(total, at, length, term)                                                        \
    do {                                                                                           \
        double runs_ = 0;                                                                          \
        for (int64_t at = 0; at < (length);) {                                                     \
            ow_vf run_ = {0};                                                                      \
            for (int64_t end_ = ow_min_i64(length, at + INT64_C(64) * OW_LANES); at < end_;        \
                 at += OW_LANES)                                                                   \
                run_ += (term);                                                                    \
            runs_ += ow_vf_fold(run_, ow_vf_add);                                                  \
        }                                                                                          \
        (total) = (float)runs_;                                                                    \
    } while (0)

// The row's greatest element, or NaN if it has one. With a `sign` of -1, its least.
OW_INLINE float ow_row_extreme(ow_row row, float sign) {
    ow_vf most = ow_vf_splat(-INFINITY);
    OW_EACH_VECTOR(at, row.length)
        most = ow_vf_max(ow_vf_first(ow_row_get(row, at) * sign, row.length - at, -INFINITY), most);
    return ow_vf_fold(most, ow_vf_max) * sign;
}
