#include "backend/parser.h"

#include <ctype.h>
#include <locale.h>
#include <math.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

/* Functions that every formula may call. Their arguments are a, b and c. */
static const struct {
    const char *name;
    int arity;
    const char *text;
} helpers[] = {
    /* The plain form's exp can overflow, which makes its derivative NaN. */
    {"sigmoid", 1, "e = exp(where(a < 0, a, -a)); where(a < 0, e, 1) / (1 + e)"},
    {"softplus", 1, "where(a > 0, a, 0) + log1p(exp(where(a > 0, -a, a)))"},
    {"square", 1, "a * a"},
    {"sign", 1, "(a > 0) - (a < 0)"},
    {"clamp", 3, "where(a < b, where(b > c, c, b), where(a > c, c, a))"},
    {"isnan", 1, "a != a"},
    {"isinf", 1, "abs(real(a)) == inf"},
    {"isfinite", 1, "abs(real(a)) < inf"},
    {"remainder", 2, "r = fmod(a, b); where(r != 0 && (r < 0) != (b < 0), r + b, r)"},
    {"gamma_density", 2, "exp(where(a == 1 && b == 0, 0, (a - 1) * log(b)) - b - lgamma(a))"},
    {"unknown", 1, "a * check(derivative, a == 0, 0, 0)"}, /* a gradient that fails if it is needed */
    {"mean", 1, "sum(real(a)) / count"},
    {"position", 3, "i = where(a < 0, a + b, a - c); where(check(position, i >= 0 && i < b, a, b), i, 0)"},
    {"label", 3, "i = a - c; where(check(label, i >= 0 && i < b, a, b), i, 0)"},
    {"id", 3, "i = a - c; where(check(id, i >= 0 && i < b, a, b), i, 0)"},
    /* The angle comes from 2^62 draws further along the stream. */
    {"normal", 2,
     "sqrt(-2 * log(1 - uniform(a, b))) * cos(6.283185307179586 * uniform(a, b + 4611686018427387904))"},
};

static const char *const fault_names[] = {
    [TY_FAULT_NONE] = "",
    [TY_FAULT_POSITION] = "position",
    [TY_FAULT_LABEL] = "label",
    [TY_FAULT_ID] = "id",
    [TY_FAULT_DIVISION] = "division",
    [TY_FAULT_WEIGHTS] = "weights",
    [TY_FAULT_TOO_FEW] = "too_few",
    [TY_FAULT_PROBABILITY] = "probability",
    [TY_FAULT_LENGTH] = "length",
    [TY_FAULT_NEGATIVE] = "negative",
    [TY_FAULT_MISMATCH] = "mismatch",
    [TY_FAULT_GROUP_END] = "group_end",
    [TY_FAULT_DERIVATIVE] = "derivative",
    [TY_FAULT_COUNT] = "count",
    [TY_FAULT_ASSERTION] = "assertion",
    [TY_FAULT_OFFSET] = "offset",
    [TY_FAULT_VARIANCE] = "variance",
    [TY_FAULT_SINGULAR] = "singular",
    [TY_FAULT_INDEFINITE] = "indefinite",
    [TY_FAULT_NOT_FINITE] = "not_finite",
    [TY_FAULT_UNCONVERGED] = "unconverged",
    [TY_FAULT_PIVOT] = "pivot",
    [TY_FAULT_GAP] = "gap",
    [TY_FAULT_PHASE] = "phase",
};

typedef struct {
    ty_scope *scope;
    const char *next;
} parser;

typedef struct {
    const char *text;
    int length;
} word;

static ty_term parse_expression(parser *p, int level);
static ty_term parse_statements(ty_scope *scope, const char *text);

/* ---- Terms ---- */

static ty_term number(double value)
{
    return (ty_term){-1, value};
}

static ty_term mistake(parser *p, const char *what)
{
    ty_note_failure(TY_ERR_ARGUMENT, "%s in a formula, before \"%.40s\"", what, p->next);
    p->next = "";
    return number(0);
}

static ty_dtype joined_type(const ty_scope *scope, const ty_term *terms, int count)
{
    ty_dtype type = TY_INT64;
    bool needs_float = false;
    for (int i = 0; i < count; i++)
        if (terms[i].value >= 0)
            type = ty_promote(type, ty_type_of(scope->builder, terms[i].value));
        else
            needs_float |= !(fabs(terms[i].number) <= 0x1p63 && terms[i].number == floor(terms[i].number));
    return needs_float && type == TY_INT64 ? scope->real : type;
}

