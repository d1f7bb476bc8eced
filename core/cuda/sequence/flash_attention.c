/* Launches kernels/flash_attention.cu, which takes any lengths, masks and ranges without compiling again. */
#include "cuda/boxes.h"
#include "cuda/launch.h"
#include "cuda/sequence/attention.h"

enum { WIDEST = 256, STRIP = 16, FEWEST_HEADS = 32, STATIC_SHARED_BYTES = 256 };
/* What a handful of heads may stream, so that it stays in the L2 cache. */
enum { HANDFUL_BYTES = 16 << 20 };
/* Queries that pass each key, from which a block's start counts for little beside larger tiles. */
enum { MANY_QUERIES = 4096 };

typedef enum { FORWARD, QUERY_GRAD, KEY_GRAD } pass;
enum { KEY_SIDE = 1, VALUE_SIDE = 2 };

/* A block's threads, the positions that it streams at a time, how many blocks share a multiprocessor, and the
 * stages of its ring. */
typedef struct {
    int threads, step, blocks, stages;
} tiling;

static const int streamed_in[3][2] = {
    {TY_ATTENTION_K, TY_ATTENTION_V}, {TY_ATTENTION_K, TY_ATTENTION_V}, {TY_ATTENTION_Q, TY_ATTENTION_D_OUT}};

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
    int64_t notes = which == KEY_GRAD ? sizeof(int) * TY_NOTES : 0;
    return (size_t)(1024 + line * kept * rows_of(t) + (2 * line + notes) * t.stages * t.step);
}

/* Whether the copy engine brings the streamed tiles. */
static bool is_boxed(const ty_task *task, pass which)
{
    bool boxed = ty_is_half(task->operand[TY_ATTENTION_Q].dtype);
    for (int i = 0; i < 2; i++) {
        const ty_operand *x = &task->operand[streamed_in[which][i]];
        for (int d = 0; d < 3; d++)
            boxed &= x->size[d] == 1 || x->stride[d] > 0;
    }
    return boxed && ty_cuda_has_wgmma(task->device);
}

/* Whether the keys' gradient has few blocks of much work each, which still fill the GPU. */
static bool has_long_columns(const ty_task *task)
{
    const int64_t *q = task->operand[TY_ATTENTION_Q].size, *k = task->operand[TY_ATTENTION_K].size;
    return q[1] / k[1] * q[2] >= MANY_QUERIES &&
           k[0] * k[1] * (k[2] / 128) >= ty_gpu_of(task->device)->multiprocessors * 3 / 2;
}

