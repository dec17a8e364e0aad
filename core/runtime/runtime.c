#include "core/runtime/runtime.h"

#include "core/runtime/prelude.h"

#include <stdlib.h>

// ---- Kept plans

static void discard_sequences(ow_runtime *runtime, ow_kept_plan *kept) {
    for (size_t i = 0; i < kept->ranges.count; i++)
        runtime->backend->discard(runtime->backend, kept->ranges.items[i].sequence);
    kept->ranges.count = 0;
    if (runtime->resident == kept)
        runtime->resident = NULL;
}

static void drop(ow_runtime *runtime, ow_kept_plan *kept) {
    discard_sequences(runtime, kept);
    ow_plan_release(&kept->plan);
    *kept = (ow_kept_plan){0};
}

void ow_runtime_forget(ow_runtime *runtime, const ow_executable *executable) {
    for (ow_runtime *lane = runtime; lane; lane = lane->next_lane)
        for (ow_kept_plan *kept = lane->plans; kept < lane->plans + OW_KEPT_PLANS; kept++)
            if (kept->executable && (!executable || kept->executable == executable))
                drop(lane, kept);
}

static void release_own_block(ow_runtime *runtime) {
    for (int i = 0; i < OW_KEPT_PLANS; i++)
        discard_sequences(runtime, &runtime->plans[i]);
    runtime->backend->release(runtime->backend, runtime->block, runtime->block_bytes);
    runtime->block = NULL;
    runtime->block_bytes = 0;
}

void ow_runtime_release_block(ow_runtime *runtime) {
    for (ow_runtime *lane = runtime; lane; lane = lane->next_lane)
        release_own_block(lane);
}

void ow_runtime_release(ow_runtime *runtime) {
    if (runtime->backend) {
        ow_runtime_forget(runtime, NULL);
        ow_runtime_release_block(runtime);
    }
    ow_arena_release(&runtime->prelude_memory);
    while (runtime->next_lane) {
        ow_runtime *lane = runtime->next_lane;
        runtime->next_lane = lane->next_lane;
        ow_arena_release(&lane->prelude_memory);
        free(lane);
    }
}

ow_runtime *ow_runtime_lane(ow_runtime *runtime, int64_t index) {
    ow_runtime *lane = runtime;
    for (; index > 0; index--) {
        if (!lane->next_lane && !(lane->next_lane = calloc(1, sizeof *lane)))
            return NULL;
        lane = lane->next_lane;
        lane->backend = runtime->backend;
        lane->observer = runtime->observer;
    }
    return lane;
}

static bool is_plan_for(const ow_kept_plan *kept, const ow_executable *executable) {
    const ow_dims *dims = &executable->compilation.dims;
    bool matches = kept->executable == executable;
    for (size_t i = 0; matches && i < dims->symbols.count; i++)
        matches = kept->sizes[i] == dims->symbols.items[i]->value;
    return matches;
}

static ow_status make_plan(const ow_run *run, const ow_view *states, ow_kept_plan *kept,
                           ow_error *err) {
    const ow_dims *dims = &run->executable->compilation.dims;
    OW_CHECK(
        ow_plan_make(&run->executable->graph, run->runtime->backend, states, &kept->plan, err));
    kept->sizes = OW_NEW(&kept->plan.arena, int64_t, dims->symbols.count);
    if (!kept->sizes) {
        ow_plan_release(&kept->plan);
        return ow_out_of_memory(err);
    }
    for (size_t i = 0; i < dims->symbols.count; i++)
        kept->sizes[i] = dims->symbols.items[i]->value;
    kept->executable = run->executable;
    return OW_OK;
}

// The plan of a long loop has tens of thousands of tasks, and each takes more than a kilobyte. The
// latest few plans stay in any case, since a run may still hold one.
static void drop_surplus(ow_runtime *runtime) {
    enum { MOST_TASKS = 1 << 17, FEWEST_PLANS = 4 };
    for (;;) {
        size_t tasks = 0, count = 0;
        ow_kept_plan *oldest = NULL;
        for (ow_kept_plan *kept = runtime->plans; kept < runtime->plans + OW_KEPT_PLANS; kept++) {
            if (!kept->executable)
                continue;
            tasks += kept->plan.tasks.count;
            count++;
            oldest = oldest && oldest->last_use < kept->last_use ? oldest : kept;
        }
        if (tasks <= MOST_TASKS || count <= FEWEST_PLANS)
            return;
        drop(runtime, oldest);
    }
}

