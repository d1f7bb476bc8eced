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

/* Threads past the last group stand in it, so that they can take part in the reductions. */
static void print_start(ty_printer *p)
{
    const ty_schedule *schedule = p->schedule;
    const ty_plan *plan = p->plan;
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
    ty_print(p, "const index_t tile = %s;", schedule->group_rank ? "blockIdx.x" : "0");
    ty_print(p, "const int lane = COLUMNS ? threadIdx.x / GROUPS : threadIdx.x %% LANES;");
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

static void print_reducing_pass(ty_printer *p, int pass, int passes)
{
    print_for_reductions(p, pass, print_accumulator);
    if (!p->schedule->empty)
        ty_print_pass(p, pass, pass == passes - 1);
    print_for_reductions(p, pass, print_combining);
}

/* ---- Groups that one block holds ---- */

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
        ty_print_group_values(p, pass + 1, false);
    }
    /* A group's output may be an input, which every lane must have read by now. */
    if (schedule->reduces)
        ty_print(p, stages ? "__syncwarp();" : "__syncthreads();");
    ty_print_group_writes(p);
    if (passes > stages && !schedule->empty)
        ty_print_pass(p, stages, true);
}

/* ---- Groups that are split over blocks ----
 * Each block leaves its partial results in scratch. The last to finish combines them in a fixed order, works
 * out the values that follow for the group, and leaves those that later launches need. */

static void print_partial_store(ty_printer *p, int value, int number)
{
    ty_print(p, "if (live && lane == 0) store_cell(%s, %d * splits + split, groups, group, v%d);",
             ty_argument_text(p, TY_ARGUMENT_PARTIAL, 0, 0).text, number, value);
    print_clearing(p, value, number);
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

static void print_split_pass(ty_printer *p, int pass, int passes, const int *cell)
{
    int stages = p->schedule->program->stages;
    /* What the kernel before touched last is the likeliest to be in the cache. */
    p->backward = pass % 2 == 0;
    print_start(p);
    if (pass == 0)
        ty_print_group_values(p, 0, false);
    else
        print_carried_loads(p, pass, cell);
    if (pass == stages) {
        ty_print_pass(p, pass, true);
        return;
    }
    print_reducing_pass(p, pass, passes);
    print_for_reductions(p, pass, print_partial_store);
    ty_print(p, "if (!is_last_block(%s + tile, splits)) return;",
             ty_argument_text(p, TY_ARGUMENT_COUNTERS, 0, 0).text);
    ty_print(p, "PAIRED for (index_t other = lane; other < splits; other += LANES) {");
    print_for_reductions(p, pass, print_partial_load);
    ty_print(p, "}");
    print_for_reductions(p, pass, print_combining);
    ty_print_group_values(p, pass + 1, false);
    print_carried_stores(p, pass, cell);
    if (pass == stages - 1)
        ty_print_group_writes(p);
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

ty_status ty_generate_loop(const ty_plan *plan, bool baked, ty_loop_kernels *out)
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
