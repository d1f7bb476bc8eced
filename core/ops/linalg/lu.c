/* Gaussian elimination: LU and LDL factors, and the solutions and inverses that come from them. */
#include "ops/linalg/matrices.h"

/* ---- Pivots ---- */

/* For each of `count` places, the row that the swaps bring there, or with TY_UNDO the one that they take from
 * it. */
static ty_tensor *permutation_of(ty_tensor *pivots, int64_t count, unsigned options)
{
    ty_tensor *rows =
        ty_empty_batch(pivots, TY_INT64, ty_resized(pivots, TY_MAX(pivots->rank - 1, 0), count));
    ty_run_linalg(TY_PERMUTATION, options | (ty_origin() ? TY_FROM_ONE : 0),
                  (ty_linalg_operands){rows, .integers = pivots});
    return rows;
}

static ty_tensor *swap_rows(ty_tensor *b, ty_tensor *pivots, unsigned options)
{
    b = ty_with_common_batch(b, 2, pivots, 1);
    return TY_OP("gather", b, -2,
                 ty_expanded(ty_as_column(permutation_of(pivots, ty_size(b, -2), options)), ty_shape_of(b)));
}

static ty_status require_pivots_of(const ty_tensor *factors, const ty_tensor *pivots)
{
    TY_TRY(ty_require_integer(pivots, "pivots"));
    ty_shape shape = TY_BATCH_AND(factors, ty_shorter_side(factors));
    bool fits = pivots->rank == shape.rank;
    for (int d = 0; fits && d < shape.rank; d++)
        fits = pivots->size[d] == shape.size[d];
    if (!fits)
        return ty_fail(TY_ERR_SHAPE, "the pivots of %s must have the shape %s, got %s",
                       ty_describe(factors).text, ty_format_shape(shape.size, shape.rank).text,
                       ty_describe(pivots).text);
    return TY_OK;
}

static ty_lu given_lu(ty_tensor *factors, ty_tensor *pivots)
{
    static ty_formula formula = {
        "pivots", "#pivot #rows #place", "y",
        "y = where(check(pivot, pivot >= 1 && pivot <= rows, pivot, place), pivot, 1)"};
    require_pivots_of(factors, pivots);
    ty_evaluation evaluation = {TY_INPUTS(pivots, ty_size(factors, -2), ty_matrix_places(pivots, 1)),
                                TY_INT32};
    return (ty_lu){factors, ty_evaluate(&formula, &evaluation, NULL)};
}

/* ---- LU factors ---- */

ty_lu ty_lu_of(ty_tensor *a, bool pivots)
{
    ty_lu lu = {ty_column_major_copy(a), ty_empty_batch(a, TY_INT32, TY_BATCH_AND(a, ty_shorter_side(a)))};
    if (!pivots)
        ty_assign(lu.pivots, TY_VALUE(TY_OP("arange", 1, ty_shorter_side(a) + 1, 1, TY_INT32, a->device)));
    ty_run_linalg(TY_LU, 0, (ty_linalg_operands){lu.factors, .values = pivots ? lu.pivots : NULL});
    return lu;
}

static ty_tensor *lower_of(ty_tensor *factors)
{
    int64_t k = ty_shorter_side(factors);
    return TY_OP("add", TY_OP("tril", ty_first_columns(factors, k), -1),
                 ty_identity(factors, ty_size(factors, -2), k));
}

static ty_tensor *upper_of(ty_tensor *factors)
{
    return TY_OP("triu", ty_first_rows(factors, ty_shorter_side(factors)));
}

static ty_value lu_factor_ex(const ty_value *arg)
{
    if (ty_require_factorable(arg[0].tensor, "A"))
        return TY_DEFAULT;
    ty_lu lu = ty_lu_of(arg[0].tensor, arg[1].integer);
    ty_tensor *info = ty_first_zero_pivot(lu.factors);
    if (arg[2].integer)
        ty_await_info(TY_FAULT_SINGULAR, info);
    return TY_RESULTS(lu.factors, lu.pivots, info);
}

