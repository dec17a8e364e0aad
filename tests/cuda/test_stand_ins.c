// The stand-ins catch the faults that they are there to catch.
#include "tests/cuda/fixture.h"

#include <signal.h>

enum { THREADS = 64, SHARED_BYTES = 16 * THREADS, POISON = -1 };

static int32_t in[4 * THREADS], out[4 * THREADS];

static void run(const char *body) {
    run_probe((probe){body, 1, THREADS, SHARED_BYTES}, in, sizeof in, out, sizeof out);
}

static const char *const aborting[] = {
    "write(out, read<4>(in + 1));",
    "if (threadIdx.x < 32) block_barrier();",
    "if (lane() != 3) out[lane()] = shuffle_bits(1, 0);",
    "start_copy(shared_memory(), in, 16);",
    "start_copy(out, in, 16); finish_copies();",
    "out[-1] = 0;",
};

static const char *const trapping[] = {
    "out[4 * blockDim.x] = 0;",
    "out[0] = ((u32 *)shared_memory())[4 * blockDim.x];",
};

static const char *const poisoned[] = {
    "out[threadIdx.x] = ((u32 *)shared_memory())[threadIdx.x];",
    // A copy that nobody has waited for.
    "u32 *own = (u32 *)shared_memory() + 4 * threadIdx.x;"
    "*own = 0; start_copy(own, in, 16); out[threadIdx.x] = *own; finish_copies();",
    // A barrier that is missing.
    "u32 *shared = (u32 *)shared_memory();"
    "shared[threadIdx.x] = 0; shuffle_bits(0, 0); out[lane()] |= shared[threadIdx.x ^ 32];",
};

START_TEST(a_broken_rule_aborts)
{
    run(aborting[_i]);
    close_gpu();
}
END_TEST

START_TEST(an_access_out_of_bounds_traps)
{
    (void)signal(SIGSEGV, SIG_DFL); // A sanitizer would turn it into an exit.
    run(trapping[_i]);
}
END_TEST

START_TEST(the_host_cannot_touch_device_memory)
{
    (void)signal(SIGSEGV, SIG_DFL);
    *(volatile char *)on_gpu(NULL, 1) = 0;
}
END_TEST

START_TEST(what_has_not_arrived_is_poison)
{
    run(poisoned[_i]);
    ck_assert_int_eq(out[0], POISON);
    close_gpu();
}
END_TEST

START_TEST(a_leak_aborts)
{
    on_gpu(NULL, 1);
    gpu->destroy(gpu);
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_checked_fixture(tests, open_gpu, NULL);
    tcase_add_loop_test_raise_signal(tests, a_broken_rule_aborts, SIGABRT, 0, OW_COUNT(aborting));
    tcase_add_loop_test_raise_signal(tests, an_access_out_of_bounds_traps, SIGSEGV, 0,
                                     OW_COUNT(trapping));
    tcase_add_test_raise_signal(tests, the_host_cannot_touch_device_memory, SIGSEGV);
    tcase_add_loop_test(tests, what_has_not_arrived_is_poison, 0, OW_COUNT(poisoned));
    tcase_add_test_raise_signal(tests, a_leak_aborts, SIGABRT);
}
