/* What convolution, pooling and interpolation share. `dims` is the caller's number of spatial dimensions.
 * Kernels take two or three, so one-dimensional inputs and settings gain a height of 1. */
#ifndef TY_OPS_LAYERS_WINDOW_H
#define TY_OPS_LAYERS_WINDOW_H

#include "dispatch/common.h"

/* Larger strides, paddings and windows are refused, which keeps products of two within 64 bits. */
#define TY_MAX_WINDOW_SETTING (INT64_C(1) << 30)

/* For formulas: the cubic convolution kernel with parameter a, at distance d. */
#define TY_CUBIC_AT_D \
    "where(d < 1, ((a + 2) * d - (a + 3)) * d * d + 1, where(d < 2, (((d - 5) * d + 8) * d - 4) * a, 0))"

/* Defines NAME_1d, NAME_2d and NAME_3d for the table, from NAME(arg, dims). */
#define TY_FOR_DIMS(type, name, dims) \
    static type name##_##dims##d(const ty_value *arg) \
    { \
        return name(arg, dims); \
    }
#define TY_FOR_EACH_DIMS(type, name) \
    TY_FOR_DIMS(type, name, 1) TY_FOR_DIMS(type, name, 2) TY_FOR_DIMS(type, name, 3)

/* x, with or without a batch dimension, as a channels-last tensor of rank 4 or 5. */
ty_tensor *ty_as_images(ty_tensor *x, int dims);
/* The same in any layout. */
ty_tensor *ty_view_as_images(ty_tensor *x, int dims);
/* Drops from `images` the dimensions that ty_as_images added to x. */
ty_tensor *ty_in_form_of(ty_tensor *images, const ty_tensor *x, int dims);
/* Spreads one number or `dims` of them, each `least` or more, over a kernel's spatial dimensions. The added
 * height gets `least`. */
ty_status ty_window_setting(ty_value given, int dims, const char *name, int64_t least, int64_t out[3]);
/* The caller's own entries of such a setting, for messages. */
ty_phrase ty_format_setting(const int64_t *setting, int dims);

/* The work of one of the three kernels of convolution, for tensors of any layout. */
ty_tensor *ty_convolve(ty_kernel kernel, const ty_conv_parameters *parameters, ty_tensor *first,
                       ty_tensor *second, ty_tensor *bias, ty_value shape);

#endif
