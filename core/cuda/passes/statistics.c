/* A loop that sums columns and then works on the sums, as a batch norm and its gradient do, is cut in two.
 * The matmul that writes its input takes the sums before its results leave the chip, and a small loop does
 * the rest. */
#include "cuda/passes/passes.h"
#include "graph/matmuls.h"

static bool sums_columns(const ty_task *task)
{
    const ty_program *program = ty_program_of(task);
    return task->as.loop.rank == 2 && task->as.loop.reduced == 1 && program->stages == 1 &&
           ty_is_direct(task);
}

/* Rows of a new buffer, as many as it is to have sums. */
static ty_operand new_totals(ty_graph *graph, const ty_task *loop, ty_dtype dtype, int64_t rows)
{
    int64_t columns = loop->as.loop.size[1];
    ty_buffer *buffer = ty_new_buffer(graph, loop->device, (size_t)(rows * columns) * ty_dtype_size(dtype));
    return (ty_operand){.view = {buffer ? buffer->storage : NULL, 0, dtype, 2, {rows, columns}, {columns, 1}},
                        .kind = TY_MEMORY};
}

static ty_operand row_of(ty_operand totals, int row)
{
    totals.offset = row * totals.size[1];
    totals.stride[0] = 0;
    return totals;
}

/* The loop for one row, with the builder's program. That writes just the outputs which have one row, and
 * loads the totals as further inputs. */
static ty_step *finishing_step(ty_graph *graph, const ty_step *old, ty_builder *builder, ty_operand totals)
{
    const ty_task *task = &old->task;
    int source[2 * TY_MAX_LOOP_OPERANDS];
    ty_loop loop;
    ty_copy_loop(&loop, task);
    int count = loop.task.input_count = ty_compact_inputs(builder, source);
    for (int i = 0; i < count; i++)
        loop.operand[i] = source[i] < task->input_count ? task->operand[source[i]]
                                                        : row_of(totals, source[i] - task->input_count);
    for (int i = task->input_count; i < ty_operands_of(task); i++)
        if (!task->operand[i].stride[0])
            loop.operand[count++] = task->operand[i];
    loop.task.output_count = count - loop.task.input_count;
    const ty_program *program = ty_finish_program(builder, loop.task.input_count, loop.task.output_count);
    loop.task.as.loop = (ty_loop_parameters){program, 2, 0, {1, totals.size[1]}};
    if (program)
        ty_simplify_loop(&loop.task);
    return ty_new_step(graph, &loop.task, old, NULL);
}

/* ---- Moments, which a matmul takes about a pivot of its own ---- */

/* For a sum of (x - pivot) or of its square, in float32: the pivot's instruction. Otherwise -1. */
static int pivot_of(const ty_program *program, const ty_instruction *sum, int x, bool *squared)
{
    const ty_instruction *code = program->code, *term = &code[sum->a];
    *squared = term->opcode == TY_MUL && term->a == term->b;
    term = *squared ? &code[term->a] : term;
    bool fits = sum->opcode == TY_REDUCE_SUM && sum->type == TY_FLOAT32 && term->opcode == TY_SUB &&
                code[term->a].opcode == TY_LOAD && code[term->a].index == x &&
                !(code[term->b].inputs >> x & 1);
    return fits ? term->b : -1;
}

static int emit(ty_builder *builder, int opcode, int a, int b)
{
    return ty_emit(builder, opcode, TY_FLOAT64, 0, a, b, -1);
}

/* Writes the program that finishes from the sums of x and of its squares. False if it reduces anything else.
 */
