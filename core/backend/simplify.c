/* The canonical form of a loop. */
#include "backend/task.h"

static int operand_count(const ty_task *task)
{
    return task->input_count + task->output_count;
}

static bool is_reduced(const ty_task *task, int d)
{
    return task->as.loop.reduced >> d & 1;
}

/* Positive if dimension a lies outside b in memory, negative if inside, 0 if no operand tells. The operands
 * vote; a tie goes to the first output, since scattered writes cost more than scattered reads. */
static int compare_dims(const ty_task *task, int a, int b)
{
    int votes = 0;
    for (int i = 0; i < operand_count(task); i++) {
        const ty_operand *operand = &task->operand[i];
        if (operand->kind != TY_MEMORY || !operand->stride[a] || !operand->stride[b])
            continue;
        int weight = i == task->input_count ? 3 : 2;
        votes +=
            weight * ((operand->stride[a] > operand->stride[b]) - (operand->stride[a] < operand->stride[b]));
    }
    return votes;
}

static void order_dims(const ty_task *task, int *dim, int count)
{
    for (int next = 1; next < count; next++)
        for (int at = next, before = next - 1; before >= 0; before--) {
            int order = compare_dims(task, dim[before], dim[at]);
            if (order > 0)
                break;
            if (order < 0) {
                int moved = dim[at];
                dim[at] = dim[before];
                dim[before] = moved;
                at = before;
            }
        }
}

/* A short sum that no operand asks to be innermost, such as that over a filter's taps, would keep vectors
 * from running along the output. */
static bool is_better_outside(const ty_task *task, int before, int last)
{
    const int64_t *size = task->as.loop.size;
    return is_reduced(task, last) && !is_reduced(task, before) && size[last] <= 16 && size[before] >= 8 &&
           task->operand[task->input_count].stride[before] == 1 && compare_dims(task, before, last) == 0;
}

static bool can_merge(const ty_task *task, int outer, int inner)
{
    if (is_reduced(task, outer) != is_reduced(task, inner))
        return false;
    for (int i = 0; i < operand_count(task); i++) {
        const ty_operand *operand = &task->operand[i];
        if (operand->kind != TY_ABSENT &&
            operand->stride[outer] != operand->stride[inner] * task->as.loop.size[inner])
            return false;
    }
    return true;
}

void ty_simplify_loop(ty_task *task)
{
    ty_loop_parameters *loop = &task->as.loop;
    if (loop->rank == 1 && !loop->reduced && !loop->program->stages)
        return;
    int dim[TY_MAX_RANK];
    int count = 0;
    for (int d = 0; d < loop->rank; d++)
        if (loop->size[d] != 1)
            dim[count++] = d;
    order_dims(task, dim, count);
    if (count > 2 && is_better_outside(task, dim[count - 2], dim[count - 1])) {
        int last = dim[count - 1];
        dim[count - 1] = dim[count - 2];
        dim[count - 2] = last;
    }

    /* A merged dimension steps as its innermost part does; -1 stands for an added one of size 1. */
    ty_loop_parameters simple = {.program = loop->program};
    int steps_as[TY_MAX_RANK];
    bool reduces = false;
    for (int at = 0; at < count; at++)
        reduces |= is_reduced(task, dim[at]);
    if (count == 0 || (loop->program->stages && !reduces && count < TY_MAX_RANK)) {
        simple.reduced = loop->program->stages > 0;
        simple.size[0] = 1;
        steps_as[simple.rank++] = -1;
    }
    for (int at = 0; at < count; at++) {
        if (at == 0 || !can_merge(task, dim[at - 1], dim[at])) {
            simple.reduced |= (unsigned)is_reduced(task, dim[at]) << simple.rank;
            simple.size[simple.rank++] = 1;
        }
        simple.size[simple.rank - 1] *= loop->size[dim[at]];
        steps_as[simple.rank - 1] = dim[at];
    }

    for (int i = 0; i < operand_count(task); i++) {
        ty_operand *operand = &task->operand[i];
        int64_t stride[TY_MAX_RANK];
        for (int d = 0; d < simple.rank; d++)
            stride[d] = steps_as[d] < 0 || operand->kind == TY_ABSENT ? 0 : operand->stride[steps_as[d]];
        for (int d = 0; d < simple.rank; d++)
            operand->stride[d] = stride[d];
    }
    *loop = simple;
}
