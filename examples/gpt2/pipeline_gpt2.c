// Fine-tunes a language model over a pipeline, with one stage on each rank. Beside train_gpt2.c, it
// adds the ranks and three options.
//
//     python examples/gpt2/prepare_gpt2.py FOLDER TEXT_FILE
//     mpirun -n 2 --bind-to none pipeline_gpt2 FOLDER [STEPS]
#include "examples/example.h"

enum { BATCH = 8, USUAL_STEPS = 50 };

int main(int argc, char **argv) {
    if (argc < 2 || argc > 3)
        DIE("usage: mpirun %s FOLDER [STEPS], with a folder from prepare_gpt2.py", argv[0]);
    ow_ranks *ranks = NULL;
    CHECK(ow_ranks_create(NULL, &ranks, &err));
    if (ow_ranks_rank(ranks) > 0 && !freopen("/dev/null", "w", stdout)) // All would say the same.
        DIE("error: standard output cannot be turned off");

    ow_fit_options fit = OW_FIT_OPTIONS_INIT;
    fit.steps = argc > 2 ? read_count(argv[2]) : USUAL_STEPS;
    fit.batch_size = BATCH;
    fit.on_step = print_step;

    prepared job = open_prepared(argv[1]);
    ow_trainer_options options = recipe(OW_LOSS_CAUSAL_LM, 1e-4, fit.steps);
    options.ranks = ranks;
    options.pipeline_stages = ow_ranks_count(ranks);
    options.micro_batches = BATCH; // The more there are, the less the stages wait for each other.
    ow_trainer *trainer = NULL;
    CHECK(ow_trainer_create(job.model, &options, &trainer, &err));

    CHECK(ow_trainer_fit(trainer, ow_tensors_items(job.train), ow_tensors_count(job.train), &fit,
                         &err));
    print_perplexity(trainer, job.dev, "after");
    save_and_close(&job, trainer);
    ow_ranks_destroy(ranks);
    return 0;
}
