/* Running like loops as one EACH task: the casts of all weights, say, or of all their gradients. */
#include "cuda/passes/passes.h"
#include "graph/groups.h"

#include <stdlib.h>
#include <string.h>

/* Loops at either end of a step can move freely, and moving them keeps nothing large alive for longer. */
typedef enum { INSIDE, AT_START, AT_END } place;

static bool feeds_only_updates(const ty_buffer *buffer, const ty_step *writer)
{
    for (int i = 0; i < buffer->use_count; i++)
        if (buffer->uses[i].step != writer && buffer->uses[i].step->task.kernel != TY_KERNEL_EACH)
            return false;
    return buffer->kept;
}

static place place_of(const ty_step *step)
{
    if (!ty_is_loop(step) || step->task.as.loop.rank != 1 || ty_loop_reduces(&step->task))
        return INSIDE;
    const ty_task *task = &step->task;
    const ty_program *program = ty_program_of(task);
    bool at_start = false, reads_results = false, at_end = true;
    if (program->checks || program->indirect_inputs || program->indirect_outputs)
        return INSIDE;
    for (int i = 0; i < ty_operands_of(task); i++) {
        const ty_operand *operand = &task->operand[i];
        const ty_buffer *buffer = step->buffer[i];
        if (operand->kind == TY_NUMBER)
            continue;
        if (!buffer || (operand->stride[0] != 1 && task->as.loop.size[0] != 1))
            return INSIDE;
        if (i >= task->input_count) {
            at_end &= feeds_only_updates(buffer, step);
        } else {
            at_start = true;
            reads_results |= ty_writer_before(buffer, step->position) != NULL;
        }
    }
    return at_start && !reads_results ? AT_START : at_end ? AT_END : INSIDE;
}

static bool conflicts(const ty_step *batch, const ty_step *step)
{
    for (int i = 0; i < ty_operands_of(&step->task); i++) {
        const ty_buffer *buffer = step->buffer[i];
        for (int k = 0; buffer && k < buffer->use_count; k++)
            if (buffer->uses[k].step == batch && (buffer->uses[k].writes || i >= step->task.input_count))
                return true;
    }
    return false;
}

static ty_operand *add_operands(ty_operand *to, const ty_task *task, bool outputs)
{
    int count = outputs ? task->output_count : task->input_count;
    memcpy(to, task->operand + (outputs ? task->input_count : 0), (size_t)count * sizeof *to);
    for (int i = 0; task->kernel == TY_KERNEL_LOOP && i < count; i++) {
        to[i].rank = 1;
        to[i].size[0] = task->as.loop.size[0];
        to[i].stride[0] = to[i].kind == TY_MEMORY;
    }
    return to + count;
}

/* Adds a loop to a batch, or to the loop that starts one. NULL on failure. */
static ty_step *extend(ty_graph *graph, ty_step *batch, ty_step *step)
{
    const ty_task *a = &batch->task, *b = &step->task;
    ty_task each = {TY_KERNEL_EACH, a->device, a->name, a->input_count + b->input_count,
                    a->output_count + b->output_count};
    each.as.each = (ty_each_parameters){ty_program_of(b), each.output_count / b->output_count};
    ty_operand *next = each.operand = ty_calloc((size_t)ty_operands_of(&each), sizeof(ty_operand));
    for (int outputs = 0; next && outputs < 2; outputs++)
        next = add_operands(add_operands(next, a, outputs), b, outputs);
    ty_step *joined = ty_new_step(graph, &each, batch, step);
    free(each.operand);
    ty_join(graph, batch, step, joined);
    return joined;
}

static void gather(ty_graph *graph, ty_step *first, place where)
{
    ty_step *batch = first;
    for (int at = first->position + 1, groups = 1; batch && at < graph->count && groups < TY_MOST_GROUPS;
         at++) {
        ty_step *step = graph->order[at];
        if (ty_is_loop(step) && at > batch->position && ty_do_like_work(&first->task, &step->task) &&
            place_of(step) == where && !conflicts(batch, step) && ty_can_join(graph, batch, step)) {
            batch = extend(graph, batch, step);
            groups++;
        }
    }
}

void ty_batch_loops(ty_graph *graph)
{
    for (int at = 0; at < graph->count && !ty_failure(); at++) {
        ty_step *step = graph->order[at];
        place where = ty_is_cuda_step(step) ? place_of(step) : INSIDE;
        if (where != INSIDE)
            gather(graph, step, where);
    }
}
