/* Finding attention that a compiled function writes out, as a product, scalings, masks, a softmax, dropout
 * and another product, and giving it to the fused kernels.
 *
 * Every operator still runs as written, and notes what its result is. The last product then hands back the
 * fused result instead of its own, so the rest is dead work unless the function has another use for it. */
#include "autograd/views.h"
#include "base/index.h"
#include "dispatch/table.h"
#include "ops/layers/attention.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define HIDING 1e4   /* a score of minus this much has no weight beside an ordinary one */
#define SWAMPING 1e8 /* an ordinary score that is added to minus this much is lost in rounding */

typedef enum { PRODUCT, SCALING, ADDITION, FILLING, COPY, SOFTMAX, DROPOUT, ATTENDED, FILLER } action;

/* A tensor as an operator found it. */
typedef struct {
    ty_tensor *tensor; /* counted; may be NULL */
    ty_view view;
    uint64_t version;
    bool requires_grad;
} sighting;

/* How the values of a storage came about. They are row-major, with the queries and the keys last, except
 * that those of a FILLER are all one number. */
typedef struct note {
    action action;
    const struct note *before;
    bool is_weights, has_grad_mode;
    sighting result, operand[2];
    double number;
    int64_t first_draw; /* of DROPOUT, whose operand is the generator's state */
    ty_node *choice;    /* counted; of ATTENDED */
    /* Counted: where a gradient would pass between `before` and the result. */
    ty_edge *edges;
    int edge_count, edge_capacity;
} note;

typedef struct {
    ty_lineage lineage;
    note **notes;
    int count, capacity;
    ty_index latest; /* by storage */
} notebook;

/* ---- Taking notes ---- */

static sighting sight(ty_tensor *x)
{
    return x ? (sighting){ty_retain(x), x->view, ty_storage_version(x->storage), ty_requires_grad(x)}
             : (sighting){0};
}

static bool is_unchanged(const sighting *seen)
{
    const ty_tensor *x = seen->tensor;
    return !x || (ty_same_view(&x->view, &seen->view) && ty_storage_version(x->storage) == seen->version &&
                  ty_requires_grad(x) == seen->requires_grad);
}

static const note *latest_on(const notebook *book, ty_value value)
{
    const ty_tensor *x = value.kind == TY_TENSOR ? value.tensor : NULL;
    int number = book && x && x->storage ? ty_index_get(&book->latest, x->storage) : -1;
    const note *found = number < 0 ? NULL : book->notes[number];
    return found && x->dtype == found->result.view.dtype && is_unchanged(&found->result) ? found : NULL;
}

/* The number in place of a tensor that is known to hold nothing else. */
static ty_value known_value(const notebook *book, ty_value value)
{
    const note *found = latest_on(book, value);
    return found && found->action == FILLER && !ty_requires_grad(value.tensor) ? ty_real_value(found->number)
                                                                               : value;
}

/* The note about all of x, which may be a reshaped view of what was noted; or NULL. */
static const note *note_on(const notebook *book, ty_value value, bool transposed)
{
    const note *found = latest_on(book, value);
    if (!found || found->action == FILLER || value.tensor->rank < 3)
        return NULL;
    const ty_tensor *x = value.tensor, *noted = found->result.tensor;
    ty_view view = x->view;
    for (int i = 0; transposed && i < 2; i++) {
        view.size[x->rank - 1 - i] = x->size[x->rank - 2 + i];
        view.stride[x->rank - 1 - i] = x->stride[x->rank - 2 + i];
    }
    bool is_whole = ty_is_contiguous(&view) && ty_numel(x) == ty_numel(noted) &&
                    view.size[x->rank - 1] == ty_size(noted, -1) &&
                    view.size[x->rank - 2] == ty_size(noted, -2);
    bool has_its_history = ty_requires_grad(x) == ty_requires_grad(noted) &&
                           (!ty_requires_grad(x) || ty_root_of(x) == ty_root_of(noted));
    return is_whole && has_its_history && found->has_grad_mode == ty_this_thread()->modes.grad ? found : NULL;
}

