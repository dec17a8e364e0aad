// Which rows of each matrix can reach an output. The answer is a set that the host lists for each
// batch: the rows that have a label, the keys that a mask shows, the row that a classifier reads.
#pragma once

#include "core/graph/builder.h"

enum { OW_MAX_ROW_SOURCES = 63 };

// A union of sources, with a bit for each. 0 is a value that nothing reads.
typedef uint64_t ow_row_set;
#define OW_ALL_ROWS UINT64_MAX

typedef struct ow_liveness {
    ow_row_set *rows; // By the node's id: the rows of its outputs that are read.
    int source_count;
    ow_value sources[OW_MAX_ROW_SOURCES]; // Each a host-known bool for every row.
} ow_liveness;

// Adds the sources to the graph, after its other nodes. `rows` covers only those.
ow_liveness ow_find_live_rows(ow_graph *g);

// Whether row i of the node's outputs comes from row i of this input alone, for a node that can be
// run on some of its rows.
bool ow_follows_rows(const ow_node *node, int input);
bool ow_is_rowwise(const ow_node *node);
