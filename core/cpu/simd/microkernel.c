#include "cpu/simd/microkernel.h"

typedef ty_floats sums[TY_BLOCK_ROWS][TY_BLOCK_VECTORS];

/* Left to itself, the compiler shuffles the sums between registers and recomputes addresses in the loop. */
#ifdef TY_INTRINSIC
#define ADD_PRODUCT(sum, a, b) __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#else
#define ADD_PRODUCT(sum, a, b) ((sum) = ty_fma(a, b, sum))
#endif
#define KEEP_IN_REGISTER(value) __asm__ volatile("" : "+r"(value))

TY_INLINE void add_outer_product(sums sum, const float *const *a, int64_t k, const float *b, int rows,
                                 int vectors)
{
    ty_floats row[TY_BLOCK_VECTORS];
    TY_EACH (v, vectors)
        row[v] = ty_load(b + v * TY_LANES);
    TY_EACH (i, rows) {
        ty_floats factor = ty_splat(a[i][k]);
        TY_EACH (v, vectors)
            ADD_PRODUCT(sum[i][v], factor, row[v]);
    }
}

TY_INLINE void add_four_products(sums sum, const float *const *a, int64_t k, const float *b, int rows,
                                 int vectors, int64_t a_step, ty_lookahead *ahead)
{
    TY_EACH (u, 4) {
        if (ahead && u * TY_BLOCK_VECTORS % 8 == 0)
            ty_fetch_line(ahead);
        add_outer_product(sum, a, k + u * a_step, b + u * TY_BLOCK_COLUMNS, rows, vectors);
    }
}

/* With `packed`, both steps are constants. */
TY_INLINE void accumulate(const ty_gemm_block *p, sums sum, int rows, int vectors, int64_t a_step,
                          bool packed)
{
    int64_t b_step = packed ? TY_BLOCK_COLUMNS : p->b_step;
    const float *a[TY_BLOCK_ROWS];
    TY_EACH (i, rows) {
        a[i] = p->a + p->a_rows[i];
        KEEP_IN_REGISTER(a[i]);
    }
    for (const ty_segment *s = p->segments; s < p->segments + p->segment_count; s++) {
        const float *b = p->b + s->b_row * b_step;
        int64_t k = s->a, left = s->depth;
        if (packed && p->ahead) {
            ty_lookahead ahead = *p->ahead;
            for (; ahead.run < ahead.end && left >= 4; left -= 4, k += 4 * a_step, b += 4 * b_step) {
                KEEP_IN_REGISTER(k);
                add_four_products(sum, a, k, b, rows, vectors, a_step, &ahead);
            }
            p->ahead->run = ahead.run;
            p->ahead->at = ahead.at;
        }
        for (; packed && left >= 4; left -= 4, k += 4 * a_step, b += 4 * b_step) {
            KEEP_IN_REGISTER(k);
            add_four_products(sum, a, k, b, rows, vectors, a_step, NULL);
        }
        if (!packed && p->ahead) {
            ty_lookahead ahead = *p->ahead;
            for (; ahead.run < ahead.end && left >= 2; left -= 2) {
                ty_fetch_line(&ahead);
                TY_EACH (u, 2) {
                    KEEP_IN_REGISTER(k);
                    add_outer_product(sum, a, k, b, rows, vectors);
                    k += a_step, b += b_step;
                }
            }
            p->ahead->run = ahead.run;
            p->ahead->at = ahead.at;
        }
        _Pragma("GCC unroll 1") for (; left > 0; left--, k += a_step, b += b_step)
        {
            KEEP_IN_REGISTER(k);
            add_outer_product(sum, a, k, b, rows, vectors);
        }
    }
}

/* The multiplications leave time for the copy, and hide the wait for a. */
TY_INLINE void accumulate_and_copy(const ty_gemm_block *p, sums sum, int vectors)
{
    const float *first = p->a, *b = p->b;
    int64_t a_step = p->a_step, b_step = p->b_step, ahead = 24 * a_step + TY_BLOCK_ROWS - 1;
    for (float *to = p->a_copy, *end = to + p->segments->depth * TY_BLOCK_ROWS; to < end;
         to += TY_BLOCK_ROWS) {
        const float *a[TY_BLOCK_ROWS];
        TY_EACH (i, TY_BLOCK_ROWS)
            a[i] = first + i;
        __builtin_prefetch(first + ahead);
        __builtin_prefetch(first + ahead - (TY_BLOCK_ROWS - 1));
        add_outer_product(sum, a, 0, b, TY_BLOCK_ROWS, vectors);
        memcpy(to, first, TY_BLOCK_ROWS * sizeof *to);
        first += a_step, b += b_step;
    }
}

/* Writes one vector's worth of columns, starting at j, from a column of the sums. */
TY_INLINE void write_columns(const ty_gemm_block *p, const ty_floats *sum, ptrdiff_t j, int rows, int count)
{
    const float *addend = p->addend;
    float *c = p->c;
    const int64_t *at = p->c_rows;
    ty_floats alpha = ty_splat(p->alpha), beta = ty_splat(p->beta);
    ty_floats bias = p->bias ? ty_load_up_to(p->bias + j, count) : ty_splat(0);
    TY_EACH (i, rows) {
        ty_floats value = ty_fma(alpha, sum[i * TY_BLOCK_VECTORS], bias);
        if (addend)
            value = ty_fma(beta, ty_load_up_to(addend + at[i] + j, count), value);
        ty_store_up_to(c + at[i] + j, value, count);
    }
}

static __attribute__((noinline)) void write_ragged(const ty_gemm_block *p, const ty_floats *sum)
{
    for (int j = 0; j < p->columns; j += TY_LANES)
        write_columns(p, sum + j / TY_LANES, j, TY_MIN(p->rows, TY_BLOCK_ROWS), p->columns - j);
}

