// Loss scaling, which keeps small gradients from vanishing in fp16.
#pragma once

#include "onward/onward.h"

typedef struct ow_scaler {
    double scale;
    int64_t good_steps; // Since the scale last changed.
} ow_scaler;

ow_scaler ow_scaler_start(const ow_trainer_options *options);

// Whether an overflow could be cured by a lower scale.
bool ow_scaler_can_fall(const ow_scaler *scaler, const ow_trainer_options *options);

void ow_scaler_update(ow_scaler *scaler, const ow_trainer_options *options, bool was_finite);
