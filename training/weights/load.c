#include "training/weights/load.h"

#include "training/parallel/sameness.h"
#include "training/parallel/settle.h"
#include "training/setup/names.h"
#include "training/trainer.h"
#include "training/weights/access.h"
#include "training/weights/match.h"
#include "training/weights/merge.h"

#include <stdlib.h>

// What becomes of one slot.
typedef struct assignment {
    const ow_named_weight *named;
    const ow_tensor *tensor; // Its new value, if it gets one,
    ow_low_rank change;      // and an adapter to merge into it, unless that has no data.
} assignment;

typedef struct loader {
    ow_trainer *trainer;
    const ow_setup *setup;
    ow_arena *arena;
    const ow_tensor *tensors;
    size_t count;
    double lora_scale;
    ow_matcher names;
    bool *is_used;    // By tensor.
    assignment *plan; // By slot.
    void *scratch[2]; // Each can hold any weight that is written.
    ow_error *err;
} loader;

// ---- Planning

static ow_status plan_merge(loader *l, const ow_named_weight *layer, const ow_tensor *a) {
    const ow_tensor *b = ow_matrix_for(&l->names, layer->info.name, OW_LORA_B);
    const ow_model *model = l->setup->model;
    const ow_weight *weight =
        layer->slot < model->weights.count ? &model->weights.items[layer->slot] : NULL;
    if (!b || a->rank != 2 || !weight || weight->input_axis < 0 || weight->is_table)
        return ow_fail(l->err, OW_INVALID_DATA,
                       "'%s' is not half of an adapter for a linear layer with a matrix of its own",
                       a->name);
    if (l->setup->options.lora_rank > 0)
        return ow_fail(l->err, OW_INVALID_DATA,
                       "it adapts '%s', which is no LoRA target of this run", layer->info.name);
    int axis = weight->input_axis;
    const int64_t *shape = weight->info.shape;
    ow_named_weight of_a = {{a->name, OW_F32, 2, {a->shape[0], shape[axis]}}};
    ow_named_weight of_b = {{b->name, OW_F32, 2, {shape[1 - axis], a->shape[0]}}};
    OW_CHECK(ow_check_fit(&of_a, a, l->err));
    OW_CHECK(ow_check_fit(&of_b, b, l->err));
    ow_low_rank *change = &l->plan[layer->slot].change;
    OW_CHECK(ow_low_rank_make(l->setup, layer->slot, a->shape[0], l->lora_scale, l->arena, change,
                              l->err));
    ow_view given_a = ow_tensor_view(a), given_b = ow_tensor_view(b);
    ow_view_copy(&given_a, &change->a);
    ow_view_copy(&given_b, &change->b);
    l->is_used[a - l->tensors] = l->is_used[b - l->tensors] = true;
    return OW_OK;
}

static ow_status plan_name(loader *l, const ow_named_weight *named) {
    const ow_tensor *a =
        l->lora_scale != 0 ? ow_matrix_for(&l->names, named->info.name, OW_LORA_A) : NULL;
    if (a && !l->setup->slots.items[named->slot].adapter)
        OW_CHECK(plan_merge(l, named, a));
    const ow_tensor *tensor = ow_tensor_for(&l->names, named->info.name);
    if (!tensor)
        return OW_OK;
    OW_CHECK(ow_check_fit(named, tensor, l->err));
    l->is_used[tensor - l->tensors] = true;
    assignment *planned = &l->plan[named->slot];
    if (!planned->tensor) {
        planned->named = named;
        planned->tensor = tensor;
    }
    return OW_OK;
}

static bool is_written(const assignment *planned) {
    return planned->tensor || planned->change.a.data;
}

static ow_view in_scratch(const loader *l, int which, size_t slot) {
    ow_view view = l->setup->slots.items[slot].layout;
    view.data = l->scratch[which];
    return view;
}

static ow_view lay_out(const loader *l, int which, const ow_named_weight *named,
                       const ow_tensor *tensor) {
    ow_view from = ow_in_slot_shape(named, tensor->data, tensor->dtype);
    ow_view to = in_scratch(l, which, named->slot);
    ow_view_copy(&from, &to);
    return to;
}

static ow_status check_tie(const loader *l, const ow_named_weight *named) {
    const assignment *planned = &l->plan[named->slot];
    const ow_tensor *tensor = ow_tensor_for(&l->names, named->info.name);
    if (!tensor || tensor == planned->tensor)
        return OW_OK;
    ow_view first = lay_out(l, 0, planned->named, planned->tensor);
    if (memcmp(first.data, lay_out(l, 1, named, tensor).data, ow_view_bytes(&first)) == 0)
        return OW_OK;
    return ow_fail(l->err, OW_INVALID_DATA,
                   "'%s' and '%s' differ, but are one weight in '%s'; export the model with these "
                   "weights in it",
                   planned->tensor->name, tensor->name, l->setup->model->label);
}

