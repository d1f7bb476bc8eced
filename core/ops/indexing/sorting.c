/* Sorting, and what follows from order: top k, medians and binary search. */
#include "backend/host.h"
#include "ops/geometry.h"

#include <inttypes.h>

typedef struct {
    ty_tensor *values, *positions;
} ranking;

static ty_value both(ranking r)
{
    return TY_RESULTS(r.values, r.positions);
}

static ranking sort_rows(ty_tensor *rows, ty_dtype original, int64_t skipped, int64_t kept, bool descending)
{
    int64_t size[] = {ty_size(rows, 0), kept};
    ranking r = {ty_empty(rows->device, rows->dtype, size, 2), ty_empty(rows->device, TY_INT64, size, 2)};
    ty_operand operands[] = {ty_operand_of(rows), ty_operand_of(r.values), ty_operand_of(r.positions)};
    ty_run(&(ty_task){.kernel = TY_KERNEL_SORT,
                      .device = rows->device,
                      .name = "sort",
                      .input_count = 1,
                      .output_count = 2,
                      .operand = operands,
                      .as.sort = {descending, ty_origin(), skipped, original}});
    return r;
}

/* In order along `dim`, the `kept` that follow the `skipped`. */
static ranking rank_along(ty_tensor *x, int dim, int64_t skipped, int64_t kept, bool descending)
{
    int last = TY_MAX(x->rank - 1, 0);
    ty_tensor *moved = ty_contiguous(ty_cast(ty_move_dim(ty_detach(x), dim, last), ty_math_dtype(x->dtype)));
    ranking r = sort_rows(TY_RESHAPE(moved, ty_product(moved->size, last), ty_size(x, dim)), x->dtype,
                          skipped, kept, descending);
    ty_shape shape = ty_resized(moved, last, kept);
    r.positions = ty_contiguous(ty_move_dim(ty_with_shape(r.positions, shape), last, dim));
    if (ty_needs_grad(x))
        r.values = TY_OP("gather", x, dim, r.positions);
    else
        r.values = ty_contiguous(ty_cast(ty_move_dim(ty_with_shape(r.values, shape), last, dim), x->dtype));
    return r;
}

static ty_value sort(const ty_value *arg)
{
    int dim = (int)arg[1].integer;
    return both(rank_along(arg[0].tensor, dim, 0, ty_size(arg[0].tensor, dim), arg[2].integer));
}

static ty_tensor *argsort(const ty_value *arg)
{
    return ty_result(TY_OP_MANY("sort", ty_detach(arg[0].tensor), arg[1], arg[2]), 1);
}

static ty_tensor *msort(const ty_value *arg)
{
    return TY_OP("sort", arg[0], 0);
}

static ty_status check_k(const ty_tensor *x, int dim, int64_t k, int64_t least)
{
    if (k < least || k > ty_size(x, dim))
        return ty_fail(TY_ERR_ARGUMENT,
                       "k must be from %" PRId64 " to %" PRId64 " for dimension %d of %s, got %" PRId64,
                       least, ty_size(x, dim), dim + ty_origin(), ty_describe(x).text, k);
    return TY_OK;
}

static ty_value topk(const ty_value *arg)
{
    int dim = (int)arg[2].integer;
    if (check_k(arg[0].tensor, dim, arg[1].integer, arg[0].tensor->rank == 0))
        return TY_DEFAULT;
    return both(rank_along(arg[0].tensor, dim, 0, arg[1].integer, arg[3].integer));
}

static ty_tensor *kth_position(ty_tensor *x, int dim, int64_t k)
{
    return rank_along(ty_detach(x), dim, k - 1, 1, false).positions;
}

static ty_value picked(ty_tensor *x, int dim, ty_tensor *positions, bool keepdim)
{
    ty_dims dropped = keepdim || x->rank == 0 ? 0 : 1U << dim;
    return TY_RESULTS(ty_drop_dims(TY_OP("gather", x, dim, positions), dropped),
                      ty_drop_dims(positions, dropped));
}

static ty_value kthvalue(const ty_value *arg)
{
    ty_tensor *x = arg[0].tensor;
    int dim = (int)arg[2].integer;
    if (check_k(x, dim, arg[1].integer, 1))
        return TY_DEFAULT;
    return picked(x, dim, kth_position(x, dim, arg[1].integer), arg[3].integer);
}

