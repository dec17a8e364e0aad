// Replicas share out a batch, and add up their gradients.
#pragma once

#include "training/trainer.h"

// Runs a part's work from phase `first` to its end, and starts each bucket's transfer once its
// gradients are final. With stages, `first` is at most the phase after OW_BACKWARD. Each part of an
// accumulation goes through here once, in order.
OW_MUST_USE ow_status ow_run_to_sums(ow_trainer *trainer, ow_work *work, ow_phase first,
                                     bool is_last_part, ow_error *err);
