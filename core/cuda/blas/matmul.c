/* Sends matmuls that have a few rows or are small to our own kernels, and the rest to cuBLASLt. */
#include "cuda/blas/matmul.h"

#include "backend/builder.h"
#include "backend/matmul.h"
#include "base/pool.h"
#include "cuda/blas/cublaslt.h"
#include "cuda/blas/large.h"
#include "cuda/blas/matvec.h"
#include "cuda/blas/padded.h"
#include "cuda/blas/quantized_matvec.h"
#include "cuda/blas/small.h"
#include "cuda/blas/terms.h"
#include "cuda/loop/loop.h"

#include <string.h>

static ty_status add_bias(const ty_task *task, ty_execution *execution)
{
    const ty_operand *out = &task->operand[TY_MATMUL_OUT];
    ty_operand operand[] = {*out, task->operand[TY_MATMUL_BIAS], *out};
    for (int i = 0; i < TY_COUNT(operand); i++)
        operand[i].stride[0] = i == 1 ? 0 : out->size[2], operand[i].stride[1] = 1;
    int mark = ty_pool_mark();
    ty_dtype type = ty_math_dtype(out->dtype);
    ty_builder *builder = ty_new_builder();
    if (builder) {
        int matmul = ty_emit_load(builder, type, 0), bias = ty_emit_load(builder, type, 1);
        ty_emit_store(builder, 0, ty_emit(builder, TY_ADD, type, 0, matmul, bias, -1));
    }
    ty_task sum = {TY_KERNEL_LOOP, task->device, "add_bias", 2, 1, operand};
    sum.as.loop = (ty_loop_parameters){
        builder ? ty_finish_program(builder, 2, 1) : NULL, 2, 0, {ty_product(out->size, 2), out->size[2]}};
    ty_pool_drain(mark);
    return ty_failure() ? ty_failure() : ty_cuda_loop(&sum, execution);
}

/* cuBLASLt has no bias epilogue for some layouts. */
static ty_status run_with_separate_bias(const ty_task *task, ty_execution *execution)
{
    ty_operand operand[TY_MATMUL_OPERANDS];
    memcpy(operand, task->operand, sizeof operand);
    operand[TY_MATMUL_BIAS] = ty_operand_of(NULL);
    ty_task matmul = *task;
    matmul.operand = operand;
    TY_TRY(ty_cublaslt_run(&matmul, execution));
    return add_bias(task, execution);
}

static bool only_adds_bias(const ty_task *task)
{
    return ty_is_plain_matmul(task) && ty_matmul_has(task, TY_MATMUL_BIAS);
}

bool ty_cuda_matmul_supports(const ty_task *task)
{
    if (task->as.matmul.b_format)
        return !task->as.matmul.further_terms && ty_quantized_matvec_suits(task);
    if (task->as.matmul.groups)
        return ty_large_matmul_suits(task);
    if (task->as.matmul.further_terms)
        return ty_large_matmul_suits(task) || ty_plain_terms_suit(task);
    return ty_matvec_suits(task) || ty_small_matmul_suits(task) || ty_large_matmul_suits(task) ||
           only_adds_bias(task) || ty_cublaslt_supports(task);
}

ty_status ty_cuda_matmul(const ty_task *task, ty_execution *execution)
{
    if (task->as.matmul.b_format)
        return ty_run_quantized_matvec(task, NULL, execution);
    if (task->as.matmul.groups)
        return ty_run_large_matmul(task, execution);
    if (task->as.matmul.further_terms) {
        bool is_plain =
            !ty_large_matmul_suits(task) || (ty_plain_term_count(task) == 1 && ty_plain_terms_suit(task));
        return (is_plain ? ty_run_plain_terms : ty_run_large_matmul)(task, execution);
    }
    if (ty_matvec_suits(task))
        return ty_run_matvec(task, NULL, execution);
    bool is_fused =
        !ty_is_plain_matmul(task) || task->operand[TY_MATMUL_OUT].dtype != task->operand[TY_MATMUL_A].dtype;
    if (ty_small_matmul_suits(task) && (execution->replayed || is_fused))
        return ty_run_small_matmul(task, execution);
    if (ty_large_matmul_suits(task))
        return ty_run_large_matmul(task, execution);
    if (ty_padded_matmul_suits(task))
        return ty_run_padded_matmul(task, execution);
    if (only_adds_bias(task) && !ty_cublaslt_supports(task))
        return ty_failure() ? ty_failure() : run_with_separate_bias(task, execution);
    return ty_cublaslt_run(task, execution);
}
