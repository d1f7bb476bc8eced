/* Compiling formulas and differentiating programs. */
#include "autograd/function.h"

#include "backend/complex.h"
#include "backend/parser.h"
#include "base/hash.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* One name of a formula's `inputs` or `outputs`. */
typedef struct {
    const char *text;
    int length;
    bool marked; /* with # or ' */
} declared;

static int read_declarations(const char *list, declared *names, int limit)
{
    int count = 0;
    while (*list && count < limit) {
        bool marked = *list == '#';
        list += marked;
        int length = ty_name_length(list);
        if (length)
            names[count++] = (declared){list, length, marked || list[length] == '\''};
        list += TY_MAX(length, 1);
    }
    return count;
}

static ty_scope *new_scope(ty_builder *builder, ty_dtype type)
{
    ty_scope *scope = builder ? ty_pool_calloc(1, sizeof *scope) : NULL;
    if (scope) {
        scope->builder = builder;
        scope->real = ty_promote(type, TY_FLOAT32);
    }
    return scope;
}

typedef struct {
    declared input[TY_MAX_LOOP_OPERANDS], output[TY_MAX_FORMULA_OUTPUTS];
    int input_count, output_count;
    int result[TY_MAX_FORMULA_OUTPUTS]; /* -1 for an output that is put */
} body;

static void read_body(ty_scope *scope, const ty_formula *formula, ty_dtype type, body *b)
{
    b->input_count = read_declarations(formula->inputs, b->input, TY_COUNT(b->input));
    b->output_count = read_declarations(formula->outputs, b->output, TY_COUNT(b->output));
    ty_bind(scope, "count", 5, ty_emit_load(scope->builder, scope->real, b->input_count), -1);
    for (int i = 0; i < b->output_count; i++)
        ty_bind(scope, b->output[i].text, b->output[i].length, -1, i);
    for (int i = 0; i < b->input_count; i++) {
        int output = -1;
        for (int k = 0; k < b->output_count; k++)
            if (b->output[k].length == b->input[i].length &&
                strncmp(b->output[k].text, b->input[i].text, (size_t)b->input[i].length) == 0)
                output = k;
        int load = ty_emit_load(scope->builder, b->input[i].marked ? TY_INT64 : type, i);
        ty_bind(scope, b->input[i].text, b->input[i].length, load, output);
    }
    ty_parse(scope, formula->body, type);
    for (int i = 0; i < b->output_count; i++)
        b->result[i] = ty_lookup(scope, b->output[i].text, b->output[i].length, type);
}

static const ty_program *without_detach(const ty_program *source)
{
    ty_builder *plain = source ? ty_new_builder() : NULL;
    if (!plain)
        return NULL;
    int renamed[TY_MAX_INSTRUCTIONS];
    for (int i = 0; i < source->count; i++) {
        const ty_instruction *instruction = &source->code[i];
        renamed[i] = instruction->opcode == TY_DETACH
                         ? renamed[instruction->a]
                         : ty_emit_copy(plain, instruction, renamed, instruction->index);
    }
    return ty_finish_program(plain, source->input_count, source->output_count);
}

static void finish(ty_function *function, const ty_builder *builder, int input_count, int output_count)
{
    function->source = ty_finish_program(builder, input_count, output_count);
    function->program = without_detach(function->source);
}

static void compile(ty_function *function)
{
    ty_scope *scope = new_scope(ty_new_builder(), function->type);
    if (!scope)
        return;
    ty_builder *builder = scope->builder;
    body b;
    read_body(scope, function->formula, function->type, &b);
    for (int i = 0; i < b.output_count; i++) {
        bool is_put = false;
        for (int k = 0; k < builder->count; k++)
            is_put |= ty_is_write(builder->code[k].opcode) && builder->code[k].index == i;
        if (!is_put && b.result[i] < 0)
            ty_note_failure(TY_ERR_ARGUMENT, "the formula %s does not set its output %d", function->name, i);
        else if (!is_put)
            ty_emit_store(builder, i, b.result[i]);
        function->reduced_outputs |= (uint32_t)b.output[i].marked << i;
    }
    bool live[TY_COUNT(builder->code)];
    ty_mark_live(builder->code, builder->count, live);
    function->counts = live[0]; /* the first thing that read_body emits */
    finish(function, builder, b.input_count + function->counts, b.output_count);
}

ty_function *ty_compile_formula(ty_formula *formula, ty_dtype type)
{
    _Atomic(ty_function *) *place = &formula->compiled[type == TY_FLOAT64 ? 2 : type == TY_FLOAT32];
    ty_function *function = atomic_load_explicit(place, memory_order_acquire);
    if (function || ty_failure())
        return function;
    function = ty_calloc(1, sizeof *function);
    if (!function)
        return NULL;
    *function = (ty_function){.name = formula->name, .type = type, .formula = formula};
    int mark = ty_pool_mark();
    compile(function);
    ty_pool_drain(mark);
    ty_function *earlier = NULL;
    if (ty_failure() || !atomic_compare_exchange_strong(place, &earlier, function)) {
        free(function);
        return earlier;
    }
    return function;
}

