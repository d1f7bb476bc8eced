#include "cpu/dense_loops.h"

#include "backend/program.h"
#include "cpu/kernels.h"
#include "cpu/parallel.h"
#include "cpu/tile_kernels.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

/* ---- Products of complex numbers ---- */

typedef struct {
    float *y;
    const float *a, *b;
} numbers;

/* The data of an operand that takes every other float, or else NULL. */
static float *part_in(const ty_operand *x)
{
    return x->kind == TY_MEMORY && x->dtype == TY_FLOAT32 && x->stride[0] == 2 ? ty_operand_data(x) : NULL;
}

/* Finds the parts p, q, r and s, if `value` is p * q + r * s, or the same with another `opcode` than +. */
static bool find_terms(const ty_task *task, int value, int opcode, const float *parts[4])
{
    const ty_instruction *code = task->as.loop.program->code, *total = &code[value];
    if ((int)total->opcode != opcode || total->type != TY_FLOAT32)
        return false;
    for (int i = 0; i < 4; i++) {
        const ty_instruction *term = &code[i < 2 ? total->a : total->b];
        if (term->opcode != TY_MUL)
            return false;
        const ty_instruction *factor = &code[i % 2 ? term->b : term->a];
        parts[i] = factor->opcode == TY_LOAD ? part_in(&task->operand[factor->index]) : NULL;
        if (!parts[i])
            return false;
    }
    return true;
}

static void multiply_share(void *context, int64_t first, int64_t end, int worker)
{
    (void)worker;
    const numbers *n = context;
    TY_SIMD_BEST(ty_multiply_complex)(n->y + 2 * first, n->a + 2 * first, n->b + 2 * first, end - first);
}

static bool run_complex_product(const ty_task *task)
{
    const ty_loop_parameters *loop = &task->as.loop;
    if (task->output_count != 2 || task->input_count != 4)
        return false;
    const float *re[4], *im[4];
    int found = 0;
    for (int i = 0; i < loop->program->count; i++) {
        const ty_instruction *in = &loop->program->code[i];
        if (in->opcode == TY_STORE)
            found +=
                in->index ? find_terms(task, in->a, TY_ADD, im) << 1 : find_terms(task, in->a, TY_SUB, re);
    }
    float *y = part_in(&task->operand[4]);
    if (found != 3 || loop->program->count != 12 || !y || part_in(&task->operand[5]) != y + 1)
        return false;
    const float *a = re[0], *b = re[1];
    if (re[2] != a + 1 || re[3] != b + 1 || im[0] != a || im[1] != b + 1 || im[2] != a + 1 || im[3] != b)
        return false;
    ty_parallel_for(loop->size[0], 0.3, multiply_share, &(numbers){y, a, b});
    return true;
}

/* ---- Signs ---- */

static void change_signs(void *context, int64_t first, int64_t end, int worker)
{
    (void)worker;
    const ty_task *task = context;
    bool negates = task->as.loop.program->code[1].opcode == TY_NEG;
    const uint16_t *x = ty_operand_data(&task->operand[0]);
    uint16_t *y = ty_operand_data(&task->operand[1]);
    TY_SIMD_BEST(ty_change_signs)
    (y + first, x + first, negates ? 0xffff : 0x7fff, negates ? 0x8000 : 0, end - first);
}

static bool is_dense(const ty_operand *x)
{
    return x->kind == TY_MEMORY && x->stride[0] == 1;
}

static bool run_sign_change(const ty_task *task)
{
    const ty_program *program = task->as.loop.program;
    const ty_instruction *code = program->code;
    const ty_operand *x = task->operand, *y = x + 1;
    if (program->count != 3 || task->input_count != 1 || code[0].opcode != TY_LOAD ||
        code[0].type != TY_FLOAT32 || (code[1].opcode != TY_NEG && code[1].opcode != TY_ABS) ||
        code[2].opcode != TY_STORE || code[2].a != 1 || !is_dense(x) || !is_dense(y) ||
        !ty_is_half(x->dtype) || y->dtype != x->dtype)
        return false;
    ty_parallel_for(task->as.loop.size[0], 0.05, change_signs, (void *)task);
    return true;
}

/* ---- Costly functions of a half, such as GELU, as tables of what the loop gives for every input ---- */

enum { HALVES = 1 << 16, MOST_TABLES = 4 };

typedef struct {
    ty_dtype dtype;
    const ty_program *program;
    uint16_t result[HALVES];
} table;

