/* Prints a loop's kernels: where each thread stands, the passes, and how their results are combined. */
#include "cuda/loop/generator.h"

#include <stdlib.h>

static void print_operand_starts(ty_printer *p)
{
    const ty_schedule *schedule = p->schedule;
    for (int i = 0; i < ty_operand_count(schedule->program); i++) {
        int kind = schedule->operand[i].kind;
        if (kind != TY_MEMORY && kind != TY_POSITION)
            continue;
        ty_text start = {0};
        ty_append(&start, "%s",
                  ty_argument_text(p, kind == TY_MEMORY ? TY_ARGUMENT_DATA : TY_ARGUMENT_FIRST, i, 0).text);
        ty_append_offset(p, &start, i, 0, schedule->group_rank);
        ty_print(p, "const auto p%d = %s;", i, start.length ? start.data : "0");
        free(start.data);
    }
}

/* ---- Columns summed over the tiles that a block takes ---- */

static void open_tiles(ty_printer *p)
{
    for (int i = 0; i < p->count; i++)
        if (p->code[i].opcode == TY_STORE_SUM)
            ty_print(p, "%s sum%d[UNROLL][WIDTH] = {};", ty_type_text(p->code[i].type), i);
    ty_print(p, "ROLLED for (index_t tile = blockIdx.x; tile * GROUPS < groups; tile += gridDim.x) {");
}

static void close_tiles(ty_printer *p)
{
    int reductions = 0;
    for (int i = 0; i < p->count; i++)
        reductions += ty_is_reduction(p->code[i].opcode);
    /* A reduction's shared memory must be read before the next tile writes it. Another's barrier sees to
     * that. */
    if (reductions == 1)
        ty_print(p, "if (LANES > 32) __syncthreads();");
    ty_print(p, "}");
    for (int i = 0; i < p->count; i++)
        if (p->code[i].opcode == TY_STORE_SUM)
            ty_print(
                p, "store_sums<LANES>(%s, slots, sum%d);",
                ty_argument_text(p, TY_ARGUMENT_DATA, p->schedule->program->input_count + p->code[i].index, 0)
                    .text,
                i);
}

/* ---- Where a thread stands ---- */

/* Threads past the last group stand in it, so that they can take part in the reductions. */
static void print_start(ty_printer *p)
{
    const ty_schedule *schedule = p->schedule;
    const ty_kernel_plan *plan = p->plan;
    int side_by_side = schedule->threads / schedule->lanes;
    bool spare_groups = schedule->group_rank && (!p->baked || plan->groups % side_by_side);
    const char *axis = schedule->group_rank ? "y" : "x";
    spare_groups |= !schedule->group_rank && side_by_side > 1;
    p->ragged = spare_groups || !p->baked || plan->slots % ((int64_t)schedule->lanes * schedule->unroll);
    ty_print(p, "constexpr int WIDTH = %d, UNROLL = %d, LANES = %d, GROUPS = %d;", schedule->width,
             schedule->unroll, schedule->lanes, side_by_side);
    ty_print(p, "constexpr bool COLUMNS = %d;", schedule->columns);
    ty_print(p, "constexpr int SIDE = COLUMNS ? WIDTH : 1;");
    ty_print(p, "const index_t groups = %s, slots = %s;",
             schedule->group_rank ? ty_argument_text(p, TY_ARGUMENT_GROUPS, 0, 0).text : "1",
             ty_argument_text(p, TY_ARGUMENT_SLOTS, 0, 0).text);
    if (schedule->split)
        ty_print(p, "const index_t split = blockIdx.%s, splits = gridDim.%s;", axis, axis);
    else
        ty_print(p, "const index_t split = 0, splits = 1;");
    ty_print(p, "const int lane = COLUMNS ? threadIdx.x / GROUPS : threadIdx.x %% LANES;");
    if (schedule->program->summed_outputs)
        open_tiles(p);
    else
        ty_print(p, "const index_t tile = %s;", schedule->group_rank ? "blockIdx.x" : "0");
    ty_print(p,
             "const index_t own = tile * GROUPS + (COLUMNS ? threadIdx.x %% GROUPS : threadIdx.x / LANES);");
    ty_print(p, "const bool live = %s;", spare_groups ? "own < groups" : "true");
    ty_print(p, "const index_t group = live ? own : groups - 1;");
    ty_print_coordinates(p, "group", 0, schedule->group_rank);
    print_operand_starts(p);
    ty_print_group_values(p, 0, true);
}

