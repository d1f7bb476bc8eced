/* Attention in tiles that stay in the cache. A tile has a row for each key and a column for each query, so
 * softmax runs down the columns and never combines the lanes of a vector. */
#include "base/random.h"
#include "cpu/parallel.h"
#include "cpu/sequence.h"
#include "cpu/simd/attention_keys.h"
#include "cpu/simd/microkernel.h"
#include "cpu/simd/vector_math.h"

/* Tiles have SIDE keys and queries. The last also takes a few that would be left over, such as a class token.
 */
enum { SIDE = 64, COLUMNS = SIDE + 16, ROWS = COLUMNS };
enum { TOGETHER = 4 };         /* exponentials that are interleaved, since each is a long chain */
enum { STAIR = 2 * TY_LANES }; /* the diagonal of a causal tile is followed in steps of this many queries */
enum { RUN = 16 * SIDE }; /* keys that are summed apart from earlier ones, so that small terms are not lost */

typedef struct {
    const ty_task *task;
    ty_visibility visibility;
    int64_t heads, group, queries, keys, width, value_width, query_blocks;
    char *scratch;
    size_t scratch_each;
    uint32_t least_kept; /* of dropout's draws */
    float kept_factor;
} attention;

/* A worker's block of queries of one head, and its memory. */
typedef struct {
    const attention *all;
    int64_t batch, head, first, count;
    float *tile, *d_tile;       /* [ROWS, COLUMNS] */
    float *q, *d_q;             /* [width, COLUMNS] */
    float *out;                 /* [value width, COLUMNS]: the output, or its gradient */
    float *earlier;             /* the output or d_q, summed over earlier runs */
    float *q_rows, *d_out_rows; /* backwards, dense copies with a row for each query */
    float *widened;             /* ROWS keys or values of half precision */
    float *top, *total;         /* [COLUMNS]; backwards, the two terms of the log-sum */
    float *earlier_top, *earlier_total;
    float *mean; /* of the weights' gradient */
    /* The keys that each query sees, and the end of those that it or an earlier one sees. */
    int32_t from[COLUMNS + STAIR], to[COLUMNS + STAIR], end[COLUMNS + STAIR];
    ty_key_span keys; /* what any query sees */
    uint32_t draw[COLUMNS];
    int64_t cleared; /* keys whose gradients have been begun */
    struct {
        int64_t batch, head, first;
    } next; /* the block after this one */
    ty_wanted wanted;
} block;

static size_t block_bytes(const attention *all)
{
    int64_t widest = TY_MAX(all->width, all->value_width);
    return (size_t)(2 * ROWS + 3 * all->width + 2 * all->value_width + 2 * widest + 5) * COLUMNS *
           sizeof(float);
}

static block block_for(const attention *all, int worker)
{
    int64_t widest = TY_MAX(all->width, all->value_width);
    block b = {all, .tile = (float *)(all->scratch + (size_t)worker * all->scratch_each)};
    b.d_tile = b.tile + (int64_t)ROWS * COLUMNS;
    b.q = b.d_tile + (int64_t)ROWS * COLUMNS;
    b.d_q = b.q + all->width * COLUMNS;
    b.out = b.d_q + all->width * COLUMNS;
    b.top = b.out + all->value_width * COLUMNS;
    b.total = b.top + COLUMNS;
    b.earlier_top = b.total + COLUMNS;
    b.earlier_total = b.earlier_top + COLUMNS;
    b.mean = b.earlier_total + COLUMNS;
    b.q_rows = b.mean + COLUMNS;
    b.d_out_rows = b.q_rows + all->width * COLUMNS;
    b.earlier = b.d_out_rows + all->value_width * COLUMNS;
    b.widened = b.earlier + widest * COLUMNS;
    /* Lanes past the last query must hold harmless numbers. */
    memset(b.tile, 0, (size_t)(b.q_rows - b.tile) * sizeof(float));
    return b;
}

/* The rows of the block's head in an operand, from `position` on. */
static ty_matrix rows_of(const block *b, int operand, int64_t position)
{
    const ty_operand *x = &b->all->task->operand[operand];
    int64_t head = x->size[1] == b->all->heads ? b->head : b->head / b->all->group;
    return ty_rows_from(x, b->batch, head, position);
}

