#include "core/runtime/plan/lister.h"

#include "core/graph/builder.h"
#include "core/graph/evaluate.h"
#include "core/runtime/prelude.h"

#include <limits.h>

// Where every buffer seems to begin. It is never read, and views can step both ways from it.
#define NOWHERE ((char *)(INTPTR_MAX / 4 + 1)) // NOLINT(performance-no-int-to-ptr)

size_t ow_place_offset(const ow_place *place) {
    return (size_t)((char *)place->view.data - NOWHERE);
}

bool ow_fills_buffer(const ow_place *place) {
    return ow_place_offset(place) == 0 && ow_view_is_dense(&place->view) &&
           ow_view_bytes(&place->view) == place->buffer->life.bytes;
}

ow_status ow_new_place(ow_lister *l, const ow_view *shape, ow_place *out) {
    ow_buffer *buffer = OW_NEW(l->arena, ow_buffer, 1);
    if (!buffer || !OW_PUSH(l->arena, &l->out->buffers, buffer))
        return ow_out_of_memory(l->err);
    int now = (int)l->out->steps.count;
    buffer->life = (ow_lifetime){ow_view_bytes(shape), now, now};
    *out = (ow_place){buffer, ow_dense_view(NOWHERE, shape->dtype, shape->rank, shape->shape)};
    return OW_OK;
}

static ow_status result_place(ow_lister *l, ow_value value, const ow_view *shape, ow_place *out) {
    if (!l->targets || !l->targets[value->id].buffer)
        return ow_new_place(l, shape, out);
    *out = l->targets[value->id];
    return OW_OK;
}

static ow_status state_place(ow_lister *l, int index, ow_place *out) {
    const ow_view *state = &l->states[index];
    const ow_place *known = ow_table_get(&l->state_buffers, &index, sizeof index);
    if (known) {
        *out = *known;
        return OW_OK;
    }
    OW_CHECK(ow_new_place(l, state, out));
    out->buffer->state = state;
    out->buffer->life.last = -1;
    const void *key = ow_arena_copy(l->arena, &index, sizeof index);
    known = ow_arena_copy(l->arena, out, sizeof *out);
    bool kept = key && known && ow_table_put(&l->state_buffers, l->arena, key, sizeof index, known);
    return kept ? OW_OK : ow_out_of_memory(l->err);
}

ow_status ow_list_step(ow_lister *l, ow_task task, ow_place *places) {
    bool writes = false;
    int count = task.input_count + task.output_count;
    for (int i = task.input_count; i < count; i++)
        writes |= places[i].buffer && ow_view_elements(&places[i].view) > 0;
    for (int i = 0; writes && i < count; i++)
        if (places[i].buffer && places[i].buffer->life.last < (int)l->out->steps.count)
            places[i].buffer->life.last = (int)l->out->steps.count;
    return !writes || OW_PUSH(l->arena, &l->out->steps, (ow_step){task, places})
               ? OW_OK
               : ow_out_of_memory(l->err);
}

ow_status ow_list_copy(ow_lister *l, const ow_place *from, const ow_place *to) {
    if (from->buffer == to->buffer && from->view.data == to->view.data &&
        memcmp(from->view.strides, to->view.strides, sizeof to->view.strides) == 0)
        return OW_OK;
    ow_place *places = ow_arena_copy(l->arena, (ow_place[]){*from, *to}, 2 * sizeof(ow_place));
    struct {
        ow_program program;
        ow_instruction input;
    } *copy = ow_arena_allocate(l->lasting, 1, sizeof *copy);
    if (!places || !copy)
        return ow_out_of_memory(l->err);
    copy->input = (ow_instruction){OW_OP_Input, to->view.dtype};
    copy->program = (ow_program){1, 1, 1, {0}, &copy->input};
    ow_task task = {OW_OP_Map, {.program = &copy->program}, l->node->origin, l->node->phase, 1, 1};
    return ow_list_step(l, task, places);
}

ow_status ow_dense_place(ow_lister *l, ow_value value, ow_place *out) {
    ow_place *copy = &l->dense_copies[value->id];
    if (!copy->buffer) {
        OW_CHECK(ow_new_place(l, &l->places[value->id].view, copy));
        OW_CHECK(ow_list_copy(l, &l->places[value->id], copy));
    }
    *out = *copy;
    return OW_OK;
}

