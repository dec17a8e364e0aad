#include "core/onnx/operators.h"

#include "core/onnx/lower/lowering.h"

static const ow_operator *const families[] = {
    ow_shape_operators,  ow_elementwise_operators, ow_indexing_operators, ow_reduction_operators,
    ow_layer_operators,  ow_control_operators,     ow_norm_operators,     ow_image_operators,
    ow_window_operators, ow_recurrent_operators,
};

const ow_operator *ow_find_operator(const ow_onnx_node *node) {
    if (*node->domain)
        return NULL;
    for (size_t i = 0; i < OW_COUNT(families); i++)
        for (const ow_operator *row = families[i]; row->name; row++)
            if (strcmp(row->name, node->op_type) == 0)
                return row;
    return NULL;
}

const char *ow_onnx_operator_name(size_t index) {
    for (size_t i = 0; i < OW_COUNT(families); i++)
        for (const ow_operator *row = families[i]; row->name; row++)
            if (index-- == 0)
                return row->name;
    return NULL;
}

bool ow_onnx_is_supported(const ow_onnx_node *node) {
    return ow_find_operator(node) != NULL;
}
