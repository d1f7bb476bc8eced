/* QR factors, and products of Householder reflections. */
#include "backend/host.h"
#include "ops/linalg/matrices.h"

/* ---- Reflections ---- */

static ty_value geqrf(const ty_value *arg)
{
    ty_tensor *a = arg[0].tensor;
    if (ty_require_factorable(a, "A"))
        return TY_DEFAULT;
    ty_tensor *x = ty_column_major_copy(a),
              *tau = ty_empty_batch(a, a->dtype, TY_BATCH_AND(a, ty_shorter_side(a)));
    ty_run_linalg(TY_QR, 0, (ty_linalg_operands){x, .values = tau});
    return TY_RESULTS(x, tau);
}

/* Their product is I - V inverse(I + the part above the diagonal of diag(tau) V^H V) diag(tau) V^H. So it
 * takes only matmuls and one triangular solve, for a whole batch and with gradients. */
typedef struct {
    ty_tensor *vectors, *tau, *triangle;
} reflections;

static reflections reflections_of(ty_tensor *packed, ty_tensor *tau)
{
    int64_t k = ty_size(tau, -1);
    ty_tensor *v = TY_OP("add", TY_OP("tril", ty_first_columns(packed, k), -1),
                         ty_identity(packed, ty_size(packed, -2), k));
    tau = ty_as_column(tau);
    return (reflections){v, tau, TY_OP("mul", ty_times(ty_adjoint(v), v), tau)};
}

/* Their product, or its adjoint, times c. `projected` is V^H c. */
static ty_tensor *reflect(reflections r, ty_tensor *c, ty_tensor *projected, bool adjoint)
{
    ty_tensor *weights =
        adjoint
            ? TY_OP("mul", ty_triangular_solve(ty_adjoint(r.triangle), projected, TY_UNIT_DIAGONAL),
                    ty_conj(r.tau))
            : ty_triangular_solve(r.triangle, TY_OP("mul", projected, r.tau), TY_UPPER | TY_UNIT_DIAGONAL);
    return TY_OP("sub", c, ty_times(r.vectors, weights));
}

static ty_tensor *first_columns_of_q(ty_tensor *packed, ty_tensor *tau, int64_t count)
{
    reflections r = reflections_of(packed, tau);
    return reflect(r, ty_identity(packed, ty_size(packed, -2), count),
                   ty_adjoint(ty_first_rows(r.vectors, count)), false);
}

static ty_status require_reflections(const ty_tensor *packed, const ty_tensor *tau)
{
    TY_TRY(ty_require_factorable(packed, "A"));
    TY_TRY(ty_require_same_dtype(tau, "tau", packed, "A"));
    bool fits = tau->rank == packed->rank - 1 && ty_size(tau, -1) <= ty_shorter_side(packed);
    for (int d = 0; fits && d < tau->rank - 1; d++)
        fits = tau->size[d] == packed->size[d];
    if (!fits)
        return ty_fail(TY_ERR_SHAPE, "tau must have at most %lld numbers for each matrix of %s, got %s",
                       (long long)ty_shorter_side(packed), ty_describe(packed).text, ty_describe(tau).text);
    return TY_OK;
}

static ty_tensor *householder_product(const ty_value *arg)
{
    ty_tensor *packed = arg[0].tensor;
    if (require_reflections(packed, arg[1].tensor))
        return ty_placeholder();
    if (ty_size(packed, -1) > ty_size(packed, -2))
        return ty_refuse(TY_ERR_SHAPE, "A must not have more columns than rows, got %s",
                         ty_describe(packed).text);
    return first_columns_of_q(packed, arg[1].tensor, ty_size(packed, -1));
}

static ty_tensor *ormqr(const ty_value *arg)
{
    enum { A, TAU, OTHER, LEFT, TRANSPOSE };
    ty_tensor *packed = arg[A].tensor, *c = arg[OTHER].tensor;
    bool left = arg[LEFT].integer;
    if (require_reflections(packed, arg[TAU].tensor) || ty_require_matrices(c, "other") ||
        ty_require_same_dtype(c, "other", packed, "A"))
        return ty_placeholder();
    if (ty_size(c, left ? -2 : -1) != ty_size(packed, -2))
        return ty_refuse(TY_ERR_SHAPE, "other must have as many %s as %s has rows, got %s",
                         left ? "rows" : "columns", ty_describe(packed).text, ty_describe(c).text);
    reflections r = reflections_of(packed, arg[TAU].tensor);
    c = left ? c : ty_adjoint(c);
    c = reflect(r, c, ty_times(ty_adjoint(r.vectors), c), arg[TRANSPOSE].integer == left);
    return left ? c : ty_adjoint(c);
}

/* ---- The factors ---- */

