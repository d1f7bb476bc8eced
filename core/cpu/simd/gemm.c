/* A slab of b is packed and stays in the second-level cache, while six rows of a at a time pass across it. */
#include "cpu/simd/gemm.h"

#include "cpu/parallel.h"
#include "cpu/simd/halves.h"
#include "cpu/simd/microkernel.h"

#define MOST_DEPTH 512
#define SLAB_FLOATS (TY_VECTOR_BYTES == 64 ? 128 << 10 : 64 << 10) /* at most */
#define BAND_ROWS (8L * TY_BLOCK_ROWS)     /* of a transposed a, fetched together to use whole cache lines */
#define ENDING_ROWS (4L * TY_BLOCK_ROWS)   /* enough to repay starting an epilogue */
#define FETCHING_ROWS (8L * TY_BLOCK_ROWS) /* in whose time a slab can be fetched */
/* An a of so few rows stays in the cache instead, and narrow slabs pass through. */
#define SHORT_ROWS (32L * TY_BLOCK_ROWS)
#define NARROW_COLUMNS (TY_VECTOR_BYTES == 64 ? 128 : 64)

/* Calls an inlined function with b's dtype as a constant, so that its loops do not branch on it. */
#define WITH_B_DTYPE(p, function, ...) \
    ((p)->half_b == TY_BFLOAT16  ? function(__VA_ARGS__, TY_BFLOAT16) \
     : (p)->half_b == TY_FLOAT16 ? function(__VA_ARGS__, TY_FLOAT16) \
                                 : function(__VA_ARGS__, TY_FLOAT32))

TY_INLINE const void *element_at(const void *data, int64_t at, ty_dtype dtype)
{
    return (const char *)data + at * (dtype == TY_FLOAT32 ? 4 : 2);
}

int64_t TY_SIMD(ty_panel_width)(void)
{
    return TY_BLOCK_COLUMNS;
}

void TY_SIMD(ty_pack_floats)(int64_t k, int64_t n, const ty_matrix *b, float *packed)
{
    TY_SIMD(ty_pack_panels)(packed, k * TY_BLOCK_COLUMNS, b, k, n);
}

static void end_part(const ty_gemm *p, int64_t row, int64_t rows, int64_t column, int64_t columns)
{
    if (p->ending && p->was_column)
        p->ending->run(p->ending, p->column + column, columns, p->row + row, rows);
    else if (p->ending)
        p->ending->run(p->ending, p->row + row, rows, p->column + column, columns);
}

/* ---- Products with a few rows, which read b where it lies, at the speed of memory ---- */

enum { MOST_DOT_ROWS = 8, WIDEST = 4096, DOTS = 4 };

/* Finishes `count` elements of row i from their sums. */
static void write_row(const ty_gemm *p, int64_t i, int64_t column, int64_t count, const float *sums)
{
    const float *bias = p->bias, *addend = p->beta != 0 ? p->addend : NULL;
    ty_floats alpha = ty_splat((float)p->alpha), beta = ty_splat((float)p->beta);
    ty_floats own_bias = ty_splat(bias && p->was_column ? *bias : 0);
    for (int64_t j = 0, at = i * p->c_stride + column; j < count; j += TY_LANES, at += TY_LANES) {
        if (bias && !p->was_column)
            own_bias = ty_load_up_to(bias + column + j, count - j);
        ty_floats value = ty_fma(alpha, ty_load_up_to(sums + j, count - j), own_bias);
        if (addend)
            value = ty_fma(beta, ty_load_up_to(addend + at, count - j), value);
        ty_store_up_to((float *)p->c + at, value, count - j);
    }
}

