/* A loop that reduces cannot also go through tiles, so it would fetch a sector for each element of an operand
 * that lies across its rows. A copy of its own turns that operand round in a fraction of the time. */
#include "backend/transfer.h"
#include "cuda/passes/passes.h"

#define LARGE_LOOP (1 << 20) /* less costs little beside a launch */
#define SHORTEST_SIDE 16

static bool is_across(const ty_task *task, int operand)
{
    const ty_loop_parameters *loop = &task->as.loop;
    const ty_operand *x = &task->operand[operand];
    bool has_runs = false;
    for (int d = 0; d < loop->rank - 1; d++)
        has_runs |= x->stride[d] == 1 && loop->size[d] >= SHORTEST_SIDE;
    return x->kind == TY_MEMORY && has_runs && !ty_is_scattered(task, operand) &&
           ty_operand_bytes(task, operand) == ty_loop_positions(task) * (int64_t)ty_dtype_size(x->dtype);
}

/* Points the operand at a row-major buffer, and returns the step that copies between the two. */
static ty_step *turn(ty_graph *graph, ty_task *task, int operand)
{
    const ty_loop_parameters *loop = &task->as.loop;
    ty_operand *x = &task->operand[operand], own = *x;
    ty_buffer *buffer = ty_new_buffer(graph, task->device, (size_t)ty_operand_bytes(task, operand));
    if (!buffer)
        return NULL;
    x->view = (ty_view){buffer->storage, 0, x->dtype};
    ty_row_major_strides(loop->size, loop->rank, x->stride);
    bool is_input = operand < task->input_count;
    ty_task copy = {TY_KERNEL_LOOP,
                    task->device,
                    "transpose",
                    1,
                    1,
                    (ty_operand[]){is_input ? own : *x, is_input ? *x : own},
                    .as.loop = *loop};
    copy.as.loop.program = ty_copy_program(x->dtype);
    copy.as.loop.reduced = 0;
    if (ty_failure())
        return NULL;
    ty_simplify_loop(&copy);
    return ty_new_step(graph, &copy, NULL, NULL);
}

static bool separate(ty_graph *graph, ty_step *step)
{
    ty_step *copies[TY_MAX_LOOP_OPERANDS] = {0};
    ty_loop loop;
    ty_copy_loop(&loop, &step->task);
    bool any = false;
    for (int i = 0; i < ty_operands_of(&loop.task); i++)
        if (is_across(&step->task, i))
            copies[i] = turn(graph, &loop.task, i), any = true;
    if (!any || ty_failure())
        return false;
    ty_simplify_loop(&loop.task);
    ty_step *straight = ty_new_step(graph, &loop.task, step, NULL);
    ty_replace_step(graph, step, straight);
    for (int i = 0; straight && i < ty_operands_of(&loop.task); i++)
        ty_insert_step(graph, copies[i], straight->position + (i >= loop.task.input_count));
    return true;
}

void ty_separate_transposes(ty_graph *graph)
{
    bool any = false;
    for (int at = 0; at < graph->count && !ty_failure(); at++) {
        ty_step *step = graph->order[at];
        if (ty_is_loop(step) && ty_is_cuda_step(step) && ty_program_of(&step->task)->stages &&
            ty_loop_positions(&step->task) >= LARGE_LOOP &&
            step->task.as.loop.size[step->task.as.loop.rank - 1] >= SHORTEST_SIDE)
            any |= separate(graph, step);
    }
    if (any)
        ty_remove_repeated_work(graph); /* a norm's gradient has two loops that read the same */
}
