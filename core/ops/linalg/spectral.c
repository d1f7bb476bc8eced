/* Eigenvalues and singular values, and their vectors. */
#include "ops/linalg/matrices.h"

#define LONGEST_SHORTER_SIDE 20000 /* beyond it, LAPACK's count of its workspace overflows */

/* The libraries may never return from a NaN, so they get a zero in its place while the fault is on its way.
 */
static ty_tensor *finite_copy(ty_tensor *a)
{
    static ty_formula formula = {"finite", "x #place", "y",
                                 "y = where(check(not_finite, int(isfinite(x)), 0, place), x, 0)"};
    if (ty_shorter_side(a) > LONGEST_SHORTER_SIDE)
        return ty_refuse(TY_ERR_UNSUPPORTED,
                         "takes matrices of at most %d rows or columns, whichever are fewer, got %s",
                         LONGEST_SHORTER_SIDE, ty_describe(a).text);
    ty_tensor *x = ty_column_major_copy(a), *parts = ty_is_complex(x->dtype) ? ty_view_as_real(x) : x;
    ty_evaluate(&formula,
                &(ty_evaluation){TY_INPUTS(parts, ty_matrix_places(parts, parts->rank - x->rank + 2)),
                                 parts->dtype, .into = {parts}},
                NULL);
    return x;
}

static void iterate(ty_linalg_routine routine, unsigned options, ty_linalg_operands operands)
{
    ty_await_info(TY_FAULT_UNCONVERGED, ty_run_linalg(routine, options, operands));
}

static ty_tensor *new_real_values(const ty_tensor *a)
{
    return ty_empty_batch(a, ty_part_dtype(a->dtype), TY_BATCH_AND(a, ty_shorter_side(a)));
}

/* ---- What the gradients share ---- */

/* Element (i, j) of x over value j less value i, and 0 on the diagonal. */
static ty_tensor *over_gaps(ty_tensor *x, ty_tensor *values)
{
    static ty_formula formula = {"over_gaps", "x late early #row #column", "y",
                                 "y = where(row == column, 0, x) / where(row == column, 1, late - early)"};
    int64_t n = ty_size(values, -1);
    ty_evaluation evaluation = {TY_INPUTS(x, ty_as_row(values), ty_as_column(values),
                                          ty_positions_along(0, n, 0, 2), ty_positions_along(0, n, 1, 2)),
                                x->dtype};
    return ty_evaluate(&formula, &evaluation, NULL);
}

static ty_tensor *less_adjoint(ty_tensor *x)
{
    return TY_OP("sub", x, ty_adjoint(x));
}

/* A complex vector is as good times any phase. `inner` is the vectors' adjoint times their gradient. */
static void check_phase(ty_tensor *inner)
{
    if (!ty_is_complex(inner->dtype) || ty_numel(inner) == 0)
        return;
    inner = ty_detach(inner);
    ty_tensor *turn = TY_OP("amax", TY_OP("abs", TY_OP("imag", ty_diagonal(inner))), -1);
    ty_tensor *scale = TY_OP("add", TY_OP("amax", TY_OP("abs", inner), TY_INTS(-2, -1)), 1);
    ty_check_info(TY_FAULT_PHASE, TY_OP("gt", turn, TY_OP("mul", scale, 0.01)));
}

static ty_tensor *with_diagonal(ty_tensor *x, ty_tensor *diagonal, ty_dtype dtype)
{
    return ty_add_gradients(x, diagonal ? TY_OP("diag_embed", ty_cast(diagonal, dtype)) : NULL);
}

/* ---- Hermitian matrices ---- */

static ty_value hermitian_spectrum(const ty_value *arg, bool with_vectors)
{
    ty_tensor *a = arg[0].tensor;
    if (ty_require_square(a, "A"))
        return TY_DEFAULT;
    ty_tensor *x = finite_copy(TY_OP(arg[1].integer ? "triu" : "tril", a)), *values = new_real_values(a);
    iterate(TY_EIGH, (with_vectors ? TY_VECTORS : 0) | (arg[1].integer ? TY_UPPER : 0),
            (ty_linalg_operands){x, .values = values});
    return TY_RESULTS(values, x);
}

static ty_value eigh(const ty_value *arg)
{
    return hermitian_spectrum(arg, true);
}

