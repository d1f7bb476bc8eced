/* Small products, by kernels/small_matmul.cu. It starts sooner than cuBLASLt's kernels,
 * minds no odd size, and has every epilogue; but it is compiled for each size, which pays only in a replayed
 * step. */
#ifndef TY_CUDA_BLAS_SMALL_H
#define TY_CUDA_BLAS_SMALL_H

#include "backend/task.h"

/* How the work is divided. */
typedef struct {
    int down, across; /* a block's tiles */
    int sharers;      /* warps for each tile */
    int splits;       /* blocks for each tile: 1, 2, 4 or 8 */
    bool clustered;
} ty_tiling;

bool ty_small_matmul_suits(const ty_task *task);
ty_tiling ty_choose_tiling(const ty_task *task);
ty_status ty_run_small_matmul(const ty_task *task, ty_tiling tiling, ty_execution *execution);

#endif
