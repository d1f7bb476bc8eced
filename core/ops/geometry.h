/* Shape arithmetic for operators that work along one dimension. The views are differentiable. */
#ifndef TY_OPS_GEOMETRY_H
#define TY_OPS_GEOMETRY_H

#include "dispatch/common.h"

typedef struct {
    int rank;
    int64_t size[TY_MAX_RANK];
} ty_shape;

ty_shape ty_shape_of(const ty_tensor *x);
/* `shape` with `count` sizes from `dim` on replaced by the `new_count` given ones. */
ty_shape ty_spliced(ty_shape shape, int dim, int count, const int64_t *size, int new_count);
/* x's shape with another size at `dim`. */
ty_shape ty_resized(const ty_tensor *x, int dim, int64_t size);
ty_tensor *ty_with_shape(ty_tensor *x, ty_shape shape);
ty_tensor *ty_expanded(ty_tensor *x, ty_shape shape);
/* The shape that the tensors broadcast to. */
ty_shape ty_common_shape(ty_tensor *const *tensors, int count);

ty_tensor *ty_flat(ty_tensor *x);
/* x, or a vector of one element if it has no dimensions. */
ty_tensor *ty_at_least_vector(ty_tensor *x);
/* x as [everything before `dim`, dim, everything after]. */
ty_tensor *ty_around_dim(ty_tensor *x, int dim);
ty_tensor *ty_move_dim(ty_tensor *x, int from, int to);
/* x's first element along each of `dims`, from which a formula reaches the others. Outside the tape. */
ty_tensor *ty_first_along(const ty_tensor *x, ty_dims dims);
/* Whether x's dimension 1 is innermost although its shape does not make it so. */
bool ty_prefers_channels_last(const ty_tensor *x);
/* x followed by `count` slices of zeros along `dim`. */
ty_tensor *ty_append_zeros(ty_tensor *x, int dim, int64_t count);
/* Uninitialised, of x's dtype and device: channels-last if x prefers that, else row-major. */
ty_tensor *ty_empty_as(const ty_tensor *x, ty_shape shape);

#endif
