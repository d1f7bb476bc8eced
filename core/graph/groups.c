/* Fusing into EACH tasks, group by group: an optimiser's update takes in the scaling of its gradients, and
 * that the cast that made them. Groups that end with the same program form one task again. */
#include "graph/groups.h"

#include "graph/passes.h"

#include <stdlib.h>

/* Their loops are left unset: clearing all that room would take longer than the pass. NULL on failure. */
static ty_group *new_groups(int count)
{
    ty_group *groups = malloc((size_t)TY_MAX(count, 1) * sizeof *groups);
    if (!groups)
        ty_note_failure(TY_ERR_MEMORY, "out of host memory for %d groups", count);
    for (int g = 0; groups && g < count; g++) {
        groups[g].source = NULL;
        groups[g].source_group = 0;
        groups[g].placed = false;
    }
    return groups;
}

int ty_group_count(const ty_task *task)
{
    return task->kernel == TY_KERNEL_EACH ? task->as.each.groups : 1;
}

int ty_group_of(const ty_task *task, int operand)
{
    int groups = ty_group_count(task), output = operand - task->input_count;
    return output < 0 ? operand / (task->input_count / groups) : output / (task->output_count / groups);
}

static void as_loop(const ty_task *task, int number, ty_loop *out)
{
    if (task->kernel == TY_KERNEL_LOOP) {
        ty_copy_loop(out, task);
        return;
    }
    const ty_program *program = task->as.each.program;
    int inputs = program->input_count, outputs = program->output_count;
    for (int i = 0; i < inputs + outputs; i++) {
        out->operand[i] = task->operand[i < inputs ? number * inputs + i
                                                   : task->input_count + number * outputs + i - inputs];
        out->operand[i].stride[0] *= i < inputs || !program->stages;
    }
    out->task = (ty_task){TY_KERNEL_LOOP, task->device, task->name, inputs, outputs, out->operand};
    out->task.as.loop = (ty_loop_parameters){program, 1, program->stages > 0, {out->operand[0].size[0]}};
}

void ty_group_with(const ty_task *task, int operand, ty_loop *out)
{
    as_loop(task, ty_group_of(task, operand), out);
}

ty_group *ty_groups_of(const ty_task *task)
{
    ty_group *groups = new_groups(ty_group_count(task));
    for (int g = 0; groups && g < ty_group_count(task); g++)
        as_loop(task, g, &groups[g].loop);
    return groups;
}

bool ty_merge_groups(const ty_merger *merger, ty_loop *out)
{
    ty_task early = *merger->early, late = *merger->late;
    ty_merger longer = *merger;
    longer.early = &early, longer.late = &late;
    /* A single position would lose its strides, and with them its likeness to the other groups. */
    early.as.loop.size[0] = late.as.loop.size[0] = TY_MAX(late.as.loop.size[0], 2);
    if (!ty_merge_loops(&longer, out))
        return false;
    out->task.as.loop.size[0] = merger->late->as.loop.size[0];
    return true;
}

bool ty_do_like_work(const ty_task *a, const ty_task *b)
{
    if (ty_program_of(a) != ty_program_of(b) || a->device != b->device)
        return false;
    for (int i = 0; i < ty_operands_of(a); i++) {
        const ty_operand *x = &a->operand[i], *y = &b->operand[i];
        if (x->kind != y->kind || x->dtype != y->dtype || (x->kind == TY_NUMBER && x->integer != y->integer))
            return false;
    }
    return true;
}

static bool alike(const ty_task *a, const ty_task *b)
{
    bool is_alike = ty_do_like_work(a, b);
    for (int i = 0; is_alike && i < ty_operands_of(a); i++)
        is_alike = a->operand[i].stride[0] == b->operand[i].stride[0];
    return is_alike;
}

/* Marks the first group that is not placed, and those like it, as placed. Returns how many, with their
 * numbers. */
static int take_alike(ty_group *groups, int count, int *numbers)
{
    int taken = 0;
    for (int g = 0; g < count; g++)
        if (!groups[g].placed && (!taken || alike(&groups[numbers[0]].loop.task, &groups[g].loop.task))) {
            groups[g].placed = true;
            numbers[taken++] = g;
        }
    return taken;
}