static int typed(ty_scope *scope, ty_term term, ty_dtype type)
{
    if (term.value < 0)
        return ty_emit_constant(scope->builder, type, ty_real_value(term.number));
    return ty_emit_convert(scope->builder, type, term.value);
}

static ty_term emit(ty_scope *scope, int opcode, ty_dtype type, int index, const ty_term *terms, int count)
{
    int operand[3] = {-1, -1, -1};
    for (int i = 0; i < count; i++)
        operand[i] = typed(scope, terms[i], type);
    return (ty_term){ty_emit(scope->builder, opcode, type, index, operand[0], operand[1], operand[2]), 0};
}

static ty_term binary(ty_scope *scope, int opcode, ty_term a, ty_term b)
{
    if (a.value < 0 && b.value < 0 && opcode <= TY_DIV) {
        const double results[] = {a.number + b.number, a.number - b.number, a.number * b.number,
                                  a.number / b.number};
        return number(results[opcode - TY_ADD]);
    }
    const ty_term terms[] = {a, b};
    return emit(scope, opcode, joined_type(scope, terms, 2), 0, terms, 2);
}

/* 1 or 0, and so safe to convert to any type. */
static ty_term truth(ty_scope *scope, ty_term a)
{
    if (a.value < 0)
        return number(a.number != 0);
    const ty_instruction *made_by = &scope->builder->code[a.value];
    if (made_by->opcode >= TY_EQ && made_by->opcode <= TY_LE)
        return a;
    return binary(scope, TY_NE, a, number(0));
}

static ty_term primitive(ty_scope *scope, int opcode, ty_term *terms)
{
    int skipped = opcode == TY_WHERE;
    int arity = ty_primitives[opcode].arity;
    ty_dtype type = joined_type(scope, terms + skipped, arity - skipped);
    if (ty_primitives[opcode].types == TY_TYPES_INTEGER)
        type = TY_INT64;
    if (ty_primitives[opcode].types == TY_TYPES_FLOAT && type == TY_INT64)
        type = scope->real;
    if (opcode == TY_WHERE && terms[0].value >= 0) {
        ty_dtype tested = ty_type_of(scope->builder, terms[0].value);
        if (terms[1].value < 0 && terms[2].value < 0 && type == TY_INT64)
            type = tested;
        if (tested > type)
            terms[0] = truth(scope, terms[0]);
    }
    return emit(scope, opcode, type, 0, terms, arity);
}

static ty_term uniform(ty_scope *scope, const ty_term *terms)
{
    int bits = scope->real == TY_FLOAT64 ? 53 : 24;
    ty_term draw = emit(scope, TY_RANDOM, TY_INT64, 0, terms, 2);
    draw = binary(scope, TY_BIT_AND, draw, number(ldexp(1, bits) - 1));
    return binary(scope, TY_MUL, draw, number(ldexp(1, -bits)));
}

/* ---- Names ---- */

int ty_name_length(const char *text)
{
    int length = 0;
    while (isalpha((unsigned char)text[length]) || text[length] == '_' ||
           (length && isdigit((unsigned char)text[length])))
        length++;
    return length;
}

static bool is(word name, const char *text)
{
    return strncmp(name.text, text, (size_t)name.length) == 0 && !text[name.length];
}

static ty_binding *find(ty_scope *scope, word name)
{
    for (int i = scope->count - 1; i >= 0; i--) {
        ty_binding *binding = &scope->bindings[i];
        if (binding->length == name.length && strncmp(binding->name, name.text, (size_t)name.length) == 0)
            return binding;
    }
    return NULL;
}

static void bind_term(ty_scope *scope, word name, ty_term term, int output)
{
    if (scope->count == TY_COUNT(scope->bindings))
        ty_note_failure(TY_ERR_UNSUPPORTED, "a formula has too many names");
    else
        scope->bindings[scope->count++] = (ty_binding){name.text, name.length, term, output};
}

void ty_bind(ty_scope *scope, const char *name, int length, int value, int output)
{
    bind_term(scope, (word){name, length}, (ty_term){value, 0}, output);
}

