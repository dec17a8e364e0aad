// The tables of --profile: where the mean step's time goes, by layer and by kind of kernel.
#include "cli/profile.h"

#include <stdlib.h>
#include <string.h>

enum { MOST_LINES = 30, PHASES = 3 };

static const char *const phases[PHASES] = {"forward", "backward", "optimizer"};

// A sum of rows.
typedef struct line {
    char name[256];
    double by_phase[PHASES], seconds, calls;
    double flops, product_seconds; // Of the matrix products,
    double bytes;                  // and of the other kernels.
} line;

typedef struct table {
    const ow_cli_profile_row *rows;
    size_t row_count;
    line *lines; // With room for one a row.
    size_t count;
} table;

typedef enum grouping { BY_LAYER, BY_LAYER_PATTERN, BY_KERNEL } grouping;

// "h.11.fc1" becomes "h.*.fc1", and "node_linear_7" becomes "node_linear_*".
static void hide_numbers(char *name) {
    char *to = name;
    for (const char *from = name; *from;) {
        size_t digits = strspn(from, "0123456789");
        if (digits > 0 && (to == name || strchr("._", to[-1])) && strchr("._", from[digits])) {
            *to++ = '*';
            from += digits;
        } else {
            *to++ = *from++;
        }
    }
    *to = '\0';
}

static line line_of(const ow_cli_profile_row *named, grouping by) {
    const ow_profile_row *row = &named->sums;
    line l = {.seconds = row->seconds, .calls = (double)row->calls, .flops = row->flops};
    ow_cli_append(l.name, sizeof l.name, "%s", by == BY_KERNEL ? named->kernel : named->layer);
    if (by == BY_LAYER_PATTERN)
        hide_numbers(l.name);
    for (int i = 0; i < PHASES; i++)
        l.by_phase[i] = strcmp(named->phase, phases[i]) == 0 ? row->seconds : 0;
    l.product_seconds = row->flops > 0 ? row->seconds : 0;
    l.bytes = row->flops > 0 ? 0 : row->bytes;
    return l;
}

static void add(line *sum, const line *l) {
    for (int i = 0; i < PHASES; i++)
        sum->by_phase[i] += l->by_phase[i];
    sum->seconds += l->seconds;
    sum->calls += l->calls;
    sum->flops += l->flops;
    sum->product_seconds += l->product_seconds;
    sum->bytes += l->bytes;
}

static int by_name(const void *a, const void *b) {
    return strcmp(((const line *)a)->name, ((const line *)b)->name);
}

static int slowest_first(const void *a, const void *b) {
    double x = ((const line *)a)->seconds, y = ((const line *)b)->seconds;
    return (x < y) - (x > y);
}

static void fill(table *t, grouping by) {
    size_t rows = 0;
    for (size_t i = 1; i < t->row_count; i++)
        if (t->rows[i].sums.calls > 0)
            t->lines[rows++] = line_of(&t->rows[i], by);
    qsort(t->lines, rows, sizeof(line), by_name);
    t->count = 0;
    for (size_t i = 0; i < rows; i++) {
        if (t->count > 0 && by_name(&t->lines[t->count - 1], &t->lines[i]) == 0)
            add(&t->lines[t->count - 1], &t->lines[i]);
        else
            t->lines[t->count++] = t->lines[i];
    }
    qsort(t->lines, t->count, sizeof(line), slowest_first);
}

static line sum_from(const table *t, size_t first) {
    line sum = {0};
    for (size_t i = first; i < t->count; i++)
        add(&sum, &t->lines[i]);
    return sum;
}

// Blank where there is nothing to tell.
static ow_cli_text cell(double amount, double per, int decimals) {
    ow_cli_text text = {""};
    if (amount > 0 && per > 0)
        snprintf(text.chars, sizeof text.chars, "%.*f", decimals, amount / per);
    return text;
}

static void print_line(const line *l, const char *name, const ow_profile_row *steps) {
    double count = (double)steps->calls, per_ms = count * 1e-3;
    ow_cli_say("%9.3f %5.1f%% %9s %9s %9s %6s %8s %7s  %s", l->seconds / per_ms,
               100 * l->seconds / steps->seconds, cell(l->by_phase[0], per_ms, 3).chars,
               cell(l->by_phase[1], per_ms, 3).chars, cell(l->by_phase[2], per_ms, 3).chars,
               cell(l->calls, count, 0).chars, cell(l->flops, 1e9 * l->product_seconds, 1).chars,
               cell(l->bytes, 1e9 * (l->seconds - l->product_seconds), 1).chars, name);
}

static void print_table(const table *t, const char *title, const ow_profile_row *steps) {
    ow_cli_say("%s", "");
    ow_cli_say("%9s %6s %9s %9s %9s %6s %8s %7s  %s", "ms", "share", phases[0], phases[1],
               phases[2], "calls", "GFLOP/s", "GB/s", title);
    size_t shown = t->count > MOST_LINES ? MOST_LINES - 1 : t->count;
    for (size_t i = 0; i < shown; i++)
        print_line(&t->lines[i], t->lines[i].name, steps);
    if (shown < t->count) {
        line rest = sum_from(t, shown);
        ow_cli_append(rest.name, sizeof rest.name, "(%zu others)", t->count - shown);
        print_line(&rest, rest.name, steps);
    }
}

ow_status ow_cli_print_profile(const ow_cli_profile_row *rows, size_t count, const char *whose,
                               ow_error *err) {
    const ow_profile_row *steps = &rows[0].sums;
    table t = {rows, count, malloc(count * sizeof(line))};
    if (!t.lines)
        return ow_cli_fail(err, OW_OUT_OF_MEMORY, "out of memory");
    ow_cli_say("profile%s: the mean of %" PRId64 " step%s", whose, steps->calls,
               steps->calls == 1 ? "" : "s");
    fill(&t, BY_LAYER);
    if (t.count > MOST_LINES)
        fill(&t, BY_LAYER_PATTERN);
    print_table(&t, "layer", steps);
    fill(&t, BY_KERNEL);
    print_table(&t, "kernel", steps);

    line kernels = sum_from(&t, 0);
    ow_cli_say("%s", "");
    print_line(&kernels, "all kernels", steps);
    print_line(&(line){.seconds = steps->seconds - kernels.seconds}, "outside kernels", steps);
    print_line(&(line){.seconds = steps->seconds}, "step", steps);
    free(t.lines);
    return OW_OK;
}
