#include "autograd/views.h"

#include "autograd/copies.h"
#include "backend/transfer.h"

#include <string.h>

/* ---- Regions: the general gradient of a view ---- */

/* Two views of one stretch of memory, with offsets from its start. Neither has storage. One may be complex
 * and the other real. */
typedef struct {
    ty_view whole, part;
} region;

typedef enum {
    TAKE,  /* whole to part */
    PLACE, /* part to a whole of zeros */
    CLEAR, /* whole to whole, with zeros in the part */
} region_map;

typedef struct {
    region where;
    region_map map;
} region_payload;

static ty_tensor *map_region(ty_tensor *x, const region *where, region_map map);
static ty_node *record_region(ty_tensor *x, ty_tensor *y, const region *where, region_map map);
static region region_of(const ty_view *whole, const ty_view *part);
static ty_tensor *base_of(const ty_tensor *x);

static bool surely_contains(const ty_view *whole, const ty_view *part)
{
    return ty_part_count(whole->dtype) == ty_part_count(part->dtype) && ty_is_dense(whole) &&
           part->offset >= whole->offset && part->offset + ty_span(part) <= whole->offset + ty_span(whole);
}

bool ty_is_plain_part(const ty_view *whole, const ty_view *part)
{
    return surely_contains(whole, part) && !ty_overlaps_itself(part);
}

static ty_view moved_part(const ty_tensor *x, const ty_view *whole, ty_view part)
{
    part.storage = x->storage;
    part.dtype = x->dtype;
    part.offset += x->offset - whole->offset;
    return part;
}

ty_tensor *ty_same_part(ty_tensor *x, const ty_view *whole, const ty_view *part)
{
    ty_view view = moved_part(x, whole, *part);
    return ty_restride(x, &view);
}

/* The part of x, which is laid out as the whole; or NULL if it is not, or the part is no plain piece of it.
 */
static ty_tensor *part_of(const ty_tensor *x, const region *where)
{
    if (!ty_has_strides(&x->view, where->whole.stride) || !ty_is_plain_part(&where->whole, &where->part))
        return NULL;
    ty_view view = moved_part(x, &where->whole, where->part);
    return ty_from_view(&view);
}

static ty_tensor *proper_part_of(const ty_tensor *x, const region *where)
{
    return ty_same_view(&where->whole, &where->part) ? NULL : part_of(x, where);
}

static ty_tensor *take(ty_tensor *x, const region *where, bool part_alone)
{
    ty_tensor *part = part_alone ? proper_part_of(x, where) : NULL;
    if (!part)
        return map_region(x, where, TAKE);
    part = ty_copy(part, part->device, part->dtype, part->stride);
    if (ty_needs_grad(x) && !ty_failure())
        record_region(x, part, where, TAKE);
    return part;
}

/* In place where nothing else sees the gradient, so that many small writes cost only their own size. */
static ty_tensor *clear(ty_tensor *grad, const region *where, bool in_place)
{
    ty_tensor *part = in_place ? proper_part_of(grad, where) : NULL;
    if (!part)
        return map_region(grad, where, CLEAR);
    ty_fill(part, ty_integer_value(0));
    if (ty_needs_grad(grad))
        record_region(grad, grad, where, CLEAR);
    return grad;
}

/* Of a whole, to which a part was added. */
static void addition_backward(ty_node *node, ty_tensor *const *grad, const bool *needs, ty_tensor **d)
{
    const region *where = node->payload;
    d[0] = grad[0];
    if (!ty_has_strides(&d[0]->view, where->whole.stride)) /* once, for all the parts that follow */
        d[0] = ty_copy(d[0], d[0]->device, d[0]->dtype, where->whole.stride);
    d[1] = needs[1] ? take(d[0], where, ty_works_on_part(0)) : NULL;
}

/* Adds a gradient to a part of what ty_open_total gave, which costs only the part's size. */
static void add_to_part(ty_tensor *total, ty_tensor *part, ty_tensor *grad)
{
    static ty_formula sum = {.name = "accumulate", .inputs = "a b", .outputs = "y", .body = "y = a + b"};
    static const ty_node_type type = {addition_backward};
    bool is_recorded = ty_needs_grad(grad);
    ty_tensor *values = is_recorded ? ty_detach(grad) : grad;
    ty_evaluate(&sum, &(ty_evaluation){TY_INPUTS(part, values), .dtype = part->dtype, .into = {part}}, NULL);
    ty_node *node = is_recorded ? ty_new_node(&type, "a view", 2, 1, 0, sizeof(region)) : NULL;
    if (!node)
        return;
    total = base_of(total) ? base_of(total) : total;
    *(region *)node->payload = region_of(&total->view, &part->view);
    ty_connect_input(node, 0, total);
    ty_connect_input(node, 1, grad);
    ty_connect_output(node, 0, total);
}

