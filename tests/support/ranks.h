// Runs a part of a test on several ranks, under mpirun.
//
//     static void adds(ow_ranks *ranks, int row) { ... ck_assert(...); }
//     START_TEST(ranks_add) { run_on_ranks(3, adds, _i); } END_TEST
#pragma once

#include "tests/support/check.h"

// For the shell. There may be more ranks than cores. Open MPI leaks, so leaks are not sought.
#define MPIRUN                                                                                     \
    "mpirun --allow-run-as-root --oversubscribe --bind-to none --mca mpi_yield_when_idle 1 "       \
    "-x ASAN_OPTIONS=detect_leaks=0 "

typedef void rank_body(ow_ranks *ranks, int variant);

// Each rank is a new process of this program, in this working folder and environment: of the test's
// memory it gets only `variant`. The test fails if an assertion does on any rank.
void run_on_ranks(int count, rank_body *body, int variant);
// The same, with a time-out of the ranks' own. For 0, `body` gets NULL and must create the ranks.
void run_on_ranks_within(double timeout, int count, rank_body *body, int variant);

// For main. In a process that run_on_ranks has started, adds the one test that runs the body.
bool add_body_of_rank(TCase *tests);
