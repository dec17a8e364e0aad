#include "training/weights/match.h"

#include "core/base/text.h"
#include "training/setup/lora.h"
#include "training/weights/modules.h"

#include <stdio.h>
#include <stdlib.h>

enum { MAX_PREFIXES = 6 };

// The tensor for a weight whose name has its last `cut` characters replaced by `ending`.
static const ow_tensor *look_up(const ow_matcher *m, const char *name, size_t cut,
                                const char *ending) {
    size_t skipped = strlen(m->ours.chars);
    char theirs[1024];
    if (!ow_starts_with(name, m->ours.chars) || strlen(name) < skipped + cut)
        return NULL;
    int length = snprintf(theirs, sizeof theirs, "%s%.*s%s", m->theirs.chars,
                          (int)(strlen(name) - skipped - cut), name + skipped, ending);
    return (size_t)length < sizeof theirs ? ow_table_find(&m->by_name, theirs) : NULL;
}

const ow_tensor *ow_tensor_for(const ow_matcher *m, const char *name) {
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
            found = look_up(m, name, strlen(spellings[i].ours), spellings[i].theirs);
    return found;
}

const ow_tensor *ow_matrix_for(const ow_matcher *m, const char *name, const char *ending) {
    return look_up(m, name, strlen(name) - (size_t)ow_module_length(name), ending);
}

// ---- Prefixes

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

static size_t count_matches(const ow_matcher *m, const ow_setup *setup) {
    size_t matches = 0;
    for (size_t i = 0; i < setup->name_count; i++) {
        const char *name = setup->names[i].info.name;
        size_t own_part = strlen(name) - ow_parent_length(name, strlen(name));
        matches += ow_tensor_for(m, name) || ow_matrix_for(m, name, OW_LORA_A) ||
                   look_up(m, name, own_part, OW_LORA_A);
    }
    return matches;
}

// Either side may have been saved from inside a wrapper, or without its head. `names` are the
// `count` tensors', and then the trainer's. False if no choice matches anything.
static bool choose_prefixes(ow_matcher *m, const ow_setup *setup, const char **names,
                            size_t count) {
    ow_text ours[MAX_PREFIXES] = {0}, theirs[MAX_PREFIXES] = {0};
    int their_count = list_prefixes(names, count, theirs);
    int our_count = list_prefixes(names + count, setup->name_count, ours);
    size_t most = 0;
    for (int i = 0; i < our_count * their_count; i++) {
        ow_matcher trial = {m->by_name, ours[i / their_count], theirs[i % their_count]};
        size_t matches = count_matches(&trial, setup);
        if (matches > most) {
            most = matches;
            *m = trial;
        }
    }
    return most > 0;
}

ow_status ow_match_weights(const ow_setup *setup, const ow_tensor *tensors, size_t count,
                           ow_arena *arena, ow_matcher *out, ow_error *err) {
    *out = (ow_matcher){0};
    if (count > 0 && !tensors)
        return ow_fail(err, OW_INVALID_ARGUMENT, "the tensors are NULL");
    const char **names = OW_NEW(arena, const char *, count + setup->name_count);
    if (!names)
        return ow_out_of_memory(err);
    for (size_t i = 0; i < count; i++) {
        names[i] = tensors[i].name;
        if (!names[i] || ow_table_find(&out->by_name, names[i]))
            return ow_fail(err, OW_INVALID_ARGUMENT, "tensor %zu needs a name of its own", i);
        if (!ow_table_set(&out->by_name, arena, names[i], &tensors[i]))
            return ow_out_of_memory(err);
    }
    for (size_t i = 0; i < setup->name_count; i++)
        names[count + i] = setup->names[i].info.name;
    if (choose_prefixes(out, setup, names, count))
        return OW_OK;
    return ow_fail(
        err, OW_INVALID_DATA,
        "no tensor names a weight of '%s': they have names such as '%s', and it has '%s'",
        setup->model->label, count ? tensors[0].name : "",
        setup->name_count ? setup->names[0].info.name : "");
}

// ---- Parameters that PEFT has wrapped

typedef struct renaming {
    const char *name;
    const ow_tensor *tensor;
} renaming;

typedef struct unwrapper {
    const ow_matcher *m;
    ow_arena *arena;
    OW_LIST(const char *) wrapped; // As the tensors name them, in the model's order.
    OW_LIST(renaming) renamings;
} unwrapper;

// Notes that the tensor `key` inside so many wrappers of this weight's module is to be called
// `name`. Returns false when memory runs out, as does all that follows.
static bool note_renaming(unwrapper *u, const char *weight, size_t wrappers, const char *key,
                          const char *name) {
    const char *inside = ow_inside_wrappers(u->arena, wrappers);
    int module = (int)ow_parent_length(weight, strlen(weight));
    const char *old =
        inside ? ow_arena_format(u->arena, "%.*s%s%s", module, weight, inside, key) : NULL;
    const ow_tensor *tensor = old ? ow_table_find(&u->m->by_name, old) : NULL;
    return old && name && (!tensor || OW_PUSH(u->arena, &u->renamings, (renaming){name, tensor}));
}

static bool unwrap(unwrapper *u, const char *weight) {
    size_t wrappers = 0;
    bool ok = true;
    for (size_t i = u->wrapped.count; ok && i-- > 0;) {
        for (int half = 0; ok && half < 2 && u->wrapped.items[i] == weight; half++) {
            const char *ending = half ? OW_LORA_B : OW_LORA_A;
            ok = note_renaming(
                u, weight, wrappers, ending,
                ow_arena_format(u->arena, "%.*s%s", ow_module_length(weight), weight, ending));
        }
        wrappers += ow_are_siblings(u->wrapped.items[i], weight);
    }
    const char *own_part = weight + ow_parent_length(weight, strlen(weight));
    return ok && (wrappers == 0 || note_renaming(u, weight, wrappers, own_part, weight));
}

ow_status ow_match_wrapped(ow_matcher *m, const ow_setup *setup, const ow_table *targets,
                           ow_arena *arena, ow_error *err) {
    unwrapper u = {m, arena};
    OW_LIST(const char *) weights = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < setup->model->state_dict.count; i++) {
        const char *name = setup->names[i].info.name;
        if (!ow_starts_with(name, m->ours.chars))
            continue;
        name = ow_arena_format(arena, "%s%s", m->theirs.chars, name + strlen(m->ours.chars));
        ok = name && OW_PUSH(arena, &weights, name) &&
             (!ow_is_named_by(targets, name) || OW_PUSH(arena, &u.wrapped, name));
    }
    for (size_t i = 0; ok && i < weights.count; i++)
        ok = unwrap(&u, weights.items[i]);
    // One tensor's new name may be another's old one.
    for (size_t i = 0; ok && i < u.renamings.count; i++)
        ok = ow_table_set(&m->by_name, arena, u.renamings.items[i].tensor->name, NULL);
    for (size_t i = 0; ok && i < u.renamings.count; i++)
        ok = ow_table_set(&m->by_name, arena, u.renamings.items[i].name,
                          u.renamings.items[i].tensor);
    return ok ? OW_OK : ow_out_of_memory(err);
}
