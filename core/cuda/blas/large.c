#include "cuda/blas/large.h"

#include "cuda/blas/grouped.h"
#include "cuda/blas/programs.h"
#include "cuda/boxes.h"
#include "cuda/operands.h"
#include "cuda/partials.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "cuda/kernels/large_matmul.h"

enum { TILE = TY_LARGE_TILE, LINE = TY_LARGE_LINE, SLICE = 16, THREADS = 512 };
enum { SHORTEST_SUM = 8, WIDEST = 4 * LINE, MOST_SUMS = 3 };
/* Costs are in terms of a result's sum. These are for a byte that a loop of its own would move, for an
 * instruction in the epilogue and in such a loop, for passing a result to the finishers, and for their start
 * on a tile of one box. */
enum {
    TERMS_A_BYTE = 108,
    TERMS_AN_INSTRUCTION = 16,
    TERMS_IN_A_LOOP = 4,
    TERMS_TO_PASS = 48,
    TERMS_TO_START = 256
};
#define TERMS_A_LAUNCH 1e9 /* for all results together */
#define IDLE_COST \
    0.6 /* other streams may use idle multiprocessors, and the rest get their share of the power */
#define OVERLAP_COST 0.2      /* of products that hide behind a longer epilogue */
#define LIBRARY_SLOWDOWN 1.05 /* its last tiles leave some multiprocessors idle too */
/* The finishers' few warps run a longer program more slowly than a loop would. */
enum { MOST_INSTRUCTIONS = 48 };

/* ---- Factors ---- */

static bool has_aligned_lines(const ty_operand *x)
{
    int dense = ty_dense_dim(x);
    int64_t between = x->size[0] == 1 ? 0 : x->stride[0] > 0 ? x->stride[0] : 1;
    return ty_cuda_lanes(x, x->size[dense] | x->stride[3 - dense] | between, 8) == 8;
}

static ty_status map_factor(ty_box_map *map, const ty_operand *x)
{
    ty_operand lines = *x;
    if (ty_dense_dim(x) == 1)
        lines.size[1] = x->size[2], lines.size[2] = x->size[1], lines.stride[1] = x->stride[2];
    if (x->size[0] == 1)
        lines.stride[0] = lines.stride[1];
    return ty_cuda_map_boxes(map, &lines, LINE);
}

/* The kernel takes the further terms first. */
static const ty_operand *factors_of(const ty_task *task, int term)
{
    ty_operands further = ty_matmul_operands(task, TY_FURTHER_TERMS);
    return 2 * term < further.count ? &further.at[2 * term] : &task->operand[TY_MATMUL_A];
}

static float scale_of(const ty_task *task, int term)
{
    return term < task->as.matmul.further_terms ? task->as.matmul.term_scale[term] : 1;
}

static bool has_usable_factors(const ty_task *task)
{
    const ty_matmul_parameters *how = &task->as.matmul;
    const ty_operand *a = &task->operand[TY_MATMUL_A], *b = &task->operand[TY_MATMUL_B];
    /* A box can start at any line, but not anywhere along it. */
    bool is_usable = how->groups == TY_GROUPS_OF_SUMS   ? ty_dense_dim(a) == 1 && ty_dense_dim(b) == 2
                     : how->groups == TY_GROUPS_OF_ROWS ? ty_dense_dim(a) == 2
                                                        : true;
    for (int term = 0; term <= how->further_terms; term++) {
        const ty_operand *x = factors_of(task, term);
        is_usable &= has_aligned_lines(x) && has_aligned_lines(x + 1) && ty_dense_dim(x) == ty_dense_dim(a) &&
                     x->size[2] >= SHORTEST_SUM;
    }
    const ty_operand *second = ty_matmul_factor(task, how->further_factors);
    return is_usable && how->further_factors <= !how->further_terms && has_aligned_lines(second) &&
           ty_dense_dim(second) == ty_dense_dim(b);
}

