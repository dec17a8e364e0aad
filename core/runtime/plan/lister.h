// What the files that list a graph's steps share.
#pragma once

#include "core/runtime/plan/tasks.h"

typedef struct ow_lister {
    ow_steps *out;
    ow_arena *arena, *lasting;
    ow_arena *tables; // For what only the listing needs.
    const ow_view *states;
    ow_table state_buffers; // By the state's index.
    const int *uses;
    ow_place *places;              // By the value's id,
    const ow_place **dense_copies; // and so are these.
    ow_place *targets;             // In a loop's body: where a value is best written at once.
    const ow_node *node;           // Being listed.
    ow_error *err;
} ow_lister;

// ---- places.c

OW_MUST_USE ow_status ow_new_place(ow_lister *l, const ow_view *shape, ow_place *out);
OW_MUST_USE ow_status ow_state_place(ow_lister *l, int index, ow_place *out);
// A dense copy of a value, made once however many nodes need it.
OW_MUST_USE ow_status ow_dense_place(ow_lister *l, ow_value value, ow_place *out);
// Takes `places`, which must lie in `lasting`. A step with nothing to write is left out.
OW_MUST_USE ow_status ow_list_step(ow_lister *l, ow_task task, ow_place *places);
OW_MUST_USE ow_status ow_list_copy(ow_lister *l, const ow_place *from, const ow_place *to);

// ---- nodes.c and loops.c

OW_MUST_USE ow_status ow_list_node(ow_lister *l);
// Moves `part`, which begins as the whole result, on to where a Concat's input number `input` goes.
void ow_move_to_part(const ow_node *concat, int input, ow_place *part);
OW_MUST_USE ow_status ow_check_trips(const ow_lister *l, const ow_graph *g); // Of all its loops.
OW_MUST_USE ow_status ow_list_loop(ow_lister *l);

// ---- results.c

// As soon as the output's value is listed.
OW_MUST_USE ow_status ow_list_result(ow_lister *l, const ow_output *output, ow_place *result);
// After the last node: replaces the states, and finds where each bucket ends.
OW_MUST_USE ow_status ow_list_states(ow_lister *l, const ow_graph *g);
