// Each item of work owns a block of the result. It packs a piece of b into panels that stay in L2,
// and runs the rows of a past them a few at a time. The program follows on each few rows.
#include "core/cpu/kernels/kernels.h"
#include "core/cpu/kernels/product.h"
#include "core/cpu/kernels/program.h"

enum {
    MOST_DEPTH = 1024,            // Of a piece of b,
    PACKED_B_FLOATS = 128 * 1024, // and its size.
    MOST_COLUMNS = 768,
    SUM_FLOATS = 256 * 1024, // A block's sums, while they may not lie in the output.
    STRIP_ROWS = 48,         // Of a that are packed together: whole tiles, and whole vectors.
    MOST_SCRATCH_FLOATS = 4 << 20,
    PADDING = 16, // After a packed row of a, so that rows do not meet in one set of the cache.
};

typedef struct matmul_workspace {
    float packed_b[PACKED_B_FLOATS];
    float strip[STRIP_ROWS * (MOST_DEPTH + PADDING)];
    float registers[OW_PROGRAM_FLOATS];
    float sums[SUM_FLOATS];
} matmul_workspace;

typedef struct matmul_job {
    const ow_task *task;
    int64_t batches, m, n, k;
    int64_t depth;        // Of a piece. It depends on k alone, since it decides how sums round.
    int64_t down, across; // The number of blocks.
    bool is_plain;        // Whether the product is the one output, as it is.
    ow_routine routine;
    float *packed_a; // All of a, as rows of f32, or NULL.
    int64_t packed_a_stride;
} matmul_job;

static matmul_job job_for(const ow_task *task) {
    const ow_view *a = &task->inputs[0], *b = &task->inputs[1];
    const ow_program *program = task->attrs.program;
    matmul_job job = {task, ow_shape_elements(a->rank - 2, a->shape), a->shape[a->rank - 2],
                      ow_row_length(b), ow_row_length(a)};
    int64_t k = ow_max_i64(job.k, 1);
    job.depth = ow_round_up(ow_ceil_div(k, ow_ceil_div(k, MOST_DEPTH)), OW_LANES);
    job.is_plain = program->output_count == 1 && program->outputs[0] == 0;
    job.packed_a_stride = ow_round_up(job.k, OW_LANES) + PADDING;
    return job;
}

static int64_t most_panels(const matmul_job *job) {
    return ow_min_i64(PACKED_B_FLOATS / job->depth, MOST_COLUMNS) / OW_TILE_COLUMNS;
}

// ---- Packing

static bool a_needs_packing(const matmul_job *job) {
    const ow_view *a = &job->task->inputs[0];
    return a->dtype != OW_F32 || (job->k > 1 && a->strides[a->rank - 1] != 1);
}

// If several blocks would each pack the same rows of a, and a is not large, it is packed once.
static size_t scratch_bytes(const ow_task *task) {
    matmul_job job = job_for(task);
    int64_t floats = job.batches * job.m * job.packed_a_stride;
    bool is_shared = job.n > most_panels(&job) * OW_TILE_COLUMNS && floats <= MOST_SCRATCH_FLOATS;
    return a_needs_packing(&job) && is_shared ? (size_t)floats * sizeof(float) : 0;
}

static void pack_strips_of_a(const void *context, ow_range strips, void *workspace) {
    (void)workspace;
    const matmul_job *job = context;
    int64_t each = ow_ceil_div(job->m, STRIP_ROWS), stride = job->packed_a_stride;
    for (int64_t strip = strips.first; strip < strips.end; strip++) {
        int64_t batch = strip / each, row = strip % each * STRIP_ROWS;
        ow_block a = ow_block_from(ow_matrix_of(&job->task->inputs[0], batch), row, 0);
        ow_load_block(&a, ow_min_i64(STRIP_ROWS, job->m - row), job->k,
                      job->packed_a + (batch * job->m + row) * stride, stride);
    }
}

