/* Maximum and average pooling, with fixed or adaptive windows. */
#include "ops/layers/window.h"

#include <string.h>

/* Passed between operators as a list of integers. */
typedef union {
    struct {
        int64_t window[3], stride[3], pad[3], dilation[3];
        int64_t input[3], output[3]; /* spatial sizes */
        int64_t divisor, maximum, adaptive, count_padding;
    };
    int64_t list[22];
} geometry;

static ty_value geometry_value(const geometry *how)
{
    return ty_integers_value(how->list, TY_COUNT(how->list));
}

/* ---- The primitives ---- */

/* Reads the geometry of a primitive whose first argument has the input's sizes, or else the output's. */
static ty_status read_geometry(const ty_value *arg, bool of_input, geometry *how)
{
    const ty_tensor *x = arg[0].tensor;
    TY_TRY(ty_require_float(x, "input"));
    bool fits = (x->rank == 4 || x->rank == 5) && arg[1].count == TY_COUNT(how->list);
    if (fits)
        memcpy(how->list, arg[1].integers, sizeof how->list);
    for (int d = 0; fits && d < x->rank - 2; d++)
        fits = x->size[2 + d] == (of_input ? how->input : how->output)[d] && how->stride[d] > 0 &&
               how->dilation[d] > 0;
    return fits ? TY_OK : ty_fail(TY_ERR_SHAPE, "%s does not fit the geometry given", ty_describe(x).text);
}

static ty_tensor *empty_images(const ty_tensor *like, ty_dtype dtype, const int64_t *spatial)
{
    int64_t size[] = {like->size[0], like->size[1], spatial[0], spatial[1], spatial[2]};
    return ty_empty_channels_last(like->device, dtype, size, like->rank);
}

static void run_kernel(ty_kernel kernel, const geometry *how, ty_tensor *const tensors[3])
{
    if (ty_failure())
        return;
    bool forward = kernel == TY_KERNEL_POOL;
    ty_operand operand[] = {ty_operand_of(tensors[0]), ty_operand_of(tensors[1]), ty_operand_of(tensors[2])};
    ty_task task = {.kernel = kernel,
                    .device = tensors[0]->device,
                    .name = forward ? "pool" : "pool_grad",
                    .input_count = forward ? 1 : 2,
                    .output_count = forward ? 2 : 1,
                    .operand = operand,
                    .as.pool = {.divisor = how->divisor,
                                .maximum = how->maximum,
                                .adaptive = how->adaptive,
                                .count_padding = how->count_padding}};
    memcpy(task.as.pool.window, how->window, sizeof how->window);
    memcpy(task.as.pool.stride, how->stride, sizeof how->stride);
    memcpy(task.as.pool.pad, how->pad, sizeof how->pad);
    memcpy(task.as.pool.dilation, how->dilation, sizeof how->dilation);
    ty_run(&task);
}

static ty_dtype choice_dtype(const geometry *how)
{
    return ty_product(how->window, 3) <= 256 ? TY_UINT8 : TY_INT32;
}

/* Where each choice lies in its input plane, counted from `origin` in row-major order. */
static ty_tensor *chosen_positions(ty_tensor *choice, const geometry *how, int origin)
{
    /* One dimension a call, innermost first: `rest` numbers the choice among the dimensions still to go. */
    static ty_formula step = {
        .name = "pool_positions",
        .inputs = "#choice #earlier #i size outputs window stride pad dilation adaptive step",
        .outputs = "position rest",
        .body = "first = where(adaptive, i * size / outputs, i * stride - pad);"
                "extent = where(adaptive, ((i + 1) * size + outputs - 1) / outputs - first, window);"
                "rest = choice / extent; position = earlier + (first + (choice - rest * extent) * dilation) "
                "* step"};
    ty_value earlier = ty_integer_value(origin);
    ty_tensor *outputs[2] = {ty_placeholder(), choice};
    int rank = choice->rank;
    for (int d = rank - 3; d >= 0 && !ty_failure(); d--) {
        ty_evaluate(&step,
                    &(ty_evaluation){TY_INPUTS(outputs[1], earlier,
                                               ty_positions_along(0, how->output[d], 2 + d, rank),
                                               how->input[d], how->output[d], how->window[d], how->stride[d],
                                               how->pad[d], how->dilation[d], how->adaptive,
                                               ty_product(how->input + d + 1, rank - 3 - d)),
                                     .dtype = TY_INT64},
                    outputs);
        earlier = ty_tensor_value(outputs[0]);
    }
    return outputs[0];
}

