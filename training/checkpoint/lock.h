// Keeps a checkpoint's folder for one trainer. The system frees it when the process ends, however
// that happens, and a forked child has no share in it.
#pragma once

#include "core/base/status.h"

typedef struct ow_lock ow_lock;

// Of the folder that this descriptor has open. Fails at once if another trainer holds it.
OW_MUST_USE ow_status ow_lock_take(int folder, ow_lock **out, ow_error *err);
ow_lock *ow_lock_share(ow_lock *lock); // It is then held until both are released.
void ow_lock_release(ow_lock *lock);   // Accepts NULL.
