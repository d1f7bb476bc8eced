/* Attention for a few queries, as in decoding: one query at a time, reading the keys and values once. */
#include "cpu/parallel.h"
#include "cpu/sequence.h"
#include "cpu/simd/vector_math.h"

enum { AHEAD = 8 /* keys */, VECTORS = 4 };

typedef struct {
    const ty_task *task;
    float *scores; /* a row for each worker */
    int64_t row_length;
} job;

/* `at` is a batch, a head of the queries, and a query. Keys and values start at their first row. */
static char *row_of(const ty_task *task, int operand, const int64_t *at)
{
    const ty_operand *x = &task->operand[operand];
    int64_t head = at[1] * x->size[1] / task->operand[TY_ATTENTION_Q].size[1];
    int64_t position = operand == TY_ATTENTION_K || operand == TY_ATTENTION_V ? 0 : at[2];
    int64_t offset = at[0] * x->stride[0] + head * x->stride[1] + position * x->stride[2];
    return x->kind ? (char *)ty_operand_data(x) + offset * (int64_t)ty_dtype_size(x->dtype) : NULL;
}

TY_INLINE void prefetch_row(const float *row, int64_t width)
{
    for (int64_t j = 0; j < width; j += 16)
        __builtin_prefetch(row + j);
}

/* Returns how many keys there are up to the last that is not hidden. */
static int64_t score(const ty_task *task, const int64_t *at, float *scores)
{
    const ty_attention_parameters *how = &task->as.attention;
    const ty_operand *keys = &task->operand[TY_ATTENTION_K], *mask = &task->operand[TY_ATTENTION_MASK];
    const float *q = (float *)row_of(task, TY_ATTENTION_Q, at),
                *k = (float *)row_of(task, TY_ATTENTION_K, at);
    const void *biases = row_of(task, TY_ATTENTION_MASK, at);
    int64_t count = how->causal ? TY_MIN(keys->size[2], at[2] + how->diagonal + 1) : keys->size[2], used = 0;
    for (int64_t key = 0; key < count; key++, k += keys->stride[2]) {
        float bias = !biases                  ? 0
                     : mask->dtype != TY_BOOL ? ((const float *)biases)[key * mask->stride[3]]
                     : ((const bool *)biases)[key * mask->stride[3]] ? 0
                                                                     : -INFINITY;
        scores[key] = bias;
        if (bias == -INFINITY)
            continue;
        prefetch_row(k + AHEAD * keys->stride[2], keys->size[3]);
        scores[key] += (float)how->scale * ty_dot(q, k, keys->size[3]);
        used = key + 1;
    }
    return used;
}

/* Turns scores into weights, and returns their total. */
static float weigh(float *scores, int64_t count, float *largest)
{
    ty_floats top = ty_splat(-INFINITY), total = {0};
    ty_store(scores + count, top);
    for (int64_t key = 0; key < count; key += TY_LANES)
        top = ty_larger(ty_load(scores + key), top);
    *largest = ty_lane_max(top) == -INFINITY ? 0 : ty_lane_max(top);
    for (int64_t key = 0; key < count; key += TY_LANES) {
        ty_floats weight = ty_exp(ty_load(scores + key) - *largest);
        ty_store(scores + key, weight);
        total += weight;
    }
    return ty_lane_sum(total);
}

/* Up to VECTORS vectors of the output. */
TY_INLINE void blend(float *out, const float *v, int64_t stride, int64_t width, const float *weights,
                     int64_t count, float factor)
{
    ty_floats sum[VECTORS] = {{0}};
    for (int64_t key = 0; key < count; key++, v += stride) {
        prefetch_row(v + 2L * AHEAD * stride, width);
        TY_UNROLL
        for (int64_t i = 0; i < VECTORS; i++)
            sum[i] = ty_fma(ty_splat(weights[key]),
                            ty_load_up_to(v + i * TY_LANES, TY_MAX(0, width - i * TY_LANES)), sum[i]);
    }
    TY_UNROLL
    for (int64_t i = 0; i < VECTORS; i++)
        ty_store_up_to(out + i * TY_LANES, sum[i] * factor, TY_MAX(0, width - i * TY_LANES));
}

static void attend_queries(void *context, int64_t first, int64_t end, int worker)
{
    const job *work = context;
    const ty_task *task = work->task;
    const ty_operand *values = &task->operand[TY_ATTENTION_V];
    const int64_t *size = task->operand[TY_ATTENTION_Q].size, whole = (int64_t)VECTORS * TY_LANES;
    float *scores = work->scores + worker * work->row_length;
    for (int64_t item = first; item < end; item++) {
        int64_t at[3] = {item / size[2] / size[1], item / size[2] % size[1], item % size[2]};
        int64_t count = score(task, at, scores), j = 0;
        float top = 0, total = weigh(scores, count, &top), factor = total == 0 ? 0 : 1 / total;
        float *out = (float *)row_of(task, TY_ATTENTION_OUT, at),
              *v = (float *)row_of(task, TY_ATTENTION_V, at);
        for (; j + whole <= values->size[3]; j += whole)
            blend(out + j, v + j, values->stride[2], whole, scores, count, factor);
        if (j < values->size[3])
            blend(out + j, v + j, values->stride[2], values->size[3] - j, scores, count, factor);
        float *log_sum = (float *)row_of(task, TY_ATTENTION_LOG_SUM, at);
        if (log_sum)
            *log_sum = total == 0 ? 0 : top + logf(total);
    }
}

ty_status TY_SIMD(ty_attention_rows)(const ty_task *task, ty_execution *execution)
{
    const int64_t *q = task->operand[TY_ATTENTION_Q].size, *v = task->operand[TY_ATTENTION_V].size;
    job work = {task, .row_length = ty_round_up(v[2] + TY_LANES, 16)};
    int64_t items = q[0] * q[1] * q[2];
    double nanoseconds = 0.2 * (double)(v[2] * (q[3] + v[3]));
    TY_TRY(ty_scratch(execution,
                      (size_t)(work.row_length * ty_workers_for(items, nanoseconds)) * sizeof(float),
                      (void **)&work.scores));
    ty_parallel_for(items, nanoseconds, attend_queries, &work);
    return TY_OK;
}
