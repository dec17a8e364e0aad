#include "tests/support/model_text.h"

#include "core/base/text.h"
#include "tests/support/check.h"
#include "tests/support/text.h"

#include <ctype.h>
#include <stdlib.h>

enum { FIRST_ROOM = 16, MOST_NUMBERS = 16 }; // Of any repeated field, and of a literal.
enum { FLOAT = 1, INT, STRING, TENSOR, GRAPH, FLOATS, INTS, STRINGS }; // AttributeProto's types.

typedef struct parser {
    const char *at;
    test_model *model;
    ow_arena *arena;
    ow_onnx_graph *graph; // Where nodes go.
    int name_count;
} parser;

#define MESSAGE(p, Type, TYPE)                                                                     \
    ((Ow__Onnx__##Type *)ow_arena_copy((p)->arena, &(Ow__Onnx__##Type)OW__ONNX__##TYPE##__INIT,    \
                                       sizeof(Ow__Onnx__##Type)))

// A repeated field keeps no capacity, so its room doubles whenever its count is a power of two.
static void *with_room(parser *p, void *items, size_t count, size_t size) {
    if (items && (count < FIRST_ROOM || (count & (count - 1)) != 0))
        return items;
    void *larger = ow_arena_allocate(p->arena, items ? 2 * count : FIRST_ROOM, size);
    return items ? memcpy(larger, items, count * size) : larger;
}

#define ADD(p, message, field, item)                                                               \
    do {                                                                                           \
        __typeof__(*(message)->field) item_ = (item);                                              \
        (message)->field = with_room(p, (message)->field, (message)->n_##field, sizeof item_);     \
        (message)->field[(message)->n_##field++] = item_;                                          \
    } while (0)

#define SET(message, field, value) ((message)->has_##field = true, (message)->field = (value))

static char *word(parser *p) {
    return ow_arena_format(p->arena, "%s", text_word(&p->at).chars);
}

static bool is_next(parser *p, char c) {
    return !text_ends(&p->at) && *p->at == c;
}

static bool take_dtype(parser *p, ow_dtype *dtype) {
    if (text_take_dtype(&p->at, dtype))
        return true;
    *dtype = p->model->real;
    return text_take(&p->at, "T");
}

// ---- Tensors

static ow_onnx_tensor *tensor_message(parser *p, const ow_view *view) {
    ow_onnx_tensor *tensor = MESSAGE(p, TensorProto, TENSOR_PROTO);
    SET(tensor, data_type, (int32_t)view->dtype);
    SET(tensor, raw_data, ((ProtobufCBinaryData){ow_view_bytes(view), view->data}));
    for (int axis = 0; axis < view->rank; axis++)
        ADD(p, tensor, dims, view->shape[axis]);
    return tensor;
}

typedef struct literal {
    ow_dtype dtype;
    bool is_list;
    int64_t count;
    ow_number numbers[MOST_NUMBERS];
} literal;

static bool take_literal(parser *p, literal *out) {
    *out = (literal){OW_BOOL, .count = 1, .numbers = {{.integer = text_take(&p->at, "true")}}};
    if (out->numbers[0].integer || text_take(&p->at, "false"))
        return true;
    if (take_dtype(p, &out->dtype)) {
        ow_dtype wanted = out->dtype;
        text_expect(&p->at, "(");
        ck_assert(take_literal(p, out));
        text_expect(&p->at, ")");
        ow_cast_numbers(out->dtype, wanted, out->numbers, out->count);
        out->dtype = wanted;
        return true;
    }
    *out = (literal){OW_I64, text_take(&p->at, "[")};
    for (; text_has_number(&p->at); out->count++) {
        char *end = NULL;
        const char *start = p->at;
        double real = text_number(&p->at);
        out->numbers[out->count].integer = strtoll(start, &end, 10);
        if (end != p->at) {
            out->dtype = p->model->real;
            out->numbers[out->count].real = real;
        }
        if (!out->is_list)
            return ++out->count;
        text_take(&p->at, ",");
    }
    if (out->is_list)
        text_expect(&p->at, "]");
    return out->is_list;
}

static ow_onnx_tensor *literal_tensor(parser *p, const literal *value) {
    void *data = OW_NEW(p->arena, ow_number, MOST_NUMBERS);
    ow_store_numbers(value->dtype, value->numbers, value->count, data, 1);
    ow_view view = ow_dense_view(data, value->dtype, value->is_list, &value->count);
    return tensor_message(p, &view);
}

// Gives the tensor data, drawn in f32 if it is of floats.
static ow_view draw(ow_arena *arena, ow_tensor *tensor, const fill *how, uint64_t seed) {
    ow_view view = ow_tensor_view(tensor), drawn = view;
    size_t count = (size_t)ow_view_elements(&view);
    tensor->data = view.data = OW_NEW(arena, ow_number, count);
    drawn.data = OW_NEW(arena, ow_number, count);
    drawn.dtype = ow_is_float(view.dtype) ? OW_F32 : view.dtype;
    fill_view(&drawn, how, &(test_random){seed * 1000003});
    ow_view_copy(&drawn, &view);
    return view;
}

static test_tensor parse_declaration(parser *p) {
    test_tensor declared = {{word(p)}};
    ow_tensor *tensor = &declared.tensor;
    text_expect(&p->at, ":");
    ck_assert_msg(take_dtype(p, &tensor->dtype), "expected a type at: %s", p->at);
    text_expect(&p->at, "[");
    for (; !text_take(&p->at, "]"); text_take(&p->at, ","))
        tensor->shape[tensor->rank++] =
            text_has_number(&p->at) ? (int64_t)text_number(&p->at) : -word(p)[0];
    declared.how = fill_default(tensor->dtype);
    while (fill_take(&p->at, &declared.how))
        continue;
    return declared;
}

static Ow__Onnx__ValueInfoProto *value_info(parser *p, const char *name, ow_dtype dtype) {
    Ow__Onnx__ValueInfoProto *info = MESSAGE(p, ValueInfoProto, VALUE_INFO_PROTO);
    info->name = (char *)name;
    info->type = MESSAGE(p, TypeProto, TYPE_PROTO);
    info->type->tensor_type = MESSAGE(p, TensorType, TENSOR_TYPE);
    SET(info->type->tensor_type, elem_type, (int32_t)dtype);
    return info;
}

static void parse_input(parser *p) {
    test_tensor input = parse_declaration(p);
    ck_assert(OW_PUSH(p->arena, &p->model->inputs, input));
    Ow__Onnx__ValueInfoProto *info = value_info(p, input.tensor.name, input.tensor.dtype);
    Ow__Onnx__Shape *shape = info->type->tensor_type->shape = MESSAGE(p, Shape, SHAPE);
    for (int axis = 0; axis < input.tensor.rank; axis++) {
        Ow__Onnx__Dimension *dim = MESSAGE(p, Dimension, DIMENSION);
        if (input.tensor.shape[axis] < 0)
            dim->dim_param = input.tensor.shape[axis] == -'B' ? "batch" : "sequence";
        else
            SET(dim, dim_value, input.tensor.shape[axis]);
        ADD(p, shape, dim, dim);
    }
    ADD(p, p->graph, input, info);
}

static void parse_weight(parser *p) {
    test_tensor weight = parse_declaration(p);
    ow_view view = draw(p->arena, &weight.tensor, &weight.how, p->model->weights.count);
    ck_assert(OW_PUSH(p->arena, &p->model->weights, weight));
    ow_onnx_tensor *tensor = tensor_message(p, &view);
    tensor->name = (char *)weight.tensor.name;
    ADD(p, p->graph, initializer, tensor);
}

// ---- Nodes

static void parse_statements(parser *p);

static ow_onnx_graph *parse_body(parser *p) {
    ow_onnx_graph *outer = p->graph, *body = p->graph = MESSAGE(p, GraphProto, GRAPH_PROTO);
    body->name = "body";
    text_expect(&p->at, "{");
    parse_statements(p);
    text_expect(&p->at, "}");
    const ow_onnx_node *last = body->n_output ? NULL : body->node[body->n_node - 1];
    for (size_t i = 0; last && i < last->n_output; i++)
        ADD(p, body, output, value_info(p, last->output[i], p->model->real));
    p->graph = outer;
    return body;
}

static int set_numbers(parser *p, ow_onnx_attribute *attribute, const literal *value) {
    bool is_float = ow_is_float(value->dtype);
    if (!value->is_list && is_float)
        SET(attribute, f, (float)value->numbers[0].real);
    else if (!value->is_list)
        SET(attribute, i, value->numbers[0].integer);
    for (int64_t i = 0; value->is_list && i < value->count; i++)
        if (is_float)
            ADD(p, attribute, floats, (float)value->numbers[i].real);
        else
            ADD(p, attribute, ints, value->numbers[i].integer);
    return value->is_list ? (is_float ? FLOATS : INTS) : (is_float ? FLOAT : INT);
}

static ProtobufCBinaryData parse_string(parser *p) {
    text_expect(&p->at, "'");
    ProtobufCBinaryData text = {strcspn(p->at, "'"), (uint8_t *)p->at};
    p->at += text.len + 1;
    return text;
}

// Returns the attribute's type.
static int parse_attribute_value(parser *p, ow_onnx_attribute *attribute) {
    literal value = {OW_I64, .count = 1};
    ow_dtype dtype = OW_NO_DTYPE;
    if (is_next(p, '{')) {
        attribute->g = parse_body(p);
        return GRAPH;
    }
    if (text_take(&p->at, "@")) {
        attribute->ref_attr_name = word(p);
        return strcmp(attribute->name, "axis") == 0 ? INT : FLOAT;
    }
    if (is_next(p, '\'')) {
        SET(attribute, s, parse_string(p));
        return STRING;
    }
    if (text_take(&p->at, "(")) {
        for (; !text_take(&p->at, ")"); text_take(&p->at, ","))
            ADD(p, attribute, strings, parse_string(p));
        return STRINGS;
    }
    if (text_take(&p->at, "tensor(")) {
        ck_assert(take_literal(p, &value));
        text_expect(&p->at, ")");
        attribute->t = literal_tensor(p, &value);
        return TENSOR;
    }
    if (take_dtype(p, &dtype))
        value.numbers[0].integer = dtype;
    else
        ck_assert_msg(take_literal(p, &value), "expected a value at: %s", p->at);
    return set_numbers(p, attribute, &value);
}

static ow_onnx_attribute *add_attribute(parser *p, ow_onnx_node *node, char *name) {
    ow_onnx_attribute *attribute = MESSAGE(p, AttributeProto, ATTRIBUTE_PROTO);
    attribute->name = name;
    ADD(p, node, attribute, attribute);
    return attribute;
}

static void add_node(parser *p, ow_onnx_node *node) {
    char *mark = strchr(node->op_type, '_');
    if (mark) {
        node->domain = ow_starts_with(node->op_type, "Ms_")       ? "com.microsoft"
                       : ow_starts_with(node->op_type, "Onward_") ? "onward"
                                                                  : "ai.onnx.preview";
        node->op_type = mark + 1;
    }
    node->name = ow_arena_format(p->arena, "%s_%d", node->op_type, p->name_count++);
    if (node->n_output == 0)
        ADD(p, node, output, ow_arena_format(p->arena, "%s.out", node->name));
    for (size_t i = 0; i < p->model->proto.n_functions; i++)
        if (strcmp(p->model->proto.functions[i]->name, node->op_type) == 0)
            node->domain = "local";
    ADD(p, p->graph, node, node);
}

// Fills in `node`, unless the expression is a bare name. Returns the name of its value.
static char *parse_expression(parser *p, ow_onnx_node *node) {
    literal value;
    if (take_literal(p, &value)) {
        node->op_type = "Constant";
        ow_onnx_attribute *attribute = add_attribute(p, node, "value");
        SET(attribute, type, TENSOR);
        attribute->t = literal_tensor(p, &value);
    } else {
        node->op_type = word(p);
        if (!isupper((unsigned char)node->op_type[0]))
            return strcmp(node->op_type, "_") == 0 ? "" : node->op_type;
        for (bool more = text_take(&p->at, "<"); more; more = !text_take(&p->at, ">")) {
            ow_onnx_attribute *attribute = add_attribute(p, node, word(p));
            text_expect(&p->at, "=");
            SET(attribute, type, parse_attribute_value(p, attribute));
        }
        for (text_expect(&p->at, "("); !text_take(&p->at, ")"); text_take(&p->at, ","))
            ADD(p, node, input, parse_expression(p, MESSAGE(p, NodeProto, NODE_PROTO)));
    }
    add_node(p, node);
    return node->output[0];
}

static void parse_assignment(parser *p) {
    ow_onnx_node *node = MESSAGE(p, NodeProto, NODE_PROTO);
    for (; !text_take(&p->at, "="); text_take(&p->at, ","))
        ADD(p, node, output, word(p));
    ck_assert_msg(parse_expression(p, node) == node->output[0], "expected a call before: %s",
                  p->at);
}

static void parse_function(parser *p) {
    ow_onnx_function *function = MESSAGE(p, FunctionProto, FUNCTION_PROTO);
    function->name = word(p);
    function->domain = "local";
    for (text_expect(&p->at, "("); !text_take(&p->at, ")"); text_take(&p->at, ","))
        ADD(p, function, input, word(p));
    const ow_onnx_graph *body = parse_body(p);
    function->node = body->node;
    function->n_node = body->n_node;
    for (size_t i = 0; i < body->n_output; i++)
        ADD(p, function, output, body->output[i]->name);
    function->opset_import = p->model->proto.opset_import;
    function->n_opset_import = p->model->proto.n_opset_import;
    ADD(p, &p->model->proto, functions, function);
}

static void parse_statements(parser *p) {
    for (; !text_ends(&p->at) && *p->at != '}'; text_take(&p->at, ";")) {
        if (text_take(&p->at, "opset"))
            p->model->proto.opset_import[0]->version = (int64_t)text_number(&p->at);
        else if (text_take(&p->at, "input"))
            parse_input(p);
        else if (text_take(&p->at, "weight"))
            parse_weight(p);
        else if (text_take(&p->at, "function"))
            parse_function(p);
        else if (text_take(&p->at, "takes"))
            for (bool more = true; more; more = text_take(&p->at, ","))
                ADD(p, p->graph, input, value_info(p, word(p), p->model->real));
        else if (text_take(&p->at, "gives"))
            for (bool more = true; more; more = text_take(&p->at, ","))
                ADD(p, p->graph, output, value_info(p, word(p), p->model->real));
        else
            parse_assignment(p);
    }
}

// ---- Models

static void import_domain(parser *p, char *domain, int64_t version) {
    Ow__Onnx__OperatorSet *set = MESSAGE(p, OperatorSet, OPERATOR_SET);
    set->domain = domain;
    SET(set, version, version);
    ADD(p, &p->model->proto, opset_import, set);
}

static void return_if_named(parser *p, const char *name) {
    for (size_t i = 0; i < p->graph->n_node; i++)
        for (size_t j = 0; j < p->graph->node[i]->n_output; j++)
            if (strcmp(p->graph->node[i]->output[j], name) == 0)
                ADD(p, p->graph, output, value_info(p, name, p->model->real));
}

void test_model_parse(const char *text, ow_dtype real, test_model *model) {
    *model = (test_model){.real = real, .proto = OW__ONNX__MODEL_PROTO__INIT};
    model->text = ow_arena_format(&model->arena, "%s", text);
    parser p = {model->text, model, &model->arena};
    SET(&model->proto, ir_version, 10);
    import_domain(&p, "", 20);
    import_domain(&p, "local", 1);
    model->proto.graph = p.graph = MESSAGE(&p, GraphProto, GRAPH_PROTO);
    p.graph->name = "test";
    parse_statements(&p);
    return_if_named(&p, "y");
    return_if_named(&p, "same");
    return_if_named(&p, "loss");
}

void test_model_release(test_model *model) {
    for (size_t i = 0; i < model->loaded.count; i++)
        ow_model_destroy(model->loaded.items[i]);
    ow_arena_release(&model->arena);
}

const void *test_model_bytes(test_model *model, size_t *size) {
    *size = ow__onnx__model_proto__get_packed_size(&model->proto);
    uint8_t *bytes = OW_NEW(&model->arena, uint8_t, *size);
    ow__onnx__model_proto__pack(&model->proto, bytes);
    return bytes;
}

const ow_model *test_model_load(test_model *model) {
    ow_error err = {0};
    ow_model *loaded = NULL;
    size_t size = 0;
    const void *bytes = test_model_bytes(model, &size);
    ck_assert_msg(ow_model_load_memory(bytes, size, &loaded, &err) == OW_OK, "%s", err.message);
    ck_assert(OW_PUSH(&model->arena, &model->loaded, loaded));
    return loaded;
}

ow_tensor *test_model_batch(test_model *model, int64_t batch, int64_t sequence) {
    ow_tensor *tensors = OW_NEW(&model->arena, ow_tensor, model->inputs.count);
    for (size_t i = 0; i < model->inputs.count; i++) {
        tensors[i] = model->inputs.items[i].tensor;
        for (int64_t *size = tensors[i].shape; size < tensors[i].shape + tensors[i].rank; size++)
            *size = *size == -'B' ? batch : *size < 0 ? sequence : *size;
        draw(&model->arena, &tensors[i], &model->inputs.items[i].how, 1000 + i);
    }
    return tensors;
}
