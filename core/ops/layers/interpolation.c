/* Resizing. Interpolation is separable: along one dimension at a time, each output is a weighted sum of a few
 * inputs, which a table of sources and weights lists. The gradient is the same sum with the table transposed,
 * so it needs no atomic additions. */
#include "ops/geometry.h"
#include "ops/layers/blend.h"
#include "ops/layers/layers.h"
#include "ops/layers/window.h"

#include <math.h>
#include <string.h>

typedef enum { NEAREST, NEAREST_EXACT, LINEAR, CUBIC } filter;

/* How one dimension is resized. */
typedef struct {
    ty_device *device;
    ty_dtype math;
    filter filter;
    int64_t inputs, outputs;
    double scale; /* the distance between neighbouring outputs, in inputs */
    bool align_corners, antialias;
} axis;

typedef ty_blend_table table;

/* ---- Tables ---- */

/* How far from its centre, in inputs, an output's sources lie. */
static double support(const axis *a)
{
    return (a->filter == CUBIC ? 2 : 1) * (a->antialias ? fmax(a->scale, 1) : 1);
}

static double shift_of(const axis *a)
{
    return a->align_corners || a->filter == NEAREST ? 0 : 0.5;
}

#define NEAREST_SOURCE "min(int((real(i) + shift) * scale), last)"
#define FILTER_AT_D "where(cubic, " TY_CUBIC_AT_D ", max(1 - d, 0))"

#define CENTRE "exact = (real(i) + shift) * scale - shift; centre = where(cubic, exact, max(exact, 0));"
#define SOURCE_AND_WEIGHT(tap) \
    "j = floor(centre) - cubic + " tap "; d = abs(j - centre); source = min(max(int(j), 0), last);" \
    "weight = " FILTER_AT_D

static table forward_table(const axis *a)
{
    static ty_formula nearest = {.name = "nearest_table",
                                 .inputs = "#i shift scale #last",
                                 .outputs = "source weight",
                                 .body = "source = " NEAREST_SOURCE "; weight = real(i >= 0)"};
    static ty_formula point = {.name = "interpolation_table",
                               .inputs = "#i #tap shift scale #last cubic a",
                               .outputs = "source weight",
                               .body = CENTRE SOURCE_AND_WEIGHT("real(tap)")};
    /* The filter widens with the scale, and what falls outside the input is left out of the mean. */
    static ty_formula smooth = {
        .name = "antialias_table",
        .inputs = "#i #tap support scale #last cubic a",
        .outputs = "source weight",
        .body =
            "centre = (real(i) + 0.5) * scale; j = max(int(centre - support + 0.5), 0) + tap;"
            "d = abs(real(j) - centre + 0.5) / max(scale, 1); share = where(j <= last, " FILTER_AT_D ", 0);"
            "total = sum(share); source = min(j, last); weight = where(total != 0, share / total, 0)"};

    bool blends = a->filter >= LINEAR;
    int64_t taps = !blends ? 1 : (int64_t)ceil(2 * support(a)) + a->antialias;
    int64_t size[] = {a->outputs, a->antialias ? TY_MIN(taps, a->inputs) : taps};
    table t = {ty_empty(a->device, TY_INT64, size, 2), ty_empty(a->device, a->math, size, 2)};
    ty_tensor *i = ty_positions_along(0, size[0], 0, 2), *tap = ty_positions_along(0, size[1], 1, 2);
    double shift = shift_of(a);
    if (!blends) /* PyTorch rounds these positions in float32 whatever the dtype */
        ty_evaluate(&nearest,
                    &(ty_evaluation){TY_INPUTS(i, shift, a->scale, a->inputs - 1), .dtype = TY_FLOAT32,
                                     .into = {t.source, t.weight}},
                    NULL);
    else
        ty_evaluate(
            a->antialias ? &smooth : &point,
            &(ty_evaluation){TY_INPUTS(i, tap, a->antialias ? support(a) : shift, a->scale, a->inputs - 1,
                                       a->filter == CUBIC, a->antialias ? -0.5 : -0.75),
                             .dtype = a->math, .reduced = a->antialias ? 1U << 1 : 0,
                             .into = {t.source, t.weight}},
            NULL);
    return t;
}

