#include "dispatch/common.h"

#include <math.h>

static ty_dtype dtype_of_number(ty_value number)
{
    if (number.kind == TY_COMPLEX)
        return TY_COMPLEX64;
    if (number.kind == TY_REAL) /* Lua's -0 is whole, but must travel as a real to keep its sign */
        return number.real == 0 && signbit(number.real) ? TY_INT64 : TY_FLOAT32;
    return number.kind == TY_INTEGER ? TY_INT64 : number.kind == TY_BOOLEAN ? TY_BOOL : TY_NO_DTYPE;
}

ty_dtype ty_promote_values(const ty_value *values, int count)
{
    /* Tensors with dimensions, those without, and numbers: a later tier counts only for a higher category. */
    ty_dtype tier[3] = {TY_NO_DTYPE};
    for (int i = 0; i < count; i++) {
        const ty_tensor *x = values[i].kind == TY_TENSOR ? values[i].tensor : NULL;
        int at = x ? x->rank == 0 : 2;
        tier[at] = ty_promote(tier[at], x ? x->dtype : dtype_of_number(values[i]));
    }
    ty_dtype dtype = tier[0];
    for (int at = 1; at < 3; at++)
        if (ty_traits_of(tier[at])->category > ty_traits_of(dtype)->category)
            dtype = ty_is_float(dtype) ? ty_complex_dtype(dtype) : tier[at];
    return dtype;
}

ty_dtype ty_precise_dtype(const ty_tensor *x)
{
    return ty_is_half(x->dtype) && ty_this_thread()->modes.autocast ? TY_FLOAT32 : x->dtype;
}

ty_dims ty_dims_of(ty_value dims, const ty_tensor *x)
{
    ty_dims set = dims.kind == TY_INTEGER ? 1U << dims.integer : 0;
    for (int i = 0; dims.kind == TY_INTEGERS && i < dims.count; i++)
        set |= 1U << dims.integers[i];
    return set ? set & ty_all_dims(x->rank) : ty_all_dims(x->rank);
}

ty_status ty_check_position(int64_t position, int64_t size, int64_t *out)
{
    *out = position < 0 ? position + size : position;
    if (*out >= 0 && *out < size)
        return TY_OK;
    *out = 0;
    return ty_report_fault(TY_FAULT_POSITION, position < 0 ? position : position + ty_origin(), size);
}

ty_status ty_require_float(const ty_tensor *x, const char *what)
{
    if (ty_is_float(x->dtype))
        return TY_OK;
    return ty_fail(TY_ERR_DTYPE, "%s must be a float tensor, got %s; %s", what, ty_describe(x).text,
                   ty_is_complex(x->dtype) ? "take its .real, .imag or :abs()" : "convert it with :float()");
}

ty_status ty_require_integer(const ty_tensor *x, const char *what)
{
    if (ty_is_integer(x->dtype))
        return TY_OK;
    return ty_fail(TY_ERR_DTYPE, "%s must be an integer tensor, got %s; convert it with :long()", what,
                   ty_describe(x).text);
}

ty_status ty_require_mask(const ty_tensor *x, const char *what)
{
    if (x->dtype == TY_BOOL)
        return TY_OK;
    return ty_fail(TY_ERR_DTYPE,
                   "%s must be a bool tensor, got %s; compare it, as in x:gt(0), or use :bool()", what,
                   ty_describe(x).text);
}

ty_status ty_require_rank(const ty_tensor *x, int rank, const char *what)
{
    if (x->rank == rank)
        return TY_OK;
    return ty_fail(TY_ERR_SHAPE, "%s must have %d dimension%s, got %s", what, rank, rank == 1 ? "" : "s",
                   ty_describe(x).text);
}

ty_status ty_require_same_dtype(const ty_tensor *a, const char *what_a, const ty_tensor *b,
                                const char *what_b)
{
    if (a->dtype == b->dtype)
        return TY_OK;
    return ty_fail(TY_ERR_DTYPE, "%s is %s but %s is %s; convert one, as in :to(\"%s\")", what_a,
                   ty_describe(a).text, what_b, ty_describe(b).text, ty_dtype_name(b->dtype));
}

