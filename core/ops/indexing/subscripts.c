/* Indexing by integer and bool tensors, several of which pair up. */
#include "ops/geometry.h"
#include "ops/indexing/indirect.h"

#include <inttypes.h>

/* Integer tensors, each for one dimension; the dimensions ascend. */
typedef struct {
    int count;
    int dim[TY_MAX_RANK];
    ty_tensor *index[TY_MAX_RANK];
} subscripts;

/* The same access through one vector of positions along one dimension. */
typedef struct {
    ty_tensor *arranged; /* a view of x whose indexed dimensions are neighbours, from `dim` on */
    int dim;
    ty_shape merged; /* its shape with those as one */
    ty_shape result;
} merged_access;

static ty_tensor *on_device_of(const ty_tensor *x, ty_tensor *other)
{
    return other->device == x->device ? other : TY_OP("to", other, x->device);
}

static ty_status check_mask(const ty_tensor *x, int dim, const ty_tensor *mask)
{
    for (int d = 0; d < mask->rank; d++)
        if (dim + d >= x->rank || mask->size[d] != x->size[dim + d])
            return ty_fail(TY_ERR_SHAPE, "mask %s does not match %s from dimension %d on",
                           ty_describe(mask).text, ty_describe(x).text, dim + ty_origin());
    return TY_OK;
}

static int dims_covered(const ty_tensor *index)
{
    return index->dtype == TY_BOOL ? index->rank : 1;
}

static ty_status add_subscript(subscripts *all, const ty_tensor *x, int dim, ty_tensor *index)
{
    if (dim < (all->count ? all->dim[all->count - 1] + 1 : 0) || dim + dims_covered(index) > x->rank)
        return ty_fail(TY_ERR_INDEX, "too many subscripts for %s", ty_describe(x).text);
    if (index->dtype == TY_UINT8)
        return ty_fail(TY_ERR_DTYPE,
                       "the index %s could be a mask or positions; say which with :bool() or :long()",
                       ty_describe(index).text);
    if (index->dtype == TY_BOOL && index->rank == 0)
        return ty_fail(TY_ERR_INDEX, "a mask of no dimensions must be the only tensor among the subscripts");
    TY_TRY(index->dtype == TY_BOOL ? check_mask(x, dim, index) : ty_require_integer(index, "an index"));
    index = on_device_of(x, index);
    ty_value columns = index->dtype == TY_BOOL ? TY_OP_MANY("nonzero", index, true) : TY_RESULTS(index);
    for (int d = 0; d < dims_covered(index); d++) {
        all->dim[all->count] = dim + d;
        all->index[all->count++] = ty_result(columns, d);
    }
    return ty_failure();
}

/* Without `dims`, the indices take the leading dimensions. */
static ty_status read_subscripts(const ty_tensor *x, ty_value indices, ty_value dims, subscripts *all)
{
    if (indices.count == 0 || (dims.kind && dims.count != indices.count))
        return ty_fail(TY_ERR_ARGUMENT, "needs at least one index, and a dimension for each");
    for (int i = 0; i < indices.count; i++) {
        int dim = dims.kind ? (int)TY_MIN(dims.integers[i], TY_MAX_RANK) : all->count;
        TY_TRY(add_subscript(all, x, dim, indices.tensors[i]));
    }
    return TY_OK;
}

/* `strides` has the distance between the neighbours along each indexed dimension. */
static ty_tensor *merged_positions(const ty_tensor *x, const subscripts *all, const int64_t *strides)
{
    /* A GPU goes on after a fault, so a bad position becomes one that no later kernel will write to. */
    static ty_formula step = {
        .name = "index",
        .inputs = "#outer #index #size #stride #origin",
        .outputs = "y",
        .body = "i = position(index, size, origin); ok = outer >= origin && i == index + where(index < 0, "
                "size, -origin);"
                "y = where(ok, outer + i * stride, -4611686018427387904)"};
    if (all->count == 1)
        return all->index[0];
    ty_value outer = ty_integer_value(ty_origin());
    for (int i = 0; i < all->count; i++)
        outer = TY_VALUE(ty_evaluate(
            &step,
            &(ty_evaluation){TY_INPUTS(outer, all->index[i], x->size[all->dim[i]], strides[i], ty_origin()),
                             .dtype = TY_INT64},
            NULL));
    return outer.tensor;
}