static ty_matrix floats_of(const block *b, int operand, int64_t key, int64_t rows)
{
    return ty_as_floats(&b->all->task->operand[operand], rows_of(b, operand, key), rows, b->widened);
}

static ty_matrix transposed(ty_matrix x)
{
    return (ty_matrix){x.data, x.column_stride, x.row_stride};
}

static ty_matrix by_query(const float *data)
{
    return (ty_matrix){data, COLUMNS, 1};
}

/* c[m, n] = a[m, k] x b[k, n], plus c if `add`. The rows of b are read in whole vectors. */
static void multiply(block *owner, ty_matrix c, ty_matrix a, ty_matrix b, int64_t m, int64_t n, int64_t k,
                     bool add)
{
    int64_t a_rows[TY_BLOCK_ROWS], c_rows[TY_BLOCK_ROWS];
    TY_EACH (i, TY_BLOCK_ROWS)
        a_rows[i] = i * a.row_stride, c_rows[i] = i * c.row_stride;
    ty_gemm_block part = {.a_step = a.column_stride,
                          .b_step = b.row_stride,
                          .a_rows = a_rows,
                          .c_rows = c_rows,
                          .segments = &(ty_segment){.depth = k},
                          .segment_count = 1,
                          .alpha = 1,
                          .beta = 1};
    for (int64_t i = 0; i < m; i += part.rows) {
        part.rows = ty_block_rows(m - i);
        part.a = (const float *)a.data + i * a.row_stride;
        for (int64_t j = 0; j < n; j += TY_BLOCK_COLUMNS) {
            part.ahead = ty_next_wanted(&owner->wanted);
            part.columns = (int)TY_MIN(TY_BLOCK_COLUMNS, n - j);
            part.b = (const float *)b.data + j;
            part.c = (float *)c.data + i * c.row_stride + j;
            part.addend = add ? part.c : NULL;
            TY_SIMD(ty_multiply_block)(&part);
        }
    }
}

static void copy_matrix(ty_matrix to, ty_matrix from, int64_t rows, int64_t columns)
{
    ty_tile.move(&(ty_grid){(char *)to.data, to.row_stride, to.column_stride},
                 &(ty_grid){(char *)from.data, from.row_stride, from.column_stride}, (int)rows, (int)columns,
                 sizeof(float));
}

static int64_t side_for(int64_t left)
{
    return left <= COLUMNS ? left : SIDE;
}

/* The rows of a head are short and far apart, which the processor does not foresee. */
static void want_rows(block *b, int operand, int64_t batch, int64_t head, int64_t first)
{
    const ty_operand *x = &b->all->task->operand[operand];
    if (batch == x->size[0])
        return;
    ty_matrix rows = ty_rows_from(x, batch, x->size[1] == b->all->heads ? head : head / b->all->group, first);
    int64_t size = (int64_t)ty_dtype_size(x->dtype), stride = rows.row_stride * size;
    const char *start = rows.data;
    if (stride > 0)
        b->wanted.list[b->wanted.count++] = (ty_lookahead){
            start, start + side_for(x->size[2] - first) * stride, 0, x->size[3] * size, stride};
}

/* Lists what follows the tile that ends at `key`: more keys, or else the results and the next queries. */
static void look_ahead(block *b, int64_t key)
{
    static const int of_keys[] = {TY_ATTENTION_K, TY_ATTENTION_V, TY_ATTENTION_D_V, TY_ATTENTION_D_K};
    static const int of_queries[] = {TY_ATTENTION_Q, TY_ATTENTION_D_OUT, TY_ATTENTION_OUT};
    bool forward = b->all->task->kernel == TY_KERNEL_ATTENTION, is_last = key >= b->keys.to;
    bool moves_on =
        is_last && (b->next.batch != b->batch || b->next.head / b->all->group != b->head / b->all->group);
    b->wanted.count = 0;
    for (int i = forward ? 1 : 3; i >= 0; i--)
        if (moves_on)
            want_rows(b, of_keys[i], b->next.batch, b->next.head, 0);
        else if (!is_last)
            want_rows(b, of_keys[i], b->batch, b->head, key);
    for (int i = forward ? 0 : 2; is_last && i >= 0; i--)
        want_rows(b, of_queries[i], b->next.batch, b->next.head, b->next.first);
    if (is_last)
        want_rows(b, forward ? TY_ATTENTION_OUT : TY_ATTENTION_D_Q, b->batch, b->head, b->first);
}

