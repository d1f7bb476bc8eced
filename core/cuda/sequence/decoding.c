/* Launches kernels/decoding.cu: attention for a few queries, without gradients. */
#include "cuda/launch.h"
#include "cuda/sequence/sequence.h"

#include "cuda/kernels/decoding.h"

#include <string.h>

enum { THREADS = 256, MOST_QUERIES = 8, KEYS_AT_ONCE = 8, MOST_SPLITS = 32 };

static const ty_cuda_source decoding = {"decoding.cu", "attend_to_cache",
                                        "DTYPE MASK COLUMNS LANES APPENDS SETTLED SPLIT"};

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

ty_status ty_run_decoding(const ty_task *task, ty_execution *execution)
{
    const ty_operand *operand = task->operand, *q = &operand[TY_ATTENTION_Q], *k = &operand[TY_ATTENTION_K];
    const ty_attention_parameters *how = &task->as.attention;
    int lanes = lanes_for(q);
    int64_t rows = ty_product(q->size, 3), keys = k->size[2], one_trip = KEYS_AT_ONCE * THREADS / lanes;
    /* Joining the splits costs about as much as two trips to memory. */
    int64_t splits =
        keys <= 2 * one_trip ? 1 : TY_MIN(ty_gpu_of(task->device)->multiprocessors / rows, MOST_SPLITS);
    int64_t keys_per_block = ty_ceil_div(keys, TY_MAX(splits, 1) * one_trip) * one_trip;
    splits = ty_ceil_div(keys, keys_per_block);

    ty_decoding_arguments arguments = {.q = decoding_operand(q),
                                       .k = decoding_operand(k),
                                       .v = decoding_operand(&operand[TY_ATTENTION_V]),
                                       .mask = decoding_operand(&operand[TY_ATTENTION_MASK]),
                                       .out = decoding_operand(&operand[task->input_count]),
                                       .heads = (int)q->size[1],
                                       .group = (int)(q->size[1] / k->size[1]),
                                       .queries = (int)q->size[2],
                                       .keys = (int)keys,
                                       .keys_per_block = (int)keys_per_block,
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
    if (splits > 1) {
        size_t bytes = (size_t)(rows * splits * (q->size[3] + 2)) * sizeof(float);
        TY_TRY(ty_scratch(execution, bytes, (void **)&arguments.partial));
        TY_TRY(ty_cuda_counters(execution, &arguments.counters));
    }
    const ty_operand *mask = &operand[TY_ATTENTION_MASK];
    const int64_t defines[] = {q->dtype, mask->kind == TY_ABSENT ? 0 : mask->dtype, q->size[3], lanes,
                               appends,  how->settled && execution->replayed,       splits > 1};
    return ty_cuda_launch(execution, &decoding, defines, &(ty_cuda_grid){{rows, splits}, THREADS},
                          &arguments);
}
