/* Element-wise mathematical functions. */
#include "dispatch/common.h"

#define FUNCTION(name, doc) \
    { \
#name, "tensor x", (doc), .dtypes = TY_FLOATS, .value = #name "(x)" \
    }
/* One whose result under autocast is float32. */
#define PRECISE(name, doc) \
    { \
#name, "tensor x", (doc), .flags = TY_AUTOCAST_FLOAT, .dtypes = TY_FLOATS, .value = #name "(x)" \
    }

/* Winitzki's estimate, good to 2e-3, then Halley's method, which triples the digits at each turn. Near 1 the
 * residual comes from erfc, as erf has no digits left there. */
#define HALLEY_TURN(from, to) \
    "r" to " = where(size < 0.5, erf(" from ") - size, 1 - size - erfc(" from ")) * 0.886226925452758 * " \
    "exp(" from " * " from "); " to " = " from " - r" to " / (1 + " from " * r" to "); "

const ty_operator ty_functions_operators[] = {
    FUNCTION(sqrt, "The square root."),
    PRECISE(rsqrt, "1 / sqrt(x)."),
    PRECISE(exp, "e to the power of x."),
    PRECISE(expm1, "exp(x) - 1, accurate near 0."),
    {"exp2", "tensor x", "2 to the power of x.", .dtypes = TY_FLOATS, .value = "pow(2, x)",
     .grad = "d_x = g * y * 0.6931471805599453"},
    PRECISE(log, "The natural logarithm."),
    PRECISE(log1p, "log(1 + x), accurate near 0."),
    PRECISE(log2, "The logarithm to base 2."),
    PRECISE(log10, "The logarithm to base 10."),
    {"logit", "tensor x", "log(x / (1 - x)), the inverse of `sigmoid`.", .dtypes = TY_FLOATS,
     .value = "log(x / (1 - x))", .grad = "d_x = where(x < 0 || x > 1, nan, g / (x * (1 - x)))"},
    {"logaddexp", "operand x, operand other", "log(exp(x) + exp(other)), without overflow.",
     .dtypes = TY_FLOATS,
     .value = "where(isinf(x) && x == other, x, max(x, other) + log1p(exp(-abs(x - other))))",
     .grad = "d_x = g * sigmoid(x - other); d_other = g * sigmoid(other - x)"},
    {"xlogy", "operand x, operand other", "x * log(other), and 0 where x is 0.", .dtypes = TY_FLOATS,
     .value = "where(x == 0 && !isnan(other), 0, x * log(other))",
     .grad = "d_x = where(x == 0 && other <= 0, 0, g * log(other)); d_other = g * x / other"},
    {"hypot", "operand x, operand other", "sqrt(x * x + other * other), without overflow.",
     .dtypes = TY_FLOATS,
     .value =
         "large = max(abs(x), abs(other)); ratio = min(abs(x), abs(other)) / large;"
         "y = where(isinf(x) || isinf(other), inf, where(large == 0, 0, large * sqrt(1 + ratio * ratio)))",
     .grad = "d_x = g * (x / y); d_other = g * (other / y)"},
    FUNCTION(sin, "The sine."),
    FUNCTION(cos, "The cosine."),
    PRECISE(tan, "The tangent."),
    PRECISE(asin, "The inverse sine."),
    PRECISE(acos, "The inverse cosine."),
    FUNCTION(atan, "The inverse tangent."),
    {"atan2", "operand x, operand other", "The angle of the point (other, x).", .dtypes = TY_FLOATS,
     .value = "atan2(x, other)",
     .grad = "r = x * x + other * other; h = where(x == 0 && other == 0, 0, g / r); d_x = h * other; d_other "
             "= -h * x"},
    {"deg2rad", "tensor x", "Degrees to radians.", .dtypes = TY_FLOATS, .value = "x * 0.017453292519943295"},
    {"rad2deg", "tensor x", "Radians to degrees.", .dtypes = TY_FLOATS, .value = "x * 57.29577951308232"},
    PRECISE(sinh, "The hyperbolic sine."),
    PRECISE(cosh, "The hyperbolic cosine."),
    {"tanh", "tensor x", "The hyperbolic tangent.", .flags = TY_EVERYWHERE, .dtypes = TY_FLOATS,
     .value = "tanh(x)"},
    FUNCTION(asinh, "The inverse hyperbolic sine."),
    FUNCTION(acosh, "The inverse hyperbolic cosine."),
    FUNCTION(atanh, "The inverse hyperbolic tangent."),
    FUNCTION(erf, "The error function."),
    FUNCTION(erfc, "1 - erf(x), accurate for large x."),
    {.name = "erfinv",
     .args = "operand x",
     .flags = TY_AUTOCAST_FLOAT,
     .dtypes = TY_FLOATS,
     .value = "size = abs(x); l = log1p(-size) + log1p(size); t = 4.3307467508 + l / 2; q = -l / 0.147; "
              "v0 = where(size < 0.001, size * 0.886226925452758, sqrt(q / (sqrt(t * t + q) + t))); " //
     HALLEY_TURN("v0", "v1") HALLEY_TURN("v1", "v2") "y = where(size == 1, x * inf, where(x < 0, -v2, v2))",
     .grad = "d_x = g * 0.886226925452758 * exp(y * y)",
     .doc = "The inverse of erf.",
     .example = "ty.tensor({ 0, 0.5 }):erfinv()"},
    /* The digamma function: reflected below 1/2, moved up by six, then its asymptotic series. */
    {"lgamma", "tensor x", "The logarithm of the gamma function's absolute value.", .dtypes = TY_FLOATS,
     .value = "lgamma(x)",
     .grad = "z = where(x < 0.5, 1 - x, x); w = z + 6; r = 1 / (w * w);"
             "series = r * (1 / 12 - r * (1 / 120 - r * (1 / 252 - r * (1 / 240 - r * (1 / 132 - r * 691 / "
             "32760)))));"
             "steps = 1 / z + 1 / (z + 1) + 1 / (z + 2) + 1 / (z + 3) + 1 / (z + 4) + 1 / (z + 5);"
             "turn = tan(3.141592653589793 * where(x < 0.5, x - round(x), 0.25));"
             "d_x = g * (log(w) - 0.5 / w - series - steps - where(x < 0.5, 3.141592653589793 / turn, 0))"},
    {0},
};
