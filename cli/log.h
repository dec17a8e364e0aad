// --log: a line of JSON for each step and each validation.
#pragma once

#include "cli/flags.h"

typedef struct ow_cli_log_file {
    FILE *stream;   // NULL for no log.
    bool has_begun; // Until then it is as an earlier run left it.
    ow_error error; // A log that fails does not cost the run: this is reported at its end.
} ow_cli_log_file;

ow_status ow_cli_open_log(const ow_cli_settings *settings, ow_cli_log_file *log, ow_error *err);
void ow_cli_log_step(ow_cli_log_file *log, const ow_step_info *info);
void ow_cli_log_validation(ow_cli_log_file *log, const ow_eval_info *info, int64_t step);
void ow_cli_close_log(ow_cli_log_file *log);
