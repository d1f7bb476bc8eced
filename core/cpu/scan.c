/* SCAN. Floats accumulate in float64. */
#include "cpu/kernels.h"
#include "cpu/parallel.h"

#include <math.h>

#define WIDTH 256 /* neighbouring scans that advance together */

typedef void band_scan(void *to, const void *from, int64_t lines, int64_t length, int64_t inner, int width);

// NOLINTBEGIN(bugprone-macro-parentheses): T and Total are types
/* `combined` joins the total a and the next element b. */
#define SCAN(name, T, Total, combined) \
    static void name##_##T(void *to, const void *from, int64_t lines, int64_t length, int64_t inner, \
                           int width) \
    { \
        Total totals[WIDTH]; \
        const T *x = from; \
        for (T *y = to; lines-- > 0; x += length * inner, y += length * inner) { \
            Total total = (Total)(*y = *x); /* alone, it stays in a register */ \
            for (int64_t at = inner; width == 1 && at < length * inner; at += inner) { \
                Total a = total, b = (Total)x[at]; \
                y[at] = (T)(total = (combined)); \
            } \
            for (int j = 0; width > 1 && j < width; j++) \
                totals[j] = (Total)(y[j] = x[j]); \
            for (int64_t at = inner; width > 1 && at < length * inner; at += inner) \
                for (int j = 0; j < width; j++) { \
                    Total a = totals[j], b = (Total)x[at + j]; \
                    y[at + j] = (T)(totals[j] = (combined)); \
                } \
        } \
    }
// NOLINTEND(bugprone-macro-parentheses)

static inline double log_add_exp(double a, double b)
{
    return a == b && isinf(a) ? a : (a > b ? a : b) + log1p(exp(-fabs(a - b)));
}

// clang-format off
#define FLOATS(name, combined) SCAN(name, float, double, combined) SCAN(name, double, double, combined)
FLOATS(sum, a + b) SCAN(sum, int64_t, uint64_t, a + b)
FLOATS(product, (a * b)) SCAN(product, int64_t, uint64_t, (a * b))
FLOATS(max, b > a || isnan(b) ? b : a) SCAN(max, int64_t, int64_t, b > a ? b : a)
FLOATS(min, b < a || isnan(b) ? b : a) SCAN(min, int64_t, int64_t, b < a ? b : a)
FLOATS(logsumexp, log_add_exp(a, b))

#define ANY(name) {name##_float, name##_double, name##_int64_t}
static band_scan *const scans[][3] = {
    [TY_SCAN_SUM] = ANY(sum), [TY_SCAN_PRODUCT] = ANY(product), [TY_SCAN_MAX] = ANY(max), [TY_SCAN_MIN] = ANY(min),
    [TY_SCAN_LOGSUMEXP] = {logsumexp_float, logsumexp_double}};
// clang-format on

// NOLINTBEGIN(bugprone-macro-parentheses): T is a type
#define RECORDS(name, T, beats) \
    static void name##_##T(void *to, int64_t *positions, const void *from, int64_t length, int64_t inner, \
                           int width, int origin) \
    { \
        const T *x = from; \
        T *y = to, best = *x; \
        for (int64_t i = 0, holder = 0; width == 1 && i < length; i++) { \
            if (x[i * inner] beats best || x[i * inner] != x[i * inner]) { \
                best = x[i * inner], holder = i; \
                __asm__ volatile( \
                    ""); /* keeps the branch, which is far cheaper than a chain of selections */ \
            } \
            y[i * inner] = best, positions[i * inner] = holder + origin; \
        } \
        for (int64_t i = 0; width > 1 && i < length; i++) \
            for (int64_t at = i * inner; at < i * inner + width; at++) { \
                bool is_record = i == 0 || x[at] beats y[at - inner] || x[at] != x[at]; \
                y[at] = is_record ? x[at] : y[at - inner]; \
                positions[at] = is_record ? i + origin : positions[at - inner]; \
            } \
    }
// NOLINTEND(bugprone-macro-parentheses)

// clang-format off
#define BOTH_WAYS(T) RECORDS(highest, T, >=) RECORDS(lowest, T, <=)
BOTH_WAYS(float) BOTH_WAYS(double) BOTH_WAYS(int64_t)
static void (*const records[2][3])(void *, int64_t *, const void *, int64_t, int64_t, int, int) = {ANY(highest), ANY(lowest)};
// clang-format on

static void scan_bands(void *context, int64_t first, int64_t end, int worker)
{
    (void)worker;
    const ty_task *task = context;
    const ty_operand *x = &task->operand[0];
    int64_t length = x->size[1], inner = x->size[2], size = (int64_t)ty_dtype_size(x->dtype),
            bands = ty_divide_up(inner, WIDTH);
    int slot = x->dtype == TY_INT64 ? 2 : x->dtype == TY_FLOAT64;
    char *from = ty_operand_data(x), *to = ty_operand_data(&task->operand[1]);
    int64_t *positions = task->output_count > 1 ? ty_operand_data(&task->operand[2]) : NULL;
    int64_t lines = bands == 1 && !positions ? end - first : 1; /* in one call */
    for (int64_t band = first, line = first / bands, column = first % bands * WIDTH; band < end;
         band += lines) {
        int64_t at = line * length * inner + column;
        int width = (int)TY_MIN(WIDTH, inner - column);
        if (positions)
            records[task->as.scan.kind == TY_SCAN_MIN][slot](to + at * size, positions + at, from + at * size,
                                                             length, inner, width, task->as.scan.origin);
        else
            scans[task->as.scan.kind][slot](to + at * size, from + at * size, lines, length, inner, width);
        column += width;
        if (column == inner)
            column = 0, line++;
    }
}

ty_status ty_cpu_scan(const ty_task *task, ty_execution *execution)
{
    (void)execution;
    const int64_t *size = task->operand[0].size;
    double cost = task->as.scan.kind == TY_SCAN_LOGSUMEXP ? 30 : 1;
    ty_parallel_for(size[0] * ty_divide_up(size[2], WIDTH), cost * (double)(size[1] * TY_MIN(size[2], WIDTH)),
                    scan_bands, (void *)task);
    return TY_OK;
}
