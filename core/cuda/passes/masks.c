/* Reading one bit instead of an element that is only compared with a constant, as a ReLU's gradient does with
 * the ReLU's result. The loop that writes the elements makes the test too, and packs eight answers in a byte.
 */
#include "cuda/blas/large.h"
#include "cuda/blas/small.h"
#include "cuda/passes/passes.h"
#include "graph/matmuls.h"

#define LARGE_LOOP (1 << 22) /* less is likely to be in the cache */

/* The one instruction that uses the input, if that compares it with a constant; else NULL. */
static const ty_instruction *only_test_of(const ty_program *program, int input)
{
    const ty_instruction *test = NULL;
    for (int i = 0; i < program->count; i++) {
        const ty_instruction *at = &program->code[i];
        const int operands[] = {at->a, at->b, at->c};
        for (int k = 0; k < 3; k++) {
            const ty_instruction *used = &program->code[TY_MAX(operands[k], 0)];
            if (operands[k] < 0 || used->opcode != TY_LOAD || used->index != input)
                continue;
            if (test || at->opcode < TY_EQ || at->opcode > TY_LE ||
                program->code[operands[!k]].opcode != TY_CONSTANT)
                return NULL;
            test = at;
        }
    }
    return test;
}

/* Whether the loop takes the operand's elements in aligned runs of eight, and has room for two more. */
static bool goes_by_eights(const ty_task *task, int link)
{
    const ty_loop_parameters *loop = &task->as.loop;
    int inner = loop->rank - 1;
    int64_t multiples = task->operand[link].offset | loop->size[inner];
    for (int d = 0; d < inner; d++)
        multiples |= task->operand[link].stride[d];
    for (int i = 0; i < ty_operands_of(task); i++)
        if (task->operand[i].kind == TY_MEMORY && task->operand[i].stride[inner] > 1)
            return false;
    return multiples % 8 == 0 && task->operand[link].stride[inner] == 1 && !ty_is_scattered(task, link) &&
           loop->rank < TY_MAX_RANK && ty_operands_of(task) + 2 <= TY_MAX_LOOP_OPERANDS &&
           loop->program->count + 16 <= TY_MAX_INSTRUCTIONS && !loop->program->summed_outputs;
}

/* Gives the loop an innermost dimension of eight, and a last input that counts along it. */
static void split_in_eights(const ty_task *task, ty_loop *out)
{
    ty_copy_loop(out, task);
    ty_loop_parameters *loop = &out->task.as.loop;
    int inner = loop->rank++;
    loop->size[inner - 1] /= 8;
    loop->size[inner] = 8;
    loop->reduced |= (loop->reduced >> (inner - 1)) << inner;
    for (int i = 0; i < ty_operands_of(task); i++) {
        ty_operand *operand = &out->operand[i + (i >= task->input_count)];
        *operand = task->operand[i];
        operand->stride[inner] = operand->stride[inner - 1];
        operand->stride[inner - 1] *= 8;
    }
    ty_operand *counter = &out->operand[out->task.input_count++];
    *counter = (ty_operand){.kind = TY_POSITION};
    counter->dtype = TY_INT64;
    counter->stride[inner] = 1;
}

static ty_operand bytes_for(const ty_operand *elements, int rank, ty_storage *mask)
{
    ty_operand bytes = {.kind = TY_MEMORY};
    bytes.view = (ty_view){mask, elements->offset / 8, TY_UINT8};
    for (int d = 0; d < rank - 1; d++)
        bytes.stride[d] = elements->stride[d] / 8;
    return bytes;
}

static int emit_integer(ty_builder *builder, int opcode, int a, int b)
{
    return ty_emit(builder, opcode, TY_INT64, 0, a, b, -1);
}

static ty_step *finish(ty_graph *graph, ty_loop *loop, ty_builder *builder, const ty_step *old)
{
    ty_task *task = &loop->task;
    task->as.loop.program = ty_finish_program(builder, task->input_count, task->output_count);
    if (ty_failure())
        return NULL;
    ty_simplify_loop(task);
    return ty_new_step(graph, task, old, NULL);
}

