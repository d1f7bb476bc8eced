/* Divides a matmul among threads, and gives each part to our own kernel or to OpenBLAS. */
#include "cpu/gemm.h"

#include "cpu/blas.h"
#include "cpu/parallel.h"
#include "cpu/simd/gemm.h"

#include <string.h>

bool ty_gemm_is_own(ty_dtype dtype)
{
    return dtype == TY_FLOAT32 && ty_cpu_isa() != TY_ISA_BASELINE;
}

ty_status ty_gemm_prepare(ty_dtype dtype)
{
    return ty_gemm_is_own(dtype) ? TY_OK : ty_blas_open();
}

static int64_t panel_width(void)
{
    return TY_SIMD_BEST(ty_panel_width)();
}

size_t ty_gemm_packed_bytes(ty_dtype dtype, int64_t k, int64_t n)
{
    return ty_gemm_is_own(dtype) ? (size_t)(k * ty_round_up(n, panel_width())) * sizeof(float) : 0;
}

void ty_gemm_pack(ty_dtype dtype, int64_t k, int64_t n, ty_matrix b, void *packed)
{
    if (ty_gemm_is_own(dtype))
        TY_SIMD_BEST(ty_pack_floats)(k, n, &b, packed);
}

/* Rows [row, row + m) and columns [column, column + n) of the result, as a matmul of their own. */
static ty_gemm part_of(const ty_gemm *whole, int64_t row, int64_t m, int64_t column, int64_t n)
{
    ty_gemm part = *whole;
    part.m = m;
    part.n = n;
    part.a.data = ty_element_after(part.a.data, row * part.a.row_stride, part.dtype);
    part.b.data = ty_element_after(part.b.data, column * part.b.column_stride, ty_gemm_b_dtype(&part));
    part.packed_b = ty_element_after(part.packed_b, column * part.k, part.dtype);
    part.bias = ty_element_after(part.bias, part.was_column ? 0 : column, part.dtype);
    part.a_sums = column ? NULL : ty_element_after(part.a_sums, row, part.dtype);
    part.c = ty_element_after(part.c, row * part.c_stride + column, part.dtype);
    part.addend = ty_element_after(part.addend, row * part.c_stride + column, part.dtype);
    part.row += row;
    part.column += column;
    return part;
}

/* OpenBLAS only adds to what c holds, so the addend and the bias go there first. */
static void multiply_with_blas(ty_gemm p)
{
    bool adding = p.beta != 0;
    bool copies = p.bias && !adding && !p.was_column;
    int64_t step = !p.was_column;
    for (int64_t i = 0; copies && i < p.m; i++)
        memcpy(ty_element_after(p.c, i * p.c_stride, p.dtype), p.bias, (size_t)p.n * ty_dtype_size(p.dtype));
    for (int64_t i = 0; !copies && (p.bias || (adding && p.addend != p.c)) && i < p.m; i++)
        for (int64_t j = 0, at = i * p.c_stride; j < p.n; j++, at++) {
            if (p.dtype == TY_FLOAT32)
                ((float *)p.c)[at] = (adding ? (float)p.beta * ((const float *)p.addend)[at] : 0) +
                                     (p.bias ? ((const float *)p.bias)[j * step] : 0);
            else
                ((double *)p.c)[at] = (adding ? p.beta * ((const double *)p.addend)[at] : 0) +
                                      (p.bias ? ((const double *)p.bias)[j * step] : 0);
        }
    if (p.bias || (adding && p.addend != p.c))
        p.beta = 1;
    ty_blas_gemm(&p);
}

/* How many bands of rows to make, so that the slowest worker has least to multiply and to read. */
static int best_bands(const ty_gemm *p, int workers)
{
    int best = 1;
    int64_t least = INT64_MAX;
    for (int bands = 1; bands <= workers; bands++) {
        int64_t m = ty_divide_up(p->m, bands),
                n = ty_round_up(ty_divide_up(p->n, workers / bands), panel_width());
        /* Loops divide a layer's input and result by rows too, which then stay in one core's cache. */
        int64_t cost = m * n + 16 * n + (p->a.column_stride == 1 ? 32 : 16) * m;
        if (cost < least) {
            least = cost;
            best = bands;
        }
    }
    return best;
}