static void eigh_backward(const ty_backward *step)
{
    ty_tensor *v = step->result[1], *adjoint = ty_adjoint(v);
    if (!step->grad[1]) {
        step->d[0] = ty_times(TY_OP("mul", v, ty_as_row(step->grad[0])), adjoint);
        return;
    }
    ty_tensor *inner = ty_times(adjoint, step->grad[1]);
    check_phase(inner);
    inner = over_gaps(TY_OP("mul", less_adjoint(inner), 0.5), step->result[0]);
    step->d[0] = ty_times(ty_times(v, with_diagonal(inner, step->grad[0], v->dtype)), adjoint);
}

static ty_tensor *eigvalsh(const ty_value *arg)
{
    return ty_result(ty_needs_grad(arg[0].tensor) ? TY_OP_MANY("linalg.eigh", arg[0], arg[1])
                                                  : hermitian_spectrum(arg, false),
                     0);
}

/* ---- Any square matrix ---- */

static ty_tensor *unpacked_pairs(ty_tensor *packed, ty_tensor *imaginary)
{
    static ty_formula formula = {
        "eig", "x before after sign", "y yi",
        "y = where(sign < 0, before, x); yi = where(sign > 0, after, where(sign < 0, -x, 0))"};
    return ty_evaluate_parts(
        &formula,
        TY_VALUES(packed, TY_OP("roll", packed, 1, -1), TY_OP("roll", packed, -1, -1), ty_as_row(imaginary)),
        4, packed->dtype);
}

static ty_value spectrum(ty_tensor *a, bool with_vectors)
{
    if (ty_require_square(a, "A"))
        return TY_DEFAULT;
    int64_t n = ty_size(a, -1);
    bool is_real = !ty_is_complex(a->dtype);
    ty_tensor *x = finite_copy(a), *vectors = with_vectors ? ty_empty_column_major(a, n, n) : NULL;
    ty_tensor *values = ty_empty_batch(a, a->dtype, is_real ? TY_BATCH_AND(a, 2, n) : TY_BATCH_AND(a, n));
    iterate(TY_EIG, with_vectors ? TY_VECTORS : 0,
            (ty_linalg_operands){x, .values = values, .right = vectors});
    if (is_real) {
        ty_tensor *imaginary = TY_OP("select", values, -2, 1);
        values = ty_complex_of(TY_OP("select", values, -2, 0), imaginary);
        vectors = vectors ? unpacked_pairs(vectors, imaginary) : NULL;
    }
    return vectors ? TY_RESULTS(values, vectors) : TY_VALUE(values);
}

static ty_value eig(const ty_value *arg)
{
    return spectrum(arg[0].tensor, true);
}

static void eig_backward(const ty_backward *step)
{
    ty_tensor *v = step->result[1], *adjoint = ty_adjoint(v), *inner = NULL;
    if (step->grad[1]) {
        inner = ty_times(adjoint, step->grad[1]);
        check_phase(inner);
        /* The vectors keep a length of 1. */
        inner = TY_OP("sub", inner,
                      TY_OP("mul", ty_times(adjoint, v), ty_as_row(TY_OP("real", ty_diagonal(inner)))));
        inner = over_gaps(inner, ty_conj(step->result[0]));
    }
    step->d[0] =
        TY_OP("linalg.solve_ex", adjoint, ty_times(with_diagonal(inner, step->grad[0], v->dtype), adjoint));
}

static ty_tensor *eigvals(const ty_value *arg)
{
    return ty_result(
        ty_needs_grad(arg[0].tensor) ? TY_OP_MANY("linalg.eig", arg[0]) : spectrum(arg[0].tensor, false), 0);
}

/* ---- Singular values ---- */

static ty_value svd(const ty_value *arg)
{
    ty_tensor *a = arg[0].tensor;
    if (ty_require_factorable(a, "A"))
        return TY_DEFAULT;
    int64_t m = ty_size(a, -2), n = ty_size(a, -1), k = TY_MIN(m, n);
    bool full = arg[1].integer, is_square = full || TY_MAX(m, n) <= TY_SMALL_MATRIX;
    if (full && (double)TY_MAX(m, n) * (double)TY_MAX(m, n) > INT32_MAX)
        return TY_VALUE(
            ty_refuse(TY_ERR_UNSUPPORTED,
                      "the square factors of %s would have 2^31 elements or more; give full_matrices = false",
                      ty_describe(a).text));
    ty_tensor *x = finite_copy(a), *values = new_real_values(a);
    ty_tensor *u = ty_empty_column_major(a, m, is_square ? m : k),
              *v = ty_empty_column_major(a, n, is_square ? n : k);
    iterate(TY_SVD, TY_VECTORS, (ty_linalg_operands){x, .values = values, .left = u, .right = v});
    if (k == 0) {
        ty_assign(u, TY_VALUE(ty_identity(a, m, ty_size(u, -1))));
        ty_assign(v, TY_VALUE(ty_identity(a, n, ty_size(v, -1))));
    }
    if (!full && is_square)
        u = ty_column_major_copy(ty_first_columns(u, k)), v = ty_column_major_copy(ty_first_columns(v, k));
    return TY_RESULTS(u, values, ty_adjoint(v));
}

