/* Divides a narrow matmul among threads: first the packing of a, then pieces of the result. */
#include "cpu/narrow_gemm.h"

#include "cpu/parallel.h"

typedef struct {
    ty_narrow_gemm matmul;
    int64_t piece_rows, piece_columns;
} shared_work;

bool ty_narrow_gemm_takes(ty_dtype w)
{
    return w == TY_BFLOAT16 ? ty_cpu_has(TY_BFLOAT16_DOTS) : ty_cpu_isa() != TY_ISA_BASELINE;
}

static void pack_parts(void *context, int64_t first, int64_t end, int worker)
{
    (void)worker;
    const ty_narrow_gemm *p = context;
    int64_t parts = ty_divide_up(p->k, TY_NARROW_DEPTH);
    for (int64_t i = first; i < end; i++)
        TY_SIMD_BEST(ty_pack_narrow)(p, i / parts, i % parts * TY_NARROW_DEPTH);
}

/* A thread's pieces lie side by side, so that their rows of a stay in its cache. */
static void multiply_pieces(void *context, int64_t first, int64_t end, int worker)
{
    (void)worker;
    const shared_work *work = context;
    const ty_narrow_gemm *p = &work->matmul;
    for (int64_t across = ty_divide_up(p->n, work->piece_columns); first < end; first++) {
        int64_t row = first / across * work->piece_rows, column = first % across * work->piece_columns;
        ty_narrow_piece piece = {row, TY_MIN(work->piece_rows, p->m - row), column,
                                 TY_MIN(work->piece_columns, p->n - column)};
        TY_SIMD_BEST(ty_multiply_narrow)(p, piece);
    }
}

/* Halves the pieces until each worker has several, and gives their number. */
static int64_t cut_pieces(shared_work *work, int workers, int64_t panel_rows)
{
    enum { PIECES_EACH = 6 };
    int64_t m = work->matmul.m, bands = ty_divide_up(m, TY_MOST_PIECE_ROWS);
    for (work->piece_columns = TY_MOST_PIECE_COLUMNS;;) {
        work->piece_rows = ty_round_up(ty_divide_up(m, bands), panel_rows);
        int64_t pieces =
            ty_divide_up(m, work->piece_rows) * ty_divide_up(work->matmul.n, work->piece_columns);
        if (workers == 1 || pieces >= (int64_t)PIECES_EACH * workers)
            return pieces;
        if (work->piece_rows > TY_MAX(2 * work->piece_columns, panel_rows))
            bands *= 2;
        else if (work->piece_columns > TY_COLUMN_UNIT)
            work->piece_columns /= 2;
        else
            return pieces;
    }
}

ty_status ty_narrow_gemm_run(ty_narrow_gemm matmul, ty_execution *execution)
{
    int64_t panel_rows = TY_SIMD_BEST(ty_narrow_panel_rows)(), panels = ty_divide_up(matmul.m, panel_rows);
    TY_TRY(ty_scratch(execution, (size_t)(panels * TY_SIMD_BEST(ty_narrow_panel_bytes)(&matmul)),
                      &matmul.packed_a));
    ty_parallel_for(panels * ty_divide_up(matmul.k, TY_NARROW_DEPTH),
                    0.25 * (double)(panel_rows * TY_MIN(matmul.k, TY_NARROW_DEPTH)), pack_parts, &matmul);
    shared_work work = {matmul};
    int workers = ty_workers_for_time(0.005 * (double)(matmul.m + 16) * (double)matmul.n * (double)matmul.k);
    int64_t pieces = cut_pieces(&work, workers, panel_rows);
    ty_parallel_pieces(pieces, (int)TY_MAX(1, TY_MIN(workers, pieces)), 1, multiply_pieces, &work);
    return TY_OK;
}
