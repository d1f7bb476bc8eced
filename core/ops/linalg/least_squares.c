/* Matrices of any rank: the rank itself, the pseudo-inverse, and least squares. */
#include "backend/host.h"
#include "ops/linalg/matrices.h"

#include <math.h>

enum { A, ATOL, RTOL, HERMITIAN };

static ty_value as_tolerance(ty_value tolerance)
{
    if (tolerance.kind == TY_COMPLEX ||
        (tolerance.kind == TY_TENSOR && ty_is_complex(tolerance.tensor->dtype)))
        ty_note_failure(TY_ERR_DTYPE, "atol and rtol must be real");
    return tolerance.kind == TY_TENSOR ? TY_VALUE(ty_as_column(ty_detach(tolerance.tensor)))
           : tolerance.kind            ? tolerance
                                       : TY_VALUE(0);
}

static double usual_rtol(const ty_tensor *a)
{
    return ldexp((double)TY_MAX(ty_size(a, -2), ty_size(a, -1)), 1 - ty_traits_of(a->dtype)->digits);
}

/* Which of a's singular values or eigenvalues count as more than zero. */
static ty_tensor *significant(const ty_tensor *a, ty_tensor *values, ty_value atol, ty_value rtol)
{
    static ty_formula formula = {"rank", "x atol rtol usual", "y",
                                 "y = abs(x) > max(atol, (rtol + where(atol > 0, 0, usual)) * amax(abs(x)))"};
    double usual = rtol.kind ? 0 : usual_rtol(a);
    ty_value inputs[] = {TY_VALUE(values), as_tolerance(atol), as_tolerance(rtol), TY_VALUE(usual)};
    for (int i = 1; i < 3; i++)
        if (inputs[i].kind == TY_TENSOR && !ty_broadcasts_to(&inputs[i].tensor->view, &values->view))
            return ty_refuse(TY_ERR_SHAPE, "atol and rtol must have one number, or one for each matrix of %s",
                             ty_describe(a).text);
    return ty_evaluate(
        &formula, &(ty_evaluation){inputs, 4, values->dtype, 1U << TY_MAX(values->rank - 1, 0), {TY_BOOL}},
        NULL);
}

static ty_tensor *matrix_rank(const ty_value *arg)
{
    ty_tensor *values =
        TY_OP(arg[HERMITIAN].integer ? "linalg.eigvalsh" : "linalg.svdvals", ty_detach(arg[A].tensor));
    return TY_OP("sum", significant(arg[A].tensor, values, arg[ATOL], arg[RTOL]), -1);
}

static ty_tensor *matrix_rank_by_tol(const ty_value *arg)
{
    return TY_OP("linalg.matrix_rank", arg[0], arg[1], TY_VALUE(0), arg[2]);
}

/* ---- The pseudo-inverse ---- */

/* It is the product of `scaled` and `adjoint`. */
typedef struct {
    ty_tensor *scaled, *adjoint, *values, *kept;
} inverse_factors;

static inverse_factors pseudo_inverse(ty_tensor *a, ty_value atol, ty_value rtol, bool hermitian)
{
    ty_value parts = hermitian ? TY_OP_MANY("linalg.eigh", a) : TY_OP_MANY("linalg.svd", a, false);
    ty_tensor *values = ty_result(parts, !hermitian), *u = ty_result(parts, hermitian),
              *kept = significant(a, values, atol, rtol);
    ty_tensor *reciprocals = ty_as_row(TY_OP("where", kept, TY_OP("reciprocal", values), 0));
    return (inverse_factors){TY_OP("mul", hermitian ? u : ty_adjoint(ty_result(parts, 2)), reciprocals),
                             ty_adjoint(u), values, kept};
}

static ty_tensor *pinv(const ty_value *arg)
{
    inverse_factors p = pseudo_inverse(arg[A].tensor, arg[ATOL], arg[RTOL], arg[HERMITIAN].integer);
    return ty_times(p.scaled, p.adjoint);
}

/* Golub and Pereyra's, which holds while the rank stays. For a wide matrix, no product is larger than the
 * matrix. */
