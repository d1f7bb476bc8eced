/* Transforms that move pixels. */
#include "io/pixels.h"
#include "io/transform_steps.h"

#include <inttypes.h>
#include <math.h>

enum { BILINEAR, BICUBIC, NEAREST };
enum { TOP, LEFT, HEIGHT, WIDTH, BOX_FIELDS };

/* One image's choices can be read on the host for nothing, which spares the work for the other outcomes. */
static bool is_one_host_image(const ty_tensor *x)
{
    return x->size[0] == 1 && ty_is_cpu(x->device) && !ty_this_thread()->recorder &&
           !ty_this_thread()->modes.mapping;
}

static ty_tensor *as_floats(ty_tensor *x)
{
    return ty_cast(x, x->dtype == TY_FLOAT64 ? TY_FLOAT64 : TY_FLOAT32);
}

static ty_tensor *resize(ty_tensor *x, int64_t height, int64_t width, int filter)
{
    static const char *const modes[] = {"bilinear", "bicubic", "nearest-exact"};
    if (height == x->size[2] && width == x->size[3])
        return x;
    if (filter != NEAREST && ty_is_host_pixels(x))
        return ty_resample_pixels(x, NULL, height, width, filter == BICUBIC);
    ty_tensor *y = TY_OP("interpolate", as_floats(x), TY_INTS(height, width), TY_DEFAULT, modes[filter],
                         TY_DEFAULT, TY_DEFAULT, filter != NEAREST);
    return ty_as_pixels(y, x->dtype);
}

ty_tensor *ty_resize_step(ty_tensor *x, const ty_transform *step)
{
    int64_t height = (int64_t)step->arg[0], width = (int64_t)step->arg[1];
    if (width == 0) {
        int64_t shorter = TY_MIN(x->size[2], x->size[3]);
        width = height * x->size[3] / shorter;
        height = height * x->size[2] / shorter;
    }
    int filter = (int)step->arg[2];
    if (step->arg[3] == 0 || x->dtype != TY_UINT8 || filter == NEAREST)
        return resize(x, height, width, filter);
    if (!ty_is_host_pixels(x)) /* the same two passes, with weights that are not rounded */
        return resize(resize(x, x->size[2], width, filter), height, width, filter);
    x = ty_resample_fixed_point(x, 3, width, filter == BICUBIC);
    return ty_failure() ? x : ty_resample_fixed_point(x, 2, height, filter == BICUBIC);
}

/* The box of each image, as torchvision chooses it: the first of ten tries that fits, else a central one. */
static void draw_boxes(const ty_transform *step, ty_device *device, int64_t images, int64_t height,
                       int64_t width, ty_tensor **box)
{
    enum { TRIES = 10 };
    static ty_formula choose = {
        .name = "random_resized_crop",
        .inputs = "area log_ratio down across attempt rows columns central_rows central_columns",
        .outputs = "top' left' height' width'",
        .body = "ratio = exp(log_ratio); h = round(sqrt(area / ratio)); w = round(sqrt(area * ratio));"
                "first = amin(where(h >= 1 && h <= rows && w >= 1 && w <= columns, attempt, count));"
                "found = first < count;"
                "height = where(found, sum(where(attempt == first, h, 0)), central_rows);"
                "width = where(found, sum(where(attempt == first, w, 0)), central_columns);"
                "top = floor(where(found, amax(down) * (rows - height + 1), (rows - height) / 2));"
                "left = floor(where(found, amax(across) * (columns - width + 1), (columns - width) / 2))"};
    const double *arg = step->arg, rows = (double)height, columns = (double)width;
    ty_tensor *area =
        ty_draw_for_images(device, images, TRIES, arg[3] * rows * columns, arg[4] * rows * columns);
    ty_tensor *log_ratio = ty_draw_for_images(device, images, TRIES, log(arg[5]), log(arg[6]));
    ty_tensor *down = ty_draw_for_images(device, images, 1, 0, 1 - 0x1p-20);
    ty_tensor *across = ty_draw_for_images(device, images, 1, 0, 1 - 0x1p-20);
    double central_rows = fmax(fmin(rint(columns / arg[5]), rows), 1);
    double central_columns = fmax(fmin(rint(rows * arg[6]), columns), 1);
    ty_evaluate(&choose,
                &(ty_evaluation){TY_INPUTS(area, log_ratio, down, across, ty_positions_along(0, TRIES, 1, 4),
                                           rows, columns, central_rows, central_columns),
                                 .dtype = TY_FLOAT32, .reduced = 1 << 1},
                box);
}