static ow_status make_plan(loader *l) {
    const ow_setup *setup = l->setup;
    if (!l->is_used || !l->plan)
        return ow_out_of_memory(l->err);
    OW_CHECK(ow_match_weights(setup, l->tensors, l->count, l->arena, &l->names, l->err));
    size_t largest = 1;
    for (size_t i = 0; i < setup->name_count; i++) {
        size_t slot = setup->names[i].slot, bytes = ow_view_bytes(&setup->slots.items[slot].layout);
        OW_CHECK(plan_name(l, &setup->names[i]));
        largest = is_written(&l->plan[slot]) && bytes > largest ? bytes : largest;
    }
    for (size_t i = 0; i < OW_COUNT(l->scratch); i++)
        if (!(l->scratch[i] = malloc(largest)))
            return ow_out_of_memory(l->err);
    for (size_t i = 0; i < setup->name_count; i++)
        OW_CHECK(check_tie(l, &setup->names[i]));
    for (size_t i = 0; i < l->count; i++) // Part of an adapter would be another model.
        if (!l->is_used[i] && strstr(l->tensors[i].name, ".lora_"))
            return ow_fail(l->err, OW_INVALID_DATA, "the model has no place for '%s'%s",
                           l->tensors[i].name,
                           l->lora_scale != 0 ? "" : "; load the adapter's folder");
    for (size_t slot = 0; slot < setup->slots.count; slot++)
        if (is_written(&l->plan[slot]))
            OW_CHECK(ow_prepare_to_write(l->trainer, slot, l->err));
    return OW_OK;
}

// ---- Writing

static ow_status write_slot(const loader *l, size_t slot) {
    ow_state *state = &l->trainer->state;
    const assignment *planned = &l->plan[slot];
    ow_view value = in_scratch(l, 0, slot);
    const ow_slot *held = &l->setup->slots.items[slot];
    if (ow_is_held(held) && !ow_is_in_stage(held, l->setup->stage)) // This only marks it.
        return ow_state_write(state, OW_WEIGHTS, slot, &value, l->err);
    if (planned->tensor)
        lay_out(l, 0, planned->named, planned->tensor);
    else
        OW_CHECK(ow_state_read(state, OW_WEIGHTS, slot, &value, l->err));
    if (planned->change.a.data)
        ow_low_rank_add(&planned->change, l->setup, slot, &value);
    return ow_state_write(state, OW_WEIGHTS, slot, &value, l->err);
}

// An adapter's file is not expected to have the model's weights, nor a model's to have adapters.
static void report(const loader *l, const char *source) {
    const ow_setup *setup = l->setup;
    ow_name_list missing = {0}, unknown = {0};
    for (size_t slot = 0; slot < setup->slots.count; slot++) {
        const ow_slot *own = &setup->slots.items[slot];
        size_t wanted = l->lora_scale != 0 ? own->adapter : slot;
        bool is_wanted = l->lora_scale != 0 ? own->adapter != 0 : !own->is_adapter;
        if (is_wanted && own->named && !l->plan[wanted].tensor)
            ow_mention(&missing, setup->slots.items[wanted].named->info.name);
    }
    for (size_t i = 0; i < l->count; i++)
        if (!l->is_used[i])
            ow_mention(&unknown, l->tensors[i].name);
    if (strcmp(l->names.ours.chars, l->names.theirs.chars) != 0 && l->lora_scale == 0)
        ow_log(&setup->logger, OW_LOG_INFO, "taking '%sNAME' of %s for '%sNAME'",
               l->names.theirs.chars, source, l->names.ours.chars);
    if (missing.count > 0)
        ow_log(&setup->logger, OW_LOG_WARNING, "missing from %s, and left unchanged: %s", source,
               ow_name_list_text(&missing).chars);
    if (unknown.count > 0)
        ow_log(&setup->logger, OW_LOG_WARNING, "in %s but not in the model, and ignored: %s",
               source, ow_name_list_text(&unknown).chars);
}

ow_status ow_take_weights(ow_trainer *trainer, const ow_tensor *tensors, size_t count,
                          double lora_scale, const char *source, ow_error *err) {
    ow_status status = OW_OK;
    ow_arena arena = {0};
    const ow_setup *setup = &trainer->setup;
    loader l = {trainer, setup, &arena, tensors, count, lora_scale, .err = err};
    l.is_used = OW_NEW(&arena, bool, count);
    l.plan = OW_NEW(&arena, assignment, setup->slots.count);
    OW_TRY(ow_require_stages(trainer, err));
    OW_TRY(ow_group_agree(trainer->layout.everyone, make_plan(&l), err));
    OW_TRY(ow_require_same_weights(setup->options.ranks, tensors, l.is_used, count, err));
    for (size_t slot = 0; slot < setup->slots.count; slot++)
        if (is_written(&l.plan[slot]))
            OW_TRY(ow_group_give_up(trainer->layout.everyone, write_slot(&l, slot), err));
    report(&l, source);
done:
    free(l.scratch[0]);
    free(l.scratch[1]);
    ow_arena_release(&arena);
    return status;
}

ow_status ow_trainer_set_weights(ow_trainer *trainer, const ow_tensor *tensors, size_t count,
                                 ow_error *err) {
    return ow_take_weights(trainer, tensors, count, 0, "the tensors", err);
}
