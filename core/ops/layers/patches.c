/* Taking images apart into windows, and putting windows and pooled values back. */
#include "ops/geometry.h"
#include "ops/layers/window.h"

typedef struct {
    int64_t window[3], dilation[3], pad[3], stride[3];
    int64_t image[2], count[2]; /* the sizes of the image and how many windows fit */
} patches;

/* `setting` is kernel_size, dilation, padding and stride. */
static ty_status place_patches(const ty_value *setting, const int64_t *image, patches *how)
{
    TY_TRY(ty_window_setting(setting[0], 2, "kernel_size", 1, how->window));
    TY_TRY(ty_window_setting(setting[1], 2, "dilation", 1, how->dilation));
    TY_TRY(ty_window_setting(setting[2], 2, "padding", 0, how->pad));
    TY_TRY(ty_window_setting(setting[3], 2, "stride", 1, how->stride));
    for (int d = 0; d < 2; d++) {
        int64_t room = image[d] + 2 * how->pad[d] - how->dilation[d] * (how->window[d] - 1) - 1;
        if (room < 0)
            return ty_fail(TY_ERR_SHAPE,
                           "an image of %s is too small for kernel_size %s with dilation %s and padding %s",
                           ty_format_shape(image, 2).text, ty_format_setting(how->window, 2).text,
                           ty_format_setting(how->dilation, 2).text, ty_format_setting(how->pad, 2).text);
        how->image[d] = image[d], how->count[d] = room / how->stride[d] + 1;
    }
    return TY_OK;
}

/* Padded images as [..., channels, window rows, window columns, rows of windows, columns of windows]. */
static ty_view windows_of(const ty_tensor *padded, const patches *how)
{
    ty_view view = padded->view;
    int first = padded->rank - 2;
    view.rank += 2;
    for (int d = 0; d < 2; d++) {
        int64_t step = padded->stride[first + d];
        view.size[first + d] = how->window[d], view.size[first + 2 + d] = how->count[d];
        view.stride[first + d] = how->window[d] > 1 ? step * how->dilation[d] : 0;
        view.stride[first + 2 + d] = how->count[d] > 1 ? step * how->stride[d] : 0;
    }
    return view;
}

static ty_tensor *unfold(const ty_value *arg)
{
    ty_tensor *x = arg[0].tensor;
    patches how;
    if (x->rank != 3 && x->rank != 4)
        return ty_refuse(TY_ERR_SHAPE,
                         "input %s must be [batch, channels, height, width], or one sample without the batch",
                         ty_describe(x).text);
    if (place_patches(arg + 1, x->size + x->rank - 2, &how))
        return ty_placeholder();
    if (how.pad[0] || how.pad[1])
        x = TY_OP("pad", x, TY_INTS(how.pad[1], how.pad[1], how.pad[0], how.pad[0]));
    ty_view windows = ty_failure() ? x->view : windows_of(x, &how);
    if (ty_failure() || ty_check_shape(windows.size, windows.rank))
        return ty_placeholder();
    int64_t size[] = {x->size[0], ty_product(windows.size + x->rank - 3, 3), how.count[0] * how.count[1]};
    return ty_reshape(ty_copy(ty_from_view(&windows), x->device, x->dtype, NULL), size + 4 - x->rank,
                      x->rank - 1);
}

static void unfold_backward(const ty_backward *b)
{
    const ty_tensor *x = b->arg[0].tensor;
    b->d[0] = TY_OP("fold", b->grad[0], ty_integers_value(x->size + x->rank - 2, 2), b->arg[1], b->arg[2],
                    b->arg[3], b->arg[4]);
}

/* Adds the columns to the windows of `padded`, which holds zeros. */
static void add_to_windows(ty_tensor *padded, ty_tensor *columns, const patches *how)
{
    static ty_formula formula = {"fold", "x #offset", "y", "put_add(y, offset, x)"};
    ty_view windows = windows_of(padded, how), corner = windows, offsets = windows;
    columns = ty_reshape(columns, windows.size, windows.rank);
    if (!ty_overlaps_itself(&windows)) {
        ty_copy_elements(ty_from_view(&windows), columns);
        return;
    }
    for (int d = 0; d < windows.rank; d++)
        (d < windows.rank - 4 ? &offsets : &corner)->size[d] = 1;
    ty_evaluation evaluation = {
        TY_INPUTS(columns, ty_positions(0, offsets.size, offsets.stride, offsets.rank)), padded->dtype,
        .into = {ty_from_view(&corner)}};
    ty_evaluate(&formula, &evaluation, NULL);
}

static ty_tensor *fold(const ty_value *arg)
{
    ty_tensor *x = arg[0].tensor;
    int64_t image[3];
    patches how;
    if (ty_window_setting(arg[1], 2, "output_size", 0, image) || place_patches(arg + 2, image, &how))
        return ty_placeholder();
    int64_t area = how.window[0] * how.window[1];
    if (x->rank < 2 || x->rank > 3 || ty_size(x, -2) % area ||
        ty_size(x, -1) / how.count[0] != how.count[1] || ty_size(x, -1) % how.count[0])
        return ty_refuse(TY_ERR_SHAPE, "input %s must be [batch, channels * %lld, windows], with %s windows",
                         ty_describe(x).text, (long long)area, ty_format_shape(how.count, 2).text);
    int64_t size[] = {x->size[0], ty_size(x, -2) / area, image[0] + 2 * how.pad[0],
                      image[1] + 2 * how.pad[1]};
    ty_tensor *y = ty_full(x->device, ty_math_dtype(x->dtype), size + 3 - x->rank, x->rank + 1, TY_VALUE(0));
    if (ty_failure())
        return y;
    add_to_windows(y, x, &how);
    y = TY_OP("narrow", TY_OP("narrow", y, -2, how.pad[0], image[0]), -1, how.pad[1], image[1]);
    return ty_contiguous(ty_cast(y, x->dtype));
}