TY_INLINE void dot_products(const float *a, const void *const *b, int64_t k, float *result, ty_dtype dtype)
{
    enum { BYTES_AHEAD = 1024 };
    ty_floats sum[2][DOTS] = {{{0}}};
    int64_t i = 0;
    for (; i + 2L * TY_LANES <= k; i += 2L * TY_LANES)
        TY_EACH (r, DOTS) {
            __builtin_prefetch((const char *)element_at(b[r], i, dtype) + BYTES_AHEAD);
            TY_EACH (v, 2)
                sum[v][r] = ty_fma(ty_load(a + i + v * TY_LANES),
                                   ty_load_as_floats(b[r], i + v * TY_LANES, TY_LANES, dtype), sum[v][r]);
        }
    TY_EACH (r, DOTS)
        sum[0][r] += sum[1][r];
    for (; i < k; i += TY_LANES)
        TY_EACH (r, DOTS)
            sum[0][r] =
                ty_fma(ty_load_up_to(a + i, k - i), ty_load_as_floats(b[r], i, k - i, dtype), sum[0][r]);
    ty_four_lane_sums(result, sum[0]);
}

/* Each of the dot products walks a part of b of its own, so that memory is read in long runs. Where the parts
 * do not divide the columns, they overlap. */
TY_INLINE void dot_columns(const ty_gemm *p, int64_t first, int64_t count, int64_t m, int64_t k,
                           float (*restrict sums)[WIDEST], ty_dtype dtype)
{
    int64_t part = ty_divide_up(count, DOTS), start[DOTS], stride = p->b.column_stride;
    const void *b[DOTS];
    TY_EACH (r, DOTS) {
        start[r] = TY_MIN(r * part, count - part);
        b[r] = element_at(p->b.data, (first + start[r]) * stride, dtype);
    }
    for (int64_t j = 0; j < part; j++) {
        for (int64_t i = 0; i < m; i++) {
            float dots[DOTS];
            dot_products((const float *)p->a.data + i * p->a.row_stride, b, k, dots, dtype);
            TY_EACH (r, DOTS)
                sums[i][start[r] + j] = dots[r];
        }
        TY_EACH (r, DOTS)
            b[r] = element_at(b[r], stride, dtype);
    }
}

/* For a b whose columns are contiguous. */
TY_INLINE void multiply_by_dots(const ty_gemm *p, ty_dtype dtype)
{
    _Alignas(64) float sums[MOST_DOT_ROWS][WIDEST];
    for (int64_t first = 0; first < p->n; first += WIDEST) {
        int64_t count = TY_MIN(WIDEST, p->n - first);
        if (p->k > 0 && p->k < TY_LANES && p->m == 1) /* a copy of the loop for which there is one mask */
            dot_columns(p, first, count, 1, p->k, sums, dtype);
        else
            dot_columns(p, first, count, p->m, p->k, sums, dtype);
        for (int64_t i = 0; i < p->m; i++)
            write_row(p, i, first, count, sums[i]);
    }
    end_part(p, 0, p->m, 0, p->n);
}

TY_INLINE void add_rows(float *sums, const ty_floats *a, const void *b, int64_t stride, int rows,
                        int64_t count, ty_dtype dtype)
{
    ty_floats sum = a[0] * ty_load_as_floats(b, 0, count, dtype);
    TY_EACH (r, rows) {
        __builtin_prefetch(element_at(b, (r + rows) * stride, dtype));
        if (r)
            sum = ty_fma(a[r], ty_load_as_floats(b, r * stride, count, dtype), sum);
    }
    ty_store(sums, ty_load(sums) + sum);
}

TY_INLINE void add_long_rows(float *sums, const float *a, const void *b, int64_t stride, int rows,
                             int64_t count, ty_dtype dtype)
{
    ty_floats factors[4];
    TY_EACH (r, rows)
        factors[r] = ty_splat(a[r]);
    int64_t j = 0;
    for (; j + TY_LANES <= count; j += TY_LANES)
        add_rows(sums + j, factors, element_at(b, j, dtype), stride, rows, TY_LANES, dtype);
    if (j < count)
        add_rows(sums + j, factors, element_at(b, j, dtype), stride, rows, count - j, dtype);
}

