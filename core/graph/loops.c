/* Measuring loops, and dropping their outputs. */
#include "graph/loops.h"

#include "backend/builder.h"

#include <string.h>

#define CHEAP 12        /* instructions that hide behind a loop's loads on the CPU; twice that on a GPU */
#define COSTLY_OPCODE 6 /* what a division or an exponential counts for */

void ty_copy_loop(ty_loop *to, const ty_task *from)
{
    to->task = *from;
    to->task.operand = memmove(to->operand, from->operand, (size_t)ty_operands_of(from) * sizeof(ty_operand));
}

/* For each instruction, the operand of the known output that holds exactly its value, or 0. */
static void find_stored(const ty_task *task, ty_outputs known, uint8_t *stored)
{
    const ty_program *program = ty_program_of(task);
    const ty_instruction *code = program->code;
    memset(stored, 0, (size_t)program->count);
    for (const ty_instruction *store = code; known && store < code + program->count; store++) {
        int operand = task->input_count + store->index;
        if (store->opcode != TY_STORE || !(known >> store->index & 1))
            continue;
        ty_dtype dtype = task->operand[operand].dtype;
        for (int i = store->a; i < program->count; i++)
            if (i == store->a
                    ? code[i].type == dtype
                    : code[i].opcode == TY_NARROW && code[i].a == store->a && code[i].index == dtype)
                stored[i] = (uint8_t)operand;
    }
}

uint32_t ty_operands_to_resume(const ty_task *task, ty_outputs kept, ty_outputs known)
{
    const ty_program *program = ty_program_of(task);
    uint8_t stored[TY_MAX_INSTRUCTIONS];
    bool live[TY_MAX_INSTRUCTIONS + 1] = {0}; /* from -1 */
    uint32_t operands = 0;
    find_stored(task, known, stored);
    for (int i = program->count - 1; i >= 0; i--) {
        const ty_instruction *at = &program->code[i];
        if (ty_is_write(at->opcode) ? !(kept >> at->index & 1) : !live[i + 1])
            continue;
        if (stored[i] || ty_is_load(at->opcode))
            operands |= 1U << (stored[i] ? stored[i] : at->index);
        if (!stored[i])
            live[at->a + 1] = live[at->b + 1] = live[at->c + 1] = true;
    }
    return operands;
}

bool ty_trim_loop(const ty_task *task, ty_outputs kept, ty_loop *out)
{
    return ty_resume_loop(task, kept, 0, out);
}

bool ty_resume_loop(const ty_task *task, ty_outputs kept, ty_outputs known, ty_loop *out)
{
    const ty_program *program = ty_program_of(task);
    uint8_t stored[TY_MAX_INSTRUCTIONS];
    find_stored(task, known, stored);
    int mark = ty_pool_mark();
    ty_builder *builder = ty_new_builder();
    if (!builder)
        return false;
    int renamed[TY_MAX_INSTRUCTIONS], source[TY_MAX_LOOP_OPERANDS], output_count = 0;
    ty_operand outputs[TY_MAX_LOOP_OPERANDS];
    for (int i = 0; i < program->count; i++) {
        const ty_instruction *at = &program->code[i];
        if (stored[i]) {
            renamed[i] = ty_emit_load(builder, at->type, stored[i]);
        } else if (!ty_is_write(at->opcode)) {
            renamed[i] = ty_emit_copy(builder, at, renamed, at->index);
        } else if (kept >> at->index & 1) {
            outputs[output_count] = task->operand[task->input_count + at->index];
            ty_emit_copy(builder, at, renamed, output_count++);
        }
    }
    int input_count = ty_compact_inputs(builder, source);
    out->task = *task;
    out->task.operand = out->operand;
    out->task.input_count = input_count;
    out->task.output_count = output_count;
    out->task.as.loop.program = ty_finish_program(builder, input_count, output_count);
    for (int i = 0; i < input_count + output_count; i++)
        out->operand[i] = i < input_count ? task->operand[source[i]] : outputs[i - input_count];
    ty_pool_drain(mark);
    if (!ty_failure())
        ty_simplify_loop(&out->task);
    return !ty_failure();
}

bool ty_is_cheap(const ty_task *loop)
{
    const ty_program *program = ty_program_of(loop);
    int cost = 0;
    for (int i = 0; i < program->count; i++) {
        int opcode = program->code[i].opcode;
        bool is_costly = (opcode >= TY_DIV && opcode <= TY_POW) ||
                         (opcode >= TY_SQRT && opcode <= TY_LGAMMA) || opcode == TY_RANDOM ||
                         opcode == TY_LOAD_AT;
        cost += is_costly ? COSTLY_OPCODE : opcode < TY_ARITHMETIC_COUNT;
    }
    return cost <= (ty_is_cpu(loop->device) ? CHEAP : 2 * CHEAP);
}

