// Runs a launch on the host, one fiber a thread. A warp runs alone as far as the next barrier, and
// the order of blocks, warps and lanes changes from launch to launch, so that a race shows.
#include "core/base/dtype.h"
#include "core/base/numbers.h"
#include "tests/cuda/stand_ins/fiber.h"
#include "tests/cuda/stand_ins/stand_in.h"

#include <sys/mman.h>

enum { MOST_THREADS = 256, MOST_COPIES = 512, COPY_BYTES = 16 };
enum { STACK_BYTES = 1 << 18, SHARED_BYTES = 1 << 18, GUARD = 1 << 16 };

typedef enum thread_state { AT_WARP_OPERATION, AT_BARRIER, ENDED } thread_state;

typedef struct copy {
    char *to;
    const char *from;
    int bytes;
} copy;

typedef struct thread {
    fiber fiber;
    machine_index index;
    thread_state state;
    int copy_count;
    char *stack;
    machine_lane *lane;
    copy *copies; // That it has started and not waited for.
} thread;

static thread threads[MOST_THREADS], *running;
static copy all_copies[MOST_THREADS][MOST_COPIES];
static fiber scheduler;
static const stand_in_launch *current;
static char *shared_end;

#define CHECK(condition, fault) REQUIRE(condition, "%s: %s", current->name, fault)

// ---- What a thread calls

static void stop(thread_state state) {
    running->state = state;
    fiber_switch(&running->fiber, &scheduler);
}

static void barrier(void) {
    stop(AT_BARRIER);
}

static bool is_shared_row(const void *address) {
    return (uintptr_t)address % COPY_BYTES == 0 &&
           (uintptr_t)address - (uintptr_t)stand_in_machine.shared < current->shared_bytes;
}

static void join_warp(machine_lane *lane) {
    CHECK(!lane->row || is_shared_row(lane->row), "ldmatrix reads no aligned, shared row");
    running->lane = lane;
    stop(AT_WARP_OPERATION);
}

static void start_copy(void *to, const void *from, int bytes) {
    CHECK(is_shared_row(to) && (uintptr_t)from % COPY_BYTES == 0 && !is_shared_row(from) &&
              bytes >= 0 && bytes <= COPY_BYTES,
          "cp.async has a bad address or size");
    CHECK(running->copy_count < MOST_COPIES, "too many copies are under way");
    running->copies[running->copy_count++] = (copy){to, from, bytes};
    memset(to, POISON, COPY_BYTES);
}

static void finish_copies(void) {
    for (const copy *c = running->copies; c < running->copies + running->copy_count; c++) {
        memset(c->to, 0, COPY_BYTES);
        memcpy(c->to, c->from, (size_t)c->bytes);
    }
    running->copy_count = 0;
}

static void misaligned(const void *address, unsigned alignment) {
    stand_in_fail("%s: %p is not aligned to %u bytes", current->name, address, alignment);
}

machine stand_in_machine = {.barrier = barrier,
                            .join_warp = join_warp,
                            .start_copy = start_copy,
                            .finish_copies = finish_copies,
                            .misaligned = misaligned,
                            .from_f16 = ow_f16_to_f32,
                            .to_f16 = ow_f32_to_f16,
                            .to_bf16 = ow_f32_to_bf16};

static void thread_main(void) {
    current->kernel->run(current->arguments);
    CHECK(running->copy_count == 0, "a thread ends before its copies do");
    stop(ENDED);
}

// ---- The scheduler

// Gives the end of `bytes` bytes, which have a page that traps on either side.
static char *map_guarded(size_t bytes) {
    char *mapping = mmap(NULL, bytes + 2 * GUARD, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    REQUIRE(mapping != MAP_FAILED && mprotect(mapping + GUARD, bytes, PROT_READ | PROT_WRITE) == 0,
            "the host is out of memory");
    return mapping + GUARD + bytes;
}

static void make_threads(void) {
    shared_end = map_guarded(SHARED_BYTES);
    for (size_t i = 0; i < MOST_THREADS; i++) {
        // Staggered, or the tops of all the stacks would share one set of the cache.
        threads[i].stack = map_guarded(STACK_BYTES) - i * 320;
        threads[i].copies = all_copies[i];
    }
}

// Until all its lanes have ended or wait at a barrier. `order` permutes the lanes.
static thread_state run_warp(thread *lanes, unsigned order) {
    for (;;) {
        for (unsigned i = 0; i < WARP; i++) {
            running = &lanes[(i ^ order) % WARP];
            stand_in_machine.thread = running->index;
            fiber_switch(&scheduler, &running->fiber);
        }
        machine_lane *parts[WARP];
        for (int i = 0; i < WARP; i++) {
            CHECK(lanes[i].state == lanes[0].state, "the lanes of a warp have parted");
            parts[i] = lanes[i].lane;
        }
        if (lanes[0].state != AT_WARP_OPERATION)
            return lanes[0].state;
        for (int i = 0; i < WARP; i++)
            CHECK(parts[i]->operation == parts[0]->operation, "lanes meet in different operations");
        stand_in_run_warp_operation(parts);
    }
}

// Place `i` in one of 2 * count orders.
static unsigned shuffled(unsigned i, unsigned count, unsigned order) {
    unsigned rotated = (i + order / 2 % count) % count;
    return order % 2 ? count - 1 - rotated : rotated;
}

static void run_block(unsigned warps, unsigned order) {
    memset(stand_in_machine.shared, POISON, (size_t)(shared_end - (char *)stand_in_machine.shared));
    for (unsigned i = 0; i < warps * WARP; i++)
        threads[i].fiber = fiber_make(threads[i].stack, thread_main);
    for (unsigned ended = 0; ended < warps; order += 3) {
        for (unsigned i = 0; i < warps; i++)
            ended += run_warp(&threads[shuffled(i, warps, order) * WARP], order) == ENDED;
        CHECK(ended == 0 || ended == warps, "a warp ends while others wait at a barrier");
    }
}

void stand_in_run_grid(const stand_in_launch *launch) {
    if (!shared_end)
        make_threads();
    current = launch;
    stand_in_machine.grid_size = launch->grid;
    stand_in_machine.block_size = launch->block;
    stand_in_machine.shared = shared_end - ow_round_up(launch->shared_bytes, COPY_BYTES);
    unsigned count = launch->block.x * launch->block.y;
    for (unsigned i = 0; i < count; i++)
        threads[i].index = (machine_index){i % launch->block.x, i / launch->block.x};
    unsigned order = (unsigned)stand_in_counts.kernels_run * 2654435761U >> 16;
    for (unsigned i = 0; i < launch->grid.x; i++) {
        stand_in_machine.block.x = shuffled(i, launch->grid.x, order);
        run_block(count / WARP, order + i);
    }
}