// ---- Nodes

static ow_status list_view(ow_lister *l, const ow_view *shape, ow_place *out) {
    const ow_node *node = l->node;
    *out = l->places[node->inputs[0]->id];
    while (
        !ow_apply_view(node->op, &node->attrs, &out->view, shape->rank, shape->shape, &out->view))
        OW_CHECK(ow_dense_place(l, node->inputs[0], out));
    return OW_OK;
}

void ow_move_to_part(const ow_node *concat, int input, ow_place *part) {
    int axis = concat->attrs.axis;
    if (input > 0)
        part->view.data =
            ow_view_at(&part->view, part->view.shape[axis] * part->view.strides[axis]);
    part->view.shape[axis] = ow_dim_value(ow_size(concat->inputs[input], axis));
}

static ow_status list_concat(ow_lister *l, const ow_view *shape, ow_place *out) {
    OW_CHECK(result_place(l, l->node->outputs, shape, out));
    ow_place part = *out;
    for (int i = 0; i < l->node->input_count; i++) {
        ow_move_to_part(l->node, i, &part);
        OW_CHECK(ow_list_copy(l, &l->places[l->node->inputs[i]->id], &part));
    }
    return OW_OK;
}

// The operand that a Gather or Scatter equals, because it lists every row in order. Or NULL.
static ow_value unmoved_rows(const ow_lister *l) {
    const ow_node *node = l->node;
    if ((node->op != OW_OP_Gather && node->op != OW_OP_Scatter) ||
        !node->inputs[1]->node->attrs.is_increasing ||
        l->places[node->inputs[1]->id].view.shape[0] !=
            l->places[node->inputs[0]->id].view.shape[0])
        return NULL;
    if (node->op == OW_OP_Gather)
        return node->inputs[0];
    return !node->attrs.adds || ow_is_all(node->inputs[0], 0) ? node->inputs[2] : NULL;
}

static ow_status list_kernel(ow_lister *l) {
    const ow_node *node = l->node;
    ow_place *places = OW_NEW(l->arena, ow_place, (size_t)(node->input_count + node->output_count));
    if (!places)
        return ow_out_of_memory(l->err);
    for (int i = 0; i < node->input_count; i++) {
        if (!node->inputs[i])
            continue;
        places[i] = l->places[node->inputs[i]->id];
        if (!ow_layout_suits(node->op, i, &places[i].view))
            OW_CHECK(ow_dense_place(l, node->inputs[i], &places[i]));
    }
    for (int i = 0; i < node->output_count; i++) {
        ow_value value = &node->outputs[i];
        ow_view shape;
        if (!l->uses[value->id] &&
            !ow_op_is(node->op, OW_FILLS_ALL | (i == 1 ? OW_FILLS_STATISTICS : 0)) &&
            !node->attrs.program)
            continue;
        OW_CHECK(ow_bound_view(value, &shape, l->err));
        OW_CHECK(result_place(l, value, &shape, &l->places[value->id]));
        places[node->input_count + i] = l->places[value->id];
    }
    return ow_list_step(l, ow_task_of(node), places);
}

ow_status ow_list_node(ow_lister *l) {
    const ow_node *node = l->node;
    ow_place *out = &l->places[node->outputs->id];
    ow_view shape;
    OW_CHECK(ow_bound_view(node->outputs, &shape, l->err));
    if (node->op == OW_OP_Input && node->attrs.source == OW_FROM_STATE)
        return state_place(l, node->attrs.index, out);
    if (node->op == OW_OP_Iota)
        OW_CHECK(ow_check_host_size(node, &shape, l->err));
    if (node->op == OW_OP_Input || ow_op_is(node->op, OW_LITERAL)) {
        OW_CHECK(ow_new_place(l, &shape, out));
        out->buffer->feed = node;
        out->buffer->life.first = -1;
        return OW_PUSH(l->arena, &l->out->feeds, *out) ? OW_OK : ow_out_of_memory(l->err);
    }
    if (ow_op_is(node->op, OW_VIEW))
        return list_view(l, &shape, out);
    if (node->op == OW_OP_Concat)
        return list_concat(l, &shape, out);
    if (node->op == OW_OP_Loop)
        return ow_list_loop(l);
    ow_value unmoved = unmoved_rows(l);
    if (unmoved)
        *out = l->places[unmoved->id];
    return unmoved ? OW_OK : list_kernel(l);
}