static ty_value pool_windows(const ty_value *arg)
{
    geometry how;
    if (read_geometry(arg, true, &how))
        return TY_DEFAULT;
    ty_tensor *x = ty_channels_last(arg[0].tensor), *y = empty_images(x, x->dtype, how.output);
    ty_tensor *choice =
        how.maximum && arg[2].integer ? empty_images(x, choice_dtype(&how), how.output) : NULL;
    run_kernel(TY_KERNEL_POOL, &how, (ty_tensor *[]){x, y, choice});
    return choice ? TY_RESULTS(y, choice) : TY_RESULTS(y);
}

static void pool_windows_backward(const ty_backward *step)
{
    step->d[0] = TY_OP("spread_over_windows", step->grad[0], step->arg[1],
                       step->result_count > 1 ? step->result[1] : NULL);
}

static ty_tensor *spread_over_windows(const ty_value *arg)
{
    geometry how;
    if (read_geometry(arg, false, &how))
        return ty_placeholder();
    ty_tensor *dy = ty_channels_last(arg[0].tensor), *choice = arg[2].tensor;
    if (how.maximum &&
        !(choice && choice->dtype == choice_dtype(&how) && ty_same_shape(&choice->view, &dy->view)))
        return ty_refuse(TY_ERR_ARGUMENT, "a maximum's gradient needs the choices that pooling made");
    ty_tensor *dx = empty_images(dy, dy->dtype, how.input);
    run_kernel(TY_KERNEL_POOL_GRAD, &how,
               (ty_tensor *[]){dy, how.maximum ? ty_channels_last(choice) : NULL, dx});
    return dx;
}

static void spread_over_windows_backward(const ty_backward *step)
{
    geometry how;
    memcpy(how.list, step->arg[1].integers, sizeof how.list);
    ty_tensor *grad = step->grad[0], *choice = step->arg[2].tensor;
    if (!how.maximum) {
        step->d[0] = TY_OP("pool_windows", grad, step->arg[1]);
        return;
    }
    ty_tensor *positions = TY_OP("flatten", chosen_positions(choice, &how, ty_origin()), 2);
    step->d[0] =
        ty_reshape(TY_OP("gather", TY_OP("flatten", grad, 2), 2, positions), choice->size, choice->rank);
}

/* ---- The operators ---- */

static ty_value pool(ty_tensor *input, ty_tensor *images, const geometry *how, int dims, bool positions)
{
    if (ty_failure())
        return TY_DEFAULT;
    if (how->maximum &&
        (double)how->window[0] * (double)how->window[1] * (double)how->window[2] > INT32_MAX) {
        ty_note_failure(TY_ERR_ARGUMENT, "a window of %s has 2^31 elements or more; use amax",
                        ty_format_setting(how->window, dims).text);
        return TY_DEFAULT;
    }
    ty_value results =
        TY_OP_MANY("pool_windows", images, geometry_value(how), (bool)(positions || ty_needs_grad(images)));
    ty_tensor *y = ty_in_form_of(ty_result(results, 0), input, dims);
    if (!positions || ty_failure())
        return TY_RESULTS(y);
    return TY_RESULTS(y,
                      ty_in_form_of(chosen_positions(ty_result(results, 1), how, ty_origin()), input, dims));
}

/* Whether the window that starts at `first` has an element in 0..size-1. Dilation can step over them all. */
static bool touches_input(const geometry *how, int d, int64_t first)
{
    int64_t skipped = first < 0 ? (how->dilation[d] - 1 - first) / how->dilation[d] : 0;
    return skipped < how->window[d] && first + skipped * how->dilation[d] < how->input[d];
}

static int64_t window_count(const geometry *how, int d, bool ceil_mode)
{
    int64_t stride = how->stride[d], reach = how->dilation[d] * (how->window[d] - 1) + 1;
    int64_t room = how->input[d] + 2 * how->pad[d] - reach + (ceil_mode ? stride - 1 : 0);
    if (room < 0)
        return 0;
    int64_t last = room / stride;
    return ceil_mode && last * stride >= how->input[d] + how->pad[d] ? last : last + 1;
}

