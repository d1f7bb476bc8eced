/* Buffers that are written in pieces, as by `cat`, padding and the gradients of slices.
 *
 * A reader is cut at the seams, each part computes what it would load, and parts of one size run side by side
 * in one loop. So no position has to test which piece it is in, and every load stays a vector. */
#include "backend/transfer.h"
#include "graph/passes.h"

#define MOST_PIECES 8
#define MOST_READERS 4
#define SHORTEST_RUN 16 /* elements; memory is no cheaper in shorter ones */

/* Piece i has the elements whose offset, modulo the period, is from seam[i] to just before seam[i + 1]. */
typedef struct {
    ty_buffer *buffer;
    ty_dtype dtype;
    int64_t length, period, seam[MOST_PIECES + 1];
    int count;
    int64_t written; /* elements, counting each write */
} pieces;

/* What takes the place of one reader. */
typedef struct {
    ty_step *step;
    ty_loop loop[MOST_PIECES];
    int count;
} replacement;

/* ---- Finding the seams ---- */

static bool add_seam(pieces *p, int64_t seam)
{
    int at = 0;
    while (p->seam[at] < seam)
        at++;
    if (p->seam[at] == seam)
        return true;
    if (p->count == MOST_PIECES)
        return false;
    for (int i = ++p->count; i > at; i--)
        p->seam[i] = p->seam[i - 1];
    p->seam[at] = seam;
    return true;
}

/* How many elements the operand takes in a row, at a distance of `stride` from each other. */
static int64_t run_of(const ty_task *task, const ty_operand *operand, int64_t stride)
{
    for (int d = 0; d < task->as.loop.rank; d++)
        if (task->as.loop.size[d] > 1 && operand->stride[d] == stride)
            return task->as.loop.size[d] * run_of(task, operand, stride * task->as.loop.size[d]);
    return 1;
}

/* False unless the output takes the same run of each period. */
static bool add_seams(pieces *p, const ty_task *task, const ty_operand *output)
{
    int64_t run = run_of(task, output, 1), periods = ty_loop_positions(task) / run;
    p->written += run * periods;
    if (output->dtype != p->dtype || periods == 0 || p->length % periods)
        return false;
    if (run == p->length)
        return true;
    if (p->count == 1)
        p->seam[1] = p->period = p->length / periods;
    return p->period * periods == p->length && run_of(task, output, p->period) == periods &&
           output->offset + run <= p->period && add_seam(p, output->offset) &&
           add_seam(p, output->offset + run);
}

/* False unless loops that do nothing else write the buffer in pieces, before anything else reads it. */
static bool find_pieces(ty_buffer *buffer, ty_dtype dtype, pieces *p)
{
    int64_t length = (int64_t)(buffer->storage->bytes / ty_dtype_size(dtype));
    *p = (pieces){buffer, dtype, length, length, {0, length}, 1};
    bool fits = buffer->planned && buffer->writer_count <= 2 * MOST_PIECES;
    for (int w = 0; fits && w < buffer->writer_count; w++) {
        const ty_step *writer = buffer->writers[w];
        const ty_task *task = &writer->task;
        fits = ty_can_repeat(writer);
        for (int i = task->input_count; fits && i < ty_operands_of(task); i++)
            fits = writer->buffer[i] == buffer && add_seams(p, task, &task->operand[i]);
    }
    for (int i = 0; fits && i < buffer->use_count; i++)
        fits = buffer->uses[i].writes || buffer->uses[i].step->position > ty_last_writer(buffer)->position;
    return fits && p->count > 1;
}

/* A loop that copies the pieces from `first` to just before `end` onto themselves. */
static void copy_in_place(const pieces *p, int first, int end, ty_loop *out)
{
    ty_operand part = {.kind = TY_MEMORY};
    part.view = (ty_view){p->buffer->storage, p->seam[first], p->dtype, .stride = {p->period, 1}};
    out->operand[0] = out->operand[1] = part;
    out->task = (ty_task){TY_KERNEL_LOOP, part.storage->device, ty_last_writer(p->buffer)->task.name, 1, 1,
                          out->operand};
    out->task.as.loop = (ty_loop_parameters){
        ty_copy_program(p->dtype), 2, 0, {p->length / p->period, p->seam[end] - p->seam[first]}};
}

