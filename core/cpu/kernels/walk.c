#include "core/cpu/kernels/walk.h"

static ow_block pixels_of(const ow_view *image) {
    return (ow_block){image->data, image->dtype, (int)ow_dtype_size(image->dtype),
                      image->shape[image->rank - 1], 1};
}

static ow_walk with_totals(ow_walk walk, const ow_geometry *g) {
    walk.pixels = walk.batch = g->batch;
    walk.taps = 1;
    for (int i = 0; i < OW_WINDOW_AXES; i++) {
        walk.pixels *= walk.axes[i].targets.count;
        walk.taps *= walk.axes[i].taps.count;
    }
    walk.takes_all_taps = walk.taps == g->taps;
    return walk;
}

ow_walk ow_walk_forwards(const ow_geometry *g) {
    ow_walk walk = {pixels_of(g->x), pixels_of(g->y), g->channels};
    for (int i = 0; i < OW_WINDOW_AXES; i++) {
        const ow_window_axis *a = &g->axes[i];
        walk.axes[i] =
            (ow_walk_axis){{0, 1, g->counts[i]}, {0, 1, a->taps}, g->counts[i], a->taps,
                           g->sizes[i],          -a->before,      a->stride,    a->dilation};
    }
    return with_totals(walk, g);
}

// The places phase, phase + stride and so on. The taps that fall on them recur with a period.
static ow_walk_axis phase_of(const ow_window_axis *a, int64_t size, int64_t count, int64_t phase) {
    int64_t first = 0, period = 1;
    while (first < a->taps && (phase + a->before - first * a->dilation) % a->stride != 0)
        first++;
    while (period < a->taps && period * a->dilation % a->stride != 0)
        period++;
    return (ow_walk_axis){{phase, a->stride, ow_ceil_div(size - phase, a->stride)},
                          {first, period, ow_ceil_div(a->taps - first, period)},
                          size,
                          a->taps,
                          count,
                          (phase + a->before - first * a->dilation) / a->stride,
                          1,
                          -period * a->dilation / a->stride};
}

static int64_t phases_along(const ow_geometry *g, int axis) {
    return ow_min_i64(g->axes[axis].stride, g->sizes[axis]);
}

int64_t ow_walk_count(const ow_task *task, const ow_geometry *g) {
    return g->y == task->outputs ? 1 : phases_along(g, 0) * phases_along(g, 1) * phases_along(g, 2);
}

ow_walk ow_walk_of(const ow_task *task, const ow_geometry *g, int64_t index) {
    if (g->y == task->outputs)
        return ow_walk_forwards(g);
    ow_walk walk = {pixels_of(g->y), pixels_of(g->x), g->features};
    for (int i = OW_WINDOW_AXES - 1; i >= 0; index /= phases_along(g, i--))
        walk.axes[i] = phase_of(&g->axes[i], g->sizes[i], g->counts[i], index % phases_along(g, i));
    return with_totals(walk, g);
}

// ---- Pixel by pixel

ow_cursor ow_cursor_at(const ow_walk *walk, int64_t number) {
    ow_cursor at;
    for (int i = OW_WINDOW_AXES - 1; i >= 0; number /= walk->axes[i--].targets.count)
        at.index[i] = number % walk->axes[i].targets.count;
    at.example = number;
    return at;
}

// Where the first tap of a target lies, and the pixel that would be.
typedef struct corner {
    int64_t at[OW_WINDOW_AXES], pixel;
} corner;

OW_INLINE corner corner_of(const ow_walk *walk, const ow_cursor *cursor) {
    corner c = {.pixel = cursor->example};
    for (int i = 0; i < OW_WINDOW_AXES; i++) {
        c.at[i] = walk->axes[i].start + cursor->index[i] * walk->axes[i].stride;
        c.pixel = (int64_t)((uint64_t)c.pixel * (uint64_t)walk->axes[i].size + (uint64_t)c.at[i]);
    }
    return c;
}

OW_INLINE bool is_inside(const ow_walk *walk, const corner *c, int axis, int64_t tap) {
    const ow_walk_axis *a = &walk->axes[axis];
    return (uint64_t)(c->at[axis] + tap * a->dilation) < (uint64_t)a->size;
}

