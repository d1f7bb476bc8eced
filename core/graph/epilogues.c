/* Work that a matmul can do as it writes its result. Backends take only what pays. */
#include "graph/matmuls.h"
#include "graph/passes.h"

#define MOST_HOPS 3    /* element-wise loops between one and a reduction that could take it along */
#define MOST_READERS 8 /* of a buffer, that are looked at */

/* ---- What a matmul does with no epilogue, and so in any library: an addend, a wider result, a's sums ----
 */

static bool add_or_widen(ty_matmul_draft *draft, const ty_step *matmul, const ty_step *loop, int input)
{
    const ty_task *task = &loop->task;
    ty_draft_matmul(draft, &matmul->task);
    ty_operand *out = &draft->named[TY_MATMUL_OUT], *addend = &draft->named[TY_MATMUL_ADDEND];
    const ty_operand *x = &task->operand[input], *y = &task->operand[task->input_count];
    int opcode = ty_flat_opcode(task);
    if (opcode < 0 || matmul->task.as.matmul.epilogue || addend->kind != TY_ABSENT ||
        x->storage != out->storage || x->dtype != out->dtype ||
        !ty_covers_storage(&matmul->task, matmul->task.input_count) ||
        ty_seen_elsewhere(loop->buffer[input], loop, NULL))
        return false;
    if (opcode == TY_ADD && task->input_count == 2 && loop->buffer[1 - input] &&
        loop->buffer[0] != loop->buffer[1] && task->operand[1 - input].dtype == x->dtype &&
        y->dtype == x->dtype) {
        *addend = *out;
        addend->storage = task->operand[1 - input].storage;
        draft->task.as.matmul.beta = 1;
    } else if (opcode != TY_LOAD || !ty_is_half(x->dtype) || y->dtype != TY_FLOAT32 ||
               ty_matmul_has(&matmul->task, TY_MATMUL_BIAS) ||
               ty_matmul_has(&matmul->task, TY_MATMUL_A_SUMS)) {
        return false;
    }
    out->storage = y->storage;
    out->dtype = y->dtype;
    return ty_draft_is_supported(draft);
}

/* On the CPU a later step may rewrite the result, as clipping does. On a GPU that has not been timed. */
static bool makes_result(const ty_step *step)
{
    const ty_buffer *result = step->buffer[1];
    return ty_is_cpu(step->task.device) ? result->planned && !ty_use_by(result, step)->reads &&
                                              !ty_writer_before(result, step->position)
                                        : ty_only_writer(result) == step;
}

static bool is_sum(const ty_step *step)
{
    if (!ty_is_loop(step) || step->task.input_count != 1 || step->task.output_count != 1 || !step->buffer[0])
        return false;
    const ty_loop_parameters *loop = &step->task.as.loop;
    const ty_instruction *code = loop->program->code;
    /* Rounding the sum on its way to a wider result may be left out. */
    bool is_short = loop->program->count == 3 || (loop->program->count == 4 && code[2].opcode == TY_NARROW);
    return is_short && code[0].opcode == TY_LOAD && code[1].opcode == TY_REDUCE_SUM && loop->rank == 2 &&
           (loop->reduced == 1 || loop->reduced == 2) && makes_result(step);
}

static bool sums_rows_of(const ty_task *sum, const ty_operand *a)
{
    const ty_loop_parameters *loop = &sum->as.loop;
    const ty_operand *x = &sum->operand[0];
    int inner = loop->reduced == 1 ? 0 : 1, rows = 1 - inner;
    return x->storage == a->storage && x->offset == a->offset && x->dtype == a->dtype && a->size[0] == 1 &&
           loop->size[rows] == a->size[1] && x->stride[rows] == a->stride[1] &&
           loop->size[inner] == a->size[2] && x->stride[inner] == a->stride[2] &&
           sum->operand[1].stride[rows] == 1 && !sum->operand[1].stride[inner];
}

/* A bias's gradient is the sum of the rows that the weight's gradient multiplies. */
static void fold_row_sums(ty_graph *graph, ty_step *sum, ty_matmul_draft *draft)
{
    const ty_buffer *buffer = sum->buffer[0];
    const ty_operand *y = &sum->task.operand[1];
    for (int i = 0; i < buffer->use_count; i++) {
        ty_step *step = buffer->uses[i].step;
        if (!ty_is_matmul(step) || buffer->uses[i].writes || ty_matmul_has(&step->task, TY_MATMUL_A_SUMS) ||
            !sums_rows_of(&sum->task, &step->task.operand[TY_MATMUL_A]) ||
            y->dtype != ty_matmul_operand(&step->task, TY_MATMUL_OUT)->dtype)
            continue;
        ty_draft_matmul(draft, &step->task);
        draft->named[TY_MATMUL_A_SUMS] = (ty_operand){
            .view = {y->storage, y->offset, y->dtype, 1, {draft->named[TY_MATMUL_A].size[1]}, {1}},
            .kind = TY_MEMORY};
        ty_step *early = step->position < sum->position ? step : sum, *late = early == sum ? step : sum;
        if (ty_draft_is_supported(draft) && ty_can_join(graph, early, late)) {
            ty_join(graph, early, late, ty_new_step(graph, &draft->task, step, sum));
            return;
        }
    }
}

