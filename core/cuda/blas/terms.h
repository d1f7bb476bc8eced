/* A sum of matmuls as plain ones: one for the terms whose factors lie side by side, and one for each other.
 */
#ifndef TY_CUDA_BLAS_TERMS_H
#define TY_CUDA_BLAS_TERMS_H

#include "backend/task.h"

bool ty_plain_terms_suit(const ty_task *task);
/* How many matmuls it would take. */
int ty_plain_term_count(const ty_task *task);
ty_status ty_run_plain_terms(const ty_task *task, ty_execution *execution);

#endif
