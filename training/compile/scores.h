// Builds the counts from which accuracy, F1 and perplexity follow.
#pragma once

#include "training/compile/compile.h"

// The tallies have a row for each class. A mention is a label or a prediction.
enum { OW_HITS, OW_MENTIONS, OW_TALLY_COLUMNS };

// Counts the labels of every cross-entropy, and those that its largest logit names, and sums their
// losses. If there is just one, the result is its tallies, to be the last output; otherwise NULL.
ow_value ow_count_correct(ow_graph *g, ow_dim examples, ow_compiled *compiled, ow_value *report);
