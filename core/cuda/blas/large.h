/* Large matmuls with groups, further terms, an epilogue or sums of the result, by kernels/large_matmul.cu.
 * cuBLASLt's few epilogues leave the tensor cores idle. */
#ifndef TY_CUDA_BLAS_LARGE_H
#define TY_CUDA_BLAS_LARGE_H

#include "backend/task.h"

bool ty_large_matmul_suits(const ty_task *task);
ty_status ty_run_large_matmul(const ty_task *task, ty_execution *execution);

#endif
