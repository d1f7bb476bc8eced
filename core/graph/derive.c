/* Not saving a value for the backward pass, when a loop there reads what it was made from anyway. That loop,
 * the *host*, makes it again: a GELU's gradient also gives the GELU, and a norm's the norm. It costs one more
 * write, which a matmul's arithmetic hides if the host follows one. Other writes are made only if
 * memory is short. */
#include "graph/matmuls.h"
#include "graph/passes.h"
#include "graph/replay.h"

#define LONGEST_CHAIN 3 /* loops between the host's inputs and the value */
#define HIDING_SUM 256  /* terms; with fewer, a GPU's matmul waits for memory */
#define MOST_USES 16
#define NEARBY 24 /* steps between the host and the value's next reader */

typedef struct {
    ty_graph *graph;
    const ty_arena *arena;
    enum { NOT_ASKED, AMPLE, SHORT } memory;
    ty_loop recipe, part, joined;
} deriver;

/* Sizes on both sides of it need kernels for each side. */
static size_t smallest_value(const ty_graph *graph, const ty_device *device)
{
    return ty_is_cpu(device) ? 1 << 20 : graph->sizes_vary ? 16 << 20 : 4 << 20;
}

static bool is_short_of_memory(deriver *d, ty_device *device)
{
    if (d->memory == NOT_ASKED) {
        int64_t live = 0;
        ty_fullest_moment(d->graph, device, TY_TIGHT, &live);
        d->memory = (size_t)live > ty_room_for_arena(d->arena, device) ? SHORT : AMPLE;
    }
    return d->memory == SHORT;
}

/* The position of the use that ends the buffer's longest wait, or -1 if no wait is long. */
static int end_of_wait(const ty_buffer *buffer)
{
    int end = -1, longest = NEARBY / 2;
    for (int i = 0; i < buffer->use_count; i++) {
        int position = buffer->uses[i].step->position, before = -1;
        for (int k = 0; k < buffer->use_count; k++)
            if (buffer->uses[k].step->position < position)
                before = TY_MAX(before, buffer->uses[k].step->position);
        if (before >= 0 && position - before > longest)
            longest = position - before, end = position;
    }
    return end;
}

static int direct_input(const ty_task *task, const ty_buffer *buffer)
{
    int input = ty_find_input(task, 0, buffer->storage);
    return input < 0 || ty_is_scattered(task, input) ? -1 : input;
}

/* A loop that writes just this buffer, as its writer did, and could still do so near `position`. */
static bool loop_for(const ty_buffer *buffer, int position, ty_loop *out)
{
    const ty_step *writer = ty_only_writer(buffer);
    if (!ty_is_loop(writer) || ty_program_of(&writer->task)->checks ||
        !ty_inputs_last_until(writer, position + NEARBY + 1))
        return false;
    const ty_task *task = &writer->task;
    int output = ty_find_output(task, buffer->storage);
    return ty_covers_storage(task, output) && ty_trim_loop(task, 1U << (output - task->input_count), out);
}

static bool is_read_near(const ty_buffer *buffer, int position)
{
    for (int i = 0; i < buffer->use_count; i++)
        if (ty_is_loop(buffer->uses[i].step) && buffer->uses[i].step->position >= position - NEARBY / 2)
            return true;
    return false;
}

/* Works back from the buffer to values that are still in use. Returns the input for the largest, or -1. */
static int write_recipe(deriver *d, const ty_buffer *buffer, int position)
{
    const ty_task *recipe = &d->recipe.task;
    if (!loop_for(buffer, position, &d->recipe))
        return -1;
    for (int length = 1;; length++) {
        int largest = -1, gone = -1;
        for (int i = 0; i < recipe->input_count; i++) {
            if (ty_operand_bytes(recipe, i) <= (int64_t)buffer->storage->bytes / 16)
                continue;
            gone = is_read_near(ty_find_buffer(d->graph, recipe->operand[i].storage), position) ? gone : i;
            largest =
                largest < 0 || ty_operand_bytes(recipe, i) > ty_operand_bytes(recipe, largest) ? i : largest;
        }
        if (gone < 0)
            return largest >= 0 && !ty_is_scattered(recipe, largest) ? largest : -1;
        const ty_buffer *source = ty_find_buffer(d->graph, recipe->operand[gone].storage);
        if (length == LONGEST_CHAIN || ty_is_scattered(recipe, gone) ||
            !loop_for(source, position, &d->part) ||
            !ty_merge_loops(&(ty_merger){&d->part.task, recipe, d->part.task.input_count, gone}, &d->joined))
            return -1;
        ty_copy_loop(&d->recipe, &d->joined.task);
    }
}

