/* Matmuls that share a factor, such as those of q, k and v or of their weights' gradients, as one. Their
 * other operands are moved side by side, so those must be the graph's own: under autocast, the weights are.
 */
#include "cuda/blas/large.h"
#include "cuda/passes/passes.h"
#include "graph/matmuls.h"

#include <stdlib.h>
#include <string.h>

#define MOST_READERS 16 /* of a factor, that are looked at */
#define MOST_DELAY 16   /* steps for which a large buffer may be kept for another's sake */
#define ALIGNMENT 16

/* The operands that grow when factor i is shared, and along which dimension. */
enum { GROWING = 3 };
static const struct {
    int name, dim;
} growing[2][GROWING] = {{{TY_MATMUL_B, 2}, {TY_MATMUL_OUT, 2}, {TY_MATMUL_BIAS, 0}},
                         {{TY_MATMUL_A, 1}, {TY_MATMUL_OUT, 1}, {TY_MATMUL_A_SUMS, 0}}};

/* A buffer whose rows of `row` elements go to `start` in rows of `pitch`. The whole may be one row. */
typedef struct {
    ty_buffer *buffer;
    ty_dtype dtype;
    int64_t row, pitch, start;
    bool has_gaps;
    ty_buffer *joint;
} move;

static bool may_have_gaps(const ty_task *task, int i)
{
    switch (task->kernel) {
    case TY_KERNEL_LOOP: return !ty_is_scattered(task, i);
    case TY_KERNEL_MATMUL: return i != TY_MATMUL_BIAS && i != TY_MATMUL_ADDEND && i != task->input_count;
    case TY_KERNEL_ATTENTION:
    case TY_KERNEL_ATTENTION_GRAD:
        return i <= TY_ATTENTION_V || (i >= TY_ATTENTION_D_Q && i <= TY_ATTENTION_D_V);
    default: return false;
    }
}

/* False if one of the operand's dimensions runs across the end of a row. */
static bool move_operand(const move *m, ty_task *task, int i)
{
    ty_operand *x = &task->operand[i];
    bool is_loop = task->kernel == TY_KERNEL_LOOP;
    int64_t last = x->offset % m->row;
    x->offset = x->offset / m->row * m->pitch + m->start + last;
    for (int d = 0; m->has_gaps && d < (is_loop ? task->as.loop.rank : x->rank); d++) {
        last += x->stride[d] < 0 ? m->row
                                 : x->stride[d] % m->row * ((is_loop ? task->as.loop.size : x->size)[d] - 1);
        x->stride[d] = x->stride[d] / m->row * m->pitch + x->stride[d] % m->row;
    }
    return x->dtype == m->dtype && last < m->row && (!m->has_gaps || may_have_gaps(task, i));
}

static bool move_operands(const move *m, const ty_step *step, ty_task *task)
{
    bool is_moved = true;
    for (int i = 0; i < ty_operands_of(task); i++)
        is_moved &= step->buffer[i] != m->buffer || move_operand(m, task, i);
    return is_moved;
}

static bool can_move(const move *m, const ty_step *matmul)
{
    bool can = true;
    for (int i = 0; can && i < m->buffer->use_count; i++) {
        const ty_step *step = m->buffer->uses[i].step;
        if (step == matmul)
            continue;
        ty_task task = step->task;
        size_t count = (size_t)ty_operands_of(&task);
        if (task.kernel == TY_KERNEL_EACH) { /* its operands are many, and may start anywhere */
            can = !m->has_gaps && task.operand[m->buffer->uses[i].operand].dtype == m->dtype;
            continue;
        }
        task.operand = ty_calloc(count, sizeof(ty_operand));
        can = task.operand && memcpy(task.operand, step->task.operand, count * sizeof(ty_operand)) &&
              move_operands(m, step, &task) && task.kernel != TY_KERNEL_EXTERNAL && ty_supports(&task);
        free(task.operand);
    }
    return can;
}

static bool live_together(const ty_buffer *const buffers[2])
{
    ty_lifetime a = ty_lifetime_of(buffers[0]), b = ty_lifetime_of(buffers[1]);
    return TY_MAX(abs(a.first - b.first), abs(a.last - b.last)) <= MOST_DELAY ||
           buffers[0]->storage->bytes + buffers[1]->storage->bytes < TY_LAUNCH_BYTES;
}