/* ---- Computing pieces where they are read ---- */

static void rename_inputs(ty_loop *loop, const ty_storage *from, ty_storage *to)
{
    for (int i = 0; (i = ty_find_input(&loop->task, i, from)) >= 0; i++)
        loop->operand[i].storage = to;
}

/* Makes the loop compute what it would load from one output. False if a load takes more than that. */
static bool compute_output(const ty_task *writer, int output, ty_loop *loop)
{
    ty_loop merged;
    for (int i = 0; (i = ty_find_input(&loop->task, i, writer->operand[output].storage)) >= 0; i++) {
        if (!ty_may_meet(writer, output, &loop->task, i))
            continue;
        if (!ty_merge_loops(&(ty_merger){writer, &loop->task, output, i, .repeats = true}, &merged))
            return false;
        ty_copy_loop(loop, &merged.task);
        i = -1;
    }
    return true;
}

/* Goes back through the writers, since one that adds to the buffer loads what an earlier one left. */
static bool compute_from_writers(const ty_buffer *buffer, ty_loop *loop)
{
    static ty_storage earlier; /* keeps such loads apart from those that the writer itself serves */
    ty_loop writer;
    for (int w = buffer->writer_count - 1; w >= 0; w--) {
        ty_copy_loop(&writer, &buffer->writers[w]->task);
        rename_inputs(&writer, buffer->storage, &earlier);
        for (int i = writer.task.input_count; i < ty_operands_of(&writer.task); i++)
            if (!compute_output(&writer.task, i, loop))
                return false;
        rename_inputs(loop, &earlier, buffer->storage);
    }
    return ty_find_input(&loop->task, 0, buffer->storage) < 0;
}

static void add_part(replacement *r, const ty_task *part)
{
    ty_loop both;
    for (int i = 0; i < r->count && !ty_loop_reduces(part) && part->output_count; i++) {
        const ty_task *other = &r->loop[i].task;
        ty_merger merger = {
            other, part, other->input_count, part->input_count, TY_ALL_OUTPUTS, .side_by_side = true};
        if (ty_loop_positions(other) == ty_loop_positions(part) && ty_merge_loops(&merger, &both)) {
            ty_copy_loop(&r->loop[i], &both.task);
            return;
        }
    }
    ty_copy_loop(&r->loop[r->count++], part);
}

static bool plan_replacement(const pieces *p, const ty_task *reader, replacement *r)
{
    int link = ty_find_input(reader, 0, p->buffer->storage);
    r->count = 0;
    if (ty_loop_positions(reader) > p->length)
        return false;
    if (!ty_covers_storage(reader, link)) {
        ty_copy_loop(&r->loop[r->count++], reader);
        return compute_from_writers(p->buffer, r->loop);
    }
    ty_loop piece, part;
    for (int i = 0; i < p->count; i++) {
        copy_in_place(p, i, i + 1, &piece);
        if (ty_failure() || ty_program_of(reader)->indirect_outputs ||
            !ty_restrict_loop(reader, link, &piece.task, 0, &part) || !compute_from_writers(p->buffer, &part))
            return false;
        add_part(r, &part.task);
    }
    return true;
}

/* ---- Choosing ---- */

/* Whether the writers would find the same inputs if they ran just after the step. */
static bool can_wait_for(const ty_buffer *buffer, const ty_step *step)
{
    for (int w = 0; w < buffer->writer_count; w++) {
        const ty_step *writer = buffer->writers[w];
        for (int i = 0; i < writer->task.input_count; i++)
            if (writer->buffer[i] && writer->buffer[i] != buffer &&
                ty_written_between(writer->buffer[i], writer->position, step->position + 1))
                return false;
    }
    return true;
}

static int64_t cost_of(const ty_task *task)
{
    return ty_traffic(task) + TY_LAUNCH_BYTES;
}

