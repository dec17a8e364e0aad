// Judges whether the tensors that found a weight are enough to make the model that they came from.
#pragma once

#include "training/setup/setup.h"
#include "training/weights/load.h"

typedef struct ow_coverage {
    const ow_setup *setup;
    const ow_given_weights *given;
    bool *is_used;   // By tensor.
    bool *is_loaded; // By slot.
} ow_coverage;

// Whether they are a model's, and leave nothing of its body as it was.
bool ow_covers_the_body(const ow_coverage *c);

OW_MUST_USE ow_status ow_check_coverage(const ow_coverage *c, ow_error *err);

// Tells the log what either side lacks.
void ow_report_coverage(const ow_coverage *c);
