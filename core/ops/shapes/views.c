/* Operators whose result shares its argument's memory. */
#include "dispatch/common.h"

static ty_tensor *reshape(const ty_value *arg)
{
    return ty_reshape(arg[0].tensor, arg[1].integers, arg[1].count);
}

static ty_tensor *view_with_shape(ty_tensor *x, const int64_t *size, int rank)
{
    ty_tensor *y = ty_reshape(x, size, rank);
    if (ty_failure() || y->storage == x->storage)
        return y;
    if (x->rank < 3 || x->stride[1] != 1)
        return ty_refuse(TY_ERR_SHAPE,
                         "the strides of %s allow no view of shape %s; use reshape, which may copy",
                         ty_describe(x).text, ty_format_shape(size, rank).text);
    y->is_copied_view = true;          /* channels-last was our choice, not the user's */
    if (!ty_this_thread()->recorder) { /* which would take the reference for a tensor that escapes */
        y->storage->original = ty_storage_retain(x->storage);
        y->storage->original_version = ty_storage_version(x->storage);
    }
    return y;
}

static ty_tensor *view(const ty_value *arg)
{
    return view_with_shape(arg[0].tensor, arg[1].integers, arg[1].count);
}

static ty_tensor *view_as(const ty_value *arg)
{
    return view_with_shape(arg[0].tensor, arg[1].tensor->size, arg[1].tensor->rank);
}

static ty_tensor *reshape_as(const ty_value *arg)
{
    return ty_reshape(arg[0].tensor, arg[1].tensor->size, arg[1].tensor->rank);
}

/* Gives dimensions first..last the sizes `middle`. */
static ty_tensor *reshape_between(ty_tensor *x, int first, int last, const int64_t *middle, int count)
{
    int64_t size[2 * TY_MAX_RANK];
    int rank = 0;
    for (int d = 0; d < first; d++)
        size[rank++] = x->size[d];
    for (int i = 0; i < count; i++)
        size[rank++] = middle[i];
    for (int d = last + 1; d < x->rank; d++)
        size[rank++] = x->size[d];
    return ty_reshape(x, size, rank);
}

static ty_tensor *flatten(const ty_value *arg)
{
    ty_tensor *x = arg[0].tensor;
    int first = (int)arg[1].integer;
    int last = (int)arg[2].integer;
    if (first > last)
        return ty_refuse(TY_ERR_ARGUMENT, "start_dim %d comes after end_dim %d", first + ty_origin(),
                         last + ty_origin());
    int64_t merged = x->rank ? ty_product(x->size + first, last - first + 1) : 1;
    return reshape_between(x, first, last, &merged, 1);
}

static ty_tensor *ravel(const ty_value *arg)
{
    return TY_OP("flatten", ty_contiguous(arg[0].tensor));
}

static ty_tensor *unflatten(const ty_value *arg)
{
    ty_tensor *x = arg[0].tensor;
    int dim = (int)arg[1].integer;
    /* Fitted to the one dimension, since any sizes fit a tensor that is empty in another. */
    ty_view line = {.dtype = x->dtype, .rank = 1, .size = {ty_size(x, dim)}, .stride = {1}};
    const ty_tensor *parts = ty_reshape(ty_from_view(&line), arg[2].integers, arg[2].count);
    return reshape_between(x, dim, dim, parts->size, parts->rank);
}

static ty_tensor *unsqueeze(const ty_value *arg)
{
    return reshape_between(arg[0].tensor, (int)arg[1].integer, (int)arg[1].integer - 1, &(int64_t){1}, 1);
}

static ty_tensor *squeeze(const ty_value *arg)
{
    ty_tensor *x = arg[0].tensor;
    ty_dims dims = arg[1].kind == TY_INTEGERS && arg[1].count == 0 ? 0 : ty_dims_of(arg[1], x);
    for (int d = 0; d < x->rank; d++)
        dims &= ~((ty_dims)(x->size[d] != 1) << d);
    return dims ? ty_drop_dims(x, dims) : ty_reshape(x, x->size, x->rank);
}

