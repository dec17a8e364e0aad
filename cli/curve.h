// The loss over a run of any length, drawn in a terminal at its end.
#pragma once

#include "onward/onward.h"

enum { OW_CLI_CURVE_COLUMNS = 64 };

// A zeroed one is empty. Each column is the mean of an equal share of the run.
typedef struct ow_cli_curve {
    int64_t first_step, last_step;
    int halvings; // A column stands for 2 to this power of steps.
    struct {
        double sum;
        int64_t count;
    } columns[OW_CLI_CURVE_COLUMNS];
} ow_cli_curve;

void ow_cli_add_to_curve(ow_cli_curve *curve, const ow_step_info *info);
void ow_cli_draw_curve(const ow_cli_curve *whole);
