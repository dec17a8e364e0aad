// Turns one graph into another, node by node. Dead nodes are left behind.
#pragma once

#include "core/graph/builder.h"

typedef struct ow_rewriter {
    ow_graph *to;
    const int *uses;  // By the old values' ids,
    ow_value *values; // and what each has become.
    void *context;
} ow_rewriter;

// Is given each live node with its new inputs, and fills in its new outputs.
typedef void ow_visitor(ow_rewriter *r, const ow_node *node, const ow_value *inputs,
                        ow_value *outputs);

// The visitor that changes nothing.
ow_visitor ow_copy_node;

// A copy of the types of its outputs, in the memory of `g`. NULL after a failure.
ow_type *ow_types_of(ow_graph *g, const ow_node *node);
// Builds a node like `node` on other inputs, with these types.
void ow_rebuild(ow_graph *g, const ow_node *node, const ow_value *inputs, const ow_type *types,
                ow_value *outputs);

// Returns the new graph, and leaves the old one as it is.
ow_graph ow_translate(ow_graph *from, ow_visitor *visit, void *context);
// Puts the new graph in the place of the old.
void ow_rewrite(ow_graph *graph, ow_visitor *visit, void *context);

// Copies one node whose inputs have their new values, outside the course of ow_translate.
void ow_copy_node_aside(ow_rewriter *r, const ow_node *node);

// Builds an old value out of its turn, if it is due, and before it those of its operands that are,
// and so on. Once `build` has had a node, its values must be due no longer.
void ow_catch_up(ow_rewriter *r, ow_value old, bool (*is_due)(const ow_rewriter *r, ow_value old),
                 void (*build)(ow_rewriter *r, const ow_node *node));
// Gives its copy, which it makes so if need be.
ow_value ow_copy_early(ow_rewriter *r, ow_value old);

// Returns a better value that is equal to `value`, or NULL.
typedef ow_value ow_rule(ow_graph *g, ow_value value);

// Offers the rule each value as it is built, so that it sees what it has made of the earlier ones.
void ow_apply_rule(ow_graph *graph, ow_rule *rule);
