// Creates a trainer on its device, and destroys it.
#include "training/trainer.h"

#include "core/base/text.h"
#include "core/cpu/cpu.h"
#include "core/cuda/cuda.h"
#include "training/revisions.h"

#include <math.h>
#include <stdlib.h>

#include "core/graph/scalar.h"

static bool parse_cuda(const char *device, int *ordinal) {
    if (!ow_starts_with(device, "cuda"))
        return false;
    const char *rest = device + strlen("cuda");
    size_t digits = *rest == ':' ? strspn(rest + 1, "0123456789") : 0;
    *ordinal = digits ? (int)strtol(rest + 1, NULL, 10) : 0;
    return !*rest || (digits > 0 && digits < 5 && !rest[1 + digits]);
}

static ow_status open_device(const ow_trainer_options *options, ow_backend **out, ow_error *err) {
    const char *device = options->device;
    ow_cuda_options cuda = {options->precision != OW_PRECISION_FP32, options->stream};
    int ordinal = 0;
    if (!device && ow_cuda_create(ordinal, &cuda, out, NULL) == OW_OK)
        return OW_OK;
    if (!device || strcmp(device, "cpu") == 0)
        return ow_cpu_create(options->threads, out, err);
    if (parse_cuda(device, &ordinal))
        return ow_cuda_create(ordinal, &cuda, out, err);
    return ow_fail(err, OW_INVALID_ARGUMENT, "there is no device '%s'; choose cpu, cuda or cuda:N",
                   device);
}

static ow_status set_up(ow_trainer *trainer, const ow_model *model,
                        const ow_trainer_options *options, ow_error *err) {
    ow_setup *setup = &trainer->setup;
    OW_CHECK(ow_setup_init(setup, model, options, err));
    if (options->exported_outputs && *options->exported_outputs)
        OW_CHECK(ow_model_with_outputs(model, options->exported_outputs, &trainer->exported, err));
    OW_CHECK(open_device(options, &trainer->backend, err));
    ow_log(&setup->logger, OW_LOG_INFO, "running on %s", trainer->backend->description.chars);
    ow_log_model_warnings(setup);
    setup->passes.is_for_host = trainer->backend->is_host;
    trainer->runtime.backend = trainer->backend;
    trainer->ranges.nvtx = ow_nvtx_open();
    trainer->progress.scaler = ow_scaler_start(options);
    trainer->schedule_end = options->total_steps;
    trainer->reached = OW_NEW(&setup->arena, bool, setup->slots.count);
    if (!trainer->reached)
        return ow_out_of_memory(err);
    OW_CHECK(ow_state_init(&trainer->state, setup, trainer->backend, err));
    trainer->state.random_key = ow_random_key(trainer, OW_INITIALISING_STREAM, 0);
    return setup->stage_count == 1 ? ow_lay_out_state(trainer, err) : OW_OK;
}

ow_status ow_lay_out_state(ow_trainer *trainer, ow_error *err) {
    OW_CHECK(ow_share_out_slots(&trainer->setup, err));
    ow_state_lay_out(&trainer->state);
    return OW_OK;
}

ow_status ow_trainer_create(const ow_model *model, const ow_trainer_options *given,
                            ow_trainer **out, ow_error *err) {
    *out = NULL;
    ow_trainer_options options = OW_TRAINER_OPTIONS_INIT;
    OW_CHECK(ow_read_struct(given, &options, "ow_trainer_options", err));
    ow_trainer *trainer = calloc(1, sizeof *trainer);
    if (!trainer)
        return ow_out_of_memory(err);
    ow_status status = set_up(trainer, model, &options, err);
    if (status == OW_OK)
        *out = trainer;
    else
        ow_trainer_destroy(trainer);
    return status;
}

void ow_trainer_destroy(ow_trainer *trainer) {
    if (!trainer)
        return;
    ow_release_profile(trainer);
    ow_forget_executables(trainer);
    ow_runtime_release(&trainer->runtime);
    ow_release_fetches(&trainer->fetches);
    ow_checkpoints_release(&trainer->checkpoints);
    ow_state_release(&trainer->state);
    if (trainer->backend) {
        trainer->backend->release(trainer->backend, trainer->ahead.report,
                                  OW_REPORT_LENGTH * sizeof(double));
        trainer->backend->destroy(trainer->backend);
    }
    ow_arena_release(&trainer->call_memory);
    ow_arena_release(&trainer->batch_memory);
    ow_model_destroy(trainer->exported);
    ow_setup_release(&trainer->setup);
    free(trainer);
}

const char *const *ow_trainer_input_names(const ow_trainer *trainer) {
    return trainer->setup.input_names;
}

uint64_t ow_random_key(const ow_trainer *trainer, ow_stream stream, int64_t counter) {
    return ow_hash_of(ow_hash_of(trainer->setup.options.seed, stream), (uint64_t)counter);
}
