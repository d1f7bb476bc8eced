/* Making one loop out of two. */
#include "backend/builder.h"
#include "graph/space.h"

#include <string.h>

#define MAX_BOTH (2 * TY_MAX_LOOP_OPERANDS)

enum { EARLY, LATE };

typedef struct {
    const ty_merger *request;
    const ty_task *task[2];
    ty_space space;
    ty_task joint; /* only its shape */
    ty_operand operand[2][TY_MAX_LOOP_OPERANDS];
    int source[TY_MAX_LOOP_OPERANDS]; /* for a late input, the early output that holds it, or -1 */
    int stored[TY_MAX_LOOP_OPERANDS]; /* for an early output, the value that goes there */
    ty_outputs kept[2];
    ty_builder *builder;
    ty_operand inputs[MAX_BOTH], outputs[MAX_BOTH];
    bool scattered[MAX_BOTH];
    int input_count, output_count;
} merge;

static bool may_overlap(const merge *m, const ty_operand *a, const ty_operand *b)
{
    ty_view views[] = {a->view, b->view};
    for (int i = 0; i < 2; i++) {
        views[i].rank = m->space.loop.rank;
        memcpy(views[i].size, m->space.loop.size, sizeof views[i].size);
    }
    return ty_may_overlap(&views[0], &views[1]);
}

/* Whether operand i of the early loop and k of the late can be in one loop. Notes what passes between them.
 */
static bool resolve_pair(merge *m, int i, int k)
{
    const ty_operand *a = &m->operand[EARLY][i], *b = &m->operand[LATE][k];
    int early_output = i - m->task[EARLY]->input_count;
    bool late_writes = k >= m->task[LATE]->input_count;
    if (a->kind != TY_MEMORY || b->kind != TY_MEMORY || a->storage != b->storage)
        return true;
    if (early_output < 0 && !late_writes)
        return true;
    if (m->request->repeats && early_output >= 0 && i != m->request->early_link)
        return true;
    if (ty_is_scattered(m->task[EARLY], i) || ty_is_scattered(m->task[LATE], k))
        return false;
    if (!ty_same_elements(&m->joint, a, b))
        return !may_overlap(m, a, b) || (m->request->repeats && early_output >= 0);
    if (early_output >= 0 && late_writes)
        m->kept[EARLY] &= ~(1U << early_output);
    else if (early_output >= 0)
        m->source[k] = early_output;
    return true;
}

/* A loop that repeats along some dimensions may still write each element just once: once a group. */
static bool writes_once(const merge *m, int side)
{
    const ty_loop_parameters *loop = &m->space.loop;
    unsigned repeated = 0;
    for (int d = 0; d < loop->rank; d++)
        repeated |= (unsigned)(m->space.side[side].scale[d] == 0) << d;
    const ty_task *task = m->task[side];
    ty_outputs written = m->kept[side] & (ty_outputs)((UINT64_C(1) << task->output_count) - 1);
    return !written || !repeated || (repeated == loop->reduced && !ty_program_of(task)->indirect_outputs);
}

static bool can_merge(merge *m)
{
    for (int side = EARLY; side <= LATE; side++)
        for (int i = 0; i < ty_operands_of(m->task[side]); i++)
            m->operand[side][i] = ty_in_space(&m->space, side, &m->task[side]->operand[i]);
    for (int k = 0; k < ty_operands_of(m->task[LATE]); k++) {
        m->source[k] = -1;
        for (int i = 0; i < ty_operands_of(m->task[EARLY]); i++)
            if (!resolve_pair(m, i, k))
                return false;
    }
    return writes_once(m, EARLY) && writes_once(m, LATE);
}

static int input_number(merge *m, const ty_operand *operand, bool scattered)
{
    for (int i = 0; i < m->input_count; i++)
        if (m->scattered[i] == scattered && ty_same_elements(&m->joint, &m->inputs[i], operand))
            return i;
    m->inputs[m->input_count] = *operand;
    m->scattered[m->input_count] = scattered;
    return m->input_count++;
}

static void emit_side(merge *m, int side)
{
    const ty_program *program = ty_program_of(m->task[side]);
    const ty_operand *operand = m->operand[side];
    int renamed[TY_MAX_INSTRUCTIONS];
    for (int i = 0; i < program->count; i++) {
        const ty_instruction *at = &program->code[i];
        int index = at->index;
        if (at->opcode == TY_LOAD && side == LATE && m->source[index] >= 0) {
            renamed[i] =
                ty_through_memory(m->builder, m->stored[m->source[index]], operand[index].dtype, at->type);
            continue;
        }
        if (ty_is_load(at->opcode))
            index = input_number(m, &operand[index], ty_is_scattered(m->task[side], index));
        if (ty_is_write(at->opcode)) {
            m->stored[index] = renamed[at->a]; /* a program's writes come after all its loads */
            if (!(m->kept[side] >> index & 1))
                continue;
            m->outputs[m->output_count] = operand[program->input_count + index];
            index = m->output_count++;
        }
        renamed[i] = ty_emit_copy(m->builder, at, renamed, index);
    }
}

static bool assemble(merge *m, ty_loop *out)
{
    emit_side(m, EARLY);
    emit_side(m, LATE);
    int source[MAX_BOTH];
    bool live[TY_COUNT(m->builder->code)];
    int input_count = ty_compact_inputs(m->builder, source);
    if (m->builder->overflowed || input_count + m->output_count > TY_MAX_LOOP_OPERANDS ||
        ty_mark_live(m->builder->code, m->builder->count, live) > TY_MAX_INSTRUCTIONS)
        return false;
    const ty_task *named = m->task[ty_loop_reduces(m->task[EARLY]) ? EARLY : LATE];
    out->task =
        (ty_task){TY_KERNEL_LOOP, named->device, named->name, input_count, m->output_count, out->operand};
    out->task.as.loop = m->space.loop;
    out->task.as.loop.program = ty_finish_program(m->builder, input_count, m->output_count);
    for (int i = 0; i < input_count + m->output_count; i++)
        out->operand[i] = i < input_count ? m->inputs[source[i]] : m->outputs[i - input_count];
    if (!ty_failure())
        ty_simplify_loop(&out->task);
    return !ty_failure();
}

bool ty_merge_loops(const ty_merger *merger, ty_loop *out)
{
    merge m; /* zeroing it would take longer than most attempts do */
    ty_builder builder;
    m.space = (ty_space){0};
    if (ty_failure() || !ty_find_space(merger, &m.space))
        return false;
    m.request = merger;
    m.task[EARLY] = merger->early;
    m.task[LATE] = merger->late;
    m.joint = (ty_task){.as.loop = m.space.loop};
    m.kept[EARLY] = merger->repeats ? 0 : merger->early_kept;
    m.kept[LATE] = TY_ALL_OUTPUTS;
    m.builder = &builder;
    m.input_count = m.output_count = builder.count = 0;
    builder.overflowed = false;
    return can_merge(&m) && assemble(&m, out);
}
