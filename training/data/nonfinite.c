#include "training/data/nonfinite.h"

#include <math.h>

// The least number that rounds to infinity in a type.
static double overflow_of(ow_dtype dtype) {
    switch (dtype) {
    case OW_F16: return 0x1.ffep15;
    case OW_BF16: return 0x1.ffp127;
    case OW_F32: return 0x1.ffffffp127;
    default: return INFINITY;
    }
}

// Without its sign, a float's bits rise with its size, and a NaN's lie above infinity's. So one
// loop over integers, which compilers vectorise, serves the types of each width.
#define DEFINE_SCAN(name, bits)                                                                    \
    static unsigned name(ow_dtype dtype, double overflow, const char *from, size_t bytes) {        \
        const bits unsigned_part = (bits) ~(bits)0 >> 1;                                           \
        bits limits[2], is_nan = 0, is_high = 0, is_low = 0;                                       \
        ow_store_numbers(dtype, (ow_number[]){{overflow}, {INFINITY}}, 2, limits, 1);              \
        const bits large = limits[0], infinite = limits[1];                                        \
        for (size_t i = 0; i < bytes / sizeof(bits); i++) {                                        \
            bits x;                                                                                \
            memcpy(&x, from + i * sizeof x, sizeof x);                                             \
            bits size = x & unsigned_part, overflows = (size >= large) & (size <= infinite);       \
            is_nan |= size > infinite;                                                             \
            is_high |= overflows & (x == size);                                                    \
            is_low |= overflows & (x != size);                                                     \
        }                                                                                          \
        return (unsigned)(is_nan << OW_NAN | is_high << OW_PLUS_INFINITY |                         \
                          is_low << OW_MINUS_INFINITY);                                            \
    }
DEFINE_SCAN(scan_16, uint16_t)
DEFINE_SCAN(scan_32, uint32_t)
DEFINE_SCAN(scan_64, uint64_t)

static unsigned scan(ow_dtype dtype, ow_dtype wanted, const char *from, size_t bytes) {
    return (dtype == OW_F32   ? scan_32
            : dtype == OW_F64 ? scan_64
                              : scan_16)(dtype, overflow_of(wanted), from, bytes);
}

ow_status ow_find_nonfinite(const ow_data *data, size_t input, int64_t row, ow_backend *backend,
                            unsigned *found, ow_error *err) {
    const ow_tensor *tensor = data->inputs[input];
    ow_dtype wanted = data->setup->inputs.items[input].dtype;
    *found = 0;
    if (!ow_is_float(tensor->dtype) || !tensor->data)
        return OW_OK;
    int is_split = ow_is_split(data, input);
    size_t bytes = (size_t)ow_shape_elements(tensor->rank - is_split, tensor->shape + is_split) *
                   ow_dtype_size(tensor->dtype);
    const char *from = (const char *)tensor->data + (is_split ? (size_t)row * bytes : 0);
    if (tensor->memory == OW_HOST_MEMORY) {
        *found = scan(tensor->dtype, wanted, from, bytes);
        return OW_OK;
    }
    char piece[1 << 16];
    for (size_t at = 0; at < bytes && !backend->is_host; at += sizeof piece) {
        size_t size = bytes - at < sizeof piece ? bytes - at : sizeof piece;
        OW_CHECK(backend->download(backend, piece, from + at, size, err));
        *found |= scan(tensor->dtype, wanted, piece, size);
    }
    return OW_OK;
}
