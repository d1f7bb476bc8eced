/* Einstein summation, as batched matmuls from left to right. */
#include "ops/geometry.h"

#include <inttypes.h>
#include <string.h>

/* Labels are 0 to 51 for letters, in alphabetical order with capitals first, then those that "..." covers,
 * aligned so that its last dimension is the last label. */
enum { LETTERS = 52, LABELS = LETTERS + TY_MAX_RANK, MOST_LOOSE_OPERANDS = 6 };
typedef uint64_t label_set;

typedef struct {
    ty_tensor *x;
    int rank, label[TY_MAX_RANK];
} term;

static label_set only(int label)
{
    return UINT64_C(1) << label;
}

static label_set labels_of(const term *t)
{
    label_set set = 0;
    for (int d = 0; d < t->rank; d++)
        set |= only(t->label[d]);
    return set;
}

static int find_label(const term *t, int label)
{
    for (int d = 0; d < t->rank; d++)
        if (t->label[d] == label)
            return d;
    return -1;
}

static void add_label(term *t, int label)
{
    if (t->rank == TY_MAX_RANK)
        ty_note_failure(TY_ERR_SHAPE, "a term or a partial result has more than %d dimensions", TY_MAX_RANK);
    else
        t->label[t->rank++] = label;
}

static void remove_label(term *t, int dim)
{
    t->rank--;
    memmove(t->label + dim, t->label + dim + 1, (size_t)(t->rank - dim) * sizeof *t->label);
}

static int letter_label(char c)
{
    return c >= 'A' && c <= 'Z' ? c - 'A' : c >= 'a' && c <= 'z' ? c - 'a' + 26 : -1;
}

/* ---- Reading the equation ---- */

static int letters_in(const char *text, size_t length)
{
    int count = 0;
    for (size_t i = 0; i < length; i++)
        count += letter_label(text[i]) >= 0;
    return count;
}

static ty_status read_term(const char *text, size_t length, int hidden, term *t)
{
    bool dots = false;
    for (size_t i = 0; i < length && !ty_failure(); i++)
        if (letter_label(text[i]) >= 0) {
            add_label(t, letter_label(text[i]));
        } else if (!dots && !strncmp(text + i, "...", 3)) {
            for (int label = LABELS - hidden; label < LABELS; label++)
                add_label(t, label);
            dots = true;
            i += 2;
        } else if (text[i] != ' ') {
            return ty_fail(TY_ERR_ARGUMENT, "\"%.*s\" must be letters with at most one \"...\"", (int)length,
                           text);
        }
    return ty_failure();
}

static ty_status read_inputs(const char **equation, term *terms, int count)
{
    for (int i = 0; i < count; i++) {
        const char *text = *equation;
        size_t length = strcspn(text, ",-");
        if ((text[length] == ',') != (i < count - 1))
            return ty_fail(TY_ERR_ARGUMENT, "the equation must have one term for each of the %d tensors",
                           count);
        TY_TRY(read_term(text, length, terms[i].x->rank - letters_in(text, length), &terms[i]));
        if (terms[i].rank != terms[i].x->rank)
            return ty_fail(TY_ERR_SHAPE, "\"%.*s\" does not name the dimensions of %s", (int)length, text,
                           ty_describe(terms[i].x).text);
        *equation += length + (i < count - 1);
    }
    return TY_OK;
}

/* `text` is what follows the inputs. Without an arrow, the result has "..." and the letters that occur once.
 */
static ty_status read_output(const char *text, const term *terms, int count, term *output)
{
    int uses[LABELS] = {0}, hidden = 0;
    for (int i = 0; i < count; i++)
        for (int d = 0; d < terms[i].rank; d++)
            hidden += uses[terms[i].label[d]]++ == 0 && terms[i].label[d] >= LETTERS;
    if (!*text) {
        TY_TRY(read_term("...", 3, hidden, output));
        for (int label = 0; label < LETTERS; label++)
            if (uses[label] == 1)
                add_label(output, label);
        return ty_failure();
    }
    if (text[1] != '>')
        return ty_fail(TY_ERR_ARGUMENT, "expected \"->\" at \"%.20s\"", text);
    TY_TRY(read_term(text + 2, strlen(text + 2), hidden, output));
    for (int d = 0; d < output->rank; d++)
        if (!uses[output->label[d]] || find_label(output, output->label[d]) != d)
            return ty_fail(TY_ERR_ARGUMENT,
                           "each letter of the result \"%s\" must occur once there, and in an input",
                           text + 2);
    return TY_OK;
}

static ty_status check_sizes(const term *terms, int count)
{
    const ty_tensor *widest[LABELS] = {0};
    int64_t size[LABELS] = {0};
    for (int i = 0; i < count; i++)
        for (int d = 0; d < terms[i].rank; d++) {
            const ty_tensor *x = terms[i].x;
            int label = terms[i].label[d];
            if (!widest[label] || size[label] == 1)
                widest[label] = x, size[label] = x->size[d];
            if ((x->size[d] != 1 && x->size[d] != size[label]) ||
                x->size[d] != x->size[find_label(&terms[i], label)])
                return ty_fail(TY_ERR_SHAPE, "dimension %d of %s does not match its namesake in %s",
                               d + ty_origin(), ty_describe(x).text, ty_describe(widest[label]).text);
        }
    return TY_OK;
}

/* ---- Contracting ---- */

static void take_diagonals(term *t)
{
    for (int d = 1; d < t->rank; d++) {
        int label = t->label[d], first = find_label(t, label);
        if (first == d)
            continue;
        t->x = TY_OP("diagonal", t->x, 0, first, d);
        remove_label(t, d);
        remove_label(t, first);
        add_label(t, label);
        d = 0;
    }
}

