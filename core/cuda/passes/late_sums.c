/* Finishing the sums of columns, such as the gradients of biases and of norms' weights, for many layers at
 * once. Each would be a small kernel that the next large one waits for. The results meet in one buffer, from
 * which one more step hands them out just before the first is needed. */
#include "backend/builder.h"
#include "backend/transfer.h"
#include "cuda/loop/loop.h"
#include "cuda/passes/passes.h"
#include "graph/groups.h"

#include <stdlib.h>

#define FEWEST_LOOPS 3 /* fewer would not pay for the steps that are added */
#define MOST_ADJOINING 8

/* Copies that wait to be placed. */
typedef struct {
    ty_graph *graph;
    ty_group *copies;
    int count;
    int deadline; /* the position of the first step that needs one */
} handout;

static const ty_program *summing_program(void)
{
    int mark = ty_pool_mark();
    ty_builder *builder = ty_new_builder();
    const ty_program *program = NULL;
    if (builder) {
        int value = ty_emit_load(builder, TY_FLOAT32, 0);
        ty_emit_store(builder, 0, ty_emit(builder, TY_REDUCE_SUM, TY_FLOAT32, 0, value, -1, -1));
        program = ty_finish_program(builder, 1, 1);
    }
    ty_pool_drain(mark);
    return program;
}

static ty_operand operand_in(const ty_buffer *buffer, ty_dtype dtype, int64_t offset)
{
    return (ty_operand){.view = {buffer->storage, offset, dtype}, .kind = TY_MEMORY};
}

static int deadline_with(int deadline, const ty_step *step, int output)
{
    int next = ty_next_use(step->buffer[output], step->position);
    return TY_MIN(deadline, next);
}

/* Adds the copy of what `step` would have written to `output`. */
static void owe_copy(handout *h, ty_operand from, const ty_step *step, int output)
{
    ty_loop *copy = &h->copies[h->count].loop;
    h->copies[h->count].source = NULL;
    h->copies[h->count++].placed = false;
    copy->operand[0] = from;
    copy->operand[1] = step->task.operand[output];
    copy->operand[0].stride[0] = copy->operand[1].stride[0] = 1;
    copy->task = (ty_task){TY_KERNEL_LOOP, step->task.device, "copy", 1, 1, copy->operand};
    copy->task.as.loop =
        (ty_loop_parameters){ty_copy_program(from.dtype), 1, 0, {step->task.as.loop.size[1]}};
}

/* `reason` may be NULL, or a step to go in front of them. */
static void hand_out(handout *h, const ty_task *reason)
{
    ty_step *named = h->count ? ty_new_step(h->graph, &h->copies[0].loop.task, NULL, NULL) : NULL;
    if (named)
        ty_insert_groups(h->graph, h->copies, h->count, named, h->deadline);
    if (named && reason)
        ty_insert_step(h->graph, ty_new_step(h->graph, reason, NULL, NULL), h->deadline);
    h->count = 0;
}

static bool is_dense_row(const ty_task *task, int i)
{
    return task->operand[i].stride[0] == 0 && task->operand[i].stride[1] == 1 &&
           ty_is_float(task->operand[i].dtype);
}

/* ---- Loops over rows, whose blocks each leave a row of partial sums ---- */

static bool is_sum(const ty_task *task, int output)
{
    return ty_program_of(task)->summed_outputs >> (output - task->input_count) & 1;
}

/* The rows that it would leave, or 0. */
static int parts_of(const ty_step *step)
{
    if (!ty_is_loop(step) || !ty_is_cuda_step(step) || !ty_program_of(&step->task)->summed_outputs ||
        step->task.as.loop.parts)
        return 0;
    const ty_task *task = &step->task;
    const ty_program *program = ty_program_of(task);
    for (const ty_instruction *at = program->code; at < program->code + program->count; at++)
        if (at->opcode == TY_STORE_SUM &&
            (at->type != TY_FLOAT32 || !is_dense_row(task, task->input_count + at->index)))
            return 0;
    return ty_cuda_summing_blocks(task);
}

/* Finds the loops like `first` that run before any of their sums is needed. Returns how many sums they have.
 */
static int find_like_loops(handout *h, ty_step *first, ty_step **loops, int *count)
{
    int sums = 0, parts = parts_of(first);
    for (int at = first->position; at < h->deadline && sums + TY_MAX_LOOP_OPERANDS <= TY_MOST_GROUPS; at++) {
        ty_step *step = h->graph->order[at];
        if (parts_of(step) != parts || step->task.device != first->task.device ||
            step->task.as.loop.size[1] != first->task.as.loop.size[1])
            continue;
        loops[(*count)++] = step;
        for (int o = step->task.input_count; o < ty_operands_of(&step->task); o++)
            if (is_sum(&step->task, o))
                h->deadline = deadline_with(h->deadline, step, o), sums++;
    }
    return sums;
}

