#include "cuda/ordering.h"

#include "cuda/kernels/ordering.h"
#include "cuda/launch.h"

/* ---- Scans. Lines too few to fill the GPU are cut into chunks, whose totals are found first. ---- */

static ty_status scan(ty_execution *execution, ty_scan_arguments a, ty_dtype dtype, ty_scan_kind kind)
{
    static const ty_cuda_source source = {"scan.cu", "scan_chunks", "DTYPE KIND LANES"};
    const int threads = 128;
    int64_t lanes = a.inner == 1 && a.length > 16 ? 32 : 1, lines = a.outer * a.inner;
    int64_t filling = (int64_t)1024 * ty_gpu_of(execution->device)->multiprocessors / (lines * lanes);
    int64_t shortest =
        (kind == TY_SCAN_LOGSUMEXP ? 16 : 32) * lanes; /* its steps wait longer for each other */
    a.chunk = filling < 4 || a.length <= 2 * shortest ? a.length
                                                      : ty_ceil_div(a.length, filling * shortest) * shortest;
    a.chunks = ty_ceil_div(a.length, a.chunk);
    const int64_t defines[] = {dtype, kind, lanes};
    ty_cuda_grid grid = {{ty_ceil_div(lines * a.chunks * lanes, threads)}, threads};
    if (a.chunks > 1) {
        TY_TRY(ty_scratch(execution, (size_t)(lines * a.chunks) * sizeof(double), &a.totals));
        ty_scan_arguments totals = a;
        totals.y = NULL;
        TY_TRY(ty_cuda_launch(execution, &source, defines, &grid, &totals));
        totals = (ty_scan_arguments){a.totals, a.totals, NULL, a.outer, a.chunks, a.inner};
        if (lanes == 1)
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

bool ty_cuda_scan_supports(const ty_task *task)
{
    return task->output_count == 1;
}

/* ---- Tallies ---- */

bool ty_cuda_tally_supports(const ty_task *task)
{
    return (size_t)task->operand[1].size[1] * sizeof(uint32_t) <= 48 << 10 &&
           task->operand[0].size[0] / task->operand[1].size[0] < INT32_MAX;
}

ty_status ty_cuda_tally(const ty_task *task, ty_execution *execution)
{
    static const ty_cuda_source source = {"tally.cu", "tally"};
    const ty_operand *bins = &task->operand[0], *tallies = &task->operand[1];
    ty_tally_arguments a = {ty_operand_data(bins), ty_operand_data(tallies), bins->size[0],
                            (uint32_t)tallies->size[1]};
    return ty_cuda_launch(execution, &source, NULL,
                          &(ty_cuda_grid){{tallies->size[0]}, 512, a.count * sizeof(uint32_t)}, &a);
}

/* ---- Masks ---- */

ty_status ty_cuda_nonzero(const ty_task *task, ty_execution *execution)
{
    static const ty_cuda_source count = {"nonzero.cu", "count_true", "RANK NARROW"};
    static const ty_cuda_source list = {"nonzero.cu", "list_true", "RANK NARROW"};
    const int warps = 8;
    const ty_operand *mask = &task->operand[0], *positions = &task->operand[1];
    ty_nonzero_arguments a = {ty_operand_data(mask), ty_operand_data(positions),
                              .length = ty_product(mask->size, mask->rank), .rows = positions->size[0],
                              .origin = task->as.nonzero.origin};
    for (int d = 0; d < mask->rank; d++)
        a.size[d] = mask->size[d];
    a.run = 512 * ty_ceil_div(a.length, (int64_t)512 * 32 * ty_gpu_of(execution->device)->multiprocessors);
    ty_cuda_grid grid = {{ty_ceil_div(a.length, warps * a.run)}, 32 * warps};
    void *counts;
    TY_TRY(ty_scratch(execution, (size_t)(warps * grid.blocks[0]) * sizeof *a.counts, &counts));
    a.counts = counts;
    TY_TRY(ty_cuda_launch(execution, &count, (const int64_t[]){1, true}, &grid, &a));
    return ty_cuda_launch(execution, &list, (const int64_t[]){mask->rank, a.length <= UINT32_MAX}, &grid, &a);
}

/* ---- Sorting ---- */

#define LONGEST_IN_BLOCK 2048
#define MOST_SELECTED 1024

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

static int64_t power_of_two_from(int64_t least)
{
    int64_t power = 1;
    while (power < least)
        power *= 2;
    return power;
}

static ty_status sort_in_blocks(sorter *s)
{
    static const ty_cuda_source source = {"sort.cu", "sort_rows", "DTYPE"};
    s->a.run = power_of_two_from(s->a.count);
    int threads = (int)TY_MAX(s->a.run / 2, 128);
    ty_cuda_grid grid = {{ty_ceil_div(s->a.rows * s->a.run, (int64_t)2 * threads)}, threads};
    return ty_cuda_launch(s->execution, &source, &s->dtype, &grid, &s->a);
}

/* Keeps the first few of each run, until one run is left. Runs are as long as they can be and still fill the
 * GPU. */
static ty_status select_from_runs(sorter *s)
{
    static const ty_cuda_source source = {"sort.cu", "select_from_runs", "DTYPE"};
    ty_sort_arguments *a = &s->a;
    int64_t threads = power_of_two_from(TY_MAX(a->kept, a->count > LONGEST_IN_BLOCK ? 128 : 32));
    int64_t blocks = 1024 / threads * ty_gpu_of(s->execution->device)->multiprocessors;
    do {
        a->runs =
            a->count <= 64 * threads ? 1 : TY_MAX(TY_MIN(blocks / a->rows, a->count / (16 * threads)), 1);
        a->run = ty_ceil_div(a->count, a->runs);
        TY_TRY(choose_target(s, a->runs == 1, a->runs * a->kept));
        TY_TRY(ty_cuda_launch(s->execution, &source, &s->dtype,
                              &(ty_cuda_grid){{a->rows * a->runs}, (int)threads}, a));
        a->count = a->runs * a->kept;
    } while (a->to);
    return TY_OK;
}

/* Every block reads the counts of its whole row, so a row has few blocks unless they have much else to do. */
static ty_status sort_by_digits(sorter *s)
{
    static const ty_cuda_source source = {"sort.cu", "sort_by_digits", "DTYPE"};
    const ty_gpu *gpu = ty_gpu_of(s->execution->device);
    ty_sort_arguments *a = &s->a;
    size_t item_bytes = 2 * ty_dtype_size((ty_dtype)s->dtype);
    int64_t tile = TY_SORTED_TILE_BYTES / (int64_t)item_bytes, tiles = ty_ceil_div(a->count, tile);
    int64_t multiprocessors = gpu->multiprocessors;
    bool doubles_up =
        (a->rows > 1 || tiles >= 4 * multiprocessors) && gpu->shared_bytes >= 3 * TY_SORTED_TILE_BYTES;
    a->run = ty_ceil_div(tiles, TY_MAX((multiprocessors << doubles_up) / a->rows, 1)) * tile;
    a->runs = ty_ceil_div(a->count, a->run);
    size_t blocks = (size_t)(a->rows * a->runs), items = (size_t)(a->rows * a->count);
    TY_TRY(ty_scratch(s->execution, blocks * 256 * sizeof *a->counts, (void **)&a->counts));
    TY_TRY(ty_scratch(s->execution, blocks * sizeof *a->varying, (void **)&a->varying));
    TY_TRY(ty_scratch(s->execution, items * item_bytes, &a->to));
    TY_TRY(ty_scratch(s->execution, items * item_bytes, &a->spare));
    TY_TRY(ty_cuda_counters(s->execution, &a->counters));
    ty_cuda_grid grid = {{a->rows * a->runs}, 512, .cooperative = a->runs > 1};
    return ty_cuda_launch(s->execution, &source, &s->dtype, &grid, a);
}

ty_status ty_cuda_sort(const ty_task *task, ty_execution *execution)
{
    const ty_operand *x = &task->operand[0], *values = &task->operand[1];
    ty_dtype original = task->as.sort.original;
    sorter s = {execution,
                {.x = ty_operand_data(x),
                 .values = ty_operand_data(values),
                 .positions = ty_operand_data(&task->operand[2]),
                 .rows = x->size[0],
                 .length = x->size[1],
                 .skipped = task->as.sort.skipped,
                 .kept = task->as.sort.skipped + values->size[1],
                 .count = x->size[1],
                 .descending = task->as.sort.descending,
                 .origin = task->as.sort.origin},
                x->dtype == TY_INT64 && original != TY_INT64 ? TY_INT32 : x->dtype};
    if (ty_is_half(original)) /* the bytes below its digits only repeat the sign */
        s.a.shift = (24 - ty_traits_of(original)->digits) / 8 * 8;
    if (s.a.length >= UINT32_MAX)
        return ty_fail(TY_ERR_UNSUPPORTED, "the GPU sorts fewer than 2^32 elements at a time, not %lld",
                       (long long)s.a.length);
    bool is_short = s.a.length <= LONGEST_IN_BLOCK;
    if (s.a.kept <= MOST_SELECTED && (!is_short || s.a.length > TY_MAX(4 * s.a.kept, 128)))
        return select_from_runs(&s);
    return is_short ? sort_in_blocks(&s) : sort_by_digits(&s);
}
