// Linked into a test of models, this puts each row through trials and does not judge its numbers.
// In one process, a place in the code fails only for the first row that reaches it.
#include "tests/faults/trial.h"
#include "tests/support/text.h"

#include <stdio.h>

static const model_case *current_row;

static void put_model(trial *t) {
    size_t size = 0;
    const void *bytes = test_model_bytes(t->source, &size);
    put_file("model.onnx", bytes, size);
}

static void train_and_export(trial *t) {
    t->options.optimizer = OW_SGD;
    TRY(ow_model_load("model.onnx", &t->own_models[0], &t->err));
    TRY(ow_trainer_create(t->own_models[0], &t->options, &t->trainer, &t->err));
    TRY(ow_trainer_step(t->trainer, t->batches[0], t->count, NULL, &t->err));
    observe_state(t->trainer);
    if (current_row->skips_export)
        return;
    TRY(ow_model_export_gradients(t->own_models[0], &t->options, OUT "/gradients.onnx", &t->err));
    observe_file(OUT "/gradients.onnx");
}

__typeof__(model_case_check) __wrap_model_case_check;

void __wrap_model_case_check(const model_case *row) {
    long struck = 0;
    current_row = row;
    for (int variant = 0; variant < sweep_count(row->sweep); variant++) {
        ow_arena arena = {0};
        const char *text = sweep_apply(&arena, row->text, row->sweep, variant);
        if (!strstr(text, "loss"))
            text = ow_arena_format(&arena, "%s; loss = ReduceSumSquare<keepdims=0>(y)", text);
        program p = {text, train_and_export, put_model, .model = text};
        struck += run_trials(&p, "cpu", ARENA_PIECE, EACH_PLACE_NEW_TO_THE_PROCESS);
        ow_arena_release(&arena);
    }
    printf("%6ld arena pieces\n", struck);
}
