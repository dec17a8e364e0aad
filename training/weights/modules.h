// What the dotted names of a state_dict say about the modules that hold the weights.
#pragma once

#include "core/base/table.h"

// Whether a weight lies, at any depth, in a module that one of these names. As in PEFT, a name
// stands for every module whose path ends with it.
bool ow_lies_in(const ow_table *modules, const char *name);

// The length of the path of the outermost module around a weight that a glob of the list matches,
// or 0. The list ends with NULL. What lies in a numbered layer is passed over.
size_t ow_enclosing_module(const char *name, const char *const *globs);

// Whether one of these is the whole name, or the end of it after a dot.
bool ow_is_named_by(const ow_table *endings, const char *name);

// PEFT adapts a parameter that is no layer's weight by wrapping its module, once for each such
// parameter and in their order. A wrapper holds its two matrices, and what it wraps as
// `base_layer`. This is the path from the module's place to what lies inside `count` wrappers, or
// NULL if memory ran out.
const char *ow_inside_wrappers(ow_arena *arena, size_t count);

// The length of the path of the module that holds a weight, which is 0 for the model itself.
size_t ow_parent_length(const char *name, size_t length);
// Whether one module holds both weights.
bool ow_are_siblings(const char *a, const char *b);
