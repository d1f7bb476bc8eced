/* Special functions: of the error function, the gamma function and entropy, and Bessel's. */
#include "dispatch/common.h"

#include <inttypes.h>

#define ROOT_HALF "0.7071067811865476"
#define ROOT_TWO_PI "2.5066282746310002"

/* Winitzki's estimate, good to 2e-3, then Halley's method, which triples the digits at each turn. Near 1 the
 * residual comes from erfc, as erf has no digits left there. */
#define ERFINV_TURN \
    "r = where(size < 0.5, erf(v) - size, 1 - size - erfc(v)) * 0.886226925452758 * exp(v * v);" \
    "v = v - r / (1 + v * r);"

/* The same for the smaller tail, from Hastings's estimate. exp(v * v / 2) could overflow. */
#define NDTRI_TURN \
    "u = v * " ROOT_HALF "; e = exp(v * v / 4);" \
    "r = where(tail > 0.25, erf(u) - (1 - 2 * tail), 2 * tail - erfc(u)) * e * e * (" ROOT_TWO_PI " / 2);" \
    "v = v - r / (1 + v * r / 2);"

static ty_tensor *in_own_precision(const ty_value *arg, ty_formula *precise, ty_formula *single)
{
    ty_dtype dtype = ty_is_float(arg[0].tensor->dtype) ? arg[0].tensor->dtype : TY_FLOAT32;
    return ty_evaluate(dtype == TY_FLOAT64 ? precise : single, &(ty_evaluation){arg, 1, dtype}, NULL);
}

static ty_tensor *erfinv(const ty_value *arg)
{
#define ERFINV_GRAD "d_x = g * 0.886226925452758 * exp(y * y)"
    static ty_formula precise = {
        "erfinv", "x", "y",
        "size = abs(x); l = log1p(-size) + log1p(size); t = 4.3307467508 + l / 2; q = -l / 0.147; "
        "v = where(size < 0.001, size * 0.886226925452758, sqrt(q / (sqrt(t * t + q) + t))); " //
        ERFINV_TURN ERFINV_TURN "y = where(size == 1, x * inf, where(x < 0, -v, v))",
        ERFINV_GRAD};
    /* The polynomials of Giles, "Approximating the erfinv function" (2011). */
    static ty_formula single = {
        "erfinv", "x", "y",
        "w = -log((1 - x) * (1 + x)); u = w - 2.5; v = sqrt(w) - 3;"
        "near = 1.50140941 + u * (0.246640727 + u * (-0.00417768164 + u * (-0.00125372503 + u * "
        "(0.00021858087 + "
        "u * (-4.39150654e-06 + u * (-3.5233877e-06 + u * (3.43273939e-07 + u * 2.81022636e-08)))))));"
        "far = 2.83297682 + v * (1.00167406 + v * (0.00943887047 + v * (-0.0076224613 + v * (0.00573950773 + "
        "v * (-0.00367342844 + v * (0.00134934322 + v * (0.000100950558 + v * -0.000200214257)))))));"
        "y = x * where(w < 5, near, where(w == inf, inf, far))",
        ERFINV_GRAD};
    return in_own_precision(arg, &precise, &single);
}

static ty_tensor *ndtri(const ty_value *arg)
{
#define NDTRI(turns) \
    { \
        "ndtri", "x", "y", \
            "tail = min(x, 1 - x); t = sqrt(-2 * log(tail)); v = t - (2.515517 + t * (0.802853 + t * " \
            "0.010328))" \
            " / (1 + t * (1.432788 + t * (0.189269 + t * 0.001308)));" turns \
            "size = where(tail == 0, inf, where(x == 0.5, 0, v)); y = where(x < 0.5, -size, size)", \
            "d_x = g * " ROOT_TWO_PI " * exp(y * y / 2)" \
    }
    static ty_formula precise = NDTRI(NDTRI_TURN NDTRI_TURN), single = NDTRI(NDTRI_TURN);
    return in_own_precision(arg, &precise, &single);
}

