/* Passes for matmuls of a few rows, as in decoding, where a kernel costs more to start than to run. */
#include "backend/special.h"
#include "cuda/passes/passes.h"
#include "graph/matmuls.h"

#define MOST_READERS 16 /* of a buffer, that are looked at */

static bool is_matvec(const ty_step *step)
{
    return ty_is_cuda_step(step) && ty_is_matmul(step) && step->buffer[TY_MATMUL_A] &&
           !step->task.as.matmul.groups &&
           (ty_matmul_rows(&step->task) <= TY_FEW_ROWS || step->task.as.matmul.b_format);
}

/* ---- Matmuls that share an input, as one ---- */

static bool join_pair(ty_graph *graph, ty_step *early, ty_step *late, ty_matmul_draft *draft)
{
    const ty_task *both[] = {&early->task, &late->task};
    const ty_operand *x = both[0]->operand, *y = both[1]->operand;
    if (both[0]->as.matmul.b_format != both[1]->as.matmul.b_format ||
        !ty_same_view(&x[TY_MATMUL_A].view, &y[TY_MATMUL_A].view) || !ty_can_join(graph, early, late))
        return false;
    ty_slice_matmuls(draft, both, 2, ty_gcd(x[TY_MATMUL_B].size[2], y[TY_MATMUL_B].size[2]));
    if (!ty_finish_epilogue(draft, graph, NULL))
        return false;
    ty_join(graph, early, late, ty_new_step(graph, &draft->task, early, late));
    return true;
}

static void join_with_sibling(ty_graph *graph, ty_step *late, ty_matmul_draft *draft)
{
    const ty_buffer *input = late->buffer[TY_MATMUL_A];
    for (int i = 0; i < TY_MIN(input->use_count, MOST_READERS); i++) {
        ty_step *early = input->uses[i].step;
        if (is_matvec(early) && early->position < late->position && join_pair(graph, early, late, draft))
            return;
    }
}

void ty_join_matvecs(ty_graph *graph)
{
    int mark = ty_pool_mark();
    ty_matmul_draft *draft = ty_pool_calloc(1, sizeof *draft);
    for (int at = 0; at < graph->count && !ty_failure(); at++)
        if (is_matvec(graph->order[at]))
            join_with_sibling(graph, graph->order[at], draft);
    ty_pool_drain(mark);
}

/* ---- A loop over rows, such as a norm, inside the matmuls that read it ---- */

static bool draft_prologue(const ty_graph *graph, const ty_step *loop, const ty_step *matmul,
                           ty_matmul_draft *draft)
{
    const ty_task *task = &loop->task;
    if (!is_matvec(matmul) || !ty_inputs_last_until(loop, matmul->position + 1))
        return false;
    ty_draft_matmul(draft, &matmul->task);
    ty_operand *a = &draft->named[TY_MATMUL_A], rows = ty_flatten_batches(*a);
    ty_operand written = ty_as_matrix(task, task->input_count, rows.size[0], rows.size[1]);
    int last = task->as.loop.rank - 1;
    if (a->size[0] != 1 || !ty_has_matrix_shape(task, rows.size[0], rows.size[1]) ||
        !ty_same_matrix(&rows, &written) ||
        (ty_loop_reduces(task) &&
         (task->as.loop.reduced != 1U << last || task->as.loop.size[last] != a->size[2])))
        return false;
    /* A prologue is compiled for its length, which only a weight keeps. */
    if (graph->sizes_vary && !ty_is_read_only(matmul, TY_MATMUL_B))
        return false;
    for (int i = TY_MATMUL_B; i < matmul->task.input_count; i++)
        if (matmul->buffer[i] == matmul->buffer[TY_MATMUL_A])
            return false;
    a->kind = TY_ABSENT;
    a->storage = NULL;
    draft->task.as.matmul.prologue = ty_program_of(task);
    draft->run[TY_PROLOGUE_INPUTS].count = task->input_count;
    for (int i = 0; i < task->input_count; i++)
        draft->run[TY_PROLOGUE_INPUTS].at[i] = ty_as_matrix(task, i, rows.size[0], rows.size[1]);
    return ty_draft_is_supported(draft);
}

static void fold_into_readers(ty_graph *graph, ty_step *loop, ty_matmul_draft *draft)
{
    const ty_buffer *buffer = loop->buffer[loop->task.input_count];
    if (!ty_is_temporary(buffer) || ty_only_writer(buffer) != loop || buffer->use_count > MOST_READERS)
        return;
    ty_step *readers[MOST_READERS];
    int count = 0;
    for (int i = 0; i < buffer->use_count; i++)
        if (buffer->uses[i].step != loop)
            readers[count++] = buffer->uses[i].step;
    for (int i = 0; i < count; i++)
        if (!draft_prologue(graph, loop, readers[i], draft))
            return;
    for (int i = 0; i < count && draft_prologue(graph, loop, readers[i], draft); i++)
        ty_replace_step(graph, readers[i], ty_new_step(graph, &draft->task, loop, readers[i]));
    ty_remove_step(graph, loop);
}

void ty_fold_prologues(ty_graph *graph)
{
    int mark = ty_pool_mark();
    ty_matmul_draft *draft = ty_pool_calloc(1, sizeof *draft);
    for (int at = 0; at < graph->count && !ty_failure(); at++) {
        ty_step *step = graph->order[at];
        if (ty_is_loop(step) && step->task.output_count == 1 && ty_is_direct(&step->task))
            fold_into_readers(graph, step, draft);
    }
    ty_pool_drain(mark);
}