/* One row times a b whose rows are contiguous: their weighted sum. It is taken in stretches, as one running
 * sum would lose accuracy over a long depth. */
TY_INLINE void multiply_by_rows(const ty_gemm *p, ty_dtype dtype)
{
    enum { ROWS = 4, STRETCH = 1024 };
    _Alignas(64) float totals[WIDEST], later[WIDEST];
    int64_t stride = p->b.row_stride;
    const float *a = p->a.data;
    for (int64_t first = 0; first < p->n; first += WIDEST) {
        int64_t count = TY_MIN(WIDEST, p->n - first), k = 0;
        do {
            float *sums = k ? later : totals;
            int64_t end = TY_MIN(k + STRETCH, p->k);
            memset(sums, 0, (size_t)ty_round_up(count, TY_LANES) * sizeof *sums);
            for (; k + ROWS <= end; k += ROWS)
                add_long_rows(sums, a + k, element_at(p->b.data, first + k * stride, dtype), stride, ROWS,
                              count, dtype);
            for (; k < end; k++)
                add_long_rows(sums, a + k, element_at(p->b.data, first + k * stride, dtype), stride, 1, count,
                              dtype);
            for (int64_t j = 0; sums == later && j < count; j += TY_LANES)
                ty_store(totals + j, ty_load(totals + j) + ty_load(later + j));
        } while (k < p->k);
        write_row(p, 0, first, count, totals);
    }
    end_part(p, 0, 1, 0, p->n);
}

/* ---- Many rows by a tiny b, for which starting a block would take longer than its products ---- */

enum { TINY_DEPTH = 4, TINY_COLUMNS = TY_BLOCK_COLUMNS < 16 ? TY_BLOCK_COLUMNS : 16 };

/* Rows of c are adjacent, so a whole vector may run on into those that are still to be written. */
TY_INLINE void transform_rows(const ty_gemm *p, const float *b, int depth)
{
    const ty_matrix a = p->a;
    ty_floats alpha = ty_splat((float)p->alpha), bias[TINY_COLUMNS / TY_LANES] = {{0}};
    int64_t n = p->n, left = p->m * n;
    for (int64_t j = 0; p->bias && j < n; j += TY_LANES)
        bias[j / TY_LANES] = ty_load_up_to((const float *)p->bias + j, n - j);
    const float *row = a.data;
    for (float *c = p->c; left > 0; left -= n, c += n, row += a.row_stride)
        TY_EACH (v, TINY_COLUMNS / TY_LANES) {
            if (v && v * TY_LANES >= n)
                break;
            ty_floats sum = {0};
            TY_EACH (k, depth)
                sum = ty_fma(ty_splat(row[k * a.column_stride]),
                             ty_load(b + k * TY_BLOCK_COLUMNS + v * TY_LANES), sum);
            ty_store_up_to(c + v * TY_LANES, ty_fma(alpha, sum, bias[v]), left - v * TY_LANES);
        }
}

static void multiply_by_tiny(const ty_gemm *p)
{
    _Alignas(64) float b[TINY_DEPTH * TY_BLOCK_COLUMNS];
    TY_SIMD(ty_pack_panels)(b, 0, &p->b, p->k, p->n);
    TY_EACH (k, TINY_DEPTH)
        if (p->k == k + 1)
            transform_rows(p, b, (int)k + 1);
    end_part(p, 0, p->m, 0, p->n);
}

/* ---- The general case ---- */

/* Rows of a transposed a that are a large power of two apart evict each other before a band is done. So the
 * next band is moved to a dense copy instead of being fetched, a portion after each block. */
typedef struct {
    const float *from;
    float *to;
    int64_t step, left, portion; /* along the depth */
} band_mover;