static bool is_set(const ty_binding *binding)
{
    return binding && (binding->output < 0 || binding->term.value >= 0);
}

int ty_lookup(ty_scope *scope, const char *name, int length, ty_dtype type)
{
    const ty_binding *binding = find(scope, (word){name, length});
    if (!is_set(binding))
        return -1;
    return binding->term.value >= 0 ? binding->term.value : typed(scope, binding->term, type);
}

/* ---- Tokens ---- */

static bool accept(parser *p, const char *token)
{
    while (isspace((unsigned char)*p->next))
        p->next++;
    if (strncmp(p->next, token, strlen(token)) != 0)
        return false;
    p->next += strlen(token);
    return true;
}

static word read_name(parser *p)
{
    accept(p, "");
    word name = {p->next, ty_name_length(p->next)};
    p->next += name.length;
    return name;
}

static locale_t c_locale;

static void create_c_locale(void)
{
    c_locale = newlocale(LC_NUMERIC_MASK, "C", (locale_t)0);
}

/* The host program's locale may write decimal commas. */
static ty_term read_number(parser *p)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, create_c_locale);
    char *end = NULL;
    double value = strtod_l(p->next, &end, c_locale);
    if (end == p->next)
        return mistake(p, "a value is missing");
    p->next = end;
    return number(value);
}

/* ---- Calls ---- */

/* Reads up to the closing bracket. */
static int read_arguments(parser *p, ty_term terms[3])
{
    int count = 0;
    do
        terms[count++] = parse_expression(p, 0);
    while (count < 3 && accept(p, ","));
    if (!accept(p, ")"))
        mistake(p, "a bracket is not closed");
    return count;
}

static ty_term call_helper(ty_scope *scope, const char *text, const ty_term *terms, int count)
{
    int outer = scope->count;
    for (int i = 0; i < count; i++)
        bind_term(scope, (word){&"abc"[i], 1}, terms[i], -1);
    ty_term result = parse_statements(scope, text);
    scope->count = outer;
    return result;
}

/* at, the puts and check, whose first argument is a name rather than a value. */
static ty_term parse_naming_call(parser *p, int opcode)
{
    ty_scope *scope = p->scope;
    ty_builder *builder = scope->builder;
    word name = read_name(p);
    ty_term terms[3];
    int count = accept(p, ",") ? read_arguments(p, terms) : 0;
    for (int fault = 1; opcode == TY_CHECK && count == 3 && fault < TY_COUNT(fault_names); fault++)
        if (is(name, fault_names[fault])) {
            terms[0] = truth(scope, terms[0]);
            return emit(scope, TY_CHECK, TY_INT64, fault, terms, 3);
        }
    const ty_binding *target = find(scope, name);
    if (target && opcode == TY_LOAD_AT && count == 1 && target->term.value >= 0) {
        ty_instruction load = builder->code[target->term.value];
        if (load.opcode == TY_LOAD)
            return (ty_term){
                ty_emit(builder, opcode, load.type, load.index, typed(scope, terms[0], TY_INT64), -1, -1), 0};
    }
    if (target && ty_is_write(opcode) && count == 2 && target->output >= 0) {
        ty_dtype type = joined_type(scope, &terms[1], 1);
        ty_emit(builder, opcode, type, target->output, typed(scope, terms[1], type),
                typed(scope, terms[0], TY_INT64), -1);
        return terms[1];
    }
    return mistake(p, "wrong arguments for at, put or check");
}