static bool follows_matmul(const ty_step *host)
{
    for (int i = 0; i < host->task.input_count && !ty_loop_reduces(&host->task); i++) {
        const ty_step *writer = host->buffer[i] ? ty_only_writer(host->buffer[i]) : NULL;
        if (ty_is_matmul(writer) && writer->position >= host->position - NEARBY / 2 &&
            (ty_is_cpu(host->task.device) || ty_matmul_length(&writer->task) >= HIDING_SUM))
            return true;
    }
    return false;
}

static bool is_read_by_others(const ty_buffer *buffer, const ty_step *host, int position)
{
    for (int i = 0; i < buffer->use_count; i++)
        if (buffer->uses[i].step != host && buffer->uses[i].step->position >= position)
            return true;
    return false;
}

/* Gives the host the recipe, and the buffer's readers from `position` on its result. */
static bool move_in(deriver *d, ty_buffer *buffer, ty_step *host, int position)
{
    ty_graph *graph = d->graph;
    ty_buffer *copy = ty_new_buffer(graph, buffer->storage->device, buffer->storage->bytes);
    if (!copy)
        return false;
    d->recipe.operand[d->recipe.task.input_count].storage = copy->storage;
    ty_step *step = ty_new_step(graph, &d->recipe.task, ty_only_writer(buffer), NULL);
    d->recipe.operand[d->recipe.task.input_count].storage = buffer->storage;
    ty_insert_step(graph, step, position);
    if (ty_failure() || ty_redirect(buffer, copy, 0, position + 1))
        return false;
    if (!ty_can_join(graph, step, host)) {
        ty_remove_step(graph, step);
        ty_redirect(copy, buffer, 0, 0);
        return false;
    }
    for (int i = d->joined.task.input_count; i < ty_operands_of(&d->joined.task); i++)
        if (d->joined.operand[i].storage == buffer->storage)
            d->joined.operand[i].storage = copy->storage;
    ty_join(graph, step, host, ty_new_step(graph, &d->joined.task, step, host));
    return true;
}

static bool try_host(deriver *d, ty_buffer *buffer, ty_step *host, ty_merger merger, int position)
{
    const ty_task *joined = &d->joined.task;
    merger.early_kept = is_read_by_others(buffer, host, position);
    if (!ty_merge_loops(&merger, &d->joined) || direct_input(joined, buffer) >= 0 ||
        ty_loop_positions(joined) != ty_loop_positions(&host->task) ||
        ty_loop_group_size(joined) != ty_loop_group_size(&host->task))
        return false;
    int64_t bytes = (int64_t)buffer->storage->bytes, added = ty_traffic(joined) - ty_traffic(&host->task);
    bool is_free = added <= 0 || follows_matmul(host);
    return added <= bytes + bytes / 8 && (is_free || is_short_of_memory(d, host->task.device)) &&
           move_in(d, buffer, host, TY_MIN(position, host->position));
}

static void derive(deriver *d, ty_buffer *buffer)
{
    int position = end_of_wait(buffer), link = position < 0 ? -1 : write_recipe(d, buffer, position);
    const ty_buffer *source = link < 0 ? NULL : ty_find_buffer(d->graph, d->recipe.operand[link].storage);
    for (int at = position - NEARBY / 2; source && at < TY_MIN(position + NEARBY, d->graph->count); at++) {
        ty_step *host = d->graph->order[at];
        if (!ty_is_loop(host))
            continue;
        ty_merger merger = {&d->recipe.task, &host->task, link, direct_input(&host->task, source)};
        if (merger.late_link >= 0 && try_host(d, buffer, host, merger, position))
            return;
    }
}

/* The last first, since a value's host may read the one before it. */
void ty_derive_saved_values(ty_graph *graph, const ty_arena *arena)
{
    int mark = ty_pool_mark();
    deriver *d = ty_pool_calloc(1, sizeof *d);
    for (int i = graph->buffer_count - 1; i >= 0 && !ty_failure(); i--) {
        ty_buffer *buffer = graph->buffers[i];
        d->graph = graph, d->arena = arena;
        if (ty_is_temporary(buffer) && buffer->use_count <= MOST_USES &&
            buffer->storage->bytes >= smallest_value(graph, buffer->storage->device))
            derive(d, buffer);
    }
    ty_pool_drain(mark);
    ty_remove_dead_work(graph);
}