static void lu_factor_backward(const ty_backward *step)
{
    ty_tensor *factors = step->result[0], *d = NULL;
    int64_t m = ty_size(factors, -2), n = ty_size(factors, -1), k = TY_MIN(m, n);
    ty_tensor *g_lower = TY_OP("tril", ty_first_columns(step->grad[0], k), -1),
              *g_upper = upper_of(step->grad[0]);
    ty_tensor *inner = TY_OP("sub", ty_times(ty_adjoint(lower_of(factors)), g_lower),
                             ty_times(g_upper, ty_adjoint(upper_of(factors))));
    ty_tensor *square =
        ty_adjoint(ty_first_rows(ty_first_columns(factors, k), k)); /* the adjoints of both factors */
    if (m <= n) {
        d = ty_triangular_solve_right(square, TY_OP("tril", inner, -1), 0);
        d = ty_triangular_solve(square, TY_OP("add", g_upper, TY_OP("pad", d, TY_INTS(0, n - k))),
                                TY_UPPER | TY_UNIT_DIAGONAL);
    } else {
        d = ty_triangular_solve(square, TY_OP("triu", inner), TY_UPPER | TY_UNIT_DIAGONAL);
        d = ty_triangular_solve_right(square, TY_OP("sub", g_lower, TY_OP("pad", d, TY_INTS(0, 0, 0, m - k))),
                                      0);
    }
    step->d[0] = swap_rows(d, step->result[1], TY_UNDO);
}

static ty_value lu_factor(const ty_value *arg)
{
    ty_value lu = TY_OP_MANY("linalg.lu_factor_ex", arg[0], arg[1], true);
    return TY_RESULTS(ty_result(lu, 0), ty_result(lu, 1));
}

static ty_value lu_unpack(const ty_value *arg)
{
    static ty_formula formula = {"lu_unpack", "#row #source", "y", "y = row == source"};
    ty_tensor *factors = arg[0].tensor;
    if (ty_require_factorable(factors, "LU_data"))
        return TY_DEFAULT;
    ty_tensor *p = ty_no_result(factors, factors->dtype);
    if (arg[3].integer) {
        int64_t m = ty_size(factors, -2);
        ty_tensor *rows = ty_as_row(permutation_of(given_lu(factors, arg[1].tensor).pivots, m, 0));
        p = ty_evaluate(
            &formula,
            &(ty_evaluation){TY_INPUTS(ty_positions_along(ty_origin(), m, 0, 2), rows), factors->dtype},
            NULL);
    }
    return arg[2].integer ? TY_RESULTS(p, lower_of(factors), upper_of(factors))
                          : TY_RESULTS(p, ty_no_result(p, p->dtype), ty_no_result(p, p->dtype));
}

static ty_value lu(const ty_value *arg)
{
    ty_value packed = TY_OP_MANY("linalg.lu_factor_ex", arg[0], arg[1]);
    if (!arg[1].integer) /* only then does a zero pivot spoil the factors */
        ty_await_info(TY_FAULT_SINGULAR, ty_result(packed, 2));
    return TY_OP_MANY("lu_unpack", ty_result(packed, 0), ty_result(packed, 1), true, arg[1]);
}

/* ---- Solving ---- */

ty_tensor *ty_lu_solve(ty_lu lu, ty_tensor *b, bool adjoint)
{
    if (!adjoint)
        return ty_triangular_solve(
            lu.factors, ty_triangular_solve(lu.factors, swap_rows(b, lu.pivots, 0), TY_UNIT_DIAGONAL),
            TY_UPPER);
    ty_tensor *factors = ty_adjoint(lu.factors);
    return swap_rows(
        ty_triangular_solve(factors, ty_triangular_solve(factors, b, 0), TY_UPPER | TY_UNIT_DIAGONAL),
        lu.pivots, TY_UNDO);
}

