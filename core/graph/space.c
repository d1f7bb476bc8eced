#include "graph/space.h"

/* A loop's dimensions, innermost first, as they are used up. */
typedef struct {
    const ty_loop_parameters *loop;
    const ty_operand *link;
    int dim[TY_MAX_RANK];
    int count, next;
    int64_t taken; /* the part of the next dimension that is used up */
} queue;

/* The dimensions along which the link moves, by its stride, or the others. */
static queue line_up(const ty_task *task, int link, bool moving)
{
    queue q = {&task->as.loop, &task->operand[link], .taken = 1};
    for (int d = q.loop->rank - 1; d >= 0; d--) {
        if (q.loop->size[d] == 1 || (q.link->stride[d] != 0) != moving)
            continue;
        int at = q.count++;
        for (; at > 0 && q.link->stride[q.dim[at - 1]] > q.link->stride[d]; at--)
            q.dim[at] = q.dim[at - 1];
        q.dim[at] = d;
    }
    return q;
}

static int64_t remaining(const queue *q)
{
    return q->count ? q->loop->size[q->dim[q->next]] / q->taken : INT64_MAX;
}

static void take(queue *q, int64_t size, ty_space *space, int side)
{
    if (q->count == 0)
        return;
    space->side[side].dim[space->loop.rank] = q->dim[q->next];
    space->side[side].scale[space->loop.rank] = q->taken;
    q->taken *= size;
    if (remaining(q) == 1) {
        q->next++;
        q->taken = 1;
    }
}

/* Adds dimensions that divide those of both queues. A queue that starts empty repeats along them. */
static bool pair_off(queue a, queue b, ty_space *space)
{
    while (a.next < a.count || b.next < b.count) {
        if ((a.count && a.next == a.count) || (b.count && b.next == b.count) ||
            space->loop.rank == TY_MAX_RANK)
            return false;
        int64_t size = TY_MIN(remaining(&a), remaining(&b));
        if ((a.count && remaining(&a) % size) || (b.count && remaining(&b) % size))
            return false;
        take(&a, size, space, 0);
        take(&b, size, space, 1);
        space->loop.size[space->loop.rank++] = size;
    }
    return true;
}

static void put_outermost_first(ty_space *space)
{
    const ty_space reversed = *space;
    for (int d = 0, from = space->loop.rank - 1; from >= 0; d++, from--) {
        space->loop.size[d] = reversed.loop.size[from];
        for (int side = 0; side < 2; side++) {
            space->side[side].dim[d] = reversed.side[side].dim[from];
            space->side[side].scale[d] = reversed.side[side].scale[from];
        }
    }
}

static unsigned reduced_by(const ty_space *space, int side, const ty_task *task)
{
    unsigned reduced = 0;
    for (int d = 0; d < space->loop.rank; d++)
        if (space->side[side].scale[d])
            reduced |= (task->as.loop.reduced >> space->side[side].dim[d] & 1) << d;
    return reduced;
}

/* A flat element-wise loop can be evaluated at whichever of its elements the other one reads. */
static bool follow_reader(const ty_merger *merger, ty_space *space)
{
    const ty_operand *made = &merger->early->operand[merger->early_link];
    const ty_operand *read = &merger->late->operand[merger->late_link];
    if (merger->early->as.loop.rank != 1 || ty_loop_reduces(merger->early) || made->stride[0] != 1)
        return false;
    *space = (ty_space){.loop = merger->late->as.loop};
    int64_t last = space->side[0].shift = read->offset - made->offset;
    for (int d = 0; d < space->loop.rank; d++) {
        space->side[0].scale[d] = read->stride[d];
        space->side[1].dim[d] = d;
        space->side[1].scale[d] = 1;
        last += (space->loop.size[d] - 1) * read->stride[d];
    }
    return space->side[0].shift >= 0 && last < merger->early->as.loop.size[0];
}

bool ty_find_space(const ty_merger *merger, ty_space *space)
{
    const ty_task *early = merger->early, *late = merger->late;
    if (ty_loop_positions(early) == 0 || ty_loop_positions(late) == 0)
        return false;
    if (merger->repeats && follow_reader(merger, space))
        return true;
    *space = (ty_space){0};
    for (int moving = 1; moving >= 0; moving--)
        if (!pair_off(line_up(early, merger->early_link, moving), line_up(late, merger->late_link, moving),
                      space))
            return false;
    put_outermost_first(space);
    unsigned by_early = reduced_by(space, 0, early), by_late = reduced_by(space, 1, late);
    space->loop.reduced = by_early | by_late;
    ty_task joint = {.as.loop = space->loop};
    ty_operand a = ty_in_space(space, 0, &early->operand[merger->early_link]);
    ty_operand b = ty_in_space(space, 1, &late->operand[merger->late_link]);
    return ty_same_elements(&joint, &a, &b) &&
           (!ty_loop_reduces(early) || !ty_loop_reduces(late) || by_early == by_late);
}

ty_operand ty_in_space(const ty_space *space, int side, const ty_operand *operand)
{
    ty_operand moved = {.kind = operand->kind};
    if (operand->kind == TY_ABSENT)
        return moved;
    moved.dtype = operand->dtype;
    if (operand->kind == TY_NUMBER) {
        moved.integer = operand->integer;
        return moved;
    }
    moved.storage = operand->kind == TY_MEMORY ? operand->storage : NULL;
    moved.offset = operand->offset + space->side[side].shift * operand->stride[0];
    for (int d = 0; d < space->loop.rank; d++)
        if (space->side[side].scale[d])
            moved.stride[d] = operand->stride[space->side[side].dim[d]] * space->side[side].scale[d];
    return moved;
}
