/* Launches kernels/decoding.cu: attention for a few queries, without gradients. */
#include "cuda/launch.h"
#include "cuda/sequence/attention.h"

enum {
    THREADS = 256,
    MOST_QUERIES = 8,
    MOST_HEADS = 4,
    AT_ONCE = 4,
    MOST_TILE_HEADS = 8,
    MOST_TILE_COLUMNS = 1024, /* of all those heads */
    TILE_LANES = 2,
    MOST_AT_ONCE = 8,
    MOST_SPLITS = 32,
    LARGEST_CLUSTER = 8
};

static const ty_cuda_source decoding = {
    "decoding.cu", "attend_to_cache",
    "DTYPE MASK COLUMNS LANES HEADS APPENDS READ_ONLY AT_ONCE SPLITS CLUSTERED ONE_ROUND BY_TILES"};

/* How many threads share a key, each with 16 bytes of it. */
static int lanes_for(const ty_operand *q)
{
    int lanes = 1;
    while (lanes <= 32 && (int64_t)lanes * 16 < q->size[3] * (int64_t)ty_dtype_size(q->dtype))
        lanes *= 2;
    return lanes;
}

bool ty_decoding_suits(const ty_task *task)
{
    const ty_operand *x = task->operand, *q = &x[TY_ATTENTION_Q], *v = &x[TY_ATTENTION_V];
    bool fits =
        task->kernel == TY_KERNEL_APPENDING_ATTENTION
            ? ty_has_aligned_rows(&x[TY_APPENDING_NEW_K]) && ty_has_aligned_rows(&x[TY_APPENDING_NEW_V])
            : task->kernel == TY_KERNEL_ATTENTION && x[TY_ATTENTION_LOG_SUM].kind == TY_ABSENT;
    return fits && task->as.attention.dropout == 0 && q->dtype != TY_FLOAT64 && q->size[2] <= MOST_QUERIES &&
           v->dtype == q->dtype && q->size[3] == v->size[3] && lanes_for(q) <= 32 &&
           ty_has_aligned_heads(task);
}

typedef struct {
    int threads, at_once;
    int64_t heads, splits;
    bool clustered;
} division;

static bool goes_by_tiles(const ty_task *task)
{
    return ty_is_half(task->operand[TY_ATTENTION_Q].dtype) && ty_gpu_of(task->device)->architecture >= 80;
}

/* The most heads that can read their keys together, and still leave work for half of the multiprocessors. */
static int64_t heads_per_block(const ty_task *task)
{
    const ty_operand *x = task->operand;
    for (int i = TY_ATTENTION_MASK; i <= TY_ATTENTION_LAST; i++)
        if (x[i].kind != TY_ABSENT && x[i].stride[1] != 0)
            return 1;
    int64_t group = x[TY_ATTENTION_Q].size[1] / x[TY_ATTENTION_K].size[1];
    int64_t heads = ty_product(x[TY_ATTENTION_Q].size, 3) * (2 * LARGEST_CLUSTER + 1) /
                    ty_gpu_of(task->device)->multiprocessors;
    int64_t most = goes_by_tiles(task)
                       ? TY_MIN(MOST_TILE_HEADS, MOST_TILE_COLUMNS / x[TY_ATTENTION_Q].size[3])
                       : MOST_HEADS;
    heads = TY_MAX(TY_MIN(heads, most), 1);
    while (group % heads)
        heads--;
    return heads;
}

static division divide(const ty_task *task, const ty_execution *execution)
{
    const ty_operand *q = &task->operand[TY_ATTENTION_Q];
    const ty_gpu *gpu = ty_gpu_of(task->device);
    int64_t keys = task->operand[TY_ATTENTION_K].size[2], heads = heads_per_block(task);
    int64_t room = gpu->multiprocessors * heads / ty_product(q->size, 3), groups = THREADS / lanes_for(q);
    /* The largest clusters do not pack tightly, and blocks of several heads take a multiprocessor each. */
    int64_t trip = AT_ONCE * groups, cluster = room >= LARGEST_CLUSTER + (heads > 1) ? LARGEST_CLUSTER
                                               : room >= 4                           ? 4
                                                                                     : 2;
    bool has_clusters = gpu->architecture >= 90 && room >= 2;
    if (goes_by_tiles(task)) {
        int64_t turns = ty_ceil_div(keys, THREADS / TILE_LANES);
        while (cluster > 2 && cluster >= 2 * turns)
            cluster /= 2;
        if (has_clusters && turns > 1 && (room < MOST_SPLITS / 2 || turns <= 4 * cluster))
            return (division){THREADS, 1, heads, cluster, true};
        return (division){THREADS, 1, heads, TY_MAX(TY_MIN(TY_MIN(room, MOST_SPLITS), turns / 2), 1)};
    }
    /* A cluster meets cheaply, so even a short cache is split, among blocks of half the size. */
    int64_t at_once = ty_ceil_div(keys, cluster * groups / 2);
    if (ty_specialises(execution) && has_clusters && keys > 2 * groups && at_once * heads <= MOST_AT_ONCE)
        return (division){THREADS / 2, (int)at_once, heads, cluster, true};
    /* Meeting through memory costs about as much as two trips there. */
    if (keys <= 2 * trip)
        return (division){THREADS, AT_ONCE, heads, 1};
    if (has_clusters && (room < MOST_SPLITS * 3 / 2 || keys <= 2 * cluster * trip))
        return (division){THREADS, AT_ONCE, heads, cluster, true};
    return (division){THREADS, AT_ONCE, heads, TY_MAX(TY_MIN(TY_MIN(room, MOST_SPLITS), keys / trip), 1)};
}

ty_status ty_run_decoding(const ty_task *task, ty_execution *execution)
{
    const ty_operand *q = &task->operand[TY_ATTENTION_Q];
    int lanes = goes_by_tiles(task) ? TILE_LANES : lanes_for(q);
    int64_t rows = ty_product(q->size, 3);
    division d = divide(task, execution);

    ty_decoding_arguments arguments = {ty_attention_arguments_of(task)};
    bool appends = task->kernel == TY_KERNEL_APPENDING_ATTENTION;
    if (appends) {
        arguments.new_k = ty_heads_of(task, TY_APPENDING_NEW_K);
        arguments.new_v = ty_heads_of(task, TY_APPENDING_NEW_V);
        arguments.position = ty_operand_data(&task->operand[TY_APPENDING_POSITION]);
        arguments.fault = TY_FAULT_POSITION;
        arguments.faults = ty_gpu_of(task->device)->faults;
    }
    if (d.splits > 1) {
        size_t bytes = (size_t)(rows * d.splits * (q->size[3] + 2)) * sizeof(float);
        TY_TRY(ty_scratch(execution, bytes, (void **)&arguments.partial));
        TY_TRY(ty_cuda_counters(execution, &arguments.counters));
    }
    bool one_round =
        ty_specialises(execution) && arguments.call.keys <= d.splits * d.at_once * d.threads / lanes;
    const int64_t defines[] = {q->dtype,
                               ty_mask_dtype(task),
                               q->size[3],
                               lanes,
                               d.heads,
                               appends,
                               task->as.attention.read_only && execution->replayed,
                               d.at_once,
                               d.clustered ? d.splits : d.splits == 1,
                               d.clustered,
                               one_round,
                               goes_by_tiles(task)};
    ty_cuda_grid grid = {{rows / d.heads, 1, d.splits}, d.threads, .clustered = d.clustered};
    return ty_cuda_launch(execution, &decoding, defines, &grid, &arguments);
}
