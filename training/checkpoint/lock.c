// A lock of fcntl would not keep apart two trainers of one process. One of flock lasts as long as
// anything refers to the open file, and a forked worker inherits every descriptor. So the only
// reference that is kept is a mapping, which can be left out of a fork.
#include "training/checkpoint/lock.h"

#include "core/base/file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

// A file, because NFS locks only what is open for writing. It stays: removing it would be a race.
static const char lock_name[] = ".onward-lock";

struct ow_lock {
    void *mapping;
    pid_t process; // In any other, something else may lie at that address.
    int shares;
};

static ow_status hold(int descriptor, ow_lock *lock, ow_error *err) {
    if (flock(descriptor, LOCK_EX | LOCK_NB) != 0)
        return errno == EWOULDBLOCK
                   ? ow_fail(err, OW_IO_ERROR,
                             "another run is using it; end that, or choose another folder")
                   : ow_system_error(err);
    void *mapping = mmap(NULL, 1, PROT_NONE, MAP_PRIVATE, descriptor, 0);
    if (mapping == MAP_FAILED)
        return ow_system_error(err);
    lock->mapping = mapping;
    return madvise(mapping, 1, MADV_DONTFORK) == 0 ? OW_OK : ow_system_error(err);
}

ow_status ow_lock_take(int folder, ow_lock **out, ow_error *err) {
    *out = NULL;
    ow_lock *lock = malloc(sizeof *lock);
    if (!lock)
        return ow_out_of_memory(err);
    *lock = (ow_lock){NULL, getpid(), 1};
    int descriptor = openat(folder, lock_name, O_RDWR | O_CREAT | O_CLOEXEC, DEFFILEMODE);
    ow_status status = descriptor >= 0 ? hold(descriptor, lock, err) : ow_system_error(err);
    if (descriptor >= 0)
        close(descriptor);
    if (status == OW_OK)
        *out = lock;
    else
        ow_lock_release(lock);
    return status;
}

ow_lock *ow_lock_share(ow_lock *lock) {
    lock->shares++;
    return lock;
}

void ow_lock_release(ow_lock *lock) {
    if (!lock || --lock->shares > 0)
        return;
    if (lock->mapping && lock->process == getpid())
        munmap(lock->mapping, 1);
    free(lock);
}
