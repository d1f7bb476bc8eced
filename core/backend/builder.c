#include "backend/builder.h"

#include "base/hash.h"
#include "base/pool.h"

#include <stdlib.h>
#include <string.h>

#define PRIMITIVE(opcode, name, arity, types, a, b, c) {name, arity, TY_TYPES_##types, {a, b, c}},
const ty_primitive ty_primitives[TY_ARITHMETIC_COUNT] = {TY_ARITHMETIC(PRIMITIVE)};

ty_builder *ty_new_builder(void)
{
    return ty_pool_calloc(1, sizeof(ty_builder));
}

static int add_instruction(ty_builder *builder, ty_instruction instruction)
{
    /* Nothing equal can come before an operand. */
    int first = TY_MAX(TY_MAX(instruction.a, instruction.b), instruction.c) + 1;
    for (int i = first; i < builder->count; i++)
        if (memcmp(&builder->code[i], &instruction, offsetof(ty_instruction, inputs)) == 0 &&
            builder->code[i].integer == instruction.integer)
            return i;
    if (builder->count == TY_COUNT(builder->code)) {
        builder->overflowed = true;
        return 0;
    }
    builder->code[builder->count] = instruction;
    return builder->count++;
}

int ty_emit_constant(ty_builder *builder, ty_dtype type, ty_value number)
{
    ty_instruction constant = {.opcode = TY_CONSTANT, .type = (uint8_t)type, .a = -1, .b = -1, .c = -1};
    if (type == TY_INT64)
        constant.integer = number.kind == TY_REAL ? ty_real_to_integer(number.real) : number.integer;
    else
        constant.real = type == TY_FLOAT32 ? (float)ty_as_real(number) : ty_as_real(number);
    return add_instruction(builder, constant);
}

static ty_value constant_value(const ty_instruction *constant)
{
    return constant->type == TY_INT64 ? ty_integer_value(constant->integer) : ty_real_value(constant->real);
}

static bool is_constant(const ty_builder *builder, int value, double number)
{
    const ty_instruction *instruction = &builder->code[value];
    return instruction->opcode == TY_CONSTANT && ty_as_real(constant_value(instruction)) == number;
}

/* An existing value that the instruction would give exactly, or -1. */
static int simplified(ty_builder *builder, int opcode, ty_dtype type, int index, int a, int b, int c)
{
    const ty_instruction *first = &builder->code[TY_MAX(a, 0)];
    switch (opcode) {
    case TY_MUL: return is_constant(builder, b, 1) ? a : is_constant(builder, a, 1) ? b : -1;
    case TY_DIV:
    case TY_POW: return is_constant(builder, b, 1) ? a : -1;
    case TY_NEG: return first->opcode == TY_NEG ? first->a : -1;
    case TY_WHERE:
        if (first->opcode == TY_CONSTANT)
            return is_constant(builder, a, 0) ? c : b;
        return b == c ? b : -1;
    case TY_CONVERT:
        if (first->opcode == TY_CONSTANT)
            return ty_emit_constant(builder, type, constant_value(first));
        return first->type == type ? a : -1;
    case TY_NARROW: {
        bool is_test = first->opcode >= TY_EQ && first->opcode <= TY_LE;
        bool done = first->opcode == TY_NARROW && first->index == index;
        return index == (int)type || is_test || done || is_constant(builder, a, 0) ? a : -1;
    }
    default: return -1;
    }
}

int ty_emit(ty_builder *builder, int opcode, ty_dtype type, int index, int a, int b, int c)
{
    int existing = simplified(builder, opcode, type, index, a, b, c);
    if (existing >= 0)
        return existing;
    ty_instruction instruction = {.opcode = (uint8_t)opcode,
                                  .type = (uint8_t)type,
                                  .index = (uint8_t)index,
                                  .a = (int16_t)a,
                                  .b = (int16_t)b,
                                  .c = (int16_t)c};
    const int operands[] = {a, b, c};
    for (int i = 0; i < 3; i++)
        if (operands[i] >= 0)
            instruction.stage = TY_MAX(instruction.stage, builder->code[operands[i]].stage);
    instruction.stage += ty_is_reduction(opcode);
    return add_instruction(builder, instruction);
}

int ty_emit_load(ty_builder *builder, ty_dtype type, int input)
{
    return ty_emit(builder, TY_LOAD, type, input, -1, -1, -1);
}

int ty_emit_convert(ty_builder *builder, ty_dtype type, int a)
{
    return ty_emit(builder, TY_CONVERT, type, 0, a, -1, -1);
}

void ty_emit_store(ty_builder *builder, int output, int a)
{
    ty_emit(builder, TY_STORE, ty_type_of(builder, a), output, a, -1, -1);
}