static bool is_reduction_of(const ty_printer *p, int value, int pass)
{
    return ty_is_reduction(p->code[value].opcode) && p->code[value].stage == pass + 1;
}

static void print_for_reductions(ty_printer *p, int pass, void (*print)(ty_printer *, int value, int number))
{
    for (int i = 0, number = 0; i < p->count; i++)
        if (is_reduction_of(p, i, pass))
            print(p, i, number++);
}

static void print_clearing(ty_printer *p, int value, int number)
{
    (void)number;
    ty_print(p, "clear<reduce_%s>(v%d);", ty_opcode_name(p->code[value].opcode), value);
}

static void print_accumulator(ty_printer *p, int value, int number)
{
    ty_print(p, "%s v%d[SIDE];", ty_type_text(p->code[value].type), value);
    print_clearing(p, value, number);
}

static void print_combining(ty_printer *p, int value, int number)
{
    (void)number;
    ty_print(p, "combine_lanes<reduce_%s, LANES, COLUMNS, %d>(v%d);", ty_opcode_name(p->code[value].opcode),
             value, value);
}

void ty_print_accumulators(ty_printer *p, int pass)
{
    print_for_reductions(p, pass, print_accumulator);
}

void ty_print_totals(ty_printer *p, int pass)
{
    print_for_reductions(p, pass, print_combining);
    ty_print_group_values(p, pass + 1, false);
}

static void print_reducing_pass(ty_printer *p, int pass, int passes)
{
    ty_print_accumulators(p, pass);
    if (!p->schedule->empty)
        ty_print_pass(p, pass, pass == passes - 1);
}

/* ---- Columns that a thread each finishes ----
 * When no sweep follows, only one thread needs a column's result. That takes one barrier for all reductions,
 * and what is computed from them is printed once, not for each element of a slot. */

#define MAX_TABLE_BYTES 32768

static bool can_deal_columns(const ty_printer *p, int pass)
{
    const ty_schedule *schedule = p->schedule;
    size_t bytes = 0, groups = schedule->threads / schedule->lanes;
    for (int i = 0; i < p->count; i++)
        if (is_reduction_of(p, i, pass))
            bytes += ty_dtype_size(p->code[i].type) * schedule->width * schedule->threads * groups /
                     TY_MAX(groups, 32);
    return schedule->columns && schedule->lanes >= schedule->width && bytes <= MAX_TABLE_BYTES;
}

static void print_table(ty_printer *p, int value, int number)
{
    (void)number;
    ty_print(p, "__shared__ column_table<%s, LANES, WIDTH> table%d;", ty_type_text(p->code[value].type),
             value);
}

static void print_table_write(ty_printer *p, int value, int number)
{
    (void)number;
    ty_print(p, "table%d.write<reduce_%s>(v%d);", value, ty_opcode_name(p->code[value].opcode), value);
}

static void print_table_read(ty_printer *p, int value, int number)
{
    (void)number;
    ty_print(p, "%s v%d[1] = {table%d.read<reduce_%s>(threadIdx.x %% TILE)};",
             ty_type_text(p->code[value].type), value, value, ty_opcode_name(p->code[value].opcode));
}

/* Opens a scope in which each group is a single column. `narrow` is its plan. */
static void open_single_columns(ty_printer *p, ty_kernel_plan *narrow)
{
    int width = p->schedule->width;
    ty_phrase groups = ty_argument_text(p, TY_ARGUMENT_GROUPS, 0, 0);
    ty_print(p, "{");
    ty_print(p, "constexpr int TILE = GROUPS * %d, SIDE = 1, lane = 0;", width);
    ty_print(p, "const index_t groups = %s * %d, own = tile * TILE + threadIdx.x;", groups.text, width);
    ty_print(p, "const bool live = threadIdx.x < TILE && own < groups;");
    *narrow = *p->plan;
    narrow->schedule.width = 1;
    ty_use_plan(p, narrow);
}

/* Where the thread's column starts: in its slot, found as before, and then further on. */
static void print_single_column(ty_printer *p, int width)
{
    ty_print(p, "constexpr int WIDTH = 1;");
    ty_print(p, "const index_t group = live ? own : groups - 1;");
    ty_print(p, "const index_t whole = group / %d;", width);
    ty_print_coordinates(p, "whole", 0, p->schedule->group_rank);
    ty_print(p, "i%d = i%d * %d + group %% %d;", ty_innermost(p->schedule), ty_innermost(p->schedule), width,
             width);
    print_operand_starts(p);
}

/* ---- Groups that one block holds ---- */