/* The part of a gradient that moves the vectors out of the space that they span. */
static ty_tensor *outward(ty_tensor *vectors, ty_tensor *g, ty_tensor *inner, ty_tensor *values)
{
    return TY_OP("div", TY_OP("sub", g, ty_times(vectors, inner)), ty_as_row(values));
}

/* As in PyTorch, the further columns of square factors, which are arbitrary, pass on no gradient. */
static void svd_backward(const ty_backward *step)
{
    ty_tensor *s = step->result[1];
    int64_t k = ty_size(s, -1);
    ty_tensor *u = ty_first_columns(step->result[0], k), *vh = ty_first_rows(step->result[2], k);
    if (!step->grad[0] && !step->grad[2]) {
        step->d[0] = ty_times(TY_OP("mul", u, ty_as_row(step->grad[1])), vh);
        return;
    }
    ty_tensor *g_u = step->grad[0] ? ty_first_columns(step->grad[0], k) : NULL;
    ty_tensor *g_v = step->grad[2] ? ty_adjoint(ty_first_rows(step->grad[2], k)) : NULL;
    ty_tensor *by_u = g_u ? ty_times(ty_adjoint(u), g_u) : NULL, *by_v = g_v ? ty_times(vh, g_v) : NULL;
    check_phase(ty_add_gradients(by_u, by_v));
    /* The gaps between the squares, as two factors that cannot overflow. */
    ty_tensor *sums = TY_OP("add", ty_as_row(s), ty_as_column(s));
    sums = TY_OP("masked_fill", sums, TY_OP("eq", sums, 0), 1);
    ty_tensor *inner =
        ty_add_gradients(g_u ? TY_OP("mul", less_adjoint(by_u), TY_OP("div", ty_as_row(s), sums)) : NULL,
                         g_v ? TY_OP("mul", less_adjoint(by_v), TY_OP("div", ty_as_column(s), sums)) : NULL);
    ty_tensor *diagonal = step->grad[1];
    if (g_u && g_v && ty_is_complex(u->dtype))
        diagonal = ty_add_gradients(diagonal,
                                    ty_complex_of(NULL, TY_OP("div", TY_OP("imag", ty_diagonal(by_u)), s)));
    ty_tensor *left = ty_times(u, with_diagonal(over_gaps(inner, s), diagonal, u->dtype));
    if (g_u && ty_size(u, -2) > k)
        left = TY_OP("add", left, outward(u, g_u, by_u, s));
    step->d[0] = ty_times(left, vh);
    if (g_v && ty_size(vh, -1) > k)
        step->d[0] = TY_OP("add", step->d[0], ty_times(u, ty_adjoint(outward(ty_adjoint(vh), g_v, by_v, s))));
}

static ty_tensor *svdvals(const ty_value *arg)
{
    ty_tensor *a = arg[0].tensor;
    if (ty_needs_grad(a) || ty_require_factorable(a, "A"))
        return ty_result(TY_OP_MANY("linalg.svd", a, false), 1);
    ty_tensor *x = finite_copy(a), *values = new_real_values(a);
    iterate(TY_SVD, 0, (ty_linalg_operands){x, .values = values});
    return values;
}

/* ---- The largest few, by Halko, Martinsson and Tropp's random projection ---- */

