#include "core/base/file.h"

#include "core/base/numbers.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "files are read as little-endian");

ow_status ow_system_error(ow_error *err) {
    char text[128];
    if (errno == ENOMEM)
        return ow_out_of_memory(err);
    return ow_fail(err, OW_IO_ERROR, "%s", strerror_r(errno, text, sizeof text));
}

const char *ow_file_name(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

static ow_status require_regular(const struct stat *facts, ow_error *err) {
    if (S_ISREG(facts->st_mode))
        return OW_OK;
    return ow_fail(err, OW_IO_ERROR, "it is %s, not a file",
                   S_ISDIR(facts->st_mode) ? "a folder" : "a pipe or a device");
}

ow_status ow_file_open(const char *path, ow_file *out, ow_error *err) {
    *out = (ow_file){0};
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); // A pipe must not block.
    if (descriptor < 0)
        return ow_system_error(err);
    struct stat facts = {0};
    ow_status status =
        fstat(descriptor, &facts) == 0 ? require_regular(&facts, err) : ow_system_error(err);
    char *whole = status == OW_OK ? realpath(path, NULL) : NULL;
    if (status == OW_OK && !whole) // A file may have no name left, as one under /proc/self/fd.
        status = (whole = strdup(path)) ? OW_OK : ow_out_of_memory(err);
    if (status == OW_OK)
        *out = (ow_file){OW_OPEN,      descriptor,   NULL,          facts.st_size,
                         facts.st_dev, facts.st_ino, facts.st_mtim, whole};
    else
        close(descriptor);
    return status;
}

ow_status ow_file_map(ow_file *file, ow_error *err) {
    if (file->size > 0) {
        void *bytes = mmap(NULL, (size_t)file->size, PROT_READ, MAP_PRIVATE, file->descriptor, 0);
        if (bytes == MAP_FAILED)
            return ow_system_error(err);
        file->bytes = bytes;
    }
    close(file->descriptor);
    file->kind = file->size > 0 ? OW_MAPPED : OW_COPIED;
    return OW_OK;
}

ow_status ow_file_copy(ow_file *file, ow_error *err) {
    void *bytes = malloc((size_t)file->size + 1);
    ow_status status =
        bytes ? ow_file_read(file, 0, (size_t)file->size, bytes, err) : ow_out_of_memory(err);
    if (status != OW_OK) {
        free(bytes);
        return status;
    }
    close(file->descriptor);
    file->bytes = bytes;
    file->kind = OW_COPIED;
    return OW_OK;
}

static bool is_same_file(const ow_file *file, const struct stat *facts) {
    return facts->st_ino == file->inode && facts->st_dev == file->device;
}

ow_status ow_file_check(const ow_file *file, ow_error *err) {
    struct stat now;
    bool is_found = file->kind == OW_OPEN ? fstat(file->descriptor, &now) == 0
                                          : file->kind == OW_MAPPED && stat(file->path, &now) == 0;
    if (!is_found || !is_same_file(file, &now) ||
        (now.st_size == file->size && now.st_mtim.tv_sec == file->modified.tv_sec &&
         now.st_mtim.tv_nsec == file->modified.tv_nsec))
        return OW_OK;
    return ow_fail(err, OW_IO_ERROR,
                   "'%s' was overwritten while in use; write a new file and rename it instead",
                   file->path);
}

void ow_file_unload(const ow_file *file) {
    if (file->kind == OW_MAPPED)
        madvise((void *)file->bytes, (size_t)file->size, MADV_DONTNEED);
}

// Reads at least one byte, or returns 0 at the end of the file or -1 with errno set.
static ssize_t read_some(const ow_file *file, int64_t offset, size_t size, void *to) {
    enum { MAPPED_PIECE = 8 << 20 };
    if (file->kind == OW_OPEN)
        return TEMP_FAILURE_RETRY(pread(file->descriptor, to, size, offset));
    size_t piece = (size_t)ow_min_i64((int64_t)size, MAPPED_PIECE);
    memcpy(to, file->bytes + offset, piece);
    ow_file_unload(file);
    return (ssize_t)piece;
}

