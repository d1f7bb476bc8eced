#ifndef TY_OPS_LAYERS_NORMS_H
#define TY_OPS_LAYERS_NORMS_H

#include "ops/layers/layers.h"

/* Gives x mean 0 and variance 1 over `reduced`, then applies a weight and a bias that broadcast, or are NULL.
 */
ty_tensor *ty_standardize(ty_tensor *x, ty_dims reduced, ty_tensor *weight, ty_tensor *bias, double eps,
                          ty_dtype dtype);

#endif
