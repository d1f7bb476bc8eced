/* Chooses the build of simd/attention.c and simd/recurrence.c to run. */
#include "cpu/sequence.h"

#include "cpu/gemm.h"

ty_status ty_cpu_attention(const ty_task *task, ty_execution *execution)
{
    TY_TRY(ty_gemm_prepare(TY_FLOAT32));
    return TY_SIMD_BEST(ty_attention_tiles)(task, execution);
}

bool ty_cpu_attention_supports(const ty_task *task)
{
    return task->operand[TY_ATTENTION_Q].dtype == TY_FLOAT32;
}

ty_status ty_cpu_recurrence(const ty_task *task, ty_execution *execution)
{
    TY_TRY(ty_gemm_prepare(TY_FLOAT32));
    return TY_SIMD_BEST(ty_recurrence_panels)(task, execution);
}
