#include "cuda/ordering.h"

#include "cuda/kernels/ordering.h"
#include "cuda/launch.h"

/* ---- Scans. Lines too few to fill the GPU are cut into chunks, whose totals are scanned first. ---- */

static ty_status scan(ty_execution *execution, ty_scan_arguments a, ty_dtype dtype, ty_scan_kind kind)
{
    static const ty_cuda_source source = {"scan.cu", "scan_chunks", "DTYPE KIND LANES"};
    const int threads = 128;
    int64_t lanes = a.inner == 1 && a.length > 16 ? 32 : 1, lines = a.outer * a.inner;
    int64_t filling = (int64_t)1024 * ty_gpu_of(execution->device)->multiprocessors / (lines * lanes);
    int64_t shortest = 32 * lanes;
    a.chunk =
        filling < 4 || a.length <= 2 * shortest ? a.length : TY_MAX(ty_ceil_div(a.length, filling), shortest);
    a.chunks = ty_ceil_div(a.length, a.chunk);
    const int64_t defines[] = {dtype, kind, lanes};
    ty_cuda_grid grid = {{ty_ceil_div(lines * a.chunks * lanes, threads)}, threads};
    if (a.chunks > 1) {
        TY_TRY(ty_scratch(execution, (size_t)(lines * a.chunks) * sizeof(double), &a.totals));
        ty_scan_arguments totals = a;
        totals.y = NULL;
        TY_TRY(ty_cuda_launch(execution, &source, defines, &grid, &totals));
        totals = (ty_scan_arguments){a.totals, a.totals, NULL, a.outer, a.chunks, a.inner};
        TY_TRY(scan(execution, totals, dtype == TY_INT64 ? TY_INT64 : TY_FLOAT64, kind));
    }
    return ty_cuda_launch(execution, &source, defines, &grid, &a);
}

ty_status ty_cuda_scan(const ty_task *task, ty_execution *execution)
{
    const ty_operand *x = &task->operand[0], *y = &task->operand[1];
    ty_scan_arguments a = {ty_operand_data(x), ty_operand_data(y), NULL, x->size[0], x->size[1], x->size[2]};
    return scan(execution, a, x->dtype, task->as.scan.kind);
}

/* ---- Sorting ---- */

#define LONGEST_RUN 2048
#define MOST_SELECTED 32

typedef struct {
    ty_execution *execution;
    ty_sort_arguments a;
    int64_t dtype;
    void *buffer[2];
    int turn;
} sorter;

/* Where a step that is not the last leaves `count` items for each row. No later step leaves more. */
static ty_status choose_target(sorter *s, bool last, int64_t count)
{
    void **buffer = &s->buffer[s->turn++ % 2];
    if (!last && !*buffer)
        TY_TRY(ty_scratch(s->execution, (size_t)(s->a.rows * count) * 2 * ty_dtype_size((ty_dtype)s->dtype),
                          buffer));
    s->a.from = s->a.to;
    s->a.to = last ? NULL : *buffer;
    return TY_OK;
}

/* Sorts runs of the items. If few are wanted, only the first of each run go on. */
static ty_status sort_runs(sorter *s)
{
    static const ty_cuda_source source = {"sort.cu", "sort_runs", "DTYPE"};
    ty_sort_arguments *a = &s->a;
    for (a->run = 1; a->run < TY_MIN(a->count, LONGEST_RUN);)
        a->run *= 2;
    int64_t runs = ty_ceil_div(a->count, a->run);
    a->take = runs > 1 && a->kept <= LONGEST_RUN / 4 ? a->kept : a->run;
    int64_t left = a->take == a->run ? a->count : runs * a->take;
    int threads = a->run > 256 ? LONGEST_RUN / 2 : 128;
    ty_cuda_grid grid = {{ty_ceil_div(a->rows * runs * a->run, (int64_t)2 * threads)}, threads};
    TY_TRY(choose_target(s, runs == 1, left));
    TY_TRY(ty_cuda_launch(s->execution, &source, &s->dtype, &grid, a));
    a->count = left;
    return TY_OK;
}

/* A warp admits its items one by one, so where the GPU is far from full it beats sorting only for a few. */
static bool is_worth_selecting(const ty_sort_arguments *a)
{
    int64_t most = a->rows * a->length >= 1 << 19 ? MOST_SELECTED : MOST_SELECTED / 4;
    return a->kept <= most && a->length >= 16 * a->kept && a->length > 64;
}

/* Keeps the first few of each run. Runs are as long as they can be while they give every warp one. */
static ty_status select_from_runs(sorter *s)
{
    static const ty_cuda_source source = {"sort.cu", "select_from_runs", "DTYPE"};
    const int threads = 128;
    ty_sort_arguments *a = &s->a;
    int64_t warps = (int64_t)32 * ty_gpu_of(s->execution->device)->multiprocessors;
    for (a->run = 1024; a->run < a->count && a->rows * a->count >= a->run * warps;)
        a->run *= 2;
    int64_t runs = ty_ceil_div(a->count, a->run);
    a->take = a->kept;
    ty_cuda_grid grid = {{ty_ceil_div(a->rows * runs * 32, threads)}, threads};
    TY_TRY(choose_target(s, runs == 1, runs * a->take));
    TY_TRY(ty_cuda_launch(s->execution, &source, &s->dtype, &grid, a));
    a->count = runs * a->take;
    return TY_OK;
}

ty_status ty_cuda_sort(const ty_task *task, ty_execution *execution)
{
    static const ty_cuda_source merge = {"sort.cu", "merge_runs", "DTYPE"};
    const ty_operand *x = &task->operand[0], *values = &task->operand[1];
    sorter s = {execution,
                {.x = ty_operand_data(x),
                 .values = ty_operand_data(values),
                 .positions = ty_operand_data(&task->operand[2]),
                 .rows = x->size[0],
                 .length = x->size[1],
                 .kept = values->size[1],
                 .count = x->size[1],
                 .descending = task->as.sort.descending,
                 .origin = task->as.sort.origin},
                x->dtype};
    if (s.a.length >= UINT32_MAX)
        return ty_fail(TY_ERR_UNSUPPORTED, "the GPU sorts fewer than 2^32 elements at a time, not %lld",
                       (long long)s.a.length);
    bool selects = is_worth_selecting(&s.a);
    do
        TY_TRY(selects ? select_from_runs(&s) : sort_runs(&s));
    while (s.a.to && s.a.take < s.a.run);
    for (; s.a.to; s.a.run *= 2) {
        TY_TRY(choose_target(&s, 2 * s.a.run >= s.a.count, s.a.count));
        ty_cuda_grid grid = {{s.a.rows * ty_ceil_div(s.a.count, TY_MERGED_TILE)}, 256};
        TY_TRY(ty_cuda_launch(execution, &merge, &s.dtype, &grid, &s.a));
    }
    return TY_OK;
}
