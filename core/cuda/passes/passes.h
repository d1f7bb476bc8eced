/* The passes that the GPU's backend offers to graph/. */
#ifndef TY_CUDA_PASSES_PASSES_H
#define TY_CUDA_PASSES_PASSES_H

#include "cuda/backend.h"
#include "graph/passes.h"

extern const ty_pass ty_cuda_passes[];

/* Turns convolutions into matmuls where they can be. */
void ty_restate_convolutions(ty_graph *graph);
/* Turns pooling into loops where it can. */
void ty_restate_pools(ty_graph *graph);
/* Hands attention the writes to its KV cache. */
void ty_fold_appending(ty_graph *graph);
/* Turns grouped matmuls, and quantised ones of a few rows, into MATMULs, which can be joined and take
 * programs. */
void ty_restate_matmuls(ty_graph *graph);
/* Makes one of the matmuls of a few rows that share an input. */
void ty_join_matvecs(ty_graph *graph);
/* Hands matmuls of a few rows the loop in front, such as a norm. */
void ty_fold_prologues(ty_graph *graph);
/* Gives loops that reduce their large operands in one order, by copies. */
void ty_separate_transposes(ty_graph *graph);
/* Hands loops over rows the sums of their columns. */
void ty_fold_column_sums(ty_graph *graph);
/* Hands matmuls the sums that a batch norm, or its gradient, takes of their results. */
void ty_fold_statistics(ty_graph *graph);
/* Passes on a bit for each element that is only compared with a constant. */
void ty_pack_masks(ty_graph *graph);
/* Runs like loops over many parameters, or their gradients, as one kernel. */
void ty_batch_loops(ty_graph *graph);
/* Makes one of the larger matmuls that share a factor, such as q, k and v, or a gate's two. */
void ty_join_siblings(ty_graph *graph);
/* Finishes many layers' sums of columns in one kernel. */
void ty_gather_late_sums(ty_graph *graph);
/* Tells matmuls and attention which operands no other step writes. */
void ty_mark_read_only(ty_graph *graph);
/* Tells loops which operands no step uses again soon. */
void ty_mark_passing(ty_graph *graph);

/* Whether the operand holds what it held before the graph ran, whenever other steps run. */
bool ty_is_read_only(const ty_step *step, int operand);

/* A graph may hold other devices' steps too. */
static inline bool ty_is_cuda_step(const ty_step *step)
{
    return step && step->task.device->backend == &ty_cuda_backend;
}

#endif
