// What the fuzzers share. A finding is whatever ends the process.
#pragma once

#include "core/base/numbers.h"
#include "core/io/readers.h"
#include "tests/support/random.h"

#include <jansson.h>

// libFuzzer's interface. Each fuzzer defines the first, and may define the next three.
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);
int LLVMFuzzerInitialize(int *argc, char ***argv);
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t capacity, unsigned seed);
size_t LLVMFuzzerCustomCrossOver(const uint8_t *data, size_t size, const uint8_t *other,
                                 size_t other_size, uint8_t *out, size_t capacity, unsigned seed);
size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t capacity);

// Whether a call that was given `err` succeeded. A failure without a clean message is a finding.
bool succeeded(ow_status status, const ow_error *err);

// Runs a reader on the bytes, with and without a list of names, and reads every element it gives.
typedef ow_status tensor_reader(const ow_loading *loading, const ow_file *file);
void try_reader(tensor_reader *read, const uint8_t *data, size_t size);

void remove_fences(void); // Those of watch_runs.c, before a trainer is destroyed.

// ---- Mutations. Those of a file return its new size, which is within the capacity.

static inline bool one_in(test_random *random, int64_t chances) {
    return random_integer(random, 1, chances) == 1;
}

static inline size_t random_index(test_random *random, size_t count) {
    return (size_t)random_integer(random, 0, (int64_t)count - 1);
}

// Mostly small or close to `old`, and otherwise at the edge of some type.
int64_t odd_integer(test_random *random, int64_t old);
double odd_real(test_random *random);

void mutate_json(test_random *random, json_t *root);
size_t mutate_safetensors(test_random *random, uint8_t *data, size_t size, size_t capacity);
// Changes an ONNX file's structure, and may take parts from the donor, which is another.
size_t mutate_model(test_random *random, uint8_t *data, size_t size, size_t capacity,
                    ow_file donor);
