/* Attention for a few queries, as in decoding: one query at a time, reading the keys and values once. */
#include "base/prefetch.h"
#include "cpu/parallel.h"
#include "cpu/sequence.h"
#include "cpu/simd/attention_keys.h"
#include "cpu/simd/vector_math.h"

enum { AHEAD = 16 /* keys */, KEYS = 4, VECTORS = 4 };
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
    bool is_first_reader; /* of these keys and values, on this thread */
} query;

/* NULL if the operand is absent. */
static void *row_of(const query *at, int operand)
{
    const ty_operand *x = &at->task->operand[operand];
    return x->kind ? (void *)ty_rows_from(x, at->batch, at->head, at->position).data : NULL;
}

static int64_t key_head(const query *at)
{
    return at->head * at->task->operand[TY_ATTENTION_K].size[1] / at->task->operand[TY_ATTENTION_Q].size[1];
}

static ty_matrix chunk_of(const query *at, int operand, int64_t key, int64_t count)
{
    const ty_operand *x = &at->task->operand[operand];
    return ty_as_floats(x, ty_rows_from(x, at->batch, key_head(at), key), count, at->widened);
}

TY_INLINE void prefetch_row(const float *row, int64_t width)
{
    for (int64_t j = 0; j < width; j += 16)
        __builtin_prefetch(row + j);
}

/* The dot products of q with KEYS rows. */
TY_INLINE void take_dots(float *dots, const float *q, const float *const *k, int64_t width)
{
    ty_floats sum[KEYS] = {{0}};
    int64_t j = 0;
    for (; j + TY_LANES <= width; j += TY_LANES) {
        TY_UNROLL
        for (int i = 0; i < KEYS; i++)
            sum[i] = ty_fma(ty_load(q + j), ty_load(k[i] + j), sum[i]);
    }
    TY_UNROLL
    for (int i = 0; i < KEYS && j < width; i++)
        sum[i] =
            ty_fma(ty_load_part(q + j, (int)(width - j)), ty_load_part(k[i] + j, (int)(width - j)), sum[i]);
    ty_four_lane_sums(dots, sum);
}

static void score(const query *at, int64_t first, int64_t count)
{
    const ty_operand *mask = &at->task->operand[TY_ATTENTION_MASK];
    const float *q = row_of(at, TY_ATTENTION_Q);
    const void *biases = at->keys.plain ? NULL : row_of(at, TY_ATTENTION_MASK);
    ty_matrix keys = chunk_of(at, TY_ATTENTION_K, first, count);
    int64_t width = at->task->operand[TY_ATTENTION_K].size[3];
    float scale = (float)at->task->as.attention.scale, *scores = at->scores + (first - at->keys.from);
    for (int64_t i = 0; i < count; i += KEYS) {
        const float *k[KEYS];
        TY_UNROLL
        for (int r = 0; r < KEYS; r++) {
            k[r] = (const float *)keys.data + TY_MIN(i + r, count - 1) * keys.row_stride;
            if (at->is_first_reader)
                prefetch_row(k[r] + AHEAD * keys.row_stride, width);
        }
        take_dots(scores + i, q, k, width);
    }
    TY_INDEPENDENT
    for (int64_t i = 0; i < count; i++)
        scores[i] *= scale;
    for (int64_t i = 0; biases && i < count; i++) {
        float bias = ty_bias_at(mask, biases, (first + i) * mask->stride[3]);
        scores[i] = bias == -INFINITY ? bias : bias + scores[i];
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
                             const float *weights, int64_t count, bool prefetches)
{
    ty_floats sum[VECTORS] = {{0}};
    for (int64_t key = 0; key < count; key++, v += stride) {
        if (prefetches)
            prefetch_row(v + AHEAD * stride, width);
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
        blend_columns(at->sums + j, v + j, values.row_stride, whole, weights, count, at->is_first_reader);
    if (j < width)
        blend_columns(at->sums + j, v + j, values.row_stride, width - j, weights, count, at->is_first_reader);
}

/* The rows that the loops' own prefetching starts beyond. */
static void prefetch_start(const query *at, int operand)
{
    const ty_operand *x = &at->task->operand[operand];
    ty_matrix rows = ty_rows_from(x, at->batch, key_head(at), at->keys.from);
    int64_t size = (int64_t)ty_dtype_size(x->dtype);
    for (int64_t i = 0; i < TY_MIN(AHEAD, at->keys.to - at->keys.from); i++)
        ty_prefetch(ty_element_after(rows.data, i * rows.row_stride, x->dtype), x->size[3] * size,
                    TY_FIRST_LEVEL);
}

static void attend(const query *at)
{
    int64_t width = at->task->operand[TY_ATTENTION_V].size[3], from = at->keys.from, to = at->keys.to;
    if (at->is_first_reader) {
        prefetch_start(at, TY_ATTENTION_K);
        prefetch_start(at, TY_ATTENTION_V);
    }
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
    int64_t readers = size[1] / work->task->operand[TY_ATTENTION_K].size[1] * size[2];
    for (int64_t item = first; item < end; item++) {
        at.batch = item / size[2] / size[1];
        at.head = item / size[2] % size[1];
        at.position = item % size[2];
        at.keys = ty_keys_seen(&work->visibility, at.batch, at.head, at.position);
        at.is_first_reader = item == first || item % readers == 0;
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