/* `rows` and `vectors` are constants wherever this is inlined. */
TY_INLINE void multiply(const ty_gemm_block *p, int rows, int vectors)
{
    sums sum;
    TY_EACH (i, rows) {
        TY_EACH (line, (vectors * TY_LANES + 15) / 16)
            __builtin_prefetch(p->c + p->c_rows[i] + 16 * line, 1);
        TY_EACH (v, vectors)
            sum[i][v] = ty_splat(0);
    }
    /* Constant steps spare the loop its address arithmetic. */
    if (rows == TY_BLOCK_ROWS && p->a_copy)
        accumulate_and_copy(p, sum, vectors);
    else if (rows >= 4 && p->b_step == TY_BLOCK_COLUMNS && p->a_step == 1)
        accumulate(p, sum, rows, vectors, 1, true);
    else if (rows == TY_BLOCK_ROWS && p->b_step == TY_BLOCK_COLUMNS && p->a_step == TY_BLOCK_ROWS)
        accumulate(p, sum, rows, vectors, TY_BLOCK_ROWS, true);
    else if (rows >= 4 && p->b_step == TY_BLOCK_COLUMNS && p->a_step == TY_BLOCK_COLUMNS)
        accumulate(p, sum, rows, vectors, TY_BLOCK_COLUMNS, true);
    else
        accumulate(p, sum, rows, vectors, p->a_step, false);
    if (p->columns == vectors * TY_LANES) {
        TY_EACH (v, vectors)
            write_columns(p, &sum[0][v], v * TY_LANES, rows, TY_LANES);
        return;
    }
    sums copy; /* taking the address of `sum` would move it out of the registers */
    TY_EACH (i, rows)
        TY_EACH (v, vectors)
            copy[i][v] = sum[i][v];
    write_ragged(p, copy[0]);
}

#define VARIANT(rows, vectors) \
    static void multiply_##rows##_##vectors(const ty_gemm_block *p) \
    { \
        multiply(p, rows, vectors); \
    }
#define NAME(rows, vectors) multiply_##rows##_##vectors,
#define HEIGHTS(X, vectors) \
    X(1, vectors) X(2, vectors) X(3, vectors) X(4, vectors) X(5, vectors) X(6, vectors)
#if TY_BLOCK_VECTORS == 4
#define SHAPES(X) HEIGHTS(X, 1) HEIGHTS(X, 2) HEIGHTS(X, 3) HEIGHTS(X, 4)
#else
#define SHAPES(X) HEIGHTS(X, 1) HEIGHTS(X, 2)
#endif

SHAPES(VARIANT)

void TY_SIMD(ty_multiply_block)(const ty_gemm_block *block)
{
    static void (*const variants[])(const ty_gemm_block *) = {SHAPES(NAME)};
    variants[(unsigned)(block->columns - 1) / TY_LANES * TY_BLOCK_ROWS + (unsigned)block->rows - 1](block);
}

/* ---- Packing ---- */

static void pack_rows(float *to, int64_t panel_stride, const float *b, int64_t stride, int64_t k, int64_t n)
{
    /* A few rows at a time, since the panels often fall in the same sets of the cache. */
    for (int64_t first = 0; first < k; first += 8)
        for (int64_t j = 0; j < n; j += TY_BLOCK_COLUMNS) {
            float *panel = to + j / TY_BLOCK_COLUMNS * panel_stride;
            for (int64_t i = first; i < TY_MIN(first + 8, k); i++) {
                __builtin_prefetch(b + (i + 8) * stride + j);
                TY_EACH (v, TY_BLOCK_VECTORS)
                    if (j + v * TY_LANES < n)
                        ty_store(panel + i * TY_BLOCK_COLUMNS + v * TY_LANES,
                                 ty_load_up_to(b + i * stride + j + v * TY_LANES, n - j - v * TY_LANES));
            }
        }
}

static void pack_columns(float *to, int64_t panel_stride, const float *b, int64_t row_stride, int64_t stride,
                         int64_t k, int64_t n)
{
    for (int64_t i = 0; n % TY_LANES && i < k; i++)
        ty_store(to + n / TY_BLOCK_COLUMNS * panel_stride + i * TY_BLOCK_COLUMNS +
                     n % TY_BLOCK_COLUMNS / TY_LANES * TY_LANES,
                 ty_splat(0));
    for (int64_t j = 0; j < n; j += 8) {
        float *panel = to + j / TY_BLOCK_COLUMNS * panel_stride + j % TY_BLOCK_COLUMNS;
        const float *columns = b + j * stride;
        int64_t i = 0;
        for (; row_stride == 1 && j + 8 <= n && i + 8 <= k; i += 8) {
            const float *next = columns + (8 + i / 8 % 2 * 4) * stride + (i & ~15);
            TY_EACH (c, 4)
                __builtin_prefetch(next + c * stride);
            ty_transpose_8x8(panel + i * TY_BLOCK_COLUMNS, TY_BLOCK_COLUMNS, columns + i, stride);
        }
        for (int64_t c = 0; i < k && c < TY_MIN(8, n - j); c++)
            for (int64_t row = i; row < k; row++)
                panel[row * TY_BLOCK_COLUMNS + c] = columns[c * stride + row * row_stride];
    }
}

void TY_SIMD(ty_pack_panels)(float *to, int64_t panel_stride, const ty_matrix *b, int64_t k, int64_t n)
{
    if (b->column_stride == 1)
        pack_rows(to, panel_stride, b->data, b->row_stride, k, n);
    else
        pack_columns(to, panel_stride, b->data, b->row_stride, b->column_stride, k, n);
}
