#include "cpu/fft.h"

#include "base/plugins.h"
#include "cpu/isa.h"
#include "cpu/library.h"
#include "cpu/parallel.h"
#include "cpu/pocketfft.h"
#include "cpu/tile_kernels.h"

#include <limits.h>
#include <math.h>
#include <pthread.h>
#include <string.h>

#define MISSING \
    "cannot be loaded (%s); build Tycho with g++ and pocketfft_hdronly.h (Debian: gemmi-dev, or from 13 on " \
    "libpocketfft-dev)"

static ty_cpu_library plugin;
static ty_transform_lines *transform_lines;

static void open_plugin(void)
{
    char path[PATH_MAX];
    ty_path_beside_core(ty_cpu_isa() < TY_ISA_AVX2 ? "libtycho_fft.so" : "libtycho_fft_avx2.so", path,
                        sizeof path);
    if (ty_open_cpu_library(&plugin, (const char *[]){path, NULL}))
        ty_find_cpu_function(&plugin, "ty_pocketfft", (void *)&transform_lines);
}

static bool is_open(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, open_plugin);
    return transform_lines != NULL;
}

void ty_cpu_fft_report(ty_text *report)
{
    if (is_open())
        ty_append(report, "pocketfft\tavailable\n");
    else
        ty_append(report, "!pocketfft\t" MISSING "\n", plugin.problem);
}

/* Real numbers, counted from line to line and then from one number to the next, whether real or complex. */
typedef struct {
    char *data;
    int64_t line_step, step;
} lines;

/* The transforms along one dimension: blocks of lines, each block cut into groups for threads to take. */
typedef struct {
    ty_line_transform kind;
    lines from, to; /* may be the same, for complex numbers */
    int64_t count, blocks, block_step;
    int64_t size, lanes, groups_in_block;
    char *buffers; /* for each worker */
    size_t buffer_bytes;
    atomic_bool failed;
} pass;

/* Copies `length` numbers of `count` lines into the lanes of `buffer`, or back. */
static void exchange(const pass *p, char *buffer, int64_t lanes, lines x, int64_t count, int64_t length,
                     int parts, bool back)
{
    enum { PIECE = 1 << 20 }; /* a move counts in int */
    int64_t moves = x.step == parts ? 1 : parts, rows = length * parts / moves;
    for (int64_t part = 0; part < moves; part++)
        for (int64_t row = 0; row < rows; row += PIECE) {
            int64_t step = moves == 1 && parts == 2 ? 1 : x.step;
            ty_grid outside = {x.data + (part + row * step) * p->size, step, x.line_step};
            ty_grid inside = {buffer + (part + row * moves) * lanes * p->size, moves * lanes, 1};
            ty_tile.move(back ? &outside : &inside, back ? &inside : &outside, (int)TY_MIN(PIECE, rows - row),
                         (int)count, (size_t)p->size);
        }
}

/* Without its first imaginary part, the spectrum of reals begins one place later in the buffer. */
static bool transform_group(const pass *p, char *buffer, lines from, lines to, int64_t count)
{
    int64_t length = (int64_t)p->kind.length, half = length / 2 + 1, lanes = count > 1 ? p->lanes : 1;
    size_t place = (size_t)(lanes * p->size);
    bool of_reals = p->kind.is_real && !p->kind.is_inverse, to_reals = p->kind.is_real && p->kind.is_inverse;
    char *packed = buffer + (p->kind.is_real ? place : 0);
    if (count < lanes)
        memset(buffer, 0, p->buffer_bytes);
    exchange(p, of_reals ? packed : buffer, lanes, from, count, to_reals ? half : length, of_reals ? 1 : 2,
             false);
    if (to_reals)
        memcpy(packed, buffer, place);
    if (!transform_lines(&p->kind, packed, lanes > 1))
        return false;
    if (of_reals) {
        memcpy(buffer, packed, place);
        memset(packed, 0, place);
        memset(packed + (size_t)length * place, 0, place);
    }
    exchange(p, to_reals ? packed : buffer, lanes, to, count, of_reals ? half : length, to_reals ? 1 : 2,
             true);
    return true;
}