/* Lets `ahead` go on to the portion after the next. */
static void move_portion(band_mover *band, ty_lookahead *ahead)
{
    band_mover at = *band;
    for (int64_t k = TY_MIN(at.portion, at.left); k > 0;
         k--, at.left--, at.from += at.step, at.to += BAND_ROWS)
        TY_EACH (v, BAND_ROWS / TY_LANES)
            ty_store(at.to + v * TY_LANES, ty_load(at.from + v * TY_LANES));
    ahead->end = (const char *)(at.from + TY_MIN(2 * at.portion, at.left) * at.step);
    *band = at;
}

/* Rows [depth_at, depth_at + depth) and columns [column, column + columns) of b, as the blocks read them. */
typedef struct {
    int64_t depth_at, depth, column, columns;
    const float *data;
    int64_t step, panel_stride;
    ty_lookahead next[2]; /* what is wanted sooner, and later */
    band_mover next_band;
    const float *band;          /* optional: a dense copy of a's rows in hand */
    int64_t ended;              /* rows that have had their ending */
    const float *last_panel;    /* a padded copy, where `data` is b itself and ends within a vector */
    ty_gemm_progress *progress; /* optional */
    int64_t claimed;            /* rows that no other thread can take */
} slab;

/* Packs a slab of a half-precision b, transposing it, if need be, from a tile in the first-level cache. */
static void pack_halves(float *to, const slab *s, ty_matrix b, ty_dtype dtype)
{
    enum { TILE_DEPTH = 64 };
    _Alignas(64) float tile[TILE_DEPTH * TY_BLOCK_COLUMNS];
    bool by_rows = b.column_stride == 1;
    for (int64_t j = 0; j < s->columns; j += TY_BLOCK_COLUMNS, to += s->panel_stride)
        for (int64_t k = 0; k < s->depth; k += TILE_DEPTH) {
            int64_t depth = TY_MIN(TILE_DEPTH, s->depth - k),
                    columns = TY_MIN(TY_BLOCK_COLUMNS, s->columns - j);
            int64_t length = by_rows ? columns : depth, first = k * b.row_stride + j * b.column_stride;
            float *part = to + k * TY_BLOCK_COLUMNS, *wide = by_rows ? part : tile;
            for (int64_t run = 0; run < (by_rows ? depth : columns); run++)
                for (int64_t i = 0, at = first + run * (by_rows ? b.row_stride : b.column_stride); i < length;
                     i += TY_LANES)
                    ty_store(wide + run * (by_rows ? TY_BLOCK_COLUMNS : TILE_DEPTH) + i,
                             ty_load_as_floats(b.data, at + i, length - i, dtype));
            if (!by_rows)
                TY_SIMD(ty_pack_panels)(part, 0, &(ty_matrix){tile, 1, TILE_DEPTH}, depth, columns);
        }
}

static void place_slab(const ty_gemm *p, slab *s, bool in_place, float *buffer)
{
    ty_matrix part = p->b;
    part.data = element_at(part.data, s->depth_at * part.row_stride + s->column * part.column_stride,
                           ty_gemm_b_dtype(p));
    s->step = in_place ? part.row_stride : TY_BLOCK_COLUMNS;
    s->last_panel = NULL;
    if (p->packed_b) {
        s->data = (const float *)p->packed_b + s->column * p->k + s->depth_at * TY_BLOCK_COLUMNS;
        s->panel_stride = p->k * TY_BLOCK_COLUMNS;
    } else if (!in_place) {
        s->data = buffer;
        s->panel_stride = s->depth * TY_BLOCK_COLUMNS;
        if (ty_is_half(p->half_b))
            pack_halves(buffer, s, part, p->half_b);
        else
            TY_SIMD(ty_pack_panels)(buffer, s->panel_stride, &part, s->depth, s->columns);
    } else {
        s->data = part.data;
        s->panel_stride = TY_BLOCK_COLUMNS;
        if (s->columns % TY_LANES) {
            part.data = s->data + s->columns / TY_BLOCK_COLUMNS * TY_BLOCK_COLUMNS;
            TY_SIMD(ty_pack_panels)(buffer, 0, &part, s->depth, s->columns % TY_BLOCK_COLUMNS);
            s->last_panel = buffer;
        }
    }
}

