#include "cuda/blas/quantized_matvec.h"

#include "backend/matmul.h"
#include "cuda/blas/matvec.h"
#include "cuda/blas/programs.h"
#include "cuda/kernels/quantized_matvec.h"
#include "cuda/operands.h"

enum { TILE = TY_WEIGHT_TILE, SPAN = TY_WEIGHT_SPAN, MOST_WARPS = 16 };
/* Up to MOST_ROWS for each matrix, several passes over the blocks are faster than unpacking them. */
enum { MOST_ROWS = 64, MOST_EXACT_ROWS = 4, LONGEST_SIDE = 1 << 30, MOST_GROUPS = 4096 };
enum { STATIC_SHARED_BYTES = 2 << 10, AMPLE_SHARED_BYTES = 160 << 10 };
enum { MOST_RING_BYTES = 150 << 10 }; /* a larger ring measured slower */

bool ty_as_quantized_matvec(const ty_task *quantized, ty_task *matmul, ty_operand *operand)
{
    const ty_operand *a = &quantized->operand[TY_QUANTIZED_A], *w = &quantized->operand[TY_QUANTIZED_BLOCKS],
                     *out = &quantized->operand[quantized->input_count];
    int64_t m = ty_product(a->size, a->rank - 1), k = ty_last_size(a), n = ty_last_size(out);
    int64_t groups = ty_product(w->size, w->rank - 2), bytes = ty_last_size(w);
    for (int i = 0; i < TY_MATMUL_OPERANDS; i++)
        operand[i] = (ty_operand){
            .kind = i == TY_MATMUL_A || i == TY_MATMUL_B || i == TY_MATMUL_OUT ? TY_MEMORY : TY_ABSENT};
    operand[TY_MATMUL_A].view = (ty_view){a->storage, a->offset, a->dtype, 3, {1, m, k}, {0, k, 1}};
    operand[TY_MATMUL_B].view = (ty_view){
        w->storage, w->offset, w->dtype, 3, {groups, bytes, n}, {groups > 1 ? n * bytes : 0, 1, bytes}};
    operand[TY_MATMUL_OUT].view =
        (ty_view){out->storage, out->offset, out->dtype, 3, {1, m, n}, {m * n, n, 1}};
    *matmul = ty_plain_matmul(quantized->device, quantized->name, operand);
    matmul->as.matmul.b_format = quantized->as.quantized.dtype;
    return !quantized->as.quantized.for_gradient && ty_quantized_matvec_suits(matmul);
}

bool ty_quantized_matvec_suits(const ty_task *task)
{
    const ty_operand *a = &task->operand[TY_MATMUL_A], *b = &task->operand[TY_MATMUL_B];
    return a->size[1] <= (task->as.matmul.prologue ? MOST_EXACT_ROWS : MOST_ROWS * b->size[0]) &&
           TY_MAX(a->size[2], b->size[2]) <= LONGEST_SIDE && b->size[0] <= MOST_GROUPS &&
           ty_programs_suit_matvec(task);
}

/* How the kernel divides its work. */
typedef struct {
    int64_t rows, batches, block_columns, warps, pitch, depth, shared_bytes;
} division;

static void divide_rows(division *d, const ty_task *task, bool is_grouped)
{
    const ty_operand *a = &task->operand[TY_MATMUL_A];
    int64_t m = a->size[1], groups = task->operand[TY_MATMUL_B].size[0], typical = ty_ceil_div(m, groups);
    d->rows = typical <= MOST_EXACT_ROWS ? typical : typical <= 8 || !ty_is_half(a->dtype) ? 8 : 16;
    /* Each group, and the rows after the last, may end in a batch that is not full. A block more than there
     * can be batches looks at every end, and so finds a bad one. */
    d->batches = is_grouped ? TY_MIN(m / d->rows + groups + 1, m) + 1 : ty_ceil_div(m, d->rows);
}

/* With the copy engine, one more warp fills the ring. */
static bool has_feeder(const ty_task *task)
{
    return ty_gpu_of(task->device)->architecture >= 90;
}

/* The ring must have room for several rounds, and many rows take many registers. A block of up to 8 warps,
 * with the feeder, has the most for each thread. */
static int64_t most_warps_for(const ty_task *task, int64_t rows)
{
    if (ty_gpu_of(task->device)->shared_bytes < AMPLE_SHARED_BYTES)
        return MOST_WARPS / 4;
    bool is_half = ty_is_half(task->operand[TY_MATMUL_A].dtype),
         has_offsets = task->as.matmul.b_format != TY_Q8_0;
    if (has_offsets && rows * (is_half ? 1 : 2) > 8)
        return MOST_WARPS / 2 - 1;
    return has_offsets && rows <= (is_half ? MOST_EXACT_ROWS : 1) ? MOST_WARPS : MOST_WARPS / 2;
}

