// A program that starts MPI itself, and hands in a communicator of its own.
#include "tests/support/ranks.h"
#include "tests/support/subject.h"

#include <mpi.h>
#include <pthread.h>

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
    options.clip_norm = 0;

    test_model edited;
    test_model_parse("weight w: T[9999]; loss = ReduceSum<keepdims=0>(w)", OW_F32, &edited);
    ((float *)edited.weights.items[0].tensor.data)[9998] = (float)ow_ranks_rank(ranks);
    ASSERT_FAILS(ow_trainer_create(test_model_load(&edited), &options, &refused, &err),
                 OW_INVALID_MODEL, "differ in the model's weights");
    test_model_release(&edited);
    subject_step(&together); // A refusal leaves the ranks in step.
    subject_close(&alone);
    subject_close(&together);
}

static void *create_on_another_thread(void *options) {
    ow_error err;
    ow_ranks *ranks = NULL;
    ASSERT_FAILS(ow_ranks_create(options, &ranks, &err), OW_INVALID_ARGUMENT,
                 "only the thread that started MPI");
    return NULL;
}

static void refuse_what_mpi_forbids(MPI_Comm half, int in_world, int thread_level) {
    ow_error err;
    ow_ranks *ranks = NULL;
    MPI_Comm bridge = MPI_COMM_NULL;
    ow_ranks_options options = OW_RANKS_OPTIONS_INIT;
    options.communicator = &bridge;
    MPI_Intercomm_create(half, 0, MPI_COMM_WORLD, 3 - in_world % 2, 0, &bridge);
    ASSERT_FAILS(ow_ranks_create(&options, &ranks, &err), OW_INVALID_ARGUMENT, "two groups");
    MPI_Comm_free(&bridge);

    pthread_t thread;
    options.communicator = &half;
    if (thread_level < MPI_THREAD_SERIALIZED) {
        ck_assert_int_eq(pthread_create(&thread, NULL, create_on_another_thread, &options), 0);
        pthread_join(thread, NULL);
    }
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
    refuse_what_mpi_forbids(half, in_world, thread_level);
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

static void outlive_the_first(ow_ranks *first, int variant) {
    (void)variant;
    ow_error err;
    ow_ranks *second = NULL;
    int has_ended = 0, both[2] = {0};
    ASSERT_OK(ow_ranks_create(NULL, &first, &err));
    ASSERT_OK(ow_ranks_create(NULL, &second, &err));
    ow_ranks_destroy(first);
    MPI_Finalized(&has_ended);
    ck_assert(!has_ended);
    ASSERT_OK(ow_ranks_gather(second, &(int){7 + ow_ranks_rank(second)}, sizeof(int), both, &err));
    ck_assert(both[0] == 7 && both[1] == 8);
    ow_ranks_destroy(second);
    MPI_Finalized(&has_ended);
    ck_assert(has_ended);
}

START_TEST(mpi_ends_with_its_last_user)
{ run_on_ranks_within(0, 2, outlive_the_first, 0); }
END_TEST

void add_tests(TCase *tests) {
    tcase_add_test(tests, mpi_ends_with_its_last_user);
    tcase_add_loop_test(tests, ranks_come_from_a_communicator, 0, 2);
}
