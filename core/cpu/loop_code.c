#include "cpu/loop_code.h"

#include "backend/builder.h"
#include "backend/kernels.h"
#include "backend/match.h"
#include "backend/special.h"

#include <string.h>

#define NONE (-1)

/* ---- Whole formulas ---- */

/* Whether another instruction, such as its gradient, reads the distribution function inside a GELU. */
static bool shares_normal_cdf(const ty_program *program, const ty_instruction *code, int product)
{
    int factor = code[code[product].a].index == TY_WHOLE_NORMAL_CDF ? code[product].a : code[product].b;
    for (const ty_instruction *in = program->code; in < program->code + program->count; in++)
        if (in != program->code + product && (in->a == factor || in->b == factor || in->c == factor))
            return true;
    return false;
}

/* Common activations take one step, whose operation goes in `index`, in place
 * of one for each instruction. */
static void find_whole_formulas(const ty_program *program, ty_instruction *code)
{
    static const struct {
        int operation, last, needed; /* opcodes: the formula's last, and one that it cannot do without */
        const char *names, *text;
    } formulas[] = {
        {TY_WHOLE_SIGMOID, TY_DIV, TY_EXP, "x", "sigmoid(x)"},
        {TY_WHOLE_NORMAL_CDF, TY_MUL, TY_ERFC, "x", TY_NORMAL_CDF},
        {TY_WHOLE_EXACT_GELU, TY_MUL, TY_ERFC, "x", "x * (" TY_NORMAL_CDF ")"},
        {TY_WHOLE_GELU, TY_MUL, TY_EXP, "x", TY_GELU_TANH},
        {TY_WHOLE_GELU_GRAD, TY_MUL, TY_EXP, "g x", TY_GELU_TANH "; " TY_GELU_TANH_GRAD},
    };
    bool seen[UINT8_MAX + 1] = {false};
    for (int i = 0, found[TY_MOST_MATCHED]; i < program->count; seen[code[i++].opcode] = true)
        for (int k = 0; k < TY_COUNT(formulas) && !code[i].index; k++)
            if (code[i].opcode == formulas[k].last && seen[formulas[k].needed] &&
                code[i].type == TY_FLOAT32 &&
                ty_matches(program, i, formulas[k].names, formulas[k].text, found) &&
                !(formulas[k].operation == TY_WHOLE_EXACT_GELU && shares_normal_cdf(program, code, i))) {
                code[i].index = (uint8_t)formulas[k].operation;
                code[i].a = (int16_t)found[0];
                code[i].b = (int16_t)found[1];
                code[i].c = (int16_t)found[2];
            }
}

/* Likewise the checks of positions, which become a `where` whose `index` is the fault. */
static void find_places(const ty_program *program, ty_instruction *code)
{
    static const char *const texts[] = {[TY_FAULT_POSITION] = "position(a, b, c)",
                                        [TY_FAULT_LABEL] = "label(a, b, c)",
                                        [TY_FAULT_ID] = "id(a, b, c)"};
    for (int i = 0, found[TY_MOST_MATCHED]; i < program->count; i++) {
        if (code[i].opcode != TY_WHERE || code[i].type != TY_INT64 || code[code[i].a].opcode != TY_CHECK)
            continue;
        uint8_t fault = code[code[i].a].index;
        if (fault < TY_COUNT(texts) && texts[fault] && ty_matches(program, i, "a b c", texts[fault], found)) {
            code[i].index = fault;
            code[i].a = (int16_t)found[0], code[i].b = (int16_t)found[1], code[i].c = (int16_t)found[2];
        }
    }
}

/* ---- Integers in narrow lanes ---- */

/* What is known of one instruction of the program. */
typedef struct {
    uint8_t needed_bytes; /* of an integer: the others have no effect on any output */
    bool is_truth;        /* it is 0 or 1 */
    bool fits;            /* the lanes' dtype holds it */
    int16_t value;        /* its place in the new code */
    int16_t converted;    /* the latest conversion of that */
} fact;

typedef struct {
    const ty_plan_key *key;
    const ty_instruction *old;
    fact facts[TY_MAX_INSTRUCTIONS];
    ty_instruction *code;
    int count;
} rewriter;

static ty_dtype output_dtype(const rewriter *r, const ty_instruction *write)
{
    return r->key->dtype[r->key->program->input_count + write->index];
}