static int64_t cost_of_replacement(const pieces *p, const replacement *r)
{
    int64_t cost = 0, periods = p->length / p->period;
    for (int i = 0; i < r->count; i++) {
        const ty_task *task = &r->loop[i].task;
        int64_t run = TY_MAX(ty_loop_positions(task) / periods, 1);
        cost += r->count > 1 && run < SHORTEST_RUN ? ty_traffic(task) / run * SHORTEST_RUN + TY_LAUNCH_BYTES
                                                   : cost_of(task);
    }
    return cost;
}

/* `saved` is what the steps that go cost beside the writers. */
static bool replace_if_cheaper(ty_graph *graph, const pieces *p, replacement *r, int count, int64_t saved)
{
    ty_step *writers[2 * MOST_PIECES];
    int writer_count = p->buffer->writer_count;
    for (int w = 0; w < writer_count; w++) {
        writers[w] = p->buffer->writers[w];
        saved += cost_of(&writers[w]->task);
    }
    for (int i = 0; i < count; i++)
        saved -= cost_of_replacement(p, &r[i]);
    if (saved <= 0)
        return false;
    const ty_step *names = writers[0];
    for (int w = 1; w < writer_count && names; w++)
        names = ty_new_step(graph, &writers[w]->task, names, writers[w]);
    for (int w = 0; w < writer_count; w++)
        if (writers[w] != r->step)
            ty_remove_step(graph, writers[w]);
    for (; count > 0; count--, r++) {
        for (int i = 1; i < r->count; i++)
            ty_squeeze_in_step(graph, r->step, ty_new_step(graph, &r->loop[i].task, names, r->step));
        ty_replace_step(graph, r->step, ty_new_step(graph, &r->loop[0].task, names, r->step));
    }
    return true;
}

static bool move_into_readers(ty_graph *graph, const pieces *p, replacement *r)
{
    const ty_buffer *buffer = p->buffer;
    int64_t cost = 0, positions = 0;
    int count = 0;
    for (int i = 0; i < buffer->use_count; i++) {
        ty_step *reader = buffer->uses[i].step;
        if (buffer->uses[i].writes)
            continue;
        if (count == MOST_READERS || !ty_is_loop(reader) || !can_wait_for(buffer, reader) ||
            !plan_replacement(p, &reader->task, &r[count]))
            return false;
        r[count++].step = reader;
        cost += cost_of(&reader->task);
        positions += ty_loop_positions(&reader->task);
    }
    for (int w = 0; positions > TY_MAX(p->length, TY_SMALL_LOOP) && w < buffer->writer_count; w++)
        if (!ty_is_cheap(&buffer->writers[w]->task))
            return false;
    return count > 0 && replace_if_cheaper(graph, p, r, count, cost);
}

/* Writes each piece once, as a reader that copied the buffer onto itself would. */
static bool regroup_writers(ty_graph *graph, const pieces *p, replacement *r)
{
    ty_loop whole;
    copy_in_place(p, 0, p->count, &whole);
    r->step = ty_last_writer(p->buffer);
    return !ty_failure() && p->buffer->writer_count > 1 && can_wait_for(p->buffer, r->step) &&
           plan_replacement(p, &whole.task, r) && replace_if_cheaper(graph, p, r, 1, 0);
}

void ty_fuse_pieces(ty_graph *graph, ty_pieces_scope scope)
{
    int mark = ty_pool_mark();
    replacement *r = NULL;
    for (int at = 0; at < graph->count && !ty_failure(); at++) {
        ty_step *step = graph->order[at];
        int output = step ? step->task.input_count : 0;
        pieces p;
        if (!ty_can_repeat(step) || ty_last_writer(step->buffer[output]) != step ||
            !find_pieces(step->buffer[output], step->task.operand[output].dtype, &p))
            continue;
        bool is_overwritten = p.written > p.length;
        if (scope == TY_OVERWRITTEN_PIECES && !is_overwritten)
            continue;
        r = r ? r : ty_pool_calloc(MOST_READERS, sizeof *r);
        if (r && ((ty_is_temporary(p.buffer) && move_into_readers(graph, &p, r)) ||
                  ((scope == TY_ALL_PIECES || is_overwritten) && regroup_writers(graph, &p, r))))
            at = TY_MAX(at - MOST_READERS * MOST_PIECES, -1); /* steps have moved up to make room */
    }
    ty_pool_drain(mark);
    ty_compact_graph(graph);
}
