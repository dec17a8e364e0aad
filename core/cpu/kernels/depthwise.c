// Convolution in which each channel has a filter of its own. There is no product to speak of, so
// the lanes are channels.
#include "core/cpu/kernels/convolution.h"

enum { PIECE = OW_TILE_VECTORS * OW_LANES }; // Channels whose sums are kept in registers.

// In these functions the usual `dtype` and `count` are constants.
OW_INLINE ow_row source_under(const ow_walk *walk, const ow_tap_list *list, int64_t tap,
                              int64_t channel, ow_dtype dtype, int64_t count) {
    ow_row x = ow_pixel_of(&walk->source, list->origin + list->taps[tap].offset, channel, count);
    return (ow_row){x.data, dtype, count};
}

OW_INLINE float *filters_of(const ow_filters *f, int64_t channel) {
    return ow_filter_row(f, 0, channel, 0) + channel % OW_PANEL;
}

OW_INLINE void apply_piece(const ow_walk *walk, const ow_filters *f, const ow_tap_list *list,
                           int64_t pixel, int64_t channel, ow_dtype dtype, int64_t count) {
    const float *filters = filters_of(f, channel);
    ow_vf sums[OW_TILE_VECTORS] = {0};
    for (int64_t tap = 0; tap < list->count; tap++) {
        ow_row x = source_under(walk, list, tap, channel, dtype, count);
        const float *w = filters + list->taps[tap].number * f->width;
        OW_UNROLL
        for (int64_t i = 0; i < OW_TILE_VECTORS; i++)
            if (i * OW_LANES < count)
                sums[i] =
                    ow_vf_fma(ow_row_get(x, i * OW_LANES), ow_vf_load(w + i * OW_LANES), sums[i]);
    }
    float *y = ow_pixel_of(&walk->target, pixel, channel, count).data;
    OW_UNROLL
    for (int64_t i = 0; i < OW_TILE_VECTORS; i++)
        if (i * OW_LANES < count)
            ow_vf_store_n(y + i * OW_LANES, count - i * OW_LANES, sums[i]);
}

OW_INLINE void correlate_piece(const ow_walk *walk, const ow_filters *f, const ow_tap_list *list,
                               int64_t pixel, int64_t channel, ow_dtype dtype, int64_t count) {
    float *filters = filters_of(f, channel);
    ow_row dy = {ow_pixel_of(&walk->target, pixel, channel, count).data, dtype, count};
    for (int64_t tap = 0; tap < list->count; tap++) {
        ow_row x = source_under(walk, list, tap, channel, dtype, count);
        float *dw = filters + list->taps[tap].number * f->width;
        OW_UNROLL
        for (int64_t at = 0; at < PIECE; at += OW_LANES)
            if (at < count)
                ow_vf_store(dw + at,
                            ow_vf_fma(ow_row_get(x, at), ow_row_get(dy, at), ow_vf_load(dw + at)));
    }
}

typedef void piece_function(const ow_walk *walk, const ow_filters *f, const ow_tap_list *list,
                            int64_t pixel, int64_t channel, ow_dtype dtype, int64_t count);

OW_INLINE void each_piece(const ow_walk *walk, const ow_filters *f, ow_range pixels, ow_tap *room,
                          piece_function *work) {
    ow_dtype dtype = walk->source.dtype;
    ow_tap_list list = {.taps = room};
    ow_cursor cursor = ow_cursor_at(walk, pixels.first);
    for (int64_t i = pixels.first; i < pixels.end; i++, ow_advance(walk, &cursor)) {
        ow_list_taps(walk, &cursor, &list);
        int64_t pixel = ow_target_pixel(walk, &cursor);
        int64_t channel = 0, whole = dtype == OW_F32 ? f->columns : 0;
        for (; channel + PIECE <= whole; channel += PIECE)
            work(walk, f, &list, pixel, channel, OW_F32, PIECE);
        for (; channel + PIECE / 2 <= whole; channel += PIECE / 2)
            work(walk, f, &list, pixel, channel, OW_F32, PIECE / 2);
        for (; channel < f->columns; channel += PIECE)
            work(walk, f, &list, pixel, channel, dtype, ow_min_i64(PIECE, f->columns - channel));
    }
}

static void apply_pixels(const void *context, ow_range pixels, void *workspace) {
    const ow_convolution c = *(const ow_convolution *)context;
    each_piece(&c.walk, &c.filters, pixels, workspace, apply_piece);
}

static void apply(const ow_convolution *c, ow_pool *pool) {
    ow_pool_split(pool, c->walk.pixels, (c->walk.taps + 1) * c->filters.columns, apply_pixels, c);
}

static void correlate_chunk(const void *context, int64_t chunk, void *workspace) {
    const ow_convolution c = *(const ow_convolution *)context;
    const ow_filters f = ow_chunk_filters(&c, chunk);
    memset(f.data, 0, (size_t)f.floats * sizeof(float));
    each_piece(&c.walk, &f, ow_part(c.walk.pixels, c.chunks, chunk), workspace, correlate_piece);
}

static void correlate(const ow_convolution *c, ow_pool *pool) {
    ow_pool_run(pool, c->chunks, correlate_chunk, c);
}

const ow_convolver ow_by_channels = {apply, correlate};
