#include "training/setup/state.h"

#include "core/io/tensors.h"
#include "core/onnx/storage.h"
#include "training/parallel/layout.h"

#include <math.h>
#include <stdlib.h>

#include "core/graph/scalar.h"

static const char *const kind_names[OW_STATE_KINDS] = {
    "the weights",   "the optimizer's state", "the optimizer's state", "the best weights",
    "the gradients", "the 16-bit weights",    "the buffers' changes"};

// An empty tensor takes room too, so that it has an address.
static size_t padded_bytes(const ow_view *view) {
    int64_t bytes = ow_max_i64((int64_t)ow_view_bytes(view), ow_is_present(view));
    return (size_t)ow_round_up(bytes, OW_BUFFER_ALIGNMENT);
}

bool ow_has_tensor(const ow_setup *setup, int kind, const ow_slot *slot) {
    if (kind == OW_WEIGHTS)
        return ow_is_held(slot);
    if (kind == OW_NARROW_WEIGHTS)
        return ow_has_narrow_copy(setup, slot);
    if (kind == OW_BEST_WEIGHTS)
        return setup->keeps_best && (slot->role == OW_TRAINED || slot->role == OW_UPDATED);
    if (kind == OW_BUFFER_CHANGES)
        return slot->role == OW_UPDATED;
    return slot->role == OW_TRAINED &&
           (kind == OW_GRADIENT_SUMS || kind - OW_MOMENTS < ow_moment_count(&setup->options));
}

ow_status ow_state_init(ow_state *state, const ow_setup *setup, ow_backend *backend,
                        ow_error *err) {
    *state = (ow_state){setup, backend};
    state->views = calloc(OW_VIEW_KINDS * setup->slots.count + 1, sizeof *state->views);
    state->marks = calloc(setup->slots.count + 1, sizeof *state->marks);
    return state->views && state->marks ? OW_OK : ow_out_of_memory(err);
}

ow_view ow_held_layout(const ow_setup *setup, int kind, const ow_slot *slot) {
    bool is_shared_out = ow_is_shared_out(setup, kind);
    if (!ow_has_tensor(setup, kind, slot) || !ow_is_in_stage(slot, setup->stage) ||
        (is_shared_out && !ow_has_shard(slot, setup->replica)))
        return (ow_view){0};
    ow_view held = is_shared_out ? ow_shard_of(setup, slot, setup->replica).layout : slot->layout;
    held.dtype = kind == OW_NARROW_WEIGHTS ? setup->passes.half : held.dtype;
    return held;
}

// Most views are absent, and cost no memory as long as they are not written.
static void set_view(ow_view *view, const ow_view *layout) {
    if (ow_is_present(view) || ow_is_present(layout))
        *view = *layout;
}

static void lay_out_slot(ow_state *state, int kind, size_t index) {
    const ow_setup *setup = state->setup;
    const ow_slot *slot = &setup->slots.items[index];
    ow_view held = ow_held_layout(setup, kind, slot),
            shard = ow_shard_of(setup, slot, setup->replica).layout;
    shard.dtype = held.dtype;
    set_view(&state->views[ow_state_index(setup, kind, index)], &held);
    if (ow_has_peers(setup))
        set_view(&state->views[ow_state_index(setup, OW_SHARDS + kind, index)], &shard);
    state->bytes[kind] += padded_bytes(&held);
}

void ow_state_lay_out(ow_state *state) {
    for (int kind = 0; kind < OW_STATE_KINDS; kind++)
        for (size_t i = 0; i < state->setup->slots.count; i++)
            lay_out_slot(state, kind, i);
    state->is_laid_out = true;
}

void ow_state_drop(ow_state *state, int kind) {
    if (state->memory[kind])
        state->backend->release(state->backend, state->memory[kind], state->bytes[kind]);
    state->memory[kind] = NULL;
}

