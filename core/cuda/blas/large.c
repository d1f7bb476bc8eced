#include "cuda/blas/large.h"

#include "cuda/blas/programs.h"
#include "cuda/operands.h"
#include "cuda/partials.h"

#include <stdalign.h>

#include "cuda/kernels/large_matmul.h"

enum { TILE = TY_LARGE_TILE, LINE = TY_LARGE_LINE, SLICE = 16, THREADS = 384 };
enum { SHORTEST_SUM = 8 };
/* Costs are in terms of a result's sum. These are for a byte that a loop of its own would move, and for a
 * boxed operand whose epilogue no other tile's products hide. */
enum { TERMS_A_BYTE = 108, TERMS_A_BOX = 50 };
#define LIBRARY_SLOWDOWN 1.05 /* its last tiles leave some multiprocessors idle too */
#define UNPAIRED_SLOWDOWN 1.1 /* a tile alone reads more for its products */
/* Only so much arithmetic hides behind the other warps' matmul, and only so many bytes of a result's inputs
 * fit in registers. */
enum { MOST_INSTRUCTIONS = 48, MOST_HELD_BYTES = 6, MOST_SUMS = 3 };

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
    const ty_operand *boxed[2][TY_LARGE_BOXED], *summed; /* the inputs, then the outputs */
    int boxed_count[2], sum_count;
    bool is_possible;
    int saved_bytes, held_bytes; /* for each result */
} ending;

static void add_operand(ending *e, const ty_operand *x, bool is_output, bool saves)
{
    if (x->kind != TY_MEMORY || !x->stride[x->rank - 1])
        return;
    bool down = x->rank > 1 && x->stride[x->rank - 2];
    int size = (int)ty_dtype_size(x->dtype);
    bool can_box = down && size == 2 && has_aligned_lines(as_batch(*x));
    if (can_box && e->boxed_count[is_output] < TY_LARGE_BOXED) {
        e->boxed[is_output][e->boxed_count[is_output]++] = x;
    } else {
        e->is_possible &= ty_cuda_lanes(x, down ? x->stride[x->rank - 2] : 0, 2) == 2;
        e->held_bytes += is_output || (e->sum_count > 1 && !down) ? 0 : size;
        size = is_output ? 0 : -size / 2; /* threads wait for it, as the copy engine would not */
    }
    e->saved_bytes += down && saves ? size : 0;
}

/* Several sums are neighbouring outputs, and the rows of one matrix. */
static void add_sum(ending *e, const ty_operand *x)
{
    const ty_operand *first = e->summed = e->summed ? e->summed : x;
    e->is_possible &= ty_is_float(x->dtype) && x->dtype != TY_FLOAT64 && e->sum_count < MOST_SUMS &&
                      x == first + e->sum_count && x->storage == first->storage && x->dtype == first->dtype &&
                      x->offset == first->offset + e->sum_count * x->size[1];
    e->sum_count++;
}

/* Whether the sums are kept in registers from tile to tile. */
static bool stays_in_columns(const ty_task *task, const ending *e)
{
    return ty_matmul_has(task, TY_MATMUL_MOMENTS) || e->sum_count > 1;
}

