/* Matmuls of a few rows, by kernels/matvec.cu. */
#ifndef TY_CUDA_BLAS_MATVEC_H
#define TY_CUDA_BLAS_MATVEC_H

#include "backend/task.h"

/* Both take MATMUL and NORMED_MATMUL. */
bool ty_matvec_suits(const ty_task *task);
ty_status ty_run_matvec(const ty_task *task, ty_execution *execution);

#endif
