/* Spells out a chain's steps as vector instructions, each as simd/common_floats.c computes it. */
#include "cpu/chain.h"

#include "cpu/exponential.h"
#include "cpu/x86.h"

#include <math.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#define MOST_NODES_A_LINK 64

typedef struct {
    const ty_tile_plan *plan;
    int *node_of;  /* each step, or 0 */
    int lane_rows; /* the node, or 0 */
    ty_vector_node *nodes;
    int count;
    bool is_double;
} body;

static int add(body *b, ty_vector_node node)
{
    b->nodes[++b->count] = node;
    return b->count;
}

static int bits(body *b, uint64_t word)
{
    for (int i = 1; i <= b->count; i++)
        if (b->nodes[i].kind == TY_VECTOR_CONSTANT && b->nodes[i].number == word)
            return i;
    return add(b, (ty_vector_node){TY_VECTOR_CONSTANT, 0, word});
}

static int real(body *b, double value)
{
    uint64_t word = 0;
    if (b->is_double)
        memcpy(&word, &value, sizeof value);
    else
        memcpy(&word, &(float){(float)value}, sizeof(float));
    return bits(b, word);
}

static int unary(body *b, int instruction, int x, uint32_t immediate)
{
    return add(b, (ty_vector_node){TY_VECTOR_UNARY, instruction, immediate, {x}});
}

static int binary(body *b, int instruction, int x, int y)
{
    return add(b, (ty_vector_node){TY_VECTOR_BINARY, instruction, 0, {x, y}});
}

static int mul_add(body *b, int x, int y, int z)
{
    return add(b, (ty_vector_node){TY_VECTOR_FUSED, TY_X86_MUL_ADD, 0, {x, y, z}});
}

static int shift(body *b, int direction, int x, uint32_t by)
{
    return add(b, (ty_vector_node){TY_VECTOR_SHIFT, direction, by, {x}});
}

static int choose(body *b, uint32_t comparison, int x, int y, int yes, int no)
{
    return add(b, (ty_vector_node){TY_VECTOR_SELECT, 0, comparison, {x, y, yes, no}});
}

/* A condition that is a test's 1 or 0 is not compared again. */
static int where(body *b, int condition, int yes, int no)
{
    const ty_vector_node *test = &b->nodes[condition];
    if (test->kind == TY_VECTOR_SELECT && test->operand[2] == real(b, 1) && test->operand[3] == real(b, 0))
        return choose(b, (uint32_t)test->number, test->operand[0], test->operand[1], yes, no);
    return choose(b, TY_X86_NE, condition, real(b, 0), yes, no);
}

static int negated(body *b, int x)
{
    return binary(b, TY_X86_XOR, x, real(b, -0.0F));
}

/* Whether x is a widened bfloat16, with at most its sign changed. */
static bool is_bfloat16(body *b, int x)
{
    const ty_vector_node *node = &b->nodes[x];
    if (node->kind == TY_VECTOR_SHIFT)
        return node->instruction == TY_X86_LEFT && node->number == 16;
    return node->kind == TY_VECTOR_BINARY &&
           (node->instruction == TY_X86_AND ||
            (node->instruction == TY_X86_XOR && node->operand[1] == real(b, -0.0F))) &&
           is_bfloat16(b, node->operand[0]);
}

/* The upper half of each lane is the nearest bfloat16. */
static int rounded_words(body *b, int x)
{
    if (is_bfloat16(b, x))
        return choose(b, TY_X86_UNORDERED, x, x, binary(b, TY_X86_OR, x, bits(b, 0x400000)), x);
    int odd = binary(b, TY_X86_AND, shift(b, TY_X86_RIGHT, x, 16), bits(b, 1));
    int nearest = binary(b, TY_X86_ADD_INTEGERS, binary(b, TY_X86_ADD_INTEGERS, x, bits(b, 0x7fff)), odd);
    return choose(b, TY_X86_UNORDERED, x, x, binary(b, TY_X86_OR, x, bits(b, 0x400000)), nearest);
}

/* ---- Exponentials, as in simd/vector_math.h and simd/double_math.h ---- */