static ending plan_ending(const ty_task *task)
{
    const ty_program *program = task->as.matmul.epilogue;
    ty_operands inputs = ty_matmul_operands(task, TY_EPILOGUE_INPUTS),
                outputs = ty_matmul_operands(task, TY_EPILOGUE_OUTPUTS);
    bool has_moments = ty_matmul_has(task, TY_MATMUL_MOMENTS);
    ending e = {.is_possible = true,
                .saved_bytes = 2 * (program || has_moments) + 4 * task->as.matmul.further_terms};
    for (int i = 0; i < outputs.count; i++) {
        if (program->summed_outputs >> i & 1)
            add_sum(&e, &outputs.at[i]);
        else
            add_operand(&e, &outputs.at[i], true, true);
    }
    e.is_possible &=
        has_moments ? !program && !ty_matmul_has(task, TY_MATMUL_BIAS) : !program || e.boxed_count[1];
    add_operand(&e, ty_matmul_operand(task, TY_MATMUL_OUT), true, has_moments);
    for (int i = 0; i < inputs.count; i++)
        if (!ty_holds_bits(task, &inputs.at[i]))
            add_operand(&e, &inputs.at[i], false, true);
    add_operand(&e, &task->operand[TY_MATMUL_ADDEND], false, false);
    add_operand(&e, &task->operand[TY_MATMUL_BIAS], false, false);
    e.summed = has_moments ? ty_matmul_operand(task, TY_MATMUL_MOMENTS) : e.summed;
    e.is_possible &= e.boxed_count[1] && e.held_bytes <= MOST_HELD_BYTES &&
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

/* The kernel takes the further terms first. */
static const ty_operand *factors_of(const ty_task *task, int term)
{
    ty_operands further = ty_matmul_operands(task, TY_FURTHER_TERMS);
    return 2 * term < further.count ? &further.at[2 * term] : &task->operand[TY_MATMUL_A];
}

static float scale_of(const ty_task *task, int term)
{
    return term < task->as.matmul.further_terms ? task->as.matmul.term_scale[term] : 1;
}

static int64_t tiles_down(const ty_task *task)
{
    return ty_ceil_div(task->operand[TY_MATMUL_A].size[1], INT64_C(2) * TILE);
}

static int64_t tiles_across(const ty_task *task, bool paired)
{
    return ty_ceil_div(task->operand[TY_MATMUL_B].size[2], TILE << paired);
}

static double cost_of(const ty_task *task, const ending *e, bool paired)
{
    int64_t clusters = ty_gpu_of(task->device)->multiprocessors / 2;
    int64_t rounds = ty_ceil_div(tiles_down(task) * tiles_across(task, paired), clusters);
    double room = (double)(rounds * clusters * 2 * TILE * (TILE << paired));
    double length = (double)ty_matmul_length(task), boxes = e->boxed_count[0] + e->boxed_count[1];
    return (paired ? length + TERMS_A_BOX * boxes : length * UNPAIRED_SLOWDOWN) * room /
           (double)(ty_matmul_rows(task) * task->operand[TY_MATMUL_B].size[2]);
}

static bool is_paired(const ty_task *task, const ending *e)
{
    return !stays_in_columns(task, e) && cost_of(task, e, true) < cost_of(task, e, false);
}

bool ty_large_matmul_suits(const ty_task *task)
{
    const ty_operand *a = &task->operand[TY_MATMUL_A];
    const ty_gpu *gpu = ty_gpu_of(task->device);
    int64_t m = a->size[1], k = ty_matmul_length(task), n = task->operand[TY_MATMUL_B].size[2];
    /* It takes long to compile, and would serve only the larger of varying sizes, whose results stay in
     * cache. */
    int fewest_quarter_rounds = task->as.matmul.sizes_vary ? 8 : 3;
    if (ty_is_plain_matmul(task) || a->kind == TY_ABSENT || ty_product_count(task) > 1 ||
        ty_matmul_has(task, TY_MATMUL_A_SUMS) || !ty_is_half(a->dtype) || a->size[0] != 1 || m < TILE ||
        TY_MAX(m, TY_MAX(n, k)) >= INT32_MAX / 2 || n < LINE ||
        m * n < (int64_t)gpu->multiprocessors * TILE * TILE * fewest_quarter_rounds / 4 ||
        (ty_matmul_has(task, TY_MATMUL_MOMENTS) && k < LINE))
        return false;
    for (int term = 0; term <= task->as.matmul.further_terms; term++) {
        const ty_operand *x = factors_of(task, term);
        if (x->stride[2] != 1 || x->size[2] < SHORTEST_SUM || !has_aligned_lines(x[0]) ||
            !has_aligned_lines(x[1]))
            return false;
    }
    ending e = plan_ending(task);
    if (stays_in_columns(task, &e) && n > (int64_t)gpu->multiprocessors / 8 * TILE)
        return false;
    double unfused = (double)k * LIBRARY_SLOWDOWN + TERMS_A_BYTE * e.saved_bytes;
    return e.is_possible && cost_of(task, &e, is_paired(task, &e)) <= unfused &&
           ty_cuda_has_wgmma(task->device);
}

static ty_status map_operand(ty_box_map *map, const ty_operand *x, int lines)
{
    if (!x)
        return TY_OK;
    ty_operand matrix = as_batch(*x);
    return ty_cuda_status(map_boxes(map, &matrix, ty_operand_data(x), lines), "cuTensorMapEncodeTiled");
}

static ty_status map_operands(const ty_task *task, const ending *e, ty_large_matmul_arguments *arguments)
{
    TY_TRY(ty_cuda_enter(task->device));
    for (int term = 0; term <= task->as.matmul.further_terms; term++) {
        TY_TRY(map_operand(&arguments->a[term], factors_of(task, term), TILE));
        TY_TRY(map_operand(&arguments->b[term], factors_of(task, term) + 1, LINE));
    }
    for (int i = 0; i < TY_LARGE_BOXED; i++) {
        TY_TRY(map_operand(&arguments->input[i], e->boxed[0][i], TY_LARGE_STRIP));
        TY_TRY(map_operand(&arguments->output[i], e->boxed[1][i], TY_LARGE_STRIP));
    }
    return TY_OK;
}

static int number_of(const ty_task *task, const ty_operand *x)
{
    return x ? ty_operand_number(task, x) : -1;
}

ty_status ty_run_large_matmul(const ty_task *task, ty_execution *execution)
{
    static const ty_cuda_source source = {"large_matmul.cu", "large_matmul",
                                          "DTYPE TERMS B_ROWS RESCALED SLICES PAIRED INPUT_0 INPUT_1 "
                                          "OUTPUT_0 OUTPUT_1 SUMS TOTALS FIRST_TOTAL"};
    ending e = plan_ending(task);
    int terms = 1 + task->as.matmul.further_terms, by_rows = 0, rescaled = 0, slices = 0;
    int sums = ty_matmul_has(task, TY_MATMUL_MOMENTS) ? 2 : e.sum_count > 1 ? 3 : e.sum_count;
    int total_rows = sums == 2 ? 2 : e.sum_count;
    ty_large_matmul_arguments arguments = {.rows = (int)task->operand[TY_MATMUL_A].size[1],
                                           .columns = (int)task->operand[TY_MATMUL_B].size[2]};
    for (int term = 0; term < terms; term++) {
        const ty_operand *x = factors_of(task, term);
        arguments.length[term] = (int)x->size[2];
        arguments.rescale[term] = scale_of(task, term) / scale_of(task, term + 1);
        by_rows |= (ty_dense_dim(&x[1]) == 1) << term;
        rescaled |= (arguments.rescale[term] != 1) << term;
        slices |= (int)TY_MAX(LINE - x->size[2], 0) / SLICE << 2 * term;
    }
    bool paired = is_paired(task, &e);
    int64_t down = tiles_down(task), across = tiles_across(task, paired);
    int64_t clusters = TY_MIN(down * across, ty_gpu_of(task->device)->multiprocessors / 2);
    clusters -= sums >= 2 ? clusters % across : 0;
    int64_t partials = sums >= 2 ? clusters / across * 16 : down * 8;
    size_t bytes = (size_t)total_rows * (sums == 2 ? sizeof(double) : sizeof(float));
    if (sums)
        TY_TRY(ty_scratch(execution, (size_t)(partials * arguments.columns) * bytes, &arguments.partials));
    if (!execution->warm_up)
        TY_TRY(map_operands(task, &e, &arguments));
    ty_cuda_grid grid = {{clusters, 1, 2}, THREADS, TY_LARGE_SHARED_BYTES, .clustered = true};
    const int64_t defines[] = {task->operand[TY_MATMUL_A].dtype,
                               terms,
                               by_rows,
                               rescaled,
                               slices,
                               paired,
                               number_of(task, e.boxed[0][0]),
                               number_of(task, e.boxed[0][1]),
                               number_of(task, e.boxed[1][0]),
                               number_of(task, e.boxed[1][1]),
                               sums,
                               sums == 3 ? e.sum_count : 0,
                               sums == 3 ? number_of(task, e.summed) : 0};
    TY_TRY(ty_launch_matmul(task, execution, &source, defines, &grid, &arguments, arguments.operand));
    if (!sums)
        return TY_OK;
    ty_operand total = *e.summed;
    total.size[0] = total_rows;
    return ty_add_partials(&total, arguments.partials, partials, execution);
}