// The first check keeps a mapping from being read past its new end.
ow_status ow_file_read(const ow_file *file, int64_t offset, size_t size, void *to, ow_error *err) {
    bool is_inside = offset >= 0 && offset <= file->size && size <= (size_t)(file->size - offset);
    if (file->kind == OW_MAPPED)
        OW_CHECK(ow_file_check(file, err));
    size_t done = 0;
    for (ssize_t count = 1; is_inside && done < size && count > 0; done += (size_t)count)
        if ((count = read_some(file, offset + (int64_t)done, size - done, (char *)to + done)) < 0)
            return ow_system_error(err);
    OW_CHECK(ow_file_check(file, err));
    return done == size ? OW_OK : ow_fail(err, OW_IO_ERROR, "the file is cut off");
}

void ow_file_close(ow_file *file) {
    if (file->kind == OW_OPEN)
        close(file->descriptor);
    if (file->kind == OW_MAPPED)
        munmap((void *)file->bytes, (size_t)file->size);
    if (file->kind == OW_COPIED)
        free((void *)file->bytes);
    free(file->path);
    *file = (ow_file){0};
}

bool ow_file_is_at(const ow_file *file, const char *path) {
    struct stat facts;
    return stat(path, &facts) == 0 && is_same_file(file, &facts);
}

// ---- Writing

static int folder_length(const char *path) {
    return (int)(ow_file_name(path) - path);
}

// Beside the final file, since a rename cannot leave its file system.
static ow_status create_temporary(ow_draft *draft, ow_error *err) {
    for (unsigned attempt = 0;; attempt++) {
        char *name = NULL;
        if (asprintf(&name, "%.*s.onward-%d-%u.partial", folder_length(draft->path), draft->path,
                     (int)getpid(), attempt) < 0)
            return ow_out_of_memory(err);
        draft->stream = fopen(name, "wxe");
        if (draft->stream) {
            draft->temporary_path = name;
            return OW_OK;
        }
        ow_status status = errno == EEXIST ? OW_OK : ow_system_error(err);
        free(name);
        OW_CHECK(status);
    }
}

ow_status ow_draft_begin(const char *path, ow_draft *out, ow_error *err) {
    *out = (ow_draft){0};
    struct stat old = {0};
    bool exists = stat(path, &old) == 0;
    if (exists ? access(path, W_OK) != 0 : errno != ENOENT || !*ow_file_name(path))
        return ow_system_error(err);
    if (exists)
        OW_CHECK(require_regular(&old, err));
    out->path = exists ? realpath(path, NULL) : strdup(path); // A link stays a link.
    if (!out->path)
        return ow_system_error(err);
    OW_CHECK(create_temporary(out, err));
    if (exists) // Some file systems have no permissions to keep.
        (void)fchmod(fileno(out->stream), old.st_mode & ACCESSPERMS);
    return OW_OK;
}

ow_status ow_write(FILE *stream, const void *bytes, size_t size, ow_error *err) {
    return size == 0 || fwrite(bytes, size, 1, stream) == 1 ? OW_OK : ow_system_error(err);
}

// Makes a rename outlast a power cut, where the file system can. The file is in place either way.
static void sync_folder(const char *path) {
    char folder[PATH_MAX];
    snprintf(folder, sizeof folder, "%.*s.", folder_length(path), path);
    int descriptor = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (descriptor >= 0) {
        (void)fsync(descriptor);
        close(descriptor);
    }
}

ow_status ow_draft_sync(const ow_draft *draft, ow_error *err) {
    bool is_synced = fflush(draft->stream) == 0 && fsync(fileno(draft->stream)) == 0;
    return is_synced ? OW_OK : ow_system_error(err);
}

ow_status ow_draft_commit(ow_draft *draft, ow_error *err) {
    FILE *stream = draft->stream;
    OW_CHECK(ow_draft_sync(draft, err));
    draft->stream = NULL;
    if (fclose(stream) != 0 || rename(draft->temporary_path, draft->path) != 0)
        return ow_system_error(err);
    free(draft->temporary_path);
    draft->temporary_path = NULL;
    sync_folder(draft->path);
    return OW_OK;
}

void ow_draft_release(ow_draft *draft) {
    if (draft->stream)
        fclose(draft->stream);
    if (draft->temporary_path)
        unlink(draft->temporary_path);
    free(draft->temporary_path);
    free(draft->path);
    *draft = (ow_draft){0};
}

ow_status ow_check_writable(const char *path, ow_error *err) {
    if (!path)
        return ow_fail(err, OW_INVALID_ARGUMENT, "the path is NULL");
    ow_draft draft;
    ow_status status = ow_draft_begin(path, &draft, err);
    ow_draft_release(&draft);
    return ow_context(err, status, "cannot write '%s'", path);
}