/* How many of the tile's `rows` keys, from `key` on, the queries on the stair of `column` can see. */
static int64_t visible_rows(const block *b, int64_t key, int64_t rows, int column)
{
    return TY_MAX(1, TY_MIN(rows, b->end[column / STAIR * STAIR + STAIR - 1] - key));
}

/* The columns from `column` on that see as many rows as it does. */
static int stair_width(const block *b, int64_t key, int64_t rows, int column)
{
    return (int)(visible_rows(b, key, rows, column) == rows ? b->count - column
                                                            : TY_MIN(STAIR, b->count - column));
}

/* tile = the keys' rows of `operand` x by_width, wherever the tile is visible. */
static void fill_tile(block *b, float *tile, int operand, const float *by_width, int64_t key, int64_t rows)
{
    ty_matrix keys = floats_of(b, operand, key, rows);
    for (int column = 0, width = 0; column < b->count; column += width) {
        width = stair_width(b, key, rows, column);
        multiply(b, by_query(tile + column), keys, by_query(by_width + column),
                 visible_rows(b, key, rows, column), ty_round_up(width, TY_LANES),
                 b->all->task->operand[operand].size[3], false);
    }
}

static bool starts_run(const block *b, int64_t key)
{
    return (key - b->keys.from) % RUN == 0;
}

/* Whether the sums must be joined with those of earlier runs, once the keys before `key` are in them. */
static bool ends_run(const block *b, int64_t key)
{
    return b->keys.to - b->keys.from > RUN + ROWS - SIDE && (starts_run(b, key) || key >= b->keys.to);
}

/* by_width = the keys' rows of `operand`, transposed, x the visible part of the tile; added within a run. */
static void sum_over_keys(block *b, float *by_width, int operand, const float *tile, int64_t key,
                          int64_t rows)
{
    ty_matrix keys = transposed(floats_of(b, operand, key, rows));
    for (int column = 0, width = 0; column < b->count; column += width) {
        width = stair_width(b, key, rows, column);
        multiply(b, by_query(by_width + column), keys, by_query(tile + column),
                 b->all->task->operand[operand].size[3], ty_round_up(width, TY_LANES),
                 visible_rows(b, key, rows, column), !starts_run(b, key));
    }
}

/* Makes both `run` and `earlier` their sum, in which `earlier` counts `factor` times. */
static void join_runs(const block *b, int64_t key, float *run, float *earlier, int64_t width,
                      ty_floats factor)
{
    bool is_first = key - b->keys.from < RUN;
    for (int64_t at = 0; at < width * COLUMNS; at += COLUMNS) {
        ty_floats sum =
            is_first ? ty_load(run + at) : ty_fma(ty_load(earlier + at), factor, ty_load(run + at));
        ty_store(run + at, sum);
        ty_store(earlier + at, sum);
    }
}

static void scale_columns(float *by_width, int64_t width, int column, ty_floats factor)
{
    for (float *at = by_width + column; at < by_width + width * COLUMNS; at += COLUMNS)
        ty_store(at, ty_load(at) * factor);
}

static void find_keys(block *b)
{
    ty_key_span all = {INT32_MAX, 0, true}, seen = all;
    for (int column = 0; column < ty_round_up(b->count, STAIR); column++) {
        if (column < b->count)
            seen = ty_keys_seen(&b->all->visibility, b->batch, b->head, b->first + column);
        if (seen.from < seen.to)
            all =
                (ty_key_span){TY_MIN(all.from, seen.from), TY_MAX(all.to, seen.to), all.plain && seen.plain};
        b->from[column] = seen.from;
        b->to[column] = seen.to;
        b->end[column] = all.to;
    }
    b->keys = all;
}

/* Moves the block to the queries from `first` on. */
static void start_queries(block *b, int64_t first)
{
    b->first = first;
    b->count = side_for(b->all->queries - first);
    find_keys(b);
    const uint64_t *seed = ty_operand_data(&b->all->task->operand[TY_ATTENTION_SEED]);
    int64_t row = (b->batch * b->all->heads + b->head) * b->all->queries + first;
    for (int column = 0; seed && column < b->count; column++)
        b->draw[column] = (uint32_t)ty_random_bits(seed[0] << 24 ^ seed[1], (uint64_t)(row + column));
    copy_matrix(transposed(by_query(b->q)), rows_of(b, TY_ATTENTION_Q, first), b->count, b->all->width);
    for (int column = 0; column < b->count; column += TY_LANES)
        scale_columns(b->q, b->all->width, column, ty_splat((float)b->all->task->as.attention.scale));
}

