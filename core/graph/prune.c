/* Removing steps whose results nobody reads, or that another step already has. */
#include "base/hash.h"
#include "graph/passes.h"

#include <stdlib.h>
#include <string.h>

#define MOST_NAMESAKES 16 /* earlier steps with the same key that one is compared with */

static bool is_read_after(const ty_buffer *buffer, int position)
{
    if (!ty_is_temporary(buffer))
        return true;
    for (int i = buffer->use_count - 1; buffer->reader_count && i >= 0; i--)
        if (buffer->uses[i].reads && buffer->uses[i].step->position > position)
            return true;
    return false;
}

static void prune_step(ty_graph *graph, ty_step *step)
{
    const ty_task *task = &step->task;
    /* A bad label is an error even where the loss goes unused. */
    if (task->kernel == TY_KERNEL_EXTERNAL || (ty_is_loop(step) && ty_program_of(task)->checks))
        return;
    ty_outputs wanted = 0;
    int wanted_count = 0;
    for (int i = 0; i < task->output_count; i++) {
        const ty_buffer *buffer = step->buffer[task->input_count + i];
        if (buffer && is_read_after(buffer, step->position)) {
            wanted |= 1U << i % TY_MAX_LOOP_OPERANDS;
            wanted_count++;
        }
    }
    ty_loop trimmed;
    if (wanted_count == 0)
        ty_remove_step(graph, step);
    else if (ty_is_loop(step) && wanted_count < task->output_count && ty_trim_loop(task, wanted, &trimmed))
        ty_replace_step(graph, step, ty_new_step(graph, &trimmed.task, step, NULL));
}

void ty_remove_dead_work(ty_graph *graph)
{
    for (int at = graph->count - 1; at >= 0 && !ty_failure(); at--)
        if (graph->order[at])
            prune_step(graph, graph->order[at]);
    ty_compact_graph(graph);
}

/* ---- Repeated work ---- */

static bool same_matmul(const ty_matmul_parameters *a, const ty_matmul_parameters *b)
{
    bool is_same = a->alpha == b->alpha && a->beta == b->beta && a->tf32 == b->tf32 &&
                   a->prologue == b->prologue && a->epilogue == b->epilogue &&
                   a->further_factors == b->further_factors && a->further_terms == b->further_terms &&
                   a->b_format == b->b_format && a->groups == b->groups;
    for (int i = 0; is_same && i < a->further_terms; i++)
        is_same = a->term_scale[i] == b->term_scale[i];
    return is_same;
}

static bool same_parameters(const ty_task *a, const ty_task *b)
{
    if (a->kernel != b->kernel || a->input_count != b->input_count || a->output_count != b->output_count)
        return false;
    if (a->kernel == TY_KERNEL_MATMUL)
        return same_matmul(&a->as.matmul, &b->as.matmul);
    if (a->kernel != TY_KERNEL_LOOP) /* padding can only hide a match */
        return a->kernel != TY_KERNEL_EXTERNAL &&
               memcmp((const char *)&a->as, (const char *)&b->as, sizeof a->as) == 0;
    const ty_loop_parameters *x = &a->as.loop, *y = &b->as.loop;
    return x->program == y->program && x->rank == y->rank && x->reduced == y->reduced &&
           memcmp(x->size, y->size, (size_t)x->rank * sizeof *x->size) == 0;
}

static bool same_operand(const ty_task *task, const ty_operand *a, const ty_operand *b)
{
    if (task->kernel == TY_KERNEL_LOOP || a->kind != TY_MEMORY || b->kind != TY_MEMORY)
        return ty_same_elements(task, a, b);
    return ty_same_view(&a->view, &b->view);
}

static bool repeats(const ty_step *early, const ty_step *late)
{
    const ty_task *task = &late->task;
    if (early->position >= late->position || !same_parameters(&early->task, task))
        return false;
    for (int i = 0; i < ty_operands_of(task); i++) {
        const ty_buffer *first = early->buffer[i], *second = late->buffer[i];
        ty_operand operand = task->operand[i];
        if (first && second && i >= task->input_count) {
            if (ty_only_writer(first) != early || ty_only_writer(second) != late || second->kept ||
                first->storage->bytes != second->storage->bytes)
                return false;
            operand.storage = first->storage;
        }
        if (!same_operand(task, &early->task.operand[i], &operand))
            return false;
    }
    for (int i = 0; i < task->input_count; i++)
        if (late->buffer[i] && ty_written_between(late->buffer[i], early->position, late->position))
            return false;
    return true;
}

/* Equal for steps that repeat each other, and seldom for others. NULL if the step reads no memory. */
static const void *key_of(const ty_step *step)
{
    const ty_task *task = &step->task;
    uintptr_t what = ty_is_loop(step) ? (uintptr_t)ty_program_of(task) : task->kernel;
    uint64_t hash = ty_hash(&what, sizeof what, 0);
    hash = ty_is_loop(step) ? ty_hash(task->as.loop.size, (size_t)task->as.loop.rank * sizeof(int64_t), hash)
                            : hash;
    bool reads_memory = false;
    for (int i = 0; i < task->input_count; i++) {
        const ty_operand *x = &task->operand[i];
        const int64_t words[] = {(intptr_t)step->buffer[i], x->kind == TY_NUMBER ? x->integer : x->offset};
        hash = x->kind == TY_ABSENT ? hash : ty_hash(words, sizeof words, hash);
        reads_memory |= step->buffer[i] != NULL;
    }
    return reads_memory ? (const void *)(uintptr_t)(hash | 1) : NULL; // NOLINT(performance-no-int-to-ptr)
}