/* A set of operands once those in `doubled` take two places, of which `pattern` says which belong to it. */
static uint32_t widened(uint32_t set, uint32_t doubled, uint32_t pattern)
{
    uint32_t wide = 0;
    for (int i = 0, at = 0; at < 32; at += 1 + (doubled >> i++ & 1))
        wide |= (set >> i & 1) * (doubled >> i & 1 ? pattern : 1) << at;
    return wide;
}

ty_function *ty_lower_function(const ty_function *function, uint32_t complex_inputs, uint32_t complex_outputs)
{
    static ty_table lowered = TY_TABLE_INIT;
    const uintptr_t key[] = {(uintptr_t)function, complex_inputs, complex_outputs};
    ty_function *own = ty_table_get(&lowered, key, sizeof key);
    if (own)
        return own;
    own = ty_calloc(1, sizeof *own);
    if (!own)
        return NULL;
    *own = (ty_function){.name = function->name,
                         .type = function->type,
                         .source = ty_lower_program(function->source, complex_inputs, complex_outputs),
                         .reduced_outputs = widened(function->reduced_outputs, complex_outputs, 3),
                         .paired_inputs = widened(complex_inputs, complex_inputs, 1),
                         .counts = function->counts};
    own->program = without_detach(own->source);
    ty_function *kept = ty_failure() ? NULL : ty_table_put(&lowered, key, sizeof key, own);
    if (kept != own)
        free(own);
    return kept;
}

/* ---- Gradients ---- */

/* The values, in one builder, of a function's outputs and of its inputs' gradients; -1 for none. */
typedef struct {
    ty_scope *scope;
    int result[TY_MAX_FORMULA_OUTPUTS], d[TY_MAX_LOOP_OPERANDS];
} derivation;

static int grad_operand(const ty_program *parent, int output)
{
    return parent->input_count + parent->output_count + output;
}

static int count_operand(const ty_program *parent)
{
    return parent->input_count + 2 * parent->output_count;
}

static void read_written_gradient(const ty_function *parent, derivation *out)
{
    ty_scope *scope = out->scope;
    body b;
    read_body(scope, parent->formula, parent->type, &b);
    memcpy(out->result, b.result, sizeof b.result);
    if (!parent->counts)
        ty_bind(scope, "count", 5, ty_emit_load(scope->builder, scope->real, count_operand(parent->source)),
                -1);
    ty_bind(scope, "g", 1, ty_emit_load(scope->builder, scope->real, grad_operand(parent->source, 0)), -1);
    ty_parse(scope, parent->formula->grad, scope->real);
    for (int i = 0; i < b.input_count; i++) {
        char name[64];
        snprintf(name, sizeof name, "d_%.*s", b.input[i].length, b.input[i].text);
        out->d[i] = ty_lookup(scope, name, (int)strlen(name), scope->real);
    }
}

static const char *gradient_rule(int opcode, int operand)
{
    switch (opcode) {
    case TY_CONVERT:
    case TY_NARROW: return "g";
    case TY_REDUCE_SUM: return "sum(g)";
    case TY_REDUCE_PRODUCT:
        return "zeros = sum(a == 0); others = where(a == 0, 1, a); rest = prod(others);"
               "sum(g) * where(zeros == 0, rest / others, where(zeros == 1 && a == 0, rest, 0))";
    case TY_REDUCE_MAX:
    case TY_REDUCE_MIN: return "hit = a == y || a != a; where(hit, sum(g) / sum(hit), 0)";
    default: return opcode < TY_ARITHMETIC_COUNT ? ty_primitives[opcode].grad[operand] : NULL;
    }
}

static void add_to(ty_builder *builder, int *total, ty_dtype type, int value)
{
    value = ty_emit_convert(builder, type, value);
    *total = *total < 0 ? value : ty_emit(builder, TY_ADD, type, 0, *total, value, -1);
}

/* Passes one instruction's gradient on to its operands. */
static void pull_back(ty_scope *scope, const ty_program *program, int at, const int *value, int *adjoint)
{
    const ty_instruction *instruction = &program->code[at];
    const int operands[] = {instruction->a, instruction->b, instruction->c};
    for (int k = 0; k < 3 && operands[k] >= 0; k++) {
        const char *rule = gradient_rule(instruction->opcode, k);
        ty_dtype type = program->code[operands[k]].type;
        if (!rule || type == TY_INT64)
            continue;
        scope->count = 0;
        for (int other = 0; other < 3 && operands[other] >= 0; other++)
            ty_bind(scope, &"abc"[other], 1, value[operands[other]], -1);
        ty_bind(scope, "y", 1, value[at], -1);
        ty_bind(scope, "g", 1, adjoint[at], -1);
        add_to(scope->builder, &adjoint[operands[k]], type, ty_parse(scope, rule, type));
    }
}

