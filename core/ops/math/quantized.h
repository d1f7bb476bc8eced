/* What `linear`, `grouped_linear` and `embedding` do with a quantised weight. */
#ifndef TY_OPS_MATH_QUANTIZED_H
#define TY_OPS_MATH_QUANTIZED_H

#include "dispatch/common.h"

/* The shapes have been checked, and `bias` may be NULL. */
ty_tensor *ty_quantized_linear(ty_tensor *x, ty_tensor *weight, ty_tensor *bias);
ty_tensor *ty_quantized_grouped_linear(ty_tensor *x, ty_tensor *weight, ty_tensor *ends);
ty_tensor *ty_quantized_rows(ty_tensor *ids, ty_tensor *weight);

#endif
