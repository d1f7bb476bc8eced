/* Launches kernels/decoding.cu: attention for a few queries, without gradients. */
#include "cuda/launch.h"
#include "cuda/sequence/sequence.h"

#include "cuda/kernels/decoding.h"

#include <string.h>

enum { THREADS = 256, MOST_QUERIES = 8, MOST_AT_ONCE = 8, MOST_SPLITS = 32, LARGEST_CLUSTER = 8 };

static const ty_cuda_source decoding = {
    "decoding.cu", "attend_to_cache", "DTYPE MASK COLUMNS LANES APPENDS READ_ONLY AT_ONCE SPLITS CLUSTERED"};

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
           q->size[3] == v->size[3] && lanes_for(q) <= 32 && ty_has_aligned_heads(task) &&
           ty_product(q->size, 3) <= INT32_MAX && v->size[2] <= INT32_MAX / 2;
}

static ty_decoding_operand decoding_operand(const ty_operand *x)
{
    ty_decoding_operand operand = {ty_operand_data(x)};
    memcpy(operand.stride, x->stride, sizeof operand.stride);
    return operand;
}

typedef struct {
    int threads, at_once;
    int64_t splits, keys_per_block;
    bool clustered;
} division;

static division divide(const ty_task *task, const ty_execution *execution)
{
    const ty_operand *q = &task->operand[TY_ATTENTION_Q];
    const ty_gpu *gpu = ty_gpu_of(task->device);
    int64_t keys = task->operand[TY_ATTENTION_K].size[2],
            room = gpu->multiprocessors / ty_product(q->size, 3);
    int64_t groups = THREADS / lanes_for(q), trip = MOST_AT_ONCE * groups;
    /* A cluster meets cheaply, so even a short cache is split, among blocks of half the size. */
    int64_t splits = room >= LARGEST_CLUSTER ? LARGEST_CLUSTER : room >= 4 ? 4 : 1;
    if (execution->replayed && gpu->architecture >= 90 && splits > 1 && keys > 2 * groups &&
        2 * keys <= splits * trip && q->size[3] <= THREADS / 2) {
        int64_t at_once = ty_ceil_div(keys, splits * groups / 2);
        return (division){THREADS / 2, (int)at_once, splits, at_once * groups / 2, true};
    }
    /* Meeting through memory costs about as much as two trips there. */
    splits = keys <= 2 * trip ? 1 : TY_MAX(TY_MIN(room, MOST_SPLITS), 1);
    int64_t keys_per_block = ty_ceil_div(keys, splits * trip) * trip;
    return (division){THREADS, MOST_AT_ONCE, ty_ceil_div(keys, keys_per_block), keys_per_block};
}

ty_status ty_run_decoding(const ty_task *task, ty_execution *execution)
{
    const ty_operand *operand = task->operand, *q = &operand[TY_ATTENTION_Q], *k = &operand[TY_ATTENTION_K];
    const ty_attention_parameters *how = &task->as.attention;
    int lanes = lanes_for(q);
    int64_t rows = ty_product(q->size, 3), keys = k->size[2];
    division d = divide(task, execution);

    ty_decoding_arguments arguments = {.q = decoding_operand(q),
                                       .k = decoding_operand(k),
                                       .v = decoding_operand(&operand[TY_ATTENTION_V]),
                                       .mask = decoding_operand(&operand[TY_ATTENTION_MASK]),
                                       .out = decoding_operand(&operand[task->input_count]),
                                       .heads = (int)q->size[1],
                                       .group = (int)(q->size[1] / k->size[1]),
                                       .queries = (int)q->size[2],
                                       .keys = (int)keys,
                                       .keys_per_block = (int)d.keys_per_block,
                                       .diagonal = (int)(how->causal ? how->diagonal : keys),
                                       .scale = (float)how->scale};
    bool appends = task->kernel == TY_KERNEL_APPENDING_ATTENTION;
    if (appends) {
        arguments.new_k = decoding_operand(&operand[TY_APPENDING_NEW_K]);
        arguments.new_v = decoding_operand(&operand[TY_APPENDING_NEW_V]);
        arguments.position = ty_operand_data(&operand[TY_APPENDING_POSITION]);
        arguments.origin = how->origin;
        arguments.fault = TY_FAULT_POSITION;
        arguments.faults = ty_gpu_of(task->device)->faults;
    }
    if (d.splits > 1) {
        size_t bytes = (size_t)(rows * d.splits * (q->size[3] + 2)) * sizeof(float);
        TY_TRY(ty_scratch(execution, bytes, (void **)&arguments.partial));
        TY_TRY(ty_cuda_counters(execution, &arguments.counters));
    }
    const ty_operand *mask = &operand[TY_ATTENTION_MASK];
    const int64_t defines[] = {q->dtype,   mask->kind == TY_ABSENT ? 0 : mask->dtype,
                               q->size[3], lanes,
                               appends,    how->read_only && execution->replayed,
                               d.at_once,  d.clustered ? d.splits : d.splits == 1,
                               d.clustered};
    ty_cuda_grid grid = {{rows, 1, d.splits}, d.threads, .clustered = d.clustered};
    return ty_cuda_launch(execution, &decoding, defines, &grid, &arguments);
}
