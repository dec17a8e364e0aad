// Loads a checkpoint from memory, trains on from it and saves again. The mutator puts the checksums
// right, so that they hide nothing.
#include "tests/fuzz/fuzz.h"
#include "tests/support/model_case.h"
#include "training/checkpoint/manifest.h"

#include <stdlib.h>
#include <xxhash.h>

#define VERSION_1 ONWARD_SOURCE_DIR "/tests/training/checkpoint-1"

// In fp16 with a schedule, more of the progress matters.
static ow_trainer *trainers[2];
static ow_file seeds[2 * OW_COUNT(trainers)];

static bool stop_after_three(void *steps, const ow_step_info *info, int64_t total_steps) {
    (void)info, (void)total_steps;
    return ++*(int *)steps < 3;
}

static void train(ow_trainer *trainer, bool counts_epochs) {
    static const float x[3][4] = {{1, -2, 0.5f, 0}, {0.25f, 1, -1, 2}};
    static const int64_t labels[3] = {1, 0, 1};
    const ow_tensor data[] = {{"x", OW_F32, 2, {3, 4}, x}, {"labels", OW_I64, 1, {3}, labels}};
    ow_error err = {0};
    ow_fit_options fit = OW_FIT_OPTIONS_INIT;
    fit.batch_size = 2;
    *(counts_epochs ? &fit.epochs : &fit.steps) = 20;
    fit.resume = true;
    fit.on_step = stop_after_three;
    fit.context = &(int){0};
    fit.validation_data = data;
    fit.validation_count = OW_COUNT(data);
    fit.patience = 5;
    succeeded(ow_trainer_fit(trainer, data, OW_COUNT(data), &fit, &err), &err);
}

static ow_file save(ow_trainer *trainer) {
    ow_error err = {0};
    void *bytes = NULL;
    size_t size = 0;
    succeeded(ow_trainer_save_checkpoint_memory(trainer, &bytes, &size, &err), &err);
    return ow_file_in_memory(bytes, size);
}

int LLVMFuzzerInitialize(int *argc, char ***argv) {
    (void)argc, (void)argv;
    static ow_model *model;
    ow_trainer_options options = test_options();
    options.freeze = (const char *const[]){"w", NULL};
    if (ow_model_load(VERSION_1 "/model.onnx", &model, NULL) != OW_OK)
        abort();
    for (size_t i = 0; i < OW_COUNT(trainers); i++) {
        if (ow_trainer_create(model, &options, &trainers[i], NULL) != OW_OK ||
            ow_trainer_load_checkpoint(trainers[i], VERSION_1, NULL) != OW_OK)
            abort();
        seeds[2 * i] = save(trainers[i]);
        train(trainers[i], i);
        seeds[2 * i + 1] = save(trainers[i]);
        options.precision = OW_PRECISION_FP16;
        options.schedule = OW_SCHEDULE_COSINE;
        options.warmup_steps = 2;
    }
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    ow_error err = {0};
    ow_trainer *trainer = trainers[size % OW_COUNT(trainers)];
    if (!succeeded(ow_trainer_load_checkpoint_memory(trainer, data, size, &err), &err))
        return 0;
    for (size_t i = 0; ow_trainer_note_key(trainer, i); i++)
        (void)ow_trainer_note(trainer, ow_trainer_note_key(trainer, i));
    train(trainer, size / 2 % 2);
    free((void *)save(trainer).bytes);
    return 0;
}

// ---- Mutating

// Copies the files that the manifest lists, changes one or none, and lists them as they are now.
static void repack_files(test_random *random, json_t *manifest, ow_file old, FILE *out) {
    size_t index = 0;
    json_t *entry = NULL;
    json_array_foreach(json_object_get(manifest, "files"), index, entry) {
        uint8_t bytes[1024] = {0};
        size_t size = (size_t)json_integer_value(json_object_get(entry, "bytes"));
        if (size == 0 || size > sizeof bytes || (int64_t)size > old.size)
            return;
        memcpy(bytes, old.bytes, size);
        old.bytes += ow_round_up((int64_t)size, OW_PACKED_ALIGNMENT);
        old.size -= ow_round_up((int64_t)size, OW_PACKED_ALIGNMENT);
        if (one_in(random, 8))
            size = mutate_safetensors(random, bytes, size, sizeof bytes);
        fwrite(bytes, 1, (size_t)ow_round_up((int64_t)size, OW_PACKED_ALIGNMENT), out);
        json_object_set_new(entry, "bytes", json_integer((json_int_t)size));
        json_object_set_new(entry, "checksum",
                            json_string(ow_checksum_text(XXH3_64bits(bytes, size)).chars));
    }
}

static json_t *manifest_of(ow_file packed) {
    uint64_t length = UINT64_MAX;
    int64_t end = packed.size - (int64_t)sizeof length;
    json_t *manifest = NULL;
    if (end > 0)
        memcpy(&length, packed.bytes + end, sizeof length);
    if (end > 0 && length <= (uint64_t)end)
        manifest = json_loadb((const char *)packed.bytes + end - length, length, 0, NULL);
    json_object_del(manifest, "checksum");
    return manifest;
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t capacity, unsigned seed) {
    test_random random = {seed};
    ow_file old = one_in(&random, 20) ? RANDOM_ITEM(&random, seeds) : ow_file_in_memory(data, size);
    json_t *manifest = one_in(&random, 20) ? NULL : manifest_of(old);
    if (!manifest)
        return LLVMFuzzerMutate(data, size, capacity);
    char *packed = NULL, *text = NULL;
    size_t packed_size = 0;
    FILE *out = open_memstream(&packed, &packed_size);
    repack_files(&random, manifest, old, out);
    while (!one_in(&random, 2))
        mutate_json(&random, one_in(&random, 2) ? manifest : json_object_get(manifest, "progress"));
    if (json_object_size(manifest) > 0 && ow_manifest_print(manifest, &text, NULL) == OW_OK) {
        fputs(text, out);
        fwrite(&(uint64_t){strlen(text)}, sizeof(uint64_t), 1, out);
    }
    fclose(out);
    if (packed_size <= capacity)
        memcpy(data, packed, size = packed_size);
    free(packed);
    free(text);
    json_decref(manifest);
    return size;
}