/* Reads kernel_size, stride and padding, which follow the input, and counts the windows. */
static ty_status place_windows(const ty_value *arg, const ty_tensor *images, int dims, bool ceil_mode,
                               geometry *how)
{
    TY_TRY(ty_failure());
    TY_TRY(ty_window_setting(arg[1], dims, "kernel_size", 1, how->window));
    TY_TRY(ty_window_setting(arg[2].count ? arg[2] : arg[1], dims, "stride", 1, how->stride));
    TY_TRY(ty_window_setting(arg[3], dims, "padding", 0, how->pad));
    for (int d = 0; d < images->rank - 2; d++) {
        if (how->pad[d] > how->window[d] / 2)
            return ty_fail(TY_ERR_ARGUMENT, "padding %s must be at most half of kernel_size %s",
                           ty_format_setting(how->pad, dims).text, ty_format_setting(how->window, dims).text);
        how->input[d] = images->size[2 + d];
        how->output[d] = window_count(how, d, ceil_mode);
        bool fits = how->output[d] > 0;
        for (int64_t i = 0; fits && how->dilation[d] > how->input[d] && i < how->output[d]; i++)
            fits = touches_input(how, d, i * how->stride[d] - how->pad[d]);
        if (!fits)
            return ty_fail(
                TY_ERR_SHAPE, "input %s is too small for kernel_size %s with dilation %s and padding %s",
                ty_describe(arg[0].tensor).text, ty_format_setting(how->window, dims).text,
                ty_format_setting(how->dilation, dims).text, ty_format_setting(how->pad, dims).text);
    }
    return TY_OK;
}

/* Short windows over sequences that lie in rows: making those channels-last would take longer than the work.
 */
static bool suits_slices(const ty_value *arg)
{
    const ty_tensor *x = arg[0].tensor;
    int64_t window = arg[1].count == 1 ? arg[1].integers[0] : 0;
    return (x->rank == 2 || x->rank == 3) && x->stride[x->rank - 1] == 1 && !ty_needs_grad(x) &&
           window >= 2 && window <= TY_MIN(3, ty_size(x, -1)) &&
           (arg[2].count == 0 || (arg[2].count == 1 && arg[2].integers[0] >= 1 && arg[2].integers[0] <= 3)) &&
           arg[3].count == 1 && arg[3].integers[0] == 0;
}

static ty_tensor *maximum_of_slices(ty_tensor *x, int64_t window, int64_t stride)
{
    ty_tensor *windows = TY_OP("unfold", x, -1, window, stride), *y = TY_OP("select", windows, -1, 0);
    for (int i = 1; i < window; i++)
        y = TY_OP("maximum", y, TY_OP("select", windows, -1, i));
    return y;
}

static ty_value max_pool(const ty_value *arg, int dims)
{
    enum { DILATION = 4, CEIL_MODE, RETURN_INDICES };
    geometry how = {.maximum = true};
    ty_require_float(arg[0].tensor, "input");
    ty_window_setting(arg[DILATION], dims, "dilation", 1, how.dilation);
    if (dims == 1 && !ty_failure() && how.dilation[1] == 1 && !arg[CEIL_MODE].integer &&
        !arg[RETURN_INDICES].integer && suits_slices(arg))
        return TY_RESULTS(
            maximum_of_slices(arg[0].tensor, arg[1].integers[0], arg[arg[2].count ? 2 : 1].integers[0]));
    ty_tensor *images = ty_as_images(arg[0].tensor, dims);
    place_windows(arg, images, dims, arg[CEIL_MODE].integer, &how);
    return pool(arg[0].tensor, images, &how, dims, arg[RETURN_INDICES].integer);
}

static ty_tensor *avg_pool(const ty_value *arg, int dims)
{
    enum { CEIL_MODE = 4, COUNT_INCLUDE_PAD, DIVISOR };
    geometry how = {.dilation = {1, 1, 1}, .count_padding = arg[COUNT_INCLUDE_PAD].integer};
    if (dims > 1 && arg[DIVISOR].kind != TY_NONE) {
        how.divisor = arg[DIVISOR].integer;
        if (how.divisor == 0)
            return ty_refuse(TY_ERR_ARGUMENT, "divisor_override must not be 0");
    }
    ty_require_float(arg[0].tensor, "input");
    ty_tensor *images = ty_as_images(arg[0].tensor, dims);
    place_windows(arg, images, dims, arg[CEIL_MODE].integer, &how);
    return ty_result(pool(arg[0].tensor, images, &how, dims, false), 0);
}

/* Where the sizes divide, the windows are ordinary ones. Otherwise `window` is an upper bound. */
static ty_tensor *place_adaptive_windows(const ty_value *arg, int dims, geometry *how)
{
    *how = (geometry){.window = {1, 1, 1}, .stride = {1, 1, 1}, .dilation = {1, 1, 1}};
    ty_require_float(arg[0].tensor, "input");
    ty_window_setting(arg[1], dims, "output_size", 1, how->output);
    ty_tensor *images = ty_view_as_images(arg[0].tensor, dims);
    for (int d = 0; d < images->rank - 2 && !ty_failure(); d++) {
        int64_t size = how->input[d] = images->size[2 + d], count = how->output[d];
        how->adaptive |= size % count != 0;
        how->window[d] = size % count ? TY_MIN(size / count + 2, size) : size / count;
        how->stride[d] = TY_MAX(size / count, 1);
    }
    return images;
}

