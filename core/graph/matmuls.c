#include "graph/matmuls.h"

#include "backend/match.h"

#include <string.h>

void ty_draft_matmul(ty_matmul_draft *draft, const ty_task *matmul)
{
    draft->task = *matmul;
    for (int name = 0; name < TY_MATMUL_OPERANDS; name++)
        draft->named[name] = *ty_matmul_operand(matmul, name);
    for (int run = 0; run < TY_MATMUL_RUNS; run++) {
        ty_operands operands = ty_matmul_operands(matmul, run);
        draft->run[run].count = operands.count;
        memcpy(draft->run[run].at, operands.at, (size_t)operands.count * sizeof(ty_operand));
    }
}

static int pack(ty_matmul_draft *draft, int at, const ty_operand *operands, int count)
{
    memcpy(draft->packed + at, operands, (size_t)count * sizeof(ty_operand));
    return at + count;
}

bool ty_draft_is_supported(ty_matmul_draft *draft)
{
    ty_task *task = &draft->task;
    const ty_operand_list *outputs = &draft->run[TY_EPILOGUE_OUTPUTS];
    int count = pack(draft, 0, draft->named, TY_MATMUL_INPUTS);
    for (int run = 0; run < TY_EPILOGUE_OUTPUTS; run++)
        count = pack(draft, count, draft->run[run].at, draft->run[run].count);
    task->operand = draft->packed;
    task->input_count = count;
    count = pack(draft, count, draft->named + TY_MATMUL_INPUTS, TY_MATMUL_OPERANDS - TY_MATMUL_INPUTS);
    task->output_count = pack(draft, count, outputs->at, outputs->count) - task->input_count;
    task->as.matmul.further_factors = draft->run[TY_FURTHER_FACTORS].count;
    task->as.matmul.further_terms = draft->run[TY_FURTHER_TERMS].count / 2;
    /* Parts of the result are written while others are still being worked out. */
    for (int i = task->input_count; i < ty_operands_of(task); i++)
        for (int k = 0; task->operand[i].kind == TY_MEMORY && k < task->input_count; k++)
            if (task->operand[k].kind == TY_MEMORY && task->operand[k].storage == task->operand[i].storage)
                return false;
    return ty_supports(task);
}

/* ---- Operands as matrices ---- */

static ty_operand shaped(ty_operand x, int64_t rows, int64_t columns, int64_t down, int64_t across)
{
    x.view = (ty_view){x.storage, x.offset, x.dtype, 2, {rows, columns}, {rows > 1 ? down : 0, across}};
    x.stride[1] = columns > 1 || x.kind == TY_NUMBER ? across : 1;
    return x;
}

bool ty_has_matrix_shape(const ty_task *loop, int64_t rows, int64_t columns)
{
    const ty_loop_parameters *shape = &loop->as.loop;
    return shape->rank == 1 ? shape->size[0] == rows * columns
                            : shape->rank == 2 && shape->size[0] == rows && shape->size[1] == columns;
}

ty_operand ty_as_matrix(const ty_task *loop, int operand, int64_t rows, int64_t columns)
{
    const ty_operand *x = &loop->operand[operand];
    bool is_flat = loop->as.loop.rank == 1;
    return shaped(*x, rows, columns, is_flat ? columns * x->stride[0] : x->stride[0], x->stride[!is_flat]);
}

ty_operand ty_flatten_batches(ty_operand x)
{
    return shaped(x, x.size[0] * x.size[1], x.size[2], x.size[1] > 1 ? x.stride[1] : x.stride[0],
                  x.stride[2]);
}

bool ty_same_matrix(const ty_operand *a, const ty_operand *b)
{
    const ty_task frame = {.as.loop = {.rank = 2, .size = {a->size[0], a->size[1]}}};
    return ty_same_elements(&frame, a, b);
}

bool ty_is_direct(const ty_task *loop)
{
    const ty_program *program = ty_program_of(loop);
    for (int i = 0; i < ty_operands_of(loop); i++) {
        int64_t across = loop->operand[i].stride[loop->as.loop.rank - 1];
        if (loop->operand[i].kind == TY_MEMORY && across != 1 && (across != 0 || i >= loop->input_count))
            return false;
    }
    return !program->checks && !program->indirect_inputs && !program->indirect_outputs &&
           !program->summed_outputs;
}

