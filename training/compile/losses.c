// Finds a model's own loss, or attaches one to its first output.
#include "training/compile/forward.h"

static const int64_t ignored_label = -100;

static ow_value own_loss(ow_graph *g, const ow_model *model, const ow_value *outputs) {
    ow_value found = NULL;
    int scalars = 0;
    for (size_t i = 0; i < model->outputs.count; i++) {
        if (strcmp(model->outputs.items[i].name, "loss") == 0)
            return outputs[i];
        if (ow_rank(outputs[i]) == 0 && ow_is_float(ow_dtype_of(outputs[i]))) {
            found = outputs[i];
            scalars++;
        }
    }
    if (scalars == 1)
        return found;
    return ow_reject(g, OW_INVALID_MODEL,
                     "no output is named 'loss' and %s; name one so, or attach a loss (--loss)",
                     scalars ? "several are scalars" : "none is a scalar");
}

static void warn_if_squashed(ow_loss kind, ow_value output, const ow_logger *logger) {
    ow_value source = output;
    while (ow_op_is(ow_op_of(source), OW_VIEW) || ow_op_of(source) == OW_OP_Cast)
        source = ow_operand(source, 0);
    bool is_softmax = ow_op_of(source) == OW_OP_Softmax;
    if ((is_softmax || ow_op_of(source) == OW_OP_Sigmoid) && kind != OW_LOSS_MSE &&
        kind != OW_LOSS_L1)
        ow_log(
            logger, OW_LOG_WARNING,
            "the output %s is already a %s, but the attached loss expects logits and applies its "
            "own; export the model without that last layer",
            ow_value_text(output).chars, is_softmax ? "softmax" : "sigmoid");
}

// Without a batch, the labels get the shape that the loss would like.
static ow_value labels_for(ow_graph *g, const ow_setup *setup, ow_forward *forward, ow_type shape) {
    ow_value *labels = &forward->inputs[setup->labels];
    if (!*labels) {
        shape.dtype = setup->inputs.items[setup->labels].dtype;
        *labels = ow_input(g, OW_FROM_BATCH, (int)setup->labels, shape, false);
        (*labels)->name = "labels";
        forward->input_count++;
    }
    return *labels;
}

// Whether they have the same sizes in the same order, axes of size 1 apart.
static bool shapes_agree(const ow_type *a, const ow_type *b) {
    for (int i = 0, j = 0; i < a->rank || j < b->rank;) {
        if (i < a->rank && j < b->rank && ow_dim_equals(a->dims[i], b->dims[j]) != OW_NO)
            i++, j++;
        else if (i < a->rank && ow_dim_equals(a->dims[i], ow_dim_of(1)) == OW_YES)
            i++;
        else if (j < b->rank && ow_dim_equals(b->dims[j], ow_dim_of(1)) == OW_YES)
            j++;
        else
            return false;
    }
    return true;
}

static ow_value fitted(ow_graph *g, ow_value labels, ow_type shape, ow_value output) {
    shape.dtype = OW_NO_DTYPE;
    if (!shapes_agree(&labels->type, &shape))
        return ow_reject(
            g, OW_INVALID_DATA, "%s should have the shape %s, to go with the output %s",
            ow_value_text(labels).chars, ow_type_text(&shape).chars, ow_value_text(output).chars);
    return ow_reshape(g, labels, shape);
}

static ow_type without_axis(ow_graph *g, const ow_type *type, int axis) {
    ow_type shape = {0};
    ow_append_axes(g, &shape, type, 0, axis);
    ow_append_axes(g, &shape, type, axis + 1, type->rank);
    return shape;
}

