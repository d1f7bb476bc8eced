/* Sorts a loop's dimensions and operands; blocks.c then shapes the blocks. */
#include "cuda/loop/plan.h"

#include "cuda/loop/blocks.h"

#include <stdlib.h>
#include <string.h>

/* Leaves room for the last trip's overshoot. */
#define SHORT_INDEX_LIMIT (INT32_MAX - (1 << 26))
/* Below this many positions, no way of dealing them is much better than the plainest. */
#define LARGE_LOOP (1 << 17)

int ty_pass_count(const ty_schedule *schedule)
{
    const ty_program *program = schedule->program;
    int passes = program->stages;
    for (int i = 0; i < program->count; i++) {
        const ty_instruction *at = &program->code[i];
        bool guards_puts = at->opcode == TY_CHECK && program->indirect_outputs;
        if (guards_puts || (ty_is_write(at->opcode) && !ty_is_group_write(schedule, at)))
            passes = TY_MAX(passes, at->stage + 1);
    }
    return passes;
}

static bool is_used(const ty_task *task, int i)
{
    return i >= task->input_count || task->as.loop.program->read_inputs >> i & 1;
}

static bool is_memory(const ty_task *task, int i)
{
    return task->operand[i].kind == TY_MEMORY && is_used(task, i);
}

/* Bit d: the operand's stride along the task's dimension d is 0. */
static ty_dims still_dims(const ty_task *task, int i)
{
    ty_dims dims = 0;
    for (int d = 0; d < task->as.loop.rank; d++)
        dims |= (ty_dims)(task->operand[i].stride[d] == 0) << d;
    return dims;
}

/* Whether an operand brings new elements at every position, and so makes the loop's traffic. */
static bool is_streamed(const ty_task *task, int i)
{
    const ty_loop_parameters *loop = &task->as.loop;
    if (!is_memory(task, i))
        return false;
    return ty_is_indirect(loop->program, i) ? task->operand[i].stride[loop->rank - 1] != 0
                                            : !still_dims(task, i);
}

/* ---- Which dimensions are swept ---- */

static bool writes_groups(const ty_task *task)
{
    const ty_loop_parameters *loop = &task->as.loop;
    for (int i = task->input_count; loop->reduced && i < ty_operand_count(loop->program); i++)
        if (!ty_is_indirect(loop->program, i) && !(loop->reduced & ~still_dims(task, i)))
            return true;
    return false;
}

/* The dimensions along which puts may meet in one element, where their order shows in the result. */
static ty_dims order_dependent_dims(const ty_task *task)
{
    const ty_program *program = task->as.loop.program;
    ty_dims dims = 0;
    for (int i = program->count - 1; i >= 0 && ty_is_write(program->code[i].opcode); i--) {
        int opcode = program->code[i].opcode, operand = task->input_count + program->code[i].index;
        bool rounds = opcode == TY_PUT_ADD || opcode == TY_PUT_MUL;
        if (opcode == TY_PUT || (rounds && ty_is_float(task->operand[operand].dtype)))
            dims |= still_dims(task, operand);
    }
    return dims;
}

/* A dimension along which an operand is dense that is scattered along the innermost, or -1. */
static int transposed_dim(const ty_task *task)
{
    const ty_loop_parameters *loop = &task->as.loop;
    int inner = loop->rank - 1;
    for (int i = 0; loop->size[inner] >= 16 && i < ty_operand_count(loop->program); i++)
        for (int d = 0; d < inner && is_streamed(task, i) && task->operand[i].stride[inner] > 1; d++)
            if (task->operand[i].stride[d] == 1 && loop->size[d] >= 8)
                return d;
    return -1;
}

/* As in a batch norm: worth loading and combining once for many rows, which lie along `rows`. */
static bool has_column_parameters(const ty_task *task, ty_dims rows)
{
    const ty_loop_parameters *loop = &task->as.loop;
    int count = 0;
    int64_t row_count = 1;
    for (int i = 0; i < task->input_count; i++)
        count += is_memory(task, i) && still_dims(task, i) == rows && !ty_is_indirect(loop->program, i);
    for (int d = 0; d < loop->rank; d++)
        row_count *= rows >> d & 1 ? loop->size[d] : 1;
    return count >= 2 && row_count >= 256;
}

/* All rows may share parameters, or those of each sample, as in a group norm. 0 if none do. */
static ty_dims rows_with_parameters(const ty_task *task)
{
    int rank = task->as.loop.rank;
    ty_dims of_sample = 1U << (rank - 2), all = ty_all_dims(rank - 1);
    return has_column_parameters(task, of_sample) ? of_sample : has_column_parameters(task, all) ? all : 0;
}

