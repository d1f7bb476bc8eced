/* Quick forms of the transforms that a loader spends its time in, for bytes on the CPU. Each takes and gives
 * uint8 [N, C, H, W] with up to 4 channels, which are innermost in the result. */
#ifndef TY_IO_PIXELS_H
#define TY_IO_PIXELS_H

#include "io/image.h"

/* Whether these functions take x, now. */
bool ty_is_host_pixels(const ty_tensor *x);

/* Resizes with antialiasing. `parts` has a box for each image, or is NULL for whole images. */
ty_tensor *ty_resample_pixels(ty_tensor *x, const ty_box *parts, int64_t height, int64_t width, bool cubic);
/* Resizes one dimension, 2 or 3, in whole numbers, to the very bytes that PyTorch's kernel for them gives. */
ty_tensor *ty_resample_fixed_point(ty_tensor *x, int dim, int64_t length, bool cubic);
/* Swaps left and right. */
ty_tensor *ty_mirror_pixels(ty_tensor *x);
/* The float32 (x - centre) * scale, with `count` values of each: one, or one for each channel. */
ty_tensor *ty_normalize_pixels(ty_tensor *x, const double *centre, const double *scale, int count);

#endif
