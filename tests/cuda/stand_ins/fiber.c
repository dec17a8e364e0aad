#include "tests/cuda/stand_ins/fiber.h"

#include <string.h>

// A switch leaves the registers that a call must preserve on the stack, in a frame of FRAME words.
// Word RESUME is the address at which the fiber goes on.
#if defined(__x86_64__)
enum { FRAME = 8, RESUME = 6 };
#define SWITCH                                                                                     \
    "push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15\n"                           \
    "mov %rsp, (%rdi); mov (%rsi), %rsp\n"                                                         \
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx\n"                                 \
    "pop %rax; jmp *%rax\n"
#elif defined(__aarch64__)
enum { FRAME = 20, RESUME = 11 };
#define PAIRS(move)                                                                                \
    move " x19, x20, [sp]\n" move " x21, x22, [sp, 16]\n" move " x23, x24, [sp, 32]\n" move        \
         " x25, x26, [sp, 48]\n" move " x27, x28, [sp, 64]\n" move " x29, x30, [sp, 80]\n" move    \
         " d8, d9, [sp, 96]\n" move " d10, d11, [sp, 112]\n" move " d12, d13, [sp, 128]\n" move    \
         " d14, d15, [sp, 144]\n"
#define SAVE "sub sp, sp, 160\n" PAIRS("stp") "mov x2, sp\n str x2, [x0]\n"
#define RESTORE "ldr x2, [x1]\n mov sp, x2\n" PAIRS("ldp") "add sp, sp, 160\n"
#define SWITCH SAVE RESTORE "ret\n"
#endif

__asm__(".pushsection .text\n"
        ".globl fiber_switch\n"
        ".hidden fiber_switch\n"
        ".type fiber_switch, %function\n"
        ".p2align 4\n"
        "fiber_switch:\n" SWITCH ".popsection\n");

fiber fiber_make(char *top, void (*entry)(void)) {
    void **frame = (void **)top - FRAME;
    memset(frame, 0, FRAME * sizeof *frame);
    memcpy(&frame[RESUME], &entry, sizeof entry);
    return (fiber){frame};
}
