#include "training/checkpoint/folder.h"

#include "core/base/text.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#define PART_PREFIX "onward-save-"

const char *const ow_part_names[OW_PARTS] = {"weights", "first-moments", "second-moments",
                                             "best-weights", "manifest"};

static ow_text save_prefix(int64_t save, bool has_rank) {
    ow_text prefix = {0};
    ow_text_append(&prefix, PART_PREFIX "%06" PRId64 ".%s", save, has_rank ? "rank-" : "");
    return prefix;
}

ow_text ow_part_file_name(int64_t save, int rank, int part) {
    ow_text name = save_prefix(save, rank > 0);
    if (rank > 0)
        ow_text_append(&name, "%d.", rank);
    ow_text_append(&name, "%s.%s", ow_part_names[part],
                   part == OW_MANIFEST_PART ? "partial" : "safetensors");
    return name;
}

// Some file systems cannot sync a folder, and say so with EINVAL.
static ow_status sync_folder(int descriptor, ow_error *err) {
    return fsync(descriptor) == 0 || errno == EINVAL ? OW_OK : ow_system_error(err);
}

// ---- Claiming

// Opens the folder, and makes it and its parents where they are missing. Borrows `path` to cut.
static ow_status open_or_create(char *path, int *out, ow_error *err) {
    enum { FLAGS = O_RDONLY | O_DIRECTORY | O_CLOEXEC };
    *out = open(path, FLAGS);
    if (*out >= 0 || errno != ENOENT || !*path)
        return *out >= 0 ? OW_OK : ow_system_error(err);
    char *slash = strrchr(path, '/');
    bool is_cut = slash && slash != path;
    int parent = -1;
    if (is_cut)
        *slash = '\0';
    ow_status status = open_or_create(is_cut ? path : (char[]){slash ? '/' : '.', 0}, &parent, err);
    if (is_cut)
        *slash = '/';
    OW_CHECK(status);
    OW_TRY(mkdir(path, ACCESSPERMS) == 0 || errno == EEXIST ? OW_OK : ow_system_error(err));
    OW_TRY(sync_folder(parent, err));
    *out = open(path, FLAGS);
    status = *out >= 0 ? OW_OK : ow_system_error(err);
done:
    close(parent);
    return status;
}

static ow_status lock(ow_folder *folder, const ow_folder *sibling, ow_error *err) {
    if (faccessat(folder->descriptor, ".", W_OK, AT_EACCESS) != 0)
        return ow_system_error(err);
    if (!ow_folder_is_at(sibling, folder->path))
        return ow_lock_take(folder->descriptor, &folder->lock, err);
    folder->lock = ow_lock_share(sibling->lock);
    return OW_OK;
}

ow_status ow_folder_claim(const char *path, const ow_folder *sibling, ow_folder *out,
                          ow_error *err) {
    *out = (ow_folder){strdup(path), -1};
    ow_status status =
        out->path ? open_or_create(out->path, &out->descriptor, err) : ow_out_of_memory(err);
    if (status == OW_OK)
        status = lock(out, sibling, err);
    if (status != OW_OK)
        ow_folder_release(out);
    return status;
}

ow_status ow_folder_join(const char *path, ow_folder *out, ow_error *err) {
    *out = (ow_folder){strdup(path), -1};
    if (!out->path)
        return ow_out_of_memory(err);
    out->descriptor = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    ow_status status = out->descriptor >= 0 ? OW_OK : ow_system_error(err);
    if (status != OW_OK)
        ow_folder_release(out);
    return status;
}

bool ow_folder_is_at(const ow_folder *folder, const char *path) {
    struct stat own;
    return folder->path && fstat(folder->descriptor, &own) == 0 &&
           ow_file_is_at(&(ow_file){.device = own.st_dev, .inode = own.st_ino}, path);
}

void ow_folder_release(ow_folder *folder) {
    if (folder->path && folder->descriptor >= 0)
        close(folder->descriptor);
    ow_lock_release(folder->lock);
    free(folder->path);
    *folder = (ow_folder){0};
}

// ---- Reading

