/* Attention in tiles that stay in the cache. A tile has a row for each key and a column for each query, so
 * softmax runs down the columns and never combines the lanes of a vector. */
#include "base/random.h"
#include "cpu/gemm.h"
#include "cpu/parallel.h"
#include "cpu/sequence.h"
#include "cpu/simd/vector_math.h"

enum { COLUMNS = 64, ROWS = 64 };

typedef struct {
    const ty_task *task;
    int64_t heads, group, queries, keys, width, value_width, query_blocks;
    char *scratch;
    size_t scratch_each;
} attention;

/* A worker's block of queries of one head, and its memory. */
typedef struct {
    const attention *all;
    int64_t batch, head, first, count;
    float *tile, *d_tile; /* [ROWS, COLUMNS] */
    float *q, *d_q;       /* [width, COLUMNS] */
    float *out;           /* [value width, COLUMNS]: the output, or its gradient */
    float *top, *total;   /* [COLUMNS]; backwards, the log-sum and the mean of the weights' gradient */
} block;

static size_t block_bytes(const attention *all)
{
    return (size_t)(2 * ROWS + 2 * all->width + all->value_width + 2) * COLUMNS * sizeof(float);
}

static block block_for(const attention *all, int worker)
{
    block b = {all, .tile = (float *)(all->scratch + (size_t)worker * all->scratch_each)};
    memset(b.tile, 0, block_bytes(all)); /* lanes past the last query must hold harmless numbers */
    b.d_tile = b.tile + (int64_t)ROWS * COLUMNS;
    b.q = b.d_tile + (int64_t)ROWS * COLUMNS;
    b.d_q = b.q + all->width * COLUMNS;
    b.out = b.d_q + all->width * COLUMNS;
    b.top = b.out + all->value_width * COLUMNS;
    b.total = b.top + COLUMNS;
    return b;
}

/* The rows of the block's head in an operand, from `position` on. */
static ty_matrix rows_of(const block *b, int operand, int64_t position)
{
    const ty_operand *x = &b->all->task->operand[operand];
    int64_t head = x->size[1] == b->all->heads ? b->head : b->head / b->all->group;
    int64_t offset = b->batch * x->stride[0] + head * x->stride[1] + position * x->stride[2];
    return (ty_matrix){(const char *)ty_operand_data(x) + offset * (int64_t)ty_dtype_size(x->dtype),
                       x->size[2] > 1 ? x->stride[2] : x->size[3], 1};
}

static ty_matrix transposed(ty_matrix x)
{
    return (ty_matrix){x.data, x.column_stride, x.row_stride};
}

static ty_matrix by_query(const float *data)
{
    return (ty_matrix){data, COLUMNS, 1};
}

/* c[m, n] = a[m, k] x b[k, n], plus c if `add`. */
static void multiply(ty_matrix c, ty_matrix a, ty_matrix b, int64_t m, int64_t n, int64_t k, bool add)
{
    ty_gemm_run(&(ty_gemm){TY_FLOAT32, m, n, k, a, b, .c = (void *)c.data, .c_stride = c.row_stride,
                           .alpha = 1, .beta = add});
}

static void copy_matrix(ty_matrix to, ty_matrix from, int64_t rows, int64_t columns, float factor)
{
    for (int64_t i = 0; i < rows; i++)
        for (int64_t j = 0; j < columns; j++)
            ((float *)to.data)[i * to.row_stride + j * to.column_stride] =
                factor * ((const float *)from.data)[i * from.row_stride + j * from.column_stride];
}

/* Moves the block to the queries from `first` on, and returns how many keys they see. */
static int64_t start_queries(block *b, int64_t first)
{
    const ty_attention_parameters *how = &b->all->task->as.attention;
    b->first = first;
    b->count = TY_MIN(COLUMNS, b->all->queries - first);
    copy_matrix(transposed(by_query(b->q)), rows_of(b, TY_ATTENTION_Q, first), b->count, b->all->width,
                (float)how->scale);
    return how->causal ? TY_MIN(b->all->keys, first + b->count + how->diagonal) : b->all->keys;
}

static void apply_mask(const block *b, int64_t key, int64_t rows)
{
    const ty_operand *mask = &b->all->task->operand[TY_ATTENTION_MASK];
    const void *corner = rows_of(b, TY_ATTENTION_MASK, b->first).data;
    for (int64_t row = 0; row < rows; row++)
        for (int64_t column = 0; column < b->count; column++) {
            int64_t at = column * mask->stride[2] + (key + row) * mask->stride[3];
            float bias = mask->dtype != TY_BOOL       ? ((const float *)corner)[at]
                         : ((const bool *)corner)[at] ? 0
                                                      : -INFINITY;
            float *score = &b->tile[row * COLUMNS + column];
            *score = bias == -INFINITY ? bias : *score + bias;
        }
}

