#include "tests/fuzz/fuzz.h"

#include <math.h>
#include <stdlib.h>

bool succeeded(ow_status status, const ow_error *err) {
    if (status == OW_OK)
        return true;
    ow_error printable = *err;
    ow_make_printable(printable.message);
    if (err->status != status || !*err->message || strcmp(printable.message, err->message) != 0) {
        fprintf(stderr, "status %d came with status %d and '%s'\n", status, err->status,
                printable.message);
        abort();
    }
    if (getenv("ONWARD_FUZZ_MESSAGES"))
        puts(err->message);
    return false;
}

void try_reader(tensor_reader *read, const uint8_t *data, size_t size) {
    for (int turn = 0; turn < 2; turn++) {
        ow_error err = {0};
        ow_tensors *set = NULL;
        ow_file file = ow_file_in_memory(data, size);
        ow_table some = {0};
        bool is_read = succeeded(ow_tensors_create(&set, &err), &err) &&
                       ow_table_set(&some, &set->arena, "x", "x") &&
                       succeeded(read(&(ow_loading){set, turn ? &some : NULL, &err}, &file), &err);
        for (size_t i = 0; is_read && i < ow_tensors_count(set); i++) {
            ow_view view = ow_tensor_view(&ow_tensors_items(set)[i]);
            for (size_t at = 0; at < ow_view_bytes(&view); at++)
                (void)((const volatile char *)view.data)[at];
        }
        ow_tensors_destroy(set);
    }
}

int64_t odd_integer(test_random *random, int64_t old) {
    static const int bits[] = {4, 6, 8, 12, 16, 24, 30, 31, 32, 40, 48, 62, 63, 63, 63, 63, 63};
    uint64_t edge = (UINT64_C(1) << RANDOM_ITEM(random, bits)) - random_index(random, 3) + 1;
    switch (random_integer(random, 0, 6)) {
    case 0:
    case 1: return (int64_t)(one_in(random, 3) ? -edge : edge);
    case 2: return (int64_t)((uint64_t)old + (one_in(random, 2) ? 1 : UINT64_MAX));
    case 3: return random_integer(random, -9, 17);
    default: return random_integer(random, -1, 3);
    }
}

double odd_real(test_random *random) {
    static const double edges[] = {0.5,  -0.5,  1.5,      1e-9,      1e-40,
                                   3e38, -3e38, INFINITY, -INFINITY, NAN};
    return one_in(random, 2) ? RANDOM_ITEM(random, edges) : (double)odd_integer(random, 1);
}
