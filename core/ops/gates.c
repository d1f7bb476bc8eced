/* Activations that look beyond one element or have a weight, and dropout. */
#include "ops/layers.h"

static ty_formula softmax_formula = {.name = "softmax",
                                     .inputs = "x",
                                     .outputs = "y",
                                     .body = "e = exp(x - detach(amax(x))); y = e * (1 / sum(e))",
                                     .grad = "d_x = y * (g - sum(g * y))"};

static ty_formula log_softmax_formula = {
    .name = "log_softmax",
    .inputs = "x",
    .outputs = "y",
    .body = "shifted = x - detach(amax(x)); y = shifted - log(sum(exp(shifted)))",
    .grad = "d_x = g - exp(y) * sum(g)"};

static ty_tensor *along_dimension(ty_formula *formula, const ty_value *arg)
{
    ty_tensor *x = arg[0].tensor;
    ty_dtype dtype = arg[2].kind == TY_NONE ? ty_precise_dtype(x) : arg[2].dtype;
    if (!ty_is_float(dtype))
        return ty_refuse(TY_ERR_DTYPE, "needs a float dtype, got %s; convert with :float()",
                         ty_dtype_name(dtype));
    if (ty_promote(x->dtype, dtype) != dtype || !ty_is_float(x->dtype))
        x = ty_cast(x, dtype);
    ty_dims reduced = x->rank ? 1U << arg[1].integer : 0;
    return ty_evaluate(formula, &(ty_evaluation){TY_INPUTS(x), .dtype = dtype, .reduced = reduced}, NULL);
}

static ty_tensor *softmax(const ty_value *arg)
{
    return along_dimension(&softmax_formula, arg);
}

static ty_tensor *log_softmax(const ty_value *arg)
{
    return along_dimension(&log_softmax_formula, arg);
}

static ty_tensor *prelu(const ty_value *arg)
{
    static ty_formula formula = {
        .name = "prelu", .inputs = "x slope", .outputs = "y", .body = "y = where(x > 0, x, x * slope)"};
    ty_tensor *x = arg[0].tensor, *weight = arg[1].tensor;
    weight = weight->rank == 0 ? TY_RESHAPE(weight, 1) : weight;
    int64_t slopes = ty_numel(weight) == 1 ? 1 : ty_size(x, 1);
    if (ty_require_float(x, "input") || ty_require_companion(x, weight, "weight", &slopes, 1))
        return ty_placeholder();
    ty_tensor *slope = ty_vector_along(weight, 1, x->rank);
    return ty_evaluate(&formula, &(ty_evaluation){TY_INPUTS(x, slope), .dtype = x->dtype}, NULL);
}

static ty_tensor *glu(const ty_value *arg)
{
    static ty_formula formula = {
        .name = "glu", .inputs = "value gate", .outputs = "y", .body = "y = value * sigmoid(gate)"};
    ty_tensor *x = arg[0].tensor;
    int dim = (int)arg[1].integer;
    if (ty_require_float(x, "input"))
        return ty_placeholder();
    if (ty_size(x, dim) % 2)
        return ty_refuse(TY_ERR_SHAPE, "cannot halve dimension %d of %s: its size is odd", dim + ty_origin(),
                         ty_describe(x).text);
    int64_t half = x->size[dim] / 2;
    ty_tensor *value = TY_OP("narrow", x, dim, 0, half), *gate = TY_OP("narrow", x, dim, half, half);
    return ty_evaluate(&formula, &(ty_evaluation){TY_INPUTS(value, gate), .dtype = x->dtype}, NULL);
}

/* Makes one draw for each position of x's first `drawn` dimensions. The gradient draws the mask again. */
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
    int64_t size[TY_MAX_RANK];
    for (int d = 0; d < x->rank; d++)
        size[d] = d < drawn ? x->size[d] : 1;
    ty_draws draws = ty_draw(NULL, x->device, size, x->rank);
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

/* Winitzki's estimate, good to 2e-3, then Halley's method, which triples the digits at each turn. Near 1 the
 * residual comes from erfc, as erf has no digits left there. */
#define HALLEY_TURN(from, to) \
    "r" to " = where(size < 0.5, erf(" from ") - size, 1 - size - erfc(" from ")) * 0.886226925452758 * " \
    "exp(" from " * " from "); " to " = " from " - r" to " / (1 + " from " * r" to "); "

const ty_operator ty_gates_operators[] = {
    {.name = "softmax",
     .args = "tensor x, dim dim, dtype dtype=none",
     .flags = TY_EVERYWHERE,
     .run = softmax,
     .doc = "exp(x) divided by its sum along `dim`. A row that is all -inf gives NaN.",
     .example = "ty.randn(2, 5):softmax(-1)"},
    {.name = "log_softmax",
     .args = "tensor x, dim dim, dtype dtype=none",
     .flags = TY_EVERYWHERE,
     .run = log_softmax,
     .doc = "The logarithm of softmax, computed without overflow or underflow.",
     .example = "ty.randn(2, 5):log_softmax(-1)"},
    {.name = "prelu",
     .args = "tensor x, tensor weight",
     .flags = TY_FUNCTIONAL,
     .run = prelu,
     .doc = "x where it is positive, else x times a slope: one in all, or one for each channel.",
     .example = "F.prelu(ty.randn(2, 3), ty.tensor({ 0.25 }))"},
    {.name = "glu",
     .args = "tensor x, dim dim=-1",
     .flags = TY_FUNCTIONAL,
     .run = glu,
     .doc = "The first half of `dim` times the sigmoid of the second half.",
     .example = "F.glu(ty.randn(2, 6))"},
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
    {0},
};