static void fold_backward(const ty_backward *b)
{
    b->d[0] = TY_OP("nn.functional.unfold", b->grad[0], b->arg[2], b->arg[3], b->arg[4], b->arg[5]);
}

static ty_tensor *max_unpool(const ty_value *arg, int dims)
{
    ty_tensor *x = arg[0].tensor;
    ty_value wanted = arg[5];
    int64_t window[3], stride[3], pad[3];
    int first = x->rank - dims;
    if (first < 1 || first > 2 || !ty_same_shape(&x->view, &arg[1].tensor->view))
        return ty_refuse(TY_ERR_SHAPE, "input %s and indices %s must be what max_pool%dd gave",
                         ty_describe(x).text, ty_describe(arg[1].tensor).text, dims);
    if (wanted.kind && (wanted.count < dims || wanted.count > dims + 2))
        return ty_refuse(TY_ERR_ARGUMENT, "output_size must have %d sizes, or be a whole shape; got %d", dims,
                         wanted.count);
    if (ty_window_setting(arg[2], dims, "kernel_size", 1, window) ||
        ty_window_setting(arg[3].count ? arg[3] : arg[2], dims, "stride", 1, stride) ||
        ty_window_setting(arg[4], dims, "padding", 0, pad))
        return ty_placeholder();
    ty_shape shape = ty_shape_of(x);
    for (int d = 0, k = dims == 1; d < dims; d++, k++)
        shape.size[first + d] = wanted.kind ? wanted.integers[wanted.count - dims + d]
                                            : (x->size[first + d] - 1) * stride[k] + window[k] - 2 * pad[k];
    ty_tensor *zeros = ty_full(x->device, x->dtype, shape.size, shape.rank, TY_VALUE(0));
    return ty_with_shape(TY_OP("scatter_", TY_OP("flatten", zeros, first), first,
                               TY_OP("flatten", arg[1], first), TY_OP("flatten", x, first)),
                         shape);
}
TY_FOR_EACH_DIMS(ty_tensor *, max_unpool)

static ty_tensor *channel_shuffle(const ty_value *arg)
{
    ty_tensor *x = arg[0].tensor;
    int64_t groups = arg[1].integer;
    if (x->rank < 3 || groups < 1 || x->size[1] % groups)
        return ty_refuse(TY_ERR_SHAPE,
                         "input %s must be [batch, channels, ...] with channels that divide into %lld groups",
                         ty_describe(x).text, (long long)groups);
    ty_tensor *y = ty_empty_as(x, ty_shape_of(x));
    ty_assign(
        TY_OP("unflatten", y, 1, TY_INTS(x->size[1] / groups, groups)),
        TY_VALUE(TY_OP("transpose", TY_OP("unflatten", x, 1, TY_INTS(groups, x->size[1] / groups)), 1, 2)));
    return y;
}

static void channel_shuffle_backward(const ty_backward *b)
{
    b->d[0] = TY_OP("channel_shuffle", b->grad[0], TY_MAX(b->grad[0]->size[1] / b->arg[1].integer, 1));
}

#define PATCHES "ints kernel_size, ints dilation=1, ints padding=0, ints stride=1"
#define UNPOOL(n, sizes) \
    { \
        "max_unpool" #n "d", \
            "tensor input, tensor indices, ints kernel_size, ints stride=none, ints padding=0, ints " \
            "output_size=none", \
            "Puts the results of max_pool" #n "d back at their positions, among zeros.", \
            .flags = TY_FUNCTIONAL, .run = max_unpool_##n##d, \
            .example = \
                "local y, at = F.max_pool" #n "d(ty.randn(1, 3, " sizes "), 2, { return_indices = true }); " \
                "F.max_unpool" #n "d(y, at, 2)" \
    }

const ty_operator ty_patches_operators[] = {
    {"nn.functional.unfold", "tensor input, " PATCHES,
     "The windows of images as columns: [batch, channels * a window's area, windows].",
     .flags = TY_FUNCTIONAL, .run = unfold, .backward = unfold_backward,
     .example = "F.unfold(ty.randn(1, 3, 8, 8), 4, { stride = 4 })"},
    {"fold", "tensor input, ints output_size, " PATCHES,
     "Adds up the columns of F.unfold into images of output_size.", .flags = TY_FUNCTIONAL, .run = fold,
     .backward = fold_backward, .example = "F.fold(ty.randn(1, 48, 4), 8, 4, { stride = 4 })"},
    UNPOOL(1, "4"),
    UNPOOL(2, "4, 4"),
    UNPOOL(3, "4, 4, 4"),
    {"channel_shuffle", "tensor input, int groups",
     "Deals the channels out so that neighbours come from different groups.", .flags = TY_FUNCTIONAL,
     .run = channel_shuffle, .backward = channel_shuffle_backward,
     .example = "F.channel_shuffle(ty.randn(1, 6, 2, 2), 2)"},
    {0},
};
