#include "cuda/blas/small.h"

#include "base/hash.h"
#include "cuda/blas/programs.h"
#include "cuda/kernels/small_matmul.h"
#include "cuda/operands.h"

enum { TILE = 32, STEP_BYTES = 64, MOST_WARPS = 8, MOST_SPLITS = 8 };
/* A step is one warp's matmul of two tiles. Beyond this many for each multiprocessor, cuBLASLt is faster;
 * for long sums, sooner against a kernel that takes its sizes as arguments. */
enum { MOST_STEPS = 64, MOST_GENERAL_STEPS = 8, MOST_STEPS_IN_A_ROW = 16 };

static int64_t tiles_of(const ty_task *task)
{
    const int64_t *size = ty_matmul_operand(task, TY_MATMUL_OUT)->size;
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

/* A thread holds the epilogue's inputs for several results while it multiplies. */
static bool has_room_for_epilogue(const ty_task *task)
{
    enum { MOST_BYTES = 16 };
    ty_operands inputs = ty_matmul_operands(task, TY_EPILOGUE_INPUTS);
    size_t bytes = 0;
    for (int i = 0; i < inputs.count; i++)
        bytes +=
            inputs.at[i].kind == TY_MEMORY && inputs.at[i].stride[1] ? ty_dtype_size(inputs.at[i].dtype) : 0;
    return bytes <= MOST_BYTES && !(task->as.matmul.epilogue && task->as.matmul.epilogue->summed_outputs);
}

bool ty_small_matmul_suits(const ty_task *task)
{
    const ty_operand *a = &task->operand[TY_MATMUL_A], *b = &task->operand[TY_MATMUL_B];
    const ty_gpu *gpu = ty_gpu_of(task->device);
    bool is_long = task->as.matmul.sizes_vary && steps_of_a_tile(task) > MOST_WARPS;
    int64_t most_steps = is_long ? MOST_GENERAL_STEPS : MOST_STEPS;
    return a->dtype != TY_FLOAT64 && gpu->architecture >= 80 && a->size[0] == 1 &&
           !task->as.matmul.prologue && ty_product_count(task) == 1 &&
           !ty_matmul_has(task, TY_MATMUL_MOMENTS) && has_room_for_epilogue(task) && is_compact(a) &&
           is_compact(b) &&
           steps_of_a_tile(task) <= (int64_t)MOST_STEPS_IN_A_ROW * MOST_WARPS * MOST_SPLITS &&
           tiles_of(task) * TY_MAX(steps_of_a_tile(task), 4) <= most_steps * gpu->multiprocessors;
}

/* How the sums of a tile are divided. */
typedef struct {
    int sharers, splits; /* warps of a block, and blocks */
    bool clustered;
} sharing;

static sharing choose_sharing(const ty_task *task, bool specialised)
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
    if (!specialised) /* two kernels serve all sizes */
        shared = (sharing){4, shared.splits >= 4 ? 4 : 1};
    shared.clustered = shared.splits > 1 && gpu->architecture >= 90;
    return shared;
}

/* Sizes that stay while others vary, as a classifier's do, keep their kernel: a general one is slow to build.
 * The first answer stands, since a later capture has only the scratch that its warm-up asked for. */
static bool has_own_kernel(const int64_t sizes[3], const ty_execution *execution)
{
    static ty_table first_met = TY_TABLE_INIT;
    static char fixed, varying;
    char *how = ty_table_put(&first_met, sizes, 3 * sizeof *sizes, execution->sizes_vary ? &varying : &fixed);
    return !execution->sizes_vary || how == &fixed;
}

ty_status ty_run_small_matmul(const ty_task *task, ty_execution *execution)
{
    static const ty_cuda_source source = {"small_matmul.cu", "small_matmul",
                                          "SIZE_M SIZE_N SIZE_K A_STEP B_STEP DTYPE OUT_DTYPE A_ROWS A_LANES "
                                          "B_ROWS B_LANES A_SUMS SPLITS CLUSTERED EXACT"};
    enum { SIZES = 5 };
    const ty_operand *a = &task->operand[TY_MATMUL_A], *out = ty_matmul_operand(task, TY_MATMUL_OUT);
    ty_factor_layout left = ty_layout_of_factor(a, 2),
                     right = ty_layout_of_factor(&task->operand[TY_MATMUL_B], 1);
    int64_t m = out->size[1], n = out->size[2], k = a->size[2];
    ty_small_matmul_arguments arguments = {.a = ty_operand_data(a),
                                           .a_sums =
                                               ty_operand_data(ty_matmul_operand(task, TY_MATMUL_A_SUMS)),
                                           .m = (int32_t)m,
                                           .n = (int32_t)n,
                                           .k = (int32_t)k,
                                           .a_step = (int32_t)left.step,
                                           .b_step = (int32_t)right.step};
    bool sums = ty_matmul_has(task, TY_MATMUL_A_SUMS);
    bool specialised = has_own_kernel((const int64_t[]){m, n, k}, execution);
    sharing shared = choose_sharing(task, specialised);
    ty_cuda_grid grid = {{ty_ceil_div(n, TILE) + sums, ty_ceil_div(m, TILE), shared.splits},
                         32 * shared.sharers,
                         .clustered = shared.clustered};
    if (shared.splits > 1) {
        size_t bytes = (size_t)ty_product(grid.blocks, 3) * TILE * TILE * sizeof(float);
        TY_TRY(ty_scratch(execution, bytes, (void **)&arguments.shares));
        TY_TRY(ty_cuda_counters(execution, &arguments.counters));
    }
    int64_t defines[] = {m,
                         n,
                         k,
                         left.step,
                         right.step,
                         a->dtype,
                         out->dtype,
                         left.by_rows,
                         left.lanes,
                         right.by_rows,
                         right.lanes,
                         sums,
                         shared.splits,
                         shared.clustered,
                         is_exact(task)};
    for (int i = 0; !specialised && i < SIZES; i++)
        defines[i] = 0;
    return ty_launch_matmul(task, execution, &source, defines, &grid, &arguments, arguments.operand);
}
