#include "cli/curve.h"

#include "cli/terminal.h"

#include <math.h>

enum { ROWS = 8, LABEL_COLUMNS = 9, FEWEST_STEPS = 10 };

static int64_t column_of(const ow_cli_curve *curve, int64_t step) {
    return (step - curve->first_step) >> curve->halvings;
}

static void halve(ow_cli_curve *curve) {
    ow_cli_curve halved = {curve->first_step, curve->last_step, curve->halvings + 1};
    for (int i = 0; i < OW_CLI_CURVE_COLUMNS; i++) {
        halved.columns[i / 2].sum += curve->columns[i].sum;
        halved.columns[i / 2].count += curve->columns[i].count;
    }
    *curve = halved;
}

void ow_cli_add_to_curve(ow_cli_curve *curve, const ow_step_info *info) {
    curve->first_step = curve->first_step ? curve->first_step : info->step;
    curve->last_step = info->step;
    while (column_of(curve, info->step) >= OW_CLI_CURVE_COLUMNS)
        halve(curve);
    if (isfinite(info->loss)) {
        curve->columns[column_of(curve, info->step)].sum += info->loss;
        curve->columns[column_of(curve, info->step)].count++;
    }
}

void ow_cli_draw_curve(const ow_cli_curve *whole) {
    ow_cli_terminal terminal = ow_cli_terminal_now();
    int room = terminal.columns - LABEL_COLUMNS - 3;
    if (!terminal.can_redraw || room < FEWEST_STEPS ||
        whole->last_step - whole->first_step + 1 < FEWEST_STEPS)
        return;
    ow_cli_curve curve = *whole;
    while (column_of(&curve, curve.last_step) >= room)
        halve(&curve);
    int width = (int)column_of(&curve, curve.last_step) + 1;
    double means[OW_CLI_CURVE_COLUMNS], low = INFINITY, high = -INFINITY;
    for (int i = 0; i < width; i++) {
        means[i] =
            curve.columns[i].count ? curve.columns[i].sum / (double)curve.columns[i].count : NAN;
        low = fmin(low, means[i]);
        high = fmax(high, means[i]);
    }
    if (!(low < high))
        return;
    ow_cli_say("the loss, from step %" PRId64 " to %" PRId64 ":", curve.first_step,
               curve.last_step);
    for (int row = ROWS - 1; row >= 0; row--) {
        fprintf(stderr, "%*.3g %s", LABEL_COLUMNS, low + (high - low) * row / (ROWS - 1),
                terminal.has_utf8 ? "┤" : "|");
        for (int i = 0; i < width; i++) {
            bool is_here = round((means[i] - low) / (high - low) * (ROWS - 1)) == row;
            fputs(!is_here ? " " : terminal.has_utf8 ? "•" : "*", stderr);
        }
        fputc('\n', stderr);
    }
}
