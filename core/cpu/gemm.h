/* Matrix products for the CPU's kernels, in float32 or float64. */
#ifndef TY_CPU_GEMM_H
#define TY_CPU_GEMM_H

#include "backend/kernels.h"

/* Element (i, j) is data[i * row_stride + j * column_stride]. One stride is 1. */
typedef struct {
    const void *data;
    int64_t row_stride, column_stride;
} ty_matrix;

/* c[m, n] = alpha * a[m, k] x b[k, n] + beta * c + bias[n]. With beta = 0, c is not read. */
typedef struct {
    ty_dtype dtype;
    int64_t m, n, k;
    ty_matrix a, b;
    const void *packed_b; /* optional: b as ty_gemm_pack left it. `b` must still be given */
    void *c;
    int64_t c_stride; /* between rows */
    double alpha, beta;
    const void *bias; /* optional */
} ty_gemm;

/* Call once on the task's thread before the products: it opens the library that `dtype` needs, if any. */
ty_status ty_gemm_prepare(ty_dtype dtype);
/* Uses every thread where that pays, and only the calling one inside a parallel loop. */
void ty_gemm_run(const ty_gemm *product);

/* Packing pays when one b serves many products. `packed` is 64-byte aligned. The size may be 0. */
size_t ty_gemm_packed_bytes(ty_dtype dtype, int64_t k, int64_t n);
void ty_gemm_pack(ty_dtype dtype, int64_t k, int64_t n, ty_matrix b, void *packed);

#endif
