// A heap in the result's own memory keeps the first K places, so that choosing a few of many costs
// little more than reading them.
#include "core/graph/sort.h"

#include <math.h>

typedef struct line {
    const char *elements;
    ow_dtype dtype;
    size_t size;
    int direction;
} line;

static int compare(const line *l, int64_t i, int64_t j) {
    ow_number a, b;
    if (l->dtype == OW_F32) {
        a.real = ((const float *)l->elements)[i];
        b.real = ((const float *)l->elements)[j];
    } else {
        ow_load_numbers(l->dtype, l->elements + (size_t)i * l->size, 1, 1, &a);
        ow_load_numbers(l->dtype, l->elements + (size_t)j * l->size, 1, 1, &b);
    }
    if (ow_is_float(l->dtype))
        return isunordered(a.real, b.real) ? !isnan(b.real) - !isnan(a.real)
                                           : (a.real > b.real) - (a.real < b.real);
    bool wraps = l->dtype == OW_U64 && (a.integer < 0) != (b.integer < 0);
    return ((a.integer > b.integer) - (a.integer < b.integer)) * (wraps ? -1 : 1);
}

static bool comes_before(const line *l, int64_t i, int64_t j) {
    int order = compare(l, i, j) * l->direction;
    return order < 0 || (order == 0 && i < j);
}

// Puts `place` at or below `at` in a heap whose root comes last.
static void sink(const line *l, int64_t *heap, int64_t count, int64_t at, int64_t place) {
    for (int64_t child = 2 * at + 1; child < count; at = child, child = 2 * at + 1) {
        child += child + 1 < count && comes_before(l, heap[child], heap[child + 1]);
        if (comes_before(l, heap[child], place))
            break;
        heap[at] = heap[child];
    }
    heap[at] = place;
}

void ow_sort_rows(const ow_task *task, int64_t first, int64_t end) {
    const ow_view *x = task->inputs;
    const int64_t length = x->shape[1], kept = task->outputs->shape[1];
    for (int64_t row = first; row < end; row++) {
        const line l = {ow_view_at(x, row * length), x->dtype, ow_dtype_size(x->dtype),
                        task->attrs.step < 0 ? -1 : 1};
        int64_t *heap = (int64_t *)task->outputs->data + row * kept;
        for (int64_t i = kept; i-- > 0;)
            sink(&l, heap, kept, i, i);
        for (int64_t i = kept; i < length; i++)
            if (comes_before(&l, i, heap[0]))
                sink(&l, heap, kept, 0, i);
        for (int64_t count = kept - 1; count > 0; count--) {
            int64_t last = heap[0];
            sink(&l, heap, count, 0, heap[count]);
            heap[count] = last;
        }
    }
}