static ty_tensor *polygamma(const ty_value *arg)
{
    static ty_formula formula = {"polygamma", "x n", "y", "y = polygamma(x, n)"};
    if (arg[0].integer < 0)
        return ty_refuse(TY_ERR_ARGUMENT, "n must not be negative, got %" PRId64, arg[0].integer);
    ty_dtype dtype = ty_is_float(arg[1].tensor->dtype) ? arg[1].tensor->dtype : TY_FLOAT32;
    return ty_evaluate(&formula, &(ty_evaluation){TY_INPUTS(arg[1], arg[0]), dtype}, NULL);
}

static ty_tensor *polygamma_of_first(const ty_value *arg)
{
    return polygamma(TY_VALUES(arg[1], arg[0]));
}

static ty_tensor *mvlgamma(const ty_value *arg)
{
    static ty_formula formula = {"mvlgamma", "x #j", "y'",
                                 "y = sum(lgamma(x - 0.5 * j)) + count * (count - 1) * 0.28618247146235004"};
    ty_tensor *x = arg[0].tensor;
    if (arg[1].integer < 1)
        return ty_refuse(TY_ERR_ARGUMENT, "p must be positive, got %" PRId64, arg[1].integer);
    ty_evaluation evaluation = {
        TY_INPUTS(TY_OP("unsqueeze", x, -1), ty_positions_along(0, arg[1].integer, 0, 1)),
        ty_is_float(x->dtype) ? x->dtype : TY_FLOAT32, 1U << x->rank};
    return ty_drop_dims(ty_evaluate(&formula, &evaluation, NULL), evaluation.reduced);
}

#define OF_X(name, doc, ...) \
    { \
        (name), "tensor x", (doc), .dtypes = TY_FLOATS, .value = __VA_ARGS__ \
    }
#define OF_TWO(name, doc, ...) \
    { \
        (name), "operand x, operand other", (doc), .dtypes = TY_FLOATS, .value = __VA_ARGS__ \
    }

