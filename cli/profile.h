// --profile, --profile-steps and --trace.
#pragma once

#include "cli/job.h"

// Both do nothing without one of those flags. The second prints the tables.
ow_status ow_cli_begin_profile(ow_cli_job *job, ow_error *err);
ow_status ow_cli_end_profile(ow_cli_job *job, ow_error *err);

// On standard error, for a profile that holds at least one step.
ow_status ow_cli_print_profile(const ow_trainer *trainer, ow_error *err);
