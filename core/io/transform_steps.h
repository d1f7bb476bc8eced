/* The transforms themselves. Each takes and gives [N, C, H, W]; the comment lists the step's arguments. */
#ifndef TY_IO_TRANSFORM_STEPS_H
#define TY_IO_TRANSFORM_STEPS_H

#include "dispatch/common.h"
#include "io/transforms.h"

typedef ty_tensor *ty_transform_fn(ty_tensor *x, const ty_transform *step);

/* height, width (0: `height` is the shorter side), filter (0 bilinear, 1 bicubic, 2 nearest) */
ty_transform_fn ty_resize_step;
/* height, width, filter, least and most area, least and most ratio of width to height */
ty_transform_fn ty_random_resized_crop_step;
ty_transform_fn ty_center_crop_step; /* height, width */
ty_transform_fn ty_random_crop_step; /* height, width */
ty_transform_fn ty_flip_step;        /* probability, dimension */
ty_transform_fn ty_pad_step;         /* left, right, top, bottom, mode as in the `pad` operator, fill */

ty_transform_fn ty_to_tensor_step;
ty_transform_fn ty_normalize_step;    /* the means, then as many standard deviations */
ty_transform_fn ty_color_jitter_step; /* least and most of brightness, contrast, saturation and hue */
ty_transform_fn ty_cutout_step;       /* height, width, probability, fill */

/* The part that a random_resized_crop step takes of one image on the CPU, and what it then does with that. */
ty_box ty_choose_crop(const void *step, int64_t height, int64_t width);
ty_tensor *ty_resize_crop(ty_tensor *part, const ty_transform *step);

/* float32 draws from [low, high), of shape [images, columns, 1, 1]. */
ty_tensor *ty_draw_for_images(ty_device *device, int64_t images, int64_t columns, double low, double high);
/* Floats as `dtype`: rounded and clamped for uint8. */
ty_tensor *ty_as_pixels(ty_tensor *x, ty_dtype dtype);

#endif