static ty_value median_along(const ty_value *arg)
{
    ty_tensor *x = arg[0].tensor;
    int dim = (int)arg[1].integer;
    if (ty_size(x, dim) == 0)
        return TY_VALUE(
            ty_refuse(TY_ERR_SHAPE, "%s has no elements to take a median of", ty_describe(x).text));
    ty_tensor *middle = kth_position(x, dim, (ty_size(x, dim) + 1) / 2);
    if (ty_is_float(x->dtype)) {
        ty_value top = TY_OP_MANY("max", ty_detach(x), dim, true);
        middle = TY_OP("where", TY_OP("isnan", ty_result(top, 0)), ty_result(top, 1), middle);
    }
    return picked(x, dim, middle, arg[2].integer);
}

static ty_tensor *median_of_all(const ty_value *arg)
{
    static ty_formula unless_nan = {"median", "x middle", "y'",
                                    "top = amax(x); y = where(top == top, middle, top)"};
    ty_tensor *x = ty_flat(arg[0].tensor);
    int64_t count = ty_numel(x);
    if (count == 0 || !ty_is_eager_on_host(x) || ty_needs_grad(x) || x->dtype != ty_math_dtype(x->dtype))
        return TY_OP("median", x, 0);
    ty_tensor *row = ty_contiguous(TY_RESHAPE(x, 1, count));
    ty_tensor *middle = sort_rows(row, x->dtype, (count - 1) / 2, 1, false).values;
    if (ty_is_float(x->dtype))
        middle = ty_evaluate(&unless_nan, &(ty_evaluation){TY_INPUTS(row, middle), x->dtype, 3}, NULL);
    return ty_drop_dims(middle, 3);
}

/* Once the answer is found, further steps of 1 leave it alone. */
#define HALVE \
    "next = min(found + step, size); edge = at(row, next * stride - stride); step = max(shift_right(step, " \
    "1), 1);" \
    "before = where(value == value, where(right, edge <= value, edge < value), right || edge == edge);" \
    "found = where(before, next, found);"
#define THREE_BITS HALVE HALVE HALVE
#define SIX_BITS THREE_BITS THREE_BITS
#define SEARCH(bits) \
    { \
        "searchsorted", "row value #so_far #first_step #size #stride right #origin", "y", \
            "found = so_far - origin; step = first_step;" bits "y = found + origin" \
    }

/* Each pass finds up to twelve bits of the answer. NaN sorts last, as it does in `sort`. */
static ty_tensor *search(ty_tensor *sorted, ty_tensor *values, bool right)
{
    static ty_formula passes[] = {SEARCH(THREE_BITS), SEARCH(SIX_BITS), SEARCH(SIX_BITS THREE_BITS),
                                  SEARCH(SIX_BITS SIX_BITS)};
    int64_t size = ty_size(sorted, -1);
    ty_dtype dtype = ty_promote(sorted->dtype, values->dtype);
    if (size == 0)
        return ty_full(values->device, TY_INT64, values->size, values->rank, TY_VALUE(ty_origin()));
    ty_tensor *found = ty_empty(values->device, TY_INT64, values->size, values->rank);
    ty_tensor *row =
        ty_detach(sorted->rank > 1 ? TY_OP("narrow", sorted, -1, 0, 1) : TY_OP("select", sorted, 0, 0));
    ty_value so_far = TY_VALUE(ty_origin());
    for (int bit = 63 - __builtin_clzll((uint64_t)size); bit >= 0; bit -= 12, so_far = TY_VALUE(found))
        ty_evaluate(&passes[TY_MIN(bit / 3, 3)],
                    &(ty_evaluation){TY_INPUTS(row, ty_detach(values), so_far, (int64_t)1 << bit, size,
                                               sorted->stride[sorted->rank - 1], (int)right, ty_origin()),
                                     .dtype = dtype, .into = {found}},
                    NULL);
    return found;
}

static ty_tensor *as_tensor_beside(const ty_tensor *sorted, ty_value values)
{
    if (values.kind == TY_TENSOR)
        return values.tensor;
    ty_dtype dtype = ty_is_float(sorted->dtype) ? sorted->dtype
                     : values.kind == TY_REAL   ? TY_FLOAT64
                                                : TY_INT64;
    return ty_full(sorted->device, dtype, NULL, 0, values);
}