/* Fills the tile with the scores of `rows` keys from `key` on. */
static void score(const block *b, int64_t key, int64_t rows)
{
    const ty_task *task = b->all->task;
    multiply(by_query(b->tile), rows_of(b, TY_ATTENTION_K, key), by_query(b->q), rows, b->count,
             b->all->width, false);
    if (task->operand[TY_ATTENTION_MASK].kind != TY_ABSENT)
        apply_mask(b, key, rows);
    for (int64_t row = 0; task->as.attention.causal && row < rows; row++) {
        int hidden = (int)TY_MAX(TY_MIN(key + row - task->as.attention.diagonal - b->first, b->count), 0);
        for (int column = 0; column < hidden; column += TY_LANES) {
            float *scores = b->tile + row * COLUMNS + column;
            ty_store(scores,
                     ty_select(ty_first_lanes(hidden - column), ty_splat(-INFINITY), ty_load(scores)));
        }
    }
}

/* What dropout multiplies a key's weights by: one draw for the key, hashed with each query's position. */
static ty_floats dropout_factors(const block *b, int64_t key, int column)
{
    static const float lanes[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const attention *all = b->all;
    const uint64_t *seed = ty_operand_data(&all->task->operand[TY_ATTENTION_SEED]);
    uint64_t draw = ty_random_bits(seed[0] << 24 ^ seed[1],
                                   (uint64_t)((b->batch * all->heads + b->head) * all->keys + key));
    ty_words z =
        __builtin_convertvector(ty_load(lanes), ty_words) + (uint32_t)(b->first + column) + (uint32_t)draw;
    z = (z ^ z >> 16) * 0x7feb352dU;
    z = (z ^ z >> 15 ^ (uint32_t)(draw >> 32)) * 0x846ca68bU;
    z = (z ^ z >> 16) * 0x9e3779b1U;
    double dropout = all->task->as.attention.dropout;
    return ty_select(z >= (uint32_t)(dropout * 0x1p32), ty_splat((float)(1 / (1 - dropout))), ty_splat(0));
}

/* Turns scores into weights that are not yet divided by their total, and rescales the sums so far. */
static void weigh_scores(const block *b, int64_t key, int64_t rows)
{
    bool drops = b->all->task->as.attention.dropout > 0;
    for (int column = 0; column < b->count; column += TY_LANES) {
        float *scores = b->tile + column;
        ty_floats before = ty_load(b->top + column), top = before;
        for (int64_t row = 0; row < rows; row++)
            top = ty_larger(ty_load(scores + row * COLUMNS), top);
        ty_floats base = ty_select(top == -INFINITY, ty_splat(0), top), shrink = ty_exp(before - base);
        ty_floats total = ty_load(b->total + column) * shrink;
        for (int64_t row = 0; row < rows; row++) {
            ty_floats weight = ty_exp(ty_load(scores + row * COLUMNS) - base);
            total += weight;
            ty_store(scores + row * COLUMNS, drops ? weight * dropout_factors(b, key + row, column) : weight);
        }
        ty_store(b->top + column, top);
        ty_store(b->total + column, total);
        for (int64_t i = 0; key > 0 && i < b->all->value_width; i++)
            ty_store(b->out + i * COLUMNS + column, ty_load(b->out + i * COLUMNS + column) * shrink);
    }
}

static void attend(block *b, int64_t first)
{
    int64_t seen = start_queries(b, first), width = b->all->value_width;
    for (int column = 0; column < COLUMNS; column++) {
        b->top[column] = -INFINITY;
        b->total[column] = 0;
    }
    for (int64_t key = 0; key < seen; key += ROWS) {
        int64_t rows = TY_MIN(ROWS, seen - key);
        score(b, key, rows);
        weigh_scores(b, key, rows);
        multiply(by_query(b->out), transposed(rows_of(b, TY_ATTENTION_V, key)), by_query(b->tile), width,
                 b->count, rows, key > 0);
    }
    bool wants_log_sum = b->all->task->operand[TY_ATTENTION_LOG_SUM].kind != TY_ABSENT;
    for (int64_t column = 0; column < b->count; column++) {
        float total = b->total[column], *out = (float *)rows_of(b, TY_ATTENTION_OUT, first + column).data;
        if (total == 0)
            memset(out, 0, (size_t)width * sizeof(float));
        else
            copy_matrix(by_query(out), transposed(by_query(b->out + column)), 1, width, 1 / total);
        if (wants_log_sum)
            *(float *)rows_of(b, TY_ATTENTION_LOG_SUM, first + column).data =
                total == 0 ? 0 : b->top[column] + logf(total);
    }
}

/* Items are blocks of queries. Early and late ones alternate, as they differ in cost when causal. */
static void attend_items(void *context, int64_t first, int64_t end, int worker)
{
    const attention *all = context;
    block b = block_for(all, worker);
    for (int64_t item = first; item < end; item++) {
        int64_t turn = item % all->query_blocks;
        b.head = item / all->query_blocks % all->heads;
        b.batch = item / all->query_blocks / all->heads;
        attend(&b, (turn % 2 ? all->query_blocks - 1 - turn / 2 : turn / 2) * COLUMNS);
    }
}

/* Turns scores into the weights that were used, and the gradient of those into that of the scores. */
static void differentiate_softmax(const block *b, int64_t key, int64_t rows)
{
    bool drops = b->all->task->as.attention.dropout > 0;
    float scale = (float)b->all->task->as.attention.scale;
    for (int column = 0; column < b->count; column += TY_LANES) {
        ty_floats log_sum = ty_load(b->top + column), mean = ty_load(b->total + column);
        for (int64_t row = 0; row < rows; row++) {
            float *scores = b->tile + row * COLUMNS + column, *d = b->d_tile + row * COLUMNS + column;
            ty_floats weight = ty_exp(ty_load(scores) - log_sum);
            ty_floats factor = drops ? dropout_factors(b, key + row, column) : ty_splat(1);
            ty_store(scores, weight * factor);
            ty_store(d, weight * (ty_load(d) * factor - mean) * scale);
        }
    }
}

static float dot(const float *x, const float *y, int64_t count)
{
    ty_floats sum = {0};
    for (int64_t i = 0; i < count; i += TY_LANES) {
        int lanes = (int)TY_MIN(TY_LANES, count - i);
        sum = ty_fma(ty_load_part(x + i, lanes), ty_load_part(y + i, lanes), sum);
    }
    return ty_lane_sum(sum);
}

/* Writes the block's rows of d_q, and adds its share to d_k and d_v. */
static void differentiate(block *b, int64_t first)
{
    int64_t seen = start_queries(b, first), width = b->all->width, value_width = b->all->value_width,
            count = b->count;
    ty_matrix q = rows_of(b, TY_ATTENTION_Q, first), d_out = rows_of(b, TY_ATTENTION_D_OUT, first);
    copy_matrix(transposed(by_query(b->out)), d_out, count, value_width, 1);
    for (int64_t column = 0; column < count; column++) {
        b->top[column] = *(const float *)rows_of(b, TY_ATTENTION_LOG_SUM, first + column).data;
        b->total[column] = dot(rows_of(b, TY_ATTENTION_OUT, first + column).data,
                               (const float *)d_out.data + column * d_out.row_stride, value_width);
    }
    memset(b->d_q, 0, (size_t)width * COLUMNS * sizeof(float));
    for (int64_t key = 0; key < seen; key += ROWS) {
        int64_t rows = TY_MIN(ROWS, seen - key);
        ty_matrix weights = by_query(b->tile), d_scores = by_query(b->d_tile);
        score(b, key, rows);
        multiply(d_scores, rows_of(b, TY_ATTENTION_V, key), by_query(b->out), rows, count, value_width,
                 false);
        differentiate_softmax(b, key, rows);
        multiply(rows_of(b, TY_ATTENTION_D_V, key), weights, d_out, rows, value_width, count, true);
        multiply(rows_of(b, TY_ATTENTION_D_K, key), d_scores, q, rows, width, count, true);
        multiply(by_query(b->d_q), transposed(rows_of(b, TY_ATTENTION_K, key)), d_scores, width, count, rows,
                 true);
    }
    copy_matrix(rows_of(b, TY_ATTENTION_D_Q, first), transposed(by_query(b->d_q)), count, width, 1);
}

/* Items are key heads, so that one thread makes all the additions to a row. */
static void differentiate_items(void *context, int64_t first, int64_t end, int worker)
{
    const attention *all = context;
    block b = block_for(all, worker);
    for (int64_t head = first * all->group; head < end * all->group; head++) {
        b.batch = head / all->heads;
        b.head = head % all->heads;
        for (int64_t key = 0; head % all->group == 0 && key < all->keys; key++) {
            memset((void *)rows_of(&b, TY_ATTENTION_D_K, key).data, 0, (size_t)all->width * sizeof(float));
            memset((void *)rows_of(&b, TY_ATTENTION_D_V, key).data, 0,
                   (size_t)all->value_width * sizeof(float));
        }
        for (int64_t query = 0; query < all->queries; query += COLUMNS)
            differentiate(&b, query);
    }
}

ty_status TY_SIMD(ty_attention_tiles)(const ty_task *task, ty_execution *execution)
{
    const int64_t *q = task->operand[TY_ATTENTION_Q].size, *v = task->operand[TY_ATTENTION_V].size;
    attention all = {task, q[1], q[1] / v[1], q[2], v[2], q[3], v[3], ty_divide_up(q[2], COLUMNS)};
    bool forward = task->kernel == TY_KERNEL_ATTENTION;
    int64_t items = forward ? q[0] * q[1] * all.query_blocks : v[0] * v[1];
    double products = (double)(q[0] * q[1]) * (double)TY_MAX(q[2], TY_LANES) * (double)(v[2] * (q[3] + v[3]));
    double nanoseconds = products * (forward ? 0.02 : 0.05) / (double)items;
    all.scratch_each = block_bytes(&all);
    TY_TRY(ty_scratch(execution, all.scratch_each * (size_t)ty_workers_for(items, nanoseconds),
                      (void **)&all.scratch));
    ty_parallel_for(items, nanoseconds, forward ? attend_items : differentiate_items, &all);
    return TY_OK;
}