/* A part's gradient as one of the whole; or NULL, if it could be added to the total. */
static ty_tensor *place(ty_tensor *grad, const region *where)
{
    ty_tensor *total = ty_open_total(0), *part = total ? part_of(total, where) : NULL;
    if (!part)
        return map_region(grad, where, PLACE);
    add_to_part(total, part, grad);
    return NULL;
}

static void region_backward(ty_node *node, ty_tensor *const *grad, const bool *needs, ty_tensor **d)
{
    (void)needs;
    const region_payload *p = node->payload;
    d[0] = p->map == TAKE    ? place(grad[0], &p->where)
           : p->map == PLACE ? take(grad[0], &p->where, !ty_this_thread()->recorder)
                             : clear(grad[0], &p->where, ty_works_on_part(0) && ty_is_private(grad[0]));
}

static ty_node *record_region(ty_tensor *x, ty_tensor *y, const region *where, region_map map)
{
    static const ty_node_type type = {region_backward};
    ty_node *node = ty_connect(&type, "a view", x, y, sizeof(region_payload));
    if (node)
        *(region_payload *)node->payload = (region_payload){*where, map};
    return node;
}

/* Takes the node of a view of x. */
static void mark_as_view(ty_node *node, const ty_tensor *x)
{
    if (!node || !node->input->node)
        return;
    ty_view known = node->input->node->output[node->input->output].view;
    known.storage = x->storage;
    node->is_view = ty_same_view(&known, &x->view);
}

static region region_of(const ty_view *whole, const ty_view *part)
{
    region where = {*whole, *part};
    int whole_unit = ty_part_count(whole->dtype), part_unit = ty_part_count(part->dtype);
    int64_t first = TY_MIN(whole->offset * whole_unit, part->offset * part_unit);
    first -= first % TY_MAX(whole_unit, part_unit);
    where.whole.offset -= first / whole_unit;
    where.part.offset -= first / part_unit;
    where.whole.storage = where.part.storage = NULL;
    return where;
}

static ty_tensor *view_into(const ty_tensor *buffer, ty_view view)
{
    view.storage = buffer->storage;
    view.dtype = ty_is_complex(view.dtype) ? ty_complex_dtype(buffer->dtype) : buffer->dtype;
    return ty_from_view(&view);
}

/* In real numbers. */
static int64_t end_of(const ty_view *view)
{
    return (view->offset + ty_span(view)) * ty_part_count(view->dtype);
}

static ty_tensor *map_region(ty_tensor *x, const region *where, region_map map)
{
    static ty_formula add_into = {
        .name = "add_into", .inputs = "x", .outputs = "y", .body = "put_add(y, 0, x)"};
    if (ty_overlaps_itself(&where->whole))
        return ty_refuse(TY_ERR_GRADIENT, "cannot differentiate this view of a tensor that overlaps itself");
    int64_t length = TY_MAX(end_of(&where->whole), end_of(&where->part));
    ty_tensor *buffer = ty_empty(x->device, ty_part_dtype(x->dtype), &length, 1);
    ty_tensor *whole = view_into(buffer, where->whole);
    ty_tensor *part = view_into(buffer, where->part);
    if (map == PLACE || ty_numel(whole) * ty_part_count(whole->dtype) != length)
        ty_fill(buffer, ty_integer_value(0));
    if (map == PLACE && ty_overlaps_itself(&where->part))
        ty_evaluate(&add_into, &(ty_evaluation){TY_INPUTS(x), .dtype = x->dtype, .into = {part}}, NULL);
    else
        ty_copy_elements(map == PLACE ? part : whole, x);
    if (map == CLEAR)
        ty_fill(part, ty_integer_value(0));
    ty_tensor *y = map == TAKE ? part : whole;
    if (ty_needs_grad(x))
        record_region(x, y, where, map);
    return ty_failure() ? ty_placeholder() : y;
}

/* ---- Bases ---- */

static ty_tensor *base_of(const ty_tensor *x)
{
    ty_tensor *base = x->history ? x->history->base : NULL;
    return base && base->storage == x->storage ? base : NULL;
}

