#include "training/compile/update.h"

#include "training/compile/buffers.h"
#include "training/parallel/layout.h"
#include "training/setup/state.h"

// The tensor that an update moves: all of a slot's, or this replica's shard.
static int moved_index(const ow_setup *setup, int kind, size_t slot) {
    bool is_cut = setup->slots.items[slot].owner == OW_IN_SHARDS;
    return ow_state_index(setup, is_cut ? OW_SHARDS + kind : kind, slot);
}

static ow_value moved_input(ow_graph *g, const ow_setup *setup, int kind, size_t slot) {
    const ow_slot *held = &setup->slots.items[slot];
    if (kind == OW_WEIGHTS && held->owner != OW_IN_SHARDS)
        return ow_weight_input(g, setup, slot);
    ow_shard shard = ow_shard_of(setup, held, setup->replica);
    return ow_input(g, OW_FROM_STATE, moved_index(setup, kind, slot), ow_view_type(&shard.layout),
                    false);
}

ow_value ow_update_weights(ow_graph *g, const ow_setup *setup, const ow_value *gradients,
                           ow_value scale, ow_value squared_norm) {
    int moments = ow_moment_count(&setup->options);
    ow_parameter_update *updates = OW_SCRATCH(g, ow_parameter_update, setup->slots.count),
                        *next = updates;
    if (!gradients || !updates)
        return NULL;
    for (size_t i = 0; i < setup->slots.count; i++) {
        const ow_slot *slot = &setup->slots.items[i];
        if (!gradients[i])
            continue;
        *next = (ow_parameter_update){moved_input(g, setup, OW_WEIGHTS, i),
                                      {NULL},
                                      gradients[i],
                                      slot->rate_factor,
                                      slot->weight_decay};
        for (int m = 0; m < moments; m++)
            next->moments[m] = moved_input(g, setup, OW_MOMENTS + m, i);
        next++;
    }
    ow_update_inputs inputs = {ow_setting(g, OW_SETTING_LEARNING_RATE, OW_F32), scale,
                               .squared_norm = squared_norm};
    for (int m = 0; m < OW_MAX_MOMENTS; m++)
        inputs.corrections[m] = ow_setting(g, OW_SETTING_CORRECTIONS + m, OW_F32);
    ow_value norm = ow_build_update(g, &setup->options, &inputs, updates, (size_t)(next - updates));

    next = updates;
    for (size_t i = 0; i < setup->slots.count; i++) {
        if (!gradients[i])
            continue;
        ow_add_output(g, next->weight, NULL, moved_index(setup, OW_WEIGHTS, i));
        if (ow_has_narrow_copy(setup, &setup->slots.items[i]))
            ow_add_output(g, ow_cast(g, next->weight, setup->passes.half), NULL,
                          moved_index(setup, OW_NARROW_WEIGHTS, i));
        for (int m = 0; m < moments; m++)
            ow_add_output(g, next->moments[m], NULL, moved_index(setup, OW_MOMENTS + m, i));
        next++;
    }
    return norm;
}

// A weight that several stages hold counts in the first.
static ow_value squared_norm_of_all_ranks(ow_graph *g, const ow_setup *setup,
                                          const ow_value *sums) {
    ow_value *counted = OW_SCRATCH(g, ow_value, setup->slots.count);
    if (ow_failed(g))
        return ow_stand_in(g);
    for (size_t i = 0; i < setup->slots.count; i++)
        counted[i] = ow_first_stage(&setup->slots.items[i]) == setup->stage ? sums[i] : NULL;
    g->phase = OW_BACKWARD;
    g->origin = "gradient norm";
    ow_add_output(g, ow_squared_norm_of(g, counted, setup->slots.count), NULL, OW_TO_CALLER);
    g->phase = OW_UPDATE;
    return ow_input(g, OW_FROM_CALLER, 0, (ow_type){OW_F32}, false);
}

static void zero_sums(ow_graph *g, const ow_setup *setup, size_t index) {
    const ow_slot *slot = &setup->slots.items[index];
    ow_view held = ow_held_layout(setup, OW_GRADIENT_SUMS, slot);
    if (ow_is_present(&held))
        ow_add_output(g, ow_full(g, ow_view_type(&held), 0), NULL,
                      ow_state_index(setup, OW_GRADIENT_SUMS, index));
}

ow_value ow_apply_sums(ow_graph *g, const ow_setup *setup, const bool *reached) {
    ow_value *sums = OW_SCRATCH(g, ow_value, setup->slots.count);
    g->phase = OW_UPDATE;
    for (size_t i = 0; sums && i < setup->slots.count; i++)
        if (reached[i] && ow_is_updated_here(setup, &setup->slots.items[i]))
            sums[i] = moved_input(g, setup, OW_GRADIENT_SUMS, i);
    ow_value squares = ow_has_peers(setup) ? squared_norm_of_all_ranks(g, setup, sums) : NULL;
    ow_value norm =
        ow_update_weights(g, setup, sums, ow_setting(g, OW_SETTING_LOSS_SCALE, OW_F32), squares);
    for (size_t i = 0; i < setup->slots.count; i++)
        if (reached[i])
            zero_sums(g, setup, i);
    ow_apply_buffer_changes(g, setup, norm);
    return norm;
}
