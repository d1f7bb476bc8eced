#include "ops/linalg/matrices.h"

#include "ops/math/matmul.h"

/* ---- Arguments ---- */

ty_status ty_require_matrices(const ty_tensor *x, const char *what)
{
    if (x->rank < 2)
        return ty_fail(TY_ERR_SHAPE, "%s must be a matrix or a batch of them, got %s", what,
                       ty_describe(x).text);
    return ty_failure();
}

ty_status ty_require_factorable(const ty_tensor *x, const char *what)
{
    TY_TRY(ty_require_matrices(x, what));
    if (!ty_is_inexact(x->dtype) || ty_is_half(x->dtype))
        return ty_fail(TY_ERR_DTYPE,
                       "%s must be float32, float64 or complex, got %s; convert it with :float()", what,
                       ty_describe(x).text);
    if ((double)TY_MAX(ty_size(x, -2), 1) * (double)TY_MAX(ty_size(x, -1), 1) > INT32_MAX)
        return ty_fail(TY_ERR_UNSUPPORTED, "a matrix must have fewer than 2^31 elements, but %s is %s", what,
                       ty_describe(x).text);
    return TY_OK;
}

ty_status ty_require_square(const ty_tensor *x, const char *what)
{
    TY_TRY(ty_require_factorable(x, what));
    if (ty_size(x, -2) != ty_size(x, -1))
        return ty_fail(TY_ERR_SHAPE, "%s must be square, got %s", what, ty_describe(x).text);
    return TY_OK;
}

/* ---- Small steps ---- */

ty_shape ty_batch_and(const ty_tensor *x, const int64_t *size, int count)
{
    return ty_spliced(ty_shape_of(x), TY_MAX(x->rank - 2, 0), TY_MIN(x->rank, 2), size, count);
}

ty_tensor *ty_with_common_batch(ty_tensor *x, int rank, ty_tensor *other, int other_rank)
{
    int batch_rank = TY_MAX(x->rank - rank, other->rank - other_rank);
    if (ty_failure())
        return ty_placeholder();
    ty_shape batch = {batch_rank};
    for (int d = -batch_rank; d < 0; d++) {
        int64_t own = ty_size(x, d - rank), others = ty_size(other, d - other_rank);
        if (own != others && own != 1 && others != 1)
            return ty_refuse(TY_ERR_SHAPE, "the batches of %s and %s do not broadcast: %lld is not %lld",
                             ty_describe(x).text, ty_describe(other).text, (long long)own, (long long)others);
        batch.size[batch_rank + d] = own == 1 ? others : own;
    }
    return ty_expanded(x, ty_spliced(batch, batch_rank, 0, x->size + x->rank - rank, rank));
}

ty_tensor *ty_first_rows(ty_tensor *x, int64_t count)
{
    return count == ty_size(x, -2) ? x : TY_OP("slice", x, -2, 0, count);
}

ty_tensor *ty_first_columns(ty_tensor *x, int64_t count)
{
    return count == ty_size(x, -1) ? x : TY_OP("slice", x, -1, 0, count);
}

ty_tensor *ty_diagonal(ty_tensor *x)
{
    return TY_OP("diagonal", x, 0, -2, -1);
}

ty_tensor *ty_as_row(ty_tensor *x)
{
    return TY_OP("unsqueeze", x, -2);
}

ty_tensor *ty_as_column(ty_tensor *x)
{
    return TY_OP("unsqueeze", x, -1);
}

ty_tensor *ty_per_matrix(ty_tensor *x)
{
    return ty_as_column(ty_as_column(x));
}

ty_tensor *ty_identity(const ty_tensor *x, int64_t rows, int64_t columns)
{
    return TY_OP("eye", rows, columns, x->dtype, x->device);
}

ty_tensor *ty_mirror_lower(ty_tensor *x)
{
    static ty_formula formula = {
        "mirror", "x adjoint #row #column", "y",
        "y = where(row > column, x, where(row < column, adjoint, (x + adjoint) * 0.5))"};
    int64_t n = ty_size(x, -1);
    return ty_evaluate(&formula,
                       &(ty_evaluation){TY_INPUTS(x, ty_adjoint(x), ty_positions_along(0, n, 0, 2),
                                                  ty_positions_along(0, n, 1, 2)),
                                        x->dtype},
                       NULL);
}

static ty_tensor *unrounded_matmul(const ty_value *arg)
{
    return ty_matmul_without_tf32(arg[0].tensor, arg[1].tensor);
}

static void unrounded_matmul_backward(const ty_backward *step)
{
    if (step->needs[0])
        step->d[0] = ty_times(step->grad[0], ty_adjoint(step->arg[1].tensor));
    if (step->needs[1])
        step->d[1] = ty_times(ty_adjoint(step->arg[0].tensor), step->grad[0]);
}

