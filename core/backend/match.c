#include "backend/match.h"

#include "backend/parser.h"
#include "base/pool.h"

static bool is_same(const ty_instruction *code, int i, const ty_instruction *pattern, int k, int *found)
{
    if (i < 0 || k < 0)
        return i == k;
    const ty_instruction *x = &code[i], *y = &pattern[k];
    if (y->opcode == TY_LOAD) {
        found[y->index] = found[y->index] < 0 ? i : found[y->index];
        return found[y->index] == i && x->type == y->type;
    }
    return x->opcode == y->opcode && x->type == y->type && x->index == y->index && x->integer == y->integer &&
           is_same(code, x->a, pattern, y->a, found) && is_same(code, x->b, pattern, y->b, found) &&
           is_same(code, x->c, pattern, y->c, found);
}

bool ty_matches(const ty_program *program, int value, const char *names, const char *formula, int *found)
{
    int mark = ty_pool_mark();
    ty_dtype type = program->code[value].type;
    ty_scope scope = {ty_new_builder(), type == TY_INT64 ? TY_FLOAT32 : type};
    for (int i = 0; i < TY_MOST_MATCHED; i++) {
        int length = ty_name_length(names);
        if (length && scope.builder)
            ty_bind(&scope, names, length, ty_emit_load(scope.builder, type, i), -1);
        names += length + (names[length] == ' ');
        found[i] = -1;
    }
    int wanted = scope.builder ? ty_parse(&scope, formula, type) : -1;
    bool same =
        wanted >= 0 && !ty_failure() && is_same(program->code, value, scope.builder->code, wanted, found);
    ty_pool_drain(mark);
    return same;
}

bool ty_computes(const ty_program *program, int value, const char *names, const char *formula)
{
    int found[TY_MOST_MATCHED];
    bool same = ty_matches(program, value, names, formula, found);
    for (int i = 0; same && i < TY_MOST_MATCHED; i++)
        same =
            found[i] < 0 || (program->code[found[i]].opcode == TY_LOAD && program->code[found[i]].index == i);
    return same;
}

int ty_summand(const ty_program *program, int value)
{
    const ty_instruction *at = &program->code[value];
    if (at->opcode == TY_NARROW && ty_is_float(at->type))
        return ty_summand(program, at->a);
    return at->opcode == TY_REDUCE_SUM && at->stage == 1 ? at->a : -1;
}