/* Adds up `rows` neighbouring elements, of which a's columns consist, over the depth. */
static void sum_rows(float *sums, ty_matrix a, int rows, int64_t depth, bool first)
{
    float spread[TY_BLOCK_ROWS * TY_LANES], totals[TY_BLOCK_ROWS] = {0};
    const float *data = a.data;
    int64_t k = 0;
    if (a.column_stride == TY_BLOCK_ROWS && rows == TY_BLOCK_ROWS) { /* packed, and so one run of memory */
        ty_floats sum[TY_BLOCK_ROWS] = {{0}};
        for (; k + TY_LANES <= depth; k += TY_LANES) {
            TY_UNROLL
            for (int64_t v = 0; v < TY_BLOCK_ROWS; v++)
                sum[v] += ty_load(data + k * TY_BLOCK_ROWS + v * TY_LANES);
        }
        memcpy(spread, sum, sizeof spread);
        for (int i = 0; i < TY_COUNT(spread); i++)
            totals[i % TY_BLOCK_ROWS] += spread[i];
    }
    for (; k < depth; k++)
        for (int i = 0; i < rows; i++)
            totals[i] += data[k * a.column_stride + i];
    for (int i = 0; i < rows; i++)
        sums[i] = first ? totals[i] : sums[i] + totals[i];
}

static ty_matrix a_from(const ty_gemm *p, int64_t row, int64_t depth_at)
{
    ty_matrix a = p->a;
    a.data = (const float *)a.data + row * a.row_stride + depth_at * a.column_stride;
    return a;
}

static void read_a_from(ty_gemm_block *block, int64_t *a_rows, ty_matrix a)
{
    block->a = a.data;
    block->a_step = a.column_stride;
    TY_EACH (i, TY_BLOCK_ROWS)
        a_rows[i] = i * a.row_stride;
}

static void end_rows(const ty_gemm *p, slab *s, int64_t end)
{
    if (s->depth_at + s->depth == p->k && end > s->ended)
        end_part(p, s->ended, end - s->ended, s->column, s->columns);
    s->ended = end;
}

