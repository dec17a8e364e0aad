// What a trainer holds, and the steps that its public functions share.
#pragma once

#include "core/runtime/runtime.h"
#include "optimizers/scaler.h"
#include "training/checkpoint/checkpoint.h"
#include "training/compile.h"
#include "training/data.h"
#include "training/profile.h"
#include "training/state.h"

enum { OW_KEPT_EXECUTABLES = 16 };

#define OW_MAX_COUNT (INT64_C(1) << 53) // Every reader of JSON keeps a count up to this exact.

// The run of ow_trainer_fit that is under way, or was last.
typedef struct ow_run_record {
    int64_t first_step, first_update, first_epoch;             // The progress at its start.
    int64_t examples, data_checksum, batch_size, keeps_order;  // To tell of a change on resuming.
    int64_t validated_step, best_step, validations_since_best; // Step 0 stands for none.
    double best_loss;
} ow_run_record;

// How far training has come. With the state, it decides every later step. Each field has a row in
// training/checkpoint/manifest.c.
typedef struct ow_progress {
    int64_t steps;    // Skipped ones included. With the seed, it decides the dropout masks.
    int64_t updates;  // The steps that moved the weights. It drives the schedule.
    int64_t failures; // Steps in a row whose gradients were not finite, with no cure left.
    ow_scaler scaler;
    int64_t epoch, examples_taken; // ow_trainer_fit's place in its data.
    ow_run_record run;
} ow_progress;

struct ow_trainer {
    ow_setup setup;
    ow_model *exported; // With the outputs that the options name, or NULL if they name none.
    ow_backend *backend;
    ow_state state;
    ow_runtime runtime;
    ow_progress progress;
    int64_t schedule_end;
    ow_compiled compiled[OW_KEPT_EXECUTABLES]; // The latest used comes first.
    bool *reached;                             // See ow_compile.
    bool has_warned_of_loss, has_warned_of_parts;
    ow_arena call_memory, batch_memory; // Reset for each public call, and for each batch.
    ow_batch batch;
    ow_ranges ranges;
    ow_profile profile;
    ow_checkpoints checkpoints;
    bool is_fitting;
};

// Begins a public call that takes tensors.
OW_MUST_USE ow_status ow_take_data(ow_trainer *trainer, ow_job job, const ow_tensor *tensors,
                                   size_t count, ow_data *out, ow_error *err);

// A job that has been compiled for some rows, and whose prelude has passed them.
typedef struct ow_work {
    ow_compiled compiled;
    ow_run run;
} ow_work;

// `data` is NULL for a job that has no batch. Beginning one piece of work ends the one before.
OW_MUST_USE ow_status ow_work_begin(ow_trainer *trainer, ow_job job, const ow_data *data,
                                    ow_rows rows, ow_work *work, ow_error *err);
OW_MUST_USE ow_status ow_work_run(ow_trainer *trainer, ow_work *work, const ow_number *settings,
                                  ow_error *err);

// Adds the named outputs of work that has run.
OW_MUST_USE ow_status ow_collect_results(const ow_work *work, ow_tensors *set, ow_error *err);

// A batch, taken in parts whose results add up to the whole's.
typedef struct ow_split_batch {
    ow_job job;
    const ow_data *data;
    ow_rows rows;
    int64_t parts;
    ow_number settings[OW_SETTING_COUNT];
    ow_work work; // The latest part's.
    bool has_labels;
    double report[OW_REPORT_LENGTH]; // Summed over the parts.
    double *tallies;                 // Likewise, with a row for each class. May be NULL.
    int64_t classes;
} ow_split_batch;

// Checks every part, and counts their labels. The settings are those of the trainer's next step.
OW_MUST_USE ow_status ow_split_begin(ow_trainer *trainer, ow_job job, const ow_data *data,
                                     ow_rows rows, int64_t parts, ow_split_batch *split,
                                     ow_error *err);
OW_MUST_USE ow_status ow_split_run(ow_trainer *trainer, ow_split_batch *split, ow_error *err);

// Checks the rows as a step would, and changes nothing.
OW_MUST_USE ow_status ow_check_step(ow_trainer *trainer, const ow_data *data, ow_rows rows,
                                    ow_error *err);
OW_MUST_USE ow_status ow_take_step(ow_trainer *trainer, const ow_data *data, ow_rows rows,
                                   ow_step_info *info, ow_error *err);

// Independent streams of random numbers from the one seed.
typedef enum ow_stream { OW_DROPOUT_STREAM, OW_SHUFFLE_STREAM, OW_INITIALISING_STREAM } ow_stream;
uint64_t ow_random_key(const ow_trainer *trainer, ow_stream stream, int64_t counter);