static bool has_one_window(const geometry *how)
{
    return !ty_failure() && how->output[0] == 1 && how->output[1] == 1 && how->output[2] == 1;
}

static ty_value spatial_dims(const ty_tensor *images)
{
    static const int64_t dims[] = {2, 3, 4};
    return ty_integers_value(dims, images->rank - 2);
}

static ty_value adaptive_max_pool(const ty_value *arg, int dims)
{
    geometry how;
    ty_tensor *x = arg[0].tensor, *images = place_adaptive_windows(arg, dims, &how);
    how.maximum = true;
    if (has_one_window(&how) && !arg[2].integer && !ty_needs_grad(x) && ty_is_contiguous(&images->view))
        return TY_RESULTS(ty_in_form_of(TY_OP("amax", images, spatial_dims(images), true), x, dims));
    return pool(x, images, &how, dims, arg[2].integer);
}

static ty_tensor *adaptive_avg_pool(const ty_value *arg, int dims)
{
    geometry how;
    ty_tensor *x = arg[0].tensor, *images = place_adaptive_windows(arg, dims, &how);
    if (has_one_window(&how))
        return ty_in_form_of(TY_OP("mean", images, spatial_dims(images), true), x, dims);
    return ty_result(pool(x, images, &how, dims, false), 0);
}

TY_FOR_EACH_DIMS(ty_value, max_pool)
TY_FOR_EACH_DIMS(ty_tensor *, avg_pool)
TY_FOR_EACH_DIMS(ty_value, adaptive_max_pool)
TY_FOR_EACH_DIMS(ty_tensor *, adaptive_avg_pool)

#define WINDOWS "tensor input, ints kernel_size, ints stride=none, ints padding=0, "
#define POSITIONS " With return_indices, also where in its flattened channel each lies."
#define ROWS(n, sizes, more_options) \
    {.name = "max_pool" #n "d", \
     .args = WINDOWS "ints dilation=1, bool ceil_mode=false, bool return_indices=false", \
     .flags = TY_FUNCTIONAL, \
     .run_many = max_pool_##n##d, \
     .returns = "tensor values, tensor? positions", \
     .doc = \
         "The largest value of each window, or its NaN. The stride defaults to the kernel size." POSITIONS, \
     .example = "F.max_pool" #n "d(ty.randn(8, 3, " sizes "), 2)"}, \
        {.name = "avg_pool" #n "d", \
         .args = WINDOWS "bool ceil_mode=false, bool count_include_pad=true" more_options, \
         .flags = TY_FUNCTIONAL, \
         .run = avg_pool_##n##d, \
         .doc = "The mean of each window. The stride defaults to the kernel size.", \
         .example = "F.avg_pool" #n "d(ty.randn(8, 3, " sizes "), 2)"}, \
        {.name = "adaptive_max_pool" #n "d", \
         .args = "tensor input, ints output_size, bool return_indices=false", \
         .flags = TY_FUNCTIONAL, \
         .run_many = adaptive_max_pool_##n##d, \
         .returns = "tensor values, tensor? positions", \
         .doc = "The largest values of windows that are sized to give output_size." POSITIONS, \
         .example = "F.adaptive_max_pool" #n "d(ty.randn(8, 3, " sizes "), 4)"}, \
    { \
        .name = "adaptive_avg_pool" #n "d", .args = "tensor input, ints output_size", \
        .flags = TY_FUNCTIONAL, .run = adaptive_avg_pool_##n##d, \
        .doc = "The means of windows that are sized to give output_size.", \
        .example = "F.adaptive_avg_pool" #n "d(ty.randn(8, 3, " sizes "), 1)" \
    }

const ty_operator ty_pooling_operators[] = {
    ROWS(1, "10", ""),
    ROWS(2, "10, 10", ", int divisor_override=none"),
    ROWS(3, "10, 10, 10", ", int divisor_override=none"),
    {.name = "pool_windows",
     .args = "tensor input, ints geometry, bool keep_choices=false",
     .flags = TY_INTERNAL | TY_NO_METHOD,
     .run_many = pool_windows,
     .backward = pool_windows_backward,
     .saves = "result2",
     .returns = "tensor values, tensor? choices",
     .doc = "Pools windows. A maximum's gradient needs the choice made within each."},
    {.name = "spread_over_windows",
     .args = "tensor grad, ints geometry, tensor choices=none",
     .flags = TY_INTERNAL | TY_NO_METHOD,
     .run = spread_over_windows,
     .backward = spread_over_windows_backward,
     .saves = "choices",
     .doc = "The gradient of pool_windows."},
    {0},
};