static ty_tensor *lu_solve(const ty_value *arg)
{
    enum { LU, PIVOTS, B, LEFT, ADJOINT };
    ty_tensor *factors = arg[LU].tensor;
    if (ty_require_square(factors, "LU"))
        return ty_placeholder();
    ty_sides sides = ty_sides_for(factors, arg[B].tensor, arg[LEFT].integer);
    ty_lu lu = given_lu(factors, arg[PIVOTS].tensor);
    ty_check_info(TY_FAULT_SINGULAR, ty_first_zero_pivot(factors));
    return ty_solution_for(sides, ty_lu_solve(lu, sides.b, arg[ADJOINT].integer == sides.left));
}

/* The gradient goes straight to the matrix, for less work than through its factors, which serve every
 * derivative. */
enum { MATRIX, FACTORS, PIVOTS, SIDES, ADJOINT };

static ty_tensor *solve_from(ty_tensor *a, ty_lu lu, ty_tensor *b, bool adjoint);

static ty_tensor *solve_factored(const ty_value *arg)
{
    return ty_lu_solve((ty_lu){arg[FACTORS].tensor, arg[PIVOTS].tensor}, arg[SIDES].tensor,
                       arg[ADJOINT].integer);
}

static void solve_factored_backward(const ty_backward *step)
{
    const ty_value *arg = step->arg;
    bool adjoint = arg[ADJOINT].integer;
    ty_tensor *x = step->result[0];
    ty_tensor *h = step->d[SIDES] = solve_from(
        arg[MATRIX].tensor, (ty_lu){arg[FACTORS].tensor, arg[PIVOTS].tensor}, step->grad[0], !adjoint);
    if (step->needs[MATRIX])
        step->d[MATRIX] = ty_times(TY_OP("neg", adjoint ? x : h), ty_adjoint(adjoint ? h : x));
}

static ty_tensor *solve_from(ty_tensor *a, ty_lu lu, ty_tensor *b, bool adjoint)
{
    static ty_private_operator row = {{"solve", "tensor A, tensor LU, tensor pivots, tensor B, bool adjoint",
                                       .flags = TY_INTERNAL | TY_LINALG_FLAGS, .run = solve_factored,
                                       .backward = solve_factored_backward, .saves = "A LU pivots result"}};
    return ty_result(TY_PRIVATE_OP(row, a, lu.factors, lu.pivots, b, adjoint), 0);
}

static ty_value with_info(ty_tensor *x, ty_lu lu, bool check_errors)
{
    ty_tensor *info = ty_first_zero_pivot(lu.factors);
    if (check_errors)
        ty_await_info(TY_FAULT_SINGULAR, info);
    return TY_RESULTS(x, info);
}

static ty_value solve_ex(const ty_value *arg)
{
    ty_tensor *a = arg[0].tensor;
    if (ty_require_square(a, "A"))
        return TY_DEFAULT;
    ty_sides sides = ty_sides_or_vectors_for(a, arg[1].tensor, arg[2].integer);
    ty_lu lu = ty_lu_of(a, true);
    return with_info(ty_solution_for(sides, solve_from(a, lu, sides.b, !sides.left)), lu, arg[3].integer);
}

static ty_tensor *solve(const ty_value *arg)
{
    return TY_OP("linalg.solve_ex", arg[0], arg[1], arg[2], true);
}

static ty_tensor *invert_factored(const ty_value *arg)
{
    ty_tensor *a = arg[MATRIX].tensor;
    return ty_lu_solve((ty_lu){arg[FACTORS].tensor, arg[PIVOTS].tensor},
                       ty_identity(a, ty_size(a, -1), ty_size(a, -1)), false);
}

static void invert_factored_backward(const ty_backward *step)
{
    ty_tensor *adjoint = ty_adjoint(step->result[0]);
    step->d[MATRIX] = TY_OP("neg", ty_times(ty_times(adjoint, step->grad[0]), adjoint));
}

