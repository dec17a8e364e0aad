// A walk visits the pixels of one image, the target, and for each finds the pixels of another, the
// source, under its taps. Forwards, y is the target. Backwards it is x, whose pixels meet other
// taps in each phase of the strides: there is a walk for each phase, so no zero is ever multiplied.
#pragma once

#include "core/cpu/kernels/block.h"
#include "core/graph/window.h"

#define ow_walk_forwards OW_ISA(ow_walk_forwards)
#define ow_walk_count OW_ISA(ow_walk_count)
#define ow_walk_of OW_ISA(ow_walk_of)
#define ow_cursor_at OW_ISA(ow_cursor_at)
#define ow_list_taps OW_ISA(ow_list_taps)
#define ow_gather_patches OW_ISA(ow_gather_patches)

typedef struct ow_progression {
    int64_t first, step, count;
} ow_progression;

// Tap number t of target number i reads the source at start + i * stride + t * dilation.
typedef struct ow_walk_axis {
    ow_progression targets, taps;  // Among those of the whole target and the whole window,
    int64_t all_targets, all_taps; // which have so many.
    int64_t size, start, stride, dilation;
} ow_walk_axis;

typedef struct ow_walk {
    ow_block source, target; // A row is a pixel, counted through the batch.
    int64_t channels;        // Of one group of the source.
    int64_t batch, pixels, taps;
    bool takes_all_taps;
    ow_walk_axis axes[OW_WINDOW_AXES];
} ow_walk;

ow_walk ow_walk_forwards(const ow_geometry *geometry);
// The walks that together write the task's result, which is y or x.
int64_t ow_walk_count(const ow_task *task, const ow_geometry *geometry);
ow_walk ow_walk_of(const ow_task *task, const ow_geometry *geometry, int64_t index);

static inline ow_row ow_pixel_of(const ow_block *image, int64_t pixel, int64_t channel,
                                 int64_t count) {
    return (ow_row){ow_block_from(*image, pixel, channel).data, image->dtype, count};
}

// ---- Pixel by pixel

typedef struct ow_cursor {
    int64_t example, index[OW_WINDOW_AXES];
} ow_cursor;

ow_cursor ow_cursor_at(const ow_walk *walk, int64_t number);

static inline void ow_advance(const ow_walk *walk, ow_cursor *at) {
    for (int i = OW_WINDOW_AXES - 1; i >= 0; i--) {
        if (++at->index[i] < walk->axes[i].targets.count)
            return;
        at->index[i] = 0;
    }
    at->example++;
}

static inline int64_t ow_target_pixel(const ow_walk *walk, const ow_cursor *at) {
    int64_t pixel = at->example;
    for (int i = 0; i < OW_WINDOW_AXES; i++) {
        const ow_walk_axis *a = &walk->axes[i];
        pixel = pixel * a->all_targets + a->targets.first + at->index[i] * a->targets.step;
    }
    return pixel;
}

// The number in the whole window of the walk's tap at these places.
static inline int64_t ow_tap_number(const ow_walk *walk, const int64_t *places) {
    int64_t number = 0;
    for (int i = 0; i < OW_WINDOW_AXES; i++) {
        const ow_walk_axis *a = &walk->axes[i];
        number = number * a->all_taps + a->taps.first + places[i] * a->taps.step;
    }
    return number;
}

static inline void ow_tap_places(const ow_walk *walk, int64_t tap, int64_t *places) {
    for (int i = OW_WINDOW_AXES - 1; i >= 0; tap /= walk->axes[i--].taps.count)
        places[i] = tap % walk->axes[i].taps.count;
}

typedef struct ow_tap {
    int64_t number, offset; // In pixels of the source, from the list's origin.
} ow_tap;

// The taps of one target that lie inside the source. Begin with a `count` of 0.
typedef struct ow_tap_list {
    int64_t count, origin;
    ow_tap *taps; // With room for all.
} ow_tap_list;

void ow_list_taps(const ow_walk *walk, const ow_cursor *at, ow_tap_list *list);

// ---- As a matrix

enum { OW_MOST_PATCHES = 96 };

// A piece of the matrix with a row for each target and a column for each tap and channel.
typedef struct ow_patches {
    int64_t group, first, rows, k, depth;
} ow_patches;

// Up to a vector after each row is overwritten too.
void ow_gather_patches(const ow_walk *walk, const ow_patches *piece, float *to, int64_t stride);
