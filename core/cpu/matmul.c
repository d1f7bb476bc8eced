#include "cpu/gemm.h"
#include "cpu/kernels.h"

#include <string.h>

bool ty_cpu_supports_matmul(const ty_task *task)
{
    return !ty_is_half(task->operand[TY_MATMUL_A].dtype) && !task->as.matmul.activation &&
           !task->operand[TY_MATMUL_A_SUMS].kind;
}

static char *matrix_at(const ty_operand *operand, int64_t batch)
{
    return (char *)ty_operand_data(operand) +
           batch * operand->stride[0] * (int64_t)ty_dtype_size(operand->dtype);
}

ty_status ty_cpu_matmul(const ty_task *task, ty_execution *execution)
{
    (void)execution;
    const ty_operand *a = &task->operand[TY_MATMUL_A], *b = &task->operand[TY_MATMUL_B];
    const ty_operand *out = &task->operand[TY_MATMUL_OUT], *addend = &task->operand[TY_MATMUL_ADDEND];
    TY_TRY(ty_gemm_prepare(a->dtype));
    int64_t m = out->size[1], n = out->size[2];
    for (int64_t i = 0; i < out->size[0]; i++) {
        if (addend->kind)
            memmove(matrix_at(out, i), matrix_at(addend, i), (size_t)(m * n) * ty_dtype_size(a->dtype));
        ty_gemm_run(&(ty_gemm){a->dtype,
                               m,
                               n,
                               a->size[2],
                               {matrix_at(a, i), a->stride[1], a->stride[2]},
                               {matrix_at(b, i), b->stride[1], b->stride[2]},
                               NULL,
                               matrix_at(out, i),
                               n,
                               task->as.matmul.alpha,
                               addend->kind ? task->as.matmul.beta : 0,
                               ty_operand_data(&task->operand[TY_MATMUL_BIAS])});
    }
    return TY_OK;
}