// Only the first save can be cut short before there is any manifest.
static ow_status refuse_later_saves(DIR *listing, ow_error *err) {
    for (;;) {
        errno = 0;
        const struct dirent *entry = readdir(listing);
        if (!entry)
            return errno ? ow_system_error(err) : OW_OK;
        if (ow_starts_with(entry->d_name, PART_PREFIX) &&
            strtoll(entry->d_name + strlen(PART_PREFIX), NULL, 10) > 1)
            return ow_fail(err, OW_INVALID_CHECKPOINT, "it holds '%s', but '%s' is missing",
                           entry->d_name, OW_MANIFEST_NAME);
    }
}

ow_status ow_folder_has_checkpoint(const char *path, bool *has, ow_error *err) {
    DIR *listing = opendir(path);
    if (!listing)
        return ow_system_error(err);
    struct stat facts;
    *has = fstatat(dirfd(listing), OW_MANIFEST_NAME, &facts, AT_SYMLINK_NOFOLLOW) == 0;
    ow_status status = *has || errno == ENOENT ? OW_OK : ow_system_error(err);
    if (!*has && status == OW_OK)
        status = refuse_later_saves(listing, err);
    closedir(listing);
    return status;
}

static bool is_missing(const char *path) {
    return access(path, F_OK) != 0 && errno == ENOENT;
}

ow_status ow_folder_require_checkpoint(const char *path, ow_error *err) {
    bool has = false;
    if (is_missing(path))
        return ow_fail(err, OW_NO_CHECKPOINT, "there is no such folder");
    OW_CHECK(ow_folder_has_checkpoint(path, &has, err));
    return has ? OW_OK
               : ow_fail(err, OW_NO_CHECKPOINT, "there is none: it has no '%s'", OW_MANIFEST_NAME);
}

ow_status ow_folder_open_file(const char *path, const char *name, ow_file *out, ow_error *err) {
    char *whole = NULL;
    if (asprintf(&whole, "%s/%s", path, name) < 0)
        return ow_out_of_memory(err);
    ow_status status = is_missing(whole) ? ow_fail(err, OW_INVALID_CHECKPOINT, "it is missing")
                                         : ow_file_open(whole, out, err);
    free(whole);
    return status;
}

// ---- Writing

ow_status ow_folder_begin_part(const ow_folder *folder, int64_t save, int rank, int part,
                               FILE **out, ow_error *err) {
    int descriptor = openat(folder->descriptor, ow_part_file_name(save, rank, part).chars,
                            O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, DEFFILEMODE);
    *out = descriptor < 0 ? NULL : fdopen(descriptor, "w");
    ow_status status = *out ? OW_OK : ow_system_error(err);
    if (!*out && descriptor >= 0)
        close(descriptor);
    return status;
}

ow_status ow_folder_end_part(FILE *stream, ow_status status, ow_error *err) {
    if (status == OW_OK && (fflush(stream) != 0 || fsync(fileno(stream)) != 0))
        status = ow_system_error(err);
    return fclose(stream) == 0 || status != OW_OK ? status : ow_system_error(err);
}

ow_status ow_folder_commit(const ow_folder *folder, int64_t save, bool *is_in_place,
                           ow_error *err) {
    int at = folder->descriptor;
    OW_CHECK(sync_folder(at, err)); // So that no power cut can leave a manifest without its files.
    *is_in_place =
        renameat(at, ow_part_file_name(save, 0, OW_MANIFEST_PART).chars, at, OW_MANIFEST_NAME) == 0;
    return *is_in_place ? sync_folder(at, err) : ow_system_error(err);
}

static void discard_rank(const ow_folder *folder, int64_t save, int rank) {
    for (int part = 0; part < OW_PARTS; part++)
        (void)unlinkat(folder->descriptor, ow_part_file_name(save, rank, part).chars, 0);
}

void ow_folder_discard(const ow_folder *folder, int64_t save) {
    discard_rank(folder, save, 0);
    ow_text prefix = save_prefix(save, true);
    DIR *listing = opendir(folder->path);
    for (const struct dirent *entry; listing && (entry = readdir(listing));)
        if (ow_starts_with(entry->d_name, prefix.chars))
            discard_rank(folder, save, (int)strtol(entry->d_name + strlen(prefix.chars), NULL, 10));
    if (listing)
        closedir(listing);
}