ty_tensor *ty_times(ty_tensor *a, ty_tensor *b)
{
    static ty_private_operator unrounded = {{"matmul", "tensor a, tensor b",
                                             .flags = TY_INTERNAL | TY_LINALG_FLAGS, .run = unrounded_matmul,
                                             .backward = unrounded_matmul_backward, .saves = "a b"}};
    return ty_result(TY_PRIVATE_OP(unrounded, a, b), 0);
}

ty_tensor *ty_no_result(const ty_tensor *x, ty_dtype dtype)
{
    return ty_empty(x->device, dtype, (int64_t[]){0}, 1);
}

ty_tensor *ty_add_gradients(ty_tensor *a, ty_tensor *b)
{
    return a && b ? TY_OP("add", a, b) : a ? a : b;
}

void ty_refuse_gradient(const ty_backward *step)
{
    (void)step;
    ty_note_failure(TY_ERR_GRADIENT,
                    "has no gradient; those of linalg.qr, linalg.lu_factor and linalg.solve exist");
}

/* ---- The kernel ---- */

ty_tensor *ty_empty_batch(const ty_tensor *x, ty_dtype dtype, ty_shape shape)
{
    return ty_empty(x->device, dtype, shape.size, shape.rank);
}

ty_tensor *ty_empty_column_major(const ty_tensor *x, int64_t rows, int64_t columns)
{
    return ty_failure() ? ty_placeholder()
                        : ty_transpose(ty_empty_batch(x, x->dtype, TY_BATCH_AND(x, columns, rows)), -2, -1);
}

ty_tensor *ty_column_major_copy(ty_tensor *x)
{
    return ty_failure()
               ? ty_placeholder()
               : ty_transpose(ty_copy(ty_transpose(ty_detach(x), -2, -1), x->device, x->dtype, NULL), -2, -1);
}

/* x with its first `batch_rank` dimensions as one. That is a view of whatever the kernel writes. */
static ty_operand operand_of(ty_tensor *x, int batch_rank)
{
    if (!x || ty_failure())
        return ty_operand_of(NULL);
    x = ty_with_shape(ty_detach(x), ty_spliced(ty_shape_of(x), 0, batch_rank,
                                               (int64_t[]){ty_product(x->size, batch_rank)}, 1));
    ty_operand operand = x->rank == 3 ? ty_matrix_operand(x) : ty_operand_of(ty_contiguous(x));
    if (ty_is_complex(operand.dtype))
        operand.view = ty_view_as_real(ty_from_view(&operand.view))->view;
    return operand;
}

ty_tensor *ty_run_linalg(ty_linalg_routine routine, unsigned options, ty_linalg_operands operands)
{
    static const char *const names[TY_LINALG_ROUTINES] = {[TY_TRIANGULAR_SOLVE] = "solve_triangular",
                                                          [TY_CHOLESKY] = "cholesky",
                                                          [TY_LU] = "lu_factor",
                                                          [TY_PERMUTATION] = "permutation",
                                                          [TY_QR] = "geqrf",
                                                          [TY_LDL] = "ldl_factor",
                                                          [TY_LDL_SOLVE] = "ldl_solve",
                                                          [TY_EIGH] = "eigh",
                                                          [TY_EIG] = "eig",
                                                          [TY_SVD] = "svd",
                                                          [TY_REPEATED_SQUARING] = "repeated_squaring"};
    ty_tensor *x = operands.matrix;
    if (ty_failure())
        return ty_placeholder();
    int rank = x->rank - (routine == TY_PERMUTATION ? 1 : 2);
    bool has_info =
        routine != TY_TRIANGULAR_SOLVE && routine != TY_PERMUTATION && routine != TY_REPEATED_SQUARING;
    ty_tensor *info = has_info ? ty_empty(x->device, TY_INT32, x->size, rank) : NULL;
    if (ty_numel(x) == 0)
        return info ? ty_fill(info, ty_integer_value(0)) : NULL;
    ty_tensor *tensors[TY_LINALG_OPERANDS] = {[TY_LINALG_FACTOR] = operands.factor,
                                              [TY_LINALG_INTEGERS] = operands.integers,
                                              [TY_LINALG_BEFORE] = routine == TY_PERMUTATION ? NULL : x,
                                              [TY_LINALG_MATRIX] = x,
                                              [TY_LINALG_VALUES] = operands.values,
                                              [TY_LINALG_LEFT] = operands.left,
                                              [TY_LINALG_RIGHT] = operands.right,
                                              [TY_LINALG_INFO] = info};
    ty_operand operand[TY_LINALG_OPERANDS];
    for (int i = 0; i < TY_LINALG_OPERANDS; i++)
        operand[i] = operand_of(tensors[i], rank);
    ty_task task = {
        TY_KERNEL_LINALG, x->device, names[routine], TY_LINALG_INPUTS, TY_LINALG_OPERANDS - TY_LINALG_INPUTS,
        operand};
    task.as.linalg =
        (ty_linalg_parameters){(int)routine, options | (ty_is_complex(x->dtype) ? TY_COMPLEX_PARTS : 0)};
    ty_run(&task);
    return info;
}

