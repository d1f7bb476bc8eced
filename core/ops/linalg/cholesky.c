/* Triangular systems, and Cholesky's factor of a positive definite matrix. */
#include "ops/linalg/matrices.h"
#include "ops/math/matmul.h"

/* ---- Triangular systems ---- */

static ty_tensor *substitute(const ty_value *arg)
{
    ty_tensor *b = ty_with_common_batch(arg[1].tensor, 2, arg[0].tensor, 2);
    if (ty_failure())
        return ty_placeholder();
    ty_tensor *x = ty_is_column_major(b) ? ty_column_major_copy(b) : ty_copy(b, b->device, b->dtype, NULL);
    ty_run_linalg(TY_TRIANGULAR_SOLVE, (unsigned)arg[2].integer,
                  (ty_linalg_operands){x, .factor = ty_with_common_batch(arg[0].tensor, 2, b, 2)});
    return x;
}

static void substitute_backward(const ty_backward *step)
{
    unsigned options = (unsigned)step->arg[2].integer;
    int skipped = (options & TY_UNIT_DIAGONAL) != 0;
    step->d[1] = ty_triangular_solve(ty_adjoint(step->arg[0].tensor), step->grad[0], options ^ TY_UPPER);
    if (!step->needs[0])
        return;
    ty_tensor *whole = ty_times(TY_OP("neg", step->d[1]), ty_adjoint(step->result[0]));
    step->d[0] = options & TY_UPPER ? TY_OP("triu", whole, skipped) : TY_OP("tril", whole, -skipped);
}

ty_tensor *ty_triangular_solve(ty_tensor *factor, ty_tensor *b, unsigned options)
{
    static ty_private_operator row = {{"solve_triangular", "tensor A, tensor B, int options",
                                       .flags = TY_INTERNAL | TY_LINALG_FLAGS, .run = substitute,
                                       .backward = substitute_backward, .saves = "A result"}};
    return ty_result(TY_PRIVATE_OP(row, factor, b, options), 0);
}

ty_tensor *ty_triangular_solve_right(ty_tensor *factor, ty_tensor *b, unsigned options)
{
    return ty_transpose(
        ty_triangular_solve(ty_transpose(factor, -2, -1), ty_transpose(b, -2, -1), options ^ TY_UPPER), -2,
        -1);
}

static ty_tensor *solve_triangular(const ty_value *arg)
{
    enum { A, B, UPPER, LEFT, UNITRIANGULAR };
    ty_tensor *a = arg[A].tensor;
    if (ty_require_square(a, "A"))
        return ty_placeholder();
    ty_sides sides = ty_sides_for(a, arg[B].tensor, arg[LEFT].integer);
    if (!arg[UNITRIANGULAR].integer)
        ty_check_info(TY_FAULT_SINGULAR, ty_first_zero_pivot(a));
    unsigned options = (arg[UPPER].integer == sides.left ? TY_UPPER : 0) |
                       (arg[UNITRIANGULAR].integer ? TY_UNIT_DIAGONAL : 0);
    return ty_solution_for(sides, ty_triangular_solve(sides.left ? a : ty_adjoint(a), sides.b, options));
}

/* ---- The factor ---- */

/* The libraries let a NaN pass. */
static ty_tensor *first_failure(ty_tensor *factor, ty_tensor *info)
{
    static ty_formula formula = {"cholesky", "x #info #place #beyond", "y'",
                                 "first = amin(where(int(isnan(x)), place, beyond));"
                                 "y = where(info > 0, info, where(first >= beyond, 0, first))"};
    ty_tensor *x = TY_OP("real", ty_diagonal(factor));
    ty_dims last = 1U << TY_MAX(x->rank - 1, 0);
    ty_evaluation evaluation = {
        TY_INPUTS(x, ty_as_column(info), ty_positions_along(1, ty_size(x, -1), 0, 1), INT32_MAX),
        x->dtype,
        last,
        {TY_INT32}};
    return ty_drop_dims(ty_evaluate(&formula, &evaluation, NULL), last);
}

static ty_value cholesky_ex(const ty_value *arg)
{
    bool upper = arg[1].integer;
    if (ty_require_square(arg[0].tensor, "A"))
        return TY_DEFAULT;
    ty_tensor *x = ty_column_major_copy(upper ? ty_adjoint(arg[0].tensor) : arg[0].tensor);
    ty_tensor *info = first_failure(x, ty_run_linalg(TY_CHOLESKY, 0, (ty_linalg_operands){x}));
    x = TY_OP("tril", x);
    if (arg[2].integer)
        ty_await_info(TY_FAULT_INDEFINITE, info);
    return TY_RESULTS(upper ? ty_adjoint(x) : x, info);
}

/* The gradient is Hermitian, as the matrix is taken to be. */
static void cholesky_backward(const ty_backward *step)
{
    bool upper = step->arg[1].integer;
    ty_tensor *lower = upper ? ty_adjoint(step->result[0]) : step->result[0], *adjoint = ty_adjoint(lower);
    ty_tensor *inner = ty_mirror_lower(ty_times(adjoint, upper ? ty_adjoint(step->grad[0]) : step->grad[0]));
    step->d[0] =
        ty_triangular_solve_right(lower, ty_triangular_solve(adjoint, TY_OP("mul", inner, 0.5), TY_UPPER), 0);
}

