/* Reductions other than sums and means. */
#include "ops/geometry.h"

#include <math.h>

/* The arguments that most reductions share. */
typedef struct {
    ty_tensor *x;
    ty_dims dims;
    bool keepdim;
} reduction;

static reduction over(ty_tensor *x, ty_value dims, ty_value keepdim)
{
    return (reduction){x, ty_dims_of(dims, x), keepdim.integer};
}

static ty_tensor *finish(reduction r, ty_tensor *result)
{
    return r.keepdim || ty_failure() ? result : ty_drop_dims(result, r.dims);
}

/* Runs a formula of x and one number. */
static ty_tensor *reduce(ty_formula *formula, reduction r, double number, ty_dtype dtype)
{
    return finish(r, ty_evaluate(formula,
                                 &(ty_evaluation){TY_INPUTS(r.x, number), .dtype = dtype, .reduced = r.dims},
                                 NULL));
}

#define REDUCTION(title, value, gradient) \
    { \
        .name = (title), .inputs = "x p", .outputs = "y'", .body = (value), .grad = (gradient) \
    }

/* ---- Extremes ---- */

static ty_status require_elements(reduction r)
{
    for (int d = 0; d < r.x->rank; d++)
        if (r.dims >> d & 1 && r.x->size[d] == 0)
            return ty_fail(TY_ERR_SHAPE,
                           "dimension %d of %s is empty, so it has no largest or smallest element",
                           d + ty_origin(), ty_describe(r.x).text);
    return TY_OK;
}

#define SHARED_AMONG_TIES "tie = x == y || x != x; d_x = where(tie, g / sum(tie), 0)"

static ty_tensor *extreme(reduction r, bool largest)
{
    static ty_formula formulas[] = {REDUCTION("amin", "y = amin(x)", SHARED_AMONG_TIES),
                                    REDUCTION("amax", "y = amax(x)", SHARED_AMONG_TIES)};
    return require_elements(r) ? ty_placeholder() : reduce(&formulas[largest], r, 0, r.x->dtype);
}

#define LOCATED(title) \
    { \
        .name = (title), .inputs = "x #place #beyond", .outputs = "y' first'", \
        .body = "y = " title "(x); first = amin(where(int(x == y || x != x), place, beyond))", \
        .grad = "d_x = where(real(place == first), g, 0)" \
    }

/* The extreme value and the first position, in row-major order of the reduced dimensions, that holds it. */
static ty_value located_extreme(reduction r, bool largest)
{
    static ty_formula formulas[] = {LOCATED("amin"), LOCATED("amax")};
    if (require_elements(r))
        return TY_DEFAULT;
    int64_t size[TY_MAX_RANK];
    for (int d = 0; d < r.x->rank; d++)
        size[d] = r.dims >> d & 1 ? r.x->size[d] : 1;
    ty_tensor *outputs[TY_MAX_FORMULA_OUTPUTS];
    ty_evaluate(&formulas[largest],
                &(ty_evaluation){TY_INPUTS(r.x, ty_positions(ty_origin(), size, NULL, r.x->rank), INT64_MAX),
                                 .dtype = r.x->dtype, .reduced = r.dims, .output_dtype = {[1] = TY_INT64}},
                outputs);
    return ty_failure() ? TY_DEFAULT : TY_RESULTS(finish(r, outputs[0]), finish(r, outputs[1]));
}