/* Those of x, and of the views and the base that it comes from. */
static void add_edges(note *n, ty_tensor *x)
{
    const ty_node *last = ty_edge_of(ty_root_of(x)).node;
    for (ty_edge edge = ty_edge_of(x); edge.node; edge = edge.node->input[0]) {
        if (ty_grow(&n->edges, n->edge_count, &n->edge_capacity, sizeof edge))
            n->edges[n->edge_count++] = ty_retain_edge(edge);
        if (edge.node == last || edge.node->input_count != 1)
            break;
    }
}

static note *begin_note(notebook *book, action what, const note *before, ty_tensor *source)
{
    note *n =
        ty_grow(&book->notes, book->count, &book->capacity, sizeof(note *)) ? ty_calloc(1, sizeof *n) : NULL;
    if (!n)
        return NULL;
    *n =
        (note){what, before, what == SOFTMAX || (before && before->is_weights), ty_this_thread()->modes.grad};
    if (source)
        add_edges(n, source);
    return book->notes[book->count++] = n;
}

static void end_note(notebook *book, const note *n, ty_tensor *y)
{
    const ty_tensor *source = n->before ? n->before->result.tensor : y;
    int number = book->count - 1;
    while (book->notes[number] != n)
        number--;
    if (ty_failure() || !ty_is_float(y->dtype) || y->device != source->device ||
        !ty_is_contiguous(&y->view) || ty_numel(y) != ty_numel(source) || y->storage->batch)
        return;
    book->notes[number]->result = sight(y);
    add_edges(book->notes[number], y);
    ty_index_put(&book->latest, y->storage, number);
}

static bool is_filler(ty_value value)
{
    return (value.kind == TY_REAL || value.kind == TY_INTEGER) && ty_as_real(value) <= -HIDING;
}

static void note_filler(notebook *book, ty_value number, ty_tensor *y)
{
    note *n = ty_is_float(y->dtype) ? begin_note(book, FILLER, NULL, NULL) : NULL;
    if (n) {
        n->number = ty_as_real(ty_round_to(number, y->dtype));
        end_note(book, n, y);
    }
}

static void note_copy(ty_lineage *lineage, ty_tensor *x, ty_tensor *y)
{
    notebook *book = (notebook *)lineage;
    const note *before = note_on(book, ty_tensor_value(x), false);
    const note *n = before ? begin_note(book, COPY, before, x) : NULL;
    ty_value known = known_value(book, ty_tensor_value(x));
    if (n)
        end_note(book, n, y);
    else if (is_filler(known))
        note_filler(book, known, y);
}

/* ---- The gradient goes to the fused kernel, unless somebody wants to see it on the written way ---- */

enum { FUSED, WRITTEN, WAYS };

static bool is_observed(const note *n)
{
    for (; n; n = n->before)
        for (int i = 0; i < n->edge_count; i++)
            if (n->edges[i].node->output[n->edges[i].output].is_observed)
                return true;
    return false;
}

static void choose_way(ty_node *node, ty_tensor *const *grad, const bool *needs, ty_tensor **d)
{
    (void)needs;
    const note *n = *(const note **)node->payload; /* NULL once only one way is left */
    d[(n ? is_observed(n) : node->input[WRITTEN].node != NULL) ? WRITTEN : FUSED] = grad[0];
}

static bool is_returned(const note *n, ty_tensor *const *results, int count)
{
    for (; n; n = n->before)
        for (int i = 0; i < count; i++)
            if (results[i]->storage == n->result.view.storage)
                return true;
    return false;
}

