/* Reading images at places that a grid gives. Each place has a few taps along each axis. Their products name
 * pixels and weigh them, so every gradient follows from those of blending rows and of the formulas. */
#include "backend/host.h"
#include "ops/geometry.h"
#include "ops/layers/blend.h"
#include "ops/layers/window.h"

enum { INPUT, GRID, MODE, PADDING, ALIGN_CORNERS };
enum { BILINEAR, NEAREST, BICUBIC };
enum { ZEROS, BORDER, REFLECTION };

static const int64_t tap_counts[] = {[BILINEAR] = 2, [NEAREST] = 1, [BICUBIC] = 4};

/* Both are [taps of each axis, batch, places]. */
typedef struct {
    ty_value pixel, weight;
} taps;

/* `margin` is the width of the frame of zeros around the image. The distance d has no abs, whose derivative
 * at 0 would be wrong for a place that lies on a pixel. */
static taps add_axis(taps so_far, const ty_value *arg, int axis, int margin, ty_dtype math)
{
    static ty_formula formula = {
        .name = "grid_taps",
        .inputs =
            "coordinate so_far #before #tap size aligned nearest cubic reflects #margin #extent #origin",
        .outputs = "weight pixel",
        .body = "span = size - aligned; low = (aligned - 1) / 2; a = -0.75;"
                "place = clamp(low + (coordinate + 1) * span / 2, -1e9, 1e9);"
                "t = place - floor(place); step = real(tap) - cubic; d = where(step > 0, step - t, t - step);"
                "weight = so_far * where(nearest, 1, where(cubic, " TY_CUBIC_AT_D ", 1 - d));"
                "j = where(nearest, place, floor(place) + step);"
                "folded = where(span > 0, low + span - abs(fmod(abs(j - low), 2 * span) - span), 0);"
                "i = int(round(where(reflects, folded, j))) + margin;"
                "pixel = before * extent + min(max(i, 0), extent - 1) + origin"};

    const ty_tensor *x = arg[INPUT].tensor;
    int dims = x->rank - 2, mode = (int)arg[MODE].integer;
    ty_tensor *coordinate = TY_OP("select", arg[GRID], -1, dims - 1 - axis), *outputs[2];
    int64_t size = x->size[2 + axis];
    int64_t shape[] = {1, 1, 1, 1, 1};
    shape[dims] = x->size[0], shape[dims + 1] = ty_product(arg[GRID].tensor->size + 1, dims);
    ty_evaluate(
        &formula,
        &(ty_evaluation){TY_INPUTS(ty_reshape(coordinate, shape, x->rank), so_far.weight, so_far.pixel,
                                   ty_positions_along(0, tap_counts[mode], axis, x->rank), size,
                                   arg[ALIGN_CORNERS].integer, mode == NEAREST, mode == BICUBIC,
                                   arg[PADDING].integer == REFLECTION, margin, size + 2 * margin,
                                   axis == dims - 1 ? ty_origin() : 0),
                         .dtype = math, .output_dtype = {[1] = TY_INT64}},
        outputs);
    return ty_failure() ? so_far : (taps){ty_tensor_value(outputs[1]), ty_tensor_value(outputs[0])};
}

static ty_tensor *blend_rows(const ty_value *arg)
{
    static ty_formula checked = {"blend_rows", "#source #rows #origin", "y", "y = id(source, rows, origin)"};
    ty_tensor *rows = arg[0].tensor, *sources = arg[1].tensor, *weights = arg[2].tensor;
    if (ty_require_float(rows, "rows") || ty_require_float(weights, "weights") ||
        ty_require_integer(sources, "sources"))
        return ty_placeholder();
    if (rows->rank != 2 || sources->rank != 2 || !ty_same_shape(&sources->view, &weights->view) ||
        (rows->size[0] == 0 && ty_numel(sources) > 0))
        return ty_refuse(TY_ERR_SHAPE, "%s and %s cannot blend the rows of %s", ty_describe(sources).text,
                         ty_describe(weights).text, ty_describe(rows).text);
    sources = ty_evaluate(&checked,
                          &(ty_evaluation){TY_INPUTS(sources, rows->size[0], ty_origin()), TY_INT64}, NULL);
    return ty_blend_along(rows, 0, (ty_blend_table){sources, weights});
}

