/* GROUPED_MATMUL, as a MATMUL for each group. */
#include "backend/matmul.h"
#include "cpu/gemm.h"
#include "cpu/kernels.h"

#include <string.h>

typedef struct {
    ty_task task;
    ty_operand operand[TY_MATMUL_OPERANDS];
} group_matmul;

static void narrow(ty_operand *x, int dim, int64_t first, int64_t end)
{
    x->offset += first * x->stride[dim];
    x->size[dim] = end - first;
}

/* The matmul of group number `group`, which runs from `first` to `end`. */
static void describe(const ty_task *task, int64_t group, int64_t first, int64_t end, group_matmul *part)
{
    *part = (group_matmul){ty_plain_matmul(task->device, task->name, part->operand),
                           {task->operand[TY_GROUPED_A],
                            task->operand[TY_GROUPED_B], [TY_MATMUL_OUT] = task->operand[TY_GROUPED_OUT]}};
    bool splits_sums = task->as.grouped.splits_sums;
    ty_operand *b = &part->operand[TY_MATMUL_B], *out = &part->operand[TY_MATMUL_OUT];
    narrow(&part->operand[TY_MATMUL_A], splits_sums ? 2 : 1, first, end);
    narrow(splits_sums ? b : out, 1, first, end);
    narrow(splits_sums ? out : b, 0, group, group + 1);
}

static void write_zeros(const group_matmul *part)
{
    const ty_operand *out = &part->operand[TY_MATMUL_OUT];
    memset(ty_operand_data(out), 0, (size_t)ty_product(out->size, 3) * ty_dtype_size(out->dtype));
}

bool ty_cpu_supports_grouped_matmul(const ty_task *task)
{
    group_matmul part;
    describe(task, 0, 0, 1, &part);
    return ty_cpu_supports_matmul(&part.task);
}

ty_status ty_cpu_grouped_matmul(const ty_task *task, ty_execution *execution)
{
    const int64_t *ends = ty_operand_data(&task->operand[TY_GROUPED_ENDS]);
    bool splits_sums = task->as.grouped.splits_sums;
    int64_t first = 0, limit = task->operand[TY_GROUPED_A].size[splits_sums ? 2 : 1];
    group_matmul part;
    for (int64_t group = 0; group < task->operand[TY_GROUPED_ENDS].size[0]; first = ends[group++]) {
        if (ends[group] < first || ends[group] > limit)
            return ty_report_fault(TY_FAULT_GROUP_END, ends[group], limit);
        describe(task, group, first, ends[group], &part);
        if (ends[group] > first)
            TY_TRY(ty_cpu_matmul(&part.task, execution));
        else
            write_zeros(&part);
    }
    if (!splits_sums) {
        describe(task, 0, first, limit, &part);
        write_zeros(&part);
    }
    return TY_OK;
}