// Panel after panel, each f32[depth, OW_TILE_COLUMNS].
static void pack_b(ow_block b, int64_t depth, int64_t columns, float *to) {
    // A few rows of every panel at a time, so that rows of b are read from end to end.
    int64_t step = b.column_stride == 1 ? 8 : depth;
    for (int64_t k = 0; k < depth; k += step)
        for (int64_t column = 0; column < columns; column += OW_TILE_COLUMNS) {
            ow_block piece = ow_block_from(b, k, column);
            ow_load_block(&piece, ow_min_i64(step, depth - k),
                          ow_min_i64(OW_TILE_COLUMNS, columns - column),
                          to + column * depth + k * OW_TILE_COLUMNS, OW_TILE_COLUMNS);
        }
}

// ---- One block of the result

typedef struct block_job {
    const matmul_job *job;
    matmul_workspace *workspace;
    int64_t rows, columns;
    ow_block a, b, sums;
    ow_block operands[OW_MAX_OPERANDS]; // Of the program. The first is left for the product.
    int operand_count;
} block_job;

static int list_operands(const ow_task *task, int64_t batch, int64_t row, int64_t column,
                         ow_block *operands) {
    int count = 0;
    operands[count++] = ow_block_of_floats(NULL, 0);
    for (int i = 2; i < task->input_count + task->output_count; i++) {
        const ow_view *view =
            i < task->input_count ? &task->inputs[i] : &task->outputs[i - task->input_count];
        operands[count++] = ow_block_from(ow_matrix_of(view, batch), row, column);
    }
    return count;
}

// Adds the piece from `k` on to a tile's worth of rows, and runs the program if that ends the sums.
static void multiply_rows(const block_job *block, ow_block a, int64_t row, int64_t rows, int64_t k,
                          int64_t depth) {
    const matmul_job *job = block->job;
    bool runs_program = !job->is_plain && k + depth == job->k;
    ow_block operands[OW_MAX_OPERANDS];
    operands[0] = ow_block_from(block->sums, job->is_plain || depth < job->k ? row : 0, 0);
    for (int i = 1; runs_program && i < block->operand_count; i++) {
        operands[i] = ow_block_from(block->operands[i], row, 0);
        ow_prefetch_block(operands[i], rows, block->columns);
    }
    for (int64_t column = 0; column < block->columns; column += OW_TILE_COLUMNS)
        ow_multiply(&(ow_product){
            .rows = rows,
            .columns = ow_min_i64(OW_TILE_COLUMNS, block->columns - column),
            .depth = depth,
            .a = ow_block_floats(a),
            .a_row_stride = a.row_stride,
            .a_depth_stride = 1,
            .b = block->workspace->packed_b + column * depth,
            .b_stride = OW_TILE_COLUMNS,
            .c = ow_block_floats(operands[0]) + column,
            .c_stride = operands[0].row_stride,
            .adds = k > 0,
        });
    if (runs_program)
        ow_run_routine(&job->routine, operands, rows, block->columns, block->workspace->registers);
}

static void multiply_piece(const block_job *block, int64_t k, int64_t depth) {
    matmul_workspace *workspace = block->workspace;
    bool packs_a = !block->job->packed_a && a_needs_packing(block->job);
    pack_b(ow_block_from(block->b, k, 0), depth, block->columns, workspace->packed_b);
    for (int64_t first = 0; first < block->rows; first += STRIP_ROWS) {
        int64_t rows = ow_min_i64(STRIP_ROWS, block->rows - first);
        ow_block a = ow_block_from(block->a, first, k);
        if (packs_a) {
            ow_load_block(&a, rows, depth, workspace->strip, block->job->depth + PADDING);
            a = ow_block_of_floats(workspace->strip, block->job->depth + PADDING);
        }
        for (int64_t row = 0; row < rows; row += OW_TILE_ROWS)
            multiply_rows(block, ow_block_from(a, row, 0), first + row,
                          ow_min_i64(OW_TILE_ROWS, rows - row), k, depth);
    }
}

// Part `index` of `length`, cut at multiples of `unit`.
static ow_range part_in_units(int64_t length, int64_t unit, int64_t parts, int64_t index) {
    ow_range range = ow_part(ow_ceil_div(length, unit), parts, index);
    return (ow_range){range.first * unit, ow_min_i64(range.end * unit, length)};
}