/* ---- The epilogue ---- */

typedef struct {
    const ty_operand *summed;       /* the first of the sums, or the moments */
    int sums, instructions, places; /* the last are operands with rows */
    /* For each result: what a loop of its own would move, and what a finisher holds for a row and for the
     * tile. */
    int saved_bytes, row_bytes, tile_bytes;
    bool is_possible, passes_floats, has_several_totals;
} ending;

static void add_operand(ending *e, const ty_operand *x, bool is_output, bool saves)
{
    if (x->kind != TY_MEMORY)
        return;
    int64_t down = x->rank > 1 ? x->stride[x->rank - 2] : 0;
    int size = (int)ty_dtype_size(x->dtype);
    e->is_possible &= llabs(down) * size <= INT32_MAX;
    e->places += down != 0;
    if (!x->stride[x->rank - 1])
        return;
    e->is_possible &= ty_cuda_lanes(x, down | x->size[x->rank - 1], 8) == 8;
    e->row_bytes += !is_output && down ? size : 0;
    e->tile_bytes += down ? 0 : size;
    e->saved_bytes += down && saves ? size : 0;
    e->instructions += 2;
}

/* Several sums are neighbouring outputs, and the rows of one matrix. */
static void add_sum(ending *e, const ty_operand *x)
{
    const ty_operand *first = e->summed = e->summed ? e->summed : x;
    e->is_possible &= ty_is_float(x->dtype) && x->dtype != TY_FLOAT64 && e->sums < MOST_SUMS &&
                      x == first + e->sums && x->storage == first->storage && x->dtype == first->dtype &&
                      x->offset == first->offset + e->sums * x->size[1] &&
                      ty_cuda_lanes(x, x->size[1], 8) == 8;
    e->tile_bytes += (int)sizeof(float);
    e->sums++;
}

/* Whether eager code would add something to the products before it rounds them, as a gate's biases. */
static bool adds_to_products(const ty_task *task)
{
    const ty_program *program = task->as.matmul.epilogue;
    bool adds = false;
    for (int i = 0; task->as.matmul.further_factors && i < program->count; i++) {
        const ty_instruction *at = &program->code[i];
        for (int k = 0; at->opcode == TY_ADD && k < 2; k++) {
            const ty_instruction *term = &program->code[k ? at->b : at->a];
            adds |= term->opcode == TY_LOAD && term->index < ty_product_count(task);
        }
    }
    return adds || ty_matmul_has(task, TY_MATMUL_ADDEND);
}

static ending plan_ending(const ty_task *task)
{
    const ty_program *program = task->as.matmul.epilogue;
    const ty_operand *out = ty_matmul_operand(task, TY_MATMUL_OUT), *bias = &task->operand[TY_MATMUL_BIAS];
    ty_operands inputs = ty_matmul_operands(task, TY_EPILOGUE_INPUTS),
                outputs = ty_matmul_operands(task, TY_EPILOGUE_OUTPUTS);
    bool has_moments = ty_matmul_has(task, TY_MATMUL_MOMENTS);
    ending e = {.instructions = program ? ty_instructions_for(program) : 0,
                .saved_bytes =
                    2 * ty_product_count(task) * (program || has_moments) + 4 * task->as.matmul.further_terms,
                .passes_floats = !ty_is_half(out->dtype) || adds_to_products(task)};
    e.is_possible = e.instructions <= MOST_INSTRUCTIONS && !(has_moments && program) &&
                    ty_cuda_lanes(bias, out->size[2], 8) == 8;
    for (int i = 0; program && i < outputs.count; i++)
        if (program->summed_outputs >> i & 1)
            add_sum(&e, &outputs.at[i]);
        else
            add_operand(&e, &outputs.at[i], true, true);
    add_operand(&e, out, true, has_moments);
    for (int i = 0; i < inputs.count; i++)
        if (!ty_holds_bits(task, &inputs.at[i]))
            add_operand(&e, &inputs.at[i], false, true);
    add_operand(&e, &task->operand[TY_MATMUL_ADDEND], false, false);
    e.summed = has_moments ? ty_matmul_operand(task, TY_MATMUL_MOMENTS) : e.summed;
    e.has_several_totals = has_moments || e.sums > 1;
    e.is_possible &= !(e.summed && task->as.matmul.groups);
    return e;
}

