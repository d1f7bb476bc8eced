/* Launches kernels/flash_attention.cu, which takes any lengths, masks and ranges without compiling again. */
#include "cuda/launch.h"
#include "cuda/sequence/attention.h"

enum { WIDEST = 256, STRIP = 16, HEADS_AT_ONCE = 32, STATIC_SHARED_BYTES = 256 };

typedef enum { FORWARD, QUERY_GRAD, KEY_GRAD } pass;
enum { KEY_SIDE = 1, VALUE_SIDE = 2 };

/* A block's threads, the positions that it streams at a time, and how many blocks share a multiprocessor. */
typedef struct {
    int threads, step, blocks;
} tiling;

static int64_t widest_of(const ty_task *task)
{
    return TY_MAX(task->operand[TY_ATTENTION_Q].size[3], task->operand[TY_ATTENTION_V].size[3]);
}

static int rows_of(tiling t)
{
    return t.threads / 32 * STRIP;
}

static size_t shared_bytes(const ty_task *task, pass which, tiling t)
{
    int64_t line = ty_ceil_div(widest_of(task) * (int64_t)ty_dtype_size(task->operand[0].dtype), 128) * 128;
    int kept = which == FORWARD ? 1 : 2;
    return 1024 + (size_t)(line * (kept * rows_of(t) + 4 * t.step)) +
           (which == KEY_GRAD ? 2 * sizeof(int) * TY_NOTES * (size_t)t.step : 0);
}

/* No threads if the GPU has too little shared memory. */
static tiling tiling_for(const ty_task *task, pass which)
{
    /* For widths up to 64, 128 and 256. */
    static const tiling of_halves[3][3] = {{{128, 64, 4}, {128, 64, 3}, {128, 64, 3}},
                                           {{256, 64, 2}, {128, 64, 2}, {128, 64, 2}},
                                           {{256, 64, 1}, {128, 64, 1}, {128, 64, 1}}};
    static const tiling of_floats[3][3] = {{{128, 64, 2}, {128, 32, 2}, {128, 32, 2}},
                                           {{128, 32, 2}, {128, 16, 2}, {128, 16, 2}},
                                           {{128, 32, 1}, {128, 16, 1}, {128, 16, 1}}};
    const ty_gpu *gpu = ty_gpu_of(task->device);
    bool is_half = ty_is_half(task->operand[TY_ATTENTION_Q].dtype);
    tiling t = (is_half ? of_halves : of_floats)[(widest_of(task) > 64) + (widest_of(task) > 128)][which];
    if (is_half && widest_of(task) <= 64 && which == QUERY_GRAD && !ty_mask_dtype(task) &&
        task->as.attention.dropout == 0)
        t.blocks++;
    while (t.threads && shared_bytes(task, which, t) + STATIC_SHARED_BYTES > (size_t)gpu->shared_bytes) {
        if (t.step > 32 || (t.threads == 128 && t.step > 16 && gpu->architecture != 90))
            t.step /= 2;
        else
            t.threads -= 128;
    }
    return t;
}

bool ty_flash_attention_suits(const ty_task *task)
{
    const ty_operand *q = &task->operand[TY_ATTENTION_Q], *k = &task->operand[TY_ATTENTION_K];
    bool scales_early = ty_log_sum_terms(q->dtype, ty_mask_dtype(task)) == 2;
    return ty_gpu_of(task->device)->architecture >= 80 && q->dtype != TY_FLOAT64 && k->dtype == q->dtype &&
           widest_of(task) <= WIDEST && ty_has_aligned_heads(task) &&
           (scales_early || task->as.attention.scale > 0) &&
           TY_MAX(q->size[2], k->size[2]) <= (int64_t)UINT16_MAX * 4 * STRIP &&
           q->size[0] * q->size[1] <= (int64_t)UINT16_MAX * HEADS_AT_ONCE &&
           tiling_for(task, FORWARD).threads &&
           (task->kernel == TY_KERNEL_ATTENTION || tiling_for(task, KEY_GRAD).threads);
}

static ty_status find_mask_spans(const ty_task *task, ty_execution *execution, ty_flash_arguments *flash)
{
    static const ty_cuda_source source = {"mask_spans.cu", "mask_spans", "DTYPE MASK"};
    const ty_operand *mask = &task->operand[TY_ATTENTION_MASK];
    ty_dtype dtype = task->operand[TY_ATTENTION_Q].dtype;
    ty_heads *spans = &flash->mask_spans;
    int64_t rows = 1, size[3], length = ty_ceil_div(mask->size[3], STRIP) * STRIP + TY_BIAS_MARGIN;
    for (int d = 2; d >= 0; d--) {
        size[d] = mask->stride[d] ? mask->size[d] : 1;
        spans->stride[d] = mask->stride[d] ? rows : 0;
        rows *= size[d];
    }
    TY_TRY(ty_scratch(execution, (size_t)rows * sizeof(ty_mask_span), &spans->data));
    flash->biases.length = (int)length;
    TY_TRY(ty_scratch(execution, (size_t)((rows + 1) * length) * ty_dtype_size(dtype), &flash->biases.data));
    ty_mask_spans_arguments arguments = {ty_heads_of(task, TY_ATTENTION_MASK),
                                         spans->data,
                                         flash->biases,
                                         (int)size[1],
                                         (int)size[2],
                                         (int)mask->size[3]};
    ty_cuda_grid grid = {{rows}, mask->size[3] > 4096 ? 1024 : 128};
    return ty_cuda_launch(execution, &source, (const int64_t[]){dtype, mask->dtype}, &grid, &arguments);
}

