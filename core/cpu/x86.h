/* Machine code for a loop over vectors of float32 or float64, with AVX2 or AVX-512. */
#ifndef TY_CPU_X86_H
#define TY_CPU_X86_H

#include "cpu/loop_plan.h"

/* An instruction, as Intel's manual has it: prefix (none, 66, F3), map (0F, 0F38, 0F3A) and opcode. */
#define TY_X86(prefix, map, opcode) ((prefix) << 10 | (map) << 8 | (opcode))

enum {
    TY_X86_LOAD = TY_X86(0, 1, 0x10),
    TY_X86_STORE = TY_X86(0, 1, 0x11),
    TY_X86_SQRT = TY_X86(0, 1, 0x51),
    TY_X86_AND = TY_X86(0, 1, 0x54),
    TY_X86_OR = TY_X86(0, 1, 0x56),
    TY_X86_XOR = TY_X86(0, 1, 0x57),
    TY_X86_ADD = TY_X86(0, 1, 0x58),
    TY_X86_MUL = TY_X86(0, 1, 0x59),
    TY_X86_FROM_INTEGERS = TY_X86(0, 1, 0x5b),
    TY_X86_TO_INTEGERS = TY_X86(2, 1, 0x5b),
    TY_X86_SUB = TY_X86(0, 1, 0x5c),
    TY_X86_MIN = TY_X86(0, 1, 0x5d), /* these two give the second operand if either is NaN */
    TY_X86_MAX = TY_X86(0, 1, 0x5f),
    TY_X86_DIV = TY_X86(0, 1, 0x5e),
    TY_X86_SUB_INTEGERS = TY_X86(1, 1, 0xfa),
    TY_X86_ADD_INTEGERS = TY_X86(1, 1, 0xfe),
    TY_X86_FROM_HALVES = TY_X86(1, 2, 0x13),
    TY_X86_PERMUTE = TY_X86(1, 2, 0x16), /* the lanes of the second operand that the first names */
    TY_X86_BROADCAST = TY_X86(1, 2, 0x18),
    TY_X86_SCALE = TY_X86(1, 2, 0x2c), /* AVX-512 only */
    TY_X86_FROM_BYTES = TY_X86(1, 2, 0x31),
    TY_X86_FROM_SHORTS = TY_X86(1, 2, 0x33),
    TY_X86_MUL_ADD = TY_X86(1, 2, 0xa8),
    TY_X86_MUL_SUB = TY_X86(1, 2, 0xaa),
    TY_X86_SUB_MUL = TY_X86(1, 2, 0xac),
    TY_X86_ROUND = TY_X86(1, 3, 0x08),
    TY_X86_TO_HALVES = TY_X86(1, 3, 0x1d),
    TY_X86_TO_BYTES = TY_X86(2, 2, 0x31), /* these two only as stores, of lanes that fit */
    TY_X86_TO_SHORTS = TY_X86(2, 2, 0x33),
};

/* Immediate operands. */
enum { TY_X86_EQ = 0, TY_X86_LT = 1, TY_X86_LE = 2, TY_X86_UNORDERED = 3, TY_X86_NE = 4 };
enum { TY_X86_RIGHT = 2, TY_X86_RIGHT_WITH_SIGN = 4, TY_X86_LEFT = 6 };
enum { TY_X86_NEAREST = 8, TY_X86_DOWN, TY_X86_UP, TY_X86_TO_ZERO };

typedef enum {
    TY_VECTOR_CONSTANT,   /* the bits `number` in each lane */
    TY_VECTOR_RECIPROCAL, /* of the length of a row */
    /* In these six, `number` is a place among the chain's values. */
    TY_VECTOR_NUMBER,   /* its one element in each lane */
    TY_VECTOR_OF_ROW,   /* a load from the element for the first lane's row */
    TY_VECTOR_REPEATED, /* a load that heeds its mask */
    TY_VECTOR_EVERY_OTHER,
    TY_VECTOR_LOAD,
    TY_VECTOR_STORE,
    TY_VECTOR_POSITIONS, /* of the lanes in the tile, as integers */
    TY_VECTOR_UNARY,     /* `number` is the immediate operand, if the instruction has one */
    TY_VECTOR_BINARY,
    TY_VECTOR_FUSED,
    TY_VECTOR_SHIFT,  /* in the direction `instruction`, by `number` bits */
    TY_VECTOR_SELECT, /* the third operand where the comparison `number` of the first two holds, else the
                         fourth */
} ty_vector_kind;

/* A step of the loop's body. */
typedef struct {
    ty_vector_kind kind;
    int instruction;
    uint64_t number;
    int operand[4]; /* earlier nodes, counted from 1, or 0 */
} ty_vector_node;

/* The loop of nodes[1] to nodes[count]. Those that lead to no store are left out. With `is_double`,
 * each instruction on floats becomes its twin for float64. NULL on failure. */
ty_chain *ty_assemble(const ty_vector_node *nodes, int count, bool is_double, ty_row_kind rows);

#endif
