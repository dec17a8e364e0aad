#include "cli/profile.h"

#include <ctype.h>
#include <errno.h>
#include <stdlib.h>

static bool is_wanted(const ow_cli_settings *s) {
    return s->profile || s->profile_steps || s->trace;
}

// Moves `*text` past a step's number and the character `end`. Gives 0 if they are not there.
static int64_t take_step(const char **text, char end) {
    char *rest = NULL;
    errno = 0;
    int64_t step = strtoll(*text, &rest, 10);
    if (!isdigit((unsigned char)**text) || *rest != end || errno == ERANGE)
        return 0;
    *text = rest + 1;
    return step;
}

static ow_status read_steps(const char *text, ow_profile_options *options, ow_error *err) {
    const char *rest = text;
    options->first_step = take_step(&rest, ':');
    options->last_step = take_step(&rest, '\0');
    if (options->first_step < 1 || options->last_step < options->first_step)
        return ow_cli_misuse(err,
                             "--profile-steps takes a first and a last step, counted from 1, such "
                             "as 5:10, not '%s'",
                             text);
    return OW_OK;
}

ow_status ow_cli_begin_profile(ow_cli_job *job, ow_error *err) {
    const ow_cli_settings *s = &job->settings;
    if (!is_wanted(s))
        return OW_OK;
    ow_profile_options options = OW_PROFILE_OPTIONS_INIT;
    options.times_kernels = s->profile || s->trace;
    options.trace_path = s->trace;
    if (s->profile_steps)
        OW_CLI_CHECK(read_steps(s->profile_steps, &options, err));
    return ow_trainer_begin_profile(job->trainer, &options, err);
}

static ow_status count_most_rows(const ow_cli_job *job, size_t *most, ow_error *err) {
    size_t *counts = NULL;
    for (*most = 1; ow_trainer_profile_row(job->trainer, *most);)
        ++*most;
    ow_status status = ow_cli_gather(job, most, sizeof *most, (void **)&counts, err);
    for (int rank = 0; rank < ow_ranks_count(job->settings.trainer.ranks) && status == OW_OK;
         rank++)
        *most = counts[rank] > *most ? counts[rank] : *most;
    free(counts);
    return status;
}

// Those of the first replica's stages. The other replicas do the same work.
static ow_status print_profiles(const ow_cli_job *job, ow_error *err) {
    size_t count = 0;
    OW_CLI_CHECK(count_most_rows(job, &count, err));
    ow_cli_profile_row *own = calloc(count, sizeof *own), *all = NULL;
    if (!own)
        return ow_cli_fail(err, OW_OUT_OF_MEMORY, "out of memory");
    const ow_profile_row *row = NULL;
    for (size_t i = 0; (row = ow_trainer_profile_row(job->trainer, i)); i++) {
        own[i].sums = *row;
        ow_cli_append(own[i].phase, sizeof own[i].phase, "%s", row->phase);
        ow_cli_append(own[i].layer, sizeof own[i].layer, "%s", row->layer);
        ow_cli_append(own[i].kernel, sizeof own[i].kernel, "%s", row->kernel);
    }
    ow_status status = ow_cli_gather(job, own, count * sizeof *own, (void **)&all, err);
    int64_t stages = job->settings.trainer.pipeline_stages;
    for (int rank = 0; (rank == 0 || rank < stages) && status == OW_OK; rank++) {
        char whose[32] = "";
        if (job->settings.trainer.ranks)
            ow_cli_append(whose, sizeof whose, " of rank %d", rank);
        status = ow_cli_print_profile(all + (size_t)rank * count, count, whose, err);
    }
    free(own);
    free(all);
    return status;
}

ow_status ow_cli_end_profile(ow_cli_job *job, ow_error *err) {
    const ow_cli_settings *s = &job->settings;
    if (!is_wanted(s))
        return OW_OK;
    if (ow_trainer_profile_row(job->trainer, 0)->calls == 0)
        ow_cli_say("warning: the run took none of the steps that were to be profiled");
    else if (s->profile)
        OW_CLI_CHECK(print_profiles(job, err));
    OW_CLI_CHECK(ow_trainer_end_profile(job->trainer, err));
    if (s->trace)
        ow_cli_say("saved '%s'", s->trace);
    return OW_OK;
}