/* `earlier` leads from each step to the last one before it with the same key. */
static ty_step *find_twin(const ty_graph *graph, const ty_step *step, ty_index *latest, int *earlier)
{
    const void *key = key_of(step);
    int at = earlier[step->position] = key ? ty_index_get(latest, key) : -1;
    for (int tries = 0; at >= 0 && tries < MOST_NAMESAKES; at = earlier[at], tries++)
        if (repeats(graph->order[at], step))
            return graph->order[at];
    if (key)
        ty_index_put(latest, key, step->position);
    return NULL;
}

void ty_remove_repeated_work(ty_graph *graph)
{
    ty_index latest = {0};
    int *earlier = ty_calloc((size_t)graph->count + 1, sizeof *earlier);
    for (int at = 0; at < graph->count && !ty_failure(); at++) {
        ty_step *step = graph->order[at], *twin = step ? find_twin(graph, step, &latest, earlier) : NULL;
        if (!twin)
            continue;
        ty_remove_step(graph, step);
        for (int i = step->task.input_count; i < ty_operands_of(&step->task); i++)
            if (step->buffer[i])
                ty_redirect(step->buffer[i], twin->buffer[i], 0, 0);
    }
    free(earlier);
    ty_index_free(&latest);
}

/* ---- Copies ---- */

static bool is_plain_copy(const ty_step *step)
{
    const ty_task *task = &step->task;
    if (!ty_is_loop(step) || task->input_count != 1 || task->output_count != 1 || !step->buffer[0])
        return false;
    const ty_operand *from = &task->operand[0], *to = &task->operand[1];
    const ty_instruction *load = ty_program_of(task)->code;
    for (int i = 1; i < ty_program_of(task)->count - 1; i++)
        if (load[i].opcode != TY_NARROW || load[i].index != to->dtype) /* what joined copies leave */
            return false;
    return !ty_program_of(task)->indirect_outputs && load->opcode == TY_LOAD && from->dtype == to->dtype &&
           load->type == ty_math_dtype(to->dtype) && task->as.loop.rank == 1 && !task->as.loop.reduced &&
           from->stride[0] == to->stride[0] && ty_covers_storage(task, 1);
}

static bool only_stores(const ty_step *writer, const ty_buffer *buffer)
{
    if (!ty_is_loop(writer) || ty_use_by(buffer, writer)->reads ||
        ty_program_of(&writer->task)->indirect_outputs || ty_program_of(&writer->task)->summed_outputs)
        return false;
    for (int i = writer->task.input_count; i < ty_operands_of(&writer->task); i++)
        if (writer->buffer[i] == buffer && writer->task.operand[i].dtype != TY_FLOAT32)
            return false;
    return true;
}

/* Has the loops that write a buffer in pieces, as for a `cat`, round them at once if it is only read by a
 * cast. */
static void narrow_pieces(ty_graph *graph, ty_step *cast)
{
    ty_buffer *from = cast->buffer[0], *to = cast->buffer[1];
    ty_dtype dtype = cast->task.operand[1].dtype;
    if (!from || from->writer_count < 2 || cast->task.operand[0].dtype != TY_FLOAT32 || !ty_is_half(dtype) ||
        !ty_is_temporary(from) || from->use_count != from->writer_count + 1 || ty_only_writer(to) != cast ||
        ty_written_between(from, cast->position, INT_MAX))
        return;
    for (int w = 0; w < from->writer_count; w++)
        if (!only_stores(from->writers[w], from))
            return;
    ty_remove_step(graph, cast);
    while (from->writer_count && !ty_failure()) {
        ty_step *writer = from->writers[from->writer_count - 1];
        ty_loop loop;
        ty_copy_loop(&loop, &writer->task);
        for (int i = loop.task.input_count; i < ty_operands_of(&loop.task); i++)
            if (writer->buffer[i] == from)
                loop.operand[i].storage = to->storage, loop.operand[i].dtype = dtype;
        ty_replace_step(graph, writer, ty_new_step(graph, &loop.task, writer, NULL));
    }
}

void ty_remove_copies(ty_graph *graph)
{
    for (int at = 0; at < graph->count && !ty_failure(); at++) {
        ty_step *step = graph->order[at];
        if (step && ty_flat_opcode(&step->task) == TY_LOAD && step->task.input_count == 1)
            narrow_pieces(graph, step);
        if (!graph->order[at] || !is_plain_copy(step) || ty_only_writer(step->buffer[1]) != step)
            continue;
        ty_buffer *from = step->buffer[0], *to = step->buffer[1];
        int64_t shift = step->task.operand[0].offset * (int64_t)ty_dtype_size(step->task.operand[0].dtype);
        if (ty_written_between(from, at, INT_MAX))
            continue;
        if (!to->kept &&
            shift % TY_BUFFER_ALIGNMENT == 0) { /* the copy may have been made for its alignment */
            ty_remove_step(graph, step);
            ty_redirect(to, from, shift, 0);
        } else if (ty_is_temporary(from) && from->storage->bytes == to->storage->bytes) {
            ty_remove_step(graph, step);
            ty_redirect(from, to, 0, 0);
        }
    }
}
