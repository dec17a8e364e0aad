#include "core/onnx/print/composer.h"

enum { MAX_OUTPUTS = 2, MAX_ATTRIBUTES = 5, MAX_SHARED_CONSTANT_BYTES = 256 };

static void *copy_of(ow_composer *c, const void *bytes, size_t size) {
    return ow_allocated(c->g, ow_arena_copy(&c->g->arena, bytes, size));
}

void *ow_new_message(ow_composer *c, const ProtobufCMessageDescriptor *type) {
    void *message = OW_SCRATCH(c->g, char, type->sizeof_message);
    if (ow_failed(c->g))
        return NULL;
    protobuf_c_message_init(type, message);
    return message;
}

ow_name ow_remember(ow_composer *c, ow_table *table, const void *key, size_t size, ow_name value) {
    const void *kept = copy_of(c, key, size);
    if (kept && !ow_table_put(table, &c->g->arena, kept, size, value))
        ow_allocated(c->g, NULL);
    return ow_name_and_seal(c, value, NULL);
}

// ---- Names

static ow_name claim(ow_composer *c, const char *wish, bool is_numbered) {
    ow_arena *arena = &c->g->arena;
    ow_name name = is_numbered ? NULL : wish;
    for (size_t number = c->names.count; !name || ow_table_find(&c->names, name); number++) {
        name = ow_allocated(c->g, ow_arena_format(arena, "%s_%zu", wish, number));
        if (!name)
            return "";
    }
    if (!ow_table_set(&c->names, arena, name, name))
        ow_allocated(c->g, NULL);
    return name;
}

ow_name ow_claim_name(ow_composer *c, const char *wish) {
    return claim(c, wish, false);
}

static ow_onnx_node *last_node(const ow_composer *c) {
    return ow_failed(c->g) ? NULL : c->nodes.items[c->nodes.count - 1];
}

ow_name ow_name_and_seal(ow_composer *c, ow_name value, const char *wish) {
    const ow_onnx_node *node = c->nodes.count > c->sealed_count ? last_node(c) : NULL;
    if (wish && *wish && node && node->output[0] == value) {
        value = ow_claim_name(c, wish);
        ow_put_output(c, 0, value);
    }
    c->sealed_count = c->nodes.count;
    return value;
}

// ---- Types

static Ow__Onnx__Dimension *declare_axis(ow_composer *c, ow_dim size) {
    Ow__Onnx__Dimension *axis = OW_MESSAGE(c, dimension);
    const ow_atom *symbol = ow_dim_as_symbol(size);
    if (axis && symbol && symbol->name)
        axis->dim_param = copy_of(c, symbol->name, strlen(symbol->name) + 1);
    if (axis && ow_dim_is_constant(size)) {
        axis->has_dim_value = true;
        axis->dim_value = size.constant;
    }
    return axis;
}

ow_onnx_value *ow_declare_value(ow_composer *c, ow_name name, const ow_type *type) {
    Ow__Onnx__Dimension **axes = OW_SCRATCH(c->g, Ow__Onnx__Dimension *, OW_MAX_RANK);
    Ow__Onnx__Shape *shape = OW_MESSAGE(c, shape);
    Ow__Onnx__TensorType *tensor = OW_MESSAGE(c, tensor_type);
    Ow__Onnx__TypeProto *wrapper = OW_MESSAGE(c, type_proto);
    ow_onnx_value *value = OW_MESSAGE(c, value_info_proto);
    if (!value)
        return NULL;
    for (int axis = 0; axis < type->rank; axis++)
        axes[shape->n_dim++] = declare_axis(c, type->dims[axis]);
    shape->dim = axes;
    tensor->has_elem_type = true;
    tensor->elem_type = type->dtype;
    tensor->shape = shape;
    wrapper->tensor_type = tensor;
    value->name = (char *)name;
    value->type = wrapper;
    return value;
}

// ---- Nodes

ow_name ow_add_node(ow_composer *c, const char *op_type, const ow_name *inputs, size_t count) {
    ow_onnx_node *node = OW_MESSAGE(c, node_proto);
    if (!node)
        return "";
    node->op_type = (char *)op_type;
    node->n_input = count;
    node->input = copy_of(c, (const void *)inputs, count * sizeof *inputs);
    node->output = OW_SCRATCH(c->g, char *, MAX_OUTPUTS);
    node->attribute = OW_SCRATCH(c->g, ow_onnx_attribute *, MAX_ATTRIBUTES);
    OW_APPEND(c->g, &c->nodes, node);
    ow_name result = claim(c, op_type, true);
    ow_put_output(c, 0, result);
    return result;
}

void ow_put_output(ow_composer *c, size_t index, ow_name name) {
    ow_onnx_node *node = last_node(c);
    if (node) {
        node->output[index] = (char *)name;
        node->n_output += index == node->n_output;
    }
}

void ow_put_outputs(ow_composer *c, ow_name *names, size_t count) {
    ow_onnx_node *node = last_node(c);
    if (node) {
        node->output = (char **)names;
        node->n_output = count;
    }
}

