/* Steps, buffers, and who uses what. */
#include "graph/graph.h"

#include <stdlib.h>
#include <string.h>

#define LONGEST_PARTS 240

void ty_free_graph(ty_graph *graph)
{
    for (ty_step *step = graph->newest, *older = NULL; step; step = older) {
        older = step->older;
        free(step);
    }
    for (int i = 0; i < graph->buffer_count; i++) {
        ty_storage_release(graph->buffers[i]->storage);
        free(graph->buffers[i]->uses);
        free(graph->buffers[i]->writers);
        free(graph->buffers[i]);
    }
    free(graph->buffers);
    free(graph->order);
    ty_index_free(&graph->numbers);
    *graph = (ty_graph){0};
}

/* ---- Buffers ---- */

ty_buffer *ty_find_buffer(const ty_graph *graph, const ty_storage *storage)
{
    /* The index keeps the addresses of storages that buffers have given up. */
    int number = ty_index_get(&graph->numbers, storage);
    return number >= 0 && graph->buffers[number]->storage == storage ? graph->buffers[number] : NULL;
}

ty_buffer *ty_buffer_of(ty_graph *graph, ty_storage *storage)
{
    ty_buffer *buffer = ty_find_buffer(graph, storage);
    if (buffer ||
        !ty_grow(&graph->buffers, graph->buffer_count, &graph->buffer_capacity, sizeof(ty_buffer *)))
        return buffer;
    buffer = ty_calloc(1, sizeof *buffer);
    if (!buffer || !ty_index_put(&graph->numbers, storage, graph->buffer_count)) {
        free(buffer);
        return NULL;
    }
    *buffer =
        (ty_buffer){.storage = ty_storage_retain(storage), .planned = ty_is_planned(storage), .offset = -1};
    graph->buffers[graph->buffer_count++] = buffer;
    return buffer;
}

ty_buffer *ty_new_buffer(ty_graph *graph, ty_device *device, size_t bytes)
{
    ty_storage *storage = ty_storage_wrap(device, NULL, bytes, NULL, NULL);
    ty_buffer *buffer = storage ? ty_buffer_of(graph, storage) : NULL;
    ty_storage_release(storage);
    return buffer;
}

/* ---- Uses. A buffer may have very many, so few of these go through them all ---- */

const ty_use *ty_use_by(const ty_buffer *buffer, const ty_step *step)
{
    for (int i = 0; step && step->position >= 0 && i < ty_operands_of(&step->task); i++)
        if (step->buffer[i] == buffer)
            return step->use_number[i] < 0 ? NULL : &buffer->uses[step->use_number[i]];
    return NULL;
}