/* ---- Writing an epilogue ---- */

static int append(ty_matmul_draft *draft, ty_matmul_run run, const ty_operand *x)
{
    ty_operand_list *list = &draft->run[run];
    draft->is_impossible |= list->count == TY_COUNT(list->at);
    if (draft->is_impossible)
        return 0;
    list->at[list->count] = *x;
    return list->count++;
}

static void write_output(ty_matmul_draft *draft, const ty_operand *to, int value, bool summed)
{
    const ty_operand_list *outputs = &draft->run[TY_EPILOGUE_OUTPUTS];
    for (int i = 0; i < outputs->count; i++)
        draft->is_impossible |= ty_may_overlap(&outputs->at[i].view, &to->view);
    draft->is_impossible |= to->storage == draft->named[TY_MATMUL_OUT].storage;
    int output = append(draft, TY_EPILOGUE_OUTPUTS, to);
    draft->stored[output] = value;
    draft->summed |= (uint32_t)summed << output;
}

static int load_product(ty_matmul_draft *draft, int product)
{
    return ty_emit_load(&draft->builder, ty_math_dtype(draft->named[TY_MATMUL_A].dtype), product);
}

/* An operand that the matmul writes in some other pattern becomes an input, which no backend is offered. */
static int read_operand(ty_matmul_draft *draft, const ty_operand *x, ty_dtype type)
{
    ty_builder *builder = &draft->builder;
    const ty_operand_list *inputs = &draft->run[TY_EPILOGUE_INPUTS],
                          *outputs = &draft->run[TY_EPILOGUE_OUTPUTS];
    ty_operand out = ty_flatten_batches(draft->named[TY_MATMUL_OUT]);
    if (ty_same_matrix(x, &out))
        return ty_emit_convert(builder, type, load_product(draft, 0));
    for (int i = 0; i < outputs->count; i++)
        if (ty_same_matrix(x, &outputs->at[i]) && !(draft->summed >> i & 1))
            return ty_through_memory(builder, draft->stored[i], x->dtype, type);
    for (int i = 0; i < outputs->count; i++)
        draft->is_impossible |= x->kind == TY_MEMORY && x->storage == outputs->at[i].storage;
    draft->is_impossible |= x->kind == TY_MEMORY && x->storage == out.storage;
    int input = 0;
    while (input < inputs->count && !ty_same_matrix(x, &inputs->at[input]))
        input++;
    if (input == inputs->count)
        input = append(draft, TY_EPILOGUE_INPUTS, x);
    return ty_emit_load(builder, type, TY_MOST_PRODUCTS + input);
}

/* The first `known` inputs are the values in `value`, and the program's other operands are in `operand`. */
static void add_program(ty_matmul_draft *draft, const ty_program *program, const int *value, int known,
                        const ty_operand *operand)
{
    ty_builder *builder = &draft->builder;
    int renamed[TY_MAX_INSTRUCTIONS];
    for (int i = 0; i < program->count && !draft->is_impossible; i++) {
        const ty_instruction *at = &program->code[i];
        const ty_instruction *exponent = at->opcode == TY_POW ? &program->code[at->b] : NULL;
        const ty_operand *x = exponent && exponent->opcode == TY_LOAD && exponent->index >= known
                                  ? &operand[exponent->index - known]
                                  : NULL;
        if (x && x->kind == TY_NUMBER) /* a known square or cube costs far less than a power */
            renamed[at->b] = ty_emit_constant(builder, at->type,
                                              ty_is_float(x->dtype) ? ty_real_value(x->real)
                                                                    : ty_integer_value(x->integer));
        if (ty_is_write(at->opcode)) {
            const ty_operand *to = &operand[program->input_count - known + at->index];
            int stored = at->stage ? ty_summand(program, at->a) : at->a;
            bool summed = at->stage || at->opcode == TY_STORE_SUM;
            draft->is_impossible |= stored < 0 || summed != (to->size[0] > 1 && !to->stride[0]);
            write_output(draft, to, renamed[TY_MAX(stored, 0)], summed);
        } else if (at->opcode == TY_LOAD) {
            renamed[i] = at->index < known ? ty_emit_convert(builder, at->type, value[at->index])
                                           : read_operand(draft, &operand[at->index - known], at->type);
        } else {
            renamed[i] = ty_emit_copy(builder, at, renamed, at->index);
        }
    }
}

