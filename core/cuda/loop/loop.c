#include "cuda/loop/loop.h"

#include "base/hash.h"
#include "cuda/launch.h"
#include "cuda/loop/generator.h"

#include <stdlib.h>

/* An eager call's kernels, which serve every loop with the same schedule. NULL on failure. */
static const ty_loop_kernels *kernels_for(const ty_plan *plan)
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

static ty_status find_split_memory(const ty_plan *plan, const ty_loop_kernels *kernels,
                                   ty_execution *execution, ty_split_memory *memory)
{
    size_t cell = (size_t)plan->groups * (plan->schedule.columns ? plan->schedule.width : 1) * sizeof(double);
    size_t carried = cell * (size_t)kernels->carried;
    TY_TRY(
        ty_scratch(execution, carried + cell * (size_t)(kernels->partials * plan->splits), &memory->carried));
    memory->partial = (char *)memory->carried + carried;
    return ty_cuda_counters(execution, &memory->counters);
}

static ty_status launch(const ty_plan *plan, const ty_loop_kernels *kernels, ty_execution *execution)
{
    const ty_schedule *schedule = &plan->schedule;
    ty_split_memory memory = {0};
    uint64_t words[TY_MAX_ARGUMENTS];
    if (kernels->partials)
        TY_TRY(find_split_memory(plan, kernels, execution, &memory));
    ty_pack_arguments(&kernels->arguments, plan, &memory, words);
    for (int i = 0; i < kernels->launches; i++) {
        int64_t splits = i > 0 && i == schedule->program->stages ? plan->spread : plan->splits;
        ty_cuda_grid grid = {{schedule->group_rank ? plan->tiles : splits, schedule->group_rank ? splits : 1},
                             schedule->threads,
                             plan->shared_bytes};
        TY_TRY(ty_cuda_launch_kernel(execution, kernels->kernel[i], &grid, words));
    }
    return TY_OK;
}

ty_status ty_cuda_loop(const ty_task *task, ty_execution *execution)
{
    ty_plan plan;
    TY_TRY(ty_plan_loop(task, execution->replayed, &plan));
    if (plan.groups == 0 || (plan.schedule.empty && !plan.schedule.reduces))
        return TY_OK;
    if (execution->replayed) {
        ty_loop_kernels baked;
        TY_TRY(ty_generate_loop(&plan, true, &baked));
        return launch(&plan, &baked, execution);
    }
    const ty_loop_kernels *kernels = kernels_for(&plan);
    return kernels ? launch(&plan, kernels, execution) : ty_failure();
}
