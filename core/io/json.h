// JSON to and from text. When memory runs out, Jansson alone would call the text damaged, or leave
// out a character and go on.
#pragma once

#include "core/base/status.h"

#include <jansson.h>

// Takes one object, with no key repeated. If the text is anything else, the status is `if_damaged`,
// and the message says only what is wrong with it.
OW_MUST_USE ow_status ow_json_parse(const void *text, size_t length, ow_status if_damaged,
                                    json_t **out, ow_error *err);

// The same from a file, which the message does not name.
OW_MUST_USE ow_status ow_json_read(const char *path, ow_status if_damaged, json_t **out,
                                   ow_error *err);

// Takes Jansson's flags, and a `json` that is NULL for lack of memory. The caller passes `*text` to
// free().
OW_MUST_USE ow_status ow_json_print(const json_t *json, size_t flags, char **text, ow_error *err);