static ow_status find_plan(ow_run *run, const ow_view *states, ow_error *err) {
    ow_runtime *runtime = run->runtime;
    ow_kept_plan *oldest = runtime->plans, *kept = runtime->plans;
    for (; kept < runtime->plans + OW_KEPT_PLANS && !is_plan_for(kept, run->executable); kept++)
        oldest = kept->last_use < oldest->last_use ? kept : oldest;
    if (kept == runtime->plans + OW_KEPT_PLANS) {
        kept = oldest;
        drop(runtime, kept);
        drop_surplus(runtime);
        OW_CHECK(make_plan(run, states, kept, err));
    }
    kept->last_use = ++runtime->clock;
    run->kept = kept;
    return OW_OK;
}

// The old block goes first, so the two are never held together.
static ow_status grow_block(ow_runtime *runtime, size_t bytes, ow_error *err) {
    ow_backend *backend = runtime->backend;
    release_own_block(runtime);
    ow_status status = ow_allocate_if_free(backend, bytes, &runtime->block, err);
    if (status == OW_OUT_OF_MEMORY)
        return ow_fail(err, status,
                       "%s: this batch needs %s beside the weights and the optimizer's state, and "
                       "%s is free; lower the batch size or the length, or use more micro-batches",
                       backend->description.chars, ow_bytes_text((double)bytes).chars,
                       ow_bytes_text((double)backend->free_bytes(backend)).chars);
    runtime->block_bytes = status == OW_OK ? bytes : 0;
    return status;
}

static ow_status move_in(ow_runtime *runtime, ow_kept_plan *kept, ow_error *err) {
    ow_plan *plan = &kept->plan;
    if (!runtime->block || plan->bytes > runtime->block_bytes)
        OW_CHECK(grow_block(runtime, plan->bytes ? plan->bytes : 1, err));
    if (runtime->resident == kept)
        return OW_OK;
    runtime->resident = NULL;
    ow_plan_place(plan, runtime->block);
    OW_CHECK(runtime->backend->upload(runtime->backend, runtime->block, plan->literals,
                                      plan->literal_bytes, err));
    runtime->resident = kept;
    return OW_OK;
}

// ---- Runs

// The prelude reads on the host what the caller left on the device.
static ow_status bring_to_host(const ow_run *run, ow_view *views, ow_error *err) {
    ow_runtime *runtime = run->runtime;
    const ow_graph *prelude = &run->executable->prelude;
    for (size_t i = 0; i < prelude->nodes.count; i++) {
        const ow_node *node = prelude->nodes.items[i];
        ow_view *view = &views[node->attrs.index];
        if (node->op != OW_OP_Input || !run->batch->on_device[node->attrs.index])
            continue;
        view->data = ow_arena_allocate(&runtime->prelude_memory, ow_view_bytes(view), 1);
        if (!view->data)
            return ow_out_of_memory(err);
        OW_CHECK(runtime->backend->download(runtime->backend, view->data,
                                            run->batch->on_device[node->attrs.index],
                                            ow_view_bytes(view), err));
    }
    return OW_OK;
}

ow_status ow_run_begin(ow_runtime *runtime, ow_executable *executable, const ow_batch *batch,
                       ow_run *run, ow_error *err) {
    *run = (ow_run){runtime, executable, batch};
    ow_arena *memory = &runtime->prelude_memory;
    ow_arena_reset(memory);
    size_t count = batch->count + batch->found_count;
    ow_view *views = ow_arena_copy(memory, batch->views, count * sizeof *views);
    if (!views)
        return ow_out_of_memory(err);
    OW_CHECK(bring_to_host(run, views, err));
    return ow_run_prelude(&executable->prelude, views, memory, &run->prelude, err);
}

ow_status ow_run_measure(ow_run *run, const ow_view *states, size_t *bytes, ow_error *err) {
    OW_CHECK(find_plan(run, states, err));
    *bytes = run->kept->plan.bytes;
    return OW_OK;
}

static ow_status transfer(const ow_run *run, const ow_feed *feed, const void *from,
                          ow_memory memory, ow_error *err) {
    ow_backend *backend = run->runtime->backend;
    size_t bytes = ow_view_bytes(&feed->view);
    if (bytes == 0)
        return OW_OK;
    return (memory == OW_DEVICE_MEMORY ? backend->copy : backend->upload)(backend, feed->view.data,
                                                                          from, bytes, err);
}

