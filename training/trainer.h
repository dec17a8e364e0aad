// What a trainer holds, and the steps that its public functions share.
#pragma once

#include "core/runtime/run.h"
#include "optimizers/scaler.h"
#include "training/checkpoint/checkpoint.h"
#include "training/compile/compile.h"
#include "training/data/data.h"
#include "training/parallel/cut.h"
#include "training/parallel/mailboxes.h"
#include "training/setup/state.h"
#include "training/watch/profile.h"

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
    int64_t has_own_rate; // The caller has set the learning rate, in the schedule's place.
    double own_rate;
} ow_progress;

// Gradients that have been added up and not yet applied.
typedef struct ow_pending {
    int64_t parts, examples; // A gradient that the caller gives is a part too.
    int64_t own_examples;    // Those that came through ow_trainer_backward.
    bool has_labels;
    bool has_own_gradient; // One of the caller's that is no share of the loss's mean.
    double loss, start;
    int64_t announced_examples;
    double announced_totals[OW_MAX_TOTALS];
    // With none announced: what the loss's one mean should have divided by, and what it has.
    double count, assumed_count;
    int64_t rounds_left; // These three are for parallel/exchange.c.
    bool has_had_round;
    ow_ticket ticket;
} ow_pending;

typedef struct ow_fetches {
    ow_arena arena;
    size_t count;
    ow_tensor *tensors; // Each owns its data,
    size_t *capacities; // of this many bytes.
    bool are_current;
} ow_fetches;

// A job that has been compiled for some rows, and whose prelude has passed them.
typedef struct ow_work {
    ow_compiled compiled;
    ow_run run;
} ow_work;

// A batch, taken in parts whose results add up to the whole's.
typedef struct ow_split_batch {
    ow_recipe recipe;
    const ow_data *data;                     // NULL for a job that has no batch.
    ow_rows rows;                            // This replica's,
    int64_t parts;                           // in this many parts; none if it is idle.
    int64_t examples, all_parts, most_parts; // Of all replicas together, and of the busiest.
    int64_t examples_before, whole_examples; // The rows may themselves be part of a larger batch.
    ow_number settings[OW_SETTING_COUNT];
    ow_work work; // The latest part's.
    bool has_labels;
    size_t block_bytes;              // The most that a part needs, if the recipe `is_measured`.
    size_t total_bytes;              // Likewise, with the state, on the rank that needs most.
    double report[OW_REPORT_LENGTH]; // Summed over the parts.
    double *tallies;                 // Likewise, with a row for each class. May be NULL.
    int64_t classes;
} ow_split_batch;

// A batch between ow_trainer_forward and ow_trainer_backward.
typedef struct ow_halfway {
    bool is_begun;
    ow_work work;     // Not loaded in a replica that is idle.
    ow_rows rows;     // This replica's,
    int64_t examples; // of this many.
} ow_halfway;

// The batch that ow_trainer_fit will take next.
typedef struct ow_ahead {
    ow_rows rows; // None if it is not known.
    bool is_ready;
    ow_split_batch split;
    void *report; // On the device: the running step's, which the next batch might overwrite.
} ow_ahead;

struct ow_trainer {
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
    ow_halfway halfway;
    ow_ahead ahead;
    ow_fetches fetches;
    size_t update_bytes; // The block of OW_JOB_APPLY, once it has been measured.
    int64_t most_parts;  // These are what the log has been told.
    bool has_recomputed, has_warned_of_loss, has_warned_of_parts, has_told_of_defaults;
    ow_arena call_memory, batch_memory; // Reset for each public call, and for each batch.
    ow_batch batch;
    ow_ranges ranges;
    ow_profile profile;
    ow_checkpoints checkpoints;
    bool is_fitting;
};

// Once it is known which stages hold each slot.
OW_MUST_USE ow_status ow_lay_out_state(ow_trainer *trainer, ow_error *err);

void ow_tell_of_defaults(ow_trainer *trainer, const ow_data *data); // Once.

// Begins a public call that takes tensors.
OW_MUST_USE ow_status ow_take_data(ow_trainer *trainer, ow_job job, const ow_tensor *tensors,
                                   size_t count, ow_data *out, ow_error *err);

// For a step that is only planned. A tensor without data gets zeros, in `arena`.
OW_MUST_USE ow_status ow_take_costliest_data(ow_trainer *trainer, const ow_tensor *tensors,
                                             size_t count, ow_arena *arena, ow_data *out,
                                             ow_error *err);

// Readies the device for it. ow_split_begin makes work.
OW_MUST_USE ow_status ow_work_load(ow_trainer *trainer, ow_work *work, const ow_number *settings,
                                   ow_error *err);