static ty_tensor *permute(const ty_value *arg)
{
    ty_tensor *x = arg[0].tensor;
    if (arg[1].count != x->rank)
        return ty_refuse(TY_ERR_SHAPE, "%s needs an order of %d dimensions, got %d", ty_describe(x).text,
                         x->rank, arg[1].count);
    ty_selection order = ty_select_all(x);
    for (int d = 0; d < x->rank; d++) {
        order.dim[d] = (int)arg[1].integers[d];
        order.size[d] = x->size[order.dim[d]];
    }
    return ty_select(x, &order);
}

static ty_tensor *transpose(const ty_value *arg)
{
    return ty_transpose(arg[0].tensor, (int)arg[1].integer, (int)arg[2].integer);
}

static ty_tensor *transpose_matrix(const ty_value *arg)
{
    ty_tensor *x = arg[0].tensor;
    if (x->rank > 2)
        return ty_refuse(TY_ERR_SHAPE, "%s is not a matrix; use transpose or permute", ty_describe(x).text);
    return ty_transpose(x, 0, x->rank == 2);
}

static ty_tensor *expand_to(ty_tensor *x, const int64_t *size, int rank)
{
    if (rank > TY_MAX_RANK)
        return ty_check_shape(size, rank), ty_placeholder();
    ty_selection spread = {.rank = rank};
    bool fits = rank >= x->rank;
    for (int d = 0, own = x->rank - rank; fits && d < rank; d++, own++) {
        bool keeps = own >= 0 && (size[d] == -1 || size[d] == x->size[own]);
        fits = keeps || (size[d] >= 0 && (own < 0 || x->size[own] == 1));
        spread.size[d] = keeps ? x->size[own] : size[d];
        spread.step[d] = keeps;
        spread.dim[d] = TY_MAX(own, 0);
    }
    if (!fits)
        return ty_refuse(TY_ERR_SHAPE, "cannot expand %s to %s: only sizes of 1 can grow",
                         ty_describe(x).text, ty_format_shape(size, rank).text);
    return ty_check_shape(spread.size, rank) ? ty_placeholder() : ty_select(x, &spread);
}

static ty_tensor *expand(const ty_value *arg)
{
    return expand_to(arg[0].tensor, arg[1].integers, arg[1].count);
}

static ty_tensor *expand_as(const ty_value *arg)
{
    return expand_to(arg[0].tensor, arg[1].tensor->size, arg[1].tensor->rank);
}

static ty_tensor *stretch(ty_tensor *x, int dim, int64_t start, int64_t length, int64_t step)
{
    if (x->rank == 0)
        return ty_refuse(TY_ERR_SHAPE, "%s has no dimensions", ty_describe(x).text);
    ty_selection part = ty_select_all(x);
    part.start[dim] = start;
    part.size[dim] = length;
    part.step[dim] = length > 1 ? step : 1;
    return ty_select(x, &part);
}

static ty_tensor *narrow(const ty_value *arg)
{
    ty_tensor *x = arg[0].tensor;
    int64_t size = ty_size(x, (int)arg[1].integer);
    int64_t start = arg[2].integer < 0 ? arg[2].integer + size : arg[2].integer;
    int64_t length = arg[3].integer;
    if (start < 0 || length < 0 || length > size - start)
        return ty_refuse(TY_ERR_INDEX, "%lld elements from position %lld do not fit in dimension %d of %s",
                         (long long)length,
                         (long long)(arg[2].integer < 0 ? arg[2].integer : start + ty_origin()),
                         (int)arg[1].integer + ty_origin(), ty_describe(x).text);
    return stretch(x, (int)arg[1].integer, start, length, 1);
}

static ty_tensor *slice(const ty_value *arg)
{
    int64_t size = ty_size(arg[0].tensor, (int)arg[1].integer);
    int64_t start = TY_MIN(TY_MAX(arg[2].integer, 0), size);
    int64_t stop = TY_MIN(TY_MAX(arg[3].integer, start), size);
    int64_t step = arg[4].integer;
    if (step < 1)
        return ty_refuse(TY_ERR_ARGUMENT, "the step must be positive, got %lld", (long long)step);
    return stretch(arg[0].tensor, (int)arg[1].integer, start,
                   stop > start ? (stop - start - 1) / step + 1 : 0, step);
}

