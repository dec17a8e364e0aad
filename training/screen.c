// Some inputs hold such values on purpose: an additive mask has -inf, and a model may take NaN for
// a missing reading. Only the model can tell, so a row that holds one is run. An input whose first
// rows with a kind of value do no harm is trusted with that kind from then on.
#include "training/screen.h"

#include "training/data/nonfinite.h"
#include "training/run/intake.h"
#include "training/step.h"
#include "training/trainer.h"

#include <math.h>

enum { TRUSTED_AFTER = 32 }; // Rows.

typedef struct screen {
    ow_trainer *trainer;
    ow_job job;
    ow_arena arena;
    unsigned *found;                // By input, for the row at hand.
    int (*harmless)[OW_NONFINITES]; // By input: the rows that held each kind and did no harm.
    int64_t batch_size, *order;     // A row is tried in a batch of its own copies.
    double *tallies;                // Nobody reads them, so all tries share the first one's.
    int64_t classes;
} screen;

// The batch size that the model fixes, or else the least that it takes: batch statistics need two.
static int64_t least_batch(const ow_setup *setup) {
    for (size_t i = 0; i < setup->inputs.count; i++)
        if (ow_is_per_example(setup, i) && setup->inputs.items[i].rank > 0 &&
            setup->inputs.items[i].shape[0] > 0)
            return setup->inputs.items[i].shape[0];
    for (size_t i = 0; i < setup->slots.count; i++)
        if (setup->slots.items[i].role == OW_UPDATED)
            return 2;
    return 1;
}

static ow_status begin(screen *s, ow_trainer *trainer, bool has_gradients, ow_error *err) {
    size_t count = trainer->setup.inputs.count;
    *s = (screen){trainer, has_gradients ? OW_JOB_GRADIENTS : OW_JOB_EVALUATE};
    s->found = OW_NEW(&s->arena, unsigned, count);
    s->harmless = ow_arena_allocate(&s->arena, count, sizeof *s->harmless);
    s->batch_size = least_batch(&trainer->setup);
    s->order = OW_NEW(&s->arena, int64_t, (size_t)s->batch_size);
    return s->found && s->harmless && s->order ? OW_OK : ow_out_of_memory(err);
}

typedef enum verdict { HARMLESS, HARMFUL, UNLABELLED } verdict;

static ow_status try_row(screen *s, const ow_data *data, int64_t row, verdict *out, ow_error *err) {
    ow_trainer *trainer = s->trainer;
    const ow_trainer_options *options = &trainer->setup.options;
    for (int64_t i = 0; i < s->batch_size; i++)
        s->order[i] = row;
    bool recomputes = ow_has_gradients(s->job) && (options->recompute || options->memory_limit);
    ow_split_batch split;
    OW_CHECK(ow_split_begin(trainer, (ow_recipe){s->job, recomputes}, data,
                            (ow_rows){s->order, 0, s->batch_size}, 1, &split, err));
    *out = UNLABELLED;
    if (!split.has_labels)
        return OW_OK;
    split.settings[OW_SETTING_LOSS_SCALE].real = 1; // An overflow from scaling is not the data's.
    split.tallies = s->tallies, split.classes = s->classes;
    OW_CHECK(ow_split_run(trainer, &split, err));
    s->tallies = split.tallies, s->classes = split.classes;
    bool is_finite =
        isfinite(split.report[OW_REPORT_LOSS]) && isfinite(split.report[OW_REPORT_NORM]);
    *out = is_finite ? HARMLESS : HARMFUL;
    return OW_OK;
}

static ow_status refuse(const ow_data *data, size_t input, ow_nonfinite kind, int64_t row,
                        ow_error *err) {
    static const char *const names[] = {"NaN", "inf", "-inf"};
    const ow_value_info *info = &data->setup->inputs.items[input];
    ow_text place = {0}, type = {0};
    if (ow_is_split(data, input))
        ow_text_append(&place, "row %" PRId64 " of ", row);
    if (kind != OW_NAN && data->inputs[input]->dtype != info->dtype)
        ow_text_append(&type, " as %s", ow_dtype_name(info->dtype));
    return ow_fail(err, OW_INVALID_DATA,
                   "%s'%s' holds %s%s, and gives a loss or gradients that are not finite; fill in "
                   "such values, or leave their rows out",
                   place.chars, info->name, names[kind], type.chars);
}

static ow_status screen_row(screen *s, const ow_data *data, int64_t row, ow_error *err) {
    size_t suspect = 0;
    int suspect_kind = OW_NONFINITES, least = TRUSTED_AFTER; // It is the one that is least trusted.
    for (size_t i = 0; i < data->count; i++)
        OW_CHECK(ow_find_nonfinite(data, i, row, s->trainer->backend, &s->found[i], err));
    for (int kind = 0; kind < OW_NONFINITES; kind++)
        for (size_t i = 0; i < data->count; i++)
            if ((s->found[i] >> kind & 1) && s->harmless[i][kind] < least)
                suspect = i, suspect_kind = kind, least = s->harmless[i][kind];
    if (suspect_kind == OW_NONFINITES)
        return OW_OK;
    verdict outcome = HARMLESS;
    OW_CHECK(try_row(s, data, row, &outcome, err));
    if (outcome == HARMFUL)
        return refuse(data, suspect, suspect_kind, row, err);
    for (int kind = 0; kind < OW_NONFINITES && outcome == HARMLESS; kind++)
        for (size_t i = 0; i < data->count; i++)
            s->harmless[i][kind] += (int)(s->found[i] >> kind & 1);
    return OW_OK;
}

static ow_status screen_rows(screen *s, const ow_data *data, ow_rows rows, ow_error *err) {
    bool has_floats = false;
    for (size_t i = 0; i < data->count; i++)
        has_floats |= ow_is_float(data->inputs[i]->dtype);
    for (int64_t i = 0; i < rows.count && has_floats; i++)
        OW_CHECK(screen_row(s, data, ow_row_at(rows, i), err));
    return OW_OK;
}

ow_status ow_screen_rows(ow_trainer *trainer, bool has_gradients, const ow_data *data, ow_rows rows,
                         ow_error *err) {
    ow_status status = OW_OK;
    screen s;
    OW_TRY(begin(&s, trainer, has_gradients, err));
    OW_TRY(screen_rows(&s, data, rows, err));
done:
    ow_arena_release(&s.arena);
    return status;
}

static ow_status check_batch(screen *s, const ow_tensor *batch, size_t count, ow_error *err) {
    ow_data data;
    OW_CHECK(ow_take_data(s->trainer, OW_JOB_STEP, batch, count, &data, err));
    OW_CHECK(ow_check_step(s->trainer, &data, ow_all_rows(&data), err));
    return screen_rows(s, &data, ow_all_rows(&data), err);
}

ow_status ow_trainer_check_batches(ow_trainer *trainer, const ow_tensor *const *batches,
                                   const size_t *counts, size_t batch_count, ow_error *err) {
    OW_ENTER(trainer, err);
    ow_status status = OW_OK;
    screen s;
    OW_TRY(begin(&s, trainer, true, err));
    for (size_t i = 0; i < batch_count; i++) {
        status = check_batch(&s, batches[i], counts[i], err);
        OW_TRY(batch_count > 1 ? ow_context(err, status, "batch %zu", i) : status);
    }
done:
    ow_arena_release(&s.arena);
    return status;
}