// Text has its classes last, and images have theirs second; a dynamic axis never holds them. The
// labels' shape settles the rest if it can.
static ow_value class_loss(ow_graph *g, const ow_setup *setup, ow_forward *forward,
                           ow_value logits) {
    bool is_causal = setup->options.loss == OW_LOSS_CAUSAL_LM;
    int last = ow_rank(logits) - 1;
    if (last < 1 + is_causal)
        return ow_reject(g, OW_INVALID_MODEL, "the output %s has too few axes for this loss",
                         ow_value_text(logits).chars);
    bool has_length_last =
        !ow_dim_is_constant(ow_size(logits, -1)) && ow_dim_is_constant(ow_size(logits, 1));
    int axis = !is_causal && (last > 2 || has_length_last) ? 1 : last;
    ow_type shape = without_axis(g, &logits->type, axis);
    ow_value labels = labels_for(g, setup, forward, shape);
    ow_type other = without_axis(g, &logits->type, last + 1 - axis);
    if (!is_causal && !shapes_agree(&labels->type, &shape) && shapes_agree(&labels->type, &other)) {
        axis = last + 1 - axis;
        shape = other;
    }
    labels = fitted(g, labels, shape, logits);
    if (is_causal) {
        ow_dim one = ow_dim_of(1);
        labels = ow_slice(g, labels, -1, one, ow_dim_sub(ow_size(labels, -1), one), 1);
        labels =
            ow_pad(g, labels, -1, ow_dim_of(0), one, ow_like(g, labels, (double)ignored_label));
    }
    ow_row_losses rows = ow_label_losses(g, ow_move_axis(g, logits, axis, -1), OW_LOGITS, labels,
                                         &ignored_label, NULL);
    ow_value sum = ow_total(g, rows.losses);
    return ow_div(g, sum, ow_total(g, rows.weights));
}

static ow_value element_loss(ow_graph *g, const ow_setup *setup, ow_forward *forward,
                             ow_value output) {
    ow_value y = ow_cast(g, output, ow_wide_dtype(ow_dtype_of(output)));
    ow_value target = fitted(g, labels_for(g, setup, forward, y->type), y->type, output);
    target = ow_cast(g, target, ow_dtype_of(y));
    ow_value error = ow_sub(g, y, target), softplus = ow_softplus(g, y);
    ow_value losses = setup->options.loss == OW_LOSS_MSE ? ow_mul(g, error, error)
                      : setup->options.loss == OW_LOSS_L1
                          ? ow_abs(g, error)
                          : ow_sub(g, softplus, ow_mul(g, y, target));
    return ow_mean(g, losses, OW_ALL_AXES);
}

static ow_value attached_loss(ow_graph *g, const ow_setup *setup, ow_forward *forward,
                              const ow_logger *logger) {
    ow_loss kind = setup->options.loss;
    if (setup->model->outputs.count == 0 || !ow_is_float(ow_dtype_of(forward->model.outputs[0])))
        return ow_reject(g, OW_INVALID_MODEL, "an attached loss needs a first output of floats");
    ow_value output = forward->model.outputs[0];
    warn_if_squashed(kind, output, logger);
    bool has_classes = kind == OW_LOSS_CROSS_ENTROPY || kind == OW_LOSS_CAUSAL_LM;
    return (has_classes ? class_loss : element_loss)(g, setup, forward, output);
}

ow_value ow_build_loss(ow_graph *g, const ow_setup *setup, ow_forward *forward,
                       const ow_logger *logger) {
    if (ow_failed(g))
        return ow_stand_in(g);
    g->origin = "loss";
    ow_value loss = setup->options.loss == OW_LOSS_OF_MODEL
                        ? own_loss(g, setup->model, forward->model.outputs)
                        : attached_loss(g, setup, forward, logger);
    if (!ow_is_float(ow_dtype_of(loss)) || ow_dim_equals(ow_elements(loss), ow_dim_of(1)) == OW_NO)
        return ow_reject(g, OW_INVALID_MODEL, "the loss %s must be one float; export its mean",
                         ow_value_text(loss).chars);
    return ow_cast(g, ow_reshape(g, loss, OW_SCALAR_SHAPE), ow_wide_dtype(ow_dtype_of(loss)));
}
