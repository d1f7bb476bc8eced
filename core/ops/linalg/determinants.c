/* Determinants. As with `solve`, the LU factors are found outside the tape and serve every derivative. */
#include "ops/linalg/matrices.h"

#include <math.h>

#define FACTORED "tensor A, tensor LU, tensor pivots"

static ty_lu lu_in(const ty_value *arg)
{
    return (ty_lu){arg[1].tensor, arg[2].tensor};
}

static ty_value call_factored(ty_private_operator *row, ty_tensor *a)
{
    if (ty_require_square(a, "A"))
        return TY_DEFAULT;
    ty_lu lu = ty_lu_of(a, true);
    return TY_PRIVATE_OP(*row, a, lu.factors, lu.pivots);
}

/* The product of `diagonal`, with a change of sign for each swap. */
static ty_tensor *signed_product(ty_tensor *diagonal, ty_tensor *pivots)
{
    static ty_formula formula = {"det", "x #pivot #row", "y", "y = where(pivot == row, x, -x)"};
    ty_evaluation evaluation = {TY_INPUTS(diagonal, pivots, ty_positions_along(1, ty_size(pivots, -1), 0, 1)),
                                diagonal->dtype};
    return TY_OP("prod", ty_evaluate(&formula, &evaluation, NULL), -1);
}

/* ---- The determinant ---- */

static ty_tensor *determinant(const ty_value *arg)
{
    return signed_product(ty_diagonal(arg[1].tensor), arg[2].tensor);
}

/* The determinant times the inverse, which has a limit where a pivot goes to zero: a rounding error takes its
 * place. */
static ty_tensor *cofactors(const ty_value *arg)
{
    static ty_formula formula = {"det", "x eps", "y",
                                 "top = amax(x); y = where(x == 0, eps * where(top == 0, 1, top), 0)"};
    ty_lu lu = {TY_OP("clone", arg[1]), arg[2].tensor};
    ty_tensor *diagonal = ty_diagonal(lu.factors), *sizes = TY_OP("abs", diagonal);
    double eps = ldexp(1, -ty_traits_of(sizes->dtype)->digits);
    TY_OP("add_", diagonal,
          ty_evaluate(&formula,
                      &(ty_evaluation){TY_INPUTS(sizes, eps), sizes->dtype, 1U << TY_MAX(sizes->rank - 1, 0)},
                      NULL));
    return ty_adjoint(
        TY_OP("mul", ty_inverse_from(arg[0].tensor, lu), ty_per_matrix(signed_product(diagonal, lu.pivots))));
}

static void cofactors_backward(const ty_backward *step)
{
    ty_tensor *y = ty_adjoint(ty_inverse_from(step->arg[0].tensor, lu_in(step->arg)));
    ty_tensor *inner = ty_times(ty_adjoint(step->grad[0]), step->result[0]);
    step->d[0] = TY_OP("sub", TY_OP("mul", y, ty_per_matrix(TY_OP("sum", ty_diagonal(inner), -1))),
                       ty_times(y, inner));
}

static void determinant_backward(const ty_backward *step)
{
    static ty_private_operator row = {{"det", FACTORED, .flags = TY_INTERNAL | TY_LINALG_FLAGS,
                                       .run = cofactors, .backward = cofactors_backward,
                                       .saves = "A LU pivots result"}};
    const ty_value *arg = step->arg;
    step->d[0] =
        TY_OP("mul", ty_result(TY_PRIVATE_OP(row, arg[0], arg[1], arg[2]), 0), ty_per_matrix(step->grad[0]));
}

static ty_tensor *det(const ty_value *arg)
{
    static ty_private_operator row = {{"det", FACTORED, .flags = TY_INTERNAL | TY_LINALG_FLAGS,
                                       .run = determinant, .backward = determinant_backward,
                                       .saves = "A LU pivots"}};
    return ty_result(call_factored(&row, arg[0].tensor), 0);
}

/* ---- Its logarithm ---- */

static ty_value sign_and_logarithm(const ty_value *arg)
{
    ty_tensor *diagonal = ty_diagonal(arg[1].tensor);
    return TY_RESULTS(signed_product(TY_OP("sgn", diagonal), arg[2].tensor),
                      TY_OP("sum", TY_OP("log", TY_OP("abs", diagonal)), -1));
}

static void sign_and_logarithm_backward(const ty_backward *step)
{
    ty_tensor *g = step->grad[1], *sign = step->result[0];
    if (step->grad[0] && ty_is_complex(sign->dtype)) /* it can only turn */
        g = ty_add_gradients(g,
                             ty_complex_of(NULL, TY_OP("imag", TY_OP("mul", step->grad[0], ty_conj(sign)))));
    if (g)
        step->d[0] = TY_OP("mul", ty_adjoint(ty_inverse_from(step->arg[0].tensor, lu_in(step->arg))),
                           ty_per_matrix(g));
}

static ty_value slogdet(const ty_value *arg)
{
    static ty_private_operator row = {
        {"slogdet", FACTORED, .flags = TY_INTERNAL | TY_LINALG_FLAGS, .run_many = sign_and_logarithm,
         .backward = sign_and_logarithm_backward, .saves = "A LU pivots result"}};
    return call_factored(&row, arg[0].tensor);
}

static ty_tensor *logdet(const ty_value *arg)
{
    ty_value both = slogdet(arg);
    ty_tensor *sign = ty_result(both, 0), *logarithm = ty_result(both, 1);
    return ty_is_complex(sign->dtype) ? ty_complex_of(logarithm, TY_OP("angle", sign))
                                      : TY_OP("masked_fill", logarithm, TY_OP("lt", sign, 0), NAN);
}

#define SQUARE "ty.tensor({ { 4, 2 }, { 1, 3 } })"
#define SIGN_AND_LOGARITHM "tensor sign, tensor logabsdet"

const ty_operator ty_determinants_operators[] = {
    {"linalg.det", "tensor A", "The determinant.", .example = "ty.linalg.det(" SQUARE ")",
     .flags = TY_LINALG_FLAGS, .run = det},
    {"det", "tensor A", "Another name for `linalg.det`.", .example = SQUARE ":det()",
     .flags = TY_LINALG_FLAGS, .run = det},
    {"linalg.slogdet", "tensor A",
     "The determinant's sign and the logarithm of its size, which does not overflow: 0 and -inf if A is "
     "singular.",
     SIGN_AND_LOGARITHM, "ty.linalg.slogdet(" SQUARE ")", TY_LINALG_FLAGS, .run_many = slogdet},
    {"slogdet", "tensor A", "Another name for `linalg.slogdet`.", SIGN_AND_LOGARITHM, SQUARE ":slogdet()",
     TY_LINALG_FLAGS, .run_many = slogdet},
    {"logdet", "tensor A", "The logarithm of the determinant: NaN if that is real and negative.",
     .example = SQUARE ":logdet()", .flags = TY_LINALG_FLAGS, .run = logdet},
    {0},
};
