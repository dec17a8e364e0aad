// Sets of named tensors, and the files that hold them.
#pragma once

#include "core/base/view.h"

#include <stdio.h>

OW_MUST_USE ow_status ow_tensors_create(ow_tensors **out, ow_error *err);
// Adds a tensor with the type and shape of `layout`, and gives its memory to be filled.
OW_MUST_USE ow_status ow_tensors_add(ow_tensors *set, const char *name, const ow_view *layout,
                                     void **data, ow_error *err);

// Adds all of a file's tensors. Unlike ow_tensors_load, it fails for one that Onward cannot hold,
// and its message does not name the file.
OW_MUST_USE ow_status ow_tensors_load_whole(ow_tensors *set, const char *path, ow_error *err);

// A file may write true as any byte but 0, and Onward computes with 1.
void ow_normalize_bools(const ow_view *dense);

// Gives the elements of tensor number `index`, so that a writer holds only one at a time.
typedef struct ow_tensor_reader {
    ow_status (*read)(void *context, size_t index, void *to, ow_error *err);
    void *context;
} ow_tensor_reader;

OW_MUST_USE ow_status ow_write_from_reader(FILE *stream, const ow_tensor_reader *reader,
                                           size_t index, size_t bytes, ow_error *err);

// Writes a safetensors file to a stream, and asks `reader` for each tensor whose data is NULL.
OW_MUST_USE ow_status ow_safetensors_write(FILE *stream, const ow_tensor *tensors, size_t count,
                                           const ow_tensor_reader *reader, ow_error *err);
// As ow_tensors_save, but asks `reader` for each tensor whose data is NULL.
OW_MUST_USE ow_status ow_safetensors_save(const char *path, const ow_tensor *tensors, size_t count,
                                          const ow_tensor_reader *reader, ow_error *err);
