/* Sends products that have a few rows or are small to our own kernels, and the rest to cuBLASLt. */
#include "cuda/blas/matmul.h"

#include "cuda/blas/cublaslt.h"
#include "cuda/blas/large.h"
#include "cuda/blas/matvec.h"
#include "cuda/blas/padded.h"
#include "cuda/blas/small.h"
#include "cuda/kernels/add_bias.h"
#include "cuda/launch.h"

#include <string.h>

/* cuBLASLt has no bias epilogue for some layouts. */
static ty_status run_with_separate_bias(const ty_task *task, ty_execution *execution)
{
    static const ty_cuda_source source = {"add_bias.cu", "add_bias", "DTYPE OUT_DTYPE"};
    ty_operand operand[TY_MATMUL_OPERANDS];
    memcpy(operand, task->operand, sizeof operand);
    operand[TY_MATMUL_BIAS] = ty_operand_of(NULL);
    ty_task product = *task;
    product.operand = operand;
    TY_TRY(ty_cublaslt_run(&product, execution));

    const ty_operand *out = &operand[TY_MATMUL_OUT], *bias = &task->operand[TY_MATMUL_BIAS];
    ty_bias_arguments arguments = {ty_operand_data(bias), ty_operand_data(out), out->size[2],
                                   ty_product(out->size, 3)};
    ty_cuda_grid grid = {{ty_ceil_div(arguments.count, 256)}, 256};
    return ty_cuda_launch(execution, &source, (const int64_t[]){bias->dtype, out->dtype}, &grid, &arguments);
}

static bool only_adds_bias(const ty_task *task)
{
    const ty_operand *operand = task->operand;
    return operand[TY_MATMUL_BIAS].kind == TY_MEMORY && task->as.matmul.activation == TY_NO_ACTIVATION &&
           operand[TY_MATMUL_BEFORE].kind == TY_ABSENT && operand[TY_MATMUL_A_SUMS].kind == TY_ABSENT;
}

/* Whether an operator could have made the task, rather than fusion. */
static bool is_plain(const ty_task *task)
{
    const ty_operand *operand = task->operand;
    return task->as.matmul.activation == TY_NO_ACTIVATION && operand[TY_MATMUL_BEFORE].kind == TY_ABSENT &&
           operand[TY_MATMUL_A_SUMS].kind == TY_ABSENT &&
           operand[TY_MATMUL_OUT].dtype == operand[TY_MATMUL_A].dtype;
}

bool ty_cuda_matmul_supports(const ty_task *task)
{
    return ty_matvec_suits(task) || ty_small_matmul_suits(task) || ty_large_matmul_suits(task) ||
           only_adds_bias(task) || ty_cublaslt_supports(task);
}

ty_status ty_cuda_matmul(const ty_task *task, ty_execution *execution)
{
    if (ty_matvec_suits(task))
        return ty_run_matvec(task, execution);
    if (ty_small_matmul_suits(task) && (execution->replayed || !is_plain(task)))
        return ty_run_small_matmul(task, execution);
    if (ty_large_matmul_suits(task))
        return ty_run_large_matmul(task, execution);
    if (ty_padded_matmul_suits(task))
        return ty_run_padded_matmul(task, execution);
    if (only_adds_bias(task) && !ty_cublaslt_supports(task))
        return ty_failure() ? ty_failure() : run_with_separate_bias(task, execution);
    return ty_cublaslt_run(task, execution);
}
