#include "core/onnx/revise.h"

void ow_revision_begin(ow_revision *r, const ow_model *base, ow_compilation *compilation) {
    *r = (ow_revision){base, .memory = ow_graph_make(compilation), .composer = {&r->memory}};
    if (!ow_failed(&r->memory) &&
        ow_onnx_copy(base->proto, &r->memory.arena, &r->proto, &compilation->error) != OW_OK)
        r->proto = NULL;
}

ow_status ow_revision_end(ow_revision *r, ow_model **out, ow_error *err) {
    ow_status status = ow_graph_status(&r->memory, err);
    if (status == OW_OK)
        status = ow_onnx_adopt(r->base, r->proto, &r->memory.arena, out, err);
    ow_graph_release(&r->memory);
    return status;
}

ow_onnx_value *ow_declared_output(const ow_revision *r, const char *name) {
    for (size_t i = 0; r->proto && i < r->proto->graph->n_output; i++)
        if (strcmp(r->proto->graph->output[i]->name, name) == 0)
            return r->proto->graph->output[i];
    return NULL;
}

// ---- Pruning

static bool is_needed(const ow_revision *r, const char *name) {
    return ow_table_find(&r->composer.names, name) != NULL;
}

static void need(ow_revision *r, const char *name) {
    if (*name && !ow_table_set(&r->composer.names, &r->memory.arena, name, name))
        ow_allocated(&r->memory, NULL);
}

static void need_outputs(ow_revision *r, const ow_onnx_graph *graph) {
    for (size_t i = 0; i < graph->n_output; i++)
        need(r, graph->output[i]->name);
}

// A subgraph may read any value of the graphs around it.
static void need_node(ow_revision *r, const ow_onnx_node *node) {
    for (size_t i = 0; i < node->n_input; i++)
        need(r, node->input[i]);
    for (size_t i = 0; i < node->n_output; i++)
        need(r, node->output[i]);
    for (size_t i = 0; i < node->n_attribute; i++) {
        const ow_onnx_graph *subgraph = node->attribute[i]->g;
        for (size_t j = 0; subgraph && j < subgraph->n_node; j++)
            need_node(r, subgraph->node[j]);
        if (subgraph)
            need_outputs(r, subgraph);
    }
}

static bool gives_needed(const ow_revision *r, const ow_onnx_node *node) {
    bool gives = false;
    for (size_t i = 0; i < node->n_output; i++)
        gives |= is_needed(r, node->output[i]);
    return gives;
}

static void need_nodes(ow_revision *r, const ow_onnx_graph *graph) {
    for (size_t i = graph->n_node; i-- > 0;)
        if (gives_needed(r, graph->node[i]))
            need_node(r, graph->node[i]);
}

// A requirement or a buffer's update stays if it takes no input or weight that is to go.
static void need_effects(ow_revision *r, const ow_onnx_graph *graph) {
    ow_table at_hand = {0};
    for (size_t i = 0; i < graph->n_node; i++) {
        const ow_onnx_node *node = graph->node[i];
        bool can_run = true;
        for (size_t j = 0; j < node->n_input; j++)
            can_run &= !*node->input[j] || is_needed(r, node->input[j]) ||
                       ow_table_find(&at_hand, node->input[j]);
        for (size_t j = 0; can_run && j < node->n_output; j++) {
            if (!ow_table_set(&at_hand, &r->memory.arena, node->output[j], node))
                ow_allocated(&r->memory, NULL);
            if (ow_onnx_node_note(node, OW_REQUIRES_KEY) || ow_onnx_node_note(node, OW_UPDATES_KEY))
                need(r, node->output[j]);
        }
    }
}

static void prune_nodes(ow_revision *r, ow_onnx_graph *graph) {
    size_t kept = 0;
    need_nodes(r, graph);
    need_effects(r, graph);
    need_nodes(r, graph);
    for (size_t i = 0; i < graph->n_node; i++)
        if (gives_needed(r, graph->node[i]))
            graph->node[kept++] = graph->node[i];
    graph->n_node = kept;
}

// For a repeated field whose messages have names.
#define KEEP_NEEDED(r, graph, field)                                                               \
    do {                                                                                           \
        size_t kept = 0;                                                                           \
        for (size_t i = 0; i < (graph)->n_##field; i++)                                            \
            if (is_needed(r, (graph)->field[i]->name))                                             \
                (graph)->field[kept++] = (graph)->field[i];                                        \
        (graph)->n_##field = kept;                                                                 \
    } while (0)

void ow_revise_outputs(ow_revision *r, ow_onnx_value *const *outputs, size_t count) {
    void *copy = ow_arena_copy(&r->memory.arena, (const void *)outputs, count * sizeof *outputs);
    if (ow_failed(&r->memory) || !ow_allocated(&r->memory, copy))
        return;
    ow_onnx_graph *graph = r->proto->graph;
    graph->output = copy;
    graph->n_output = count;
    r->composer.names = (ow_table){0};
    need_outputs(r, graph);
    prune_nodes(r, graph);
    KEEP_NEEDED(r, graph, initializer);
    KEEP_NEEDED(r, graph, input);
    KEEP_NEEDED(r, graph, value_info);
}
