#include "tests/support/devices.h"

#include "core/cpu/cpu.h"
#include "tests/support/check.h"

#include <stdlib.h>

#ifdef __x86_64__
static bool has_avx512(void) {
    return __builtin_cpu_supports("avx512f");
}

static bool has_avx2(void) {
    return __builtin_cpu_supports("avx2");
}
#endif

static const test_device devices[] = {
#ifdef __x86_64__
    {"avx512", "cpu", has_avx512, ow_cpu_create, .isa = "avx512"},
    {"avx2", "cpu", has_avx2, ow_cpu_create, .isa = "avx2"},
#elif defined(__aarch64__)
    {"neon", "cpu", NULL, ow_cpu_create, .isa = "neon"},
#endif
    {"baseline", "cpu", NULL, ow_cpu_create, .isa = "baseline"},
    {"evaluator", NULL, NULL, evaluator_create, evaluator_runs, .is_slow = true},
};

const test_device *test_device_at(int index) {
    const char *wanted = getenv("ONWARD_TEST_DEVICE");
    int found = 0;
    for (const test_device *device = devices; device < devices + OW_COUNT(devices); device++)
        if ((!wanted || strcmp(wanted, device->name) == 0) &&
            (!device->is_available || device->is_available()) && found++ == index)
            return device;
    if (found == 0)
        ck_abort_msg("ONWARD_TEST_DEVICE: this machine has no '%s'", wanted);
    return NULL;
}

void test_device_select(const test_device *device) {
    if (device->isa)
        setenv("ONWARD_ISA", device->isa, 1);
}

bool test_device_is_slow(const test_device *device) {
    return device->is_slow || getenv("ONWARD_TEST_SLOW");
}
