// Writes a checkpoint, a tensor at a time, into a folder or into memory.
#include "core/io/tensors.h"
#include "training/checkpoint/manifest.h"

#include <stdlib.h>
#include <xxhash.h>

// ---- One file of tensors

typedef struct part {
    ow_trainer *trainer;
    int kind;
    size_t *slots; // Of each tensor in the file.
    FILE *stream;
    XXH3_state_t *hash;
    int64_t bytes;
} part;

static ow_status read_tensor(void *context, size_t index, void *to, ow_error *err) {
    const part *p = context;
    ow_view view = p->trainer->setup.slots.items[p->slots[index]].layout;
    view.data = to;
    return ow_state_read(&p->trainer->state, p->kind, p->slots[index], &view, err);
}

static ssize_t hash_and_write(void *context, const char *bytes, size_t size) {
    part *p = context;
    XXH3_64bits_update(p->hash, bytes, size);
    p->bytes += (int64_t)size;
    return fwrite(bytes, size, 1, p->stream) == 1 ? (ssize_t)size : 0;
}

static bool has_part(const ow_trainer *trainer, int kind) {
    return kind - OW_MOMENTS < ow_moment_count(&trainer->setup.options);
}

// Writes the saved tensors of one kind, and lists their file in the manifest.
static ow_status write_part(ow_trainer *trainer, int kind, FILE *stream, json_t *manifest,
                            ow_error *err) {
    ow_status status = OW_OK;
    size_t slots = trainer->setup.slots.count, count = 0;
    ow_tensor *tensors = calloc(slots + 1, sizeof *tensors);
    part p = {trainer, kind, calloc(slots + 1, sizeof(size_t)), stream, XXH3_createState()};
    FILE *hashing = fopencookie(&p, "w", (cookie_io_functions_t){.write = hash_and_write});
    if (!tensors || !p.slots || !p.hash || !hashing)
        OW_TRY(ow_out_of_memory(err));
    setvbuf(hashing, NULL, _IONBF, 0);
    XXH3_64bits_reset(p.hash);
    for (size_t i = 0; i < slots; i++) {
        const ow_slot *slot = &trainer->setup.slots.items[i];
        if (!ow_is_saved(trainer, kind, i))
            continue;
        tensors[count] = (ow_tensor){slot->name, slot->layout.dtype, slot->layout.rank};
        memcpy(tensors[count].shape, slot->layout.shape, sizeof slot->layout.shape);
        p.slots[count++] = i;
    }
    OW_TRY(
        ow_safetensors_write(hashing, tensors, count, &(ow_tensor_reader){read_tensor, &p}, err));
    int64_t save = json_integer_value(json_object_get(manifest, "save"));
    json_t *file = json_pack("{s:s, s:s, s:I, s:s}", "name", ow_part_file_name(save, kind).chars,
                             "holds", ow_part_names[kind], "bytes", (json_int_t)p.bytes, "checksum",
                             ow_checksum_text(XXH3_64bits_digest(p.hash)).chars);
    if (json_array_append_new(json_object_get(manifest, "files"), file) != 0)
        status = ow_out_of_memory(err);
done:
    if (hashing)
        fclose(hashing);
    XXH3_freeState(p.hash);
    free(p.slots);
    free(tensors);
    return status;
}

static ow_status write_manifest(const json_t *manifest, FILE *stream, ow_error *err) {
    char *text = NULL;
    ow_status status = ow_manifest_print(manifest, &text, err);
    if (status == OW_OK)
        status = ow_write(stream, text, strlen(text), err);
    free(text);
    return status;
}

// ---- In a folder

// 0 if there has been none. A manifest that cannot be read is not ours to replace.
static ow_status last_save(const ow_folder *folder, int64_t *save, ow_error *err) {
    bool has = false;
    json_t *manifest = NULL;
    OW_CHECK(ow_folder_has_checkpoint(folder->path, &has, err));
    ow_status status = has ? ow_manifest_read(folder->path, &manifest, err) : OW_OK;
    *save = json_integer_value(json_object_get(manifest, "save"));
    json_decref(manifest);
    return status;
}

