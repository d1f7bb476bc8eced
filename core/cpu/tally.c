/* TALLY. */
#include "cpu/kernels.h"
#include "cpu/parallel.h"

#include <string.h>

static void tally_parts(void *context, int64_t first, int64_t end, int worker)
{
    (void)worker;
    const ty_operand *operand = ((const ty_task *)context)->operand;
    const uint32_t *bins = ty_operand_data(&operand[0]);
    int64_t length = operand[0].size[0], count = operand[1].size[1],
            run = ty_divide_up(length, operand[1].size[0]);
    for (int64_t part = first; part < end; part++) {
        int64_t *counts = (int64_t *)ty_operand_data(&operand[1]) + part * count;
        memset(counts, 0, (size_t)count * sizeof *counts);
        for (int64_t i = part * run, stop = TY_MIN(i + run, length); i < stop; i++)
            if (bins[i] < count)
                counts[bins[i]]++;
    }
}

ty_status ty_cpu_tally(const ty_task *task, ty_execution *execution)
{
    (void)execution;
    int64_t parts = task->operand[1].size[0];
    ty_parallel_for(parts, (double)task->operand[0].size[0] / (double)parts, tally_parts, (void *)task);
    return TY_OK;
}
