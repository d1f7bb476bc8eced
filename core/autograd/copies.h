/* Differentiable copies, fills and sums, which the tape itself needs. Those that may have nothing to do then
 * return their argument. */
#ifndef TY_AUTOGRAD_COPIES_H
#define TY_AUTOGRAD_COPIES_H

#include "autograd/formula.h"
#include "autograd/tape.h"

/* The same elements, outside the tape. */
ty_tensor *ty_detach(const ty_tensor *x);
/* Always a new dense tensor, ordered as the strides `order` are, or row-major for NULL. */
ty_tensor *ty_copy(ty_tensor *x, ty_device *device, ty_dtype dtype, const int64_t *order);
/* Gives y, which has x's values, the history of a copy, and returns it. */
ty_tensor *ty_note_copy(ty_tensor *x, ty_tensor *y);
ty_tensor *ty_convert(ty_tensor *x, ty_device *device, ty_dtype dtype);
ty_tensor *ty_cast(ty_tensor *x, ty_dtype dtype);
ty_tensor *ty_contiguous(ty_tensor *x);
ty_tensor *ty_channels_last(ty_tensor *x);

/* Writes a number to every element, outside the tape. */
ty_tensor *ty_fill(ty_tensor *x, ty_value number);
ty_tensor *ty_full(ty_device *device, ty_dtype dtype, const int64_t *size, int rank, ty_value number);
/* Dense zeros of x's shape, order and dtype. x need have no storage. */
ty_tensor *ty_zeros_like(const ty_tensor *x);

/* The sum over `dims`, which keep a size of 1, divided by a number unless that is TY_NONE. */
ty_tensor *ty_sum_over(ty_tensor *x, ty_dims dims, ty_dtype dtype, ty_value divisor);
/* Undoes a broadcast from the given shape. */
ty_tensor *ty_sum_to(ty_tensor *x, const int64_t *size, int rank);
bool ty_broadcasts_to(const ty_view *small, const ty_view *large);

#endif