static ty_operand columns_of(ty_operand x, int64_t first, int64_t width)
{
    x.offset += first * x.stride[x.rank - 1];
    x.size[x.rank - 1] = width;
    return x;
}

/* Adds the matmul's own epilogue, for some of its columns. */
static void repeat_epilogue(ty_matmul_draft *draft, const ty_task *matmul, const int *products, int64_t first,
                            int64_t width)
{
    ty_operand operand[TY_MAX_LOOP_OPERANDS];
    int count = 0;
    for (int outputs = 0; outputs < 2; outputs++) {
        ty_operands operands = ty_matmul_operands(matmul, outputs ? TY_EPILOGUE_OUTPUTS : TY_EPILOGUE_INPUTS);
        for (int i = 0; i < operands.count; i++) {
            /* A backend's pass may have packed several columns into each element. */
            draft->is_impossible |= operands.at[i].size[1] != matmul->operand[TY_MATMUL_B].size[2];
            operand[count++] = columns_of(operands.at[i], first, width);
        }
    }
    if (matmul->as.matmul.epilogue)
        add_program(draft, matmul->as.matmul.epilogue, products, ty_product_count(matmul), operand);
}

static void begin_epilogue(ty_matmul_draft *draft, const ty_task *matmul)
{
    ty_draft_matmul(draft, matmul);
    draft->run[TY_EPILOGUE_INPUTS].count = draft->run[TY_EPILOGUE_OUTPUTS].count = draft->builder.count = 0;
    draft->summed = 0;
    draft->is_impossible = draft->builder.overflowed = false;
}

void ty_continue_epilogue(ty_matmul_draft *draft, const ty_task *matmul)
{
    int products[TY_MOST_PRODUCTS];
    begin_epilogue(draft, matmul);
    for (int i = 0; i < ty_product_count(matmul); i++)
        products[i] = load_product(draft, i);
    repeat_epilogue(draft, matmul, products, 0, draft->named[TY_MATMUL_OUT].size[2]);
}

static void leave_out(ty_operand *x)
{
    x->kind = TY_ABSENT;
    x->storage = NULL;
}

/* Adds products for some columns of the matmul, with all that it does to them. */
static void add_slice(ty_matmul_draft *draft, const ty_task *matmul, int64_t first, int64_t width)
{
    ty_builder *builder = &draft->builder;
    const ty_operand *further = ty_matmul_operands(matmul, TY_FURTHER_FACTORS).at;
    ty_operand out = columns_of(ty_flatten_batches(*ty_matmul_operand(matmul, TY_MATMUL_OUT)), first, width);
    int products[TY_MOST_PRODUCTS];
    for (int i = 0; i < ty_product_count(matmul); i++) {
        ty_operand b = columns_of(i ? further[i - 1] : matmul->operand[TY_MATMUL_B], first, width);
        products[i] = load_product(draft, append(draft, TY_FURTHER_FACTORS, &b));
    }
    ty_dtype type = ty_type_of(builder, products[0]);
    if (ty_matmul_has(matmul, TY_MATMUL_BIAS)) {
        ty_operand bias = shaped(matmul->operand[TY_MATMUL_BIAS], out.size[0], width, 0, 1);
        bias.offset += first;
        products[0] = ty_emit(builder, TY_ADD, type, 0, products[0], read_operand(draft, &bias, type), -1);
    }
    if (out.kind != TY_ABSENT) {
        write_output(draft, &out, products[0], false);
        products[0] = ty_through_memory(builder, products[0], out.dtype, type);
    }
    repeat_epilogue(draft, matmul, products, first, width);
}