ty_status ty_require_castable(ty_dtype result, const ty_tensor *into)
{
    if (ty_traits_of(result)->category <= ty_traits_of(into->dtype)->category)
        return ty_failure();
    return ty_fail(TY_ERR_DTYPE, "cannot write a %s result into %s", ty_dtype_name(result),
                   ty_describe(into).text);
}

ty_status ty_require_writable(const ty_tensor *x)
{
    if (x->is_copied_view)
        return ty_fail(
            TY_ERR_ARGUMENT,
            "%s is a view of a channels-last image that had to be a copy, so a write would not reach "
            "the image; write to the image itself, or use reshape() if a copy will do",
            ty_describe(x).text);
    if (ty_overlaps_itself(&x->view))
        return ty_fail(TY_ERR_ARGUMENT,
                       "cannot write to %s, whose elements share memory, as after expand; clone() it first",
                       ty_describe(x).text);
    if (x->storage && x->storage->read_only)
        return ty_fail(TY_ERR_ARGUMENT, "cannot write to %s, which is read-only; clone() it first",
                       ty_describe(x).text);
    if (x->hides_base && ty_this_thread()->modes.grad)
        return ty_fail(
            TY_ERR_GRADIENT,
            "%s is a view made under no_grad, so its base's gradient would miss the write; write inside "
            "ty.no_grad, or take the view outside it",
            ty_describe(x).text);
    const ty_tensor *base = ty_root_of(x);
    if (!ty_needs_grad(base) || !ty_is_leaf(base))
        return ty_failure();
    return ty_fail(TY_ERR_GRADIENT,
                   "cannot change %s in place while its gradient is being recorded; do it inside ty.no_grad",
                   ty_describe(x).text);
}

ty_tensor *ty_assign(ty_tensor *to, ty_value from)
{
    if (ty_require_writable(to))
        return ty_placeholder();
    ty_tensor *source = from.kind == TY_TENSOR ? from.tensor : NULL;
    while (source && source->rank > to->rank && source->size[0] == 1 && !ty_failure())
        source = ty_drop_dims(source, 1);
    if (source && !ty_broadcasts_to(&source->view, &to->view))
        return ty_refuse(TY_ERR_SHAPE, "cannot copy %s into %s", ty_describe(source).text,
                         ty_describe(to).text);
    if (source) {
        ty_tensor *spread = ty_detach(source);
        spread->rank = to->rank;
        for (int d = 0, own = source->rank - to->rank; d < to->rank; d++, own++) {
            spread->size[d] = to->size[d];
            spread->stride[d] = own >= 0 && source->size[own] != 1 ? source->stride[own] : 0;
        }
        ty_copy_elements(to, spread);
    } else {
        ty_fill(to, from);
    }
    ty_record_write(to, source);
    return ty_failure() ? ty_placeholder() : to;
}

ty_status ty_check_number_fits(ty_value number, ty_dtype dtype)
{
    if (number.kind == TY_COMPLEX && !ty_is_complex(dtype))
        return ty_fail(TY_ERR_DTYPE, "a complex number does not fit in %s", ty_dtype_name(dtype));
    double wanted = trunc(ty_as_real(number));
    if (!ty_is_integer(dtype) || ty_as_real(ty_round_to(number, dtype)) == wanted)
        return TY_OK;
    return ty_fail(TY_ERR_ARGUMENT, "%.17g does not fit in %s", ty_as_real(number), ty_dtype_name(dtype));
}

ty_status ty_require_whole(ty_value number, const char *what, ty_dtype result)
{
    double real = ty_as_real(number);
    if (number.kind == TY_COMPLEX)
        return ty_check_number_fits(number, result);
    if (ty_is_inexact(result) || real == trunc(real))
        return TY_OK;
    return ty_fail(TY_ERR_DTYPE,
                   "%s must be whole for a result in %s, got %g; compute in floats, and then convert", what,
                   ty_dtype_name(result), real);
}