static table *make_table(const ty_task *task, ty_execution *execution)
{
    table *t = malloc(sizeof *t);
    if (!t)
        return NULL;
    t->dtype = task->operand->dtype, t->program = task->as.loop.program;
    for (int i = 0; i < HALVES; i++)
        t->result[i] = (uint16_t)i;
    ty_storage storage = {.data = t->result, .device = task->device};
    ty_operand all = {.kind = TY_MEMORY, .view = {&storage, 0, t->dtype, 1, {HALVES}, {1}}};
    ty_task in_place = *task;
    in_place.operand = (ty_operand[]){all, all};
    in_place.as.loop.size[0] = HALVES;
    if (!ty_cpu_loop(&in_place, execution))
        return t;
    free(t);
    return NULL;
}

/* Tables are kept for good, so there may be no room for another. */
static const table *table_for(const ty_task *task, ty_execution *execution)
{
    static table *_Atomic tables[MOST_TABLES];
    for (int i = 0; i < MOST_TABLES; i++) {
        table *kept = atomic_load(&tables[i]);
        if (!kept) {
            table *made = make_table(task, execution);
            if (!made || atomic_compare_exchange_strong(&tables[i], &kept, made))
                return made;
            free(made);
        }
        if (kept->program == task->as.loop.program && kept->dtype == task->operand->dtype)
            return kept;
    }
    return NULL;
}

typedef struct {
    const uint16_t *result, *x;
    uint16_t *y;
} lookups;

static void look_up(void *context, int64_t first, int64_t end, int worker)
{
    (void)worker;
    const lookups l = *(const lookups *)context;
#pragma GCC unroll 8
    for (int64_t i = first; i < end; i++)
        l.y[i] = l.result[l.x[i]];
}

static bool run_from_table(const ty_task *task, ty_execution *execution)
{
    const ty_program *program = task->as.loop.program;
    const ty_operand *x = task->operand, *y = x + 1;
    if (task->as.loop.size[0] <= HALVES || task->input_count != 1 || program->indirect_inputs ||
        program->indirect_outputs || program->summed_outputs || program->stages || program->checks ||
        !is_dense(x) || !is_dense(y) || !ty_is_half(x->dtype) || y->dtype != x->dtype)
        return false;
    bool is_costly = false;
    for (int i = 0; i < program->count; i++)
        is_costly |= program->code[i].opcode == TY_ERFC;
    const table *t = is_costly ? table_for(task, execution) : NULL;
    if (t)
        ty_parallel_for(task->as.loop.size[0], 0.3, look_up,
                        &(lookups){t->result, ty_operand_data(x), ty_operand_data(y)});
    return t != NULL;
}

/* ---- Fills ---- */

typedef struct {
    char *to, value[8];
    size_t size;
} filling;

static void fill_share(void *context, int64_t first, int64_t end, int worker)
{
    (void)worker;
    filling *f = context;
    for (int64_t count; (count = TY_MIN(end - first, 1 << 24)) > 0; first += count)
        ty_tile.move(&(ty_grid){f->to + (size_t)first * f->size, 0, 1}, &(ty_grid){f->value}, 1, (int)count,
                     f->size);
}

/* The loop itself makes the first element, which the others copy. */
static bool run_fill(const ty_task *task, ty_execution *execution)
{
    const ty_program *program = task->as.loop.program;
    const ty_instruction *code = program->code;
    const ty_operand *y = &task->operand[task->input_count];
    if (program->count != 2 || task->as.loop.size[0] < 1 << 16 || code[1].opcode != TY_STORE || !is_dense(y))
        return false;
    const ty_operand *x = code[0].opcode == TY_LOAD ? &task->operand[code[0].index] : NULL;
    if (x ? x->kind != TY_NUMBER && (x->kind != TY_MEMORY || x->stride[0]) : code[0].opcode != TY_CONSTANT)
        return false;
    ty_task first = *task;
    first.as.loop.size[0] = 1;
    if (ty_cpu_loop(&first, execution))
        return false;
    filling f = {ty_operand_data(y), .size = ty_dtype_size(y->dtype)};
    memcpy(f.value, f.to, f.size);
    ty_parallel_for(task->as.loop.size[0], 0.015 * (double)f.size, fill_share, &f);
    return true;
}

bool ty_run_dense_loop(const ty_task *task, ty_execution *execution)
{
    return task->as.loop.rank == 1 && !task->as.loop.reduced &&
           (task->output_count == 1
                ? run_sign_change(task) || run_from_table(task, execution) || run_fill(task, execution)
                : run_complex_product(task));
}
