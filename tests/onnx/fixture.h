// What the tests of ONNX files share: one model from text, which they alter before it is loaded.
#pragma once

#include "core/base/file.h"
#include "tests/support/folder.h"
#include "tests/support/model_text.h"

static ow_error err;
static test_model draft;
static ow_model *model;

static inline ow_onnx_graph *parse(const char *text) {
    test_model_release(&draft);
    test_model_parse(text, OW_F32, &draft);
    return draft.proto.graph;
}

static inline void put_draft(const char *path) {
    size_t size = 0;
    const void *bytes = test_model_bytes(&draft, &size);
    put_file(path, bytes, size);
}

static inline ow_status load(const char *path) {
    ow_model_destroy(model);
    return ow_model_load(path, &model, &err);
}

static inline ow_status load_draft(void) {
    put_draft("m.onnx");
    return load("m.onnx");
}

// For a name that the text cannot spell, such as one with colons.
static inline void rename_value(ow_onnx_graph *graph, const char *old, char *name) {
    for (size_t i = 0; i < graph->n_initializer; i++)
        if (strcmp(graph->initializer[i]->name, old) == 0)
            graph->initializer[i]->name = name;
    for (size_t i = 0; i < graph->n_node; i++)
        for (size_t k = 0; k < graph->node[i]->n_input; k++)
            if (strcmp(graph->node[i]->input[k], old) == 0)
                graph->node[i]->input[k] = name;
}

// Adds a key and its value to one of the draft's lists of them.
#define ADD_ENTRY(message, field, key, value)                                                      \
    add_entry(&(message)->field, &(message)->n_##field, key, value)

static inline void add_entry(Ow__Onnx__Entry ***entries, size_t *count, const char *key,
                             const char *value) {
    Ow__Onnx__Entry entry = OW__ONNX__ENTRY__INIT;
    entry.key = (char *)key;
    entry.value = (char *)value;
    if (*count == 0)
        *entries = OW_NEW(&draft.arena, Ow__Onnx__Entry *, 4);
    (*entries)[(*count)++] = ow_arena_copy(&draft.arena, &entry, sizeof entry);
}

// Of the loaded model. They last as long as the draft.
static inline const void *elements_of(size_t weight) {
    const ow_value_info *info = &model->weights.items[weight].info;
    void *to = OW_NEW(&draft.arena, double, (size_t)ow_shape_elements(info->rank, info->shape));
    ASSERT_OK(ow_onnx_tensor_read(model, model->weights.items[weight].tensor, to, &err));
    return to;
}

static inline void assert_weights_are_the_drafts(void) {
    ck_assert_uint_eq(model->weights.count, draft.weights.count);
    for (size_t i = 0; i < draft.weights.count; i++) {
        ow_view expected = ow_tensor_view(&draft.weights.items[i].tensor);
        ck_assert(memcmp(elements_of(i), expected.data, ow_view_bytes(&expected)) == 0);
    }
}

static inline void release_models(void) {
    ow_model_destroy(model);
    test_model_release(&draft);
    model = NULL;
    draft = (test_model){0};
}

static inline void use_models(TCase *tests) {
    use_scratch_folders(tests);
    tcase_add_checked_fixture(tests, NULL, release_models);
}
