#include "tests/support/model_random.h"

#include "core/base/text.h"
#include "tests/support/check.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>

enum { LONGEST_SIDE = 13 }; // Of an image.

typedef struct entry {
    const char *name, *text;
} entry;

static const entry rules[] = {
#include "tests/support/model_grammar.def"
};

typedef struct scale {
    const char *sizes, *head_sizes;
    int64_t least_length, most_length, most_layers, most_axes;
} scale;

// The second's sizes lie around the ends of vectors and tiles, and the third's span several.
static const scale tiny = {"1|2|3|4|5|7|8", "1|2|3|4", 1, 9, 8, 5},
                   odd = {"6|15|16|17|24|31|33|48", "3|8|16|17", 1, 37, 3, 4},
                   large = {"64|67|96|130", "16|17|33", 60, 100, 1, 3};

typedef struct family {
    const char *first, *layer, *cost; // Rules.
    const char *ranks;
    bool is_of_images; // With channels on axis 1, and sides that change from layer to layer.
} family;

static const family families[] = {
    {"#firstOfTokens", "#transformerLayer", "#tokenCost", "3"},
    {"#firstOfTokens", "#tokenLayer", "#tokenCost", "3"},
    {"#first", "#tensorLayer", "#tensorCost", "2|3|4|5"},
    {"#first", "#imageLayer", "#imageCost", "3|4|4|4|5", true},
};

typedef struct writer {
    ow_arena *arena;
    test_random *random;
    OW_LIST(entry) variables;
    OW_LIST(entry) weights; // With their shapes.
    int layer, rank;
    const char *axes[OW_MAX_RANK]; // The sizes of each layer's result, or NULL where they change.
} writer;

#define FORMAT(w, ...) ow_arena_format((w)->arena, __VA_ARGS__)

static int pick(writer *w, int64_t low, int64_t high) {
    return (int)random_integer(w->random, low, high);
}

static bool one_in(writer *w, int count) {
    return pick(w, 1, count) == 1;
}

// ---- The grammar

static void set(writer *w, const char *name, const char *text) {
    ck_assert(OW_PUSH(w->arena, &w->variables, (entry){name, text}));
}

static const char *find(const entry *entries, size_t count, const char *name) {
    while (count-- > 0)
        if (strcmp(entries[count].name, name) == 0)
            return entries[count].text;
    return NULL;
}

// The first '|' or closing bracket that is within no other bracket, or else the end.
static const char *end_of_alternative(const char *at) {
    for (int depth = 0; *at && (depth > 0 || !strchr("|)]", *at)); at++)
        depth += (*at == '(' || *at == '[') - (*at == ')' || *at == ']');
    return at;
}

static const char *multiplied(writer *w, const char *text) {
    for (const char *sign = NULL; (sign = strchr(text, '*'));) {
        const char *start = sign;
        while (start > text && isdigit((unsigned char)start[-1]))
            start--;
        char *end = NULL;
        long product = strtol(start, NULL, 10) * strtol(sign + 1, &end, 10);
        text = FORMAT(w, "%.*s%ld%s", (int)(start - text), text, product, end);
    }
    return text;
}

static const char *choose(writer *w, const char **at);

static const char *expand(writer *w, const char *alternatives) {
    return choose(w, &alternatives);
}

static const char *named(writer *w, const char **at, bool is_remembered) {
    const char *start = *at;
    while (isalpha((unsigned char)**at))
        ++*at;
    const char *name = FORMAT(w, "%.*s", (int)(*at - start), start);
    const char *text = find(w->variables.items, w->variables.count, name);
    text = text ? text : find(rules, OW_COUNT(rules), name);
    if (!text)
        ck_abort_msg("the grammar has no '%s'", name);
    text = expand(w, text);
    if (is_remembered)
        set(w, name, text);
    return text;
}

static const char *weight(writer *w, const char *shape) {
    for (size_t i = 0; i < w->weights.count; i++)
        if (strcmp(w->weights.items[i].text, shape) == 0 && one_in(w, 5))
            return w->weights.items[i].name;
    const char *name = FORMAT(w, "w%zu", w->weights.count);
    ck_assert(OW_PUSH(w->arena, &w->weights, (entry){name, shape}));
    return name;
}

// Reads one mark of the grammar, or the plain text up to the next.
static const char *piece(writer *w, const char **at) {
    const char *start = (*at)++;
    switch (*start) {
    case '@': return FORMAT(w, "_%d", w->layer);
    case '#':
    case '$': return named(w, at, *start == '$');
    case '?':
    case '%': {
        ++*at;
        const char *inside = choose(w, at);
        ++*at;
        return *start == '%' ? weight(w, inside) : inside;
    }
    default: *at += strcspn(*at, "@#$?%"); return FORMAT(w, "%.*s", (int)(*at - start), start);
    }
}