OW_INLINE int64_t offset_of(const ow_walk *walk, const int64_t *places) {
    int64_t offset = 0;
    for (int i = 0; i < OW_WINDOW_AXES; i++)
        offset = offset * walk->axes[i].size + places[i] * walk->axes[i].dilation;
    return offset;
}

void ow_list_taps(const ow_walk *walk, const ow_cursor *at, ow_tap_list *list) {
    const corner c = corner_of(walk, at);
    const ow_walk_axis *axes = walk->axes;
    bool stays = list->count == walk->taps; // Away from the edges, every list is the same.
    for (int i = 0; i < OW_WINDOW_AXES; i++)
        stays &= is_inside(walk, &c, i, 0) && is_inside(walk, &c, i, axes[i].taps.count - 1);
    list->origin = c.pixel;
    if (stays)
        return;
    list->count = 0;
    int64_t t[OW_WINDOW_AXES];
    for (t[0] = 0; t[0] < axes[0].taps.count; t[0]++)
        for (t[1] = 0; is_inside(walk, &c, 0, t[0]) && t[1] < axes[1].taps.count; t[1]++)
            for (t[2] = 0; is_inside(walk, &c, 1, t[1]) && t[2] < axes[2].taps.count; t[2]++)
                if (is_inside(walk, &c, 2, t[2]))
                    list->taps[list->count++] =
                        (ow_tap){ow_tap_number(walk, t), offset_of(walk, t)};
}

// ---- As a matrix

// Columns of the matrix that lie side by side in the source too: the channels of one tap, or of all
// the neighbouring taps along the last axis.
typedef struct run {
    int64_t places[OW_WINDOW_AXES], channel, length;
} run;

static run run_at(const ow_walk *walk, const ow_patches *piece, int64_t k) {
    const ow_walk_axis *last = &walk->axes[OW_WINDOW_AXES - 1];
    run r = {.channel = piece->group * walk->channels + k % walk->channels};
    ow_tap_places(walk, k / walk->channels, r.places);
    bool joins = last->dilation == 1 && walk->channels == walk->source.row_stride;
    int64_t taps = joins ? last->taps.count - r.places[OW_WINDOW_AXES - 1] : 1;
    r.length = ow_min_i64(taps * walk->channels - k % walk->channels, piece->k + piece->depth - k);
    return r;
}

OW_INLINE void gather_run(const ow_walk *walk, ow_dtype dtype, const run *r, const corner *corners,
                          int64_t rows, float *to, int64_t stride) {
    const ow_walk_axis *last = &walk->axes[2];
    const ow_block source = walk->source;
    const int64_t width = source.row_stride, line = last->size * width, length = r->length;
    const int64_t shift = r->places[2] * last->dilation * width + r->channel;
    const int64_t offset = offset_of(walk, r->places);
    for (const corner *c = corners; c < corners + rows; c++, to += stride) {
        int64_t start = c->at[2] * width + shift; // Within the line of the source.
        int64_t first = ow_max_i64(-start, 0), end = ow_min_i64(length, line - start);
        if (!is_inside(walk, c, 0, r->places[0]) || !is_inside(walk, c, 1, r->places[1]))
            end = 0;
        if (end - first < length)
            OW_EACH_VECTOR(at, length)
                ow_vf_store(to + at, (ow_vf){0});
        if (end <= first)
            continue;
        ow_row from = {ow_block_from(source, c->pixel + offset, r->channel + first).data, dtype,
                       end - first};
        OW_EACH_VECTOR(at, from.length)
            ow_vf_store(to + first + at, ow_row_get(from, at));
    }
}

void ow_gather_patches(const ow_walk *walk, const ow_patches *piece, float *to, int64_t stride) {
    corner corners[OW_MOST_PATCHES];
    ow_cursor cursor = ow_cursor_at(walk, piece->first);
    for (int64_t row = 0; row < piece->rows; row++, ow_advance(walk, &cursor))
        corners[row] = corner_of(walk, &cursor);
    for (int64_t done = 0; done < piece->depth;) {
        run r = run_at(walk, piece, piece->k + done);
        if (walk->source.dtype == OW_F32)
            gather_run(walk, OW_F32, &r, corners, piece->rows, to + done, stride);
        else
            gather_run(walk, walk->source.dtype, &r, corners, piece->rows, to + done, stride);
        done += r.length;
    }
}
