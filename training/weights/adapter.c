#include "training/weights/adapter.h"

#include "core/base/file.h"
#include "core/io/json.h"
#include "training/parallel/assemble.h"
#include "training/parallel/settle.h"
#include "training/setup/lora.h"
#include "training/setup/names.h"
#include "training/trainer.h"
#include "training/weights/load.h"
#include "training/weights/save.h"

#include <errno.h>
#include <math.h>
#include <sys/stat.h>
#include <unistd.h>

#define CONFIGURATION "adapter_config.json"

// ---- Saving

typedef struct saver {
    ow_trainer *trainer;
    const ow_setup *setup;
    ow_arena *arena;
    const char *wrapper; // What is still to be taken off the names, or NULL.
    ow_weight_file file;
    json_t *targets;
    ow_table modules; // Those that are adapted.
    bool are_all_fan_in;
    ow_error *err;
} saver;

// A module with one child, which holds all its weights, is taken for a wrapper.
static ow_status guess_wrapper(saver *s) {
    const ow_model *model = s->setup->model;
    const char *wrapper = NULL;
    for (size_t i = 0; i < model->state_dict.count; i++) {
        const char *name = model->state_dict.items[i].name;
        if (model->state_dict.items[i].is_made_up)
            continue;
        if (!wrapper)
            wrapper = ow_arena_format(s->arena, "%.*s", (int)strcspn(name, "."), name);
        if (!wrapper)
            return ow_out_of_memory(s->err);
        if (ow_unwrapped(name, wrapper) == name)
            return OW_OK;
    }
    s->wrapper = wrapper;
    if (wrapper)
        ow_log(&s->setup->logger, OW_LOG_INFO,
               "the adapter's names leave out '%s.', which seems to be a wrapper's", wrapper);
    return OW_OK;
}

static ow_status list_targets(saver *s) {
    ow_name_list foreign = {0};
    s->are_all_fan_in = true;
    for (size_t i = 0; i < s->setup->slots.count; i++) {
        if (!s->setup->slots.items[i].adapter)
            continue;
        const ow_named_weight *layer = s->setup->slots.items[i].named;
        const char *name = ow_unwrapped(layer->info.name, s->wrapper);
        size_t length = (size_t)ow_module_length(name);
        if (!name[length])
            ow_mention(&foreign, name);
        s->are_all_fan_in &= s->setup->model->weights.items[i].input_axis == layer->is_transposed;
        if (json_array_append_new(s->targets, json_stringn_nocheck(name, length)) != 0 ||
            !ow_table_put(&s->modules, s->arena, name, length, name))
            return ow_out_of_memory(s->err);
    }
    if (foreign.count > 0)
        ow_log(&s->setup->logger, OW_LOG_WARNING,
               "PEFT adapts only a module's 'weight', so only Onward can load the adapters of %s",
               ow_name_list_text(&foreign).chars);
    return OW_OK;
}

// Besides the adapters, all else that training changes. PEFT keeps an adapted module inside
// another.
static ow_status list_tensors(saver *s) {
    const ow_setup *setup = s->setup;
    for (const ow_named_weight *named = setup->names; named < setup->names + setup->name_count;
         named++) {
        ow_role role = setup->slots.items[named->slot].role;
        bool is_the_models = named->slot < setup->model->weights.count;
        if (is_the_models && (role == OW_FROZEN || role == OW_CONSTANT))
            continue;
        const char *name = ow_unwrapped(named->info.name, s->wrapper), *dot = strrchr(name, '.');
        int length = dot ? (int)(dot - name) : 0;
        const char *inner = ow_table_get(&s->modules, name, (size_t)length) ? ".base_layer" : "";
        name = ow_arena_format(s->arena, "base_model.model.%.*s%s%s", length, name, inner,
                               name + length);
        OW_CHECK(ow_weight_file_add(s->trainer, &s->file, named, name, s->err));
    }
    return OW_OK;
}

static ow_status write_configuration(const saver *s, FILE *stream) {
    const ow_trainer_options *options = &s->setup->options;
    double alpha = options->lora_alpha;
    json_t *number = alpha == floor(alpha) && alpha < 0x1p53 ? json_integer((json_int_t)alpha)
                                                             : json_real(alpha);
    // clang-format off
    json_t *json = json_pack("{s:s, s:I, s:o, s:f, s:s, s:b, s:O}",
                             "peft_type", "LORA",
                             "r", (json_int_t)options->lora_rank,
                             "lora_alpha", number,
                             "lora_dropout", 0.0,
                             "bias", "none",
                             "fan_in_fan_out", s->are_all_fan_in,
                             "target_modules", s->targets);
    // clang-format on
    char *text = NULL;
    ow_status status = ow_json_print(json, JSON_INDENT(2) | JSON_ENSURE_ASCII, &text, s->err);
    if (status == OW_OK &&
        (fprintf(stream, "%s\n", text) < 0 || fflush(stream) != 0 || fsync(fileno(stream)) != 0))
        status = ow_system_error(s->err);
    free(text);
    json_decref(json);
    return status;
}

