/* Handing the sums of columns to a loop over the rows of the same data, as a layer norm's gradient does with
 * those of its weight and bias. */
#include "backend/builder.h"
#include "backend/match.h"
#include "cuda/passes/passes.h"

/* A smaller loop finds its data in the cache, and can run beside other work. */
#define LARGE_LOOP (1 << 21)
#define MAX_SUMS 3 /* they stay in registers */

static bool is_matrix_loop(const ty_step *step, ty_dims reduced)
{
    if (!ty_is_loop(step) || !ty_is_cuda_step(step))
        return false;
    const ty_loop_parameters *loop = &step->task.as.loop;
    return loop->rank == 2 && loop->reduced == reduced && loop->program->stages &&
           !loop->program->indirect_outputs && loop->size[1] <= TY_LONGEST_SUMMED_ROW &&
           ty_loop_positions(&step->task) >= LARGE_LOOP;
}

/* The loop with each stored sum as a TY_STORE_SUM. False if it does more with its reductions. */
static bool restate(const ty_task *task, ty_loop *out)
{
    const ty_program *program = ty_program_of(task);
    int mark = ty_pool_mark(), renamed[TY_MAX_INSTRUCTIONS];
    ty_builder *builder = ty_new_builder();
    bool possible = builder && !program->checks;
    for (int i = 0; possible && i < program->count; i++) {
        ty_instruction at = program->code[i];
        if (at.opcode == TY_STORE && task->operand[task->input_count + at.index].stride[0] == 0) {
            at.opcode = TY_STORE_SUM;
            at.a = (int16_t)ty_summand(program, at.a);
            possible = at.a >= 0;
        } else if (at.opcode == TY_STORE) {
            possible = at.stage == 0;
        }
        if (possible)
            renamed[i] = ty_emit_copy(builder, &at, renamed, at.index);
    }
    ty_copy_loop(out, task);
    out->task.as.loop.reduced = 0;
    if (possible)
        out->task.as.loop.program = ty_finish_program(builder, task->input_count, task->output_count);
    ty_pool_drain(mark);
    return possible && !ty_failure();
}

/* A sum is not ready until its loop has ended. `task` is the writer's. */
static bool needs_sum(const ty_step *step, const ty_step *writer, const ty_task *task)
{
    for (int i = 0; i < task->output_count; i++)
        for (int k = 0; ty_program_of(task)->summed_outputs >> i & 1 && k < ty_operands_of(&step->task); k++)
            if (step->buffer[k] == writer->buffer[task->input_count + i])
                return true;
    return false;
}

static bool try_folding(ty_graph *graph, ty_step *rows, int rows_link, ty_step *sums, const ty_task *restated,
                        int link)
{
    bool rows_first = rows->position < sums->position;
    ty_step *early = rows_first ? rows : sums, *late = rows_first ? sums : rows;
    ty_merger merger = rows_first ? (ty_merger){&rows->task, restated, rows_link, link, TY_ALL_OUTPUTS}
                                  : (ty_merger){restated, &rows->task, link, rows_link, TY_ALL_OUTPUTS};
    ty_loop joined;
    if (needs_sum(rows, sums, restated) || needs_sum(sums, rows, &rows->task) ||
        !ty_merge_loops(&merger, &joined))
        return false;
    const ty_loop_parameters *loop = &joined.task.as.loop;
    if (loop->rank != 2 || loop->reduced != 2 || loop->size[1] != restated->as.loop.size[1] ||
        __builtin_popcount(loop->program->summed_outputs) > MAX_SUMS || !ty_can_join(graph, early, late))
        return false;
    joined.task.name = rows->task.name;
    ty_join(graph, early, late, ty_new_step(graph, &joined.task, early, late));
    return true;
}

static void fold(ty_graph *graph, ty_step *sums)
{
    ty_loop restated;
    if (!is_matrix_loop(sums, 1) || !restate(&sums->task, &restated))
        return;
    for (int i = 0; i < sums->task.input_count; i++) {
        const ty_buffer *buffer = sums->buffer[i];
        if (!buffer || ty_is_scattered(&sums->task, i) ||
            ty_operand_bytes(&sums->task, i) < ty_loop_positions(&sums->task))
            continue;
        for (int use = 0; use < buffer->use_count; use++) {
            ty_step *rows = buffer->uses[use].step;
            for (int k = 0; is_matrix_loop(rows, 2) && k < ty_operands_of(&rows->task); k++)
                if (rows->buffer[k] == buffer && !ty_is_scattered(&rows->task, k) &&
                    try_folding(graph, rows, k, sums, &restated.task, i))
                    return;
        }
    }
}

void ty_fold_column_sums(ty_graph *graph)
{
    for (int at = 0; at < graph->count && !ty_failure(); at++)
        fold(graph, graph->order[at]);
    ty_compact_graph(graph);
}