/* Whether the low bits of the result follow from the low bits of operand k. */
static bool wraps_in(const ty_instruction *in, int k)
{
    switch (in->opcode) {
    case TY_ADD:
    case TY_SUB:
    case TY_MUL:
    case TY_NEG:
    case TY_BIT_AND:
    case TY_BIT_OR:
    case TY_BIT_XOR: return true;
    case TY_SHIFT_LEFT: return k == 0;
    case TY_WHERE: return k > 0 && !in->index;
    default: return false;
    }
}

static int bytes_needed_by(const rewriter *r, int user, int k)
{
    const ty_instruction *in = &r->old[user];
    bool writes = (in->opcode == TY_STORE || in->opcode == TY_PUT) && k == 0;
    ty_dtype kept = writes ? output_dtype(r, in) : in->opcode == TY_NARROW ? in->index : TY_NO_DTYPE;
    if (ty_traits_of(kept)->category == TY_WHOLE_NUMBERS)
        return (int)ty_dtype_size(kept);
    return wraps_in(in, k) ? r->facts[user].needed_bytes : 8;
}

static void find_needed_bytes(rewriter *r, const bool *live)
{
    for (int i = r->key->program->count - 1; i >= 0; i--) {
        const int operands[] = {r->old[i].a, r->old[i].b, r->old[i].c};
        for (int k = 0; k < 3 && live[i]; k++)
            if (operands[k] != NONE) {
                fact *operand = &r->facts[operands[k]];
                operand->needed_bytes = (uint8_t)TY_MAX(operand->needed_bytes, bytes_needed_by(r, i, k));
            }
    }
}

static bool lanes_hold(const rewriter *r, int dtype)
{
    ty_dtype lanes = r->key->lanes;
    return lanes && dtype &&
           (dtype >= TY_DTYPE_COUNT ? dtype >= TY_SMALL_NUMBER : ty_promote(dtype, lanes) == lanes);
}

static void find_range(rewriter *r, int i)
{
    const ty_instruction *in = &r->old[i];
    const fact *a = &r->facts[TY_MAX(in->a, 0)], *b = &r->facts[TY_MAX(in->b, 0)],
               *c = &r->facts[TY_MAX(in->c, 0)];
    fact *own = &r->facts[i];
    switch (in->opcode) {
    case TY_CONSTANT: own->fits = ty_lanes_hold(r->key->lanes, in->integer); break;
    case TY_LOAD:
    case TY_LOAD_AT:
        own->is_truth = r->key->dtype[in->index] == TY_BOOL;
        own->fits = lanes_hold(r, r->key->dtype[in->index]);
        break;
    case TY_NARROW: own->fits = lanes_hold(r, in->index); break;
    case TY_EQ:
    case TY_NE:
    case TY_LT:
    case TY_LE: own->is_truth = true; break;
    case TY_CONVERT: own->is_truth = a->is_truth; break;
    case TY_MUL:
        own->is_truth = a->is_truth && b->is_truth && !in->index;
        own->fits = (a->is_truth && b->fits) || (a->fits && b->is_truth);
        break;
    case TY_MAX:
    case TY_MIN:
    case TY_BIT_AND:
    case TY_BIT_OR:
    case TY_BIT_XOR: own->is_truth = a->is_truth && b->is_truth, own->fits = a->fits && b->fits; break;
    case TY_WHERE: own->fits = b->fits && c->fits && !in->index; break;
    case TY_SHIFT_RIGHT:
    case TY_REDUCE_MAX:
    case TY_REDUCE_MIN: own->fits = a->fits; break;
    default: break;
    }
    own->fits = in->type == TY_INT64 && (own->fits || own->is_truth);
}

/* Narrow lanes are taken where they lose nothing, and an operand is in them already. */
static bool runs_in_lanes(const rewriter *r, int i)
{
    const ty_instruction *in = &r->old[i];
    bool is_extreme = in->opcode == TY_REDUCE_MAX || in->opcode == TY_REDUCE_MIN;
    bool has_kernel = in->opcode < TY_ARITHMETIC_COUNT && !in->index &&
                      ty_tile.arithmetic[in->opcode][ty_type_slot(TY_UINT8)];
    if (!r->key->lanes || in->type != TY_INT64 || !(has_kernel || is_extreme))
        return false;
    if (!r->facts[i].fits && r->facts[i].needed_bytes > ty_dtype_size(r->key->lanes))
        return false;
    const int operands[] = {in->a, in->b, in->c};
    bool gains = false;
    for (int k = 0; k < 3 && operands[k] != NONE; k++) {
        const fact *operand = &r->facts[operands[k]];
        int type = r->code[operand->value].type;
        if (!operand->fits && !wraps_in(in, k))
            return false;
        gains |= type == r->key->lanes || type == TY_BOOL;
    }
    return gains;
}