ty_tensor *ty_inverse_from(ty_tensor *a, ty_lu lu)
{
    static ty_private_operator row = {{"inv", "tensor A, tensor LU, tensor pivots",
                                       .flags = TY_INTERNAL | TY_LINALG_FLAGS, .run = invert_factored,
                                       .backward = invert_factored_backward, .saves = "result"}};
    return ty_result(TY_PRIVATE_OP(row, a, lu.factors, lu.pivots), 0);
}

static ty_value inv_ex(const ty_value *arg)
{
    if (ty_require_square(arg[0].tensor, "A"))
        return TY_DEFAULT;
    ty_lu lu = ty_lu_of(arg[0].tensor, true);
    return with_info(ty_inverse_from(arg[0].tensor, lu), lu, arg[1].integer);
}

static ty_tensor *inv(const ty_value *arg)
{
    return TY_OP("linalg.inv_ex", arg[0], true);
}

/* ---- Tensors as matrices ---- */

/* x as a square matrix whose rows are its first `count` dimensions. */
static ty_tensor *as_square(ty_tensor *x, int count)
{
    int64_t rows = ty_product(x->size, count), columns = ty_product(x->size + count, x->rank - count);
    if (rows != columns)
        return ty_refuse(TY_ERR_SHAPE, "the first %d sizes of %s must have the same product as the others",
                         count, ty_describe(x).text);
    return TY_RESHAPE(x, rows, columns);
}

static ty_tensor *tensorinv(const ty_value *arg)
{
    ty_tensor *a = arg[0].tensor;
    if (arg[1].integer < 1 || arg[1].integer > a->rank)
        return ty_refuse(TY_ERR_ARGUMENT, "ind must be from 1 to %d for %s, got %lld", a->rank,
                         ty_describe(a).text, (long long)arg[1].integer);
    int count = (int)arg[1].integer;
    ty_shape rest = ty_spliced(ty_shape_of(a), 0, count, a->size, 0);
    return ty_with_shape(TY_OP("linalg.inv", as_square(a, count)),
                         ty_spliced(rest, rest.rank, 0, a->size, count));
}

static ty_tensor *tensorsolve(const ty_value *arg)
{
    ty_tensor *a = arg[0].tensor, *b = arg[1].tensor;
    int64_t last[TY_MAX_RANK];
    for (int i = 0; i < arg[2].count; i++)
        last[i] = i - arg[2].count;
    if (arg[2].count)
        a = TY_OP("movedim", a, arg[2], ty_integers_value(last, arg[2].count));
    if (b->rank > a->rank)
        return ty_refuse(TY_ERR_SHAPE, "B %s has more dimensions than A %s", ty_describe(b).text,
                         ty_describe(a).text);
    return ty_with_shape(TY_OP("linalg.solve", as_square(a, b->rank), ty_flat(b)),
                         ty_spliced(ty_shape_of(a), 0, b->rank, a->size, 0));
}

/* ---- LDL factors ---- */

static unsigned ldl_options(const ty_tensor *x, ty_value hermitian)
{
    return hermitian.integer && ty_is_complex(x->dtype) ? TY_HERMITIAN : 0;
}

static ty_value ldl_factor_ex(const ty_value *arg)
{
    ty_tensor *a = arg[0].tensor;
    if (ty_require_square(a, "A"))
        return TY_DEFAULT;
    ty_tensor *x = ty_column_major_copy(a),
              *pivots = ty_empty_batch(a, TY_INT32, TY_BATCH_AND(a, ty_size(a, -1)));
    ty_tensor *info =
        ty_run_linalg(TY_LDL, ldl_options(a, arg[1]), (ty_linalg_operands){x, .values = pivots});
    if (arg[2].integer)
        ty_await_info(TY_FAULT_SINGULAR, info);
    return TY_RESULTS(TY_OP("tril", x), pivots, info);
}

static ty_value ldl_factor(const ty_value *arg)
{
    ty_value ldl = TY_OP_MANY("linalg.ldl_factor_ex", arg[0], arg[1], true);
    return TY_RESULTS(ty_result(ldl, 0), ty_result(ldl, 1));
}