static ty_tensor *cholesky(const ty_value *arg)
{
    return TY_OP("linalg.cholesky_ex", arg[0], arg[1], true);
}

/* ---- Solving with it ---- */

static ty_tensor *solve_with_lower(ty_tensor *lower, ty_tensor *b);

static ty_tensor *substitute_twice(const ty_value *arg)
{
    ty_tensor *lower = arg[0].tensor;
    return ty_triangular_solve(ty_adjoint(lower), ty_triangular_solve(lower, arg[1].tensor, 0), TY_UPPER);
}

/* As in PyTorch, the factor's gradient is that of a full matrix in L L^H. Few sides need no product of two
 * squares. */
static void substitute_twice_backward(const ty_backward *step)
{
    ty_tensor *x = step->result[0], *h = step->d[1] = solve_with_lower(step->arg[0].tensor, step->grad[0]);
    if (!step->needs[0])
        return;
    ty_tensor *lower = TY_OP("tril", step->arg[0].tensor), *negative = TY_OP("neg", h);
    if (2 * ty_size(x, -1) < ty_size(x, -2)) {
        ty_tensor *both = TY_OP("cat", ty_tensors_value((ty_tensor *[]){x, negative}, 2), -1);
        ty_tensor *swapped = TY_OP("cat", ty_tensors_value((ty_tensor *[]){negative, x}, 2), -1);
        step->d[0] = ty_times(both, ty_times(ty_adjoint(swapped), lower));
    } else {
        ty_tensor *half = ty_times(negative, ty_adjoint(x));
        step->d[0] = ty_times(TY_OP("add", half, ty_adjoint(half)), lower);
    }
}

static ty_tensor *solve_with_lower(ty_tensor *lower, ty_tensor *b)
{
    static ty_private_operator row = {{"cholesky_solve", "tensor L, tensor B",
                                       .flags = TY_INTERNAL | TY_LINALG_FLAGS, .run = substitute_twice,
                                       .backward = substitute_twice_backward, .saves = "L result"}};
    return ty_result(TY_PRIVATE_OP(row, lower, b), 0);
}

static ty_tensor *cholesky_solve(const ty_value *arg)
{
    ty_tensor *factor = arg[1].tensor;
    if (ty_require_square(factor, "L"))
        return ty_placeholder();
    ty_sides sides = ty_sides_for(factor, arg[0].tensor, true);
    ty_check_info(TY_FAULT_SINGULAR, ty_first_zero_pivot(factor));
    return ty_solution_for(sides, solve_with_lower(arg[2].integer ? ty_adjoint(factor) : factor, sides.b));
}

static ty_tensor *cholesky_inverse(const ty_value *arg)
{
    ty_tensor *factor = arg[0].tensor;
    if (ty_require_square(factor, "L"))
        return ty_placeholder();
    ty_tensor *y = TY_OP("cholesky_solve", ty_identity(factor, ty_size(factor, -1), ty_size(factor, -1)),
                         factor, arg[1]);
    return TY_OP("mul", TY_OP("add", y, ty_adjoint(y)),
                 0.5); /* or rounding would leave it not quite Hermitian */
}

#define DEFINITE "ty.tensor({ { 4, 2 }, { 2, 3 } })"

const ty_operator ty_cholesky_operators[] = {
    {"linalg.solve_triangular", "tensor A, tensor B, *, bool upper, bool left=true, bool unitriangular=false",
     "The X of A X = B, or of X A = B if not `left`, reading only one triangle of A. `unitriangular` takes "
     "its diagonal as ones.",
     .example = "ty.linalg.solve_triangular(ty.ones(3, 3):triu(), ty.randn(3, 2), { upper = true })",
     .flags = TY_LINALG_FLAGS, .run = solve_triangular},
    {"linalg.cholesky", "tensor A, *, bool upper=false",
     "The lower triangular L with L L^H = A, or its adjoint if `upper`. It reads that triangle of A, which "
     "must be positive definite.",
     .example = "ty.linalg.cholesky(" DEFINITE ")", .flags = TY_LINALG_FLAGS, .run = cholesky},
    {"linalg.cholesky_ex", "tensor A, *, bool upper=false, bool check_errors=false",
     "`cholesky` without the error: `info` is 0, or the row at which a matrix proved not to be positive "
     "definite.",
     "tensor L, tensor info", "ty.linalg.cholesky_ex(-ty.eye(2))", TY_LINALG_FLAGS, .run_many = cholesky_ex,
     .backward = cholesky_backward, .saves = "result"},
    {"cholesky_solve", "tensor B, tensor L, bool upper=false",
     "The X of A X = B, given the Cholesky factor of A.",
     .example = "ty.ones(2, 1):cholesky_solve(ty.linalg.cholesky(" DEFINITE "))", .flags = TY_LINALG_FLAGS,
     .run = cholesky_solve},
    {"cholesky_inverse", "tensor L, bool upper=false",
     "The inverse of the matrix that has this Cholesky factor.",
     .example = "ty.linalg.cholesky(" DEFINITE "):cholesky_inverse()", .flags = TY_LINALG_FLAGS,
     .run = cholesky_inverse},
    {0},
};
