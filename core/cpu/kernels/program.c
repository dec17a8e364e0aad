// A program is interpreted one instruction at a time over a tile, which is small enough that all
// its registers stay in L1 and large enough that choosing the instruction costs little.
#include "core/cpu/kernels/program.h"

#include "core/cpu/kernels/instruction.h"
#include "core/graph/evaluate.h"

#include <assert.h>

// ---- Planning

static ow_method method_for(const ow_program *program) {
    if (program->instruction_count == 1 && program->input_count == 1)
        return OW_BY_COPYING;
    for (int at = 0; at < program->instruction_count; at++)
        if (!ow_instruction_fits_lanes(program, at))
            return OW_BY_EVALUATING;
    return OW_BY_VECTORS;
}

// An operand's slot is freed only after its last reader has a slot of its own: a repeated operand
// is read again after the first vectors of the result are written.
static void assign_slots(ow_routine *routine, const int *last_reads) {
    uint64_t taken = 0;
    for (int at = 0; at < routine->program->instruction_count; at++) {
        routine->slots[at] = (uint8_t)__builtin_ctzll(~taken);
        taken |= UINT64_C(1) << routine->slots[at];
        for (int i = 0; i < routine->arities[at]; i++) {
            int operand = routine->program->instructions[at].operands[i];
            if (last_reads[operand] == at && !(routine->is_output >> operand & 1))
                taken &= ~(UINT64_C(1) << routine->slots[operand]);
        }
    }
}

void ow_plan_routine(const ow_program *program, const ow_block *operands, ow_routine *out) {
    *out = (ow_routine){program, method_for(program)};
    int last_reads[OW_MAX_REGISTERS] = {0};
    for (int at = 0; at < program->instruction_count; at++) {
        out->outputs[at] = -1;
        out->arities[at] = (uint8_t)ow_instruction_arity(&program->instructions[at]);
        for (int i = 0; i < out->arities[at]; i++)
            last_reads[program->instructions[at].operands[i]] = at;
    }
    for (int i = 0; i < program->output_count; i++) {
        const ow_block *output = &operands[program->input_count + i];
        int at = program->outputs[i];
        bool is_free = at >= program->input_count && output->size == sizeof(float) &&
                       output->column_stride == 1;
        for (int input = 0; input < program->input_count; input++)
            is_free &= operands[input].data != output->data || last_reads[input] <= at;
        if (is_free)
            out->outputs[at] = (int8_t)i;
        out->is_output |= UINT64_C(1) << at;
    }
    assign_slots(out, last_reads);
}

// ---- With vectors

typedef struct tile_place {
    int64_t row, column, rows, columns;
    int64_t width; // The columns, up to a whole vector.
} tile_place;

// Leaves an input where it is if it has the form of a register, and else loads it into `slot`.
static ow_tile fetch(ow_block input, const tile_place *place, bool may_stay, float *slot) {
    int64_t rows = input.row_stride ? place->rows : 1, width = place->width;
    if (input.column_stride == 1 && input.size == sizeof(float) && may_stay)
        return (ow_tile){ow_block_floats(input), input.row_stride, OW_LANES};
    if (input.column_stride != 0) {
        ow_load_block(&input, rows, place->columns, slot, width);
        return (ow_tile){slot, rows > 1 ? width : 0, OW_LANES};
    }
    if (input.size != sizeof(float)) {
        ow_load_block(&input, rows, 1, slot, OW_LANES);
        input = ow_block_of_floats(slot, OW_LANES);
    }
    for (int64_t row = 0; row < rows; row++)
        ow_vf_store(slot + row * OW_LANES,
                    ow_vf_splat(*ow_block_floats(ow_block_from(input, row, 0))));
    return (ow_tile){slot, rows > 1 ? OW_LANES : 0, 0};
}

static void deliver(ow_tile tile, const tile_place *place, ow_block output) {
    if (tile.vector_step != 0) {
        ow_store_block(tile.data, tile.row_step, place->rows, place->columns, &output);
        return;
    }
    for (int64_t row = 0; row < place->rows; row++) {
        ow_vf narrowed = {0};
        ow_block element = {(char *)&narrowed, output.dtype, output.size, 0, 1};
        ow_block line = ow_block_from(output, row, 0);
        ow_store_block(tile.data + row * tile.row_step, 0, 1, OW_LANES, &element);
        element.column_stride = 0;
        ow_copy_block(&element, 1, place->columns, &line);
    }
}

