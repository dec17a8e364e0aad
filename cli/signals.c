#include "cli/signals.h"

#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <unistd.h>

// Atomic, because the handler may run on any of the library's threads.
static atomic_bool is_deferring;
static atomic_int noted_status;

// Only SIGINT can insist: launchers such as timeout(1) send SIGTERM twice.
static void on_signal(int number) {
    int status = 128 + number;
    bool is_repeated = atomic_exchange(&noted_status, status) == status;
    if (!is_deferring || (is_repeated && number == SIGINT))
        _exit(status);
}

void ow_cli_catch_signals(void) {
    struct sigaction action = {.sa_handler = on_signal, .sa_flags = SA_RESTART};
    sigaction(SIGINT, &action, NULL);
    sigaction(SIGTERM, &action, NULL);
}

void ow_cli_defer_signals(void) {
    is_deferring = true;
}

int ow_cli_signal_status(void) {
    return noted_status;
}
