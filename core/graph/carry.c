/* Carrying the half-precision copies of weights from one run to the next. The update that has a new weight in
 * its registers writes the copy too. The casts move to the graph's opening, and run only when something else
 * has written a weight or used the arena. */
#include "graph/groups.h"
#include "graph/replay.h"

#include <stdlib.h>

static bool is_flat(const ty_task *task)
{
    bool has_groups = task->kernel == TY_KERNEL_EACH && task->as.each.groups <= TY_MOST_GROUPS;
    if (!has_groups && (task->kernel != TY_KERNEL_LOOP || task->as.loop.rank != 1 || task->as.loop.reduced))
        return false;
    const ty_program *program = ty_program_of(task);
    return !program->stages && !program->checks && !program->indirect_inputs && !program->indirect_outputs;
}

static int64_t length_of(const ty_task *task, int operand)
{
    return task->kernel == TY_KERNEL_LOOP ? task->as.loop.size[0] : task->operand[operand].size[0];
}

/* The input of which this output is a narrower copy, or -1. */
static int original_of(const ty_task *task, int output)
{
    if (!is_flat(task) || ty_program_of(task)->input_count != 1 || ty_program_of(task)->output_count != 1)
        return -1;
    const ty_operand *from = &task->operand[output - task->input_count], *to = &task->operand[output];
    bool is_copy = from->kind == TY_MEMORY && from->stride[0] == 1 && to->stride[0] == 1 &&
                   ty_is_float(from->dtype) && ty_dtype_size(to->dtype) < ty_dtype_size(from->dtype);
    return is_copy ? output - task->input_count : -1;
}

/* The only output of a step that names the buffer, or -1. */
static int only_output(const ty_step *step, const ty_buffer *buffer)
{
    int found = -1, count = 0;
    for (int i = step->task.input_count; i < ty_operands_of(&step->task); i++)
        if (step->buffer[i] == buffer)
            found = i, count++;
    return count == 1 ? found : -1;
}

static bool is_update_of(const ty_step *update, const ty_step *cast, int input)
{
    const ty_operand *weight = &cast->task.operand[input];
    const ty_task *task = &update->task;
    int output =
        task->kernel == TY_KERNEL_EACH && is_flat(task) ? only_output(update, cast->buffer[input]) : -1;
    return output >= 0 && task->operand[output].offset == weight->offset &&
           task->operand[output].dtype == weight->dtype &&
           length_of(task, output) == length_of(&cast->task, input);
}

static bool can_carry(const ty_step *step, int output)
{
    int input = original_of(&step->task, output);
    const ty_buffer *weight = input < 0 ? NULL : step->buffer[input], *copy = step->buffer[output];
    if (!weight || weight->planned || !ty_shows_all_writes(weight->storage) || weight->writer_count > 1)
        return false;
    if (weight->writer_count && ty_lifetime_of(copy).last >= weight->writers[0]->position)
        return false;
    /* One that is written anew along the way would be read before its time. */
    for (int i = 0; i < copy->use_count; i++)
        if (copy->uses[i].reads && copy->uses[i].step->position <= step->position)
            return false;
    return !weight->writer_count || is_update_of(weight->writers[0], step, input);
}

/* Returns their bytes. */
static size_t mark_copies(ty_graph *graph)
{
    size_t bytes = 0;
    for (int i = 0; i < graph->buffer_count; i++) {
        ty_buffer *buffer = graph->buffers[i];
        int64_t written = 0;
        buffer->is_carried = ty_is_temporary(buffer) && buffer->writer_count;
        for (int k = 0; buffer->is_carried && k < buffer->writer_count; k++) {
            const ty_step *step = buffer->writers[k];
            for (int o = step->task.input_count; buffer->is_carried && o < ty_operands_of(&step->task); o++)
                if (step->buffer[o] == buffer) {
                    buffer->is_carried = can_carry(step, o);
                    written += ty_operand_bytes(&step->task, o);
                }
        }
        buffer->is_carried &= written <= (int64_t)buffer->storage->bytes;
        bytes += buffer->is_carried ? buffer->storage->bytes : 0;
    }
    return bytes;
}

