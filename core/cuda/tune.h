/* Chooses among ways to run a task by timing them. */
#ifndef TY_CUDA_TUNE_H
#define TY_CUDA_TUNE_H

#include "cuda/gpu.h"

/* Runs the task in way number `candidate`, as a backend would: it is warmed up, then captured. */
typedef ty_status (*ty_cuda_candidate)(const ty_task *, ty_execution *, int candidate, void *context);

/* Times candidates 0 to count - 1 on a copy of the task whose operands are temporary, with the same layouts
 * and alignments, so it is safe in a warm-up. Candidates that fail are passed over, and a later one must
 * win clearly. Gives -1 when nothing can be timed, as under capture or for want of memory. */
int ty_cuda_fastest(const ty_task *task, const ty_execution *execution, int count, ty_cuda_candidate run,
                    void *context);

#endif