// ---- Results

bool ow_may_overwrite(const ow_step *step, int output, const ow_buffer *buffer) {
    const ow_task *task = &step->task;
    const ow_view *written = &step->places[task->input_count + output].view;
    for (int i = 0; i < task->input_count; i++) {
        const ow_place *read = &step->places[i];
        if (read->buffer != buffer)
            continue;
        bool is_elementwise = task->op == OW_OP_Map || (task->op == OW_OP_MatMul && i >= 2);
        bool is_allowed = is_elementwise || (output == 0 && ow_op_describe(task->op)->reuses == i);
        if (!is_allowed || !ow_fills_buffer(read) ||
            ow_dtype_size(read->view.dtype) != ow_dtype_size(written->dtype))
            return false;
    }
    return true;
}

// Whether the steps from the one that begins `fresh` on would be unharmed if it lay in `state`.

static bool may_become(const ow_lister *l, const ow_place *fresh, const ow_buffer *state) {
    const ow_buffer *buffer = fresh->buffer;
    int first = buffer->life.first;
    if (buffer->feed || buffer->state || buffer->same_as || buffer->is_set_apart ||
        !ow_fills_buffer(fresh) || state->life.last > first || first == (int)l->out->steps.count)
        return false;
    const ow_step *step = &l->out->steps.items[first];
    for (int i = 0; state->life.last == first && i < step->task.output_count; i++)
        if (step->places[step->task.input_count + i].buffer == buffer)
            return ow_may_overwrite(step, i, state);
    return state->life.last < first;
}

// A copy is made in the node's own phase, and before a state that it reads can be replaced.
static ow_status keep_for_caller(ow_lister *l, ow_value value, ow_place *result) {
    *result = l->places[value->id];
    if (!ow_view_is_dense(&result->view) || result->buffer->state || result->buffer->is_set_apart)
        OW_CHECK(ow_dense_place(l, value, result));
    result->buffer->life.last = INT_MAX;
    return OW_OK;
}

// The input that the step which begins `fresh` could continue in place, as a Scatter does its base.
static const ow_place *continued_input(const ow_lister *l, const ow_buffer *fresh) {
    const ow_step *step = &l->out->steps.items[fresh->life.first];
    int input = ow_op_describe(step->task.op)->reuses;
    const ow_place *read = input < 0 ? NULL : &step->places[input];
    bool continues = read && step->places[step->task.input_count].buffer == fresh &&
                     read->buffer->life.last == fresh->life.first &&
                     ow_may_overwrite(step, 0, read->buffer);
    // A state need not have its address before the phase that gives it its value.
    if (continues && !read->buffer->feed &&
        l->out->steps.items[read->buffer->life.first].task.phase != step->task.phase)
        return NULL;
    return continues ? read : NULL;
}

static ow_status replace_state(ow_lister *l, const ow_output *output) {
    const ow_place *place = &l->places[output->value->id];
    ow_place state;
    l->node = output->value->node;
    OW_CHECK(state_place(l, output->state, &state));
    if (!may_become(l, place, state.buffer))
        return ow_list_copy(l, place, &state);
    for (; place && may_become(l, place, state.buffer); place = continued_input(l, place->buffer))
        place->buffer->same_as = state.buffer;
    return OW_OK;
}

// ---- Buckets

static bool passes_through(const ow_lister *l, const ow_output *output) {
    return output->bucket > 0 && !ow_is_present(&l->states[output->state]);
}

// Its taker may overwrite it, so it needs a buffer to itself.
static ow_status set_apart(ow_lister *l, ow_value value, ow_place *result) {
    const ow_place *place = &l->places[value->id];
    const ow_buffer *buffer = place->buffer;
    *result = *place;
    if (!ow_fills_buffer(place) || buffer->feed || buffer->state || buffer->is_set_apart ||
        buffer->life.last == INT_MAX) {
        OW_CHECK(ow_new_place(l, &place->view, result));
        OW_CHECK(ow_list_copy(l, place, result));
    }
    result->buffer->is_set_apart = true;
    return OW_OK;
}

