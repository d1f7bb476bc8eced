/* Joining tensors along a dimension, and cutting them apart. */
#include "backend/on_demand.h"
#include "backend/samples.h"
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

/* Two views of one shape as matrices with dense rows. False if they cannot both be. */
static bool as_rows(ty_view *from, ty_view *to)
{
    int64_t length = 1, rows = 1, step[2] = {0};
    for (ty_dims left = ty_all_dims(to->rank); left;) {
        int d = __builtin_ctz(left); /* the innermost of them */
        for (int other = d + 1; other < to->rank; other++)
            d = left >> other & 1 && to->stride[other] < to->stride[d] ? other : d;
        left &= ~(1U << d);
        if (to->size[d] == 1)
            continue;
        if (rows == 1 && from->stride[d] == length && to->stride[d] == length) {
            length *= to->size[d];
            continue;
        }
        if (rows == 1)
            step[0] = from->stride[d], step[1] = to->stride[d];
        if (from->stride[d] != rows * step[0] || to->stride[d] != rows * step[1])
            return false;
        rows *= to->size[d];
    }
    *from = (ty_view){from->storage, from->offset, from->dtype, 2, {rows, length}, {step[0], 1}};
    *to = (ty_view){to->storage, to->offset, to->dtype, 2, {rows, length}, {step[1], 1}};
    return true;
}