static void set_attribute(ow_composer *c, const char *name, ow_attribute_type type,
                          ow_onnx_attribute value) {
    ow_onnx_attribute *attribute = OW_MESSAGE(c, attribute_proto);
    if (!attribute)
        return;
    value.base = attribute->base;
    value.ref_attr_name = attribute->ref_attr_name;
    value.name = (char *)name;
    value.has_type = true;
    value.type = (int32_t)type;
    *attribute = value;
    ow_onnx_node *node = last_node(c);
    node->attribute[node->n_attribute++] = attribute;
}

void ow_put_int(ow_composer *c, const char *attribute, int64_t number) {
    set_attribute(c, attribute, OW_INT_ATTRIBUTE, (ow_onnx_attribute){.has_i = true, .i = number});
}

void ow_put_ints(ow_composer *c, const char *attribute, const int64_t *numbers, size_t count) {
    int64_t *kept = copy_of(c, numbers, count * sizeof *numbers);
    set_attribute(c, attribute, OW_INTS_ATTRIBUTE,
                  (ow_onnx_attribute){.n_ints = count, .ints = kept});
}

void ow_put_graph(ow_composer *c, const char *attribute, ow_onnx_graph *graph) {
    set_attribute(c, attribute, OW_GRAPH_ATTRIBUTE, (ow_onnx_attribute){.g = graph});
}

void ow_put_string(ow_composer *c, const char *attribute, const char *text) {
    set_attribute(c, attribute, OW_STRING_ATTRIBUTE,
                  (ow_onnx_attribute){.has_s = true, .s = {strlen(text), (uint8_t *)text}});
}

// ---- Constants. They are nodes, so that the only initializers are the model's own.

ow_onnx_tensor *ow_print_tensor(ow_composer *c, const ow_view *dense) {
    ow_file elements = ow_file_in_memory(dense->data, ow_view_bytes(dense));
    ow_extent extent = {copy_of(c, &elements, sizeof elements), 0, elements.size};
    ow_onnx_tensor *tensor = OW_MESSAGE(c, tensor_proto);
    if (!tensor)
        return NULL;
    tensor->has_data_type = true;
    tensor->data_type = dense->dtype;
    tensor->n_dims = (size_t)dense->rank;
    tensor->dims = copy_of(c, dense->shape, sizeof dense->shape);
    if (!ow_onnx_set_extent(tensor, extent, &c->g->arena))
        ow_allocated(c->g, NULL);
    return tensor;
}

static ow_name add_constant(ow_composer *c, const ow_view *dense) {
    ow_onnx_tensor *tensor = ow_print_tensor(c, dense);
    ow_name result = ow_add_node(c, "Constant", NULL, 0);
    set_attribute(c, "value", OW_TENSOR_ATTRIBUTE, (ow_onnx_attribute){.t = tensor});
    return result;
}

ow_name ow_print_constant(ow_composer *c, const ow_view *dense) {
    size_t bytes = ow_view_bytes(dense);
    if (bytes > MAX_SHARED_CONSTANT_BYTES) // It is one of the IR's, which are distinct already.
        return add_constant(c, dense);
    struct key {
        int64_t dtype, rank, shape[OW_MAX_RANK];
        char elements[MAX_SHARED_CONSTANT_BYTES];
    } key = {dense->dtype, dense->rank};
    memcpy(key.shape, dense->shape, (size_t)dense->rank * sizeof *key.shape);
    if (bytes > 0)
        memcpy(key.elements, dense->data, bytes);
    size_t size = offsetof(struct key, elements) + bytes;
    ow_name known = ow_table_get(&c->constants, &key, size);
    if (known)
        return known;
    ow_view kept = *dense;
    kept.data = copy_of(c, key.elements, bytes);
    return ow_remember(c, &c->constants, &key, size, add_constant(c, &kept));
}

ow_name ow_print_number(ow_composer *c, ow_dtype dtype, double number) {
    ow_number element = {0};
    ow_view from = ow_dense_view(&number, OW_F64, 0, NULL);
    ow_view to = ow_dense_view(&element, dtype, 0, NULL);
    ow_view_copy(&from, &to);
    return ow_print_constant(c, &to);
}

ow_name ow_print_integers(ow_composer *c, const int64_t *numbers, int count) {
    size_t bytes = (size_t)count * sizeof *numbers;
    const void *lasting = bytes > MAX_SHARED_CONSTANT_BYTES ? copy_of(c, numbers, bytes) : numbers;
    ow_view vector = ow_dense_view(lasting, OW_I64, 1, &(int64_t){count});
    return ow_print_constant(c, &vector);
}

ow_name ow_print_cast(ow_composer *c, ow_name x, ow_dtype from, ow_dtype to) {
    if (from == to)
        return x;
    ow_name y = OW_NODE(c, "Cast", x);
    ow_put_int(c, "to", to);
    return y;
}

ow_name ow_print_reshape(ow_composer *c, ow_name x, const ow_type *shape) {
    ow_name y = OW_NODE(c, "Reshape", x, ow_print_sizes(c, shape->dims, shape->rank));
    ow_put_int(c, "allowzero", true);
    return y;
}
