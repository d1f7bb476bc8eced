#ifndef TY_OPS_LAYERS_NORMS_H
#define TY_OPS_LAYERS_NORMS_H

#include "ops/layers/layers.h"

/* Sets `center` and `variance` in one pass over x. Taken about the median of three samples, the moments do
 * not cancel when the mean is large, or one sample is far out. */
#define TY_MOMENTS \
    "pivot = max(min(early, middle), min(max(early, middle), late)); " \
    "apart = x - pivot; drift = mean(apart); center = pivot + drift; " \
    "variance = max(mean(apart * apart) - drift * drift, 0)"
#define TY_SAMPLES(x, dims) \
    ty_sample_along(x, dims, 1), ty_sample_along(x, dims, 2), ty_sample_along(x, dims, 3)

/* The elements so many quarters of the way along `dims`, outside the tape. */
ty_tensor *ty_sample_along(const ty_tensor *x, ty_dims dims, int quarters);

/* Gives x mean 0 and variance 1 over `reduced`, then applies a weight and a bias that broadcast, or are NULL.
 */
ty_tensor *ty_standardize(ty_tensor *x, ty_dims reduced, ty_tensor *weight, ty_tensor *bias, double eps,
                          ty_dtype dtype);

#endif