typedef struct {
    int factor, whole, n; /* exp(x) = factor * 2^n; `whole` is n as a float */
} exponential;

static exponential split_exp(body *b, int x)
{
    static const float series[] = {TY_EXP_SERIES}, ln2[] = {TY_MINUS_LN2_PARTS};
    int rounder = real(b, TY_ROUNDER), shifted = mul_add(b, x, real(b, TY_LOG2_E), rounder);
    int whole = binary(b, TY_X86_SUB, shifted, rounder), n = binary(b, TY_X86_SUB_INTEGERS, shifted, rounder);
    int r = mul_add(b, whole, real(b, ln2[1]), mul_add(b, whole, real(b, ln2[0]), x)),
        sum = real(b, series[0]);
    for (int i = 1; i < TY_COUNT(series); i++)
        sum = mul_add(b, sum, r, real(b, series[i]));
    return (exponential){binary(b, TY_X86_ADD, mul_add(b, sum, binary(b, TY_X86_MUL, r, r), r), real(b, 1)),
                         whole, n};
}

static int power_of_two(body *b, int n)
{
    return shift(b, TY_X86_LEFT, binary(b, TY_X86_ADD_INTEGERS, n, bits(b, 127)), 23);
}

static int exp_of(body *b, int x)
{
    int zero = real(b, 0), least = real(b, -104), y;
    exponential e = split_exp(b, binary(b, TY_X86_MIN, real(b, 89), choose(b, TY_X86_LT, x, least, zero, x)));
    if (ty_cpu_isa() == TY_ISA_AVX512) {
        y = binary(b, TY_X86_SCALE, e.factor, e.whole);
    } else {
        int half = shift(b, TY_X86_RIGHT_WITH_SIGN, e.n, 1);
        y = binary(b, TY_X86_MUL, e.factor, power_of_two(b, half));
        y = binary(b, TY_X86_MUL, y, power_of_two(b, binary(b, TY_X86_SUB_INTEGERS, e.n, half)));
    }
    return choose(b, TY_X86_LT, x, least, zero, y);
}

static int sigmoid_of(body *b, int x)
{
    exponential e =
        split_exp(b, binary(b, TY_X86_MIN, real(b, 89), binary(b, TY_X86_MAX, real(b, -80), negated(b, x))));
    return binary(b, TY_X86_DIV, real(b, 1), mul_add(b, e.factor, power_of_two(b, e.n), real(b, 1)));
}

static int times_power_of_two64(body *b, int x, int n)
{
    int shifted = binary(b, TY_X86_ADD, n, real(b, TY_ROUNDER64 + 1023));
    return binary(b, TY_X86_MUL, x, shift(b, TY_X86_LEFT, shifted, 52));
}

static int exp64_of(body *b, int x)
{
    static const double series[] = {TY_EXP_SERIES64}, ln2[] = {TY_MINUS_LN2_PARTS64};
    int zero = real(b, 0), least = real(b, -746), rounder = real(b, TY_ROUNDER64), sum = real(b, series[0]);
    int bounded = binary(b, TY_X86_MIN, real(b, 710), choose(b, TY_X86_LT, x, least, zero, x));
    int whole = binary(b, TY_X86_SUB, mul_add(b, bounded, real(b, M_LOG2E), rounder), rounder);
    int half = unary(b, TY_X86_ROUND, binary(b, TY_X86_MUL, whole, real(b, 0.5)), TY_X86_DOWN);
    int r = mul_add(b, whole, real(b, ln2[1]), mul_add(b, whole, real(b, ln2[0]), bounded));
    for (int i = 1; i < TY_COUNT(series); i++)
        sum = mul_add(b, sum, r, real(b, series[i]));
    int y = binary(b, TY_X86_ADD, mul_add(b, sum, binary(b, TY_X86_MUL, r, r), r), real(b, 1));
    y = times_power_of_two64(b, times_power_of_two64(b, y, half), binary(b, TY_X86_SUB, whole, half));
    return choose(b, TY_X86_LT, x, least, zero, y);
}

/* ---- Steps ---- */