static void multiply_block(const void *context, int64_t item, void *workspace) {
    const matmul_job *job = context;
    const ow_task *task = job->task;
    int64_t batch = item / job->across / job->down;
    ow_range rows = part_in_units(job->m, OW_TILE_ROWS, job->down, item / job->across % job->down);
    ow_range columns = part_in_units(job->n, OW_TILE_COLUMNS, job->across, item % job->across);
    block_job block = {job, workspace, rows.end - rows.first, columns.end - columns.first};
    int64_t stride = job->packed_a_stride;
    ow_block a = job->packed_a ? ow_block_of_floats(job->packed_a + batch * job->m * stride, stride)
                               : ow_matrix_of(&task->inputs[0], batch);
    block.a = ow_block_from(a, rows.first, 0);
    block.b = ow_block_from(ow_matrix_of(&task->inputs[1], batch), 0, columns.first);
    block.operand_count = list_operands(task, batch, rows.first, columns.first, block.operands);
    block.sums = job->is_plain ? block.operands[block.operand_count - 1]
                               : ow_block_of_floats(block.workspace->sums,
                                                    ow_round_up(block.columns, OW_LANES));
    for (int64_t k = 0; k == 0 || k < job->k; k += job->depth)
        multiply_piece(&block, k, ow_min_i64(job->depth, job->k - k));
}

// ---- The whole

// Blocks are as large as the workspace allows, unless that leaves threads idle. Cutting across
// rows costs another packing of b, and cutting between columns another reading of a.
static void choose_blocks(matmul_job *job, const ow_pool *pool) {
    int64_t tiles = ow_ceil_div(job->m, OW_TILE_ROWS),
            panels = ow_ceil_div(job->n, OW_TILE_COLUMNS);
    job->across = ow_ceil_div(panels, most_panels(job));
    int64_t tile_floats = ow_ceil_div(panels, job->across) * OW_TILE_COLUMNS * OW_TILE_ROWS;
    bool keeps_sums = !job->is_plain && job->k > job->depth;
    job->down = keeps_sums ? ow_ceil_div(tiles, SUM_FLOATS / tile_floats) : 1;

    int64_t threads = ow_pool_threads(pool), tile_cost = (job->k / 8 + 1) * OW_TILE_ROWS * 16;
    int64_t wanted = ow_pool_items(pool, job->batches * tiles * panels, tile_cost);
    for (;;) {
        int64_t items = job->batches * job->down * job->across;
        bool is_even = items % threads == 0 && items >= 2 * threads;
        bool may_cut_rows = job->down < tiles, may_cut_columns = job->across < panels;
        if (items >= wanted || is_even || !(may_cut_rows || may_cut_columns))
            return;
        bool is_tall = job->m / job->down > 4 * job->n / job->across;
        if (may_cut_rows && (is_tall || !may_cut_columns))
            job->down++;
        else // To the next count that makes the widest block narrower.
            job->across = ow_ceil_div(panels, ow_ceil_div(panels, job->across) - 1);
    }
}

static void run(const ow_task *task, ow_pool *pool) {
    matmul_job job = job_for(task);
    ow_block operands[OW_MAX_OPERANDS];
    list_operands(task, 0, 0, 0, operands);
    ow_plan_routine(task->attrs.program, operands, &job.routine);
    if (scratch_bytes(task) > 0) {
        job.packed_a = task->scratch;
        ow_pool_split(pool, job.batches * ow_ceil_div(job.m, STRIP_ROWS), STRIP_ROWS * job.k,
                      pack_strips_of_a, &job);
    }
    choose_blocks(&job, pool);
    ow_pool_run(pool, job.batches * job.down * job.across, multiply_block, &job);
}

static size_t workspace_bytes(const ow_task *task) {
    (void)task;
    return sizeof(matmul_workspace);
}

const ow_kernel OW_ISA(ow_matmul) = {run, scratch_bytes, workspace_bytes};
