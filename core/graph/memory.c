/* The memory plan: buffers whose lives do not meet share the same bytes. */
#include "graph/loops.h"
#include "graph/replay.h"

#include <stdlib.h>
#include <string.h>

#define SMALL_BUFFER (8 << 20)
#define GRACE_STEPS 24
#define SMALL_ARENA (128 << 20)

typedef struct {
    ty_buffer *buffer;
    int first, last; /* steps */
    int64_t bytes;
} life;

static life life_of(ty_buffer *buffer)
{
    ty_lifetime used = ty_lifetime_of(buffer);
    return (life){buffer, used.first, buffer->kept ? INT_MAX : used.last,
                  (int64_t)(TY_MAX(buffer->storage->bytes, 1) + TY_BUFFER_ALIGNMENT - 1) &
                      -TY_BUFFER_ALIGNMENT};
}

static bool can_overwrite(const ty_step *step, int input, int output)
{
    const ty_task *task = &step->task;
    ty_buffer *from = step->buffer[input], *to = step->buffer[output];
    if (!from || from == to || !ty_is_temporary(from) || from->is_carried ||
        from->storage->bytes != to->storage->bytes || life_of(from).last != step->position)
        return false;
    ty_operand written = task->operand[output];
    written.storage = from->storage;
    for (int i = 0; i < ty_operands_of(task); i++) {
        bool is_read_in_step = i < task->input_count && !ty_is_scattered(task, i) &&
                               ty_same_elements(task, &task->operand[i], &written);
        if (step->buffer[i] == from ? !is_read_in_step : step->buffer[i] == to && i != output)
            return false;
    }
    return true;
}

/* The input that a step can write an output over, or -1. */
static int input_under(const ty_step *step, int output, bool concurrent)
{
    ty_buffer *to = step->buffer[output];
    /* Overwriting waits for every other reader, which is not worth it for little memory. */
    if (!ty_is_loop(step) || !to->planned || to->writers[0] != step ||
        (concurrent && to->storage->bytes < SMALL_BUFFER) || !ty_covers_storage(&step->task, output) ||
        life_of(to).first != step->position)
        return -1;
    for (int i = 0; i < step->task.input_count; i++)
        if (can_overwrite(step, i, output))
            return i;
    return -1;
}

void ty_overwrite_in_place(ty_graph *graph, bool concurrent)
{
    for (int at = 0; at < graph->count; at++) {
        ty_step *step = graph->order[at];
        for (int o = step->task.input_count; ty_is_loop(step) && o < ty_operands_of(&step->task); o++) {
            int input = input_under(step, o, concurrent);
            if (input >= 0)
                ty_redirect(step->buffer[input], step->buffer[o], 0, 0);
        }
    }
}

/* Whether the buffer is to take the place of another. */
static bool will_overwrite(const ty_buffer *buffer)
{
    const ty_step *step = buffer->writer_count ? buffer->writers[0] : NULL;
    return ty_is_loop(step) && !ty_use_by(buffer, step)->reads &&
           input_under(step, ty_use_by(buffer, step)->operand, false) >= 0;
}

static life life_under(const ty_graph *graph, ty_buffer *buffer, ty_packing packing)
{
    life l = life_of(buffer);
    if (buffer->is_carried) /* the closing may overwrite it, and the next run then makes it again */
        l.first = 0, l.last = TY_MAX(l.last, graph->count - graph->closing - 1);
    l.first += packing == TY_FORECAST && l.last > l.first && will_overwrite(buffer);
    return l;
}

static bool takes_room(const ty_buffer *buffer, const ty_device *device)
{
    return buffer->planned && !buffer->lent && buffer->storage->device == device;
}

int ty_fullest_moment(const ty_graph *graph, const ty_device *device, ty_packing packing, int64_t *bytes)
{
    int64_t *change = ty_calloc((size_t)graph->count + 1, sizeof *change), live = 0;
    int fullest = 0;
    *bytes = 0;
    for (int i = 0; change && i < graph->buffer_count; i++)
        if (takes_room(graph->buffers[i], device) && graph->buffers[i]->use_count) {
            life l = life_under(graph, graph->buffers[i], packing);
            change[TY_MIN(l.first, graph->count - 1)] += l.bytes;
            change[TY_MIN(l.last, graph->count - 1) + 1] -= l.bytes;
        }
    for (int at = 0; change && at < graph->count; at++)
        if ((live += change[at]) > *bytes)
            *bytes = live, fullest = at;
    free(change);
    return fullest;
}

static int largest_first(const void *a, const void *b)
{
    const life *x = a, *y = b;
    return x->bytes != y->bytes ? (x->bytes < y->bytes) - (x->bytes > y->bytes)
                                : (x->first > y->first) - (x->first < y->first);
}

/* Gives lives[count] the lowest free offset, and files it among those before it, which are by offset. */
static int64_t place(life *lives, int count)
{
    life next = lives[count];
    int64_t offset = 0;
    for (int i = 0; i < count && lives[i].buffer->offset < offset + next.bytes; i++)
        if (lives[i].first <= next.last && next.first <= lives[i].last)
            offset = TY_MAX(offset, lives[i].buffer->offset + lives[i].bytes);
    next.buffer->offset = offset;
    int at = count;
    while (at > 0 && lives[at - 1].buffer->offset > offset)
        at--;
    memmove(lives + at + 1, lives + at, (size_t)(count - at) * sizeof *lives);
    lives[at] = next;
    return offset + next.bytes;
}

size_t ty_plan_memory(ty_graph *graph, const ty_device *device, ty_packing packing)
{
    life *lives = ty_calloc((size_t)graph->buffer_count + 1, sizeof *lives);
    if (!lives)
        return 0;
    int count = 0;
    int64_t unshared = 0;
    for (int i = 0; i < graph->buffer_count; i++) {
        ty_buffer *buffer = graph->buffers[i];
        buffer->offset = buffer->storage->device == device ? -1 : buffer->offset;
        if (!takes_room(buffer, device) || !(buffer->kept || buffer->use_count))
            continue;
        lives[count] = life_under(graph, buffer, packing);
        unshared += lives[count++].bytes;
    }
    for (int i = 0; packing == TY_LOOSE && i < count; i++)
        if (unshared <= SMALL_ARENA)
            lives[i].last = INT_MAX;
        else if (!lives[i].buffer->kept && lives[i].bytes < SMALL_BUFFER)
            lives[i].last += GRACE_STEPS;
    qsort(lives, (size_t)count, sizeof *lives, largest_first);
    int64_t total = 0;
    for (int i = 0; i < count; i++) {
        int64_t end = place(lives, i);
        total = TY_MAX(total, end);
    }
    free(lives);
    return (size_t)total;
}
