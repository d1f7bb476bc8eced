/* Matmuls of 8-bit integers, by kernels/integer_matmul.cu. */
#ifndef TY_CUDA_BLAS_INTEGER_H
#define TY_CUDA_BLAS_INTEGER_H

#include "backend/task.h"

bool ty_cuda_integer_matmul_supports(const ty_task *task);
ty_status ty_cuda_integer_matmul(const ty_task *task, ty_execution *execution);

#endif
