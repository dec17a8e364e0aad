// Linked into a test, this keeps its models and tensor files under $ONWARD_SEEDS, in a folder for
// each fuzzer. A model's row is only written, and not judged.
#include "core/io/format.h"
#include "tests/support/folder.h"
#include "tests/support/model_case.h"
#include "tests/support/text.h"

#include <stdlib.h>
#include <xxhash.h>

enum { LARGEST_SEED = 32 << 10 };

static void keep(const char *fuzzer, const void *bytes, size_t size) {
    ow_text path = {0};
    ow_text_append(&path, "%s/%s/%016" PRIx64, getenv("ONWARD_SEEDS"), fuzzer,
                   XXH3_64bits(bytes, size));
    if (size <= LARGEST_SEED)
        put_file(path.chars, bytes, size);
}

static void keep_file(const char *path) {
    static const char *const fuzzers[] = {[OW_ONNX_FORMAT] = "onnx",
                                          [OW_SAFETENSORS_FORMAT] = "safetensors",
                                          [OW_NPY_FORMAT] = "numpy",
                                          [OW_ZIP_FORMAT] = "numpy"};
    ow_file file;
    ow_format_guess guess;
    if (ow_file_open(path, &file, NULL) == OW_OK && ow_file_map(&file, NULL) == OW_OK &&
        ow_guess_format(&file, &guess, NULL) == OW_OK && fuzzers[guess.format])
        keep(fuzzers[guess.format], file.bytes, (size_t)file.size);
    ow_file_close(&file);
}

// NOLINTBEGIN(bugprone-reserved-identifier): the linker's names.
__typeof__(model_case_check) __wrap_model_case_check;
__typeof__(ow_model_load) __wrap_ow_model_load, __real_ow_model_load;
__typeof__(ow_tensors_load) __wrap_ow_tensors_load, __real_ow_tensors_load;

void __wrap_model_case_check(const model_case *row) {
    for (int variant = 0; variant < sweep_count(row->sweep); variant++) {
        ow_arena arena = {0};
        test_model model;
        size_t size = 0;
        const char *text = sweep_apply(&arena, row->text, row->sweep, variant);
        if (!strstr(text, "loss"))
            text = ow_arena_format(&arena, "%s; loss = ReduceSumSquare<keepdims=0>(y)", text);
        test_model_parse(text, OW_F32, &model);
        const void *bytes = test_model_bytes(&model, &size);
        keep("onnx", bytes, size);
        test_model_release(&model);
        ow_arena_release(&arena);
    }
}

ow_status __wrap_ow_model_load(const char *path, ow_model **out, ow_error *err) {
    keep_file(path);
    return __real_ow_model_load(path, out, err);
}

ow_status __wrap_ow_tensors_load(const char *path, const char *const *names, ow_tensors **out,
                                 ow_error *err) {
    keep_file(path);
    return __real_ow_tensors_load(path, names, out, err);
}
// NOLINTEND(bugprone-reserved-identifier)
