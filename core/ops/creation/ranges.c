/* Tensors whose elements follow from their positions. */
#include "ops/creation/creation.h"

#include <math.h>

static ty_tensor *evaluate_into(ty_tensor *x, ty_formula *formula, const ty_value *parameter,
                                ty_dtype arithmetic)
{
    ty_tensor *places = ty_positions_along(0, ty_size(x, 0), 0, x->rank);
    return ty_evaluate(formula,
                       &(ty_evaluation){TY_INPUTS(places, parameter[0], parameter[1], parameter[2]),
                                        .dtype = arithmetic, .into = {x}},
                       NULL);
}

static int64_t whole_steps(int64_t first, int64_t end, int64_t step, bool inclusive)
{
    if (step > 0 ? first > end : first < end)
        return 0;
    uint64_t distance = step > 0 ? (uint64_t)end - (uint64_t)first : (uint64_t)first - (uint64_t)end;
    uint64_t stride = step > 0 ? (uint64_t)step : 0 - (uint64_t)step;
    return (int64_t)TY_MIN(distance / stride, (uint64_t)INT64_MAX - 1) + (inclusive || distance % stride);
}

static int64_t real_steps(double first, double end, double step, bool inclusive)
{
    /* An end that the steps miss only by rounding, as 0.3 is by 0.1, counts as reached. */
    double steps = (end - first) / step, slack = 0x1p-50 * (fabs(first) + fabs(end)) / fabs(step);
    return ty_real_to_integer(fmax(inclusive ? floor(steps + fmin(slack, 0.25)) + 1 : ceil(steps), 0));
}

static ty_tensor *steps(const ty_value *arg, bool inclusive)
{
    static ty_formula formula = {.name = "arange",
                                 .inputs = "#place first end step",
                                 .outputs = "y",
                                 .body = "y = first + place * step"};
    double first = ty_as_real(arg[0]), end = ty_as_real(arg[1]), step = ty_as_real(arg[2]);
    if (!isfinite(first) || !isfinite(end) || !isfinite(step) || step == 0 ||
        (!inclusive && (end - first) * step < 0))
        return ty_refuse(TY_ERR_ARGUMENT, "cannot go from %g to %g in steps of %g", first, end, step);
    for (int i = 0; i < 3 && arg[3].kind; i++)
        if (ty_require_whole(arg[i], i < 2 ? "each bound" : "step", arg[3].dtype))
            return ty_placeholder();
    ty_value given[] = {ty_unsigned_zero(arg[0]), ty_unsigned_zero(arg[1]), arg[2]};
    bool whole = given[0].kind != TY_REAL && given[1].kind != TY_REAL && given[2].kind != TY_REAL;
    int64_t count = whole ? whole_steps(given[0].integer, given[1].integer, given[2].integer, inclusive)
                          : real_steps(first, end, step, inclusive);
    ty_tensor *x = ty_make(TY_INTS(count), whole ? TY_INT64 : TY_FLOAT32, arg + 3);
    return ty_made(evaluate_into(x, &formula, given, whole ? TY_INT64 : TY_FLOAT64), arg + 3);
}

static ty_tensor *arange(const ty_value *arg)
{
    return steps(arg, false);
}

static ty_tensor *range(const ty_value *arg)
{
    return steps(arg, true);
}

/* An uninitialised vector of `steps`, on the device of an end that is a tensor unless the options name one.
 */
static ty_tensor *make_between(const ty_value *arg, const ty_value *options, ty_value ends[2])
{
    ty_value own[] = {options[0], options[1], options[2]};
    for (int i = 0; i < 2; i++)
        if (arg[i].kind == TY_TENSOR && !own[1].kind)
            own[1] = TY_VALUE(arg[i].tensor->device);
    ty_tensor *x = ty_make(TY_INTS(arg[2].integer), TY_FLOAT32, own);
    for (int i = 0; i < 2; i++) {
        const char *what = i ? "stop" : "start";
        ty_tensor *end = arg[i].kind == TY_TENSOR ? arg[i].tensor : NULL;
        ends[i] = end ? TY_VALUE(ty_convert(ty_detach(end), x->device, end->dtype)) : arg[i];
        if (!end)
            ty_require_whole(arg[i], what, x->dtype);
        else if (!ty_require_rank(end, 0, what) && ty_is_inexact(end->dtype))
            (ty_is_inexact(x->dtype) ? ty_require_float : ty_require_integer)(end, what);
    }
    return x;
}

static ty_tensor *linspace(const ty_value *arg)
{
    /* Each half counts from its own end, so that both ends are exact. */
    static ty_formula formula = {
        .name = "linspace",
        .inputs = "#place first last #gaps",
        .outputs = "y",
        .body = "step = (last - first) / max(gaps, 1);"
                "y = where(2 * place <= gaps, first + place * step, last - (gaps - place) * step)"};
    ty_value ends[2];
    ty_tensor *x = make_between(arg, arg + 3, ends);
    return ty_made(evaluate_into(x, &formula, TY_VALUES(ends[0], ends[1], ty_size(x, 0) - 1), TY_FLOAT64),
                   arg + 3);
}

static ty_tensor *logspace(const ty_value *arg)
{
    ty_value ends[2];
    ty_tensor *x = make_between(arg, arg + 4, ends);
    ty_tensor *exponents = TY_OP("linspace", ends[0], ends[1], arg[2], TY_FLOAT64, x->device);
    return ty_made(ty_assign(x, TY_VALUE(TY_OP("pow", arg[3], exponents))), arg + 4);
}

static ty_tensor *eye(const ty_value *arg)
{
    static ty_formula formula = {
        .name = "eye", .inputs = "#row #column a b", .outputs = "y", .body = "y = row == column"};
    ty_tensor *x = ty_make(TY_INTS(arg[0].integer, arg[arg[1].kind ? 1 : 0].integer), TY_FLOAT32, arg + 2);
    ty_tensor *columns = ty_positions_along(0, ty_size(x, 1), 1, 2);
    return ty_made(evaluate_into(x, &formula, TY_VALUES(columns, 0, 0), TY_INT64), arg + 2);
}

const ty_operator ty_ranges_operators[] = {
    {.name = "arange",
     .args = "number start, number stop, number step=1, *, " TY_FACTORY_OPTIONS,
     .run = arange,
     .doc = "start, start + step, ... up to stop, which is left out. Whole numbers give int64.",
     .example = "ty.arange(0, 1, 0.25)"},
    {.name = "range",
     .args = "number first, number last, number step=1, *, " TY_FACTORY_OPTIONS,
     .run = range,
     .doc = "The numbers of Lua's `for i = first, last, step`. Whole numbers give int64.",
     .example = "ty.range(1, 9, 2)"},
    {.name = "linspace",
     .args = "operand start, operand stop, int steps, *, " TY_FACTORY_OPTIONS,
     .flags = TY_NO_METHOD,
     .run = linspace,
     .doc = "`steps` evenly spaced numbers from start to stop, both included.",
     .example = "ty.linspace(0, 1, 5)"},
    {.name = "logspace",
     .args = "operand start, operand stop, int steps, real base=10, *, " TY_FACTORY_OPTIONS,
     .flags = TY_NO_METHOD,
     .run = logspace,
     .doc = "`base` to the powers that linspace gives.",
     .example = "ty.logspace(-3, 0, 4)"},
    {.name = "eye",
     .args = "int n, int m=none, *, " TY_FACTORY_OPTIONS,
     .run = eye,
     .doc = "An n by m matrix, square by default, with ones on the diagonal and zeros elsewhere.",
     .example = "ty.eye(3)"},
    {0},
};
