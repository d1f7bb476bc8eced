#include "cuda/blas/large.h"

#include "cuda/launch.h"
#include "cuda/operands.h"
#include "cuda/partials.h"

#include <stdalign.h>

#include "cuda/kernels/large_matmul.h"

enum { TILE = TY_LARGE_TILE, LINE = TY_LARGE_LINE, THREADS = 384 };
/* With longer sums the epilogue hardly counts, and cuBLASLt's larger tiles win. b should stay in the cache.
 */
enum { LONGEST_SUM = 2048, LARGEST_B = 12 << 20 };

/* 0, 1 for the sums of the columns, or 2 for those and the sums of their squares. */
static int sums_of(const ty_task *task)
{
    return task->kernel == TY_KERNEL_SUMMED_MATMUL ? task->operand[TY_SUMMED_COLUMNS].rank : 0;
}

static bool has_epilogue_for(const ty_task *task)
{
    const ty_matmul_parameters *how = &task->as.matmul;
    bool bare = !ty_has_operand(task, TY_MATMUL_BIAS) && !ty_has_operand(task, TY_MATMUL_BEFORE);
    if (how->alpha != 1 || ty_has_operand(task, TY_MATMUL_ADDEND) ||
        (!sums_of(task) && ty_has_operand(task, TY_MATMUL_A_SUMS)))
        return false;
    if (sums_of(task) && (sums_of(task) == 2) != (task->operand[TY_SUMMED_COLUMNS].dtype == TY_FLOAT64))
        return false;
    if (sums_of(task) == 2)
        return bare && !how->activation;
    return how->activation && (ty_has_operand(task, TY_MATMUL_GRAD_AT) ? bare : !sums_of(task));
}

static bool has_aligned_lines(const ty_operand *x)
{
    return x->kind == TY_ABSENT ||
           ty_cuda_lanes(x, x->size[ty_dense_dim(x)] | x->stride[3 - ty_dense_dim(x)], 8) == 8;
}

static CUresult map_boxes(ty_box_map *map, const ty_operand *x, void *data, int lines)
{
    int dense = ty_dense_dim(x);
    const unsigned long size[] = {x->size[dense], x->size[3 - dense]}, stride[] = {2 * x->stride[3 - dense]};
    return ty_cu.cuTensorMapEncodeTiled(
        map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, data, size, stride, (const unsigned[]){LINE, lines},
        (const unsigned[]){1, 1}, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
        CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

bool ty_cuda_has_wgmma(const ty_device *device)
{
    const ty_gpu *gpu = ty_gpu_of(device);
    const ty_operand tile = {.view = {.rank = 3, .size = {1, TILE, TILE}, .stride = {0, TILE, 1}}};
    ty_box_map probe;
    return gpu->architecture == 90 && !ty_cuda_enter(device) &&
           map_boxes(&probe, &tile, gpu->faults, TILE) == CUDA_SUCCESS;
}

bool ty_large_matmul_suits(const ty_task *task)
{
    const ty_operand *operand = task->operand, *a = &operand[TY_MATMUL_A], *b = &operand[TY_MATMUL_B],
                     *out = &operand[TY_MATMUL_OUT];
    const ty_gpu *gpu = ty_gpu_of(task->device);
    bool fits = gpu->architecture == 90 && ty_is_half(a->dtype) && has_epilogue_for(task) &&
                out->dtype == a->dtype && out->size[0] == 1 && a->stride[2] == 1 &&
                ty_cuda_alignment(&operand[TY_MATMUL_BIAS]) >= 4 && a->size[1] >= TILE &&
                a->size[1] < INT32_MAX / 2 && a->size[2] >= LINE && a->size[2] <= LONGEST_SUM &&
                b->size[2] >= LINE && b->size[1] * b->size[2] <= LARGEST_B &&
                (sums_of(task) < 2 || b->size[2] <= (int64_t)gpu->multiprocessors / 8 * TILE) &&
                out->size[1] * out->size[2] >= (int64_t)gpu->multiprocessors * TILE * TILE * 3 / 2;
    return fits && has_aligned_lines(a) && has_aligned_lines(b) && has_aligned_lines(out) &&
           has_aligned_lines(&operand[TY_MATMUL_GRAD_AT]) && has_aligned_lines(&operand[TY_MATMUL_BEFORE]) &&
           ty_cuda_has_wgmma(task->device);
}

static ty_status map_operand(ty_box_map *map, const ty_operand *x, int lines)
{
    return x->kind == TY_ABSENT
               ? TY_OK
               : ty_cuda_status(map_boxes(map, x, ty_operand_data(x), lines), "cuTensorMapEncodeTiled");
}

ty_status ty_run_large_matmul(const ty_task *task, ty_execution *execution)
{
    static const ty_cuda_source source = {"large_matmul.cu", "large_matmul",
                                          "DTYPE B_ROWS ACTIVATION BEFORE GRAD SUMS"};
    const ty_operand *operand = task->operand, *a = &operand[TY_MATMUL_A], *b = &operand[TY_MATMUL_B];
    bool is_grad = ty_has_operand(task, TY_MATMUL_GRAD_AT);
    int sums = sums_of(task);
    ty_large_matmul_arguments arguments = {.bias = ty_operand_data(&operand[TY_MATMUL_BIAS]),
                                           .rows = (int)a->size[1],
                                           .columns = (int)b->size[2],
                                           .length = (int)a->size[2]};
    int64_t down = ty_ceil_div(arguments.rows, INT64_C(2) * TILE),
            across = ty_ceil_div(arguments.columns, TILE);
    int64_t clusters = TY_MIN(down * across, ty_gpu_of(task->device)->multiprocessors / 2);
    clusters -= sums == 2 ? clusters % across : 0;
    int64_t partials = sums == 2 ? clusters / across * 16 : down * 8;
    if (sums)
        TY_TRY(ty_scratch(execution,
                          (size_t)(partials * sums * arguments.columns) *
                              (sums == 2 ? sizeof(double) : sizeof(float)),
                          &arguments.partials));
    if (!execution->warm_up) {
        TY_TRY(ty_cuda_enter(task->device));
        TY_TRY(map_operand(&arguments.a, a, TILE));
        TY_TRY(map_operand(&arguments.b, b, LINE));
        TY_TRY(map_operand(&arguments.out, &operand[TY_MATMUL_OUT], TY_LARGE_STRIP));
        TY_TRY(map_operand(&arguments.extra, &operand[is_grad ? TY_MATMUL_GRAD_AT : TY_MATMUL_BEFORE],
                           TY_LARGE_STRIP));
    }
    ty_cuda_grid grid = {{clusters, 1, 2}, THREADS, TY_LARGE_SHARED_BYTES, .clustered = true};
    const int64_t defines[] = {a->dtype,
                               ty_dense_dim(b) == 1,
                               task->as.matmul.activation,
                               ty_has_operand(task, TY_MATMUL_BEFORE),
                               is_grad,
                               sums};
    TY_TRY(ty_cuda_launch(execution, &source, defines, &grid, &arguments));
    return sums ? ty_add_partials(&operand[TY_SUMMED_COLUMNS], arguments.partials, partials, execution)
                : TY_OK;
}