static int load_of(ty_dtype dtype)
{
    return ty_dtype_size(dtype) >= 4 ? TY_X86_LOAD
           : dtype == TY_BOOL        ? TY_X86_FROM_BYTES
           : dtype == TY_FLOAT16     ? TY_X86_FROM_HALVES
                                     : TY_X86_FROM_SHORTS;
}

static int store_of(ty_dtype dtype)
{
    return ty_dtype_size(dtype) >= 4 ? TY_X86_STORE
           : dtype == TY_BOOL        ? TY_X86_TO_BYTES
           : dtype == TY_FLOAT16     ? TY_X86_TO_HALVES
                                     : TY_X86_TO_SHORTS;
}

/* How many rows each lane lies beyond the first. Half a position keeps the quotients clear of whole numbers.
 */
static int lane_rows(body *b)
{
    if (b->lane_rows)
        return b->lane_rows;
    int positions = unary(b, TY_X86_FROM_INTEGERS, add(b, (ty_vector_node){TY_VECTOR_POSITIONS}), 0);
    int middles = binary(b, TY_X86_ADD, positions, real(b, 0.5F));
    int rows = unary(b, TY_X86_TO_INTEGERS,
                     binary(b, TY_X86_MUL, middles, add(b, (ty_vector_node){TY_VECTOR_RECIPROCAL})), 0);
    return b->lane_rows = binary(b, TY_X86_SUB_INTEGERS, rows, unary(b, TY_X86_BROADCAST, rows, 0));
}

static int operand(body *b, int s, int shape)
{
    const ty_tile_step *step = &b->plan->steps[s];
    if (b->node_of[s])
        return b->node_of[s];
    if (step->kind == TY_STEP_CONSTANT)
        return real(b, step->instruction->real);
    ty_vector_node node = {step->kind == TY_STEP_WIDEN && !step->has_gaps ? TY_VECTOR_REPEATED
                                                                          : TY_VECTOR_LOAD,
                           load_of(step->type), (uint32_t)s};
    if (step->type == TY_PAIRS)
        node = (ty_vector_node){TY_VECTOR_EVERY_OTHER, TY_X86_LOAD, (uint32_t)s};
    else if (step->shape != shape)
        node = (ty_vector_node){step->shape ? TY_VECTOR_OF_ROW : TY_VECTOR_NUMBER, 0, (uint32_t)s};
    if (node.kind != TY_VECTOR_OF_ROW || b->plan->key.rows != TY_SHORT_ROWS)
        return b->node_of[s] = add(b, node);
    node.instruction = TY_X86_LOAD;
    return b->node_of[s] = binary(b, TY_X86_PERMUTE, lane_rows(b), add(b, node));
}

