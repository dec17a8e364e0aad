#include "tests/support/ranks.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define ORDER "ONWARD_TEST_RANK_BODY"

enum { PATIENT_SECONDS = 300 };

// LeakSanitizer's, if it is there.
// NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)
__attribute__((weak)) void __lsan_disable(void), __lsan_enable(void), __lsan_do_leak_check(void);
__attribute__((visibility("default"))) const char *__lsan_default_suppressions(void);

// Open MPI's own threads leak at any time.
const char *__lsan_default_suppressions(void) {
    return "leak:libpmix\nleak:libopen-pal\nleak:libopen-rte\nleak:libevent\nleak:libmpi\n";
}
// NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)

static void call_if_there(void (*function)(void)) {
    if (function)
        function();
}

// Every process of a program has its functions at the same distances from each other.
void run_on_ranks_within(double timeout, int count, rank_body *body, int variant) {
    char program[PATH_MAX] = "", line[2 * PATH_MAX];
    ck_assert_int_gt(readlink("/proc/self/exe", program, sizeof program - 1), 0);
    snprintf(line, sizeof line,
             ORDER
             "='%ld %d %g' CK_FORK=no CK_VERBOSITY=normal LSAN_OPTIONS=print_suppressions=0 " MPIRUN
             "-n %d env -u ASAN_OPTIONS -u CK_TAP_LOG_FILE_NAME '%s' </dev/null",
             (long)((intptr_t)body - (intptr_t)run_on_ranks), variant, timeout, count, program);
    ck_assert_msg(system(line) == 0, "a rank has failed"); // NOLINT(cert-env33-c)
}

void run_on_ranks(int count, rank_body *body, int variant) {
    run_on_ranks_within(PATIENT_SECONDS, count, body, variant);
}

// Leaks are sought in the body alone, and before MPI ends and loses its own memory.
START_TEST(a_rank_runs_its_part)
{
    char *order = getenv(ORDER);
    rank_body *body = (rank_body *)((intptr_t)run_on_ranks + strtol(order, &order, 10));
    int variant = (int)strtol(order, &order, 10);
    ow_ranks_options options = OW_RANKS_OPTIONS_INIT;
    options.timeout = strtod(order, NULL);
    ow_ranks *ranks = NULL;
    ow_error err;
    call_if_there(__lsan_disable);
    if (options.timeout == 0) {
        call_if_there(__lsan_do_leak_check); // It is done once, so this spares the body.
    } else {
        ASSERT_OK(ow_ranks_create(&options, &ranks, &err));
    }
    call_if_there(__lsan_enable);
    body(ranks, variant);
    ow_ranks_finish(ranks, NULL);
    call_if_there(__lsan_do_leak_check);
    ow_ranks_destroy(ranks);
}
END_TEST

bool add_body_of_rank(TCase *tests) {
    if (getenv(ORDER))
        tcase_add_test(tests, a_rank_runs_its_part);
    return getenv(ORDER) != NULL;
}
