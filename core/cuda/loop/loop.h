/* The GPU's LOOP and EACH, which generate their kernels. */
#ifndef TY_CUDA_LOOP_LOOP_H
#define TY_CUDA_LOOP_LOOP_H

#include "backend/task.h"

ty_status ty_cuda_loop(const ty_task *task, ty_execution *execution);
ty_status ty_cuda_each(const ty_task *task, ty_execution *execution);
/* How many rows of partial sums a loop with summed outputs should leave. */
int ty_cuda_summing_blocks(const ty_task *task);

#endif
