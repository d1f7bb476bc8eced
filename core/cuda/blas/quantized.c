/* A few rows meet the blocks where they lie. For more, pieces of the weight are unpacked into scratch for the
 * ordinary matmul: inside the task, so that no pass can keep them for the backward one. */
#include "cuda/blas/quantized.h"

#include "backend/matmul.h"
#include "backend/transfer.h"
#include "cuda/blas/grouped.h"
#include "cuda/blas/matmul.h"
#include "cuda/blas/quantized_matvec.h"
#include "cuda/kernels/quantized.h"
#include "cuda/launch.h"
#include "cuda/loop/loop.h"
#include "cuda/operands.h"

enum { PIECE_ELEMENTS = 1 << 26, LONGEST_ROW = 1 << 30, MOST_GROUPS = 65535 };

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
    return (ty_quantized_arguments){ty_operand_data(blocks), ty_operand_data(values),
                                    ty_product(values->size, values->rank) / traits->block_length,
                                    traits->block_length, traits->block_bytes};
}

ty_status ty_cuda_quantize(const ty_task *task, ty_execution *execution)
{
    static const ty_cuda_source source = {"quantized.cu", "quantize", "FORMAT"};
    ty_quantized_arguments arguments = block_by_block(task, &task->operand[1], &task->operand[0]);
    return ty_cuda_launch(execution, &source, (int64_t[]){format_of(task)},
                          &(ty_cuda_grid){{ty_ceil_div(arguments.rows, 64)}, 64}, &arguments);
}

static ty_status unpack(const ty_task *task, const ty_operand *values,
                        const ty_quantized_arguments *arguments, int64_t matrices, ty_execution *execution)
{
    static const ty_cuda_source source = {"quantized.cu", "dequantize", "FORMAT DTYPE LANES"};
    ty_cuda_grid grid = {
        {ty_ceil_div(arguments->rows * arguments->columns / TY_QUANTIZED_RUN, 256), matrices}, 256};
    return ty_cuda_launch(execution, &source, (int64_t[]){format_of(task), values->dtype, lanes_of(values)},
                          &grid, arguments);
}

ty_status ty_cuda_dequantize(const ty_task *task, ty_execution *execution)
{
    ty_quantized_arguments arguments = block_by_block(task, &task->operand[0], &task->operand[1]);
    return unpack(task, &task->operand[1], &arguments, 1, execution);
}

/* x's memory as dense matrices, for a MATMUL. */
static ty_operand as_matrices(ty_operand x, int64_t count, int64_t rows, int64_t columns, bool by_rows)
{
    x.view = (ty_view){x.storage,
                       x.offset,
                       x.dtype,
                       3,
                       {count, rows, columns},
                       {rows * columns, by_rows ? columns : 1, by_rows ? 1 : rows}};
    return x;
}

static ty_status place_columns(const ty_task *task, const ty_operand *piece, int64_t first,
                               ty_execution *execution)
{
    ty_operand operand[] = {*piece, task->operand[task->input_count]};
    operand[0].stride[0] = piece->size[2], operand[0].stride[1] = 1;
    operand[1].stride[0] = ty_last_size(&operand[1]), operand[1].stride[1] = 1;
    operand[1].offset += first;
    ty_task copy = {TY_KERNEL_LOOP, task->device, "copy", 1, 1, operand};
    copy.as.loop =
        (ty_loop_parameters){ty_copy_program(piece->dtype), 2, 0, {piece->size[1], piece->size[2]}};
    TY_TRY(ty_failure());
    ty_simplify_loop(&copy);
    return ty_cuda_loop(&copy, execution);
}