static void apply_mask(const block *b, int64_t key, int64_t rows)
{
    const ty_operand *mask = &b->all->task->operand[TY_ATTENTION_MASK];
    const void *corner = rows_of(b, TY_ATTENTION_MASK, b->first).data;
    for (int64_t row = 0; row < rows; row++)
        for (int column = 0; column < b->count; column += TY_LANES) {
            int64_t at = column * mask->stride[2] + (key + row) * mask->stride[3];
            ty_floats bias = ty_splat(ty_bias_at(mask, corner, at));
            for (int lane = 1; mask->stride[2] && lane < TY_MIN(TY_LANES, b->count - column); lane++)
                bias[lane] = ty_bias_at(mask, corner, at + lane * mask->stride[2]);
            float *scores = b->tile + row * COLUMNS + column;
            ty_store(scores, ty_select(bias == -INFINITY, bias, ty_load(scores) + bias));
        }
}

static void hide_outside_spans(const block *b, int64_t key, int64_t rows, int column)
{
    int32_t latest_from = 0, earliest_to = INT32_MAX;
    for (int lane = 0; lane < TY_LANES; lane++) {
        latest_from = TY_MAX(latest_from, b->from[column + lane]);
        earliest_to = TY_MIN(earliest_to, b->to[column + lane]);
    }
    ty_ints from, to;
    memcpy(&from, b->from + column, sizeof from);
    memcpy(&to, b->to + column, sizeof to);
    for (int64_t row = latest_from > key ? 0 : TY_MAX(earliest_to - key, 0); row < rows; row++) {
        float *scores = b->tile + row * COLUMNS + column;
        int32_t position = (int32_t)(key + row);
        ty_store(scores,
                 ty_select((from > position) | (to <= position), ty_splat(-INFINITY), ty_load(scores)));
    }
}

/* Fills the tile with the scores of `rows` keys from `key` on. */
static void score(block *b, int64_t key, int64_t rows)
{
    look_ahead(b, key + rows);
    fill_tile(b, b->tile, TY_ATTENTION_K, b->q, key, rows);
    if (!b->keys.plain)
        apply_mask(b, key, rows);
    for (int column = 0; column < b->count; column += TY_LANES)
        hide_outside_spans(b, key, visible_rows(b, key, rows, column), column);
}

/* What dropout multiplies a key's weights by: each query's draw, hashed with the key's position. */
TY_INLINE ty_floats dropout_factors(const block *b, int64_t key, int column)
{
    ty_words z;
    memcpy(&z, b->draw + column, sizeof z);
    z += (uint32_t)key * 0x9e3779b9U;
    z = (z ^ z >> 16) * 0x7feb352dU;
    z = (z ^ z >> 15) * 0x846ca68bU;
    return (ty_floats)((z >= b->all->least_kept) & (ty_ints)ty_splat(b->all->kept_factor));
}

/* What is taken from scores before the exponential. */
static ty_floats base_for(ty_floats top)
{
    return ty_select(top == -INFINITY, ty_splat(0), top);
}

/* The exponentials of `count` rows of a tile, less the two bases, which leave none much above 0. Subnormal
 * results become 0, since they would slow the matmuls. */
TY_INLINE void exponentiate(ty_floats *y, const float *scores, ty_floats base, ty_floats rest, int count)
{
    static const float series[] = {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1, 1};
    ty_floats x[TOGETHER], shifted[TOGETHER], r[TOGETHER];
    TY_EACH (i, count) {
        x[i] = ty_load(scores + i * COLUMNS) - base - rest;
        r[i] = ty_larger(ty_splat(-87), x[i]);
        shifted[i] = ty_fma(r[i], ty_splat(1.442695041F), ty_splat(0x1.8p23F));
    }
    TY_EACH (i, count) {
        ty_floats whole = shifted[i] - 0x1.8p23F;
        r[i] = ty_fma(whole, ty_splat(-0x1.7f7d1cp-20F), ty_fma(whole, ty_splat(-0x1.62e4p-1F), r[i]));
        y[i] = ty_splat(1.0F / 5040);
    }
    TY_EACH (term, TY_COUNT(series))
        TY_EACH (i, count)
            y[i] = ty_fma(y[i], r[i], ty_splat(series[term]));
    TY_EACH (i, count)
        y[i] = (ty_floats)((ty_ints)(y[i] * ty_power_of_two((ty_ints)shifted[i])) & ~(x[i] < -87));
}