/* `test` belongs to `reader`. */
static ty_step *packing(ty_graph *graph, const ty_step *writer, int link, const ty_program *reader,
                        const ty_instruction *test, ty_storage *mask, ty_builder *builder)
{
    const ty_task *task = &writer->task;
    const ty_program *program = ty_program_of(task);
    ty_dtype dtype = task->operand[link].dtype, math = ty_math_dtype(dtype);
    int renamed[TY_MAX_INSTRUCTIONS], stored = 0;
    builder->count = 0;
    for (int i = 0; i < program->count; i++) {
        const ty_instruction *at = &program->code[i];
        renamed[i] = ty_emit_copy(builder, at, renamed, at->index);
        if (at->opcode == TY_STORE && task->input_count + at->index == link)
            stored = ty_emit(builder, TY_NARROW, math, (int)dtype,
                             ty_emit_convert(builder, math, renamed[at->a]), -1, -1);
    }
    const int compared[] = {test->a, test->b};
    for (int k = 0; k < 2; k++) {
        const ty_instruction *at = &reader->code[compared[k]];
        renamed[compared[k]] = at->opcode == TY_LOAD ? ty_emit_convert(builder, at->type, stored)
                                                     : ty_emit_copy(builder, at, renamed, 0);
    }
    int bit = ty_emit_convert(builder, TY_INT64, ty_emit_copy(builder, test, renamed, 0));
    int placed =
        emit_integer(builder, TY_SHIFT_LEFT, bit, ty_emit_load(builder, TY_INT64, task->input_count));
    ty_emit_store(builder, task->output_count, emit_integer(builder, TY_REDUCE_SUM, placed, -1));

    ty_loop loop;
    split_in_eights(task, &loop);
    loop.task.as.loop.reduced = 1U << task->as.loop.rank;
    loop.operand[ty_operands_of(&loop.task)] =
        bytes_for(&loop.operand[link + 1], loop.task.as.loop.rank, mask);
    loop.task.output_count++;
    return finish(graph, &loop, builder, writer);
}

static ty_step *unpacking(ty_graph *graph, const ty_step *reader, int link, const ty_instruction *test,
                          ty_storage *mask, ty_builder *builder)
{
    const ty_task *task = &reader->task;
    const ty_program *program = ty_program_of(task);
    int renamed[TY_MAX_INSTRUCTIONS];
    builder->count = 0;
    int byte = ty_emit_load(builder, TY_INT64, link),
        place = ty_emit_load(builder, TY_INT64, task->input_count);
    int one = ty_emit_constant(builder, TY_INT64, ty_integer_value(1));
    int bit = emit_integer(builder, TY_BIT_AND, emit_integer(builder, TY_SHIFT_RIGHT, byte, place), one);
    for (int i = 0; i < program->count; i++) {
        const ty_instruction *at = &program->code[i];
        renamed[i] = at == test ? ty_emit_convert(builder, at->type, emit_integer(builder, TY_EQ, bit, one))
                                : ty_emit_copy(builder, at, renamed, at->index);
    }
    ty_loop loop;
    split_in_eights(task, &loop);
    loop.operand[link] = bytes_for(&loop.operand[link], loop.task.as.loop.rank, mask);
    return finish(graph, &loop, builder, reader);
}

/* The output through which a plain element-wise loop fills the buffer that `read` names, or -1. */
static int filling_output(const ty_step *writer, const ty_operand *read)
{
    if (!ty_is_loop(writer) || ty_loop_reduces(&writer->task) ||
        ty_program_of(&writer->task)->indirect_outputs)
        return -1;
    const ty_task *task = &writer->task;
    for (int i = task->input_count; i < ty_operands_of(task); i++)
        if (task->operand[i].storage == read->storage && task->operand[i].dtype == read->dtype)
            return ty_covers_storage(task, i) && goes_by_eights(task, i) ? i : -1;
    return -1;
}