void ow_keep_best_weights(ow_setup *setup, ow_state *state, bool keeps) {
    if (setup->keeps_best == keeps)
        return;
    ow_state_drop(state, OW_BEST_WEIGHTS);
    state->bytes[OW_BEST_WEIGHTS] = 0;
    setup->keeps_best = keeps;
    for (size_t i = 0; i < setup->slots.count; i++)
        lay_out_slot(state, OW_BEST_WEIGHTS, i);
}

void ow_state_release(ow_state *state) {
    for (int kind = 0; kind < OW_STATE_KINDS; kind++)
        ow_state_drop(state, kind);
    free(state->views);
    free(state->marks);
    *state = (ow_state){0};
}

// ---- Transfers

static ow_status host_twin(const ow_view *view, ow_dtype dtype, ow_view *twin, ow_error *err) {
    *twin = ow_dense_view(NULL, dtype, view->rank, view->shape);
    twin->data = calloc(ow_view_bytes(twin) + 1, 1);
    return twin->data ? OW_OK : ow_out_of_memory(err);
}

static bool is_laid_out_as(const ow_view *view, const ow_view *held) {
    return view->dtype == held->dtype && ow_view_is_dense(view);
}

// Whether the host can convert straight from and to the tensors of this kind.
static bool is_in_reach(const ow_state *state, int kind) {
    return state->backend->is_host && !ow_is_shared_out(state->setup, kind);
}

// Where this rank's shard of a slot begins in the whole.
static int64_t start_of_shard(const ow_state *state, size_t slot) {
    const ow_setup *setup = state->setup;
    return ow_shard_of(setup, &setup->slots.items[slot], setup->replica).first;
}

// What this rank holds of a dense host view of the whole tensor.
static void *held_part(const ow_state *state, int kind, size_t slot, const ow_view *whole) {
    return ow_view_at(whole,
                      ow_is_shared_out(state->setup, kind) ? start_of_shard(state, slot) : 0);
}

// A weight as it is before any step, into a host view that is dense.
static ow_status read_original(const ow_state *state, size_t slot, const ow_view *to,
                               ow_error *err) {
    const ow_model *model = state->setup->model;
    if (slot < model->weights.count)
        return ow_onnx_tensor_read(model, model->weights.items[slot].tensor, to->data, err);
    double bound = state->setup->slots.items[slot].bound;
    uint64_t key = ow_hash_of(state->random_key, slot);
    for (int64_t i = ow_view_elements(to); i-- > 0;) {
        double uniform = (double)(ow_hash_of(key, (uint64_t)i) >> 11) * 0x1p-53;
        ow_number noise = {.real = 2 * bound * uniform - bound};
        ow_store_numbers(to->dtype, &noise, 1, ow_view_at(to, i), 1);
    }
    return OW_OK;
}

static ow_status read_constant(const ow_state *state, size_t slot, const ow_view *to,
                               ow_error *err) {
    const ow_view *layout = &state->setup->slots.items[slot].layout;
    if (layout->data) {
        ow_view_copy(layout, to);
        return OW_OK;
    }
    if (is_laid_out_as(to, layout))
        return read_original(state, slot, to, err);
    ow_view twin;
    OW_CHECK(host_twin(layout, layout->dtype, &twin, err));
    ow_status status = read_original(state, slot, &twin, err);
    if (status == OW_OK)
        ow_view_copy(&twin, to);
    free(twin.data);
    return status;
}

ow_status ow_state_read(ow_state *state, int kind, size_t slot, const ow_view *to, ow_error *err) {
    if (state->setup->slots.items[slot].role == OW_CONSTANT)
        return read_constant(state, slot, to, err);
    OW_CHECK(ow_state_require(state, kind, err));
    ow_backend *backend = state->backend;
    const ow_view *held = ow_state_view(state, kind, slot);
    if (!ow_is_present(held))
        return OW_OK;
    if (is_laid_out_as(to, held))
        return backend->download(backend, held_part(state, kind, slot, to), held->data,
                                 ow_view_bytes(held), err);
    if (is_in_reach(state, kind)) {
        ow_view_copy(held, to);
        return OW_OK;
    }
    ow_view twin;
    OW_CHECK(host_twin(to, held->dtype, &twin, err));
    ow_status status = ow_state_read(state, kind, slot, &twin, err);
    if (status == OW_OK)
        ow_view_copy(&twin, to);
    free(twin.data);
    return status;
}

