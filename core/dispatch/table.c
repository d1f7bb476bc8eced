#include "dispatch/table.h"

#include "base/hash.h"
#include "base/log.h"

#include <stdio.h>
#include <string.h>

/* Each family is ty_FAMILY_operators in FAMILY.c. Overloads are tried in this order. */
// clang-format off
#define FAMILIES(X) \
    X(arithmetic) \
    X(functions) \
    X(special) \
    X(logic) \
    X(activations) \
    X(factories) \
    X(copies) \
    X(views) \
    X(joins) \
    X(stacking) \
    X(sums) \
    X(matmul) \
    X(grouped_matmul) \
    X(quantized) \
    X(convolution) \
    X(pooling) \
    X(patches) \
    X(interpolation) \
    X(warping) \
    X(products) \
    X(distances) \
    X(einsum) \
    X(cholesky) \
    X(lu) \
    X(determinants) \
    X(qr) \
    X(spectral) \
    X(least_squares) \
    X(matrix_norms) \
    X(powers) \
    X(reductions) \
    X(statistics) \
    X(scans) \
    X(differences) \
    X(sorting) \
    X(quantiles) \
    X(distinct) \
    X(histograms) \
    X(closeness) \
    X(gather) \
    X(selection) \
    X(scatter_reduce) \
    X(embedding_bag) \
    X(positions) \
    X(subscripts) \
    X(rearrange) \
    X(diagonals) \
    X(padding) \
    X(ranges) \
    X(random) \
    X(distributions) \
    X(attention) \
    X(recurrent) \
    X(gates) \
    X(dropout) \
    X(norms) \
    X(batch_norm) \
    X(group_norm) \
    X(losses) \
    X(classification) \
    X(linear_loss) \
    X(margin_losses) \
    X(ctc) \
    X(updates) \
    X(complex) \
    X(fft) \
    X(stft) \
    X(windows) \
    /* one family a line */
// clang-format on

#define DECLARE(family) extern const ty_operator ty_##family##_operators[];
#define LIST(family) {#family, ty_##family##_operators},
FAMILIES(DECLARE)
static const struct {
    const char *name;
    const ty_operator *rows;
} families[] = {FAMILIES(LIST)};

static ty_entry entries[1024];
static int entry_count;
static ty_entry *by_name[4 * TY_COUNT(entries)];

static ty_entry **place_of(const char *name)
{
    size_t at = ty_hash(name, strlen(name), 0) % TY_COUNT(by_name);
    while (by_name[at] && strcmp(by_name[at]->name, name) != 0)
        at = (at + 1) % TY_COUNT(by_name);
    return &by_name[at];
}

static void add_entry(const char *family, const ty_operator *row, bool in_place)
{
    char *name = NULL;
    if (entry_count == TY_COUNT(entries) || asprintf(&name, "%s%s", row->name, in_place ? "_" : "") < 0) {
        ty_log(TY_LOG_ERROR, "no room for the operator %s", row->name);
        return;
    }
    ty_entry *entry = &entries[entry_count];
    *entry = (ty_entry){.row = row, .family = family, .name = name, .in_place = in_place};
    if (ty_parse_signature(entry)) {
        ty_log(TY_LOG_ERROR, "the operator %s is left out: %s", name, ty_error_message());
        ty_clear_failure();
        return;
    }
    entry_count++;
    ty_entry **place = place_of(name);
    while (*place)
        place = &(*place)->overload;
    *place = entry;
}

static void attach_complex_form(const ty_complex_form *form)
{
    char name[64];
    int length = 0;
    for (const char *at = form->names; sscanf(at, "%62s%n", name, &length) == 1; at += length) {
        if (!*place_of(name))
            ty_log(TY_LOG_ERROR, "there is no operator %s to take complex numbers", name);
        for (ty_entry *entry = *place_of(name); entry; entry = entry->overload)
            entry->complex_form = entry->row->flags & TY_TAKES_COMPLEX ? NULL : form;
        memcpy(name + strlen(name), "_", 2);
        for (ty_entry *entry = *place_of(name); entry; entry = entry->overload)
            entry->complex_form = form;
    }
}

static void build_table(void)
{
    ty_status pending = ty_failure();
    ty_clear_failure();
    for (int i = 0; i < TY_COUNT(families); i++)
        for (const ty_operator *row = families[i].rows; row->name; row++) {
            add_entry(families[i].name, row, false);
            bool is_in_ty = !(row->flags & (TY_FUNCTIONAL | TY_INTERNAL)) && !strchr(row->name, '.');
            if (row->flags & TY_IN_PLACE_TOO || (row->value && is_in_ty))
                add_entry(families[i].name, row, true);
        }
    for (const ty_complex_form *form = ty_complex_forms; form->names; form++)
        attach_complex_form(form);
    ty_this_thread()->status = pending;
}

ty_entry *ty_entries(int *count)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, build_table);
    *count = entry_count;
    return entries;
}

ty_entry *ty_find_entry(const char *name)
{
    int count = 0;
    ty_entries(&count);
    return *place_of(name);
}