/* No threads if the GPU has too little shared memory. */
static tiling tiling_for(const ty_task *task, pass which)
{
    /* For widths up to 64, 128 and 256. */
    static const tiling of_halves[3][3] = {{{128, 64, 4, 2}, {128, 64, 3, 2}, {128, 64, 3, 2}},
                                           {{256, 64, 2, 2}, {128, 64, 2, 2}, {128, 64, 2, 2}},
                                           {{256, 64, 1, 2}, {128, 64, 1, 2}, {128, 64, 1, 2}}};
    static const tiling of_floats[3][3] = {{{128, 64, 2, 2}, {128, 32, 2, 2}, {128, 32, 2, 2}},
                                           {{128, 32, 2, 2}, {128, 16, 2, 2}, {128, 16, 2, 2}},
                                           {{128, 32, 1, 2}, {128, 16, 1, 2}, {128, 16, 1, 2}}};
    const ty_gpu *gpu = ty_gpu_of(task->device);
    bool is_half = ty_is_half(task->operand[TY_ATTENTION_Q].dtype);
    tiling t = (is_half ? of_halves : of_floats)[(widest_of(task) > 64) + (widest_of(task) > 128)][which];
    if (is_half && widest_of(task) <= 64 && !ty_mask_dtype(task) && task->as.attention.dropout == 0) {
        /* These leave registers to spare. */
        t.blocks += which == QUERY_GRAD || (which == FORWARD && is_boxed(task, which));
        if (which == KEY_GRAD && has_long_columns(task) && is_boxed(task, which))
            t = (tiling){256, 128, 1, 4};
    }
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
           q->size[0] * q->size[1] <= (int64_t)UINT16_MAX * FEWEST_HEADS &&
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

static ty_status map_heads(ty_box_map *map, ty_operand x, int rows)
{
    for (int d = 0; d < 3; d++) /* even a stride that is never taken must be aligned */
        x.stride[d] = x.size[d] == 1 ? 8 : x.stride[d];
    return ty_cuda_map_boxes(map, &x, rows);
}

/* The width of a second copy of the work, for a last tile that is mostly empty, as with 197 patches. */
static int narrow_step(const ty_task *task, const ty_execution *execution, pass which, tiling t)
{
    const ty_operand *streamed = &task->operand[streamed_in[which][0]];
    int last = (int)ty_ceil_div(streamed->size[2] % t.step, STRIP) * STRIP;
    return ty_specialises(execution) && ty_is_half(streamed->dtype) && last <= 32 && last < t.step ? last : 0;
}

/* As few handfuls as the cache allows, since each ends with short blocks and the next starts with long ones.
 */
static int64_t handfuls_of(const ty_task *task, pass which, int64_t heads)
{
    int64_t bytes = 0;
    for (int i = 0; i < 2; i++) {
        const ty_operand *x = &task->operand[streamed_in[which][i]];
        bytes += ty_product(x->size, 4) * (int64_t)ty_dtype_size(x->dtype);
    }
    return TY_MIN(ty_ceil_div(heads, FEWEST_HEADS), ty_ceil_div(bytes, HANDFUL_BYTES));
}

static ty_status launch(const ty_task *task, ty_execution *execution, pass which, int sides,
                        ty_flash_arguments *arguments)
{
    static const char defines[] =
        "DTYPE WIDTH VALUE_WIDTH MASK DROPS TF32 STEP BLOCKS STAGES BOXED NARROW SIDES";
    static const ty_cuda_source sources[] = {{"flash_attention.cu", "flash_attention", defines},
                                             {"flash_attention.cu", "flash_query_grad", defines},
                                             {"flash_attention.cu", "flash_key_grad", defines}};
    const ty_operand *q = &task->operand[TY_ATTENTION_Q], *v = &task->operand[TY_ATTENTION_V];
    const int64_t *kept = which == KEY_GRAD ? v->size : q->size;
    tiling t = tiling_for(task, which);
    int64_t heads = kept[0] * kept[1] * (which == KEY_GRAD ? arguments->shares : 1),
            handfuls = handfuls_of(task, which, heads);
    int64_t positions = which == QUERY_GRAD ? arguments->padded_queries : kept[2];
    bool boxed = is_boxed(task, which);
    for (int i = 0; i < 2 && boxed && !execution->warm_up; i++)
        TY_TRY(map_heads(&arguments->boxes[i], task->operand[streamed_in[which][i]], t.step));
    ty_cuda_grid grid = {{ty_ceil_div(heads, handfuls), ty_ceil_div(positions, rows_of(t)), handfuls},
                         t.threads,
                         shared_bytes(task, which, t)};
    const int64_t values[] = {q->dtype,
                              q->size[3],
                              v->size[3],
                              ty_mask_dtype(task),
                              task->as.attention.dropout > 0 ? 1 + task->as.attention.draws_each : 0,
                              task->as.attention.tf32,
                              t.step,
                              t.blocks,
                              t.stages,
                              boxed,
                              narrow_step(task, execution, which, t),
                              which == QUERY_GRAD ? task->as.attention.mask_grad : sides};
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

    const int64_t *size = task->operand[TY_ATTENTION_Q].size;
    int64_t rows = TY_MAX(rows_of(tiling_for(task, QUERY_GRAD)), tiling_for(task, KEY_GRAD).step);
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
