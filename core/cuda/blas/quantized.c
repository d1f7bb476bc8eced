/* A few rows meet the blocks where they lie. For more, pieces of the weight are unpacked into scratch for the
 * ordinary matmul: inside the task, so that no pass can keep them for the backward one. */
#include "cuda/blas/quantized.h"

#include "backend/transfer.h"
#include "cuda/blas/matmul.h"
#include "cuda/kernels/quantized.h"
#include "cuda/launch.h"
#include "cuda/loop/loop.h"
#include "cuda/operands.h"

enum { MOST_MATVEC_ROWS = 8, PIECE_ELEMENTS = 1 << 26, LONGEST_ROW = 1 << 30 };

static int format_of(const ty_task *task)
{
    return (int)task->as.quantized.dtype - TY_Q8_0;
}

static int lanes_of(const ty_operand *values)
{
    return ty_cuda_lanes(values, TY_QUANTIZED_RUN, 16 / (int)ty_dtype_size(values->dtype));
}

/* Takes each block for a row. */
static ty_quantized_arguments block_by_block(const ty_task *task, const ty_operand *blocks,
                                             const ty_operand *values)
{
    const ty_dtype_traits *traits = ty_traits_of(task->as.quantized.dtype);
    return (ty_quantized_arguments){ty_operand_data(blocks),
                                    ty_operand_data(values),
                                    NULL,
                                    ty_product(values->size, values->rank) / traits->block_length,
                                    traits->block_length,
                                    traits->block_bytes};
}

ty_status ty_cuda_quantize(const ty_task *task, ty_execution *execution)
{
    static const ty_cuda_source source = {"quantized.cu", "quantize", "FORMAT"};
    ty_quantized_arguments arguments = block_by_block(task, &task->operand[1], &task->operand[0]);
    return ty_cuda_launch(execution, &source, (int64_t[]){format_of(task)},
                          &(ty_cuda_grid){{ty_ceil_div(arguments.rows, 64)}, 64}, &arguments);
}

static ty_status unpack(const ty_task *task, const ty_operand *values,
                        const ty_quantized_arguments *arguments, ty_execution *execution)
{
    static const ty_cuda_source source = {"quantized.cu", "dequantize", "FORMAT DTYPE LANES"};
    ty_cuda_grid grid = {{ty_ceil_div(arguments->rows * arguments->columns / TY_QUANTIZED_RUN, 256)}, 256};
    return ty_cuda_launch(execution, &source, (int64_t[]){format_of(task), values->dtype, lanes_of(values)},
                          &grid, arguments);
}

ty_status ty_cuda_dequantize(const ty_task *task, ty_execution *execution)
{
    ty_quantized_arguments arguments = block_by_block(task, &task->operand[0], &task->operand[1]);
    return unpack(task, &task->operand[1], &arguments, execution);
}

static ty_status run_matvec(const ty_task *task, ty_execution *execution)
{
    static const ty_cuda_source source = {"quantized.cu", "quantized_matvec", "FORMAT DTYPE LANES M"};
    enum { WARPS = 2 };
    const ty_operand *a = &task->operand[TY_QUANTIZED_A], *blocks = &task->operand[TY_QUANTIZED_BLOCKS];
    ty_quantized_arguments arguments = {
        ty_operand_data(blocks), ty_operand_data(a), ty_operand_data(&task->operand[TY_QUANTIZED_OUT]),
        blocks->size[0],         a->size[1],         blocks->size[1]};
    ty_cuda_grid grid = {{ty_ceil_div(arguments.rows, (int64_t)WARPS * TY_QUANTIZED_WARP_ROWS)}, WARPS * 32};
    return ty_cuda_launch(execution, &source, (int64_t[]){format_of(task), a->dtype, lanes_of(a), a->size[0]},
                          &grid, &arguments);
}

