/* Activations that look beyond one element or have a weight. */
#include "ops/layers/layers.h"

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

static ty_tensor *softmin(const ty_value *arg)
{
    static ty_formula formula = {"softmin", "x", "y", "e = exp(detach(amin(x)) - x); y = e * (1 / sum(e))",
                                 "d_x = y * (sum(g * y) - g)"};
    return along_dimension(&formula, arg);
}

static ty_tensor *gumbel_softmax(const ty_value *arg)
{
    /* A draw of 0 would be minus infinity. The gradient of a hard sample is the soft one's. */
#define SOFT_SAMPLE \
    "z = (x - log(-log(max(uniform(state, place), 1e-10)))) / tau; top = detach(amax(z)); e = exp(z - " \
    "top); soft = e / sum(e);"
#define GUMBEL(result) \
    { \
        "gumbel_softmax", "x tau #state #place", "y", SOFT_SAMPLE result, \
            "d_x = soft * (g - sum(g * soft)) / tau" \
    }
    static ty_formula formulas[] = {GUMBEL("y = soft"),
                                    GUMBEL("y = real(place == amin(where(z == top, place, amax(place))))")};
    ty_tensor *x = arg[0].tensor;
    if (ty_require_float(x, "logits") || !(arg[1].real > 0))
        return ty_refuse(TY_ERR_ARGUMENT, "tau must be positive, got %g", arg[1].real);
    ty_draws draws = ty_draw(NULL, x->device, x->size, x->rank);
    ty_evaluation evaluation = {TY_INPUTS(x, arg[1], draws.state, draws.position), ty_precise_dtype(x),
                                1U << arg[3].integer};
    return ty_evaluate(&formulas[arg[2].integer], &evaluation, NULL);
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
    {"softmin", "tensor x, dim dim, *, dtype dtype=none", "The softmax of -x.", .flags = TY_FUNCTIONAL,
     .run = softmin, .example = "F.softmin(ty.randn(2, 5), -1)"},
    {"gumbel_softmax", "tensor logits, real tau=1, bool hard=false, *, dim dim=-1",
     "A differentiable draw from the categories: the softmax of the logits plus Gumbel noise, over tau. With "
     "`hard` it is "
     "one-hot, and keeps that gradient.",
     .flags = TY_FUNCTIONAL, .run = gumbel_softmax, .example = "F.gumbel_softmax(ty.randn(2, 5), 0.5, true)"},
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
    {0},
};