#define EXTREME_FUNCTIONS(name, largest) \
    static ty_tensor *run_a##name(const ty_value *arg) \
    { \
        return extreme(over(arg[0].tensor, arg[1], arg[2]), largest); \
    } \
    static ty_tensor *name##_of_all(const ty_value *arg) \
    { \
        return extreme((reduction){arg[0].tensor, ty_all_dims(arg[0].tensor->rank), false}, largest); \
    } \
    static ty_value name##_along(const ty_value *arg) \
    { \
        return located_extreme(over(arg[0].tensor, arg[1], arg[2]), largest); \
    } \
    static ty_tensor *name##_of_two(const ty_value *arg) \
    { \
        return TY_OP(#name "imum", arg[0], arg[1]); \
    } \
    static ty_tensor *run_arg##name(const ty_value *arg) \
    { \
        return ty_result(located_extreme(over(ty_detach(arg[0].tensor), arg[1], arg[2]), largest), 1); \
    }

EXTREME_FUNCTIONS(max, true)
EXTREME_FUNCTIONS(min, false)

/* ---- Truth and products ---- */

static ty_tensor *test_elements(ty_formula *formula, const ty_value *arg, ty_dtype result)
{
    reduction r = over(ty_detach(arg[0].tensor), arg[1], arg[2]);
    return finish(r, ty_evaluate(formula,
                                 &(ty_evaluation){TY_INPUTS(r.x, 0), .dtype = r.x->dtype, .reduced = r.dims,
                                                  .output_dtype = {result}},
                                 NULL));
}

static ty_tensor *any(const ty_value *arg)
{
    static ty_formula formula = REDUCTION("any", "y = sum(x != 0) != 0", NULL);
    return test_elements(&formula, arg, TY_BOOL);
}

static ty_tensor *all(const ty_value *arg)
{
    static ty_formula formula = REDUCTION("all", "y = sum(x == 0) == 0", NULL);
    return test_elements(&formula, arg, TY_BOOL);
}

static ty_tensor *count_nonzero(const ty_value *arg)
{
    static ty_formula formula = REDUCTION("count_nonzero", "y = sum(int(x != 0))", NULL);
    return test_elements(&formula, arg, TY_INT64);
}

static ty_tensor *prod(const ty_value *arg)
{
    /* Zeros are set aside, not divided by. `lone` is 0, but carries the second derivative of a single one. */
    static ty_formula formula = REDUCTION(
        "prod", "y = prod(x)",
        "zero = x == 0; safe = where(zero, 1, x); own = where(zero, x, 0); others = sum(zero) - zero;"
        "lone = where(others == 1, sum(own) - own, 0);"
        "d_x = g * (prod(safe) / safe) * where(others == 0, 1, lone)");
    ty_tensor *x = arg[3].kind ? ty_cast(arg[0].tensor, arg[3].dtype) : arg[0].tensor;
    ty_dtype dtype = arg[3].kind ? x->dtype : ty_is_float(x->dtype) ? ty_precise_dtype(x) : TY_INT64;
    return reduce(&formula, over(x, arg[1], arg[2]), 0, dtype);
}

static ty_tensor *logsumexp(const ty_value *arg)
{
    static ty_formula formula = REDUCTION("logsumexp",
                                          "top = detach(amax(x)); shift = where(abs(top) == inf, 0, top);"
                                          "e = exp(x - shift); total = sum(e); y = log(total) + shift",
                                          "d_x = g * e / total");
    ty_tensor *x = arg[0].tensor;
    return reduce(&formula, over(x, arg[1], arg[2]), 0,
                  ty_is_float(x->dtype) ? ty_precise_dtype(x) : TY_FLOAT32);
}

/* ---- Spread ---- */

/* The second pass also takes out the rounding error of the first, which matters far from zero. */
#define VARIANCE \
    "rough = x - mean(x); drift = mean(rough); freedom = max(count - p, 0);" \
    "variance = max(sum(rough * rough) - drift * sum(rough), 0) / freedom;"

static ty_tensor *spread(const ty_value *arg, bool root)
{
    static ty_formula formulas[] = {
        REDUCTION("var", VARIANCE "y = variance", "d_x = 2 * g * (rough - drift) / freedom"),
        REDUCTION("std", VARIANCE "y = sqrt(variance)",
                  "d_x = where(y == 0, 0, g * (rough - drift) / (freedom * where(y == 0, 1, y)))"),
    };
    ty_tensor *x = arg[0].tensor;
    if (ty_require_float(x, "x"))
        return ty_placeholder();
    double correction = arg[4].kind ? arg[4].real : (double)arg[2].integer;
    return reduce(&formulas[root], over(x, arg[1], arg[3]), correction, x->dtype);
}

static ty_tensor *var(const ty_value *arg)
{
    return spread(arg, false);
}

static ty_tensor *std(const ty_value *arg)
{
    return spread(arg, true);
}

static ty_value var_mean(const ty_value *arg)
{
    return TY_RESULTS(var(arg), TY_OP("mean", arg[0], arg[1], arg[3]));
}

static ty_value std_mean(const ty_value *arg)
{
    return TY_RESULTS(std(arg), TY_OP("mean", arg[0], arg[1], arg[3]));
}

static ty_tensor *norm(const ty_value *arg)
{
    static ty_formula zero = REDUCTION("norm", "y = sum(x != 0)", "d_x = 0 * g");
    static ty_formula one = REDUCTION("norm", "y = sum(abs(x))", NULL);
    static ty_formula two =
        REDUCTION("norm", "y = sqrt(sum(x * x))", "d_x = where(y == 0, 0, g * (x / where(y == 0, 1, y)))");
    static ty_formula general = REDUCTION("norm", "y = pow(sum(pow(abs(x), p)), 1 / p)",
                                          "flat = x == 0 || y == 0; ratio = where(flat, 1, abs(x) / y);"
                                          "d_x = where(flat, 0, where(x < 0, -g, g) * pow(ratio, p - 1))");
    double p = arg[1].real;
    if (ty_require_float(arg[0].tensor, "x"))
        return ty_placeholder();
    reduction r = over(arg[0].tensor, arg[2], arg[3]);
    if (isinf(p)) {
        r.x = TY_OP("abs", r.x);
        return extreme(r, p > 0);
    }
    return reduce(p == 2 ? &two : p == 1 ? &one : p == 0 ? &zero : &general, r, p, ty_precise_dtype(r.x));
}

#define OVER_DIMS "tensor x, dims dim=none, bool keepdim=false"
#define SPREAD_ARGS "tensor x, dims dim=none, bool unbiased=true, bool keepdim=false, *, real correction=none"

#define EXTREME_ROWS(which, word) \
    {.name = #which, \
     .args = "tensor x", \
     .run = which##_of_all, \
     .doc = "The " word " element, or NaN if any is."}, \
        {.name = #which, \
         .args = "tensor x, dim dim, bool keepdim=false", \
         .run_many = which##_along, \
         .returns = "tensor values, tensor positions", \
         .doc = "The " word " elements along `dim`, and the first position of each.", \
         .example = "ty.randn(2, 3):" #which "(2)"}, \
        {.name = #which, \
         .args = "tensor x, tensor other", \
         .run = which##_of_two, \
         .doc = "The same as " #which "imum."}, \
        {.name = "a" #which, \
         .args = OVER_DIMS, \
         .run = run_a##which, \
         .doc = "The " word " elements over any dimensions. Ties share the gradient.", \
         .example = "ty.randn(2, 3, 4):a" #which "({ 2, 3 })"}, \
    { \
        .name = "arg" #which, .args = "tensor x, dim dim=none, bool keepdim=false", .run = run_arg##which, \
        .returns = "tensor positions", \
        .doc = "The first position of the " word " element along `dim`, or in the flattened tensor.", \
        .example = "ty.tensor({ 3, 1, 2 }):arg" #which "()" \
    }

const ty_operator ty_reductions_operators[] = {
    EXTREME_ROWS(max, "largest"),
    EXTREME_ROWS(min, "smallest"),
    {.name = "any",
     .args = OVER_DIMS,
     .run = any,
     .doc = "Whether any element is non-zero.",
     .example = "ty.tensor({ 3, 1, 2 }):gt(2):any():item()"},
    {.name = "all",
     .args = OVER_DIMS,
     .run = all,
     .doc = "Whether every element is non-zero.",
     .example = "ty.tensor({ 3, 1, 2 }):gt(0):all():item()"},
    {.name = "count_nonzero",
     .args = OVER_DIMS,
     .run = count_nonzero,
     .doc = "How many elements are not zero.",
     .example = "ty.eye(3):count_nonzero()"},
    {.name = "prod",
     .args = OVER_DIMS ", *, dtype dtype=none",
     .run = prod,
     .doc = "The product of the elements. Integers and booleans give int64.",
     .example = "ty.range(1, 6):view(2, 3):prod(2)"},
    {.name = "logsumexp",
     .args = OVER_DIMS,
     .run = logsumexp,
     .doc = "log(sum(exp(x))), without overflow.",
     .example = "ty.randn(2, 3):logsumexp(2)"},
    {.name = "var",
     .args = SPREAD_ARGS,
     .run = var,
     .doc = "The variance: squared deviations over the count less `correction`, which is 1 if `unbiased`.",
     .example = "ty.randn(2, 3):var(2)"},
    {.name = "std",
     .args = SPREAD_ARGS,
     .run = std,
     .doc = "The standard deviation: the square root of var.",
     .example = "ty.randn(2, 3):std(2, { correction = 0 })"},
    {.name = "var_mean",
     .args = SPREAD_ARGS,
     .run_many = var_mean,
     .returns = "tensor var, tensor mean",
     .doc = "The variance and the mean.",
     .example = "ty.randn(2, 3):var_mean(2)"},
    {.name = "std_mean",
     .args = SPREAD_ARGS,
     .run_many = std_mean,
     .returns = "tensor std, tensor mean",
     .doc = "The standard deviation and the mean.",
     .example = "ty.randn(2, 3):std_mean(2)"},
    {.name = "norm",
     .args = "tensor x, real p=2, dims dim=none, bool keepdim=false",
     .run = norm,
     .doc = "The vector p-norm; p may be 0 or infinite. Its gradient at zero is zero.",
     .example = "ty.randn(2, 3):norm(1, 2)"},
    {0},
};