static void print_dealt_ending(ty_printer *p)
{
    const ty_kernel_plan *plan = p->plan;
    ty_kernel_plan narrow;
    print_for_reductions(p, 0, print_table);
    print_for_reductions(p, 0, print_table_write);
    open_single_columns(p, &narrow);
    print_single_column(p, plan->schedule.width);
    ty_print_group_values(p, 0, false);
    ty_print(p, "__syncthreads();");
    ty_print(p, "if (!live) return;");
    print_for_reductions(p, 0, print_table_read);
    ty_print_group_values(p, 1, false);
    ty_print_group_writes(p);
    ty_print(p, "}");
    ty_use_plan(p, plan);
}

static void print_whole_loop(ty_printer *p)
{
    const ty_schedule *schedule = p->schedule;
    int passes = ty_pass_count(schedule), stages = schedule->program->stages;
    print_start(p);
    if (!schedule->looped && !schedule->split && !schedule->empty)
        ty_print_resident_loads(p);
    ty_print_group_values(p, 0, false);
    for (int pass = 0; pass < stages; pass++) {
        print_reducing_pass(p, pass, passes);
        if (passes == 1 && can_deal_columns(p, pass)) {
            print_dealt_ending(p);
            return;
        }
        ty_print_totals(p, pass);
        p->backward = !p->backward; /* what was read last is the likeliest to be in the cache */
    }
    /* A group's output may be an input, which every lane must have read by now. */
    if (schedule->reduces)
        ty_print(p, stages ? "__syncwarp();" : "__syncthreads();");
    ty_print_group_writes(p);
    if (passes > stages && !schedule->empty)
        ty_print_pass(p, stages, true);
    if (schedule->program->summed_outputs)
        close_tiles(p);
}

/* ---- Groups that are split over blocks ----
 * Each block leaves its partial results in scratch. The last to finish combines them in a fixed order, works
 * out the values that follow for the group, and leaves those that later launches need. */

static void print_partial_store(ty_printer *p, int value, int number)
{
    ty_print(p, "if (live && lane == 0) store_cell(%s, %d * splits + split, groups, group, v%d);",
             ty_argument_text(p, TY_ARGUMENT_PARTIAL, 0, 0).text, number, value);
}

static void print_partial_load(ty_printer *p, int value, int number)
{
    ty_print(p, "accumulate_cell<reduce_%s>(%s, %d * splits + other, groups, group, v%d);",
             ty_opcode_name(p->code[value].opcode), ty_argument_text(p, TY_ARGUMENT_PARTIAL, 0, 0).text,
             number, value);
}

/* Numbers the group values that a launch after their own needs, and gives the others -1. */
static int number_carried(const ty_printer *p, int launches, int *cell)
{
    bool needed[TY_MAX_INSTRUCTIONS] = {false};
    for (int i = 0; i < p->count; i++) {
        const ty_instruction *at = &p->code[i];
        bool in_sweep = p->trait[i].moving || ty_is_reduction(at->opcode) || ty_is_write(at->opcode);
        const int operands[] = {at->a, at->b, at->c};
        needed[i] = at->opcode == TY_CHECK;
        for (int k = 0; k < 3; k++)
            if (operands[k] >= 0)
                needed[operands[k]] |=
                    in_sweep || TY_MAX(at->stage, 1) > TY_MAX(p->code[operands[k]].stage, 1);
    }
    int count = 0;
    for (int i = 0; i < p->count; i++) {
        bool carried = needed[i] && !p->trait[i].moving && !p->trait[i].uniform;
        cell[i] = carried && TY_MAX(p->code[i].stage, 1) < launches ? count++ : -1;
    }
    return count;
}

static void print_carried_loads(ty_printer *p, int pass, const int *cell)
{
    for (int i = 0; i < p->count; i++) {
        if (cell[i] < 0 || p->code[i].stage > pass)
            continue;
        const char *type = ty_type_text(p->code[i].type);
        ty_print(p, "%s c%d[SIDE];", type, i);
        ty_print(p, "load_cell(%s, %d, groups, group, c%d);",
                 ty_argument_text(p, TY_ARGUMENT_CARRIED, 0, 0).text, cell[i], i);
        bool array = p->trait[i].wide || ty_is_reduction(p->code[i].opcode);
        ty_print(p, array ? "auto &v%d = c%d;" : "auto v%d = c%d[0];", i, i);
    }
}

