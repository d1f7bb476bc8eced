/* cuBLAS and cuSOLVER, opened on first use. */
#ifndef TY_CUDA_LINALG_LIBRARIES_H
#define TY_CUDA_LINALG_LIBRARIES_H

#include "cuda/abi/cublas.h"
#include "cuda/abi/cusolver.h"
#include "cuda/linalg/linalg.h"

typedef struct {
    TY_CUBLAS_CALLS(TY_CUDA_POINTER)
} ty_cublas_calls;

typedef struct {
    TY_CUSOLVER_CALLS(TY_CUDA_POINTER)
} ty_cusolver_calls;

extern ty_cublas_calls ty_cublas;
extern ty_cusolver_calls ty_cusolver;

/* Each gives this thread's handle, set to queue work on the execution's stream. */
ty_status ty_cublas_handle(ty_execution *execution, cublasHandle_t *handle);
ty_status ty_cusolver_handle(const ty_execution *execution, cusolverDnHandle_t *handle);

/* Records the failure of a call of either library. */
ty_status ty_solver_check(int status, const char *call);

#endif
