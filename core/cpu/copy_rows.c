/* COPY_ROWS. The parts take turns at a few rows each, so that a join is written in the order of its memory.
 */
#include "cpu/kernels.h"
#include "cpu/parallel.h"
#include "cpu/tile_kernels.h"

#define BLOCK_BYTES (8 << 10)
#define LONGEST_ROW_BYTES (64 << 10) /* loops divide longer rows among threads */

static int64_t bytes_a_row(const ty_task *task)
{
    int64_t length = 0;
    for (int i = 0; i < task->input_count; i++)
        length += task->operand[i].size[1];
    return length * (int64_t)ty_dtype_size(task->operand->dtype);
}

bool ty_cpu_supports_copy_rows(const ty_task *task)
{
    for (int i = 1; i < task->input_count; i++)
        if (task->operand[i].size[0] != task->operand->size[0])
            return false;
    return bytes_a_row(task) <= LONGEST_ROW_BYTES;
}

static ty_grid rows_from(const ty_operand *x, int64_t row)
{
    int64_t skipped = row * x->stride[0] * (int64_t)ty_dtype_size(x->dtype);
    return (ty_grid){(char *)ty_operand_data(x) + skipped, x->stride[0], 1};
}

static void copy_share(void *context, int64_t first, int64_t end, int worker)
{
    (void)worker;
    const ty_task *task = context;
    for (int64_t block = ty_divide_up(BLOCK_BYTES, bytes_a_row(task)); first < end; first += block)
        for (const ty_operand *x = task->operand; x < task->operand + task->input_count; x++) {
            ty_grid from = rows_from(x, first), to = rows_from(x + task->input_count, first);
            ty_tile.move(&to, &from, (int)TY_MIN(block, end - first), (int)x->size[1],
                         ty_dtype_size(x->dtype));
        }
}

ty_status ty_cpu_copy_rows(const ty_task *task, ty_execution *execution)
{
    (void)execution;
    ty_parallel_for(task->operand->size[0], 0.03 * (double)bytes_a_row(task), copy_share, (void *)task);
    return TY_OK;
}
