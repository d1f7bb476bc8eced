/* Steps and checks shared with the operators. Casts, copies, fills and reshapes come from autograd/. */
#ifndef TY_DISPATCH_COMMON_H
#define TY_DISPATCH_COMMON_H

#include "autograd/copies.h"
#include "autograd/views.h"
#include "backend/transfer.h"
#include "dispatch/operator.h"

/* Writes a number or a broadcast tensor into `to`, on the tape. Overlap between the two is safe. */
ty_tensor *ty_assign(ty_tensor *to, ty_value from);

/* Lua gives -0 for -n or ceil(-0.5). It is whole, but travels as a real to keep its sign: this makes it 0. */
static inline ty_value ty_unsigned_zero(ty_value value)
{
    return value.kind == TY_REAL && value.real == 0 ? ty_integer_value(0) : value;
}

/* The dtype that tensors and numbers promote to together, as in PyTorch. Other values are passed over. */
ty_dtype ty_promote_values(const ty_value *values, int count);
/* x's dtype, but float32 for half precision under autocast. */
ty_dtype ty_precise_dtype(const ty_tensor *x);
/* A `dims` argument as a set; all of x's when it is TY_NONE. */
ty_dims ty_dims_of(ty_value dims, const ty_tensor *x);
/* A `position` argument along a dimension of `size`, counted from 0. */
ty_status ty_check_position(int64_t position, int64_t size, int64_t *out);

/* Each names the argument as `what` in its message. */
ty_status ty_require_float(const ty_tensor *x, const char *what);
ty_status ty_require_integer(const ty_tensor *x, const char *what); /* suggests :long() */
ty_status ty_require_mask(const ty_tensor *x, const char *what);
ty_status ty_require_rank(const ty_tensor *x, int rank, const char *what);
ty_status ty_require_same_dtype(const ty_tensor *a, const char *what_a, const ty_tensor *b,
                                const char *what_b);
/* Refuses a float result for an integer tensor, and a numeric one for a bool tensor. */
ty_status ty_require_castable(ty_dtype result, const ty_tensor *into);
/* Refuses a number that an integer dtype cannot hold. */
ty_status ty_check_number_fits(ty_value number, ty_dtype dtype);
/* Refuses a tensor that overlaps itself or is read-only, or a leaf whose gradient is being recorded. */
ty_status ty_require_writable(const ty_tensor *x);

/* Refuses a fraction where the result is an integer: whether to cut it before or after the arithmetic is a
 * guess. */
ty_status ty_require_whole(ty_value number, const char *what, ty_dtype result);

/* Whether a number is whole, as an id or a count is, and float32 would change it. Beyond 2^53 every double is
 * whole, so there only the numbers that no double can hold count. */
static inline bool ty_float32_changes(ty_value number)
{
    if (number.kind != TY_INTEGER)
        return false;
    double real = (double)number.integer;
    bool is_double = ty_real_to_integer(real) == number.integer;
    return !is_double || (real >= -0x1p53 && real <= 0x1p53 && (float)real != real);
}

#define TY_FLOAT32_CHANGES \
    "the default dtype, float32, would change the whole number %lld; give { dtype = \"int64\" } or " \
    "\"float64\" to keep it, or \"float32\" to round it"

#endif
