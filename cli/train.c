// `onward train`: ow_trainer_fit, with a log, a progress bar and a saved model.
#include "cli/job.h"
#include "cli/profile.h"
#include "cli/progress.h"
#include "cli/signals.h"

#include <errno.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>
#include <unistd.h>

typedef ow_status save_fn(ow_trainer *trainer, const char *path, ow_error *err);

typedef struct watcher {
    ow_cli_progress progress;
    FILE *log;
    ow_error log_error; // A log that fails does not cost the run: this is reported at its end.
} watcher;

static ow_status choose_format(const char *path, save_fn **save, ow_error *err) {
    const char *dot = strrchr(path, '.'), *suffix = dot ? dot : "";
    *save = strcasecmp(suffix, ".onnx") == 0          ? ow_trainer_export
            : strcasecmp(suffix, ".safetensors") == 0 ? ow_trainer_save_weights
                                                      : NULL;
    return *save ? OW_OK : ow_cli_misuse(err, "--out '%s' must end in .onnx or .safetensors", path);
}

// Opens it for appending, so that a run which is refused leaves an earlier log as it was.
static ow_status open_log(const ow_cli_settings *s, FILE **log, ow_error *err) {
    if (strcmp(s->log, "-") == 0) {
        *log = stdout;
        return OW_OK;
    }
    *log = fopen(s->log, "a");
    if (!*log)
        return ow_cli_fail(err, OW_IO_ERROR, "cannot write the log '%s': %s", s->log,
                           strerror(errno));
    OW_CLI_CHECK(ow_cli_keep_apart("--log", s->log, s->model, err));
    OW_CLI_CHECK(ow_cli_keep_apart("--log", s->log, s->data, err));
    return ow_cli_keep_apart("--log", s->log, s->out, err);
}

static ow_status empty_log(FILE *log, ow_error *err) {
    struct stat file;
    bool can_hold_lines = log != stdout && fstat(fileno(log), &file) == 0 && S_ISREG(file.st_mode);
    if (can_hold_lines && ftruncate(fileno(log), 0) != 0)
        return ow_cli_fail(err, OW_IO_ERROR, "emptying the log: %s", strerror(errno));
    return OW_OK;
}

static ow_status log_step(FILE *log, const ow_step_info *info, ow_error *err) {
    if (info->step == 1)
        OW_CLI_CHECK(empty_log(log, err));
    // clang-format off
    json_t *line = json_pack("{s:I, s:o, s:o, s:o, s:o, s:b, s:o}",
                             "step", (json_int_t)info->step,
                             "loss", ow_cli_json_real(info->loss),
                             "lr", ow_cli_json_real(info->learning_rate),
                             "grad_norm", ow_cli_json_real(info->grad_norm),
                             "loss_scale", ow_cli_json_real(info->loss_scale),
                             "skipped", info->skipped,
                             "seconds", ow_cli_json_real(info->seconds));
    // clang-format on
    return ow_cli_write_json(line, log, "the log", err);
}

static bool on_step(void *context, const ow_step_info *info, int64_t total_steps) {
    watcher *w = context;
    bool is_logging = w->log && w->log_error.status == OW_OK;
    if (is_logging && log_step(w->log, info, &w->log_error) != OW_OK)
        ow_cli_say("warning: %s; training goes on without it", w->log_error.message);
    ow_cli_show_step(&w->progress, info, total_steps);
    return ow_cli_signal_status() == 0;
}

static ow_status save_at(const ow_cli_job *job, save_fn *save, const char *path, ow_error *err) {
    if (!path)
        return OW_OK;
    OW_CLI_CHECK(save(job->trainer, path, err));
    ow_cli_say("saved '%s'", path);
    return OW_OK;
}

static ow_status train_and_save(ow_cli_job *job, watcher *w, ow_error *err) {
    const ow_cli_settings *s = &job->settings;
    save_fn *save = NULL;
    if (s->out)
        OW_CLI_CHECK(choose_format(s->out, &save, err));
    if (save != ow_trainer_export) // Only a model may take the model's place.
        OW_CLI_CHECK(ow_cli_keep_apart("--out", s->out, s->model, err));
    OW_CLI_CHECK(ow_cli_check_adapter(s, err));
    OW_CLI_CHECK(ow_cli_open(job, err));
    if (s->log)
        OW_CLI_CHECK(open_log(s, &w->log, err));
    OW_CLI_CHECK(ow_cli_begin_profile(job, err));
    w->progress.has_bar = ow_cli_terminal_now().can_redraw && !(w->log && isatty(fileno(w->log)));

    ow_fit_options options = s->fit;
    options.on_step = on_step;
    options.context = w;
    ow_cli_defer_signals();
    ow_status status = ow_trainer_fit(job->trainer, ow_tensors_items(job->data),
                                      ow_tensors_count(job->data), &options, err);
    OW_CLI_CHECK(ow_cli_blame(job, status, err));
    ow_cli_show_summary(&w->progress);

    if (w->progress.step < w->progress.total_steps) {
        ow_cli_say("stopped by a signal after step %" PRId64 " of %" PRId64 "%s", w->progress.step,
                   w->progress.total_steps, save ? "; --out was not written" : "");
    } else {
        OW_CLI_CHECK(save_at(job, ow_trainer_save_adapter, s->adapter, err));
        OW_CLI_CHECK(save_at(job, save, s->out, err));
    }
    OW_CLI_CHECK(ow_cli_end_profile(job, err));
    if (w->log_error.status != OW_OK)
        return ow_cli_fail(err, OW_IO_ERROR, "the log '%s' is incomplete", s->log);
    return OW_OK;
}

ow_status ow_cli_train(ow_cli_job *job, ow_error *err) {
    watcher w = {0};
    ow_status status = train_and_save(job, &w, err);
    if (w.log && w.log != stdout)
        fclose(w.log);
    return status;
}