static ty_status choose_sweep(const ty_task *task, ty_sweep *sweep, ty_dims *swept)
{
    const ty_loop_parameters *loop = &task->as.loop;
    ty_dims ordered =
        loop->program->indirect_outputs && ty_settings.deterministic ? order_dependent_dims(task) : 0;
    bool large = loop->rank > 1 && ty_product(loop->size, loop->rank) >= LARGE_LOOP;
    int transposed = large ? transposed_dim(task) : -1;
    if (loop->program->stages || writes_groups(task)) {
        *sweep = loop->program->summed_outputs ? TY_SWEEP_SUMMED : TY_SWEEP_REDUCED;
        *swept = loop->reduced;
        if (ordered)
            return ty_fail(TY_ERR_UNSUPPORTED,
                           "%s has no deterministic form on the GPU; run it on the CPU or with "
                           "ty.set_deterministic(false)",
                           task->name);
    } else if (ordered) {
        *sweep = TY_SWEEP_IN_ORDER;
        *swept = ordered;
    } else if (transposed >= 0) {
        *sweep = TY_SWEEP_TRANSPOSED;
        *swept = 1U << transposed;
    } else {
        ty_dims rows = large ? rows_with_parameters(task) : 0;
        *sweep = rows ? TY_SWEEP_ROWS : TY_SWEEP_ALL;
        *swept = rows ? rows : ty_all_dims(loop->rank);
    }
    return TY_OK;
}

/* ---- Vectors ---- */

static bool is_aligned(const ty_task *task, int i, int width)
{
    const ty_operand *operand = &task->operand[i];
    size_t element = ty_dtype_size(operand->dtype);
    uintptr_t steps = (uintptr_t)ty_operand_data(operand);
    for (int d = 0; d < task->as.loop.rank - 1; d++)
        steps |= (uintptr_t)operand->stride[d] * element;
    return (steps & (TY_MIN(element * width, 16) - 1)) == 0;
}

/* A thread's atomics would be far apart from its neighbours', but for one instruction that adds four floats.
 */
static int widest_for_atomics(const ty_task *task)
{
    const ty_program *program = task->as.loop.program;
    int width = 8;
    for (int i = program->count - 1; program->indirect_outputs && ty_is_write(program->code[i].opcode); i--)
        if (program->code[i].opcode > TY_PUT && ty_is_put(program->code[i].opcode)) {
            const ty_operand *target = &task->operand[task->input_count + program->code[i].index];
            bool by_fours = program->code[i].opcode == TY_PUT_ADD && target->dtype == TY_FLOAT32 &&
                            target->stride[task->as.loop.rank - 1] == 1 &&
                            ty_gpu_of(task->device)->architecture >= 90;
            width = TY_MIN(width, by_fours ? 4 : 1);
        }
    return width;
}

static bool suits(const ty_task *task, ty_sweep sweep, int width)
{
    const ty_loop_parameters *loop = &task->as.loop;
    if (loop->size[loop->rank - 1] & (width - 1))
        return false;
    for (int i = 0; i < ty_operand_count(loop->program); i++)
        if (is_streamed(task, i) && !ty_is_indirect(loop->program, i) &&
            !(task->operand[i].stride[loop->rank - 1] == 1 ? is_aligned(task, i, width)
                                                           : sweep == TY_SWEEP_TRANSPOSED))
            return false;
    return true;
}

static size_t widest_streamed(const ty_task *task)
{
    size_t widest = 0;
    for (int i = 0; i < ty_operand_count(task->as.loop.program); i++)
        if (is_streamed(task, i))
            widest = TY_MAX(widest, ty_dtype_size(task->operand[i].dtype));
    return widest ? widest : 4;
}

/* Eager calls take full slots or single elements, so that they need few kernels. */
static int choose_width(const ty_task *task, ty_sweep sweep, bool columns, const ty_execution *execution)
{
    const ty_loop_parameters *loop = &task->as.loop;
    int width = TY_MIN(ty_slot_width(widest_streamed(task)), widest_for_atomics(task));
    if (sweep == TY_SWEEP_IN_ORDER)
        return 1;
    int64_t few = (int64_t)(execution->sizes_vary ? 32 : 8) * LARGE_LOOP;
    if (sweep == TY_SWEEP_REDUCED && columns && ty_product(loop->size, loop->rank) < few)
        width = TY_MIN(width, 4);
    if (ty_has_many_sums(loop->program))
        width = TY_MIN(width, 4);
    while (width > 1 && !suits(task, sweep, width))
        width = ty_specialises(execution) ? width / 2 : 1;
    return width;
}

