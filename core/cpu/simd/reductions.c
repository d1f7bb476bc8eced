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

/* Rows are folded in LANES independent parts, to hide the latency of `combine`. */
#define LANES 32
#define REDUCERS(name, T, Total, combine) \
    static void name##_each_row(void *totals, const void *x, int64_t stride, int rows, int columns) \
    { \
        for (int i = 0; i < rows; i++) { \
            const T *row = (const T *)x + i * stride; \
            Total run = ((Total *)totals)[i], lanes[LANES]; \
            int done = columns / LANES * LANES; \
            if (done) { \
                TY_INDEPENDENT for (int j = 0; j < LANES; j++) lanes[j] = row[j]; \
                for (int at = LANES; at < done; at += LANES) \
                    TY_INDEPENDENT for (int j = 0; j < LANES; j++) lanes[j] = \
                        combine(lanes[j], (Total)row[at + j]); \
                TY_UNROLL for (int half = LANES / 2; half > 0; half /= 2) \
                    TY_INDEPENDENT for (int j = 0; j < half; j++) lanes[j] = \
                        combine(lanes[j], lanes[j + half]); \
                run = combine(run, lanes[0]); \
            } \
            for (int j = done; j < columns; j++) \
                run = combine(run, (Total)row[j]); \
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

REDUCERS(sum_f32, float, double, SUM)
REDUCERS(product_f32, float, double, PRODUCT)
REDUCERS(max_f32, float, float, LARGER)
REDUCERS(min_f32, float, float, SMALLER)
REDUCERS(sum_f64, double, double, SUM)
REDUCERS(product_f64, double, double, PRODUCT)
REDUCERS(max_f64, double, double, LARGER)
REDUCERS(min_f64, double, double, SMALLER)
INTEGER_REDUCERS(sum_i64, uint64_t, uint64_t, uint64_t, 0, SUM)
REDUCERS(product_i64, uint64_t, uint64_t, PRODUCT)
REDUCERS(max_i64, int64_t, int64_t, TY_MAX)
REDUCERS(min_i64, int64_t, int64_t, TY_MIN)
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

/* ---- Rows of float64 ---- */

typedef int64_t longs __attribute__((vector_size(TY_VECTOR_BYTES)));
enum { DOUBLES = TY_VECTOR_BYTES / sizeof(double) };

TY_INLINE ty_doubles combined(ty_doubles a, ty_doubles b, int opcode)
{
    if (opcode == TY_REDUCE_SUM)
        return a + b;
#ifdef TY_INTRINSIC
    longs best = (longs)(opcode == TY_REDUCE_MAX ? TY_INTRINSIC(max_pd)(b, a) : TY_INTRINSIC(min_pd)(b, a));
#else
    longs takes_b = opcode == TY_REDUCE_MAX ? b > a : b < a,
          best = ((longs)b & takes_b) | ((longs)a & ~takes_b);
#endif
    return (ty_doubles)(best | (b != b)); // NOLINT(misc-redundant-expression): all ones are a NaN
}

/* For rows of at least a vector. The last may overlap the one before, which a sum leaves out. */
TY_INLINE void fold_doubles(double *totals, const double *x, int64_t stride, int rows, int columns,
                            int opcode)
{
    longs lane;
    for (int k = 0; k < DOUBLES; k++)
        lane[k] = k;
    longs counts = opcode == TY_REDUCE_SUM ? lane >= DOUBLES - columns % DOUBLES : lane >= 0;
    for (int i = 0; i < rows; i++, x += stride) {
        ty_doubles even = *(const ty_doubles *)x,
                   odd = (ty_doubles)((longs) * (const ty_doubles *)(x + columns - DOUBLES) & counts);
        int j = DOUBLES;
        for (; j + 2 * DOUBLES <= columns; j += 2 * DOUBLES) {
            even = combined(even, *(const ty_doubles *)(x + j), opcode);
            odd = combined(odd, *(const ty_doubles *)(x + j + DOUBLES), opcode);
        }
        if (j + DOUBLES <= columns)
            even = combined(even, *(const ty_doubles *)(x + j), opcode);
        even = combined(even, odd, opcode);
        TY_UNROLL for (int half = DOUBLES / 2; half > 0; half /= 2)
        {
            ty_doubles other;
            TY_UNROLL for (int k = 0; k < DOUBLES; k++) other[k] = even[k ^ half];
            even = combined(even, other, opcode);
        }
        double total = combined((ty_doubles){totals[i]}, even, opcode)[0];
        totals[i] = isnan(total) ? NAN : total;
    }
}

#define DOUBLE_ROWS(name, opcode) \
    static void name##_doubles_each_row(void *totals, const void *x, int64_t stride, int rows, int columns) \
    { \
        if (columns < DOUBLES) \
            name##_f64_each_row(totals, x, stride, rows, columns); \
        else \
            fold_doubles(totals, x, stride, rows, columns, opcode); \
    }
DOUBLE_ROWS(sum, TY_REDUCE_SUM)
DOUBLE_ROWS(max, TY_REDUCE_MAX)
DOUBLE_ROWS(min, TY_REDUCE_MIN)

void TY_SIMD(ty_install_reductions)(ty_tile_kernels *table)
{
    // clang-format off
#define FOR_ALL(name, wide, way) \
    {name##_floats_##way, name##_##wide##_##way, name##_i64_##way, name##_u8_##way, name##_i8_##way, name##_i16_##way, \
     name##_i32_##way}
#define TABLE(wide, way) \
    {FOR_ALL(sum, wide, way), {product_f32_##way, product_f64_##way, product_i64_##way}, FOR_ALL(max, wide, way), \
     FOR_ALL(min, wide, way)}
    // clang-format on
    static ty_reducer *const each_row[4][TY_TYPE_SLOTS] = TABLE(doubles, each_row);
    static ty_reducer *const each_column[4][TY_TYPE_SLOTS] = TABLE(f64, each_column);
    table->dot_each_row = dot_each_row;
    memcpy(table->reduce_each_row, each_row, sizeof each_row);
    memcpy(table->reduce_each_column, each_column, sizeof each_column);
}
