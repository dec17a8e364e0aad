// Keeps the command's outputs apart from its inputs and from each other, however they are spelled.
#include "cli/job.h"

#include <dirent.h>
#include <fnmatch.h>
#include <libgen.h>
#include <limits.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MAX_LINKS = 40 };

typedef struct path {
    char chars[PATH_MAX];
} path;

static path joined(const char *folder, const char *name) {
    path whole = {""};
    ow_cli_append(whole.chars, sizeof whole.chars, "%s%s%s", folder, *folder ? "/" : "", name);
    return whole;
}

// A file that is there, or one that would be made: the nearest folder that is, and the way on.
typedef struct place {
    struct stat facts;
    path rest;
} place;

static place place_of(const char *name) {
    place found = {0};
    path at = joined("", name);
    for (int links = 0; stat(at.chars, &found.facts) != 0;) {
        path target = {""}, for_folder = at, for_name = at;
        const char *folder = dirname(for_folder.chars), *last = basename(for_name.chars);
        if (strcmp(folder, at.chars) == 0)
            break;
        if (links++ < MAX_LINKS && readlink(at.chars, target.chars, sizeof target.chars - 1) > 0) {
            at = joined(target.chars[0] == '/' ? "" : folder, target.chars);
            continue;
        }
        if (strcmp(last, ".") != 0)
            found.rest = joined(last, found.rest.chars);
        at = joined("", folder);
    }
    return found;
}

// A device or a pipe has nothing to lose.
static bool are_one(const char *a, const char *b) {
    place first = place_of(a), second = place_of(b);
    return first.facts.st_dev == second.facts.st_dev && first.facts.st_ino == second.facts.st_ino &&
           strcmp(first.rest.chars, second.rest.chars) == 0 &&
           (S_ISREG(first.facts.st_mode) || S_ISDIR(first.facts.st_mode));
}

typedef struct output {
    const char *flag;
    path path; // Empty where the flag is not given.
    bool is_folder;
} output;

static ow_status spare(const output *out, const char *input, ow_error *err) {
    if (!input || !are_one(out->path.chars, input))
        return OW_OK;
    return ow_cli_misuse(err, "%s '%s' would overwrite '%s'; choose another file", out->flag,
                         out->path.chars, input);
}

// `input` is a file, or a folder of which the command reads the files that match.
static ow_status spare_all(const output *out, const char *input, const char *pattern,
                           ow_error *err) {
    DIR *listing = input ? opendir(input) : NULL;
    if (!listing)
        return spare(out, input, err);
    ow_status status = OW_OK;
    for (const struct dirent *entry; status == OW_OK && (entry = readdir(listing));)
        if (fnmatch(pattern, entry->d_name, FNM_EXTMATCH) == 0)
            status = spare(out, joined(input, entry->d_name).chars, err);
    closedir(listing);
    return status;
}

static ow_status spare_inputs(const ow_cli_job *job, const output *out, ow_error *err) {
    const ow_cli_settings *s = &job->settings;
    OW_CLI_CHECK(spare(out, s->model, err));
    for (size_t i = 1; ow_model_file(job->model, i); i++)
        OW_CLI_CHECK(spare(out, ow_model_file(job->model, i), err));
    OW_CLI_CHECK(spare_all(out, s->data, "*.npy", err));
    OW_CLI_CHECK(spare_all(out, s->eval_data, "*.npy", err));
    for (const char *const *weights = s->weights; weights && *weights; weights++)
        OW_CLI_CHECK(spare_all(out, *weights, "@(*.safetensors|*.index.json|*config.json)", err));
    for (const char *const *library = s->operators; library && *library; library++)
        OW_CLI_CHECK(spare(out, *library, err));
    return out->is_folder ? OW_OK : spare_all(out, s->fit.checkpoint_folder, "onward-*", err);
}

static output output_at(const char *flag, const char *given, const char *name, bool is_folder) {
    output out = {flag, .is_folder = is_folder};
    if (given)
        out.path = name ? joined(given, name) : joined("", given);
    return out;
}

ow_status ow_cli_keep_apart(const ow_cli_job *job, ow_error *err) {
    const ow_cli_settings *s = &job->settings;
    const output outputs[] = {
        output_at("--out", s->out, NULL, false),
        output_at("--best", s->best, NULL, false),
        output_at("--out-adapter", s->adapter, OW_CLI_ADAPTER_WEIGHTS, false),
        output_at("--out-adapter", s->adapter, "adapter_config.json", false),
        output_at("--log", s->log && strcmp(s->log, "-") != 0 ? s->log : NULL, NULL, false),
        output_at("--trace", s->trace, NULL, false),
        output_at("--out-adapter", s->adapter, NULL, true),
        output_at("--checkpoint", s->fit.checkpoint_folder, NULL, true),
        output_at("--tensorboard", s->tensorboard, NULL, true),
    };
    for (const output *out = outputs; out < outputs + OW_CLI_COUNT(outputs); out++) {
        if (!*out->path.chars)
            continue;
        OW_CLI_CHECK(spare_inputs(job, out, err));
        for (const output *other = outputs; other < out; other++)
            if (*other->path.chars && !other->is_folder &&
                are_one(out->path.chars, other->path.chars))
                return ow_cli_misuse(err, "%s '%s' would overwrite %s '%s'; choose two files",
                                     out->flag, out->path.chars, other->flag, other->path.chars);
    }
    return OW_OK;
}
