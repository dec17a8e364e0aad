#include "tests/support/folder.h"

#include <dirent.h>
#include <ftw.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

static const char pattern[] = "/tmp/onward-test-XXXXXX";
static char scratch[sizeof pattern];

void enter_scratch_folder(void) {
    memcpy(scratch, pattern, sizeof pattern);
    ck_assert(mkdtemp(scratch) && chdir(scratch) == 0);
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place) {
    (void)status, (void)kind, (void)place;
    return remove(path);
}

void leave_scratch_folder(void) {
    ck_assert_int_eq(nftw(scratch, remove_entry, 4, FTW_DEPTH | FTW_PHYS), 0);
}

void use_scratch_folders(TCase *tests) {
    tcase_add_checked_fixture(tests, enter_scratch_folder, leave_scratch_folder);
}

void put_file(const char *path, const void *bytes, size_t size) {
    FILE *file = fopen(path, "w");
    ck_assert_msg(file && fwrite(bytes, 1, size, file) == size && fclose(file) == 0, "%s", path);
}

size_t get_file(const char *path, void *bytes, size_t capacity) {
    FILE *file = fopen(path, "r");
    ck_assert_msg(file, "there is no %s", path);
    size_t size = fread(bytes, 1, capacity, file);
    ck_assert(fgetc(file) == EOF && fclose(file) == 0);
    return size;
}

int count_files(const char *folder) {
    DIR *entries = opendir(folder);
    ck_assert(entries);
    int count = -2; // Itself and its parent.
    while (readdir(entries))
        count++;
    closedir(entries);
    return count;
}

// Check logs each assertion to a file, so there must be none while the limit holds.
void limit_file_size(int64_t bytes) {
    struct rlimit limit;
    signal(SIGXFSZ, SIG_IGN);
    getrlimit(RLIMIT_FSIZE, &limit);
    limit.rlim_cur = bytes < 0 ? limit.rlim_max : (rlim_t)bytes;
    setrlimit(RLIMIT_FSIZE, &limit);
}
