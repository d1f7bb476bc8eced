/* Reductions of one tile. Floats are summed in short runs, and the runs' sums are added in float64. */
#include "cpu/simd/vector.h"
#include "cpu/tile_kernels.h"

// NOLINTBEGIN(bugprone-macro-parentheses): T and Total are types
#define EACH_COLUMN(name, T, Total, combine) \
    static void name##_each_column(void *totals, const void *x, int64_t stride, int rows, int columns) \
    { \
        Total *total = totals; \
        const T *row = x; \
        for (; rows >= 4; rows -= 4, row += 4 * stride) \
            TY_INDEPENDENT for (int j = 0; j < columns; j++) \
            { \
                Total run = total[j]; \
                TY_UNROLL for (int i = 0; i < 4; i++) run = combine(run, (Total)row[i * stride + j]); \
                total[j] = run; \
            } \
        for (; rows > 0; rows--, row += stride) \
            TY_INDEPENDENT for (int j = 0; j < columns; j++) total[j] = combine(total[j], (Total)row[j]); \
    }

/* Rows are folded in independent parts, to hide the latency of `combine`: many, and then few. */
enum { MANY = 32, FEW = 8 };
#define FOLD_BLOCKS(Total, width, combine) \
    for (; at + (width) <= columns; at += (width)) \
    TY_INDEPENDENT for (int j = 0; j < (width); j++) part[j] = combine(part[j], (Total)row[at + j])
#define HALVE(from, to, combine) \
    TY_UNROLL for (int half = (from) / 2; half >= (to); half /= 2) \
        TY_INDEPENDENT for (int j = 0; j < half; j++) part[j] = combine(part[j], part[j + half])
#define REDUCERS(name, T, Total, identity, combine) \
    static void name##_each_row(void *totals, const void *x, int64_t stride, int rows, int columns) \
    { \
        for (int i = 0; i < rows; i++) { \
            const T *row = (const T *)x + i * stride; \
            Total run = ((Total *)totals)[i], part[MANY]; \
            int at = 0; \
            if (columns >= 2 * FEW) { \
                TY_INDEPENDENT for (int j = 0; j < MANY; j++) part[j] = identity; \
                FOLD_BLOCKS(Total, MANY, combine); \
                HALVE(MANY, FEW, combine); \
                FOLD_BLOCKS(Total, FEW, combine); \
                HALVE(FEW, 1, combine); \
                run = combine(run, part[0]); \
            } \
            for (; at < columns; at++) \
                run = combine(run, (Total)row[at]); \
            ((Total *)totals)[i] = run; \
        } \
    } \
    EACH_COLUMN(name, T, Total, combine)

/* The compiler may reorder integers. A row is folded in `Run`, which is quicker than `Total` and wide enough.
 */
#define INTEGER_REDUCERS(name, T, Run, Total, first, combine) \
    static void name##_each_row(void *totals, const void *x, int64_t stride, int rows, int columns) \
    { \
        for (int i = 0; i < rows; i++) { \
            const T *row = (const T *)x + i * stride; \
            Run run = first; \
            for (int j = 0; j < columns; j++) \
                run = combine(run, (Run)row[j]); \
            ((Total *)totals)[i] = combine(((Total *)totals)[i], (Total)run); \
        } \
    } \
    EACH_COLUMN(name, T, Total, combine)
