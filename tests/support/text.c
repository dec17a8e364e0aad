#include "tests/support/text.h"

#include "tests/support/check.h"

#include <ctype.h>
#include <float.h>
#include <stdlib.h>

static bool is_in_word(char c) {
    return isalnum((unsigned char)c) || c == '_' || c == '.';
}

bool text_ends(const char **at) {
    *at += strspn(*at, " \n");
    return !**at;
}

bool text_take(const char **at, const char *token) {
    size_t length = strlen(token);
    if (text_ends(at) || strncmp(*at, token, length) != 0 ||
        (is_in_word(token[0]) && is_in_word((*at)[length])))
        return false;
    *at += length;
    return true;
}

void text_expect(const char **at, const char *token) {
    if (!text_take(at, token))
        ck_abort_msg("expected '%s' at: %s", token, *at);
}

static bool take_number(const char **at, double *number) {
    *number = -FLT_MAX;
    if (text_take(at, "lowest"))
        return true;
    char *end = NULL;
    *number = strtod(*at, &end);
    if (end == *at || is_in_word(*end))
        return false;
    *at = end;
    return true;
}

bool text_has_number(const char **at) {
    const char *ahead = *at;
    return take_number(&ahead, &(double){0});
}

double text_number(const char **at) {
    double number = 0;
    if (!take_number(at, &number))
        ck_abort_msg("expected a number at: %s", *at);
    return number;
}

ow_text text_word(const char **at) {
    ow_text word = {0};
    if (text_ends(at) || !is_in_word(**at))
        ck_abort_msg("expected a word at: %s", *at);
    while (is_in_word(**at))
        ow_text_append(&word, "%c", *(*at)++);
    return word;
}

bool text_take_dtype(const char **at, ow_dtype *dtype) {
    for (*dtype = OW_BF16; *dtype != OW_NO_DTYPE; (*dtype)--)
        if (ow_dtype_size(*dtype) && text_take(at, ow_dtype_name(*dtype)))
            return true;
    return false;
}

static int count_values(const char *values) {
    int count = 1;
    for (; *values && *values != ' '; values++)
        count += *values == ',';
    return count;
}

int sweep_count(const char *sweep) {
    int count = 1;
    for (const char *at = sweep; at && (at = strchr(at, '=')); at++)
        count *= count_values(at);
    return count;
}

// The value runs up to the next comma or space.
static const char *value_of(char variable, const char *sweep, int variant) {
    for (const char *at = sweep; at && (at = strchr(at, '=')); at++) {
        if (at[-1] == variable) {
            for (int i = variant % count_values(at); i > 0; i--)
                at = strchr(at + 1, ',');
            return at + 1;
        }
        variant /= count_values(at);
    }
    ck_abort_msg("the sweep has no $%c", variable);
    return "";
}

const char *sweep_apply(ow_arena *arena, const char *text, const char *sweep, int variant) {
    for (const char *at = NULL; text && (at = strchr(text, '$'));) {
        const char *value = value_of(at[1], sweep, variant);
        text = ow_arena_format(arena, "%.*s%.*s%s", (int)(at - text), text,
                               (int)strcspn(value, ", "), value, at + 2);
    }
    return text;
}
