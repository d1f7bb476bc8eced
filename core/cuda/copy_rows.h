#ifndef TY_CUDA_COPY_ROWS_H
#define TY_CUDA_COPY_ROWS_H

#include "backend/task.h"

ty_status ty_cuda_copy_rows(const ty_task *task, ty_execution *execution);
bool ty_cuda_copy_rows_supports(const ty_task *task);

#endif
