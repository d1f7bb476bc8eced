/* Making complex tensors, and taking them apart. */
#include "autograd/complex.h"

#include "dispatch/common.h"

static ty_status require_part(const ty_tensor *x, const char *what)
{
    if (x->dtype == TY_FLOAT32 || x->dtype == TY_FLOAT64)
        return TY_OK;
    return ty_fail(TY_ERR_DTYPE, "%s must be float32 or float64, got %s; convert it with :float()", what,
                   ty_describe(x).text);
}

static ty_status require_complex(const ty_tensor *x)
{
    return ty_is_complex(x->dtype) ? TY_OK
                                   : ty_fail(TY_ERR_DTYPE, "x must be complex, got %s", ty_describe(x).text);
}

static ty_tensor *make_complex(const ty_value *arg)
{
    if (require_part(arg[0].tensor, "real") ||
        ty_require_same_dtype(arg[1].tensor, "imag", arg[0].tensor, "real"))
        return ty_placeholder();
    return ty_complex_of(arg[0].tensor, arg[1].tensor);
}

static ty_tensor *polar(const ty_value *arg)
{
    static ty_formula formula = {"polar", "r angle", "y yi", "y = r * cos(angle); yi = r * sin(angle)"};
    if (require_part(arg[0].tensor, "abs") ||
        ty_require_same_dtype(arg[1].tensor, "angle", arg[0].tensor, "abs"))
        return ty_placeholder();
    return ty_evaluate_parts(&formula, arg, 2, arg[0].tensor->dtype);
}

static ty_tensor *real_part(const ty_value *arg)
{
    return ty_is_complex(arg[0].tensor->dtype) ? ty_parts_of(arg[0].tensor).re : arg[0].tensor;
}

static ty_tensor *imaginary_part(const ty_value *arg)
{
    return require_complex(arg[0].tensor) ? ty_placeholder() : ty_parts_of(arg[0].tensor).im;
}

static ty_tensor *view_as_real(const ty_value *arg)
{
    return require_complex(arg[0].tensor) ? ty_placeholder() : ty_view_as_real(arg[0].tensor);
}

static ty_tensor *view_as_complex(const ty_value *arg)
{
    ty_tensor *x = arg[0].tensor;
    if (require_part(x, "x"))
        return ty_placeholder();
    if (ty_size(x, -1) != 2)
        return ty_refuse(TY_ERR_SHAPE, "the last size of %s must be 2, for the two parts",
                         ty_describe(x).text);
    ty_tensor *z = ty_view_as_complex(x);
    if (ty_failure() || z->storage == x->storage || ty_numel(x) == 0)
        return z;
    return ty_refuse(TY_ERR_SHAPE,
                     "%s needs a last stride of 1, and even other strides and offset; clone it with "
                     ":contiguous() or :clone()",
                     ty_describe(x).text);
}

static ty_tensor *conjugate(const ty_value *arg)
{
    return ty_conj(arg[0].tensor);
}

static ty_tensor *adjoint(const ty_value *arg)
{
    if (arg[0].tensor->rank == 1)
        return ty_refuse(TY_ERR_SHAPE, "%s is not a matrix; use conj", ty_describe(arg[0].tensor).text);
    return ty_adjoint(arg[0].tensor);
}

static ty_tensor *unchanged(const ty_value *arg)
{
    return arg[0].tensor;
}

static ty_tensor *angle(const ty_value *arg)
{
    static ty_formula of_real = {"angle", "x", "y",
                                 "y = where(isnan(x), x, where(x < 0, 3.141592653589793, 0))", "d_x = 0"};
    ty_tensor *x = arg[0].tensor;
    if (!ty_is_complex(x->dtype))
        return ty_evaluate(&of_real, &(ty_evaluation){arg, 1, ty_is_float(x->dtype) ? x->dtype : TY_FLOAT32},
                           NULL);
    ty_parts z = ty_parts_of(x);
    return TY_OP("atan2", z.im, z.re);
}

