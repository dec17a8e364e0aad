// A trainer's weights as PyTorch knows them: by the names and shapes of the module's state_dict.
#pragma once

#include "training/setup/setup.h"

// Lists the model's state_dict, and then the slots that the trainer has added.
OW_MUST_USE ow_status ow_list_names(ow_setup *setup, ow_error *err);

OW_MUST_USE ow_status ow_check_wrapper(const ow_setup *setup, ow_error *err);
// A name as it is inside `wrapper`, an attribute of the exported module, which may be NULL.
const char *ow_unwrapped(const char *name, const char *wrapper);

// Elements that lie densely in PyTorch's shape, seen in the shape of the slot.
ow_view ow_in_slot_shape(const ow_named_weight *named, const void *data, ow_dtype dtype);

OW_MUST_USE ow_status ow_check_host_tensor(const ow_tensor *tensor, ow_error *err);
// Fails unless the tensor could be the weight of this name.
OW_MUST_USE ow_status ow_check_fit(const ow_named_weight *named, const ow_tensor *tensor,
                                   ow_error *err);

// Names for a message: the first few, and how many more there are.
typedef struct ow_name_list {
    size_t count;
    ow_text first;
} ow_name_list;

void ow_mention(ow_name_list *list, const char *name);
ow_text ow_name_list_text(const ow_name_list *list);
