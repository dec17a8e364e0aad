// The CUDA back end.
#pragma once

#include "core/runtime/backend.h"

typedef struct ow_cuda_options {
    bool tf32;    // Whether products of f32 matrices may round their operands to 10 bits.
    void *stream; // The caller's CUstream, of the device's primary context, or NULL for our own.
} ow_cuda_options;

// Fails quickly, with OW_DEVICE_ERROR and the name of what is missing, on a machine that cannot run
// it. The back end's `upload` and `download` take host memory; `copy` takes any device pointer.
OW_MUST_USE ow_status ow_cuda_create(int ordinal, const ow_cuda_options *options, ow_backend **out,
                                     ow_error *err);