/* Returns the sum of the weights. */
TY_INLINE ty_floats weigh_rows(const block *b, float *scores, int64_t key, int column, ty_floats base,
                               bool drops, int count)
{
    ty_floats weights[TOGETHER], total = {0};
    exponentiate(weights, scores, base, ty_splat(0), count);
    TY_EACH (i, count) {
        total = i ? total + weights[i] : weights[i];
        ty_store(scores + i * COLUMNS, drops ? weights[i] * dropout_factors(b, key + i, column) : weights[i]);
    }
    return total;
}

static ty_floats highest_score(const float *scores, int64_t rows, ty_floats start)
{
    ty_floats top[TOGETHER] = {start, start, start, start};
    for (int64_t row = 0; row < rows; row += TOGETHER)
        TY_EACH (i, TOGETHER)
            top[i] = ty_larger(ty_load(scores + TY_MIN(row + i, rows - 1) * COLUMNS), top[i]);
    return ty_larger(ty_larger(top[0], top[1]), ty_larger(top[2], top[3]));
}

/* Turns scores into weights that are not yet divided by their total, and rescales the sums so far. */
static void weigh_scores(const block *b, int64_t key, int64_t all_rows)
{
    bool drops = b->all->task->as.attention.dropout > 0;
    for (int column = 0; column < b->count; column += TY_LANES) {
        int64_t rows = visible_rows(b, key, all_rows, column);
        float *scores = b->tile + column;
        ty_floats before = ty_load(b->top + column), top = highest_score(scores, rows, before);
        ty_floats base = base_for(top), shrink = ty_exp(before - base), total = {0};
        int64_t row = 0;
        for (; row + TOGETHER <= rows; row += TOGETHER)
            total += weigh_rows(b, scores + row * COLUMNS, key + row, column, base, drops, TOGETHER);
        for (; row < rows; row++)
            total += weigh_rows(b, scores + row * COLUMNS, key + row, column, base, drops, 1);
        ty_store(b->top + column, top);
        if (!starts_run(b, key)) {
            total = ty_fma(ty_load(b->total + column), shrink, total);
            scale_columns(b->out, b->all->value_width, column, shrink);
        }
        ty_store(b->total + column, total);
    }
}

static void join_outputs(const block *b, int64_t key)
{
    for (int column = 0; column < b->count; column += TY_LANES) {
        ty_floats top = ty_load(b->top + column);
        ty_floats shrink = ty_exp(ty_load(b->earlier_top + column) - base_for(top));
        join_runs(b, key, b->out + column, b->earlier + column, b->all->value_width, shrink);
        join_runs(b, key, b->total + column, b->earlier_total + column, 1, shrink);
        ty_store(b->earlier_top + column, top);
    }
}

static void attend(block *b)
{
    int64_t width = b->all->value_width, first = b->first;
    for (int column = 0; column < COLUMNS; column++) {
        b->top[column] = -INFINITY;
        b->total[column] = 0;
    }
    for (int64_t key = b->keys.from, rows = 0; key < b->keys.to; key += rows) {
        rows = side_for(b->keys.to - key);
        score(b, key, rows);
        weigh_scores(b, key, rows);
        sum_over_keys(b, b->out, TY_ATTENTION_V, b->tile, key, rows);
        if (ends_run(b, key + rows))
            join_outputs(b, key);
    }
    for (int column = 0; column < b->count; column += TY_LANES)
        scale_columns(b->out, width, column, 1 / ty_larger(ty_splat(1), ty_load(b->total + column)));
    ty_matrix out = rows_of(b, TY_ATTENTION_OUT, first);
    copy_matrix(out, transposed(by_query(b->out)), b->count, width);
    bool wants_log_sum = b->all->task->operand[TY_ATTENTION_LOG_SUM].kind != TY_ABSENT;
    float *log_sum = wants_log_sum ? (float *)rows_of(b, TY_ATTENTION_LOG_SUM, first).data : NULL;
    for (int64_t column = 0; column < b->count; column++) {
        if (b->total[column] == 0)
            memset((float *)out.data + column * out.row_stride, 0, (size_t)width * sizeof(float));
        if (log_sum)
            ty_write_log_sum(log_sum + 2 * column, b->top[column], b->total[column]);
    }
}

