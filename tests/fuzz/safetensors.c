#include "core/io/format.h"
#include "tests/fuzz/fuzz.h"

static ow_status read_safetensors(const ow_loading *loading, const ow_file *file) {
    ow_format_guess guess; // A checkpoint's files are read whatever they look like.
    OW_CHECK(ow_guess_format(file, &guess, loading->err));
    return ow_read_safetensors(loading, file);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    try_reader(read_safetensors, data, size);
    return 0;
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t capacity, unsigned seed) {
    return mutate_safetensors(&(test_random){seed}, data, size, capacity);
}