/* The other way would keep its saved values alive. */
static void leave_one_way(const note *n, bool can_be_seen)
{
    ty_node *choice = n->choice;
    int dropped = is_observed(n) || (can_be_seen && !choice->is_in_last_pass) ? FUSED : WRITTEN;
    *(const note **)choice->payload = NULL;
    ty_release_node(choice->input[dropped].node);
    choice->input[dropped] = (ty_edge){0};
    for (; n && dropped == WRITTEN; n = n->before)
        for (int i = 0; i < n->edge_count; i++)
            n->edges[i].node->output[n->edges[i].output].is_partial = true;
}

static void close_notebook(ty_lineage *lineage, ty_tensor *const *results, int count, bool will_replay)
{
    notebook *book = (notebook *)lineage;
    for (int i = 0; i < book->count; i++)
        if (book->notes[i]->choice)
            leave_one_way(book->notes[i], !will_replay || is_returned(book->notes[i], results, count));
    for (int i = 0; i < book->count; i++) {
        note *n = book->notes[i];
        ty_release(n->result.tensor), ty_release(n->operand[0].tensor), ty_release(n->operand[1].tensor);
        ty_release_node(n->choice);
        for (int k = 0; k < n->edge_count; k++)
            ty_release_node(n->edges[k].node);
        free(n->edges);
        free(n);
    }
    free((void *)book->notes);
    ty_index_free(&book->latest);
    free(book);
}

/* ---- From notes to one call ---- */

typedef struct {
    ty_attention call;
    int64_t size[4];          /* of the scores */
    int64_t group;            /* the heads that share their keys and values */
    ty_tensor *bias, *hidden; /* to add, which has the filler in it too; and where scores are filled */
    double filler;
} reading;

/* The number of matrices, in scores of that shape, after which x starts again. */
static int64_t period_of(const ty_tensor *x, const ty_view *scores)
{
    int back = x->rank;
    while (back > 2 && ty_size(x, -back) == 1)
        back--;
    return back > 2 ? ty_product(scores->size + scores->rank - back, back - 2) : 1;
}

/* x, which broadcasts to the shape `from`, as something that broadcasts to the four sizes of the scores. */
static ty_tensor *beside_scores(const reading *r, ty_tensor *x, const ty_view *from)
{
    int64_t heads = r->size[1], period = period_of(x, from), rows = ty_size(x, -2), columns = ty_size(x, -1);
    if (period == 1)
        return TY_RESHAPE(x, 1, 1, rows, columns);
    ty_view shape = *from;
    bool has_those_heads = shape.size[shape.rank - 3] == heads;
    for (int d = 0; heads % period == 0 && ty_product(shape.size, shape.rank - 2) > period; d++)
        shape.size[d] = 1;
    shape.size[shape.rank - 3] = has_those_heads ? ty_size(x, -3) : shape.size[shape.rank - 3];
    shape.size[shape.rank - 2] = rows, shape.size[shape.rank - 1] = columns;
    x = TY_OP("expand", x, ty_integers_value(shape.size, shape.rank));
    if (heads % period)
        return TY_RESHAPE(x, r->size[0], has_those_heads ? shape.size[shape.rank - 3] : heads, rows, columns);
    x = TY_OP("expand", TY_RESHAPE(x, period, rows, columns), TY_INTS(heads / period, period, rows, columns));
    return TY_RESHAPE(x, 1, heads, rows, columns);
}

/* How many neighbours among the matrices of a product have the same one of its factor x. */
static int64_t repeats_of(const ty_tensor *x, const ty_view *product)
{
    int back = 2;
    while (back < product->rank && ty_size(x, -back - 1) == 1)
        back++;
    return ty_product(product->size + product->rank - back, back - 2);
}

