/* Quantiles and modes, read off the sorted values. */
#include "ops/geometry.h"

enum { LINEAR, LOWER, HIGHER, MIDPOINT, NEAREST };

static ty_status require_elements(const ty_tensor *x, int dim)
{
    if (ty_size(x, dim) > 0)
        return ty_failure();
    return ty_fail(TY_ERR_SHAPE, "%s has no elements to choose from", ty_describe(x).text);
}

static ty_tensor *count_numbers(ty_tensor *x, int dim)
{
    static ty_formula formula = {"count_numbers", "x", "y'", "y = sum(int(x == x))"};
    return ty_evaluate(&formula, &(ty_evaluation){TY_INPUTS(ty_detach(x)), x->dtype, 1U << dim, {TY_INT64}},
                       NULL);
}

static ty_tensor *read_levels(const ty_tensor *x, ty_value q)
{
    if (q.kind == TY_TENSOR && (q.tensor->rank > 1 || !ty_is_float(q.tensor->dtype)))
        return ty_refuse(TY_ERR_ARGUMENT, "q must be a float or a vector of floats, got %s",
                         ty_describe(q.tensor).text);
    if (q.kind == TY_TENSOR)
        return q.tensor;
    bool is_list = q.kind == TY_REALS;
    const double *levels = is_list ? q.reals : &q.real;
    for (int i = 0; i < (is_list ? q.count : 1); i++)
        if (!(levels[i] >= 0 && levels[i] <= 1))
            return ty_refuse(TY_ERR_ARGUMENT, "q must be from 0 to 1, got %g", levels[i]);
    return is_list ? ty_from_host(x->device, TY_FLOAT64, (int64_t[]){q.count}, 1, levels)
                   : ty_full(x->device, TY_FLOAT64, NULL, 0, q);
}

static ty_tensor *quantiles(const ty_value *arg, bool skips_nan)
{
    /* NaN sorts last, so where it counts every rank is the last. */
    static ty_formula ranks = {
        "quantile", "q #numbers #length #skips #how #origin", "weight below above",
        "valid = check(probability, q >= 0 && q <= 1, 0, 0);"
        "exact = where(skips || numbers == length, where(valid, q, 0) * max(numbers - 1, 0), length - 1);"
        "rank = where(how == 1, floor(exact), where(how == 2, ceil(exact), where(how == 4, round(exact), "
        "exact)));"
        "weight = where(how == 3, 0.5, rank - floor(rank)); below = int(rank) + origin; above = "
        "int(ceil(rank)) + origin"};
    ty_tensor *x = arg[0].tensor, *levels = read_levels(x, arg[1]), *found[3];
    int dim = (int)arg[2].integer, how = (int)arg[4].integer;
    ty_tensor *rows = arg[2].kind && x->rank ? ty_move_dim(x, dim, x->rank - 1) : ty_flat(x);
    if (ty_require_float(x, "x") || require_elements(rows, -1))
        return ty_placeholder();
    int last = rows->rank - 1;
    ty_dtype dtype = rows->size[last] > 1 << 24 ? TY_FLOAT64 : ty_math_dtype(x->dtype);
    ty_evaluation evaluation = {TY_INPUTS(ty_flat(levels), count_numbers(rows, last), rows->size[last],
                                          (int)skips_nan, how, ty_origin()),
                                dtype, .output_dtype = {ty_math_dtype(x->dtype), TY_INT64, TY_INT64}};
    ty_evaluate(&ranks, &evaluation, found);
    ty_tensor *order = TY_OP("argsort", rows, last);
    ty_tensor *y = TY_OP("gather", rows, last, TY_OP("gather", order, last, found[1]));
    if (how == LINEAR || how == MIDPOINT) {
        ty_tensor *above = TY_OP("gather", rows, last, TY_OP("gather", order, last, found[2]));
        y = ty_cast(TY_OP("lerp", y, above, found[0]), x->dtype);
    }
    ty_shape shape = {0};
    for (int d = 0; d < x->rank; d++)
        if (arg[3].integer || (arg[2].kind && d != dim))
            shape.size[shape.rank++] = arg[2].kind && d != dim ? x->size[d] : 1;
    return ty_with_shape(ty_move_dim(y, last, 0), ty_spliced(shape, 0, 0, levels->size, levels->rank));
}

static ty_tensor *quantile(const ty_value *arg)
{
    return quantiles(arg, false);
}

