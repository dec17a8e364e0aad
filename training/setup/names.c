#include "training/setup/names.h"

#include "core/base/text.h"

enum { MAX_MENTIONS = 3 };

const char *ow_unwrapped(const char *name, const char *wrapper) {
    bool is_inside = wrapper && ow_starts_with(name, wrapper) && name[strlen(wrapper)] == '.';
    return is_inside ? name + strlen(wrapper) + 1 : name;
}

static ow_weight_kind kind_of(const ow_setup *setup, size_t slot) {
    const ow_model *model = setup->model;
    if (slot < model->weights.count && !model->weights.items[slot].is_parameter)
        return OW_BUFFER;
    return setup->slots.items[slot].role == OW_TRAINED ? OW_TRAINED_PARAMETER : OW_FROZEN_PARAMETER;
}

static ow_status add_name(ow_setup *setup, ow_named_weight *named, ow_state_entry entry,
                          ow_error *err) {
    size_t index = (size_t)entry.weight;
    ow_slot *slot = &setup->slots.items[index];
    const char *name = ow_unwrapped(entry.name, setup->options.wrapper);
    if (ow_table_find(&setup->by_name, name))
        return ow_fail(err, OW_INVALID_MODEL, "two weights of '%s' would be named '%s'",
                       setup->model->label, name);
    // What training moves is saved as it is held, since 16 bits would round a small change away.
    ow_dtype dtype = slot->adapter ? ow_wide_dtype(slot->layout.dtype) : slot->layout.dtype;
    *named = (ow_named_weight){{name, dtype, slot->layout.rank, .kind = kind_of(setup, index)},
                               index,
                               entry.is_transposed,
                               entry.is_made_up};
    for (int axis = 0; axis < slot->layout.rank; axis++)
        named->info.shape[axis] = slot->layout.shape[entry.is_transposed ? 1 - axis : axis];
    slot->is_shared = slot->named != NULL;
    if (slot->named)
        named->info.tied_to = slot->named->info.name;
    else
        slot->named = named;
    return ow_table_set(&setup->by_name, &setup->arena, name, named) ? OW_OK
                                                                     : ow_out_of_memory(err);
}

ow_status ow_check_wrapper(const ow_setup *setup, ow_error *err) {
    const ow_model *model = setup->model;
    const char *wrapper = setup->options.wrapper, *name = "";
    if (!wrapper || strcmp(wrapper, ".") == 0)
        return OW_OK;
    for (size_t i = 0; i < model->state_dict.count; i++) {
        name = model->state_dict.items[i].name;
        if (ow_unwrapped(name, wrapper) != name)
            return OW_OK;
    }
    return ow_fail(err, OW_INVALID_MODEL,
                   "no weight of '%s' lies inside the wrapper's '%s'; they have names such as '%s'",
                   model->label, wrapper, name);
}

ow_status ow_list_names(ow_setup *setup, ow_error *err) {
    const ow_model *model = setup->model;
    setup->name_count = model->state_dict.count + setup->slots.count - model->weights.count;
    ow_named_weight *next = setup->names =
        OW_NEW(&setup->arena, ow_named_weight, setup->name_count);
    if (!next)
        return ow_out_of_memory(err);
    for (size_t i = 0; i < model->state_dict.count; i++)
        OW_CHECK(add_name(setup, next++, model->state_dict.items[i], err));
    for (size_t i = model->weights.count; i < setup->slots.count; i++)
        OW_CHECK(
            add_name(setup, next++, (ow_state_entry){setup->slots.items[i].name, (int)i}, err));
    return OW_OK;
}

ow_view ow_in_slot_shape(const ow_named_weight *named, const void *data, ow_dtype dtype) {
    ow_view view = ow_dense_view(data, dtype, named->info.rank, named->info.shape);
    return named->is_transposed ? ow_transposed_view(&view) : view;
}

ow_status ow_check_host_tensor(const ow_tensor *tensor, ow_error *err) {
    if (tensor->rank < 0 || tensor->rank > OW_MAX_RANK || !ow_dtype_size(tensor->dtype) ||
        tensor->memory != OW_HOST_MEMORY)
        return ow_fail(err, OW_INVALID_ARGUMENT, "'%s' is not a valid tensor in host memory",
                       tensor->name);
    if (!tensor->data && ow_shape_elements(tensor->rank, tensor->shape) > 0)
        return ow_fail(err, OW_INVALID_ARGUMENT, "'%s' has no data", tensor->name);
    return OW_OK;
}

ow_status ow_check_fit(const ow_named_weight *named, const ow_tensor *tensor, ow_error *err) {
    const ow_weight_info *info = &named->info;
    OW_CHECK(ow_check_host_tensor(tensor, err));
    if (tensor->rank != info->rank ||
        memcmp(tensor->shape, info->shape, (size_t)info->rank * sizeof *info->shape) != 0 ||
        (ow_is_float(tensor->dtype) != ow_is_float(info->dtype) && info->kind != OW_BUFFER))
        return ow_fail(err, OW_INVALID_DATA, "'%s' is %s, and the model's '%s' is %s", tensor->name,
                       ow_shape_text(tensor->dtype, tensor->rank, tensor->shape).chars, info->name,
                       ow_shape_text(info->dtype, info->rank, info->shape).chars);
    return OW_OK;
}

void ow_mention(ow_name_list *list, const char *name) {
    if (list->count++ < MAX_MENTIONS)
        ow_text_append(&list->first, "%s'%.72s'", list->count > 1 ? ", " : "", name);
}

ow_text ow_name_list_text(const ow_name_list *list) {
    ow_text text = list->first;
    if (list->count > MAX_MENTIONS)
        ow_text_append(&text, " and %zu more", list->count - MAX_MENTIONS);
    return text;
}
