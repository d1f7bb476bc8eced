/* Large half-precision matmuls whose rows are not 16-byte aligned, such as logits over a vocabulary of
 * 50257. The tensor cores' fast kernels cannot read those, so they run on padded copies. */
#ifndef TY_CUDA_BLAS_PADDED_H
#define TY_CUDA_BLAS_PADDED_H

#include "backend/task.h"

/* The backend's `matmul_padding`. What is still unaligned after it, the two below pad for one task. */
int64_t ty_cuda_matmul_padding(ty_dtype dtype, int64_t m, int64_t k, int64_t n);

bool ty_padded_matmul_suits(const ty_task *task);
ty_status ty_run_padded_matmul(const ty_task *task, ty_execution *execution);

#endif