static ty_box read_box(ty_tensor *const *box, int64_t image)
{
    int64_t field[BOX_FIELDS];
    for (int i = 0; i < BOX_FIELDS; i++)
        field[i] = ty_failure() ? 0 : (int64_t)((const float *)ty_view_data(&box[i]->view))[image];
    return (ty_box){field[TOP], field[LEFT], field[HEIGHT], field[WIDTH]};
}

ty_box ty_choose_crop(const void *step, int64_t height, int64_t width)
{
    ty_tensor *box[BOX_FIELDS];
    draw_boxes(step, ty_cpu(), 1, height, width, box);
    return read_box(box, 0);
}

ty_tensor *ty_resize_crop(ty_tensor *part, const ty_transform *step)
{
    return resize(part, (int64_t)step->arg[0], (int64_t)step->arg[1], (int)step->arg[2]);
}

/* [N, 1, to, from]: how much each position of an image gives to each of its resized part. */
static ty_tensor *resampling_matrix(ty_tensor *start, ty_tensor *length, const ty_tensor *x, int dim,
                                    const ty_transform *step)
{
    static ty_formula weights = {
        .name = "resampling_matrix",
        .inputs = "start length source target targets cubic",
        .outputs = "y",
        .body = "scale = length / targets; i = source - start;"
                "d = abs(i + 0.5 - (target + 0.5) * scale) / max(scale, 1);"
                "curve = where(d < 1, (1.5 * d - 2.5) * d * d + 1, ((2.5 - 0.5 * d) * d - 4) * d + 2);"
                "k = where(i >= 0 && i < length && d < 1 + cubic, where(cubic, curve, 1 - d), 0); y = k / "
                "sum(k)"};
    double targets = step->arg[dim - 2];
    ty_tensor *source = ty_positions_along(0, x->size[dim], 3, 4);
    ty_tensor *target = ty_positions_along(0, (int64_t)targets, 2, 4);
    return ty_evaluate(&weights,
                       &(ty_evaluation){TY_INPUTS(start, length, source, target, targets, step->arg[2]),
                                        .dtype = x->dtype, .reduced = 1 << 3},
                       NULL);
}

/* Boxes that differ from image to image stay on the device as two batched matmuls. */
static ty_tensor *resample_on_device(ty_tensor *x, ty_tensor *const *box, const ty_transform *step)
{
    ty_tensor *floats = as_floats(x);
    ty_tensor *down = resampling_matrix(box[TOP], box[HEIGHT], floats, 2, step);
    ty_tensor *across = resampling_matrix(box[LEFT], box[WIDTH], floats, 3, step);
    ty_tensor *y = TY_OP("matmul", TY_OP("matmul", down, floats), TY_OP("transpose", across, 2, 3));
    return ty_as_pixels(y, x->dtype);
}

ty_tensor *ty_random_resized_crop_step(ty_tensor *x, const ty_transform *step)
{
    if (is_one_host_image(x))
        return ty_resize_crop(ty_crop(x, ty_choose_crop(step, x->size[2], x->size[3])), step);
    ty_tensor *box[BOX_FIELDS];
    draw_boxes(step, x->device, x->size[0], x->size[2], x->size[3], box);
    if (ty_failure())
        return ty_placeholder();
    if (!ty_is_host_pixels(x))
        return resample_on_device(x, box, step);
    ty_box *parts = ty_pool_calloc((size_t)x->size[0], sizeof *parts);
    for (int64_t i = 0; parts && i < x->size[0]; i++)
        parts[i] = read_box(box, i);
    return ty_resample_pixels(x, parts, (int64_t)step->arg[0], (int64_t)step->arg[1],
                              step->arg[2] == BICUBIC);
}

