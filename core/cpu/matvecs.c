/* Matmuls of a few rows, which take as long as reading their weights. Several that share an input are divided
 * among threads as one, since handing out a small model's work costs as much as doing it. */
#include "cpu/matvecs.h"

#include "cpu/kernels.h"
#include "cpu/parallel.h"
#include "cpu/simd/gemm.h"
#include "cpu/simd/quantized.h"
#include "cpu/tile_kernels.h"

/* Items of work are runs of RUN columns, whose results fill cache lines of their own. */
enum { RUN = 16, MOST_COLUMNS = 4096 };

typedef struct {
    int count;
    ty_narrow_gemm part[TY_MOST_MATVECS]; /* `packed_a` is a rounded, or in float32 */
} job;

static void multiply_columns(const ty_narrow_gemm *p, int64_t first, int64_t count)
{
    _Alignas(64) float sums[TY_MOST_DOT_ROWS * MOST_COLUMNS];
    const uint8_t *rows = p->w.data + first * p->w.row_bytes;
    if (ty_is_quantized(p->w.dtype)) {
        TY_SIMD_BEST(ty_multiply_rounded)
        (&(ty_integer_dots){p->w.dtype, p->m, count, p->k, p->packed_a, rows, sums});
    } else {
        ty_matrix b = {rows, 1, p->w.row_bytes / (int64_t)ty_dtype_size(p->w.dtype)};
        TY_SIMD_BEST(ty_multiply_floats)
        (&(ty_gemm){TY_FLOAT32,
                    p->m,
                    count,
                    p->k,
                    {p->packed_a, p->k, 1},
                    b,
                    .c = sums,
                    .c_stride = count,
                    .alpha = 1,
                    .half_b = p->w.dtype},
         NULL);
    }
    for (int64_t i = 0; i < p->m; i++)
        TY_SIMD_BEST(ty_write_sums)(p, i, first, count, sums + i * count);
}

static void multiply_runs(void *context, int64_t first, int64_t end, int worker)
{
    (void)worker;
    const job *work = context;
    for (const ty_narrow_gemm *p = work->part; end > 0; p++) {
        int64_t last = TY_MIN(end * RUN, p->n);
        for (int64_t column = TY_MAX(first, 0) * RUN; column < last; column += MOST_COLUMNS)
            multiply_columns(p, column, TY_MIN(MOST_COLUMNS, last - column));
        first -= ty_divide_up(p->n, RUN);
        end -= ty_divide_up(p->n, RUN);
    }
}

/* Enough for a in either form. */
static size_t packed_bytes(const ty_narrow_gemm *p)
{
    return (size_t)(p->m * ty_rounded_tiles(p->k)) * TY_LONGEST_BLOCK * sizeof(float);
}

static void pack(const ty_narrow_gemm *p)
{
    for (int64_t i = 0; i < p->m; i++) {
        const void *row = p->a.data + i * p->a.row_bytes;
        if (ty_is_quantized(p->w.dtype))
            TY_SIMD_BEST(ty_round_row)
        (p->w.dtype, row, p->k, (ty_rounded_tile *)p->packed_a + i * ty_rounded_tiles(p->k));
        else ty_tile.load[p->a.dtype][ty_type_slot(TY_FLOAT32)]((float *)p->packed_a + i * p->k, row,
                                                                (size_t)p->k);
    }
}

ty_status ty_run_matvecs(const ty_narrow_gemm *parts, int count, ty_execution *execution)
{
    /* Twice the time, as weights cost nothing to move between threads: no cache holds them. */
    const double nanoseconds_per_byte = 0.15;
    _Alignas(64) char stack[256 << 10];
    char *room = stack;
    if ((size_t)count * packed_bytes(parts) > sizeof stack)
        TY_TRY(ty_scratch(execution, (size_t)count * packed_bytes(parts), (void **)&room));
    job work = {count};
    int64_t runs = 0, bytes = 0;
    for (ty_narrow_gemm *p = work.part; p < work.part + count; p++) {
        *p = *parts++;
        if (p > work.part && p->w.dtype == p[-1].w.dtype) {
            p->packed_a = p[-1].packed_a;
        } else {
            p->packed_a = room;
            room += packed_bytes(p);
            pack(p);
        }
        runs += ty_divide_up(p->n, RUN);
        bytes += p->n * ty_bytes_for(p->w.dtype, p->k);
    }
    double cost = nanoseconds_per_byte * (double)(bytes * work.part->m) / (double)runs;
    int workers = ty_workers_for(runs, cost);
    /* Each piece starts its streams from memory afresh, so there are few. */
    ty_parallel_pieces(runs, workers, ty_grain_for(runs, workers, cost / 4), multiply_runs, &work);
    return TY_OK;
}

ty_status ty_cpu_matvecs(const ty_task *task, ty_execution *execution)
{
    const ty_operand *a = task->operand;
    ty_narrow_gemm parts[TY_MOST_MATVECS];
    for (int i = 0; i < task->output_count; i++) {
        const ty_operand *weight = a + 1 + 2 * (ptrdiff_t)i, *out = a + task->input_count + i;
        parts[i] = (ty_narrow_gemm){
            a->size[0],         weight->size[0],
            a->size[1],         ty_rows_of(a),
            ty_rows_of(weight), {out->dtype, ty_operand_data(out), 1, .bias = ty_operand_data(weight + 1)}};
        parts[i].w.dtype = task->as.matvecs.dtype[i];
    }
    return ty_run_matvecs(parts, task->output_count, execution);
}
