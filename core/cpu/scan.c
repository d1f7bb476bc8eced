/* SCAN. Floats accumulate in float64. */
#include "cpu/kernels.h"
#include "cpu/parallel.h"

#define WIDTH 256 /* neighbouring scans that advance together */

// NOLINTBEGIN(bugprone-macro-parentheses): T and Total are types
#define SCAN(name, T, Total) \
    static void name(void *to, const void *from, int64_t length, int64_t inner, int width, bool product) \
    { \
        Total totals[WIDTH]; \
        if (width == 1) { /* the total stays in a register */ \
            Total total = product ? 1 : (Total)-0.0; \
            for (int64_t at = 0; at < length * inner; at += inner) { \
                Total x = ((const T *)from)[at]; \
                total = product ? total * x : total + x; \
                ((T *)to)[at] = (T)total; \
            } \
            return; \
        } \
        for (int64_t i = 0; i < length; i++) \
            for (int j = 0; j < width; j++) { \
                Total x = ((const T *)from)[i * inner + j]; \
                totals[j] = i == 0 ? x : product ? totals[j] * x : totals[j] + x; \
                ((T *)to)[i * inner + j] = (T)totals[j]; \
            } \
    }
// NOLINTEND(bugprone-macro-parentheses)

SCAN(scan_float32, float, double)
SCAN(scan_float64, double, double)
SCAN(scan_int64, uint64_t, uint64_t)

static void scan_bands(void *context, int64_t first, int64_t end, int worker)
{
    (void)worker;
    const ty_task *task = context;
    const ty_operand *x = &task->operand[0];
    int64_t length = x->size[1], inner = x->size[2], bands = ty_divide_up(inner, WIDTH);
    for (int64_t band = first; band < end; band++) {
        int64_t column = band % bands * WIDTH;
        int64_t at = (band / bands * length * inner + column) * (int64_t)ty_dtype_size(x->dtype);
        (x->dtype == TY_FLOAT32   ? scan_float32
         : x->dtype == TY_FLOAT64 ? scan_float64
                                  : scan_int64)((char *)ty_operand_data(&task->operand[1]) + at,
                                                (char *)ty_operand_data(x) + at, length, inner,
                                                (int)TY_MIN(WIDTH, inner - column), task->as.scan.product);
    }
}

ty_status ty_cpu_scan(const ty_task *task, ty_execution *execution)
{
    (void)execution;
    const int64_t *size = task->operand[0].size;
    ty_parallel_for(size[0] * ty_divide_up(size[2], WIDTH), (double)(size[1] * TY_MIN(size[2], WIDTH)),
                    scan_bands, (void *)task);
    return TY_OK;
}