static ty_term parse_call(parser *p, word name)
{
    ty_scope *scope = p->scope;
    static const int naming[] = {TY_LOAD_AT, TY_CHECK,   TY_PUT,    TY_PUT_ADD,
                                 TY_PUT_MUL, TY_PUT_MAX, TY_PUT_MIN};
    for (int i = 0; i < TY_COUNT(naming); i++)
        if (is(name, ty_opcode_name(naming[i])))
            return parse_naming_call(p, naming[i]);

    ty_term terms[3] = {number(0), number(0), number(0)};
    int count = read_arguments(p, terms);
    for (int opcode = 0; opcode < TY_ARITHMETIC_COUNT; opcode++)
        if (is(name, ty_primitives[opcode].name) && count == ty_primitives[opcode].arity)
            return primitive(scope, opcode, terms);
    for (int i = 0; i < TY_COUNT(helpers); i++)
        if (is(name, helpers[i].name) && count == helpers[i].arity)
            return call_helper(scope, helpers[i].text, terms, count);
    ty_dtype type = joined_type(scope, terms, 1);
    for (int opcode = TY_DETACH; opcode <= TY_REDUCE_MIN && count == 1; opcode++)
        if ((opcode == TY_DETACH || ty_is_reduction(opcode)) && is(name, ty_opcode_name(opcode)))
            return emit(scope, opcode, type, 0, terms, 1);
    if (count == 1 && (is(name, "real") || is(name, "int")))
        return (ty_term){typed(scope, terms[0], is(name, "int") ? TY_INT64 : ty_promote(type, scope->real)),
                         0};
    if (count == 1 && (is(name, "float16") || is(name, "bfloat16")))
        return emit(scope, TY_NARROW, ty_promote(type, scope->real),
                    is(name, "float16") ? TY_FLOAT16 : TY_BFLOAT16, terms, 1);
    if (count == 2 && is(name, "random_bits"))
        return emit(scope, TY_RANDOM, TY_INT64, 0, terms, 2);
    if (count == 2 && is(name, "uniform"))
        return uniform(scope, terms);
    p->next = name.text;
    return mistake(p, "an unknown function or a wrong number of arguments");
}

/* ---- Expressions ---- */

static ty_term parse_operand(parser *p)
{
    if (accept(p, "-")) {
        ty_term a = parse_operand(p);
        return a.value < 0 ? number(-a.number) : primitive(p->scope, TY_NEG, &a);
    }
    if (accept(p, "!"))
        return binary(p->scope, TY_EQ, parse_operand(p), number(0));
    if (accept(p, "(")) {
        ty_term inner = parse_expression(p, 0);
        return accept(p, ")") ? inner : mistake(p, "a bracket is not closed");
    }
    word name = read_name(p);
    if (name.length == 0)
        return read_number(p);
    if (accept(p, "("))
        return parse_call(p, name);
    const ty_binding *binding = find(p->scope, name);
    if (is_set(binding))
        return binding->term;
    if (is(name, "inf") || is(name, "nan"))
        return number(is(name, "inf") ? INFINITY : NAN);
    p->next = name.text;
    return mistake(p, "an unknown name");
}

/* Operators of a higher level bind more tightly. */
static ty_term parse_expression(parser *p, int level)
{
    static const struct {
        const char *token;
        int level, opcode;
        bool swapped;
    } operators[] = {{"||", 0, TY_MAX}, {"&&", 1, TY_MUL},      {"==", 2, TY_EQ}, {"!=", 2, TY_NE},
                     {"<=", 3, TY_LE},  {">=", 3, TY_LE, true}, {"<", 3, TY_LT},  {">", 3, TY_LT, true},
                     {"+", 4, TY_ADD},  {"-", 4, TY_SUB},       {"*", 5, TY_MUL}, {"/", 5, TY_DIV},
                     {"%", 5, TY_FMOD}};
    ty_term left = parse_operand(p);
    for (int i = 0; i < TY_COUNT(operators); i++) {
        if (operators[i].level < level || !accept(p, operators[i].token))
            continue;
        ty_term right = parse_expression(p, operators[i].level + 1);
        if (operators[i].level <= 1) {
            left = truth(p->scope, left);
            right = truth(p->scope, right);
        }
        left = operators[i].swapped ? binary(p->scope, operators[i].opcode, right, left)
                                    : binary(p->scope, operators[i].opcode, left, right);
        i = -1;
    }
    return left;
}

static ty_term parse_statements(ty_scope *scope, const char *text)
{
    parser p = {scope, text};
    ty_term last = number(0);
    while (accept(&p, "") && *p.next) {
        const char *start = p.next;
        word name = read_name(&p);
        bool assigns = name.length && !accept(&p, "==") && accept(&p, "=");
        if (!assigns)
            p.next = start;
        last = parse_expression(&p, 0);
        if (assigns)
            bind_term(scope, name, last, -1);
        if (!accept(&p, ";") && *p.next)
            mistake(&p, "a semicolon is missing");
    }
    return last;
}

int ty_parse(ty_scope *scope, const char *text, ty_dtype type)
{
    ty_term last = parse_statements(scope, text);
    return last.value >= 0 ? last.value : typed(scope, last, type);
}
