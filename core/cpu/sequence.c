/* Chooses the build of the attention and recurrent kernels in simd/ to run. */
#include "cpu/sequence.h"

#include "cpu/gemm.h"

ty_status ty_cpu_attention(const ty_task *task, ty_execution *execution)
{
    bool few_queries = task->operand[TY_ATTENTION_Q].size[2] <= 3; /* a tile's lanes would lie idle */
    if (few_queries && task->kernel == TY_KERNEL_ATTENTION && task->as.attention.dropout == 0)
        return TY_SIMD_BEST(ty_attention_rows)(task, execution);
    return TY_SIMD_BEST(ty_attention_tiles)(task, execution);
}

bool ty_cpu_attention_supports(const ty_task *task)
{
    const ty_operand *x = task->operand;
    return x[TY_ATTENTION_Q].dtype == TY_FLOAT32 && x[TY_ATTENTION_K].size[2] <= INT32_MAX &&
           !task->as.attention.draws_each && !task->as.attention.mask_grad &&
           (task->kernel == TY_KERNEL_ATTENTION || x[TY_ATTENTION_K].dtype == TY_FLOAT32);
}

ty_status ty_cpu_recurrence(const ty_task *task, ty_execution *execution)
{
    TY_TRY(ty_gemm_prepare(TY_FLOAT32));
    return TY_SIMD_BEST(ty_recurrence_panels)(task, execution);
}