static void blend_rows_backward(const ty_backward *b)
{
    ty_tensor *rows = b->arg[0].tensor, *sources = b->arg[1].tensor;
    /* Each tap reads its rows, so they are gathered once. */
    ty_tensor *g = ty_is_eager_on_host(b->grad[0]) ? ty_contiguous(b->grad[0]) : b->grad[0];
    if (b->needs[0]) {
        ty_tensor *own = ty_copy(ty_positions(ty_origin(), sources->size, (int64_t[]){1, 0}, 2), rows->device,
                                 TY_INT64, NULL);
        b->d[0] = TY_OP("add_rows", g, own, sources, rows->size[0], b->arg[2]);
    }
    if (b->needs[2])
        b->d[2] = TY_OP("sum", TY_OP("mul", TY_OP("embedding", sources, rows), TY_OP("unsqueeze", g, 1)), -1);
}

static ty_status check_grid(const ty_tensor *x, const ty_tensor *grid)
{
    int dims = x->rank - 2;
    if (dims < 1 || dims > 3 || ty_product(x->size + 2, dims) == 0)
        return ty_fail(TY_ERR_SHAPE, "input %s must be [batch, channels] and then one to three sizes above 0",
                       ty_describe(x).text);
    if (grid->rank != x->rank || grid->size[0] != x->size[0] || ty_size(grid, -1) != dims)
        return ty_fail(TY_ERR_SHAPE, "for input %s, grid must be [%lld, then %d sizes, then %d], got %s",
                       ty_describe(x).text, (long long)x->size[0], dims, dims, ty_describe(grid).text);
    return ty_require_float(x, "input") ? ty_failure() : ty_require_float(grid, "grid");
}

#define PLACE(v) \
    "place = clamp((aligned - 1) / 2 + (" #v " + 1) * (" #v "_size - aligned) / 2, -1e9, 1e9);" \
    "j = floor(place); " #v "t = place - j; " #v "0 = min(max(j, 0), " #v "_size - 1); " #v \
    "1 = min(max(j + 1, 0), " #v "_size - 1);" #v "0_counts = border || " #v "0 == j; " #v \
    "1_counts = border || " #v "1 == j + 1;"
#define CORNER(i, j, weight) \
    "where(v" #i "_counts && u" #j "_counts, at(x, int(v" #i ") * down + int(u" #j \
    ") * across), 0) * (" weight ")"

/* The usual case in one loop, for when no gradient needs the taps. */
static ty_tensor *sample_bilinearly(const ty_value *arg, ty_dtype math)
{
    static ty_formula formula = {
        "grid_sample", "x u v u_size v_size aligned border #down #across", "y",
        PLACE(u) PLACE(v) "y = " CORNER(0, 0, "(1 - vt) * (1 - ut)") " + " CORNER(
            0, 1, "(1 - vt) * ut") " + " CORNER(1, 0, "vt * (1 - ut)") " + " CORNER(1, 1, "vt * ut")};
    ty_tensor *x = arg[INPUT].tensor, *grid = TY_OP("unsqueeze", arg[GRID], 1);
    ty_shape shape = ty_spliced(ty_shape_of(x), 2, 2, arg[GRID].tensor->size + 1, 2);
    ty_evaluation evaluation = {TY_INPUTS(ty_first_along(x, 1U << 2 | 1U << 3), TY_OP("select", grid, -1, 0),
                                          TY_OP("select", grid, -1, 1), x->size[3], x->size[2],
                                          arg[ALIGN_CORNERS].integer, arg[PADDING].integer == BORDER,
                                          x->stride[2], x->stride[3]),
                                math, .into = {ty_empty_as(x, shape)}};
    return ty_evaluate(&formula, &evaluation, NULL);
}

static ty_tensor *grid_sample(const ty_value *arg)
{
    ty_tensor *x = arg[INPUT].tensor, *grid = arg[GRID].tensor;
    if (check_grid(x, grid))
        return ty_placeholder();
    int dims = x->rank - 2, margin = arg[PADDING].integer == ZEROS;
    ty_dtype math = x->dtype == TY_FLOAT64 || grid->dtype == TY_FLOAT64 ? TY_FLOAT64 : TY_FLOAT32;
    if (dims == 2 && arg[MODE].integer == BILINEAR && arg[PADDING].integer != REFLECTION &&
        !ty_needs_grad(x) && !ty_needs_grad(grid))
        return sample_bilinearly(arg, math);
    int64_t batch = x->size[0], channels = x->size[1], places = ty_product(grid->size + 1, dims), count = 1;
    taps all = {TY_VALUE(ty_positions_along(0, batch, dims, x->rank)), ty_integer_value(1)};
    for (int axis = 0; axis < dims; axis++) {
        all = add_axis(all, arg, axis, margin, math);
        count *= tap_counts[arg[MODE].integer];
    }
    if (ty_failure())
        return ty_placeholder();

    ty_tensor *image =
        margin ? TY_OP("pad", x, ty_integers_value((const int64_t[]){1, 1, 1, 1, 1, 1}, 2 * dims)) : x;
    ty_tensor *rows = TY_RESHAPE(ty_contiguous(ty_move_dim(image, 1, dims + 1)),
                                 batch * ty_product(image->size + 2, dims), channels);
    ty_tensor *y = TY_OP("blend_rows", rows, TY_OP("t", TY_RESHAPE(all.pixel.tensor, count, batch * places)),
                         TY_OP("t", TY_RESHAPE(all.weight.tensor, count, batch * places)));
    y = ty_move_dim(ty_with_shape(y, ty_resized(grid, dims + 1, channels)), dims + 1, 1);
    return channels < 16 ? ty_contiguous(y) : y;
}

