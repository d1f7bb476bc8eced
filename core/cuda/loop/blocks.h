/* Chooses a plan's threads, lanes, trips and splits. */
#ifndef TY_CUDA_LOOP_BLOCKS_H
#define TY_CUDA_LOOP_BLOCKS_H

#include "cuda/loop/plan.h"

/* What a loop's groups sweep, and why. */
typedef enum {
    TY_SWEEP_ALL,        /* everything: one group */
    TY_SWEEP_REDUCED,    /* the reduced dimensions */
    TY_SWEEP_SUMMED,     /* the same, which are rows whose columns are summed too */
    TY_SWEEP_ROWS,       /* the rows of a matrix, so that each thread keeps its columns' parameters */
    TY_SWEEP_TRANSPOSED, /* the dimension along which an operand is dense, so that a warp covers a patch */
    TY_SWEEP_IN_ORDER,   /* those along which puts may meet, with one lane, so that they come in order */
} ty_sweep;

/* `element_bytes` is that of the widest streamed operand. */
void ty_shape_blocks(ty_kernel_plan *plan, ty_sweep sweep, const ty_execution *execution,
                     size_t element_bytes);

/* Then a thread has registers for the sums of 12 columns, not 16. */
static inline bool ty_has_many_sums(const ty_program *program)
{
    return __builtin_popcount(program->summed_outputs) > 2;
}

#endif
