// The IR's one loop. Its body is built in the graph around it, on values that stand for one trip's.
// Ending the loop moves what depends on those into a graph of its own, and leaves the rest outside.
#pragma once

#include "core/graph/rewrite.h"

// What a Loop node's `data` points to. Input number i of the body is what one trip sees of the
// node's input i: first the states, then an element of each sequence, then what never changes.
// Its first outputs are the next states.
typedef struct ow_loop {
    ow_graph *body; // The compilation owns it.
    int state_count, sequence_count;
} ow_loop;

static inline const ow_loop *ow_loop_of(const ow_node *node) {
    return node->attrs.data;
}

typedef struct ow_loop_port {
    ow_value outer, inner;
    ow_value next; // Of a state.
} ow_loop_port;

typedef struct ow_loop_draft {
    ow_graph *g;
    ow_dim trips;
    int64_t step;
    size_t first_node;
    OW_LIST(ow_loop_port) states, sequences;
    OW_LIST(ow_value) kept;
    const ow_node *node; // Once it has ended, unless it failed or has no result.
    bool has_ended;
} ow_loop_draft;

// A `step` of -1 takes the sequences from their ends.
ow_loop_draft ow_loop_begin(ow_graph *g, ow_dim trips, int64_t step);
ow_value ow_loop_state(ow_loop_draft *d, ow_value initial);
ow_value ow_loop_element(ow_loop_draft *d, ow_value sequence); // Along its first axis.
ow_type ow_element_type(ow_graph *g, ow_value sequence);
// A state that is never set stays as it is.
void ow_loop_set_state(ow_loop_draft *d, ow_value state, ow_value next);
// The backward pass reads what is kept, and the states, and computes the rest of a trip again.
void ow_loop_keep(ow_loop_draft *d, ow_value x);
void ow_loop_end(ow_loop_draft *d);

// After the end: what a state was left as,
ow_value ow_loop_final(const ow_loop_draft *d, ow_value state);
// and a state, element, next state or kept value of every trip, in the sequences' order.
ow_value ow_loop_stack(const ow_loop_draft *d, ow_value x);

// The parts of a state's history, which has one entry more than there are trips.
typedef enum ow_history_part { OW_BEFORE_EACH, OW_AFTER_EACH, OW_AT_THE_END } ow_history_part;
ow_value ow_history(ow_graph *g, ow_value history, int64_t step, ow_history_part part);

// Builds a node of another graph in `to`. `values` says, by their ids, what that graph's values are
// here, and gains the node's outputs.
void ow_transplant(ow_graph *to, const ow_node *node, ow_value *values);

// As ow_copy_node, with another body, which it takes over.
void ow_copy_loop(ow_rewriter *r, const ow_node *node, const ow_value *inputs, ow_graph body,
                  ow_value *outputs);