static ty_status multiply_floats(const ty_task *task, ty_operand a, ty_operand b, ty_operand out,
                                 ty_execution *execution)
{
    bool tf32 = task->as.quantized.tf32;
    if (task->kernel == TY_KERNEL_GROUPED_QUANTIZED_MATMUL) {
        ty_operand operand[] = {a, b, task->operand[TY_GROUPED_ENDS], out};
        return ty_cuda_grouped_matmul(&(ty_task){TY_KERNEL_GROUPED_MATMUL, task->device, task->name,
                                                 TY_GROUPED_OUT, 1, operand, .as.grouped.tf32 = tf32},
                                      execution);
    }
    ty_operand operand[TY_MATMUL_OPERANDS] = {a, b, [TY_MATMUL_OUT] = out};
    ty_task matmul = ty_plain_matmul(task->device, task->name, operand);
    matmul.as.matmul.tf32 = tf32;
    return ty_cuda_matmul(&matmul, execution);
}

/* Each piece gives some of the result's columns. */
static ty_status multiply_in_pieces(const ty_task *task, ty_execution *execution)
{
    const ty_operand *a = &task->operand[TY_QUANTIZED_A], *blocks = &task->operand[TY_QUANTIZED_BLOCKS];
    ty_operand out = task->operand[task->input_count];
    ty_quantized_parameters how = task->as.quantized;
    int64_t m = ty_product(a->size, a->rank - 1), k = ty_last_size(a), n = ty_last_size(&out);
    int64_t matrices = ty_product(blocks->size, blocks->rank - 2), row_bytes = ty_last_size(blocks);
    int64_t most = TY_MIN(n, TY_MAX(PIECE_ELEMENTS / k / matrices / TY_LONGEST_BLOCK, 1) * TY_LONGEST_BLOCK);
    ty_storage unpacked = {0}, product = {0};
    ty_operand weight = as_matrices(*a, matrices, k, most, true);
    out = as_matrices(out, 1, m, most, true);
    TY_TRY(ty_cuda_move_to_scratch(&weight, &unpacked, execution));
    if (most < n)
        TY_TRY(ty_cuda_move_to_scratch(&out, &product, execution));
    for (int64_t first = 0; first < n; first += most) {
        int64_t columns = TY_MIN(most, n - first);
        ty_operand piece = *blocks;
        piece.offset += how.for_gradient ? ty_bytes_for(how.dtype, first) : first * row_bytes;
        ty_quantized_arguments arguments = {
            ty_operand_data(&piece),        unpacked.data, how.for_gradient ? k : columns,
            how.for_gradient ? columns : k, row_bytes,     blocks->size[blocks->rank - 2] * row_bytes};
        TY_TRY(unpack(task, &weight, &arguments, matrices, execution));
        out = as_matrices(out, 1, m, columns, true);
        TY_TRY(multiply_floats(task, as_matrices(*a, 1, m, k, true),
                               as_matrices(weight, matrices, k, columns, how.for_gradient), out, execution));
        if (most < n)
            TY_TRY(place_columns(task, &out, first, execution));
    }
    return TY_OK;
}

bool ty_cuda_grouped_quantized_matmul_supports(const ty_task *task)
{
    return task->operand[TY_GROUPED_B].size[0] <= MOST_GROUPS && ty_cuda_grouped_matmul_supports(task);
}

ty_status ty_cuda_quantized_matmul(const ty_task *task, ty_execution *execution)
{
    if (TY_MAX(ty_last_size(&task->operand[TY_QUANTIZED_A]),
               ty_last_size(&task->operand[task->input_count])) > LONGEST_ROW)
        return ty_fail(TY_ERR_UNSUPPORTED, "the GPU takes quantised weights with sides of up to %d",
                       LONGEST_ROW);
    ty_operand restated[TY_MATMUL_OPERANDS];
    ty_task matvec;
    bool is_grouped = task->kernel == TY_KERNEL_GROUPED_QUANTIZED_MATMUL;
    if (ty_as_quantized_matvec(task, &matvec, restated))
        return ty_run_quantized_matvec(&matvec, is_grouped ? &task->operand[TY_GROUPED_ENDS] : NULL,
                                       execution);
    return multiply_in_pieces(task, execution);
}
