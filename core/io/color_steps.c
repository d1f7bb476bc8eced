/* Transforms that change the values of pixels. */
#include "io/pixels.h"
#include "io/transform_steps.h"

static double white_of(const ty_tensor *x)
{
    return x->dtype == TY_UINT8 ? 255 : 1;
}

static ty_dtype float_dtype(const ty_tensor *x)
{
    return x->dtype == TY_UINT8 ? TY_FLOAT32 : x->dtype;
}

ty_tensor *ty_as_pixels(ty_tensor *x, ty_dtype dtype)
{
    static ty_formula to_bytes = {
        .name = "to_bytes", .inputs = "x", .outputs = "y", .body = "y = round(clamp(x, 0, 255))"};
    if (dtype != TY_UINT8)
        return ty_cast(x, dtype);
    return ty_evaluate(&to_bytes,
                       &(ty_evaluation){TY_INPUTS(x), .dtype = TY_FLOAT32, .output_dtype = {dtype}}, NULL);
}

ty_tensor *ty_to_tensor_step(ty_tensor *x, const ty_transform *step)
{
    (void)step;
    return x->dtype == TY_UINT8 ? TY_OP("div", x, 255) : x;
}

/* A value for each channel. With channels innermost it is repeated along a row, or the loop over x would be
 * only as long as one pixel. */
static ty_tensor *for_channels(const ty_tensor *x, const double *values, int count)
{
    int64_t repeats = x->stride[1] == 1 && count > 1 ? x->size[3] : 1;
    ty_dtype dtype = ty_math_dtype(float_dtype(x));
    char *row = ty_pool_calloc((size_t)(repeats * count), ty_dtype_size(dtype));
    if (!row)
        return ty_placeholder();
    for (int64_t i = 0; i < repeats * count; i++)
        ty_store_element(row + (size_t)i * ty_dtype_size(dtype), dtype, ty_real_value(values[i % count]));
    ty_tensor *repeated = ty_from_host(x->device, dtype, (const int64_t[]){1, repeats, count}, 3, row);
    return TY_OP("permute", repeated, TY_INTS(2, 0, 1));
}

ty_tensor *ty_normalize_step(ty_tensor *x, const ty_transform *step)
{
    static ty_formula normalize = {
        .name = "normalize", .inputs = "x centre scale", .outputs = "y", .body = "y = (x - centre) * scale"};
    int count = step->count / 2;
    if (count != 1 && count != x->size[1])
        return ty_refuse(TY_ERR_SHAPE, "there are %d means, but the image has %d channels", count,
                         (int)x->size[1]);
    double centre[TY_MAX_TRANSFORM_ARGS / 2], scale[TY_MAX_TRANSFORM_ARGS / 2];
    for (int c = 0; c < count; c++) {
        if (x->dtype == TY_UINT8 && step->arg[c] > 1)
            return ty_refuse(TY_ERR_ARGUMENT,
                             "bytes count as 0..1, so the mean %g is too large; divide the means "
                             "and deviations by 255",
                             step->arg[c]);
        centre[c] = step->arg[c] * white_of(x);
        scale[c] = 1 / (step->arg[count + c] * white_of(x));
    }
    if (ty_is_host_pixels(x) && x->stride[1] == 1)
        return ty_normalize_pixels(x, centre, scale, count);
    ty_tensor *centres = for_channels(x, centre, count), *scales = for_channels(x, scale, count);
    return ty_evaluate(&normalize, &(ty_evaluation){TY_INPUTS(x, centres, scales), .dtype = float_dtype(x)},
                       NULL);
}

#define LUMA(n) "(0.299 * r" #n " + 0.587 * g" #n " + 0.114 * b" #n ")"
/* Moves channel c of stage `from` toward or away from `base`. */
#define BLEND(c, to, from, base, factor) \
#c #to " = clamp(" base " + (" #c #from " - " base ") * " factor ", 0, white);"
#define BLEND_ALL(...) BLEND(r, __VA_ARGS__) BLEND(g, __VA_ARGS__) BLEND(b, __VA_ARGS__)
/* The channel whose colour lies `sixths` of the circle before red, at the hue `angle`. */
#define FROM_HUE(c, sixths) \
    "k_" #c " = remainder(angle + " #sixths ", 6);" #c "4 = high - spread * clamp(min(k_" #c ", 4 - k_" #c \
    "), 0, 1)"