static ty_tensor *pinv_gradient(ty_tensor *a, ty_tensor *p, ty_tensor *g)
{
    if (ty_size(a, -2) > ty_size(a, -1))
        return ty_adjoint(pinv_gradient(ty_adjoint(a), ty_adjoint(p), ty_adjoint(g)));
    ty_tensor *adjoint = ty_adjoint(p), *inner = ty_times(ty_adjoint(g), p),
              *turned = ty_times(inner, adjoint);
    ty_tensor *beyond_columns = TY_OP("sub", turned, ty_times(ty_times(a, p), turned));
    ty_tensor *beyond_rows = ty_times(ty_times(adjoint, p), TY_OP("sub", ty_adjoint(g), ty_times(inner, a)));
    return TY_OP("sub", TY_OP("add", beyond_columns, beyond_rows), ty_times(ty_adjoint(inner), adjoint));
}

static void pinv_backward(const ty_backward *step)
{
    step->d[A] = pinv_gradient(step->arg[A].tensor, step->result[0], step->grad[0]);
}

static ty_tensor *pinv_by_rcond(const ty_value *arg)
{
    return TY_OP("linalg.pinv", arg[0], TY_DEFAULT, arg[1], arg[2]);
}

static ty_tensor *pinverse(const ty_value *arg)
{
    return TY_OP("linalg.pinv", arg[0], TY_DEFAULT, arg[1]);
}

/* ---- Least squares ---- */

/* Whether to factor a and b side by side first. The triangle has a's singular values, and beside it stands
 * all of b that matters, so no singular vector is as long as a's columns. */
static bool shrinks_first(const ty_tensor *a, const ty_tensor *b)
{
    return a->rank == 2 && b->rank == 2 && b->size[1] <= a->size[1] && a->size[0] >= 4 * a->size[1] &&
           ty_numel(a) >= 1024 && ty_numel(a) <= INT32_MAX / 2 && ty_is_eager_on_host(a) &&
           ty_is_eager_on_host(b);
}

/* Forming the pseudo-inverse first would leave larger residuals. */
static ty_value shortest_solution(const ty_value *arg)
{
    ty_tensor *a = arg[0].tensor, *b = arg[1].tensor;
    ty_value rcond = arg[2];
    if (shrinks_first(a, b)) {
        int64_t n = a->size[1];
        ty_tensor *both = TY_OP("cat", ty_tensors_value((ty_tensor *[]){a, b}, 2), 1);
        ty_tensor *r = TY_OP("triu", ty_first_rows(TY_OP("geqrf", both), n));
        rcond = rcond.kind ? rcond : TY_VALUE(usual_rtol(a));
        a = ty_first_columns(r, n), b = TY_OP("narrow", r, 1, n, b->size[1]);
    }
    inverse_factors p = pseudo_inverse(a, TY_DEFAULT, rcond, false);
    return TY_RESULTS(ty_times(p.scaled, ty_times(p.adjoint, b)), TY_OP("sum", p.kept, -1), p.values);
}

static void shortest_solution_backward(const ty_backward *step)
{
    ty_tensor *a = step->arg[0].tensor, *x = step->result[0], *g = step->grad[0];
    ty_tensor *p = TY_OP("linalg.pinv", a, TY_DEFAULT, step->arg[2]),
              *h = step->d[1] = ty_times(ty_adjoint(p), g);
    if (!step->needs[0])
        return;
    ty_tensor *beyond_columns =
        ty_times(TY_OP("sub", step->arg[1], ty_times(a, x)), ty_adjoint(ty_times(p, h)));
    ty_tensor *beyond_rows =
        ty_times(ty_times(ty_adjoint(p), x), ty_adjoint(TY_OP("sub", g, ty_times(p, ty_times(a, g)))));
    step->d[0] = TY_OP("sub", TY_OP("add", beyond_columns, beyond_rows), ty_times(h, ty_adjoint(x)));
}

static ty_tensor *full_rank_solution(ty_tensor *a, ty_tensor *b)
{
    bool is_wide = ty_size(a, -2) < ty_size(a, -1);
    ty_value factors = TY_OP_MANY("linalg.qr", is_wide ? ty_adjoint(a) : a);
    ty_tensor *q = ty_result(factors, 0), *r = ty_result(factors, 1);
    ty_await_info(TY_FAULT_SINGULAR, ty_first_zero_pivot(r));
    return is_wide ? ty_times(q, ty_triangular_solve(ty_adjoint(r), b, 0))
                   : ty_triangular_solve(r, ty_times(ty_adjoint(q), b), TY_UPPER);
}

