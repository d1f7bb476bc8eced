#include "cuda/loop/loop.h"

#include "backend/builder.h"
#include "backend/observer.h"
#include "base/hash.h"
#include "base/pool.h"
#include "cuda/launch.h"
#include "cuda/loop/generator.h"

#include <stdlib.h>
#include <string.h>

/* An eager call's kernels, which serve every loop with the same schedule. NULL on failure. */
static const ty_loop_kernels *kernels_for(const ty_kernel_plan *plan)
{
    static ty_table known = TY_TABLE_INIT;
    size_t length = ty_schedule_bytes(&plan->schedule);
    ty_loop_kernels *kernels = ty_table_get(&known, &plan->schedule, length);
    if (kernels)
        return kernels;
    ty_loop_kernels *fresh = ty_calloc(1, sizeof *fresh);
    if (fresh && ty_generate_loop(plan, false, fresh) == TY_OK)
        kernels = ty_table_put(&known, &plan->schedule, length, fresh);
    if (kernels != fresh)
        free(fresh);
    return kernels;
}

static ty_status find_split_memory(const ty_kernel_plan *plan, const ty_loop_kernels *kernels,
                                   ty_execution *execution, ty_split_memory *memory)
{
    size_t cell = (size_t)plan->groups * (plan->schedule.columns ? plan->schedule.width : 1) * sizeof(double);
    size_t carried = cell * (size_t)kernels->carried;
    TY_TRY(
        ty_scratch(execution, carried + cell * (size_t)(kernels->partials * plan->splits), &memory->carried));
    memory->partial = (char *)memory->carried + carried;
    return ty_cuda_counters(execution, &memory->counters);
}

/* ---- Summed columns ---- */

int ty_cuda_summing_blocks(const ty_task *task)
{
    ty_kernel_plan plan;
    return ty_plan_loop(task, &(ty_execution){task->device, .replayed = true}, &plan) ? 0 : (int)plan.blocks;
}

/* The loop leaves its partial sums in scratch, and a second one adds them up. */
static ty_status sum_through_scratch(const ty_task *task, int64_t parts, ty_execution *execution)
{
    const ty_program *program = task->as.loop.program;
    int count = __builtin_popcount(program->summed_outputs), mark = ty_pool_mark();
    int64_t columns = task->as.loop.size[1];
    ty_storage storage[TY_MAX_LOOP_OPERANDS];
    ty_operand first[TY_MAX_LOOP_OPERANDS], second[2 * TY_MAX_LOOP_OPERANDS];
    memcpy(first, task->operand, (size_t)ty_operand_count(program) * sizeof *first);
    ty_builder *builder = ty_new_builder();
    for (int i = 0, k = 0; !ty_failure() && i < program->count; i++) {
        const ty_instruction *at = &program->code[i];
        if (at->opcode != TY_STORE_SUM)
            continue;
        ty_operand *output = &first[task->input_count + at->index];
        storage[k] = (ty_storage){.device = task->device};
        ty_scratch(execution, (size_t)(parts * columns) * ty_dtype_size(at->type), &storage[k].data);
        second[count + k] = *output;
        *output = second[k] =
            (ty_operand){.view = {&storage[k], 0, at->type, .stride = {0, 1}}, .kind = TY_MEMORY};
        second[k].stride[0] = columns;
        int part = ty_emit_load(builder, at->type, k);
        ty_emit_store(builder, k++, ty_emit(builder, TY_REDUCE_SUM, at->type, 0, part, -1, -1));
    }
    ty_task rows = *task, sums = {TY_KERNEL_LOOP, task->device, "column_sums", count, count, second};
    rows.operand = first;
    rows.as.loop.parts = (int)parts;
    sums.as.loop = (ty_loop_parameters){
        ty_failure() ? NULL : ty_finish_program(builder, count, count), 2, 1, {parts, columns}};
    ty_pool_drain(mark);
    TY_TRY(ty_failure());
    TY_TRY(ty_cuda_loop(&rows, execution));
    return ty_cuda_loop(&sums, execution);
}

/* ---- Launching ---- */

static ty_status launch(const ty_kernel_plan *plan, const ty_loop_kernels *kernels, ty_execution *execution)
{
    const ty_schedule *schedule = &plan->schedule;
    ty_split_memory memory = {0};
    uint64_t words[TY_MAX_ARGUMENTS];
    if (kernels->partials)
        TY_TRY(find_split_memory(plan, kernels, execution, &memory));
    ty_pack_arguments(&kernels->arguments, plan, &memory, words);
    for (int i = 0; i < kernels->launches; i++) {
        int64_t splits = i > 0 && i == schedule->program->stages ? plan->spread : plan->splits;
        ty_cuda_grid grid = {
            {schedule->group_rank ? plan->blocks : splits, schedule->group_rank ? splits : 1},
            schedule->threads,
            plan->shared_bytes};
        TY_TRY(ty_cuda_launch_kernel(execution, kernels->kernel[i], &grid, words));
    }
    return TY_OK;
}

/* The bytes that the task sets to zero, if that is all it does and they adjoin. */
static size_t bytes_cleared(const ty_task *task)
{
    const ty_loop_parameters *loop = &task->as.loop;
    const ty_operand *value = &task->operand[0], *out = &task->operand[1];
    bool clears = task->input_count == 1 && value->kind == TY_NUMBER && value->integer == 0 &&
                  loop->program->count == 2 && loop->program->code[0].opcode == TY_LOAD &&
                  loop->program->code[1].opcode == TY_STORE && !loop->reduced && loop->rank <= 1;
    int64_t count = !clears ? 0 : loop->rank == 0 ? 1 : loop->size[0];
    return count == 1 || (count > 1 && out->stride[0] == 1) ? (size_t)count * ty_dtype_size(out->dtype) : 0;
}

/* Programs start with zeros of several dtypes, each of which would wait for a kernel to compile. */
static ty_status clear(const ty_operand *out, size_t bytes, ty_execution *execution)
{
    TY_TRY(ty_cuda_enter(execution->device));
    TY_TRY(ty_observe_launch(execution));
    return TY_CU(cuMemsetD8Async, ty_cuda_address(ty_operand_data(out)), 0, bytes, ty_cuda_stream(execution));
}

ty_status ty_cuda_loop(const ty_task *task, ty_execution *execution)
{
    size_t cleared = execution->replayed || execution->warm_up ? 0 : bytes_cleared(task);
    if (cleared)
        return clear(&task->operand[1], cleared, execution);
    ty_kernel_plan plan;
    TY_TRY(ty_plan_loop(task, execution, &plan));
    if (plan.groups == 0 || (plan.schedule.empty && !plan.schedule.reduces))
        return TY_OK;
    if (task->as.loop.program->summed_outputs && !task->as.loop.parts)
        return sum_through_scratch(task, plan.blocks, execution);
    if (ty_specialises(execution)) {
        ty_loop_kernels baked;
        TY_TRY(ty_generate_loop(&plan, true, &baked));
        return launch(&plan, &baked, execution);
    }
    const ty_loop_kernels *kernels = kernels_for(&plan);
    return kernels ? launch(&plan, kernels, execution) : ty_failure();
}
