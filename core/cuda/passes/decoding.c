/* Passes for steps that decode a token at a time, where each kernel costs more to start than to run. */
#include "backend/match.h"
#include "cuda/passes/passes.h"

#include <string.h>

/* ---- A cache's new position inside the attention that reads it ---- */

enum { SOURCE, POSITION, SIZE, STRIDE, ORIGIN, TARGET };

static bool is_scatter(const ty_step *step)
{
    if (!ty_is_loop(step) || step->task.input_count != TARGET || step->task.output_count != 1)
        return false;
    const ty_program *program = ty_program_of(&step->task);
    const ty_instruction *put = &program->code[program->count - 1];
    const char *inputs = "source index size stride origin";
    return put->opcode == TY_PUT && ty_computes(program, put->a, inputs, "source") &&
           ty_computes(program, put->b, inputs, "position(index, size, origin) * stride");
}

/* Whether the loop writes all of one position of the cache. If so, `fresh` is what it writes there. */
static bool fills_a_position(const ty_task *scatter, const ty_operand *cache, ty_operand *fresh)
{
    const ty_loop_parameters *loop = &scatter->as.loop;
    const ty_operand *x = scatter->operand, *target = &x[TARGET];
    bool fits = x[SOURCE].kind == TY_MEMORY && x[SOURCE].dtype == cache->dtype &&
                x[POSITION].kind == TY_MEMORY && x[POSITION].dtype == TY_INT64 &&
                x[SIZE].integer == cache->size[2] && x[STRIDE].integer == cache->stride[2] &&
                target->offset == cache->offset && target->dtype == cache->dtype &&
                !ty_overlaps_itself(&cache->view) &&
                ty_loop_positions(scatter) * cache->size[2] == ty_product(cache->size, 4);
    *fresh = x[SOURCE];
    fresh->view = (ty_view){
        fresh->storage, fresh->offset, fresh->dtype, 4, {cache->size[0], cache->size[1], 1, cache->size[3]}};
    for (int along = 0; fits && along < loop->rank; along++) {
        int64_t step = target->stride[along], reach = 0;
        for (int d = 0; d < 4 && step > 0; d++)
            if (fresh->size[d] > 1 && cache->stride[d] % step == 0 &&
                cache->stride[d] / step < loop->size[along]) {
                fresh->stride[d] = cache->stride[d] / step * x[SOURCE].stride[along];
                reach += cache->stride[d] / step * (fresh->size[d] - 1);
            }
        fits = reach == loop->size[along] - 1 && x[POSITION].stride[along] == 0;
    }
    return fits && fresh->stride[3] == 1;
}

/* The loop that appends to an operand of the attention, if it can wait until then; else NULL. */
static ty_step *find_appending(const ty_step *attention, int cache, ty_operand *fresh)
{
    const ty_buffer *buffer = attention->buffer[cache];
    ty_step *step = ty_writer_before(buffer, attention->position);
    if (!is_scatter(step) || !ty_inputs_last_until(step, attention->position + 1) ||
        !fills_a_position(&step->task, &attention->task.operand[cache], fresh))
        return NULL;
    for (int i = 0; i < buffer->use_count; i++)
        if (buffer->uses[i].step->position > step->position &&
            buffer->uses[i].step->position < attention->position)
            return NULL;
    for (int i = 0; i < TY_ATTENTION_OUT; i++)
        if (i != cache && attention->buffer[i] == buffer)
            return NULL;
    return step;
}

static void fold_appending(ty_graph *graph, ty_step *attention)
{
    const ty_operand *old = attention->task.operand;
    ty_operand operand[TY_APPENDING_OPERANDS] = {
        [TY_APPENDING_OUT] = old[TY_ATTENTION_OUT], old[TY_ATTENTION_K], old[TY_ATTENTION_V]};
    memcpy(operand, old, TY_APPENDING_NEW_K * sizeof *old);
    ty_step *k = find_appending(attention, TY_ATTENTION_K, &operand[TY_APPENDING_NEW_K]);
    ty_step *v = find_appending(attention, TY_ATTENTION_V, &operand[TY_APPENDING_NEW_V]);
    if (!k || !v || old[TY_ATTENTION_LOG_SUM].kind || k->buffer[SOURCE] == v->buffer[TARGET] ||
        v->buffer[SOURCE] == k->buffer[TARGET])
        return;
    const ty_operand *of_k = k->task.operand, *of_v = v->task.operand;
    if (k->buffer[POSITION] != v->buffer[POSITION] || of_k[POSITION].offset != of_v[POSITION].offset ||
        of_k[ORIGIN].integer != of_v[ORIGIN].integer ||
        of_k[ORIGIN].integer != attention->task.as.attention.origin)
        return;
    ty_operand *position = &operand[TY_APPENDING_POSITION];
    *position = of_k[POSITION];
    position->rank = 0;
    ty_task task = {TY_KERNEL_APPENDING_ATTENTION,
                    k->task.device,
                    attention->task.name,
                    TY_APPENDING_OUT,
                    TY_APPENDING_OPERANDS - TY_APPENDING_OUT,
                    operand,
                    attention->task.as};
    ty_step *joined = ty_supports(&task) ? ty_new_step(graph, &task, k, attention) : NULL;
    if (!joined)
        return;
    ty_remove_step(graph, k);
    ty_remove_step(graph, v);
    ty_replace_step(graph, attention, joined);
}

void ty_fold_appending(ty_graph *graph)
{
    for (int at = 0; at < graph->count && !ty_failure(); at++) {
        ty_step *step = graph->order[at];
        if (step && step->task.kernel == TY_KERNEL_ATTENTION)
            fold_appending(graph, step);
    }
}

/* ---- Operands that a kernel may load before earlier ones have ended ---- */

bool ty_is_read_only(const ty_step *step, int operand)
{
    const ty_buffer *buffer = step->buffer[operand];
    for (int i = 0; buffer && i < buffer->use_count; i++)
        if (buffer->uses[i].writes && buffer->uses[i].step != step)
            return false;
    return !buffer || !buffer->planned;
}

void ty_mark_read_only(ty_graph *graph)
{
    for (int at = 0; at < graph->count; at++) {
        ty_step *step = graph->order[at];
        ty_kernel kernel = step ? step->task.kernel : TY_KERNEL_LOOP;
        for (int i = 0; kernel == TY_KERNEL_MATMUL && i < TY_MIN(step->task.input_count, 64); i++)
            step->task.as.matmul.read_only |= (uint64_t)ty_is_read_only(step, i) << i;
        if (kernel == TY_KERNEL_ATTENTION || kernel == TY_KERNEL_APPENDING_ATTENTION)
            step->task.as.attention.read_only =
                ty_is_read_only(step, TY_ATTENTION_K) && ty_is_read_only(step, TY_ATTENTION_V);
    }
}