static ty_tensor *affine_grid(const ty_value *arg)
{
    static ty_formula add_term = {
        .name = "affine_grid",
        .inputs = "so_far slope #i size aligned",
        .outputs = "y",
        .body = "y = so_far + slope * where(size > 1, (2 * real(i) + 1 - size) / (size - aligned), 0)"};
    ty_tensor *theta = arg[0].tensor;
    const int64_t *size = arg[1].integers;
    int rank = arg[1].count, dims = rank - 2;
    if (dims != 2 && dims != 3)
        return ty_refuse(TY_ERR_ARGUMENT, "size must be { batch, channels } and then two or three sizes");
    if (theta->rank != 3 || theta->size[0] != size[0] || theta->size[1] != dims || theta->size[2] != dims + 1)
        return ty_refuse(TY_ERR_SHAPE, "theta must be [%lld, %d, %d] for that size, got %s",
                         (long long)size[0], dims, dims + 1, ty_describe(theta).text);
    for (int d = 2; d < rank; d++)
        if (size[d] < 1 || size[d] > TY_MAX_WINDOW_SETTING)
            return ty_refuse(TY_ERR_ARGUMENT, "the grid's sizes must be from 1 to 2^30, got %lld",
                             (long long)size[d]);
    if (ty_require_float(theta, "theta"))
        return ty_placeholder();

    int64_t shape[] = {size[0], 1, 1, 1, 1};
    shape[rank - 1] = dims;
    ty_dtype math = theta->dtype == TY_FLOAT64 ? TY_FLOAT64 : TY_FLOAT32;
    ty_tensor *grid = ty_reshape(TY_OP("select", theta, 2, dims), shape, rank);
    for (int axis = 0; axis < dims; axis++) {
        ty_tensor *slope = ty_reshape(TY_OP("select", theta, 2, dims - 1 - axis), shape, rank);
        ty_tensor *i = ty_positions_along(0, size[2 + axis], 1 + axis, rank);
        grid = ty_evaluate(
            &add_term,
            &(ty_evaluation){TY_INPUTS(grid, slope, i, size[2 + axis], arg[2].integer), .dtype = math}, NULL);
    }
    return ty_cast(grid, theta->dtype);
}

const ty_operator ty_warping_operators[] = {
    {.name = "grid_sample",
     .args = "tensor input, tensor grid, bilinear|nearest|bicubic mode=bilinear, zeros|border|reflection "
             "padding_mode=zeros, bool align_corners=false",
     .flags = TY_FUNCTIONAL | TY_AUTOCAST_FLOAT,
     .run = grid_sample,
     .doc =
         "Reads [batch, channels, H, W] at the places in [batch, H', W', 2], each x and then y, where -1 and "
         "1 are the image's edges. Also in one or three dimensions.",
     .example = "F.grid_sample(ty.rand(1, 3, 8, 8), ty.rand(1, 4, 4, 2) * 2 - 1)"},
    {"blend_rows", "tensor rows, tensor sources, tensor weights",
     "For each row of `sources`, the weighted sum of the rows that it names.", .flags = TY_INTERNAL,
     .run = blend_rows, .backward = blend_rows_backward, .saves = "rows sources weights"},
    {.name = "affine_grid",
     .args = "tensor theta, ints size, bool align_corners=false",
     .flags = TY_FUNCTIONAL,
     .run = affine_grid,
     .doc = "The grid with which `grid_sample` gives a result of this size, moved by the matrices `theta`: "
            "[batch, 2, 3], or [batch, 3, 4] for volumes.",
     .example = "F.affine_grid(ty.eye(2, 3):unsqueeze(1), { 1, 3, 8, 8 })"},
    {0},
};
