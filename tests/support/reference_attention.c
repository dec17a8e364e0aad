// The reference for attention. It looks at every key, and its gradient starts again from q, k and
// v, so that neither depends on the spans or the statistics that a kernel is given.
#include "core/base/arena.h"
#include "tests/support/reference.h"

#include <math.h>
#include <stdlib.h>

#include "core/graph/scalar.h" // For the two thresholds of a mask.

void reference_key_spans(const ow_task *task, estimate *const *results) {
    const ow_view *mask = &task->inputs[0];
    int64_t keys = mask->shape[mask->rank - 1];
    for (int64_t row = 0; row < ow_view_elements(&task->outputs[0]) / 2; row++) {
        int64_t first = keys, end = 0;
        bool shows = false;
        for (int64_t key = 0; key < keys; key++) {
            double value = reference_real(mask, row * keys + key);
            shows |= value >= OW_MASK_SHOWS;
            if (value > OW_MASK_HIDES) {
                first = first < key ? first : key;
                end = key + 1;
            }
        }
        results[0][2 * row].value.integer = shows ? first : 0;
        results[0][2 * row + 1].value.integer = shows ? end : keys;
    }
}

// A sum, and the error that its terms bring.
typedef struct sum {
    double value, error;
} sum;

typedef struct attention {
    const ow_task *task;
    int64_t queries, keys, heads, groups, depth, width; // Q, K, H, G, D and E
    double *q, *k, *v, *dy;
    sum *outputs[3]; // y, or dq, dk and dv.
    // Of the query at hand:
    int64_t row;       // Its place in [B, H, Q],
    int64_t query;     // in [B, Q, H],
    int64_t first_key; // and its first key's in [B, K, G].
    double *p;         // The softmax.
    double *kept;      // Dropout's factors.
    double share;      // The relative error of p.
    double noise;      // What p may lose by underflow, if a kernel keeps it in 16 bits.
} attention;

static int64_t key_at(const attention *a, int64_t key) {
    return a->first_key + key * a->groups;
}

static sum dot(const double *x, const double *y, int64_t count) {
    sum total = {0};
    for (int64_t i = 0; i < count; i++) {
        total.value += x[i] * y[i];
        total.error += SUM_ERROR * fabs(x[i] * y[i]);
    }
    return total;
}

static void add_scaled(sum *totals, sum factor, const double *x, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        totals[i].value += factor.value * x[i];
        totals[i].error += factor.error * fabs(x[i]);
    }
}

// Rounded to a float, because a mask of the lowest float is meant to swallow it.
static estimate score(const attention *a, int64_t key) {
    const ow_view *mask = &a->task->inputs[3];
    double scale = a->task->attrs.scale;
    sum product = dot(a->q + a->query * a->depth, a->k + key_at(a, key) * a->depth, a->depth);
    double bias = ow_is_present(mask) ? reference_real(mask, a->row * a->keys + key) : 0;
    double bias_error = bias > OW_MASK_HIDES ? 2 * FLT_EPSILON * fabs(bias) : 0;
    return reference_round(OW_F32, scale * product.value + bias,
                           fabs(scale) * product.error + bias_error);
}

// Fills `p` and `kept`, and writes the statistics unless they are NULL.
static void weigh_keys(attention *a, estimate *statistics) {
    const ow_attrs *attrs = &a->task->attrs;
    const ow_view *dropout = &a->task->inputs[5];
    double maximum = -INFINITY, total = 0, error = 0;
    for (int64_t key = 0; key < a->keys; key++) {
        estimate s = score(a, key);
        a->p[key] = s.value.real;
        a->kept[key] = s.error;
        maximum = fmax(maximum, s.value.real);
    }
    bool is_empty = maximum == -INFINITY;
    for (int64_t key = 0; key < a->keys; key++) {
        a->p[key] = is_empty ? 0 : exp(a->p[key] - maximum);
        total += a->p[key];
        error = fmax(error, a->p[key] > 0 ? a->kept[key] : 0);
    }
    for (int64_t key = 0; key < a->keys; key++) {
        a->p[key] = is_empty && attrs->zeroes_empty_rows ? 0 : a->p[key] / total;
        a->kept[key] = 1;
        if (ow_is_present(dropout))
            a->kept[key] =
                reference_keeps(reference_element(dropout, a->row).integer, key, attrs->ratio) /
                (1 - attrs->ratio);
    }
    a->share = SUM_ERROR + 2 * error;
    if (statistics) {
        statistics[0] = (estimate){{maximum}, is_empty ? INFINITY : error};
        statistics[1] = (estimate){{total}, is_empty ? INFINITY : total * a->share};
    }
    a->share += reference_epsilon(a->task->inputs[0].dtype);
}