/* A factor of a product, with one matrix for each `group` of heads. That is 1, or all that it repeats for. */
static ty_tensor *as_heads(const reading *r, ty_tensor *x, const ty_view *product, int64_t group)
{
    ty_view shape = *product;
    for (int64_t d = shape.rank - 3, left = group; left > 1; d--)
        left /= shape.size[d], shape.size[d] = 1;
    shape.size[shape.rank - 2] = ty_size(x, -2), shape.size[shape.rank - 1] = ty_size(x, -1);
    if (ty_numel(x) != ty_product(shape.size, shape.rank))
        x = TY_OP("expand", x, ty_integers_value(shape.size, shape.rank));
    return TY_RESHAPE(x, r->size[0], r->size[1] / group, ty_size(x, -2), ty_size(x, -1));
}

static ty_tensor *filled(const reading *r, ty_tensor *hidden, ty_tensor *bias)
{
    return TY_OP("where", hidden, r->filler, ty_cast(bias, TY_FLOAT32));
}

static bool read_notes(reading *r, const note *n)
{
    if (!is_unchanged(&n->operand[0]) || !is_unchanged(&n->operand[1]) ||
        (n->before && !read_notes(r, n->before)))
        return false;
    ty_attention *call = &r->call;
    ty_tensor *x = n->operand[0].tensor;
    x = x && n->action != PRODUCT && n->action != DROPOUT ? beside_scores(r, x, &n->result.view) : x;
    if (n->action == PRODUCT) {
        call->q = as_heads(r, x, &n->result.view, 1);
        ty_tensor *k = ty_transpose(n->operand[1].tensor, -2, -1);
        r->group = repeats_of(k, &n->result.view) == r->group ? r->group : 1;
        call->k = as_heads(r, k, &n->result.view, r->group);
        call->how.scale = n->number;
    } else if (n->action == SCALING && x) {
        call->q = ty_cast(TY_OP(n->number > 0 ? "mul" : "div", call->q, x), call->q->dtype);
        return !r->bias && !r->hidden;
    } else if (n->action == SCALING) {
        call->how.scale *= n->number;
        r->filler *= n->number;
        r->bias = r->bias ? TY_OP("mul", ty_cast(r->bias, TY_FLOAT32), n->number) : NULL;
    } else if (n->action == ADDITION) {
        if (r->hidden && !r->bias)
            r->bias = filled(r, r->hidden, ty_full(x->device, TY_FLOAT32, NULL, 0, ty_real_value(0)));
        r->bias = r->bias ? TY_OP("add", ty_cast(r->bias, TY_FLOAT32), x) : x;
    } else if (n->action == FILLING) {
        bool agrees = !r->hidden || r->filler == n->number;
        r->hidden = r->hidden ? TY_OP("logical_or", r->hidden, x) : x;
        r->filler = n->number;
        r->bias = r->bias ? filled(r, x, r->bias) : NULL;
        return agrees;
    } else if (n->action == DROPOUT) {
        bool is_first = !call->how.draws_each;
        call->how.dropout = n->number, call->how.draws_each = true;
        call->random_state = ty_tensor_value(x), call->first_draw = n->first_draw;
        return is_first;
    }
    return true;
}

/* A row's largest bias changes nothing, and would cost the others their digits in a narrower dtype. One that
 * swamps the scores has to stay, and to stay finite. */
static ty_tensor *narrowed(ty_tensor *bias, ty_dtype dtype)
{
    static ty_formula formula = {"attention_bias", "x lowest", "y",
                                 "top = detach(amax(x)); near = x - where(abs(top) < 1000000, top, 0);"
                                 "y = where(x == -inf, x, max(near, lowest))",
                                 "d_x = g"};
    if (bias->dtype == dtype || !ty_is_half(dtype))
        return ty_cast(bias, dtype);
    ty_evaluation evaluation = {TY_INPUTS(bias, dtype == TY_FLOAT16 ? -65504 : -3e38), TY_FLOAT32, 1U << 3,
                                .output_dtype = {dtype}};
    return ty_evaluate(&formula, &evaluation, NULL);
}