static ow_status find_bucket_end(ow_lister *l, const ow_output *output, const ow_place *result) {
    ow_place state = *result;
    if (!passes_through(l, output))
        OW_CHECK(state_place(l, output->state, &state));
    int64_t last =
        ow_max_i64(state.buffer->life.last, l->places[output->value->id].buffer->life.last);
    size_t *end = &l->out->bucket_ends[output->bucket];
    *end = (size_t)ow_max_i64((int64_t)*end, ow_min_i64(last + 1, (int64_t)l->out->steps.count));
    return OW_OK;
}

static ow_status end_buckets(ow_lister *l, const ow_graph *g) {
    ow_steps *out = l->out;
    const ow_output *outputs = g->outputs.items;
    for (size_t i = 0; i < g->outputs.count; i++)
        out->bucket_count = (int)ow_max_i64(out->bucket_count, outputs[i].bucket);
    size_t *ends = out->bucket_ends = OW_NEW(l->lasting, size_t, (size_t)out->bucket_count + 1);
    if (!ends)
        return ow_out_of_memory(l->err);
    while (ends[0] < out->steps.count && out->steps.items[ends[0]].task.phase < g->bucket_phase)
        ends[0]++;
    for (size_t i = 0; i < g->outputs.count; i++)
        if (outputs[i].bucket > 0)
            OW_CHECK(find_bucket_end(l, &outputs[i], &out->results[i]));
    for (int b = 1; b <= out->bucket_count; b++)
        ends[b] = ends[b] > ends[b - 1] ? ends[b] : ends[b - 1];
    for (size_t i = 0; i < g->outputs.count; i++) {
        int next = outputs[i].bucket + 1;
        if (passes_through(l, &outputs[i]))
            out->results[i].buffer->life.last =
                next > out->bucket_count ? INT_MAX : (int)ends[next];
    }
    return OW_OK;
}

// ---- The whole

// The outputs that each value is, as chains of their numbers from 1.
typedef struct output_chains {
    size_t *first, *next; // By the value's id, and by the output's number.
} output_chains;

static ow_status list_results_of(ow_lister *l, const ow_graph *g, output_chains chains,
                                 ow_value x) {
    for (size_t i = chains.first[x->id]; i > 0; i = chains.next[i]) {
        const ow_output *output = &g->outputs.items[i - 1];
        if (output->state == OW_TO_CALLER)
            OW_CHECK(keep_for_caller(l, x, &l->out->results[i - 1]));
        else if (passes_through(l, output))
            OW_CHECK(set_apart(l, x, &l->out->results[i - 1]));
    }
    return OW_OK;
}

static ow_status list_graph(ow_lister *l, const ow_graph *g, output_chains chains) {
    for (size_t i = g->outputs.count; i > 0; i--) {
        size_t *first = &chains.first[g->outputs.items[i - 1].value->id];
        chains.next[i] = *first;
        *first = i;
    }
    for (size_t i = 0; i < g->nodes.count; i++) {
        l->node = g->nodes.items[i];
        if (!ow_is_live(l->node, l->uses))
            continue;
        OW_CHECK(ow_list_node(l));
        for (ow_value x = l->node->outputs; x < l->node->outputs + l->node->output_count; x++)
            OW_CHECK(list_results_of(l, g, chains, x));
    }
    for (size_t i = 0; i < g->outputs.count; i++) {
        const ow_output *output = &g->outputs.items[i];
        if (output->state != OW_TO_CALLER && !passes_through(l, output))
            OW_CHECK(replace_state(l, output));
    }
    return end_buckets(l, g);
}

ow_status ow_list_steps(ow_graph *g, const ow_view *states, ow_arena *arena, ow_arena *lasting,
                        ow_steps *out, ow_error *err) {
    size_t values = (size_t)g->value_count;
    ow_lister l = {out,
                   arena,
                   lasting,
                   states,
                   {0},
                   ow_count_uses_in(g, arena),
                   OW_NEW(arena, ow_place, values),
                   OW_NEW(arena, ow_place, values),
                   .err = err};
    *out = (ow_steps){.results = OW_NEW(arena, ow_place, g->outputs.count)};
    output_chains chains = {OW_NEW(arena, size_t, values),
                            OW_NEW(arena, size_t, g->outputs.count + 1)};
    if (!l.uses || !l.places || !l.dense_copies || !out->results || !chains.first || !chains.next)
        return ow_out_of_memory(err);
    OW_CHECK(ow_check_trips(&l, g));
    return list_graph(&l, g, chains);
}
