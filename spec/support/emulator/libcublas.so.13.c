/* A cuBLAS made of OpenBLAS. Its scale factors must stay where they are until the work has run. */
#include "cuda/abi/cublas.h"

#include "lapack.h"

#define DECLARE(result, name, parameters) result name parameters;
TY_CUBLAS_CALLS(DECLARE)

int cublasGetProperty(int property, int *value)
{
    *value = property == MAJOR_VERSION ? 13 : 0;
    return 0;
}

int cublasCreate_v2(cublasHandle_t *handle)
{
    static _Thread_local void *stream;
    *handle = (cublasHandle_t)&stream;
    return 0;
}

int cublasSetStream_v2(cublasHandle_t handle, void *stream)
{
    *(void **)handle = stream;
    return 0;
}

int cublasSetWorkspace_v2(cublasHandle_t handle, void *workspace, size_t bytes)
{
    return !handle || !workspace || !bytes;
}

#define TRIANGLE N("LU"[fill]), N("NT"[op]), N("NU"[diagonal])
#define ROUTINES(T, type) \
    int cublas##T##gemm_v2(cublasHandle_t handle, int op_a, int op_b, int m, int n, int k, \
                           const void *alpha, const void *a, int lda, const void *b, int ldb, \
                           const void *beta, void *c, int ldc) \
    { \
        return LAPACK(type, "gemm", 1, N("NT"[op_a]), N("NT"[op_b]), N(m), N(n), N(k), AT(alpha, 0), \
                      AT(a, 0), N(lda), AT(b, 0), N(ldb), AT(beta, 0), AT(c, 0), N(ldc)); \
    } \
    int cublas##T##trsm_v2(cublasHandle_t handle, int side, int fill, int op, int diagonal, int m, int n, \
                           const void *alpha, const void *a, int lda, void *b, int ldb) \
    { \
        return LAPACK(type, "trsm", 1, N("LR"[side]), TRIANGLE, N(m), N(n), AT(alpha, 0), AT(a, 0), N(lda), \
                      AT(b, 0), N(ldb)); \
    } \
    int cublas##T##trsmBatched(cublasHandle_t handle, int side, int fill, int op, int diagonal, int m, \
                               int n, const void *alpha, const void *a, int lda, void *b, int ldb, \
                               int count) \
    { \
        return LAPACK(type, "trsm", count, N("LR"[side]), TRIANGLE, N(m), N(n), AT(alpha, 0), EACH_OF (a), \
                      N(lda), EACH_OF (b), N(ldb)); \
    } \
    int cublas##T##getrfBatched(cublasHandle_t handle, int n, void *a, int lda, int *pivots, int *info, \
                                int count) \
    { \
        return LAPACK(type, "getrf", count, N(n), N(n), EACH_OF (a), N(lda), \
                      {pivots ? MEMORY : WORKSPACE, 0, pivots, n * sizeof(int)}, AT(info, sizeof(int))); \
    }
FOR_EACH_TYPE(ROUTINES)
