// Prints the IR's primitives as standard ONNX operators.
#pragma once

#include "core/onnx/print/composer.h"

enum { OW_PRINTED_OPSET = 18, OW_PRINTED_IR_VERSION = 8 };

// A printed value. An Expand is put off, since most readers broadcast by themselves.
typedef struct ow_printed {
    ow_name name;
    int rank;            // Leading axes of size 1 may be missing,
    unsigned short_axes; // and these may still have size 1. Bit 0 stands for the last.
    ow_name in_full;     // Once somebody has needed it.
    ow_name mask;        // Of a Dropout's keys.
} ow_printed;

typedef struct ow_printer {
    ow_composer composer;
    ow_printed *values; // By id.
} ow_printer;

// Runtimes have few kernels for 16-bit floats and for narrow or unsigned integers, so such values
// are held in a wider type between the graph's inputs and its outputs.
ow_dtype ow_held_dtype(ow_dtype dtype);

// Any node but an Input, after those that it reads.
void ow_print_node(ow_printer *p, const ow_node *node);
void ow_print_loop(ow_printer *outer, const ow_node *node);
ow_name ow_print_in_full(ow_printer *p, ow_value x);
ow_name ow_print_convolution(ow_printer *p, const ow_node *node); // Or one of its gradients.

// How many of a node's inputs its printed form reads.
static inline int ow_printed_input_count(const ow_node *node) {
    return node->op == OW_OP_Hash ? 0 : node->op == OW_OP_Dropout ? 1 : node->input_count;
}
