#include "tests/faults/faults.h"

#include "tests/support/folder.h"

fault the_fault;
static _Thread_local int system_depth;
static _Atomic long holdings[RESOURCES];

// A sanitizer cannot bear a failure while it starts another thread.
static _Thread_local bool is_main_thread;

__attribute__((constructor)) static void mark_main_thread(void) {
    is_main_thread = true;
}

bool fault_strikes(fault_kind kind, const char *function) {
    fault *f = &the_fault;
    if (!f->is_armed || kind != f->kind || system_depth > 0 || !is_main_thread)
        return false;
    long number = ++f->requests;
    if (f->on_request) {
        enter_system();
        f->on_request(number);
        leave_system();
    }
    if (number == f->number)
        f->refused = function;
    return number == f->number || (f->lasts && f->number > 0 && number > f->number);
}

void fault_lift(void) {
    the_fault.number = 0;
    if (the_fault.kind == SHORT_WRITE)
        limit_file_size(-1);
}

void enter_system(void) {
    system_depth++;
}

void leave_system(void) {
    system_depth--;
}

void count_held(resource which, long change) {
    if (system_depth == 0)
        holdings[which] += change;
}

long held(resource which) {
    return holdings[which];
}
