// Stacks that take turns on one thread. swapcontext would do, but its system call makes it twenty
// times slower, and a kernel switches at every shuffle.
#pragma once

typedef struct fiber {
    void *stack_pointer;
} fiber;

// The first switch to it calls `entry`, which must not return. `top` is aligned to 16.
fiber fiber_make(char *top, void (*entry)(void));

__attribute__((visibility("hidden"))) void fiber_switch(fiber *from, const fiber *to);
