#include "cuda/blas/grouped.h"

#include "backend/matmul.h"
#include "cuda/blas/large.h"
#include "cuda/blas/matvec.h"
#include "cuda/launch.h"
#include "cuda/operands.h"

enum { TILE = TY_GROUPED_TILE, THREADS = 256, LONGEST_SIDE = 1 << 30, LONGEST_STEP = 1 << 25 };

bool ty_cuda_grouped_matmul_supports(const ty_task *task)
{
    return !ty_is_half(task->operand[TY_GROUPED_A].dtype) || ty_gpu_of(task->device)->architecture >= 80;
}

/* `inner` is the dimension that the sums run along, and `divided` the one that groups divide, or 0. */
static ty_factor_layout layout_of(const ty_operand *x, int inner, int divided)
{
    ty_factor_layout layout = ty_layout_of_factor(x, inner);
    bool starts_anywhere = divided == (layout.by_rows ? inner : 3 - inner);
    layout.lanes = starts_anywhere ? 1 : ty_cuda_lanes(x, x->stride[0], (int)layout.lanes);
    return layout;
}

/* The task as a MATMUL that has a batch for each row. */
static ty_task row_by_row(const ty_task *task, ty_operand *operand)
{
    operand[TY_MATMUL_A] = task->operand[TY_GROUPED_A];
    operand[TY_MATMUL_B] = task->operand[TY_GROUPED_B];
    operand[TY_MATMUL_OUT] = task->operand[TY_GROUPED_OUT];
    for (ty_operand *x = operand; x <= operand + TY_MATMUL_OUT; x += TY_MATMUL_OUT - TY_MATMUL_A)
        x->size[0] = x->size[1], x->stride[0] = x->stride[1], x->size[1] = 1;
    return ty_plain_matmul(task->device, task->name, operand);
}

/* Few rows share a matrix, and their tiles would leave much of the GPU idle. */
static bool suits_matvec(const ty_task *task)
{
    ty_operand of_rows[TY_MATMUL_OPERANDS] = {0};
    ty_task rows = row_by_row(task, of_rows);
    int64_t m = task->operand[TY_GROUPED_A].size[1], n = task->operand[TY_GROUPED_B].size[2];
    return !task->as.grouped.splits_sums && m <= task->operand[TY_GROUPED_ENDS].size[0] &&
           m * ty_ceil_div(n, TILE) <= INT64_C(2) * ty_gpu_of(task->device)->multiprocessors &&
           ty_matvec_suits(&rows);
}

ty_groups ty_kernel_groups(const ty_device *device, const ty_operand *ends, int64_t limit)
{
    return (ty_groups){ty_operand_data(ends), ty_gpu_of(device)->faults, (int32_t)ends->size[0],
                       (int32_t)limit, TY_FAULT_GROUP_END};
}

bool ty_as_large_matmul(const ty_task *grouped, ty_task *matmul, ty_operand operand[TY_MATMUL_OPERANDS + 1])
{
    *matmul = ty_plain_matmul(grouped->device, grouped->name, operand);
    matmul->as.matmul.groups = grouped->as.grouped.splits_sums ? TY_GROUPS_OF_SUMS : TY_GROUPS_OF_ROWS;
    matmul->input_count++; /* their ends */
    for (int i = 0; i <= TY_MATMUL_OPERANDS; i++)
        operand[i] = ty_operand_of(NULL);
    operand[TY_MATMUL_A] = grouped->operand[TY_GROUPED_A];
    operand[TY_MATMUL_B] = grouped->operand[TY_GROUPED_B];
    *ty_matmul_operands(matmul, TY_GROUP_ENDS).at = grouped->operand[TY_GROUPED_ENDS];
    *ty_matmul_operand(matmul, TY_MATMUL_OUT) = grouped->operand[TY_GROUPED_OUT];
    return !suits_matvec(grouped) && ty_large_matmul_suits(matmul);
}

ty_status ty_cuda_grouped_matmul(const ty_task *task, ty_execution *execution)
{
    static const ty_cuda_source source = {"grouped_matmul.cu", "grouped_matmul",
                                          "DTYPE SPLITS_SUMS A_ROWS B_ROWS A_LANES B_LANES EXACT"};
    const ty_operand *operand = task->operand, *a = &operand[TY_GROUPED_A], *b = &operand[TY_GROUPED_B];
    const ty_gpu *gpu = ty_gpu_of(task->device);
    bool splits_sums = task->as.grouped.splits_sums;
    int64_t groups = operand[TY_GROUPED_ENDS].size[0], m = a->size[1], k = a->size[2], n = b->size[2];
    ty_factor_layout left = layout_of(a, 2, splits_sums ? 2 : 1), right = layout_of(b, 1, splits_sums);
    if (TY_MAX(TY_MAX(m, k), TY_MAX(n, groups)) > LONGEST_SIDE ||
        TY_MAX(left.step, right.step) > LONGEST_STEP)
        return ty_fail(TY_ERR_UNSUPPORTED,
                       "the GPU takes groups of up to %d rows in all, of up to %d elements", LONGEST_SIDE,
                       LONGEST_STEP);
    ty_groups ends = ty_kernel_groups(task->device, &operand[TY_GROUPED_ENDS], splits_sums ? k : m);
    ty_operand restated[TY_MATMUL_OPERANDS + 1] = {0};
    ty_task matmul = row_by_row(task, restated);
    if (suits_matvec(task))
        return ty_run_matvec(&matmul, &ends, execution);
    if (ty_as_large_matmul(task, &matmul, restated))
        return ty_run_large_matmul(&matmul, execution);
    ty_grouped_matmul_arguments arguments = {.a = ty_operand_data(a),
                                             .b = ty_operand_data(b),
                                             .out = ty_operand_data(&operand[TY_GROUPED_OUT]),
                                             .a_step = left.step,
                                             .b_step = right.step,
                                             .b_group = b->stride[0],
                                             .groups = ends,
                                             .rows = (int32_t)m,
                                             .columns = (int32_t)n,
                                             .length = (int32_t)k};
    /* Each group, and the rows after the last, may end in a tile that is not full. A block more than there
     * can be tiles looks at every end, and so finds a bad one. */
    int64_t bands = splits_sums ? groups * ty_ceil_div(m, TILE) : m / TILE + TY_MIN(groups + 1, m) + 1;
    ty_cuda_grid grid = {{bands * ty_ceil_div(n, TILE)}, THREADS};
    bool exact = !ty_is_half(a->dtype) && !(task->as.grouped.tf32 && gpu->architecture >= 80);
    const int64_t defines[] = {a->dtype,   splits_sums, left.by_rows, right.by_rows,
                               left.lanes, right.lanes, exact};
    return ty_cuda_launch(execution, &source, defines, &grid, &arguments);
}
