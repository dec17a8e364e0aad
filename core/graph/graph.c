#include "core/graph/graph.h"

#include "core/base/numbers.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

enum { MAX_NODES = 2000000 }; // The largest exports have some ten thousand.

void ow_compilation_init(ow_compilation *c) {
    static const double zero = 0;
    *c = (ow_compilation){.dims = {.arena = &c->arena, .error = &c->error}};
    c->stand_in = (struct ow_value_data){.node = &c->stand_in_node, .type = {OW_F32}};
    c->stand_in_node = (ow_node){OW_OP_Constant, .output_count = 1, .outputs = &c->stand_in,
                                 .attrs = {.data = &zero}, .origin = ""};
}

void ow_compilation_release(ow_compilation *compilation) {
    for (size_t i = 0; i < compilation->bodies.count; i++)
        ow_graph_release(compilation->bodies.items[i]);
    ow_arena_release(&compilation->arena);
}

ow_graph ow_graph_make(ow_compilation *compilation) {
    return (ow_graph){.compilation = compilation, .origin = ""};
}

void ow_graph_release(ow_graph *graph) {
    ow_arena_release(&graph->arena);
    free(graph->known_nodes);
    *graph = (ow_graph){0};
}

ow_value ow_reject(ow_graph *g, ow_status status, const char *format, ...) {
    if (!ow_failed(g)) {
        va_list arguments;
        va_start(arguments, format);
        ow_set_error_v(&g->compilation->error, status, format, arguments);
        va_end(arguments);
    }
    return ow_stand_in(g);
}

ow_status ow_graph_status(const ow_graph *g, ow_error *err) {
    if (err && ow_failed(g))
        *err = g->compilation->error;
    return g->compilation->error.status;
}

void *ow_allocated(ow_graph *g, void *memory) {
    if (!memory)
        ow_reject(g, OW_OUT_OF_MEMORY, "out of memory");
    return memory;
}

// ---- Nodes

// All that tells one node from another.
typedef struct signature {
    ow_op op;
    int output_count;
    ow_attrs attrs;
    ow_type type;
    ow_value inputs[OW_MAX_PROGRAM_INPUTS];
} signature;

static bool has_signature(const ow_node *node, const signature *key, int input_count) {
    // Bytes are compared, since -0.0 and 0.0 are different attributes.
    // NOLINTBEGIN(bugprone-suspicious-memory-comparison,cert-exp42-c,cert-flp37-c)
    return node->op == key->op && node->output_count == key->output_count &&
           node->input_count == input_count &&
           memcmp(node->inputs, key->inputs, (size_t)input_count * sizeof(ow_value)) == 0 &&
           memcmp(&node->attrs, &key->attrs, sizeof key->attrs) == 0 &&
           memcmp(&node->outputs->type, &key->type, sizeof key->type) == 0;
    // NOLINTEND(bugprone-suspicious-memory-comparison,cert-exp42-c,cert-flp37-c)
}

// The entry of the node that has this signature, or else the free one where it belongs. With no
// signature it is a free one.
static ow_node **entry_for(const ow_graph *g, uint32_t hash, const signature *key,
                           int input_count) {
    for (size_t at = hash;; at++) {
        ow_node **entry = &g->known_nodes[at & (g->known_capacity - 1)];
        if (!*entry || (key && (*entry)->hash == hash && has_signature(*entry, key, input_count)))
            return entry;
    }
}

// Keeps the table at most half full with one node more.
static bool make_room_for_node(ow_graph *g) {
    enum { FIRST_CAPACITY = 64 };
    if (2 * g->nodes.count < g->known_capacity)
        return true;
    ow_node **old = g->known_nodes;
    size_t had = g->known_capacity, capacity = had ? 2 * had : FIRST_CAPACITY;
    ow_node **larger = ow_allocated(g, calloc(capacity, sizeof(ow_node *)));
    if (!larger)
        return false;
    g->known_nodes = larger;
    g->known_capacity = capacity;
    for (size_t i = 0; i < had; i++)
        if (old[i])
            *entry_for(g, old[i]->hash, NULL, 0) = old[i];
    free(old);
    return true;
}

static void inherit_traits(ow_value value) {
    const ow_node *node = value->node;
    bool is_input = node->op == OW_OP_Input;
    bool passes_gradient = node->attrs.is_trained;
    bool is_batch = is_input && node->attrs.source == OW_FROM_BATCH;
    value->reads_batch = is_batch || (is_input && node->attrs.source == OW_FROM_STAGE);
    value->varies_by_trip = is_input && node->attrs.source == OW_FROM_LOOP;
    value->is_known_to_host =
        is_input ? is_batch && !passes_gradient : !ow_op_is(node->op, OW_KERNEL);
    for (int i = 0; i < node->input_count; i++) {
        ow_value input = node->inputs[i];
        passes_gradient |= input && input->needs_gradient;
        value->reads_batch |= input && input->reads_batch;
        value->varies_by_trip |= input && input->varies_by_trip;
        value->is_known_to_host &= !input || input->is_known_to_host;
    }
    value->needs_gradient =
        passes_gradient && ow_is_float(value->type.dtype) && node->op != OW_OP_Detach;
}

