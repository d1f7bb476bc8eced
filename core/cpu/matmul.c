/* MATMUL. */
#include "cpu/blas.h"
#include "cpu/kernels.h"
#include "cpu/parallel.h"

bool ty_cpu_supports_matmul(const ty_task *task)
{
    ty_dtype dtype = task->operand[TY_MATMUL_A].dtype;
    bool sums = task->operand[TY_MATMUL_A_SUMS].kind != TY_ABSENT;
    /* The sums are cheap while a transposed a, such as a layer's gradient, is being packed. */
    if (sums && (task->operand[TY_MATMUL_A].stride[1] != 1 || task->operand[TY_MATMUL_OUT].size[0] != 1))
        return false;
    return ty_gemm_is_own(dtype) || (!ty_is_half(dtype) && !sums && !task->as.matmul.activation);
}

static ty_matrix matrix_of(const ty_operand *x, int64_t batch)
{
    return (ty_matrix){ty_element_after(ty_operand_data(x), batch * x->stride[0], x->dtype), x->stride[1],
                       x->stride[2]};
}

static ty_gemm matmul_of(const ty_task *task, int64_t batch)
{
    const ty_operand *operand = task->operand, *a = &operand[TY_MATMUL_A], *out = &operand[TY_MATMUL_OUT];
    ty_gemm matmul = {a->dtype,
                      out->size[1],
                      out->size[2],
                      a->size[2],
                      matrix_of(a, batch),
                      matrix_of(&operand[TY_MATMUL_B], batch),
                      .c = ty_operand_data(out),
                      .c_stride = out->size[2],
                      .alpha = task->as.matmul.alpha,
                      .beta = operand[TY_MATMUL_ADDEND].kind ? task->as.matmul.beta : 0,
                      .bias = ty_operand_data(&operand[TY_MATMUL_BIAS]),
                      .addend = ty_operand_data(&operand[TY_MATMUL_ADDEND]),
                      .activation = task->as.matmul.activation,
                      .before = ty_operand_data(&operand[TY_MATMUL_BEFORE]),
                      .grad_at = ty_operand_data(&operand[TY_MATMUL_GRAD_AT]),
                      .a_sums = ty_operand_data(&operand[TY_MATMUL_A_SUMS])};
    ty_gemm_shift_result(&matmul, batch * matmul.m * matmul.n);
    return matmul;
}

static void multiply_batches(void *task, int64_t first, int64_t end, int worker)
{
    (void)worker;
    for (int64_t batch = first; batch < end; batch++) {
        ty_gemm matmul = matmul_of(task, batch);
        ty_gemm_run(&matmul);
    }
}

ty_status ty_cpu_matmul(const ty_task *task, ty_execution *execution)
{
    (void)execution;
    ty_gemm first = matmul_of(task, 0);
    TY_TRY(ty_gemm_prepare(first.dtype));
    if (!ty_gemm_is_own(first.dtype))
        TY_TRY(ty_blas_check(&first));
    /* Threads take whole matmuls while there is one for each, and share those that remain. */
    int64_t batches = task->operand[TY_MATMUL_OUT].size[0];
    double cost = ty_gemm_nanoseconds(&first);
    int64_t whole = batches - batches % ty_workers_for_time((double)batches * cost);
    ty_parallel_for(whole, cost, multiply_batches, (void *)task);
    multiply_batches((void *)task, whole, batches, 0);
    return TY_OK;
}
