#include "training/weights/merge.h"

#include "training/parallel/assemble.h"

ow_status ow_low_rank_make(const ow_setup *setup, size_t slot, int64_t rank, double scale,
                           ow_arena *arena, ow_low_rank *out, ow_error *err) {
    const ow_weight *layer = &setup->model->weights.items[slot];
    *out = (ow_low_rank){ow_dense_view(NULL, OW_F64, 2, (int64_t[]){rank, ow_layer_inputs(layer)}),
                         ow_dense_view(NULL, OW_F64, 2, (int64_t[]){ow_layer_outputs(layer), rank}),
                         scale};
    out->a.data = OW_NEW(arena, char, ow_view_bytes(&out->a));
    out->b.data = OW_NEW(arena, char, ow_view_bytes(&out->b));
    return out->a.data && out->b.data ? OW_OK : ow_out_of_memory(err);
}

// Each element is summed in f64 and rounded once.
void ow_low_rank_add_at(const ow_low_rank *change, const ow_setup *setup, size_t slot,
                        int64_t first_row, int64_t first_column, const ow_view *to) {
    enum { PIECE = 256 };
    bool is_plain = setup->model->weights.items[slot].input_axis == 1;
    ow_view w = is_plain ? *to : ow_transposed_view(to);
    int64_t rank = change->a.shape[0], inputs = w.shape[1], all_inputs = change->a.shape[1];
    const double *a = ow_view_at(&change->a, is_plain ? first_column : first_row);
    const double *b = ow_view_at(&change->b, (is_plain ? first_row : first_column) * rank);
    for (int64_t first = 0; first < inputs; first += PIECE)
        for (int64_t row = 0; row < w.shape[0]; row++) {
            int64_t count = ow_min_i64(PIECE, inputs - first);
            void *piece = ow_view_at(&w, row * w.strides[0] + first * w.strides[1]);
            ow_number sums[PIECE];
            ow_load_numbers(w.dtype, piece, w.strides[1], count, sums);
            for (int64_t k = 0; k < rank; k++) {
                double factor = change->scale * b[row * rank + k];
                for (int64_t i = 0; i < count; i++)
                    sums[i].real += factor * a[k * all_inputs + first + i];
            }
            ow_store_numbers(w.dtype, sums, count, piece, w.strides[1]);
        }
}

ow_status ow_read_change(ow_state *state, size_t slot, ow_arena *arena, ow_low_rank *out,
                         ow_error *err) {
    const ow_setup *setup = state->setup;
    size_t adapter = setup->slots.items[slot].adapter;
    OW_CHECK(ow_low_rank_make(setup, slot, setup->options.lora_rank, ow_lora_scale(&setup->options),
                              arena, out, err));
    OW_CHECK(ow_request(state, OW_WEIGHTS, adapter, &out->a, err));
    return ow_request(state, OW_WEIGHTS, adapter + 1, &out->b, err);
}
