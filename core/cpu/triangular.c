#include "cpu/triangular.h"

#include "cpu/gemm.h"
#include "cpu/lapack.h"
#include "cpu/parallel.h"

#include <tgmath.h>

#define LARGEST_TINY 8
#define SMALLEST_HALF 16
#define LARGEST_SOLVED 32
#define LARGEST_FACTORED 64
#define FEWEST_SHARED_COLUMNS 32

static ty_submatrix part(ty_submatrix x, int row, int rows, int column, int columns)
{
    x.data += (size_t)(row * x.row_stride + column * x.column_stride) * ty_lapack_size(x.type);
    x.rows = rows, x.columns = columns;
    return x;
}

static ty_submatrix transposed(ty_submatrix x)
{
    return (ty_submatrix){x.data, x.type, x.columns, x.rows, x.column_stride, x.row_stride};
}

static bool is_row_major(ty_submatrix x)
{
    return x.row_stride != 1;
}

static int leading_size(ty_submatrix x)
{
    return (int)(is_row_major(x) ? TY_MAX(x.row_stride, x.columns) : TY_MAX(x.column_stride, x.rows));
}

/* About half, in whole vectors. */
static int first_half(int size)
{
    return size <= 2 * SMALLEST_HALF ? size / 2 : (int)ty_round_up(size / 2, SMALLEST_HALF);
}

static double nanoseconds_for(ty_lapack_type type, double m, double n, double k)
{
    return (type >= TY_C ? 0.1 : 0.025) * m * n * k;
}

/* OpenBLAS's own threads are for the complex numbers that our matmul does not take. */
static int library_threads(ty_lapack_type type, double m, double n, double k)
{
    return type >= TY_C ? ty_workers_for_time(nanoseconds_for(type, m, n, k) / 16) : 1;
}

void ty_multiply_submatrices(ty_submatrix c, double alpha, ty_submatrix a, ty_submatrix b, double beta)
{
    if (c.type < TY_C ? c.column_stride != 1 : is_row_major(c)) {
        ty_submatrix first = transposed(b);
        b = transposed(a), a = first, c = transposed(c);
    }
    if (c.type < TY_C) {
        ty_gemm_run(&(ty_gemm){c.type == TY_S ? TY_FLOAT32 : TY_FLOAT64,
                               c.rows,
                               c.columns,
                               a.columns,
                               {a.data, a.row_stride, a.column_stride},
                               {b.data, b.row_stride, b.column_stride},
                               .c = c.data,
                               .c_stride = c.row_stride,
                               .alpha = alpha,
                               .beta = beta});
        return;
    }
    const float single[] = {(float)alpha, 0, (float)beta, 0};
    const double wide[] = {alpha, 0, beta, 0};
    const char *scales = c.type == TY_C ? (const char *)single : (const char *)wide;
    const int leading[] = {leading_size(a), leading_size(b), leading_size(c)};
    TY_LAPACK(TY_GEMM, c.type, library_threads(c.type, c.rows, c.columns, a.columns),
              is_row_major(a) ? "T" : "N", is_row_major(b) ? "T" : "N", &c.rows, &c.columns, &a.columns,
              scales, a.data, &leading[0], b.data, &leading[1], scales + ty_lapack_size(c.type), c.data,
              &leading[2]);
}

/* ---- Tiny real matrices, for which a call of the library would take longer than the work ---- */

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 4")
#define AT(x, row, column) ((real *)(x).data)[(row) * (x).row_stride + (column) * (x).column_stride]

