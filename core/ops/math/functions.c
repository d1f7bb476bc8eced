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
    {"logit", "tensor x, real eps", "The same, with x held between eps and 1 - eps.", .dtypes = TY_FLOATS,
     .value = "p = where(x < eps, eps, where(x > 1 - eps, 1 - eps, x)); y = log(p / (1 - p))",
     .grad = "d_x = where(x < eps || x > 1 - eps, 0, g / (p * (1 - p)))"},
    {"logaddexp", "operand x, operand other", "log(exp(x) + exp(other)), without overflow.",
     .dtypes = TY_FLOATS,
     .value = "where(isinf(x) && x == other, x, max(x, other) + log1p(exp(-abs(x - other))))",
     .grad = "d_x = g * sigmoid(x - other); d_other = g * sigmoid(other - x)"},
    {"logaddexp2", "operand x, operand other", "log2(2 ^ x + 2 ^ other), without overflow.",
     .dtypes = TY_FLOATS,
     .value =
         "gap = (x - other) * 0.6931471805599453;"
         "y = where(isinf(x) && x == other, x, max(x, other) + log1p(exp(-abs(gap))) * 1.4426950408889634)",
     .grad = "d_x = g * sigmoid(gap); d_other = g * sigmoid(-gap)"},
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
    {0},
};