static bool from_moments(const ty_task *task, int x, ty_builder *builder)
{
    const ty_program *program = ty_program_of(task);
    builder->count = 0;
    int renamed[TY_MAX_INSTRUCTIONS], sum = ty_emit_load(builder, TY_FLOAT64, task->input_count);
    int squares = ty_emit_load(builder, TY_FLOAT64, task->input_count + 1);
    int rows = ty_emit_constant(builder, TY_FLOAT64, ty_real_value((double)task->as.loop.size[0]));
    for (int i = 0; i < program->count; i++) {
        const ty_instruction *at = &program->code[i];
        if (!ty_is_reduction(at->opcode)) {
            renamed[i] = ty_emit_copy(builder, at, renamed, at->index);
            continue;
        }
        bool squared;
        int pivot = pivot_of(program, at, x, &squared);
        if (pivot < 0)
            return false;
        pivot = ty_emit_convert(builder, TY_FLOAT64, renamed[pivot]);
        int apart = emit(builder, TY_SUB, sum, emit(builder, TY_MUL, rows, pivot));
        int excess = emit(builder, TY_MUL, pivot, emit(builder, TY_ADD, sum, apart));
        renamed[i] =
            ty_emit_convert(builder, TY_FLOAT32, squared ? emit(builder, TY_SUB, squares, excess) : apart);
    }
    return true;
}

static bool fold_moments(ty_graph *graph, ty_step *matmul, ty_step *step, int x, ty_matmul_draft *draft)
{
    const ty_task *task = &step->task;
    for (int i = 0; i < ty_operands_of(task); i++)
        if (i != x && task->operand[i].stride[0])
            return false;
    ty_draft_matmul(draft, &matmul->task);
    ty_operand out = ty_flatten_batches(draft->named[TY_MATMUL_OUT]),
               read = ty_as_matrix(task, x, out.size[0], out.size[1]);
    if (!ty_same_matrix(&read, &out) || !from_moments(task, x, &draft->builder))
        return false;
    ty_operand moments = draft->named[TY_MATMUL_MOMENTS] = new_totals(graph, task, TY_FLOAT64, 2);
    if (ty_failure() || !ty_draft_is_supported(draft))
        return false;
    ty_replace_step(graph, matmul, ty_new_step(graph, &draft->task, matmul, NULL));
    ty_replace_step(graph, step, finishing_step(graph, step, &draft->builder, moments));
    return true;
}

/* ---- Any other sums, as an epilogue ---- */

/* 0 unless the outputs that have a row each need no sums, and the others need nothing else that has rows. */
static int count_sums(const ty_task *task)
{
    const ty_program *program = ty_program_of(task);
    uint32_t with_rows = 0;
    int count = 0;
    for (int i = 0; i < task->input_count; i++)
        with_rows |= (uint32_t)(task->operand[i].stride[0] != 0) << i;
    for (int i = 0; i < program->count; i++) {
        const ty_instruction *at = &program->code[i];
        if (ty_is_reduction(at->opcode) && (at->opcode != TY_REDUCE_SUM || at->type != TY_FLOAT32))
            return 0;
        if (ty_is_write(at->opcode) && (task->operand[task->input_count + at->index].stride[0]
                                            ? at->stage > 0
                                            : program->code[at->a].inputs & with_rows))
            return 0;
        count += ty_is_reduction(at->opcode);
    }
    return count;
}

/* The part of the loop that goes over all rows. It stores the sums as its last outputs. */
static bool up_to_sums(const ty_task *task, ty_operand totals, ty_builder *builder, ty_loop *out)
{
    const ty_program *program = ty_program_of(task);
    int renamed[TY_MAX_INSTRUCTIONS], count = 0;
    ty_copy_loop(out, task);
    ty_operand *outputs = out->operand + task->input_count;
    builder->count = 0;
    for (int i = 0; i < program->count; i++) {
        const ty_instruction *at = &program->code[i];
        if (!ty_is_write(at->opcode)) {
            renamed[i] = ty_emit_copy(builder, at, renamed, at->index);
        } else if (task->operand[task->input_count + at->index].stride[0]) {
            outputs[count] = task->operand[task->input_count + at->index];
            ty_emit_copy(builder, at, renamed, count++);
        }
    }
    for (int i = 0, row = 0; i < program->count; i++)
        if (ty_is_reduction(program->code[i].opcode)) {
            outputs[count] = row_of(totals, row++);
            ty_emit_store(builder, count++, renamed[i]);
        }
    out->task.output_count = count;
    out->task.as.loop.program = ty_finish_program(builder, task->input_count, count);
    return !ty_failure();
}

