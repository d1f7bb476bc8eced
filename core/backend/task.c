#include "backend/task.h"

#include "backend/observer.h"
#include "backend/on_demand.h"
#include "backend/samples.h"

ty_operand ty_operand_of(const ty_tensor *x)
{
    ty_operand operand = {.kind = !x ? TY_ABSENT : x->is_positions ? TY_POSITION : TY_MEMORY};
    if (x)
        operand.view = x->view;
    return operand;
}

/* Operators can compose these, and then they can be batched and differentiated twice. */
static bool resists_transforms(const ty_task *task)
{
    bool is_attention = task->kernel == TY_KERNEL_ATTENTION || task->kernel == TY_KERNEL_ATTENTION_GRAD;
    return is_attention ? task->as.attention.dropout > 0
                        : task->kernel >= TY_KERNEL_RECURRENCE && task->kernel <= TY_KERNEL_RNN_GRAD;
}

bool ty_supports(const ty_task *task)
{
    const ty_backend *backend = task->device->backend;
    if (ty_this_thread()->modes.is_transformed && resists_transforms(task))
        return false;
    return !ty_failure() && backend->run[task->kernel] &&
           (!backend->supports[task->kernel] || backend->supports[task->kernel](task));
}

static bool outputs_hold_nothing(const ty_task *task)
{
    for (int i = task->input_count; i < task->input_count + task->output_count; i++)
        if (!task->operand[i].storage || task->operand[i].storage->bytes)
            return false;
    return task->output_count > 0;
}

static bool writes_nothing(const ty_task *task)
{
    if (task->kernel == TY_KERNEL_LOOP) {
        const ty_loop_parameters *loop = &task->as.loop;
        for (int d = 0; d < loop->rank; d++)
            if (loop->size[d] == 0 && (!(loop->reduced >> d & 1) || outputs_hold_nothing(task)))
                return true;
        return false;
    }
    const ty_operand *output = task->operand + task->input_count;
    for (int i = 0; i < task->output_count; i++)
        if (output[i].kind == TY_MEMORY && ty_product(output[i].size, output[i].rank) > 0)
            return false;
    return task->kernel != TY_KERNEL_EXTERNAL;
}

/* The last guard against a crash: operators check first, and with better messages. */
static ty_status check_memory(const ty_task *task, bool planned, bool *on_demand, bool *has_samples)
{
    for (int i = 0; i < task->input_count + task->output_count; i++) {
        if (task->operand[i].kind != TY_MEMORY)
            continue;
        if (ty_is_quantized(task->operand[i].dtype))
            return ty_require_unquantized(task->operand[i].dtype);
        if (ty_is_complex(task->operand[i].dtype))
            return ty_fail(TY_ERR_DTYPE, "needs real numbers here, not %s",
                           ty_dtype_name(task->operand[i].dtype));
        const ty_storage *storage = task->operand[i].storage;
        if (!storage)
            return ty_fail(TY_ERR_ARGUMENT, "a tensor's memory was freed");
        if (storage->device != task->device)
            return ty_fail(TY_ERR_DEVICE, "tensors are on both %s and %s; move one with :to(device)",
                           task->device->name, storage->device->name);
        *on_demand |= storage->is_on_demand;
        *has_samples |= storage->batch != NULL;
        if (ty_is_planned(storage) && !planned && !storage->batch)
            return ty_fail(TY_ERR_COMPILE, "a tensor made inside a compiled function has no value here");
        if (storage->read_only && i >= task->input_count)
            return ty_fail(TY_ERR_ARGUMENT, "cannot write to a read-only tensor; use :clone() first");
    }
    return TY_OK;
}

ty_status ty_run(ty_task *task)
{
    ty_thread *thread = ty_this_thread();
    if (thread->status || writes_nothing(task))
        return thread->status;
    bool on_demand = false, has_samples = false;
    TY_TRY(check_memory(task, thread->recorder != NULL, &on_demand, &has_samples));
    if (has_samples)
        return ty_run_on_samples(task);
    if (thread->task_log)
        TY_TRY(thread->task_log->log(thread->task_log, task));
    if (on_demand)
        return ty_run_on_demand(task);
    if (task->kernel == TY_KERNEL_LOOP)
        ty_simplify_loop(task);
    const ty_operand *output = task->operand + task->input_count;
    for (int i = 0; i < task->output_count; i++)
        if (output[i].kind == TY_MEMORY)
            ty_storage_written(output[i].storage);
    if (thread->recorder)
        return thread->recorder->record(thread->recorder, task);
    ty_execution execution = {.device = task->device, .stream = ty_current_stream(task->device)};
    return ty_execute(task, &execution);
}

static ty_status execute(const ty_task *task, ty_execution *execution)
{
    ty_status (*run)(const ty_task *, ty_execution *) = task->device->backend->run[task->kernel];
    ty_status status = TY_OK;
    execution->scratch_used = 0;
    if (task->kernel == TY_KERNEL_EXTERNAL)
        status = task->as.external.run(task, execution);
    else if (run)
        status = run(task, execution);
    else
        status = ty_fail(TY_ERR_UNSUPPORTED, "%s has no kernel for %s", task->device->name, task->name);
    while (execution->borrowed) {
        ty_block *block = execution->borrowed;
        execution->borrowed = block->next;
        ty_deallocate(execution->device, block);
    }
    return status;
}

ty_status ty_execute(const ty_task *task, ty_execution *execution)
{
    ty_observer *observer = ty_this_thread()->observer;
    if (observer && !execution->warm_up)
        return ty_observe_task(observer, task, execution, execute);
    return execute(task, execution);
}

ty_status ty_scratch(ty_execution *execution, size_t bytes, void **out)
{
    size_t start = execution->scratch_used;
    bytes = (TY_MAX(bytes, 1) + 255) & ~(size_t)255;
    execution->scratch_used += bytes;
    *out = NULL;
    if (execution->warm_up) {
        *out = (void *)(256 + start); // NOLINT(performance-no-int-to-ptr): only its alignment is used
    } else if (execution->scratch_used <= execution->scratch_capacity) {
        *out = execution->scratch + start;
    } else {
        ty_block *block = NULL;
        ty_status status = ty_allocate(execution->device, bytes, &block);
        if (status) {
            execution->scratch_used = start;
            return status;
        }
        block->next = execution->borrowed;
        execution->borrowed = block;
        *out = block->data;
    }
    return TY_OK;
}