int ty_writers_before(const ty_buffer *buffer, int position)
{
    int low = 0;
    for (int high = buffer->writer_count; low < high;) {
        int middle = (low + high) / 2;
        if (buffer->writers[middle]->position < position)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

/* A step notes all its uses of a buffer in a row. */
static void note_use(ty_step *step, int operand, bool reads, bool writes)
{
    ty_buffer *buffer = step->buffer[operand];
    if (!ty_grow(&buffer->uses, buffer->use_count, &buffer->use_capacity, sizeof(ty_use)) ||
        (writes &&
         !ty_grow(&buffer->writers, buffer->writer_count, &buffer->writer_capacity, sizeof(ty_step *))))
        return;
    if (buffer->use_count == 0 || buffer->uses[buffer->use_count - 1].step != step) {
        step->use_number[operand] = buffer->use_count;
        buffer->uses[buffer->use_count++] = (ty_use){step, operand};
    }
    ty_use *use = &buffer->uses[buffer->use_count - 1];
    if (writes && !use->writes) {
        int at = ty_writers_before(buffer, step->position);
        memmove(buffer->writers + at + 1, buffer->writers + at,
                (size_t)(buffer->writer_count++ - at) * sizeof(ty_step *));
        buffer->writers[at] = step;
    }
    buffer->reader_count += reads && !use->reads;
    use->reads |= reads;
    use->writes |= writes;
}

/* Of the one buffer, or of all for NULL. */
static void note_uses(ty_step *step, const ty_buffer *only)
{
    const ty_task *task = &step->task;
    for (int i = 0; i < ty_operands_of(task); i++) {
        int output = i - task->input_count;
        bool is_put =
            output >= 0 && ty_is_loop(step) && task->as.loop.program->indirect_outputs >> output & 1;
        if (step->buffer[i] && (!only || step->buffer[i] == only))
            note_use(step, i, output < 0 || is_put, output >= 0);
    }
}

static void drop_use(ty_buffer *buffer, int number)
{
    ty_use use = buffer->uses[number];
    if (use.writes) {
        int at = ty_writers_before(buffer, use.step->position);
        memmove(buffer->writers + at, buffer->writers + at + 1,
                (size_t)(--buffer->writer_count - at) * sizeof(ty_step *));
    }
    buffer->reader_count -= use.reads;
    ty_use moved = buffer->uses[number] = buffer->uses[--buffer->use_count];
    moved.step->use_number[moved.operand] = number;
    use.step->use_number[use.operand] = -1;
}

static void point_operands(ty_step *step, const ty_buffer *from, ty_buffer *to, ty_storage *storage,
                           int64_t shift)
{
    for (int i = 0; i < ty_operands_of(&step->task); i++)
        if (step->buffer[i] == from) {
            ty_operand *operand = &step->task.operand[i];
            step->buffer[i] = to;
            operand->storage = storage;
            operand->offset += shift / (int64_t)ty_dtype_size(operand->dtype);
        }
}

ty_status ty_rehouse_buffer(ty_graph *graph, ty_buffer *buffer, ty_storage *storage, int64_t shift)
{
    if (!storage || !ty_index_put(&graph->numbers, storage, ty_index_get(&graph->numbers, buffer->storage)))
        return ty_failure();
    for (int i = 0; i < buffer->use_count; i++)
        point_operands(buffer->uses[i].step, buffer, buffer, storage, shift);
    ty_storage_release(buffer->storage);
    buffer->storage = ty_storage_retain(storage);
    return TY_OK;
}

ty_status ty_redirect(ty_buffer *from, ty_buffer *to, int64_t shift, int position)
{
    for (int i = from->use_count - 1; i >= 0; i--) {
        ty_step *step = from->uses[i].step;
        if (step->position < position)
            continue;
        const ty_use *earlier = ty_use_by(to, step);
        if (earlier)
            drop_use(to, (int)(earlier - to->uses));
        drop_use(from, i);
        point_operands(step, from, to, to->storage, shift);
        note_uses(step, to);
    }
    return ty_failure();
}

ty_step *ty_writer_before(const ty_buffer *buffer, int position)
{
    int count = ty_writers_before(buffer, position);
    return count ? buffer->writers[count - 1] : NULL;
}

ty_step *ty_only_writer(const ty_buffer *buffer)
{
    const ty_use *use =
        buffer->planned && buffer->writer_count == 1 ? ty_use_by(buffer, buffer->writers[0]) : NULL;
    return use && !use->reads ? use->step : NULL;
}

bool ty_written_between(const ty_buffer *buffer, int first, int last)
{
    const ty_step *writer = ty_writer_before(buffer, last);
    return writer && writer->position > first;
}

bool ty_inputs_last_until(const ty_step *step, int position)
{
    for (int i = 0; i < step->task.input_count; i++)
        if (step->buffer[i] && ty_written_between(step->buffer[i], step->position - 1, position))
            return false;
    return true;
}

int ty_next_use(const ty_buffer *buffer, int position)
{
    int next = INT_MAX;
    for (int i = 0; i < buffer->use_count; i++)
        if (buffer->uses[i].step->position > position)
            next = TY_MIN(next, buffer->uses[i].step->position);
    return next;
}

bool ty_is_written(const ty_buffer *buffer)
{
    return buffer->writer_count > 0;
}

static bool is_read_by(const ty_buffer *buffer, const ty_step *step)
{
    const ty_use *use = ty_use_by(buffer, step);
    return use && use->reads;
}

bool ty_seen_elsewhere(const ty_buffer *buffer, const ty_step *a, const ty_step *b)
{
    return !ty_is_temporary(buffer) ||
           buffer->reader_count > is_read_by(buffer, a) + (b != a && is_read_by(buffer, b));
}

/* ---- Steps ---- */

static bool lists_name(const ty_text *list, const char *name, size_t length)
{
    for (const char *at = list->data; at && *at; at += strcspn(at, " "), at += *at == ' ')
        if (strcspn(at, " ") == length && strncmp(at, name, length) == 0)
            return true;
    return false;
}

static void add_names(ty_text *list, const char *names)
{
    for (const char *at = names; *at && list->length < LONGEST_PARTS; at += *at == ' ') {
        size_t length = strcspn(at, " ");
        if (!lists_name(list, at, length))
            ty_append(list, "%s%.*s", list->length ? " " : "", (int)length, at);
        at += length;
    }
}

/* One block holds the step and its lists. */
ty_step *ty_new_step(ty_graph *graph, const ty_task *task, const ty_step *first, const ty_step *second)
{
    ty_text joined = {0};
    const char *parts = first ? first->parts : task->name;
    if (second) {
        ty_append(&joined, "%s", parts);
        add_names(&joined, second->parts);
        parts = joined.data;
    }
    size_t count = (size_t)ty_operands_of(task), letters = ty_failure() ? 0 : strlen(parts) + 1;
    size_t lists = (count + 1) * (sizeof(ty_operand) + sizeof(ty_buffer *) + sizeof(int));
    ty_step *step = letters ? ty_calloc(1, sizeof *step + lists + letters) : NULL;
    char *own_parts = step ? memcpy((char *)(step + 1) + lists, parts, letters) : NULL;
    free(joined.data);
    if (!step)
        return NULL;
    *step = (ty_step){*task, .parts = own_parts, .position = -1, .older = graph->newest};
    step->task.operand = (ty_operand *)(step + 1);
    step->buffer = (ty_buffer **)(step->task.operand + count + 1);
    step->use_number = (int *)(step->buffer + count + 1);
    graph->newest = step;
    for (size_t i = 0; i < count && !ty_failure(); i++) {
        step->task.operand[i] = task->operand[i];
        step->use_number[i] = -1;
        if (task->operand[i].kind == TY_MEMORY)
            step->buffer[i] = ty_buffer_of(graph, task->operand[i].storage);
    }
    return ty_failure() ? NULL : step;
}

static void place_step(ty_graph *graph, ty_step *step, int position)
{
    graph->order[position] = step;
    step->position = position;
    note_uses(step, NULL);
}

ty_status ty_append_task(ty_graph *graph, const ty_task *task)
{
    if (graph->count == TY_MAX_STEPS)
        return ty_fail(TY_ERR_COMPILE,
                       "a compiled function can run at most %d kernels; compile the body of the loop instead",
                       TY_MAX_STEPS);
    ty_step *step = ty_new_step(graph, task, NULL, NULL);
    if (step && ty_grow(&graph->order, graph->count, &graph->capacity, sizeof(ty_step *))) {
        place_step(graph, step, graph->count);
        if (ty_failure()) { /* the steps before it still run, and its buffers may not know of it */
            ty_remove_step(graph, step);
            return ty_failure();
        }
        graph->count++;
        graph->recorded++;
    }
    return ty_failure();
}

void ty_remove_step(ty_graph *graph, ty_step *step)
{
    for (int i = 0; i < ty_operands_of(&step->task); i++)
        if (step->use_number[i] >= 0)
            drop_use(step->buffer[i], step->use_number[i]);
    graph->order[step->position] = NULL;
    step->position = -1;
}

void ty_insert_step(ty_graph *graph, ty_step *step, int position)
{
    if (!step || !ty_grow(&graph->order, graph->count, &graph->capacity, sizeof(ty_step *)))
        return;
    for (int at = graph->count++; at > position; at--) {
        graph->order[at] = graph->order[at - 1];
        if (graph->order[at])
            graph->order[at]->position = at;
    }
    place_step(graph, step, position);
}

void ty_replace_step(ty_graph *graph, ty_step *old, ty_step *step)
{
    if (!step)
        return;
    int position = old->position;
    ty_remove_step(graph, old);
    place_step(graph, step, position);
}

void ty_squeeze_in_step(ty_graph *graph, const ty_step *next, ty_step *step)
{
    int gap = next->position;
    while (gap >= 0 && graph->order[gap])
        gap--;
    if (!step || gap < 0) {
        ty_insert_step(graph, step, next->position);
        return;
    }
    for (; gap + 1 < next->position; gap++) {
        graph->order[gap] = graph->order[gap + 1];
        graph->order[gap]->position = gap;
    }
    place_step(graph, step, gap);
}

void ty_compact_graph(ty_graph *graph)
{
    int count = 0;
    for (int i = 0; i < graph->count; i++)
        if (graph->order[i]) {
            graph->order[count] = graph->order[i];
            graph->order[count]->position = count;
            count++;
        }
    graph->count = count;
    for (ty_step **link = &graph->newest; *link;) {
        ty_step *step = *link;
        if (step->position >= 0) {
            link = &step->older;
        } else {
            *link = step->older;
            free(step);
        }
    }
}

ty_lifetime ty_lifetime_of(const ty_buffer *buffer)
{
    ty_lifetime life = {INT_MAX, -1};
    for (int i = 0; i < buffer->use_count; i++) {
        life.first = TY_MIN(life.first, buffer->uses[i].step->position);
        life.last = TY_MAX(life.last, buffer->uses[i].step->position);
    }
    return life;
}
