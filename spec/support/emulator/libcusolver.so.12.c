/* A cuSOLVER made of OpenBLAS. It always pivots, so LU factors without pivots are right only where none is
 * due. */
#include "cuda/abi/cusolver.h"

#include "lapack.h"

#include <string.h>

#pragma GCC diagnostic ignored "-Wunused-parameter"

#define DECLARE(result, name, parameters) result name parameters;
TY_CUSOLVER_CALLS(DECLARE)

int cusolverGetProperty(int property, int *value)
{
    *value = property ? 0 : 12;
    return 0;
}

int cusolverDnCreate(cusolverDnHandle_t *handle)
{
    static _Thread_local void *stream;
    *handle = (cusolverDnHandle_t)&stream;
    return 0;
}

int cusolverDnSetStream(cusolverDnHandle_t handle, void *stream)
{
    *(void **)handle = stream;
    return 0;
}

int cusolverDnCreateGesvdjInfo(gesvdjInfo_t *settings)
{
    return 0;
}

int cusolverDnDestroyGesvdjInfo(gesvdjInfo_t settings)
{
    return 0;
}

static size_t part_size(char type)
{
    return type == 'S' || type == 'C' ? 4 : 8;
}

static size_t element_size(char type)
{
    return part_size(type) * (type == 'C' || type == 'Z' ? 2 : 1);
}

/* The routines that call this are never captured, so LAPACK's V^H is there at once. */
static int svd(cusolverDnHandle_t handle, char type, int mode, int thin, int m, int n, char *a, char *s,
               char *u, char *v, int *info, int count)
{
    size_t size = element_size(type), k = m < n ? m : n, columns = thin ? k : (size_t)n;
    char *vh = malloc(columns * n * size);
    for (int item = 0; item < count; item++, a += size * m * n, s += part_size(type) * k, u += size * m * m) {
        call c = {"",
                  1,
                  {N(!mode  ? 'N'
                     : thin ? 'S'
                            : 'A'),
                   N(m), N(n), AT(a, 0), N(m), AT(s, 0), AT(u, 0), N(m), AT(vh, 0), N(columns), WORK, SPARE,
                   SPARE}};
        c.given[size == part_size(type) ? 13 : 14] = (argument)AT(info + item, 0);
        queue_call(handle, type, "gesdd", c);
        for (size_t i = 0; mode && i < columns * n; i++, v += size) {
            memcpy(v, vh + (i % n * columns + i / n) * size, size);
            v[size - 1] ^= size == part_size(type) ? 0 : (char)0x80;
        }
    }
    free(vh);
    return 0;
}

#define SIZE(name, ...) \
    int name##_bufferSize(cusolverDnHandle_t handle, __VA_ARGS__) \
    { \
        *length = 64; \
        return 0; \
    }
#define SVD int m, int n, void *a, int lda, void *s, void *u, int ldu, void *v, int ldv
#define ROUTINES(T, type) \
    SIZE(cusolverDn##T##getrf, int m, int n, void *a, int lda, int *length) \
    SIZE(cusolverDn##T##gesvdj, int mode, int thin, SVD, int *length, gesvdjInfo_t settings) \
    SIZE(cusolverDn##T##gesvdjBatched, int mode, SVD, int *length, gesvdjInfo_t settings, int count) \
    int cusolverDn##T##potrfBatched(cusolverDnHandle_t handle, int fill, int n, void *a, int lda, int *info, \
                                    int count) \
    { \
        return LAPACK(type, "potrf", count, N("LU"[fill]), N(n), EACH_OF (a), N(lda), \
                      AT(info, sizeof(int))); \
    } \
    int cusolverDn##T##getrf(cusolverDnHandle_t handle, int m, int n, void *a, int lda, void *work, \
                             int *pivots, int *info) \
    { \
        return LAPACK(type, "getrf", 1, N(m), N(n), AT(a, 0), N(lda), \
                      {pivots ? MEMORY : WORKSPACE, 0, pivots}, AT(info, 0)); \
    } \
    int cusolverDn##T##gesvdj(cusolverDnHandle_t handle, int mode, int thin, SVD, void *work, int length, \
                              int *info, gesvdjInfo_t settings) \
    { \
        return svd(handle, type, mode, thin, m, n, a, s, u, v, info, 1); \
    } \
    int cusolverDn##T##gesvdjBatched(cusolverDnHandle_t handle, int mode, SVD, void *work, int length, \
                                     int *info, gesvdjInfo_t settings, int count) \
    { \
        return m > 32 || n > 32 || svd(handle, type, mode, 0, m, n, a, s, u, v, info, count); \
    }
FOR_EACH_TYPE(ROUTINES)

/* ---- Routines of any element type ---- */

#define TYPE "SD..CZ"[type]
#define MATRIX int type, void *a, int64_t lda
#define WORKSPACES void *work, size_t bytes, void *host_work, size_t host_bytes, int *info
#define GENERIC(name, ...) \
    SIZE(cusolverDnX##name, __VA_ARGS__, size_t *length, size_t *host_bytes) \
    int cusolverDnX##name(cusolverDnHandle_t handle, __VA_ARGS__, WORKSPACES)

GENERIC(potrf, cusolverDnParams_t params, int fill, int64_t n, MATRIX, int math)
{
    return LAPACK(TYPE, "potrf", 1, N("LU"[fill]), N(n), AT(a, 0), N(lda), AT(info, 0));
}

GENERIC(geqrf, cusolverDnParams_t params, int64_t m, int64_t n, MATRIX, int tau_type, void *tau, int math)
{
    return LAPACK(TYPE, "geqrf", 1, N(m), N(n), AT(a, 0), N(lda), AT(tau, 0), WORK, AT(info, 0));
}

#define HERMITIAN \
    cusolverDnParams_t params, int mode, int fill, int64_t n, MATRIX, int w_type, void *w, int math

SIZE(cusolverDnXsyevBatched, HERMITIAN, size_t *length, size_t *host_bytes, int64_t count)
int cusolverDnXsyevBatched(cusolverDnHandle_t handle, HERMITIAN, WORKSPACES, int64_t count)
{
    call c = {"",
              (int)count,
              {N("NV"[mode]), N("LU"[fill]), N(n), AT(a, element_size(TYPE) * n * n), N(lda),
               AT(w, part_size(TYPE) * n), WORK, SPARE}};
    c.given[type == w_type ? 8 : 9] = (argument)AT(info, sizeof(int));
    return queue_call(handle, TYPE, type == w_type ? "syev" : "heev", c);
}

GENERIC(syevd, HERMITIAN)
{
    return cusolverDnXsyevBatched(handle, params, mode, fill, n, type, a, lda, w_type, w, math, work, bytes,
                                  host_work, host_bytes, info, 1);
}

GENERIC(geev, cusolverDnParams_t params, int left_mode, int mode, int64_t n, MATRIX, int w_type, void *w,
        int left_type, void *left, int64_t ldl, int right_type, void *right, int64_t ldr, int math)
{
    if (type >= CUDA_C_32F)
        return LAPACK(TYPE, "geev", 1, N('N'), N("NV"[mode]), N(n), AT(a, 0), N(lda), AT(w, 0), SPARE, N(1),
                      AT(right, 0), N(ldr), WORK, SPARE, AT(info, 0));
    return LAPACK(TYPE, "geev", 1, N('N'), N("NV"[mode]), N(n), AT(a, 0), N(lda), AT(w, 0),
                  AT((char *)w + part_size(TYPE) * n, 0), SPARE, N(1), AT(right, 0), N(ldr), WORK,
                  AT(info, 0));
}
