#include "cuda/blas/integer.h"

#include "cuda/kernels/integer_matmul.h"
#include "cuda/launch.h"
#include "cuda/operands.h"

enum { THREADS = 256, LONGEST_SIDE = 1 << 30 };

bool ty_cuda_integer_matmul_supports(const ty_task *task)
{
    const ty_operand *a = &task->operand[TY_INTEGER_A];
    return TY_MAX(TY_MAX(a->size[0], a->size[1]), task->operand[TY_INTEGER_W].size[0]) <= LONGEST_SIDE;
}

static ty_integer_factor factor_of(const ty_operand *x, const ty_operand *zeros)
{
    return (ty_integer_factor){ty_operand_data(x), ty_operand_data(zeros), zeros->stride[0],
                               (int32_t)x->size[0], x->dtype == TY_UINT8 ? 0x80808080U : 0};
}

ty_status ty_cuda_integer_matmul(const ty_task *task, ty_execution *execution)
{
    static const ty_cuda_source source = {"integer_matmul.cu", "integer_matmul", "LANES SPLITS_SUMS"};
    const ty_operand *x = task->operand, *a = &x[TY_INTEGER_A], *w = &x[TY_INTEGER_W];
    int64_t m = a->size[0], k = a->size[1], n = w->size[0];
    ty_integer_matmul_arguments arguments = {factor_of(a, &x[TY_INTEGER_A_ZEROS]),
                                             factor_of(w, &x[TY_INTEGER_W_ZEROS]),
                                             ty_operand_data(&x[TY_INTEGER_OUT]), (int32_t)k};
    int64_t blocks = ty_ceil_div(m, 2 * TY_INTEGER_ROWS) * ty_ceil_div(n, 4 * TY_INTEGER_COLUMNS);
    bool splits_sums = m <= TY_INTEGER_ROWS || 4 * blocks < ty_gpu_of(task->device)->multiprocessors;
    if (splits_sums)
        blocks = ty_ceil_div(m, TY_INTEGER_ROWS) * ty_ceil_div(n, TY_INTEGER_COLUMNS);
    return ty_cuda_launch(execution, &source,
                          (int64_t[]){ty_cuda_lanes(w, k, ty_cuda_lanes(a, k, 16)), splits_sums},
                          &(ty_cuda_grid){{blocks}, THREADS}, &arguments);
}
