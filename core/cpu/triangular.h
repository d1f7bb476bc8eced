/* Triangular solves, and the factorisations that are made of them. Each halves its matrix until LAPACK can
 * take a small one, so that nearly all the work is done by our matmuls, on our threads. */
#ifndef TY_CPU_TRIANGULAR_H
#define TY_CPU_TRIANGULAR_H

#include "backend/linalg.h"

/* One of the strides is 1. */
typedef struct {
    char *data;
    ty_lapack_type type;
    int rows, columns;
    int64_t row_stride, column_stride;
} ty_submatrix;

/* c = alpha * a x b + beta * c. */
void ty_multiply_submatrices(ty_submatrix c, double alpha, ty_submatrix a, ty_submatrix b, double beta);
/* These are as in backend/linalg.h. */
void ty_solve_triangular(ty_submatrix factor, ty_submatrix x, unsigned options);
int ty_factor_cholesky(ty_submatrix x);
void ty_factor_lu(ty_submatrix x, int32_t *pivots);

#endif
