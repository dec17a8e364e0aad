// A program that starts MPI itself, and hands in a communicator of its own.
#include "tests/support/ranks.h"
#include "tests/support/subject.h"

#include <mpi.h>

static void train_on_half(ow_ranks *ranks) {
    static const char text[] = "input x: T[B,4]; weight w: T[4]; y = Mul(x, w);"
                               "loss = ReduceMean<keepdims=0>(Mul(y, y))";
    ow_trainer_options options = subject_options();
    subject alone, together;
    subject_open(&alone, text, options, 4, 1);
    options.ranks = ranks;
    subject_open(&together, text, options, 4, 1);
    subject_step(&alone);
    subject_step(&together);
    assert_stepped_alike(&alone, &together, 1e-5);

    ow_error err;
    ow_trainer *refused = NULL;
    options.clip_norm = ow_ranks_rank(ranks);
    ASSERT_FAILS(ow_trainer_create(test_model_load(&together.model), &options, &refused, &err),
                 OW_INVALID_ARGUMENT, "differ in the option clip_norm");
    subject_step(&together); // A refusal leaves the ranks in step.
    subject_close(&alone);
    subject_close(&together);
}

static void use_own_communicator(ow_ranks *ranks, int thread_level) {
    ow_error err;
    int in_world = 0, both[2] = {0};
    MPI_Comm half = MPI_COMM_NULL;
    ow_ranks_options options = OW_RANKS_OPTIONS_INIT;
    options.communicator = &half;
    ASSERT_FAILS(ow_ranks_create(&options, &ranks, &err), OW_INVALID_ARGUMENT, "a running MPI");

    MPI_Init_thread(NULL, NULL, thread_level, &thread_level);
    MPI_Comm_rank(MPI_COMM_WORLD, &in_world);
    MPI_Comm_split(MPI_COMM_WORLD, in_world % 2, -in_world, &half);
    ASSERT_OK(ow_ranks_create(&options, &ranks, &err));
    MPI_Comm_free(&half);
    ck_assert_int_eq(ow_ranks_count(ranks), 2);
    ASSERT_OK(ow_ranks_gather(ranks, &in_world, sizeof in_world, both, &err));
    ck_assert(both[0] == in_world % 2 + 2 && both[1] == in_world % 2);
    train_on_half(ranks);
    ow_ranks_destroy(ranks);

    ck_assert_int_eq(MPI_Barrier(MPI_COMM_WORLD), MPI_SUCCESS);
    MPI_Finalize();
    ASSERT_FAILS(ow_ranks_create(NULL, &ranks, &err), OW_INVALID_ARGUMENT, "MPI has ended");
}

START_TEST(ranks_come_from_a_communicator)
{ run_on_ranks_within(0, 4, use_own_communicator, _i ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE); }
END_TEST

void add_tests(TCase *tests) {
    tcase_add_loop_test(tests, ranks_come_from_a_communicator, 0, 2);
}
