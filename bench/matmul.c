// Times the CPU's f32 matrix kernel beside oneDNN's, on the three products of a linear layer.
//
//   OMP_NUM_THREADS=1 bench_matmul [ROWS INPUTS OUTPUTS]
//
// Both take their threads from OMP_NUM_THREADS. ONWARD_ISA and DNNL_MAX_CPU_ISA cap their
// instruction sets. They take turns, and each is given the best of its times.
#include "core/base/numbers.h"
#include "core/cpu/cpu.h"

#include <dnnl.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

typedef struct layer {
    int64_t rows, inputs, outputs;
} layer;

static const layer layers[] = {
    {1024, 128, 128},  {1024, 128, 512},  {1024, 512, 128},  {1024, 128, 65},  {1024, 768, 768},
    {1024, 768, 3072}, {1024, 3072, 768}, {684, 768, 768},   {512, 576, 1536}, {100, 768, 3072},
    {8, 768, 3072},    {333, 517, 1001},  {256, 768, 50257},
};

// c[m, n] = a[m, k] b[k, n]. An operand marked 'T' lies transposed.
typedef struct product {
    char a_order, b_order;
    int64_t m, n, k;
} product;

typedef struct buffer {
    float *data;
    size_t bytes;
} buffer;

static void require(bool condition, const char *message) {
    if (!condition) {
        fprintf(stderr, "bench_matmul: %s\n", message);
        exit(1);
    }
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static buffer make_buffer(ow_backend *cpu, int64_t count) {
    ow_error err = {0};
    void *memory = NULL;
    size_t bytes = (size_t)count * sizeof(float);
    require(cpu->allocate(cpu, bytes, &memory, &err) == OW_OK, err.message);
    // Small whole numbers, so that the two results must be exactly the same.
    for (int64_t i = 0; i < count; i++)
        ((float *)memory)[i] = (float)((uint32_t)i * 2654435761U >> 29) - 4;
    return (buffer){memory, bytes};
}

static ow_view matrix(buffer memory, char order, int64_t rows, int64_t columns) {
    bool flips = order == 'T';
    return (ow_view){
        memory.data, OW_F32, 2, {rows, columns}, {flips ? 1 : columns, flips ? rows : 1}};
}

static void measure(ow_backend *cpu, product p) {
    static const ow_instruction input = {OW_OP_Input, OW_F32};
    static const ow_program plain = {1, 1, 1, {0}, &input};
    buffer a = make_buffer(cpu, p.m * p.k), b = make_buffer(cpu, p.k * p.n);
    buffer ours = make_buffer(cpu, p.m * p.n), theirs = make_buffer(cpu, p.m * p.n);
    ow_view views[] = {matrix(a, p.a_order, p.m, p.k), matrix(b, p.b_order, p.k, p.n),
                       matrix(ours, 'N', p.m, p.n)};
    ow_task task = {OW_OP_MatMul, {.program = &plain}, "bench", OW_FORWARD, 2, 1, views, views + 2};
    buffer scratch = make_buffer(cpu, (int64_t)(cpu->scratch_bytes(cpu, &task) / sizeof(float)));
    task.scratch = scratch.data;
    ow_error err = {0};
    ow_sequence *sequence = NULL;
    require(cpu->prepare(cpu, &task, 1, &sequence, &err) == OW_OK, err.message);

    double our_best = INFINITY, their_best = INFINITY, begun = now();
    for (int turn = 0; turn < 5 || now() - begun < 0.5; turn++) {
        double start = now();
        require(cpu->run(cpu, sequence, NULL, &err) == OW_OK, err.message);
        double middle = now();
        require(dnnl_sgemm(p.a_order, p.b_order, p.m, p.n, p.k, 1, a.data,
                           p.a_order == 'T' ? p.m : p.k, b.data, p.b_order == 'T' ? p.k : p.n, 0,
                           theirs.data, p.n) == dnnl_success,
                "oneDNN failed");
        their_best = fmin(their_best, now() - middle);
        our_best = fmin(our_best, middle - start);
    }
    for (int64_t i = 0; i < p.m * p.n; i++)
        require(ours.data[i] == theirs.data[i], "the results differ");
    double gigaflop = 2e-9 * (double)p.m * (double)p.n * (double)p.k;
    printf("%c%c %6" PRId64 " %6" PRId64 " %6" PRId64 " %8.1f %8.1f %6.2f\n", p.a_order, p.b_order,
           p.m, p.n, p.k, gigaflop / our_best, gigaflop / their_best, their_best / our_best);

    cpu->discard(cpu, sequence);
    const buffer buffers[] = {a, b, ours, theirs, scratch};
    for (size_t i = 0; i < OW_COUNT(buffers); i++)
        cpu->release(cpu, buffers[i].data, buffers[i].bytes);
}

// y = x w', dx = dy w and dw = dy' x.
static void measure_layer(ow_backend *cpu, layer l) {
    require(l.rows > 0 && l.inputs > 0 && l.outputs > 0, "sizes must be positive numbers");
    measure(cpu, (product){'N', 'T', l.rows, l.outputs, l.inputs});
    measure(cpu, (product){'N', 'N', l.rows, l.inputs, l.outputs});
    measure(cpu, (product){'T', 'N', l.outputs, l.inputs, l.rows});
}

static int64_t number(const char *text) {
    return strtoll(text, NULL, 10);
}

int main(int argc, char **argv) {
    require(argc == 1 || argc == 4, "usage: bench_matmul [ROWS INPUTS OUTPUTS]");
    const char *threads = getenv("OMP_NUM_THREADS");
    ow_error err = {0};
    ow_backend *cpu = NULL;
    require(ow_cpu_create(threads ? (int)number(threads) : 0, &cpu, &err) == OW_OK, err.message);
    printf("%s, in GFLOP/s\n        M      N      K   Onward   oneDNN  ratio\n",
           cpu->description.chars);
    if (argc == 4)
        measure_layer(cpu, (layer){number(argv[1]), number(argv[2]), number(argv[3])});
    for (size_t i = 0; argc == 1 && i < OW_COUNT(layers); i++)
        measure_layer(cpu, layers[i]);
    cpu->destroy(cpu);
    return 0;
}