/* With room for a `copy`, the first block packs the strip of a transposed a for the others. */
static void multiply_strip(const ty_gemm *p, slab *s, int64_t row, int rows, float *copy)
{
    int64_t a_rows[TY_BLOCK_ROWS], c_rows[TY_BLOCK_ROWS];
    bool first = s->depth_at == 0;
    int64_t at = row * p->c_stride + s->column;
    const float *addend = !first ? p->c : p->beta != 0 ? p->addend : NULL;
    bool last = s->depth_at + s->depth == p->k;
    const float *beside = addend != p->c ? addend : NULL;
    ty_wanted for_ending;
    for_ending.count = last && p->ending ? p->ending->beside_count : 0;
    for (int i = 0; i < for_ending.count; i++)
        for_ending.list[i] = ty_lookahead_at((ty_matrix){p->ending->beside[i], p->c_stride, 1}, TY_FLOAT32,
                                             p->row + row, rows, p->column + s->column, s->columns);
    if (for_ending.count && s->depth < 64) /* blocks so short leave no time for fetching between products */
        beside = p->ending->beside[--for_ending.count] + p->row * p->c_stride + p->column;
    ty_gemm_block block = {.b = s->data,
                           .b_step = s->step,
                           .a_rows = a_rows,
                           .c_rows = c_rows,
                           .segments = &(ty_segment){.depth = s->depth},
                           .segment_count = 1,
                           .alpha = (float)p->alpha,
                           .beta = first ? (float)p->beta : 1,
                           .rows = rows,
                           .a_copy = rows == TY_BLOCK_ROWS ? copy : NULL};
    ty_matrix a =
        s->band ? (ty_matrix){s->band + row % BAND_ROWS, 1, BAND_ROWS} : a_from(p, row, s->depth_at);
    read_a_from(&block, a_rows, a);
    TY_EACH (i, TY_BLOCK_ROWS)
        c_rows[i] = i * p->c_stride;
    for (int64_t j = 0; j < s->columns; j += TY_BLOCK_COLUMNS, block.b += s->panel_stride) {
        for (int i = 0; beside && i < rows; i++)
            for (int64_t line = 0; line < TY_BLOCK_COLUMNS; line += 16)
                __builtin_prefetch(beside + at + j + c_rows[i] + line);
        block.columns = (int)TY_MIN(TY_BLOCK_COLUMNS, s->columns - j);
        block.c = (float *)p->c + at + j;
        block.addend = addend ? addend + at + j : NULL;
        block.bias = first && p->bias ? (const float *)p->bias + s->column + j : NULL;
        block.ahead = ty_unfinished(s->next);
        block.ahead = block.ahead ? block.ahead : ty_next_wanted(for_ending.count ? &for_ending : p->wanted);
        if (block.columns < TY_BLOCK_COLUMNS && s->last_panel) {
            block.b = s->last_panel;
            block.b_step = TY_BLOCK_COLUMNS;
        }
        TY_SIMD(ty_multiply_block)(&block);
        if (block.a_copy)
            read_a_from(&block, a_rows, a = (ty_matrix){copy, 1, TY_BLOCK_ROWS});
        block.a_copy = NULL;
        if (s->next_band.left)
            move_portion(&s->next_band, &s->next[0]);
    }
    if (p->a_sums && s->column == 0)
        sum_rows(p->a_sums + row, a, rows, s->depth, first);
    if (row + rows - s->ended >= ENDING_ROWS)
        end_rows(p, s, row + rows);
}

static bool wants_packed_a(const ty_gemm *p, int64_t depth)
{
    return p->a.row_stride == 1 && p->m > 1 && (p->a_sums || p->a.column_stride * depth > 4096);
}

/* Whether this row is still the thread's own. It then stays so, with enough others to repay the lock. */
static bool claim_row(ty_gemm *p, slab *s, int64_t row)
{
    enum { LEAST_PRODUCTS = TY_LANES << 15 };
    ty_gemm_progress *progress = s->progress;
    if (progress && row >= s->claimed) {
        int64_t rows = LEAST_PRODUCTS / (s->depth * TY_MAX(s->columns, TY_BLOCK_COLUMNS));
        s->claimed = ty_round_up(row + TY_MAX(rows, (p->m - row) / 4) + 1, TY_BLOCK_ROWS);
        pthread_mutex_lock(&progress->lock);
        progress->slabs.depth_at = s->depth_at;
        progress->slabs.column = s->column;
        progress->rows_begun = s->claimed;
        p->m = progress->matmul.m;
        pthread_mutex_unlock(&progress->lock);
    }
    return row < p->m;
}

/* Multiplies the strips that start in the rows [first, end), and returns the row after them. */
static int64_t multiply_rows(ty_gemm *p, slab *s, int64_t first, int64_t end)
{
    _Alignas(64) float strip[TY_BLOCK_ROWS * MOST_DEPTH];
    bool packs = wants_packed_a(p, s->depth);
    while (first < end && claim_row(p, s, first)) {
        int rows = packs ? (int)TY_MIN(TY_BLOCK_ROWS, p->m - first) : ty_block_rows(p->m - first);
        multiply_strip(p, s, first, rows, packs ? strip : NULL);
        first += rows;
    }
    if (first >= p->m)
        end_rows(p, s, p->m);
    return first;
}