static ty_value svd_lowrank(const ty_value *arg)
{
    enum { A, Q, NITER, M };
    ty_tensor *a = arg[M].tensor ? TY_OP("sub", arg[A], arg[M]) : arg[A].tensor;
    if (ty_require_factorable(a, "A"))
        return TY_DEFAULT;
    if (arg[Q].integer < 0 || arg[NITER].integer < 0 || arg[NITER].integer > 1000)
        return TY_VALUE(
            ty_refuse(TY_ERR_ARGUMENT, "q must not be negative, and niter must be from 0 to 1000"));
    bool is_wide = ty_size(a, -2) < ty_size(a, -1);
    a = is_wide ? ty_adjoint(a) : a;
    ty_tensor *adjoint = ty_adjoint(a);
    ty_tensor *basis =
        TY_OP("randn", TY_INTS(ty_size(a, -1), TY_MIN(arg[Q].integer, ty_size(a, -1))), a->dtype, a->device);
    for (int turn = 0, mark = ty_pool_mark(); turn <= 2 * arg[NITER].integer; turn++)
        basis = ty_pool_keep(mark, TY_OP("linalg.qr", ty_times(turn % 2 ? adjoint : a, basis)));
    ty_value small = TY_OP_MANY("linalg.svd", ty_times(ty_adjoint(basis), a), false);
    ty_tensor *u = ty_times(basis, ty_result(small, 0)), *v = ty_adjoint(ty_result(small, 2));
    return TY_RESULTS(is_wide ? v : u, ty_result(small, 1), is_wide ? u : v);
}

static ty_value pca_lowrank(const ty_value *arg)
{
    enum { A, Q, CENTER, NITER };
    if (ty_require_factorable(arg[A].tensor, "A"))
        return TY_DEFAULT;
    return TY_OP_MANY("svd_lowrank", arg[A], arg[Q], arg[NITER],
                      arg[CENTER].integer ? TY_OP("mean", arg[A], -2, true) : NULL);
}

#define SYMMETRIC "ty.tensor({ { 2, 1 }, { 1, 2 } })"
#define ROTATION "ty.tensor({ { 0, -1 }, { 1, 0 } })"

const ty_operator ty_spectral_operators[] = {
    {"linalg.eigh", "tensor A, L|U UPLO=L",
     "The eigenvalues of a symmetric or Hermitian matrix, rising, and its eigenvectors as columns. It reads "
     "the triangle `UPLO`.",
     "tensor eigenvalues, tensor eigenvectors", "ty.linalg.eigh(" SYMMETRIC ")", TY_LINALG_FLAGS,
     .run_many = eigh, .backward = eigh_backward, .saves = "result result2"},
    {"linalg.eigvalsh", "tensor A, L|U UPLO=L", "The eigenvalues of `eigh` alone.",
     .example = "ty.linalg.eigvalsh(" SYMMETRIC ")", .flags = TY_LINALG_FLAGS, .run = eigvalsh},
    {"linalg.eig", "tensor A",
     "The complex eigenvalues of any square matrix, in no order, and its eigenvectors as columns of length "
     "1.",
     "tensor eigenvalues, tensor eigenvectors", "ty.linalg.eig(" ROTATION ")", TY_LINALG_FLAGS,
     .run_many = eig, .backward = eig_backward, .saves = "result result2"},
    {"linalg.eigvals", "tensor A", "The eigenvalues of `eig` alone.",
     .example = "ty.linalg.eigvals(" ROTATION ")", .flags = TY_LINALG_FLAGS, .run = eigvals},
    {"linalg.svd", "tensor A, bool full_matrices=true",
     "The singular value decomposition U diag(S) Vh, with S falling. U and Vh are square if `full_matrices`.",
     "tensor U, tensor S, tensor Vh", "ty.linalg.svd(ty.randn(4, 2), false)", TY_LINALG_FLAGS,
     .run_many = svd, .backward = svd_backward, .saves = "result result2 result3"},
    {"linalg.svdvals", "tensor A", "The singular values, falling.",
     .example = "ty.linalg.svdvals(ty.randn(4, 2))", .flags = TY_LINALG_FLAGS, .run = svdvals},
    {"svd_lowrank", "tensor A, int q=6, int niter=2, tensor M=none",
     "About the `q` largest singular values of A - M and their vectors, from a random projection that is "
     "refined `niter` times.",
     "tensor U, tensor S, tensor V", "ty.svd_lowrank(ty.randn(50, 20), 3)", TY_LINALG_FLAGS | TY_NO_METHOD,
     .run_many = svd_lowrank},
    {"pca_lowrank", "tensor A, int q=6, bool center=true, int niter=2",
     "`svd_lowrank` of the rows of A less their mean: the columns of V are the principal directions.",
     "tensor U, tensor S, tensor V", "ty.pca_lowrank(ty.randn(50, 20), 3)", TY_LINALG_FLAGS | TY_NO_METHOD,
     .run_many = pca_lowrank},
    {0},
};