/* ---- Faults ---- */

ty_value ty_matrix_places(const ty_tensor *x, int rank)
{
    int64_t size[TY_MAX_RANK];
    for (int d = 0; d < x->rank; d++)
        size[d] = d < x->rank - rank ? x->size[d] : 1;
    return x->rank <= rank ? ty_integer_value(-1) : ty_tensor_value(ty_positions(0, size, NULL, x->rank));
}

ty_tensor *ty_first_zero_pivot(ty_tensor *factor)
{
    static ty_formula formula = {
        "first_zero", "x #place #beyond", "y'",
        "first = amin(where(int(x == 0), place, beyond)); y = where(first >= beyond, 0, first)"};
    ty_tensor *x = ty_diagonal(ty_detach(factor));
    x = ty_is_complex(x->dtype) ? TY_OP("abs", x) : x;
    ty_dims last = 1U << TY_MAX(x->rank - 1, 0);
    ty_evaluation evaluation = {
        TY_INPUTS(x, ty_positions_along(1, ty_size(x, -1), 0, 1), INT32_MAX), x->dtype, last, {TY_INT32}};
    return ty_drop_dims(ty_evaluate(&formula, &evaluation, NULL), last);
}

void ty_check_info(ty_fault fault, ty_tensor *info)
{
#define CHECK(fault) \
    { \
#fault, "#info #place", "y", "y = check(" #fault ", info == 0, info, place)" \
    }
    static ty_formula formulas[] = {[TY_FAULT_SINGULAR] = CHECK(singular),
                                    [TY_FAULT_INDEFINITE] = CHECK(indefinite),
                                    [TY_FAULT_UNCONVERGED] = CHECK(unconverged),
                                    [TY_FAULT_PHASE] = CHECK(phase)};
    ty_evaluate(&formulas[fault], &(ty_evaluation){TY_INPUTS(info, ty_matrix_places(info, 0)), TY_INT32},
                NULL);
}

ty_status ty_await_info(ty_fault fault, ty_tensor *info)
{
    ty_check_info(fault, info);
    return ty_failure() || ty_this_thread()->recorder ? ty_failure() : ty_wait_for(info->device);
}

/* ---- Right-hand sides ---- */

ty_sides ty_sides_for(ty_tensor *a, ty_tensor *b, bool left)
{
    ty_sides sides = {ty_placeholder(), .left = left};
    if (ty_require_factorable(b, "B") || ty_require_same_dtype(b, "B", a, "the matrix"))
        return sides;
    if (ty_size(b, left ? -2 : -1) != ty_size(a, -2)) {
        ty_note_failure(TY_ERR_SHAPE, "B must have as many %s as the matrix %s, got %s",
                        left ? "rows" : "columns", ty_describe(a).text, ty_describe(b).text);
        return sides;
    }
    sides.b = ty_with_common_batch(left ? b : ty_adjoint(b), 2, a, 2);
    int64_t rows = ty_size(sides.b, -2), columns = ty_size(sides.b, -1), total = ty_numel(sides.b);
    /* Side by side they are solved for faster, and the matrix gets one gradient instead of a batch to sum. */
    if (ty_numel(a) == ty_size(a, -2) * ty_size(a, -1) && total > rows * columns && total <= INT32_MAX) {
        sides.unfolded = TY_BATCH_AND(sides.b, columns, ty_size(a, -1));
        sides.b = ty_transpose(TY_RESHAPE(ty_transpose(sides.b, -2, -1), total / rows, rows), 0, 1);
    }
    return sides;
}

ty_sides ty_sides_or_vectors_for(ty_tensor *a, ty_tensor *b, bool left)
{
    bool is_vector = b->rank == a->rank - 1;
    for (int d = 0; is_vector && d < b->rank; d++)
        is_vector = b->size[d] == a->size[d];
    if (!is_vector && b->rank != 1)
        return ty_sides_for(a, b, left);
    if (!left)
        ty_note_failure(TY_ERR_SHAPE,
                        "with left = false B must be matrices, but %s counts as vectors; use B:unsqueeze(-2)",
                        ty_describe(b).text);
    else if (ty_size(b, -1) != ty_size(a, -2))
        ty_note_failure(TY_ERR_SHAPE, "B must have an element for each row of %s, got %s",
                        ty_describe(a).text, ty_describe(b).text);
    ty_sides sides = ty_sides_for(a, ty_as_column(b), true);
    sides.is_vector = true;
    return sides;
}

ty_tensor *ty_solution_for(ty_sides sides, ty_tensor *x)
{
    if (ty_failure())
        return ty_placeholder();
    if (sides.unfolded.rank)
        x = ty_transpose(ty_with_shape(ty_transpose(x, -2, -1), sides.unfolded), -2, -1);
    return sides.is_vector ? TY_OP("squeeze", x, -1) : sides.left ? x : ty_adjoint(x);
}
