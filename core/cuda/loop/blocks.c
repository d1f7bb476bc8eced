#include "cuda/loop/blocks.h"

#define LINE_BYTES 128
#define SECTOR_BYTES 32
#define MAX_SPLITS 65535
/* What a thread may keep of its inputs between passes: 64 registers. */
#define RESIDENT_BYTES 256
#define MAX_UNROLL 8
#define MOST_GENERAL_TRIPS 6     /* before a kernel for all sizes shares a column among blocks */
#define STATIC_SHARED_BYTES 4096 /* for combining the warps' results */

typedef struct {
    ty_kernel_plan *plan;
    ty_schedule *schedule;
    const ty_gpu *gpu;
    int64_t slot_bytes;   /* that a thread loads for one slot */
    int64_t vector_bytes; /* of the widest streamed operand in one slot */
    bool replayed;
    bool sizes_vary; /* so each schedule should serve a wide range of sizes */
} problem;

static int64_t clamp(int64_t x, int64_t low, int64_t high)
{
    return x < low ? low : x > high ? high : x;
}

static int64_t power_of_two_above(int64_t x)
{
    return x <= 1 ? 1 : (int64_t)1 << (64 - __builtin_clzll((uint64_t)x - 1));
}

static int64_t bytes_in_slot(const ty_schedule *schedule, int input)
{
    const ty_operand_class *class = &schedule->operand[input];
    if (class->kind != TY_MEMORY || !ty_is_swept(schedule, input))
        return 0;
    int64_t bytes = (int64_t)ty_dtype_size(class->dtype);
    return class->access == TY_ACCESS_SCALAR ? bytes : bytes * schedule->width;
}

/* Slots a trip, if a thread is to have about `bytes` in flight. Long programs are repeated less. */
static int64_t unroll_for(const problem *p, int64_t bytes, int64_t most)
{
    int64_t by_length = 4096 / ((int64_t)p->schedule->program->count * p->schedule->width);
    return clamp(bytes / TY_MAX(p->slot_bytes, 4), 1, clamp(by_length, 1, most));
}

static int64_t trips_of(const ty_kernel_plan *plan)
{
    return TY_MAX(ty_ceil_div(plan->slots, (int64_t)plan->schedule.lanes * plan->schedule.unroll), 1);
}

static void set_block(const problem *p, int64_t threads, int64_t lanes, int64_t unroll)
{
    p->schedule->threads = (uint16_t)threads;
    p->schedule->lanes = (uint16_t)lanes;
    p->schedule->unroll = (uint8_t)unroll;
    p->plan->tiles = ty_ceil_div(p->plan->groups, threads / lanes);
    p->plan->splits = p->plan->spread = 1;
    p->schedule->looped = trips_of(p->plan) > 1;
}

/* The fewest splits that need no more trips each than `wanted` splits would. */
static int64_t even_splits(const ty_kernel_plan *plan, int64_t wanted)
{
    int64_t trips = trips_of(plan);
    return ty_ceil_div(trips, ty_ceil_div(trips, clamp(wanted, 1, MAX_SPLITS)));
}

/* ---- Loops that reduce nothing ---- */

static void shape_flat(const problem *p)
{
    const int64_t threads = 128;
    int64_t unroll = unroll_for(p, 32, p->vector_bytes < 4 ? MAX_UNROLL : 4);
    while (p->replayed && unroll > 1 && p->plan->slots < threads * unroll * 8 * p->gpu->multiprocessors)
        unroll /= 2;
    set_block(p, threads, threads, unroll);
    p->plan->splits = trips_of(p->plan);
    p->schedule->looped = false;
}

/* How many neighbouring groups, up to `most`, a block should take so that few threads idle. */
static int64_t fitting_groups(const problem *p, int64_t least, int64_t most)
{
    int64_t groups = p->plan->groups, count = TY_MIN(most, power_of_two_above(groups));
    while (count > least && 8 * ty_ceil_div(groups, count) * count > 9 * groups)
        count /= 2;
    return count;
}

static void shape_patches(const problem *p, int64_t groups, int64_t unroll)
{
    const int64_t threads = 256;
    int64_t lanes = TY_MIN(threads / groups, power_of_two_above(p->plan->slots));
    set_block(p, threads, lanes, TY_MIN(unroll, power_of_two_above(ty_ceil_div(p->plan->slots, lanes))));
    p->plan->splits = even_splits(p->plan, MAX_SPLITS);
    p->schedule->looped = true;
}

/* ---- Reductions ---- */

/* For a thread that makes many trips. */
static int64_t long_unroll(const problem *p)
{
    return unroll_for(p, 128, p->schedule->width > 1 ? MAX_UNROLL : 2 * MAX_UNROLL);
}

