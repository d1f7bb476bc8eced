/* Attention for a few queries, as in decoding: one query at a time, reading the keys and values once. */
#include "cpu/parallel.h"
#include "cpu/sequence.h"
#include "cpu/simd/attention_keys.h"
#include "cpu/simd/vector_math.h"

enum { AHEAD = 8 /* keys */, VECTORS = 4 };
/* Sums are taken over a chunk of keys in float32, and over the chunks in float64. */
enum { CHUNK = 64 };

typedef struct {
    const ty_task *task;
    ty_visibility visibility;
    float *scratch;
    int64_t scratch_each, widest;
} job;

/* One query, and its worker's memory. */
typedef struct {
    const ty_task *task;
    int64_t batch, head, position;
    ty_key_span keys;
    double *sums;
    float *widened, *scores;
} query;

/* NULL if the operand is absent. */
static void *row_of(const query *at, int operand)
{
    const ty_operand *x = &at->task->operand[operand];
    return x->kind ? (void *)ty_rows_from(x, at->batch, at->head, at->position).data : NULL;
}

static ty_matrix chunk_of(const query *at, int operand, int64_t key, int64_t count)
{
    const ty_operand *x = &at->task->operand[operand];
    int64_t head = at->head * x->size[1] / at->task->operand[TY_ATTENTION_Q].size[1];
    return ty_as_floats(x, ty_rows_from(x, at->batch, head, key), count, at->widened);
}

TY_INLINE void prefetch_row(const float *row, int64_t width)
{
    for (int64_t j = 0; j < width; j += 16)
        __builtin_prefetch(row + j);
}

static void score(const query *at, int64_t first, int64_t count)
{
    const ty_operand *mask = &at->task->operand[TY_ATTENTION_MASK];
    const float *q = row_of(at, TY_ATTENTION_Q);
    const void *biases = at->keys.plain ? NULL : row_of(at, TY_ATTENTION_MASK);
    ty_matrix keys = chunk_of(at, TY_ATTENTION_K, first, count);
    int64_t width = at->task->operand[TY_ATTENTION_K].size[3];
    float scale = (float)at->task->as.attention.scale, *scores = at->scores + (first - at->keys.from);
    for (int64_t i = 0; i < count; i++) {
        const float *k = (const float *)keys.data + i * keys.row_stride;
        float bias = biases ? ty_bias_at(mask, biases, (first + i) * mask->stride[3]) : 0;
        prefetch_row(k + AHEAD * keys.row_stride, width);
        scores[i] = bias == -INFINITY ? bias : bias + scale * ty_dot(q, k, width);
    }
}

/* Turns scores into weights, and returns their total. */
static float weigh(float *scores, int64_t count, float *largest)
{
    ty_floats top = ty_splat(-INFINITY);
    ty_store(scores + count, top);
    for (int64_t key = 0; key < count; key += TY_LANES)
        top = ty_larger(ty_load(scores + key), top);
    *largest = ty_lane_max(top) == -INFINITY ? 0 : ty_lane_max(top);
    double total = 0;
    for (int64_t first = 0; first < count; first += CHUNK) {
        ty_floats sum = {0};
        for (int64_t key = first; key < TY_MIN(first + CHUNK, count); key += TY_LANES) {
            ty_floats weight = ty_exp(ty_load(scores + key) - *largest);
            ty_store(scores + key, weight);
            sum += weight;
        }
        total += ty_lane_sum(sum);
    }
    return (float)total;
}