static bool make_mask(reading *r)
{
    ty_attention *call = &r->call;
    call->mask = r->hidden ? TY_OP("logical_not", r->hidden) : NULL;
    if (r->hidden && r->filler > -INFINITY) {
        /* A query that sees nothing, or only keys that a bias sinks below the filler, weighs the fillers. */
        ty_tensor *unseen = r->hidden, *bias = r->bias ? ty_detach(r->bias) : NULL;
        if (bias)
            unseen = TY_OP("logical_or", unseen, TY_OP("lt", bias, TY_OP("amax", bias, TY_INTS(-1), true)));
        ty_tensor *is_blind = TY_OP("unsqueeze", TY_OP("all", unseen, TY_INTS(-1)), -1);
        call->q = TY_OP("masked_fill", call->q, is_blind, 0);
        call->mask = TY_OP("logical_or", call->mask, is_blind);
    }
    call->mask = r->bias ? narrowed(r->bias, call->q->dtype) : call->mask;
    /* The kernels add the score to a filler in the bias. That shows where the bias is as low on all the other
     * keys, as that of padding may be. */
    return !r->hidden || r->filler <= -(r->bias ? SWAMPING : HIDING);
}

/* Takes the batch and the heads as the last mask did, or else as the product. Where that mask repeats from
 * sample to sample, as that of shifted windows does, a sample's windows all count as heads, so that it need
 * not be expanded. */
static void choose_sizes(reading *r, const note *n)
{
    while (n->before && n->action != ADDITION && n->action != FILLING)
        n = n->before;
    const ty_view *shape = &n->result.view;
    int64_t matrices = ty_product(shape->size, shape->rank - 2);
    int64_t period = n->before ? period_of(n->operand[0].tensor, shape) : matrices;
    r->size[1] = shape->rank > 3 ? shape->size[shape->rank - 3] : 1;
    r->size[1] = period < matrices ? TY_MAX(period, r->size[1]) : r->size[1];
    r->size[0] = matrices / r->size[1];
}

/* A GPU's kernels first look through each row of the mask, which takes as long as this many scores written
 * out. */
static bool has_costly_mask(const reading *r)
{
    enum { SCORES_A_ROW = 256, FEW_ROWS = 1 << 15 };
    const ty_attention *call = &r->call;
    int64_t rows = call->mask ? ty_product(call->mask->size, 3) : 0;
    return !ty_is_cpu(call->q->device) && rows > FEW_ROWS &&
           rows * SCORES_A_ROW > ty_product(call->q->size, 3) * call->k->size[2];
}

/* NULL if there is no kernel for it. */
static ty_tensor *attend(const note *weights, ty_tensor *v, const ty_view *product)
{
    reading r = {.group = repeats_of(v, product)};
    choose_sizes(&r, weights);
    r.group = r.size[1] % r.group ? 1 : r.group;
    if (ty_product(product->size, product->rank - 2) != r.size[0] * r.size[1] || !read_notes(&r, weights) ||
        r.call.q->dtype != v->dtype || !make_mask(&r))
        return NULL;
    r.call.v = as_heads(&r, v, product, r.group);
    return ty_failure() || has_costly_mask(&r) ? NULL : ty_fused_attention(&r.call);
}

/* `written` is the product of the weights and v, or else of their transposes the other way round. */
static ty_tensor *replace(notebook *book, const note *weights, const ty_value *arg, bool transposed,
                          ty_tensor *written)
{
    static const ty_node_type type = {choose_way};
    ty_tensor *v = transposed ? ty_transpose(arg[0].tensor, -2, -1) : arg[1].tensor,
              *y = attend(weights, v, &written->view);
    if (!y)
        return written;
    y = ty_reshape(transposed ? ty_transpose(y, -2, -1) : y, written->size, written->rank);
    y = ty_copy(y, y->device, y->dtype, NULL); /* the kernel's gradient needs what the caller may overwrite */
    note *n = ty_needs_grad(written) ? begin_note(book, ATTENDED, weights, arg[transposed].tensor) : NULL;
    ty_node *choice = n ? ty_new_node(&type, "attention", WAYS, 1, 0, sizeof(note *)) : NULL;
    if (!choice)
        return y;
    *(const note **)choice->payload = n;
    ty_connect_input(choice, FUSED, y);
    ty_connect_input(choice, WRITTEN, written);
    y = ty_detach(y);
    ty_connect_output(choice, 0, y);
    n->choice = ty_retain_edge((ty_edge){choice}).node;
    return y;
}

