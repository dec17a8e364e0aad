// Runs executables on one device. They take turns in one block of memory, and the plans for the
// latest batch shapes are kept, so that a steady step allocates nothing.
#pragma once

#include "core/runtime/executable.h"
#include "core/runtime/plan/plan.h"

enum { OW_KEPT_PLANS = 32 };

typedef struct ow_task_range {
    size_t start, end;
    ow_sequence *sequence;
} ow_task_range;

typedef struct ow_kept_plan {
    const ow_executable *executable; // NULL in a free entry.
    int64_t *sizes;                  // Of its symbols.
    ow_plan plan;
    OW_LIST(ow_task_range) ranges; // Each is made when it is first run.
    uint64_t last_use;
} ow_kept_plan;

typedef struct ow_runtime {
    ow_backend *backend;
    const ow_observer *observer; // May be NULL.
    void *block;
    size_t block_bytes;
    ow_kept_plan plans[OW_KEPT_PLANS];
    const ow_kept_plan *resident; // Whose literals the block holds.
    uint64_t clock;
    ow_arena prelude_memory;
    struct ow_runtime *next_lane; // See ow_runtime_lane.
} ow_runtime;

// One run, from its prelude to its results. It ends when the runtime begins another.
typedef struct ow_run {
    ow_runtime *runtime;
    ow_executable *executable;
    const ow_batch *batch;
    ow_view *prelude; // On the host. The graph's outputs for the host come first.
    ow_kept_plan *kept;
    bool is_loaded;
} ow_run;

// Runs that overlap each need a lane: a runtime with a block of its own. Lane 0 is `runtime`, and
// the others forget and release what it does. NULL when memory runs out.
ow_runtime *ow_runtime_lane(ow_runtime *runtime, int64_t index);

// Runs the prelude on a batch that the executable is bound to. The device does nothing yet.
OW_MUST_USE ow_status ow_run_begin(ow_runtime *runtime, ow_executable *executable,
                                   const ow_batch *batch, ow_run *run, ow_error *err);

// The bytes of the block that the run would need. It allocates nothing on the device.
OW_MUST_USE ow_status ow_run_measure(ow_run *run, const ow_view *states, size_t *bytes,
                                     ow_error *err);

// Plans, and sends the inputs. Each setting is a real or an integer, as its Input is. A second
// call before anything has run sends only the settings.
OW_MUST_USE ow_status ow_run_load(ow_run *run, const ow_view *states, const ow_number *settings,
                                  ow_error *err);
// For a run that is loaded, and whose states have other addresses than its plan last saw.
void ow_run_follow_states(ow_run *run);
// Sends one of the inputs that come from the caller or from another stage, if the graph reads it.
OW_MUST_USE ow_status ow_run_feed(const ow_run *run, ow_source source, int index, const void *data,
                                  ow_memory memory, ow_error *err);

// Starts the tasks of these phases, and need not wait for them.
OW_MUST_USE ow_status ow_run_phases(ow_run *run, ow_phase first, ow_phase last, ow_error *err);

// The same for the plan's tasks from `start` up to `end`.
OW_MUST_USE ow_status ow_run_tasks(ow_run *run, size_t start, size_t end, ow_error *err);
// The first task of this phase or a later one.
size_t ow_start_of_phase(const ow_run *run, int phase);

// The graph's output number `index`, on the device.
static inline const ow_view *ow_run_result(const ow_run *run, size_t index) {
    return &run->kept->plan.results[index];
}

// Waits for it, and copies it to the host.
OW_MUST_USE ow_status ow_run_fetch(const ow_run *run, size_t index, void *to, ow_error *err);

// Drops the plans of an executable that is about to be destroyed, or all of them for NULL.
void ow_runtime_forget(ow_runtime *runtime, const ow_executable *executable);
// Also makes the runtime look the states' addresses up again.
void ow_runtime_release_block(ow_runtime *runtime);
void ow_runtime_release(ow_runtime *runtime); // Leaves the back end to its owner.
