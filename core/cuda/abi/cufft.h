/* The part of cuFFT's interface that Tycho uses. Checked against <cufftXt.h>. */
#ifndef TY_CUDA_ABI_CUFFT_H
#define TY_CUDA_ABI_CUFFT_H

#include <stddef.h>

typedef int cufftResult;
typedef int cufftType;
typedef int cufftHandle;

enum {
    CUFFT_SUCCESS = 0,
    CUFFT_ALLOC_FAILED = 2,
    CUFFT_INVALID_SIZE = 8,

    CUFFT_C2C = 0x29,
    CUFFT_R2C = 0x2a,
    CUFFT_C2R = 0x2c,
    CUFFT_Z2Z = 0x69,
    CUFFT_D2Z = 0x6a,
    CUFFT_Z2D = 0x6c,

    CUFFT_FORWARD = -1,
    CUFFT_INVERSE = 1,
};

// clang-format off
#define TY_CUFFT_CALLS(X) \
    X(cufftResult, cufftGetVersion, (int *)) \
    X(cufftResult, cufftCreate, (cufftHandle *)) \
    X(cufftResult, cufftDestroy, (cufftHandle)) \
    X(cufftResult, cufftSetAutoAllocation, (cufftHandle, int)) \
    X(cufftResult, cufftMakePlanMany64, (cufftHandle, int, long long *, long long *, long long, long long, \
                                         long long *, long long, long long, cufftType, long long, size_t *)) \
    X(cufftResult, cufftSetStream, (cufftHandle, void *)) \
    X(cufftResult, cufftSetWorkArea, (cufftHandle, void *)) \
    X(cufftResult, cufftXtExec, (cufftHandle, void *, void *, int))
// clang-format on

#endif
