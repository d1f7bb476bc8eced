/* Computing a value again where it is needed, when that moves fewer bytes than storing it. */
#include "graph/passes.h"

#define MOST_READERS 4
#define FREE_ON_CPU 32 /* positions at which costly work takes no longer than starting a loop */

/* Scattered loads are too slow to make several times over. */
static bool transposes(const ty_task *task)
{
    for (int i = 0; i < ty_operands_of(task); i++)
        if (task->operand[i].kind == TY_MEMORY && task->operand[i].stride[task->as.loop.rank - 1] > 1)
            return ty_loop_positions(task) > TY_SMALL_LOOP;
    return false;
}

/* Makes `reader`, which runs at `position`, compute what it would load from the buffer. */
static bool compute_instead(const ty_buffer *buffer, ty_loop *reader, int position)
{
    const ty_step *writer = ty_writer_before(buffer, position);
    if (!ty_can_repeat(writer) || !ty_inputs_last_until(writer, position))
        return false;
    const ty_task *task = &writer->task;
    ty_merger merger = {task, &reader->task, .repeats = true};
    merger.early_link = ty_find_output(task, buffer->storage);
    ty_loop merged;
    for (int tries = reader->task.input_count; tries >= 0; tries--) {
        merger.late_link = ty_find_input(&reader->task, 0, buffer->storage);
        if (merger.late_link < 0)
            return true;
        if (!ty_merge_loops(&merger, &merged))
            return false;
        int64_t free_positions = ty_is_cpu(task->device) ? FREE_ON_CPU : TY_SMALL_LOOP;
        if (!ty_is_cheap(task) && ty_loop_positions(&merged.task) > free_positions)
            return false;
        if (transposes(task) && ty_loop_positions(&merged.task) > ty_loop_positions(task))
            return false;
        ty_copy_loop(reader, &merged.task);
    }
    return false;
}

/* Drops inputs that follow cheaply from the others, such as a ReLU's result beside its batch norm's input. */
static void drop_derived_inputs(const ty_graph *graph, ty_loop *loop, int position)
{
    ty_loop trial;
    for (int i = 0; i < loop->task.input_count; i++) {
        int64_t bytes = ty_operand_bytes(&loop->task, i);
        if (bytes < TY_SMALL_LOOP)
            continue;
        ty_copy_loop(&trial, &loop->task);
        if (compute_instead(ty_find_buffer(graph, loop->operand[i].storage), &trial, position) &&
            ty_traffic(&trial.task) < ty_traffic(&loop->task) - bytes / 2) {
            ty_copy_loop(loop, &trial.task);
            i = -1;
        }
    }
}

/* The bytes that joining two steps would save, where the first passes the buffer to the second. */
static int64_t saved_by_fusing(const ty_step *writer, const ty_step *reader, const ty_buffer *buffer)
{
    if (!ty_is_loop(writer))
        return 0;
    const ty_task *early = &writer->task, *late = &reader->task;
    ty_merger merger = {early, late, ty_find_output(early, buffer->storage),
                        ty_find_input(late, 0, buffer->storage), TY_ALL_OUTPUTS};
    if (!ty_seen_elsewhere(buffer, reader, NULL))
        merger.early_kept &= ~(1U << (merger.early_link - early->input_count));
    ty_loop joined;
    if (!ty_merge_loops(&merger, &joined))
        return 0;
    return ty_traffic(early) + ty_traffic(late) - ty_traffic(&joined.task) + TY_LAUNCH_BYTES;
}

static void inline_into_readers(ty_graph *graph, ty_step *writer, ty_loop *loops)
{
    const ty_buffer *buffer = writer->buffer[writer->task.input_count];
    ty_step *readers[MOST_READERS];
    int count = 0;
    int64_t stored = ty_traffic(&writer->task) + TY_LAUNCH_BYTES, inlined = 0, saved = 0;
    for (int i = 0; i < buffer->use_count; i++) {
        ty_step *reader = buffer->uses[i].step;
        if (reader == writer)
            continue;
        if (count == MOST_READERS || !ty_is_loop(reader))
            return;
        ty_copy_loop(&loops[count], &reader->task);
        if (!compute_instead(buffer, &loops[count], reader->position))
            return;
        drop_derived_inputs(graph, &loops[count], reader->position);
        if (!compute_instead(buffer, &loops[count],
                             reader->position)) /* a derived input may have needed it */
            return;
        stored += ty_traffic(&reader->task);
        inlined += ty_traffic(&loops[count].task);
        saved = TY_MAX(saved, saved_by_fusing(writer, reader, buffer));
        readers[count++] = reader;
    }
    /* Beside several readers, a loop that feeds the writer could take it along instead. */
    for (int i = 0; count > 1 && i < writer->task.input_count; i++)
        if (writer->buffer[i])
            saved =
                TY_MAX(saved, saved_by_fusing(ty_only_writer(writer->buffer[i]), writer, writer->buffer[i]));
    if (inlined > stored - saved)
        return;
    for (int i = 0; i < count; i++)
        ty_replace_step(graph, readers[i], ty_new_step(graph, &loops[i].task, writer, readers[i]));
    ty_remove_step(graph, writer);
}

void ty_inline_loops(ty_graph *graph)
{
    int mark = ty_pool_mark();
    ty_loop *loops = ty_pool_calloc(MOST_READERS, sizeof *loops);
    for (int at = 0; loops && at < graph->count && !ty_failure(); at++) {
        ty_step *step = graph->order[at];
        if (!ty_can_repeat(step) || step->task.output_count != 1)
            continue;
        const ty_buffer *buffer = step->buffer[step->task.input_count];
        if (ty_is_temporary(buffer) && ty_only_writer(buffer) == step)
            inline_into_readers(graph, step, loops);
    }
    ty_pool_drain(mark);
}