#define NARROW_REDUCERS(name, T, Run) \
    INTEGER_REDUCERS(sum_##name, T, Run, uint64_t, 0, SUM) \
    INTEGER_REDUCERS(max_##name, T, T, T, row[0], TY_MAX) \
    INTEGER_REDUCERS(min_##name, T, T, T, row[0], TY_MIN)
// NOLINTEND(bugprone-macro-parentheses)

#define SUM(a, b) ((a) + (b))
#define PRODUCT(a, b) ((a) * (b))
#define LARGER(a, b) (((isnan(b) != 0) | ((b) >= (a))) ? (b) : (a))
#define SMALLER(a, b) (((isnan(b) != 0) | ((b) <= (a))) ? (b) : (a))

REDUCERS(sum_f32, float, double, 0, SUM)
REDUCERS(product_f32, float, double, 1, PRODUCT)
REDUCERS(max_f32, float, float, -INFINITY, LARGER)
REDUCERS(min_f32, float, float, INFINITY, SMALLER)
REDUCERS(sum_f64, double, double, 0, SUM)
REDUCERS(product_f64, double, double, 1, PRODUCT)
REDUCERS(max_f64, double, double, -INFINITY, LARGER)
REDUCERS(min_f64, double, double, INFINITY, SMALLER)
INTEGER_REDUCERS(sum_i64, uint64_t, uint64_t, uint64_t, 0, SUM)
REDUCERS(product_i64, uint64_t, uint64_t, 1, PRODUCT)
REDUCERS(max_i64, int64_t, int64_t, INT64_MIN, TY_MAX)
REDUCERS(min_i64, int64_t, int64_t, INT64_MAX, TY_MIN)
// NOLINTBEGIN(bugprone-signed-char-misuse)
NARROW_REDUCERS(u8, uint8_t, int32_t)
NARROW_REDUCERS(i8, int8_t, int32_t)
NARROW_REDUCERS(i16, int16_t, int32_t)
NARROW_REDUCERS(i32, int32_t, int64_t)
// NOLINTEND(bugprone-signed-char-misuse)

/* Of x or, if y is given, of its products with y. */
TY_INLINE void add_up_rows(double *totals, const float *x, const float *y, int64_t stride, int rows,
                           int columns)
{
    for (ptrdiff_t i = 0; i < rows; i++)
        for (ptrdiff_t j = i * stride, row_end = j + columns; j < row_end;) {
            ty_floats sum[4] = {{0}};
            ptrdiff_t end = TY_MIN(j + TY_TILE, row_end);
            for (; j + 4L * TY_LANES <= end; j += 4L * TY_LANES)
                TY_UNROLL for (ptrdiff_t v = 0; v < 4; v++) sum[v] = ty_fma(
                    ty_load(x + j + v * TY_LANES), y ? ty_load(y + j + v * TY_LANES) : ty_splat(1), sum[v]);
            for (; j < end; j += TY_LANES) {
                int count = (int)TY_MIN(TY_LANES, end - j);
                sum[0] =
                    ty_fma(ty_load_part(x + j, count), y ? ty_load_part(y + j, count) : ty_splat(1), sum[0]);
            }
            totals[i] += ty_lane_sum((sum[0] + sum[1]) + (sum[2] + sum[3]));
        }
}

static void sum_floats_each_row(void *totals, const void *x, int64_t stride, int rows, int columns)
{
    if (columns < 8)
        sum_f32_each_row(totals, x, stride, rows, columns);
    else
        add_up_rows(totals, x, NULL, stride, rows, columns);
}

__attribute__((nonnull)) static void dot_each_row(double *totals, const float *x, const float *y, int rows,
                                                  int columns)
{
    for (ptrdiff_t i = 0; columns < 8 && i < rows; i++) {
        float sum = 0;
        for (ptrdiff_t j = i * columns; j < (i + 1) * columns; j++)
            sum += x[j] * y[j];
        totals[i] += sum;
    }
    if (columns >= 8)
        add_up_rows(totals, x, y, columns, rows, columns);
}

/* Of `count` neighbouring columns, at most a vector. */
TY_INLINE ty_floats column_sums(const float *x, int64_t stride, int rows, int count)
{
    ty_floats even = {0}, odd = rows % 2 ? ty_load_up_to(x, count) : even;
    for (ptrdiff_t i = rows % 2; i < rows; i += 2) {
        even += ty_load_up_to(x + i * stride, count);
        odd += ty_load_up_to(x + (i + 1) * stride, count);
    }
    return even + odd;
}

static void sum_floats_each_column(void *totals, const void *x, int64_t stride, int rows, int columns)
{
    if (rows < 2) {
        sum_f32_each_column(totals, x, stride, rows, columns);
        return;
    }
    float sums[TY_LARGEST_TILE / 2 + TY_LANES];
    int j = 0;
    for (; j + TY_LANES <= columns; j += TY_LANES)
        ty_store(sums + j, column_sums((const float *)x + j, stride, rows, TY_LANES));
    if (j < columns)
        ty_store(sums + j, column_sums((const float *)x + j, stride, rows, columns - j));
    sum_f32_each_column(totals, sums, 0, 1, columns);
}

/* The last vector of a row may overlap the one before. */
TY_INLINE void extreme_floats_each_column(float *totals, const float *x, int64_t stride, int rows,
                                          int columns, bool largest)
{
    if (columns < TY_LANES) {
        (largest ? max_f32_each_column : min_f32_each_column)(totals, x, stride, rows, columns);
        return;
    }
    for (int next = 0; next < columns; next += TY_LANES) {
        int j = TY_MIN(next, columns - TY_LANES);
        ty_floats best = ty_load(totals + j);
        ty_ints ordered = best >= -INFINITY;
        for (ptrdiff_t i = 0; i < rows; i++) {
            ty_floats v = ty_load(x + i * stride + j);
            best = largest ? ty_larger(best, v) : ty_smaller(best, v);
            ordered &= v >= -INFINITY;
        }
        ty_store(totals + j, ty_select(ordered, best, ty_splat(NAN)));
    }
}

static void max_floats_each_column(void *totals, const void *x, int64_t stride, int rows, int columns)
{
    extreme_floats_each_column(totals, x, stride, rows, columns, true);
}

static void min_floats_each_column(void *totals, const void *x, int64_t stride, int rows, int columns)
{
    extreme_floats_each_column(totals, x, stride, rows, columns, false);
}

/* The largest of sign * row[j], for a row of at least one vector. */
TY_INLINE float signed_maximum(const float *row, int columns, float sign)
{
    ty_floats best = sign * ty_load(row + columns - TY_LANES);
    ty_ints ordered = best >= -INFINITY;
    for (int j = 0; j + TY_LANES < columns; j += TY_LANES) {
        ty_floats v = sign * ty_load(row + j);
        best = ty_larger(v, best);
        ordered &= v >= -INFINITY;
    }
    return ty_lane_sum((ty_floats)~ordered) == 0 ? ty_lane_max(best) : NAN;
}

TY_INLINE void extreme_floats_each_row(float *totals, const float *x, int64_t stride, int rows, int columns,
                                       bool largest)
{
    if (columns < TY_LANES) {
        (largest ? max_f32_each_row : min_f32_each_row)(totals, x, stride, rows, columns);
        return;
    }
    for (int i = 0; i < rows; i++) {
        float best = signed_maximum(x + i * stride, columns, largest ? 1.0F : -1.0F);
        totals[i] = largest ? LARGER(totals[i], best) : SMALLER(totals[i], -best);
    }
}

static void max_floats_each_row(void *totals, const void *x, int64_t stride, int rows, int columns)
{
    extreme_floats_each_row(totals, x, stride, rows, columns, true);
}

static void min_floats_each_row(void *totals, const void *x, int64_t stride, int rows, int columns)
{
    extreme_floats_each_row(totals, x, stride, rows, columns, false);
}

void TY_SIMD(ty_install_reductions)(ty_tile_kernels *table)
{
    // clang-format off
#define FOR_ALL(name, way) \
    {name##_floats_##way, name##_f64_##way, name##_i64_##way, name##_u8_##way, name##_i8_##way, name##_i16_##way, \
     name##_i32_##way}
#define TABLE(way) \
    {FOR_ALL(sum, way), {product_f32_##way, product_f64_##way, product_i64_##way}, FOR_ALL(max, way), FOR_ALL(min, way)}
    // clang-format on
    static ty_reducer *const each_row[4][TY_TYPE_SLOTS] = TABLE(each_row);
    static ty_reducer *const each_column[4][TY_TYPE_SLOTS] = TABLE(each_column);
    table->dot_each_row = dot_each_row;
    memcpy(table->reduce_each_row, each_row, sizeof each_row);
    memcpy(table->reduce_each_column, each_column, sizeof each_column);
}