/* ---- The new code ---- */

static int append(rewriter *r, ty_instruction in)
{
    r->code[r->count] = in;
    return r->count++;
}

static int conversion(rewriter *r, int value, ty_dtype type)
{
    if (r->code[value].type == type)
        return value;
    return append(
        r, (ty_instruction){TY_CONVERT, (uint8_t)type, 0, r->code[value].stage, (int16_t)value, NONE, NONE});
}

/* An old instruction's value in its own type, or in the lanes. */
static int value_as(rewriter *r, int i, ty_dtype type)
{
    fact *known = &r->facts[i];
    if (r->code[known->value].type == type)
        return known->value;
    for (int at = known->value + 1; at <= known->converted; at++)
        if (r->code[at].opcode == TY_CONVERT && r->code[at].a == known->value && r->code[at].type == type)
            return at;
    ty_dtype own = r->old[i].type, held = r->code[known->value].type;
    int source = known->value;
    if (type == r->key->lanes && held != own &&
        held != TY_BOOL) /* only those two have conversions to the lanes */
        source = value_as(r, i, known->is_truth ? TY_BOOL : own);
    known->converted = (int16_t)conversion(r, source, type);
    return known->converted;
}

static bool is_float_truth(const rewriter *r, int i)
{
    int held = r->code[r->facts[i].value].type;
    return r->facts[i].is_truth && (held == TY_FLOAT32 || held == TY_FLOAT64);
}

static bool is_loaded_integer(const rewriter *r, int i)
{
    return ty_is_load(r->old[i].opcode) && r->old[i].type == TY_INT64 &&
           !ty_is_float(r->code[r->facts[i].value].type);
}

static int value_to_write(rewriter *r, int i, ty_dtype dtype)
{
    const fact *known = &r->facts[i];
    ty_dtype held = r->code[known->value].type, own = r->old[i].type;
    if (held == dtype && (own == ty_math_dtype(dtype) || known->is_truth))
        return known->value;
    if (dtype == TY_BOOL && held == r->key->lanes && own == TY_INT64)
        return known->is_truth && ty_dtype_size(held) == 1 ? known->value
                                                           : conversion(r, known->value, dtype);
    bool is_exact =
        is_float_truth(r, i) || (is_loaded_integer(r, i) && ty_type_slot(dtype) >= 0 && ty_is_float(dtype));
    return conversion(r, is_exact ? known->value : value_as(r, i, own), dtype);
}

static bool loads(const rewriter *r, int i, int kind)
{
    return r->old[i].opcode == TY_LOAD && r->key->dtype[r->old[i].index] == kind;
}

/* Rounding to float32 keeps any integer on its side of a small position. A mask such as `class == label` or
 * `column <= row` is then made in a chain, from a value for each row and one for each column. */
static ty_dtype type_to_compare_in(const rewriter *r, const ty_instruction *in)
{
    const ty_program *program = r->key->program;
    if (in->opcode < TY_EQ || in->opcode > TY_LE || program->indirect_inputs || program->indirect_outputs ||
        !(loads(r, in->a, TY_SMALL_POSITION) || loads(r, in->b, TY_SMALL_POSITION)))
        return TY_NO_DTYPE;
    ty_dtype type = TY_FLOAT32;
    for (int j = 0; j < program->output_count; j++) {
        ty_dtype output = r->key->dtype[program->input_count + j];
        if (output == TY_INT64)
            return TY_NO_DTYPE;
        type = output == TY_FLOAT64 ? output : type;
    }
    return type;
}

/* The float type in which an instruction on integers runs, or none. `&&` and `||` of a mask stay in its
 * chain. */
static ty_dtype float_type_for(const rewriter *r, int i)
{
    const ty_instruction *in = &r->old[i];
    if (in->type != TY_INT64)
        return TY_NO_DTYPE;
    if ((in->opcode != TY_MUL && in->opcode != TY_MAX) || !r->facts[i].is_truth)
        return type_to_compare_in(r, in);
    int mask = is_float_truth(r, in->a) ? in->a : in->b;
    return is_float_truth(r, mask) ? r->code[r->facts[mask].value].type : TY_NO_DTYPE;
}