ty_tensor *ty_color_jitter_step(ty_tensor *x, const ty_transform *step)
{
    // clang-format off
    static ty_formula jitter = {
        .name = "color_jitter", .inputs = "r0 g0 b0 brightness contrast saturation hue white", .outputs = "r4 g4 b4",
        .body = BLEND_ALL(1, 0, "0", "brightness")
                "level = mean(" LUMA(1) ");" BLEND_ALL(2, 1, "level", "contrast")
                "grey = " LUMA(2) ";" BLEND_ALL(3, 2, "grey", "saturation")
                "high = max(r3, max(g3, b3)); spread = high - min(r3, min(g3, b3)); unit = where(spread > 0, spread, 1);"
                "angle = 6 * hue + where(high == r3, (g3 - b3) / unit,"
                "                        where(high == g3, 2 + (b3 - r3) / unit, 4 + (r3 - g3) / unit));"
                FROM_HUE(r, 5) ";" FROM_HUE(g, 3) ";" FROM_HUE(b, 1)};
    // clang-format on
    int64_t channels = x->size[1];
    if (channels != 1 && channels != 3)
        return ty_refuse(TY_ERR_SHAPE, "the image must have 1 or 3 channels, not %d", (int)channels);
    ty_value inputs[8] = {[7] = ty_real_value(white_of(x))};
    for (int c = 0; c < 3; c++)
        inputs[c] = ty_tensor_value(TY_OP("narrow", x, 1, c % channels, 1));
    const double *range = step->arg;
    for (int i = 3; i < 7; i++, range += 2)
        inputs[i] = ty_tensor_value(ty_draw_for_images(x->device, x->size[0], 1, range[0], range[1]));
    ty_tensor *planes[3];
    ty_evaluate(&jitter, &(ty_evaluation){inputs, 8, .dtype = float_dtype(x), .reduced = 1 << 2 | 1 << 3},
                planes);
    if (ty_failure())
        return ty_placeholder();
    return ty_as_pixels(TY_OP("cat", ty_tensors_value(planes, (int)channels), 1), x->dtype);
}

ty_tensor *ty_cutout_step(ty_tensor *x, const ty_transform *step)
{
    static ty_formula cutout = {
        .name = "cutout",
        .inputs = "x chance middle_row middle_column row column height width probability fill",
        .outputs = "y",
        .body = "i = row - floor(middle_row) + floor(height / 2); j = column - floor(middle_column) + "
                "floor(width / 2);"
                "y = where(chance < probability && i >= 0 && i < height && j >= 0 && j < width, fill, x)"};
    const double *arg = step->arg;
    if (x->dtype == TY_UINT8 && !(arg[3] >= 0 && arg[3] <= 255))
        return ty_refuse(TY_ERR_ARGUMENT, "the fill %g does not fit in a byte", arg[3]);
    ty_tensor *chance = ty_draw_for_images(x->device, x->size[0], 1, 0, 1);
    ty_tensor *middle_row = ty_draw_for_images(x->device, x->size[0], 1, 0, (double)x->size[2]);
    ty_tensor *middle_column = ty_draw_for_images(x->device, x->size[0], 1, 0, (double)x->size[3]);
    ty_tensor *row = ty_positions_along(0, x->size[2], 2, 4),
              *column = ty_positions_along(0, x->size[3], 3, 4);
    return ty_evaluate(&cutout,
                       &(ty_evaluation){TY_INPUTS(x, chance, middle_row, middle_column, row, column, arg[0],
                                                  arg[1], arg[2], arg[3]),
                                        .dtype = float_dtype(x), .output_dtype = {x->dtype}},
                       NULL);
}