static void gather_parts(handout *h, ty_step *first)
{
    ty_step *loops[TY_MOST_GROUPS];
    int count = 0, parts = parts_of(first), sums = find_like_loops(h, first, loops, &count);
    if (count < FEWEST_LOOPS)
        return;
    ty_device *device = first->task.device;
    int64_t columns = first->task.as.loop.size[1];
    ty_buffer *partial = ty_new_buffer(h->graph, device, (size_t)(columns * sums * parts) * sizeof(float));
    ty_buffer *total = ty_new_buffer(h->graph, device, (size_t)(columns * sums) * sizeof(float));
    for (int i = 0; i < count && !ty_failure(); i++) {
        ty_loop loop;
        ty_copy_loop(&loop, &loops[i]->task);
        loop.task.as.loop.parts = parts;
        for (int o = loop.task.input_count; o < ty_operands_of(&loop.task); o++)
            if (is_sum(&loop.task, o)) {
                loop.operand[o] = operand_in(partial, TY_FLOAT32, columns * parts * h->count);
                loop.operand[o].stride[1] = 1;
                owe_copy(h, operand_in(total, TY_FLOAT32, columns * h->count), loops[i], o);
            }
        ty_replace_step(h->graph, loops[i], ty_new_step(h->graph, &loop.task, loops[i], NULL));
    }
    if (ty_failure())
        return;
    ty_operand operand[] = {operand_in(partial, TY_FLOAT32, 0), operand_in(total, TY_FLOAT32, 0)};
    operand[0].stride[0] = columns * parts, operand[1].stride[0] = operand[0].stride[1] = columns;
    operand[0].stride[2] = operand[1].stride[2] = 1;
    ty_task task = {TY_KERNEL_LOOP, device, "column_sums", 1, 1, operand};
    task.as.loop = (ty_loop_parameters){summing_program(), 3, 2, {sums, parts, columns}};
    hand_out(h, &task);
}

/* ---- Sums of columns that lie side by side, as the gradients of q, k and v do ---- */

static bool is_plain_sum(const ty_step *step)
{
    if (!ty_is_loop(step) || !ty_is_cuda_step(step))
        return false;
    const ty_task *task = &step->task;
    return task->as.loop.rank == 2 && task->as.loop.reduced == 1 && task->input_count == 1 &&
           task->output_count == 1 && step->buffer[0] && step->buffer[0] != step->buffer[1] &&
           !ty_is_scattered(task, 0) && !ty_is_scattered(task, 1) && task->operand[0].stride[1] == 1 &&
           task->operand[0].stride[0] > task->as.loop.size[1] && is_dense_row(task, 1);
}

/* The later step's result may then be handed out at any time after the first has run. */
static bool can_share_kernel(const ty_step *first, const ty_step *step)
{
    const ty_task *a = &first->task, *b = &step->task;
    return is_plain_sum(step) && ty_program_of(a) == ty_program_of(b) &&
           step->buffer[0] == first->buffer[0] &&
           ty_next_use(step->buffer[1], first->position) == step->position &&
           a->as.loop.size[0] == b->as.loop.size[0] && a->operand[0].stride[0] == b->operand[0].stride[0] &&
           a->operand[0].dtype == b->operand[0].dtype && a->operand[1].dtype == b->operand[1].dtype &&
           !ty_written_between(first->buffer[0], first->position, step->position);
}

/* Widens `joint`, which starts as the loop of row[0], by the later loops that adjoin it. Returns how many it
 * stands for. */
static int find_adjoining(const handout *h, ty_step **row, ty_loop *joint, int *deadline)
{
    const ty_buffer *input = row[0]->buffer[0];
    int64_t *start = &joint->operand[0].offset, *width = &joint->task.as.loop.size[1];
    int count = 1, last = row[0]->position;
    *deadline = deadline_with(h->deadline, row[0], 1);
    for (int i = 0; i < input->use_count && count < MOST_ADJOINING; i++) {
        ty_step *step = input->uses[i].step;
        if (step->position <= row[0]->position || step->position >= *deadline ||
            !can_share_kernel(row[0], step) || deadline_with(*deadline, step, 1) <= last)
            continue;
        int64_t own_start = step->task.operand[0].offset, own_width = step->task.as.loop.size[1];
        if (own_start != *start + *width && own_start + own_width != *start)
            continue;
        *start = TY_MIN(*start, own_start), *width += own_width;
        *deadline = deadline_with(*deadline, step, 1), last = TY_MAX(last, step->position);
        row[count++] = step;
        i = -1;
    }
    return count;
}

static void join_adjoining(handout *h, ty_step *first)
{
    ty_step *row[MOST_ADJOINING] = {first};
    ty_loop joint;
    ty_copy_loop(&joint, &first->task);
    int deadline = 0, count = find_adjoining(h, row, &joint, &deadline);
    ty_dtype dtype = joint.operand[1].dtype;
    ty_buffer *total = count < 2 ? NULL
                                 : ty_new_buffer(h->graph, first->task.device,
                                                 (size_t)joint.task.as.loop.size[1] * ty_dtype_size(dtype));
    if (!total)
        return;
    h->deadline = deadline;
    for (int i = 0; i < count; i++)
        owe_copy(h, operand_in(total, dtype, row[i]->task.operand[0].offset - joint.operand[0].offset),
                 row[i], 1);
    for (int i = 1; i < count; i++)
        ty_remove_step(h->graph, row[i]);
    joint.operand[1].storage = total->storage;
    joint.operand[1].offset = 0;
    ty_replace_step(h->graph, first, ty_new_step(h->graph, &joint.task, first, NULL));
}

void ty_gather_late_sums(ty_graph *graph)
{
    handout h = {graph, malloc(TY_MOST_GROUPS * sizeof(ty_group))};
    for (int at = 0; h.copies && at < graph->count && !ty_failure(); at++) {
        h.deadline = graph->count;
        if (parts_of(graph->order[at]))
            gather_parts(&h, graph->order[at]);
    }
    h.deadline = graph->count;
    for (int at = 0; h.copies && at <= graph->count && !ty_failure(); at++) {
        if (at == h.deadline || h.count + MOST_ADJOINING > TY_MOST_GROUPS) {
            hand_out(&h, NULL);
            h.deadline = graph->count;
        }
        if (at < graph->count && is_plain_sum(graph->order[at]))
            join_adjoining(&h, graph->order[at]);
    }
    free(h.copies);
}
