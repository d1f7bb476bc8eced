/* The tasks on quantised weights and on 8-bit integers, divided among threads. */
#include "cpu/simd/quantized.h"
#include "cpu/gemm.h"
#include "cpu/kernels.h"
#include "cpu/matvecs.h"
#include "cpu/parallel.h"

#include <string.h>

enum { PANEL_FLOATS = 64 << 10, LEAST_BAND_ROWS = 48 };
/* More rows than this are rounded only where that saves over a few microseconds. */
enum { FEW_ROWS = 8, LEAST_ROUNDED_PRODUCTS = 1 << 21 };

static void convert_share(void *context, int worker, int workers)
{
    const ty_task *task = context;
    bool quantizes = task->kernel == TY_KERNEL_QUANTIZE;
    const ty_operand *values = &task->operand[!quantizes];
    ty_dtype dtype = task->as.quantized.dtype;
    int64_t length = ty_traits_of(dtype)->block_length,
            count = ty_product(values->size, values->rank) / length;
    int64_t first = ty_share_start(count, worker, workers) * length;
    int64_t end = ty_share_start(count, worker + 1, workers) * length;
    float *x = (float *)ty_operand_data(values) + first;
    uint8_t *blocks = (uint8_t *)ty_operand_data(&task->operand[quantizes]) + ty_bytes_for(dtype, first);
    if (quantizes)
        TY_SIMD_BEST(ty_quantize_run)(dtype, x, end - first, blocks);
    else
        TY_SIMD_BEST(ty_dequantize_run)(dtype, blocks, end - first, x);
}

ty_status ty_cpu_convert_blocks(const ty_task *task, ty_execution *execution)
{
    (void)execution;
    double bytes = (double)ty_product(task->operand[0].size, task->operand[0].rank);
    ty_parallel_shares(ty_workers_for_time(bytes * (task->kernel == TY_KERNEL_QUANTIZE ? 5 : 0.2)),
                       convert_share, (void *)task);
    return TY_OK;
}

/* out[m, n] = a[m, k] x the transpose of the weight or, for a gradient, x the weight. */
typedef struct {
    ty_quantized_parameters how;
    int64_t m, n, k, row_bytes;
    const float *a;
    const uint8_t *blocks;
    float *out;
} product;

/* ---- With no rounding: panels of the weight, unpacked in the cache for the float32 matmul ---- */

/* A piece of the result is a band of its rows by `columns` columns. */
typedef struct {
    const product *whole;
    int64_t columns, bands;
    float *panels;
    ty_work_queue *queue;
} shared_pieces;

static void multiply_piece(const shared_pieces *work, int64_t piece, float *panel)
{
    const product *p = work->whole;
    bool for_gradient = p->how.for_gradient;
    int64_t row = ty_share_start(p->m, piece % work->bands, work->bands);
    int64_t rows = ty_share_start(p->m, piece % work->bands + 1, work->bands) - row;
    int64_t column = piece / work->bands * work->columns, columns = TY_MIN(work->columns, p->n - column);
    for (int64_t at = 0, most_depth = PANEL_FLOATS / work->columns; at < p->k; at += most_depth) {
        int64_t depth = TY_MIN(most_depth, p->k - at), width = for_gradient ? columns : depth;
        const uint8_t *blocks = p->blocks + (for_gradient ? at : column) * p->row_bytes +
                                ty_bytes_for(p->how.dtype, for_gradient ? column : at);
        for (int64_t i = 0; i < (for_gradient ? depth : columns); i++, blocks += p->row_bytes)
            TY_SIMD_BEST(ty_dequantize_run)(p->how.dtype, blocks, width, panel + i * width);
        ty_gemm_run(&(ty_gemm){TY_FLOAT32, rows, columns, depth, .a = {p->a + row * p->k + at, p->k, 1},
                               .b = {panel, for_gradient ? width : 1, for_gradient ? 1 : width},
                               .c = p->out + row * p->n + column, .c_stride = p->n, .alpha = 1,
                               .beta = at > 0});
    }
}

static void take_pieces(void *context, int worker, int workers)
{
    (void)workers;
    const shared_pieces *work = context;
    for (int64_t first = 0, end = 0; ty_claim(work->queue, worker, &first, &end);)
        for (; first < end; first++)
            multiply_piece(work, first, work->panels + (ptrdiff_t)worker * PANEL_FLOATS);
}