/* As in PyTorch, the result's new dimensions stand where the indexed ones were, or first if those lie apart.
 */
static ty_status merge(ty_tensor *x, const subscripts *all, merged_access *access)
{
    bool neighbours = all->dim[all->count - 1] - all->dim[0] == all->count - 1;
    access->dim = neighbours ? all->dim[0] : 0;
    access->arranged = x;
    for (int i = 0; i < all->count && !neighbours; i++)
        access->arranged = ty_move_dim(access->arranged, all->dim[i], i);
    ty_shape picked = ty_common_shape(all->index, all->count), whole = ty_shape_of(access->arranged);
    int64_t length = ty_product(whole.size + access->dim, all->count);
    if (length == 0 && ty_product(picked.size, picked.rank) > 0)
        return ty_fail(TY_ERR_INDEX, "an indexed dimension of %s is empty, so no position lies in it",
                       ty_describe(x).text);
    access->merged = ty_spliced(whole, access->dim, all->count, &length, 1);
    access->result = ty_spliced(whole, access->dim, all->count, picked.size, picked.rank);
    return ty_failure();
}

static ty_tensor *row_major_positions(const ty_tensor *x, const subscripts *all)
{
    int64_t strides[TY_MAX_RANK];
    for (int i = all->count - 1; i >= 0; i--)
        strides[i] = i == all->count - 1 ? 1 : strides[i + 1] * x->size[all->dim[i + 1]];
    return ty_flat(merged_positions(x, all, strides));
}

static bool merges_as_view(const merged_access *access)
{
    int64_t stride[TY_MAX_RANK];
    return ty_reshaped_strides(&access->arranged->view, access->merged.size, access->merged.rank, stride);
}

/* Reads through one dimension that runs over all the memory of the indexed ones, so that a few elements do
 * not cost a copy of x. The tape knows no such view. */
static ty_tensor *read_by_offsets(const ty_tensor *x, const subscripts *all, const merged_access *access)
{
    const ty_view *arranged = &access->arranged->view;
    ty_view spanning = *arranged;
    spanning.rank = access->merged.rank;
    for (int d = access->dim + 1; d < spanning.rank; d++) {
        spanning.size[d] = arranged->size[d + all->count - 1];
        spanning.stride[d] = arranged->stride[d + all->count - 1];
    }
    spanning.size[access->dim] = spanning.stride[access->dim] = 1;
    for (int d = access->dim; d < access->dim + all->count; d++)
        spanning.size[access->dim] += (arranged->size[d] - 1) * arranged->stride[d];
    return TY_OP("index_select", ty_from_view(&spanning), access->dim,
                 ty_flat(merged_positions(x, all, arranged->stride + access->dim)));
}

static bool is_one_mask(ty_value indices)
{
    return indices.count == 1 && indices.tensors[0]->dtype == TY_BOOL;
}

static int first_dim(const ty_tensor *x, ty_value dims)
{
    return dims.count ? (int)TY_MAX(TY_MIN(dims.integers[0], x->rank), 0) : 0;
}

static ty_shape masked_shape(const ty_tensor *x, int dim, const ty_tensor *mask, int64_t length)
{
    return ty_spliced(ty_shape_of(x), dim, mask->rank, &length, 1);
}

static ty_tensor *read_masked(ty_tensor *x, int dim, ty_tensor *mask)
{
    if (check_mask(x, dim, mask))
        return ty_placeholder();
    return TY_OP("index_select", ty_with_shape(x, masked_shape(x, dim, mask, ty_numel(mask))), dim,
                 ty_flat_nonzero(on_device_of(x, mask)));
}