/* How many rows at once a finisher has registers for, up to two. It gets those that the tile's sums leave. */
static int rows_at_once(const ending *e, int width)
{
    enum { ALL = 224, FOR_ADDRESSES = 40, FOR_A_ROW = 8 };
    int spare = ALL - width / 2 - FOR_ADDRESSES - 2 * (e->tile_bytes + e->places);
    return TY_MIN(TY_MAX(spare, 0) / (FOR_A_ROW + 2 * e->row_bytes), 2);
}

/* ---- Tiles ---- */

static int64_t group_count(const ty_task *task)
{
    return task->as.matmul.groups ? ty_matmul_operands(task, TY_GROUP_ENDS).at->size[0] : 1;
}

/* These count clusters' tiles. Groups of rows are taken to end in tiles that are half full. */
static int64_t tiles_down(const ty_task *task)
{
    int64_t rows = task->operand[TY_MATMUL_A].size[1], groups = group_count(task);
    if (task->as.matmul.groups == TY_GROUPS_OF_ROWS)
        return TY_MAX(ty_ceil_div(rows, TILE) + groups / 2, TY_MIN(groups, rows));
    return groups * ty_ceil_div(rows, INT64_C(2) * TILE);
}

static int64_t columns_of_all(const ty_task *task)
{
    return task->operand[TY_MATMUL_B].size[2] * ty_product_count(task);
}

static int64_t tiles_across(const ty_task *task, int width)
{
    return ty_ceil_div(columns_of_all(task), width << (task->as.matmul.groups == TY_GROUPS_OF_ROWS));
}

static int64_t most_clusters(const ty_task *task, int width)
{
    return TY_MIN(tiles_down(task) * tiles_across(task, width), ty_gpu_of(task->device)->multiprocessors / 2);
}

/* A block that stays in its columns writes their totals once, not for each tile, but some clusters may be
 * left over. */
static bool keeps_columns(const ty_task *task, const ending *e, int width)
{
    int64_t clusters = most_clusters(task, width);
    return e->has_several_totals || (e->sums && clusters % tiles_across(task, width) <= clusters / 32);
}

static int64_t cluster_count(const ty_task *task, const ending *e, int width)
{
    int64_t clusters = most_clusters(task, width);
    return clusters - (keeps_columns(task, e, width) ? clusters % tiles_across(task, width) : 0);
}

/* The last tile's epilogue has no products to hide behind. */
static double cost_of(const ty_task *task, const ending *e, int width)
{
    static const double slowdown[] = {1.8, 1.15, 1.03, 1}; /* a narrow tile reads more for its products */
    int64_t clusters = cluster_count(task, e, width), boxes = width / LINE;
    /* Beside the widest tile and several sums, too few of a residual block's rows can be on their way. */
    bool waits_for_memory = e->sums > 1 && e->saved_bytes > 4;
    if (!clusters || !rows_at_once(e, width) || boxes % ty_product_count(task) || (e->summed && boxes == 3) ||
        ((e->passes_floats || waits_for_memory) && boxes > 2))
        return INFINITY;
    double length = (double)ty_matmul_length(task),
           finishing = TERMS_AN_INSTRUCTION * e->instructions / (double)ty_product_count(task);
    length /= task->as.matmul.groups == TY_GROUPS_OF_SUMS ? (double)group_count(task) : 1;
    double rounds = (double)(tiles_down(task) * tiles_across(task, width)) / (double)clusters;
    rounds += IDLE_COST * (ceil(rounds) - rounds);
    length = length * slowdown[boxes - 1] + TERMS_TO_PASS;
    finishing += TERMS_TO_START / (double)boxes;
    return (rounds * fmax(length, finishing + OVERLAP_COST * length) + 0.7 * fmin(length, finishing)) * TILE *
           width * ty_gpu_of(task->device)->multiprocessors /
           (double)(ty_matmul_rows(task) * columns_of_all(task));
}

