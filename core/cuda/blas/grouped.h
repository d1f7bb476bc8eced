/* The GROUPED_MATMUL kernel. */
#ifndef TY_CUDA_BLAS_GROUPED_H
#define TY_CUDA_BLAS_GROUPED_H

#include "backend/task.h"

ty_status ty_cuda_grouped_matmul(const ty_task *task, ty_execution *execution);
bool ty_cuda_grouped_matmul_supports(const ty_task *task);

#endif
