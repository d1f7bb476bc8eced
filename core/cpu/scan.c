/* SCAN. Floats accumulate in float64. */
#include "cpu/kernels.h"
#include "cpu/parallel.h"

#include <math.h>

#define WIDTH 256 /* neighbouring scans that advance together */

typedef void band_scan(void *to, const void *from, int64_t length, int64_t inner, int width);

// NOLINTBEGIN(bugprone-macro-parentheses): T and Total are types
/* `combined` joins the total a and the next element b. */
#define SCAN(name, T, Total, combined) \
    static void name##_##T(void *to, const void *from, int64_t length, int64_t inner, int width) \
    { \
        Total totals[WIDTH]; \
        for (int j = 0; j < width; j++) \
            totals[j] = (Total)(((T *)to)[j] = ((const T *)from)[j]); \
        Total total = totals[0]; /* alone, it stays in a register */ \
        for (int64_t at = inner; width == 1 && at < length * inner; at += inner) { \
            Total a = total, b = (Total)((const T *)from)[at]; \
            ((T *)to)[at] = (T)(total = (combined)); \
        } \
        for (int64_t at = inner; width > 1 && at < length * inner; at += inner) \
            for (int j = 0; j < width; j++) { \
                Total a = totals[j], b = (Total)((const T *)from)[at + j]; \
                ((T *)to)[at + j] = (T)(totals[j] = (combined)); \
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

static void scan_bands(void *context, int64_t first, int64_t end, int worker)
{
    (void)worker;
    const ty_task *task = context;
    const ty_operand *x = &task->operand[0];
    int64_t length = x->size[1], inner = x->size[2], bands = ty_divide_up(inner, WIDTH);
    band_scan *scan = scans[task->as.scan.kind][x->dtype == TY_INT64 ? 2 : x->dtype == TY_FLOAT64];
    for (int64_t band = first; band < end; band++) {
        int64_t column = band % bands * WIDTH;
        int64_t at = (band / bands * length * inner + column) * (int64_t)ty_dtype_size(x->dtype);
        scan((char *)ty_operand_data(&task->operand[1]) + at, (char *)ty_operand_data(x) + at, length, inner,
             (int)TY_MIN(WIDTH, inner - column));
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