static void run_tile(const ow_routine *routine, const ow_block *operands, const tile_place *place,
                     float *workspace) {
    const ow_program *program = routine->program;
    const ow_block *outputs = operands + program->input_count;
    bool is_whole = place->width == place->columns;
    ow_tile registers[OW_MAX_REGISTERS];
    unsigned delivered = 0;
    for (int at = 0; at < program->instruction_count; at++) {
        float *slot = workspace + (int64_t)routine->slots[at] * OW_REGISTER_LANES;
        if (at < program->input_count) {
            registers[at] = fetch(ow_block_from(operands[at], place->row, place->column), place,
                                  is_whole && !(routine->is_output >> at & 1), slot);
            continue;
        }
        // What all the operands repeat is computed once.
        int64_t rows = 1, vector_step = 0;
        for (int i = 0; i < routine->arities[at]; i++) {
            const ow_tile *operand = &registers[program->instructions[at].operands[i]];
            rows = operand->row_step ? place->rows : rows;
            vector_step |= operand->vector_step;
        }
        int64_t width = vector_step ? place->width : OW_LANES;
        registers[at] = (ow_tile){slot, rows > 1 ? width : 0, vector_step};
        if (routine->outputs[at] >= 0 && rows == place->rows && width == place->columns) {
            ow_block output =
                ow_block_from(outputs[routine->outputs[at]], place->row, place->column);
            registers[at] = (ow_tile){ow_block_floats(output), output.row_stride, vector_step};
            delivered |= 1U << routine->outputs[at];
        }
        ow_run_instruction(program, at, registers, rows, width);
    }
    for (int i = 0; i < program->output_count; i++)
        if (!(delivered >> i & 1))
            deliver(registers[program->outputs[i]], place,
                    ow_block_from(outputs[i], place->row, place->column));
}

static void run_by_vectors(const ow_routine *routine, const ow_block *operands, int64_t rows,
                           int64_t columns, float *workspace) {
    int64_t width = ow_min_i64(ow_round_up(columns, OW_LANES), OW_REGISTER_LANES);
    int64_t height = OW_REGISTER_LANES / width;
    for (int64_t row = 0; row < rows; row += height)
        for (int64_t column = 0; column < columns; column += width) {
            tile_place place = {row, column, ow_min_i64(height, rows - row),
                                ow_min_i64(width, columns - column)};
            place.width = ow_round_up(place.columns, OW_LANES);
            run_tile(routine, operands, &place, workspace);
        }
}

// ---- Without

static void run_by_evaluating(const ow_program *program, const ow_block *operands, int64_t rows,
                              int64_t columns) {
    ow_view views[OW_MAX_OPERANDS];
    for (int i = 0; i < program->input_count + program->output_count; i++) {
        const ow_block *block = &operands[i];
        views[i] = (ow_view){block->data,
                             block->dtype,
                             2,
                             {rows, columns},
                             {block->row_stride, block->column_stride}};
    }
    const ow_task task = {.op = OW_OP_Map,
                          .attrs.program = program,
                          .input_count = program->input_count,
                          .output_count = program->output_count,
                          .inputs = views,
                          .outputs = views + program->input_count};
    ow_status status = ow_evaluate(&task, NULL);
    assert(status == OW_OK);
    (void)status;
}

void ow_run_routine(const ow_routine *routine, const ow_block *operands, int64_t rows,
                    int64_t columns, float *workspace) {
    switch (routine->method) {
    case OW_BY_COPYING:
        for (int i = 1; i <= routine->program->output_count; i++)
            ow_copy_block(&operands[0], rows, columns, &operands[i]);
        break;
    case OW_BY_VECTORS: run_by_vectors(routine, operands, rows, columns, workspace); break;
    case OW_BY_EVALUATING: run_by_evaluating(routine->program, operands, rows, columns); break;
    }
}