static sum weight_of(const attention *a, int64_t key) {
    double weight = a->p[key] * a->kept[key];
    return (sum){weight, weight > 0 ? weight * a->share + a->noise : 0};
}

static void forward(attention *a) {
    for (int64_t key = 0; key < a->keys; key++)
        add_scaled(a->outputs[0] + a->query * a->width, weight_of(a, key),
                   a->v + key_at(a, key) * a->width, a->width);
}

// With dp = kept * (dy . v), a score's gradient is p * (dp - sum(p * dp)).
static void backward(attention *a) {
    const double *dy = a->dy + a->query * a->width;
    double scale = a->task->attrs.scale, mean = 0, mean_size = 0;
    for (int64_t key = 0; key < a->keys; key++) {
        sum dp = dot(dy, a->v + key_at(a, key) * a->width, a->width);
        mean += a->p[key] * a->kept[key] * dp.value;
        mean_size += a->p[key] * a->kept[key] * dp.error / SUM_ERROR;
    }
    for (int64_t key = 0; key < a->keys; key++) {
        int64_t at = key_at(a, key);
        sum dp = dot(dy, a->v + at * a->width, a->width);
        double kept = a->kept[key], p = a->p[key];
        double error = p * (kept * dp.error + a->share * (kept * fabs(dp.value) + mean_size));
        double noise = (p > 0) * a->noise * fmax(1, fabs(scale)); // It may scale after rounding.
        sum ds = {scale * p * (kept * dp.value - mean), fabs(scale) * error + noise};
        add_scaled(a->outputs[0] + a->query * a->depth, ds, a->k + at * a->depth, a->depth);
        add_scaled(a->outputs[1] + at * a->depth, ds, a->q + a->query * a->depth, a->depth);
        add_scaled(a->outputs[2] + at * a->width, weight_of(a, key), dy, a->width);
    }
}

void reference_attention(const ow_task *task, estimate *const *results) {
    const ow_view *q = &task->inputs[0], *v = &task->inputs[2];
    bool is_grad = task->op == OW_OP_AttentionGrad;
    int output_count = is_grad ? 3 : 1;
    ow_arena arena = {0};
    attention a = {task,
                   .queries = q->shape[1],
                   .keys = v->shape[1],
                   .heads = q->shape[2],
                   .groups = v->shape[2],
                   .depth = q->shape[3],
                   .width = v->shape[3]};
    a.q = reference_reals(q);
    a.k = reference_reals(&task->inputs[1]);
    a.v = reference_reals(v);
    a.dy = is_grad ? reference_reals(&task->inputs[8]) : NULL;
    a.p = OW_NEW(&arena, double, (size_t)a.keys);
    a.kept = OW_NEW(&arena, double, (size_t)a.keys);
    a.noise = q->dtype == OW_F16 ? 0x1p-24 : FLT_MIN;
    for (int i = 0; i < output_count; i++)
        a.outputs[i] = OW_NEW(&arena, sum, (size_t)ow_view_elements(&task->outputs[i]));

    for (a.row = 0; a.row < q->shape[0] * a.heads * a.queries; a.row++) {
        int64_t example = a.row / (a.heads * a.queries), head = a.row / a.queries % a.heads;
        a.query = (example * a.queries + a.row % a.queries) * a.heads + head;
        a.first_key = example * a.keys * a.groups + head / (a.heads / a.groups);
        weigh_keys(&a, is_grad ? NULL : results[1] + 2 * a.row);
        (is_grad ? backward : forward)(&a);
    }
    for (int i = 0; i < output_count; i++)
        for (int64_t at = 0; at < ow_view_elements(&task->outputs[i]); at++)
            reference_put(task, results, i, at, a.outputs[i][at].value, a.outputs[i][at].error);
    free(a.q);
    free(a.k);
    free(a.v);
    free(a.dy);
    ow_arena_release(&arena);
}