static ty_tensor *read_indexed(const ty_value *arg)
{
    ty_tensor *x = arg[0].tensor;
    if (is_one_mask(arg[1]))
        return read_masked(x, first_dim(x, arg[2]), arg[1].tensors[0]);
    subscripts all = {0};
    merged_access access;
    if (read_subscripts(x, arg[1], arg[2], &all) || merge(x, &all, &access))
        return ty_placeholder();
    if (!merges_as_view(&access) && !ty_needs_grad(x))
        return ty_with_shape(read_by_offsets(x, &all, &access), access.result);
    ty_tensor *merged = ty_with_shape(access.arranged, access.merged);
    return ty_with_shape(TY_OP("index_select", merged, access.dim, row_major_positions(x, &all)),
                         access.result);
}

/* Values as a tensor of x's kind with at most `rank` dimensions, if dropping leading ones can make it so. */
static ty_tensor *values_for(const ty_tensor *x, ty_tensor *values, int rank)
{
    while (values->rank > rank && values->size[0] == 1)
        values = ty_drop_dims(values, 1);
    return ty_cast(on_device_of(x, values), x->dtype);
}

/* For each element of the flat mask, how many true ones there are up to it, kept within 1..available. The
 * device checks the total, so nothing waits for it. */
static ty_tensor *ranks_in_mask(ty_tensor *mask, int64_t available, bool allow_spare)
{
    static ty_formula formula = {
        .name = "masked_ranks",
        .inputs = "#rank #total #available #spare #origin",
        .outputs = "y",
        .body = "ok = check(mismatch, total == available || (spare && total < available), total, available);"
                "y = ok * max(rank - 1, 0) + origin"};
    ty_tensor *ranks = TY_OP("cumsum", ty_flat(mask), 0);
    ty_value total = ty_numel(mask) ? TY_VALUE(TY_OP("select", ranks, 0, -1)) : ty_integer_value(0);
    return ty_evaluate(&formula,
                       &(ty_evaluation){TY_INPUTS(ranks, total, available, (int)allow_spare, ty_origin()),
                                        .dtype = TY_INT64},
                       NULL);
}

/* Slices along `dim` of `values`, laid out at the mask's true places in x's shape. */
static ty_tensor *spread_over_mask(const ty_tensor *x, int dim, ty_tensor *mask, ty_tensor *values,
                                   bool spare)
{
    int64_t available = ty_size(values, dim - (x->rank - mask->rank + 1));
    values = ty_expanded(values, masked_shape(x, dim, mask, available));
    if (available == 1 && !spare) {
        static const int64_t ones[TY_MAX_RANK] = {1, 1, 1, 1, 1, 1, 1, 1};
        return ty_with_shape(values, ty_spliced(ty_shape_of(values), dim, 1, ones, mask->rank));
    }
    ty_tensor *ranks = ranks_in_mask(mask, available, spare);
    if (available == 0)
        return ty_zeros_like(x);
    return ty_with_shape(TY_OP("index_select", values, dim, ranks), ty_shape_of(x));
}

static ty_tensor *write_masked(ty_tensor *x, int dim, ty_tensor *mask, ty_value values, bool in_place)
{
    if (check_mask(x, dim, mask))
        return ty_placeholder();
    mask = on_device_of(x, mask);
    ty_tensor *where = mask;
    for (int d = dim + mask->rank; d < x->rank; d++)
        where = TY_OP("unsqueeze", where, -1);
    if (values.kind != TY_TENSOR)
        return TY_OP(in_place ? "masked_fill_" : "masked_fill", x, where, values);
    ty_tensor *slices = values_for(x, values.tensor, x->rank - mask->rank + 1);
    ty_tensor *result = TY_OP("where", where, spread_over_mask(x, dim, mask, slices, false), x);
    return in_place ? ty_assign(x, TY_VALUE(result)) : result;
}

