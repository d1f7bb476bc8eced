/* Reductions that skip NaN, and covariances. */
#include "ops/geometry.h"

static ty_tensor *skipping_nan(ty_formula *formula, const ty_value *arg)
{
    ty_tensor *x = arg[3].kind ? ty_cast(arg[0].tensor, arg[3].dtype) : arg[0].tensor;
    ty_dims dims = ty_dims_of(arg[1], x);
    ty_require_float(x, "x");
    ty_tensor *y = ty_evaluate(formula, &(ty_evaluation){TY_INPUTS(x), ty_precise_dtype(x), dims}, NULL);
    return arg[2].integer || ty_failure() ? y : ty_drop_dims(y, dims);
}

static ty_tensor *nansum(const ty_value *arg)
{
    static ty_formula formula = {"nansum", "x", "y'", "y = sum(where(x == x, x, 0))"};
    ty_tensor *x = arg[0].tensor;
    if (ty_is_float(x->dtype) && (!arg[3].kind || ty_is_float(arg[3].dtype)))
        return skipping_nan(&formula, arg);
    return TY_OP("sum", ty_is_float(x->dtype) ? TY_OP("masked_fill", x, TY_OP("isnan", x), 0) : x, arg[1],
                 arg[2], arg[3]);
}

static ty_tensor *nanmean(const ty_value *arg)
{
    static ty_formula formula = {"nanmean", "x", "y'",
                                 "known = sum(int(x == x)); y = sum(where(x == x, x, 0)) / known",
                                 "d_x = where(x == x, g / known, 0)"};
    return skipping_nan(&formula, arg);
}

static ty_value aminmax(const ty_value *arg)
{
    return TY_RESULTS(TY_OP("amin", arg[0], arg[1], arg[2]), TY_OP("amax", arg[0], arg[1], arg[2]));
}

static ty_tensor *observation_weights(const ty_tensor *rows, ty_tensor *given, const char *what)
{
    static ty_formula checked = {"cov", "w", "y", "y = w * check(weights, w >= 0 && w < inf, 0, 0)"};
    if (given->rank > 1 || ty_numel(given) != rows->size[1])
        return ty_refuse(TY_ERR_SHAPE, "%s %s must have one weight for each of %lld observations", what,
                         ty_describe(given).text, (long long)rows->size[1]);
    return ty_evaluate(&checked, &(ty_evaluation){TY_INPUTS(ty_flat(given)), ty_part_dtype(rows->dtype)},
                       NULL);
}

/* In float32 or better. */
static ty_tensor *covariances(ty_tensor *x, int64_t correction, ty_tensor *counts, ty_tensor *importances)
{
    static ty_formula centred = {
        "cov", "x w a correction", "apart scaled",
        "total = sum(w * a); apart = x - sum(x * w * a) / total;"
        "scaled = apart * w * a / max(total - correction * sum(w * a * a) / total, 0)"};
    if (x->rank > 2)
        return ty_refuse(TY_ERR_SHAPE, "x must be [variables, observations] or a vector, got %s",
                         ty_describe(x).text);
    if (counts && ty_require_integer(counts, "fweights"))
        return ty_placeholder();
    ty_tensor *rows =
        ty_cast(TY_RESHAPE(x, ty_size(x, -2), ty_size(x, -1)), ty_promote(x->dtype, TY_FLOAT32));
    if (ty_failure())
        return rows;
    ty_value w = counts ? TY_VALUE(observation_weights(rows, counts, "fweights")) : TY_VALUE(1);
    ty_value a = importances ? TY_VALUE(observation_weights(rows, importances, "aweights")) : TY_VALUE(1);
    ty_tensor *parts[2];
    ty_evaluate(&centred, &(ty_evaluation){TY_INPUTS(rows, w, a, correction), rows->dtype, 1U << 1}, parts);
    return TY_OP("mm", parts[0], TY_OP("adjoint", parts[1]));
}

static ty_tensor *as_result_for(const ty_tensor *x, ty_tensor *matrix)
{
    return ty_cast(TY_OP("squeeze", matrix), ty_is_inexact(x->dtype) ? x->dtype : TY_FLOAT32);
}

static ty_tensor *cov(const ty_value *arg)
{
    ty_tensor *x = arg[0].tensor, *importances = arg[3].tensor;
    if (importances && ty_is_half(x->dtype))
        x = ty_cast(x, ty_promote(x->dtype, importances->dtype));
    return as_result_for(x, covariances(x, arg[1].integer, arg[2].tensor, importances));
}

static ty_tensor *corrcoef(const ty_value *arg)
{
    static ty_formula formula = {"corrcoef", "c a b", "y", "y = c / sqrt(a) / sqrt(b)"};
    ty_tensor *c = covariances(arg[0].tensor, 1, NULL, NULL),
              *variances = TY_OP("real", TY_OP("diagonal", c));
    ty_evaluation evaluation = {TY_INPUTS(c, TY_OP("unsqueeze", variances, 1), variances), c->dtype};
    ty_tensor *y = ty_evaluate(&formula, &evaluation, NULL);
    return as_result_for(arg[0].tensor, ty_is_complex(y->dtype) ? y : TY_OP("clamp", y, -1, 1));
}

#define OVER_DIMS "tensor x, dims dim=none, bool keepdim=false, *, dtype dtype=none"

const ty_operator ty_statistics_operators[] = {
    {"nansum", OVER_DIMS, "The sum of the elements that are not NaN.", .run = nansum,
     .example = "ty.tensor({ 1, 0 / 0, 2 }):nansum()"},
    {"nanmean", OVER_DIMS, "The mean of the elements that are not NaN.", .run = nanmean,
     .example = "ty.tensor({ 1, 0 / 0, 2 }):nanmean()"},
    {"aminmax", "tensor x, *, dim dim=none, bool keepdim=false", "The smallest and the largest elements.",
     .returns = "tensor min, tensor max", .run_many = aminmax,
     .example = "ty.randn(2, 3):aminmax({ dim = 2 })"},
    {"cov", "tensor x, *, int correction=1, tensor fweights=none, tensor aweights=none",
     "The covariance matrix of x's rows. `fweights` says how often each column was observed, and `aweights` "
     "how "
     "much it counts.",
     .flags = TY_AUTOCAST_FLOAT, .run = cov, .example = "ty.randn(3, 100):cov()"},
    {"corrcoef", "tensor x", "The matrix of Pearson's correlations between x's rows.",
     .flags = TY_AUTOCAST_FLOAT, .run = corrcoef, .example = "ty.randn(3, 100):corrcoef()"},
    {0},
};
