// Starts a trainer from other weights. All are matched and checked before the first is written.
#include "training/weights/weights.h"

#include "core/base/file.h"
#include "core/base/text.h"
#include "training/parallel/sameness.h"
#include "training/setup/lora.h"

#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MAX_PREFIXES = 6 };

// What becomes of one slot.
typedef struct assignment {
    const ow_named_weight *named;
    const ow_tensor *tensor; // Its new value, if it gets one,
    ow_low_rank change;      // and an adapter to merge into it, unless that has no data.
} assignment;

typedef struct loader {
    ow_trainer *trainer;
    const ow_setup *setup;
    ow_arena *arena;
    const ow_tensor *tensors;
    size_t count;
    double lora_scale;
    ow_table by_name;
    ow_text ours, theirs; // The prefixes in which the trainer's names and the tensors' differ.
    bool *is_used;        // By tensor.
    assignment *plan;     // By slot.
    void *scratch[2];     // Each can hold any weight that is written.
    ow_error *err;
} loader;

// ---- Names

// The tensor for a weight whose name has its last `cut` characters replaced by `ending`.
static const ow_tensor *look_up(const loader *l, const char *name, size_t cut, const char *ending) {
    size_t skipped = strlen(l->ours.chars);
    char theirs[1024];
    if (!ow_starts_with(name, l->ours.chars) || strlen(name) < skipped + cut)
        return NULL;
    int length = snprintf(theirs, sizeof theirs, "%s%.*s%s", l->theirs.chars,
                          (int)(strlen(name) - skipped - cut), name + skipped, ending);
    return (size_t)length < sizeof theirs ? ow_table_find(&l->by_name, theirs) : NULL;
}

static const ow_tensor *tensor_for(const loader *l, const char *name) {
    static const struct {
        const char *ours, *theirs;
    } spellings[] = {
        {"", ""},
        {"LayerNorm.weight", "LayerNorm.gamma"}, // As the original BERT's files have it.
        {"LayerNorm.bias", "LayerNorm.beta"},
        {".weight", ".base_layer.weight"}, // A layer that PEFT has adapted.
        {".bias", ".base_layer.bias"},
    };
    const ow_tensor *found = NULL;
    for (size_t i = 0; !found && i < OW_COUNT(spellings); i++)
        if (ow_ends_with(name, spellings[i].ours))
            found = look_up(l, name, strlen(spellings[i].ours), spellings[i].theirs);
    return found;
}

static const ow_tensor *matrix_for(const loader *l, const char *layer, const char *ending) {
    return look_up(l, layer, strlen(layer) - (size_t)ow_module_length(layer), ending);
}