int ty_through_memory(ty_builder *builder, int value, ty_dtype dtype, ty_dtype type)
{
    ty_dtype own = ty_type_of(builder, value), math = ty_math_dtype(dtype);
    int opcode = builder->code[value].opcode;
    if (dtype != TY_BOOL)
        value = ty_emit(builder, TY_NARROW, math, (int)dtype, ty_emit_convert(builder, math, value), -1, -1);
    else if (opcode < TY_EQ || opcode > TY_LE)
        value =
            ty_emit(builder, TY_NE, own, 0, value, ty_emit_constant(builder, own, ty_integer_value(0)), -1);
    return ty_emit_convert(builder, type, value);
}

static int renamed_operand(const int *renamed, int operand)
{
    return operand < 0 ? -1 : renamed[operand];
}

int ty_emit_copy(ty_builder *builder, const ty_instruction *instruction, const int *renamed, int index)
{
    if (instruction->opcode == TY_CONSTANT)
        return ty_emit_constant(builder, instruction->type, constant_value(instruction));
    return ty_emit(builder, instruction->opcode, instruction->type, index,
                   renamed_operand(renamed, instruction->a), renamed_operand(renamed, instruction->b),
                   renamed_operand(renamed, instruction->c));
}

int ty_mark_live(const ty_instruction *code, int count, bool *live)
{
    int live_count = 0;
    for (int i = 0; i < count; i++)
        live[i] = ty_is_write(code[i].opcode);
    for (int i = count - 1; i >= 0; i--) {
        const int operands[] = {code[i].a, code[i].b, code[i].c};
        for (int k = 0; k < 3 && live[i]; k++)
            if (operands[k] >= 0)
                live[operands[k]] = true;
        live_count += live[i];
    }
    return live_count;
}

int ty_compact_inputs(ty_builder *builder, int *source)
{
    bool live[TY_COUNT(builder->code)];
    ty_mark_live(builder->code, builder->count, live);
    int count = 0;
    for (int i = 0; i < builder->count; i++) {
        ty_instruction *load = &builder->code[i];
        if (!live[i] || !ty_is_load(load->opcode))
            continue;
        int input = 0;
        while (input < count && source[input] != load->index)
            input++;
        source[input] = load->index;
        count += input == count;
        load->index = (uint8_t)input;
    }
    return count;
}

/* Appends an instruction and notes what it adds to the program's summary. */
static void append(ty_program *program, ty_instruction instruction)
{
    uint32_t bit = 1U << (instruction.index % 32);
    const int operands[] = {instruction.a, instruction.b, instruction.c};
    instruction.inputs = ty_is_load(instruction.opcode) ? bit : 0;
    program->read_inputs |= instruction.inputs;
    for (int k = 0; k < 3 && !ty_is_reduction(instruction.opcode); k++)
        if (operands[k] >= 0)
            instruction.inputs |= program->code[operands[k]].inputs;
    if (instruction.opcode == TY_LOAD_AT)
        program->indirect_inputs |= bit;
    if (ty_is_put(instruction.opcode))
        program->indirect_outputs |= bit;
    if (instruction.opcode == TY_STORE_SUM)
        program->summed_outputs |= bit;
    program->checks |= instruction.opcode == TY_CHECK;
    program->stages = TY_MAX(program->stages, instruction.stage);
    program->code[program->count++] = instruction;
}

const ty_program *ty_finish_program(const ty_builder *builder, int input_count, int output_count)
{
    static ty_table interned = TY_TABLE_INIT;
    bool live[TY_COUNT(builder->code)];
    int count = ty_mark_live(builder->code, builder->count, live);
    if (builder->overflowed || count > TY_MAX_INSTRUCTIONS ||
        input_count + output_count > TY_MAX_LOOP_OPERANDS) {
        ty_note_failure(TY_ERR_UNSUPPORTED, "a kernel has at most %d instructions and %d operands",
                        TY_MAX_INSTRUCTIONS, TY_MAX_LOOP_OPERANDS);
        return NULL;
    }
    size_t bytes = sizeof(ty_program) + (size_t)count * sizeof(ty_instruction);
    ty_program *program = ty_calloc(1, bytes);
    if (!program)
        return NULL;
    program->input_count = input_count;
    program->output_count = output_count;

    /* Writes go last, so that no load can follow one. */
    int renamed[TY_COUNT(builder->code)];
    for (int writes = 0; writes < 2; writes++)
        for (int i = 0; i < builder->count; i++) {
            ty_instruction instruction = builder->code[i];
            if (!live[i] || ty_is_write(instruction.opcode) != writes)
                continue;
            instruction.a = (int16_t)renamed_operand(renamed, instruction.a);
            instruction.b = (int16_t)renamed_operand(renamed, instruction.b);
            instruction.c = (int16_t)renamed_operand(renamed, instruction.c);
            renamed[i] = program->count;
            append(program, instruction);
        }
    const ty_program *shared = ty_table_put(&interned, program, bytes, program);
    if (shared != program)
        free(program);
    return shared;
}
