// Prints dimensions as arithmetic on the shapes of the inputs. Each is a vector of one element.
#include "core/onnx/print/composer.h"

static ow_name print_dim(ow_composer *c, ow_dim size) {
    return ow_print_sizes(c, &size, 1);
}

static ow_name print_symbol(ow_composer *c, const ow_atom *symbol) {
    for (size_t i = 0; i < c->input_count; i++)
        for (int axis = 0; axis < ow_rank(c->inputs[i]); axis++)
            if (ow_dim_as_symbol(ow_size(c->inputs[i], axis)) == symbol) {
                ow_name size = OW_NODE(c, "Shape", c->input_names[i]);
                ow_put_int(c, "start", axis);
                ow_put_int(c, "end", axis + 1);
                return size;
            }
    ow_reject(c->g, OW_UNSUPPORTED, "the size '%s' does not follow from the shapes of the inputs",
              symbol->name);
    return "";
}

static bool is_at_least(ow_dim size, int64_t least) {
    return ow_dim_prove_at_most(ow_dim_of(least), size) == OW_YES;
}

// Div rounds towards zero, and fails on a divisor of zero. Mod has the divisor's sign.
static ow_name print_floor_div(ow_composer *c, const ow_atom *atom, ow_name a, ow_name b) {
    if (!is_at_least(atom->right, 1)) {
        ow_name zero = print_dim(c, ow_dim_of(0)), one = print_dim(c, ow_dim_of(1));
        ow_name is_zero = OW_NODE(c, "Equal", b, zero);
        a = OW_NODE(c, "Where", is_zero, zero, a);
        b = OW_NODE(c, "Where", is_zero, one, b);
    }
    if (!is_at_least(atom->left, 0) || !is_at_least(atom->right, 0))
        a = OW_NODE(c, "Sub", a, OW_NODE(c, "Mod", a, b));
    return OW_NODE(c, "Div", a, b);
}

static ow_name print_compound(ow_composer *c, const ow_atom *atom) {
    ow_name a = print_dim(c, atom->left), b = print_dim(c, atom->right);
    if (atom->kind == OW_FLOOR_DIV)
        return print_floor_div(c, atom, a, b);
    return OW_NODE(c, atom->kind == OW_MINIMUM ? "Min" : "Max", a, b);
}

static ow_name print_atom(ow_composer *c, const ow_atom *atom) {
    ow_name name = ow_table_get(&c->sizes, &atom->id, sizeof atom->id);
    if (name)
        return name;
    name = atom->kind == OW_SYMBOL ? ow_name_and_seal(c, print_symbol(c, atom), atom->name)
                                   : print_compound(c, atom);
    return ow_remember(c, &c->sizes, &atom->id, sizeof atom->id, name);
}

// `so_far` may be NULL.
static ow_name combine(ow_composer *c, const char *op_type, ow_name so_far, ow_name next) {
    return so_far ? OW_NODE(c, op_type, so_far, next) : next;
}

static ow_name print_polynomial(ow_composer *c, ow_dim size) {
    if (size.constant != 0) {
        ow_name rest = print_dim(c, (ow_dim){0, size.variable});
        return OW_NODE(c, "Add", rest, print_dim(c, ow_dim_of(size.constant)));
    }
    ow_name sum = NULL;
    for (int t = 0; t < size.variable->term_count; t++) {
        const ow_term *term = &size.variable->terms[t];
        ow_name product =
            term->coefficient == 1 ? NULL : print_dim(c, ow_dim_of(term->coefficient));
        for (int i = 0; i < OW_MAX_DEGREE && term->atoms[i]; i++)
            product = combine(c, "Mul", product, print_atom(c, term->atoms[i]));
        sum = combine(c, "Add", sum, product);
    }
    return sum;
}

static ow_name print_vector(ow_composer *c, const ow_dim *sizes, int count) {
    int64_t *numbers = OW_SCRATCH(c->g, int64_t, (size_t)count);
    ow_name *parts = OW_SCRATCH(c->g, ow_name, (size_t)count);
    if (ow_failed(c->g))
        return "";
    bool is_constant = true;
    for (int i = 0; i < count; i++) {
        numbers[i] = sizes[i].constant;
        is_constant &= ow_dim_is_constant(sizes[i]);
    }
    if (is_constant)
        return ow_print_integers(c, numbers, count);
    if (count == 1)
        return print_polynomial(c, sizes[0]);
    for (int i = 0; i < count; i++)
        parts[i] = print_dim(c, sizes[i]);
    ow_name vector = ow_add_node(c, "Concat", parts, (size_t)count);
    ow_put_int(c, "axis", 0);
    return vector;
}

ow_name ow_print_sizes(ow_composer *c, const ow_dim *sizes, int count) {
    size_t bytes = (size_t)count * sizeof *sizes;
    ow_name known = ow_table_get(&c->sizes, sizes, bytes);
    return known ? known : ow_remember(c, &c->sizes, sizes, bytes, print_vector(c, sizes, count));
}

ow_name ow_print_size(ow_composer *c, ow_dim size) {
    if (ow_dim_is_constant(size)) {
        ow_view scalar = ow_dense_view(&size.constant, OW_I64, 0, NULL);
        return ow_print_constant(c, &scalar);
    }
    return OW_NODE(c, "Squeeze", print_dim(c, size));
}
