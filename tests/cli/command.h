// Runs the project's programs as a user would, in a folder of the test's own. The folder starts
// with model.onnx, which is the quickstart's, and data.safetensors, which fits it.
#pragma once

#include "tests/support/check.h"

#include <jansson.h>
#include <sys/types.h>

enum { DATA_ROWS = 10, DATA_LENGTH = 12 };

#define ONWARD "'" ONWARD_BINARY_DIR "/onward' "
#define MODEL_AND_DATA " model.onnx --data data.safetensors --loss causal-lm "

void use_command_folders(TCase *tests);

// Saves rows of text as input_ids and labels, with `last_token` at the very end of both.
void save_text_rows(const char *path, int64_t last_token);

typedef struct outcome {
    int status; // Negative for death by a signal.
    char out[1 << 14], err[1 << 14];
} outcome;

// `line` is for the shell, whose place the first program in it takes.
pid_t start_command(const char *line);
outcome await_command(pid_t child);
// Runs to the end, which must come with `status`.
outcome run_command(int status, const char *format, ...) __attribute__((format(printf, 2, 3)));

json_t *parse_json_lines(const char *text); // An array, which the caller owns.
double json_number_at(const json_t *object, const char *key);

#define ASSERT_SAYS(text, part) ck_assert_msg(strstr(text, part), "no '%s' in: %.900s", part, text)
