/* Building scalar programs. Values are instruction numbers. */
#ifndef TY_BACKEND_BUILDER_H
#define TY_BACKEND_BUILDER_H

#include "backend/program.h"

/* Set `count` to 0 and `overflowed` to false to start. Dead code takes room until the end. */
typedef struct {
    int count;
    bool overflowed;
    ty_instruction code[3 * TY_MAX_INSTRUCTIONS];
} ty_builder;

typedef enum { TY_TYPES_ANY, TY_TYPES_FLOAT, TY_TYPES_INTEGER } ty_primitive_types;

typedef struct {
    const char *name;
    int arity;
    ty_primitive_types types;
    const char *grad[3];
} ty_primitive;

extern const ty_primitive ty_primitives[TY_ARITHMETIC_COUNT];

/* A builder that the pool owns, or NULL with a failure pending. */
ty_builder *ty_new_builder(void);

/* Adds an instruction, unless an equal or simpler one gives the value. Unused operands are -1. */
int ty_emit(ty_builder *builder, int opcode, ty_dtype type, int index, int a, int b, int c);
int ty_emit_constant(ty_builder *builder, ty_dtype type, ty_value number);
int ty_emit_load(ty_builder *builder, ty_dtype type, int input);
int ty_emit_convert(ty_builder *builder, ty_dtype type, int a);
void ty_emit_store(ty_builder *builder, int output, int a);
/* The value as a load would find it after a store, so that results do not depend on what was fused. */
int ty_through_memory(ty_builder *builder, int value, ty_dtype dtype, ty_dtype type);
/* Adds an instruction of other code, whose earlier values became `renamed`, with a new `index`. */
int ty_emit_copy(ty_builder *builder, const ty_instruction *instruction, const int *renamed, int index);

static inline ty_dtype ty_type_of(const ty_builder *builder, int value)
{
    return (ty_dtype)builder->code[value].type;
}

static inline bool ty_is_load(int opcode)
{
    return opcode == TY_LOAD || opcode == TY_LOAD_AT;
}

/* Marks the instructions that the writes need and returns their number. */
int ty_mark_live(const ty_instruction *code, int count, bool *live);
/* Renumbers the inputs that are read from 0, noting in `source` which each was. Returns how many. */
int ty_compact_inputs(ty_builder *builder, int *source);
/* The interned program of the live instructions, or NULL with a failure pending. */
const ty_program *ty_finish_program(const ty_builder *builder, int input_count, int output_count);

#endif
