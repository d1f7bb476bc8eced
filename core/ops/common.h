/* Steps that many operators share. Those that return a tensor are differentiable, and return their argument
 * when there is nothing to do. */
#ifndef TY_OPS_COMMON_H
#define TY_OPS_COMMON_H

#include "backend/transfer.h"
#include "ops/operator.h"

ty_tensor *ty_cast(ty_tensor *x, ty_dtype dtype);
ty_tensor *ty_contiguous(ty_tensor *x);
ty_tensor *ty_channels_last(ty_tensor *x);
/* A view where the strides allow one, else a copy. One size may be -1. */
ty_tensor *ty_reshape(ty_tensor *x, const int64_t *size, int rank);
#define TY_RESHAPE(x, ...) \
    ty_reshape(x, (const int64_t[]){__VA_ARGS__}, TY_COUNT(((const int64_t[]){__VA_ARGS__})))
/* Removes `dims`, which have size 1. */
ty_tensor *ty_drop_dims(ty_tensor *x, ty_dims dims);
/* The same elements, outside the tape. */
ty_tensor *ty_detach(const ty_tensor *x);

ty_tensor *ty_full(ty_device *device, ty_dtype dtype, const int64_t *size, int rank, ty_value number);
/* Dense zeros of x's shape, order and dtype. x need have no storage. */
ty_tensor *ty_zeros_like(const ty_tensor *x);
/* Writes a number or a broadcast tensor into `to`, on the tape. Overlap between the two is safe. */
ty_tensor *ty_assign(ty_tensor *to, ty_value from);

/* The dtype that tensors and numbers promote to together, as in PyTorch. Other values are passed over. */
ty_dtype ty_promote_values(const ty_value *values, int count);
/* x's dtype, but float32 for half precision under autocast. */
ty_dtype ty_precise_dtype(const ty_tensor *x);
/* A `dims` argument as a set; all of x's when it is TY_NONE. */
ty_dims ty_dims_of(ty_value dims, const ty_tensor *x);
/* A `position` argument along a dimension of `size`, counted from 0. */
ty_status ty_check_position(int64_t position, int64_t size, int64_t *out);
/* Whether the tape would record an operator that reads x. Accepts NULL. */
bool ty_needs_grad(const ty_tensor *x);

/* Each names the argument as `what` in its message. */
ty_status ty_require_float(const ty_tensor *x, const char *what);
ty_status ty_require_integer(const ty_tensor *x, const char *what); /* suggests :long() */
ty_status ty_require_rank(const ty_tensor *x, int rank, const char *what);
ty_status ty_require_same_dtype(const ty_tensor *a, const char *what_a, const ty_tensor *b, const char *what_b);
/* Refuses a tensor that overlaps itself or is read-only, or a leaf whose gradient is being recorded. */
ty_status ty_require_writable(const ty_tensor *x);

#endif
