#include "tests/cli/command.h"

#include "tests/support/folder.h"

#include <spawn.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

void save_text_rows(const char *path, int64_t last_token) {
    static const char text[] = "the quick brown fox jumps over the lazy dog";
    int64_t ids[DATA_ROWS][DATA_LENGTH];
    for (int row = 0; row < DATA_ROWS; row++)
        for (int i = 0; i < DATA_LENGTH; i++)
            ids[row][i] = (unsigned char)text[3 * row + i];
    ids[DATA_ROWS - 1][DATA_LENGTH - 1] = last_token;
    const ow_tensor data[] = {{"input_ids", OW_I64, 2, {DATA_ROWS, DATA_LENGTH}, ids},
                              {"labels", OW_I64, 2, {DATA_ROWS, DATA_LENGTH}, ids}};
    ow_error err;
    ASSERT_OK(ow_tensors_save(path, data, OW_COUNT(data), &err));
}

static void fill_folder(void) {
    run_command(0, "cp '" ONWARD_SOURCE_DIR "/examples/quickstart.onnx' model.onnx");
    save_text_rows("data.safetensors", '.');
}

void use_command_folders(TCase *tests) {
    use_scratch_folders(tests);
    tcase_add_checked_fixture(tests, fill_folder, NULL);
}

pid_t start_command(const char *line) {
    char *script = NULL;
    ck_assert_int_gt(asprintf(&script, "exec </dev/null >.out 2>.err %s", line), 0);
    pid_t child = 0;
    char *words[] = {"sh", "-c", script, NULL};
    ck_assert_int_eq(posix_spawnp(&child, "sh", NULL, NULL, words, environ), 0);
    free(script);
    return child;
}

outcome await_command(pid_t child) {
    int how = 0;
    ck_assert_int_eq(waitpid(child, &how, 0), child);
    outcome done = {.status = WIFEXITED(how) ? WEXITSTATUS(how) : -WTERMSIG(how)};
    get_file(".out", done.out, sizeof done.out - 1);
    get_file(".err", done.err, sizeof done.err - 1);
    // A sanitizer ends a program with status 1, which would pass for a refusal.
    ck_assert_msg(!strstr(done.err, "Sanitizer") && !strstr(done.err, "runtime error"), "%.900s",
                  done.err);
    return done;
}

outcome run_command(int status, const char *format, ...) {
    char line[4096];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    outcome done = await_command(start_command(line));
    ck_assert_msg(done.status == status, "%s ended with %d, not %d: %.900s", line, done.status,
                  status, done.err);
    return done;
}

json_t *parse_json_lines(const char *text) {
    json_t *lines = json_array();
    for (const char *end = NULL; (end = strchr(text, '\n')); text = end + 1) {
        json_t *line = json_loadb(text, (size_t)(end - text), 0, NULL);
        ck_assert_msg(line, "not JSON: %.900s", text);
        json_array_append_new(lines, line);
    }
    ck_assert_str_eq(text, "");
    return lines;
}

double json_number_at(const json_t *object, const char *key) {
    const json_t *value = json_object_get(object, key);
    ck_assert_msg(json_is_number(value), "'%s' is not a number", key);
    return json_number_value(value);
}
