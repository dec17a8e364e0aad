// Winograd's minimal filtering, which makes 4 results of 3 taps with 6 multiplications, and so 4x4
// results of 3x3 taps with 36 instead of 144. The taps and the results are taken for the
// coefficients of polynomials, and meet at the points 0, P, -P, Q, -Q and infinity:
//   y = collect(weigh(evaluate(w)) * spread(x))    dw = collect(weigh(evaluate(dy) * spread(x)))
// With P and Q near each other's inverse, the sums round several times less than with 1 and 2.
#pragma once

#include "core/cpu/vector/vector.h"

enum { OW_TAPS = 3, OW_RESULTS = 4, OW_POINTS = 6, OW_SQUARE_POINTS = OW_POINTS * OW_POINTS };

#define OW_P 0.625F
#define OW_Q 1.5F
#define OW_PP (OW_P * OW_P)
#define OW_QQ (OW_Q * OW_Q)

// Each turns a line of vectors into another. `count` is that of the coefficients, 3 or 4.
typedef void ow_transform(const ow_vf *from, ow_vf *to, int count);

OW_INLINE ow_vf ow_vf_add_times(ow_vf sum, float factor, ow_vf x) {
    return ow_vf_fma(ow_vf_splat(factor), x, sum);
}

OW_INLINE void ow_both_signs(ow_vf even, float point, ow_vf odd, ow_vf *pair) {
    pair[0] = ow_vf_add_times(even, point, odd);
    pair[1] = ow_vf_add_times(even, -point, odd);
}

// A point's row has the coefficients of the polynomial that vanishes at all the others.
OW_INLINE void ow_spread(const ow_vf *x, ow_vf *to, int count) {
    (void)count;
    to[0] = ow_vf_add_times(ow_vf_add_times(x[4], -OW_PP - OW_QQ, x[2]), OW_PP * OW_QQ, x[0]);
    ow_both_signs(ow_vf_add_times(x[4], -OW_QQ, x[2]), OW_P, ow_vf_add_times(x[3], -OW_QQ, x[1]),
                  to + 1);
    ow_both_signs(ow_vf_add_times(x[4], -OW_PP, x[2]), OW_Q, ow_vf_add_times(x[3], -OW_PP, x[1]),
                  to + 3);
    to[5] = ow_vf_add_times(ow_vf_add_times(x[5], -OW_PP - OW_QQ, x[3]), OW_PP * OW_QQ, x[1]);
}

// One over the value of that polynomial at its own point.
OW_INLINE float ow_point_weight(int point) {
    return point == 0  ? 1 / (OW_PP * OW_QQ)
           : point < 3 ? 1 / (2 * OW_PP * (OW_PP - OW_QQ))
           : point < 5 ? 1 / (2 * OW_QQ * (OW_QQ - OW_PP))
                       : 1;
}

OW_INLINE void ow_evaluate_at_points(const ow_vf *c, ow_vf *to, int count) {
    to[0] = c[0];
    ow_both_signs(ow_vf_add_times(c[0], OW_PP, c[2]), OW_P,
                  count > 3 ? ow_vf_add_times(c[1], OW_PP, c[3]) : c[1], to + 1);
    ow_both_signs(ow_vf_add_times(c[0], OW_QQ, c[2]), OW_Q,
                  count > 3 ? ow_vf_add_times(c[1], OW_QQ, c[3]) : c[1], to + 3);
    to[5] = c[count - 1];
}

// The transpose of that.
OW_INLINE void ow_collect(const ow_vf *m, ow_vf *c, int count) {
    ow_vf even_p = m[1] + m[2], odd_p = m[1] - m[2], even_q = m[3] + m[4], odd_q = m[3] - m[4];
    c[0] = m[0] + even_p + even_q;
    c[1] = ow_vf_add_times(odd_p * OW_P, OW_Q, odd_q);
    c[2] = ow_vf_add_times(count > 3 ? even_p * OW_PP : ow_vf_add_times(m[5], OW_PP, even_p), OW_QQ,
                           even_q);
    if (count > 3)
        c[3] = ow_vf_add_times(ow_vf_add_times(m[5], OW_PP * OW_P, odd_p), OW_QQ * OW_Q, odd_q);
}

OW_INLINE void ow_evaluate_and_weigh(const ow_vf *c, ow_vf *to, int count) {
    ow_evaluate_at_points(c, to, count);
    OW_UNROLL
    for (int i = 0; i < OW_POINTS - 1; i++)
        to[i] *= ow_point_weight(i);
}

OW_INLINE void ow_weigh_and_collect(const ow_vf *m, ow_vf *c, int count) {
    ow_vf weighed[OW_POINTS];
    OW_UNROLL
    for (int i = 0; i < OW_POINTS; i++)
        weighed[i] = m[i] * ow_point_weight(i);
    ow_collect(weighed, c, count);
}

// A square of vectors in memory.
typedef struct ow_square {
    float *data;
    int64_t row_stride, column_stride;
    int side;
} ow_square;

// Down the columns, and then along the rows.
OW_INLINE void ow_transform_square(ow_transform *transform, ow_square from, ow_square to) {
    const int count = from.side < to.side ? from.side : to.side;
    ow_vf half[OW_POINTS][OW_POINTS], line[OW_POINTS], turned[OW_POINTS];
    OW_UNROLL
    for (int j = 0; j < from.side; j++) {
        OW_UNROLL
        for (int i = 0; i < from.side; i++)
            line[i] = ow_vf_load(from.data + i * from.row_stride + j * from.column_stride);
        transform(line, turned, count);
        OW_UNROLL
        for (int i = 0; i < to.side; i++)
            half[i][j] = turned[i];
    }
    OW_UNROLL
    for (int i = 0; i < to.side; i++) {
        transform(half[i], turned, count);
        OW_UNROLL
        for (int j = 0; j < to.side; j++)
            ow_vf_store(to.data + i * to.row_stride + j * to.column_stride, turned[j]);
    }
}
