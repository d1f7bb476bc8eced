/* The GROUPED_MATMUL kernel. */
#ifndef TY_CUDA_BLAS_GROUPED_H
#define TY_CUDA_BLAS_GROUPED_H

#include "backend/task.h"
#include "cuda/kernels/grouped_matmul.h"

ty_status ty_cuda_grouped_matmul(const ty_task *task, ty_execution *execution);
bool ty_cuda_grouped_matmul_supports(const ty_task *task);

/* The task as a MATMUL with `groups`. False unless the kernel for large matmuls takes it. */
bool ty_as_large_matmul(const ty_task *grouped, ty_task *matmul, ty_operand operand[TY_MATMUL_OPERANDS + 1]);
/* As kernels get them. No end may pass `limit`. */
ty_groups ty_kernel_groups(const ty_device *device, const ty_operand *ends, int64_t limit);

#endif
