// Makes one request of a kind fail, by its number, and counts what the process holds.
#pragma once

#include <stdbool.h>

typedef enum fault_kind {
    ALLOCATION, // By malloc, its kin or mmap, whichever library asks.
    ARENA_PIECE,
    FILE_CALL,
    INTERRUPTED_READ, // It gives EINTR or too few bytes, which is no excuse to fail.
    SHORT_WRITE,      // The disk fills up in the middle of it.
    THREAD_START,
    DRIVER_CALL,
    NVRTC_CALL,
    CUBLAS_CALL,
    FAULT_KINDS
} fault_kind;

typedef struct fault {
    fault_kind kind;
    long number; // From 1, or 0 to refuse none.
    bool lasts;  // Later requests are refused too, until it is lifted.
    void (*on_request)(long number);

    _Atomic bool is_armed; // Requests count only meanwhile.
    _Atomic long requests;
    const char *_Atomic refused; // The function that met it first.
    bool excuses_leftovers;      // A file could not be removed, or had to stay.
} fault;

extern fault the_fault;

// Counts a request of the main thread, and says whether to refuse it.
bool fault_strikes(fault_kind kind, const char *function);
void fault_lift(void);

// Between these, this thread plays the system: nothing that it does is counted or refused.
void enter_system(void);
void leave_system(void);

typedef enum resource { HEAP_BLOCKS, MAPPED_PAGES, THREADS, CUDA_CONTEXTS, RESOURCES } resource;

void count_held(resource which, long change);
long held(resource which);