/* The libraries would read out of bounds for a pivot that is too large, or negative but not one of a pair. */
static ty_tensor *given_ldl_pivots(ty_tensor *pivots)
{
    static ty_formula formula = {"pivots", "#pivot #negatives #row #rows #place", "y",
                                 "fits = pivot != 0 && pivot >= -rows && pivot <= rows && (negatives % 2 == "
                                 "0 || (pivot < 0 && row < rows));"
                                 "y = where(amin(check(pivot, fits, pivot, place)), pivot, row)"};
    int64_t n = ty_size(pivots, -1);
    ty_evaluation evaluation = {TY_INPUTS(pivots, TY_OP("cumsum", TY_OP("lt", pivots, 0), -1),
                                          ty_positions_along(1, n, 0, 1), n, ty_matrix_places(pivots, 1)),
                                TY_INT64, 1U << TY_MAX(pivots->rank - 1, 0)};
    return ty_evaluate(&formula, &evaluation, NULL);
}

static ty_tensor *ldl_solve(const ty_value *arg)
{
    ty_tensor *factors = arg[0].tensor;
    if (ty_require_square(factors, "LD") || require_pivots_of(factors, arg[1].tensor))
        return ty_placeholder();
    ty_sides sides = ty_sides_for(factors, arg[2].tensor, true);
    ty_tensor *pivots = given_ldl_pivots(arg[1].tensor),
              *x = ty_column_major_copy(ty_with_common_batch(sides.b, 2, factors, 2));
    /* A block of two, whose pivots are negative, may have zeros on its diagonal. */
    ty_check_info(TY_FAULT_SINGULAR,
                  ty_first_zero_pivot(TY_OP("masked_fill", factors, ty_as_row(TY_OP("lt", pivots, 0)), 1)));
    ty_run_linalg(TY_LDL_SOLVE, ldl_options(x, arg[3]),
                  (ty_linalg_operands){x, ty_column_major_copy(ty_with_common_batch(factors, 2, x, 2)),
                                       ty_with_common_batch(pivots, 1, x, 2)});
    return ty_solution_for(sides, x);
}

#define SQUARE "ty.tensor({ { 1, 2 }, { 3, 4 } })"
#define SYMMETRIC "ty.tensor({ { 0, 2 }, { 2, 1 } })"
#define INFO "`info` is 0, or the place of a zero pivot."

