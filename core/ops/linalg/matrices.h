/* What the operators of linear algebra share. A matrix is a tensor's last two dimensions, and the rest are
 * its batch. */
#ifndef TY_OPS_LINALG_MATRICES_H
#define TY_OPS_LINALG_MATRICES_H

#include "autograd/complex.h"
#include "backend/linalg.h"
#include "dispatch/private.h"
#include "ops/geometry.h"

#define TY_LINALG_FLAGS (TY_AUTOCAST_FLOAT | TY_TAKES_COMPLEX)

/* ---- Arguments ---- */

ty_status ty_require_matrices(const ty_tensor *x, const char *what);
/* These two also want a dtype and a size that the kernel takes. */
ty_status ty_require_factorable(const ty_tensor *x, const char *what);
ty_status ty_require_square(const ty_tensor *x, const char *what);

/* ---- Small steps, on the tape ---- */

/* x's batch, followed by `count` sizes. */
ty_shape ty_batch_and(const ty_tensor *x, const int64_t *size, int count);
#define TY_BATCH_AND(x, ...) \
    ty_batch_and(x, (const int64_t[]){__VA_ARGS__}, TY_COUNT(((const int64_t[]){__VA_ARGS__})))
/* x with the batch that it and `other` broadcast to. Each has `rank` dimensions besides its batch. */
ty_tensor *ty_with_common_batch(ty_tensor *x, int rank, ty_tensor *other, int other_rank);

static inline int64_t ty_shorter_side(const ty_tensor *x)
{
    return TY_MIN(ty_size(x, -2), ty_size(x, -1));
}

ty_tensor *ty_first_rows(ty_tensor *x, int64_t count);
ty_tensor *ty_first_columns(ty_tensor *x, int64_t count);
ty_tensor *ty_diagonal(ty_tensor *x);
/* Vectors as matrices of one row or one column. */
ty_tensor *ty_as_row(ty_tensor *x);
ty_tensor *ty_as_column(ty_tensor *x);
/* A number for each matrix, so that it broadcasts over it. */
ty_tensor *ty_per_matrix(ty_tensor *x);
/* One matrix, of x's dtype and device. */
ty_tensor *ty_identity(const ty_tensor *x, int64_t rows, int64_t columns);
/* The Hermitian matrix that has x's lower triangle. */
ty_tensor *ty_mirror_lower(ty_tensor *x);
/* A matmul that ty.set_tf32 does not round. */
ty_tensor *ty_times(ty_tensor *a, ty_tensor *b);
/* What stands for a result that was not asked for, as in PyTorch. */
ty_tensor *ty_no_result(const ty_tensor *x, ty_dtype dtype);
/* a + b, where NULL is zero. */
ty_tensor *ty_add_gradients(ty_tensor *a, ty_tensor *b);
/* The `backward` of a row that has no gradient, although its results are floats. */
void ty_refuse_gradient(const ty_backward *step);

/* ---- The kernel ---- */

/* Uninitialised, on x's device. */
ty_tensor *ty_empty_batch(const ty_tensor *x, ty_dtype dtype, ty_shape shape);
ty_tensor *ty_empty_column_major(const ty_tensor *x, int64_t rows, int64_t columns);
/* For the kernel to overwrite. It is outside the tape. */
ty_tensor *ty_column_major_copy(ty_tensor *x);

/* Tensors of one batch, as backend/linalg.h names them. */
typedef struct {
    ty_tensor *matrix, *factor, *integers, *values, *left, *right;
} ty_linalg_operands;

/* Returns INFO, if the routine has one. For empty matrices it runs nothing, and INFO is zeros. */
ty_tensor *ty_run_linalg(ty_linalg_routine routine, unsigned options, ty_linalg_operands operands);

/* ---- Faults ---- */

/* Each matrix's place in the batch that x has before its last `rank` dimensions, as a fault's limit. */
ty_value ty_matrix_places(const ty_tensor *x, int rank);
/* int32: the first zero on each diagonal, counted from 1, or 0 if there is none. */
ty_tensor *ty_first_zero_pivot(ty_tensor *factor);
/* Fails where `info` is not 0. A GPU reports that at its next synchronisation. */
void ty_check_info(ty_fault fault, ty_tensor *info);
/* The same, but waits for the verdict unless a step is being recorded, so that pcall can catch it here. */
ty_status ty_await_info(ty_fault fault, ty_tensor *info);

/* ---- Solving, on the tape, for checked arguments ---- */

/* The solution of factor x = b, with backend/linalg.h's options. Batches broadcast. */
ty_tensor *ty_triangular_solve(ty_tensor *factor, ty_tensor *b, unsigned options);
/* That of x factor = b. */
ty_tensor *ty_triangular_solve_right(ty_tensor *factor, ty_tensor *b, unsigned options);

/* Right-hand sides in the form that solving from the left wants, and what it takes to give them back. */
typedef struct {
    ty_tensor *b;
    ty_shape unfolded; /* has no dimensions unless a batch of them was put side by side, for one matrix */
    bool is_vector, left;
} ty_sides;

/* Checks b against a, which is square unless `left`. If not `left`, the result is for a's adjoint. */
ty_sides ty_sides_for(ty_tensor *a, ty_tensor *b, bool left);
/* Also takes b as a vector, or as one for each matrix. */
ty_sides ty_sides_or_vectors_for(ty_tensor *a, ty_tensor *b, bool left);
ty_tensor *ty_solution_for(ty_sides sides, ty_tensor *x);

typedef struct {
    ty_tensor *factors, *pivots;
} ty_lu;

/* Outside the tape. */
ty_lu ty_lu_of(ty_tensor *a, bool pivots);
/* The solution of a x = b, or of its adjoint, for the matrix a that has these factors. */
ty_tensor *ty_lu_solve(ty_lu lu, ty_tensor *b, bool adjoint);
/* The inverse of a, whose factors these are. Its gradient goes to a. */
ty_tensor *ty_inverse_from(ty_tensor *a, ty_lu lu);

#endif
