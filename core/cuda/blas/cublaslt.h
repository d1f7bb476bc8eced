/* Matmuls by cuBLASLt. */
#ifndef TY_CUDA_BLAS_CUBLASLT_H
#define TY_CUDA_BLAS_CUBLASLT_H

#include "cuda/gpu.h"

extern ty_cuda_library ty_cublaslt_library;

/* Whether it runs this MATMUL task in one call. If the library is missing or fails, a failure is pending. */
bool ty_cublaslt_supports(const ty_task *task);
ty_status ty_cublaslt_run(const ty_task *task, ty_execution *execution);

#endif