static ty_tensor *searchsorted(const ty_value *arg)
{
    enum { RIGHT = 2, SIDE, SORTER, OUT_INT32 };
    ty_tensor *sorted = arg[0].tensor, *values = as_tensor_beside(sorted, arg[1]),
              *sorter = arg[SORTER].tensor;
    bool fits = sorted->rank == 1 || (sorted->rank > 1 && sorted->rank == values->rank);
    for (int d = 0; fits && d < sorted->rank - 1; d++)
        fits = sorted->size[d] == values->size[d];
    if (!fits)
        return ty_refuse(TY_ERR_SHAPE, "%s must be a vector, or match %s in all but the last dimension",
                         ty_describe(sorted).text, ty_describe(values).text);
    if (arg[RIGHT].integer && arg[SIDE].kind && !arg[SIDE].integer)
        return ty_refuse(TY_ERR_ARGUMENT, "right is true, but side is \"left\"");
    if (sorter && !ty_same_shape(&sorter->view, &sorted->view))
        return ty_refuse(TY_ERR_SHAPE, "sorter %s must have the shape of %s", ty_describe(sorter).text,
                         ty_describe(sorted).text);
    if (sorter)
        sorted = TY_OP("gather", ty_detach(sorted), -1, sorter);
    if (ty_failure())
        return ty_placeholder();
    ty_tensor *found = search(sorted, values, arg[RIGHT].integer || arg[SIDE].integer);
    return arg[OUT_INT32].integer ? ty_cast(found, TY_INT32) : found;
}

static ty_tensor *bucketize(const ty_value *arg)
{
    ty_require_rank(arg[1].tensor, 1, "boundaries");
    return TY_OP("searchsorted", arg[1], arg[0], arg[2], TY_DEFAULT, TY_DEFAULT, arg[3]);
}

#define SORT_ARGS "tensor x, dim dim=-1, bool descending=false, *, bool stable=true"
#define RANKING "tensor values, tensor positions"

const ty_operator ty_sorting_operators[] = {
    {.name = "sort",
     .args = SORT_ARGS,
     .run_many = sort,
     .returns = RANKING,
     .doc = "Sorts along `dim`. The sort is always stable, and NaN is the largest value.",
     .example = "ty.tensor({ 3, 1, 2 }):sort({ descending = true })"},
    {.name = "argsort",
     .args = SORT_ARGS,
     .run = argsort,
     .returns = "tensor positions",
     .doc = "The positions that sort x along `dim`.",
     .example = "ty.tensor({ 3, 1, 2 }):argsort()"},
    {"msort", "tensor x", "The values of x, sorted along the first dimension.", .run = msort,
     .example = "ty.randn(3, 2):msort()"},
    {.name = "topk",
     .args = "tensor x, int k, dim dim=-1, bool largest=true, bool sorted=true",
     .run_many = topk,
     .returns = RANKING,
     .doc = "The k largest or smallest elements along `dim`, always in order.",
     .example = "ty.tensor({ 3, 1, 2 }):topk(2)"},
    {.name = "kthvalue",
     .args = "tensor x, int k, dim dim=-1, bool keepdim=false",
     .run_many = kthvalue,
     .returns = RANKING,
     .doc = "The k-th smallest element along `dim`.",
     .example = "ty.tensor({ 3, 1, 2 }):kthvalue(2)"},
    {.name = "median",
     .args = "tensor x",
     .run = median_of_all,
     .doc = "The middle element, the lower of two, or NaN if any is.",
     .example = "ty.tensor({ 3, 1, 2 }):median()"},
    {.name = "median",
     .args = "tensor x, dim dim, bool keepdim=false",
     .run_many = median_along,
     .returns = RANKING,
     .doc = "The middle elements along `dim`."},
    {.name = "searchsorted",
     .args = "tensor sorted_sequence, operand values, *, bool right=false, left|right side=none, tensor "
             "sorter=none, bool out_int32=false",
     .flags = TY_NO_METHOD,
     .run = searchsorted,
     .returns = "tensor positions",
     .doc =
         "The position at which each value would be inserted to keep the last dimension sorted: before its "
         "equals, or after them if `right` or `side` says so. `sorter` is the argsort of a sequence that is "
         "not sorted itself.",
     .example = "ty.searchsorted(ty.tensor({ 1, 3, 5 }), ty.tensor({ 0, 4 }))"},
    {.name = "bucketize",
     .args = "operand x, tensor boundaries, *, bool right=false, bool out_int32=false",
     .run = bucketize,
     .returns = "tensor positions",
     .doc = "The bucket of each element, where the sorted `boundaries` separate the buckets.",
     .example = "ty.bucketize(ty.tensor({ 0, 4 }), ty.tensor({ 1, 3, 5 }))"},
    {0},
};
