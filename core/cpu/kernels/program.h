// Runs an elementwise program on blocks, for Map and for the end of MatMul.
#pragma once

#include "core/cpu/kernels/block.h"
#include "core/graph/op.h"

#define ow_plan_routine OW_ISA(ow_plan_routine)
#define ow_run_routine OW_ISA(ow_run_routine)

enum {
    OW_MAX_OPERANDS = OW_MAX_PROGRAM_INPUTS + OW_MAX_PROGRAM_OUTPUTS,
    OW_REGISTER_LANES = 768,
    // What a program needs of a thread's workspace.
    OW_PROGRAM_FLOATS = OW_MAX_REGISTERS * OW_REGISTER_LANES,
};

typedef enum ow_method { OW_BY_COPYING, OW_BY_VECTORS, OW_BY_EVALUATING } ow_method;

// A program, and how to run it on the operands of one task.
typedef struct ow_routine {
    const ow_program *program;
    ow_method method;
    uint8_t arities[OW_MAX_REGISTERS];
    uint8_t slots[OW_MAX_REGISTERS];  // Registers that are never live together share a slot.
    int8_t outputs[OW_MAX_REGISTERS]; // Where each may be computed in place, or -1.
    uint64_t is_output;               // A bit for each register.
} ow_routine;

// `operands` are the program's inputs and then its outputs, and tell which lie over which.
void ow_plan_routine(const ow_program *program, const ow_block *operands, ow_routine *out);
void ow_run_routine(const ow_routine *routine, const ow_block *operands, int64_t rows,
                    int64_t columns, float *workspace);
