/* Making one loop out of two. */
#include "backend/builder.h"
#include "base/hash.h"
#include "graph/space.h"

#include <stdlib.h>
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
    ty_outputs kept[2];
    const ty_operand *inputs[MAX_BOTH]; /* the distinct ones of both sides */
    bool scattered[MAX_BOTH];
    int input_count;
} merge;

/* All that the joint program depends on. Layers, groups and shapes repeat it, so it keys a table. */
typedef struct {
    const ty_program *program[2];
    ty_outputs kept[2];
    uint8_t input[2][TY_MAX_LOOP_OPERANDS]; /* each one's place among the distinct inputs */
    int8_t source[TY_MAX_LOOP_OPERANDS];    /* as in `merge` */
    uint8_t dtype[TY_MAX_LOOP_OPERANDS];    /* of the late inputs that have a source */
} wiring;

typedef struct {
    const ty_program *program; /* NULL if it would be too large */
    uint8_t input[MAX_BOTH];   /* places among the distinct inputs */
    struct {
        uint8_t side, operand;
    } output[MAX_BOTH];
    int output_count;
} joint_program;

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
        if (m->scattered[i] == scattered && ty_same_elements(&m->joint, m->inputs[i], operand))
            return i;
    m->inputs[m->input_count] = operand;
    m->scattered[m->input_count] = scattered;
    return m->input_count++;
}

static void find_wiring(merge *m, wiring *out)
{
    memset(out, 0, sizeof *out);
    for (int side = EARLY; side <= LATE; side++) {
        const ty_program *program = out->program[side] = ty_program_of(m->task[side]);
        out->kept[side] = m->kept[side];
        for (int i = 0; i < program->input_count; i++) {
            const ty_operand *operand = &m->operand[side][i];
            if (side == LATE)
                out->source[i] = (int8_t)m->source[i];
            if (side == LATE && m->source[i] >= 0)
                out->dtype[i] = (uint8_t)operand->dtype;
            else if (program->read_inputs >> i & 1)
                out->input[side][i] = (uint8_t)input_number(m, operand, ty_is_scattered(m->task[side], i));
        }
    }
}

/* `stored` has the value that goes to each early output. */
static void emit_side(const wiring *w, int side, ty_builder *builder, int *stored, joint_program *out)
{
    const ty_program *program = w->program[side];
    int renamed[TY_MAX_INSTRUCTIONS];
    for (int i = 0; i < program->count; i++) {
        const ty_instruction *at = &program->code[i];
        int index = at->index;
        if (at->opcode == TY_LOAD && side == LATE && w->source[index] >= 0) {
            renamed[i] = ty_through_memory(builder, stored[w->source[index]], w->dtype[index], at->type);
            continue;
        }
        if (ty_is_load(at->opcode))
            index = w->input[side][index];
        if (ty_is_write(at->opcode)) {
            stored[index] = renamed[at->a]; /* a program's writes come after all its loads */
            if (!(w->kept[side] >> index & 1))
                continue;
            out->output[out->output_count].side = (uint8_t)side;
            out->output[out->output_count].operand = (uint8_t)(program->input_count + index);
            index = out->output_count++;
        }
        renamed[i] = ty_emit_copy(builder, at, renamed, index);
    }
}

static void write_program(const wiring *w, joint_program *out)
{
    ty_builder builder; /* zeroing it would take longer than the rest */
    builder.count = 0;
    builder.overflowed = false;
    int stored[TY_MAX_LOOP_OPERANDS] = {0}, source[MAX_BOTH];
    emit_side(w, EARLY, &builder, stored, out);
    emit_side(w, LATE, &builder, stored, out);
    bool live[TY_COUNT(builder.code)];
    int input_count = ty_compact_inputs(&builder, source);
    if (builder.overflowed || input_count + out->output_count > TY_MAX_LOOP_OPERANDS ||
        ty_mark_live(builder.code, builder.count, live) > TY_MAX_INSTRUCTIONS)
        return;
    for (int i = 0; i < input_count; i++)
        out->input[i] = (uint8_t)source[i];
    out->program = ty_finish_program(&builder, input_count, out->output_count);
}

/* NULL on failure. */
static const joint_program *program_for(const wiring *w)
{
    static ty_table written = TY_TABLE_INIT;
    joint_program *known = ty_table_get(&written, w, sizeof *w);
    joint_program *fresh = known ? NULL : ty_calloc(1, sizeof *fresh);
    if (!fresh)
        return known;
    write_program(w, fresh);
    known = ty_failure() ? NULL : ty_table_put(&written, w, sizeof *w, fresh);
    if (known != fresh)
        free(fresh);
    return known;
}

static bool assemble(merge *m, ty_loop *out)
{
    wiring w;
    find_wiring(m, &w);
    const joint_program *joint = program_for(&w);
    if (!joint || !joint->program)
        return false;
    int input_count = joint->program->input_count;
    const ty_task *named = m->task[ty_loop_reduces(m->task[EARLY]) ? EARLY : LATE];
    out->task =
        (ty_task){TY_KERNEL_LOOP, named->device, named->name, input_count, joint->output_count, out->operand};
    out->task.as.loop = m->space.loop;
    out->task.as.loop.program = joint->program;
    for (int i = 0; i < input_count; i++)
        out->operand[i] = *m->inputs[joint->input[i]];
    for (int i = 0; i < joint->output_count; i++)
        out->operand[input_count + i] = m->operand[joint->output[i].side][joint->output[i].operand];
    ty_simplify_loop(&out->task);
    return !ty_failure();
}

bool ty_merge_loops(const ty_merger *merger, ty_loop *out)
{
    merge m; /* zeroing it would take longer than most attempts do */
    m.space = (ty_space){0};
    if (ty_failure() || !ty_find_space(merger, &m.space))
        return false;
    m.request = merger;
    m.task[EARLY] = merger->early;
    m.task[LATE] = merger->late;
    m.joint = (ty_task){.as.loop = m.space.loop};
    m.kept[EARLY] = merger->repeats ? 0 : merger->early_kept;
    m.kept[LATE] = TY_ALL_OUTPUTS;
    m.input_count = 0;
    return can_merge(&m) && assemble(&m, out);
}
