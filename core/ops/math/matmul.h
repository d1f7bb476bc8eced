/* What the operators that multiply matrices share. */
#ifndef TY_OPS_MATH_MATMUL_H
#define TY_OPS_MATH_MATMUL_H

#include "dispatch/common.h"

/* x, a matrix or a batch of them, as [batch, rows, columns]; a copy if its strides do not suit the kernels.
 */
ty_operand ty_matrix_operand(ty_tensor *x);
/* The same, row-major and dense. */
ty_operand ty_dense_matrix_operand(ty_tensor *x);
/* `inner` is the size of b that must equal a's last. */
ty_status ty_check_factors(const ty_tensor *a, const ty_tensor *b, int64_t inner);
/* For work that rounding to TF32 would spoil. The gradients on the tape do follow the setting. */
ty_tensor *ty_matmul_without_tf32(ty_tensor *a, ty_tensor *b);

static inline bool ty_is_column_major(const ty_tensor *x)
{
    return x->stride[x->rank - 2] == 1 && x->stride[x->rank - 1] != 1;
}

#endif
