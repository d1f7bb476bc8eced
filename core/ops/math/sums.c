/* Sums and means. */
#include "autograd/function.h"
#include "backend/host.h"
#include "ops/geometry.h"

#define ARGS "tensor x, dims dim=none, bool keepdim=false, *, dtype dtype=none"

typedef struct {
    const float *x;
    float *y;
    int64_t length; /* of a row, in parts */
    double divisor;
} complex_rows;

/* Both parts share each vector. As in a loop, short runs are summed in float32, and their sums in float64. */
static void sum_complex_rows(void *context, int64_t first, int64_t end, int worker)
{
    typedef float floats __attribute__((vector_size(16), aligned(4), may_alias));
    enum { VECTORS = 8, STEP = 4 * VECTORS, RUN = 32 * STEP };
    const complex_rows *rows = context;
    (void)worker;
    for (int64_t row = first; row < end; row++) {
        const float *x = rows->x + row * rows->length;
        double total[2] = {0};
        int64_t at = 0, whole = rows->length / STEP * STEP;
        while (at < whole) {
            floats sum[VECTORS] = {{0}};
            for (int64_t stop = TY_MIN(at + RUN, whole); at < stop; at += STEP)
#pragma GCC unroll 8
                for (int v = 0; v < VECTORS; v++)
                    sum[v] += ((const floats *)(x + at))[v];
            floats all = ((sum[0] + sum[1]) + (sum[2] + sum[3])) + ((sum[4] + sum[5]) + (sum[6] + sum[7]));
            total[0] += all[0] + all[2], total[1] += all[1] + all[3];
        }
        for (; at < rows->length; at += 2)
            total[0] += x[at], total[1] += x[at + 1];
        for (int part = 0; part < 2; part++)
            rows->y[2 * row + part] = (float)(total[part] / rows->divisor);
    }
}

/* A loop would spend most of its time on parting the numbers. It can share one long row among threads,
 * though. */
static bool has_complex_rows(const ty_tensor *x, ty_dims dims, ty_dtype dtype)
{
    return dtype == TY_COMPLEX64 && x->dtype == dtype && x->rank > 0 && dims == 1U << (x->rank - 1) &&
           ty_numel(x) > 0 && ty_size(x, -1) >= 32 && ty_size(x, -1) <= 1 << 16 &&
           ty_is_contiguous(&x->view) && ty_is_eager_on_host(x) && !ty_needs_grad(x);
}

static ty_tensor *sums_of_complex_rows(const ty_tensor *x, bool averages)
{
    int64_t length = ty_size(x, -1);
    ty_shape shape = ty_resized(x, x->rank - 1, 1);
    ty_tensor *y = ty_empty(x->device, x->dtype, shape.size, shape.rank);
    if (ty_failure())
        return y;
    complex_rows rows = {ty_view_data(&x->view), ty_view_data(&y->view), 2 * length,
                         averages ? (double)length : 1};
    ty_parallel_for(ty_numel(y), 0.1 * (double)length, sum_complex_rows, &rows);
    ty_storage_written(y->storage);
    return y;
}

static ty_tensor *reduce(const ty_value *arg, ty_dtype dtype, bool averages)
{
    ty_tensor *x = arg[0].tensor;
    ty_dims dims = ty_dims_of(arg[1], x);
    if (ty_promote(x->dtype, dtype) != dtype || dtype == TY_BOOL)
        x = ty_cast(x, dtype);
    ty_value divisor = averages ? ty_integer_value(ty_reduced_count(&x->view, dims)) : TY_DEFAULT;
    ty_tensor *y = has_complex_rows(x, dims, dtype) ? sums_of_complex_rows(x, averages)
                                                    : ty_sum_over(x, dims, dtype, divisor);
    return arg[2].integer ? y : ty_drop_dims(y, dims);
}

static ty_tensor *sum(const ty_value *arg)
{
    const ty_tensor *x = arg[0].tensor;
    return reduce(arg,
                  arg[3].dtype              ? arg[3].dtype
                  : ty_is_inexact(x->dtype) ? ty_precise_dtype(x)
                                            : TY_INT64,
                  false);
}

static ty_tensor *mean(const ty_value *arg)
{
    if (arg[3].dtype && !ty_is_inexact(arg[3].dtype))
        return ty_refuse(TY_ERR_DTYPE, "dtype must be a float type, not %s", ty_dtype_name(arg[3].dtype));
    if (!arg[3].dtype && !ty_is_complex(arg[0].tensor->dtype) && ty_require_float(arg[0].tensor, "x"))
        return ty_placeholder();
    return reduce(arg, arg[3].dtype ? arg[3].dtype : arg[0].tensor->dtype, true);
}

const ty_operator ty_sums_operators[] = {
    {"sum", ARGS, "The sum over some dimensions, or all. Integers and booleans give int64.",
     .example = "ty.ones(2, 3):sum(2)", .run = sum},
    {"mean", ARGS, "The mean over some dimensions, or all.", .run = mean,
     .example = "ty.randn(2, 3):mean(1)"},
    {0},
};