void ty_link_view(ty_tensor *y, ty_tensor *x)
{
    y->is_copied_view = x->is_copied_view;
    y->hides_base = x->hides_base || (!ty_this_thread()->modes.grad && ty_requires_grad(x));
    ty_history *history = ty_this_thread()->modes.grad && ty_is_inexact(y->dtype) ? ty_history_of(y) : NULL;
    if (history) {
        history->base = ty_retain(base_of(x) ? base_of(x) : x);
        history->base_sequence = ty_sequence_of(history->base);
    }
}

void ty_refresh_view(ty_tensor *x)
{
    ty_tensor *base = base_of(x);
    if (!base || !base->requires_grad ||
        (x->requires_grad && x->history->base_sequence == ty_sequence_of(base)))
        return;
    region where = region_of(&base->view, &x->view);
    mark_as_view(record_region(base, x, &where, TAKE), base);
    x->history->base_sequence = ty_sequence_of(base);
}

static void write_backward(ty_node *node, ty_tensor *const *grad, const bool *needs, ty_tensor **d)
{
    const region *where = node->payload;
    bool covers_all = ty_same_view(&where->whole, &where->part);
    bool part_alone = !covers_all && ty_works_on_part(1);
    bool is_private = ty_is_private(grad[0]); /* until `take` has made a view of it */
    if (needs[0])
        d[0] = covers_all ? grad[0] : take(grad[0], where, part_alone);
    if (needs[1])
        d[1] = covers_all ? ty_zeros_like(grad[0]) : clear(grad[0], where, part_alone && is_private);
}

void ty_record_write(ty_tensor *to, ty_tensor *from)
{
    static const ty_node_type type = {write_backward};
    if (!ty_is_inexact(to->dtype) || !(ty_needs_grad(to) || ty_needs_grad(from)))
        return;
    ty_tensor *base = base_of(to) ? base_of(to) : to;
    ty_node *node = ty_new_node(&type, "an in-place write", 2, 1, 0, sizeof(region));
    if (!node)
        return;
    *(region *)node->payload = region_of(&base->view, &to->view);
    ty_connect_input(node, 0, from);
    /* A value computed from the old one already leads there; otherwise the old one gets zeros. */
    if (base != to || !from || !ty_requires_grad(from))
        ty_connect_input(node, 1, base);
    ty_connect_output(node, 0, base);
}

static ty_tensor *view_of(const ty_tensor *x, const ty_view *view)
{
    ty_tensor *y = ty_from_view(view);
    y->device = x->device;
    y->is_positions = x->is_positions;
    return y;
}

ty_tensor *ty_restride(ty_tensor *x, const ty_view *view)
{
    ty_tensor *y = view_of(x, view);
    if (ty_needs_grad(x)) {
        ty_tensor *source = base_of(x) && !surely_contains(&x->view, view) ? base_of(x) : x;
        region where = region_of(&source->view, view);
        mark_as_view(record_region(source, y, &where, TAKE), source);
    }
    ty_link_view(y, x);
    return y;
}

/* ---- Selections ---- */

ty_selection ty_select_all(const ty_tensor *x)
{
    ty_selection all = {.rank = x->rank};
    for (int d = 0; d < x->rank; d++) {
        all.size[d] = x->size[d];
        all.step[d] = 1;
        all.dim[d] = d;
    }
    return all;
}

static ty_view selected_view(const ty_view *source, const ty_selection *selection)
{
    ty_view view = {source->storage, source->offset, source->dtype, selection->rank};
    for (int j = 0; j < selection->rank; j++) {
        view.size[j] = selection->size[j];
        view.stride[j] = selection->step[j] ? selection->step[j] * source->stride[selection->dim[j]] : 0;
    }
    for (int d = 0; d < source->rank && ty_product(view.size, view.rank) > 0; d++)
        view.offset += selection->start[d] * source->stride[d];
    return view;
}

/* Finds the selection that undoes one that only reorders dimensions, or adds and drops those of size 1. */
static bool invert(const ty_selection *selection, const ty_view *source, ty_selection *inverse)
{
    *inverse = (ty_selection){.rank = source->rank};
    for (int d = 0; d < source->rank; d++)
        inverse->size[d] = 1;
    for (int j = 0; j < selection->rank; j++) {
        int d = selection->dim[j];
        if (selection->size[j] == 1)
            continue;
        if (selection->step[j] != 1 || inverse->step[d])
            return false;
        inverse->size[d] = selection->size[j];
        inverse->step[d] = 1;
        inverse->dim[d] = j;
    }
    return memcmp(inverse->size, source->size, (size_t)source->rank * sizeof(int64_t)) == 0;
}

typedef struct {
    ty_view source;
    ty_selection selection;
} selection_payload;

