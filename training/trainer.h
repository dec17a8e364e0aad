// What a trainer holds.
#pragma once

#include "training/accumulate.h"
#include "training/checkpoint/checkpoint.h"
#include "training/parallel/cut.h"
#include "training/parallel/mailboxes.h"
#include "training/progress.h"
#include "training/run/ahead.h"
#include "training/run/fetches.h"
#include "training/setup/owner.h"
#include "training/setup/state.h"
#include "training/watch/profile.h"

// What the log has been told, so that it hears each thing once.
typedef struct ow_told {
    bool of_defaults, of_recomputing;
    int64_t most_parts;
} ow_told;

struct ow_trainer {
    ow_owner owner;
    ow_setup setup;
    ow_model *exported; // With the outputs that the options name, or NULL if they name none.
    ow_backend *backend;
    ow_layout layout;
    ow_cut cut; // These three are a pipeline's.
    ow_mailboxes mailboxes;
    ow_arena schedule_memory;
    ow_state state;
    ow_runtime runtime;
    ow_progress progress;
    int64_t schedule_end;
    ow_compiled compiled[OW_KEPT_EXECUTABLES]; // The latest used comes first.
    bool *reached;                             // See ow_compile.
    ow_pending pending;
    ow_arena suspect_memory;
    ow_halfway halfway;
    ow_ahead ahead;
    ow_fetches fetches;
    size_t update_bytes; // The block of OW_JOB_APPLY.
    bool has_measured_update;
    ow_told told;
    ow_arena call_memory, batch_memory; // Reset for each public call, and for each batch.
    ow_batch batch;
    ow_ranges ranges;
    ow_profile profile;
    ow_checkpoints checkpoints;
    bool is_fitting, has_finished;
};

// Fails unless this process can use the trainer. A forked child lets go of its parent's files.
OW_MUST_USE ow_status ow_claim_trainer(ow_trainer *trainer, ow_error *err);

// Every public call that can fail begins with this.
#define OW_ENTER(trainer, err)                                                                     \
    OW_CHECK(ow_claim_trainer(trainer, err));                                                      \
    OW_COUNT_CALL(&(trainer)->owner)

// Once it is known which stages hold each slot.
OW_MUST_USE ow_status ow_lay_out_state(ow_trainer *trainer, ow_error *err);

// Independent streams of random numbers from the one seed.
typedef enum ow_stream { OW_DROPOUT_STREAM, OW_SHUFFLE_STREAM, OW_INITIALISING_STREAM } ow_stream;
uint64_t ow_random_key(const ow_trainer *trainer, ow_stream stream, int64_t counter);
