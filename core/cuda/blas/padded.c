#include "cuda/blas/padded.h"

#include "backend/matmul.h"
#include "cuda/blas/matmul.h"
#include "cuda/kernels/repack.h"
#include "cuda/launch.h"
#include "cuda/operands.h"

#include <string.h>

/* Copying is worth it when each element takes part in this many sums, and there are this many in all. */
enum { SHORTEST_SIDE = 256, LEAST_WORK = 1 << 28 };
enum { VECTOR = 8, THREADS = 256 };

int64_t ty_cuda_matmul_padding(ty_dtype dtype, int64_t m, int64_t k, int64_t n)
{
    /* One copy then serves three matmuls, and in a compiled step joins the loop beside it. */
    enum { WIDE = 1024, NARROWEST = SHORTEST_SIDE / 2 };
    bool pays = (n >= WIDE && TY_MIN(m, k) >= SHORTEST_SIDE) ||
                (TY_MIN(n, k) >= NARROWEST && m >= 4 * TY_MAX(n, k) &&
                 (double)m * (double)k * (double)n >= 4.0 * LEAST_WORK);
    return ty_is_half(dtype) && pays ? -n & (VECTOR - 1) : 0;
}

static bool is_aligned(const ty_operand *x)
{
    int64_t steps =
        x->size[ty_dense_dim(x)] | x->stride[3 - ty_dense_dim(x)] | (x->size[0] > 1 ? x->stride[0] : 0);
    return x->kind == TY_ABSENT || ty_cuda_lanes(x, steps, VECTOR) == VECTOR;
}

bool ty_padded_matmul_suits(const ty_task *task)
{
    const ty_operand *operand = task->operand, *a = &operand[TY_MATMUL_A], *out = &operand[TY_MATMUL_OUT];
    int64_t m = a->size[1], k = a->size[2], n = out->size[2];
    return ty_is_plain_matmul(task) && ty_is_half(a->dtype) && TY_MIN(m, TY_MIN(n, k)) >= SHORTEST_SIDE &&
           (double)ty_product(out->size, 3) * (double)k >= LEAST_WORK &&
           !(is_aligned(a) && is_aligned(&operand[TY_MATMUL_B]) && is_aligned(out));
}

/* `to` is dense. Both have their elements next to each other along `inner`. */
static ty_status repack(const ty_operand *to, const ty_operand *from, int inner, ty_execution *execution)
{
    static const ty_cuda_source source = {"repack.cu", "repack", "DTYPE LANES"};
    int outer = 3 - inner, lanes = ty_cuda_lanes(to, 0, 16 / (int)ty_dtype_size(to->dtype));
    ty_repack_arguments arguments = {.from = ty_operand_data(from),
                                     .to = ty_operand_data(to),
                                     .from_rows = from->size[outer],
                                     .from_columns = from->size[inner],
                                     .from_leading = from->stride[outer],
                                     .from_batch_stride = from->stride[0],
                                     .rows = to->size[outer],
                                     .columns = to->size[inner],
                                     .count = ty_product(to->size, 3)};
    ty_cuda_grid grid = {{ty_ceil_div(arguments.count, (int64_t)THREADS * lanes)}, THREADS};
    return ty_cuda_launch(execution, &source, (const int64_t[]){to->dtype, lanes}, &grid, &arguments);
}

/* Points x at scratch of the new size, unless it can stay; `scratch` has bytes if it moved. */
static ty_status pad(ty_operand *x, int64_t rows, int64_t columns, bool copy, ty_storage *scratch,
                     ty_execution *execution)
{
    if (x->kind == TY_ABSENT || (x->size[1] == rows && x->size[2] == columns && is_aligned(x)))
        return TY_OK;
    ty_operand original = *x;
    int inner = ty_dense_dim(x);
    bool shared = copy && x->stride[0] == 0; /* by the whole batch */
    x->size[0] = shared ? 1 : x->size[0], x->size[1] = rows, x->size[2] = columns;
    x->stride[0] = shared ? 0 : rows * columns, x->stride[3 - inner] = x->size[inner];
    TY_TRY(ty_cuda_move_to_scratch(x, scratch, execution));
    TY_TRY(copy ? repack(x, &original, inner, execution) : TY_OK);
    x->size[0] = original.size[0];
    return TY_OK;
}

static int64_t padded(int64_t size, bool needed)
{
    return needed ? ty_ceil_div(size, VECTOR) * VECTOR : size;
}

ty_status ty_run_padded_matmul(const ty_task *task, ty_execution *execution)
{
    ty_operand operand[TY_MATMUL_OPERANDS];
    ty_storage scratch[TY_MATMUL_OPERANDS] = {0};
    memcpy(operand, task->operand, sizeof operand);
    ty_operand *a = &operand[TY_MATMUL_A], *b = &operand[TY_MATMUL_B], *bias = &operand[TY_MATMUL_BIAS],
               *out = &operand[TY_MATMUL_OUT];
    int64_t m = padded(a->size[1], ty_dense_dim(a) == 1), n = padded(b->size[2], true);
    int64_t k = padded(a->size[2], ty_dense_dim(a) == 2 || ty_dense_dim(b) == 1);
    bias->view = (ty_view){bias->storage, bias->offset, bias->dtype, 3, {1, 1, b->size[2]}, {0, 0, 1}};

    const int64_t size[][2] = {[TY_MATMUL_A] = {m, k},
                               [TY_MATMUL_B] = {k, n},
                               [TY_MATMUL_BIAS] = {1, n},
                               [TY_MATMUL_ADDEND] = {m, n},
                               [TY_MATMUL_OUT] = {m, n}};
    for (int i = 0; i <= TY_MATMUL_OUT; i++)
        TY_TRY(pad(&operand[i], size[i][0], size[i][1], i != TY_MATMUL_OUT, &scratch[i], execution));
    ty_task aligned = *task;
    aligned.operand = operand;
    TY_TRY(ty_cuda_matmul(&aligned, execution));
    return scratch[TY_MATMUL_OUT].bytes ? repack(&task->operand[TY_MATMUL_OUT], out, 2, execution) : TY_OK;
}