// Expands one of the alternatives, and moves to the end of the last.
static const char *choose(writer *w, const char **at) {
    const char *chosen = NULL, *text = "";
    for (int count = 1;; count++, ++*at) {
        const char *start = *at;
        *at = end_of_alternative(start);
        if (one_in(w, count))
            chosen = FORMAT(w, "%.*s", (int)(*at - start), start);
        if (**at != '|')
            break;
    }
    while (*chosen)
        text = FORMAT(w, "%s%s", text, piece(w, &chosen));
    return multiplied(w, text);
}

// ---- What depends on the rank

static const char *joined(writer *w, const char *list, const char *item) {
    return FORMAT(w, "%s%s%s", list, *list ? "," : "", item);
}

static const char *listed(writer *w, const int *numbers, int count) {
    const char *list = "";
    for (int i = 0; i < count; i++)
        list = joined(w, list, FORMAT(w, "%d", numbers[i]));
    return list;
}

// Work along the examples is rare, since it leaves micro-batches nothing to be compared with.
static void draw_axes(writer *w) {
    int first = !one_in(w, 6), axis = pick(w, first, w->rank - 1), axes[OW_MAX_RANK], count = 0;
    for (int i = first; i < w->rank; i++)
        if (i == axis || one_in(w, 2))
            axes[count++] = i;
    set(w, "axis", listed(w, &axis, 1));
    set(w, "laterAxis", FORMAT(w, "%d", pick(w, 1, w->rank - 1)));
    set(w, "axes", listed(w, axes, count));
}

static void draw_order(writer *w, int first_moved, const char *name, const char *inverse_name) {
    int order[OW_MAX_RANK] = {0}, inverse[OW_MAX_RANK];
    for (int i = 0; i < w->rank; i++) {
        int other = i < first_moved ? i : pick(w, first_moved, i);
        order[i] = order[other];
        order[other] = i;
    }
    for (int i = 0; i < w->rank; i++)
        inverse[order[i]] = i;
    set(w, name, listed(w, order, w->rank));
    if (inverse_name)
        set(w, inverse_name, listed(w, inverse, w->rank));
}

// Shapes that broadcast to the layer's: one for a weight, and one for an input.
static void draw_broadcasts(writer *w) {
    const char *of_weight = "", *of_input = w->axes[0];
    for (int i = 1, first = pick(w, 0, w->rank); i < w->rank; i++) {
        const char *size = w->axes[i] ? w->axes[i] : "1";
        if (i >= first)
            of_weight = joined(w, of_weight, isdigit(*size) && !one_in(w, 3) ? size : "1");
        of_input = joined(w, of_input, one_in(w, 2) ? size : "1");
    }
    set(w, "broadcast", of_weight);
    set(w, "flags", of_input);
}

// With enough padding for an image of any size.
static void draw_window(writer *w, const char *name, int most_dilation) {
    int taps[OW_MAX_RANK], strides[OW_MAX_RANK], dilations[OW_MAX_RANK], pads[2 * OW_MAX_RANK];
    int axes = w->rank - 2;
    for (int i = 0; i < axes; i++) {
        taps[i] = pick(w, 1, 6 - axes);
        strides[i] = pick(w, 1, pick(w, 1, 3));
        dilations[i] = pick(w, 1, most_dilation);
        int reach = (taps[i] - 1) * dilations[i];
        pads[i] = pick(w, 0, reach);
        pads[axes + i] = reach - pads[i];
    }
    set(w, "taps", listed(w, taps, axes));
    set(w, name,
        FORMAT(w, "kernel_shape=[%s] strides=[%s] dilations=[%s] pads=[%s]", listed(w, taps, axes),
               listed(w, strides, axes), listed(w, dilations, axes), listed(w, pads, 2 * axes)));
}

static void draw_windows(writer *w) {
    static const int ones[] = {1, 1, 1, 1, 1, 1}, threes[] = {3, 3, 3};
    set(w, "unit", listed(w, ones, w->rank - 2));
    set(w, "three", listed(w, threes, w->rank - 2));
    set(w, "padded", listed(w, ones, 2 * (w->rank - 2)));
    draw_window(w, "pool", 1);
    draw_window(w, "window", 2);
}

// ---- Models