/* ---- The plan ---- */

static void arrange(ty_kernel_plan *plan, ty_dims swept, int width)
{
    const ty_loop_parameters *loop = &plan->task->as.loop;
    ty_schedule *schedule = &plan->schedule;
    int64_t count[2] = {1, 1};
    for (unsigned is_swept = 0; is_swept < 2; is_swept++) {
        schedule->group_rank = schedule->rank;
        for (int d = 0; d < loop->rank; d++)
            if ((swept >> d & 1) == is_swept) {
                plan->dim[schedule->rank] = d;
                plan->size[schedule->rank] =
                    loop->size[d] >> (d == loop->rank - 1 ? __builtin_ctz(width) : 0);
                count[is_swept] *= plan->size[schedule->rank++];
            }
    }
    plan->groups = count[0];
    plan->slots = count[1];
    schedule->width = (uint8_t)width;
    schedule->empty = plan->slots == 0;
    schedule->long_index = TY_MAX(plan->groups, plan->slots) * width > SHORT_INDEX_LIMIT;
}

static void classify_operand(ty_kernel_plan *plan, int i, bool assume_aligned)
{
    const ty_task *task = plan->task;
    const ty_operand *operand = &task->operand[i];
    ty_schedule *schedule = &plan->schedule;
    ty_operand_class *class = &schedule->operand[i];
    class->kind = (uint8_t)operand->kind;
    class->dtype = (uint8_t)operand->dtype;
    if (operand->kind == TY_NUMBER)
        return;
    int64_t reach = operand->kind == TY_POSITION ? llabs(operand->offset) : 0;
    for (int d = 0; d < schedule->rank; d++) {
        class->moves |= (uint8_t)((operand->stride[plan->dim[d]] != 0) << d);
        reach += llabs(operand->stride[plan->dim[d]]) * task->as.loop.size[plan->dim[d]];
    }
    schedule->long_index |= reach > SHORT_INDEX_LIMIT;
    int64_t inner = operand->stride[schedule->rank - 1];
    bool dense = inner == 1 &&
                 (operand->kind == TY_POSITION || assume_aligned || is_aligned(task, i, schedule->width));
    class->access = inner == 0 ? TY_ACCESS_SCALAR : dense ? TY_ACCESS_VECTOR : TY_ACCESS_STRIDED;
}

static void start_plan(const ty_task *task, ty_dims swept, int width, bool assume_aligned,
                       ty_kernel_plan *plan)
{
    memset(&plan->schedule, 0, sizeof plan->schedule);
    plan->task = task;
    plan->shared_bytes = 0;
    plan->schedule.program = task->as.loop.program;
    plan->schedule.device = (uint8_t)task->device->slot;
    plan->schedule.columns = !(swept >> (task->as.loop.rank - 1) & 1);
    arrange(plan, swept, width);
    for (int i = 0; i < ty_operand_count(task->as.loop.program); i++)
        if (is_used(task, i))
            classify_operand(plan, i, assume_aligned);
}

ty_status ty_plan_loop(const ty_task *task, const ty_execution *execution, ty_kernel_plan *plan)
{
    ty_sweep sweep;
    ty_dims swept;
    TY_TRY(choose_sweep(task, &sweep, &swept));
    bool columns = !(swept >> (task->as.loop.rank - 1) & 1);
    start_plan(task, swept, choose_width(task, sweep, columns, execution), false, plan);
    plan->schedule.reduces = sweep == TY_SWEEP_REDUCED || sweep == TY_SWEEP_SUMMED;
    ty_shape_blocks(plan, sweep, execution, widest_streamed(task));
    return TY_OK;
}

void ty_plan_run(const ty_task *task, int width, int unroll, int threads, ty_kernel_plan *plan)
{
    start_plan(task, 1, width, true, plan);
    plan->schedule.threads = plan->schedule.lanes = (uint16_t)threads;
    plan->schedule.unroll = (uint8_t)unroll;
    plan->schedule.reduces = task->as.loop.program->stages > 0;
    plan->schedule.looped = true;
    plan->schedule.long_index = plan->schedule.empty = false;
    plan->tiles = plan->blocks = plan->splits = plan->spread = 1;
}
