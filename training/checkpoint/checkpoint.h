// Checkpoints, as the trainer and its runs see them. docs/checkpoints.md gives the format.
#pragma once

#include "training/checkpoint/folder.h"

typedef struct ow_checkpoints {
    struct json_t *notes; // NULL until there is one.
    // What the trainer holds locked: the folder of the ow_trainer_fit that is running, and the one
    // that the caller last saved in.
    ow_folder of_run, of_caller;
    const char *changed_option; // One in which the last that was loaded differs, or NULL.
} ow_checkpoints;

void ow_checkpoints_release(ow_checkpoints *checkpoints);

// Reads all that a save needs of the model's file, so that one is possible whatever becomes of
// that.
OW_MUST_USE ow_status ow_prepare_to_save(ow_trainer *trainer, ow_error *err);

// The first rank claims it, and the others join. Collective, like all that follows.
OW_MUST_USE ow_status ow_claim_together(ow_trainer *trainer, const char *path,
                                        const ow_folder *sibling, ow_folder *out, ow_error *err);

// Claims `of_run`. If there is a checkpoint, it is loaded, or refused unless the run `resumes`.
OW_MUST_USE ow_status ow_open_run_folder(ow_trainer *trainer, const char *path, bool resumes,
                                         bool *has_loaded, ow_error *err);
// Saves in a folder that the trainer has claimed.
OW_MUST_USE ow_status ow_save_in_folder(ow_trainer *trainer, const ow_folder *folder,
                                        ow_error *err);
