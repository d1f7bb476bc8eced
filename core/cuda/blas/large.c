#include "cuda/blas/large.h"

#include "cuda/blas/programs.h"
#include "cuda/operands.h"
#include "cuda/partials.h"

#include <stdalign.h>

#include "cuda/kernels/large_matmul.h"

enum { TILE = TY_LARGE_TILE, LINE = TY_LARGE_LINE, THREADS = 384 };
/* cuBLASLt's larger tiles gain a little with each term of the sums. So many terms make up for each byte of a
 * result that a loop of its own would move. */
enum { TERMS_A_BYTE = 512, SHORTEST_SUM = 8 };
/* b should stay in the cache. Only so much arithmetic hides behind the other warps' matmul, and only so many
 * bytes of a result's inputs fit in registers. */
enum { LARGEST_B = 12 << 20, MOST_INSTRUCTIONS = 48, MOST_HELD_BYTES = 6 };

/* A matrix of the epilogue as [1, rows, columns]. */
static ty_operand as_batch(ty_operand x)
{
    if (x.rank == 2)
        x.view = (ty_view){x.storage, x.offset, x.dtype, 3, {1, x.size[0], x.size[1]}, {0, x.stride[0], 1}};
    return x;
}

static bool has_aligned_lines(ty_operand x)
{
    return ty_cuda_lanes(&x, x.size[ty_dense_dim(&x)] | x.stride[3 - ty_dense_dim(&x)], 8) == 8;
}

/* How the kernel reaches what it does not multiply. */
typedef struct {
    const ty_operand *boxed, *second_boxed, *summed;
    bool boxes_input, is_possible;
    int saved_bytes, held_bytes; /* for each result */
} ending;

static void add_operand(ending *e, const ty_operand *x, bool is_output, bool saves)
{
    if (x->kind != TY_MEMORY || !x->stride[x->rank - 1])
        return;
    bool down = x->rank > 1 && x->stride[x->rank - 2];
    int size = (int)ty_dtype_size(x->dtype);
    bool can_box = down && size == 2 && has_aligned_lines(as_batch(*x));
    if (can_box && is_output && !e->boxed) {
        e->boxed = x;
    } else if (can_box && !e->second_boxed) {
        e->second_boxed = x;
        e->boxes_input = !is_output;
    } else {
        e->is_possible &= ty_cuda_lanes(x, down ? x->stride[x->rank - 2] : 0, 2) == 2;
        e->held_bytes += is_output ? 0 : size;
        size = is_output ? 0 : -size / 2; /* threads wait for it, as the copy engine would not */
    }
    e->saved_bytes += down && saves ? size : 0;
}

static ending plan_ending(const ty_task *task)
{
    const ty_program *program = task->as.matmul.epilogue;
    ty_operands inputs = ty_matmul_operands(task, TY_EPILOGUE_INPUTS),
                outputs = ty_matmul_operands(task, TY_EPILOGUE_OUTPUTS);
    bool has_moments = ty_matmul_has(task, TY_MATMUL_MOMENTS);
    ending e = {.is_possible = true, .saved_bytes = 2};
    for (int i = 0; i < outputs.count; i++) {
        bool is_summed = program->summed_outputs >> i & 1;
        e.is_possible &= !is_summed ||
                         (!e.summed && outputs.at[i].dtype != TY_FLOAT64 && ty_is_float(outputs.at[i].dtype));
        if (is_summed)
            e.summed = &outputs.at[i];
        else
            add_operand(&e, &outputs.at[i], true, true);
    }
    e.is_possible &= has_moments ? !program && !ty_matmul_has(task, TY_MATMUL_BIAS) : e.boxed != NULL;
    add_operand(&e, ty_matmul_operand(task, TY_MATMUL_OUT), true, has_moments);
    for (int i = 0; i < inputs.count; i++)
        add_operand(&e, &inputs.at[i], false, true);
    add_operand(&e, &task->operand[TY_MATMUL_ADDEND], false, false);
    add_operand(&e, &task->operand[TY_MATMUL_BIAS], false, false);
    e.summed = has_moments ? ty_matmul_operand(task, TY_MATMUL_MOMENTS) : e.summed;
    e.is_possible &= e.boxed && e.held_bytes <= MOST_HELD_BYTES &&
                     (!program || ty_instructions_for(program) <= MOST_INSTRUCTIONS);
    return e;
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
    const ty_operand *a = &task->operand[TY_MATMUL_A], *b = &task->operand[TY_MATMUL_B];
    const ty_gpu *gpu = ty_gpu_of(task->device);
    int64_t m = a->size[1], k = a->size[2], n = b->size[2];
    if (ty_is_plain_matmul(task) || a->kind == TY_ABSENT || ty_product_count(task) > 1 ||
        ty_matmul_has(task, TY_MATMUL_A_SUMS) || !ty_is_half(a->dtype) || a->size[0] != 1 ||
        a->stride[2] != 1 || m < TILE || m >= INT32_MAX / 2 || k < SHORTEST_SUM || n < LINE ||
        k * n > LARGEST_B || m * n < (int64_t)gpu->multiprocessors * TILE * TILE * 3 / 2 ||
        (ty_matmul_has(task, TY_MATMUL_MOMENTS) &&
         (k < LINE || n > (int64_t)gpu->multiprocessors / 8 * TILE)))
        return false;
    ending e = plan_ending(task);
    return e.is_possible && k <= TERMS_A_BYTE * e.saved_bytes && has_aligned_lines(*a) &&
           has_aligned_lines(*b) && ty_cuda_has_wgmma(task->device);
}

