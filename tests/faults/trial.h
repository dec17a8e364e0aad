// Runs a small program of the library's calls again and again, each time with another request
// refused. A call that fails must say why, and leave the weights and the files whole. It is then
// made again, and the program must end as it does undisturbed, holding nothing more than before.
#pragma once

#include "tests/faults/faults.h"
#include "tests/support/folder.h"
#include "tests/support/model_case.h"

#define OUT "out" // The folder that a program may change. It is put back after each trial.

typedef struct trial {
    test_model *source;
    const ow_model *model;
    const ow_tensor *batches[2]; // A small one and a larger one,
    size_t count;                // each of this many tensors.
    ow_trainer_options options;
    ow_error err;

    // A program leaves these to be destroyed.
    ow_model *own_models[2];
    ow_trainer *trainer, *other_trainer; // The first one's weights are watched.
    ow_function *function;
    ow_forecast *forecast;
    ow_tensors *tensors;
    void *bytes;
    size_t size;
} trial;

typedef struct program {
    const char *name;
    void (*run)(trial *t);       // It makes no assertion.
    void (*prepare)(trial *t);   // Once, before all trials. May be NULL.
    void (*read_back)(trial *t); // Observes what OUT holds, as a later run would. May be NULL.
    bool may_leave_files;
    const char *model; // In the text of model_text.h.
} program;

// A place is a line that makes a request, with its callers.
typedef enum extent { EVERY_REQUEST, EACH_PLACE, EACH_PLACE_NEW_TO_THE_PROCESS } extent;

// Works in a scratch folder of its own. Returns the number of faults that struck.
long run_trials(const program *p, const char *device, fault_kind kind, extent how_many);

// ---- For programs

#define TRY_AND_JUDGE(call, keeps_weights)                                                         \
    do {                                                                                           \
        ow_status status_ = OW_OK;                                                                 \
        do                                                                                         \
            status_ = (call);                                                                      \
        while (must_repeat(t, status_, #call, keeps_weights));                                     \
        if (status_ != OW_OK)                                                                      \
            return;                                                                                \
    } while (0)
#define TRY(call) TRY_AND_JUDGE(call, true)
#define TRY_SEVERAL(steps) TRY_AND_JUDGE(steps, false) // They may move the weights, and then fail.

bool must_repeat(trial *t, ow_status status, const char *call, bool keeps_weights);

// Within a call that changes OUT more than once, marks a time between two changes.
void pass_milestone(trial *t);

// What a program observes is its result.
void observe(const void *bytes, size_t size);
void observe_tensors(const ow_tensors *set);
void observe_file(const char *path);
void observe_state(ow_trainer *trainer); // All that a checkpoint would hold.
