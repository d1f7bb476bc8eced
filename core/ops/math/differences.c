/* Differences between neighbours, and the derivatives and integrals that they estimate. */
#include "backend/host.h"
#include "ops/geometry.h"

#include <inttypes.h>

/* x without `front` slices at the start of `dim` and `back` at its end. */
static ty_tensor *trimmed(ty_tensor *x, int dim, int64_t front, int64_t back)
{
    return TY_OP("slice", x, dim, front, ty_size(x, dim) - back, 1);
}

static ty_tensor *diff(const ty_value *arg)
{
    ty_tensor *x = arg[0].tensor, *given[] = {arg[3].tensor, x, arg[4].tensor}, *parts[3];
    int dim = (int)arg[2].integer, count = 0, mark = ty_pool_mark();
    if (arg[1].integer < 0 || x->rank == 0)
        return ty_refuse(TY_ERR_ARGUMENT, "needs a dimension and an n of 0 or more, got %s and %" PRId64,
                         ty_describe(x).text, arg[1].integer);
    ty_dtype dtype = ty_promote_values(TY_VALUES(given[0], x, given[2]), 3);
    for (int i = 0; i < 3; i++)
        if (given[i])
            parts[count++] = ty_cast(given[i], dtype);
    if (count > 1 && arg[1].integer > 0)
        x = TY_OP("cat", ty_tensors_value(parts, count), dim);
    for (int64_t i = 0; i < arg[1].integer && ty_size(x, dim) > 0 && !ty_failure(); i++)
        x = ty_pool_keep(
            mark, TY_OP(dtype == TY_BOOL ? "ne" : "sub", trimmed(x, dim, 1, 0), trimmed(x, dim, 0, 1)));
    return x == arg[0].tensor ? TY_OP("clone", x) : x;
}

/* The gaps between coordinates that go with y: a vector along `dim`, or a tensor that broadcasts. */
static ty_tensor *gaps_along(const ty_tensor *y, int dim, ty_tensor *coordinates)
{
    ty_shape line = {y->rank, {1, 1, 1, 1, 1, 1, 1, 1}};
    line.size[dim] = ty_numel(coordinates);
    ty_tensor *placed = coordinates->rank == 1 ? ty_with_shape(coordinates, line) : coordinates;
    if (ty_size(placed, dim - y->rank) != y->size[dim] &&
        (coordinates->rank == 1 || placed->rank >= y->rank - dim))
        return ty_refuse(TY_ERR_SHAPE,
                         "the coordinates %s must have one for each position in dimension %d of %s",
                         ty_describe(coordinates).text, dim + ty_origin(), ty_describe(y).text);
    return TY_OP("diff", placed, 1, dim - y->rank);
}

/* The arguments are y, its coordinates or their step, and the dimension. */
static ty_tensor *integrate(const ty_value *arg, bool running)
{
    static ty_formula area = {"trapezoid", "left right width", "y", "y = (left + right) * width / 2"};
    static ty_formula total = {"trapezoid", "left right width", "y'", "y = sum(left + right) * width / 2"};
    static ty_formula by_ends = {"trapezoid", "inner first last width", "y",
                                 "y = (inner + (first + last) / 2) * width"};
    ty_tensor *y = arg[0].tensor;
    int dim = (int)arg[2].integer;
    if (y->rank == 0)
        return ty_refuse(TY_ERR_SHAPE, "%s has no dimension to integrate along", ty_describe(y).text);
    ty_dtype dtype = ty_promote_values(arg, 2);
    dtype = ty_is_inexact(dtype) ? dtype : TY_FLOAT32;
    ty_value width = arg[1].kind == TY_TENSOR ? TY_VALUE(gaps_along(y, dim, arg[1].tensor)) : arg[1];
    if (!running && width.kind != TY_TENSOR && y->size[dim] > 16 && ty_is_eager_on_host(y) &&
        !ty_needs_grad(y)) {
        int64_t others = y->size[dim] - 1;
        ty_tensor *inner = TY_OP("sum", trimmed(y, dim, 1, 1), dim, true, ty_math_dtype(dtype));
        ty_evaluation whole = {
            TY_INPUTS(inner, trimmed(y, dim, 0, others), trimmed(y, dim, others, 0), width),
            ty_math_dtype(dtype)};
        return ty_cast(ty_drop_dims(ty_evaluate(&by_ends, &whole, NULL), 1U << dim), dtype);
    }
    ty_evaluation areas = {TY_INPUTS(trimmed(y, dim, 0, 1), trimmed(y, dim, 1, 0), width),
                           ty_math_dtype(dtype)};
    if (!running && width.kind != TY_TENSOR) {
        areas.reduced = 1U << dim;
        return ty_cast(ty_drop_dims(ty_evaluate(&total, &areas, NULL), areas.reduced), dtype);
    }
    return ty_cast(TY_OP(running ? "cumsum" : "sum", ty_evaluate(&area, &areas, NULL), dim - y->rank), dtype);
}

static ty_tensor *trapezoid(const ty_value *arg)
{
    return integrate(arg, false);
}

static ty_tensor *cumulative_trapezoid(const ty_value *arg)
{
    return integrate(arg, true);
}

