/* The GPU's SCAN, SORT, NONZERO and TALLY. */
#ifndef TY_CUDA_ORDERING_H
#define TY_CUDA_ORDERING_H

#include "backend/task.h"

ty_status ty_cuda_scan(const ty_task *task, ty_execution *execution);
bool ty_cuda_scan_supports(const ty_task *task);
ty_status ty_cuda_tally(const ty_task *task, ty_execution *execution);
bool ty_cuda_tally_supports(const ty_task *task);
ty_status ty_cuda_sort(const ty_task *task, ty_execution *execution);
ty_status ty_cuda_nonzero(const ty_task *task, ty_execution *execution);

#endif
