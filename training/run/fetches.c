#include "training/run/fetches.h"

#include "training/parallel/replicas.h"

#include <stdlib.h>

static bool is_in_main_graph(const ow_model *model, const char *name) {
    const ow_onnx_graph *graph = model->proto->graph;
    bool found = ow_onnx_weight_index(model, name) >= 0;
    for (size_t i = 0; i < model->inputs.count; i++)
        found |= strcmp(model->inputs.items[i].name, name) == 0;
    for (size_t i = 0; i < graph->n_node && !found; i++)
        for (size_t j = 0; j < graph->node[i]->n_output; j++)
            found |= strcmp(graph->node[i]->output[j], name) == 0;
    return found && *name;
}

void ow_release_fetches(ow_fetches *fetches) {
    for (size_t i = 0; fetches->tensors && i < fetches->count; i++)
        free((void *)fetches->tensors[i].data);
    ow_arena_release(&fetches->arena);
    *fetches = (ow_fetches){0};
}

static ow_status list_fetches(const ow_model *model, const char *const *names, ow_fetches *fetches,
                              ow_error *err) {
    for (; names && names[fetches->count]; fetches->count++)
        if (!is_in_main_graph(model, names[fetches->count]))
            return ow_fail(err, OW_INVALID_MODEL, "'%s' has no value named '%s' to fetch",
                           model->label, names[fetches->count]);
    fetches->capacities = OW_NEW(&fetches->arena, size_t, fetches->count);
    fetches->tensors = OW_NEW(&fetches->arena, ow_tensor, fetches->count);
    bool fits = fetches->capacities && fetches->tensors;
    for (size_t i = 0; fits && i < fetches->count; i++) {
        fetches->tensors[i].name = ow_arena_format(&fetches->arena, "%s", names[i]);
        fits = fetches->tensors[i].name != NULL;
    }
    return fits ? OW_OK : ow_out_of_memory(err);
}

ow_status ow_trainer_set_fetches(ow_trainer *trainer, const char *const *names, ow_error *err) {
    OW_ENTER(trainer, err);
    ow_fetches fetches = {0};
    ow_status status = list_fetches(trainer->setup.model, names, &fetches, err);
    if (status != OW_OK) {
        ow_release_fetches(&fetches);
        return status;
    }
    ow_forget_executables(trainer);
    ow_release_fetches(&trainer->fetches);
    trainer->fetches = fetches;
    return OW_OK;
}

const ow_tensor *ow_trainer_fetched(const ow_trainer *trainer, const char *name) {
    const ow_fetches *fetches = &trainer->fetches;
    for (size_t i = 0; fetches->are_current && i < fetches->count; i++)
        if (strcmp(fetches->tensors[i].name, name) == 0)
            return &fetches->tensors[i];
    return NULL;
}

static ow_status reserve(ow_fetches *fetches, size_t index, size_t bytes, size_t spare,
                         ow_error *err) {
    if (bytes < fetches->capacities[index])
        return OW_OK;
    void *larger = realloc((void *)fetches->tensors[index].data, bytes + spare + 1);
    if (!larger)
        return ow_out_of_memory(err);
    fetches->tensors[index].data = larger;
    fetches->capacities[index] = bytes + spare + 1;
    return OW_OK;
}

ow_status ow_reserve_fetches(ow_trainer *trainer, const ow_work *work, ow_error *err) {
    for (size_t i = 0; i < trainer->fetches.count; i++) {
        const ow_view *value = ow_run_result(&work->run, work->compiled.first_fetch + i);
        OW_CHECK(reserve(&trainer->fetches, i, ow_view_bytes(value), 0, err));
    }
    return OW_OK;
}

static ow_status keep(ow_fetches *fetches, size_t index, const ow_run *run, size_t output,
                      bool appends, ow_error *err) {
    ow_tensor *tensor = &fetches->tensors[index];
    const ow_view *part = ow_run_result(run, output), so_far = ow_tensor_view(tensor);
    size_t offset = appends ? ow_view_bytes(&so_far) : 0;
    OW_CHECK(reserve(fetches, index, offset + ow_view_bytes(part), offset, err));
    tensor->dtype = part->dtype;
    tensor->rank = part->rank;
    memcpy(tensor->shape, part->shape, sizeof part->shape);
    tensor->shape[0] += appends ? so_far.shape[0] : 0;
    return ow_run_fetch(run, output, (char *)tensor->data + offset, err);
}

ow_status ow_keep_fetches(ow_trainer *trainer, const ow_work *work, bool is_first_part,
                          ow_error *err) {
    const ow_compiled *compiled = &work->compiled;
    ow_fetches *fetches = &trainer->fetches;
    fetches->are_current = false;
    for (size_t i = 0; i < fetches->count; i++)
        OW_CHECK(keep(fetches, i, &work->run, compiled->first_fetch + i,
                      !is_first_part && compiled->fetch_has_rows[i], err));
    fetches->are_current = true;
    return OW_OK;
}

ow_status ow_join_fetches(ow_trainer *trainer, ow_group *group, bool has_own,
                          const ow_split_batch *split, ow_error *err) {
    ow_fetches *fetches = &trainer->fetches;
    fetches->are_current = false;
    for (size_t i = 0; i < fetches->count; i++) {
        ow_tensor *tensor = &fetches->tensors[i];
        ow_view own = has_own ? ow_tensor_view(tensor) : (ow_view){0}, joined;
        bool has_rows = split->work.compiled.fetch_has_rows[i];
        OW_CHECK(ow_group_broadcast(group, &has_rows, sizeof has_rows, 0, err));
        ow_status status = ow_join_tensor(group, &own, has_rows, &joined, err);
        free((void *)tensor->data);
        *tensor = ow_view_tensor(tensor->name, &joined);
        fetches->capacities[i] = joined.data ? ow_view_bytes(&joined) : 0;
        OW_CHECK(status);
    }
    fetches->are_current = true;
    return OW_OK;
}
