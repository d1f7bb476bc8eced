#include "cuda/copy_rows.h"

#include "cuda/kernels/copy_rows.h"
#include "cuda/launch.h"

#define THREADS 256
#define FEW_PARTS 8   /* a launch takes the longer, the more bytes its arguments have */
#define MOST_PARTS 64 /* within the 4 KiB of any driver */

bool ty_cuda_copy_rows_supports(const ty_task *task)
{
    for (int i = 0; i < 2 * task->input_count; i++) {
        const ty_operand *x = &task->operand[i];
        if (TY_MAX(x->size[0] * x->size[1], x->stride[0]) * (int64_t)ty_dtype_size(x->dtype) > 1 << 30)
            return false;
    }
    return true;
}

/* The most bytes, up to 16, that every row is a whole number of, and starts at a multiple of. */
static int64_t unit_of(const ty_task *task)
{
    uint64_t bits = 16;
    for (int i = 0; i < 2 * task->input_count; i++) {
        const ty_operand *x = &task->operand[i];
        bits |=
            (uintptr_t)ty_operand_data(x) | (uint64_t)(x->size[1] | x->stride[0]) * ty_dtype_size(x->dtype);
    }
    return (int64_t)(bits & -bits);
}

ty_status ty_cuda_copy_rows(const ty_task *task, ty_execution *execution)
{
    static const ty_cuda_source source = {"copy_rows.cu", "copy_rows", "UNIT PARTS"};
    int64_t unit = unit_of(task), element = (int64_t)ty_dtype_size(task->operand[0].dtype);
    for (int first = 0; first < task->input_count; first += MOST_PARTS) {
        ty_copied_rows parts[MOST_PARTS];
        int count = TY_MIN(task->input_count - first, MOST_PARTS);
        int room = count <= FEW_PARTS ? FEW_PARTS : MOST_PARTS;
        int64_t blocks = 0;
        for (int i = 0; i < count; i++) {
            const ty_operand *from = &task->operand[first + i], *to = from + task->input_count;
            int64_t length = from->size[1] * element / unit;
            parts[i] = (ty_copied_rows){ty_operand_data(from),
                                        ty_operand_data(to),
                                        (uint32_t)(from->size[0] * length),
                                        (uint32_t)length,
                                        (uint32_t)(from->stride[0] * element / unit),
                                        (uint32_t)(to->stride[0] * element / unit),
                                        (uint32_t)blocks};
            blocks += ty_ceil_div(parts[i].total, (int64_t)THREADS * TY_UNITS_A_THREAD);
        }
        for (int i = count; i < room; i++)
            parts[i] = (ty_copied_rows){.first_block = UINT32_MAX};
        TY_TRY(ty_cuda_launch(execution, &source, (const int64_t[]){unit, room},
                              &(ty_cuda_grid){{blocks}, THREADS}, parts));
    }
    return TY_OK;
}
