#include "core/cpu/kernels/kernels.h"
#include "core/graph/scalar.h"

static void find_spans(const void *context, ow_range rows, void *workspace) {
    (void)workspace;
    const ow_task *task = context;
    const ow_view *masks = &task->inputs[0];
    int32_t *spans = task->outputs[0].data;
    for (int64_t row = rows.first; row < rows.end; row++) {
        float *mask = ow_view_at(masks, ow_view_offset(masks, masks->rank - 1, row));
        int64_t first = 0, end = ow_row_length(masks);
        if (ow_row_extreme((ow_row){mask, OW_F32, end}, 1) >= OW_MASK_SHOWS) {
            while (mask[first] <= OW_MASK_HIDES)
                first++;
            while (mask[end - 1] <= OW_MASK_HIDES)
                end--;
        }
        spans[2 * row] = (int32_t)first;
        spans[2 * row + 1] = (int32_t)end;
    }
}

static void run(const ow_task *task, ow_pool *pool) {
    const ow_view *masks = &task->inputs[0];
    ow_pool_split(pool, ow_row_count(masks), 4 * ow_row_length(masks), find_spans, task);
}

const ow_kernel OW_ISA(ow_key_spans) = {run};
