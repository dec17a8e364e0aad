// What the `data` of a Custom or CustomGrad node points to.
#pragma once

#include "core/graph/op.h"

enum { OW_MAX_CUSTOM_TENSORS = 32 }; // Of a node's inputs, and of its outputs.

typedef struct ow_custom_node {
    const ow_custom_operator *definition;
    ow_custom_call call; // Without its tensors.
} ow_custom_node;

static inline bool ow_is_custom(ow_op op) {
    return op == OW_OP_Custom || op == OW_OP_CustomGrad;
}

// Passes on what one of the operator's functions returned, whatever it has done to `theirs`.
static inline ow_status ow_custom_status(ow_status status, ow_error *theirs, ow_error *err) {
    theirs->message[sizeof theirs->message - 1] = '\0';
    if (status == OW_OK)
        return OW_OK;
    return ow_fail(err, status, "%s", *theirs->message ? theirs->message : "the operator failed");
}
