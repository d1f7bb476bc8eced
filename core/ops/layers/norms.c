/* Norms whose statistics come from one sample: layer, RMS, local response, and unit length. */
#include "ops/layers/norms.h"
#include "ops/geometry.h"

ty_tensor *ty_sample_along(const ty_tensor *x, ty_dims dims, int quarters)
{
    ty_view view = x->view;
    for (int d = 0; d < view.rank; d++)
        if (dims >> d & 1) {
            view.offset += view.size[d] * quarters / 4 * view.stride[d];
            view.size[d] = 1;
        }
    return ty_from_view(&view);
}

ty_tensor *ty_standardize(ty_tensor *x, ty_dims reduced, ty_tensor *weight, ty_tensor *bias, double eps,
                          ty_dtype dtype)
{
    static ty_formula formula = {
        .name = "standardize",
        .inputs = "x weight bias eps",
        .outputs = "y center' scale'",
        .body = "center = mean(x); apart = x - center; scale = rsqrt(mean(apart * apart) + eps); "
                "unit = apart * scale; y = unit * weight + bias",
        .grad = "h = g * weight; d_x = (h - mean(h) - unit * mean(h * unit)) * scale; "
                "d_weight = g * unit; d_bias = g"};
    ty_dtype math = ty_math_dtype(x->dtype);
    ty_evaluation evaluation = {TY_INPUTS(x, ty_tensor_or(weight, 1), ty_tensor_or(bias, 0), eps),
                                .dtype = math, .reduced = reduced, .output_dtype = {dtype}};
    return ty_evaluate(&formula, &evaluation, NULL);
}

/* Checks that x ends in `shape`, as its weight does, and gives those dimensions. */
static ty_status trailing_dims(const ty_tensor *x, ty_value shape, const ty_tensor *weight, ty_dims *dims)
{
    TY_TRY(ty_require_float(x, "input"));
    int leading = x->rank - shape.count;
    bool fits = shape.count > 0 && leading >= 0;
    for (int d = 0; fits && d < shape.count; d++)
        fits = x->size[leading + d] == shape.integers[d];
    if (!fits)
        return ty_fail(TY_ERR_SHAPE, "input %s must end in the sizes of normalized_shape, %s",
                       ty_describe(x).text, ty_format_shape(shape.integers, shape.count).text);
    *dims = ty_all_dims(x->rank) & ~ty_all_dims(leading);
    return ty_require_companion(x, weight, "weight", shape.integers, shape.count);
}

static ty_tensor *layer_norm(const ty_value *arg)
{
    ty_tensor *x = arg[0].tensor, *weight = arg[2].tensor, *bias = arg[3].tensor;
    ty_dims reduced = 0;
    if (trailing_dims(x, arg[1], weight, &reduced) ||
        ty_require_companion(x, bias, "bias", arg[1].integers, arg[1].count))
        return ty_placeholder();
    return ty_standardize(x, reduced, weight, bias, arg[4].real, ty_precise_dtype(x));
}

static ty_tensor *rms_norm(const ty_value *arg)
{
    static ty_formula formula = {
        .name = "rms_norm",
        .inputs = "x weight eps",
        .outputs = "y scale'",
        .body = "scale = rsqrt(mean(x * x) + eps); unit = x * scale; y = unit * weight",
        .grad = "h = g * weight; d_x = (h - unit * mean(h * unit)) * scale; d_weight = g * unit"};
    ty_tensor *x = arg[0].tensor, *weight = arg[2].tensor;
    ty_dims reduced = 0;
    if (trailing_dims(x, arg[1], weight, &reduced))
        return ty_placeholder();
    ty_dtype math = ty_math_dtype(x->dtype);
    double eps = arg[3].kind != TY_NONE ? arg[3].real : math == TY_FLOAT64 ? 0x1p-52 : 0x1p-23;
    ty_evaluation evaluation = {TY_INPUTS(x, ty_tensor_or(weight, 1), eps), .dtype = math, .reduced = reduced,
                                .output_dtype = {x->dtype}};
    return ty_evaluate(&formula, &evaluation, NULL);
}