static int choose_width(const ty_task *task, const ending *e)
{
    int best = WIDEST;
    for (int width = WIDEST - LINE; width > 0; width -= LINE)
        best = cost_of(task, e, width) < cost_of(task, e, best) ? width : best;
    return best;
}

bool ty_large_matmul_suits(const ty_task *task)
{
    const ty_operand *a = &task->operand[TY_MATMUL_A];
    const ty_gpu *gpu = ty_gpu_of(task->device);
    int64_t m = ty_matmul_rows(task), k = ty_matmul_length(task), n = columns_of_all(task);
    /* It takes long to compile, and would serve only the larger of varying sizes, whose results stay in
     * cache. */
    int fewest_quarter_rounds = task->as.matmul.sizes_vary ? 8 : 3;
    bool is_large = m >= TILE && n >= LINE &&
                    m * n >= (int64_t)gpu->multiprocessors * TILE * TILE * fewest_quarter_rounds / 4;
    bool has_rival = !task->as.matmul.groups; /* cuBLASLt */
    if (ty_is_plain_matmul(task) || a->kind == TY_ABSENT || ty_matmul_has(task, TY_MATMUL_A_SUMS) ||
        !ty_is_half(a->dtype) || a->size[0] != 1 || TY_MAX(m, TY_MAX(n, k)) >= INT32_MAX / 2 ||
        tiles_down(task) * tiles_across(task, LINE) >= INT32_MAX / 2 || (has_rival && !is_large) ||
        (ty_matmul_has(task, TY_MATMUL_MOMENTS) && k < LINE) || !has_usable_factors(task))
        return false;
    ending e = plan_ending(task);
    double unfused = (double)k * LIBRARY_SLOWDOWN + TERMS_TO_PASS +
                     TERMS_A_BYTE * e.saved_bytes / (double)ty_product_count(task);
    unfused += TERMS_A_LAUNCH / (double)(m * n) + TERMS_IN_A_LOOP * e.instructions;
    return e.is_possible && cost_of(task, &e, choose_width(task, &e)) < (has_rival ? unfused : INFINITY) &&
           ty_cuda_has_wgmma(task->device);
}

/* ---- Running ---- */

/* The bits of the kernel's defines. */
typedef struct {
    int by_rows, rescaled, slices;
} term_flags;

static term_flags describe_terms(const ty_task *task, ty_large_matmul_arguments *arguments)
{
    const ty_matmul_parameters *how = &task->as.matmul;
    term_flags flags = {0};
    for (int term = 0; term <= how->further_terms; term++) {
        const ty_operand *x = factors_of(task, term);
        arguments->length[term] = (int)x->size[2];
        arguments->rescale[term] =
            term < how->further_terms ? scale_of(task, term) / scale_of(task, term + 1) : (float)how->alpha;
        flags.by_rows |= (ty_dense_dim(&x[1]) == 1) << term;
        flags.rescaled |= (arguments->rescale[term] != 1) << term;
        flags.slices |= (int)TY_MAX(LINE - x->size[2], 0) / SLICE << 2 * term;
    }
    return flags;
}

static ty_status map_factors(const ty_task *task, ty_large_matmul_arguments *arguments)
{
    TY_TRY(ty_cuda_enter(task->device));
    for (int term = 0; term <= task->as.matmul.further_terms; term++) {
        TY_TRY(map_factor(&arguments->a[term], factors_of(task, term)));
        TY_TRY(map_factor(&arguments->b[term], factors_of(task, term) + 1));
    }
    return task->as.matmul.further_factors ? map_factor(&arguments->b[1], ty_matmul_factor(task, 1)) : TY_OK;
}