/* For each input, a run of outputs that holds all those it reaches, and its weight in each. */
static table transposed_table(const axis *a)
{
    static ty_formula transpose = {
        .name = "transposed_table",
        .inputs = "#sources weights #j #tap radius spread #latest #taps",
        .outputs = "source' weight'",
        .body = "i = min(max(int((real(j) - radius) * spread) - 1, 0), latest) + tap; source = amax(i);"
                "weight = sum(where(at(sources, i * taps) == j, at(weights, i * taps), 0))"};

    table forward = forward_table(a);
    double radius = support(a), spread = a->scale > 0 ? 1 / a->scale : 0;
    int64_t taps =
        a->scale > 0 ? (int64_t)fmin((2 * radius + 1) * spread + 4, (double)a->outputs) : a->outputs;
    ty_tensor *outputs[2];
    ty_evaluate(&transpose,
                &(ty_evaluation){
                    TY_INPUTS(TY_OP("select", forward.source, 0, 0), TY_OP("select", forward.weight, 0, 0),
                              ty_positions_along(0, a->inputs, 0, 3), ty_positions_along(0, taps, 1, 3),
                              radius, spread, a->outputs - taps, ty_size(forward.source, 1)),
                    .dtype = a->math, .reduced = 1U << 2, .output_dtype = {TY_INT64}},
                outputs);
    if (ty_failure())
        return forward;
    return (table){ty_drop_dims(outputs[0], 1U << 2), ty_drop_dims(outputs[1], 1U << 2)};
}

/* ---- The primitive ---- */

static ty_tensor *empty_result(const ty_tensor *x, int dim, const axis *a)
{
    return ty_empty_ordered(x->device, x->dtype, ty_resized(x, dim, a->outputs).size, x->rank, x->stride);
}

#define ALONG_INPUTS "x #i shift scale #last #step"

static ty_tensor *evaluate_along(ty_formula *formula, ty_tensor *x, int dim, const axis *a)
{
    ty_evaluation evaluation = {TY_INPUTS(ty_first_along(x, 1U << dim),
                                          ty_positions_along(0, a->outputs, dim, x->rank), shift_of(a),
                                          a->scale, a->inputs - 1, x->stride[dim]),
                                x->dtype, .into = {empty_result(x, dim, a)}};
    return ty_evaluate(formula, &evaluation, NULL);
}

/* The nearest table's sources are worked out on the way. Other arithmetic than float32 would round them
 * otherwise. */
static ty_tensor *copy_nearest(ty_tensor *x, int dim, const axis *a)
{
    static ty_formula direct = {"resample", ALONG_INPUTS, "y", "y = at(x, " NEAREST_SOURCE " * step)"};
    static ty_formula listed = {"resample", "x #source #step", "y", "y = at(x, source * step)"};
    if (ty_math_dtype(x->dtype) == TY_FLOAT32)
        return evaluate_along(&direct, x, dim, a);
    ty_tensor *sources = ty_vector_along(TY_OP("select", forward_table(a).source, 1, 0), dim, x->rank);
    ty_evaluation evaluation = {TY_INPUTS(ty_first_along(x, 1U << dim), sources, x->stride[dim]), x->dtype,
                                .into = {empty_result(x, dim, a)}};
    return ty_evaluate(&listed, &evaluation, NULL);
}

