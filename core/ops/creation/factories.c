/* Tensors filled with one number. */
#include "ops/creation/creation.h"

#define OPTIONS "*, " TY_FACTORY_OPTIONS

/* A `number` of TY_NONE leaves the elements unset. */
static ty_tensor *finish(ty_tensor *x, ty_value number, const ty_value *option)
{
    if (number.kind != TY_NONE && !ty_check_number_fits(number, x->dtype))
        ty_fill(x, number);
    return ty_made(x, option);
}

static ty_tensor *make(ty_value shape, ty_value number, const ty_value *option)
{
    if (!option[0].kind && ty_float32_changes(number))
        return ty_refuse(TY_ERR_DTYPE, TY_FLOAT32_CHANGES, (long long)number.integer);
    ty_dtype dtype = number.kind == TY_BOOLEAN   ? TY_BOOL
                     : number.kind == TY_COMPLEX ? TY_COMPLEX64
                                                 : TY_FLOAT32;
    return finish(ty_make(shape, dtype, option), number, option);
}

static ty_tensor *make_like(const ty_tensor *x, ty_value number, const ty_value *option)
{
    return finish(ty_make_like(x, option), number, option);
}

static ty_tensor *make_beside(const ty_tensor *x, ty_value shape, ty_value number, const ty_value *option)
{
    ty_value inherited[] = {option[0].kind ? option[0] : ty_dtype_value(x->dtype),
                            option[1].kind ? option[1] : ty_device_value(x->device), option[2]};
    return make(shape, number, inherited);
}

/* NAME, NAME_like and new_NAME; `extra` is 1 where the number is an argument. */
#define FILLED(name, number, extra) \
    static ty_tensor *name(const ty_value *arg) \
    { \
        return make(arg[0], (extra) ? arg[1] : (number), arg + 1 + (extra)); \
    } \
    static ty_tensor *name##_like(const ty_value *arg) \
    { \
        return make_like(arg[0].tensor, (extra) ? arg[1] : (number), arg + 1 + (extra)); \
    } \
    static ty_tensor *new_##name(const ty_value *arg) \
    { \
        return make_beside(arg[0].tensor, arg[1], (extra) ? arg[2] : (number), arg + 2 + (extra)); \
    }
FILLED(empty, TY_DEFAULT, 0)
FILLED(zeros, ty_integer_value(0), 0)
FILLED(ones, ty_integer_value(1), 0)
FILLED(full, TY_DEFAULT, 1)

const ty_operator ty_factories_operators[] = {
    {"empty", "shape size, " OPTIONS, "A tensor whose elements are not set.", .run = empty,
     .example = "ty.empty(2, 3):uniform_()"},
    {"zeros", "shape size, " OPTIONS, "A tensor of zeros.", .example = "ty.zeros(2, 3)", .run = zeros},
    {"ones", "shape size, " OPTIONS, "A tensor of ones.",
     .example = "ty.ones({ 2, 3 }, { dtype = \"int64\" })", .run = ones},
    {"full", "shape size, number fill_value, " OPTIONS,
     "A tensor of one number: float32, or bool for a boolean.", .example = "ty.full({ 2, 3 }, 7)",
     .run = full},
    {"empty_like", "tensor x, " OPTIONS, "`empty` with x's shape, dtype and device.", .run = empty_like,
     .example = "ty.empty_like(ty.randn(2, 3)):zero_()"},
    {"zeros_like", "tensor x, " OPTIONS, "Zeros with x's shape, dtype and device.", .run = zeros_like,
     .example = "ty.zeros_like(ty.randn(2, 3))"},
    {"ones_like", "tensor x, " OPTIONS, "Ones with x's shape, dtype and device.", .run = ones_like,
     .example = "ty.ones_like(ty.randn(2, 3))"},
    {"full_like", "tensor x, number fill_value, " OPTIONS, "`full` with x's shape, dtype and device.",
     .run = full_like, .example = "ty.full_like(ty.randn(2, 3), 7)"},
    {"new_empty", "tensor x, shape size, " OPTIONS, "`empty` with x's dtype and device.", .run = new_empty,
     .example = "ty.range(1, 6):view(2, 3):new_empty(4):zero_()"},
    {"new_zeros", "tensor x, shape size, " OPTIONS, "Zeros with x's dtype and device.", .run = new_zeros,
     .example = "ty.range(1, 6):view(2, 3):new_zeros(4)"},
    {"new_ones", "tensor x, shape size, " OPTIONS, "Ones with x's dtype and device.", .run = new_ones,
     .example = "ty.range(1, 6):view(2, 3):new_ones(4)"},
    {"new_full", "tensor x, shape size, number fill_value, " OPTIONS, "`full` with x's dtype and device.",
     .run = new_full, .example = "ty.range(1, 6):view(2, 3):new_full({ 4 }, 7)"},
    {0},
};