static ty_tensor *write_indexed(ty_tensor *x, const subscripts *all, ty_value values, bool accumulate)
{
    merged_access access;
    if (ty_require_writable(x) || merge(x, all, &access))
        return ty_placeholder();
    /* Indexed dimensions that no view can merge are written in a copy. */
    bool direct = merges_as_view(&access);
    ty_tensor *target =
        ty_with_shape(direct ? access.arranged : ty_contiguous(access.arranged), access.merged);
    ty_tensor *index = ty_index_along(target, access.dim, row_major_positions(x, all));
    if (values.kind == TY_TENSOR) {
        ty_tensor *full = ty_expanded(values_for(x, values.tensor, access.result.rank), access.result);
        values.tensor = ty_with_shape(full, ty_shape_of(index));
    }
    ty_scatter(target, (ty_scattering){access.dim, index, values, accumulate}, true);
    if (!direct)
        ty_assign(access.arranged, TY_VALUE(ty_with_shape(target, ty_shape_of(access.arranged))));
    return x;
}

static ty_tensor *index_put(const ty_value *arg, bool in_place)
{
    ty_tensor *x = arg[0].tensor;
    bool accumulate = arg[3].integer;
    if (is_one_mask(arg[1]) && !accumulate)
        return write_masked(x, first_dim(x, arg[4]), arg[1].tensors[0], arg[2], in_place);
    subscripts all = {0};
    if (read_subscripts(x, arg[1], arg[4], &all))
        return ty_placeholder();
    return write_indexed(in_place ? x : TY_OP("clone", x), &all, arg[2], accumulate);
}
TY_BOTH_FORMS(index_put)

static ty_tensor *masked_select(const ty_value *arg)
{
    ty_require_mask(arg[1].tensor, "the mask");
    ty_shape shape = ty_common_shape((ty_tensor *[]){arg[0].tensor, arg[1].tensor}, 2);
    return read_masked(ty_expanded(arg[0].tensor, shape), 0, ty_expanded(arg[1].tensor, shape));
}

static ty_tensor *masked_scatter(const ty_value *arg)
{
    if (ty_require_mask(arg[1].tensor, "the mask") ||
        ty_require_same_dtype(arg[0].tensor, "x", arg[2].tensor, "source"))
        return ty_placeholder();
    ty_shape shape = ty_common_shape((ty_tensor *[]){arg[0].tensor, arg[1].tensor}, 2);
    ty_tensor *x = ty_expanded(arg[0].tensor, shape), *mask = ty_expanded(arg[1].tensor, shape);
    return TY_OP("where", mask, spread_over_mask(x, 0, mask, ty_flat(arg[2].tensor), true), x);
}

#define PUT_ARGS "tensor x, tensors indices, operand values, bool accumulate=false, *, dims dims=none"

const ty_operator ty_subscripts_operators[] = {
    {.name = "index",
     .args = "tensor x, tensors indices, ints dims=none",
     .flags = TY_INTERNAL | TY_MIXES_DEVICES,
     .run = read_indexed,
     .doc = "x[{ indices }], with each index starting at its entry of `dims`, counted from 0."},
    {.name = "index_put",
     .args = PUT_ARGS,
     .flags = TY_MIXES_DEVICES,
     .run = index_put_copy,
     .doc =
         "A copy of x after x[indices] = values, or with the values added if `accumulate`. The indices take "
         "the leading dimensions, or start at the ascending `dims`.",
     .example = "ty.zeros(3):index_put({ ty.tensor({ 3, 1 }):long() }, ty.tensor({ 5, 6 }))"},
    {.name = "index_put_",
     .args = PUT_ARGS,
     .flags = TY_MIXES_DEVICES,
     .run = index_put_in_place,
     .doc = "The in-place form of index_put.",
     .example = "ty.zeros(3):index_put_({ ty.tensor({ 3, 1 }):long() }, ty.tensor({ 5, 6 }))"},
    {.name = "masked_select",
     .args = "tensor x, tensor mask",
     .run = masked_select,
     .doc = "A vector of the elements where the mask is true. Waits for the device.",
     .example = "ty.tensor({ 3, 1, 2 }):masked_select(ty.tensor({ true, false, true }))"},
    {.name = "masked_scatter",
     .args = "tensor x, tensor mask, tensor source",
     .flags = TY_IN_PLACE_TOO,
     .run = masked_scatter,
     .doc = "Puts the first elements of `source`, in order, where the mask is true.",
     .example = "ty.zeros(3):masked_scatter(ty.tensor({ true, false, true }), ty.ones(2))"},
    {0},
};