ow_status ow_state_read_range(ow_state *state, int kind, size_t index, int64_t first, int64_t count,
                              void *buffer, const void **out, ow_error *err) {
    const ow_model *model = state->setup->model;
    const ow_slot *slot = &state->setup->slots.items[index];
    *out = buffer;
    if (slot->role == OW_CONSTANT && !slot->layout.data)
        return ow_context(
            err,
            ow_onnx_tensor_read_part(model->weights.items[index].tensor, first, count, buffer, err),
            "reading tensor '%s' of '%s'", slot->name, model->label);
    if (slot->role == OW_CONSTANT) {
        *out = ow_view_at(&slot->layout, first);
        return OW_OK;
    }
    OW_CHECK(ow_state_require(state, kind, err));
    const ow_view *held = ow_state_view(state, kind, index);
    if (!state->backend->is_host)
        return state->backend->download(state->backend, buffer, ow_view_at(held, first),
                                        (size_t)count * ow_dtype_size(held->dtype), err);
    *out = ow_view_at(held, first);
    return OW_OK;
}

// In pieces, so that no lack of memory can stop a caller halfway through the weights.
static ow_status renew_narrow_copy(ow_state *state, size_t slot, const ow_view *dense,
                                   ow_error *err) {
    enum { PIECE = 1 << 15 };
    uint16_t piece[PIECE];
    const ow_view *copy = ow_state_view(state, OW_NARROW_WEIGHTS, slot);
    if (!state->memory[OW_NARROW_WEIGHTS] || !ow_is_present(copy))
        return OW_OK;
    for (int64_t at = 0, total = ow_view_elements(copy); at < total; at += PIECE) {
        int64_t count = ow_min_i64(PIECE, total - at);
        ow_view wide = ow_dense_view(ow_view_at(dense, at), dense->dtype, 1, &count);
        ow_view narrow = ow_dense_view(piece, copy->dtype, 1, &count);
        ow_view_copy(&wide, &narrow);
        OW_CHECK(state->backend->upload(state->backend, ow_view_at(copy, at), piece,
                                        ow_view_bytes(&narrow), err));
    }
    return OW_OK;
}

ow_status ow_state_write(ow_state *state, int kind, size_t slot, const ow_view *from,
                         ow_error *err) {
    return ow_state_write_from_set(state, kind, slot, NULL, from, err);
}

ow_status ow_state_write_from_set(ow_state *state, int kind, size_t slot, const ow_tensors *set,
                                  const ow_view *from, ow_error *err) {
    if (kind == OW_WEIGHTS)
        state->marks[slot] = (ow_weight_marks){.was_written = true, .differs_from_base = true};
    if (state->setup->slots.items[slot].role == OW_CONSTANT) {
        ow_view_copy(from, &state->setup->slots.items[slot].layout);
        return OW_OK;
    }
    OW_CHECK(ow_state_require(state, kind, err));
    ow_backend *backend = state->backend;
    const ow_view *held = ow_state_view(state, kind, slot);
    if (!ow_is_present(held))
        return OW_OK;
    if (is_in_reach(state, kind)) {
        if (from->data != held->data)
            ow_copy_from_set(set, from, held);
        return kind == OW_WEIGHTS ? renew_narrow_copy(state, slot, held, err) : OW_OK;
    }
    if (is_laid_out_as(from, held)) {
        ow_view own = *held;
        own.data = held_part(state, kind, slot, from);
        if (backend->is_host) {
            ow_copy_from_set(set, &own, held);
            return OW_OK;
        }
        if (kind == OW_WEIGHTS)
            OW_CHECK(renew_narrow_copy(state, slot, from, err));
        ow_status status = backend->upload(backend, held->data, own.data, ow_view_bytes(held), err);
        ow_tensors_unload(set);
        return status;
    }
    ow_view twin;
    OW_CHECK(host_twin(from, held->dtype, &twin, err));
    ow_view_copy(from, &twin);
    ow_status status = ow_state_write(state, kind, slot, &twin, err);
    free(twin.data);
    return status;
}

