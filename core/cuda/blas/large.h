/* Large matmuls with an activation, its gradient or sums of the result, by kernels/large_matmul.cu.
 * cuBLASLt's kernels for those leave the tensor cores idle during the epilogue. */
#ifndef TY_CUDA_BLAS_LARGE_H
#define TY_CUDA_BLAS_LARGE_H

#include "backend/task.h"

/* Both take MATMUL and SUMMED_MATMUL. */
/* Whether the GPU has the copy engine and the matmul instructions of compute capability 9.0. */
bool ty_cuda_has_wgmma(const ty_device *device);
bool ty_large_matmul_suits(const ty_task *task);
ty_status ty_run_large_matmul(const ty_task *task, ty_execution *execution);

#endif