static ty_status map_operand(ty_box_map *map, const ty_operand *x, int lines)
{
    if (!x)
        return TY_OK;
    ty_operand matrix = as_batch(*x);
    return ty_cuda_status(map_boxes(map, &matrix, ty_operand_data(x), lines), "cuTensorMapEncodeTiled");
}

ty_status ty_run_large_matmul(const ty_task *task, ty_execution *execution)
{
    static const ty_cuda_source source = {"large_matmul.cu", "large_matmul",
                                          "DTYPE B_ROWS BOXED SECOND_BOXED BOXES_INPUT SUMS"};
    const ty_operand *a = &task->operand[TY_MATMUL_A], *b = &task->operand[TY_MATMUL_B];
    ending e = plan_ending(task);
    int sums = ty_matmul_has(task, TY_MATMUL_MOMENTS) ? 2 : e.summed != NULL;
    ty_large_matmul_arguments arguments = {
        .rows = (int)a->size[1], .columns = (int)b->size[2], .length = (int)a->size[2]};
    int64_t down = ty_ceil_div(arguments.rows, INT64_C(2) * TILE),
            across = ty_ceil_div(arguments.columns, TILE);
    int64_t clusters = TY_MIN(down * across, ty_gpu_of(task->device)->multiprocessors / 2);
    clusters -= sums == 2 ? clusters % across : 0;
    int64_t partials = sums == 2 ? clusters / across * 16 : down * 8;
    size_t bytes = sums == 2 ? 2 * sizeof(double) : sizeof(float);
    if (sums)
        TY_TRY(ty_scratch(execution, (size_t)(partials * arguments.columns) * bytes, &arguments.partials));
    if (!execution->warm_up) {
        TY_TRY(ty_cuda_enter(task->device));
        TY_TRY(map_operand(&arguments.a, a, TILE));
        TY_TRY(map_operand(&arguments.b, b, LINE));
        TY_TRY(map_operand(&arguments.boxed, e.boxed, TY_LARGE_STRIP));
        TY_TRY(map_operand(&arguments.second_boxed, e.second_boxed, TY_LARGE_STRIP));
    }
    ty_cuda_grid grid = {{clusters, 1, 2}, THREADS, TY_LARGE_SHARED_BYTES, .clustered = true};
    const int64_t defines[] = {a->dtype,
                               ty_dense_dim(b) == 1,
                               ty_operand_number(task, e.boxed),
                               e.second_boxed ? ty_operand_number(task, e.second_boxed) : -1,
                               e.boxes_input,
                               sums};
    TY_TRY(ty_launch_matmul(task, execution, &source, defines, &grid, &arguments, arguments.operand));
    if (!sums)
        return TY_OK;
    ty_operand total = *e.summed;
    total.size[0] = sums;
    return ty_add_partials(&total, arguments.partials, partials, execution);
}