/* Adds to up to VECTORS vectors of the sums. */
TY_INLINE void blend_columns(double *sums, const float *v, int64_t stride, int64_t width,
                             const float *weights, int64_t count)
{
    ty_floats sum[VECTORS] = {{0}};
    for (int64_t key = 0; key < count; key++, v += stride) {
        prefetch_row(v + 2L * AHEAD * stride, width);
        TY_UNROLL
        for (int64_t i = 0; i < VECTORS; i++)
            sum[i] = ty_fma(ty_splat(weights[key]),
                            ty_load_up_to(v + i * TY_LANES, TY_MAX(0, width - i * TY_LANES)), sum[i]);
    }
    float found[VECTORS * TY_LANES];
    TY_UNROLL
    for (int64_t i = 0; i < VECTORS; i++)
        ty_store(found + i * TY_LANES, sum[i]);
    TY_INDEPENDENT
    for (int64_t j = 0; j < width; j++)
        sums[j] += found[j];
}

static void blend(const query *at, int64_t first, int64_t count)
{
    ty_matrix values = chunk_of(at, TY_ATTENTION_V, first, count);
    const float *v = values.data, *weights = at->scores + (first - at->keys.from);
    const int64_t width = at->task->operand[TY_ATTENTION_V].size[3], whole = (int64_t)VECTORS * TY_LANES;
    int64_t j = 0;
    for (; j + whole <= width; j += whole)
        blend_columns(at->sums + j, v + j, values.row_stride, whole, weights, count);
    if (j < width)
        blend_columns(at->sums + j, v + j, values.row_stride, width - j, weights, count);
}

static void attend(const query *at)
{
    int64_t width = at->task->operand[TY_ATTENTION_V].size[3], from = at->keys.from, to = at->keys.to;
    for (int64_t key = from; key < to; key += CHUNK)
        score(at, key, TY_MIN(CHUNK, to - key));
    float top = 0, total = weigh(at->scores, TY_MAX(to - from, 0), &top);
    memset(at->sums, 0, (size_t)width * sizeof *at->sums);
    for (int64_t key = from; key < to && total != 0; key += CHUNK)
        blend(at, key, TY_MIN(CHUNK, to - key));
    float *out = row_of(at, TY_ATTENTION_OUT), *log_sum = row_of(at, TY_ATTENTION_LOG_SUM);
    double factor = total == 0 ? 0 : 1.0 / total;
    TY_INDEPENDENT
    for (int64_t j = 0; j < width; j++)
        out[j] = (float)(at->sums[j] * factor);
    if (log_sum)
        ty_write_log_sum(log_sum, top, total);
}

static void attend_queries(void *context, int64_t first, int64_t end, int worker)
{
    const job *work = context;
    const int64_t *size = work->task->operand[TY_ATTENTION_Q].size;
    float *scratch = work->scratch + worker * work->scratch_each;
    query at = {work->task, .sums = (double *)scratch, .widened = scratch + 2 * work->widest};
    at.scores = at.widened + CHUNK * work->widest;
    for (int64_t item = first; item < end; item++) {
        at.batch = item / size[2] / size[1];
        at.head = item / size[2] % size[1];
        at.position = item % size[2];
        at.keys = ty_keys_seen(&work->visibility, at.batch, at.head, at.position);
        attend(&at);
    }
}

ty_status TY_SIMD(ty_attention_rows)(const ty_task *task, ty_execution *execution)
{
    const int64_t *q = task->operand[TY_ATTENTION_Q].size, *v = task->operand[TY_ATTENTION_V].size;
    job work = {task, .widest = ty_round_up(TY_MAX(q[3], v[3]), 16)};
    work.scratch_each = (2 + CHUNK) * work.widest + ty_round_up(v[2] + TY_LANES, 16);
    TY_TRY(TY_SIMD(ty_find_visibility)(task, execution, &work.visibility));
    int64_t items = q[0] * q[1] * q[2];
    double nanoseconds = 0.2 * (double)(work.visibility.typical * (q[3] + v[3]));
    TY_TRY(ty_scratch(execution,
                      (size_t)(work.scratch_each * ty_workers_for(items, nanoseconds)) * sizeof(float),
                      (void **)&work.scratch));
    ty_parallel_for(items, nanoseconds, attend_queries, &work);
    return TY_OK;
}