/* One step for these groups of `old`. NULL on failure. */
static ty_step *step_for(ty_graph *graph, const ty_group *groups, const int *numbers, int count,
                         const ty_step *old)
{
    const ty_task *first = &groups[numbers[0]].loop.task;
    const ty_program *program = ty_program_of(first);
    ty_task each = {TY_KERNEL_EACH,
                    first->device,
                    old->task.name,
                    count * first->input_count,
                    count * first->output_count,
                    .as.each = {program, count}};
    ty_operand *next = each.operand = ty_calloc((size_t)ty_operands_of(&each), sizeof(ty_operand));
    for (int outputs = 0; next && outputs < 2; outputs++)
        for (int g = 0; g < count; g++) {
            const ty_task *task = &groups[numbers[g]].loop.task;
            int64_t length = task->as.loop.size[0];
            for (int i = outputs ? task->input_count : 0;
                 i < (outputs ? ty_operands_of(task) : task->input_count); i++) {
                *next = task->operand[i];
                next->rank = 1;
                next->size[0] = outputs && program->stages ? ty_ceil_div(length, TY_EACH_RUN) : length;
                next++->stride[0] |= outputs;
            }
        }
    const ty_step *source = groups[numbers[0]].source;
    ty_step *step = ty_new_step(graph, &each, source ? source : old, source ? old : NULL);
    free(each.operand);
    return step;
}

void ty_place_groups(ty_graph *graph, ty_group *groups, int count, ty_step *old)
{
    int numbers[TY_MOST_GROUPS];
    ty_step *last = NULL;
    for (int taken = 0; (taken = take_alike(groups, count, numbers)) > 0;) {
        ty_squeeze_in_step(graph, old, last);
        last = step_for(graph, groups, numbers, taken, old);
    }
    if (last)
        ty_replace_step(graph, old, last);
    else
        ty_remove_step(graph, old);
}

int ty_insert_groups(ty_graph *graph, ty_group *groups, int count, const ty_step *old, int position)
{
    int numbers[TY_MOST_GROUPS], steps = 0;
    for (int taken = 0; (taken = take_alike(groups, count, numbers)) > 0 && !ty_failure(); steps++)
        ty_insert_step(graph, step_for(graph, groups, numbers, taken, old), position + steps);
    return steps;
}

bool ty_halve_groups(ty_graph *graph, ty_step *step)
{
    int count = ty_group_count(&step->task), half = count / 2, numbers[TY_MOST_GROUPS];
    ty_group *groups = half && count <= TY_MOST_GROUPS ? new_groups(count) : NULL;
    if (!groups)
        return false;
    for (int g = 0; g < count; g++)
        as_loop(&step->task, numbers[g] = g, &groups[g].loop);
    ty_insert_step(graph, step_for(graph, groups, numbers, half, step), step->position);
    ty_replace_step(graph, step, step_for(graph, groups, numbers + half, count - half, step));
    free(groups);
    return !ty_failure();
}

/* ---- What a group can take in ---- */

/* A flat loop that reads no more bytes than it writes, so that putting it off holds no more memory. */
static bool widens(const ty_step *step)
{
    const ty_task *task = &step->task;
    if (!ty_can_repeat(step) || task->as.loop.rank != 1 || task->output_count != 1 ||
        ty_program_of(task)->indirect_inputs || !ty_is_cheap(task))
        return false;
    for (int i = 0; i < ty_operands_of(task); i++)
        if (task->operand[i].kind == TY_POSITION || (step->buffer[i] && task->operand[i].stride[0] > 1))
            return false;
    return ty_traffic(task) <= 2 * ty_operand_bytes(task, task->input_count);
}

static bool is_fusible_each(const ty_step *step)
{
    return step && step->task.kernel == TY_KERNEL_EACH && step->task.as.each.groups <= TY_MOST_GROUPS;
}

/* Whether another group of the step has the buffer among its operands from `first` on. */
static bool is_shared(const ty_step *step, int number, const ty_buffer *buffer, int first)
{
    for (int i = first; i < ty_operands_of(&step->task); i++)
        if (step->buffer[i] == buffer && ty_group_of(&step->task, i) != number)
            return true;
    return false;
}