// The configuration is written first and named last, so that a full disk leaves the old pair.
static ow_status save_adapter(ow_trainer *trainer, const char *folder, ow_error *err) {
    ow_status status = OW_OK;
    ow_draft draft = {0};
    ow_arena_reset(&trainer->call_memory);
    saver s = {trainer, &trainer->setup, &trainer->call_memory, .targets = json_array(),
               .err = err};
    const char *weights = ow_arena_format(s.arena, "%s/" OW_ADAPTER_WEIGHTS, folder);
    const char *configuration = ow_arena_format(s.arena, "%s/" CONFIGURATION, folder);
    OW_TRY(s.targets && weights && configuration ? OW_OK : ow_out_of_memory(err));
    OW_TRY(s.setup->options.wrapper ? OW_OK : guess_wrapper(&s));
    OW_TRY(list_targets(&s));
    OW_TRY(list_tensors(&s));
    OW_TRY(mkdir(folder, 0777) == 0 || errno == EEXIST ? OW_OK : ow_system_error(err));
    OW_TRY(ow_draft_begin(configuration, &draft, err));
    OW_TRY(write_configuration(&s, draft.stream));
    OW_TRY(ow_weight_file_save(&s.file, weights, err));
    status = ow_draft_commit(&draft, err);
done:
    ow_draft_release(&draft);
    json_decref(s.targets);
    return ow_context(err, status, "saving the adapter in '%s'", folder);
}

ow_status ow_trainer_save_adapter(ow_trainer *trainer, const char *folder, ow_error *err) {
    if (!folder || trainer->setup.options.lora_rank == 0)
        return ow_fail(err, OW_INVALID_ARGUMENT,
                       "ow_trainer_save_adapter needs a folder, and a trainer with a lora_rank");
    OW_CHECK(ow_require_stages(trainer, err));
    ow_status status =
        ow_is_first_rank(&trainer->setup) ? save_adapter(trainer, folder, err) : OW_OK;
    return ow_serve_first_rank(&trainer->state, status, err);
}

// ---- Loading

static bool is_set(const json_t *value) {
    return json_is_true(value) || json_object_size(value) > 0 || json_array_size(value) > 0;
}

static ow_status read_scale(const ow_trainer_options *options, const json_t *json, double *scale,
                            ow_error *err) {
    static const char *const variants[] = {
        "use_dora",      "use_qalora",        "lora_bias",         "rank_pattern",
        "alpha_pattern", "layer_replication", "target_parameters", "alora_invocation_tokens"};
    const char *type = json_string_value(json_object_get(json, "peft_type"));
    double rank = json_number_value(json_object_get(json, "r"));
    double alpha = json_number_value(json_object_get(json, "lora_alpha"));
    if (!type || strcmp(type, "LORA") != 0 || rank < 1 || alpha <= 0)
        return ow_fail(err, OW_INVALID_DATA, "it does not give LORA with an r and a lora_alpha");
    for (size_t i = 0; i < OW_COUNT(variants); i++)
        if (is_set(json_object_get(json, variants[i])))
            return ow_fail(err, OW_UNSUPPORTED, "'%s' is not supported; merge the adapter in PEFT",
                           variants[i]);
    *scale = alpha / (is_set(json_object_get(json, "use_rslora")) ? sqrt(rank) : rank);
    if (options->lora_rank == 0 ||
        (rank == (double)options->lora_rank && fabs(*scale / ow_lora_scale(options) - 1) < 1e-6))
        return OW_OK;
    return ow_fail(err, OW_INVALID_DATA,
                   "it has LoRA rank %g and alpha %.9g, and this run has %" PRId64 " and %.9g",
                   rank, *scale * rank, options->lora_rank, options->lora_alpha);
}

static ow_status read_configuration(const ow_trainer_options *options, const char *path,
                                    double *scale, ow_error *err) {
    ow_status status = OW_OK;
    ow_file file = {0};
    json_t *json = NULL;
    OW_TRY(ow_file_open(path, &file, err));
    OW_TRY(ow_file_map(&file, err));
    OW_TRY(ow_json_parse(file.bytes, (size_t)file.size, OW_INVALID_DATA, &json, err));
    status = read_scale(options, json, scale, err);
done:
    json_decref(json);
    ow_file_close(&file);
    return status;
}

ow_status ow_take_adapter(ow_trainer *trainer, const ow_tensors *tensors, const char *folder,
                          const char *source, ow_error *err) {
    const char *path = ow_arena_format(&trainer->call_memory, "%s" CONFIGURATION, folder);
    if (!path)
        return ow_group_give_up(trainer->layout.everyone, ow_out_of_memory(err), err);
    double scale = 0;
    ow_status status = read_configuration(&trainer->setup.options, path, &scale, err);
    OW_CHECK(ow_group_agree(trainer->layout.everyone, ow_context(err, status, CONFIGURATION), err));
    return ow_take_weights(trainer, ow_tensors_items(tensors), ow_tensors_count(tensors), scale,
                           source, err);
}
