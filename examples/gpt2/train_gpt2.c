// Fine-tunes a language model on a text, and reports its perplexity on the part held out.
//
//     python examples/gpt2/prepare_gpt2.py FOLDER TEXT_FILE
//     train_gpt2 FOLDER [STEPS]
#include "examples/example.h"

enum { BATCH = 4, USUAL_STEPS = 100 };

int main(int argc, char **argv) {
    if (argc < 2 || argc > 3)
        DIE("usage: %s FOLDER [STEPS], with a folder from prepare_gpt2.py", argv[0]);
    ow_fit_options fit = OW_FIT_OPTIONS_INIT;
    fit.steps = argc > 2 ? read_count(argv[2]) : USUAL_STEPS;
    fit.batch_size = BATCH;
    fit.on_step = print_step;

    prepared job = open_prepared(argv[1]);
    ow_trainer_options options = recipe(OW_LOSS_CAUSAL_LM, 1e-4, fit.steps);
    ow_trainer *trainer = NULL;
    CHECK(ow_trainer_create(job.model, &options, &trainer, &err));

    print_perplexity(trainer, job.dev, "before");
    CHECK(ow_trainer_fit(trainer, ow_tensors_items(job.train), ow_tensors_count(job.train), &fit,
                         &err));
    print_perplexity(trainer, job.dev, "after");
    save_and_close(&job, trainer);
    return 0;
}
