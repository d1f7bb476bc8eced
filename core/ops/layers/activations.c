/* Element-wise activation functions. */
#include "dispatch/common.h"

#define ACTIVATION(name, args, doc) (name), (args), (doc), .flags = TY_FUNCTIONAL, .dtypes = TY_FLOATS

static ty_tensor *gelu(const ty_value *arg)
{
    static ty_formula exact = {"gelu", "x", "y", "cdf = 0.5 * erfc(x * -0.7071067811865476); y = x * cdf",
                               "d_x = g * (cdf + x * 0.3989422804014327 * exp(-0.5 * x * x))"};
    static ty_formula approximate = {"gelu_tanh", "x", "y", TY_GELU_TANH, TY_GELU_TANH_GRAD};
    ty_require_float(arg[0].tensor, "x");
    return ty_evaluate(arg[1].integer ? &approximate : &exact, &(ty_evaluation){arg, 1, arg[0].tensor->dtype},
                       NULL);
}

const ty_operator ty_activations_operators[] = {
    {"relu", "tensor x", "max(x, 0).", .flags = TY_EVERYWHERE, .dtypes = TY_NUMBERS, .value = "max(x, 0)",
     .grad = "d_x = where(y <= 0, 0, g)"},
    {"sigmoid", "tensor x", "1 / (1 + exp(-x)).", .flags = TY_EVERYWHERE, .dtypes = TY_FLOATS,
     .value = "1 / (1 + exp(-x))", .grad = "d_x = g * y * (1 - y)"},
    {"relu6", "tensor x", "x, held between 0 and 6.", .flags = TY_FUNCTIONAL, .dtypes = TY_LIKE_X,
     .value = "clamp(x, 0, 6)", .grad = "d_x = where(x <= 0 || x >= 6, 0, g)"},
    {ACTIVATION("leaky_relu", "tensor x, real negative_slope=0.01",
                "x, scaled by the slope where it is negative."),
     .value = "where(x > 0, x, x * negative_slope)"},
    {ACTIVATION("elu", "tensor x, real alpha=1", "x where it is positive, else alpha * (exp(x) - 1)."),
     .value = "where(x > 0, x, alpha * expm1(x))",
     .grad = "d_x = g * where(x > 0, 1, alpha * exp(min(x, 0)))"},
    {ACTIVATION("celu", "tensor x, real alpha=1",
                "x where it is positive, else alpha * (exp(x / alpha) - 1)."),
     .value = "where(x > 0, x, alpha * expm1(x / alpha))",
     .grad = "d_x = g * where(x > 0, 1, exp(min(x, 0) / alpha))"},
    {ACTIVATION("selu", "tensor x", "The ELU scaled to keep mean 0 and variance 1."),
     .value = "where(x > 0, 1.0507009873554805 * x, 1.7580993408473768 * expm1(x))",
     .grad = "d_x = g * where(x > 0, 1.0507009873554805, 1.7580993408473768 * exp(min(x, 0)))"},
    {"gelu", "tensor x, none|tanh approximate=none", "x times the standard normal distribution's CDF at x.",
     .flags = TY_FUNCTIONAL, .run = gelu,
     .example = "F.gelu(ty.tensor({ -1.5, 0.5, 2.7 }), { approximate = \"tanh\" })"},
    {ACTIVATION("silu", "tensor x", "x * sigmoid(x)."), .value = "x / (1 + exp(-x))",
     .grad = "s = sigmoid(x); d_x = g * s * (1 + x * (1 - s))"},
    {ACTIVATION("mish", "tensor x", "x * tanh(softplus(x))."), .value = "t = tanh(softplus(x)); y = x * t",
     .grad = "d_x = g * (t + x * sigmoid(x) * (1 - t * t))"},
    {"softplus", "tensor x, real beta=1, real threshold=20",
     "A smooth ramp: log(1 + exp(beta * x)) / beta, or x above the threshold.",
     .flags = TY_FUNCTIONAL | TY_AUTOCAST_FLOAT, .dtypes = TY_FLOATS,
     .value = "z = x * beta; y = where(z > threshold, x, softplus(z) / beta)",
     .grad = "d_x = where(z > threshold, g, g * sigmoid(z))"},
    {ACTIVATION("logsigmoid", "tensor x", "log(sigmoid(x)), without underflow."), .value = "-softplus(-x)",
     .grad = "d_x = g * sigmoid(-x)"},
    {ACTIVATION("softsign", "tensor x", "x / (1 + abs(x))."), .value = "x / (1 + abs(x))",
     .grad = "d_x = g / square(1 + abs(x))"},
    {ACTIVATION("tanhshrink", "tensor x", "x - tanh(x)."), .value = "x - tanh(x)"},
    {"hardtanh", "tensor x, number min_val=-1, number max_val=1", "x, held between two numbers.",
     .flags = TY_FUNCTIONAL, .dtypes = TY_LIKE_X, .value = "clamp(x, min_val, max_val)",
     .grad = "d_x = where(x <= min_val || x >= max_val, 0, g)"},
    {ACTIVATION("hardsigmoid", "tensor x", "(x + 3) / 6, held between 0 and 1."),
     .value = "min(max(x + 3, 0), 6) / 6", .grad = "d_x = where(x > -3 && x < 3, g / 6, 0)"},
    {ACTIVATION("hardswish", "tensor x", "x * hardsigmoid(x)."), .value = "x * min(max(x + 3, 0), 6) / 6",
     .grad = "d_x = where(x <= -3, 0, where(x < 3, g * (x / 3 + 0.5), g))"},
    {ACTIVATION("hardshrink", "tensor x, real lambd=0.5", "x, or 0 within lambd of 0."),
     .value = "where(abs(x) <= lambd, 0, x)"},
    {ACTIVATION("softshrink", "tensor x, real lambd=0.5", "x, moved toward 0 by lambd."),
     .value = "where(abs(x) <= lambd, 0, x - sign(x) * lambd)"},
    {"threshold", "tensor x, number threshold, number value", "x above the threshold, else value.",
     .flags = TY_FUNCTIONAL, .dtypes = TY_LIKE_X, .value = "where(x <= threshold, value, x)"},
    {0},
};
