/* The GPU's kernels for quantised tensors. */
#ifndef TY_CUDA_BLAS_QUANTIZED_H
#define TY_CUDA_BLAS_QUANTIZED_H

#include "backend/task.h"

ty_status ty_cuda_quantize(const ty_task *task, ty_execution *execution);
ty_status ty_cuda_dequantize(const ty_task *task, ty_execution *execution);
bool ty_cuda_grouped_quantized_matmul_supports(const ty_task *task);
/* Grouped or not. */
ty_status ty_cuda_quantized_matmul(const ty_task *task, ty_execution *execution);

#endif