static void print_carried_stores(ty_printer *p, int pass, const int *cell)
{
    for (int i = 0; i < p->count; i++)
        if (cell[i] >= 0 && TY_MAX(p->code[i].stage, 1) == pass + 1) {
            ty_print(p, "if (live && lane == 0) {");
            ty_print(p, "%s w[SIDE];", ty_type_text(p->code[i].type));
            ty_print(p, "UNROLLED(e, SIDE) w[e] = %s;", ty_value_text(p, i).text);
            ty_print(p, "store_cell(%s, %d, groups, group, w);",
                     ty_argument_text(p, TY_ARGUMENT_CARRIED, 0, 0).text, cell[i]);
            ty_print(p, "}");
        }
}

static void print_earlier_values(ty_printer *p, int pass, const int *cell)
{
    if (pass == 0)
        ty_print_group_values(p, 0, false);
    else
        print_carried_loads(p, pass, cell);
}

static void print_block_results(ty_printer *p, int pass, bool dealt)
{
    const ty_kernel_plan *plan = p->plan;
    ty_kernel_plan narrow;
    if (!dealt) {
        print_for_reductions(p, pass, print_combining);
        print_for_reductions(p, pass, print_partial_store);
        return;
    }
    print_for_reductions(p, pass, print_table);
    print_for_reductions(p, pass, print_table_write);
    ty_print(p, "__syncthreads();");
    open_single_columns(p, &narrow);
    ty_print(p, "if (live) {");
    ty_print(p, "const index_t group = own;");
    print_for_reductions(p, pass, print_table_read);
    print_for_reductions(p, pass, print_partial_store);
    ty_print(p, "}");
    ty_print(p, "}");
    ty_use_plan(p, plan);
}

static void print_group_results(ty_printer *p, int pass, bool dealt, const int *cell)
{
    const ty_kernel_plan *plan = p->plan;
    ty_kernel_plan narrow;
    print_for_reductions(p, pass, dealt ? print_table_write : print_combining);
    if (dealt) {
        open_single_columns(p, &narrow);
        print_single_column(p, plan->schedule.width);
        print_earlier_values(p, pass, cell);
        ty_print(p, "__syncthreads();");
        ty_print(p, "if (!live) return;");
        print_for_reductions(p, pass, print_table_read);
    }
    ty_print_group_values(p, pass + 1, false);
    print_carried_stores(p, pass, cell);
    if (pass == p->schedule->program->stages - 1)
        ty_print_group_writes(p);
    if (dealt) {
        ty_print(p, "}");
        ty_use_plan(p, plan);
    }
}

static void print_split_pass(ty_printer *p, int pass, int passes, const int *cell)
{
    /* What the kernel before touched last is the likeliest to be in the cache. */
    p->backward = pass % 2 == 0;
    print_start(p);
    print_earlier_values(p, pass, cell);
    if (pass == p->schedule->program->stages) {
        ty_print_pass(p, pass, true);
        return;
    }
    bool dealt = can_deal_columns(p, pass);
    print_reducing_pass(p, pass, passes);
    print_block_results(p, pass, dealt);
    ty_print(p, "if (!is_last_block(%s + tile, splits)) return;",
             ty_argument_text(p, TY_ARGUMENT_COUNTERS, 0, 0).text);
    print_for_reductions(p, pass, print_clearing);
    ty_print(p, "PAIRED for (index_t other = lane; other < splits; other += LANES) {");
    print_for_reductions(p, pass, print_partial_load);
    ty_print(p, "}");
    print_group_results(p, pass, dealt, cell);
}

static void generate_split(ty_printer *p, ty_loop_kernels *out)
{
    int cell[TY_MAX_INSTRUCTIONS];
    out->launches = ty_pass_count(p->schedule);
    out->carried = number_carried(p, out->launches, cell);
    for (int pass = 0; pass < out->launches; pass++) {
        int partials = 0;
        for (int i = 0; i < p->count; i++)
            partials += is_reduction_of(p, i, pass);
        out->partials = TY_MAX(out->partials, partials);
        print_split_pass(p, pass, out->launches, cell);
        out->kernel[pass] = ty_finish_kernel(p, "");
    }
}

ty_status ty_generate_loop(const ty_kernel_plan *plan, bool baked, ty_loop_kernels *out)
{
    const ty_schedule *schedule = &plan->schedule;
    ty_printer *p = ty_new_printer(plan, baked, &out->arguments);
    if (!p)
        return ty_failure();
    out->partials = out->carried = 0;
    if (schedule->reduces && schedule->split) {
        generate_split(p, out);
    } else {
        print_whole_loop(p);
        out->launches = 1;
        out->kernel[0] = ty_finish_kernel(p, "");
    }
    ty_free_printer(p);
    return ty_failure();
}
