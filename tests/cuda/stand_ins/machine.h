// What a kernel that was compiled for the host shares with the stand-in driver that runs it. Both C
// and the kernels' C++ compile this text, so it includes nothing.
#pragma once

typedef struct machine_index {
    unsigned x, y, z;
} machine_index;

typedef enum machine_operation {
    MACHINE_SHUFFLE,
    MACHINE_LOAD_FRAGMENTS,
    MACHINE_LOAD_TRANSPOSED,
    MACHINE_MULTIPLY_F16,
    MACHINE_MULTIPLY_BF16,
} machine_operation;

// One lane's part in an operation of its whole warp.
typedef struct machine_lane {
    machine_operation operation;
    int source;
    const void *row;
    unsigned a[4], b[2]; // A shuffle gives b[0]. It and a load receive into `a`.
    float c[4];
} machine_lane;

typedef struct machine {
    machine_index thread, block, block_size, grid_size;
    void *shared;
    void (*barrier)(void);
    void (*join_warp)(machine_lane *lane);
    void (*start_copy)(void *to, const void *from, int bytes);
    void (*finish_copies)(void);
    void (*misaligned)(const void *address, unsigned alignment);
    float (*from_f16)(unsigned short bits);
    unsigned short (*to_f16)(float x), (*to_bf16)(float x);
} machine;

// What a module exports under its kernel's name.
typedef struct machine_kernel {
    void (*run)(const void *arguments);
    unsigned argument_bytes, most_threads;
    const machine **host; // The driver fills it in.
} machine_kernel;
