#include "core/graph/dim.h"

#include "core/base/numbers.h"
#include "core/base/view.h"

#include <math.h>

enum { MAX_WEIGHT = 2000 }; // Far above any export's, and it bounds the time to bind a batch.

// A polynomial being worked on, with its constant among the terms, greatest term first.
typedef struct sum {
    ow_dims *owner;
    int count;
    bool overflowed;
    ow_term terms[OW_MAX_TERMS];
} sum;

// Sizes wrap as ONNX's int64 does. Whatever is then absurd is refused where it becomes a shape.
static int64_t wrapping_add(int64_t a, int64_t b) {
    return (int64_t)((uint64_t)a + (uint64_t)b);
}

static int64_t wrapping_mul(int64_t a, int64_t b) {
    return (int64_t)((uint64_t)a * (uint64_t)b);
}

static int64_t floor_quotient(int64_t a, int64_t b) {
    if (b == 0 || b == -1)
        return wrapping_mul(a, b);
    return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

static ow_dim fail(ow_dims *dims, ow_status status) {
    if (dims->error->status == OW_OK)
        ow_set_error(dims->error, status,
                     status == OW_OUT_OF_MEMORY ? "out of memory"
                                                : "the arithmetic on shapes is too involved");
    return ow_dim_of(1);
}

static ow_dims *owner_of(ow_dim a, ow_dim b) {
    return a.variable ? a.variable->owner : b.variable->owner;
}

// ---- Terms

static int degree(const ow_term *term) {
    int count = 0;
    while (count < OW_MAX_DEGREE && term->atoms[count])
        count++;
    return count;
}

// By degree and then by atoms: an order that multiplication keeps, as long division needs.
static int compare_terms(const ow_term *a, const ow_term *b) {
    int difference = degree(a) - degree(b);
    for (int i = 0; difference == 0 && i < degree(a); i++)
        difference = b->atoms[i]->id - a->atoms[i]->id;
    return difference;
}

static void add_term(sum *s, ow_term term) {
    int at = 0;
    while (at < s->count && compare_terms(&s->terms[at], &term) > 0)
        at++;
    if (at < s->count && compare_terms(&s->terms[at], &term) == 0) {
        term.coefficient = wrapping_add(term.coefficient, s->terms[at].coefficient);
        memmove(&s->terms[at], &s->terms[at + 1], (size_t)(--s->count - at) * sizeof term);
    }
    s->overflowed |= s->count == OW_MAX_TERMS;
    if (term.coefficient == 0 || s->overflowed)
        return;
    memmove(&s->terms[at + 1], &s->terms[at], (size_t)(s->count++ - at) * sizeof term);
    s->terms[at] = term;
}

static void add_product(sum *s, const ow_term *a, const ow_term *b) {
    int left = degree(a), right = degree(b);
    s->overflowed |= left + right > OW_MAX_DEGREE;
    if (s->overflowed)
        return;
    ow_term product = {wrapping_mul(a->coefficient, b->coefficient)};
    for (int i = 0, j = 0; i + j < left + right;) {
        const ow_atom **next = &product.atoms[i + j];
        bool from_a = j == right || (i < left && a->atoms[i]->id <= b->atoms[j]->id);
        *next = from_a ? a->atoms[i++] : b->atoms[j++];
    }
    add_term(s, product);
}

// s += factor * d
static void add_multiple(sum *s, const ow_term *factor, ow_dim d) {
    for (int i = 0; d.variable && i < d.variable->term_count; i++)
        add_product(s, factor, &d.variable->terms[i]);
    add_product(s, factor, &(ow_term){d.constant});
}

static bool divide_terms(const ow_term *a, const ow_term *b, ow_term *quotient) {
    *quotient = (ow_term){floor_quotient(a->coefficient, b->coefficient)};
    int matched = 0, kept = 0, wanted = degree(b);
    for (int i = 0; i < degree(a); i++)
        if (matched < wanted && a->atoms[i] == b->atoms[matched])
            matched++;
        else
            quotient->atoms[kept++] = a->atoms[i];
    return matched == wanted &&
           wrapping_mul(quotient->coefficient, b->coefficient) == a->coefficient;
}

static ow_dim intern(const sum *s) {
    if (s->overflowed)
        return fail(s->owner, OW_UNSUPPORTED);
    bool has_constant = s->count > 0 && !s->terms[s->count - 1].atoms[0];
    int count = s->count - has_constant;
    ow_dim d = ow_dim_of(has_constant ? s->terms[count].coefficient : 0);
    if (count == 0)
        return d;
    ow_dims *dims = s->owner;
    size_t bytes = (size_t)count * sizeof(ow_term);
    d.variable = ow_table_get(&dims->polynomials, s->terms, bytes);
    if (d.variable)
        return d;
    ow_polynomial *fresh = ow_arena_allocate(dims->arena, 1, sizeof *fresh + bytes);
    if (!fresh)
        return fail(dims, OW_OUT_OF_MEMORY);
    *fresh = (ow_polynomial){dims, count};
    memcpy(fresh->terms, s->terms, bytes);
    d.variable = fresh;
    bool kept = ow_table_put(&dims->polynomials, dims->arena, fresh->terms, bytes, fresh);
    return kept ? d : fail(dims, OW_OUT_OF_MEMORY);
}

// ---- Bounds

typedef struct range {
    double least, most;
} range;

static range range_of(ow_dim d) {
    range total = {(double)d.constant, (double)d.constant};
    for (int i = 0; d.variable && i < d.variable->term_count; i++) {
        const ow_term *term = &d.variable->terms[i];
        range r = {(double)term->coefficient, (double)term->coefficient};
        for (int j = 0; j < degree(term); j++) {
            const ow_atom *atom = term->atoms[j];
            double a = r.least * atom->least, b = r.least * atom->most;
            double c = r.most * atom->least, e = r.most * atom->most;
            r = (range){fmin(fmin(a, b), fmin(c, e)), fmax(fmax(a, b), fmax(c, e))};
        }
        total = (range){total.least + r.least, total.most + r.most};
    }
    return total;
}

static range range_of_atom(ow_atom_kind kind, range a, range b) {
    if (kind == OW_MINIMUM)
        return (range){fmin(a.least, b.least), fmin(a.most, b.most)};
    if (kind == OW_MAXIMUM)
        return (range){fmax(a.least, b.least), fmax(a.most, b.most)};
    if (b.least >= 1)
        return (range){floor(fmin(a.least / b.least, a.least / b.most)),
                       floor(fmax(a.most / b.least, a.most / b.most))};
    return (range){a.least >= 0 && b.least >= 0 ? 0 : -0x1p63, 0x1p63};
}

// ---- Atoms

static int weight_of(ow_dim d) {
    int weight = 0;
    for (int i = 0; d.variable && i < d.variable->term_count; i++)
        for (int j = 0; j < degree(&d.variable->terms[i]); j++)
            weight += d.variable->terms[i].atoms[j]->weight;
    return weight;
}

ow_dim ow_dim_of_atom(ow_dims *dims, const ow_atom *atom) {
    return intern(&(sum){.owner = dims, .count = 1, .terms = {{1, {atom}}}});
}

static const ow_atom *lone_atom(ow_dim d) {
    if (!d.variable || d.constant != 0 || d.variable->term_count != 1)
        return NULL;
    const ow_term *term = d.variable->terms;
    return term->coefficient == 1 && degree(term) == 1 ? term->atoms[0] : NULL;
}

static ow_dim compound(ow_atom_kind kind, ow_dim left, ow_dim right) {
    ow_dims *dims = owner_of(left, right);
    const ow_dim key[] = {ow_dim_of(kind), left, right};
    const ow_atom *known = ow_table_get(&dims->atoms, key, sizeof key);
    if (known)
        return ow_dim_of_atom(dims, known);
    range r = range_of_atom(kind, range_of(left), range_of(right));
    ow_atom atom = {kind, dims->atom_count++, left, right, .least = r.least, .most = r.most};
    atom.weight = 1 + weight_of(left) + weight_of(right);
    if (atom.weight > MAX_WEIGHT)
        return fail(dims, OW_UNSUPPORTED);
    const void *kept_key = ow_arena_copy(dims->arena, key, sizeof key);
    known = ow_arena_copy(dims->arena, &atom, sizeof atom);
    if (!kept_key || !known ||
        !ow_table_put(&dims->atoms, dims->arena, kept_key, sizeof key, known))
        return fail(dims, OW_OUT_OF_MEMORY);
    return ow_dim_of_atom(dims, known);
}

ow_dim ow_dim_symbol(ow_dims *dims, const char *name, int64_t value) {
    ow_atom atom = {OW_SYMBOL,  dims->atom_count++,      .name = name, .value = value,
                    .least = 1, .most = OW_MAX_ELEMENTS, .weight = 1};
    ow_atom *kept = ow_arena_copy(dims->arena, &atom, sizeof atom);
    return kept && OW_PUSH(dims->arena, &dims->symbols, kept) ? ow_dim_of_atom(dims, kept)
                                                              : fail(dims, OW_OUT_OF_MEMORY);
}

ow_atom *ow_dim_as_symbol(ow_dim d) {
    const ow_atom *atom = lone_atom(d);
    return atom && atom->kind == OW_SYMBOL ? (ow_atom *)atom : NULL;
}

void ow_dim_selects(ow_dim symbol, ow_dim among) {
    ow_atom *atom = ow_dim_as_symbol(symbol);
    if (atom) {
        atom->least = 0;
        atom->left = among;
    }
}

bool ow_dim_mentions(ow_dim d, const ow_atom *symbol) {
    for (int i = 0; d.variable && i < d.variable->term_count; i++)
        for (int j = 0; j < degree(&d.variable->terms[i]); j++) {
            const ow_atom *atom = d.variable->terms[i].atoms[j];
            if (atom == symbol || ow_dim_mentions(atom->left, symbol) ||
                ow_dim_mentions(atom->right, symbol))
                return true;
        }
    return false;
}

// ---- Arithmetic

ow_dim ow_dim_add(ow_dim a, ow_dim b) {
    if (!a.variable || !b.variable)
        return (ow_dim){wrapping_add(a.constant, b.constant), a.variable ? a.variable : b.variable};
    sum s = {.owner = owner_of(a, b)};
    add_multiple(&s, &(ow_term){1}, a);
    add_multiple(&s, &(ow_term){1}, b);
    return intern(&s);
}

ow_dim ow_dim_sub(ow_dim a, ow_dim b) {
    if (a.variable == b.variable)
        return ow_dim_of(wrapping_add(a.constant, wrapping_mul(b.constant, -1)));
    return ow_dim_add(a, ow_dim_mul(b, ow_dim_of(-1)));
}

ow_dim ow_dim_mul(ow_dim a, ow_dim b) {
    if (!a.variable && !b.variable)
        return ow_dim_of(wrapping_mul(a.constant, b.constant));
    if (ow_dim_is(a, 1) || ow_dim_is(b, 1))
        return ow_dim_is(a, 1) ? b : a;
    sum s = {.owner = owner_of(a, b)};
    for (int i = 0; a.variable && i < a.variable->term_count; i++)
        add_multiple(&s, &a.variable->terms[i], b);
    add_multiple(&s, &(ow_term){a.constant}, b);
    return intern(&s);
}

// Long division, as far as it goes: a = quotient * b + rest.
static ow_dim divide(ow_dim a, ow_dim b, ow_dim *rest) {
    sum left = {.owner = owner_of(a, b)}, quotient = left;
    add_multiple(&left, &(ow_term){1}, a);
    const ow_term leading = b.variable ? b.variable->terms[0] : (ow_term){b.constant};
    for (int at = 0; at < left.count && !left.overflowed && !quotient.overflowed;) {
        ow_term part;
        if (!divide_terms(&left.terms[at], &leading, &part)) {
            at++;
            continue;
        }
        add_term(&quotient, part);
        part.coefficient = wrapping_mul(part.coefficient, -1);
        add_multiple(&left, &part, b);
    }
    *rest = intern(&left);
    return intern(&quotient);
}

bool ow_dim_divides(ow_dim a, ow_dim b, ow_dim *quotient) {
    if (!a.variable && !b.variable) {
        *quotient = ow_dim_of(floor_quotient(a.constant, b.constant));
        return b.constant != 0 && wrapping_mul(quotient->constant, b.constant) == a.constant;
    }
    ow_dim rest;
    *quotient = divide(a, b, &rest);
    return ow_dim_is(rest, 0);
}

ow_dim ow_dim_floor_div(ow_dim a, ow_dim b) {
    if (ow_dim_is(b, 0) || (!a.variable && !b.variable))
        return ow_dim_of(floor_quotient(a.constant, b.constant));
    ow_dim rest, whole = divide(a, b, &rest);
    if (ow_dim_is(rest, 0))
        return whole;
    if (b.variable)
        return compound(OW_FLOOR_DIV, a, b);
    return ow_dim_add(whole,
                      rest.variable ? compound(OW_FLOOR_DIV, rest, b) : ow_dim_floor_div(rest, b));
}

ow_dim ow_dim_ceil_div(ow_dim a, ow_dim b) {
    return ow_dim_add(ow_dim_floor_div(ow_dim_sub(a, ow_dim_of(1)), b), ow_dim_of(1));
}

// ---- Comparisons

// Whether `d` is the minimum or the maximum of `operand` and something else.
static bool chooses_from(ow_dim d, ow_atom_kind kind, ow_dim operand) {
    const ow_atom *atom = lone_atom(d);
    return atom && atom->kind == kind &&
           (ow_dim_same(atom->left, operand) || ow_dim_same(atom->right, operand) ||
            chooses_from(atom->left, kind, operand) || chooses_from(atom->right, kind, operand));
}

ow_answer ow_dim_prove_at_most(ow_dim a, ow_dim b) {
    if (a.variable == b.variable)
        return a.constant <= b.constant ? OW_YES : OW_NO;
    if (chooses_from(a, OW_MINIMUM, b) || chooses_from(b, OW_MAXIMUM, a))
        return OW_YES;
    // The constants stay out of the subtraction, as exports use the ends of int64 for "no limit".
    range gap = range_of(ow_dim_sub((ow_dim){0, b.variable}, (ow_dim){0, a.variable}));
    double needed = (double)a.constant - (double)b.constant;
    return gap.least >= needed ? OW_YES : gap.most < needed ? OW_NO : OW_UNKNOWN;
}

ow_answer ow_dim_at_most(ow_dim a, ow_dim b) {
    ow_answer proved = ow_dim_prove_at_most(a, b);
    if (proved != OW_UNKNOWN || !owner_of(a, b)->has_batch)
        return proved;
    ow_dims *dims = owner_of(a, b);
    bool holds = ow_dim_value(a) <= ow_dim_value(b);
    ow_dim guard = holds ? ow_dim_sub(b, a) : ow_dim_sub(ow_dim_sub(a, b), ow_dim_of(1));
    bool is_known = false;
    for (size_t i = 0; i < dims->guards.count; i++)
        is_known |= ow_dim_same(dims->guards.items[i], guard);
    if (!is_known && !OW_PUSH(dims->arena, &dims->guards, guard))
        fail(dims, OW_OUT_OF_MEMORY);
    return holds ? OW_YES : OW_NO;
}

ow_answer ow_dim_equals(ow_dim a, ow_dim b) {
    if (ow_dim_prove_at_most(b, a) == OW_NO)
        return OW_NO;
    ow_answer below = ow_dim_at_most(a, b);
    if (below == OW_NO)
        return OW_NO;
    ow_answer above = ow_dim_at_most(b, a);
    return above == OW_YES ? below : above;
}

static ow_dim choose(ow_atom_kind kind, ow_dim a, ow_dim b) {
    ow_answer in_order = ow_dim_prove_at_most(b, a) == OW_YES ? OW_NO : ow_dim_at_most(a, b);
    if (in_order == OW_UNKNOWN)
        return compound(kind, a, b);
    return (in_order == OW_YES) == (kind == OW_MINIMUM) ? a : b;
}

ow_dim ow_dim_min(ow_dim a, ow_dim b) {
    return choose(OW_MINIMUM, a, b);
}

ow_dim ow_dim_max(ow_dim a, ow_dim b) {
    return choose(OW_MAXIMUM, a, b);
}

// ---- Values

static int64_t atom_value(const ow_atom *atom) {
    if (atom->kind == OW_SYMBOL)
        return atom->value;
    int64_t a = ow_dim_value(atom->left), b = ow_dim_value(atom->right);
    return atom->kind == OW_FLOOR_DIV ? floor_quotient(a, b)
           : atom->kind == OW_MINIMUM ? ow_min_i64(a, b)
                                      : ow_max_i64(a, b);
}

int64_t ow_dim_value(ow_dim d) {
    int64_t total = d.constant;
    for (int i = 0; d.variable && i < d.variable->term_count; i++) {
        const ow_term *term = &d.variable->terms[i];
        int64_t product = term->coefficient;
        for (int j = 0; j < OW_MAX_DEGREE && term->atoms[j]; j++)
            product = wrapping_mul(product, atom_value(term->atoms[j]));
        total = wrapping_add(total, product);
    }
    return total;
}

bool ow_dims_guards_hold(const ow_dims *dims) {
    for (size_t i = 0; i < dims->guards.count; i++)
        if (ow_dim_value(dims->guards.items[i]) < 0)
            return false;
    return true;
}

static void append_atom(ow_text *text, const ow_atom *atom) {
    static const char *const names[] = {
        [OW_FLOOR_DIV] = "div", [OW_MINIMUM] = "min", [OW_MAXIMUM] = "max"};
    if (atom->kind == OW_SYMBOL)
        ow_text_append(text, "%s", atom->name);
    else
        ow_text_append(text, "%s(%s,%s)", names[atom->kind], ow_dim_text(atom->left).chars,
                       ow_dim_text(atom->right).chars);
}

ow_text ow_dim_text(ow_dim d) {
    ow_text text = {0};
    if (!d.variable || d.variable->owner->has_batch) {
        ow_text_append(&text, "%" PRId64, ow_dim_value(d));
        return text;
    }
    for (int i = 0; i < d.variable->term_count; i++) {
        const ow_term *term = &d.variable->terms[i];
        ow_text_append(&text, "%s", i > 0 && term->coefficient > 0 ? "+" : "");
        if (term->coefficient != 1)
            ow_text_append(&text, "%" PRId64 "*", term->coefficient);
        for (int j = 0; j < degree(term); j++) {
            ow_text_append(&text, "%s", j > 0 ? "*" : "");
            append_atom(&text, term->atoms[j]);
        }
    }
    if (d.constant != 0)
        ow_text_append(&text, "%+" PRId64, d.constant);
    return text;
}
