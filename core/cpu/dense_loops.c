#include "cpu/dense_loops.h"

#include "backend/program.h"
#include "cpu/kernels.h"
#include "cpu/parallel.h"
#include "cpu/tile_kernels.h"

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
           (task->output_count == 1 ? run_sign_change(task) || run_fill(task, execution)
                                    : run_complex_product(task));
}