static void draw_shape(writer *w, const family *kind, const scale *sizes) {
    const char *shape = "";
    w->rank = (int)ow_min_i64(strtol(expand(w, kind->ranks), NULL, 10), sizes->most_axes);
    int width_axis = kind->is_of_images ? 1 : w->rank - 1;
    int length_axis =
        kind->is_of_images ? pick(w, 2, w->rank - 1) : pick(w, 1, ow_max_i64(w->rank - 2, 1));
    const char *others = kind->is_of_images && w->rank == 4 ? "1|4|7|8|11" : "1|2|3";
    for (int i = 0; i < w->rank; i++) {
        const char *size = expand(w, i == 0             ? "$B"
                                     : i == width_axis  ? "$C"
                                     : i == length_axis ? "$S"
                                                        : others);
        w->axes[i] = kind->is_of_images && i > 1 ? NULL : size;
        if (i == w->rank - 1)
            set(w, "rows", shape);
        shape = joined(w, shape, size);
    }
    set(w, "shape", shape);
}

// A fixed size lets the compiler conclude more, and may equal another by chance.
static void draw_batches(writer *w, const scale *sizes, bool is_image, random_model *model) {
    bool fixes_length = one_in(w, 6);
    model->fixes_examples = one_in(w, 6);
    for (int i = 0; i < RANDOM_BATCHES; i++) {
        int64_t examples = pick(w, 1, 4), length = pick(w, sizes->least_length, sizes->most_length);
        length = is_image && length > LONGEST_SIDE ? length % LONGEST_SIDE + 1 : length;
        model->batches[i].examples =
            i && model->fixes_examples ? model->batches->examples : examples;
        model->batches[i].length = i && fixes_length ? model->batches->length : length;
    }
    set(w, "B", model->fixes_examples ? FORMAT(w, "%" PRId64, model->batches->examples) : "B");
    set(w, "S", fixes_length ? FORMAT(w, "%" PRId64, model->batches->length) : "S");
}

static const char *write_layer(writer *w, const family *kind, const char *rule) {
    size_t of_model = w->variables.count;
    const char *latest = FORMAT(w, "v_%d", w->layer - 1);
    set(w, "X", latest);
    set(w, "Y", // An earlier image may have another size.
        kind->is_of_images ? FORMAT(w, "Sin(%s)", latest)
                           : FORMAT(w, "v_%d", pick(w, 0, ow_max_i64(w->layer - 1, 0))));
    draw_axes(w);
    draw_order(w, 0, "order", "inverse");
    draw_order(w, 1, "within", NULL);
    draw_broadcasts(w);
    if (kind->is_of_images)
        draw_windows(w);
    const char *text = expand(w, rule);
    w->variables.count = of_model;
    w->layer++;
    return text;
}

// In a range that keeps the results of products and convolutions near 1.
static const char *declaration(writer *w, const entry *weight) {
    double elements = 1, longer = 1;
    int rank = 0;
    for (char *at = (char *)weight->text; *at; at += *at == ',', rank++) {
        double size = strtod(at, &at);
        elements *= size;
        longer = rank < 2 ? fmax(longer, size) : longer;
    }
    double bound = fmin(1, sqrt(3 / (rank < 2 ? 1 : rank == 2 ? longer : elements / longer)));
    return FORMAT(w, "weight %s: T[%s] %.2f to %.2f;", weight->name, weight->text, -bound, bound);
}

random_model random_model_draw(ow_arena *arena, test_random *random) {
    writer *w = &(writer){arena, random};
    random_model model = {0};
    const family *kind = &RANDOM_ITEM(random, families);
    const scale *sizes = !one_in(w, 4)                          ? &tiny
                         : kind->is_of_images || !one_in(w, 10) ? &odd
                                                                : &large;
    set(w, "size", sizes->sizes);
    set(w, "head", sizes->head_sizes);
    set(w, "C", expand(w, "#size"));
    set(w, "V", expand(w, "#size|#size*3"));
    draw_batches(w, sizes, kind->is_of_images, &model);
    draw_shape(w, kind, sizes);

    const char *text = write_layer(w, kind, kind->first), *weights = "";
    for (int layers = pick(w, 1, sizes->most_layers); layers > 0; layers--)
        text = FORMAT(w, "%s\n%s", text, write_layer(w, kind, kind->layer));
    model.inner = FORMAT(w, "v_%d", pick(w, 0, w->layer - 1));
    const char *ending = FORMAT(w, "h = Identity($X); %s total = #total;", kind->cost);
    text = FORMAT(w, "%s\n%s loss = Identity(total)", text, write_layer(w, kind, ending));
    for (size_t i = 0; i < w->weights.count; i++)
        weights = FORMAT(w, "%s %s", weights, declaration(w, &w->weights.items[i]));
    model.text = FORMAT(w, "opset 23;%s\n%s", weights, text);
    return model;
}
