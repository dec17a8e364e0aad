// The command as one of several ranks. The first alone speaks and writes.
#include "cli/job.h"

#include <stdlib.h>
#include <string.h>

// What may differ from host to host: its device and cores, and where its files lie.
static uint64_t digest(const ow_cli_settings *settings, const ow_cli_flag *flag) {
    const void *setting = (const char *)settings + flag->offset;
    uint64_t value = 0;
    if (strcmp(flag->name, "device") == 0 || strcmp(flag->name, "threads") == 0)
        return 0;
    switch (flag->kind) {
    case OW_CLI_SWITCH: return *(const bool *)setting;
    case OW_CLI_TEXT: return *(const char *const *)setting != NULL;
    case OW_CLI_LIST:
        for (const char *const *item = *(const char *const *const *)setting; item && *item; item++)
            value++;
        return value;
    case OW_CLI_CHOICE:
    case OW_CLI_INT: return *(const unsigned *)setting;
    default: memcpy(&value, setting, sizeof value); return value;
    }
}

ow_status ow_cli_gather(const ow_cli_job *job, const void *own, size_t size, void **all,
                        ow_error *err) {
    ow_ranks *ranks = job->settings.trainer.ranks;
    *all = calloc((size_t)ow_ranks_count(ranks), size);
    return *all ? ow_ranks_gather(ranks, own, size, *all, err)
                : ow_cli_fail(err, OW_OUT_OF_MEMORY, "out of memory");
}

static ow_status require_same_flags(const ow_cli_job *job, unsigned verb, ow_error *err) {
    struct line {
        uint64_t verb, flags[OW_CLI_MAX_FLAGS];
    } own = {verb}, *all = NULL;
    for (size_t i = 0; ow_cli_flags[i].name; i++)
        own.flags[i] = ow_cli_flags[i].verbs & verb ? digest(&job->settings, &ow_cli_flags[i]) : 0;
    ow_status status = ow_cli_gather(job, &own, sizeof own, (void **)&all, err);
    for (int r = 1; r < ow_ranks_count(job->settings.trainer.ranks) && status == OW_OK; r++) {
        if (all[r].verb != all[0].verb)
            status = ow_cli_misuse(err, "ranks 0 and %d differ in their verb", r);
        for (size_t i = 0; ow_cli_flags[i].name && status == OW_OK; i++)
            if (all[r].flags[i] != all[0].flags[i])
                status = ow_cli_misuse(
                    err, "ranks 0 and %d differ in --%s; every rank needs the same flags", r,
                    ow_cli_flags[i].name);
    }
    free(all);
    return status;
}

ow_status ow_cli_join_ranks(ow_cli_job *job, unsigned verb, ow_status parsed, ow_error *err) {
    ow_cli_settings *s = &job->settings;
    ow_ranks_options options = OW_RANKS_OPTIONS_INIT;
    ow_status joined = parsed == OW_OK ? ow_ranks_create(&s->ranks, &s->trainer.ranks, err)
                                       : ow_ranks_create(&options, &s->trainer.ranks, NULL);
    ow_cli_set_silent(!ow_cli_writes(job));
    OW_CLI_CHECK(parsed);
    OW_CLI_CHECK(joined);
    return require_same_flags(job, verb, err);
}

bool ow_cli_writes(const ow_cli_job *job) {
    return ow_ranks_rank(job->settings.trainer.ranks) == 0;
}