static void from_sums(const ty_task *task, ty_builder *builder)
{
    const ty_program *program = ty_program_of(task);
    int renamed[TY_MAX_INSTRUCTIONS];
    builder->count = 0;
    for (int i = 0, input = task->input_count; i < program->count; i++) {
        const ty_instruction *at = &program->code[i];
        if (ty_is_reduction(at->opcode)) {
            renamed[i] = ty_emit_load(builder, TY_FLOAT32, input++);
        } else if (!ty_is_write(at->opcode)) {
            renamed[i] = ty_emit_copy(builder, at, renamed, at->index);
        } else if (!task->operand[task->input_count + at->index].stride[0]) {
            int output = 0;
            for (int k = 0; k < at->index; k++)
                output += !task->operand[task->input_count + k].stride[0];
            ty_emit_copy(builder, at, renamed, output);
        }
    }
}

static bool fold_sums(ty_graph *graph, ty_step *matmul, ty_step *step, ty_matmul_draft *draft)
{
    const ty_task *task = &step->task;
    int count = count_sums(task);
    if (count < 2 || ty_operands_of(task) + count > TY_MAX_LOOP_OPERANDS)
        return false;
    ty_operand totals = new_totals(graph, task, TY_FLOAT32, count);
    ty_loop summing;
    if (ty_failure() || !up_to_sums(task, totals, &draft->builder, &summing))
        return false;
    ty_continue_epilogue(draft, &matmul->task);
    ty_add_to_epilogue(draft, &summing.task);
    if (!ty_finish_epilogue(draft, graph, step) || !ty_can_join(graph, matmul, step))
        return false;
    ty_step *joined = ty_new_step(graph, &draft->task, matmul, step);
    from_sums(task, &draft->builder);
    ty_step *finishing = finishing_step(graph, step, &draft->builder, totals);
    if (!finishing)
        return false;
    ty_join(graph, matmul, step, joined);
    ty_insert_step(graph, finishing, joined->position + 1);
    return true;
}

/* The latest matmul goes first, since the others have ended by then. */
static void fold(ty_graph *graph, ty_step *step, ty_matmul_draft *draft)
{
    const ty_task *task = &step->task;
    ty_step *matmul = NULL;
    int link = 0;
    for (int i = 0; i < task->input_count; i++) {
        ty_step *writer =
            step->buffer[i] && task->operand[i].stride[0] ? ty_only_writer(step->buffer[i]) : NULL;
        if (ty_is_matmul(writer) && (!matmul || writer->position > matmul->position))
            matmul = writer, link = i;
    }
    if (matmul && !ty_matmul_has(&matmul->task, TY_MATMUL_MOMENTS) &&
        ty_has_matrix_shape(task, ty_matmul_rows(&matmul->task), matmul->task.operand[TY_MATMUL_B].size[2]) &&
        ty_operands_of(task) + 2 <= TY_MAX_LOOP_OPERANDS &&
        ty_program_of(task)->count + 24 <= TY_MAX_INSTRUCTIONS &&
        !fold_moments(graph, matmul, step, link, draft))
        fold_sums(graph, matmul, step, draft);
}

void ty_fold_statistics(ty_graph *graph)
{
    int mark = ty_pool_mark();
    ty_matmul_draft *draft = ty_pool_calloc(1, sizeof *draft);
    for (int at = 0; at < graph->count && !ty_failure(); at++) {
        ty_step *step = graph->order[at];
        if (ty_is_loop(step) && ty_is_cuda_step(step) && sums_columns(&step->task))
            fold(graph, step, draft);
    }
    ty_pool_drain(mark);
}
