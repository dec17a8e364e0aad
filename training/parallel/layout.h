// Where a rank stands among the others. Rank r is stage r % stages of replica r / stages.
#pragma once

#include "training/parallel/communicator.h"

enum { OW_MAX_STAGES = 64 }; // A slot has a bit for each.

typedef struct ow_layout {
    ow_group *everyone;
    ow_group *pipeline; // This replica's stages, in order.
    ow_group *replicas; // This stage in every replica.
} ow_layout;