/* ---- Operators ---- */

/* Or its in-place form, which may have a row of its own. */
static bool is(const ty_entry *entry, const char *name)
{
    const char *own = entry->row->name;
    size_t length = strlen(name);
    return strncmp(own, name, length) == 0 && (!own[length] || strcmp(own + length, "_") == 0);
}

static bool is_batch(const ty_tensor *x)
{
    return x->rank >= 3 && !x->storage->batch && ty_numel(x) && ty_is_float(x->dtype);
}

/* NULL after a failure. */
static notebook *notebook_of(ty_recorder *recorder)
{
    if (!recorder->lineage) {
        recorder->lineage = ty_calloc(1, sizeof(notebook));
        if (recorder->lineage)
            *recorder->lineage = (ty_lineage){note_copy, close_notebook};
    }
    return (notebook *)recorder->lineage;
}

static const note *note_product(notebook *book, const ty_value *factor, double scale, ty_tensor *y)
{
    note *n = begin_note(book, PRODUCT, NULL, NULL);
    if (n) {
        n->number = scale, n->operand[0] = sight(factor[0].tensor), n->operand[1] = sight(factor[1].tensor);
        end_note(book, n, y);
    }
    return n;
}

static ty_tensor *after_product(notebook *book, const ty_value *arg, ty_tensor *y)
{
    for (int i = 0; i < 2; i++) {
        const note *weights = note_on(book, arg[i], i);
        if (weights && weights->is_weights)
            return replace(book, weights, arg, i, y);
    }
    note_product(book, arg, 1, y);
    return y;
}

static void after_baddbmm(notebook *book, const ty_value *arg, ty_tensor *y)
{
    ty_tensor *added = arg[0].tensor;
    double beta = ty_as_real(arg[3]), alpha = ty_as_real(arg[4]);
    bool is_owed_zeros = beta == 0 && ty_needs_grad(added);
    if (y->storage == added->storage || !(alpha > 0 && isfinite(alpha)) || is_owed_zeros)
        return;
    const note *product = note_product(book, arg + 1, alpha, y);
    note *n =
        beta != 0 && product && product->result.tensor ? begin_note(book, ADDITION, product, NULL) : NULL;
    if (n) {
        n->operand[0] =
            sight(beta == 1 ? added : TY_OP("mul", ty_cast(added, ty_math_dtype(added->dtype)), beta));
        end_note(book, n, y);
    }
}

/* What an operator does to the scores in argument `at`. `*other` becomes its operand. False if it is none of
 * the steps of attention. */
static bool read_step(const notebook *book, const ty_entry *entry, const ty_value *arg, int at, note *step,
                      ty_tensor **other)
{
    ty_value operand = is(entry, "masked_fill") ? known_value(book, arg[2])
                       : is(entry, "where")     ? known_value(book, arg[3 - at])
                                                : arg[!at];
    bool is_number = operand.kind == TY_REAL || operand.kind == TY_INTEGER;
    step->number = is_number ? ty_as_real(operand) : 1;
    *other = operand.kind == TY_TENSOR ? operand.tensor : NULL;
    if (is(entry, "softmax")) {
        step->action = SOFTMAX;
        return arg[1].integer == arg[0].tensor->rank - 1;
    }
    if (is(entry, "masked_fill") || is(entry, "where")) {
        step->action = FILLING;
        *other = arg[is(entry, "masked_fill")].tensor;
        *other = is_number && is(entry, "where") && at == 1 ? TY_OP("logical_not", *other) : *other;
        return is_filler(operand);
    }
    if (entry->count != 2 || (*other && !ty_is_float((*other)->dtype)))
        return false;
    step->action = is(entry, "add") ? ADDITION : SCALING;
    if (is(entry, "add"))
        return *other;
    bool divides = is(entry, "div") && at == 0;
    step->number = !divides ? step->number : *other ? -1 : 1 / step->number;
    return (divides || is(entry, "mul")) &&
           (*other ? ty_size(*other, -1) == 1 : is_number && step->number > 0 && isfinite(step->number));
}

