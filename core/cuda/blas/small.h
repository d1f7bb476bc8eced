/* Small matmuls, by kernels/small_matmul.cu. It ends sooner than cuBLASLt's kernels, minds no odd size and
 * has every epilogue; but it is compiled for each size, which pays only in a replayed step. */
#ifndef TY_CUDA_BLAS_SMALL_H
#define TY_CUDA_BLAS_SMALL_H

#include "backend/task.h"

bool ty_small_matmul_suits(const ty_task *task);
ty_status ty_run_small_matmul(const ty_task *task, ty_execution *execution);

#endif