/* Joins group `from` of the writer to a group of the step, through that one's `input`. */
static bool take_in(const ty_graph *graph, ty_step *writer, int from, const ty_step *step, int number,
                    int input, ty_group *into)
{
    ty_loop early, late, joined;
    as_loop(&writer->task, from, &early);
    ty_copy_loop(&late, &into->loop.task);
    int64_t length = late.task.as.loop.size[0];
    ty_merger merger = {&early.task, &late.task, -1, input, .repeats = ty_loop_reduces(&late.task)};
    bool overwrites = false;
    for (int i = 0; i < ty_operands_of(&early.task); i++) {
        const ty_buffer *buffer =
            early.operand[i].kind == TY_MEMORY ? ty_find_buffer(graph, early.operand[i].storage) : NULL;
        if (!buffer)
            continue;
        if (i < early.task.input_count) {
            if (ty_written_between(buffer, writer->position, step->position) ||
                is_shared(step, number, buffer, step->task.input_count))
                return false;
            overwrites |= ty_writer_before(buffer, step->position) == writer;
            continue;
        }
        merger.repeats |=
            ty_next_use(buffer, writer->position) < step->position || is_shared(step, number, buffer, 0);
        if (!ty_is_temporary(buffer) || ty_next_use(buffer, step->position) < graph->count)
            merger.early_kept |= 1U << (i - early.task.input_count);
        if (buffer->storage == late.operand[input].storage)
            merger.early_link = i;
    }
    if (early.task.as.loop.size[0] != length ||
        early.operand[merger.early_link].offset != late.operand[input].offset ||
        (merger.repeats && (overwrites || !widens(writer))))
        return false;
    if (!ty_merge_groups(&merger, &joined))
        return false;
    ty_copy_loop(&into->loop, &joined.task);
    into->source = writer;
    into->source_group = merger.repeats ? -1 : from;
    return true;
}

/* Returns the bytes that this saves. */
static int64_t fuse_group(const ty_graph *graph, const ty_step *step, int number, ty_group *into,
                          bool is_last_chance)
{
    const ty_task *task = &into->loop.task;
    as_loop(&step->task, number, &into->loop);
    for (int i = 0; i < task->input_count; i++) {
        const ty_buffer *buffer = step->buffer[number * task->input_count + i];
        ty_step *writer =
            buffer && task->operand[i].stride[0] ? ty_writer_before(buffer, step->position) : NULL;
        if (!writer ||
            !(widens(writer) || (is_fusible_each(writer) && !writer->task.as.each.program->stages)))
            continue;
        /* What must be written, and is read just once, costs no more if a matmul writes it at its full width.
         */
        bool may_wait = graph->may_put_off && buffer->kept && buffer->storage->bytes >= TY_LAUNCH_BYTES;
        if (!is_last_chance && ty_is_loop(writer) && buffer->reader_count == 1 && !may_wait)
            continue;
        int output = ty_find_output(&writer->task, buffer->storage);
        int64_t bytes = ty_operand_bytes(task, i);
        if (take_in(graph, writer, ty_group_of(&writer->task, output), step, number, i, into))
            return into->source_group < 0 ? bytes / 2 : bytes;
    }
    return 0;
}

/* Takes from a source the groups that have moved. */
static void relieve(ty_graph *graph, ty_step *source, ty_group *groups, int count)
{
    int source_count = ty_group_count(&source->task);
    ty_group *left = ty_groups_of(&source->task);
    for (int g = 0; left && g < count; g++)
        if (groups[g].source == source && groups[g].source_group >= 0) {
            left[groups[g].source_group].placed = true;
            groups[g].source_group = -1;
        }
    if (left)
        ty_place_groups(graph, left, source_count, source);
    free(left);
}

static void fuse_groups_of(ty_graph *graph, ty_step *step, ty_group *groups, bool is_last_chance)
{
    int count = step->task.as.each.groups, numbers[TY_MOST_GROUPS];
    int64_t saved = TY_LAUNCH_BYTES;
    for (int g = 0; g < count; g++)
        saved += fuse_group(graph, step, g, &groups[g], is_last_chance);
    while (take_alike(groups, count, numbers))
        saved -= TY_LAUNCH_BYTES;
    if (saved <= 0)
        return;
    for (int g = 0; g < count && !ty_failure(); g++) {
        groups[g].placed = false;
        if (groups[g].source && groups[g].source_group >= 0)
            relieve(graph, groups[g].source, groups, count);
    }
    if (!ty_failure())
        ty_place_groups(graph, groups, count, step);
}

void ty_fuse_groups(ty_graph *graph, bool is_last_chance)
{
    for (int at = 0; at < graph->count && !ty_failure(); at++) {
        ty_step *step = graph->order[at];
        ty_group *groups = is_fusible_each(step) ? new_groups(step->task.as.each.groups) : NULL;
        int count = graph->count;
        if (groups)
            fuse_groups_of(graph, step, groups, is_last_chance);
        free(groups);
        at += graph->count - count; /* past the steps that were put in */
    }
    ty_remove_dead_work(graph);
}