/* Takes rows off the end of another thread's matmul, so that both should finish together. */
static bool help(ty_gemm_progress *other, ty_gemm_progress *own)
{
    /* A slab is packed in about the time that so many rows take to cross it. */
    int64_t packing_rows = ty_cpu_isa() == TY_ISA_AVX512 ? 30 : 18;
    ty_gemm part = {0};
    pthread_mutex_lock(&other->lock);
    ty_slab_order at = other->slabs;
    ty_gemm *p = &other->matmul;
    if (other->rows_begun) {
        int64_t slabs = ty_divide_up(p->k, at.depth) * ty_divide_up(p->n - at.column, at.columns) -
                        at.depth_at / at.depth;
        int64_t kept = TY_MAX(other->rows_begun, (p->m + other->rows_begun / slabs + packing_rows) / 2);
        kept = ty_round_up(kept, TY_BLOCK_ROWS);
        if (p->m - kept >= packing_rows) {
            part = part_of(p, kept, p->m - kept, 0, p->n);
            p->m = kept;
        }
    }
    pthread_mutex_unlock(&other->lock);
    if (part.m)
        TY_SIMD_BEST(ty_multiply_slabs)(part, at, own);
    return part.m > 0;
}

typedef struct {
    const ty_gemm *whole;
    ty_gemm_progress *progress; /* of each worker */
} shares;

static void multiply_part(const ty_gemm *p, ty_gemm_progress *progress)
{
    if (ty_gemm_is_own(p->dtype))
        TY_SIMD_BEST(ty_multiply_floats)(p, progress);
    else
        multiply_with_blas(*p);
}

static void multiply_share(void *context, int worker, int workers)
{
    const ty_gemm *p = ((const shares *)context)->whole;
    ty_gemm_progress *progress = ((const shares *)context)->progress;
    int bands = best_bands(p, workers), across = workers / bands;
    int64_t width = panel_width(), panels = ty_divide_up(p->n, width);
    int64_t row = ty_share_start(p->m, worker / across, bands);
    int64_t end_row = TY_MIN(p->m, ty_share_start(p->m, worker / across + 1, bands));
    int64_t column = ty_share_start(panels, worker % across, across) * width;
    int64_t end_column = TY_MIN(p->n, ty_share_start(panels, worker % across + 1, across) * width);
    if (row < end_row && column < end_column)
        multiply_part((const ty_gemm[]){part_of(p, row, end_row - row, column, end_column - column)},
                      progress + worker);
    /* Cores are seldom equally fast. */
    for (int away = 1; away < TY_MIN(workers, 4);)
        away += !help(progress + (worker + away) % workers, progress + worker);
}

static void multiply_in_shares(const ty_gemm *p, int workers)
{
    ty_gemm_progress progress[workers];
    for (int i = 0; i < workers; i++)
        progress[i] = (ty_gemm_progress){PTHREAD_MUTEX_INITIALIZER};
    ty_parallel_shares(workers, multiply_share, &(shares){p, progress});
}

double ty_gemm_nanoseconds(const ty_gemm *p)
{
    return 0.025 * (double)(p->m + 4) * (double)(p->n + 4) * (double)p->k + 50;
}

/* ---- With few rows, columns cost no more packing in pieces than in shares, and go to whoever is free ----
 */

typedef struct {
    const ty_gemm *whole;
    ty_work_queue *queue;
} pieces;

static void multiply_columns(void *context, int worker, int workers)
{
    (void)workers;
    const pieces *work = context;
    for (int64_t first = 0, end = 0; ty_claim(work->queue, worker, &first, &end);) {
        ty_gemm part = part_of(work->whole, 0, work->whole->m, first, end - first);
        TY_SIMD_BEST(ty_multiply_floats)(&part, NULL);
    }
}

static bool multiply_in_pieces(const ty_gemm *p, int workers)
{
    enum { COLUMN_GRAIN = 64 };
    if (!ty_gemm_is_own(p->dtype) || p->packed_b || p->m > 192 || p->a.column_stride != 1 ||
        (p->m == 1 && p->b.row_stride != 1) || p->n < 4L * COLUMN_GRAIN * workers)
        return false;
    ty_work_queue queue;
    ty_fill_queue(&queue, workers, p->n, ty_round_up(p->n / workers / 8, COLUMN_GRAIN));
    ty_parallel_shares(workers, multiply_columns, &(pieces){p, &queue});
    return true;
}

ty_gemm ty_gemm_as_row(const ty_gemm *column)
{
    ty_gemm p = *column;
    p.a = (ty_matrix){column->b.data, column->k, 1};
    p.b = (ty_matrix){column->a.data, column->a.column_stride, column->a.row_stride};
    p.n = p.c_stride = column->m;
    p.m = 1;
    p.row = column->column;
    p.column = column->row;
    p.was_column = true;
    return p;
}

void ty_gemm_run(const ty_gemm *matmul)
{
    ty_gemm p = ty_gemm_is_column(matmul) ? ty_gemm_as_row(matmul) : *matmul;
    if (!p.addend)
        p.addend = p.c;
    int workers = ty_workers_for_time(ty_gemm_nanoseconds(&p));
    p.wanted = workers == 1 ? p.wanted : NULL;
    if (p.m == 0 || p.n == 0)
        return;
    if (workers == 1)
        multiply_part(&p, NULL);
    else if (!multiply_in_pieces(&p, workers))
        multiply_in_shares(&p, workers);
}