static ty_status launch(const ty_task *task, ty_execution *execution, pass which, int sides,
                        const ty_flash_arguments *arguments)
{
    static const char defines[] = "DTYPE WIDTH VALUE_WIDTH MASK DROPS TF32 STEP BLOCKS SIDES";
    static const ty_cuda_source sources[] = {{"flash_attention.cu", "flash_attention", defines},
                                             {"flash_attention.cu", "flash_query_grad", defines},
                                             {"flash_attention.cu", "flash_key_grad", defines}};
    const ty_operand *q = &task->operand[TY_ATTENTION_Q], *v = &task->operand[TY_ATTENTION_V];
    const int64_t *kept = which == KEY_GRAD ? v->size : q->size;
    tiling t = tiling_for(task, which);
    int64_t heads = kept[0] * kept[1] * (which == KEY_GRAD ? arguments->shares : 1),
            handfuls = ty_ceil_div(heads, HEADS_AT_ONCE);
    ty_cuda_grid grid = {{ty_ceil_div(heads, handfuls), ty_ceil_div(kept[2], rows_of(t)), handfuls},
                         t.threads,
                         shared_bytes(task, which, t)};
    const int64_t values[] = {q->dtype,
                              q->size[3],
                              v->size[3],
                              ty_mask_dtype(task),
                              task->as.attention.dropout > 0,
                              task->as.attention.tf32,
                              t.step,
                              t.blocks,
                              sides};
    return ty_cuda_launch(execution, &sources[which], values, &grid, arguments);
}

/* Few key heads would leave most of the GPU idle, so the heads that share each are divided among blocks. */
static ty_status share_groups(const ty_task *task, ty_execution *execution, int sides, ty_flash_arguments *a)
{
    const int64_t *size = task->operand[TY_ATTENTION_K].size;
    tiling t = tiling_for(task, KEY_GRAD);
    int64_t blocks = size[0] * size[1] * ty_ceil_div(size[2], rows_of(t));
    int64_t room = TY_MIN(ty_gpu_of(task->device)->multiprocessors * t.blocks * 3 / 2, TY_CUDA_COUNTERS);
    a->shares = 1;
    while (a->call.group % a->shares || (a->shares < a->call.group && blocks * a->shares < room))
        a->shares++;
    if (a->shares == 1)
        return TY_OK;
    int64_t sums = (sides == KEY_SIDE ? 1 : 2) * ty_ceil_div(widest_of(task), 64) * 64 * rows_of(t);
    TY_TRY(ty_cuda_counters(execution, &a->counters));
    return ty_scratch(execution, (size_t)(blocks * a->shares * sums) * sizeof(float), (void **)&a->partial);
}

ty_status ty_run_flash_attention(const ty_task *task, ty_execution *execution)
{
    ty_flash_arguments arguments = ty_flash_arguments_of(task);
    if (ty_mask_dtype(task))
        TY_TRY(find_mask_spans(task, execution, &arguments));
    if (task->kernel == TY_KERNEL_ATTENTION)
        return launch(task, execution, FORWARD, 0, &arguments);

    const int64_t *size = task->operand[TY_ATTENTION_Q].size, rows = rows_of(tiling_for(task, QUERY_GRAD));
    arguments.padded_queries = (int)(ty_ceil_div(size[2], rows) * rows);
    size_t words = (size_t)(size[0] * size[1] * arguments.padded_queries);
    TY_TRY(ty_scratch(execution, words * TY_NOTES * sizeof(int), (void **)&arguments.notes));
    TY_TRY(ty_scratch(execution, words / STRIP * 2 * sizeof(int), (void **)&arguments.strip_spans));
    TY_TRY(launch(task, execution, QUERY_GRAD, 0, &arguments));
    int sides = widest_of(task) <= 128 ? KEY_SIDE | VALUE_SIDE : KEY_SIDE;
    TY_TRY(share_groups(task, execution, sides, &arguments));
    TY_TRY(launch(task, execution, KEY_GRAD, sides, &arguments));
    return sides == KEY_SIDE ? launch(task, execution, KEY_GRAD, VALUE_SIDE, &arguments) : TY_OK;
}
