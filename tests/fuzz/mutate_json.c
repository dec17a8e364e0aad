// Changes that leave JSON well formed, so that they reach the code behind its parser.
#include "tests/fuzz/fuzz.h"

// A value, and the array or object that holds it.
typedef struct member {
    json_t *parent, *value;
    const char *key;
    size_t index;
} member;

// Each of the values that have been `seen` is as likely to be the one chosen.
static void choose(test_random *random, json_t *parent, int64_t *seen, member *chosen) {
    member m = {parent};
    json_array_foreach(parent, m.index, m.value) {
        *chosen = one_in(random, ++*seen) ? m : *chosen;
        choose(random, m.value, seen, chosen);
    }
    json_object_foreach(parent, m.key, m.value) {
        *chosen = one_in(random, ++*seen) ? m : *chosen;
        choose(random, m.value, seen, chosen);
    }
}

static member any_member(test_random *random, json_t *root) {
    member chosen = {0};
    choose(random, root, &(int64_t){0}, &chosen);
    return chosen;
}

// These two give NULL where JSON cannot hold the result.
static json_t *changed_text(const char *old) {
    char text[64] = "";
    snprintf(text, sizeof text, "%s", old);
    return json_stringn(text, LLVMFuzzerMutate((uint8_t *)text, strlen(text), sizeof text));
}

static json_t *changed(test_random *random, const json_t *old, const json_t *other) {
    if (one_in(random, 6) || json_is_object(old) || json_is_array(old))
        return json_deep_copy(other);
    if (json_is_string(old))
        return changed_text(json_string_value(old));
    return json_is_real(old) ? json_real(odd_real(random))
                             : json_integer(odd_integer(random, json_integer_value(old)));
}

void mutate_json(test_random *random, json_t *root) {
    member m = any_member(random, root), other = any_member(random, root);
    if (!m.value)
        return;
    if (one_in(random, 8) && m.key)
        json_object_del(m.parent, m.key);
    else if (one_in(random, 8) && !m.key)
        json_array_remove(m.parent, m.index);
    else if (one_in(random, 8) && m.key)
        json_object_set_new(m.parent, other.key ? other.key : "x", json_deep_copy(m.value));
    else if (one_in(random, 4) && !m.key)
        json_array_append_new(m.parent, json_deep_copy(m.value));
    else if (m.key)
        json_object_set_new(m.parent, m.key, changed(random, m.value, other.value));
    else
        json_array_set_new(m.parent, m.index, changed(random, m.value, other.value));
}

size_t mutate_safetensors(test_random *random, uint8_t *data, size_t size, size_t capacity) {
    uint64_t old = UINT64_MAX;
    if (size >= sizeof old && !one_in(random, 3))
        memcpy(&old, data, sizeof old);
    char *text = (char *)data + sizeof old;
    json_t *header = old < size && old + sizeof old <= size ? json_loadb(text, old, 0, NULL) : NULL;
    if (!header)
        return LLVMFuzzerMutate(data, size, capacity);
    mutate_json(random, header);
    uint64_t length = json_dumpb(header, NULL, 0, JSON_COMPACT);
    if (size - old + length <= capacity) {
        memmove(text + length, text + old, size - sizeof old - old);
        json_dumpb(header, text, length, JSON_COMPACT);
        memcpy(data, &length, sizeof length);
        size = size - old + length;
    }
    json_decref(header);
    return size;
}
