#include "training/setup/lora.h"

#include "core/base/text.h"

#include <math.h>

int ow_module_length(const char *name) {
    return (int)(strlen(name) - (ow_ends_with(name, ".weight") ? strlen(".weight") : 0));
}

// Merging an adapter into a head that is tied to an embedding would change the embedding too.
static bool can_adapt(const ow_setup *setup, size_t slot) {
    const ow_weight *weight = &setup->model->weights.items[slot];
    return setup->slots.items[slot].role == OW_FROZEN && weight->input_axis >= 0 &&
           !weight->is_table && ow_layer_inputs(weight) > 0 && ow_layer_outputs(weight) > 0 &&
           ow_layer_matrices(weight) > 0;
}

static ow_status choose_by_glob(ow_setup *setup, const char *glob, bool *chosen, ow_error *err) {
    ow_slot_list found = {0};
    OW_CHECK(ow_find_parameters(setup, glob, &found, err));
    bool has_layer = false;
    for (size_t i = 0; i < found.count; i++) {
        size_t slot = (size_t)(found.items[i] - setup->slots.items);
        if (slot < setup->model->weights.count && can_adapt(setup, slot))
            has_layer = chosen[slot] = true;
    }
    if (has_layer)
        return OW_OK;
    return ow_fail(
        err, OW_INVALID_MODEL,
        "'%s' matches no matrix of '%s' that LoRA can adapt: that of a linear layer or of experts, "
        "which is not tied to an embedding and does not train in full",
        glob, setup->model->label);
}

static ow_status add_matrix(ow_setup *setup, const char *layer, const char *ending,
                            const int64_t *shape, ow_dtype dtype, double bound, ow_error *err) {
    if (ow_shape_elements(2, shape) < 0)
        return ow_fail(err, OW_INVALID_MODEL, "an adapter for '%s' would be too large", layer);
    const char *name =
        ow_arena_format(&setup->arena, "%.*s%s", ow_module_length(layer), layer, ending);
    OW_CHECK(ow_add_fresh_slot(setup, name, ow_dense_view(NULL, dtype, 2, shape), bound, err));
    setup->slots.items[setup->slots.count - 1].is_adapter = true;
    return OW_OK;
}

// As in PEFT, A starts like the weight of an nn.Linear, and B at 0.
static ow_status add_adapter(ow_setup *setup, size_t slot, const char *name, ow_error *err) {
    const ow_weight *layer = &setup->model->weights.items[slot];
    // It is -1 if it overflows, which add_matrix refuses.
    int64_t rank =
        ow_shape_elements(2, (int64_t[]){setup->options.lora_rank, ow_layer_matrices(layer)});
    ow_dtype dtype = ow_wide_dtype(layer->info.dtype);
    setup->slots.items[slot].adapter = setup->slots.count;
    OW_CHECK(add_matrix(setup, name, OW_LORA_A, (int64_t[]){rank, ow_layer_inputs(layer)}, dtype,
                        1 / sqrt((double)ow_layer_inputs(layer)), err));
    return add_matrix(setup, name, OW_LORA_B, (int64_t[]){ow_layer_outputs(layer), rank}, dtype, 0,
                      err);
}

ow_status ow_add_adapters(ow_setup *setup, const char *const *globs, ow_error *err) {
    const ow_model *model = setup->model;
    bool takes_all = !globs || !*globs, *chosen = OW_NEW(&setup->arena, bool, model->weights.count);
    if (!chosen)
        return ow_out_of_memory(err);
    for (; globs && *globs; globs++)
        OW_CHECK(choose_by_glob(setup, *globs, chosen, err));
    size_t before = setup->slots.count;
    for (size_t i = 0; i < model->state_dict.count; i++) {
        const ow_state_entry *entry = &model->state_dict.items[i];
        size_t slot = (size_t)entry->weight;
        bool is_usual = can_adapt(setup, slot) && !model->weights.items[slot].is_in_head;
        if ((takes_all ? is_usual : chosen[slot]) && !setup->slots.items[slot].adapter)
            OW_CHECK(add_adapter(setup, slot, entry->name, err));
    }
    // A head may be random, and a change of low rank would leave most of it so.
    for (size_t i = 0; i < model->weights.count; i++) {
        const ow_weight *weight = &model->weights.items[i];
        ow_slot *slot = &setup->slots.items[i];
        if (weight->is_in_head && weight->is_parameter && !weight->is_frozen &&
            slot->role == OW_FROZEN && !slot->adapter)
            slot->role = OW_TRAINED;
    }
    if (setup->slots.count > before)
        return OW_OK;
    return ow_fail(err, OW_INVALID_MODEL, "'%s' has no frozen linear layer for LoRA to adapt",
                   model->label);
}
