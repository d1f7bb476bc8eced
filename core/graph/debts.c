/* Putting off the gradients that an update would write in passing: clipped, or at their full width. Few
 * programs look at them, so the steps that write them form the graph's closing, which a run leaves as a debt.
 */
#include "graph/groups.h"
#include "graph/replay.h"

#include <pthread.h>
#include <stdlib.h>

/* ---- The pass ---- */

static bool is_named_by_other_group(const ty_step *step, int output)
{
    for (int i = 0; i < ty_operands_of(&step->task); i++)
        if (step->buffer[i] == step->buffer[output] &&
            (i < step->task.input_count ? ty_group_of(&step->task, i) != ty_group_of(&step->task, output)
                                        : i != output))
            return true;
    return false;
}

static bool can_wait(const ty_step *step, int output)
{
    const ty_buffer *buffer = step->buffer[output];
    return buffer->planned && buffer->kept && !buffer->is_result &&
           ty_next_use(buffer, step->position) == INT_MAX && !is_named_by_other_group(step, output);
}

/* Only the arena is sure to stay as the step finds it. */
static bool inputs_last(const ty_graph *graph, const ty_step *step, const ty_task *part)
{
    for (int i = 0; i < part->input_count; i++) {
        if (part->operand[i].kind != TY_MEMORY ||
            part->operand[i].storage == part->operand[part->input_count].storage)
            continue;
        const ty_buffer *buffer = ty_find_buffer(graph, part->operand[i].storage);
        if (!buffer->planned || ty_written_between(buffer, step->position - 1, graph->count))
            return false;
    }
    return true;
}

/* Moves an output of a group to `later`, and returns its bytes; or 0. */
static int64_t split_group(const ty_graph *graph, const ty_step *step, int number, ty_group *now,
                           ty_group *later)
{
    ty_loop whole;
    ty_copy_loop(&whole, &now->loop.task);
    int count = whole.task.output_count, first = step->task.input_count + number * count;
    int64_t length = whole.task.as.loop.size[0];
    whole.task.as.loop.size[0] = TY_MAX(length, 2); /* as in ty_merge_groups */
    for (int o = 0; count > 1 && o < count; o++)
        if (can_wait(step, first + o) && ty_trim_loop(&whole.task, 1U << o, &later->loop) &&
            inputs_last(graph, step, &later->loop.task) &&
            ty_trim_loop(&whole.task, ~(1U << o), &now->loop)) {
            now->loop.task.as.loop.size[0] = later->loop.task.as.loop.size[0] = length;
            return ty_operand_bytes(&step->task, first + o);
        }
    return 0;
}

static void split_step(ty_graph *graph, ty_step *step)
{
    int count = ty_group_count(&step->task);
    int64_t saved = 0;
    ty_group *now = ty_groups_of(&step->task), *later = ty_groups_of(&step->task);
    for (int g = 0; now && later && g < count; g++) {
        int64_t bytes = split_group(graph, step, g, &now[g], &later[g]);
        later[g].placed = !bytes;
        saved += bytes;
    }
    if (saved >= TY_LAUNCH_BYTES && !ty_failure()) {
        graph->closing += ty_insert_groups(graph, later, count, step, graph->count);
        ty_place_groups(graph, now, count, step);
    }
    free(now), free(later);
}

void ty_put_off_gradients(ty_graph *graph)
{
    for (int at = 0; at < graph->count - graph->closing && !ty_failure(); at++) {
        ty_step *step = graph->order[at];
        int others = graph->count - graph->closing;
        if (step->task.kernel == TY_KERNEL_EACH && !step->task.as.each.program->stages &&
            step->task.as.each.program->output_count > 1 && step->task.as.each.groups <= TY_MOST_GROUPS)
            split_step(graph, step);
        at += graph->count - graph->closing - others; /* past the steps that were put in */
    }
    ty_compact_graph(graph);
}

/* ---- The debt, which may outlive the graph. Those who hold it hold the arena too. ---- */

typedef struct {
    ty_debt base;
    pthread_mutex_t lock;
    int count, next; /* it is paid when they are equal */
    ty_task task[];
} closing_debt;

static ty_status settle(ty_debt *base)
{
    closing_debt *debt = (closing_debt *)base;
    pthread_mutex_lock(&debt->lock);
    while (debt->next < debt->count && !ty_failure()) {
        const ty_task *task = &debt->task[debt->next];
        debt->next += !ty_execute(
            task, &(ty_execution){task->device, ty_current_stream(task->device), .replayed = true});
    }
    pthread_mutex_unlock(&debt->lock);
    return ty_failure();
}

static void destroy(ty_debt *base)
{
    closing_debt *debt = (closing_debt *)base;
    for (ty_task *task = debt->task; task < debt->task + debt->count; task++) {
        for (int i = 0; i < ty_operands_of(task); i++)
            ty_storage_release(task->operand[i].kind == TY_MEMORY ? task->operand[i].storage : NULL);
        free(task->operand);
    }
    pthread_mutex_destroy(&debt->lock);
    free(debt);
}

ty_debt *ty_debt_of_closing(const ty_graph *graph)
{
    closing_debt *debt = ty_calloc(1, sizeof *debt + (size_t)graph->closing * sizeof(ty_task));
    if (!debt)
        return NULL;
    debt->base = (ty_debt){1, settle, destroy};
    pthread_mutex_init(&debt->lock, NULL);
    for (int at = graph->count - graph->closing; at < graph->count; at++) {
        ty_task task = graph->order[at]->task;
        task.operand = ty_calloc((size_t)ty_operands_of(&task), sizeof(ty_operand));
        if (!task.operand)
            break;
        for (int i = 0; i < ty_operands_of(&task); i++) {
            task.operand[i] = graph->order[at]->task.operand[i];
            ty_storage_retain(task.operand[i].kind == TY_MEMORY ? task.operand[i].storage : NULL);
        }
        debt->task[debt->count++] = task;
    }
    debt->next = debt->count;
    return &debt->base;
}

bool ty_set_debt_due(ty_debt *base, bool is_due)
{
    closing_debt *debt = (closing_debt *)base;
    bool was_untouched = debt->next == 0;
    debt->next = is_due ? 0 : debt->count;
    return was_untouched;
}
