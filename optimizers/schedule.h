// Learning-rate schedules, as the get_*_schedule_with_warmup functions of transformers.
#pragma once

#include "onward/onward.h"

// The rate for the step that follows `taken` updates, in a run of `total`.
double ow_scheduled_rate(const ow_trainer_options *options, int64_t taken, int64_t total);
