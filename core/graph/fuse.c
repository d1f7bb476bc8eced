/* Choosing which loops to join. */
#include "graph/passes.h"

#define LONGEST_ROW 131072 /* beyond this a row is read from memory again at each stage */
#define ENOUGH_ROWS 32
#define NEARBY 48 /* steps between loops that only share an input; joining them moves one */

/* Whether a group stays close at hand from one stage to the next. */
static bool stays_resident(const ty_task *task)
{
    int64_t positions = ty_loop_positions(task), group = ty_loop_group_size(task);
    return positions <= TY_SMALL_LOOP || (ty_reduces_rows(task) && group <= LONGEST_ROW &&
                                          (group <= TY_SMALL_LOOP || positions / group >= ENOUGH_ROWS));
}

/* How often a loop goes over its groups. */
static int count_passes(const ty_task *task)
{
    const ty_program *program = ty_program_of(task);
    int passes = TY_MAX(program->stages, 1);
    for (int i = 0; i < program->count; i++) {
        const ty_instruction *at = &program->code[i];
        if (!ty_is_write(at->opcode))
            continue;
        const ty_operand *output = &task->operand[task->input_count + at->index];
        for (int d = 0; d < task->as.loop.rank; d++)
            if (task->as.loop.reduced >> d & 1 && (output->stride[d] || at->opcode != TY_STORE))
                passes = TY_MAX(passes, at->stage + 1);
    }
    return passes;
}

static bool pays(const ty_task *early, const ty_task *late, const ty_task *joined)
{
    int64_t positions = ty_loop_positions(joined);
    if (positions <= TY_SMALL_LOOP)
        return true;
    /* Work that was done once would be done for each position that it is broadcast to. */
    if (ty_loop_positions(early) < positions / ty_loop_group_size(joined))
        return false;
    /* An element-wise loop that wrote along one order would now write across it. */
    if (!ty_loop_reduces(joined) &&
        joined->as.loop.rank > TY_MAX(early->as.loop.rank, late->as.loop.rank) + 1)
        return false;
    return stays_resident(joined) || count_passes(joined) <= TY_MAX(count_passes(early), count_passes(late));
}

static bool try_fusing(ty_graph *graph, ty_step *early, int early_link, ty_step *late, int late_link)
{
    ty_merger merger = {&early->task, &late->task, early_link, late_link};
    for (int i = 0; i < early->task.output_count; i++) {
        const ty_buffer *buffer = early->buffer[early->task.input_count + i];
        bool is_passed_on = false;
        for (int k = 0; k < late->task.input_count; k++)
            is_passed_on |= late->buffer[k] == buffer;
        if (ty_seen_elsewhere(buffer, late, NULL) || !is_passed_on || ty_only_writer(buffer) != early ||
            !ty_covers_storage(&early->task, early->task.input_count + i))
            merger.early_kept |= 1U << i;
    }
    ty_loop joined;
    if (!ty_merge_loops(&merger, &joined) || !pays(&early->task, &late->task, &joined.task) ||
        (ty_program_of(&early->task)->checks && !ty_program_of(&joined.task)->checks) ||
        !ty_can_join(graph, early, late))
        return false;
    ty_join(graph, early, late, ty_new_step(graph, &joined.task, early, late));
    return !ty_failure();
}

static bool fuse_through(ty_graph *graph, ty_step *early, ty_step *late, int input, bool written)
{
    const ty_task *task = &early->task;
    for (int i = written ? task->input_count : 0; i < (written ? ty_operands_of(task) : task->input_count);
         i++)
        if (early->buffer[i] == late->buffer[input] && !ty_is_scattered(task, i) &&
            try_fusing(graph, early, i, late, input))
            return true;
    return false;
}

static bool is_link(const ty_step *step, int input)
{
    return step->buffer[input] && !ty_is_scattered(&step->task, input);
}

/* A chain of element-wise loops, in which nothing else sees what is passed on. */
static bool is_chain(const ty_step *early, const ty_step *late, int input)
{
    return !ty_loop_reduces(&early->task) && !ty_loop_reduces(&late->task) &&
           !ty_seen_elsewhere(late->buffer[input], early, late);
}

/* The latest writer goes first: an earlier one is likelier to have a path to `late` through it. */
static bool fuse_with_writer(ty_graph *graph, ty_step *late, bool across_reductions)
{
    for (int before = late->position; before > 0;) {
        ty_step *latest = NULL;
        int link = 0;
        for (int i = 0; i < late->task.input_count; i++) {
            ty_step *writer = is_link(late, i) ? ty_writer_before(late->buffer[i], late->position) : NULL;
            if (!ty_is_loop(writer) || writer->position >= before ||
                (latest && writer->position < latest->position))
                continue;
            if (writer != latest || ty_operand_bytes(&late->task, i) > ty_operand_bytes(&late->task, link))
                link = i;
            latest = writer;
        }
        if (!latest)
            return false;
        before = latest->position;
        if ((across_reductions || is_chain(latest, late, link)) &&
            fuse_through(graph, latest, late, link, true))
            return true;
    }
    return false;
}

static bool fuse_with_sibling(ty_graph *graph, ty_step *late)
{
    int64_t positions = ty_loop_positions(&late->task);
    for (int i = 0; i < late->task.input_count; i++) {
        const ty_buffer *buffer = late->buffer[i];
        if (!is_link(late, i) || (positions > TY_SMALL_LOOP && ty_operand_bytes(&late->task, i) < positions))
            continue;
        bool by_position = buffer->use_count > NEARBY;
        for (int k = 0; k < (by_position ? TY_MIN(NEARBY, late->position) : buffer->use_count); k++) {
            const ty_use *use =
                by_position ? ty_use_by(buffer, graph->order[late->position - 1 - k]) : &buffer->uses[k];
            ty_step *other = use ? use->step : NULL;
            int distance = other ? late->position - other->position : 0;
            if (distance > 0 && distance <= NEARBY && ty_is_loop(other) &&
                ty_loop_positions(&other->task) == positions && fuse_through(graph, other, late, i, false))
                return true;
        }
    }
    return false;
}

void ty_fuse_loops(ty_graph *graph, bool across_reductions)
{
    for (int at = 0; at < graph->count && !ty_failure(); at++)
        for (ty_step *step = graph->order[at]; ty_is_loop(step); step = graph->newest)
            if (!fuse_with_writer(graph, step, across_reductions) &&
                !(across_reductions && fuse_with_sibling(graph, step)))
                break;
    ty_compact_graph(graph);
}
