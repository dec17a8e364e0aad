// Gather, Scatter and Sort.
#include "core/cpu/kernels/block.h"
#include "core/cpu/kernels/kernels.h"
#include "core/graph/sort.h"

static void copy_rows(ow_block from, int64_t source, ow_block to, int64_t target, int64_t rows,
                      int64_t columns) {
    from = ow_block_from(from, source, 0);
    to = ow_block_from(to, target, 0);
    ow_copy_block(&from, rows, columns, &to);
}

static void gather_rows(const void *context, ow_range rows, void *workspace) {
    (void)workspace;
    const ow_task *task = context;
    const int64_t *indices = task->inputs[1].data;
    ow_block table = ow_matrix_of(&task->inputs[0], 0), y = ow_matrix_of(&task->outputs[0], 0);
    for (int64_t row = rows.first; row < rows.end; row++)
        copy_rows(table, indices[row], y, row, 1, task->outputs[0].shape[1]);
}

static void gather(const ow_task *task, ow_pool *pool) {
    const int64_t *shape = task->outputs[0].shape;
    ow_pool_split(pool, shape[0], shape[1] + OW_LANES, gather_rows, task);
}

typedef struct scatter_job {
    const ow_task *task;
    int64_t items;
} scatter_job;

// A range of the result's rows has one owner, who looks through all the indices in order.
static void scatter_into(const void *context, int64_t item, void *workspace) {
    (void)workspace;
    const scatter_job *job = context;
    const ow_task *task = job->task;
    const ow_range owned = ow_part(task->outputs[0].shape[0], job->items, item);
    const ow_view *rows = &task->inputs[2], *y = &task->outputs[0];
    const int64_t *indices = task->inputs[1].data, columns = y->shape[1];
    ow_block from = ow_matrix_of(rows, 0), to = ow_matrix_of(y, 0);
    copy_rows(ow_matrix_of(&task->inputs[0], 0), owned.first, to, owned.first,
              owned.end - owned.first, columns);
    for (int64_t i = 0; i < rows->shape[0]; i++) {
        if (indices[i] < owned.first || indices[i] >= owned.end)
            continue;
        if (!task->attrs.adds) {
            copy_rows(from, i, to, indices[i], 1, columns);
            continue;
        }
        ow_row term = ow_row_of(rows, i), sum = ow_row_of(y, indices[i]);
        OW_EACH_VECTOR(at, columns)
            ow_row_set(sum, at, ow_row_get(sum, at) + ow_row_get(term, at));
    }
}

static void scatter(const ow_task *task, ow_pool *pool) {
    const int64_t *shape = task->outputs[0].shape;
    // Every item reads all the indices, so there are no more than threads.
    int64_t cost = shape[1] + ow_view_elements(&task->inputs[2]) / shape[0];
    int64_t items = ow_min_i64(ow_pool_items(pool, shape[0], cost), ow_pool_threads(pool));
    ow_pool_run(pool, items, scatter_into, &(scatter_job){task, items});
}

static void sort_rows(const void *task, ow_range rows, void *workspace) {
    (void)workspace;
    ow_sort_rows(task, rows.first, rows.end);
}

static void sort(const ow_task *task, ow_pool *pool) {
    enum { COST = 64 }; // Of an element, against copying it.
    const int64_t *shape = task->inputs[0].shape;
    ow_pool_split(pool, shape[0], COST * shape[1], sort_rows, task);
}

const ow_kernel OW_ISA(ow_gather) = {gather}, OW_ISA(ow_scatter) = {scatter},
                OW_ISA(ow_sort) = {sort};
