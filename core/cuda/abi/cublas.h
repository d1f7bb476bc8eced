/* The part of cuBLAS's interface that Tycho uses. Checked against <cublas_v2.h>. */
#ifndef TY_CUDA_ABI_CUBLAS_H
#define TY_CUDA_ABI_CUBLAS_H

#include <stddef.h>

typedef int cublasStatus_t;
typedef struct cublasContext *cublasHandle_t;

enum {
    MAJOR_VERSION = 0,
    MINOR_VERSION = 1,
    PATCH_LEVEL = 2,

    CUBLAS_FILL_MODE_LOWER = 0,
    CUBLAS_FILL_MODE_UPPER = 1,
    CUBLAS_DIAG_NON_UNIT = 0,
    CUBLAS_DIAG_UNIT = 1,
    CUBLAS_SIDE_LEFT = 0,
    CUBLAS_SIDE_RIGHT = 1,
    CUBLAS_OP_N = 0,
    CUBLAS_OP_T = 1,
};

// clang-format off
#define TY_CUBLAS_OF_TYPE(X, T) \
    X(cublasStatus_t, cublas##T##gemm_v2, \
      (cublasHandle_t, int, int, int, int, int, const void *, const void *, int, const void *, int, const void *, \
       void *, int)) \
    X(cublasStatus_t, cublas##T##trsm_v2, \
      (cublasHandle_t, int, int, int, int, int, int, const void *, const void *, int, void *, int)) \
    X(cublasStatus_t, cublas##T##trsmBatched, \
      (cublasHandle_t, int, int, int, int, int, int, const void *, const void *, int, void *, int, int)) \
    X(cublasStatus_t, cublas##T##getrfBatched, (cublasHandle_t, int, void *, int, int *, int *, int))

#define TY_CUBLAS_CALLS(X) \
    X(cublasStatus_t, cublasGetProperty, (int, int *)) \
    X(cublasStatus_t, cublasCreate_v2, (cublasHandle_t *)) \
    X(cublasStatus_t, cublasSetStream_v2, (cublasHandle_t, void *)) \
    X(cublasStatus_t, cublasSetWorkspace_v2, (cublasHandle_t, void *, size_t)) \
    TY_CUBLAS_OF_TYPE(X, S) TY_CUBLAS_OF_TYPE(X, D) TY_CUBLAS_OF_TYPE(X, C) TY_CUBLAS_OF_TYPE(X, Z)
// clang-format on

#endif
