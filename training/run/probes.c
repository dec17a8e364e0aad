// Runs the part of a forward pass that decides a shape. See core/runtime/readings.h.
#include "training/trainer.h"

// A copy of the list with room for `added` more.
static void *longer(ow_arena *arena, const void *items, size_t count, size_t added, size_t size) {
    void *copy = ow_arena_allocate(arena, count + added, size);
    return copy && count ? memcpy(copy, items, count * size) : copy;
}

ow_status ow_run_probe(ow_trainer *trainer, ow_work *probe, const ow_number *settings,
                       ow_error *err) {
    OW_CHECK(ow_work_load(trainer, probe, settings, err));
    OW_CHECK(ow_run_phases(&probe->run, OW_FORWARD, OW_FORWARD, err));
    ow_arena *arena = &trainer->batch_memory;
    ow_batch *batch = &trainer->batch;
    size_t had = batch->count + batch->found_count;
    size_t added = probe->compiled.executable->graph.outputs.count;
    batch->views = longer(arena, batch->views, had, added, sizeof *batch->views);
    batch->on_device = longer(arena, batch->on_device, had, added, sizeof *batch->on_device);
    if (!batch->views || !batch->on_device)
        return ow_out_of_memory(err);
    for (size_t i = 0; i < added; i++) {
        ow_view *found = &batch->views[had + i];
        *found = *ow_run_result(&probe->run, i);
        found->data = ow_arena_allocate(arena, ow_view_bytes(found), 1);
        if (!found->data)
            return ow_out_of_memory(err);
        OW_CHECK(ow_run_fetch(&probe->run, i, found->data, err));
    }
    batch->found_count += added;
    return OW_OK;
}