static ow_status send(const ow_run *run, const ow_feed *feed, const ow_number *settings,
                      ow_error *err) {
    int index = feed->node->attrs.index;
    ow_number setting = {0};
    if (feed->node->op == OW_OP_Constant)
        return transfer(run, feed, feed->node->attrs.data, OW_HOST_MEMORY, err);
    switch (feed->node->attrs.source) {
    case OW_FROM_SETTING:
        ow_store_numbers(feed->view.dtype, &settings[index], 1, &setting, 1);
        return transfer(run, feed, &setting, OW_HOST_MEMORY, err);
    case OW_FROM_PRELUDE: return transfer(run, feed, run->prelude[index].data, OW_HOST_MEMORY, err);
    case OW_FROM_BATCH:
        if (run->batch->on_device[index])
            return transfer(run, feed, run->batch->on_device[index], OW_DEVICE_MEMORY, err);
        return transfer(run, feed, run->batch->views[index].data, OW_HOST_MEMORY, err);
    default: return OW_OK;
    }
}

ow_status ow_run_load(ow_run *run, const ow_view *states, const ow_number *settings,
                      ow_error *err) {
    OW_CHECK(find_plan(run, states, err));
    OW_CHECK(move_in(run->runtime, run->kept, err));
    for (size_t i = 0; i < run->kept->plan.feeds.count; i++) {
        const ow_feed *feed = &run->kept->plan.feeds.items[i];
        if (!run->is_loaded || feed->node->attrs.source == OW_FROM_SETTING)
            OW_CHECK(send(run, feed, settings, err));
    }
    run->is_loaded = true;
    return OW_OK;
}

void ow_run_follow_states(ow_run *run) {
    discard_sequences(run->runtime, run->kept);
    ow_plan_place(&run->kept->plan, run->runtime->block);
}

ow_status ow_run_feed(const ow_run *run, ow_source source, int index, const void *data,
                      ow_memory memory, ow_error *err) {
    for (size_t i = 0; i < run->kept->plan.feeds.count; i++) {
        const ow_feed *feed = &run->kept->plan.feeds.items[i];
        if (feed->node->attrs.source == source && feed->node->attrs.index == index)
            return transfer(run, feed, data, memory, err);
    }
    return OW_OK;
}

size_t ow_start_of_phase(const ow_run *run, int phase) {
    const ow_plan *plan = &run->kept->plan;
    size_t at = 0;
    while (at < plan->tasks.count && (int)plan->tasks.items[at].phase < phase)
        at++;
    return at;
}

ow_status ow_run_phases(ow_run *run, ow_phase first, ow_phase last, ow_error *err) {
    return ow_run_tasks(run, ow_start_of_phase(run, first), ow_start_of_phase(run, (int)last + 1),
                        err);
}

ow_status ow_run_tasks(ow_run *run, size_t start, size_t end, ow_error *err) {
    ow_backend *backend = run->runtime->backend;
    ow_kept_plan *kept = run->kept;
    if (start >= end)
        return OW_OK;
    size_t at = 0;
    while (at < kept->ranges.count &&
           (kept->ranges.items[at].start != start || kept->ranges.items[at].end != end))
        at++;
    if (at == kept->ranges.count &&
        !OW_PUSH(&kept->plan.arena, &kept->ranges, (ow_task_range){start, end}))
        return ow_out_of_memory(err);
    ow_sequence **sequence = &kept->ranges.items[at].sequence;
    if (!*sequence)
        OW_CHECK(
            backend->prepare(backend, kept->plan.tasks.items + start, end - start, sequence, err));
    run->is_loaded = false; // Tasks reuse the inputs' memory.
    const ow_observer *observer = run->runtime->observer;
    ow_status status = backend->run(backend, *sequence, observer, err);
    if (observer && observer->finish)
        observer->finish(observer->context);
    return status;
}

ow_status ow_run_fetch(const ow_run *run, size_t index, void *to, ow_error *err) {
    ow_backend *backend = run->runtime->backend;
    const ow_view *result = ow_run_result(run, index);
    return backend->download(backend, to, result->data, ow_view_bytes(result), err);
}
