#include "dist/collectives.h"

#include "dispatch/common.h"

#include <stdlib.h>

static ty_network *networks[TY_MAX_DEVICES];
static bool is_abandoned;

void ty_abandon_collectives(void)
{
    is_abandoned = true;
}

static ty_network *network_of(const ty_device *device)
{
    return ty_is_cpu(device) ? ty_host_network() : networks[device->slot];
}

ty_status ty_connect_device(ty_device *device, const ty_network_address *address)
{
    TY_TRY(ty_require_world());
    const ty_world *world = ty_joined_world();
    if (network_of(device))
        return TY_OK;
    return ty_cuda_open_network(device, address, world->rank, world->size, &networks[device->slot]);
}

/* ---- The tasks ---- */

enum { KIND, COMBINATION, ROOT };

static ty_collective collective_of(const ty_task *task, int index)
{
    const int64_t *argument = task->as.external.argument;
    const ty_operand *from = &task->operand[index], *to = &task->operand[task->input_count + index];
    const ty_operand *share = argument[KIND] == TY_ALL_GATHER ? from : to;
    ty_collective collective = {
        .kind = (ty_collective_kind)argument[KIND],
        .combination = (ty_combination)argument[COMBINATION],
        .root = (int)argument[ROOT],
        .dtype = share->dtype,
        .count = ty_product(share->size, share->rank),
        .from = ty_operand_data(from),
        .to = ty_operand_data(to),
    };
    if (collective.kind == TY_BROADCAST || collective.kind == TY_ALL_GATHER) {
        collective.count *= (int64_t)ty_dtype_size(share->dtype);
        collective.dtype = TY_UINT8;
    }
    return collective;
}

static ty_status run_start(const void *given_task, void *given_execution)
{
    const ty_task *task = given_task;
    const ty_execution *execution = given_execution;
    if (is_abandoned)
        return ty_fail(TY_ERR_LIBRARY, "the ranks cannot go on together; restart from a checkpoint");
    if (execution->warm_up)
        return TY_OK;
    ty_collective *list = ty_calloc((size_t)task->output_count, sizeof *list);
    if (!list)
        return ty_failure();
    int count = 0;
    for (int i = 0; i < task->output_count; i++) {
        list[count] = collective_of(task, i);
        count += list[count].count > 0;
    }
    ty_network *network = task->as.external.context;
    ty_status status = count ? network->start(network, list, count, execution) : TY_OK;
    free(list);
    return status;
}

static ty_status run_wait(const void *task, void *execution)
{
    const ty_external_parameters *external = &((const ty_task *)task)->as.external;
    ty_network *network = external->context;
    if (((const ty_execution *)execution)->warm_up)
        return TY_OK;
    return network->wait(network, (ty_collective_kind)external->argument[KIND], execution);
}

static bool works_in_place(const ty_collective_group *group)
{
    return group->kind == TY_ALL_REDUCE || group->kind == TY_BROADCAST;
}

/* A wait reads what its start wrote and read, and writes it again: nothing can come between the two. */
static ty_status run(const ty_collective_group *group, ty_combination combination, bool waiting)
{
    static const char *const names[] = {"all_reduce", "broadcast", "all_gather", "reduce_scatter"};
    int count = group->count, inputs = waiting && !works_in_place(group) ? 2 * count : count;
    ty_operand *operand = ty_pool_calloc((size_t)inputs + (size_t)count, sizeof *operand);
    if (!operand)
        return ty_failure();
    for (int i = 0; i < count; i++) {
        operand[inputs - count + i] = operand[inputs + i] = ty_operand_of(group->to[i]);
        operand[i] = ty_operand_of(group->from[i]);
    }
    ty_device *device = group->to[0]->device;
    return ty_run(&(ty_task){
        .kernel = TY_KERNEL_EXTERNAL,
        .device = device,
        .name = waiting ? "wait_for_ranks" : names[group->kind],
        .input_count = inputs,
        .output_count = count,
        .operand = operand,
        .as.external = {waiting ? run_wait : run_start,
                        network_of(device),
                        {group->kind, combination, group->root}},
    });
}

/* ---- Starting and waiting ---- */

static bool fits(const ty_collective_group *group, const ty_tensor *from, const ty_tensor *to)
{
    int64_t ranks = ty_joined_world()->size;
    bool reduces = group->kind == TY_ALL_REDUCE || group->kind == TY_REDUCE_SCATTER;
    if (!from->storage || !to->storage || from->dtype != to->dtype || !ty_is_dense(&from->view) ||
        !ty_is_dense(&to->view) || (reduces && (to->dtype == TY_BOOL || to->dtype == TY_INT16)))
        return false;
    if (works_in_place(group))
        return ty_same_view(&from->view, &to->view);
    return reduces ? ty_numel(from) == ranks * ty_numel(to) : ty_numel(to) == ranks * ty_numel(from);
}

static ty_status check(const ty_collective_group *group)
{
    TY_TRY(ty_require_world());
    if (group->count < 1 || !network_of(group->to[0]->device))
        return ty_fail(TY_ERR_DEVICE, "a collective needs tensors on a connected device");
    for (int i = 0; i < group->count; i++)
        if (!fits(group, group->from[i], group->to[i]))
            return ty_fail(TY_ERR_ARGUMENT, "a collective cannot go from %s to %s",
                           ty_describe(group->from[i]).text, ty_describe(group->to[i]).text);
    return TY_OK;
}

ty_status ty_start_collectives(const ty_collective_group *group)
{
    TY_TRY(check(group));
    if (group->combination != TY_COMBINE_AVERAGE || network_of(group->to[0]->device)->averages)
        return run(group, group->combination, false);
    /* Dividing first keeps half precision from overflowing. */
    for (int i = 0; i < group->count; i++)
        TY_OP("div_", ty_detach(group->from[i]), ty_joined_world()->size);
    return run(group, TY_COMBINE_SUM, false);
}

ty_status ty_wait_for_collectives(const ty_collective_group *group)
{
    TY_TRY(check(group));
    return run(group, group->combination, true);
}
