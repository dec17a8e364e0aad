#include "training/setup/lora.h"

#include "core/base/text.h"
#include "training/compile/forward.h"
#include "training/parallel/assemble.h"

#include <math.h>

static const ow_weight *weight_in(const ow_setup *setup, size_t slot) {
    return &setup->model->weights.items[slot];
}

static int64_t inputs_of(const ow_weight *layer) {
    return layer->info.shape[layer->input_axis];
}

static int64_t outputs_of(const ow_weight *layer) {
    return layer->info.shape[1 - layer->input_axis];
}

int ow_module_length(const char *name) {
    return (int)(strlen(name) - (ow_ends_with(name, ".weight") ? strlen(".weight") : 0));
}

// ---- Choosing

// Merging an adapter into a head that is tied to an embedding would change the embedding too.
static bool can_adapt(const ow_setup *setup, size_t slot) {
    const ow_weight *weight = weight_in(setup, slot);
    return setup->slots.items[slot].role == OW_FROZEN && weight->input_axis >= 0 &&
           !weight->is_table && inputs_of(weight) > 0 && outputs_of(weight) > 0;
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
    return ow_fail(err, OW_INVALID_MODEL,
                   "'%s' matches no matrix of '%s' that LoRA can adapt: that of a linear layer, "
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
    const ow_weight *layer = weight_in(setup, slot);
    int64_t rank = setup->options.lora_rank;
    ow_dtype dtype = ow_wide_dtype(layer->info.dtype);
    setup->slots.items[slot].adapter = setup->slots.count;
    OW_CHECK(add_matrix(setup, name, OW_LORA_A, (int64_t[]){rank, inputs_of(layer)}, dtype,
                        1 / sqrt((double)inputs_of(layer)), err));
    return add_matrix(setup, name, OW_LORA_B, (int64_t[]){outputs_of(layer), rank}, dtype, 0, err);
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
        if ((takes_all ? can_adapt(setup, slot) : chosen[slot]) &&
            !setup->slots.items[slot].adapter)
            OW_CHECK(add_adapter(setup, slot, entry->name, err));
    }
    if (setup->slots.count > before)
        return OW_OK;
    return ow_fail(err, OW_INVALID_MODEL, "'%s' has no frozen linear layer for LoRA to adapt",
                   model->label);
}

// ---- In the graph

ow_value ow_adapted(ow_graph *g, const ow_setup *setup, size_t slot, ow_value weight) {
    size_t adapter = setup->slots.items[slot].adapter;
    if (!adapter)
        return weight;
    ow_value a = ow_cast(g, ow_weight_input(g, setup, adapter), ow_dtype_of(weight));
    ow_value b =
        ow_times(g, ow_weight_input(g, setup, adapter + 1), ow_lora_scale(&setup->options));
    b = ow_cast(g, b, ow_dtype_of(weight));
    if (weight_in(setup, slot)->input_axis == 1)
        return ow_add(g, weight, ow_matmul(g, b, a));
    a = ow_transpose(g, a);
    return ow_add(g, weight, ow_matmul(g, a, ow_transpose(g, b)));
}

// ---- Merging

ow_status ow_low_rank_make(const ow_setup *setup, size_t slot, int64_t rank, double scale,
                           ow_arena *arena, ow_low_rank *out, ow_error *err) {
    const ow_weight *layer = weight_in(setup, slot);
    *out =
        (ow_low_rank){ow_dense_view(NULL, OW_F64, 2, (int64_t[]){rank, inputs_of(layer)}),
                      ow_dense_view(NULL, OW_F64, 2, (int64_t[]){outputs_of(layer), rank}), scale};
    out->a.data = OW_NEW(arena, char, ow_view_bytes(&out->a));
    out->b.data = OW_NEW(arena, char, ow_view_bytes(&out->b));
    return out->a.data && out->b.data ? OW_OK : ow_out_of_memory(err);
}

// Each element is summed in f64 and rounded once.
void ow_low_rank_add(const ow_low_rank *change, const ow_setup *setup, size_t slot,
                     const ow_view *to) {
    enum { PIECE = 256 };
    ow_view w = weight_in(setup, slot)->input_axis == 1 ? *to : ow_transposed_view(to);
    const double *a = change->a.data, *b = change->b.data;
    int64_t rank = change->a.shape[0], inputs = w.shape[1];
    for (int64_t first = 0; first < inputs; first += PIECE)
        for (int64_t row = 0; row < w.shape[0]; row++) {
            int64_t count = ow_min_i64(PIECE, inputs - first);
            void *piece = ow_view_at(&w, row * w.strides[0] + first * w.strides[1]);
            ow_number sums[PIECE];
            ow_load_numbers(w.dtype, piece, w.strides[1], count, sums);
            for (int64_t k = 0; k < rank; k++) {
                double factor = change->scale * b[row * rank + k];
                for (int64_t i = 0; i < count; i++)
                    sums[i].real += factor * a[k * inputs + first + i];
            }
            ow_store_numbers(w.dtype, sums, count, piece, w.strides[1]);
        }
}

ow_status ow_read_merged(ow_state *state, size_t slot, const ow_view *to, ow_error *err) {
    const ow_setup *setup = state->setup;
    size_t adapter = setup->slots.items[slot].adapter;
    OW_CHECK(ow_request(state, OW_WEIGHTS, slot, to, err));
    if (!adapter)
        return OW_OK;
    ow_status status = OW_OK;
    ow_arena arena = {0};
    ow_low_rank change;
    OW_TRY(ow_low_rank_make(setup, slot, setup->options.lora_rank, ow_lora_scale(&setup->options),
                            &arena, &change, err));
    OW_TRY(ow_request(state, OW_WEIGHTS, adapter, &change.a, err));
    OW_TRY(ow_request(state, OW_WEIGHTS, adapter + 1, &change.b, err));
    ow_low_rank_add(&change, setup, slot, to);
done:
    ow_arena_release(&arena);
    return status;
}