const ty_operator ty_special_operators[] = {
    OF_X("erf", "The error function.", "erf(x)"),
    OF_X("erfc", "1 - erf(x), accurate for large x.", "erfc(x)"),
    OF_X("special.erfcx", "exp(x * x) * erfc(x), without overflow.", "erfcx(x)",
         .grad = "r = -0.5 / square(max(x, 12));" /* far out, 2 x y and the constant cancel */
                 "far = r * (1 + 3 * r * (1 + 5 * r * (1 + 7 * r * (1 + 9 * r * (1 + 11 * r * (1 + 13 * r * "
                 "(1 + 15 * r)))))));"
                 "d_x = g * where(x > 12, 1.1283791670955126 * far, 2 * x * y - 1.1283791670955126)"),
    {.name = "erfinv",
     .args = "tensor x",
     .flags = TY_AUTOCAST_FLOAT | TY_IN_PLACE_TOO,
     .run = erfinv,
     .doc = "The inverse of erf.",
     .example = "ty.tensor({ 0, 0.5 }):erfinv()"},
    OF_X("special.ndtr", "The standard normal distribution's probability below x.",
         "erfc(x * -" ROOT_HALF ") / 2"),
    OF_X("special.log_ndtr", "The logarithm of ndtr, accurate in both tails.",
         "t = x * " ROOT_HALF "; y = where(x < -1, log(erfcx(-t) / 2) - t * t, log1p(-erfc(t) / 2))",
         .grad = "z = max(-x, 12);" /* far out, Laplace's fraction: erfcx's own derivative would cancel */
                 "far = z + 1 / (z + 2 / (z + 3 / (z + 4 / (z + 5 / (z + 6 / (z + 7 / (z + 8 / (z + 9 / (z + "
                 "10 / (z + 11 / z))))))))));"
                 "near = where(x < 0, 2 / erfcx(clamp(-t, 0, 9)), exp(-t * t - where(x < 0, 0, y)));"
                 "d_x = g * where(x < -12, far, near / " ROOT_TWO_PI ")"),
    {"special.ndtri", "tensor x", "The inverse of ndtr: the standard normal distribution's quantile.",
     .run = ndtri, .example = "ty.special.ndtri(ty.rand(3))"},

    OF_X("lgamma", "The logarithm of the gamma function's absolute value.", "lgamma(x)"),
    OF_X("digamma", "The derivative of lgamma.", "polygamma(x, 0)"),
    {"polygamma", "int n, tensor x", "The n-th derivative of digamma.", .run = polygamma,
     .example = "ty.polygamma(1, ty.tensor({ 1, 2 }))"},
    {"polygamma", "tensor x, int n", "The same, as a method.", .run = polygamma_of_first},
    {"mvlgamma", "tensor x, int p", "The logarithm of the multivariate gamma function in p dimensions.",
     .run = mvlgamma, .example = "ty.tensor({ 2, 3 }):mvlgamma(2)"},
    OF_TWO("igamma", "The regularised lower incomplete gamma function of shape x, up to `other`.",
           "igamma(x, other)"),
    OF_TWO("igammac", "1 - igamma(x, other), accurate where that is small.", "igammac(x, other)"),
    OF_TWO("special.zeta",
           "Hurwitz's zeta function: the sum of (other + k) ^ -x from k = 0. Only `other` has a gradient.",
           "zeta(x, other)"),

    OF_TWO("xlogy", "x * log(other), and 0 where x is 0.",
           "where(x == 0 && !isnan(other), 0, x * log(other))",
           .grad = "d_x = where(x == 0 && other <= 0, 0, g * log(other)); d_other = g * x / other"),
    OF_TWO("special.xlog1py", "x * log1p(other), and 0 where x is 0.",
           "where(x == 0 && !isnan(other), 0, x * log1p(other))",
           .grad = "d_x = where(x == 0 && other <= -1, 0, g * log1p(other)); d_other = g * x / (1 + other)"),
    OF_X("special.entr", "-x * log(x): 0 at 0, and minus infinity below.",
         "where(x == 0, 0, where(x < 0, -inf, -x * log(x)))", .grad = "d_x = -g * (1 + log(x))"),
    /* Whole turns are taken out first, which is exact. Near 0 the quotient's derivative would cancel. */
    OF_X("sinc", "sin(pi * x) / (pi * x), and 1 at 0.",
         "t = 3.141592653589793 * x; turn = 3.141592653589793 * (x - 2 * round(x / 2));"
         "y = where(x == 0, 1, sin(turn) / t)",
         .grad = "near = abs(x) < 0.01; r = where(near, t * t, 0);"
                 "series = t * -1.0471975511965976 * (1 - r / 10 * (1 - r / 28 * (1 - r / 54)));"
                 "d_x = g * where(near, series, (cos(turn) - y) / where(near, 1, x))"),

    /* In two factors, since exp(|x|) overflows before the result does. */
    OF_X("i0", "The modified Bessel function of the first kind and order 0.",
         "e = exp(abs(x) / 2); y = i0e(x) * e * e", .grad = "d_x = g * (i1e(x) * e * e)"),
    OF_X("special.i1", "The modified Bessel function of the first kind and order 1.",
         "e = exp(abs(x) / 2); y = i1e(x) * e * e",
         .grad = "d_x = g * ((i0e(x) - where(x == 0, 0.5, i1e(x) / where(x == 0, 1, x))) * e * e)"),
    OF_X("special.i0e", "exp(-abs(x)) * i0(x), without overflow.", "i0e(x)"),
    OF_X("special.i1e", "exp(-abs(x)) * i1(x), without overflow.", "i1e(x)"),
    {0},
};
