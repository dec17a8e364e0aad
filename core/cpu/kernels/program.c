// Turns a program into the steps of steps.h, and brings blocks of any type and strides to them.
#include "core/cpu/kernels/program.h"

#include "core/cpu/pool.h"
#include "core/graph/evaluate.h"

#include <assert.h>

// ---- Planning

static ow_method method_for(const ow_program *program) {
    if (program->instruction_count == 1 && program->input_count == 1)
        return OW_BY_COPYING;
    for (int at = 0; at < program->instruction_count; at++)
        if (!ow_fits_lanes(program, at))
            return OW_BY_EVALUATING;
    return OW_BY_VECTORS;
}

static bool has_bit(uint64_t bits, int at) {
    return bits >> at & 1;
}

typedef struct planner {
    ow_routine *routine;
    const ow_block *operands;
    uint8_t places[OW_MAX_REGISTERS];
    uint8_t reads_left[OW_MAX_REGISTERS];
    uint64_t is_stored;   // A bit for each register whose place holds it by now.
    uint64_t to_prefetch; // And for each input that is still to be prefetched.
    int held;             // The register in the accumulator, or -1.
} planner;

static void emit(planner *p, int code, int first, int second, const ow_instruction *instruction) {
    p->routine->steps[p->routine->count++] = (ow_step){code, {first, second}, instruction};
}

// Stores the accumulator if it will be read from memory: `reads` is how often it is read as it is.
static void spill(planner *p, int reads) {
    if (p->held < 0 || has_bit(p->is_stored, p->held) || p->reads_left[p->held] <= reads)
        return;
    emit(p, OW_STEP_STORE, p->places[p->held], 0, NULL);
    p->is_stored |= UINT64_C(1) << p->held;
}

static void hold(planner *p, int at) {
    spill(p, p->held == at);
    if (p->held != at)
        emit(p, OW_STEP_LOAD, p->places[at], 0, NULL);
    p->held = at;
}

static bool has_form_of_lanes(const ow_block *block) {
    return block->size == sizeof(float) && block->column_stride == 1;
}

// An output is written where it lies, unless that is over an input that is still to be read.
static void emit_outputs(planner *p, int at) {
    const ow_program *program = p->routine->program;
    for (int i = 0; i < program->output_count; i++) {
        int place = program->input_count + i;
        if (program->outputs[i] != at)
            continue;
        bool is_direct = has_form_of_lanes(&p->operands[place]);
        for (int input = 0; input < program->input_count; input++)
            is_direct &=
                p->operands[input].data != p->operands[place].data || !p->reads_left[input];
        p->routine->is_direct |= (uint32_t)is_direct << place;
        if (p->held != at)
            hold(p, at);
        emit(p, OW_STEP_STORE, place, 0, NULL);
        p->reads_left[at]--;
        if (!has_bit(p->is_stored, at))
            p->places[at] = (uint8_t)place;
        p->is_stored |= UINT64_C(1) << at;
    }
}

static void emit_instruction(planner *p, int at) {
    const ow_instruction *instructions = p->routine->program->instructions;
    const ow_instruction *instruction = &instructions[at];
    int arity = ow_instruction_arity(instruction), operands[3] = {0};
    bool commutes = instruction->op == OW_OP_Add || instruction->op == OW_OP_Mul;
    bool swaps = commutes && instruction->operands[1] == p->held;
    for (int i = 0; i < arity; i++) {
        operands[i] = instruction->operands[swaps ? 1 - i : i];
        if (has_bit(p->to_prefetch, operands[i]))
            emit(p, OW_STEP_PREFETCH, p->places[operands[i]], 0, NULL);
        p->to_prefetch &= ~(UINT64_C(1) << operands[i]);
    }
    if (arity > 0)
        hold(p, operands[0]);
    else
        spill(p, 0);
    int unused = OW_MAX_OPERANDS + at; // Any place that can be read.
    if (instruction->op != OW_OP_Cast)
        emit(p, instruction->op, arity > 1 ? p->places[operands[1]] : unused,
             arity > 2 ? p->places[operands[2]] : unused, instruction);
    else if (instructions[operands[0]].dtype == OW_I32)
        emit(p, OW_STEP_FROM_INTEGER, unused, unused, instruction);
    if (ow_is_half(instruction->dtype) ||
        (instruction->op == OW_OP_Cast && instruction->dtype == OW_BOOL))
        emit(p, OW_STEP_ROUND, unused, unused, instruction);
    for (int i = 0; i < arity; i++)
        p->reads_left[operands[i]]--;
    p->held = at;
}

static void survey_registers(planner *p) {
    ow_routine *routine = p->routine;
    const ow_program *program = routine->program;
    for (int at = 0; at < program->instruction_count; at++) {
        const ow_instruction *instruction = &program->instructions[at];
        bool is_input = at < program->input_count;
        bool varies = is_input && (p->operands[at].row_stride || p->operands[at].column_stride);
        for (int i = ow_instruction_arity(instruction); i-- > 0;) {
            p->reads_left[instruction->operands[i]]++;
            varies |= has_bit(routine->varies, instruction->operands[i]);
        }
        routine->varies |= (uint64_t)varies << at;
        p->places[at] = (uint8_t)(is_input ? at : OW_MAX_OPERANDS + at);
        if (is_input) {
            routine->is_direct |= (uint32_t)has_form_of_lanes(&p->operands[at]) << at;
            p->is_stored |= UINT64_C(1) << at;
        }
    }
    for (int i = 0; i < program->output_count; i++)
        p->reads_left[program->outputs[i]]++;
}