enum { REDUCED, COMPLETE, ONLY_R };

/* For little work LAPACK forms Q sooner than the matmuls can be called. */
static ty_value small_qr(ty_tensor *a, int64_t count)
{
    ty_tensor *x = ty_column_major_copy(a), *q = ty_empty_column_major(a, ty_size(a, -2), count),
              *tau = ty_empty_batch(a, a->dtype, TY_BATCH_AND(a, ty_shorter_side(a)));
    ty_run_linalg(TY_QR, TY_VECTORS, (ty_linalg_operands){x, .values = tau, .left = q});
    return TY_RESULTS(q, TY_OP("triu", count == ty_size(a, -2) ? x : ty_first_rows(x, count)));
}

static ty_value qr(const ty_value *arg)
{
    ty_tensor *a = arg[0].tensor;
    if (ty_require_factorable(a, "A"))
        return TY_DEFAULT;
    int64_t count = arg[1].integer == COMPLETE ? ty_size(a, -2) : ty_shorter_side(a);
    if (arg[1].integer != ONLY_R && ty_numel(a) > 0 && ty_numel(a) <= 512 && count <= 32 &&
        ty_is_eager_on_host(a))
        return small_qr(a, count);
    ty_value packed = geqrf(arg);
    ty_tensor *q = arg[1].integer == ONLY_R
                       ? ty_no_result(a, a->dtype)
                       : first_columns_of_q(ty_result(packed, 0), ty_result(packed, 1), count);
    return TY_RESULTS(q, TY_OP("triu", ty_first_rows(ty_result(packed, 0), count)));
}

static void qr_backward(const ty_backward *step)
{
    ty_tensor *a = step->arg[0].tensor, *q = step->result[0], *r = step->result[1];
    int64_t m = ty_size(a, -2), n = ty_size(a, -1);
    if (step->arg[1].integer == ONLY_R || ty_size(q, -1) > n) {
        ty_note_failure(TY_ERR_GRADIENT, "the gradient of qr needs the mode \"reduced\"");
        return;
    }
    ty_tensor *g_q = step->grad[0], *g_r = step->grad[1],
              *square = ty_adjoint(ty_first_columns(r, TY_MIN(m, n)));
    ty_tensor *inner = ty_add_gradients(g_r ? ty_times(r, ty_adjoint(g_r)) : NULL,
                                        g_q ? TY_OP("neg", ty_times(ty_adjoint(g_q), q)) : NULL);
    if (m >= n) {
        step->d[0] =
            ty_triangular_solve_right(square, ty_add_gradients(g_q, ty_times(q, ty_mirror_lower(inner))), 0);
        return;
    }
    ty_tensor *d = ty_times(q, TY_OP("sub", ty_mirror_lower(inner), ty_adjoint(inner)));
    d = TY_OP("pad", ty_triangular_solve_right(square, d, 0), TY_INTS(0, n - m));
    step->d[0] = ty_add_gradients(d, g_r ? ty_times(q, g_r) : NULL);
}

#define PACKED "local packed, tau = ty.randn(4, 2):geqrf(); "

const ty_operator ty_qr_operators[] = {
    {"linalg.qr", "tensor A, reduced|complete|r mode=reduced",
     "Orthonormal columns and an upper triangle whose product is A. Q is square if \"complete\", and empty "
     "for \"r\".",
     "tensor Q, tensor R", "ty.linalg.qr(ty.randn(4, 2))", TY_LINALG_FLAGS, .run_many = qr,
     .backward = qr_backward, .saves = "result result2"},
    {"geqrf", "tensor A",
     "R, with the Householder vectors of Q below it, and their factors. It has no gradient.",
     "tensor packed, tensor tau", "ty.randn(4, 2):geqrf()", TY_LINALG_FLAGS, .run_many = geqrf,
     .backward = ty_refuse_gradient},
    {"linalg.householder_product", "tensor A, tensor tau",
     "The first columns of the product of the reflections that `geqrf` gives.",
     .example = "ty.linalg.householder_product(ty.randn(4, 2):geqrf())", .flags = TY_LINALG_FLAGS,
     .run = householder_product},
    {"orgqr", "tensor A, tensor tau", "Another name for `linalg.householder_product`.",
     .example = "ty.orgqr(ty.randn(4, 2):geqrf())", .flags = TY_LINALG_FLAGS, .run = householder_product},
    {"ormqr", "tensor A, tensor tau, tensor other, bool left=true, bool transpose=false",
     "The square Q that `geqrf` gives, or its adjoint if `transpose`, times `other`; from the right if not "
     "`left`.",
     .example = PACKED "packed:ormqr(tau, ty.randn(4, 3))", .flags = TY_LINALG_FLAGS, .run = ormqr},
    {0},
};