/* Works out each output's row of the table on the way, for a GPU on which a launch costs more than that. */
static ty_tensor *blend_without_table(ty_tensor *x, int dim, const axis *a)
{
#define TERM(tap) \
    SOURCE_AND_WEIGHT(#tap) "; t" #tap " = where(weight != 0, weight * at(x, source * step), 0);"
#define BLEND(cubic, terms) \
    { \
        "resample", ALONG_INPUTS, "y", "cubic = " #cubic "; a = -0.75;" CENTRE terms \
    }
    static ty_formula linear = BLEND(0, TERM(0) TERM(1) "y = t0 + t1");
    static ty_formula cubic = BLEND(1, TERM(0) TERM(1) TERM(2) TERM(3) "y = t0 + t1 + t2 + t3");
    return evaluate_along(a->filter == CUBIC ? &cubic : &linear, x, dim, a);
}

enum { INPUT, DIM, FILTER, INPUTS, OUTPUTS, SCALE, ALIGN_CORNERS, ANTIALIAS, TRANSPOSED };

static ty_tensor *resample(const ty_value *arg)
{
    ty_tensor *x = arg[INPUT].tensor;
    int dim = (int)arg[DIM].integer;
    bool transposed = arg[TRANSPOSED].integer;
    axis a = {x->device,
              x->dtype == TY_FLOAT64 ? TY_FLOAT64 : TY_FLOAT32,
              (filter)arg[FILTER].integer,
              arg[INPUTS].integer,
              arg[OUTPUTS].integer,
              arg[SCALE].real,
              arg[ALIGN_CORNERS].integer,
              arg[ANTIALIAS].integer};
    bool copies = a.filter < LINEAR && !transposed;
    if (!copies && ty_require_float(x, "input"))
        return ty_placeholder();
    if (x->rank == 0 || x->rank == TY_MAX_RANK || a.inputs < 1 || a.outputs < 1 ||
        !(a.scale >= 0 && a.scale <= 2 * (double)a.inputs) ||
        x->size[dim] != (transposed ? a.outputs : a.inputs))
        return ty_refuse(TY_ERR_SHAPE, "%s does not fit the sizes and scale given", ty_describe(x).text);
    bool is_small = ty_numel(x) / x->size[dim] <= (1 << 20) / a.outputs;
    if (is_small && !copies && !transposed && !a.antialias && !ty_is_cpu(x->device))
        return blend_without_table(x, dim, &a);
    return copies ? copy_nearest(x, dim, &a)
                  : ty_blend_along(x, dim, transposed ? transposed_table(&a) : forward_table(&a));
}

static void resample_backward(const ty_backward *step)
{
    ty_value arg[TRANSPOSED + 1];
    memcpy(arg, step->arg, sizeof arg);
    arg[INPUT] = ty_tensor_value(step->grad[0]);
    arg[TRANSPOSED] = ty_boolean_value(!arg[TRANSPOSED].integer);
    step->d[INPUT] = ty_result(ty_invoke("resample", arg, TY_COUNT(arg)), 0);
}

/* ---- interpolate ---- */

enum { SIZE = 1, SCALE_FACTOR, MODE, ALIGNS, RECOMPUTE, SMOOTHS };

static const struct {
    const char *name;
    filter filter;
    int dims; /* 0 for any */
} modes[] = {{"nearest", NEAREST},    {"nearest-exact", NEAREST_EXACT}, {"linear", LINEAR, 1},
             {"bilinear", LINEAR, 2}, {"trilinear", LINEAR, 3},         {"bicubic", CUBIC, 2},
             {"area", NEAREST}};

static ty_status check_mode(const ty_value *arg, int mode)
{
    const ty_tensor *x = arg[INPUT].tensor;
    int dims = x->rank - 2;
    if (mode == TY_COUNT(modes))
        return ty_fail(TY_ERR_ARGUMENT,
                       "mode must be one of \"nearest\", \"nearest-exact\", \"linear\", \"bilinear\", "
                       "\"trilinear\", \"bicubic\" and \"area\", got \"%.40s\"",
                       arg[MODE].text);
    if (dims < 1 || dims > 3 || ty_product(x->size + 2, dims) == 0)
        return ty_fail(TY_ERR_SHAPE,
                       "input %s must be [batch, channels] and then one to three sizes above 0; give one "
                       "sample a batch with unsqueeze",
                       ty_describe(x).text);
    if (modes[mode].dims && modes[mode].dims != dims)
        return ty_fail(TY_ERR_SHAPE,
                       "mode \"%s\" needs an input of %d dimensions, got %s; for that shape use \"%s\"",
                       modes[mode].name, modes[mode].dims + 2, ty_describe(x).text, modes[1 + dims].name);
    if (arg[ALIGNS].kind != TY_NONE && !modes[mode].dims)
        return ty_fail(TY_ERR_ARGUMENT, "align_corners has no meaning in mode \"%s\"; leave it out",
                       modes[mode].name);
    if (arg[SMOOTHS].integer && modes[mode].dims != 2)
        return ty_fail(TY_ERR_ARGUMENT, "antialias needs mode \"bilinear\" or \"bicubic\", got \"%s\"",
                       modes[mode].name);
    return modes[mode].dims && x->dtype != TY_UINT8 ? ty_require_float(x, "input") : TY_OK;
}

/* The output's spatial sizes, and the distance between its positions along each. */
static ty_status read_sizes(const ty_value *arg, int64_t size[3], double scale[3])
{
    const ty_tensor *x = arg[INPUT].tensor;
    int dims = x->rank - 2;
    bool by_factor = arg[SIZE].kind == TY_NONE;
    ty_value given = arg[by_factor ? SCALE_FACTOR : SIZE];
    if (by_factor == (arg[SCALE_FACTOR].kind == TY_NONE))
        return ty_fail(TY_ERR_ARGUMENT, "give either size or scale_factor, as in { scale_factor = 2 }");
    if (given.count != 1 && given.count != dims)
        return ty_fail(TY_ERR_ARGUMENT,
                       "%s must be one number or a list of %d for input %s, got a list of %d",
                       by_factor ? "scale_factor" : "size", dims, ty_describe(x).text, given.count);
    for (int d = 0; d < dims; d++) {
        int i = given.count == 1 ? 0 : d;
        double inputs = (double)x->size[2 + d];
        double outputs = by_factor ? floor(inputs * given.reals[i]) : (double)given.integers[i];
        if (!(outputs >= 1 && outputs <= (double)TY_MAX_WINDOW_SETTING))
            return ty_fail(TY_ERR_ARGUMENT,
                           "the result's sizes must be from 1 to 2^30, got %.0f for input %s", outputs,
                           ty_describe(x).text);
        size[d] = (int64_t)outputs;
        if (arg[ALIGNS].integer)
            scale[d] = outputs > 1 ? (inputs - 1) / (outputs - 1) : 0;
        else
            scale[d] = by_factor && !arg[RECOMPUTE].integer ? 1 / given.reals[i] : inputs / outputs;
    }
    return TY_OK;
}

/* Float32 holds the inverse of a power of two, so the nearest element is the same by any arithmetic. */
static bool only_repeats(const ty_tensor *x, const int64_t *size, const double *scale)
{
    bool repeats = 2 * x->rank - 2 <= TY_MAX_RANK && ty_product(x->size, x->rank) > 0, grows = false;
    for (int d = 2; repeats && d < x->rank; d++) {
        int64_t factor = size[d - 2] / x->size[d];
        repeats = factor * x->size[d] == size[d - 2] && !(factor & (factor - 1)) &&
                  scale[d - 2] * (double)factor == 1;
        grows |= factor > 1;
    }
    return repeats && grows;
}

/* As one copy of a broadcast view, which fuses with its neighbours and whose gradient is a sum. */
static ty_tensor *repeat_elements(ty_tensor *x, const int64_t *size)
{
    int rank = x->rank, count = 0;
    bool is_channels_last = x->stride[1] < x->stride[rank - 1];
    int64_t single[TY_MAX_RANK], repeated[TY_MAX_RANK], result[TY_MAX_RANK];
    x = is_channels_last ? ty_move_dim(x, 1, rank - 1) : x;
    for (int d = 0, first = is_channels_last ? 1 : 2; d < rank; d++) {
        bool is_spatial = d >= first && d < first + rank - 2;
        result[d] = is_spatial ? size[d - first] : x->size[d];
        single[count] = repeated[count] = x->size[d];
        count++;
        if (is_spatial) {
            single[count] = 1;
            repeated[count++] = result[d] / x->size[d];
        }
    }
    x = TY_OP("expand", TY_OP("reshape", x, ty_integers_value(single, count)),
              ty_integers_value(repeated, count));
    x = TY_OP("reshape", TY_OP("contiguous", x), ty_integers_value(result, rank));
    return is_channels_last ? ty_move_dim(x, rank - 1, 1) : x;
}

/* An element costs most along the innermost dimension, so that is resized where the image is smallest. */
static void order_passes(const ty_tensor *x, const int64_t *size, int *order)
{
    double turn[3];
    for (int d = 0; d < x->rank - 2; d++) {
        turn[d] = (double)(x->stride[2 + d] + 1) * (size[d] < x->size[2 + d] ? -1 : 1);
        int at = d;
        for (; at > 0 && turn[order[at - 1]] > turn[d]; at--)
            order[at] = order[at - 1];
        order[at] = d;
    }
}

static ty_tensor *interpolate(const ty_value *arg)
{
    static ty_formula to_bytes = {
        .name = "round_to_bytes", .inputs = "x", .outputs = "y", .body = "y = min(max(x + 0.5, 0), 255)"};
    static const char *const area[] = {"adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d"};
    int mode = 0;
    while (mode < TY_COUNT(modes) && strcmp(modes[mode].name, arg[MODE].text) != 0)
        mode++;
    int64_t size[3];
    double scale[3];
    if (check_mode(arg, mode) || read_sizes(arg, size, scale))
        return ty_placeholder();
    ty_tensor *x = arg[INPUT].tensor;
    int dims = x->rank - 2;
    if (strcmp(modes[mode].name, "area") == 0)
        return ty_result(ty_invoke(area[dims - 1], TY_VALUES(x, ty_integers_value(size, dims)), 2), 0);

    filter chosen = modes[mode].filter;
    if (chosen < LINEAR && only_repeats(x, size, scale))
        return repeat_elements(x, size);
    ty_tensor *y = chosen >= LINEAR && x->dtype != TY_FLOAT64 ? ty_cast(x, TY_FLOAT32) : x;
    int order[3];
    order_passes(x, size, order);
    for (int pass = 0; pass < dims; pass++) {
        int d = order[pass];
        bool unchanged =
            size[d] == x->size[2 + d] && (scale[d] == 1 || chosen == NEAREST || chosen == LINEAR);
        if (!unchanged)
            y = TY_OP("resample", y, 2 + d, chosen, x->size[2 + d], size[d], scale[d],
                      (bool)arg[ALIGNS].integer, arg[SMOOTHS]);
    }
    if (y == x)
        return TY_OP("clone", x);
    if (x->dtype == TY_UINT8 && chosen >= LINEAR)
        return ty_evaluate(
            &to_bytes, &(ty_evaluation){TY_INPUTS(y), .dtype = TY_FLOAT32, .output_dtype = {TY_UINT8}}, NULL);
    return ty_cast(y, x->dtype);
}

/* ---- Trading channels for pixels ---- */

static ty_tensor *move_pixels(const ty_value *arg, bool to_space)
{
    ty_tensor *x = arg[0].tensor;
    int64_t factor = arg[1].integer, channels = ty_size(x, -3), height = ty_size(x, -2),
            width = ty_size(x, -1);
    if (x->rank < 3)
        return ty_refuse(TY_ERR_SHAPE, "input %s must end in [channels, height, width]", ty_describe(x).text);
    if (factor < 1 || factor > 32768)
        return ty_refuse(TY_ERR_ARGUMENT, "the factor must be from 1 to 32768, got %lld", (long long)factor);
    if (to_space ? channels % (factor * factor) != 0 : height % factor != 0 || width % factor != 0)
        return ty_refuse(TY_ERR_SHAPE, "the %s of input %s must be divisible by %lld",
                         to_space ? "channels" : "height and width", ty_describe(x).text,
                         (long long)(to_space ? factor * factor : factor));

    ty_view result = x->view;
    int64_t batch = ty_product(x->size, x->rank - 3), *size = result.size + x->rank - 3;
    if (to_space) {
        size[0] /= factor * factor, size[1] *= factor, size[2] *= factor;
        x = TY_OP("permute", TY_RESHAPE(x, batch, size[0], factor, factor, height, width),
                  TY_INTS(0, 4, 2, 5, 3, 1));
    } else {
        size[0] *= factor * factor, size[1] /= factor, size[2] /= factor;
        x = TY_OP("permute", TY_RESHAPE(x, batch, channels, size[1], factor, size[2], factor),
                  TY_INTS(0, 2, 4, 1, 3, 5));
    }
    ty_tensor *dense = ty_contiguous(x);
    ty_tensor *pixels = TY_RESHAPE(dense == x ? TY_OP("clone", x) : dense, batch, size[1], size[2], size[0]);
    return ty_reshape(TY_OP("permute", pixels, TY_INTS(0, 3, 1, 2)), result.size, result.rank);
}

static ty_tensor *pixel_shuffle(const ty_value *arg)
{
    return move_pixels(arg, true);
}

static ty_tensor *pixel_unshuffle(const ty_value *arg)
{
    return move_pixels(arg, false);
}

const ty_operator ty_interpolation_operators[] = {
    {.name = "interpolate",
     .args = "tensor input, ints size=none, reals scale_factor=none, text mode=nearest, bool "
             "align_corners=none, bool recompute_scale_factor=false, bool antialias=false",
     .flags = TY_FUNCTIONAL,
     .run = interpolate,
     .doc = "Resizes the dimensions after [batch, channels]. The mode is \"nearest\", \"nearest-exact\", "
            "\"linear\", \"bilinear\", \"trilinear\", \"bicubic\" or \"area\". uint8 is blended in float32 "
            "and rounded.",
     .example = "F.interpolate(ty.rand(1, 3, 8, 8), { scale_factor = 2, mode = \"bilinear\" })"},
    {.name = "pixel_shuffle",
     .args = "tensor input, int upscale_factor",
     .flags = TY_FUNCTIONAL,
     .run = pixel_shuffle,
     .doc = "Turns [..., C * r * r, H, W] into [..., C, H * r, W * r].",
     .example = "F.pixel_shuffle(ty.rand(1, 12, 8, 8), 2)"},
    {.name = "pixel_unshuffle",
     .args = "tensor input, int downscale_factor",
     .flags = TY_FUNCTIONAL,
     .run = pixel_unshuffle,
     .doc = "Turns [..., C, H * r, W * r] into [..., C * r * r, H, W].",
     .example = "F.pixel_unshuffle(ty.rand(1, 3, 8, 8), 2)"},
    {.name = "resample",
     .args = "tensor input, dim dim, nearest|exact|linear|cubic filter, int inputs, int outputs, real scale, "
             "bool align_corners=false, bool antialias=false, bool transposed=false",
     .flags = TY_INTERNAL | TY_NO_METHOD,
     .run = resample,
     .backward = resample_backward,
     .doc = "Resizes one dimension or, transposed, gives the gradient of that."},
    {0},
};
