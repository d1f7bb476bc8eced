/* The GPU's SCAN, SORT and NONZERO. */
#ifndef TY_CUDA_ORDERING_H
#define TY_CUDA_ORDERING_H

#include "backend/task.h"

ty_status ty_cuda_scan(const ty_task *task, ty_execution *execution);
ty_status ty_cuda_sort(const ty_task *task, ty_execution *execution);
ty_status ty_cuda_nonzero(const ty_task *task, ty_execution *execution);

#endif
