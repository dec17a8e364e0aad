// One instruction of an elementwise program, on a tile of lanes in the form of ow_load_block.
#pragma once

#include "core/cpu/vector/vector.h"
#include "core/graph/op.h"

#define ow_instruction_fits_lanes OW_ISA(ow_instruction_fits_lanes)
#define ow_run_instruction OW_ISA(ow_run_instruction)

// A register's place. A step of 0 repeats a row, or a vector whose lanes are all alike.
typedef struct ow_tile {
    float *data;
    int64_t row_step, vector_step; // In floats.
} ow_tile;

// Whether lanes can hold the operands and the result of instruction `at`.
bool ow_instruction_fits_lanes(const ow_program *program, int at);

// Computes `rows` rows of `width` lanes, a multiple of OW_LANES, into `registers[at]`.
void ow_run_instruction(const ow_program *program, int at, const ow_tile *registers, int64_t rows,
                        int64_t width);
