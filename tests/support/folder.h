// Gives each test an empty working folder of its own, and ways to fill and examine it.
#pragma once

#include "tests/support/check.h"

void use_scratch_folders(TCase *tests);
// The same for a part of a test.
void enter_scratch_folder(void);
void leave_scratch_folder(void);

void put_file(const char *path, const void *bytes, size_t size);
size_t get_file(const char *path, void *bytes, size_t capacity); // Which must be enough.
int count_files(const char *folder);                             // Hidden ones too.

// Writes past `bytes` fail from now on, as on a full disk. -1 ends that.
void limit_file_size(int64_t bytes);