static int compare_names(const void *a, const void *b) {
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

// The paths of modules that hold most of the names, from "" on. Returns how many there are.
static int list_prefixes(const char **names, size_t count, ow_text prefixes[MAX_PREFIXES]) {
    int found = 1;
    qsort((void *)names, count, sizeof *names, compare_names);
    const char *median = count > 0 ? names[count / 2] : "", *dot = strchr(median, '.');
    for (; dot && found < MAX_PREFIXES; dot = strchr(dot + 1, '.')) {
        ow_text_append(&prefixes[found], "%.*s", (int)(dot + 1 - median), median);
        size_t inside = 0;
        bool has_modules = false; // Inside a single layer, any "weight" would match any other.
        for (size_t i = 0; i < count; i++)
            if (ow_starts_with(names[i], prefixes[found].chars)) {
                inside++;
                has_modules |= strchr(names[i] + strlen(prefixes[found].chars), '.') != NULL;
            }
        if (2 * inside <= count || !has_modules)
            break;
        found++;
    }
    return found;
}

static size_t count_matches(const loader *l) {
    size_t matches = 0;
    for (size_t i = 0; i < l->setup->name_count; i++) {
        const char *name = l->setup->names[i].info.name;
        matches += tensor_for(l, name) || matrix_for(l, name, OW_LORA_A);
    }
    return matches;
}

// Either side may have been saved from inside a wrapper, or without its head.
static ow_status choose_prefixes(loader *l) {
    const ow_setup *setup = l->setup;
    const char **names = OW_NEW(l->arena, const char *, setup->name_count + l->count);
    if (!names)
        return ow_out_of_memory(l->err);
    for (size_t i = 0; i < setup->name_count + l->count; i++)
        names[i] = i < l->count ? l->tensors[i].name : setup->names[i - l->count].info.name;
    ow_text ours[MAX_PREFIXES] = {0}, theirs[MAX_PREFIXES] = {0};
    int their_count = list_prefixes(names, l->count, theirs);
    int our_count = list_prefixes(names + l->count, setup->name_count, ours);
    size_t most = 0;
    loader trial = *l;
    for (int i = 0; i < our_count * their_count; i++) {
        trial.ours = ours[i / their_count];
        trial.theirs = theirs[i % their_count];
        size_t matches = count_matches(&trial);
        if (matches > most) {
            most = matches;
            *l = trial;
        }
    }
    if (most > 0)
        return OW_OK;
    return ow_fail(
        l->err, OW_INVALID_DATA,
        "no tensor names a weight of '%s': they have names such as '%s', and it has '%s'",
        setup->model->label, l->count ? l->tensors[0].name : "",
        setup->name_count ? setup->names[0].info.name : "");
}

static ow_status index_tensors(loader *l) {
    if (l->count > 0 && !l->tensors)
        return ow_fail(l->err, OW_INVALID_ARGUMENT, "the tensors are NULL");
    for (size_t i = 0; i < l->count; i++) {
        const char *name = l->tensors[i].name;
        if (!name || ow_table_find(&l->by_name, name))
            return ow_fail(l->err, OW_INVALID_ARGUMENT, "tensor %zu needs a name of its own", i);
        if (!ow_table_set(&l->by_name, l->arena, name, &l->tensors[i]))
            return ow_out_of_memory(l->err);
    }
    return OW_OK;
}

// ---- Planning

static ow_status plan_merge(loader *l, const ow_named_weight *layer, const ow_tensor *a) {
    const ow_tensor *b = matrix_for(l, layer->info.name, OW_LORA_B);
    const ow_model *model = l->setup->model;
    const ow_weight *weight =
        layer->slot < model->weights.count ? &model->weights.items[layer->slot] : NULL;
    if (!b || a->rank != 2 || !weight || weight->input_axis < 0 || weight->is_table)
        return ow_fail(l->err, OW_INVALID_DATA,
                       "'%s' is not half of an adapter for a linear layer with a matrix of its own",
                       a->name);
    if (l->setup->options.lora_rank > 0)
        return ow_fail(l->err, OW_INVALID_DATA,
                       "it adapts '%s', which is no LoRA target of this run", layer->info.name);
    int axis = weight->input_axis;
    const int64_t *shape = weight->info.shape;
    ow_named_weight of_a = {{a->name, OW_F32, 2, {a->shape[0], shape[axis]}}};
    ow_named_weight of_b = {{b->name, OW_F32, 2, {shape[1 - axis], a->shape[0]}}};
    OW_CHECK(ow_check_fit(&of_a, a, l->err));
    OW_CHECK(ow_check_fit(&of_b, b, l->err));
    ow_low_rank *change = &l->plan[layer->slot].change;
    OW_CHECK(ow_low_rank_make(l->setup, layer->slot, a->shape[0], l->lora_scale, l->arena, change,
                              l->err));
    ow_view given_a = ow_tensor_view(a), given_b = ow_tensor_view(b);
    ow_view_copy(&given_a, &change->a);
    ow_view_copy(&given_b, &change->b);
    l->is_used[a - l->tensors] = l->is_used[b - l->tensors] = true;
    return OW_OK;
}

static ow_status plan_name(loader *l, const ow_named_weight *named) {
    const ow_tensor *a = l->lora_scale != 0 ? matrix_for(l, named->info.name, OW_LORA_A) : NULL;
    if (a && !l->setup->slots.items[named->slot].adapter)
        OW_CHECK(plan_merge(l, named, a));
    const ow_tensor *tensor = tensor_for(l, named->info.name);
    if (!tensor)
        return OW_OK;
    OW_CHECK(ow_check_fit(named, tensor, l->err));
    l->is_used[tensor - l->tensors] = true;
    assignment *planned = &l->plan[named->slot];
    if (!planned->tensor) {
        planned->named = named;
        planned->tensor = tensor;
    }
    return OW_OK;
}

static bool is_written(const assignment *planned) {
    return planned->tensor || planned->change.a.data;
}

static ow_view in_scratch(const loader *l, int which, size_t slot) {
    ow_view view = l->setup->slots.items[slot].layout;
    view.data = l->scratch[which];
    return view;
}

static ow_view lay_out(const loader *l, int which, const ow_named_weight *named,
                       const ow_tensor *tensor) {
    ow_view from = ow_in_slot_shape(named, tensor->data, tensor->dtype);
    ow_view to = in_scratch(l, which, named->slot);
    ow_view_copy(&from, &to);
    return to;
}

static ow_status check_tie(const loader *l, const ow_named_weight *named) {
    const assignment *planned = &l->plan[named->slot];
    const ow_tensor *tensor = tensor_for(l, named->info.name);
    if (!tensor || tensor == planned->tensor)
        return OW_OK;
    ow_view first = lay_out(l, 0, planned->named, planned->tensor);
    if (memcmp(first.data, lay_out(l, 1, named, tensor).data, ow_view_bytes(&first)) == 0)
        return OW_OK;
    return ow_fail(l->err, OW_INVALID_DATA,
                   "'%s' and '%s' differ, but are one weight in '%s'; export the model with these "
                   "weights in it",
                   planned->tensor->name, tensor->name, l->setup->model->label);
}

static ow_status make_plan(loader *l) {
    const ow_setup *setup = l->setup;
    if (!l->is_used || !l->plan)
        return ow_out_of_memory(l->err);
    OW_CHECK(index_tensors(l));
    OW_CHECK(choose_prefixes(l));
    size_t largest = 1;
    for (size_t i = 0; i < setup->name_count; i++) {
        size_t slot = setup->names[i].slot, bytes = ow_view_bytes(&setup->slots.items[slot].layout);
        OW_CHECK(plan_name(l, &setup->names[i]));
        largest = is_written(&l->plan[slot]) && bytes > largest ? bytes : largest;
    }
    for (size_t i = 0; i < OW_COUNT(l->scratch); i++)
        if (!(l->scratch[i] = malloc(largest)))
            return ow_out_of_memory(l->err);
    for (size_t i = 0; i < setup->name_count; i++)
        OW_CHECK(check_tie(l, &setup->names[i]));
    for (size_t i = 0; i < l->count; i++) // Part of an adapter would be another model.
        if (!l->is_used[i] && strstr(l->tensors[i].name, ".lora_"))
            return ow_fail(l->err, OW_INVALID_DATA, "the model has no place for '%s'%s",
                           l->tensors[i].name,
                           l->lora_scale != 0 ? "" : "; load the adapter's folder");
    for (size_t slot = 0; slot < setup->slots.count; slot++)
        if (is_written(&l->plan[slot]))
            OW_CHECK(ow_prepare_to_write(l->trainer, slot, l->err));
    return OW_OK;
}

// ---- Writing

static ow_status write_slot(const loader *l, size_t slot) {
    ow_state *state = &l->trainer->state;
    const assignment *planned = &l->plan[slot];
    ow_view value = in_scratch(l, 0, slot);
    const ow_slot *held = &l->setup->slots.items[slot];
    if (ow_is_held(held) && !ow_is_in_stage(held, l->setup->stage)) // This only marks it.
        return ow_state_write(state, OW_WEIGHTS, slot, &value, l->err);
    if (planned->tensor)
        lay_out(l, 0, planned->named, planned->tensor);
    else
        OW_CHECK(ow_state_read(state, OW_WEIGHTS, slot, &value, l->err));
    if (planned->change.a.data)
        ow_low_rank_add(&planned->change, l->setup, slot, &value);
    return ow_state_write(state, OW_WEIGHTS, slot, &value, l->err);
}

// An adapter's file is not expected to have the model's weights, nor a model's to have adapters.
static void report(const loader *l, const char *source) {
    const ow_setup *setup = l->setup;
    ow_name_list missing = {0}, unknown = {0};
    for (size_t slot = 0; slot < setup->slots.count; slot++) {
        const ow_slot *own = &setup->slots.items[slot];
        size_t wanted = l->lora_scale != 0 ? own->adapter : slot;
        bool is_wanted = l->lora_scale != 0 ? own->adapter != 0 : !own->is_adapter;
        if (is_wanted && own->named && !l->plan[wanted].tensor)
            ow_mention(&missing, setup->slots.items[wanted].named->info.name);
    }
    for (size_t i = 0; i < l->count; i++)
        if (!l->is_used[i])
            ow_mention(&unknown, l->tensors[i].name);
    if (strcmp(l->ours.chars, l->theirs.chars) != 0 && l->lora_scale == 0)
        ow_log(&setup->logger, OW_LOG_INFO, "taking '%sNAME' of %s for '%sNAME'", l->theirs.chars,
               source, l->ours.chars);
    if (missing.count > 0)
        ow_log(&setup->logger, OW_LOG_WARNING, "missing from %s, and left unchanged: %s", source,
               ow_name_list_text(&missing).chars);
    if (unknown.count > 0)
        ow_log(&setup->logger, OW_LOG_WARNING, "in %s but not in the model, and ignored: %s",
               source, ow_name_list_text(&unknown).chars);
}

ow_status ow_take_weights(ow_trainer *trainer, const ow_tensor *tensors, size_t count,
                          double lora_scale, const char *source, ow_error *err) {
    ow_status status = OW_OK;
    ow_arena arena = {0};
    const ow_setup *setup = &trainer->setup;
    loader l = {trainer, setup, &arena, tensors, count, lora_scale, .err = err};
    l.is_used = OW_NEW(&arena, bool, count);
    l.plan = OW_NEW(&arena, assignment, setup->slots.count);
    OW_TRY(ow_require_stages(trainer, err));
    OW_TRY(ow_group_agree(trainer->layout.everyone, make_plan(&l), err));
    OW_TRY(ow_require_same_weights(setup->options.ranks, tensors, l.is_used, count, err));
    for (size_t slot = 0; slot < setup->slots.count; slot++)
        if (is_written(&l.plan[slot]))
            OW_TRY(ow_group_give_up(trainer->layout.everyone, write_slot(&l, slot), err));
    report(&l, source);
done:
    free(l.scratch[0]);
    free(l.scratch[1]);
    ow_arena_release(&arena);
    return status;
}

ow_status ow_trainer_set_weights(ow_trainer *trainer, const ow_tensor *tensors, size_t count,
                                 ow_error *err) {
    return ow_take_weights(trainer, tensors, count, 0, "the tensors", err);
}

// ---- Files

// Hugging Face gives the file in a model's folder, or an adapter's, a fixed name.
static const char *file_at(ow_arena *arena, const char *path) {
    struct stat facts;
    if (stat(path, &facts) != 0 || !S_ISDIR(facts.st_mode))
        return path;
    const char *adapter = ow_arena_format(arena, "%s/" OW_ADAPTER_WEIGHTS, path);
    return !adapter || access(adapter, F_OK) == 0
               ? adapter
               : ow_arena_format(arena, "%s/model.safetensors", path);
}

ow_status ow_trainer_load_weights(ow_trainer *trainer, const char *path, ow_error *err) {
    if (!path)
        return ow_fail(err, OW_INVALID_ARGUMENT, "ow_trainer_load_weights needs a path");
    ow_arena *arena = &trainer->call_memory;
    ow_arena_reset(arena);
    const char *file = file_at(arena, path), *name = file ? ow_file_name(file) : NULL;
    const char *folder = file ? ow_arena_format(arena, "%.*s", (int)(name - file), file) : NULL;
    const char *source = ow_arena_format(arena, "'%s'", path);
    ow_tensors *set = NULL;
    ow_status status =
        folder && source ? ow_tensors_load(file, NULL, &set, err) : ow_out_of_memory(err);
    status = ow_group_agree(trainer->layout.everyone, status, err);
    if (status != OW_OK || !set) {
        ow_tensors_destroy(set);
        return status;
    }
    status = strcmp(name, OW_ADAPTER_WEIGHTS) == 0
                 ? ow_take_adapter(trainer, set, folder, source, err)
                 : ow_take_weights(trainer, ow_tensors_items(set), ow_tensors_count(set), 0, source,
                                   err);
    ow_tensors_destroy(set);
    return ow_context(err, status, "loading %s", source);
}
