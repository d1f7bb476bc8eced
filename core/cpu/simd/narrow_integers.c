/* Arithmetic on integers of 8 to 32 bits, for the values that loop_code.c finds no need to widen. */
#include "cpu/simd/strips.h"

typedef uint8_t u8;
typedef int8_t i8;
typedef int16_t i16;
typedef int32_t i32;

#define OPERATIONS(X) \
    X(ADD, (uint32_t)a + (uint32_t)b) \
    X(SUB, (uint32_t)a - (uint32_t)b) \
    X(MUL, (uint32_t)a *(uint32_t)b) \
    X(NEG, -(uint32_t)a) \
    X(ABS, a > 0 ? (uint32_t)a : -(uint32_t)a) \
    X(MAX, a > b ? a : b) \
    X(MIN, a < b ? a : b) \
    X(EQ, a == b) \
    X(NE, a != b) \
    X(LT, a < b) \
    X(LE, a <= b) \
    X(WHERE, a ? b : c) \
    X(COPY, a) \
    X(BIT_AND, a &b) \
    X(BIT_OR, a | b) \
    X(BIT_XOR, a ^ b) \
    X(SHIFT_LEFT, (uint32_t)b > 31 ? 0 : (uint32_t)a << (b & 31)) \
    X(SHIFT_RIGHT, (int32_t)a >> ((uint32_t)b > 31 ? 31 : b))

#define DEFINE(name, expression) \
    PLAIN(name, u8, expression) \
    PLAIN(name, i8, expression) PLAIN(name, i16, expression) PLAIN(name, i32, expression)
OPERATIONS(DEFINE) // NOLINT(bugprone-signed-char-misuse)

void TY_SIMD(ty_install_narrow_integers)(ty_tile_kernels *table)
{
#define INSTALL(name, expression) \
    memcpy(&table->arithmetic[TY_##name][ty_type_slot(TY_UINT8)], \
           (ty_arithmetic *[]){name##_u8, name##_i8, name##_i16, name##_i32}, 4 * sizeof(ty_arithmetic *));
    OPERATIONS(INSTALL)
}