/* Splitting costs a round of partial results, and a launch for each pass. */
static void split_if_idle(const problem *p, int64_t blocks_each)
{
    ty_kernel_plan *plan = p->plan;
    int64_t wanted = blocks_each * p->gpu->multiprocessors;
    int stages = p->schedule->program->stages;
    if (!stages || stages >= TY_MAX_SPLIT_PASSES || trips_of(plan) <= 2 ||
        2 * plan->tiles > TY_MIN(wanted, TY_CUDA_COUNTERS))
        return;
    plan->splits = even_splits(plan, wanted / plan->tiles);
    plan->spread = even_splits(plan, MAX_SPLITS);
    p->schedule->residents = (uint8_t)blocks_each;
}

/* Keeps the inputs that several passes read in shared memory, if they fit. Two blocks hide each other's
 * pauses; one that needs all the room gets twice the threads. So does one that needs more, since fewer rows
 * at once are likelier to stay in the L2 cache. */
static void stash_inputs(const problem *p)
{
    ty_schedule *schedule = p->schedule;
    const ty_program *program = schedule->program;
    uint32_t reduced = 0, direct = 0, stashed = 0;
    int64_t bytes = 0;
    for (int i = 0; i < program->count; i++)
        if (ty_is_reduction(program->code[i].opcode))
            reduced |= program->code[program->code[i].a].inputs;
        else if (program->code[i].opcode == TY_LOAD)
            direct |= program->code[i].inputs;
    for (int i = 0; i < program->input_count; i++)
        if ((reduced & direct) >> i & 1 && bytes_in_slot(schedule, i) &&
            schedule->operand[i].access == TY_ACCESS_VECTOR) {
            stashed |= 1U << i;
            bytes += bytes_in_slot(schedule, i) * ty_ceil_div(p->plan->slots, 16) * 16;
        }
    if (ty_pass_count(schedule) == 1)
        return;
    if (bytes > p->gpu->shared_bytes / 2 - STATIC_SHARED_BYTES) {
        set_block(p, 1024, 1024, schedule->unroll);
        schedule->residents = 1;
        schedule->looped = true;
    }
    if (bytes > p->gpu->shared_bytes - STATIC_SHARED_BYTES)
        return;
    schedule->stashed = stashed;
    p->plan->shared_bytes = (size_t)bytes;
}

/* Slots for each thread that would just fill the GPU. */
static int64_t share_of_slots(const problem *p)
{
    return p->plan->groups * p->plan->slots / ((int64_t)512 * p->gpu->multiprocessors);
}

static void shape_rows(const problem *p)
{
    int64_t slots = p->plan->slots, most = unroll_for(p, RESIDENT_BYTES, MAX_UNROLL);
    int64_t wanted = clamp(share_of_slots(p), 1, TY_MIN(most, 4));
    wanted = p->sizes_vary && share_of_slots(p) < 4 ? 1 : wanted;
    int64_t lanes = TY_MIN(power_of_two_above(ty_ceil_div(slots, wanted)), 512);
    if (lanes == 64 && wanted > 1 && slots <= 32 * most)
        lanes = 32; /* a warp needs no barrier */
    if (slots * p->schedule->width <= 128 && slots <= 32 * most)
        lanes = TY_MIN(lanes, 32);
    /* A short row's lanes should still read whole sectors, unless that leaves a block next to nothing to do.
     */
    if (p->vector_bytes >= 16)
        lanes =
            TY_MAX(lanes, TY_MIN(power_of_two_above(slots), ty_ceil_div(2 * SECTOR_BYTES, p->vector_bytes)));
    /* A block that has a multiprocessor's registers to itself would load, compute and store in turn. */
    bool is_alone =
        lanes == 512 && slots > 4 * lanes && ty_pass_count(p->schedule) > 1 && share_of_slots(p) >= 4 * most;
    if (slots <= lanes * most && !is_alone) {
        set_block(p, TY_MAX(lanes, 128), lanes, TY_MAX(ty_ceil_div(slots, lanes), 1));
        return;
    }
    if (share_of_slots(p) < 1 && p->plan->groups <= 8) {
        set_block(p, 128, 128, p->schedule->width > 1 ? 1 : 4);
        split_if_idle(p, 4);
        return;
    }
    set_block(p, 512, 512, long_unroll(p));
    p->schedule->residents = 2;
    split_if_idle(p, 2);
    if (p->plan->splits == 1)
        stash_inputs(p);
}

/* A thread's sums stay in registers, so one trip must cover a row. Larger blocks would leave fewer sums to
 * add up, but their rows would wait for each other at every barrier. */
