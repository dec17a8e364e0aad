#include "training/data/windows.h"

#include "training/data/defaults.h"

// The tensor that has the input's name, or else the only one.
static ow_status find_tokens(const char *input, int64_t window, const ow_tensor *tensors,
                             size_t count, const ow_tensor **out, ow_error *err) {
    const ow_tensor *tokens = count == 1 ? tensors : NULL;
    for (size_t i = 0; i < count; i++)
        if (tensors[i].name && strcmp(tensors[i].name, input) == 0)
            tokens = &tensors[i];
    if (!tokens)
        return ow_fail(err, OW_INVALID_DATA,
                       "windows are cut from a lone tensor or from '%s', but none of these %zu "
                       "has that name",
                       input, count);
    OW_CHECK(ow_check_tensor(tokens, err));
    if (tokens->rank != 1 || ow_is_float(tokens->dtype) || tokens->shape[0] < window)
        return ow_fail(err, OW_INVALID_DATA,
                       "windows of %" PRId64 " need one axis of at least as many integers, but "
                       "'%s' is %s",
                       window, tokens->name ? tokens->name : input,
                       ow_shape_text(tokens->dtype, tokens->rank, tokens->shape).chars);
    *out = tokens;
    return OW_OK;
}

// Such as input_ids: the first input that has examples, and no other meaning.
static const char *token_input(const ow_setup *setup) {
    for (size_t i = 0; i < setup->inputs.count; i++) {
        const char *name = setup->inputs.items[i].name;
        if (ow_is_per_example(setup, i) && !ow_is_ramp(name) && strcmp(name, "labels") != 0)
            return name;
    }
    return "input_ids";
}

ow_status ow_cut_windows(ow_data *data, const ow_tensor *tensors, size_t count, ow_arena *arena,
                         ow_error *err) {
    const ow_setup *setup = data->setup;
    const char *token_name = token_input(setup);
    int64_t window = setup->options.window;
    const ow_tensor *tokens = NULL;
    OW_CHECK(find_tokens(token_name, window, tensors, count, &tokens, err));
    ow_tensor *made = OW_NEW(arena, ow_tensor, data->count);
    if (!made)
        return ow_out_of_memory(err);
    for (size_t i = 0; i < data->count; i++) {
        const char *name = setup->inputs.items[i].name;
        if (ow_is_ramp(name)) {
            OW_CHECK(ow_give_ramp(data, i, window, arena, err));
        } else if (strcmp(name, token_name) == 0 || strcmp(name, "labels") == 0) {
            made[i] =
                (ow_tensor){name,         tokens->dtype, 2, {tokens->shape[0] / window, window},
                            tokens->data, tokens->memory};
            data->inputs[i] = &made[i];
        }
    }
    return OW_OK;
}
