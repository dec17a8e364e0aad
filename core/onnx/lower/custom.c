// A custom operator becomes one node. Its shape rule sees a dynamic axis as a name, so that the
// graph serves all sizes; one that needs the numbers gets a graph for each.
#include "core/graph/custom.h"
#include "core/onnx/lower/lowering.h"

static ow_custom_attribute describe_attribute(ow_site *n, const char *name) {
    ow_custom_attribute described = {name};
    const ow_onnx_attribute *given = ow_attribute(n, name);
    if (!given)
        return described;
    if (given->t || given->g || given->n_strings > 0)
        ow_reject(n->g, OW_UNSUPPORTED, "its attribute '%s' is not made of numbers or of one text",
                  name);
    char *text = given->has_s ? OW_LASTING(n->g, char, given->s.len + 1) : NULL;
    if (text && given->s.len > 0)
        memcpy(text, given->s.data, given->s.len);
    described.text = text;
    described.integers = given->has_i ? &given->i : given->n_ints ? given->ints : NULL;
    described.reals = given->has_f ? &given->f : given->n_floats ? given->floats : NULL;
    described.count = given->has_i || given->has_f ? 1
                      : given->n_ints              ? given->n_ints
                                                   : given->n_floats;
    return described;
}

static const ow_custom_node *describe_node(ow_site *n, const ow_custom_operator *definition) {
    size_t count = n->node->n_attribute;
    ow_custom_node *node = OW_LASTING(n->g, ow_custom_node, 1);
    ow_custom_attribute *attributes = OW_LASTING(n->g, ow_custom_attribute, count);
    if (ow_failed(n->g))
        return NULL;
    for (size_t i = 0; i < count; i++)
        attributes[i] = describe_attribute(n, n->node->attribute[i]->name);
    *node = (ow_custom_node){definition,
                             {sizeof node->call, definition->context, attributes, count,
                              n->node->n_input, n->node->n_output}};
    return node;
}

// ---- Shapes

typedef struct named_size {
    ow_dim size;
    const char *name;
} named_size;

typedef struct shaping {
    ow_site *n;
    const ow_custom_node *node;
    OW_LIST(named_size) names;
    ow_value_info inputs[OW_MAX_CUSTOM_TENSORS], outputs[OW_MAX_CUSTOM_TENSORS];
} shaping;

static const char *name_of(shaping *s, ow_dim size) {
    ow_graph *g = s->n->g;
    for (size_t i = 0; i < s->names.count; i++)
        if (ow_dim_same(s->names.items[i].size, size))
            return s->names.items[i].name;
    const char *name = ow_allocated(g, ow_arena_format(&g->arena, "size%zu", s->names.count));
    OW_APPEND(g, &s->names, (named_size){size, name});
    return name;
}

static void ask_rule(shaping *s, const ow_value *inputs, bool tells_sizes) {
    ow_graph *g = s->n->g;
    for (int i = 0; i < s->n->input_count; i++) {
        ow_type type = inputs[i] ? inputs[i]->type : (ow_type){OW_NO_DTYPE};
        ow_value_info *info = &s->inputs[i];
        *info = (ow_value_info){s->n->node->input[i], type.dtype, type.rank};
        for (int axis = 0; axis < type.rank; axis++) {
            bool is_fixed = ow_dim_is_constant(type.dims[axis]);
            info->shape[axis] = is_fixed || tells_sizes ? ow_fixed(g, type.dims[axis]) : -1;
            info->axis_names[axis] = is_fixed ? NULL : name_of(s, type.dims[axis]);
        }
    }
    memset(s->outputs, 0, sizeof s->outputs);
    if (ow_failed(g))
        return;
    ow_error theirs = {0};
    ow_status status = s->node->definition->shapes(&s->node->call, s->inputs, s->outputs, &theirs);
    ow_custom_status(status, &theirs, &g->compilation->error);
}

// False if the rule has left the size open.
static bool read_size(const shaping *s, int64_t size, const char *name, ow_dim *out) {
    *out = ow_dim_of(size);
    for (size_t i = 0; name && i < s->names.count; i++) {
        const named_size *known = &s->names.items[i];
        if (strcmp(known->name, name) != 0)
            continue;
        if (size < 0 || ow_dim_equals(known->size, *out) == OW_YES)
            *out = known->size;
        return true;
    }
    return size >= 0;
}

static bool read_types(const shaping *s, ow_type *types) {
    bool are_known = true;
    for (int i = 0; i < s->n->output_count && !ow_failed(s->n->g); i++) {
        const ow_value_info *info = &s->outputs[i];
        if (!ow_dtype_size(info->dtype) || info->rank < 0 || info->rank > OW_MAX_RANK)
            ow_reject(s->n->g, OW_INVALID_ARGUMENT, "its shape rule gives output %d no type", i);
        types[i] = (ow_type){info->dtype, info->rank};
        for (int axis = 0; axis < info->rank && !ow_failed(s->n->g); axis++)
            are_known &=
                read_size(s, info->shape[axis], info->axis_names[axis], &types[i].dims[axis]);
    }
    return are_known;
}

void ow_lower_custom(ow_site *n, const ow_custom_operator *definition) {
    ow_graph *g = n->g;
    if (n->input_count > OW_MAX_CUSTOM_TENSORS || n->output_count > OW_MAX_CUSTOM_TENSORS ||
        n->output_count == 0) {
        ow_reject(g, OW_UNSUPPORTED, "it must have an output, and at most %d inputs or outputs",
                  OW_MAX_CUSTOM_TENSORS);
        return;
    }
    ow_value inputs[OW_MAX_CUSTOM_TENSORS] = {NULL};
    ow_type types[OW_MAX_CUSTOM_TENSORS] = {0};
    shaping s = {n, describe_node(n, definition)};
    for (int i = 0; i < n->input_count; i++)
        inputs[i] = ow_optional_arg(n, i);
    ask_rule(&s, inputs, false);
    if (!read_types(&s, types)) {
        ask_rule(&s, inputs, true);
        if (!read_types(&s, types))
            ow_reject(g, OW_INVALID_ARGUMENT, "its shape rule leaves a size open");
    }
    ow_value first = ow_emit(g, OW_OP_Custom, &(ow_attrs){.data = s.node}, inputs, n->input_count,
                             types, n->output_count);
    for (int i = 0; i < n->output_count; i++)
        ow_set_output(n, i, ow_sibling(first, i));
}