static void shape_summed_rows(const problem *p)
{
    int width = p->schedule->width;
    bool has_room =
        width >= 4 && !ty_has_many_sums(p->schedule->program) && p->slot_bytes * 16 / width <= RESIDENT_BYTES;
    int64_t slots = p->plan->slots, most = (has_room ? 16 : 12) / width;
    int64_t lanes = TY_MIN(power_of_two_above(ty_ceil_div(slots, most)), 512);
    set_block(p, TY_MAX(lanes, 256), lanes, ty_ceil_div(slots, lanes));
    p->schedule->residents = (uint8_t)(512 / p->schedule->threads);
}

/* Columns that few threads can take in a trip or two get narrow blocks with many lanes, and one launch. */
static bool shape_short_columns(const problem *p)
{
    int64_t slots = p->plan->slots, most = unroll_for(p, RESIDENT_BYTES / 2, MAX_UNROLL);
    int64_t narrowest =
        TY_MIN(ty_ceil_div(SECTOR_BYTES, p->vector_bytes), power_of_two_above(p->plan->groups));
    int64_t wanted = clamp(share_of_slots(p), TY_MIN(most, 2), most);
    int64_t lanes = TY_MIN(power_of_two_above(ty_ceil_div(slots, wanted)), 512 / narrowest);
    bool fills = share_of_slots(p) >= most;
    if (p->sizes_vary && slots >= 256 && share_of_slots(p) < 2 * most) {
        set_block(p, 512, 512 / narrowest, most);
        p->schedule->looped = true;
        return trips_of(p->plan) <= MOST_GENERAL_TRIPS;
    }
    if (slots > 2 * lanes * most || (fills && lanes * LINE_BYTES > 256 * p->vector_bytes))
        return false;
    set_block(p, TY_MAX(lanes * narrowest, fills ? 256 : 128), lanes,
              clamp(ty_ceil_div(slots, lanes), 1, most));
    return true;
}

/* The slots that each lane of the busiest block takes. */
static int64_t longest_share(const ty_kernel_plan *plan)
{
    return ty_ceil_div(trips_of(plan), plan->splits) * plan->schedule.unroll;
}

/* Narrow tiles leave the last block few partial results to read; few tiles let one block fill each
 * multiprocessor. */
static void shape_columns(const problem *p)
{
    if (shape_short_columns(p))
        return;
    const int64_t few_tiles = 16;
    int64_t groups = TY_MIN(clamp(LINE_BYTES / p->vector_bytes, 1, 32), power_of_two_above(p->plan->groups));
    while (groups < 32 && p->plan->groups > few_tiles * groups && share_of_slots(p) >= 64)
        groups *= 2;
    int64_t blocks_each = p->plan->groups > few_tiles * groups ? 2 : 1, threads = 512 / blocks_each;
    int64_t most = long_unroll(p), best = most, least_share = INT64_MAX;
    for (int64_t unroll = most; p->replayed && 2 * unroll >= most && unroll > 1; unroll--) {
        set_block(p, threads, threads / groups, unroll);
        split_if_idle(p, blocks_each);
        if (longest_share(p->plan) + longest_share(p->plan) / 8 < least_share) {
            best = unroll;
            least_share = longest_share(p->plan);
        }
    }
    set_block(p, threads, threads / groups, best);
    split_if_idle(p, blocks_each);
}

void ty_shape_blocks(ty_kernel_plan *plan, ty_sweep sweep, const ty_execution *execution,
                     size_t element_bytes)
{
    ty_schedule *schedule = &plan->schedule;
    problem p = {plan,
                 schedule,
                 ty_gpu_of(plan->task->device),
                 0,
                 (int64_t)element_bytes * schedule->width,
                 ty_specialises(execution),
                 execution->sizes_vary};
    for (int i = 0; i < schedule->program->input_count; i++)
        p.slot_bytes += bytes_in_slot(schedule, i);
    switch (sweep) {
    case TY_SWEEP_ALL: shape_flat(&p); break;
    case TY_SWEEP_ROWS:
        shape_patches(&p, fitting_groups(&p, 8, 32), unroll_for(&p, 128, schedule->width > 1 ? 2 : 8));
        break;
    case TY_SWEEP_TRANSPOSED:
        shape_patches(&p, schedule->width > 1 ? 4 : 8, schedule->width > 1 ? 2 : 4);
        break;
    case TY_SWEEP_IN_ORDER: set_block(&p, 32, 1, unroll_for(&p, 128, MAX_UNROLL)); break;
    case TY_SWEEP_SUMMED: shape_summed_rows(&p); break;
    default: (schedule->columns ? shape_columns : shape_rows)(&p);
    }
    plan->blocks = plan->tiles;
    if (sweep == TY_SWEEP_SUMMED)
        plan->blocks = plan->task->as.loop.parts
                           ? plan->task->as.loop.parts
                           : TY_MIN(plan->tiles, (int64_t)schedule->residents * p.gpu->multiprocessors);
    schedule->split = schedule->reduces ? plan->splits > 1 : sweep != TY_SWEEP_IN_ORDER;
}
