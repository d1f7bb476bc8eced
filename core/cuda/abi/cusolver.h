/* The part of cuSOLVER's interface that Tycho uses. Checked against <cusolverDn.h>. */
#ifndef TY_CUDA_ABI_CUSOLVER_H
#define TY_CUDA_ABI_CUSOLVER_H

#include <stddef.h>
#include <stdint.h>

typedef int cusolverStatus_t;
typedef struct cusolverDnContext *cusolverDnHandle_t;
typedef struct cusolverDnParams *cusolverDnParams_t;
typedef struct gesvdjInfo *gesvdjInfo_t;

enum {
    CUDA_R_32F = 0,
    CUDA_R_64F = 1,
    CUDA_C_32F = 4,
    CUDA_C_64F = 5,

    CUSOLVER_EIG_MODE_NOVECTOR = 0,
    CUSOLVER_EIG_MODE_VECTOR = 1,
};

// clang-format off
#define TY_CUSOLVER_OF_TYPE(X, T) \
    X(cusolverStatus_t, cusolverDn##T##potrfBatched, (cusolverDnHandle_t, int, int, void *, int, int *, int)) \
    X(cusolverStatus_t, cusolverDn##T##getrf_bufferSize, (cusolverDnHandle_t, int, int, void *, int, int *)) \
    X(cusolverStatus_t, cusolverDn##T##getrf, (cusolverDnHandle_t, int, int, void *, int, void *, int *, int *)) \
    X(cusolverStatus_t, cusolverDn##T##gesvdj_bufferSize, \
      (cusolverDnHandle_t, int, int, int, int, void *, int, void *, void *, int, void *, int, int *, gesvdjInfo_t)) \
    X(cusolverStatus_t, cusolverDn##T##gesvdj, \
      (cusolverDnHandle_t, int, int, int, int, void *, int, void *, void *, int, void *, int, void *, int, int *, \
       gesvdjInfo_t)) \
    X(cusolverStatus_t, cusolverDn##T##gesvdjBatched_bufferSize, \
      (cusolverDnHandle_t, int, int, int, void *, int, void *, void *, int, void *, int, int *, gesvdjInfo_t, int)) \
    X(cusolverStatus_t, cusolverDn##T##gesvdjBatched, \
      (cusolverDnHandle_t, int, int, int, void *, int, void *, void *, int, void *, int, void *, int, int *, \
       gesvdjInfo_t, int))

/* A routine of any element type, which is told how much workspace it has on the device and on the host. */
#define TY_CUSOLVER_GENERIC(X, name, ...) \
    X(cusolverStatus_t, cusolverDnX##name##_bufferSize, (cusolverDnHandle_t, __VA_ARGS__, size_t *, size_t *)) \
    X(cusolverStatus_t, cusolverDnX##name, (cusolverDnHandle_t, __VA_ARGS__, void *, size_t, void *, size_t, int *))

#define TY_CUSOLVER_CALLS(X) \
    X(cusolverStatus_t, cusolverGetProperty, (int, int *)) \
    X(cusolverStatus_t, cusolverDnCreate, (cusolverDnHandle_t *)) \
    X(cusolverStatus_t, cusolverDnSetStream, (cusolverDnHandle_t, void *)) \
    X(cusolverStatus_t, cusolverDnCreateGesvdjInfo, (gesvdjInfo_t *)) \
    X(cusolverStatus_t, cusolverDnDestroyGesvdjInfo, (gesvdjInfo_t)) \
    X(cusolverStatus_t, cusolverDnXsyevBatched_bufferSize, \
      (cusolverDnHandle_t, cusolverDnParams_t, int, int, int64_t, int, void *, int64_t, int, void *, int, size_t *, \
       size_t *, int64_t)) \
    X(cusolverStatus_t, cusolverDnXsyevBatched, \
      (cusolverDnHandle_t, cusolverDnParams_t, int, int, int64_t, int, void *, int64_t, int, void *, int, void *, \
       size_t, void *, size_t, int *, int64_t)) \
    TY_CUSOLVER_GENERIC(X, potrf, cusolverDnParams_t, int, int64_t, int, void *, int64_t, int) \
    TY_CUSOLVER_GENERIC(X, geqrf, cusolverDnParams_t, int64_t, int64_t, int, void *, int64_t, int, void *, int) \
    TY_CUSOLVER_GENERIC(X, syevd, cusolverDnParams_t, int, int, int64_t, int, void *, int64_t, int, void *, int) \
    TY_CUSOLVER_GENERIC(X, geev, cusolverDnParams_t, int, int, int64_t, int, void *, int64_t, int, void *, int, \
                        void *, int64_t, int, void *, int64_t, int) \
    TY_CUSOLVER_OF_TYPE(X, S) TY_CUSOLVER_OF_TYPE(X, D) TY_CUSOLVER_OF_TYPE(X, C) TY_CUSOLVER_OF_TYPE(X, Z)
// clang-format on

#endif