static ty_tensor *sgn(const ty_value *arg)
{
    static ty_formula formula = {"sgn", "x", "y", "y = where(x == 0, 0, x / where(x == 0, 1, abs(x)))"};
    ty_dtype dtype = arg[0].tensor->dtype;
    return ty_is_complex(dtype) ? ty_evaluate(&formula, &(ty_evaluation){arg, 1, dtype}, NULL)
                                : TY_OP("sign", arg[0]);
}

static ty_tensor *isreal(const ty_value *arg)
{
    ty_tensor *x = arg[0].tensor;
    return ty_is_complex(x->dtype) ? TY_OP("eq", ty_part_of(x, 1), 0) : TY_OP("ones_like", x, TY_BOOL);
}

static ty_tensor *vdot(const ty_value *arg)
{
    return TY_OP("dot", ty_conj(arg[0].tensor), arg[1]);
}

#define Z "ty.tensor({ 3, 4i })"

const ty_operator ty_complex_operators[] = {
    {"complex", "tensor real, tensor imag",
     "The complex numbers with these parts, which are float32 or float64.",
     .example = "ty.complex(ty.tensor({ 1, 2 }), ty.tensor({ 3, 4 }))", .flags = TY_NO_METHOD,
     .run = make_complex},
    {"polar", "tensor abs, tensor angle", "The complex numbers of these magnitudes and angles, in radians.",
     .example = "ty.polar(ty.ones(2), ty.tensor({ 0, math.pi / 2 }))", .flags = TY_NO_METHOD, .run = polar},
    {"real", "tensor x", "A view of the real parts, or x itself if it is real. Also the field `x.real`.",
     .example = "ty.real(" Z ")", .flags = TY_TAKES_COMPLEX | TY_NO_METHOD, .run = real_part},
    {"imag", "tensor x", "A view of the imaginary parts. Also the field `x.imag`.",
     .example = "ty.imag(" Z ")", .flags = TY_TAKES_COMPLEX | TY_NO_METHOD, .run = imaginary_part},
    {"view_as_real", "tensor x",
     "A real view of a complex tensor, with the two parts as a new last dimension.",
     .example = "ty.view_as_real(" Z ")", .flags = TY_TAKES_COMPLEX, .run = view_as_real},
    {"view_as_complex", "tensor x",
     "A complex view of float32 or float64 whose last dimension holds the two parts.",
     .example = "ty.view_as_complex(ty.randn(3, 2))", .run = view_as_complex},
    {"conj", "tensor x", "The complex conjugate, as a copy; x itself if it is real.", .example = Z ":conj()",
     .flags = TY_TAKES_COMPLEX, .run = conjugate},
    {"conj_physical", "tensor x", "Another name for `conj`.", .example = Z ":conj_physical()",
     .flags = TY_TAKES_COMPLEX | TY_IN_PLACE_TOO, .run = conjugate},
    {"resolve_conj", "tensor x", "x itself, since `conj` leaves no work for later.",
     .example = Z ":conj():resolve_conj()", .flags = TY_TAKES_COMPLEX, .run = unchanged},
    {"adjoint", "tensor x", "The conjugate transpose of the last two dimensions. Also the field `x.mH`.",
     .example = "ty.tensor({ { 1, 2i }, { 3, 4 } }):adjoint()", .flags = TY_TAKES_COMPLEX, .run = adjoint},
    {"angle", "tensor x", "The angle from the positive real axis, from -pi to pi.", .example = Z ":angle()",
     .flags = TY_TAKES_COMPLEX, .run = angle},
    {"sgn", "tensor x", "x / abs(x), and 0 where x is 0: `sign` for complex numbers too.",
     .example = Z ":sgn()", .flags = TY_TAKES_COMPLEX | TY_IN_PLACE_TOO, .run = sgn},
    {"isreal", "tensor x", "Where the imaginary part is 0.", .example = Z ":isreal()",
     .flags = TY_TAKES_COMPLEX, .run = isreal},
    {"vdot", "tensor x, tensor other", "`dot` of the conjugate of x with other.", .example = Z ":vdot(" Z ")",
     .flags = TY_TAKES_COMPLEX, .run = vdot},
    {0},
};