/* Has the group that updates a weight write this copy of it as well. */
static bool take_cast(ty_group *update, const ty_step *cast, int input)
{
    ty_loop part, joined;
    const ty_task *task = &update->loop.task;
    ty_group_with(&cast->task, input, &part);
    int link = ty_find_output(task, part.operand[0].storage);
    if (!ty_merge_groups(&(ty_merger){task, &part.task, link, 0, TY_ALL_OUTPUTS}, &joined))
        return false;
    ty_copy_loop(&update->loop, &joined.task);
    return true;
}

static void extend_update(ty_graph *graph, ty_step *update)
{
    const ty_task *task = &update->task;
    ty_group *groups = NULL;
    for (int o = task->input_count; o < ty_operands_of(task); o++) {
        const ty_buffer *weight = update->buffer[o];
        for (int use = 0; !weight->planned && use < weight->use_count; use++) {
            const ty_step *cast = weight->uses[use].step;
            for (int i = cast->task.input_count; cast != update && i < ty_operands_of(&cast->task); i++) {
                int input = cast->buffer[i] && cast->buffer[i]->is_carried ? original_of(&cast->task, i) : -1;
                if (input < 0 || cast->buffer[input] != weight)
                    continue;
                groups = groups ? groups : ty_groups_of(task);
                cast->buffer[i]->is_carried = groups && take_cast(&groups[ty_group_of(task, o)], cast, input);
            }
        }
    }
    if (groups && !ty_failure())
        ty_place_groups(graph, groups, ty_group_count(task), update);
    free(groups);
}

/* What the graph never writes may be a batch, and so has steps of its own, which can run alone. */
static void move_casts(ty_graph *graph, ty_step *step)
{
    const ty_task *task = &step->task;
    int count = ty_group_count(task), moved = 0;
    for (int g = 0; g < count; g++)
        moved += step->buffer[count + g]->is_carried;
    ty_group *groups = moved ? ty_groups_of(task) : NULL;
    for (int updated = 0; groups && updated < 2; updated++) {
        for (int g = 0; g < count; g++)
            groups[g].placed =
                !step->buffer[count + g]->is_carried || ty_is_written(step->buffer[g]) != updated;
        graph->opening += ty_insert_groups(graph, groups, count, step, 0);
    }
    for (int g = 0; groups && g < count; g++)
        groups[g].placed = step->buffer[count + g]->is_carried;
    if (groups)
        ty_place_groups(graph, groups, count, step);
    free(groups);
}

/* Calls `edit` for the steps that are there now, however it moves them. */
static void edit_steps(ty_graph *graph, bool (*wanted)(const ty_task *), void (*edit)(ty_graph *, ty_step *))
{
    int count = 0;
    ty_step **steps = ty_calloc((size_t)graph->count, sizeof(ty_step *));
    for (int at = 0; steps && at < graph->count; at++)
        if (graph->order[at] && wanted(&graph->order[at]->task))
            steps[count++] = graph->order[at];
    for (int i = 0; i < count && !ty_failure(); i++)
        edit(graph, steps[i]);
    free((void *)steps);
}

static bool may_update(const ty_task *task)
{
    return task->kernel == TY_KERNEL_EACH && is_flat(task);
}

static bool is_cast(const ty_task *task)
{
    return original_of(task, task->input_count) >= 0;
}

void ty_carry_copies(ty_graph *graph, ty_device *device)
{
    int64_t before = 0, after = 0;
    ty_fullest_moment(graph, device, TY_TIGHT, &before);
    bool is_worthwhile = mark_copies(graph) >= TY_LAUNCH_BYTES;
    if (is_worthwhile)
        ty_fullest_moment(graph, device, TY_TIGHT, &after);
    if (!is_worthwhile || after > before + before / 16) {
        for (int i = 0; i < graph->buffer_count; i++)
            graph->buffers[i]->is_carried = false;
        return;
    }
    edit_steps(graph, may_update, extend_update);
    edit_steps(graph, is_cast, move_casts);
    ty_compact_graph(graph);
}
