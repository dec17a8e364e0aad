// Seeded random models in the text of model_text.h: chains of the layers in model_grammar.def.
#pragma once

#include "core/base/arena.h"
#include "tests/support/random.h"

enum { RANDOM_BATCHES = 2 };

typedef struct random_model {
    const char *text;  // Its `loss` is a copy of `total`.
    const char *inner; // The name of some layer's result.
    bool fixes_examples;
    struct {
        int64_t examples, length;
    } batches[RANDOM_BATCHES];
} random_model;

// The arena owns the texts.
random_model random_model_draw(ow_arena *arena, test_random *random);
