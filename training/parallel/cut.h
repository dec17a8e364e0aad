// Cuts a model into the stages of a pipeline.
#pragma once

#include "training/trainer.h"

// Fills in each slot's `stages`, from this batch or, given NULL, from the model alone, and then
// calls ow_lay_out_state. It does nothing once `state.is_laid_out`, and does not communicate.
OW_MUST_USE ow_status ow_settle_stages(ow_trainer *trainer, const ow_batch *batch, ow_error *err);