/* What is left for the epilogue: alpha and the bias come before the results are passed on. */
static ty_task without_linear_part(const ty_task *task, ty_operand *operand)
{
    ty_task rest = *task;
    rest.operand =
        memcpy(operand, task->operand, (size_t)(task->input_count + task->output_count) * sizeof *operand);
    rest.operand[TY_MATMUL_BIAS] = ty_operand_of(NULL);
    rest.as.matmul.alpha = 1;
    return rest;
}

ty_status ty_run_large_matmul(const ty_task *task, ty_execution *execution)
{
    static const ty_cuda_source source = {
        "large_matmul.cu", "large_matmul",
        "DTYPE PASSED_DTYPE GROUPS TERMS A_ROWS B_ROWS RESCALED SLICES WIDTH BIAS AT_ONCE "
        "SUMS FIRST_SUM MOMENTS KEEPS_COLUMNS"};
    const ty_operand *a = &task->operand[TY_MATMUL_A];
    ty_matmul_groups groups = task->as.matmul.groups;
    ending e = plan_ending(task);
    ty_large_matmul_arguments arguments = {.bias = ty_operand_data(&task->operand[TY_MATMUL_BIAS]),
                                           .rows = (int)a->size[1],
                                           .columns = (int)task->operand[TY_MATMUL_B].size[2]};
    if (groups)
        arguments.groups = ty_kernel_groups(task->device, ty_matmul_operands(task, TY_GROUP_ENDS).at,
                                            a->size[groups == TY_GROUPS_OF_SUMS ? 2 : 1]);
    term_flags flags = describe_terms(task, &arguments);
    bool has_moments = ty_matmul_has(task, TY_MATMUL_MOMENTS);
    int width = choose_width(task, &e), totals = has_moments ? 2 : e.sums;
    int64_t down = tiles_down(task), across = tiles_across(task, width),
            clusters = cluster_count(task, &e, width);
    int64_t partials = (keeps_columns(task, &e, width) ? clusters / across : down) * 2 * TY_LARGE_FINISHERS;
    if (totals)
        TY_TRY(ty_scratch(execution,
                          (size_t)(partials * totals * arguments.columns) *
                              (has_moments ? sizeof(double) : sizeof(float)),
                          &arguments.partials));
    /* Sums must be added in the same order each time. */
    if (!totals && down * across > clusters)
        TY_TRY(ty_cuda_counters(execution, &arguments.counters));
    if (!execution->warm_up)
        TY_TRY(map_factors(task, &arguments));
    ty_operand operand[TY_PROGRAM_OPERANDS + TY_MATMUL_OPERANDS];
    ty_task rest = without_linear_part(task, operand);
    const int64_t defines[] = {a->dtype,
                               e.passes_floats ? TY_FLOAT32 : a->dtype,
                               groups,
                               1 + task->as.matmul.further_terms,
                               ty_dense_dim(a) == 2,
                               flags.by_rows,
                               flags.rescaled,
                               flags.slices,
                               width,
                               ty_matmul_has(task, TY_MATMUL_BIAS),
                               rows_at_once(&e, width),
                               e.sums,
                               e.sums ? ty_operand_number(&rest, operand + (e.summed - task->operand)) : 0,
                               has_moments,
                               keeps_columns(task, &e, width)};
    ty_cuda_grid grid = {{clusters, 1, 2}, THREADS, TY_LARGE_SHARED_BYTES, .clustered = true};
    TY_TRY(ty_launch_matmul(&rest, execution, &source, defines, &grid, &arguments, arguments.operand));
    if (!totals)
        return TY_OK;
    ty_operand total = *e.summed;
    total.size[0] = totals;
    return ty_add_partials(&total, arguments.partials, partials, execution);
}
