/* What varies where, and where accuracy matters. */
#include "backend/builder.h"
#include "cuda/loop/generator.h"

#include <string.h>

static void find_variation(const ty_schedule *schedule, ty_trait *traits)
{
    const ty_program *program = schedule->program;
    for (int i = 0; i < program->count; i++) {
        const ty_instruction *at = &program->code[i];
        ty_trait *trait = &traits[i];
        *trait = (ty_trait){.uniform = !ty_is_reduction(at->opcode) && at->opcode != TY_CHECK};
        if (ty_is_reduction(at->opcode)) {
            trait->wide = schedule->columns && schedule->width > 1;
            continue;
        }
        if (ty_is_load(at->opcode)) {
            const ty_operand_class *class = &schedule->operand[at->index];
            trait->uniform = class->kind == TY_NUMBER;
            trait->moving = ty_is_swept(schedule, at->index);
            trait->wide = schedule->width > 1 && class->access != TY_ACCESS_SCALAR;
        }
        const int operands[] = {at->a, at->b, at->c};
        for (int k = 0; k < 3; k++)
            if (operands[k] >= 0) {
                trait->uniform &= traits[operands[k]].uniform;
                trait->moving |= traits[operands[k]].moving;
                trait->wide |= traits[operands[k]].wide;
            }
    }
}

/* Whether the least change of an operand can change the result by much. */
static bool is_abrupt(const ty_instruction *at)
{
    return at->type == TY_INT64 || at->opcode == TY_FMOD || (at->opcode >= TY_EQ && at->opcode <= TY_LE) ||
           (at->opcode >= TY_FLOOR && at->opcode <= TY_ROUND);
}

static bool rounds_to_half(const ty_schedule *schedule, const ty_instruction *at)
{
    if (at->opcode == TY_NARROW)
        return ty_is_half(at->index);
    return at->opcode == TY_STORE &&
           ty_is_half(schedule->operand[schedule->program->input_count + at->index].dtype);
}

/* Whether a value carries the rounding error of half precision, beside which an exponential's is nothing. */
static bool comes_from_half(const ty_schedule *schedule, int value)
{
    const ty_instruction *at = &schedule->program->code[value];
    if (at->opcode == TY_LOAD)
        return ty_is_half(schedule->operand[at->index].dtype);
    if (at->opcode == TY_NARROW)
        return ty_is_half(at->index);
    bool linear =
        at->opcode == TY_ADD || at->opcode == TY_SUB || at->opcode == TY_MUL || at->opcode == TY_NEG;
    return linear && comes_from_half(schedule, at->a);
}

void ty_find_traits(const ty_schedule *schedule, ty_trait *traits)
{
    const ty_program *program = schedule->program;
    bool exact[TY_MAX_INSTRUCTIONS] = {false};
    find_variation(schedule, traits);
    for (int i = program->count - 1; i >= 0; i--) {
        const ty_instruction *at = &program->code[i];
        ty_trait *trait = &traits[i];
        if (ty_is_write(at->opcode))
            trait->used = exact[i] = !schedule->empty || ty_is_group_write(schedule, at);
        trait->fast = at->type == TY_FLOAT32 && trait->moving &&
                      (!exact[i] || (at->opcode == TY_EXP && comes_from_half(schedule, at->a)));
        /* What an extreme is taken of gets compared with it or has it subtracted, which must give exactly 0.
         */
        bool extreme = at->opcode == TY_REDUCE_MAX || at->opcode == TY_REDUCE_MIN;
        const int operands[] = {at->a, at->b, at->c};
        for (int k = 0; k < 3; k++)
            if (operands[k] >= 0) {
                traits[operands[k]].used |= trait->used && !(schedule->empty && ty_is_reduction(at->opcode));
                traits[operands[k]].rounded |= ty_is_reduction(at->opcode) ? extreme : trait->rounded;
                exact[operands[k]] |= !rounds_to_half(schedule, at) && (exact[i] || is_abrupt(at));
            }
    }
}
