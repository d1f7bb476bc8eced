#include "cpu/fft.h"

#include "base/plugins.h"
#include "cpu/isa.h"
#include "cpu/library.h"
#include "cpu/parallel.h"
#include "cpu/pocketfft.h"

#include <limits.h>
#include <math.h>
#include <pthread.h>

#define MISSING \
    "cannot be loaded (%s); build Tycho with g++ and pocketfft_hdronly.h (Debian: gemmi-dev, or from 13 on " \
    "libpocketfft-dev)"

enum { MOST_LANES = 16 }; /* pocketfft transforms neighbouring lines in the lanes of one vector */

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

/* The transforms along one dimension: blocks of lines, each block cut into groups for threads to take. */
typedef struct {
    ty_fft_lines block;
    int64_t block_bytes, group_size, groups_in_block;
    atomic_bool failed;
} pass;

static void run_groups(void *context, int64_t first, int64_t end, int worker)
{
    (void)worker;
    pass *p = context;
    for (int64_t group = first, count; group < end; group += count) {
        int64_t line = group % p->groups_in_block * p->group_size;
        int64_t start = group / p->groups_in_block * p->block_bytes;
        ty_fft_lines lines = p->block;
        count = TY_MIN(end - group, p->groups_in_block - group % p->groups_in_block);
        lines.count = (size_t)TY_MIN(count * p->group_size, (int64_t)lines.count - line);
        lines.from += start + line * lines.from_steps[0];
        lines.to += start + line * lines.to_steps[0];
        if (!transform_lines(&lines))
            p->failed = true;
    }
}

static ty_status run_pass(ty_fft_lines block, int64_t blocks, int64_t block_bytes)
{
    int64_t lines = blocks * (int64_t)block.count;
    double nanoseconds = 0.3 * (double)block.length * log2((double)block.length + 1);
    pass p = {block, block_bytes,
              TY_MIN(MOST_LANES, ty_divide_up(lines, ty_workers_for(lines, nanoseconds)))};
    p.groups_in_block = ty_divide_up((int64_t)block.count, p.group_size);
    ty_parallel_for(blocks * p.groups_in_block, nanoseconds * (double)p.group_size, run_groups, &p);
    return p.failed ? ty_fail(TY_ERR_MEMORY, "out of memory for a transform of length %zu", block.length)
                    : TY_OK;
}

/* Every dimension but the last, in place. */
static ty_status transform_columns(const ty_task *task, const ty_operand *z, ty_fft_lines how)
{
    const ty_fft_parameters *fft = &task->as.fft;
    int64_t element = 2 * (int64_t)ty_dtype_size(z->dtype), blocks = z->size[0], size = z->size[1] / 2;
    how.is_real = false;
    how.from = how.to = ty_operand_data(z);
    for (int d = 0; d < fft->rank - 1; d++) {
        how.length = (size_t)fft->length[d];
        how.count = (size_t)(size / fft->length[d]);
        how.from_steps[0] = how.to_steps[0] = element;
        how.from_steps[1] = how.to_steps[1] = element * (int64_t)how.count;
        TY_TRY(run_pass(how, blocks, size * element));
        blocks *= fft->length[d];
        size /= fft->length[d];
    }
    return TY_OK;
}

ty_status ty_cpu_fft(const ty_task *task, ty_execution *execution)
{
    (void)execution;
    if (!is_open())
        return ty_fail(TY_ERR_LIBRARY, "the plug-in for Fourier transforms " MISSING, plugin.problem);
    const ty_fft_parameters *fft = &task->as.fft;
    const ty_operand *x = &task->operand[0], *y = &task->operand[1];
    bool of_reals = fft->kind == TY_FFT_OF_REALS, to_reals = fft->kind == TY_FFT_TO_REALS;
    int64_t real = (int64_t)ty_dtype_size(x->dtype), lines = ty_product(fft->length, fft->rank - 1);
    ty_fft_lines rows = {.is_double = x->dtype == TY_FLOAT64,
                         .is_inverse = fft->kind == TY_FFT_INVERSE || to_reals,
                         .is_real = of_reals || to_reals,
                         .count = (size_t)(x->size[0] * lines),
                         .length = (size_t)fft->length[fft->rank - 1],
                         .from = ty_operand_data(x),
                         .to = ty_operand_data(y),
                         .from_steps = {x->size[1] / lines * real, of_reals ? real : 2 * real},
                         .to_steps = {y->size[1] / lines * real, to_reals ? real : 2 * real}};
    if (to_reals)
        TY_TRY(transform_columns(task, x, rows));
    TY_TRY(run_pass(rows, 1, 0));
    return to_reals ? TY_OK : transform_columns(task, y, rows);
}