/* Items are blocks of queries. Forwards, early and late ones alternate, as they differ in cost when causal.
 */
static void expect_item(block *b, int64_t item)
{
    const attention *all = b->all;
    int64_t turn = item % all->query_blocks;
    bool alternates = all->task->kernel == TY_KERNEL_ATTENTION;
    b->next.head = item / all->query_blocks % all->heads;
    b->next.batch = item / all->query_blocks / all->heads;
    b->next.first = (!alternates ? turn : turn % 2 ? all->query_blocks - 1 - turn / 2 : turn / 2) * SIDE;
}

static void start_item(block *b, int64_t item)
{
    expect_item(b, item);
    b->batch = b->next.batch;
    b->head = b->next.head;
    start_queries(b, b->next.first);
    expect_item(b, item + 1);
}

static void attend_items(void *context, int64_t first, int64_t end, int worker)
{
    block b = block_for(context, worker);
    for (int64_t item = first; item < end; item++) {
        start_item(&b, item);
        attend(&b);
    }
}

TY_INLINE void differentiate_rows(const block *b, int64_t row, int64_t key, int column, bool drops, int count)
{
    float *scores = b->tile + row * COLUMNS + column, *d = b->d_tile + row * COLUMNS + column;
    float scale = (float)b->all->task->as.attention.scale;
    ty_floats weights[TOGETHER], mean = ty_load(b->mean + column);
    exponentiate(weights, scores, ty_load(b->top + column), ty_load(b->total + column), count);
    TY_EACH (i, count) {
        ty_floats factor = drops ? dropout_factors(b, key + row + i, column) : ty_splat(1);
        ty_store(scores + i * COLUMNS, weights[i] * factor);
        ty_store(d + i * COLUMNS, weights[i] * (ty_load(d + i * COLUMNS) * factor - mean) * scale);
    }
}

/* Turns scores into the weights that were used, and the gradient of those into that of the scores. */
static void differentiate_softmax(const block *b, int64_t key, int64_t rows)
{
    bool drops = b->all->task->as.attention.dropout > 0;
    for (int column = 0; column < b->count; column += TY_LANES) {
        int64_t visible = visible_rows(b, key, rows, column), row = 0;
        for (; row + TOGETHER <= visible; row += TOGETHER)
            if (drops)
                differentiate_rows(b, row, key, column, true, TOGETHER);
            else
                differentiate_rows(b, row, key, column, false, TOGETHER);
        for (; row < visible; row++)
            differentiate_rows(b, row, key, column, drops, 1);
        for (; row < rows; row++) {
            ty_store(b->tile + row * COLUMNS + column, ty_splat(0));
            ty_store(b->d_tile + row * COLUMNS + column, ty_splat(0));
        }
    }
}

/* Adds tile x the queries' rows, which are dense, to the keys' rows of `operand`. */
static void sum_over_queries(block *b, int operand, const float *tile, const float *queries, int64_t key,
                             int64_t rows)
{
    int64_t width = b->all->task->operand[operand].size[3], first = 0;
    int64_t step = b->end[TY_MIN(STAIR, b->count) - 1] < key + rows ? 18 : rows;
    for (int64_t row = 0; row < rows; row += step) {
        while (b->end[first] <= key + row)
            first++;
        multiply(b, rows_of(b, operand, key + row), by_query(tile + row * COLUMNS + first),
                 (ty_matrix){queries + first * width, width, 1}, TY_MIN(step, rows - row), width,
                 b->count - first, true);
    }
}

/* Each row of d_k and d_v is cleared just before its first use, when it has been fetched. */
static void clear_keys(block *b, int64_t end)
{
    for (int operand = TY_ATTENTION_D_K; operand <= TY_ATTENTION_D_V && b->cleared < end; operand++) {
        ty_matrix x = rows_of(b, operand, 0);
        int64_t width = b->all->task->operand[operand].size[3];
        for (int64_t key = b->cleared; key < end; key++)
            for (int64_t j = 0; j < width; j += TY_LANES)
                ty_store_up_to((float *)x.data + key * x.row_stride + j, ty_splat(0), width - j);
    }
    b->cleared = TY_MAX(b->cleared, end);
}