static division divide(const ty_task *task, bool is_grouped)
{
    const ty_operand *a = &task->operand[TY_MATMUL_A];
    const ty_gpu *gpu = ty_gpu_of(task->device);
    int64_t m = a->size[1], k = a->size[2], n = task->operand[TY_MATMUL_B].size[2];
    int64_t products = ty_product_count(task), span_bytes = ty_bytes_for(task->as.matmul.b_format, SPAN);
    division d;
    divide_rows(&d, task, is_grouped);
    int64_t most_warps = most_warps_for(task, d.rows);
    int64_t spans = ty_ceil_div(k, SPAN), rounds = ty_ceil_div(spans, most_warps);
    d.warps = ty_ceil_div(spans, rounds);
    /* With room for a row's skew, and so that 8 rows start in different banks. */
    d.pitch = (d.warps * span_bytes + 14 + 15) / 16 * 16 | 16;
    int64_t blocks = (most_warps + 1) / (d.warps + 1);
    int64_t room = (int64_t)gpu->shared_bytes / blocks - STATIC_SHARED_BYTES;
    room -= task->as.matmul.prologue ? m * k * (int64_t)ty_dtype_size(a->dtype) : 0;
    int64_t tile_sums = TILE * d.warps * d.rows * (int64_t)sizeof(float);
    int64_t across = TY_MAX(gpu->multiprocessors * blocks / ty_ceil_div(m, d.rows), 1);
    int64_t tiles = ty_ceil_div(ty_ceil_div(n, across) * products, TILE);
    int64_t spare = TY_MIN(room / (d.rows > MOST_EXACT_ROWS ? 2 : 4), room - 3 * TILE * d.pitch);
    tiles = ty_ceil_div(tiles, ty_ceil_div(tiles, TY_MAX(spare / tile_sums, 1)));
    d.block_columns = tiles * TILE / products;
    int64_t stages = TY_MIN(room - tiles * tile_sums, MOST_RING_BYTES) / (TILE * d.pitch);
    d.depth = TY_MAX(TY_MIN(stages, tiles * rounds + !has_feeder(task)), 2);
    d.shared_bytes = d.depth * TILE * d.pitch + tiles * tile_sums;
    return d;
}

ty_status ty_run_quantized_matvec(const ty_task *task, const ty_operand *ends, ty_execution *execution)
{
    static const ty_cuda_source source = {
        "quantized_matvec.cu", "quantized_matvec",
        "FORMAT DTYPE ROWS LENGTH LANES ALIGNMENT PITCH DEPTH READ_ONLY GROUPED FEEDER"};
    const ty_operand *a = &task->operand[TY_MATMUL_A], *b = &task->operand[TY_MATMUL_B];
    bool feeder = has_feeder(task);
    division d = divide(task, ends);
    int alignment = 16;
    for (int i = 0; i < ty_product_count(task); i++)
        alignment = ty_cuda_lanes(ty_matmul_factor(task, i), b->size[1], alignment);
    ty_quantized_matvec_arguments arguments = {.a = ty_operand_data(a),
                                               .a_row = a->size[2],
                                               .b_group = b->stride[0],
                                               .rows = (int32_t)a->size[1],
                                               .columns = (int32_t)b->size[2],
                                               .block_columns = (int32_t)d.block_columns};
    if (ends)
        arguments.groups = (ty_groups){ty_operand_data(ends), ty_gpu_of(task->device)->faults,
                                       (int32_t)b->size[0], arguments.rows, TY_FAULT_GROUP_END};
    const int64_t defines[] = {task->as.matmul.b_format - TY_Q8_0,
                               a->dtype,
                               d.rows,
                               a->size[2],
                               ty_cuda_lanes(a, 0, 16 / (int)ty_dtype_size(a->dtype)),
                               alignment,
                               d.pitch,
                               d.depth,
                               ty_has_read_only_factors(task, execution),
                               ends != NULL,
                               feeder};
    ty_cuda_grid grid = {{ty_ceil_div(b->size[2], d.block_columns), d.batches},
                         32 * (int)(d.warps + feeder),
                         (size_t)d.shared_bytes};
    return ty_launch_matmul(task, execution, &source, defines, &grid, &arguments, arguments.operand);
}
