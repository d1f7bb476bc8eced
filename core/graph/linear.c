/* Rules that follow from a matmul's being linear: a factor's scaling moves into alpha, and a sum of matmuls
 * is one with further terms. So LoRA's addition, and the gradient of an input that layers share, store no
 * parts. */
#include "graph/matmuls.h"
#include "graph/passes.h"

#include <math.h>

#define MOST_HOPS 12 /* loops between a matmul and a sum */
#define MOST_SCALE \
    65536 /* or its inverse: no sum in float32 then overflows or vanishes for being scaled late */

static bool is_moderate(double scale)
{
    return fabs(scale) <= MOST_SCALE && fabs(scale) >= 1.0 / MOST_SCALE;
}

/* The input that the step only multiplies by a number, or -1. */
static int scaled_input(const ty_step *step, double *scale)
{
    if (ty_flat_opcode(&step->task) != TY_MUL || step->task.input_count != 2 ||
        !step->buffer[0] == !step->buffer[1])
        return -1;
    int input = !step->buffer[0];
    const ty_operand *number = &step->task.operand[!input];
    *scale = ty_is_float(number->dtype) ? number->real : (double)number->integer;
    return is_moderate(*scale) ? input : -1;
}

/* ---- Scaled factors ---- */

static bool only_multiplies(const ty_step *step, const ty_buffer *buffer, double scale)
{
    if (!ty_is_matmul(step) || !ty_is_plain_matmul(&step->task) ||
        !is_moderate(step->task.as.matmul.alpha * scale))
        return false;
    return step->buffer[TY_MATMUL_BIAS] != buffer && step->buffer[TY_MATMUL_ADDEND] != buffer;
}

static void fold_scale(ty_graph *graph, ty_step *loop)
{
    double scale;
    int input = scaled_input(loop, &scale);
    if (input < 0 || ty_loop_positions(&loop->task) < TY_LAUNCH_BYTES / 8)
        return;
    ty_buffer *from = loop->buffer[input], *to = loop->buffer[2];
    if (!ty_is_temporary(to) || ty_only_writer(to) != loop ||
        ty_written_between(from, loop->position, INT_MAX) ||
        loop->task.operand[input].dtype != loop->task.operand[2].dtype)
        return;
    for (int i = 0; i < to->use_count; i++)
        if (to->uses[i].step != loop && !only_multiplies(to->uses[i].step, to, scale))
            return;
    ty_remove_step(graph, loop);
    for (int i = 0; i < to->use_count; i++)
        for (int factor = TY_MATMUL_A; factor <= TY_MATMUL_B; factor++)
            to->uses[i].step->task.as.matmul.alpha *= to->uses[i].step->buffer[factor] == to ? scale : 1;
    ty_redirect(to, from, 0, 0);
}

/* ---- Sums ---- */

/* A matmul whose result goes, times `scale`, into a sum and nowhere else. */
typedef struct {
    ty_step *matmul;
    double scale;
} term;

/* Looks behind an input through casts and scalings, and `through_sums` if so asked. */
static term find_term(const ty_step *reader, int input, bool through_sums, int hops)
{
    const ty_buffer *buffer = reader->buffer[input];
    const ty_task *task = &reader->task;
    ty_dtype dtype = task->operand[input].dtype, next = task->operand[task->input_count].dtype;
    ty_step *writer = buffer ? ty_only_writer(buffer) : NULL;
    /* The whole sum is rounded as its terms were. float16 has no room for that, if they were widened. */
    if (!writer || hops == 0 || ty_seen_elsewhere(buffer, reader, NULL) ||
        (task->input_count == 2 && reader->buffer[!input] == buffer) ||
        (dtype != next && (dtype != TY_BFLOAT16 || next != TY_FLOAT32)) ||
        writer->task.operand[writer->task.input_count].dtype != dtype)
        return (term){0};
    if (ty_is_matmul(writer))
        return (term){ty_covers_storage(&writer->task, writer->task.input_count) ? writer : NULL, 1};
    int opcode = ty_flat_opcode(&writer->task);
    double scale = 1;
    bool is_sum = through_sums && opcode == TY_ADD && writer->task.input_count == 2;
    int behind = opcode == TY_LOAD ? 0 : is_sum ? 1 : scaled_input(writer, &scale);
    term found = behind < 0 ? (term){0} : find_term(writer, behind, through_sums, hops - 1);
    found = is_sum && !found.matmul ? find_term(writer, 0, true, hops - 1) : found;
    return (term){found.matmul, found.scale * scale};
}

