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

/* The dimension with the longest stride that is at most `stride`, or -1. */
static int dim_within(const queue *q, int64_t stride)
{
    int at = q->count - 1;
    while (at >= 0 && q->link->stride[q->dim[at]] > stride)
        at--;
    return at < 0 ? -1 : q->dim[at];
}

/* Adds dimension d of the late loop, in parts that each run along one dimension of the early loop. `last` is
 * how far along those the space goes. */
static bool follow_dim(const queue *early, const ty_task *late, int64_t stride, int d, ty_space *space,
                       int64_t *last)
{
    for (int64_t taken = 1, size = 0; taken < late->as.loop.size[d]; taken *= size) {
        int at = space->loop.rank, along = stride ? dim_within(early, stride * taken) : 0;
        if (at == TY_MAX_RANK || along < 0 || (stride && stride * taken % early->link->stride[along]))
            return false;
        int64_t scale = stride ? stride * taken / early->link->stride[along] : 0;
        int64_t left = late->as.loop.size[d] / taken, room = early->loop->size[along];
        size = (left - 1) * scale < room ? left : room / scale;
        if (size < 2 || left % size)
            return false;
        last[along] += (size - 1) * scale;
        space->side[0].dim[at] = along;
        space->side[0].scale[at] = scale;
        space->side[1].dim[at] = d;
        space->side[1].scale[at] = taken;
        space->loop.size[space->loop.rank++] = size;
    }
    return true;
}

/* The late loop's positions, if its link names only elements that the early one's does. */
static bool follow_late(const ty_merger *merger, ty_space *space)
{
    const queue early = line_up(merger->early, merger->early_link, true);
    const ty_operand *read = &merger->late->operand[merger->late_link];
    int64_t last[TY_MAX_RANK] = {0}, offset = read->offset - early.link->offset;
    *space = (ty_space){0};
    for (int d = dim_within(&early, offset); d >= 0; d = dim_within(&early, offset)) {
        last[d] = space->side[0].start[d] = offset / early.link->stride[d];
        offset %= early.link->stride[d];
    }
    bool fits = offset == 0 && read->dtype == early.link->dtype;
    for (int d = merger->late->as.loop.rank - 1; fits && d >= 0; d--)
        fits = follow_dim(&early, merger->late, read->stride[d], d, space, last);
    for (int d = 0; d < early.loop->rank; d++)
        fits &= last[d] < early.loop->size[d];
    put_outermost_first(space);
    space->loop.reduced = reduced_by(space, 0, merger->early) | reduced_by(space, 1, merger->late);
    return fits;
}

bool ty_restrict_loop(const ty_task *task, int link, const ty_task *part, int part_link, ty_loop *out)
{
    ty_space space;
    if (!follow_late(&(ty_merger){task, part, link, part_link}, &space))
        return false;
    ty_copy_loop(out, task);
    out->task.as.loop = space.loop;
    out->task.as.loop.program = ty_program_of(task);
    for (int i = 0; i < ty_operands_of(task); i++)
        out->operand[i] = ty_in_space(&space, 0, &task->operand[i]);
    ty_simplify_loop(&out->task);
    return ty_loop_group_size(&out->task) == ty_loop_group_size(task);
}

bool ty_find_space(const ty_merger *merger, ty_space *space)
{
    const ty_task *early = merger->early, *late = merger->late;
    if (ty_loop_positions(early) == 0 || ty_loop_positions(late) == 0)
        return false;
    if (merger->repeats && follow_late(merger, space))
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
    a.offset = merger->side_by_side ? b.offset : a.offset;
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
    moved.offset = operand->offset;
    for (int d = 0; d < TY_MAX_RANK; d++)
        if (space->side[side].start[d])
            moved.offset += space->side[side].start[d] * operand->stride[d];
    for (int d = 0; d < space->loop.rank; d++)
        if (space->side[side].scale[d])
            moved.stride[d] = operand->stride[space->side[side].dim[d]] * space->side[side].scale[d];
    return moved;
}
