// --profile, --profile-steps and --trace.
#pragma once

#include "cli/job.h"

// Both do nothing without one of those flags. The second prints the tables.
ow_status ow_cli_begin_profile(ow_cli_job *job, ow_error *err);
ow_status ow_cli_end_profile(ow_cli_job *job, ow_error *err);

// A row that holds its own names, so that it can go from rank to rank.
typedef struct ow_cli_profile_row {
    ow_profile_row sums;
    char phase[16], layer[256], kernel[64];
} ow_cli_profile_row;

// On standard error, for a profile that holds at least one step.
ow_status ow_cli_print_profile(const ow_cli_profile_row *rows, size_t count, const char *whose,
                               ow_error *err);
