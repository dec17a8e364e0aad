#include "core/runtime/trace.h"

#include "core/base/clock.h"

#include <jansson.h>
#include <string.h>
#include <unistd.h>

static void put_text(ow_trace *trace, const char *text) {
    if (trace->error.status == OW_OK)
        trace->error.status = ow_write(trace->draft.stream, text, strlen(text), &trace->error);
}

// Takes over `event`, which is NULL if memory ran out.
static void put_event(ow_trace *trace, const char *separator, json_t *event) {
    char *text = json_dumps(event, JSON_COMPACT | JSON_ENSURE_ASCII | JSON_REAL_PRECISION(16));
    json_decref(event);
    put_text(trace, separator);
    if (text)
        put_text(trace, text);
    else if (trace->error.status == OW_OK)
        trace->error.status = ow_out_of_memory(&trace->error);
    free(text);
}

// All processes of a machine share this clock, so their traces line up.
static double microseconds(void) {
    return ow_seconds() * 1e6;
}

ow_status ow_trace_open(const char *path, ow_trace *trace, ow_error *err) {
    *trace = (ow_trace){.process = getpid()};
    OW_CHECK(ow_draft_begin(path, &trace->draft, err));
    put_event(trace, "{\"traceEvents\":[\n",
              json_pack("{s:s, s:i, s:s, s:{s:s}}", "ph", "M", "pid", trace->process, "name",
                        "process_name", "args", "name", "onward"));
    return OW_OK;
}

void ow_trace_begin(ow_trace *trace, const char *category, const char *name, const char *detail) {
    put_event(trace, ",\n",
              json_pack("{s:s, s:i, s:i, s:f, s:s, s:s, s:{s:s*}}", "ph", "B", "pid",
                        trace->process, "tid", trace->process, "ts", microseconds(), "cat",
                        category, "name", name, "args", "detail", detail));
}

void ow_trace_end(ow_trace *trace) {
    put_event(trace, ",\n",
              json_pack("{s:s, s:i, s:i, s:f}", "ph", "E", "pid", trace->process, "tid",
                        trace->process, "ts", microseconds()));
}

ow_status ow_trace_commit(ow_trace *trace, ow_error *err) {
    put_text(trace, "\n]}\n");
    if (trace->error.status != OW_OK)
        return ow_fail(err, trace->error.status, "%s", trace->error.message);
    return ow_draft_commit(&trace->draft, err);
}

void ow_trace_release(ow_trace *trace) {
    ow_draft_release(&trace->draft);
    *trace = (ow_trace){0};
}
