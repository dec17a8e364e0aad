// What the CUDA back end's own tests share.
#pragma once

#include "core/cuda/cuda.h"
#include "tests/cuda/stand_ins/controls.h"
#include "tests/support/check.h"

extern ow_backend *gpu;

void open_gpu(void);
void open_gpu_with(ow_cuda_options options);
void close_gpu(void); // Releases what on_gpu gave.

// Of the stand-ins, or NULL on a real GPU. Ask once the GPU has been opened.
const stand_in_counters *counters(void);

void *on_gpu(const void *contents, size_t bytes); // Zeros, if `contents` is NULL.
void from_gpu(void *to, const void *from, size_t bytes);

// A task that negates `x` into `y`. The views must outlive it.
ow_task negation(ow_view *x, ow_view *y);
void run_once(const ow_task *task);

typedef struct probe {
    const char *body; // Of a kernel, which sees `const u32 *in`, `u32 *out` and tiles.cuh.
    unsigned blocks, threads, shared_bytes;
} probe;

// Runs a kernel of the test's own on copies of the arrays.
void run_probe(probe kernel, const void *in, size_t in_bytes, void *out, size_t out_bytes);
