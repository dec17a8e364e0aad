// What the readers of tensor files share.
#pragma once

#include "core/base/file.h"
#include "core/base/table.h"
#include "core/io/tensors.h"

// A smaller file is copied, so that it does no harm if it is overwritten.
enum { OW_MAPPED_BYTES = 1 << 24 };

struct ow_tensors {
    ow_arena arena;
    OW_LIST(ow_tensor) items;
    ow_table names; // Each gives a size_t, its place among the items.
    OW_LIST(void *) allocations;
    OW_LIST(ow_file) mappings;
};

// One call of ow_tensors_load.
typedef struct ow_loading {
    ow_tensors *set;
    const ow_table *names; // NULL takes every tensor that Onward can hold.
    ow_error *err;
    bool wants_all; // As if each had been asked for by name.
} ow_loading;

bool ow_loading_wants(const ow_loading *loading, const char *name);
// Leaves out a tensor that Onward cannot hold, which is a failure if it was asked for by name.
OW_MUST_USE ow_status ow_loading_skip_type(const ow_loading *loading, const char *type);
OW_MUST_USE ow_status ow_loading_skip_rank(const ow_loading *loading);

// Maps or copies a file for as long as the set lives. `out` only borrows its bytes.
OW_MUST_USE ow_status ow_tensors_map(ow_tensors *set, const char *path, ow_file *out,
                                     ow_error *err);
// Adds a dense tensor that lies in such a mapping: in place if it can be used as it is.
OW_MUST_USE ow_status ow_tensors_add_mapped(ow_tensors *set, const char *name,
                                            const ow_view *tensor, ow_error *err);
OW_MUST_USE ow_status ow_tensors_add_in_place(ow_tensors *set, const char *name,
                                              const ow_view *layout, ow_error *err);

OW_MUST_USE ow_status ow_read_safetensors(const ow_loading *loading, const ow_file *mapped);
OW_MUST_USE ow_status ow_read_npy(const ow_loading *loading, const ow_file *mapped,
                                  const char *path);
OW_MUST_USE ow_status ow_read_npy_folder(const ow_loading *loading, const char *path);
OW_MUST_USE ow_status ow_read_npz(const ow_loading *loading, const ow_file *mapped,
                                  const char *path);