/* Looks at the draws that the operator is about to make, and leaves them to it. */
static note *before_dropout(notebook *book, const ty_value *arg)
{
    const note *before = note_on(book, arg[0], false);
    ty_tensor *x = arg[0].tensor;
    note *n = before && before->is_weights && arg[1].real > 0 && arg[2].integer
                  ? begin_note(book, DROPOUT, before, x)
                  : NULL;
    if (!n)
        return NULL;
    ty_generator *generator = &ty_this_thread()->generator, saved = *generator;
    ty_draws draws = ty_draw(NULL, x->device, x->size, x->rank);
    *generator = saved;
    if (ty_failure())
        return NULL;
    n->number = arg[1].real, n->operand[0] = sight(draws.state.tensor),
    n->first_draw = draws.position.tensor->offset;
    return n;
}

static note *before_step(notebook *book, const ty_entry *entry, const ty_value *arg)
{
    if (is(entry, "dropout"))
        return before_dropout(book, arg);
    for (int at = 0; entry->count >= 2 && at < TY_MIN(entry->count, 3); at++) {
        const note *before = note_on(book, arg[at], false);
        note step = {0};
        ty_tensor *other;
        if (!before || before->is_weights || !read_step(book, entry, arg, at, &step, &other))
            continue;
        note *n = begin_note(book, step.action, before, arg[at].tensor);
        if (n)
            n->number = step.number, n->operand[0] = sight(other);
        return n;
    }
    return NULL;
}

void ty_note_constant(ty_tensor *x, ty_value number)
{
    ty_recorder *recorder = ty_this_thread()->recorder;
    notebook *book =
        recorder && !recorder->around_operator && is_filler(number) ? notebook_of(recorder) : NULL;
    if (book)
        note_filler(book, number, x);
}

ty_value ty_run_watching_for_attention(ty_entry *entry, ty_value *arg,
                                       ty_value (*run)(ty_entry *, ty_value *))
{
    ty_thread *thread = ty_this_thread();
    ty_recorder *recorder = thread->recorder;
    if (recorder->around_operator || thread->pass_levels || thread->modes.mapping)
        return run(entry, arg);
    notebook *book = (notebook *)recorder->lineage;
    const note *step = book ? before_step(book, entry, arg) : NULL;
    ty_value result = run(entry, arg);
    if (ty_failure())
        return result;
    if (step) {
        end_note(book, step, result.tensor);
    } else if ((is(entry, "matmul") || is(entry, "bmm")) && is_batch(arg[0].tensor) &&
               is_batch(arg[1].tensor)) {
        result.tensor =
            (book = notebook_of(recorder)) ? after_product(book, arg, result.tensor) : result.tensor;
    } else if (is(entry, "baddbmm") && is_batch(arg[1].tensor) && is_batch(arg[2].tensor) &&
               !result.tensor->storage->batch) {
        if ((book = notebook_of(recorder)))
            after_baddbmm(book, arg, result.tensor);
    } else if (is(entry, "full") || is(entry, "full_like") || is(entry, "new_full")) {
        ty_note_constant(result.tensor, arg[is(entry, "new_full") ? 2 : 1]);
    }
    return result;
}
