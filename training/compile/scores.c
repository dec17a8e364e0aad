#include "training/compile/scores.h"

static ow_value tally(ow_graph *g, ow_dim classes, ow_value labels, ow_value predictions,
                      ow_value counts, ow_value hits) {
    ow_value zeros = ow_full(g, ow_with_dtype(OW_SHAPE(classes, ow_dim_of(1)), OW_F32), 0);
    ow_value ones = ow_cast(g, counts, OW_F32), columns[OW_TALLY_COLUMNS];
    columns[OW_HITS] = ow_scatter(g, zeros, labels, hits, true);
    columns[OW_MENTIONS] = ow_scatter(g, zeros, labels, ones, true);
    columns[OW_MENTIONS] =
        ow_scatter(g, columns[OW_MENTIONS], ow_only_where(g, counts, predictions), ones, true);
    return ow_concat(g, columns, OW_TALLY_COLUMNS, 1);
}

ow_value ow_count_correct(ow_graph *g, ow_dim examples, ow_compiled *compiled, ow_value *report) {
    const int *uses = ow_count_uses(g);
    ow_value tallies = NULL;
    int found = 0;
    report[OW_REPORT_CORRECT] = report[OW_REPORT_LABELS] = ow_scalar(g, OW_F32, 0);
    for (size_t i = 0, count = g->nodes.count; i < count && !ow_failed(g); i++) {
        const ow_node *node = g->nodes.items[i];
        if (node->op != OW_OP_CrossEntropy || !ow_is_live(node, uses))
            continue;
        ow_value labels = node->inputs[1], counts = ow_counted_labels(g, labels);
        ow_value predictions = &node->outputs[2];
        ow_value is_right = ow_cast(g, ow_equal(g, predictions, labels), OW_F32);
        ow_value hits = ow_only_where(g, counts, is_right);
        report[OW_REPORT_CORRECT] = ow_add(g, report[OW_REPORT_CORRECT], ow_total(g, hits));
        report[OW_REPORT_LABELS] =
            ow_add(g, report[OW_REPORT_LABELS], ow_total(g, ow_cast(g, counts, OW_F32)));
        compiled->predicts_tokens = ++found == 1 && !ow_dim_same(ow_size(labels, 0), examples);
        // A dynamic axis holds places, as in question answering, and not classes.
        ow_dim classes = ow_size(node->inputs[0], 1);
        tallies = found == 1 && ow_dim_is_constant(classes)
                      ? tally(g, classes, labels, predictions, counts, hits)
                      : NULL;
    }
    return tallies;
}