void ty_slice_matmuls(ty_matmul_draft *draft, const ty_task *const *matmuls, int count, int64_t width)
{
    ty_operand_list *factors = &draft->run[TY_FURTHER_FACTORS];
    ty_operand *out = &draft->named[TY_MATMUL_OUT];
    begin_epilogue(draft, matmuls[0]);
    leave_out(&draft->named[TY_MATMUL_BIAS]);
    leave_out(out);
    out->size[2] = width;
    ty_row_major_strides(out->size, 3, out->stride);
    factors->count = 0;
    for (int i = 0; i < count; i++) {
        const ty_task *matmul = matmuls[i];
        int64_t columns = matmul->operand[TY_MATMUL_B].size[2];
        draft->is_impossible |=
            matmul->as.matmul.alpha != 1 || matmul->as.matmul.further_terms ||
            ty_matmul_has(matmul, TY_MATMUL_ADDEND) || ty_matmul_has(matmul, TY_MATMUL_A_SUMS) ||
            ty_matmul_has(matmul, TY_MATMUL_MOMENTS) || columns % width ||
            columns / width * ty_product_count(matmul) > TY_MOST_PRODUCTS - factors->count;
        for (int64_t first = 0; first < columns && !draft->is_impossible; first += width)
            add_slice(draft, matmul, first, width);
    }
    if (draft->is_impossible)
        return;
    draft->named[TY_MATMUL_B] = factors->at[0];
    memmove(factors->at, factors->at + 1, (size_t)--factors->count * sizeof(ty_operand));
}

void ty_add_to_epilogue(ty_matmul_draft *draft, const ty_task *loop)
{
    const ty_loop_parameters *shape = &loop->as.loop;
    const int64_t *size = draft->named[TY_MATMUL_OUT].size;
    draft->is_impossible |= !ty_is_direct(loop) || !ty_has_matrix_shape(loop, size[0] * size[1], size[2]) ||
                            (ty_loop_reduces(loop) && (shape->rank != 2 || shape->reduced != 1));
    ty_operand operand[TY_MAX_LOOP_OPERANDS];
    for (int i = 0; i < ty_operands_of(loop); i++)
        operand[i] = ty_as_matrix(loop, i, size[0] * size[1], size[2]);
    add_program(draft, shape->program, NULL, 0, operand);
}

static bool is_needed(const ty_graph *graph, const ty_operand *output, const ty_step *reader)
{
    if (output->kind != TY_MEMORY)
        return false;
    const ty_buffer *buffer = ty_find_buffer(graph, output->storage);
    const ty_use *use = reader ? ty_use_by(buffer, reader) : NULL;
    return !use || use->writes || ty_seen_elsewhere(buffer, reader, NULL);
}

bool ty_finish_epilogue(ty_matmul_draft *draft, const ty_graph *graph, const ty_step *reader)
{
    if (draft->is_impossible)
        return false;
    ty_builder *builder = &draft->builder;
    ty_operand_list *outputs = &draft->run[TY_EPILOGUE_OUTPUTS];
    int kept = 0, products = 1 + draft->run[TY_FURTHER_FACTORS].count;
    for (int i = 0; i < outputs->count; i++)
        if (is_needed(graph, &outputs->at[i], reader)) {
            ty_emit(builder, draft->summed >> i & 1 ? TY_STORE_SUM : TY_STORE,
                    ty_type_of(builder, draft->stored[i]), kept, draft->stored[i], -1, -1);
            outputs->at[kept++] = outputs->at[i];
        }
    outputs->count = kept;
    if (!is_needed(graph, &draft->named[TY_MATMUL_OUT], reader))
        leave_out(&draft->named[TY_MATMUL_OUT]);
    for (int i = 0; i < builder->count; i++)
        if (builder->code[i].opcode == TY_LOAD && builder->code[i].index >= TY_MOST_PRODUCTS)
            builder->code[i].index -= TY_MOST_PRODUCTS - products;
    int inputs = products + draft->run[TY_EPILOGUE_INPUTS].count;
    if (builder->count > TY_MAX_INSTRUCTIONS || inputs + kept > TY_MAX_LOOP_OPERANDS)
        return false;
    draft->task.as.matmul.epilogue = ty_finish_program(builder, inputs, kept);
    return ty_draft_is_supported(draft);
}