static ty_tensor *select_one(const ty_value *arg)
{
    ty_tensor *x = arg[0].tensor;
    int dim = (int)arg[1].integer;
    if (x->rank == 0)
        return ty_refuse(TY_ERR_INDEX, "%s has no dimensions; read it with :item()", ty_describe(x).text);
    ty_selection rest = {.rank = x->rank - 1};
    if (ty_check_position(arg[2].integer, x->size[dim], &rest.start[dim]))
        return ty_placeholder();
    for (int d = 0; d < rest.rank; d++) {
        rest.dim[d] = d + (d >= dim);
        rest.size[d] = x->size[rest.dim[d]];
        rest.step[d] = 1;
    }
    return ty_select(x, &rest);
}

static ty_tensor *unfold(const ty_value *arg)
{
    ty_tensor *x = arg[0].tensor;
    int dim = (int)arg[1].integer;
    int64_t window = arg[2].integer;
    int64_t step = arg[3].integer;
    if (x->rank == 0 || x->rank == TY_MAX_RANK || window < 0 || window > x->size[dim] || step < 1)
        return ty_refuse(TY_ERR_SHAPE,
                         "cannot take windows of %lld in steps of %lld along dimension %d of %s",
                         (long long)window, (long long)step, dim + ty_origin(), ty_describe(x).text);
    ty_selection windows = ty_select_all(x);
    windows.size[dim] = (x->size[dim] - window) / step + 1;
    windows.step[dim] = windows.size[dim] > 1 ? step : 1;
    windows.size[x->rank] = window;
    windows.step[x->rank] = 1;
    windows.dim[windows.rank++] = dim;
    return ty_check_shape(windows.size, windows.rank) ? ty_placeholder() : ty_select(x, &windows);
}

static ty_tensor *as_strided(const ty_value *arg)
{
    ty_tensor *x = arg[0].tensor;
    if (arg[1].count != arg[2].count)
        return ty_refuse(TY_ERR_SHAPE, "got %d sizes but %d strides", arg[1].count, arg[2].count);
    if (ty_check_shape(arg[1].integers, arg[1].count))
        return ty_placeholder();
    int64_t offset = arg[3].kind ? TY_MAX(arg[3].integer, -1) - ty_hidden_offset(x) : x->offset;
    ty_view wanted = {x->storage, offset, x->dtype, arg[1].count};
    int64_t held = x->storage ? (int64_t)(x->storage->bytes / ty_dtype_size(x->dtype)) : INT64_MAX;
    bool fits = wanted.offset >= 0 && wanted.offset <= held;
    for (int d = 0; d < wanted.rank; d++) {
        wanted.size[d] = arg[1].integers[d];
        wanted.stride[d] = arg[2].integers[d];
        fits &=
            wanted.stride[d] >= 0 && (wanted.size[d] <= 1 || wanted.stride[d] <= held / (wanted.size[d] - 1));
    }
    if (!fits || ty_span(&wanted) > held - wanted.offset)
        return ty_refuse(
            TY_ERR_INDEX,
            "sizes %s with strides %s from offset %lld do not lie within a storage of %lld elements",
            ty_format_shape(wanted.size, wanted.rank).text, ty_format_shape(wanted.stride, wanted.rank).text,
            (long long)wanted.offset, (long long)held);
    return ty_restride(x, &wanted);
}

static ty_tensor *detach(const ty_value *arg)
{
    return ty_detach(arg[0].tensor);
}

