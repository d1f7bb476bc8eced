/* Dropout, of elements and of whole channels, and other noise for training. */
#include "ops/layers/layers.h"

#include <math.h>

/* One draw for each position of x's first `drawn` dimensions. */
static ty_draws draws_for(const ty_tensor *x, int drawn)
{
    int64_t size[TY_MAX_RANK];
    for (int d = 0; d < x->rank; d++)
        size[d] = d < drawn ? x->size[d] : 1;
    return ty_draw(NULL, x->device, size, x->rank);
}

/* The gradient draws the mask again. */
static ty_tensor *drop(const ty_value *arg, int drawn)
{
    static ty_formula formula = {.name = "dropout",
                                 .inputs = "x p boost #state #place",
                                 .outputs = "y",
                                 .body = "kept = where(uniform(state, place) < p, 0, boost); y = x * kept",
                                 .grad = "d_x = g * kept"};
    ty_tensor *x = arg[0].tensor;
    double p = arg[1].real;
    if (ty_require_fraction(p, "p") || !arg[2].integer || p == 0 || ty_require_float(x, "input"))
        return x;
    ty_draws draws = draws_for(x, drawn);
    double boost = p < 1 ? 1 / (1 - p) : 0;
    ty_evaluation evaluation = {TY_INPUTS(x, p, boost, draws.state, draws.position), .dtype = x->dtype};
    return ty_evaluate(&formula, &evaluation, NULL);
}

static ty_tensor *dropout(const ty_value *arg)
{
    return drop(arg, TY_MAX_RANK);
}

static ty_tensor *dropout2d(const ty_value *arg)
{
    if (arg[0].tensor->rank < 2)
        return ty_refuse(TY_ERR_SHAPE,
                         "input must be [batch, channels, ...], got %s; for single elements use dropout",
                         ty_describe(arg[0].tensor).text);
    return drop(arg, 2);
}

/* Of `dims` spatial dimensions, and with or without a batch. */
static ty_tensor *drop_channels(const ty_value *arg, int dims)
{
    int drawn = arg[0].tensor->rank - dims;
    if (drawn != 1 && drawn != 2)
        return ty_refuse(TY_ERR_SHAPE, "input must have %d dimensions, or %d without a batch, got %s",
                         dims + 2, dims + 1, ty_describe(arg[0].tensor).text);
    return drop(arg, drawn);
}

static ty_tensor *dropout1d(const ty_value *arg)
{
    return drop_channels(arg, 1);
}

static ty_tensor *dropout3d(const ty_value *arg)
{
    return drop_channels(arg, 3);
}

/* Drops to SELU's lowest value, and then restores a mean of 0 and a variance of 1. */
static ty_tensor *drop_to_saturation(const ty_value *arg, int drawn)
{
    static ty_formula formula = {"alpha_dropout", "x p low scale #state #place", "y",
                                 "y = scale * (where(uniform(state, place) < p, low, x) - p * low)"};
    ty_tensor *x = arg[0].tensor;
    double p = arg[1].real, low = -1.7580993408473766;
    if (ty_require_fraction(p, "p") || !arg[2].integer || p == 0 || ty_require_float(x, "input"))
        return x;
    ty_draws draws = draws_for(x, drawn);
    double scale = p < 1 ? 1 / sqrt((1 - p) * (1 + p * low * low)) : 0;
    return ty_evaluate(
        &formula, &(ty_evaluation){TY_INPUTS(x, p, low, scale, draws.state, draws.position), x->dtype}, NULL);
}

static ty_tensor *alpha_dropout(const ty_value *arg)
{
    return drop_to_saturation(arg, TY_MAX_RANK);
}

static ty_tensor *feature_alpha_dropout(const ty_value *arg)
{
    return drop_to_saturation(arg, 2);
}

static ty_tensor *rrelu(const ty_value *arg)
{
    static ty_formula formula = {"rrelu", "x low width #state #place", "y",
                                 "y = where(x > 0, x, x * (low + width * uniform(state, place)))"};
    ty_tensor *x = arg[0].tensor;
    double low = arg[1].real, high = arg[2].real;
    if (ty_require_float(x, "input") || !(low <= high))
        return ty_refuse(TY_ERR_ARGUMENT, "lower must be at most upper, got %g and %g", low, high);
    if (!arg[3].integer)
        return TY_OP("leaky_relu", x, (low + high) / 2);
    ty_draws draws = draws_for(x, TY_MAX_RANK);
    return ty_evaluate(&formula,
                       &(ty_evaluation){TY_INPUTS(x, low, high - low, draws.state, draws.position), x->dtype},
                       NULL);
}

const ty_operator ty_dropout_operators[] = {
    {.name = "dropout",
     .args = "tensor x, real p=0.5, bool training=true",
     .flags = TY_FUNCTIONAL,
     .run = dropout,
     .doc = "In training, zeroes each element with probability p and divides the rest by 1 - p.",
     .example = "F.dropout(ty.ones(2, 4), 0.25)"},
    {.name = "dropout1d",
     .args = "tensor x, real p=0.5, bool training=true",
     .flags = TY_FUNCTIONAL,
     .run = dropout1d,
     .doc = "Dropout of whole channels of [batch, channels, length].",
     .example = "F.dropout1d(ty.ones(2, 4, 3), 0.25)"},
    {.name = "dropout2d",
     .args = "tensor x, real p=0.5, bool training=true",
     .flags = TY_FUNCTIONAL,
     .run = dropout2d,
     .doc = "Dropout of whole channels of [batch, channels, ...].",
     .example = "F.dropout2d(ty.ones(2, 4, 3, 3), 0.25)"},
    {.name = "dropout3d",
     .args = "tensor x, real p=0.5, bool training=true",
     .flags = TY_FUNCTIONAL,
     .run = dropout3d,
     .doc = "Dropout of whole channels of [batch, channels, depth, height, width].",
     .example = "F.dropout3d(ty.ones(2, 4, 1, 2, 2), 0.25)"},
    {"alpha_dropout", "tensor x, real p=0.5, bool training=false",
     "Dropout for SELU networks, which keeps a mean of 0 and a variance of 1.", .flags = TY_FUNCTIONAL,
     .run = alpha_dropout, .example = "F.alpha_dropout(ty.randn(2, 4), 0.25, true)"},
    {"feature_alpha_dropout", "tensor x, real p=0.5, bool training=false",
     "alpha_dropout of whole channels of [batch, channels, ...].", .flags = TY_FUNCTIONAL,
     .run = feature_alpha_dropout, .example = "F.feature_alpha_dropout(ty.randn(2, 4, 3), 0.25, true)"},
    {"rrelu", "tensor x, real lower=0.125, real upper=0.3333333333333333, bool training=false",
     "leaky_relu with slopes drawn from lower to upper in training, and otherwise their mean.",
     .flags = TY_FUNCTIONAL, .run = rrelu, .example = "F.rrelu(ty.randn(4), { training = true })"},
    {0},
};
