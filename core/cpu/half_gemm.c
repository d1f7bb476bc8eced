/* One factor is read where it lies. Unless the processor multiplies bfloat16, the other operands pass through
 * float32. */
#include "cpu/half_gemm.h"

#include "cpu/matvecs.h"
#include "cpu/parallel.h"
#include "cpu/tile_kernels.h"

/* Runs of `length` elements, which are `stride` apart in `from`, and adjacent in `to`. */
typedef struct {
    ty_converter *convert;
    ty_dtype to_dtype, from_dtype;
    void *to;
    const void *from;
    int64_t length, stride;
} conversion;

static void convert_elements(void *context, int64_t first, int64_t end, int worker)
{
    (void)worker;
    const conversion *c = context;
    for (int64_t run = first / c->length, at = first % c->length; first < end; run++, at = 0) {
        int64_t count = TY_MIN(c->length - at, end - first);
        c->convert(ty_element_after(c->to, first, c->to_dtype),
                   ty_element_after(c->from, run * c->stride + at, c->from_dtype), (size_t)count);
        first += count;
    }
}

static void convert(conversion c, int64_t runs)
{
    int64_t count = runs * c.length;
    if (c.stride == c.length)
        c.length = count;
    if (count)
        ty_parallel_for(count, 0.2, convert_elements, &c);
}

/* Gives a dense copy that lies as x does, by rows or by columns. */
static ty_matrix widen(float *to, ty_matrix x, ty_dtype dtype, int64_t rows, int64_t columns)
{
    bool by_rows = x.column_stride == 1;
    convert((conversion){ty_tile.load[dtype][ty_type_slot(TY_FLOAT32)], TY_FLOAT32, dtype, to, x.data,
                         by_rows ? columns : rows, by_rows ? x.row_stride : x.column_stride},
            by_rows ? rows : columns);
    return by_rows || rows == 1 ? (ty_matrix){to, columns, 1} : (ty_matrix){to, 1, rows};
}

static ty_status multiply_as_floats(ty_gemm p, ty_dtype c_dtype, ty_execution *execution)
{
    void *result = p.c;
    float *a = NULL;
    int64_t a_floats = ty_round_up(p.m * p.k, TY_STRIP), c_floats = ty_is_half(c_dtype) ? p.m * p.n : 0;
    TY_TRY(ty_scratch(execution, (size_t)(a_floats + c_floats + p.n) * sizeof(float), (void **)&a));
    float *c = a + a_floats;
    p.a = widen(a, p.a, p.dtype, p.m, p.k);
    if (p.bias)
        p.bias = widen(c + c_floats, (ty_matrix){p.bias, p.n, 1}, p.dtype, 1, p.was_column ? 1 : p.n).data;
    if (c_floats && p.addend)
        widen(c, (ty_matrix){p.addend, p.n, 1}, c_dtype, p.m, p.n);
    if (c_floats)
        p.addend = p.c = c;
    p.half_b = p.dtype;
    p.dtype = TY_FLOAT32;
    ty_gemm_run(&p);
    ty_converter *narrow = ty_tile.store[c_dtype][ty_type_slot(TY_FLOAT32)];
    convert((conversion){narrow, c_dtype, TY_FLOAT32, result, c, c_floats, c_floats}, 1);
    return TY_OK;
}

static ty_narrow_rows rows_of(const void *data, int64_t row_stride, int64_t column_stride, ty_dtype dtype)
{
    return (ty_narrow_rows){dtype, data, row_stride * (int64_t)ty_dtype_size(dtype),
                            .column_stride = column_stride == 1 ? 0 : column_stride};
}

ty_status ty_half_gemm_run(const ty_gemm *matmul, ty_dtype c_dtype, ty_execution *execution)
{
    ty_gemm p = ty_gemm_is_column(matmul) ? ty_gemm_as_row(matmul) : *matmul;
    ty_narrow_rows a = rows_of(p.a.data, p.a.row_stride, p.a.column_stride, p.dtype),
                   w = rows_of(p.b.data, p.b.column_stride, p.b.row_stride, p.dtype);
    ty_narrow_gemm narrow = {p.m, p.n, p.k,
                             a,   w,   {c_dtype, p.c, (float)p.alpha, (float)p.beta, p.bias, p.addend}};
    if (!a.column_stride && !w.column_stride && p.m <= TY_MOST_DOT_ROWS && !p.was_column)
        return ty_run_matvecs(&narrow, 1, execution);
    /* Transposing a wide b takes many rows to repay. */
    bool repays_packing = p.m > (p.n <= 32 ? 1 : w.column_stride ? 31 : TY_MOST_DOT_ROWS);
    if (p.dtype != TY_BFLOAT16 || !ty_narrow_gemm_takes(p.dtype) || !repays_packing)
        return multiply_as_floats(p, c_dtype, execution);
    /* This way a and the result need no transposing, and b does. */
    if (p.m > TY_MIN(p.n, TY_MAX(p.k, 16)) && c_dtype == TY_BFLOAT16) {
        narrow = (ty_narrow_gemm){p.n, p.m, p.k, w, a, narrow.out};
        narrow.out.is_transposed = true;
    }
    return ty_narrow_gemm_run(narrow, execution);
}