// NOLINTBEGIN(bugprone-macro-parentheses): T is a type
#define TINY(T) \
    INLINE void solve_##T(ty_submatrix factor, ty_submatrix x, unsigned options) \
    { \
        typedef T real; \
        UNROLL for (int turn = 0; turn < x.rows; turn++) \
        { \
            int i = options & TY_UPPER ? x.rows - 1 - turn : turn, first = options & TY_UPPER ? i + 1 : 0; \
            for (int j = 0; j < x.columns; j++) { \
                T rest = AT(x, i, j); \
                for (int k = first; k < first + turn; k++) \
                    rest -= AT(factor, i, k) * AT(x, k, j); \
                AT(x, i, j) = options & TY_UNIT_DIAGONAL ? rest : rest / AT(factor, i, i); \
            } \
        } \
    } \
    INLINE int cholesky_##T(ty_submatrix x) \
    { \
        typedef T real; \
        for (int j = 0; j < x.rows; j++) \
            for (int i = j; i < x.rows; i++) { \
                T rest = AT(x, i, j); \
                for (int k = 0; k < j; k++) \
                    rest -= AT(x, i, k) * AT(x, j, k); \
                if (i == j && !(rest > 0)) \
                    return j + 1; \
                AT(x, i, j) = i == j ? sqrt(rest) : rest / AT(x, j, j); \
            } \
        return 0; \
    } \
    INLINE void lu_##T(ty_submatrix x, int32_t *pivots) \
    { \
        typedef T real; \
        UNROLL for (int j = 0; j < TY_MIN(x.rows, x.columns); j++) \
        { \
            int best = j; \
            T largest = fabs(AT(x, j, j)); \
            UNROLL for (int i = j + 1; i < x.rows; i++) \
            { \
                T size = fabs(AT(x, i, j)); \
                best += (i - best) & -(size > largest); /* a branch would be a guess */ \
                largest = size > largest ? size : largest; \
            } \
            pivots[j] = best + 1; \
            UNROLL for (int k = 0; k < x.columns; k++) \
            { \
                T moved = AT(x, best, k); \
                AT(x, best, k) = AT(x, j, k), AT(x, j, k) = moved; \
            } \
            UNROLL for (int i = j + 1; i < x.rows; i++) \
            { \
                T factor = AT(x, i, j) /= largest == 0 ? 1 : AT(x, j, j); \
                UNROLL for (int k = j + 1; k < x.columns; k++) AT(x, i, k) -= factor * AT(x, j, k); \
            } \
        } \
    }
// NOLINTEND(bugprone-macro-parentheses)
TINY(float)
TINY(double)

/* The commonest sizes get code of their own, in which the loops are gone. */
INLINE ty_submatrix square(ty_submatrix x, int size)
{
    return (ty_submatrix){x.data, x.type, size, size, 1, size};
}

static void tiny_lu(ty_submatrix x, int32_t *pivots)
{
    int size = x.rows == x.columns && x.row_stride == 1 && x.column_stride == x.rows ? x.rows : 0;
    if (size == 3)
        x.type == TY_S ? lu_float(square(x, 3), pivots) : lu_double(square(x, 3), pivots);
    else if (size == 4)
        x.type == TY_S ? lu_float(square(x, 4), pivots) : lu_double(square(x, 4), pivots);
    else
        x.type == TY_S ? lu_float(x, pivots) : lu_double(x, pivots);
}

static bool is_tiny(ty_submatrix x)
{
    return x.type < TY_C && x.rows <= LARGEST_TINY && x.columns <= LARGEST_TINY;
}

/* ---- Solving ---- */

/* BLAS is column-major, so a row-major x is solved for from the right, as its transpose. */
static void solve_with_library(ty_submatrix factor, ty_submatrix x, unsigned options)
{
    bool from_right = is_row_major(x);
    const int leading[] = {leading_size(factor), leading_size(x)};
    TY_LAPACK(TY_TRSM, x.type, 1, from_right ? "R" : "L",
              (options & TY_UPPER) != is_row_major(factor) ? "U" : "L",
              is_row_major(factor) != from_right ? "T" : "N", options & TY_UNIT_DIAGONAL ? "U" : "N",
              from_right ? &x.columns : &x.rows, from_right ? &x.rows : &x.columns, ty_lapack_one(x.type),
              factor.data, &leading[0], x.data, &leading[1]);
}

static void solve_by_halves(ty_submatrix factor, ty_submatrix x, unsigned options)
{
    if (x.rows <= LARGEST_SOLVED) {
        solve_with_library(factor, x, options);
        return;
    }
    int half = first_half(x.rows);
    const int start[] = {0, half}, size[] = {half, x.rows - half};
    int early = options & TY_UPPER ? 1 : 0, late = 1 - early;
    ty_submatrix known = part(x, start[early], size[early], 0, x.columns);
    ty_submatrix rest = part(x, start[late], size[late], 0, x.columns);
    solve_by_halves(part(factor, start[early], size[early], start[early], size[early]), known, options);
    ty_multiply_submatrices(rest, -1, part(factor, start[late], size[late], start[early], size[early]), known,
                            1);
    solve_by_halves(part(factor, start[late], size[late], start[late], size[late]), rest, options);
}

typedef struct {
    ty_submatrix factor, x;
    unsigned options;
} system_of_equations;

static void solve_share(void *context, int worker, int workers)
{
    const system_of_equations *s = context;
    int64_t groups = ty_divide_up(s->x.columns, FEWEST_SHARED_COLUMNS);
    int first = (int)(ty_share_start(groups, worker, workers) * FEWEST_SHARED_COLUMNS);
    int end = (int)TY_MIN(ty_share_start(groups, worker + 1, workers) * FEWEST_SHARED_COLUMNS, s->x.columns);
    solve_by_halves(s->factor, part(s->x, 0, s->x.rows, first, end - first), s->options);
}