/* 0 for an operation that chains lack. Loads and stores do the rest of a conversion. */
static int compute(body *b, int operation, int x, int y, int z)
{
    switch (operation) {
    case TY_ADD: return binary(b, TY_X86_ADD, x, y);
    case TY_SUB: return binary(b, TY_X86_SUB, x, y);
    case TY_MUL: return binary(b, TY_X86_MUL, x, y);
    case TY_DIV: return binary(b, TY_X86_DIV, x, y);
    case TY_MUL_ADD: return mul_add(b, x, y, z);
    case TY_MUL_SUB: return add(b, (ty_vector_node){TY_VECTOR_FUSED, TY_X86_MUL_SUB, 0, {x, y, z}});
    case TY_SUB_MUL: return add(b, (ty_vector_node){TY_VECTOR_FUSED, TY_X86_SUB_MUL, 0, {x, y, z}});
    case TY_MAX: return choose(b, TY_X86_UNORDERED, x, x, x, binary(b, TY_X86_MAX, x, y));
    case TY_MIN: return choose(b, TY_X86_UNORDERED, x, x, x, binary(b, TY_X86_MIN, x, y));
    case TY_NEG: return negated(b, x);
    case TY_ABS: return binary(b, TY_X86_AND, x, bits(b, b->is_double ? INT64_MAX : INT32_MAX));
    case TY_EQ: return choose(b, TY_X86_EQ, x, y, real(b, 1), real(b, 0));
    case TY_NE: return choose(b, TY_X86_NE, x, y, real(b, 1), real(b, 0));
    case TY_LT: return choose(b, TY_X86_LT, x, y, real(b, 1), real(b, 0));
    case TY_LE: return choose(b, TY_X86_LE, x, y, real(b, 1), real(b, 0));
    case TY_WHERE: return where(b, x, y, z);
    case TY_FLOOR: return unary(b, TY_X86_ROUND, x, TY_X86_DOWN);
    case TY_CEIL: return unary(b, TY_X86_ROUND, x, TY_X86_UP);
    case TY_TRUNC: return unary(b, TY_X86_ROUND, x, TY_X86_TO_ZERO);
    case TY_ROUND: return unary(b, TY_X86_ROUND, x, TY_X86_NEAREST);
    case TY_SQRT: return unary(b, TY_X86_SQRT, x, 0);
    case TY_RSQRT: return binary(b, TY_X86_DIV, real(b, 1), unary(b, TY_X86_SQRT, x, 0));
    case TY_EXP: return b->is_double ? exp64_of(b, x) : exp_of(b, x);
    case TY_WHOLE_SIGMOID: return b->is_double ? 0 : sigmoid_of(b, x);
    case TY_FROM_BOOL: return where(b, unary(b, TY_X86_FROM_INTEGERS, x, 0), real(b, 1), real(b, 0));
    case TY_TO_BOOL: return where(b, x, bits(b, 1), bits(b, 0));
    case TY_FROM_BFLOAT16: return shift(b, TY_X86_LEFT, x, 16);
    case TY_TO_BFLOAT16: return shift(b, TY_X86_RIGHT, rounded_words(b, x), 16);
    case TY_ROUND_TO_BFLOAT16: return binary(b, TY_X86_AND, rounded_words(b, x), bits(b, 0xffff0000));
    case TY_ROUND_TO_FLOAT16: return unary(b, TY_X86_FROM_HALVES, unary(b, TY_X86_TO_HALVES, x, 0), 0);
    case TY_COPY:
    case TY_FROM_PAIRS:
    case TY_FROM_FLOAT16:
    case TY_TO_FLOAT16: return x;
    default: return 0;
    }
}

ty_chain *ty_compile_chain(const ty_tile_plan *plan, int first)
{
    const ty_tile_step *steps = plan->steps;
    int end = first + steps[first].links;
    body b = {plan, calloc((size_t)end, sizeof(int)), 0,
              calloc((size_t)steps[first].links * MOST_NODES_A_LINK, sizeof *b.nodes),
              .is_double = ty_link_type(&steps[first]) == TY_FLOAT64};
    ty_chain *chain = NULL;
    if (b.node_of && b.nodes) {
        for (int s = first; s < end; s++) {
            const ty_tile_step *step = &steps[s];
            int x = operand(&b, step->a, step->shape), y = operand(&b, step->b, step->shape);
            b.node_of[s] = compute(&b, step->operation, x, y, operand(&b, step->c, step->shape));
            if (!step->is_inner)
                add(&b, (ty_vector_node){TY_VECTOR_STORE, store_of(step->type), (uint32_t)s, {b.node_of[s]}});
        }
        chain = ty_assemble(b.nodes, b.count, b.is_double, plan->key.rows);
    }
    free(b.node_of);
    free(b.nodes);
    if (!chain)
        ty_note_failure(TY_ERR_MEMORY, "out of memory for the code of a loop");
    return chain;
}

static bool can_make_code;

static void try_making_code(void)
{
    can_make_code = ty_cpu_isa() >= TY_ISA_AVX2 && ty_assemble(NULL, 0, false, TY_SHORT_ROWS);
}

bool ty_is_link(int operation, ty_dtype type)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, try_making_code);
    ty_vector_node nodes[MOST_NODES_A_LINK] = {{0}};
    return can_make_code &&
           compute(&(body){.nodes = nodes, .count = 1, .is_double = type == TY_FLOAT64}, operation, 1, 1, 1);
}