/* The large kernel can read an epilogue's input as bits. NULL if another kernel would run. */
static ty_step *unpacking_matmul(ty_graph *graph, const ty_step *reader, int input,
                                 const ty_instruction *test, ty_storage *mask, ty_matmul_draft *draft)
{
    const ty_program *program = reader->task.as.matmul.epilogue;
    ty_builder *builder = &draft->builder;
    int renamed[TY_MAX_INSTRUCTIONS];
    ty_draft_matmul(draft, &reader->task);
    ty_operand *x = &draft->run[TY_EPILOGUE_INPUTS].at[input - ty_product_count(&reader->task)];
    if ((x->offset | x->size[1] | x->stride[0]) % 8 || !x->stride[0] || !x->stride[1])
        return NULL;
    x->view =
        (ty_view){mask, x->offset / 8, TY_UINT8, 2, {x->size[0], x->size[1] / 8}, {x->stride[0] / 8, 1}};
    builder->count = 0;
    for (int i = 0; i < program->count; i++) {
        const ty_instruction *at = &program->code[i];
        renamed[i] = at == test ? ty_emit_load(builder, at->type, input)
                                : ty_emit_copy(builder, at, renamed, at->index);
    }
    draft->task.as.matmul.epilogue = ty_finish_program(builder, program->input_count, program->output_count);
    return !ty_failure() && ty_draft_is_supported(draft) && ty_large_matmul_suits(&draft->task) &&
                   !ty_small_matmul_suits(&draft->task)
               ? ty_new_step(graph, &draft->task, reader, NULL)
               : NULL;
}

/* Returns the step that stands where `reader` did. */
static ty_step *try_packing(ty_graph *graph, ty_step *reader, int operand, ty_matmul_draft *draft)
{
    const ty_task *task = &reader->task;
    const ty_operand *read = &task->operand[operand];
    if (!reader->buffer[operand] || !ty_is_float(read->dtype) ||
        (ty_is_loop(reader) && !goes_by_eights(task, operand)) ||
        ty_operand_bytes(task, operand) < LARGE_LOOP * (int64_t)ty_dtype_size(read->dtype))
        return reader;
    const ty_program *program = ty_is_loop(reader) ? ty_program_of(task) : task->as.matmul.epilogue;
    int input = ty_is_loop(reader)
                    ? operand
                    : ty_product_count(task) + (int)(read - ty_matmul_operands(task, TY_EPILOGUE_INPUTS).at);
    const ty_instruction *test = only_test_of(program, input);
    ty_step *writer = test ? ty_only_writer(reader->buffer[operand]) : NULL;
    int output = filling_output(writer, read);
    if (output < 0 || writer->position >= reader->position)
        return reader;
    ty_storage *mask = ty_storage_wrap(task->device, NULL,
                                       read->storage->bytes / ty_dtype_size(read->dtype) / 8, NULL, NULL);
    ty_step *packs = mask ? packing(graph, writer, output, program, test, mask, &draft->builder) : NULL;
    ty_step *unpacks = !packs               ? NULL
                       : ty_is_loop(reader) ? unpacking(graph, reader, input, test, mask, &draft->builder)
                                            : unpacking_matmul(graph, reader, input, test, mask, draft);
    ty_storage_release(mask);
    if (!unpacks)
        return reader;
    ty_replace_step(graph, writer, packs);
    ty_replace_step(graph, reader, unpacks);
    return unpacks;
}

void ty_pack_masks(ty_graph *graph)
{
    int mark = ty_pool_mark();
    ty_matmul_draft *draft = ty_pool_calloc(1, sizeof *draft);
    for (int at = 0; at < graph->count && !ty_failure(); at++) {
        ty_step *step = graph->order[at];
        for (int i = 0; ty_is_loop(step) && ty_is_cuda_step(step) && i < step->task.input_count; i++)
            step = try_packing(graph, step, i, draft);
        if (!ty_is_matmul(step) || !ty_is_cuda_step(step))
            continue;
        ty_operands inputs = ty_matmul_operands(&step->task, TY_EPILOGUE_INPUTS);
        for (int i = 0, first = (int)(inputs.at - step->task.operand); i < inputs.count; i++)
            step = try_packing(graph, step, first + i, draft);
    }
    ty_pool_drain(mark);
}
