/* Quantised and grouped matmuls as MATMULs, which the other passes know. */
#include "cuda/blas/grouped.h"
#include "cuda/blas/quantized_matvec.h"
#include "cuda/passes/passes.h"

static bool restate(const ty_task *task, ty_task *matmul, ty_operand *operand)
{
    if (task->kernel == TY_KERNEL_GROUPED_MATMUL)
        return !task->as.grouped.splits_sums && ty_as_large_matmul(task, matmul, operand);
    return task->kernel == TY_KERNEL_QUANTIZED_MATMUL && ty_as_quantized_matvec(task, matmul, operand);
}

void ty_restate_matmuls(ty_graph *graph)
{
    for (int at = 0; at < graph->count && !ty_failure(); at++) {
        ty_step *step = graph->order[at];
        ty_operand operand[TY_MATMUL_OPERANDS + 1];
        ty_task matmul;
        if (ty_is_cuda_step(step) && restate(&step->task, &matmul, operand))
            ty_replace_step(graph, step, ty_new_step(graph, &matmul, step, NULL));
    }
}
