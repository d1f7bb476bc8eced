/* Complex tensors on the tape. The gradient of a complex tensor is that of its real parts plus i times that
 * of its imaginary ones, as in PyTorch. So whatever is computed from the parts has its gradient already. */
#ifndef TY_AUTOGRAD_COMPLEX_H
#define TY_AUTOGRAD_COMPLEX_H

#include "autograd/function.h"
#include "backend/complex.h"

typedef struct {
    ty_tensor *re, *im;
} ty_parts;

/* Views of a complex tensor. */
ty_parts ty_parts_of(ty_tensor *z);
/* A new tensor of two that broadcast, both float32 or both float64. One may be NULL, for zeros. */
ty_tensor *ty_complex_of(ty_tensor *re, ty_tensor *im);
/* The same of the two outputs of a formula of real numbers. */
ty_tensor *ty_evaluate_parts(ty_formula *formula, const ty_value *inputs, int count, ty_dtype dtype);

/* A view with a last dimension of 2 more. */
ty_tensor *ty_view_as_real(ty_tensor *z);
/* The reverse, for float32 or float64. A copy if the strides allow no view. */
ty_tensor *ty_view_as_complex(ty_tensor *x);

/* x itself if it is real. */
ty_tensor *ty_conj(ty_tensor *x);
/* The conjugate transpose of the last two dimensions. */
ty_tensor *ty_adjoint(ty_tensor *x);

/* ty_apply_function for an evaluation whose dtype or first `into` is complex. */
void ty_apply_to_parts(ty_function *function, const ty_evaluation *evaluation, ty_tensor **outputs);

#endif