static ow_status write_files(ow_trainer *trainer, const ow_folder *folder, int64_t save,
                             ow_error *err) {
    ow_status status = OW_OK;
    json_t *manifest = NULL;
    FILE *stream = NULL;
    OW_TRY(ow_manifest_describe(trainer, save, &manifest, err));
    for (int kind = 0; kind < OW_TENSOR_PARTS && has_part(trainer, kind); kind++) {
        OW_TRY(ow_folder_begin_part(folder, save, kind, &stream, err));
        OW_TRY(ow_folder_end_part(stream, write_part(trainer, kind, stream, manifest, err), err));
    }
    OW_TRY(ow_folder_begin_part(folder, save, OW_MANIFEST_PART, &stream, err));
    OW_TRY(ow_folder_end_part(stream, write_manifest(manifest, stream, err), err));
done:
    json_decref(manifest);
    return status;
}

static ow_status replace_checkpoint(ow_trainer *trainer, const ow_folder *folder, ow_error *err) {
    int64_t last = 0;
    OW_CHECK(last_save(folder, &last, err));
    // A kill can leave the save before the last, or the start of the one after it, and no other.
    if (last > 1)
        ow_folder_discard(folder, last - 1);
    ow_folder_discard(folder, last + 1);
    bool is_in_place = false;
    ow_status status = write_files(trainer, folder, last + 1, err);
    if (status == OW_OK)
        status = ow_folder_commit(folder, last + 1, &is_in_place, err);
    if (!is_in_place)
        ow_folder_discard(folder, last + 1);
    else if (status == OW_OK && last > 0)
        ow_folder_discard(folder, last);
    return status;
}

ow_status ow_save_in_folder(ow_trainer *trainer, const ow_folder *folder, ow_error *err) {
    return ow_context(err, replace_checkpoint(trainer, folder, err), "saving a checkpoint in '%s'",
                      folder->path);
}

ow_status ow_trainer_save_checkpoint(ow_trainer *trainer, const char *folder, ow_error *err) {
    if (!folder)
        return ow_fail(err, OW_INVALID_ARGUMENT, "the checkpoint's folder is NULL");
    ow_checkpoints *held = &trainer->checkpoints;
    const ow_folder *sibling =
        ow_folder_is_at(&held->of_run, folder) ? &held->of_run : &held->of_caller;
    ow_folder claimed;
    OW_CHECK(ow_context(err, ow_folder_claim(folder, sibling, &claimed, err),
                        "saving a checkpoint in '%s'", folder));
    ow_folder_release(&held->of_caller);
    held->of_caller = claimed;
    return ow_save_in_folder(trainer, &claimed, err);
}

// ---- In memory

// The files, each padded; then the manifest, which is known only after them; then its length.
static ow_status write_packed(ow_trainer *trainer, FILE *stream, ow_error *err) {
    static const char zeros[OW_PACKED_ALIGNMENT];
    ow_status status = OW_OK;
    json_t *manifest = NULL;
    int64_t end = 0;
    OW_TRY(ow_manifest_describe(trainer, 1, &manifest, err));
    for (int kind = 0; kind < OW_TENSOR_PARTS && has_part(trainer, kind); kind++) {
        OW_TRY(write_part(trainer, kind, stream, manifest, err));
        end = ow_round_up(ftello(stream), OW_PACKED_ALIGNMENT);
        OW_TRY(ow_write(stream, zeros, (size_t)(end - ftello(stream)), err));
    }
    OW_TRY(write_manifest(manifest, stream, err));
    int64_t length = ftello(stream) - end;
    OW_TRY(ow_write(stream, &length, sizeof length, err));
done:
    json_decref(manifest);
    return status;
}

ow_status ow_trainer_save_checkpoint_memory(ow_trainer *trainer, void **bytes, size_t *size,
                                            ow_error *err) {
    char *buffer = NULL;
    FILE *stream = open_memstream(&buffer, size);
    ow_status status = stream ? write_packed(trainer, stream, err) : ow_out_of_memory(err);
    if (stream && (fclose(stream) != 0 || !buffer) && status == OW_OK)
        status = ow_out_of_memory(err);
    if (status != OW_OK) {
        free(buffer);
        buffer = NULL;
        *size = 0;
    }
    *bytes = buffer;
    return ow_context(err, status, "saving a checkpoint in memory");
}
