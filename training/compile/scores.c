#include "training/compile/scores.h"

#include <math.h>

// The tallies have a row for each class. A mention is a label or a prediction.
enum { HITS, MENTIONS, TALLY_COLUMNS };

static ow_value tally(ow_graph *g, ow_dim classes, ow_value labels, ow_value predictions,
                      ow_value counts, ow_value hits) {
    ow_value zeros = ow_full(g, ow_with_dtype(OW_SHAPE(classes, ow_dim_of(1)), OW_F32), 0);
    ow_value ones = ow_cast(g, counts, OW_F32), columns[TALLY_COLUMNS];
    columns[HITS] = ow_scatter(g, zeros, labels, hits, true);
    columns[MENTIONS] = ow_scatter(g, zeros, labels, ones, true);
    columns[MENTIONS] =
        ow_scatter(g, columns[MENTIONS], ow_only_where(g, counts, predictions), ones, true);
    return ow_concat(g, columns, TALLY_COLUMNS, 1);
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

ow_status ow_add_tallies(ow_trainer *trainer, ow_split_batch *split, ow_error *err) {
    size_t index = split->work.compiled.executable->graph.outputs.count - 1;
    const ow_view *result = ow_run_result(&split->work.run, index);
    size_t count = (size_t)ow_view_elements(result);
    float *part = OW_NEW(&trainer->batch_memory, float, count);
    if (!split->tallies) {
        split->tallies = OW_NEW(&trainer->call_memory, double, count);
        split->classes = result->shape[0];
    }
    if (!part || !split->tallies)
        return ow_out_of_memory(err);
    OW_CHECK(ow_run_fetch(&split->work.run, index, part, err));
    for (size_t i = 0; i < count && result->shape[0] == split->classes; i++)
        split->tallies[i] += part[i];
    return OW_OK;
}

ow_status ow_join_tallies(ow_trainer *trainer, ow_group *group, int knower, ow_split_batch *split,
                          ow_error *err) {
    int64_t own = split->classes; // A rank without the loss has not learnt them.
    OW_CHECK(ow_group_broadcast(group, &split->classes, sizeof split->classes, knower, err));
    size_t count = (size_t)split->classes * TALLY_COLUMNS;
    if (count > 0 && own != split->classes &&
        !(split->tallies = OW_NEW(&trainer->call_memory, double, count)))
        return ow_group_give_up(group, ow_out_of_memory(err), err);
    return count > 0 ? ow_group_sum(group, split->tallies, count, err) : OW_OK;
}

// A class's F1 is 2 TP / (2 TP + FP + FN), and that denominator is its mentions.
double ow_f1_score(const ow_split_batch *split) {
    if (!split->tallies || split->report[OW_REPORT_LABELS] == 0)
        return NAN;
    double sum = 0;
    int64_t mentioned = 0;
    int64_t first = split->classes == 2 ? 1 : 0; // Of two classes, only the positive one counts.
    for (int64_t c = first; c < split->classes; c++) {
        const double *row = split->tallies + c * TALLY_COLUMNS;
        if (row[MENTIONS] > 0) {
            sum += 2 * row[HITS] / row[MENTIONS];
            mentioned++;
        }
    }
    return sum / (double)ow_max_i64(mentioned, 1);
}
