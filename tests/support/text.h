// Reads the short texts in which tables describe their cases. A slip in one ends the test.
#pragma once

#include "core/base/arena.h"

// Each of these first passes over white space, and moves `*at` past what it reads.
bool text_take(const char **at, const char *token); // Not if it is only the start of a word.
void text_expect(const char **at, const char *token);
bool text_ends(const char **at);
bool text_has_number(const char **at);
double text_number(const char **at); // Also "inf", "nan", and "lowest" for the lowest float.
ow_text text_word(const char **at);  // Letters, digits, '_' and '.'.
bool text_take_dtype(const char **at, ow_dtype *dtype);

// A sweep such as "T=f32,f16 N=1,8,9" stands for every combination of its values. NULL has one.
int sweep_count(const char *sweep);
// Replaces $T and $N with their values in combination number `variant`. Passes NULL on.
const char *sweep_apply(ow_arena *arena, const char *text, const char *sweep, int variant);