static void selection_backward(ty_node *node, ty_tensor *const *grad, const bool *needs, ty_tensor **d)
{
    (void)needs;
    selection_payload p = *(const selection_payload *)node->payload;
    for (int j = 0; j < p.selection.rank; j++)
        if (p.selection.step[j] == 0)
            p.selection.size[j] = 1;
    ty_tensor *g = ty_sum_to(grad[0], p.selection.size, p.selection.rank);
    ty_selection inverse;
    if (invert(&p.selection, &p.source, &inverse)) {
        d[0] = ty_select(g, &inverse);
        return;
    }
    ty_tensor *total = ty_open_total(0);
    if (total) {
        ty_view part = selected_view(&total->view, &p.selection);
        if (!ty_overlaps_itself(&part)) {
            add_to_part(total, ty_from_view(&part), g);
            return;
        }
    }
    region where = {p.source};
    where.whole.offset = 0;
    ty_ordered_strides(p.source.size, p.source.rank, p.source.stride, where.whole.stride);
    where.part = selected_view(&where.whole, &p.selection);
    d[0] = map_region(g, &where, PLACE);
}

ty_tensor *ty_select(ty_tensor *x, const ty_selection *selection)
{
    static const ty_node_type type = {selection_backward};
    ty_view view = selected_view(&x->view, selection);
    ty_tensor *y = view_of(x, &view);
    ty_node *node = ty_needs_grad(x) ? ty_connect(&type, "a view", x, y, sizeof(selection_payload)) : NULL;
    if (node) {
        selection_payload *p = node->payload;
        *p = (selection_payload){x->view, *selection};
        p->source.storage = NULL;
    }
    mark_as_view(node, x);
    ty_link_view(y, x);
    return y;
}

ty_tensor *ty_transpose(ty_tensor *x, int a, int b)
{
    ty_selection swapped = ty_select_all(x);
    if (x->rank >= 2) {
        a += a < 0 ? x->rank : 0;
        b += b < 0 ? x->rank : 0;
        swapped.dim[a] = b;
        swapped.dim[b] = a;
        swapped.size[a] = x->size[b];
        swapped.size[b] = x->size[a];
    }
    return ty_select(x, &swapped);
}

/* ---- Reshaping ---- */

static void reshape_backward(ty_node *node, ty_tensor *const *grad, const bool *needs, ty_tensor **d)
{
    (void)needs;
    const ty_view *source = &node->input[0].node->output[node->input[0].output].view;
    d[0] = ty_reshape(grad[0], source->size, source->rank);
}

static ty_status infer_shape(const ty_tensor *x, const int64_t *size, int rank, ty_view *view)
{
    if (rank > TY_MAX_RANK)
        return ty_check_shape(size, rank);
    int unknown = -1;
    view->rank = rank;
    for (int d = 0; d < rank; d++) {
        if (size[d] == -1 && unknown >= 0)
            return ty_fail(TY_ERR_SHAPE, "only one size of %s can be -1", ty_format_shape(size, rank).text);
        unknown = size[d] == -1 ? d : unknown;
        view->size[d] = size[d] == -1 ? 1 : size[d];
    }
    TY_TRY(ty_check_shape(view->size, rank));
    int64_t known = ty_product(view->size, rank);
    if (unknown >= 0 && known > 0)
        view->size[unknown] = ty_numel(x) / known;
    if (ty_product(view->size, rank) != ty_numel(x) || (unknown >= 0 && known == 0))
        return ty_fail(TY_ERR_SHAPE, "cannot give the %lld elements of %s the shape %s",
                       (long long)ty_numel(x), ty_describe(x).text, ty_format_shape(size, rank).text);
    return TY_OK;
}

ty_tensor *ty_reshape(ty_tensor *x, const int64_t *size, int rank)
{
    static const ty_node_type type = {reshape_backward};
    ty_view view = x->view;
    if (ty_failure() || infer_shape(x, size, rank, &view))
        return ty_placeholder();
    if (!ty_reshaped_strides(&x->view, view.size, rank, view.stride))
        return ty_reshape(ty_contiguous(x), size, rank);
    ty_tensor *y = view_of(x, &view);
    if (ty_needs_grad(x))
        mark_as_view(ty_connect(&type, "reshape", x, y, 0), x);
    ty_link_view(y, x);
    return y;
}

ty_tensor *ty_drop_dims(ty_tensor *x, ty_dims dims)
{
    int64_t size[TY_MAX_RANK];
    int rank = 0;
    for (int d = 0; d < x->rank; d++)
        if (!(dims >> d & 1))
            size[rank++] = x->size[d];
    return rank == x->rank ? x : ty_reshape(x, size, rank);
}
