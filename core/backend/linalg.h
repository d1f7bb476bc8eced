/* The routines of LINALG, which are LAPACK's, for batches.
 *
 * Most overwrite a matrix x[batch, m, n], which is both TY_LINALG_BEFORE and TY_LINALG_MATRIX. It is not
 * empty, has at most INT32_MAX elements, and is of float32 or float64. With TY_COMPLEX_PARTS, operands that
 * are not said to be real have one more dimension, of the two parts. Unless it says otherwise below, every
 * matrix is dense and column-major, and k is the lesser of m and n. Pivots count from 1. INFO is int32
 * [batch], and 0 where all went well. */
#ifndef TY_BACKEND_LINALG_H
#define TY_BACKEND_LINALG_H

#include "backend/task.h"

enum { TY_LINALG_FACTOR, TY_LINALG_INTEGERS, TY_LINALG_BEFORE, TY_LINALG_INPUTS };
enum {
    TY_LINALG_MATRIX = TY_LINALG_INPUTS,
    TY_LINALG_VALUES,
    TY_LINALG_LEFT,
    TY_LINALG_RIGHT,
    TY_LINALG_INFO,
    TY_LINALG_OPERANDS
};

typedef enum {
    /* x becomes the solution of FACTOR[batch, m, m] y = x. FACTOR is laid out as for MATMUL, and x may be
     * row-major. No INFO. */
    TY_TRIANGULAR_SOLVE,
    /* The lower triangle becomes the factor, and the rest anything. INFO: the row that was not positive. */
    TY_CHOLESKY,
    /* x becomes L below the diagonal and U. VALUES: int32 [batch, k] pivots, or absent for no pivoting. INFO:
     * anything. */
    TY_LU,
    /* MATRIX, int64 [batch, m], gets the row that the swaps of the int32 pivots INTEGERS[batch, k] bring to
     * each place, counted from 0 or TY_FROM_ONE. Pivots outside 1..m are passed over. No BEFORE or INFO. */
    TY_PERMUTATION,
    /* x becomes R and Householder vectors. VALUES: their [batch, k] factors. INFO: anything. With
     * TY_VECTORS, which only the CPU takes, LEFT gets the first k or more columns of Q. */
    TY_QR,
    /* The lower triangle becomes L and D, by Bunch and Kaufman's method. VALUES: int32 [batch, n] pivots. */
    TY_LDL,
    /* As a triangular solve, for FACTOR and the valid int64 INTEGERS of TY_LDL. INFO: anything. */
    TY_LDL_SOLVE,
    /* The next three take finite matrices, and their INFO is not 0 where they did not converge. */
    /* VALUES: the real [batch, n] eigenvalues of the lower or TY_UPPER triangle, rising. x becomes the
       vectors. */
    TY_EIGH,
    /* VALUES: the [batch, n] eigenvalues, or for a real x [batch, 2, n]: real and imaginary parts. RIGHT: the
     * vectors. For a real x, the two columns of a conjugate pair hold the two parts of the first one's. */
    TY_EIG,
    /* x = LEFT diag(VALUES) RIGHT^H, with real falling VALUES[batch, k]. LEFT and RIGHT have k columns or are
     * square, which they must be if m and n are at most TY_SMALL_MATRIX. */
    TY_SVD,
    /* Each square matrix is squared as often as the int32 INTEGERS[batch] say. No INFO. */
    TY_REPEATED_SQUARING,
    TY_LINALG_ROUTINES
} ty_linalg_routine;

enum {
    TY_UPPER = 1 << 0,         /* the other triangle is not read */
    TY_UNIT_DIAGONAL = 1 << 1, /* nor is its diagonal */
    TY_HERMITIAN = 1 << 2,     /* for LDL: the complex matrix is Hermitian, not symmetric */
    TY_VECTORS = 1 << 3,       /* without this there are only VALUES, and x becomes anything */
    TY_UNDO = 1 << 4,          /* the permutation that undoes the swaps */
    TY_FROM_ONE = 1 << 5,
    TY_COMPLEX_PARTS = 1 << 6,
};

#define TY_SMALL_MATRIX 32

/* LAPACK's four element types. */
typedef enum { TY_S, TY_D, TY_C, TY_Z } ty_lapack_type;

static inline ty_lapack_type ty_lapack_type_of(const ty_task *task)
{
    bool is_double = task->operand[TY_LINALG_MATRIX].dtype == TY_FLOAT64;
    return task->as.linalg.options & TY_COMPLEX_PARTS ? TY_C + is_double : TY_S + is_double;
}

static inline size_t ty_lapack_size(ty_lapack_type type)
{
    return type == TY_S ? 4 : type == TY_Z ? 16 : 8;
}

/* 1, in an element of that type. */
static inline const void *ty_lapack_one(ty_lapack_type type)
{
    static const float single[] = {1, 0};
    static const double wide[] = {1, 0};
    return type == TY_S || type == TY_C ? (const void *)single : wide;
}

/* An operand's stride in whole numbers, real or complex. */
static inline int64_t ty_lapack_stride(const ty_task *task, int operand, int dim)
{
    return task->operand[operand].stride[dim] / (task->as.linalg.options & TY_COMPLEX_PARTS ? 2 : 1);
}

/* Item `index` of an operand's batch. NULL if it is absent. */
static inline void *ty_batch_item(const ty_task *task, int operand, int64_t index)
{
    const ty_operand *x = &task->operand[operand];
    if (x->kind != TY_MEMORY)
        return NULL;
    return (void *)((uintptr_t)ty_operand_data(x) + (size_t)(index * x->stride[0]) * ty_dtype_size(x->dtype));
}

#endif