/* Plans the moves of the pair's operands `name`, and makes `joint` the two together. */
static bool plan_moves(ty_step *const pair[2], int name, int dim, move moves[2], ty_operand *joint)
{
    const ty_operand *x[] = {ty_matmul_operand(&pair[0]->task, name),
                             ty_matmul_operand(&pair[1]->task, name)};
    if (x[0]->kind == TY_ABSENT || x[1]->kind == TY_ABSENT)
        return x[0]->kind == x[1]->kind;
    int other = 3 - dim;
    bool has_gaps = dim && x[0]->stride[dim] == 1 && x[0]->size[other] > 1;
    for (int k = 0; k < 2; k++) {
        const ty_task *task = &pair[k]->task;
        int i = (int)(x[k] - task->operand);
        int64_t row = has_gaps ? x[k]->size[dim] : ty_product(x[k]->size, x[k]->rank);
        moves[k] = (move){pair[k]->buffer[i], x[0]->dtype, row, .has_gaps = has_gaps};
        if (!ty_is_temporary(moves[k].buffer) || !ty_covers_storage(task, i) || x[k]->dtype != x[0]->dtype ||
            x[k]->stride[dim] != x[0]->stride[dim] || row * (int64_t)ty_dtype_size(x[k]->dtype) % ALIGNMENT)
            return false;
    }
    moves[0].pitch = moves[1].pitch = moves[0].row + moves[1].row;
    moves[1].start = moves[0].row;
    joint->size[dim] += x[1]->size[dim];
    if (has_gaps)
        joint->stride[other] = moves[0].pitch;
    if (dim)
        joint->stride[0] = joint->size[1] * joint->size[2];
    return live_together((const ty_buffer *const[]){moves[0].buffer, moves[1].buffer}) &&
           can_move(&moves[0], pair[0]) && can_move(&moves[1], pair[1]);
}

static bool is_joinable(const ty_step *step)
{
    if (!ty_is_cuda_step(step) || !ty_is_matmul(step))
        return false;
    const ty_task *task = &step->task;
    const ty_matmul_parameters *how = &task->as.matmul;
    return !how->prologue && !how->epilogue && !how->further_terms && !how->b_format && !how->groups &&
           !ty_matmul_has(task, TY_MATMUL_ADDEND) && !ty_matmul_has(task, TY_MATMUL_MOMENTS) &&
           task->operand[TY_MATMUL_A].size[0] == 1 &&
           TY_MIN(task->operand[TY_MATMUL_A].size[1], task->operand[TY_MATMUL_B].size[2]) > TY_FEW_ROWS;
}

/* Whether they have that factor in common, and no other buffer. */
static bool are_siblings(const ty_step *a, const ty_step *b, int shared)
{
    int kept = growing[!shared][GROWING - 1].name; /* a vector along the shared factor */
    for (int i = 0; i < TY_MATMUL_OPERANDS; i++)
        for (int k = 0; a->buffer[i] && k < TY_MATMUL_OPERANDS; k++)
            if ((a->buffer[i] == b->buffer[k]) != (i == shared && k == shared) ||
                (k != i && (a->buffer[i] == a->buffer[k] || (b->buffer[i] && b->buffer[i] == b->buffer[k]))))
                return false;
    return ty_same_view(&a->task.operand[shared].view, &b->task.operand[shared].view) &&
           a->task.as.matmul.alpha == b->task.as.matmul.alpha &&
           a->task.as.matmul.tf32 == b->task.as.matmul.tf32 && !a->buffer[kept] && !b->buffer[kept];
}

static void make_moves(const move *m)
{
    for (int i = 0; i < m->buffer->use_count; i++)
        move_operands(m, m->buffer->uses[i].step, &m->buffer->uses[i].step->task);
    ty_redirect(m->buffer, m->joint, 0, 0);
}