static bool draft_sum(ty_matmul_draft *draft, term host, term guest)
{
    const ty_task *first = &host.matmul->task, *second = &guest.matmul->task;
    ty_draft_matmul(draft, first);
    ty_operand_list *terms = &draft->run[TY_FURTHER_TERMS];
    ty_operands further = ty_matmul_operands(second, TY_FURTHER_TERMS);
    const ty_operand *out = ty_matmul_operand(second, TY_MATMUL_OUT);
    if (second->as.matmul.b_format || ty_matmul_has(second, TY_MATMUL_BIAS) ||
        ty_matmul_has(second, TY_MATMUL_ADDEND) ||
        terms->count + further.count >= 2 * TY_MOST_FURTHER_TERMS ||
        out->dtype != draft->named[TY_MATMUL_OUT].dtype ||
        !ty_same_shape(&out->view, &draft->named[TY_MATMUL_OUT].view))
        return false;
    double ratio = guest.scale * second->as.matmul.alpha / (host.scale * first->as.matmul.alpha);
    for (int i = -1; i < further.count / 2; i++) {
        const ty_operand *factors = i < 0 ? &second->operand[TY_MATMUL_A] : &further.at[2 * i];
        double scale = ratio * (i < 0 ? 1 : second->as.matmul.term_scale[i]);
        if (!is_moderate(scale))
            return false;
        draft->task.as.matmul.term_scale[terms->count / 2] = (float)scale;
        terms->at[terms->count++] = factors[0];
        terms->at[terms->count++] = factors[1];
    }
    return ty_draft_is_supported(draft);
}

/* The sum as a copy of one of its two inputs. */
static ty_step *without_the_other(ty_graph *graph, const ty_step *sum, int kept, ty_builder *builder)
{
    ty_loop copy;
    ty_copy_loop(&copy, &sum->task);
    copy.operand[0] = sum->task.operand[kept];
    copy.operand[1] = sum->task.operand[2];
    copy.task.input_count = 1;
    builder->count = 0;
    builder->overflowed = false;
    ty_emit_store(builder, 0, ty_emit_load(builder, ty_math_dtype(copy.operand[1].dtype), 0));
    copy.task.as.loop.program = ty_finish_program(builder, 1, 1);
    return ty_new_step(graph, &copy.task, sum, NULL);
}

/* Removes the loops between a matmul and the buffer. */
static void remove_branch(ty_graph *graph, const ty_buffer *buffer)
{
    for (ty_step *step = ty_only_writer(buffer); ty_is_loop(step);) {
        ty_step *behind = ty_only_writer(step->buffer[!step->buffer[0]]);
        ty_remove_step(graph, step);
        step = behind;
    }
}

static bool join_terms(ty_graph *graph, ty_step *sum, int kept, ty_matmul_draft *draft)
{
    term guest = find_term(sum, !kept, false, MOST_HOPS);
    term host = guest.matmul ? find_term(sum, kept, true, MOST_HOPS) : guest;
    if (!host.matmul || !draft_sum(draft, host, guest))
        return false;
    ty_step *early = host.matmul->position < guest.matmul->position ? host.matmul : guest.matmul;
    ty_step *late = early == host.matmul ? guest.matmul : host.matmul;
    if (!ty_can_join(graph, early, late))
        return false;
    ty_step *joined = ty_new_step(graph, &draft->task, early, late);
    const ty_buffer *dropped = sum->buffer[!kept];
    ty_replace_step(graph, sum, without_the_other(graph, sum, kept, &draft->builder));
    remove_branch(graph, dropped);
    ty_join(graph, early, late, joined);
    return true;
}

void ty_use_linearity(ty_graph *graph)
{
    int mark = ty_pool_mark();
    ty_matmul_draft *draft = ty_pool_calloc(1, sizeof *draft);
    for (int at = 0; at < graph->count && !ty_failure(); at++)
        if (graph->order[at])
            fold_scale(graph, graph->order[at]);
    for (int at = 0; at < graph->count && !ty_failure(); at++) {
        ty_step *step = graph->order[at];
        if (step && ty_flat_opcode(&step->task) == TY_ADD && step->task.input_count == 2 &&
            !join_terms(graph, step, 0, draft))
            join_terms(graph, step, 1, draft);
    }
    ty_pool_drain(mark);
    ty_remove_copies(graph);
}
