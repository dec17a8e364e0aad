// Inputs and literals, and what is known of a value before anything runs.
#include "core/graph/builder.h"
#include "core/graph/evaluate.h"

ow_value ow_input(ow_graph *g, ow_source source, int index, ow_type type, bool is_trained) {
    ow_attrs attrs = {.source = source, .index = index, .is_trained = is_trained};
    return ow_emit(g, OW_OP_Input, &attrs, NULL, 0, &type, 1);
}

const void *ow_intern(ow_graph *g, const void *bytes, size_t size) {
    ow_compilation *c = g->compilation;
    const void *known = ow_table_get(&c->constants, bytes, size);
    if (known)
        return known;
    const void *copy = ow_arena_copy(&c->arena, bytes, size);
    bool kept = copy && ow_table_put(&c->constants, &c->arena, copy, size, copy);
    return kept ? copy : ow_allocated(g, NULL);
}

// Whether there are several elements and all are alike.
static bool repeats_one_element(const ow_view *dense) {
    size_t size = ow_dtype_size(dense->dtype), bytes = ow_view_bytes(dense);
    return bytes > size && memcmp(dense->data, (char *)dense->data + size, bytes - size) == 0;
}

ow_value ow_constant(ow_graph *g, const ow_view *elements) {
    ow_view dense = ow_dense_view(elements->data, elements->dtype, elements->rank, elements->shape);
    if (!ow_view_is_dense(elements)) {
        dense.data = OW_SCRATCH(g, char, ow_view_bytes(&dense));
        if (!dense.data)
            return ow_stand_in(g);
        ow_view_copy(elements, &dense);
    }
    ow_type type = ow_view_type(&dense);
    if (repeats_one_element(&dense))
        return ow_expand(g, ow_constant(g, &(ow_view){dense.data, dense.dtype}), type);
    size_t bytes = ow_view_bytes(&dense);
    ow_attrs attrs = {.data = ow_intern(g, bytes ? dense.data : "", bytes)};
    return ow_emit(g, OW_OP_Constant, &attrs, NULL, 0, &type, 1);
}

ow_value ow_scalar(ow_graph *g, ow_dtype dtype, double number) {
    ow_number stored = {0};
    ow_view view = {&stored, dtype};
    ow_view_copy(&(ow_view){&number, OW_F64}, &view);
    return ow_constant(g, &view);
}

ow_value ow_like(ow_graph *g, ow_value x, double number) {
    return ow_scalar(g, ow_dtype_of(x), number);
}

ow_value ow_full(ow_graph *g, ow_type type, double number) {
    return ow_expand(g, ow_scalar(g, type.dtype, number), type);
}

ow_value ow_dims_literal(ow_graph *g, ow_type type, const ow_dim *elements) {
    ow_view view;
    if (ow_failed(g) || !ow_type_view(&type, &view))
        return ow_stand_in(g);
    size_t count = (size_t)ow_view_elements(&view);
    ow_number numbers[OW_MAX_KNOWN_DIMS], stored[OW_MAX_KNOWN_DIMS];
    for (size_t i = 0; i < count; i++) {
        if (!ow_dim_is_constant(elements[i])) {
            ow_attrs attrs = {.data = ow_intern(g, elements, count * sizeof *elements)};
            return ow_emit(g, OW_OP_Dims, &attrs, NULL, 0, &type, 1);
        }
        numbers[i].integer = elements[i].constant;
    }
    view.data = stored;
    ow_store_numbers(type.dtype, numbers, (int64_t)count, stored, 1);
    return ow_constant(g, &view);
}

ow_value ow_dim_scalar(ow_graph *g, ow_dim size) {
    return ow_dims_literal(g, (ow_type){OW_I64}, &size);
}

ow_value ow_iota(ow_graph *g, ow_dtype dtype, ow_dim count) {
    return ow_build(g, OW_OP_Iota, NULL, NULL, 0, ow_with_dtype(OW_SHAPE(count), dtype));
}

ow_value ow_positions(ow_graph *g, ow_dtype dtype, const ow_type *shape, int axis) {
    ow_type line = {.rank = shape->rank};
    axis = ow_axis(g, axis, shape->rank);
    for (int i = 0; i < shape->rank; i++)
        line.dims[i] = i == axis ? shape->dims[i] : ow_dim_of(1);
    return ow_reshape(g, ow_iota(g, dtype, shape->dims[axis]), line);
}

bool ow_fixed_view(const ow_type *type, ow_view *out) {
    for (int axis = 0; axis < type->rank; axis++)
        if (!ow_dim_is_constant(type->dims[axis]))
            return false;
    return ow_type_view(type, out);
}

// The elements of a literal of this kind, or of an Expand of one.
static bool literal_view(ow_value x, ow_op kind, ow_view *out) {
    ow_value source = ow_unexpanded(x);
    ow_view shape, stored;
    if (ow_op_of(source) != kind || !ow_fixed_view(&x->type, &shape) ||
        !ow_fixed_view(&source->type, &stored))
        return false;
    stored.data = (void *)source->node->attrs.data;
    return ow_apply_view(OW_OP_Expand, NULL, &stored, shape.rank, shape.shape, out);
}

bool ow_constant_view(ow_value x, ow_view *out) {
    return literal_view(x, OW_OP_Constant, out);
}

int ow_known_dims(ow_value x, ow_dim elements[OW_MAX_KNOWN_DIMS]) {
    ow_view view;
    bool is_constant = ow_constant_view(x, &view);
    if (ow_is_float(ow_dtype_of(x)) || (!is_constant && !literal_view(x, OW_OP_Dims, &view)) ||
        ow_view_elements(&view) > OW_MAX_KNOWN_DIMS)
        return -1;
    int count = (int)ow_view_elements(&view);
    for (int i = 0; i < count; i++) {
        int64_t at = ow_view_offset(&view, view.rank, i);
        elements[i] = is_constant ? ow_dim_of(ow_load_integer(view.dtype, view.data, at))
                                  : ((const ow_dim *)view.data)[at];
    }
    return count;
}

bool ow_is_splat(ow_value x, double *number) {
    ow_value source = ow_unexpanded(x);
    if (ow_op_of(source) != OW_OP_Constant || !ow_dim_is(ow_elements(source), 1))
        return false;
    *number = ow_load_real(ow_dtype_of(source), source->node->attrs.data, 0);
    return true;
}

bool ow_is_all(ow_value x, double number) {
    double found = 0;
    return ow_is_splat(x, &found) && found == number;
}
