#include "core/base/status.h"
#include "tests/support/check.h"

static const struct {
    const char *given, *printed;
} texts[] = {
    {"fc.weight", "fc.weight"},
    {"größe 重み 🙂", "größe 重み 🙂"},
    {"two\nlines\t\x1b[2J\x7f", "two?lines??[2J?"},
    {"\xc2\x9b", "??"},           // A control character beyond ASCII.
    {"cut \xe9\x87", "cut ??"},   // Half a character.
    {"\xc0\xaf", "??"},           // Longer than it need be,
    {"\xe0\x80\x9b", "???"},      // in three bytes,
    {"\xf0\x80\x80\x9b", "????"}, // and in four.
    {"\xed\xa0\x80", "???"},      // A surrogate.
    {"\xf4\x90\x80\x80", "????"}, // Past the end of Unicode.
};

START_TEST(a_message_is_printable_utf8)
{
    ow_error err = {0};
    ck_assert_int_eq(ow_fail(&err, OW_INVALID_DATA, "%s", texts[_i].given), OW_INVALID_DATA);
    ck_assert_int_eq(err.status, OW_INVALID_DATA);
    ck_assert_str_eq(err.message, texts[_i].printed);
}
END_TEST

START_TEST(context_goes_before_a_failure_alone)
{
    ow_error err = {0};
    ow_status status = ow_fail(&err, OW_IO_ERROR, "the cause");
    ck_assert_int_eq(ow_context(&err, OW_OK, "unused"), OW_OK);
    ck_assert_int_eq(ow_context(&err, status, "loading '%s'", "a.onnx"), OW_IO_ERROR);
    ck_assert_str_eq(err.message, "loading 'a.onnx': the cause");
    ck_assert_int_eq(ow_context(NULL, ow_out_of_memory(NULL), "unused"), OW_OUT_OF_MEMORY);
}
END_TEST

START_TEST(a_long_name_does_not_push_the_cause_out)
{
    ow_error err = {0};
    ASSERT_FAILS(ow_context(&err, ow_fail(&err, OW_IO_ERROR, "the cause"), "%5000s", "name"),
                 OW_IO_ERROR, ": the cause");
}
END_TEST

START_TEST(a_short_text_is_cut_off)
{
    ow_text text = {0};
    for (int i = 0; i < 100; i++)
        ow_text_append(&text, "%s", "word ");
    ck_assert_uint_eq(strlen(text.chars), sizeof text.chars - 1);
    ck_assert_str_eq((text = ow_bytes_text(1023), text.chars), "1023 bytes");
    ck_assert_str_eq((text = ow_bytes_text(9.4 * (1 << 30)), text.chars), "9.4 GiB");
    ck_assert_str_eq((text = ow_bytes_text(0x1p51), text.chars), "2048.0 TiB");
}
END_TEST

static void keep_line(void *context, ow_log_level level, const char *message) {
    ow_text_append(context, "%d %s", level, message);
}

START_TEST(a_logger_hears_one_printable_line)
{
    ow_text heard = {0};
    ow_log(&(ow_logger){NULL, &heard}, OW_LOG_INFO, "unheard");
    ow_log(&(ow_logger){keep_line, &heard}, OW_LOG_WARNING, "'%s'", "a\nb");
    ck_assert_str_eq(heard.chars, "1 'a?b'");
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_loop_test(tests, a_message_is_printable_utf8, 0, OW_COUNT(texts));
    tcase_add_test(tests, context_goes_before_a_failure_alone);
    tcase_add_test(tests, a_long_name_does_not_push_the_cause_out);
    tcase_add_test(tests, a_short_text_is_cut_off);
    tcase_add_test(tests, a_logger_hears_one_printable_line);
}
