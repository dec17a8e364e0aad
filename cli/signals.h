// SIGINT and SIGTERM end the command with status 128 + the signal.
#pragma once

// From here on a signal ends the command at once: there is nothing to lose yet.
void ow_cli_catch_signals(void);
// From here on it is only noted, so that a step or a file is finished. A second SIGINT insists.
void ow_cli_defer_signals(void);
// The status that a noted signal calls for, or 0 if none has come.
int ow_cli_signal_status(void);