static ty_value lstsq(const ty_value *arg)
{
    static ty_private_operator shortest = {
        {"lstsq", "tensor A, tensor B, real rcond=none", .flags = TY_INTERNAL | TY_LINALG_FLAGS,
         .run_many = shortest_solution, .backward = shortest_solution_backward, .saves = "A B result"}};
    enum { GELSY, GELS, GELSD, GELSS };
    ty_tensor *a = arg[0].tensor;
    if (ty_require_factorable(a, "A"))
        return TY_DEFAULT;
    int64_t driver = arg[3].integer;
    ty_value rcond =
        arg[2].real < 0 ? TY_VALUE(ldexp(1, -ty_traits_of(a->dtype)->digits)) : arg[2]; /* LAPACK's rule */
    ty_sides sides = ty_sides_or_vectors_for(a, arg[1].tensor, true);
    ty_value found = driver == GELS ? TY_VALUE(full_rank_solution(a, sides.b))
                                    : TY_PRIVATE_OP(shortest, a, sides.b, rcond);
    ty_tensor *x = ty_result(found, 0), *residuals = ty_no_result(a, ty_part_dtype(a->dtype));
    if (driver != GELSY && ty_size(a, -2) > ty_size(a, -1)) {
        residuals = TY_OP("sum", TY_OP("square", TY_OP("abs", TY_OP("sub", ty_times(a, x), sides.b))), -2);
        if (sides.unfolded.rank)
            residuals = ty_reshape(residuals, sides.unfolded.size, sides.unfolded.rank - 1);
    }
    return TY_RESULTS(ty_solution_for(sides, x), residuals,
                      driver == GELS ? ty_no_result(a, TY_INT64) : ty_result(found, 1),
                      driver >= GELSD ? ty_detach(ty_result(found, 2))
                                      : ty_no_result(a, ty_part_dtype(a->dtype)));
}

#define TOLERANCES "tensor A, *, operand atol=none, operand rtol=none, bool hermitian=false"

const ty_operator ty_least_squares_operators[] = {
    {"linalg.matrix_rank", TOLERANCES,
     "How many singular values exceed both `atol` and `rtol` times the largest. Without either, `rtol` is "
     "eps times the longer side.",
     .example = "ty.linalg.matrix_rank(ty.ones(3, 3))", .flags = TY_LINALG_FLAGS, .run = matrix_rank},
    {"linalg.matrix_rank", "tensor A, operand tol, bool hermitian=false", "The same, with `tol` for `atol`.",
     .flags = TY_LINALG_FLAGS, .run = matrix_rank_by_tol},
    {"linalg.pinv", TOLERANCES,
     "The Moore-Penrose pseudo-inverse, from the singular values that `matrix_rank` counts.",
     .example = "ty.linalg.pinv(ty.randn(4, 2))", .flags = TY_LINALG_FLAGS, .run = pinv,
     .backward = pinv_backward, .saves = "A result"},
    {"linalg.pinv", "tensor A, operand rcond, bool hermitian=false", "The same, with `rcond` for `rtol`.",
     .flags = TY_LINALG_FLAGS, .run = pinv_by_rcond},
    {"pinverse", "tensor A, real rcond=1e-15", "`linalg.pinv` with another default.",
     .example = "ty.randn(4, 2):pinverse()", .flags = TY_LINALG_FLAGS, .run = pinverse},
    {"linalg.lstsq", "tensor A, tensor B, real rcond=none, *, gelsy|gels|gelsd|gelss driver=gelsy",
     "The shortest X that brings A X closest to B, with `rcond` as `pinv`'s `rtol`. \"gels\" is faster, but "
     "needs A to have full rank. "
     "Results that a driver does not give are empty.",
     "tensor solution, tensor residuals, tensor rank, tensor singular_values",
     "ty.linalg.lstsq(ty.randn(4, 2), ty.randn(4))", TY_LINALG_FLAGS, .run_many = lstsq},
    {0},
};
