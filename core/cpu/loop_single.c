/* A short loop of one arithmetic instruction, which would spend most of its time on being planned. */
#include "cpu/kernels.h"
#include "cpu/tile_kernels.h"

#include <string.h>

#define MOST_POSITIONS 4096

typedef struct {
    _Alignas(64) char bytes[TY_STRIP * 8];
} strip;

static bool is_dense(const ty_operand *operand, int type)
{
    return operand->kind == TY_MEMORY && (int)operand->dtype == type && operand->stride[0] == 1;
}

/* A number is repeated along `spare`. */
static bool read_value(const ty_task *task, const ty_instruction *in, strip *spare, ty_strips *value)
{
    const ty_operand *input = in->opcode == TY_LOAD ? &task->operand[in->index] : NULL;
    if (input && input->kind != TY_NUMBER) {
        *value = (ty_strips){ty_operand_data(input), SIZE_MAX};
        return is_dense(input, in->type);
    }
    if (!input && in->opcode != TY_CONSTANT)
        return false;
    int dtype = input ? (int)input->dtype : in->type == TY_INT64 ? TY_INT64 : TY_FLOAT64;
    ty_tile.load[dtype][ty_type_slot(in->type)](spare, input ? &input->integer : &in->integer, 1);
    ty_tile.spread(spare, spare, 1, TY_STRIP, ty_dtype_size(in->type));
    *value = (ty_strips){spare, 0};
    return true;
}

bool ty_run_single_instruction(const ty_task *task)
{
    const ty_loop_parameters *loop = &task->as.loop;
    int last = loop->program->count - 2;
    if (loop->rank != 1 || loop->reduced || loop->size[0] > MOST_POSITIONS || last < 1 || last > 3)
        return false;
    const ty_instruction *code = loop->program->code, *in = &code[last];
    const ty_operand *output = &task->operand[task->input_count];
    if (in->opcode >= TY_ARITHMETIC_COUNT || in[1].opcode != TY_STORE || in[1].a != last ||
        !is_dense(output, in->type))
        return false;
    strip spares[4];
    ty_strips values[3];
    for (int i = 0; i < last; i++)
        if (!read_value(task, &code[i], &spares[i], &values[i]))
            return false;

    ty_arithmetic *kernel = ty_tile.arithmetic[in->opcode][ty_type_slot(in->type)];
    const ty_strips *a = &values[in->a], *b = in->b < 0 ? a : &values[in->b],
                    *c = in->c < 0 ? a : &values[in->c];
    size_t count = (size_t)loop->size[0], rest = count % TY_STRIP, size = ty_dtype_size(in->type);
    char *result = ty_operand_data(output);
    if (count > rest)
        kernel(result, a, b, c, count - rest);
    if (!rest)
        return true;
    size_t done = (count - rest) * size;
    for (int i = 0; i < last; i++)
        if (values[i].mask) {
            const char *from = (const char *)values[i].data + done;
            ty_tile.spread(&spares[i], from, 1, TY_STRIP, size);
            values[i].data = memcpy(&spares[i], from, rest * size);
        }
    kernel(&spares[3], a, b, c, rest);
    memcpy(result + done, &spares[3], rest * size);
    return true;
}