static ow_status load_weight(ow_state *state, size_t slot, ow_error *err) {
    const ow_model *model = state->setup->model;
    const ow_view *held = ow_state_view(state, OW_WEIGHTS, slot);
    ow_dtype dtype =
        slot < model->weights.count ? model->weights.items[slot].info.dtype : held->dtype;
    if (state->backend->is_host && held->dtype == dtype)
        return read_original(state, slot, held, err);
    ow_status status = OW_OK;
    ow_view stored = {0};
    OW_TRY(host_twin(held, dtype, &stored, err));
    OW_TRY(read_original(state, slot, &stored, err));
    OW_TRY(ow_state_write(state, OW_WEIGHTS, slot, &stored, err));
done:
    free(stored.data);
    return status;
}

static ow_status narrow_weight(ow_state *state, size_t slot, ow_error *err) {
    if (state->backend->is_host) {
        OW_CHECK(ow_state_require(state, OW_WEIGHTS, err));
        return renew_narrow_copy(state, slot, ow_state_view(state, OW_WEIGHTS, slot), err);
    }
    ow_status status = OW_OK;
    ow_view narrow = {0};
    OW_TRY(
        host_twin(ow_state_view(state, OW_WEIGHTS, slot), state->setup->passes.half, &narrow, err));
    OW_TRY(ow_state_read(state, OW_WEIGHTS, slot, &narrow, err));
    OW_TRY(ow_state_write(state, OW_NARROW_WEIGHTS, slot, &narrow, err));
done:
    free(narrow.data);
    return status;
}

// ---- Allocation

static ow_status allocate(ow_state *state, int kind, ow_error *err) {
    ow_backend *backend = state->backend;
    size_t bytes = state->bytes[kind];
    ow_status status = ow_allocate_if_free(backend, bytes, &state->memory[kind], err);
    if (status == OW_OUT_OF_MEMORY)
        return ow_fail(err, status, "%s: there is no room for %s: %s is needed and %s is free%s",
                       backend->description.chars, kind_names[kind],
                       ow_bytes_text((double)bytes).chars,
                       ow_bytes_text((double)backend->free_bytes(backend)).chars,
                       kind == OW_WEIGHTS ? "" : "; train fewer parameters");
    return status;
}

ow_status ow_state_require(ow_state *state, int kind, ow_error *err) {
    if (state->memory[kind] || state->bytes[kind] == 0)
        return OW_OK;
    OW_CHECK(allocate(state, kind, err));
    ow_status status = OW_OK;
    char *next = state->memory[kind];
    for (size_t i = 0; i < state->setup->slots.count && status == OW_OK; i++) {
        size_t slot = state->setup->order[i];
        ow_view *view = &state->views[ow_state_index(state->setup, kind, slot)];
        view->data = next;
        if (ow_has_peers(state->setup))
            state->views[ow_state_index(state->setup, OW_SHARDS + kind, slot)].data = ow_view_at(
                view, ow_is_shared_out(state->setup, kind) ? 0 : start_of_shard(state, slot));
        next += padded_bytes(view);
        if (kind == OW_WEIGHTS && ow_is_present(view))
            status = ow_context(err, load_weight(state, slot, err), "reading '%s' from '%s'",
                                state->setup->slots.items[slot].name, state->setup->model->label);
        if (kind == OW_WEIGHTS && ow_is_present(view))
            state->marks[slot].was_written = state->marks[slot].differs_from_base = false;
        if (kind == OW_NARROW_WEIGHTS && ow_is_present(view))
            status = narrow_weight(state, slot, err);
    }
    if (status != OW_OK)
        ow_state_drop(state, kind);
    return status;
}