/* Writes the block's rows of d_q, and adds its share to d_k and d_v. */
static void differentiate(block *b)
{
    int64_t first = b->first, width = b->all->width, value_width = b->all->value_width, count = b->count;
    ty_matrix d_out = {b->d_out_rows, value_width, 1}, out = rows_of(b, TY_ATTENTION_OUT, first);
    copy_matrix((ty_matrix){b->q_rows, width, 1}, rows_of(b, TY_ATTENTION_Q, first), count, width);
    copy_matrix(d_out, rows_of(b, TY_ATTENTION_D_OUT, first), count, value_width);
    copy_matrix(transposed(by_query(b->out)), d_out, count, value_width);
    const float *log_sum = rows_of(b, TY_ATTENTION_LOG_SUM, first).data;
    for (int64_t column = 0; column < count; column++) {
        b->top[column] = log_sum[2 * column];
        b->total[column] = log_sum[2 * column + 1];
        b->mean[column] = ty_dot((const float *)out.data + column * out.row_stride,
                                 b->d_out_rows + column * value_width, value_width);
    }
    if (b->keys.from >= b->keys.to)
        memset(b->d_q, 0, (size_t)width * COLUMNS * sizeof(float));
    for (int64_t key = b->keys.from, rows = 0; key < b->keys.to; key += rows) {
        rows = side_for(b->keys.to - key);
        score(b, key, rows);
        fill_tile(b, b->d_tile, TY_ATTENTION_V, b->out, key, rows);
        differentiate_softmax(b, key, rows);
        clear_keys(b, key + rows);
        sum_over_queries(b, TY_ATTENTION_D_V, b->tile, b->d_out_rows, key, rows);
        sum_over_queries(b, TY_ATTENTION_D_K, b->d_tile, b->q_rows, key, rows);
        sum_over_keys(b, b->d_q, TY_ATTENTION_K, b->d_tile, key, rows);
        for (int column = 0; column < count && ends_run(b, key + rows); column += TY_LANES)
            join_runs(b, key, b->d_q + column, b->earlier + column, width, ty_splat(1));
    }
    copy_matrix(rows_of(b, TY_ATTENTION_D_Q, first), transposed(by_query(b->d_q)), count, width);
}

/* Items are key heads, so that one thread makes all the additions to a row. */
static void differentiate_items(void *context, int64_t first, int64_t end, int worker)
{
    const attention *all = context;
    block b = block_for(all, worker);
    for (int64_t blocks = all->group * all->query_blocks; first < end; first++) {
        b.cleared = 0;
        for (int64_t item = first * blocks; item < (first + 1) * blocks; item++) {
            start_item(&b, item);
            differentiate(&b);
        }
        clear_keys(&b, all->keys);
    }
}

ty_status TY_SIMD(ty_attention_tiles)(const ty_task *task, ty_execution *execution)
{
    const int64_t *q = task->operand[TY_ATTENTION_Q].size, *v = task->operand[TY_ATTENTION_V].size;
    attention all = {task,        {0},  q[1],
                     q[1] / v[1], q[2], v[2],
                     q[3],        v[3], TY_MAX(1, ty_divide_up(q[2] - (COLUMNS - SIDE), SIDE))};
    double dropout = task->as.attention.dropout;
    all.least_kept = (uint32_t)(dropout * 0x1p32);
    all.kept_factor = (float)(1 / (1 - dropout));
    TY_TRY(TY_SIMD(ty_find_visibility)(task, execution, &all.visibility));
    bool forward = task->kernel == TY_KERNEL_ATTENTION;
    int64_t items = forward ? q[0] * q[1] * all.query_blocks : v[0] * v[1];
    double products = (double)(q[0] * q[1]) * (double)TY_MAX(q[2], TY_LANES) *
                      (double)(all.visibility.typical * (q[3] + v[3]));
    double nanoseconds = products * (forward ? 0.02 : 0.05) / (double)items;
    all.scratch_each = block_bytes(&all);
    TY_TRY(ty_scratch(execution, all.scratch_each * (size_t)ty_workers_for(items, nanoseconds),
                      (void **)&all.scratch));
    ty_parallel_for(items, nanoseconds, forward ? attend_items : differentiate_items, &all);
    return TY_OK;
}
