/* Joining tensors along a dimension, and cutting them apart. */
#include "ops/geometry.h"

static ty_tensor *piece_of(ty_tensor *x, int dim, int64_t start, int64_t length)
{
    ty_selection part = ty_select_all(x);
    part.start[dim] = start;
    part.size[dim] = length;
    return ty_select(x, &part);
}

/* The joined shape and dtype, with the first tensor's strides. */
static ty_status plan_join(ty_tensor *const *parts, int count, int dim, ty_view *joined)
{
    if (count == 0)
        return ty_fail(TY_ERR_ARGUMENT, "the list of tensors is empty");
    const ty_tensor *first = parts[0];
    if (first->rank == 0)
        return ty_fail(TY_ERR_SHAPE, "%s has no dimension to join along; use stack", ty_describe(first).text);
    *joined = first->view;
    joined->size[dim] = 0;
    for (int i = 0; i < count; i++) {
        const ty_tensor *part = parts[i];
        bool fits = part->rank == first->rank;
        for (int d = 0; fits && d < first->rank; d++)
            fits = d == dim || part->size[d] == first->size[d];
        if (!fits)
            return ty_fail(TY_ERR_SHAPE, "tensor %d is %s, which does not go with %s along dimension %d",
                           i + ty_origin(), ty_describe(part).text, ty_describe(first).text,
                           dim + ty_origin());
        if (ty_is_inexact(part->dtype) != ty_is_inexact(first->dtype))
            return ty_require_same_dtype(part, "one tensor", first, "the first");
        joined->dtype = ty_promote(joined->dtype, part->dtype);
        joined->size[dim] += part->size[dim];
        TY_TRY(ty_check_shape(joined->size, joined->rank));
    }
    return TY_OK;
}

static ty_tensor *cat(const ty_value *arg)
{
    ty_tensor *const *parts = arg[0].tensors;
    int dim = (int)arg[1].integer;
    ty_view joined;
    if (plan_join(parts, arg[0].count, dim, &joined))
        return ty_placeholder();
    bool are_images = true;
    for (int i = 0; i < arg[0].count; i++)
        are_images &= ty_prefers_channels_last(parts[i]);
    ty_tensor *y = (are_images ? ty_empty_channels_last : ty_empty)(parts[0]->device, joined.dtype,
                                                                    joined.size, joined.rank);
    int64_t start = 0;
    for (int i = 0, mark = ty_pool_mark(); i < arg[0].count && !ty_failure(); i++) {
        ty_copy_elements(piece_of(y, dim, start, parts[i]->size[dim]), parts[i]);
        start += parts[i]->size[dim];
        ty_pool_drain(mark);
    }
    return y;
}

static void cat_backward(const ty_backward *step)
{
    int dim = (int)step->arg[1].integer;
    int64_t start = 0;
    for (int i = 0; i < step->arg[0].count; i++) {
        int64_t length = step->arg[0].tensors[i]->size[dim];
        step->d[i] = step->needs[i] ? piece_of(step->grad[0], dim, start, length) : NULL;
        start += length;
    }
}

static ty_tensor *stack(const ty_value *arg)
{
    ty_tensor *const *given = arg[0].tensors;
    ty_tensor **parts = ty_pool_calloc((size_t)arg[0].count, sizeof(ty_tensor *));
    for (int i = 0; parts && i < arg[0].count; i++) {
        if (!ty_same_shape(&given[i]->view, &given[0]->view))
            return ty_refuse(TY_ERR_SHAPE, "tensor %d is %s but the first is %s; all need one shape",
                             i + ty_origin(), ty_describe(given[i]).text, ty_describe(given[0]).text);
        parts[i] = TY_OP("unsqueeze", given[i], arg[1]);
    }
    return TY_OP("cat", ty_tensors_value(parts, arg[0].count), arg[1]);
}

/* ---- Cutting ---- */

/* `lengths` is NULL for pieces of `length`, the last perhaps shorter. */
static ty_value cut(ty_tensor *x, int dim, const int64_t *lengths, int64_t length, int64_t count)
{
    if (x->rank == 0)
        ty_note_failure(TY_ERR_SHAPE, "%s has no dimension to cut along", ty_describe(x).text);
    if (count > 1 << 24)
        ty_note_failure(TY_ERR_SHAPE, "cannot make %lld pieces; the limit is %d", (long long)count, 1 << 24);
    ty_tensor **pieces = ty_failure() ? NULL : ty_pool_calloc((size_t)count, sizeof(ty_tensor *));
    int64_t start = 0;
    for (int i = 0; pieces && i < count; i++) {
        int64_t taken = lengths ? lengths[i] : TY_MIN(length, x->size[dim] - start);
        pieces[i] = piece_of(x, dim, start, taken);
        start += taken;
    }
    return pieces ? ty_tensors_value(pieces, (int)count) : TY_DEFAULT;
}

static ty_value split_evenly(const ty_value *arg)
{
    int64_t size = ty_size(arg[0].tensor, (int)arg[2].integer);
    int64_t length = arg[1].integer;
    if (length < 1 && !(length == 0 && size == 0))
        ty_note_failure(TY_ERR_ARGUMENT, "the size of a piece must be positive, got %lld", (long long)length);
    return cut(arg[0].tensor, (int)arg[2].integer, NULL, length,
               size > 0 && length > 0 ? (size - 1) / length + 1 : 1);
}

