/* QUANTIZE, DEQUANTIZE and QUANTIZED_MATMUL, divided among threads. */
#include "cpu/simd/quantized.h"
#include "cpu/gemm.h"
#include "cpu/kernels.h"
#include "cpu/parallel.h"

enum { MOST_ROUNDED_ROWS = 8, PANEL_FLOATS = 64 << 10, LEAST_BAND_ROWS = 48 };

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

/* ---- A few rows: integer dot products, at the speed of memory ---- */

typedef struct {
    ty_integer_dots dots;
    ty_work_queue *queue;
} shared_dots;

static void take_dots(void *context, int worker, int workers)
{
    (void)workers;
    const shared_dots *work = context;
    for (int64_t first = 0, end = 0; ty_claim(work->queue, worker, &first, &end);)
        TY_SIMD_BEST(ty_multiply_rounded)(&work->dots, first, end);
}

static ty_status multiply_rounded(const ty_task *task, ty_execution *execution)
{
    const ty_operand *a = &task->operand[TY_QUANTIZED_A], *out = &task->operand[TY_QUANTIZED_OUT];
    ty_dtype dtype = task->as.quantized.dtype;
    int64_t m = a->size[0], k = a->size[1], n = out->size[1], tiles = ty_rounded_tiles(k);
    void *scratch = NULL;
    TY_TRY(ty_scratch(execution, (size_t)(m * tiles) * sizeof(ty_rounded_tile), &scratch));
    ty_rounded_tile *rounded = scratch;
    for (int64_t i = 0; i < m; i++)
        TY_SIMD_BEST(ty_round_row)(dtype, (const float *)ty_operand_data(a) + i * k, k, rounded + i * tiles);
    double each = 0.03 * (double)(m * k);
    int workers = ty_workers_for(n, each);
    ty_work_queue queue;
    ty_fill_queue(&queue, workers, n, ty_round_up(n / workers / 4 + 1, 16));
    const uint8_t *blocks = ty_operand_data(&task->operand[TY_QUANTIZED_BLOCKS]);
    ty_parallel_shares(workers, take_dots,
                       &(shared_dots){{dtype, m, n, k, rounded, blocks, ty_operand_data(out)}, &queue});
    return TY_OK;
}

/* ---- More rows: panels of the weight, unpacked in the cache for the float32 matmul ---- */

/* A piece of the result is a band of its rows by `columns` columns. */
typedef struct {
    const ty_task *task;
    int64_t columns, bands;
    float *panels;
    ty_work_queue *queue;
} shared_pieces;

static void multiply_piece(const shared_pieces *work, int64_t piece, float *panel)
{
    const ty_operand *operand = work->task->operand, *weight = &operand[TY_QUANTIZED_BLOCKS];
    ty_quantized_parameters how = work->task->as.quantized;
    int64_t m = operand[TY_QUANTIZED_A].size[0], k = operand[TY_QUANTIZED_A].size[1];
    int64_t n = operand[TY_QUANTIZED_OUT].size[1], most_depth = PANEL_FLOATS / work->columns;
    int64_t row = ty_share_start(m, piece % work->bands, work->bands),
            column = piece / work->bands * work->columns;
    int64_t rows = ty_share_start(m, piece % work->bands + 1, work->bands) - row;
    int64_t columns = TY_MIN(work->columns, n - column);
    for (int64_t at = 0; at < k; at += most_depth) {
        int64_t depth = TY_MIN(most_depth, k - at), width = how.for_gradient ? columns : depth;
        const uint8_t *corner = (const uint8_t *)ty_operand_data(weight) +
                                (how.for_gradient ? at : column) * weight->size[1] +
                                ty_bytes_for(how.dtype, how.for_gradient ? column : at);
        for (int64_t i = 0; i < (how.for_gradient ? depth : columns); i++)
            TY_SIMD_BEST(ty_dequantize_run)
        (how.dtype, corner + i * weight->size[1], width, panel + i * width);
        ty_gemm_run(
            &(ty_gemm){TY_FLOAT32, rows, columns, depth,
                       .a = {(const float *)ty_operand_data(&operand[TY_QUANTIZED_A]) + row * k + at, k, 1},
                       .b = {panel, how.for_gradient ? width : 1, how.for_gradient ? 1 : width},
                       .c = (float *)ty_operand_data(&operand[TY_QUANTIZED_OUT]) + row * n + column,
                       .c_stride = n, .alpha = 1, .beta = at > 0});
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

bool ty_cpu_supports_quantized_matmul(const ty_task *task)
{
    return task->operand[TY_QUANTIZED_A].dtype == TY_FLOAT32;
}

ty_status ty_cpu_quantized_matmul(const ty_task *task, ty_execution *execution)
{
    const ty_operand *a = &task->operand[TY_QUANTIZED_A];
    bool for_gradient = task->as.quantized.for_gradient;
    int64_t m = a->size[0], n = task->operand[TY_QUANTIZED_OUT].size[1];
    if (m <= MOST_ROUNDED_ROWS && !for_gradient && ty_cpu_isa() != TY_ISA_BASELINE)
        return multiply_rounded(task, execution);
    TY_TRY(ty_gemm_prepare(TY_FLOAT32));
    int workers = ty_workers_for_time(ty_gemm_nanoseconds(&(ty_gemm){TY_FLOAT32, m + 8, n, a->size[1]}));
    int64_t columns = for_gradient ? TY_LONGEST_BLOCK : 128, across = ty_divide_up(n, columns);
    int64_t bands = TY_MIN(ty_divide_up(4L * workers - 3, across), ty_divide_up(m, LEAST_BAND_ROWS));
    workers = (int)TY_MIN(workers, across * bands);
    void *panels = NULL;
    TY_TRY(ty_scratch(execution, (size_t)workers * PANEL_FLOATS * sizeof(float), &panels));
    ty_work_queue queue;
    ty_fill_queue(&queue, workers, across * bands, 1);
    ty_parallel_shares(workers, take_pieces, &(shared_pieces){task, columns, bands, panels, &queue});
    return TY_OK;
}
