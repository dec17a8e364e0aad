// What the back end asks of an instruction set.
#pragma once

#include "core/cpu/pool.h"
#include "core/graph/op.h"

typedef struct ow_kernel {
    void (*run)(const ow_task *task, ow_pool *pool);
    // What `run` needs: shared by all threads, and for each of them. NULL stands for nothing.
    size_t (*scratch_bytes)(const ow_task *task);
    size_t (*workspace_bytes)(const ow_task *task);
} ow_kernel;

// Gives NULL for a task that is left to ow_evaluate.
typedef const ow_kernel *ow_kernel_finder(const ow_task *task);

ow_kernel_finder ow_find_kernel_amx, ow_find_kernel_avx512, ow_find_kernel_avx2,
    ow_find_kernel_neon, ow_find_kernel_baseline;
