#include "cli/log.h"

#include "cli/job.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { LINE_BYTES = 512 };

// As /dev/stdout is under a scheduler: a file that holds other output too.
static FILE *standard_stream_at(const struct stat *file) {
    FILE *const streams[] = {stdout, stderr};
    struct stat own;
    for (size_t i = 0; i < sizeof streams / sizeof(FILE *); i++)
        if (fstat(fileno(streams[i]), &own) == 0 && own.st_dev == file->st_dev &&
            own.st_ino == file->st_ino)
            return streams[i];
    return NULL;
}

static bool is_standard(const FILE *stream) {
    return stream == stdout || stream == stderr;
}

// A kill may have cut the first line short.
static bool holds_a_log(FILE *stream) {
    static const char start[] = "{\"step\": ";
    char line[LINE_BYTES] = "";
    if (!fgets(line, sizeof line, stream))
        return true;
    return strncmp(line, start, strlen(start)) == 0 &&
           (strstr(line, "\"loss_scale\": ") || strstr(line, "\"eval_f1\": ") || feof(stream));
}

// Opens it for appending, so that a run which is refused leaves an earlier log as it was.
ow_status ow_cli_open_log(const ow_cli_settings *s, ow_cli_log_file *log, ow_error *err) {
    struct stat file;
    bool exists = stat(s->log, &file) == 0, is_file = exists && S_ISREG(file.st_mode);
    log->stream = strcmp(s->log, "-") == 0 ? stdout : exists ? standard_stream_at(&file) : NULL;
    if (log->stream)
        return OW_OK;
    log->stream = fopen(s->log, is_file ? "a+" : "a");
    if (!log->stream)
        return ow_cli_fail(err, OW_IO_ERROR, "cannot write the log '%s': %s", s->log,
                           strerror(errno));
    if (is_file && !holds_a_log(log->stream))
        return ow_cli_misuse(err, "--log '%s' would empty a file that is no log; choose another",
                             s->log);
    return OW_OK;
}

// Keeps the lines up to the step that the run starts from. It is about to take the others again.
static ow_status cut_after(FILE *stream, int64_t step, ow_error *err) {
    struct stat file;
    if (is_standard(stream) || fstat(fileno(stream), &file) != 0 || !S_ISREG(file.st_mode))
        return OW_OK;
    off_t kept = 0;
    char line[LINE_BYTES];
    rewind(stream);
    while (step > 0 && fgets(line, sizeof line, stream) && strchr(line, '\n')) {
        json_t *json = json_loads(line, 0, NULL);
        json_int_t logged = json_integer_value(json_object_get(json, "step"));
        json_decref(json);
        if (logged < 1 || logged > step)
            break;
        kept = ftello(stream);
    }
    if (ftruncate(fileno(stream), kept) != 0 || fseeko(stream, 0, SEEK_END) != 0)
        return ow_cli_fail(err, OW_IO_ERROR, "emptying the log: %s", strerror(errno));
    return OW_OK;
}

static bool is_working(const ow_cli_log_file *log) {
    return log->stream && log->error.status == OW_OK;
}

// Takes over `line`.
static void write_line(ow_cli_log_file *log, int64_t steps_before, json_t *line) {
    bool is_ready = log->has_begun || cut_after(log->stream, steps_before, &log->error) == OW_OK;
    log->has_begun = true;
    if (!is_ready)
        json_decref(line);
    if (!is_ready || ow_cli_write_json(line, log->stream, "the log", &log->error) != OW_OK)
        ow_cli_say("warning: %s; training goes on without it", log->error.message);
}

// clang-format off
void ow_cli_log_step(ow_cli_log_file *log, const ow_step_info *info) {
    if (is_working(log))
        write_line(log, info->step - 1, json_pack("{s:I, s:o, s:o, s:o, s:o, s:b, s:o}",
                   "step", (json_int_t)info->step,
                   "loss", ow_cli_json_real(info->loss),
                   "lr", ow_cli_json_real(info->learning_rate),
                   "grad_norm", ow_cli_json_real(info->grad_norm),
                   "loss_scale", ow_cli_json_real(info->loss_scale),
                   "skipped", info->skipped,
                   "seconds", ow_cli_json_real(info->seconds)));
}

void ow_cli_log_validation(ow_cli_log_file *log, const ow_eval_info *info, int64_t step) {
    if (is_working(log))
        write_line(log, step, json_pack("{s:I, s:o, s:o, s:o, s:o}",
                   "step", (json_int_t)step,
                   "eval_loss", ow_cli_json_real(info->loss),
                   "eval_accuracy", ow_cli_json_real(info->accuracy),
                   "eval_f1", ow_cli_json_real(info->f1),
                   "eval_perplexity", ow_cli_json_real(info->perplexity)));
}
// clang-format on

void ow_cli_close_log(ow_cli_log_file *log) {
    if (log->stream && !is_standard(log->stream))
        fclose(log->stream);
}