void ty_solve_triangular(ty_submatrix factor, ty_submatrix x, unsigned options)
{
    if (is_tiny(x)) {
        x.type == TY_S ? solve_float(factor, x, options) : solve_double(factor, x, options);
        return;
    }
    int workers = ty_workers_for(ty_divide_up(x.columns, FEWEST_SHARED_COLUMNS),
                                 nanoseconds_for(x.type, x.rows, x.rows, FEWEST_SHARED_COLUMNS));
    ty_parallel_shares(workers, solve_share, &(system_of_equations){factor, x, options});
}

/* ---- Factoring ---- */

/* Takes a times its transpose from the lower triangle of c, and spoils a little of the upper. */
static void subtract_square(ty_submatrix c, ty_submatrix a)
{
    int n = c.rows, half = first_half(n);
    if (n <= 2 * LARGEST_FACTORED) {
        ty_multiply_submatrices(c, -1, a, transposed(a), 1);
        return;
    }
    ty_submatrix top = part(a, 0, half, 0, a.columns), bottom = part(a, half, n - half, 0, a.columns);
    subtract_square(part(c, 0, half, 0, half), top);
    ty_multiply_submatrices(part(c, half, n - half, 0, half), -1, bottom, transposed(top), 1);
    subtract_square(part(c, half, n - half, half, n - half), bottom);
}

int ty_factor_cholesky(ty_submatrix x)
{
    int n = x.rows, half = first_half(n), leading = leading_size(x), info = 0;
    if (is_tiny(x))
        return x.type == TY_S ? cholesky_float(x) : cholesky_double(x);
    if (n <= LARGEST_FACTORED || x.type >= TY_C) {
        TY_LAPACK(TY_POTRF, x.type, library_threads(x.type, n, n, n / 6.0), "L", &n, x.data, &leading, &info);
        return info;
    }
    ty_submatrix first = part(x, 0, half, 0, half), below = part(x, half, n - half, 0, half);
    ty_submatrix last = part(x, half, n - half, half, n - half);
    info = ty_factor_cholesky(first);
    if (info)
        return info;
    ty_solve_triangular(first, transposed(below), 0);
    subtract_square(last, below);
    info = ty_factor_cholesky(last);
    return info ? half + info : 0;
}

typedef struct {
    ty_submatrix x;
    const int32_t *pivots;
    int first, last; /* counted from 1 */
} swaps;

static void swap_in_columns(void *context, int64_t first, int64_t end, int worker)
{
    (void)worker;
    const swaps *s = context;
    ty_submatrix x = part(s->x, 0, s->x.rows, (int)first, (int)(end - first));
    TY_LAPACK(TY_LASWP, x.type, 1, &x.columns, x.data, &(int){leading_size(x)}, &s->first, &s->last,
              s->pivots, &(int){1});
}

static void swap_rows(ty_submatrix x, const int32_t *pivots, int first, int end)
{
    if (pivots)
        ty_parallel_for(x.columns, 2.0 * (end - first), swap_in_columns, &(swaps){x, pivots, first + 1, end});
}

void ty_factor_lu(ty_submatrix x, int32_t *pivots)
{
    int m = x.rows, n = x.columns, k = TY_MIN(m, n), half = TY_MAX(first_half(k), 1), info = 0;
    if (pivots && is_tiny(x)) {
        tiny_lu(x, pivots);
        return;
    }
    if (pivots && k <= LARGEST_SOLVED) {
        TY_LAPACK(TY_GETRF, x.type, 1, &m, &n, x.data, &(int){leading_size(x)}, pivots, &info);
        return;
    }
    if (n == 1 && m > 1) /* LAPACK cannot do without pivoting, so the halving goes on to single columns */
        solve_with_library(part(x, 0, 1, 0, 1), transposed(part(x, 1, m - 1, 0, 1)), 0);
    if (k == 1)
        return;
    ty_submatrix left = part(x, 0, m, 0, half), beside = part(x, 0, half, half, n - half);
    ty_submatrix last = part(x, half, m - half, half, n - half);
    ty_factor_lu(left, pivots);
    swap_rows(part(x, 0, m, half, n - half), pivots, 0, half);
    ty_solve_triangular(part(x, 0, half, 0, half), beside, TY_UNIT_DIAGONAL);
    ty_multiply_submatrices(last, -1, part(x, half, m - half, 0, half), beside, 1);
    ty_factor_lu(last, pivots ? pivots + half : NULL);
    for (int i = half; pivots && i < k; i++)
        pivots[i] += half;
    swap_rows(left, pivots, half, k);
}