bool ty_can_repeat(const ty_step *step)
{
    if (!ty_is_loop(step) || ty_loop_reduces(&step->task))
        return false;
    const ty_program *program = ty_program_of(&step->task);
    return !program->checks && !program->indirect_outputs;
}

static int find_operand(const ty_task *task, int first, int end, const ty_storage *storage)
{
    for (int i = first; i < end; i++)
        if (task->operand[i].kind == TY_MEMORY && task->operand[i].storage == storage)
            return i;
    return -1;
}

int ty_find_input(const ty_task *task, int first, const ty_storage *storage)
{
    return find_operand(task, first, task->input_count, storage);
}

int ty_find_output(const ty_task *task, const ty_storage *storage)
{
    return find_operand(task, task->input_count, ty_operands_of(task), storage);
}

int64_t ty_loop_positions(const ty_task *task)
{
    return ty_product(task->as.loop.size, task->as.loop.rank);
}

int64_t ty_loop_group_size(const ty_task *task)
{
    int64_t count = 1;
    for (int d = 0; d < task->as.loop.rank; d++)
        count *= task->as.loop.reduced >> d & 1 ? task->as.loop.size[d] : 1;
    return count;
}

bool ty_same_elements(const ty_task *task, const ty_operand *a, const ty_operand *b)
{
    if (a->kind != b->kind || a->kind == TY_ABSENT)
        return a->kind == b->kind;
    if (a->kind == TY_NUMBER)
        return a->dtype == b->dtype && a->integer == b->integer;
    for (int d = 0; d < task->as.loop.rank; d++)
        if (task->as.loop.size[d] != 1 && a->stride[d] != b->stride[d])
            return false;
    return a->offset == b->offset && a->dtype == b->dtype &&
           (a->kind != TY_MEMORY || a->storage == b->storage);
}

bool ty_is_scattered(const ty_task *task, int operand)
{
    const ty_program *program = ty_program_of(task);
    int output = operand - task->input_count;
    return (output < 0 ? program->indirect_inputs >> operand : program->indirect_outputs >> output) & 1;
}

/* The operand as a view whose repeated dimensions have size 1. */
static ty_view distinct_part(const ty_task *task, int operand)
{
    ty_view view = task->operand[operand].view;
    if (task->kernel == TY_KERNEL_LOOP) {
        view.rank = task->as.loop.rank;
        memcpy(view.size, task->as.loop.size, sizeof view.size);
    }
    for (int d = 0; d < view.rank; d++)
        view.size[d] = view.stride[d] ? view.size[d] : TY_MIN(view.size[d], 1);
    return view;
}

bool ty_may_meet(const ty_task *a, int a_operand, const ty_task *b, int b_operand)
{
    ty_view first = distinct_part(a, a_operand), second = distinct_part(b, b_operand);
    return ty_may_overlap(&first, &second);
}

int64_t ty_operand_bytes(const ty_task *task, int operand)
{
    const ty_operand *at = &task->operand[operand];
    if (at->kind != TY_MEMORY)
        return 0;
    bool is_loop = task->kernel == TY_KERNEL_LOOP;
    const int64_t *size = is_loop ? task->as.loop.size : at->size;
    int64_t bytes = (int64_t)ty_dtype_size(at->dtype);
    for (int d = 0; d < (is_loop ? task->as.loop.rank : at->rank); d++)
        bytes *= at->stride[d] ? size[d] : TY_MIN(size[d], 1);
    return bytes;
}

int64_t ty_traffic(const ty_task *task)
{
    int64_t bytes = 0;
    for (int i = 0; i < ty_operands_of(task); i++)
        bytes += ty_operand_bytes(task, i);
    return bytes;
}

bool ty_covers_storage(const ty_task *task, int operand)
{
    const ty_operand *at = &task->operand[operand];
    if (at->kind != TY_MEMORY || (task->kernel == TY_KERNEL_LOOP && ty_is_scattered(task, operand)))
        return false;
    ty_view view = distinct_part(task, operand);
    return at->offset == 0 && ty_is_dense(&view) &&
           ty_operand_bytes(task, operand) == (int64_t)at->storage->bytes;
}

int ty_flat_opcode(const ty_task *task)
{
    if (task->kernel != TY_KERNEL_LOOP || task->as.loop.rank != 1 || ty_loop_reduces(task) ||
        task->output_count != 1)
        return -1;
    const ty_program *program = ty_program_of(task);
    const ty_instruction *store = &program->code[program->count - 1];
    int loads = 0;
    for (int i = 0; i < program->count; i++)
        loads += program->code[i].opcode == TY_LOAD;
    if (loads != program->input_count || program->count > loads + 2 || store->opcode != TY_STORE)
        return -1;
    for (int i = 0; i < ty_operands_of(task); i++)
        if (task->operand[i].kind != TY_NUMBER &&
            (!ty_covers_storage(task, i) || task->operand[i].stride[0] != 1))
            return -1;
    return program->code[store->a].opcode;
}
