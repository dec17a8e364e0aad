// A test program defines add_tests, and the main function in check.c runs them.
#pragma once

#include "core/base/numbers.h"
#include "onward/onward.h"

#include <check.h>
#include <string.h>

void add_tests(TCase *tests);

// Both expect an ow_error named `err` in scope.
#define ASSERT_OK(call)                                                                            \
    do {                                                                                           \
        ow_status status_ = (call);                                                                \
        ck_assert_msg(status_ == OW_OK, "%s: %s", #call, err.message);                             \
    } while (0)

#define ASSERT_FAILS(call, expected_status, part_of_message)                                       \
    do {                                                                                           \
        ck_assert_int_eq(call, expected_status);                                                   \
        ck_assert_msg(strstr(err.message, part_of_message), "no '%s' in: %s", part_of_message,     \
                      err.message);                                                                \
    } while (0)
