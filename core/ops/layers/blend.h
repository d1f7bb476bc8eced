/* Weighted sums of a few slices, for resizing and warping. */
#ifndef TY_OPS_LAYERS_BLEND_H
#define TY_OPS_LAYERS_BLEND_H

#include "dispatch/common.h"

/* Both are [positions, taps]. Every source is in range and counts from 0; one that should not count has
 * weight 0. */
typedef struct {
    ty_tensor *source, *weight;
} ty_blend_table;

/* Outside the tape. */
ty_tensor *ty_blend_along(ty_tensor *x, int dim, ty_blend_table t);

#endif