static bool join_pair(ty_graph *graph, ty_step *const pair[2], int shared, ty_matmul_draft *draft)
{
    move moves[GROWING][2] = {0};
    ty_draft_matmul(draft, &pair[0]->task);
    for (int i = 0; i < GROWING; i++)
        if (!plan_moves(pair, growing[shared][i].name, growing[shared][i].dim, moves[i],
                        &draft->named[growing[shared][i].name]))
            return false;
    for (int i = 0; i < GROWING && moves[i][0].buffer; i++) {
        size_t bytes = moves[i][0].buffer->storage->bytes + moves[i][1].buffer->storage->bytes;
        moves[i][0].joint = moves[i][1].joint = ty_new_buffer(graph, draft->task.device, bytes);
        if (!moves[i][0].joint)
            return false;
        draft->named[growing[shared][i].name].storage = moves[i][0].joint->storage;
    }
    if (!ty_draft_is_supported(draft) || !ty_can_join(graph, pair[0], pair[1]))
        return false;
    ty_join(graph, pair[0], pair[1], ty_new_step(graph, &draft->task, pair[0], pair[1]));
    for (int i = 0; i < GROWING && moves[i][0].buffer; i++)
        for (int k = 0; k < 2 && !ty_failure(); k++)
            make_moves(&moves[i][k]);
    return true;
}

static void join_with_sibling(ty_graph *graph, ty_step *late, ty_matmul_draft *draft)
{
    for (int shared = TY_MATMUL_A; shared <= TY_MATMUL_B; shared++) {
        const ty_buffer *factor = late->buffer[shared];
        for (int i = 0; i < TY_MIN(factor->use_count, MOST_READERS); i++) {
            ty_step *early = factor->uses[i].step;
            if (early->position < late->position && is_joinable(early) && are_siblings(early, late, shared) &&
                !ty_written_between(factor, early->position, late->position) &&
                join_pair(graph, (ty_step *const[]){early, late}, shared, draft))
                return;
        }
    }
}

static bool have_same_groups(const ty_task *a, const ty_task *b)
{
    return a->as.matmul.groups == b->as.matmul.groups &&
           (!a->as.matmul.groups || ty_same_view(&ty_matmul_operands(a, TY_GROUP_ENDS).at->view,
                                                 &ty_matmul_operands(b, TY_GROUP_ENDS).at->view));
}

/* A matmul whose epilogue reads a sibling's result, as a gate's does, works out both products. */
static void take_in_product(ty_graph *graph, ty_step *late, ty_matmul_draft *draft)
{
    const ty_task *task = &late->task;
    ty_operands inputs = ty_matmul_operands(task, TY_EPILOGUE_INPUTS);
    int64_t width = task->operand[TY_MATMUL_B].size[2];
    for (int i = 0; i < inputs.count && !task->as.matmul.prologue && !task->as.matmul.b_format; i++) {
        const ty_buffer *input = late->buffer[inputs.at + i - task->operand];
        ty_step *early = input ? ty_only_writer(input) : NULL;
        if (!ty_is_matmul(early) || early->task.as.matmul.prologue || early->task.as.matmul.b_format ||
            !have_same_groups(&early->task, task) || early->task.operand[TY_MATMUL_B].size[2] != width ||
            !ty_same_view(&early->task.operand[TY_MATMUL_A].view, &task->operand[TY_MATMUL_A].view) ||
            !ty_inputs_last_until(early, late->position + 1))
            continue;
        ty_slice_matmuls(draft, (const ty_task *[]){&early->task, task}, 2, width);
        if (ty_finish_epilogue(draft, graph, late) && ty_large_matmul_suits(&draft->task) &&
            ty_can_join(graph, early, late)) {
            ty_join(graph, early, late, ty_new_step(graph, &draft->task, early, late));
            return;
        }
    }
}

void ty_join_siblings(ty_graph *graph)
{
    int mark = ty_pool_mark();
    ty_matmul_draft *draft = ty_pool_calloc(1, sizeof *draft);
    ty_compact_graph(graph);
    for (int at = 0; at < graph->count && !ty_failure(); at++)
        if (is_joinable(graph->order[at]))
            join_with_sibling(graph, graph->order[at], draft);
        else if (ty_is_cuda_step(graph->order[at]) && ty_is_matmul(graph->order[at]))
            take_in_product(graph, graph->order[at], draft);
    ty_pool_drain(mark);
}
