/* What operators that make a tensor from nothing share. `options` points to the first of their
 * TY_FACTORY_OPTIONS. */
#ifndef TY_OPS_CREATION_CREATION_H
#define TY_OPS_CREATION_CREATION_H

#include "dispatch/common.h"

#define TY_FACTORY_OPTIONS "dtype dtype=none, device device=none, bool requires_grad=false"

/* Uninitialised; of `dtype` and on the CPU unless the options say otherwise. */
static inline ty_tensor *ty_make(ty_value shape, ty_dtype dtype, const ty_value *options)
{
    return ty_empty(options[1].device ? options[1].device : ty_cpu(),
                    options[0].dtype ? options[0].dtype : dtype, shape.integers, shape.count);
}

/* Uninitialised; with x's shape and order, and its dtype and device unless the options say otherwise. */
static inline ty_tensor *ty_make_like(const ty_tensor *x, const ty_value *options)
{
    return ty_empty_ordered(options[1].device ? options[1].device : x->device,
                            options[0].dtype ? options[0].dtype : x->dtype, x->size, x->rank, x->stride);
}

/* The last step, once x is filled. */
static inline ty_tensor *ty_made(ty_tensor *x, const ty_value *options)
{
    if (options[2].integer && !ty_failure())
        ty_set_requires_grad(x, true);
    return x;
}

#endif
