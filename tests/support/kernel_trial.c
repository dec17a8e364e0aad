// Runs a trial through the back-end interface alone, and judges the memory that comes back.
#include "tests/support/check.h"
#include "tests/support/kernel_case.h"

// Unlike ASSERT_OK it costs nothing when it passes, and it names the case.
#define MUST(call)                                                                                 \
    do {                                                                                           \
        if ((call) != OW_OK)                                                                       \
            ck_abort_msg("%s on %s: %s", trial->text, backend->description.chars, err.message);    \
    } while (0)

enum { POISONED_SCRATCH_BYTES = 1 << 14 }; // Enough to upset a kernel that expects zeros.

// The view with its data in `memory` instead of the trial's own, or with no data.
static ow_view moved(const kernel_trial *trial, ow_view view, const char *memory) {
    if (view.data)
        view.data = memory ? (void *)(memory + ((char *)view.data - trial->memory)) : NULL;
    return view;
}

static void move_operands(const kernel_trial *trial, ow_task *task, const char *memory) {
    for (int i = 0; i < task->input_count + task->output_count; i++)
        task->inputs[i] = moved(trial, trial->operands[i], memory);
}

char *kernel_trial_run(kernel_trial *trial, ow_backend *backend) {
    ow_error err = {0};
    ow_view operands[MAX_OPERANDS];
    ow_task task = trial->task;
    task.inputs = operands;
    task.outputs = operands + task.input_count;
    move_operands(trial, &task, NULL);
    size_t scratch_bytes = backend->scratch_bytes(backend, &task);
    size_t bytes = trial->bytes + scratch_bytes + GUARD_BYTES;

    void *allocation = NULL;
    MUST(backend->allocate(backend, bytes, &allocation, &err));
    char *memory = allocation, *scratch = memory + trial->bytes, *guard = scratch + scratch_bytes;
    char poison[POISONED_SCRATCH_BYTES], found[GUARD_BYTES];
    memset(poison, POISON, sizeof poison);
    size_t poisoned = (size_t)ow_min_i64((int64_t)scratch_bytes + GUARD_BYTES, sizeof poison);
    MUST(backend->upload(backend, scratch, poison, poisoned, &err));
    MUST(backend->upload(backend, guard, poison, GUARD_BYTES, &err));
    move_operands(trial, &task, memory);
    task.scratch = scratch_bytes ? scratch : NULL;

    ow_sequence *sequence = NULL;
    char *results[2];
    MUST(backend->prepare(backend, &task, 1, &sequence, &err));
    for (int i = 0; i < 2; i++) {
        results[i] = OW_NEW(&trial->arena, char, trial->bytes);
        MUST(backend->upload(backend, memory, trial->memory, trial->bytes, &err));
        MUST(backend->run(backend, sequence, NULL, &err));
        MUST(backend->download(backend, results[i], memory, trial->bytes, &err));
    }
    MUST(backend->download(backend, found, guard, GUARD_BYTES, &err));
    if (memcmp(found, poison, GUARD_BYTES) != 0)
        ck_abort_msg("%s on %s: writes past its scratch", trial->text, backend->description.chars);
    if (memcmp(results[0], results[1], trial->bytes) != 0)
        ck_abort_msg("%s on %s: a second run differs", trial->text, backend->description.chars);
    backend->discard(backend, sequence);
    backend->release(backend, allocation, bytes);
    return results[0];
}

static ow_text number_text(ow_dtype dtype, ow_number number) {
    ow_text text = {0};
    if (ow_is_float(dtype))
        ow_text_append(&text, "%.9g", number.real);
    else
        ow_text_append(&text, "%" PRId64, number.integer);
    return text;
}

// A Map's operands say more about a fault than its place does.
static ow_text operands_text(const ow_task *task, int64_t index) {
    ow_text text = {0};
    for (int i = 0; task->op == OW_OP_Map && i < task->input_count; i++) {
        const ow_view *input = &task->inputs[i];
        ow_text_append(&text, ", %c = %s", 'a' + i,
                       number_text(input->dtype, reference_element(input, index)).chars);
    }
    return text;
}

// Also copies the output into `accounted`.
static void judge_output(const kernel_trial *trial, int output, const char *memory, char *accounted,
                         const char *device) {
    ow_view view = moved(trial, trial->task.outputs[output], memory);
    size_t width = ow_dtype_size(view.dtype);
    for (int64_t i = 0, count = ow_view_elements(&view); i < count; i++) {
        const char *element = ow_view_at(&view, ow_view_offset(&view, view.rank, i));
        estimate expected = trial->expected[output][i];
        ow_number found = {0};
        ow_load_numbers(view.dtype == OW_BOOL ? OW_U8 : view.dtype, element, 1, 1, &found);
        if (!estimate_admits(expected, view.dtype, found))
            ck_abort_msg("%s on %s: output %d has %s at %" PRId64 ", not %s within %.2g%s",
                         trial->text, device, output, number_text(view.dtype, found).chars, i,
                         number_text(view.dtype, expected.value).chars, expected.error,
                         operands_text(&trial->task, i).chars);
        memcpy(accounted + (element - memory), element, width);
    }
}

void kernel_trial_judge(kernel_trial *trial, const char *memory, const char *device) {
    char *accounted = ow_arena_copy(&trial->arena, trial->memory, trial->bytes);
    for (int i = 0; i < trial->task.output_count; i++)
        if (trial->expected[i])
            judge_output(trial, i, memory, accounted, device);
    if (memcmp(accounted, memory, trial->bytes) != 0)
        ck_abort_msg("%s on %s: writes outside its outputs", trial->text, device);
}