/* `panels` is NULL, or what an earlier product of the task took from its scratch. */
static ty_status multiply_unrounded(const product *p, void **panels, ty_execution *execution)
{
    TY_TRY(ty_gemm_prepare(TY_FLOAT32));
    int workers = ty_workers_for_time(ty_gemm_nanoseconds(&(ty_gemm){TY_FLOAT32, p->m + 8, p->n, p->k}));
    int64_t columns = p->how.for_gradient ? TY_LONGEST_BLOCK : 128, across = ty_divide_up(p->n, columns);
    int64_t bands = TY_MIN(ty_divide_up(4L * workers - 3, across), ty_divide_up(p->m, LEAST_BAND_ROWS));
    workers = (int)TY_MIN(workers, across * bands);
    if (!*panels)
        TY_TRY(ty_scratch(execution, (size_t)ty_cpu_threads() * PANEL_FLOATS * sizeof(float), panels));
    ty_work_queue queue;
    ty_fill_queue(&queue, workers, across * bands, 1);
    ty_parallel_shares(workers, take_pieces, &(shared_pieces){p, columns, bands, *panels, &queue});
    return TY_OK;
}

/* ---- The tasks ---- */

static ty_status multiply(const product *p, void **panels, ty_execution *execution)
{
    bool is_small = p->m > FEW_ROWS && (double)p->m * (double)(p->n * p->k) < LEAST_ROUNDED_PRODUCTS;
    if (p->how.for_gradient || is_small || !ty_narrow_gemm_takes(p->how.dtype))
        return multiply_unrounded(p, panels, execution);
    ty_narrow_gemm narrow = {p->m,
                             p->n,
                             p->k,
                             {TY_FLOAT32, (const uint8_t *)p->a, p->k * (int64_t)sizeof(float)},
                             {p->how.dtype, p->blocks, p->row_bytes},
                             {TY_FLOAT32, p->out, 1}};
    return p->m <= TY_MOST_DOT_ROWS ? ty_run_matvecs(&narrow, 1, execution)
                                    : ty_narrow_gemm_run(narrow, execution);
}

static product product_of(const ty_task *task)
{
    const ty_operand *a = &task->operand[TY_QUANTIZED_A], *blocks = &task->operand[TY_QUANTIZED_BLOCKS];
    const ty_operand *out = &task->operand[task->input_count];
    return (product){task->as.quantized,
                     .m = a->size[a->rank - 2],
                     .n = out->size[out->rank - 1],
                     .k = a->size[a->rank - 1],
                     .row_bytes = blocks->size[blocks->rank - 1],
                     .a = ty_operand_data(a),
                     .blocks = ty_operand_data(blocks),
                     .out = ty_operand_data(out)};
}

bool ty_cpu_supports_quantized_matmul(const ty_task *task)
{
    return task->operand[TY_QUANTIZED_A].dtype == TY_FLOAT32;
}

ty_status ty_cpu_quantized_matmul(const ty_task *task, ty_execution *execution)
{
    product whole = product_of(task);
    return multiply(&whole, &(void *){NULL}, execution);
}

ty_status ty_cpu_grouped_quantized_matmul(const ty_task *task, ty_execution *execution)
{
    const ty_operand *blocks = &task->operand[TY_GROUPED_B];
    const int64_t *ends = ty_operand_data(&task->operand[TY_GROUPED_ENDS]);
    product whole = product_of(task), part = whole;
    void *panels = NULL;
    int64_t first = 0;
    for (int64_t group = 0; group < blocks->size[0]; first = ends[group++]) {
        if (ends[group] < first || ends[group] > whole.m)
            return ty_report_fault(TY_FAULT_GROUP_END, ends[group], whole.m);
        part.m = ends[group] - first;
        part.a = whole.a + first * whole.k;
        part.blocks = whole.blocks + group * blocks->size[1] * whole.row_bytes;
        part.out = whole.out + first * whole.n;
        if (part.m > 0)
            TY_TRY(multiply(&part, &panels, execution));
    }
    memset(whole.out + first * whole.n, 0, (size_t)((whole.m - first) * whole.n) * sizeof(float));
    return TY_OK;
}

bool ty_cpu_supports_integer_matmul(const ty_task *task)
{
    return ty_narrow_gemm_takes(task->operand[TY_INTEGER_W].dtype);
}

static ty_narrow_rows integer_rows(const ty_operand *x, const ty_operand *zeros)
{
    return (ty_narrow_rows){x->dtype, ty_operand_data(x), x->size[1], ty_operand_data(zeros),
                            zeros->stride[0]};
}

ty_status ty_cpu_integer_matmul(const ty_task *task, ty_execution *execution)
{
    const ty_operand *x = task->operand, *a = &x[TY_INTEGER_A], *w = &x[TY_INTEGER_W];
    ty_narrow_gemm matmul = {a->size[0],
                             w->size[0],
                             a->size[1],
                             integer_rows(a, &x[TY_INTEGER_A_ZEROS]),
                             integer_rows(w, &x[TY_INTEGER_W_ZEROS]),
                             {TY_INT32, ty_operand_data(&x[TY_INTEGER_OUT]), 1}};
    return ty_narrow_gemm_run(matmul, execution);
}