static ty_tensor *local_response_norm(const ty_value *arg)
{
    static ty_formula energy = {
        .name = "window_energy", .inputs = "x", .outputs = "y'", .body = "y = mean(x * x)"};
    static ty_formula damp = {.name = "local_response_norm",
                              .inputs = "x energy alpha beta k",
                              .outputs = "y",
                              .body = "y = x * pow(k + alpha * energy, -beta)"};
    ty_tensor *x = arg[0].tensor;
    int64_t window = arg[1].integer;
    if (ty_require_channels(x, NULL, NULL))
        return ty_placeholder();
    if (window < 1 || window > INT32_MAX)
        return ty_refuse(TY_ERR_ARGUMENT, "size must be from 1 to %d, got %lld", INT32_MAX,
                         (long long)window);
    if (ty_numel(x) == 0)
        return x;
    ty_tensor *rows = TY_RESHAPE(x, x->size[0], x->size[1], -1);
    ty_tensor *padded = TY_OP("pad", rows, TY_INTS(0, 0, window / 2, (window - 1) / 2));
    ty_evaluation over_windows = {TY_INPUTS(TY_OP("unfold", padded, 1, window, 1)),
                                  .dtype = ty_math_dtype(x->dtype), .reduced = 1U << 3};
    ty_tensor *energies = ty_reshape(ty_evaluate(&energy, &over_windows, NULL), x->size, x->rank);
    return ty_evaluate(
        &damp, &(ty_evaluation){TY_INPUTS(x, energies, arg[2], arg[3], arg[4]), .dtype = x->dtype}, NULL);
}

static ty_tensor *normalize(const ty_value *arg)
{
    static ty_formula formula = {.name = "normalize",
                                 .inputs = "x length eps",
                                 .outputs = "y",
                                 .body = "y = x / where(length < eps, eps, length)"};
    ty_tensor *x = arg[0].tensor;
    if (!ty_is_complex(x->dtype) && ty_require_float(x, "input"))
        return ty_placeholder();
    ty_tensor *length = TY_OP("norm", ty_cast(x, ty_math_dtype(x->dtype)), arg[1], arg[2], true);
    return ty_evaluate(&formula, &(ty_evaluation){TY_INPUTS(x, length, arg[3]), .dtype = ty_precise_dtype(x)},
                       NULL);
}

static ty_tensor *cosine_similarity(const ty_value *arg)
{
    ty_tensor *a = arg[0].tensor, *b = arg[1].tensor;
    ty_dtype dtype = ty_promote(a->dtype, b->dtype);
    if (ty_require_float(a, "x1") || ty_require_float(b, "x2"))
        return ty_placeholder();
    ty_shape shape = ty_common_shape((ty_tensor *[]){a, b}, 2);
    ty_tensor *unit[2];
    for (int i = 0; i < 2; i++) {
        ty_tensor *wide = ty_expanded(ty_cast(arg[i].tensor, ty_math_dtype(dtype)), shape);
        unit[i] = TY_OP("normalize", wide, 2, arg[2], arg[3]);
    }
    return ty_cast(TY_OP("sum", TY_OP("mul", unit[0], unit[1]), arg[2]), dtype);
}

const ty_operator ty_norms_operators[] = {
    {.name = "layer_norm",
     .args = "tensor x, ints normalized_shape, tensor weight=none, tensor bias=none, real eps=1e-5",
     .flags = TY_FUNCTIONAL,
     .run = layer_norm,
     .doc = "Gives the last dimensions mean 0 and variance 1, then multiplies by weight and adds bias.",
     .example = "F.layer_norm(ty.randn(2, 8), { 8 })"},
    {.name = "rms_norm",
     .args = "tensor x, ints normalized_shape, tensor weight=none, real eps=none",
     .flags = TY_FUNCTIONAL,
     .run = rms_norm,
     .doc =
         "Divides by the root mean square of the last dimensions, then multiplies by weight. The default eps "
         "is the spacing of float32 at 1, or of float64 for such an input.",
     .example = "F.rms_norm(ty.randn(2, 8), { 8 })"},
    {.name = "local_response_norm",
     .args = "tensor x, int size, real alpha=1e-4, real beta=0.75, real k=1",
     .flags = TY_FUNCTIONAL,
     .run = local_response_norm,
     .doc = "x / (k + alpha * m) ^ beta, where m is the mean square over `size` neighbouring channels.",
     .example = "F.local_response_norm(ty.randn(2, 6, 4, 4), 3)"},
    {.name = "normalize",
     .args = "tensor x, real p=2, dims dim=1, real eps=1e-12",
     .flags = TY_FUNCTIONAL,
     .run = normalize,
     .doc = "Divides by the p-norm along `dim`, or by eps if that is larger.",
     .example = "F.normalize(ty.randn(2, 8))"},
    {.name = "cosine_similarity",
     .args = "tensor x1, tensor x2, position dim=1, real eps=1e-8",
     .flags = TY_FUNCTIONAL | TY_AUTOCAST_FLOAT,
     .run = cosine_similarity,
     .doc = "The cosine of the angle between vectors along `dim`. The two tensors broadcast.",
     .example = "F.cosine_similarity(ty.randn(2, 8), ty.randn(1, 8))"},
    {0},
};