static ty_lookahead lookahead_at_slab(const ty_gemm *p, const slab *s)
{
    if (!p->packed_b)
        return ty_lookahead_at(p->b, ty_gemm_b_dtype(p), s->depth_at, s->depth, s->column, s->columns);
    ty_matrix panels = {p->packed_b, p->k * TY_BLOCK_COLUMNS, 1};
    return ty_lookahead_at(panels, TY_FLOAT32, s->column / TY_BLOCK_COLUMNS,
                           p->b_is_streamed ? ty_divide_up(s->columns, TY_BLOCK_COLUMNS) : 0,
                           s->depth_at * TY_BLOCK_COLUMNS, s->depth * TY_BLOCK_COLUMNS);
}

static void pass_rows_across(ty_gemm *p, slab *s, const slab *following)
{
    int64_t step = p->a.column_stride != 1 ? BAND_ROWS : s->depth > 64 ? TY_BLOCK_ROWS : ENDING_ROWS;
    _Alignas(64) float bands[2][BAND_ROWS * MOST_DEPTH];
    int64_t blocks = BAND_ROWS / TY_BLOCK_ROWS * ty_divide_up(s->columns, TY_BLOCK_COLUMNS);
    /* With AVX-512 the moves cost as much as they save. */
    bool moves = TY_VECTOR_BYTES < 64 && p->a.column_stride % 512 == 0 && wants_packed_a(p, s->depth) &&
                 s->columns >= 64;
    for (int64_t row = 0; row < p->m; row = multiply_rows(p, s, row, row + step)) {
        s->band = s->next_band.from ? bands[row / BAND_ROWS % 2] : NULL;
        s->next_band = (band_mover){NULL};
        if (moves && row + 2 * step <= p->m)
            s->next_band =
                (band_mover){a_from(p, row + step, s->depth_at).data, bands[(row / BAND_ROWS + 1) % 2],
                             p->a.column_stride, s->depth, ty_divide_up(s->depth, blocks)};
        const slab *next = row + step < p->m ? s : following;
        int64_t next_row = next == s ? row + step : 0;
        s->next[0] = ty_lookahead_at(p->a, TY_FLOAT32, next_row, TY_MIN(step, p->m - next_row),
                                     next->depth_at, next->depth);
        if (s->next_band.from)
            s->next[0].end = s->next[0].run + TY_MIN(2 * s->next_band.portion, s->depth) * s->next[0].stride;
        if (!s->next[1].run && p->m - row <= FETCHING_ROWS + step)
            s->next[1] = lookahead_at_slab(p, following);
    }
}

/* The size of equal parts of `count`, in whole `units`, as large as `most` allows. */
static int64_t even_part(int64_t count, int64_t most, int64_t unit)
{
    return count <= most ? count : ty_round_up(ty_divide_up(count, ty_divide_up(count, most)), unit);
}

/* Has no columns past b's last. */
static slab slab_at(const ty_gemm *p, int64_t k, int64_t depth, int64_t j, int64_t columns)
{
    return k < p->k && j < p->n ? (slab){k, TY_MIN(depth, p->k - k), j, TY_MIN(columns, p->n - j)}
                                : (slab){0};
}

static void multiply_short(ty_gemm *p)
{
    _Alignas(64) float buffer[MOST_DEPTH / 2 * NARROW_COLUMNS];
    int64_t depth = even_part(p->k, MOST_DEPTH / 2, 16);
    for (slab s = slab_at(p, 0, depth, 0, NARROW_COLUMNS), following; s.columns; s = following) {
        int64_t j = (s.column + s.columns) % p->n, k = j ? s.depth_at : s.depth_at + depth;
        following = slab_at(p, k, depth, j, NARROW_COLUMNS);
        place_slab(p, &s, false, buffer);
        slab next_matrix = {0, depth, ty_round_up(p->n, TY_BLOCK_COLUMNS), s.columns};
        s.next[0] = lookahead_at_slab(p, !following.columns && p->packed_b ? &next_matrix : &following);
        s.next[1] = ty_lookahead_at(p->a, TY_FLOAT32, 0, j ? 0 : p->m, k, following.depth);
        multiply_rows(p, &s, 0, p->m);
    }
}

