#include "tests/support/check.h"

int main(void) {
    TCase tests = {0};
    add_tests(&tests);
    printf("%d tests passed\n", tests.passed);
    return 0;
}