void ow_plan_routine(const ow_program *program, const ow_block *operands, bool stream,
                     ow_routine *out) {
    out->program = program;
    out->method = method_for(program);
    out->varies = out->is_direct = out->count = 0;
    if (out->method != OW_BY_VECTORS)
        return;
    planner p = {out, operands, .held = -1};
    survey_registers(&p);
    for (int at = program->input_count; at < program->instruction_count; at++)
        if (!has_bit(out->varies, at))
            emit_instruction(&p, at);
    spill(&p, 0);
    out->fixed_count = out->count;
    p.held = -1;
    p.to_prefetch = stream ? out->is_direct : 0;
    for (int at = 0; at < program->instruction_count; at++) {
        if (at >= program->input_count && has_bit(out->varies, at))
            emit_instruction(&p, at);
        emit_outputs(&p, at);
    }
}

// ---- With vectors

// Loads the part of an input that a tile needs into its place in the workspace.
static void fetch(ow_block input, int64_t rows, int64_t columns, const ow_place *place) {
    rows = place->row_step ? rows : 1;
    if (place->column_step != 0) {
        ow_load_block(&input, rows, columns, place->data, place->row_step);
        return;
    }
    if (input.size != sizeof(float)) {
        ow_load_block(&input, rows, 1, place->data, OW_LANES);
        input = ow_block_of_floats(place->data, OW_LANES);
    }
    for (int64_t row = 0; row < rows; row++)
        ow_vf_store(place->data + row * OW_LANES,
                    ow_vf_splat(ow_block_floats(input)[row * input.row_stride]));
}

typedef struct block_run {
    const ow_routine *routine;
    const ow_block *operands;
    uint32_t is_direct;
    ow_place places[OW_MAX_OPERANDS + OW_MAX_REGISTERS];
} block_run;

// Lays out the places for tiles of `width`, and computes the registers that do not vary.
static void begin_block(block_run *run, int64_t width, float *workspace) {
    const ow_routine *routine = run->routine;
    const ow_program *program = routine->program;
    for (int at = program->input_count; at < program->instruction_count; at++) {
        run->places[OW_MAX_OPERANDS + at] =
            (ow_place){workspace, .vector_step = has_bit(routine->varies, at) ? OW_LANES : 0};
        workspace += OW_TEMPORARY_LANES;
    }
    for (int i = 0; i < program->input_count + program->output_count; i++) {
        const ow_block *operand = &run->operands[i];
        bool is_input = i < program->input_count;
        bool down = !is_input || operand->row_stride, across = !is_input || operand->column_stride;
        int64_t row_step = has_bit(run->is_direct, i) ? operand->row_stride
                           : across                   ? width
                                                      : OW_LANES;
        run->places[i] = (ow_place){workspace, down * row_step, across, across * OW_LANES};
        workspace += OW_TILE_LANES + OW_TEMPORARY_LANES; // Not in step with the cache's sets.
        if (!down && !across)
            fetch(*operand, 1, 1, &run->places[i]);
    }
    ow_run_steps(routine->steps, routine->fixed_count, run->places, 1, OW_LANES);
}

static void run_tile(block_run *run, int64_t row, int64_t column, int64_t rows, int64_t columns) {
    const ow_routine *routine = run->routine;
    int inputs = routine->program->input_count, count = inputs + routine->program->output_count;
    for (int i = 0; i < count; i++) {
        ow_block operand = ow_block_from(run->operands[i], row, column);
        if (has_bit(run->is_direct, i))
            run->places[i].data = ow_block_floats(operand);
        else if (i < inputs && has_bit(routine->varies, i))
            fetch(operand, rows, columns, &run->places[i]);
    }
    ow_run_steps(routine->steps + routine->fixed_count, routine->count - routine->fixed_count,
                 run->places, rows, ow_round_up(columns, OW_LANES));
    for (int i = inputs; i < count; i++)
        if (!has_bit(run->is_direct, i)) {
            ow_block output = ow_block_from(run->operands[i], row, column);
            ow_store_block(run->places[i].data, run->places[i].row_step, rows, columns, &output);
        }
}

// The columns are either whole vectors, or less than one. In that case no operand is direct.
static void run_by_vectors(const ow_routine *routine, const ow_block *operands, int64_t rows,
                           ow_range columns, float *workspace) {
    block_run run;
    run.routine = routine;
    run.operands = operands;
    run.is_direct = columns.end % OW_LANES == 0 ? routine->is_direct : 0;
    int64_t width = ow_min_i64(ow_round_up(columns.end - columns.first, OW_LANES), OW_TILE_LANES);
    int64_t height = OW_TILE_LANES / width;
    begin_block(&run, width, workspace);
    for (int64_t row = 0; row < rows; row += height)
        for (int64_t column = columns.first; column < columns.end; column += width)
            run_tile(&run, row, column, ow_min_i64(height, rows - row),
                     ow_min_i64(width, columns.end - column));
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
    case OW_BY_VECTORS: {
        int64_t whole = columns - columns % OW_LANES;
        if (whole > 0)
            run_by_vectors(routine, operands, rows, (ow_range){0, whole}, workspace);
        if (whole < columns)
            run_by_vectors(routine, operands, rows, (ow_range){whole, columns}, workspace);
        break;
    }
    case OW_BY_EVALUATING: run_by_evaluating(routine->program, operands, rows, columns); break;
    }
}