// Adds what it finds to the trainer's batch.
OW_MUST_USE ow_status ow_run_probe(ow_trainer *trainer, ow_work *probe, const ow_number *settings,
                                   ow_error *err);
// Adds the named outputs of work that has run.
OW_MUST_USE ow_status ow_collect_results(const ow_work *work, ow_tensors *set, ow_error *err);
void ow_forget_executables(ow_trainer *trainer);

// Cuts the model into stages, unless that is done, by the first part of these rows. Collective.
OW_MUST_USE ow_status ow_settle_stages_for(ow_trainer *trainer, ow_job job, const ow_data *data,
                                           ow_rows rows, int64_t parts, ow_error *err);
// The same for a call that has no batch.
static inline ow_status ow_require_stages(ow_trainer *trainer, ow_error *err) {
    return ow_settle_stages_for(trainer, OW_JOB_APPLY, NULL, (ow_rows){0}, 1, err);
}

// Checks every part, and counts their labels. The settings are those of the trainer's next step.
// It ends whatever work was begun before. Both are collective; see ow_portion_of for `parts`.
OW_MUST_USE ow_status ow_split_begin(ow_trainer *trainer, ow_recipe recipe, const ow_data *data,
                                     ow_rows rows, int64_t parts, ow_split_batch *split,
                                     ow_error *err);
OW_MUST_USE ow_status ow_split_run(ow_trainer *trainer, ow_split_batch *split, ow_error *err);
// The steps of one part, whose work is the split's.
OW_MUST_USE ow_status ow_begin_part(ow_trainer *trainer, ow_split_batch *split, int64_t index,
                                    ow_runtime *lane, ow_error *err);
OW_MUST_USE ow_status ow_load_part(ow_trainer *trainer, ow_split_batch *split, int64_t index,
                                   ow_error *err);
OW_MUST_USE ow_status ow_collect_part(ow_trainer *trainer, ow_split_batch *split, int64_t index,
                                      ow_error *err);
void ow_fill_settings(const ow_trainer *trainer, ow_number *settings); // All but the totals.
// Waits for the report of the part that is running.
OW_MUST_USE ow_status ow_await_report(ow_trainer *trainer, const ow_split_batch *running,
                                      double *report, ow_error *err);
// Begins a step from what was done while the one before it ran, if that was for these rows.
bool ow_take_from_ahead(ow_trainer *trainer, const ow_data *data, ow_rows rows,
                        ow_split_batch *split);
// Work that was begun, and left for a later call, is void once anything else uses the runtime.
void ow_drop_begun_work(ow_trainer *trainer);
void ow_warn_of_interaction(ow_trainer *trainer, const ow_split_batch *split);

// Begins a step or an accumulation in the parts that the options ask for, or that its memory needs.
// A step in several parts becomes an accumulation.
OW_MUST_USE ow_status ow_split_for_training(ow_trainer *trainer, ow_job job, const ow_data *data,
                                            ow_rows rows, ow_split_batch *split, ow_error *err);
OW_MUST_USE ow_status ow_accumulate(ow_trainer *trainer, ow_split_batch *split, bool ends_step,
                                    ow_error *err);
void ow_count_part(ow_pending *pending, int64_t examples, bool has_labels);
// How many times too large the sums of gradients are.
double ow_gradient_scale(const ow_trainer *trainer);
void ow_drop_gradient_sums(ow_trainer *trainer); // They are zero when next needed.

OW_MUST_USE ow_status ow_keep_fetches(ow_trainer *trainer, const ow_work *work, bool is_first_part,
                                      ow_error *err);
OW_MUST_USE ow_status ow_join_fetches(ow_trainer *trainer, ow_group *group, bool has_own,
                                      const ow_split_batch *split, ow_error *err);
void ow_release_fetches(ow_fetches *fetches);

// Always fails, with what it has found.
OW_MUST_USE ow_status ow_find_first_nan(ow_trainer *trainer, const ow_data *data, ow_rows rows,
                                        int64_t parts, ow_error *err);

// Checks the rows as a step would, and changes nothing.
OW_MUST_USE ow_status ow_check_step(ow_trainer *trainer, const ow_data *data, ow_rows rows,
                                    ow_error *err);
OW_MUST_USE ow_status ow_take_step(ow_trainer *trainer, const ow_data *data, ow_rows rows,
                                   ow_step_info *info, ow_error *err);

// Independent streams of random numbers from the one seed.
typedef enum ow_stream { OW_DROPOUT_STREAM, OW_SHUFFLE_STREAM, OW_INITIALISING_STREAM } ow_stream;
uint64_t ow_random_key(const ow_trainer *trainer, ow_stream stream, int64_t counter);
