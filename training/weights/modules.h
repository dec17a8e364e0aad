// What the dotted names of a state_dict say about the modules that hold the weights.
#pragma once

#include "core/base/table.h"

// Whether a weight lies, at any depth, in a module that one of these names. As in PEFT, a name
// stands for every module whose path ends with it.
bool ow_lies_in(const ow_table *modules, const char *name);

// The length of the path of the outermost module around a weight that a glob of the list matches,
// or 0. The list ends with NULL. What lies in a numbered layer is passed over.
size_t ow_enclosing_module(const char *name, const char *const *globs);

// The length of the path of the module that holds a weight, which is 0 for the model itself.
size_t ow_parent_length(const char *name, size_t length);