ty_tensor *ty_center_crop_step(ty_tensor *x, const ty_transform *step)
{
    ty_box box = {.height = (int64_t)step->arg[0], .width = (int64_t)step->arg[1]};
    int64_t rows = TY_MAX(box.height - x->size[2], 0), columns = TY_MAX(box.width - x->size[3], 0);
    if (rows || columns)
        x = TY_OP("pad", x, TY_INTS(columns / 2, (columns + 1) / 2, rows / 2, (rows + 1) / 2));
    box.top = (int64_t)rint((double)(x->size[2] - box.height) / 2);
    box.left = (int64_t)rint((double)(x->size[3] - box.width) / 2);
    return ty_crop(x, box);
}

/* Of each image, `length` positions along `dim` from a random one. */
static ty_tensor *random_slice(ty_tensor *x, int dim, int64_t length)
{
    static ty_formula positions = {
        .name = "random_crop", .inputs = "start #i", .outputs = "y", .body = "y = int(start) + i"};
    double starts = (double)(x->size[dim] - length + 1) * (1 - 0x1p-20);
    ty_tensor *start = ty_draw_for_images(x->device, x->size[0], 1, 0, starts);
    if (is_one_host_image(x))
        return TY_OP("narrow", x, dim, (int64_t)ty_as_real(ty_item(start)), length);
    ty_tensor *index =
        ty_evaluate(&positions,
                    &(ty_evaluation){TY_INPUTS(start, ty_positions_along(ty_origin(), length, dim, 4)),
                                     .dtype = TY_FLOAT32, .output_dtype = {TY_INT64}},
                    NULL);
    int64_t size[] = {x->size[0], x->size[1], x->size[2], x->size[3]};
    size[dim] = length;
    return TY_OP("gather", x, dim, TY_OP("expand", index, ty_integers_value(size, 4)));
}

ty_tensor *ty_random_crop_step(ty_tensor *x, const ty_transform *step)
{
    int64_t height = (int64_t)step->arg[0], width = (int64_t)step->arg[1];
    if (height > x->size[2] || width > x->size[3])
        return ty_refuse(TY_ERR_SHAPE,
                         "cannot crop %" PRId64 " x %" PRId64 " from an image of %" PRId64 " x %" PRId64
                         "; resize or pad it first",
                         height, width, x->size[2], x->size[3]);
    return random_slice(random_slice(x, 2, height), 3, width);
}

ty_tensor *ty_flip_step(ty_tensor *x, const ty_transform *step)
{
    int64_t dim = (int64_t)step->arg[1];
    ty_tensor *chosen = TY_OP("lt", ty_draw_for_images(x->device, x->size[0], 1, 0, 1), step->arg[0]);
    if (is_one_host_image(x) && !ty_item(chosen).integer)
        return x;
    ty_tensor *flipped =
        dim == 3 && ty_is_host_pixels(x) ? ty_mirror_pixels(x) : TY_OP("flip", x, TY_INTS(dim));
    return is_one_host_image(x) ? flipped : TY_OP("where", chosen, flipped, x);
}

ty_tensor *ty_pad_step(ty_tensor *x, const ty_transform *step)
{
    static const char *const modes[] = {"constant", "reflect", "replicate"};
    const double *arg = step->arg;
    return TY_OP("pad", x, TY_INTS((int64_t)arg[0], (int64_t)arg[1], (int64_t)arg[2], (int64_t)arg[3]),
                 modes[(int)arg[4]], arg[5]);
}