/* ---- Any other loop, as an epilogue ---- */

static bool write_epilogue(ty_matmul_draft *draft, const ty_graph *graph, const ty_step *matmul,
                           const ty_step *loop)
{
    const ty_task *task = &matmul->task;
    int64_t width = ty_loop_positions(&loop->task) / ty_matmul_rows(task);
    if (width == 0)
        return false;
    /* A loop may bring several parts of each row together, as a gate does. */
    if (width == task->operand[TY_MATMUL_B].size[2])
        ty_continue_epilogue(draft, task);
    else
        ty_slice_matmuls(draft, &task, 1, width);
    ty_add_to_epilogue(draft, &loop->task);
    return ty_finish_epilogue(draft, graph, loop);
}

static bool reduces_rows(const ty_step *step)
{
    return ty_is_loop(step) && ty_reduces_rows(&step->task);
}

static bool feeds_reduction(const ty_step *loop, int hops)
{
    for (int i = loop->task.input_count; i < ty_operands_of(&loop->task); i++)
        for (int k = 0; k < TY_MIN(loop->buffer[i]->use_count, MOST_READERS); k++) {
            const ty_step *reader = loop->buffer[i]->uses[k].step;
            if (reader->position > loop->position && ty_is_loop(reader) &&
                (reduces_rows(reader) || (hops > 0 && feeds_reduction(reader, hops - 1))))
                return true;
        }
    return false;
}

/* Whether a loop over rows, such as a norm, is likely to take this one along at no cost. */
static bool is_beside_reduction(const ty_step *loop)
{
    for (int i = 0; i < loop->task.input_count; i++)
        if (loop->buffer[i] && reduces_rows(ty_writer_before(loop->buffer[i], loop->position)))
            return true;
    return feeds_reduction(loop, MOST_HOPS);
}

static bool absorb(ty_graph *graph, ty_step *matmul, ty_step *loop, int input, ty_matmul_draft *draft,
                   bool is_last_chance)
{
    /* A norm over a few rows may itself become the next matmul's prologue. */
    bool is_decoding =
        ty_matmul_rows(&matmul->task) <= TY_FEW_ROWS && !ty_seen_elsewhere(loop->buffer[input], loop, NULL);
    /* A sum of columns may yet take in the cast after it. */
    bool can_wait = ty_loop_reduces(&loop->task) || (!is_decoding && is_beside_reduction(loop));
    if ((can_wait && !is_last_chance) ||
        !(add_or_widen(draft, matmul, loop, input) || write_epilogue(draft, graph, matmul, loop)) ||
        !ty_can_join(graph, matmul, loop))
        return false;
    ty_join(graph, matmul, loop, ty_new_step(graph, &draft->task, matmul, loop));
    return true;
}

/* The latest matmul goes first, since the others have ended by then. */
static void offer(ty_graph *graph, ty_step *loop, ty_matmul_draft *draft, bool is_last_chance)
{
    for (int before = loop->position, link = 0; link >= 0;) {
        ty_step *latest = NULL;
        link = -1;
        for (int i = 0; i < loop->task.input_count; i++) {
            ty_step *writer = loop->buffer[i] ? ty_only_writer(loop->buffer[i]) : NULL;
            if (ty_is_matmul(writer) && writer->position < before &&
                (!latest || writer->position > latest->position))
                latest = writer, link = i;
        }
        before = latest ? latest->position : 0;
        if (latest && absorb(graph, latest, loop, link, draft, is_last_chance))
            return;
    }
}

void ty_fold_epilogues(ty_graph *graph, bool is_last_chance)
{
    int mark = ty_pool_mark();
    ty_matmul_draft *draft = ty_pool_calloc(1, sizeof *draft);
    for (int at = 0; at < graph->count && !ty_failure(); at++)
        if (ty_is_loop(graph->order[at]) && !reduces_rows(graph->order[at]) &&
            ty_is_direct(&graph->order[at]->task))
            offer(graph, graph->order[at], draft, is_last_chance);
    for (int at = 0; is_last_chance && at < graph->count && !ty_failure(); at++)
        if (is_sum(graph->order[at]))
            fold_row_sums(graph, graph->order[at], draft);
    ty_pool_drain(mark);
    ty_compact_graph(graph);
}