static void sum_away(term *t, label_set kept)
{
    int64_t dims[TY_MAX_RANK];
    int count = 0;
    for (int d = t->rank - 1; d >= 0; d--)
        if (!(kept & only(t->label[d]))) {
            dims[count++] = d;
            remove_label(t, d);
        }
    if (count)
        t->x = TY_OP("sum", t->x, ty_integers_value(dims, count));
}

/* Drops dimensions of size 1 that the other term has at another size. */
static void drop_broadcast(term *t, const term *other)
{
    for (int d = t->rank - 1; d >= 0 && !ty_failure(); d--) {
        int there = find_label(other, t->label[d]);
        if (there >= 0 && t->x->size[d] == 1 && other->x->size[there] != 1) {
            t->x = ty_drop_dims(t->x, 1U << d);
            remove_label(t, d);
        }
    }
}

static ty_tensor *in_order(const term *t, const term *order)
{
    int64_t dims[TY_MAX_RANK];
    for (int d = 0; d < order->rank; d++)
        dims[d] = find_label(t, order->label[d]);
    return order->rank ? TY_OP("permute", t->x, ty_integers_value(dims, order->rank)) : t->x;
}

/* Adds to `list` those of t's labels that are in `set`, and returns the product of their sizes. */
static int64_t collect(const term *t, label_set set, term *list)
{
    int64_t product = 1;
    for (int d = 0; d < t->rank; d++)
        if (set & only(t->label[d])) {
            add_label(list, t->label[d]);
            product *= ty_size(t->x, d);
        }
    return product;
}

static term contract(term a, term b, label_set needed)
{
    drop_broadcast(&a, &b);
    drop_broadcast(&b, &a);
    sum_away(&a, needed | labels_of(&b));
    sum_away(&b, needed | labels_of(&a));
    ty_dtype widened = ty_promote(a.x->dtype, b.x->dtype); /* by a sum of narrow integers */
    a.x = ty_cast(a.x, widened), b.x = ty_cast(b.x, widened);
    label_set shared = labels_of(&a) & labels_of(&b);
    term left = {0}, right = {0}, result = {0};
    int64_t batch = collect(&a, shared & needed, &left);
    right = left;
    int64_t rows = collect(&a, ~shared, &left);
    result = left;
    int64_t inner = collect(&a, shared & ~needed, &left);
    collect(&a, shared & ~needed, &right);
    int64_t columns = collect(&b, ~shared, &right);
    collect(&b, ~shared, &result);

    ty_shape shape = {.rank = result.rank};
    for (int d = 0; d < result.rank; d++) {
        const term *owner = find_label(&a, result.label[d]) >= 0 ? &a : &b;
        shape.size[d] = ty_size(owner->x, find_label(owner, result.label[d]));
    }
    ty_tensor *product =
        TY_OP(shared & ~needed ? "bmm" : "mul", TY_RESHAPE(in_order(&a, &left), batch, rows, inner),
              TY_RESHAPE(in_order(&b, &right), batch, inner, columns));
    result.x = ty_with_shape(product, shape);
    return result;
}

static ty_tensor *einsum(const ty_value *arg)
{
    int count = arg[1].count;
    if (count == 0)
        return ty_refuse(TY_ERR_ARGUMENT, "needs at least one tensor");
    term output = {0}, *terms = ty_pool_calloc((size_t)count, sizeof *terms);
    if (!terms)
        return ty_placeholder();
    for (int i = 0; i < count; i++)
        terms[i].x = arg[1].tensors[i];
    const char *text = arg[0].text;
    if (read_inputs(&text, terms, count) || read_output(text, terms, count, &output) ||
        check_sizes(terms, count))
        return ty_placeholder();

    ty_dtype dtype = TY_NO_DTYPE;
    for (int i = 0; i < count; i++) {
        take_diagonals(&terms[i]);
        dtype = ty_promote(dtype, terms[i].x->dtype);
    }
    for (int i = 1; i < count && !ty_failure(); i++) {
        label_set needed = labels_of(&output);
        for (int later = i + 1; later < count; later++)
            needed |= labels_of(&terms[later]);
        terms[0].x = ty_cast(terms[0].x, dtype), terms[i].x = ty_cast(terms[i].x, dtype);
        terms[0] = contract(terms[0], terms[i], needed);
    }
    sum_away(&terms[0], labels_of(&output));
    return in_order(&terms[0], &output);
}

static ty_tensor *einsum_of_loose_operands(const ty_value *arg)
{
    ty_tensor *operands[MOST_LOOSE_OPERANDS];
    int count = 0;
    for (int i = 1; i <= MOST_LOOSE_OPERANDS; i++)
        if (arg[i].tensor)
            operands[count++] = arg[i].tensor;
    return einsum(TY_VALUES(arg[0], ty_tensors_value(operands, count)));
}

const ty_operator ty_einsum_operators[] = {
    {.name = "einsum",
     .args =
         "text equation, tensor a, tensor b=none, tensor c=none, tensor d=none, tensor e=none, tensor f=none",
     .run = einsum_of_loose_operands,
     .doc =
         "Multiplies tensors and sums over the letters that the result lacks. Operands are contracted from "
         "left to right.",
     .example = "ty.einsum(\"qd,kd->qk\", ty.randn(2, 8), ty.randn(3, 8))"},
    {.name = "einsum",
     .args = "text equation, tensors operands",
     .run = einsum,
     .doc = "The same for a list of any length."},
    {0},
};
