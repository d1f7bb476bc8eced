/* LINALG, on cuSOLVER and cuBLAS. */
#ifndef TY_CUDA_LINALG_LINALG_H
#define TY_CUDA_LINALG_LINALG_H

#include "cuda/gpu.h"

extern ty_cuda_library ty_cublas_library, ty_cusolver_library;

ty_status ty_cuda_linalg(const ty_task *task, ty_execution *execution);

#endif