static ow_node *append_node(ow_graph *g, ow_node draft, const ow_type *types) {
    if (g->nodes.count == MAX_NODES)
        ow_reject(g, OW_UNSUPPORTED, "the model has more than %d operations", MAX_NODES);
    ow_node *node = OW_SCRATCH(g, ow_node, 1);
    draft.inputs = ow_allocated(
        g, ow_arena_copy(&g->arena, draft.inputs, (size_t)draft.input_count * sizeof(ow_value)));
    draft.outputs = OW_SCRATCH(g, struct ow_value_data, (size_t)draft.output_count);
    if (!ow_failed(g))
        OW_APPEND(g, &g->nodes, node);
    if (ow_failed(g))
        return NULL;
    *node = draft;
    node->id = (int)g->nodes.count - 1;
    for (int i = 0; i < node->output_count; i++) {
        node->outputs[i] = (struct ow_value_data){node, g->value_count++, types[i]};
        inherit_traits(&node->outputs[i]);
    }
    return node;
}

ow_value ow_emit(ow_graph *g, ow_op op, const ow_attrs *attrs, const ow_value *inputs,
                 int input_count, const ow_type *types, int output_count) {
    if (ow_failed(g) || !make_room_for_node(g))
        return ow_stand_in(g);
    signature key = {op, output_count, attrs ? *attrs : (ow_attrs){0}, types[0]};
    bool is_shared = (size_t)input_count <= OW_COUNT(key.inputs);
    size_t key_size = offsetof(signature, inputs) + (size_t)input_count * sizeof(ow_value);
    for (int i = 0; is_shared && i < input_count; i++)
        key.inputs[i] = inputs[i];
    uint32_t hash = is_shared ? (uint32_t)XXH3_64bits(&key, key_size) : 0;
    ow_node **entry = is_shared ? entry_for(g, hash, &key, input_count) : NULL;
    if (entry && *entry)
        return (*entry)->outputs;

    ow_node draft = {op,   0,         input_count, output_count, (ow_value *)inputs,
                     NULL, key.attrs, g->origin,   g->phase,     hash};
    ow_node *node = append_node(g, draft, types);
    if (entry)
        *entry = node;
    return node ? node->outputs : ow_stand_in(g);
}

void ow_add_output(ow_graph *g, ow_value value, const char *name, int state) {
    OW_APPEND(g, &g->outputs, (ow_output){value, name, state});
}

bool ow_is_live(const ow_node *node, const int *uses) {
    for (int i = 0; i < node->output_count; i++)
        if (uses[node->outputs[i].id] > 0)
            return true;
    return false;
}

int *ow_count_uses(ow_graph *g) {
    return ow_failed(g) ? NULL : ow_allocated(g, ow_count_uses_in(g, &g->arena));
}

int *ow_count_uses_in(const ow_graph *g, ow_arena *arena) {
    int *uses = OW_NEW(arena, int, (size_t)g->value_count);
    if (!uses)
        return NULL;
    for (size_t i = 0; i < g->outputs.count; i++)
        uses[g->outputs.items[i].value->id]++;
    for (size_t i = g->nodes.count; i-- > 0;) {
        const ow_node *node = g->nodes.items[i];
        int count = ow_is_live(node, uses) ? node->input_count : 0;
        for (int j = 0; j < count; j++)
            if (node->inputs[j])
                uses[node->inputs[j]->id]++;
    }
    return uses;
}

// ---- Types

ow_dim ow_type_product(const ow_type *type, int from_axis, int to_axis) {
    ow_dim product = ow_dim_of(1);
    for (int axis = from_axis; axis < to_axis; axis++)
        product = ow_dim_mul(product, type->dims[axis]);
    return product;
}

ow_dim ow_elements(ow_value value) {
    return ow_type_product(&value->type, 0, value->type.rank);
}

bool ow_same_shape(const ow_type *a, const ow_type *b) {
    bool same = a->rank == b->rank;
    for (int axis = 0; same && axis < a->rank; axis++)
        same = ow_dim_same(a->dims[axis], b->dims[axis]);
    return same;
}

ow_text ow_type_text(const ow_type *type) {
    ow_text text = {0};
    ow_text_append(&text, "%s[", type->dtype ? ow_dtype_name(type->dtype) : "");
    for (int axis = 0; axis < type->rank; axis++)
        ow_text_append(&text, "%s%s", axis ? "," : "", ow_dim_text(type->dims[axis]).chars);
    ow_text_append(&text, "]");
    return text;
}

ow_text ow_value_text(ow_value value) {
    ow_text text = {0};
    if (value->name)
        ow_text_append(&text, "'%.160s' ", value->name);
    ow_text_append(&text, "%s", ow_type_text(&value->type).chars);
    return text;
}

bool ow_type_view(const ow_type *type, ow_view *out) {
    int64_t shape[OW_MAX_RANK];
    for (int axis = 0; axis < type->rank; axis++)
        shape[axis] = ow_dim_value(type->dims[axis]);
    if (ow_shape_elements(type->rank, shape) < 0)
        return false;
    *out = ow_dense_view(NULL, type->dtype, type->rank, shape);
    return true;
}

ow_type ow_view_type(const ow_view *view) {
    ow_type type = {view->dtype, view->rank};
    for (int axis = 0; axis < view->rank; axis++)
        type.dims[axis] = ow_dim_of(view->shape[axis]);
    return type;
}

ow_status ow_bound_view(ow_value value, ow_view *out, ow_error *err) {
    if (ow_type_view(&value->type, out))
        return OW_OK;
    return ow_fail(err, OW_INVALID_DATA, "node '%s': with this batch, %s is no possible tensor",
                   value->node->origin, ow_value_text(value).chars);
}

ow_task ow_task_of(const ow_node *node) {
    ow_task task = {node->op,    node->attrs,       node->origin,
                    node->phase, node->input_count, node->output_count};
    task.attrs.start = ow_dim_of(ow_dim_value(node->attrs.start));
    task.attrs.size = ow_dim_of(ow_dim_value(node->attrs.size));
    return task;
}