const ty_operator ty_lu_operators[] = {
    {"linalg.solve", "tensor A, tensor B, *, bool left=true",
     "The X of A X = B, or of X A = B if not `left`. B may be a vector, or one for each matrix. A must not "
     "be singular.",
     .example = "ty.linalg.solve(" SQUARE ", ty.tensor({ 5, 6 }))", .flags = TY_LINALG_FLAGS, .run = solve},
    {"linalg.solve_ex", "tensor A, tensor B, *, bool left=true, bool check_errors=false",
     "`solve` without the error: " INFO, "tensor result, tensor info",
     "ty.linalg.solve_ex(ty.ones(2, 2), ty.ones(2))", TY_LINALG_FLAGS, .run_many = solve_ex},
    {"linalg.inv", "tensor A",
     "The inverse, of a matrix that is not singular. To multiply by it, `solve` is faster and more exact.",
     .example = "ty.linalg.inv(" SQUARE ")", .flags = TY_LINALG_FLAGS, .run = inv},
    {"inverse", "tensor A", "Another name for `linalg.inv`.", .example = SQUARE ":inverse()",
     .flags = TY_LINALG_FLAGS, .run = inv},
    {"linalg.inv_ex", "tensor A, *, bool check_errors=false", "`inv` without the error: " INFO,
     "tensor inverse, tensor info", "ty.linalg.inv_ex(ty.ones(2, 2))", TY_LINALG_FLAGS, .run_many = inv_ex},
    {"linalg.tensorinv", "tensor A, int ind=2",
     "The inverse under `tensordot`, taking the first `ind` dimensions as the rows.",
     .example = "ty.linalg.tensorinv(ty.eye(6):view(2, 3, 6))", .flags = TY_LINALG_FLAGS, .run = tensorinv},
    {"linalg.tensorsolve", "tensor A, tensor B, dims dims=none",
     "The X whose `tensordot` with A, over all its dimensions, is B. A's `dims` are first moved to the end.",
     .example = "ty.linalg.tensorsolve(ty.eye(6):view(2, 3, 6), ty.ones(2, 3))", .flags = TY_LINALG_FLAGS,
     .run = tensorsolve},
    {"linalg.lu", "tensor A, *, bool pivot=true",
     "A permutation, a lower triangle with a unit diagonal, and an upper triangle, whose product is A. P is "
     "empty if not `pivot`.",
     "tensor P, tensor L, tensor U", "ty.linalg.lu(" SQUARE ")", TY_LINALG_FLAGS, .run_many = lu},
    {"linalg.lu_factor", "tensor A, *, bool pivot=true",
     "L and U in one matrix, for `lu_solve`, and the row that each row in turn was swapped with. A must not "
     "be singular.",
     "tensor LU, tensor pivots", "ty.linalg.lu_factor(" SQUARE ")", TY_LINALG_FLAGS, .run_many = lu_factor},
    {"linalg.lu_factor_ex", "tensor A, *, bool pivot=true, bool check_errors=false",
     "`lu_factor` without the error: " INFO, "tensor LU, tensor pivots, tensor info",
     "ty.linalg.lu_factor_ex(ty.ones(2, 2))", TY_LINALG_FLAGS, .run_many = lu_factor_ex,
     .backward = lu_factor_backward, .saves = "result result2"},
    {"linalg.lu_solve", "tensor LU, tensor pivots, tensor B, *, bool left=true, bool adjoint=false",
     "`solve` for the matrix that `lu_factor` took apart, or for its `adjoint`.",
     .example =
         "local LU, pivots = ty.linalg.lu_factor(" SQUARE "); ty.linalg.lu_solve(LU, pivots, ty.ones(2, 1))",
     .flags = TY_LINALG_FLAGS, .run = lu_solve},
    {"lu_unpack", "tensor LU_data, tensor LU_pivots, bool unpack_data=true, bool unpack_pivots=true",
     "The results of `linalg.lu` from those of `linalg.lu_factor`. What is not unpacked is empty.",
     "tensor P, tensor L, tensor U", "ty.lu_unpack(ty.linalg.lu_factor(" SQUARE "))",
     TY_LINALG_FLAGS | TY_NO_METHOD, .run_many = lu_unpack},
    {"linalg.ldl_factor", "tensor A, *, bool hermitian=false",
     "L and D of a symmetric or `hermitian` matrix that may be indefinite, packed as by LAPACK's sytrf. It "
     "has no gradient.",
     "tensor LD, tensor pivots", "ty.linalg.ldl_factor(" SYMMETRIC ")", TY_LINALG_FLAGS,
     .run_many = ldl_factor},
    {"linalg.ldl_factor_ex", "tensor A, *, bool hermitian=false, bool check_errors=false",
     "`ldl_factor` without the error: " INFO, "tensor LD, tensor pivots, tensor info",
     "ty.linalg.ldl_factor_ex(ty.ones(2, 2))", TY_LINALG_FLAGS, .run_many = ldl_factor_ex,
     .backward = ty_refuse_gradient},
    {"linalg.ldl_solve", "tensor LD, tensor pivots, tensor B, *, bool hermitian=false",
     "`solve` for the matrix that `ldl_factor` took apart. It has no gradient.",
     .example = "local LD, pivots = ty.linalg.ldl_factor(" SYMMETRIC
                "); ty.linalg.ldl_solve(LD, pivots, ty.ones(2, 1))",
     .flags = TY_LINALG_FLAGS, .run = ldl_solve, .backward = ty_refuse_gradient},
    {0},
};
