// Builds elementwise work in a graph of its own, and fuses it before it joins the main one. Each
// pass copies the main graph, so what never enters it unfused saves memory twice over.
#pragma once

#include "core/passes/passes.h"

typedef struct ow_aside {
    ow_graph graph, *main;
    OW_LIST(ow_value) borrowed;
} ow_aside;

ow_aside ow_begin_aside(ow_graph *main);
// What stands for a value of the main graph. An input from the state is the same in both.
ow_value ow_borrow(ow_aside *aside, ow_value value);
// Gives the main graph its nodes and outputs, and releases it.
void ow_fuse_and_join(ow_aside *aside, const ow_pass_options *options);