static ty_value split_by_list(const ty_value *arg)
{
    int64_t left = ty_size(arg[0].tensor, (int)arg[2].integer);
    for (int i = 0; i < arg[1].count && left >= 0; i++)
        left = arg[1].integers[i] < 0 ? -1 : left - arg[1].integers[i];
    if (left != 0)
        ty_note_failure(TY_ERR_SHAPE, "the sizes %s do not add up to dimension %d of %s",
                        ty_format_shape(arg[1].integers, arg[1].count).text,
                        (int)arg[2].integer + ty_origin(), ty_describe(arg[0].tensor).text);
    return cut(arg[0].tensor, (int)arg[2].integer, arg[1].integers, 0, arg[1].count);
}

static ty_value chunk(const ty_value *arg)
{
    int64_t size = ty_size(arg[0].tensor, (int)arg[2].integer);
    if (arg[1].integer < 1) {
        ty_note_failure(TY_ERR_ARGUMENT, "chunks must be positive, got %lld", (long long)arg[1].integer);
        return TY_DEFAULT;
    }
    if (size == 0)
        return cut(arg[0].tensor, (int)arg[2].integer, NULL, 0, arg[1].integer);
    return split_evenly(TY_VALUES(arg[0], (size - 1) / arg[1].integer + 1, arg[2]));
}

static ty_value unbind(const ty_value *arg)
{
    int dim = (int)arg[1].integer;
    ty_value pieces = cut(arg[0].tensor, dim, NULL, 1, ty_size(arg[0].tensor, dim));
    for (int i = 0; i < pieces.count; i++)
        ((ty_tensor **)pieces.tensors)[i] = ty_drop_dims(pieces.tensors[i], 1U << dim);
    return pieces;
}

/* The view that the pieces make up if they already lie side by side in one storage, as the gradients of
 * attention's packed inputs do; else NULL. */
static ty_tensor *already_joined(ty_tensor *const *pieces, int count, int dim)
{
    ty_view joined = pieces[0]->view;
    if (count > 1 && joined.size[dim] == 1)
        joined.stride[dim] = pieces[1]->offset - joined.offset;
    joined.size[dim] = 0;
    for (int i = 0; i < count; i++) {
        const ty_tensor *piece = pieces[i];
        if (piece->storage != joined.storage || ty_needs_grad(piece) ||
            !ty_has_strides(&piece->view, joined.stride) ||
            piece->offset != joined.offset + joined.size[dim] * joined.stride[dim])
            return NULL;
        joined.size[dim] += piece->size[dim];
    }
    return joined.stride[dim] >= 0 ? ty_from_view(&joined) : NULL;
}

static void join_gradients(const ty_backward *step, int dim)
{
    ty_tensor **pieces = ty_pool_calloc((size_t)step->result_count, sizeof(ty_tensor *));
    for (int i = 0; pieces && i < step->result_count; i++) {
        pieces[i] = step->grad[i] ? step->grad[i] : ty_zeros_like(step->result[i]);
        if (pieces[i]->rank < step->arg[0].tensor->rank)
            pieces[i] = TY_OP("unsqueeze", pieces[i], dim);
    }
    if (!pieces || ty_failure())
        return;
    step->d[0] = already_joined(pieces, step->result_count, dim);
    if (!step->d[0])
        step->d[0] = TY_OP("cat", ty_tensors_value(pieces, step->result_count), dim);
}

static void split_backward(const ty_backward *step)
{
    join_gradients(step, (int)step->arg[2].integer);
}

static void unbind_backward(const ty_backward *step)
{
    join_gradients(step, (int)step->arg[1].integer);
}

#define PIECES .returns = "tensors pieces", .flags = TY_RETURNS_LIST

const ty_operator ty_joins_operators[] = {
    {"cat", "tensors tensors, dim dim=0", "Joins tensors along a dimension.",
     .example = "ty.cat({ ty.ones(2, 3), ty.zeros(1, 3) })", .run = cat, .backward = cat_backward},
    {"stack", "tensors tensors, newdim dim=0", "Joins tensors of one shape along a new dimension.",
     .run = stack, .example = "ty.stack({ ty.ones(3), ty.zeros(3) }, 2)"},
    {"split", "tensor x, int split_size, dim dim=0",
     "Views of split_size along a dimension; the last may be shorter.", PIECES, .run_many = split_evenly,
     .backward = split_backward, .example = "ty.range(1, 6):split({ 2, 4 })[2]"},
    {"split", "tensor x, ints split_size, dim dim=0", "Views of the listed sizes along a dimension.", PIECES,
     .run_many = split_by_list, .backward = split_backward},
    {"chunk", "tensor x, int chunks, dim dim=0",
     "At most `chunks` views of equal size; the last may be shorter.", PIECES, .run_many = chunk,
     .backward = split_backward, .example = "ty.range(1, 6):chunk(3)[2]"},
    {"unbind", "tensor x, dim dim=0", "A view of each position along a dimension, which goes.", PIECES,
     .run_many = unbind, .backward = unbind_backward, .example = "ty.range(1, 6):view(2, 3):unbind(2)[3]"},
    {0},
};