void TY_SIMD(ty_multiply_slabs)(ty_gemm p, ty_slab_order order, ty_gemm_progress *progress)
{
    _Alignas(64) float buffer[SLAB_FLOATS];
    if (progress) {
        pthread_mutex_lock(&progress->lock);
        progress->matmul = p;
        progress->slabs = order;
        progress->rows_begun = 0;
        pthread_mutex_unlock(&progress->lock);
    }
    slab s = slab_at(&p, order.depth_at, order.depth, order.column, order.columns);
    for (slab following; s.columns; s = following) {
        int64_t k = (s.depth_at + s.depth) % p.k;
        following = slab_at(&p, k, order.depth, k ? s.column : s.column + order.columns, order.columns);
        s.progress = progress;
        place_slab(&p, &s, order.in_place, buffer);
        pass_rows_across(&p, &s, &following);
    }
}

void TY_SIMD(ty_multiply_floats)(const ty_gemm *p, ty_gemm_progress *progress)
{
    if (p->packed_b && p->b_is_streamed && p->m <= SHORT_ROWS) {
        multiply_short((ty_gemm[]){*p});
        return;
    }
    bool is_plain = !p->packed_b && !p->a_sums && p->a.column_stride == 1;
    if (is_plain && p->m == 1 && p->b.column_stride == 1 && (p->n > 1 || p->b.row_stride != 1)) {
        WITH_B_DTYPE(p, multiply_by_rows, p);
        return;
    }
    if (is_plain && p->b.row_stride == 1 &&
        (p->m == 1 || (p->m <= MOST_DOT_ROWS && p->k >= TY_LANES * p->m))) {
        WITH_B_DTYPE(p, multiply_by_dots, p);
        return;
    }
    if (p->k > 0 && p->k <= TINY_DEPTH && p->n <= TINY_COLUMNS && p->c_stride == p->n && p->beta == 0 &&
        !p->a_sums && !ty_is_half(p->half_b)) {
        multiply_by_tiny(p);
        return;
    }
    /* Packing does not pay if b is read only once or twice, or fits the first-level cache as it is. */
    enum { NEAR_FLOATS = 6144 };
    bool small = p->k <= MOST_DEPTH && p->k * p->b.row_stride <= NEAR_FLOATS;
    bool in_place = !p->packed_b && !ty_is_half(p->half_b) && p->b.column_stride == 1 &&
                    (small || p->m <= 2L * TY_BLOCK_ROWS);
    if (!in_place && p->a.column_stride == 1 && !p->packed_b && p->m <= SHORT_ROWS && p->n > NARROW_COLUMNS &&
        p->k >= 16) {
        multiply_short((ty_gemm[]){*p});
        return;
    }
    /* Two threads of a core may share its cache. */
    int64_t room = ty_cpu_has_small_cache() ? SLAB_FLOATS / 2 : SLAB_FLOATS;
    /* A deeper slab is narrower: c is visited less often, and a is read or packed more often. */
    bool deep = p->n <= room / MOST_DEPTH || (p->a.column_stride == 1 && room / MOST_DEPTH >= 256);
    int64_t most = deep ? MOST_DEPTH : MOST_DEPTH / 2;
    if (in_place && !small)
        most = TY_MIN(most, TY_MAX(16, NEAR_FLOATS / p->b.row_stride / 8 * 8));
    int64_t depth = even_part(p->k, most, 8);
    int64_t widest = in_place ? 4096 : room / TY_MAX(depth, 64) / TY_BLOCK_COLUMNS * TY_BLOCK_COLUMNS;
    ty_slab_order order = {depth, even_part(p->n, widest, TY_BLOCK_COLUMNS), .in_place = in_place};
    TY_SIMD(ty_multiply_slabs)(*p, order, progress);
}