static int as_float(rewriter *r, int i, ty_dtype type)
{
    return conversion(r, is_float_truth(r, i) ? r->facts[i].value : value_as(r, i, TY_INT64), type);
}

static bool is_zero(const ty_instruction *in)
{
    return in->opcode == TY_CONSTANT && in->integer == 0;
}

static int rewritten(rewriter *r, int i)
{
    ty_instruction in = r->old[i];
    const fact *a = &r->facts[TY_MAX(in.a, 0)];
    ty_dtype held = in.a == NONE ? TY_NO_DTYPE : r->code[a->value].type, lanes = r->key->lanes;
    if (in.opcode == TY_NE && a->is_truth && is_zero(&r->old[in.b]))
        return is_float_truth(r, in.a) || (held == TY_BOOL && in.type == TY_INT64)
                   ? a->value
                   : value_as(r, in.a, runs_in_lanes(r, i) ? lanes : in.type);
    if (in.opcode == TY_CONVERT && is_loaded_integer(r, in.a))
        return conversion(r, a->value, in.type);
    if (in.opcode == TY_CONVERT && is_float_truth(r, in.a))
        return in.type == TY_INT64 ? a->value : value_as(r, in.a, in.type);
    if (in.opcode == TY_MUL && in.type == TY_INT64 && loads(r, in.b, TY_ONE) && held == TY_INT64)
        return a->value;
    ty_dtype as_floats = float_type_for(r, i);
    if (as_floats) {
        in.a = (int16_t)as_float(r, in.a, as_floats), in.b = (int16_t)as_float(r, in.b, as_floats);
        in.type = (uint8_t)as_floats;
        return append(r, in);
    }
    bool on_bytes =
        lanes == TY_UINT8 && in.type == TY_INT64 && held == TY_BOOL; /* of which any but 0 is true */
    if (on_bytes && (in.opcode == TY_MUL || in.opcode == TY_MAX) &&
        r->code[r->facts[in.b].value].type == TY_BOOL) {
        in.opcode = in.opcode == TY_MUL ? TY_MIN : TY_MAX, in.type = TY_BOOL;
        in.a = a->value, in.b = r->facts[in.b].value;
        return append(r, in);
    }
    if (in.opcode == TY_NARROW && in.type == TY_INT64 && held == lanes && in.index == lanes)
        return a->value;
    if (ty_is_load(in.opcode) && r->key->dtype[in.index] && r->key->dtype[in.index] < TY_SMALL_NUMBER)
        in.type = r->key->dtype[in.index] == TY_SMALL_POSITION ? TY_INT64 : r->key->dtype[in.index];
    else if (runs_in_lanes(r, i))
        in.type = (uint8_t)lanes;
    int16_t *const operands[] = {&in.a, &in.b, &in.c};
    for (int k = 0; k < 3 && *operands[k] != NONE; k++) {
        int operand = *operands[k];
        ty_dtype type = r->old[operand].type;
        bool sums_lanes =
            in.opcode == TY_REDUCE_SUM && a->fits && lanes && (held == lanes || held == TY_BOOL);
        if (sums_lanes || (in.type == lanes && !ty_is_load(in.opcode)))
            type = lanes;
        if (k == 0 && on_bytes && in.type == lanes &&
            (in.opcode == TY_WHERE || (in.opcode == TY_EQ && is_zero(&r->old[in.b]))))
            type = TY_BOOL;
        bool is_written = (in.opcode == TY_STORE || in.opcode == TY_PUT) && k == 0;
        *operands[k] = (int16_t)(is_written ? value_to_write(r, operand, output_dtype(r, &in))
                                            : value_as(r, operand, type));
    }
    return in.type == TY_PAIRS ? conversion(r, append(r, in), TY_FLOAT32) : append(r, in);
}

int ty_rewrite_code(const ty_plan_key *key, ty_instruction *code)
{
    const ty_program *program = key->program;
    ty_instruction old[TY_MAX_INSTRUCTIONS];
    bool live[TY_MAX_INSTRUCTIONS];
    memcpy(old, program->code, (size_t)program->count * sizeof *old);
    find_whole_formulas(program, old);
    find_places(program, old);
    ty_mark_live(old, program->count, live);
    rewriter r = {key, old, .code = code};
    find_needed_bytes(&r, live);
    for (int i = 0; i < program->count; i++)
        if (live[i]) {
            find_range(&r, i);
            r.facts[i].value = (int16_t)rewritten(&r, i);
        }
    return r.count;
}
