// A timeline in the Trace Event format, which Perfetto opens. Events go to the file as they happen,
// so its length costs no memory.
#pragma once

#include "core/base/file.h"

typedef struct ow_trace {
    ow_draft draft; // A zeroed trace is closed.
    int process;
    ow_error error; // The first failure, after which nothing more is written.
} ow_trace;

OW_MUST_USE ow_status ow_trace_open(const char *path, ow_trace *trace, ow_error *err);

// Ranges nest. The texts are valid UTF-8, and `detail` may be NULL.
void ow_trace_begin(ow_trace *trace, const char *category, const char *name, const char *detail);
void ow_trace_end(ow_trace *trace);

// Gives the file its name, unless a part of it is missing.
OW_MUST_USE ow_status ow_trace_commit(ow_trace *trace, ow_error *err);
void ow_trace_release(ow_trace *trace);
