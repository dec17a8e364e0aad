// Finds the weights' file at a path, and loads it as a model's or an adapter's.
#include "core/base/file.h"
#include "training/trainer.h"
#include "training/weights/adapter.h"
#include "training/weights/load.h"

#include <errno.h>
#include <sys/stat.h>
#include <unistd.h>

// Hugging Face gives the file in a model's folder, or an adapter's, a fixed name.
static ow_status find_file(ow_arena *arena, const char *path, const char **out, ow_error *err) {
    struct stat facts;
    *out = path;
    if (stat(path, &facts) != 0)
        return ow_context(err, ow_system_error(err), "loading '%s'", path);
    if (!S_ISDIR(facts.st_mode))
        return OW_OK;
    const char *file = ow_arena_format(arena, "%s/" OW_ADAPTER_WEIGHTS, path);
    if (file && access(file, F_OK) != 0 && errno == ENOENT)
        file = ow_arena_format(arena, "%s/model.safetensors", path);
    if (!file)
        return ow_out_of_memory(err);
    *out = file;
    return OW_OK;
}

ow_status ow_trainer_load_weights(ow_trainer *trainer, const char *path, ow_error *err) {
    if (!path)
        return ow_fail(err, OW_INVALID_ARGUMENT, "ow_trainer_load_weights needs a path");
    ow_arena *arena = &trainer->call_memory;
    ow_arena_reset(arena);
    const char *file = NULL;
    ow_status status = find_file(arena, path, &file, err);
    const char *name = ow_file_name(file);
    const char *folder = ow_arena_format(arena, "%.*s", (int)(name - file), file);
    const char *source = ow_arena_format(arena, "'%s'", path);
    ow_tensors *set = NULL;
    if (status == OW_OK)
        status = folder && source ? ow_tensors_load(file, NULL, &set, err) : ow_out_of_memory(err);
    status = ow_group_agree(trainer->layout.everyone, status, err);
    if (status != OW_OK || !set) {
        ow_tensors_destroy(set);
        return status;
    }
    status = strcmp(name, OW_ADAPTER_WEIGHTS) == 0
                 ? ow_take_adapter(trainer, set, folder, source, err)
                 : ow_take_weights(trainer, ow_tensors_items(set), ow_tensors_count(set), 0, source,
                                   err);
    ow_tensors_destroy(set);
    return ow_context(err, status, "loading %s", source);
}
