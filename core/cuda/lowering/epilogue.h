// The start of a MatMul's program that cuBLASLt can run as part of the product.
#pragma once

#include "core/graph/op.h"

// activation(product + addend + bias). A zeroed one is the product alone.
typedef struct ow_epilogue {
    int result;                   // The register that it gives.
    const ow_view *addend, *bias; // Among the task's inputs, or NULL.
    bool has_relu, has_gelu;
} ow_epilogue;

// cuBLASLt's GELU approximates tanh, so it is taken only if the product `is_rough` anyway.
ow_epilogue ow_match_epilogue(const ow_task *task, bool is_rough);

// Which of the task's outputs the register is, or -1.
int ow_output_of_register(const ow_task *task, int reg);