static ty_tensor *nanquantile(const ty_value *arg)
{
    return quantiles(arg, true);
}

/* The elements of x at the places that `ranks` names in its `order`, and their positions. */
static ty_value ranked(const ty_value *arg, ty_tensor *order, ty_tensor *ranks)
{
    ty_tensor *x = arg[0].tensor, *positions = TY_OP("gather", order, arg[1], ranks);
    ty_dims dropped = arg[2].integer || x->rank == 0 || ty_failure() ? 0 : 1U << arg[1].integer;
    return TY_RESULTS(ty_drop_dims(TY_OP("gather", x, arg[1], positions), dropped),
                      ty_drop_dims(positions, dropped));
}

static ty_value nanmedian_along(const ty_value *arg)
{
    static ty_formula middle = {"nanmedian", "#numbers #origin", "y", "y = max(numbers - 1, 0) / 2 + origin"};
    int dim = (int)arg[1].integer;
    if (require_elements(arg[0].tensor, dim))
        return TY_DEFAULT;
    ty_evaluation evaluation = {TY_INPUTS(count_numbers(arg[0].tensor, dim), ty_origin()), TY_INT64};
    return ranked(arg, TY_OP("argsort", arg[0], dim), ty_evaluate(&middle, &evaluation, NULL));
}

static ty_tensor *nanmedian_of_all(const ty_value *arg)
{
    return TY_OP("nanmedian", ty_flat(arg[0].tensor), 0);
}

/* The end of the first longest run among the sorted values. */
static ty_value mode(const ty_value *arg)
{
    static ty_formula starts = {"mode", "x before #place", "y", "y = where(x == before, 0, place)"};
    static ty_formula lengths = {"mode", "#start #place", "y", "y = place - start"};
    ty_tensor *x = arg[0].tensor;
    int dim = (int)arg[1].integer;
    if (require_elements(x, dim))
        return TY_DEFAULT;
    ty_value sorted = TY_OP_MANY("sort", ty_detach(x), dim);
    ty_tensor *values = ty_result(sorted, 0), *place = ty_positions_along(0, ty_size(x, dim), dim, x->rank);
    ty_evaluation marks = {TY_INPUTS(values, TY_OP("roll", values, 1, dim), place), x->dtype,
                           .output_dtype = {TY_INT64}};
    ty_tensor *start = TY_OP("cummax", ty_evaluate(&starts, &marks, NULL), dim);
    ty_tensor *length = ty_evaluate(&lengths, &(ty_evaluation){TY_INPUTS(start, place), TY_INT64}, NULL);
    return ranked(arg, ty_result(sorted, 1), TY_OP("argmax", length, dim, true));
}

#define OPTIONS \
    " q, dim dim=none, bool keepdim=false, *, linear|lower|higher|midpoint|nearest interpolation=linear"
#define QUANTILE_ROWS(name, doc, call) \
    {#name, "tensor x, real" OPTIONS, (doc), .run = (name), .example = (call)}, \
        {#name, "tensor x, reals" OPTIONS, "The same for a list of levels, which lead the result.", \
         .run = (name)}, \
    { \
#name, "tensor x, tensor" OPTIONS, "The same for a tensor of them.", .run = (name) \
    }
#define RANKING .returns = "tensor values, tensor positions"

const ty_operator ty_quantiles_operators[] = {
    QUANTILE_ROWS(quantile, "The value that the share q of the elements lies below, or NaN if any is.",
                  "ty.randn(100):quantile({ 0.25, 0.5, 0.75 })"),
    QUANTILE_ROWS(nanquantile, "The quantile of the elements that are not NaN.",
                  "ty.tensor({ 1, 0 / 0, 2 }):nanquantile(0.5)"),
    {"nanmedian", "tensor x", "The median of the elements that are not NaN.", .run = nanmedian_of_all,
     .example = "ty.tensor({ 1, 0 / 0, 2, 5 }):nanmedian()"},
    {"nanmedian", "tensor x, dim dim, bool keepdim=false", "The same along `dim`.", RANKING,
     .run_many = nanmedian_along},
    {"mode", "tensor x, dim dim=-1, bool keepdim=false",
     "The most frequent value along `dim`, the smallest of several, and its last position.", RANKING,
     .run_many = mode, .example = "ty.tensor({ 3, 1, 3 }):mode()"},
    {0},
};