/* All the parts in one task, if they suit it. A recording does better with each on its own. */
static bool copy_together(ty_tensor *y, ty_tensor *const *parts, int count, int dim)
{
    bool suits = !ty_failure() && !ty_this_thread()->recorder && !ty_is_quantized(y->dtype) &&
                 !ty_is_complex(y->dtype);
    ty_operand *operands = suits ? ty_pool_calloc(2 * (size_t)count, sizeof *operands) : NULL;
    int64_t start = 0;
    for (int i = 0; operands && i < count; start += parts[i++]->size[dim]) {
        ty_tensor *part = parts[i];
        if (part->dtype != y->dtype || part->device != y->device || part->is_positions ||
            ty_is_sample(part) || ty_is_on_demand(part) || ty_numel(part) == 0)
            return false;
        ty_operand *from = &operands[i], *to = &operands[count + i];
        *from = ty_operand_of(part), *to = ty_operand_of(y);
        to->offset += start * y->stride[dim], to->size[dim] = part->size[dim];
        if (!as_rows(&from->view, &to->view))
            return false;
    }
    ty_task task = {TY_KERNEL_COPY_ROWS, y->device, "cat", count, count, operands};
    return operands && ty_supports(&task) && ty_run(&task) == TY_OK;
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
    if (copy_together(y, parts, arg[0].count, dim))
        return y;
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

static ty_value split_into_sections(const ty_value *arg)
{
    int64_t size = ty_size(arg[0].tensor, (int)arg[2].integer), count = arg[1].integer;
    if (count < 1 || count > 1 << 24)
        return TY_VALUE(
            ty_refuse(TY_ERR_ARGUMENT, "can make 1 to %d pieces, not %lld", 1 << 24, (long long)count));
    int64_t *lengths = ty_pool_calloc((size_t)count, sizeof *lengths);
    for (int64_t i = 0; lengths && i < count; i++)
        lengths[i] = size / count + (i < size % count);
    return lengths ? TY_OP_MANY("split", arg[0], ty_integers_value(lengths, (int)count), arg[2]) : TY_DEFAULT;
}

static ty_value split_at_cuts(const ty_value *arg)
{
    int64_t size = ty_size(arg[0].tensor, (int)arg[2].integer);
    int count = arg[1].count + 1;
    int64_t *ends = ty_pool_calloc(2 * (size_t)count + 1, sizeof *ends);
    ty_tensor **pieces = ty_pool_calloc((size_t)count, sizeof(ty_tensor *));
    if (!ends || !pieces)
        return TY_DEFAULT;
    int64_t *lengths = ends + count + 1;
    bool ascends = true;
    for (int i = 0; i < count; i++) {
        int64_t end = i < arg[1].count ? arg[1].integers[i] : size;
        ends[i + 1] = end < 0 ? TY_MAX(end + size, 0) : TY_MIN(end, size);
        lengths[i] = ends[i + 1] - ends[i];
        ascends &= lengths[i] >= 0;
    }
    if (ascends) /* one gradient for all pieces */
        return TY_OP_MANY("split", arg[0], ty_integers_value(lengths, count), arg[2]);
    for (int i = 0; i < count; i++)
        pieces[i] = TY_OP("slice", arg[0], arg[2], ends[i], ends[i + 1], 1);
    return ty_tensors_value(pieces, count);
}

static ty_value tensor_split(const ty_value *arg)
{
    if (arg[1].kind != TY_TENSOR)
        return arg[1].kind == TY_INTEGER ? split_into_sections(arg) : split_at_cuts(arg);
    ty_tensor *given = arg[1].tensor;
    if (ty_require_integer(given, "indices_or_sections") ||
        (given->rank && ty_require_rank(given, 1, "indices_or_sections")))
        return TY_DEFAULT;
    if (given->rank == 0)
        return TY_OP_MANY("tensor_split", arg[0], ty_item(given), arg[2]);
    const ty_tensor *cuts = ty_on_host(ty_cast(given, TY_INT64));
    if (ty_failure() || ty_numel(cuts) >= 1 << 24)
        return TY_VALUE(ty_refuse(TY_ERR_ARGUMENT, "can make at most %d pieces", 1 << 24));
    return split_at_cuts(
        TY_VALUES(arg[0], ty_integers_value(ty_view_data(&cuts->view), (int)ty_numel(cuts)), arg[2]));
}

static ty_value split_equally(const ty_value *arg, int dim, int least_rank)
{
    ty_tensor *x = arg[0].tensor;
    if (x->rank < least_rank)
        return TY_VALUE(
            ty_refuse(TY_ERR_SHAPE, "%s has no dimension %d", ty_describe(x).text, dim + ty_origin()));
    if (arg[1].kind == TY_INTEGER && arg[1].integer > 0 && x->size[dim] % arg[1].integer)
        return TY_VALUE(ty_refuse(TY_ERR_SHAPE,
                                  "dimension %d of %s does not divide into %lld pieces; use tensor_split",
                                  dim + ty_origin(), ty_describe(x).text, (long long)arg[1].integer));
    return TY_OP_MANY("tensor_split", x, arg[1], dim);
}

static ty_value hsplit(const ty_value *arg)
{
    return split_equally(arg, arg[0].tensor->rank > 1, 1);
}

static ty_value vsplit(const ty_value *arg)
{
    return split_equally(arg, 0, 2);
}

static ty_value dsplit(const ty_value *arg)
{
    return split_equally(arg, 2, 3);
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
#define ANY_PIECES PIECES | TY_TAKES_COMPLEX
#define EQUAL_SPLIT(name, along) \
    {#name, \
     "tensor x, int indices_or_sections", \
     "`tensor_split` into equal pieces along " along ".", \
     ANY_PIECES, \
     .run_many = (name), \
     .example = "ty.zeros(2, 4, 6):" #name "(2)[1]"}, \
    { \
#name, "tensor x, ints indices_or_sections", "The same, cut after the listed positions.", \
            ANY_PIECES, .run_many = (name) \
    }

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
    {"tensor_split", "tensor x, int indices_or_sections, dim dim=0",
     "Exactly so many views, whose sizes differ by at most one.", ANY_PIECES, .run_many = tensor_split,
     .example = "ty.range(1, 7):tensor_split(3)[1]"},
    {"tensor_split", "tensor x, ints indices_or_sections, dim dim=0",
     "Views, cut after each of the listed positions.", ANY_PIECES, .run_many = tensor_split},
    {"tensor_split", "tensor x, tensor indices_or_sections, dim dim=0",
     "The same for a number or a list in a tensor. Waits for the device.", ANY_PIECES | TY_MIXES_DEVICES,
     .run_many = tensor_split},
    EQUAL_SPLIT(hsplit, "the second dimension, or a vector's only one"),
    EQUAL_SPLIT(vsplit, "the first dimension"),
    EQUAL_SPLIT(dsplit, "the third dimension"),
    {0},
};