/* Reverse mode over the instructions. A reduction counts as giving its result to every position of the
 * group, so a reduced output's gradient is first spread evenly over them. */
static void derive_gradient(const ty_function *parent, uint32_t given, derivation *out)
{
    const ty_program *program = parent->source;
    ty_builder *builder = out->scope->builder;
    int value[TY_MAX_INSTRUCTIONS];
    int adjoint[TY_MAX_INSTRUCTIONS];
    for (int i = 0; i < program->count; i++) {
        const ty_instruction *instruction = &program->code[i];
        adjoint[i] = -1;
        value[i] = ty_is_write(instruction->opcode)
                       ? -1
                       : ty_emit_copy(builder, instruction, value, instruction->index);
    }
    for (int i = program->count - 1; i >= 0; i--) {
        const ty_instruction *instruction = &program->code[i];
        ty_dtype type = instruction->type;
        int index = instruction->index;
        if (instruction->opcode == TY_STORE && given >> index & 1 && type != TY_INT64) {
            int g = ty_emit_load(builder, type, grad_operand(program, index));
            if (parent->reduced_outputs >> index & 1)
                g = ty_emit(builder, TY_DIV, type, 0, g, ty_emit_load(builder, type, count_operand(program)),
                            -1);
            add_to(builder, &adjoint[instruction->a], type, g);
            /* With several outputs, which to save would depend on which get gradients. */
            if (program->output_count == 1)
                out->result[0] = value[instruction->a];
        } else if (adjoint[i] >= 0 && instruction->opcode == TY_LOAD) {
            add_to(builder, &out->d[index], out->scope->real, adjoint[i]);
        } else if (adjoint[i] >= 0) {
            pull_back(out->scope, program, i, value, adjoint);
        }
    }
}

/* Copies the derivation, reading the parent's outputs where it would compute them again. */
static void load_saved_outputs(const ty_program *parent, const derivation *from, ty_builder *to, int *renamed)
{
    const ty_builder *builder = from->scope->builder;
    to->overflowed = builder->overflowed;
    for (int i = 0; i < builder->count; i++) {
        const ty_instruction *instruction = &builder->code[i];
        renamed[i] = -1;
        bool is_computed = instruction->a >= 0;
        for (int k = 0; k < parent->output_count; k++)
            if (from->result[k] == i && is_computed)
                renamed[i] = ty_emit_load(to, instruction->type, parent->input_count + k);
        if (renamed[i] < 0 && !ty_is_write(instruction->opcode))
            renamed[i] = ty_emit_copy(to, instruction, renamed, instruction->index);
    }
}

static void differentiate(const ty_function *parent, ty_function *gradient)
{
    ty_gradient_request request = gradient->request;
    derivation found = {.scope = new_scope(ty_new_builder(), parent->type)};
    ty_builder *builder = ty_new_builder();
    if (!found.scope || !builder)
        return;
    memset(found.result, -1, sizeof found.result);
    memset(found.d, -1, sizeof found.d);
    if (parent->formula && parent->formula->grad && request.given == 1)
        read_written_gradient(parent, &found);
    else
        derive_gradient(parent, request.given, &found);

    int renamed[TY_COUNT(builder->code)];
    load_saved_outputs(parent->source, &found, builder, renamed);
    int output_count = 0;
    for (int i = 0; i < parent->source->input_count; i++) {
        if (!(request.wanted >> i & 1))
            continue;
        if (found.d[i] < 0)
            return;
        int d = renamed[found.d[i]];
        if (request.summed >> i & 1) {
            d = ty_emit(builder, TY_REDUCE_SUM, ty_type_of(builder, d), 0, d, -1, -1);
            gradient->reduced_outputs |= 1U << output_count;
        }
        ty_emit_store(builder, output_count++, d);
    }
    int operand[256];
    int input_count = ty_compact_inputs(builder, operand);
    memcpy(gradient->operand, operand, (size_t)TY_MIN(input_count, TY_MAX_LOOP_OPERANDS) * sizeof(int));
    finish(gradient, builder, input_count, output_count);
}

ty_function *ty_gradient_of(ty_function *function, ty_gradient_request request)
{
    ty_function *gradient = atomic_load_explicit(&function->gradients, memory_order_acquire);
    for (; gradient; gradient = gradient->next)
        if (memcmp(&gradient->request, &request, sizeof request) == 0)
            return gradient;
    gradient = ty_failure() ? NULL : ty_calloc(1, sizeof *gradient);
    if (!gradient)
        return NULL;
    char *name = NULL;
    if (asprintf(&name, "%s_grad", function->name) < 0)
        name = NULL;
    *gradient =
        (ty_function){.name = name ? name : function->name, .type = function->type, .request = request};
    int mark = ty_pool_mark();
    differentiate(function, gradient);
    ty_pool_drain(mark);
    if (ty_failure()) {
        free(name);
        free(gradient);
        return NULL;
    }
    while (!atomic_compare_exchange_weak(&function->gradients, &gradient->next, gradient))
        continue;
    return gradient;
}
