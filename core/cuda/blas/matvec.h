/* Matmuls of a few rows, by kernels/matvec.cu. */
#ifndef TY_CUDA_BLAS_MATVEC_H
#define TY_CUDA_BLAS_MATVEC_H

#include "backend/task.h"
#include "cuda/kernels/grouped_matmul.h"

bool ty_matvec_suits(const ty_task *task);
/* With `groups`, each batch of a is one row of a grouped matmul, and meets its group's batch of b. */
ty_status ty_run_matvec(const ty_task *task, const ty_groups *groups, ty_execution *execution);

/* ---- Shared with quantized_matvec.c ---- */

/* Whether a kernel for a few rows can do all that the task does besides multiplying. */
bool ty_programs_suit_matvec(const ty_task *task);
/* Whether the weights may load before earlier kernels have ended. */
bool ty_has_read_only_factors(const ty_task *task, const ty_execution *execution);

#endif