/* Each three neighbours, a gap of p and of q apart, lie on a parabola. These are its slopes at the three. */
static ty_tensor *slopes_along(ty_tensor *x, int dim, ty_value spacing, int64_t edge_order)
{
#define PARABOLA "a b c p q", "y", "s = (b - a) / p; t = (c - b) / q; bend = (t - s) / (p + q); y = "
    static ty_formula slopes[] = {{"gradient", PARABOLA "s - p * bend"},
                                  {"gradient", PARABOLA "(q * s + p * t) / (p + q)"},
                                  {"gradient", PARABOLA "t + q * bend"}};
    static ty_formula chord = {"gradient", "a b p", "y", "y = (b - a) / p"};
    int64_t length = ty_size(x, dim);
    if (length <= edge_order)
        return ty_refuse(TY_ERR_SHAPE, "dimension %d of %s must be longer than edge_order, %" PRId64,
                         dim + ty_origin(), ty_describe(x).text, edge_order);
    if (spacing.kind == TY_TENSOR && ty_require_rank(spacing.tensor, 1, "each tensor of spacing"))
        return ty_placeholder();
    ty_tensor *gaps = spacing.kind == TY_TENSOR ? gaps_along(x, dim, spacing.tensor) : NULL, *parts[3];
    ty_dtype dtype = ty_promote_values(TY_VALUES(x, spacing, 1.0), 3);
    for (int part = 0; part < 3; part++) {
        int points = part == 1 ? 3 : (int)edge_order + 1, count = 0;
        int64_t first = part == 2 ? length - points : 0, taken = part == 1 ? length - 2 : 1;
        ty_value inputs[5];
        for (int k = 0; k < points; k++)
            inputs[count++] = TY_VALUE(TY_OP("slice", x, dim, first + k, first + k + taken, 1));
        for (int k = 0; k < points - 1; k++)
            inputs[count++] =
                gaps ? TY_VALUE(TY_OP("slice", gaps, dim, first + k, first + k + taken, 1)) : spacing;
        parts[part] =
            ty_evaluate(points == 3 ? &slopes[part] : &chord, &(ty_evaluation){inputs, count, dtype}, NULL);
    }
    return TY_OP("cat", ty_tensors_value(parts, 3), dim);
}

static ty_value gradient(const ty_value *arg)
{
    ty_tensor *x = arg[0].tensor, *results[TY_MAX_RANK];
    int count = arg[2].kind ? arg[2].count : x->rank;
    if (arg[3].integer != 1 && arg[3].integer != 2)
        return TY_VALUE(
            ty_refuse(TY_ERR_ARGUMENT, "edge_order must be 1 or 2, got %" PRId64, arg[3].integer));
    if (arg[1].count != count && (arg[1].kind == TY_TENSORS || arg[1].count != 1))
        return TY_VALUE(ty_refuse(TY_ERR_ARGUMENT, "got %d spacings for %d dimensions", arg[1].count, count));
    for (int i = 0; i < count; i++) {
        ty_value spacing = arg[1].kind == TY_TENSORS ? TY_VALUE(arg[1].tensors[i])
                                                     : TY_VALUE(arg[1].reals[arg[1].count > 1 ? i : 0]);
        results[i] = slopes_along(x, arg[2].kind ? (int)arg[2].integers[i] : i, spacing, arg[3].integer);
    }
    return ty_results(results, count);
}

#define AT_X "tensor y, tensor x, *, dim dim=-1"
#define BY_DX "tensor y, *, real dx=1, dim dim=-1"
#define SLOPES .flags = TY_RETURNS_LIST | TY_NO_METHOD, .returns = "tensors slopes", .run_many = gradient

const ty_operator ty_differences_operators[] = {
    {"diff", "tensor x, int n=1, dim dim=-1, tensor prepend=none, tensor append=none",
     "Each element less the one before it along `dim`, taken n times, after joining `prepend` and `append` "
     "to x.",
     .flags = TY_TAKES_COMPLEX, .run = diff,
     .example = "ty.tensor({ 3, 1, 2 }):diff({ prepend = ty.zeros(1) })"},
    {"trapezoid", BY_DX, "The area under y along `dim`, by the trapezoidal rule with steps of dx.",
     .run = trapezoid, .example = "ty.trapezoid(ty.tensor({ 0, 1, 4 }), { dx = 0.5 })"},
    {"trapezoid", AT_X, "The same, for values at the coordinates x.", .run = trapezoid},
    {"cumulative_trapezoid", BY_DX, "The running areas of `trapezoid`, one fewer than the values.",
     .run = cumulative_trapezoid, .example = "ty.cumulative_trapezoid(ty.tensor({ 0, 1, 4 }))"},
    {"cumulative_trapezoid", AT_X, "The same, for values at the coordinates x.", .run = cumulative_trapezoid},
    {"gradient", "tensor x, *, reals spacing=1, dims dim=none, int edge_order=1",
     "Estimates the slopes of sampled values along each of `dim`, by central differences. For derivatives "
     "from "
     "the tape, see `ty.grad`.",
     SLOPES, .example = "ty.gradient(ty.tensor({ 0, 1, 4, 9 }))[1]"},
    {"gradient", "tensor x, *, tensors spacing, dims dim=none, int edge_order=1",
     "The same, with a vector of coordinates for each dimension.", SLOPES},
    {0},
};
