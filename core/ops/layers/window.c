#include "ops/layers/window.h"

ty_tensor *ty_view_as_images(ty_tensor *x, int dims)
{
    static const char *const extents[] = {"length", "height, width", "depth, height, width"};
    if (x->rank != dims + 1 && x->rank != dims + 2)
        return ty_refuse(TY_ERR_SHAPE,
                         "input %s must be [batch, channels, %s], or one sample without the batch",
                         ty_describe(x).text, extents[dims - 1]);
    if (ty_product(x->size + x->rank - dims, dims) == 0)
        return ty_refuse(TY_ERR_SHAPE, "input %s has no %s to work on; only the batch may be empty",
                         ty_describe(x).text, dims == 1 ? "positions" : "pixels");
    if (x->rank == dims + 1)
        x = TY_OP("unsqueeze", x, 0);
    return dims == 1 ? TY_OP("unsqueeze", x, 2) : x;
}

ty_tensor *ty_as_images(ty_tensor *x, int dims)
{
    x = ty_view_as_images(x, dims);
    return ty_failure() ? x : ty_channels_last(x);
}

ty_tensor *ty_in_form_of(ty_tensor *images, const ty_tensor *x, int dims)
{
    ty_dims added = (x->rank == dims + 1 ? 1U : 0) | (dims == 1 ? 1U << 2 : 0);
    return added && !ty_failure() ? ty_drop_dims(images, added) : images;
}

ty_status ty_window_setting(ty_value given, int dims, const char *name, int64_t least, int64_t out[3])
{
    if (given.count != 1 && given.count != dims)
        return ty_fail(TY_ERR_ARGUMENT, "%s must be one number or a list of %d, got a list of %d", name, dims,
                       given.count);
    out[0] = out[1] = out[2] = least;
    for (int d = 0; d < dims; d++) {
        int64_t value = given.integers[given.count == 1 ? 0 : d];
        if (value < least || value > TY_MAX_WINDOW_SETTING)
            return ty_fail(TY_ERR_ARGUMENT, "%s must be from %d to 2^30, got %lld", name, (int)least,
                           (long long)value);
        out[d + (dims == 1)] = value;
    }
    return TY_OK;
}

ty_phrase ty_format_setting(const int64_t *setting, int dims)
{
    return ty_format_shape(setting + (dims == 1), dims);
}
