// --tensorboard: the run's numbers, in an event file of its own.
#pragma once

#include "cli/terminal.h"

// A zeroed one writes nothing.
typedef struct ow_cli_board {
    const char *folder;
    FILE *stream;   // Opened by the first event, so that a run which is refused leaves no file.
    ow_error error; // As that of the log.
} ow_cli_board;

ow_status ow_cli_open_board(const char *folder, ow_cli_board *board, ow_error *err);
void ow_cli_board_step(ow_cli_board *board, const ow_step_info *info);
void ow_cli_board_validation(ow_cli_board *board, const ow_eval_info *info, int64_t step);
void ow_cli_close_board(ow_cli_board *board);
