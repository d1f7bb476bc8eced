/* Sums and means. */
#include "autograd/function.h"
#include "dispatch/common.h"

#define ARGS "tensor x, dims dim=none, bool keepdim=false, *, dtype dtype=none"

static ty_tensor *reduce(const ty_value *arg, ty_dtype dtype, bool averages)
{
    ty_tensor *x = arg[0].tensor;
    ty_dims dims = ty_dims_of(arg[1], x);
    if (ty_promote(x->dtype, dtype) != dtype || dtype == TY_BOOL)
        x = ty_cast(x, dtype);
    ty_value divisor = averages ? ty_integer_value(ty_reduced_count(&x->view, dims)) : TY_DEFAULT;
    ty_tensor *y = ty_sum_over(x, dims, dtype, divisor);
    return arg[2].integer ? y : ty_drop_dims(y, dims);
}

static ty_tensor *sum(const ty_value *arg)
{
    const ty_tensor *x = arg[0].tensor;
    return reduce(arg,
                  arg[3].dtype              ? arg[3].dtype
                  : ty_is_inexact(x->dtype) ? ty_precise_dtype(x)
                                            : TY_INT64,
                  false);
}

static ty_tensor *mean(const ty_value *arg)
{
    if (arg[3].dtype && !ty_is_inexact(arg[3].dtype))
        return ty_refuse(TY_ERR_DTYPE, "dtype must be a float type, not %s", ty_dtype_name(arg[3].dtype));
    if (!arg[3].dtype && !ty_is_complex(arg[0].tensor->dtype) && ty_require_float(arg[0].tensor, "x"))
        return ty_placeholder();
    return reduce(arg, arg[3].dtype ? arg[3].dtype : arg[0].tensor->dtype, true);
}

const ty_operator ty_sums_operators[] = {
    {"sum", ARGS, "The sum over some dimensions, or all. Integers and booleans give int64.",
     .example = "ty.ones(2, 3):sum(2)", .run = sum},
    {"mean", ARGS, "The mean over some dimensions, or all.", .run = mean,
     .example = "ty.randn(2, 3):mean(1)"},
    {0},
};
