/* Element-wise arithmetic. */
#include "dispatch/common.h"

#define PAIR "operand x, operand other"
#define FORMULA(title, names, text) \
    { \
        .name = (title), .inputs = (names), .outputs = "y", .body = (text) \
    }
/* For a divisor n that is a number, and for a tensor, in which a zero is refused. */
#define INTEGER_DIVISION(title, text) \
    { \
        FORMULA(title, "x n", text), \
            FORMULA(title, "x other", "n = where(check(division, other != 0, x, 0), other, 1); " text) \
    }

static ty_tensor *apply(ty_formula *formula, const ty_value *arg, int count)
{
    return ty_evaluate(formula, &(ty_evaluation){arg, count, ty_promote_values(arg, count)}, NULL);
}

static ty_tensor *divide_with(ty_formula *floats, ty_formula *integers, const ty_value *arg)
{
    ty_dtype dtype = ty_promote_values(arg, 2);
    if (dtype == TY_BOOL)
        return ty_refuse(TY_ERR_DTYPE, "does not take bool tensors; convert with :long()");
    if (!ty_is_float(dtype) && arg[1].kind != TY_TENSOR && ty_as_real(arg[1]) == 0)
        return ty_refuse(TY_ERR_ARGUMENT, "integer division by zero");
    return apply(ty_is_float(dtype) ? floats : &integers[arg[1].kind == TY_TENSOR], arg, 2);
}

static ty_tensor *floor_divide(const ty_value *arg)
{
    /* From the remainder, as floor(x / other) can round up to the wrong whole number. */
    static ty_formula floats =
        FORMULA("floor_divide", "x other",
                "r = fmod(x, other); q = round((x - r) / other) - (r != 0 && (r < 0) != (other < 0));"
                "y = detach(where(other == 0, x / other, q))");
    static ty_formula integers[] =
        INTEGER_DIVISION("floor_divide", "q = x / n; y = q - (q * n != x && bit_xor(x, n) < 0)");
    return divide_with(&floats, integers, arg);
}

static ty_tensor *divide_rounding(const ty_value *arg)
{
    static ty_formula floats = FORMULA("div", "x other", "y = trunc(x / other)");
    static ty_formula integers[] = INTEGER_DIVISION("div", "y = x / n");
    return arg[2].integer == 0 ? divide_with(&floats, integers, arg) : floor_divide(arg);
}

static ty_tensor *truncated_remainder(const ty_value *arg)
{
    static ty_formula floats = FORMULA("fmod", "x other", "y = fmod(x, other)");
    static ty_formula integers[] = INTEGER_DIVISION("fmod", "y = fmod(x, n)");
    return divide_with(&floats, integers, arg);
}

static ty_tensor *floored_remainder(const ty_value *arg)
{
    static ty_formula floats = FORMULA("remainder", "x other", "y = remainder(x, other)");
    static ty_formula integers[] = INTEGER_DIVISION("remainder", "y = remainder(x, n)");
    return divide_with(&floats, integers, arg);
}

static ty_tensor *power(const ty_value *arg)
{
    static ty_formula general = FORMULA("pow", "x exponent", "y = pow(x, exponent)");
    static struct {
        double exponent;
        ty_formula formula;
    } quick[] = {{2, {"pow", "x", "y", "y = x * x", "d_x = 2 * g * x"}},
                 {3, {"pow", "x", "y", "y = x * x * x", "d_x = 3 * g * x * x"}},
                 {0.5, FORMULA("pow", "x", "y = sqrt(x)")},
                 {-0.5, FORMULA("pow", "x", "y = rsqrt(x)")},
                 {-1, {"pow", "x", "y", "y = 1 / x", "d_x = -g / (x * x)"}}};
    ty_evaluation evaluation = {arg, 2, ty_promote_values(arg, 2)};
    if (ty_is_half(evaluation.dtype) && ty_this_thread()->modes.autocast)
        evaluation.dtype = TY_FLOAT32;
    if (arg[1].kind == TY_TENSOR)
        return ty_evaluate(&general, &evaluation, NULL);
    if (!ty_is_inexact(evaluation.dtype) && ty_as_real(arg[1]) < 0)
        return ty_refuse(TY_ERR_DTYPE,
                         "integers cannot be raised to a negative power; convert with :float()");
    for (int i = 0; i < TY_COUNT(quick); i++)
        if (ty_as_real(arg[1]) == quick[i].exponent) {
            evaluation.input_count = 1;
            return ty_evaluate(&quick[i].formula, &evaluation, NULL);
        }
    return ty_evaluate(&general, &evaluation, NULL);
}

static ty_tensor *float_power(const ty_value *arg)
{
    ty_value wide[2];
    for (int i = 0; i < 2; i++)
        wide[i] = arg[i].kind == TY_TENSOR ? TY_VALUE(ty_cast(arg[i].tensor, TY_FLOAT64)) : arg[i];
    return ty_cast(power(wide), TY_FLOAT64);
}