static void run_groups(void *context, int64_t first, int64_t end, int worker)
{
    pass *p = context;
    for (int64_t group = first; group < end; group++) {
        int64_t line = group % p->groups_in_block * p->lanes,
                start = group / p->groups_in_block * p->block_step;
        lines from = p->from, to = p->to;
        from.data += (start + line * from.line_step) * p->size;
        to.data += (start + line * to.line_step) * p->size;
        if (!transform_group(p, p->buffers + (size_t)worker * p->buffer_bytes, from, to,
                             TY_MIN(p->lanes, p->count - line)))
            p->failed = true;
    }
}

static ty_status run_pass(pass *p, ty_execution *execution)
{
    double length = (double)p->kind.length, nanoseconds = length * log2(length + 1);
    p->size = p->kind.is_double ? 8 : 4;
    p->lanes = (ty_cpu_isa() < TY_ISA_AVX2 ? 16 : 32) / p->size;
    if (2 * p->count < p->lanes)
        p->lanes = 1;
    p->groups_in_block = ty_divide_up(p->count, p->lanes);
    int64_t groups = p->blocks * p->groups_in_block,
            places = (int64_t)p->kind.length * (p->kind.is_real ? 1 : 2) + 2;
    p->buffer_bytes = (size_t)ty_round_up(places * p->lanes * p->size, 64);
    TY_TRY(ty_scratch(execution, (size_t)ty_workers_for(groups, nanoseconds) * p->buffer_bytes,
                      (void **)&p->buffers));
    ty_parallel_for(groups, nanoseconds, run_groups, p);
    return p->failed ? ty_fail(TY_ERR_MEMORY, "out of memory for a transform of length %zu", p->kind.length)
                     : TY_OK;
}

/* Every dimension but the last, in place. */
static ty_status transform_columns(const ty_task *task, const ty_operand *z, ty_line_transform kind,
                                   ty_execution *execution)
{
    const ty_fft_parameters *fft = &task->as.fft;
    int64_t blocks = z->size[0], size = z->size[1] / 2;
    kind.is_real = false;
    for (int d = 0; d < fft->rank - 1; d++) {
        int64_t count = size / fft->length[d];
        lines columns = {ty_operand_data(z), 2, 2 * count};
        kind.length = (size_t)fft->length[d];
        TY_TRY(run_pass(&(pass){kind, columns, columns, count, blocks, 2 * size}, execution));
        blocks *= fft->length[d];
        size = count;
    }
    return TY_OK;
}

ty_status ty_cpu_fft(const ty_task *task, ty_execution *execution)
{
    if (!is_open())
        return ty_fail(TY_ERR_LIBRARY, "the plug-in for Fourier transforms " MISSING, plugin.problem);
    const ty_fft_parameters *fft = &task->as.fft;
    const ty_operand *x = &task->operand[0], *y = &task->operand[1];
    bool of_reals = fft->kind == TY_FFT_OF_REALS, to_reals = fft->kind == TY_FFT_TO_REALS;
    int64_t count = ty_product(fft->length, fft->rank - 1);
    ty_line_transform kind = {x->dtype == TY_FLOAT64, fft->kind == TY_FFT_INVERSE || to_reals,
                              of_reals || to_reals, (size_t)fft->length[fft->rank - 1]};
    pass rows = {kind,
                 {ty_operand_data(x), x->size[1] / count, of_reals ? 1 : 2},
                 {ty_operand_data(y), y->size[1] / count, to_reals ? 1 : 2},
                 x->size[0] * count,
                 1};
    if (to_reals)
        TY_TRY(transform_columns(task, x, kind, execution));
    TY_TRY(run_pass(&rows, execution));
    return to_reals ? TY_OK : transform_columns(task, y, kind, execution);
}
