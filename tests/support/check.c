#include "tests/support/check.h"

#include "tests/support/ranks.h"

enum { TIMEOUT_SECONDS = 600 }; // Only to end a hang: emulators and sanitizers are slow.

int main(int argc, char **argv) {
    (void)argc;
    TCase *tests = tcase_create("all");
    tcase_set_timeout(tests, TIMEOUT_SECONDS);
    if (!add_body_of_rank(tests))
        add_tests(tests);
    Suite *suite = suite_create(argv[0]);
    suite_add_tcase(suite, tests);
    SRunner *runner = srunner_create(suite);
    srunner_run_all(runner, CK_ENV);
    int failed = srunner_ntests_failed(runner);
    srunner_free(runner);
    return failed != 0;
}