/* x's memory as a dense matrix, for a MATMUL. */
static ty_operand as_matrix(ty_operand x, int64_t rows, int64_t columns, bool by_rows)
{
    x.view = (ty_view){x.storage, x.offset,           x.dtype,
                       3,         {1, rows, columns}, {0, by_rows ? columns : 1, by_rows ? 1 : rows}};
    return x;
}

static ty_status place_columns(const ty_task *task, const ty_operand *piece, int64_t first,
                               ty_execution *execution)
{
    ty_operand operand[] = {*piece, task->operand[TY_QUANTIZED_OUT]};
    operand[0].stride[0] = piece->size[2], operand[0].stride[1] = 1;
    operand[1].stride[0] = operand[1].size[1], operand[1].stride[1] = 1;
    operand[1].offset += first;
    ty_task copy = {TY_KERNEL_LOOP, task->device, "copy", 1, 1, operand};
    copy.as.loop =
        (ty_loop_parameters){ty_copy_program(piece->dtype), 2, 0, {piece->size[1], piece->size[2]}};
    TY_TRY(ty_failure());
    ty_simplify_loop(&copy);
    return ty_cuda_loop(&copy, execution);
}

ty_status ty_cuda_quantized_matmul(const ty_task *task, ty_execution *execution)
{
    const ty_operand *a = &task->operand[TY_QUANTIZED_A], *blocks = &task->operand[TY_QUANTIZED_BLOCKS];
    ty_quantized_parameters how = task->as.quantized;
    int64_t m = a->size[0], k = a->size[1], n = task->operand[TY_QUANTIZED_OUT].size[1];
    if (TY_MAX(k, n) > LONGEST_ROW)
        return ty_fail(TY_ERR_UNSUPPORTED, "the GPU takes quantised weights with sides of up to %d",
                       LONGEST_ROW);
    if (m <= MOST_MATVEC_ROWS && !how.for_gradient)
        return run_matvec(task, execution);
    int64_t most = TY_MIN(n, TY_MAX(PIECE_ELEMENTS / k / TY_LONGEST_BLOCK, 1) * TY_LONGEST_BLOCK);
    ty_storage unpacked = {0}, product = {0};
    ty_operand weight = as_matrix(*a, k, most, true),
               out = as_matrix(task->operand[TY_QUANTIZED_OUT], m, most, true);
    TY_TRY(ty_cuda_move_to_scratch(&weight, &unpacked, execution));
    if (most < n)
        TY_TRY(ty_cuda_move_to_scratch(&out, &product, execution));
    for (int64_t first = 0; first < n; first += most) {
        int64_t columns = TY_MIN(most, n - first);
        int64_t start = how.for_gradient ? ty_bytes_for(how.dtype, first) : first * blocks->size[1];
        ty_operand piece = *blocks;
        piece.offset += start;
        ty_quantized_arguments arguments = {
            ty_operand_data(&piece),        unpacked.data,  NULL, how.for_gradient ? k : columns,
            how.for_gradient ? columns : k, blocks->size[1]};
        TY_TRY(unpack(task, &weight, &arguments, execution));
        ty_operand operand[TY_MATMUL_OPERANDS] = {[TY_MATMUL_A] = as_matrix(*a, m, k, true),
                                                  [TY_MATMUL_B] =
                                                      as_matrix(weight, k, columns, how.for_gradient),
                                                  [TY_MATMUL_OUT] = as_matrix(out, m, columns, true)};
        operand[TY_MATMUL_OUT].stride[0] = m * columns;
        ty_task matmul = {TY_KERNEL_MATMUL,
                          task->device,
                          task->name,
                          TY_MATMUL_INPUTS,
                          TY_MATMUL_OPERANDS - TY_MATMUL_INPUTS,
                          operand,
                          .as.matmul = {.alpha = 1, .tf32 = how.tf32}};
        TY_TRY(ty_cuda_matmul(&matmul, execution));
        if (most < n)
            TY_TRY(place_columns(task, &operand[TY_MATMUL_OUT], first, execution));
    }
    return TY_OK;
}
