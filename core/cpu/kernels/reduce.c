// A long reduction has two stages: chunks of it, and then their results. The chunks depend on the
// shape alone, so a sum rounds the same way at any thread count.
#include "core/cpu/kernels/kernels.h"

enum {
    ROW_CHUNK = 16384,  // Elements, when the reduced axes are the last.
    LEAST_CHUNK = 64,   // Rows, when they are not.
    MOST_COLUMNS = 512, // Whose totals are kept together.
};

// x[outer, length, inner] -> y[outer, chunks, inner]
typedef struct stage {
    ow_reduction reduction;
    ow_view x, y; // Only their addresses and types count.
    int64_t outer, length, inner, chunk, chunks;
} stage;

static stage first_stage(const ow_task *task) {
    const ow_view *x = &task->inputs[0];
    int axis = task->attrs.axis, after = axis + task->attrs.axis_count;
    stage first = {task->attrs.reduction,
                   *x,
                   task->outputs[0],
                   ow_shape_elements(axis, x->shape),
                   ow_shape_elements(after - axis, x->shape + axis),
                   ow_shape_elements(x->rank - after, x->shape + after)};
    // The square root keeps the chains of both stages short.
    first.chunk =
        first.inner == 1 ? ROW_CHUNK : ow_max_i64(LEAST_CHUNK, (int64_t)sqrt((double)first.length));
    first.chunks = ow_max_i64(ow_ceil_div(first.length, first.chunk), 1);
    return first;
}

static float reduce_row(ow_reduction reduction, ow_row x) {
    float total = 0;
    if (reduction == OW_SUM)
        OW_SUM_ROW(total, at, x.length, ow_row_get(x, at));
    else if (reduction == OW_SUM_OF_SQUARES)
        OW_SUM_ROW(total, at, x.length, ow_row_get(x, at) * ow_row_get(x, at));
    else
        total = ow_row_extreme(x, reduction == OW_MAX ? 1 : -1);
    return total;
}

OW_INLINE ow_vf combine(ow_reduction reduction, ow_vf total, ow_vf x) {
    switch (reduction) {
    case OW_SUM: return total + x;
    case OW_SUM_OF_SQUARES: return ow_vf_fma(x, x, total);
    case OW_MAX: return ow_vf_max(total, x);
    default: return ow_vf_min(total, x);
    }
}

static void reduce_columns(const stage *s, ow_row x, int64_t rows, ow_row y) {
    ow_reduction reduction = s->reduction;
    float start = reduction == OW_MAX ? -INFINITY : reduction == OW_MIN ? INFINITY : 0;
    int64_t row_bytes = s->inner * (int64_t)ow_dtype_size(x.dtype);
    ow_vf totals[MOST_COLUMNS / OW_LANES];
    OW_EACH_VECTOR(at, x.length)
        totals[at / OW_LANES] = ow_vf_splat(start);
    for (int64_t row = 0; row < rows; row++, x.data = (char *)x.data + row_bytes)
        OW_EACH_VECTOR(at, x.length)
            totals[at / OW_LANES] = combine(reduction, totals[at / OW_LANES], ow_row_get(x, at));
    OW_EACH_VECTOR(at, x.length)
        ow_row_set(y, at, totals[at / OW_LANES]);
}

static void reduce_pieces(const void *context, ow_range pieces, void *workspace) {
    (void)workspace;
    const stage *s = context;
    int64_t across = ow_ceil_div(s->inner, MOST_COLUMNS);
    for (int64_t piece = pieces.first; piece < pieces.end; piece++) {
        int64_t line = piece / across, column = piece % across * MOST_COLUMNS;
        int64_t first = line % s->chunks * s->chunk, rows = ow_min_i64(s->chunk, s->length - first);
        int64_t columns = ow_min_i64(MOST_COLUMNS, s->inner - column);
        void *from = ow_view_at(&s->x, (line / s->chunks * s->length + first) * s->inner + column);
        ow_row y = {ow_view_at(&s->y, line * s->inner + column), s->y.dtype, columns};
        if (s->inner == 1)
            ow_row_set(y, 0,
                       ow_vf_splat(reduce_row(s->reduction, (ow_row){from, s->x.dtype, rows})));
        else
            reduce_columns(s, (ow_row){from, s->x.dtype, columns}, rows, y);
    }
}

static void run_stage(ow_pool *pool, const stage *s) {
    int64_t pieces = s->outer * s->chunks * ow_ceil_div(s->inner, MOST_COLUMNS);
    int64_t cost = ow_min_i64(s->chunk, s->length) * ow_min_i64(s->inner, MOST_COLUMNS);
    ow_pool_split(pool, pieces, cost, reduce_pieces, s);
}

void ow_sum_rows(ow_pool *pool, float *terms, int64_t rows, int64_t columns, float *sums) {
    run_stage(pool, &(stage){OW_SUM, {terms, OW_F32}, {sums, OW_F32}, 1, rows, columns, rows, 1});
}

static void run(const ow_task *task, ow_pool *pool) {
    stage s = first_stage(task);
    if (s.chunks > 1) {
        s.y = (ow_view){task->scratch, OW_F32};
        run_stage(pool, &s);
        s = (stage){s.reduction == OW_SUM_OF_SQUARES ? OW_SUM : s.reduction,
                    s.y,
                    task->outputs[0],
                    s.outer,
                    s.chunks,
                    s.inner,
                    s.chunks,
                    1};
    }
    run_stage(pool, &s);
}

static size_t scratch_bytes(const ow_task *task) {
    stage s = first_stage(task);
    return s.chunks > 1 ? (size_t)(s.outer * s.chunks * s.inner) * sizeof(float) : 0;
}

const ow_kernel OW_ISA(ow_reduce) = {run, scratch_bytes};
