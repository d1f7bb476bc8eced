/* Whether two tensors hold the same values, or nearly. */
#include "backend/host.h"
#include "dispatch/common.h"

static ty_tensor *isclose(const ty_value *arg)
{
    static ty_formula formula = {
        .name = "isclose",
        .inputs = "a b rtol atol equal_nan",
        .outputs = "y",
        .body =
            "gap = abs(a - b);"
            "y = a == b || (gap < inf && gap <= atol + rtol * abs(b)) || (equal_nan && a != a && b != b)"};
    if (!(arg[2].real >= 0 && arg[3].real >= 0))
        return ty_refuse(TY_ERR_ARGUMENT, "rtol and atol must be 0 or more, got %g and %g", arg[2].real,
                         arg[3].real);
    ty_dtype dtype = ty_promote_values(arg, 2);
    if (!ty_is_inexact(dtype) && arg[2].real == 0 && arg[3].real < 1)
        return TY_OP("eq", arg[0], arg[1]);
    return ty_evaluate(&formula,
                       &(ty_evaluation){TY_INPUTS(ty_detach(arg[0].tensor), ty_detach(arg[1].tensor), arg[2],
                                                  arg[3], arg[4]),
                                        .dtype = ty_is_inexact(dtype) ? dtype : TY_FLOAT64,
                                        .output_dtype = {TY_BOOL}},
                       NULL);
}

static ty_value allclose(const ty_value *arg)
{
    return ty_item(TY_OP("all", isclose(arg)));
}

static bool differ_at_first(const ty_tensor *a, const ty_tensor *b)
{
    if (a->dtype != b->dtype || ty_is_complex(a->dtype) || ty_is_quantized(a->dtype) || ty_numel(a) == 0 ||
        !ty_is_eager_on_host(a) || !ty_is_eager_on_host(b))
        return false;
    return ty_as_real(ty_load_element(ty_view_data(&a->view), a->dtype)) !=
           ty_as_real(ty_load_element(ty_view_data(&b->view), b->dtype));
}

static ty_value equal(const ty_value *arg)
{
    if (!ty_same_shape(&arg[0].tensor->view, &arg[1].tensor->view))
        return ty_boolean_value(false);
    /* Tensors that differ mostly do so at once, and on the host it costs little to look. */
    if (differ_at_first(arg[0].tensor, arg[1].tensor))
        return ty_boolean_value(false);
    return ty_item(TY_OP("all", TY_OP("eq", arg[0], arg[1])));
}

#define CLOSE_ARGS "tensor x, tensor other, real rtol=1e-5, real atol=1e-8, bool equal_nan=false"

const ty_operator ty_closeness_operators[] = {
    {.name = "isclose",
     .args = CLOSE_ARGS,
     .run = isclose,
     .doc = "Where |x - other| <= atol + rtol * |other|.",
     .example = "ty.tensor({ 3, 1, 2 }):isclose(ty.ones(3))"},
    {.name = "allclose",
     .args = CLOSE_ARGS,
     .run_many = allclose,
     .returns = "bool",
     .doc = "Whether isclose holds everywhere, as a Lua boolean.",
     .example = "ty.ones(3):allclose(ty.ones(3) + 1e-6)"},
    {.name = "equal",
     .args = "tensor x, tensor other",
     .run_many = equal,
     .returns = "bool",
     .doc = "Whether shapes and all elements are equal, as a Lua boolean.",
     .example = "ty.ones(3):equal(ty.ones(3))"},
    {0},
};