static ty_tensor *clamp(const ty_value *arg)
{
    static ty_formula both = {
        "clamp", "x low high", "y", "y = min(max(x, low), high)",
        "d_x = where(x >= low && x <= high, g, 0); d_low = where(x < low && low < high, g, 0);"
        "d_high = where(x > high || high < low, g, 0)"};
    if (arg[1].kind == TY_NONE && arg[2].kind == TY_NONE)
        return ty_refuse(TY_ERR_ARGUMENT, "needs min, max or both");
    if (arg[1].kind == TY_NONE || arg[2].kind == TY_NONE)
        return arg[1].kind ? TY_OP("clamp_min", arg[0], arg[1]) : TY_OP("clamp_max", arg[0], arg[2]);
    return apply(&both, arg, 3);
}

static ty_tensor *round_with(ty_formula *formula, ty_tensor *x)
{
    if (!ty_is_float(x->dtype))
        return ty_copy(x, x->device, x->dtype, x->stride);
    return apply(formula, TY_VALUES(x), 1);
}

#define ROUNDING(name) \
    static ty_tensor *run_##name(const ty_value *arg) \
    { \
        static ty_formula formula = {#name, "x", "y", "y = " #name "(x)", "d_x = 0"}; \
        return round_with(&formula, arg[0].tensor); \
    }
ROUNDING(floor)
ROUNDING(ceil)
ROUNDING(trunc)
ROUNDING(round)

static ty_tensor *round_to_decimals(const ty_value *arg)
{
    static ty_formula formula = {"round", "x digits", "y",
                                 "scale = round(pow(10, abs(digits))); y = where(digits < 0, round(x / "
                                 "scale) * scale, round(x * scale) / scale)",
                                 "d_x = 0"};
    return ty_require_float(arg[0].tensor, "x") ? ty_placeholder() : apply(&formula, arg, 2);
}

static ty_tensor *nan_to_num(const ty_value *arg)
{
    static ty_formula formula =
        FORMULA("nan_to_num", "x for_nan above below",
                "y = where(isnan(x), for_nan, where(x == inf, above, where(x == -inf, below, x)))");
    static ty_formula to_extremes = {"nan_to_num", "x for_nan above below", "y",
                                     "y = where(x == x, min(max(x, below), above), for_nan)",
                                     "d_x = where(isfinite(x), g, 0)"};
    ty_tensor *x = arg[0].tensor;
    if (!ty_is_float(x->dtype))
        return ty_copy(x, x->device, x->dtype, x->stride);
    double largest = ty_traits_of(x->dtype)->largest;
    double above = arg[2].kind ? arg[2].real : largest;
    double below = arg[3].kind ? arg[3].real : -largest;
    return apply(arg[2].kind || arg[3].kind ? &formula : &to_extremes, TY_VALUES(x, arg[1], above, below), 4);
}

const ty_operator ty_arithmetic_operators[] = {
    {"add", PAIR, "x + other.", .value = "x + other"},
    {"add", PAIR ", *, number alpha", "x + alpha * other.", .value = "x + alpha * other"},
    {"sub", PAIR, "x - other.", .dtypes = TY_NUMBERS, .value = "x - other"},
    {"sub", PAIR ", *, number alpha", "x - alpha * other.", .dtypes = TY_NUMBERS,
     .value = "x - alpha * other"},
    {"mul", PAIR, "x * other.", .value = "x * other"},
    {"div", PAIR, "x / other. Integers give floats.", .dtypes = TY_FLOATS, .value = "x / other",
     .grad = "d_x = g / other; d_other = -(g / other) * x / other"},
    {"div", PAIR ", *, trunc|floor rounding_mode", "x / other, rounded toward zero or down.",
     .flags = TY_IN_PLACE_TOO, .run = divide_rounding,
     .example = "ty.tensor({ 7, -7 }):div(2, { rounding_mode = \"floor\" })"},
    {"true_divide", PAIR, "Another name for `div`.", .flags = TY_TAKES_COMPLEX, .dtypes = TY_FLOATS,
     .value = "x / other", .grad = "d_x = g / other; d_other = -(g / other) * x / other"},
    {"floor_divide", PAIR, "x / other, rounded down.", .flags = TY_IN_PLACE_TOO, .run = floor_divide,
     .example = "ty.tensor({ 7, -7 }):floor_divide(2)"},
    {"fmod", PAIR, "The remainder with the sign of x.", .flags = TY_IN_PLACE_TOO, .run = truncated_remainder,
     .example = "ty.tensor({ 7, -7 }):fmod(3)"},
    {"remainder", PAIR, "The remainder with the sign of other, as `%` gives.", .flags = TY_IN_PLACE_TOO,
     .run = floored_remainder, .example = "ty.tensor({ 7, -7 }):remainder(3)"},
    {"pow", "operand x, operand exponent", "x to the power of exponent.", .flags = TY_IN_PLACE_TOO,
     .run = power, .example = "ty.tensor({ 3, 1, 2 }):pow(2)"},
    {"float_power", "operand x, operand exponent", "`pow` in float64.", .run = float_power,
     .example = "ty.tensor({ 3, 1, 2 }):long():float_power(-1)"},
    {"ldexp", PAIR, "x times 2 to the power of other.", .dtypes = TY_FLOATS, .value = "x * pow(2, other)"},
    {"gcd", PAIR, "The greatest common divisor.", .dtypes = TY_INTEGRAL, .value = "gcd(x, other)"},
    {"lcm", PAIR, "The least common multiple.", .dtypes = TY_INTEGRAL,
     .value = "abs(x / gcd(x, other) * other)"},
    {"neg", "tensor x", "-x.", .dtypes = TY_NUMBERS, .value = "-x"},
    {"abs", "tensor x", "The absolute value.", .dtypes = TY_NUMBERS, .value = "abs(x)"},
    {"sign", "tensor x", "-1, 0 or 1.", .value = "sign(x)", .grad = "d_x = 0"},
    {"square", "tensor x", "x * x.", .flags = TY_AUTOCAST_FLOAT, .dtypes = TY_NUMBERS, .value = "x * x",
     .grad = "d_x = 2 * g * x"},
    {"reciprocal", "tensor x", "1 / x.", .flags = TY_AUTOCAST_FLOAT, .dtypes = TY_FLOATS, .value = "1 / x",
     .grad = "d_x = -g * y * y"},
    {"maximum", PAIR, "The larger of two values, or NaN if either is NaN.", .value = "max(x, other)"},
    {"minimum", PAIR, "The smaller of two values, or NaN if either is NaN.", .value = "min(x, other)"},
    {"fmax", PAIR, "The larger of two values, or the one that is not NaN.",
     .value = "where(x >= other || other != other, x, other)"},
    {"fmin", PAIR, "The smaller of two values, or the one that is not NaN.",
     .value = "where(x <= other || other != other, x, other)"},
    {"heaviside", "tensor x, operand values",
     "0 where x is negative, 1 where it is positive, and `values` at 0.",
     .value = "where(x == 0, values, x > 0)"},
    {"clamp", "tensor x, operand min=none, operand max=none", "x, held between min and max.",
     .flags = TY_IN_PLACE_TOO, .run = clamp, .example = "ty.tensor({ -1.5, 0.5, 2.7 }):clamp({ min = 0 })"},
    {"clip", "tensor x, operand min=none, operand max=none", "Another name for `clamp`.",
     .flags = TY_IN_PLACE_TOO, .run = clamp, .example = "ty.tensor({ -1.5, 0.5, 2.7 }):clip(0, 1)"},
    {"clamp_min", "tensor x, operand min", "x, raised to at least min.", .value = "max(x, min)",
     .grad = "d_x = where(x >= min, g, 0); d_min = where(x < min, g, 0)"},
    {"clamp_max", "tensor x, operand max", "x, lowered to at most max.", .value = "min(x, max)",
     .grad = "d_x = where(x <= max, g, 0); d_max = where(x > max, g, 0)"},
    {"lerp", "tensor x, operand other, operand weight", "x + weight * (other - x), exact at both ends.",
     .dtypes = TY_FLOATS,
     .value = "near = abs(weight) < 0.5; y = where(near, x, other) + where(near, weight, weight - 1) * "
              "(other - x)"},
    {"addcmul", "tensor x, tensor a, tensor b, *, number value=1", "x + value * a * b.", .dtypes = TY_NUMBERS,
     .value = "x + value * a * b"},
    {"addcdiv", "tensor x, tensor a, tensor b, *, number value=1", "x + value * a / b.", .dtypes = TY_FLOATS,
     .value = "x + value * (a / b)"},
    {"floor", "tensor x", "Rounds down.", .flags = TY_IN_PLACE_TOO, .run = run_floor,
     .example = "ty.tensor({ -1.5, 0.5, 2.7 }):floor()"},
    {"ceil", "tensor x", "Rounds up.", .flags = TY_IN_PLACE_TOO, .run = run_ceil,
     .example = "ty.tensor({ -1.5, 0.5, 2.7 }):ceil()"},
    {"trunc", "tensor x", "Rounds toward zero.", .flags = TY_IN_PLACE_TOO, .run = run_trunc,
     .example = "ty.tensor({ -1.5, 0.5, 2.7 }):trunc()"},
    {"round", "tensor x", "Rounds to the nearest whole number, halves to the even one.",
     .flags = TY_IN_PLACE_TOO, .run = run_round, .example = "ty.tensor({ -1.5, 0.5, 2.7 }):round()"},
    {"round", "tensor x, *, int decimals", "Rounds to a number of decimal places.", .flags = TY_IN_PLACE_TOO,
     .run = round_to_decimals},
    {"frac", "tensor x", "The part after the point, with the sign of x.", .dtypes = TY_FLOATS,
     .value = "x - trunc(x)"},
    {"copysign", PAIR, "The size of x with the sign of other.", .dtypes = TY_FLOATS,
     .value = "where(other < 0 || 1 / other < 0, -abs(x), abs(x))"},
    {"nan_to_num", "tensor x, real nan=0, real posinf=none, real neginf=none",
     "Replaces NaN, and replaces infinities with the given numbers or the dtype's extremes.",
     .flags = TY_IN_PLACE_TOO, .run = nan_to_num, .example = "ty.tensor({ 1, 0 / 0 }):nan_to_num()"},
    {0},
};