const ty_operator ty_views_operators[] = {
    {"view", "tensor x, shape size",
     "The same elements in another shape, where the strides allow it. One size may be -1.", .run = view,
     .example = "ty.range(1, 6):view(2, -1)"},
    {"view_as", "tensor x, tensor other", "`view` with other's shape.", .flags = TY_MIXES_DEVICES,
     .run = view_as, .example = "ty.range(1, 6):view_as(ty.randn(2, 3))"},
    {"reshape", "tensor x, shape size",
     "The elements in another shape: a view if possible, else a copy. One size may be -1.",
     .example = "ty.arange(0, 6):reshape(2, -1)", .run = reshape},
    {"reshape_as", "tensor x, tensor other", "`reshape` with other's shape.", .flags = TY_MIXES_DEVICES,
     .run = reshape_as, .example = "ty.range(1, 6):reshape_as(ty.randn(2, 3))"},
    {"flatten", "tensor x, dim start_dim=0, dim end_dim=-1", "Merges a run of dimensions into one.",
     .run = flatten, .example = "ty.zeros(2, 3, 4):flatten(2)"},
    {"ravel", "tensor x", "The elements as a contiguous vector.", .flags = TY_TAKES_COMPLEX, .run = ravel,
     .example = "ty.eye(2):ravel()"},
    {"unflatten", "tensor x, dim dim, shape sizes", "Splits one dimension into several.", .run = unflatten,
     .example = "ty.zeros(2, 6):unflatten(2, { 2, 3 })"},
    {"squeeze", "tensor x, dims dim=none", "Removes dimensions of size 1.", .run = squeeze,
     .example = "ty.zeros(2, 1, 3):squeeze(2)"},
    {"unsqueeze", "tensor x, newdim dim", "Inserts a dimension of size 1.", .run = unsqueeze,
     .example = "ty.tensor({ 3, 1, 2 }):unsqueeze(1)"},
    {"permute", "tensor x, dims dims", "Puts the dimensions in another order.",
     .example = "ty.zeros(2, 3, 4):permute(3, 1, 2)", .run = permute},
    {"transpose", "tensor x, dim dim0, dim dim1", "Swaps two dimensions.", .run = transpose,
     .example = "ty.zeros(2, 3, 4):transpose(1, -1)"},
    {"t", "tensor x", "The transpose of a matrix.", .run = transpose_matrix,
     .example = "ty.range(1, 6):view(2, 3):t()"},
    {"expand", "tensor x, shape size", "Repeats dimensions of size 1 without copying. -1 keeps a size.",
     .run = expand, .example = "ty.tensor({ 3, 1, 2 }):expand(2, -1)"},
    {"broadcast_to", "tensor x, shape size", "Another name for `expand`.", .run = expand,
     .example = "ty.tensor({ 3, 1, 2 }):broadcast_to({ 2, 3 })"},
    {"expand_as", "tensor x, tensor other", "`expand` with other's shape.", .flags = TY_MIXES_DEVICES,
     .run = expand_as, .example = "ty.tensor({ 3, 1, 2 }):expand_as(ty.randn(2, 3))"},
    {"narrow", "tensor x, dim dim, position start, int length",
     "`length` elements along a dimension, from `start`.", .run = narrow,
     .example = "ty.range(1, 6):narrow(1, 2, 3)"},
    {"select", "tensor x, dim dim, position index", "One position along a dimension, which goes.",
     .run = select_one, .example = "ty.range(1, 6):view(2, 3):select(2, -1)"},
    {"slice", "tensor x, dim dim, int start, int stop, int step=1",
     "Every step-th element from offset start up to, but not including, offset stop.", .flags = TY_INTERNAL,
     .run = slice},
    {"unfold", "tensor x, dim dim, int size, int step", "Windows along a dimension, as a new last dimension.",
     .run = unfold, .example = "ty.range(1, 6):unfold(1, 3, 1)"},
    {"as_strided", "tensor x, ints size, ints stride, int storage_offset=none", "Any view of x's storage.",
     .run = as_strided, .example = "ty.range(1, 6):as_strided({ 2, 2 }, { 3, 1 })"},
    {"detach", "tensor x", "The same elements, with no gradient recorded.", .flags = TY_TAKES_QUANTIZED,
     .run = detach, .example = "ty.ones({ 2 }, { requires_grad = true }):detach()"},
    {0},
};
