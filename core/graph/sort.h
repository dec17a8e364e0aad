// The Sort of ops.def, on the host.
#pragma once

#include "core/graph/op.h"

// Fills the rows from `first` up to `end` of the task's result.
void ow_sort_rows(const ow_task *task, int64_t first, int64_t end);
