/* Sends products that have a few rows or are small to our own kernels, and the rest to cuBLASLt. */
#include "cuda/blas/matmul.h"

#include "cuda/blas/cublaslt.h"
#include "cuda/blas/padded.h"
#include "cuda/blas/small.h"
#include "cuda/kernels/matvec.h"
#include "cuda/launch.h"
#include "cuda/operands.h"

#include <string.h>

enum { MOST_ROWS = 4, SHORTEST_SUM = 32, LONGEST_SUM = 1 << 15, MOST_BATCHES = 65535 };

/* A warp sums each column of b, so columns must be dense and neither very short nor very long. */
static bool suits_matvec(const ty_task *task)
{
    const ty_operand *operand = task->operand, *a = &operand[TY_MATMUL_A], *b = &operand[TY_MATMUL_B];
    return a->size[1] <= MOST_ROWS && a->size[2] >= SHORTEST_SUM && a->size[2] <= LONGEST_SUM &&
           a->stride[2] == 1 && b->stride[1] == 1 && b->size[2] <= INT32_MAX &&
           operand[TY_MATMUL_OUT].size[0] <= MOST_BATCHES && operand[TY_MATMUL_SLOPE_AT].kind == TY_ABSENT &&
           operand[TY_MATMUL_BEFORE].kind == TY_ABSENT && operand[TY_MATMUL_A_SUMS].kind == TY_ABSENT;
}

static int64_t stride_if_used(const ty_operand *x, int dim)
{
    return x->size[dim] > 1 ? x->stride[dim] : 0;
}

static ty_status run_matvec(const ty_task *task, ty_execution *execution)
{
    static const ty_cuda_source source = {"matvec.cu", "matvec",
                                          "DTYPE OUT_DTYPE ROWS LANES DEPTH ACTIVATION"};
    const ty_operand *operand = task->operand, *a = &operand[TY_MATMUL_A], *b = &operand[TY_MATMUL_B],
                     *out = &operand[TY_MATMUL_OUT];
    ty_matvec_arguments arguments = {
        .a = ty_operand_data(a),
        .b = ty_operand_data(b),
        .bias = ty_operand_data(&operand[TY_MATMUL_BIAS]),
        .addend = task->as.matmul.beta != 0 ? ty_operand_data(&operand[TY_MATMUL_ADDEND]) : NULL,
        .out = ty_operand_data(out),
        .alpha = task->as.matmul.alpha,
        .beta = task->as.matmul.beta,
        .a_batch = stride_if_used(a, 0),
        .a_row = stride_if_used(a, 1),
        .b_batch = stride_if_used(b, 0),
        .b_column = stride_if_used(b, 2),
        .columns = b->size[2],
        .length = (int32_t)a->size[2]};
    int lanes = ty_cuda_lanes(a, arguments.length | arguments.a_batch | arguments.a_row,
                              16 / (int)ty_dtype_size(a->dtype));
    lanes = ty_cuda_lanes(b, arguments.b_batch | arguments.b_column, lanes);
    int64_t depth = execution->replayed
                        ? TY_MIN(ty_ceil_div(arguments.length, INT64_C(32) * lanes), a->size[1] == 1 ? 12 : 6)
                        : 4;
    /* Small blocks spread few columns evenly over the multiprocessors. */
    int warps =
        arguments.columns * out->size[0] < INT64_C(32) * ty_gpu_of(task->device)->multiprocessors ? 2 : 8;
    ty_cuda_grid grid = {{ty_ceil_div(arguments.columns, warps), out->size[0]}, 32 * warps};
    return ty_cuda_launch(
        execution, &source,
        (const int64_t[]){a->dtype, out->dtype, a->size[1], lanes, depth, task->as.matmul.activation}, &grid,
        &arguments);
}

/* cuBLASLt has no bias epilogue for some layouts. */
static ty_status run_with_separate_bias(const ty_task *task, ty_execution *execution)
{
    static const ty_cuda_source source = {"matvec.cu", "add_bias", "DTYPE OUT_DTYPE"};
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
    return suits_matvec(task) || ty_small_matmul_suits(task) || only_adds_bias(task) ||
           ty_cublaslt_supports(task);
}

ty_status ty_cuda_matmul(const ty_task *task, ty_execution *execution)
{
    if (suits_matvec(task))
        return run_matvec(task, execution);
    if (ty_small_matmul_suits(task) && (execution->replayed || !is_plain(task)))
        return ty_run_small_matmul(task, ty_choose_tiling(task), execution);
    if (ty_padded_matmul_suits(task))
        return ty_run_padded_matmul(task, execution);
    if (only_adds_bias(task) && !ty_cublaslt_supports(task))
        return ty_failure() ? ty_failure() : run_with_separate_bias(task, execution);
    return ty_cublaslt_run(task, execution);
}
