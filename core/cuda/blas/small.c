#include "cuda/blas/small.h"

#include "cuda/kernels/small_matmul.h"
#include "cuda/launch.h"
#include "cuda/operands.h"

enum { TILE = 32, STEP_BYTES = 64, MOST_WARPS = 8, MOST_SPLITS = 8 };
/* A step is one warp's matmul of two tiles. Beyond this many for each multiprocessor, cuBLASLt is faster. */
enum { MOST_STEPS = 64, MOST_STEPS_IN_A_ROW = 16 };

static int64_t tiles_of(const ty_task *task)
{
    const int64_t *size = task->operand[TY_MATMUL_OUT].size;
    return ty_ceil_div(size[1], TILE) * ty_ceil_div(size[2], TILE);
}

static int64_t steps_of_a_tile(const ty_task *task)
{
    const ty_operand *a = &task->operand[TY_MATMUL_A];
    return ty_ceil_div(a->size[2] * (int64_t)ty_dtype_size(a->dtype), STEP_BYTES);
}

static bool is_exact(const ty_task *task)
{
    return task->operand[TY_MATMUL_A].dtype == TY_FLOAT32 && !task->as.matmul.tf32;
}

/* Offsets are of 32 bits, even those of a tile's part outside the matrix. */
static bool is_compact(const ty_operand *x)
{
    return TY_MAX(x->stride[1], x->stride[2]) < 1 << 16 && TY_MAX(x->size[1], x->size[2]) < 1 << 14;
}

bool ty_small_matmul_suits(const ty_task *task)
{
    const ty_operand *a = &task->operand[TY_MATMUL_A], *b = &task->operand[TY_MATMUL_B];
    const ty_gpu *gpu = ty_gpu_of(task->device);
    return a->dtype != TY_FLOAT64 && gpu->architecture >= 80 && task->operand[TY_MATMUL_OUT].size[0] == 1 &&
           is_compact(a) && is_compact(b) &&
           steps_of_a_tile(task) <= (int64_t)MOST_STEPS_IN_A_ROW * MOST_WARPS * MOST_SPLITS &&
           tiles_of(task) * TY_MAX(steps_of_a_tile(task), 4) <= (int64_t)MOST_STEPS * gpu->multiprocessors;
}

/* How the sums of a tile are divided. */
typedef struct {
    int sharers, splits; /* warps of a block, and blocks */
    bool clustered;
} sharing;

static sharing choose_sharing(const ty_task *task)
{
    const ty_gpu *gpu = ty_gpu_of(task->device);
    int64_t tiles = tiles_of(task), steps = steps_of_a_tile(task);
    sharing shared = {2, 1};
    while (shared.sharers < MOST_WARPS && shared.sharers < steps &&
           2 * tiles * shared.sharers <= INT64_C(13) * gpu->multiprocessors)
        shared.sharers *= 2;
    /* Meeting other blocks costs about two steps, or less while most of the GPU is idle. */
    int64_t worth = 8 * tiles <= gpu->multiprocessors || is_exact(task) ? 1 : 3;
    while (shared.splits < MOST_SPLITS && steps > worth * shared.sharers * shared.splits &&
           2 * tiles * shared.splits <= gpu->multiprocessors)
        shared.splits *= 2;
    if (shared.splits >= 4 && !is_exact(task)) /* large clusters of large blocks would wait for room */
        shared.sharers /= 2;
    shared.clustered = shared.splits > 1 && gpu->architecture >= 90;
    return shared;
}

static int parts_of(const ty_task *task)
{
    static const int bits[TY_MATMUL_OPERANDS] = {[TY_MATMUL_BIAS] = TY_WITH_BIAS,
                                                 [TY_MATMUL_ADDEND] = TY_WITH_ADDEND,
                                                 [TY_MATMUL_GRAD_AT] = TY_WITH_GRAD,
                                                 [TY_MATMUL_BEFORE] = TY_WITH_BEFORE,
                                                 [TY_MATMUL_A_SUMS] = TY_WITH_A_SUMS};
    int parts = 0;
    for (int i = 0; i < TY_MATMUL_OPERANDS; i++)
        parts |= task->operand[i].kind == TY_MEMORY ? bits[i] : 0;
    return task->as.matmul.beta == 0 ? parts & ~TY_WITH_ADDEND : parts;
}

ty_status ty_run_small_matmul(const ty_task *task, ty_execution *execution)
{
    static const ty_cuda_source source = {
        "small_matmul.cu", "small_matmul",
        "DTYPE OUT_DTYPE SIZE_M SIZE_N SIZE_K A_ROWS A_STEP A_LANES B_ROWS B_STEP B_LANES "
        "OUT_LANES PARTS ACTIVATION SPLITS CLUSTERED EXACT"};
    const ty_operand *operand = task->operand, *out = &operand[TY_MATMUL_OUT];
    const ty_matmul_parameters *how = &task->as.matmul;
    ty_small_matmul_arguments arguments = {.a = ty_operand_data(&operand[TY_MATMUL_A]),
                                           .b = ty_operand_data(&operand[TY_MATMUL_B]),
                                           .bias = ty_operand_data(&operand[TY_MATMUL_BIAS]),
                                           .addend = ty_operand_data(&operand[TY_MATMUL_ADDEND]),
                                           .grad_at = ty_operand_data(&operand[TY_MATMUL_GRAD_AT]),
                                           .out = ty_operand_data(out),
                                           .before = ty_operand_data(&operand[TY_MATMUL_BEFORE]),
                                           .a_sums = ty_operand_data(&operand[TY_MATMUL_A_SUMS]),
                                           .alpha = (float)how->alpha,
                                           .beta = (float)how->beta};
    int parts = parts_of(task), lanes = 4;
    sharing shared = choose_sharing(task);
    for (int i = TY_MATMUL_BIAS; i <= TY_MATMUL_BEFORE; i++)
        lanes = ty_cuda_lanes(&operand[i], out->size[2], lanes);
    ty_cuda_grid grid = {{ty_ceil_div(out->size[2], TILE) + !!(parts & TY_WITH_A_SUMS),
                          ty_ceil_div(out->size[1], TILE), shared.splits},
                         32 * shared.sharers,
                         .clustered = shared.clustered};
    if (shared.splits > 1) {
        size_t bytes = (size_t)ty_product(grid.blocks, 3) * TILE * TILE * sizeof(float);
        TY_TRY(ty_scratch(execution, bytes, (void **)&arguments.shares));
        TY_TRY(ty_cuda_counters(execution, &arguments.counters));
    }
    ty_factor_layout a = ty_layout_of_factor(&operand[TY_MATMUL_A], 2),
                     b = ty_layout_of_factor(&operand[TY_MATMUL_B], 1);
    const int64_t defines[] = {operand[TY_MATMUL_A].dtype,
                               out->dtype,
                               out->size[1],
                               out->size[2],
                               operand[TY_MATMUL_A].size[2],
                               a.by_rows,
                               a.step,
                               a.lanes,
                               b.by_rows,
                               b.step,
                               b.lanes,
                               lanes,
                               parts,
                               how->activation,
                               shared.splits,
                               shared.clustered,
                               is_exact(task)};
    return ty_cuda_launch(execution, &source, defines, &grid, &arguments);
}
