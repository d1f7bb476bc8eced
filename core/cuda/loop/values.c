/* Prints a program's instructions: for a group, and for the slots of a pass. */
#include "backend/builder.h"
#include "backend/match.h"
#include "backend/special.h"
#include "cuda/loop/generator.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define PHRASE(...) \
    (snprintf(phrase.text, sizeof phrase.text, __VA_ARGS__), phrase) /* needs a ty_phrase called phrase */

static const char *element_type(const ty_printer *p, int operand)
{
    return ty_type_text(p->schedule->operand[operand].dtype);
}

static int target_of(const ty_printer *p, const ty_instruction *write)
{
    return p->schedule->program->input_count + write->index;
}

static bool is_wide(const ty_printer *p, int operand)
{
    return p->schedule->width > 1 && p->schedule->operand[operand].access != TY_ACCESS_SCALAR;
}

static bool is_vector(const ty_printer *p, int operand)
{
    return is_wide(p, operand) && p->schedule->operand[operand].access == TY_ACCESS_VECTOR;
}

/* ---- Addresses ---- */

static ty_phrase stride_text(ty_printer *p, int operand, int d)
{
    if (d == ty_innermost(p->schedule) && p->schedule->operand[operand].access == TY_ACCESS_VECTOR)
        return (ty_phrase){"1"};
    if (!(p->schedule->operand[operand].moves >> d & 1))
        return (ty_phrase){"0"};
    return ty_argument_text(p, TY_ARGUMENT_STRIDE, operand, d);
}

static ty_phrase inner_stride(ty_printer *p, int operand)
{
    return stride_text(p, operand, ty_innermost(p->schedule));
}

void ty_print_coordinates(ty_printer *p, const char *index, int from, int to)
{
    if (from < to)
        ty_print(p, "index_t i%d = %s;", to - 1, index);
    for (int d = to - 1; d > from; d--) {
        ty_phrase size = ty_argument_text(p, TY_ARGUMENT_SIZE, 0, d);
        bool plain = p->baked || p->schedule->long_index;
        ty_print(p, "index_t i%d = quotient(i%d, %s);", d - 1, d,
                 plain ? size.text : ty_argument_text(p, TY_ARGUMENT_DIVISOR, 0, d).text);
        ty_print(p, "i%d -= i%d * %s;", d, d - 1, size.text);
    }
}

void ty_append_offset(ty_printer *p, ty_text *text, int operand, int from, int to)
{
    for (int d = from; d < to; d++)
        if (p->schedule->operand[operand].moves >> d & 1)
            ty_append(text, d == ty_innermost(p->schedule) ? " + i%d * WIDTH * %s" : " + i%d * %s", d,
                      stride_text(p, operand, d).text);
}

/* Where the operand's slot starts. */
static ty_phrase place(const ty_printer *p, int operand)
{
    ty_phrase phrase;
    return ty_is_swept(p->schedule, operand) ? PHRASE("p%d + o%d", operand, operand) : PHRASE("p%d", operand);
}

static ty_phrase slot_type(const ty_printer *p, int input)
{
    ty_phrase phrase;
    return PHRASE("%s<%s, %s>", is_vector(p, input) ? "vector" : "elements", element_type(p, input),
                  is_wide(p, input) ? "WIDTH" : "1");
}

/* Kernels for all sizes take no hints, and nor does an input that another pass loads again. */
static bool is_passing(const ty_printer *p, int operand)
{
    const ty_schedule *schedule = p->schedule;
    bool is_read_again = operand < schedule->program->input_count && (schedule->looped || schedule->split) &&
                         ty_pass_count(schedule) > 1 && !(schedule->stashed >> operand & 1);
    return p->baked && p->plan->task->as.loop.passing >> operand & 1 && ty_is_swept(schedule, operand) &&
           !is_read_again;
}

static ty_phrase slot_load(ty_printer *p, int input)
{
    ty_phrase phrase;
    if (is_vector(p, input))
        return PHRASE("load_%s<WIDTH>(%.40s)", is_passing(p, input) ? "passing" : "vector",
                      place(p, input).text);
    return PHRASE("load_strided<%s>(%.40s, %.40s)", is_wide(p, input) ? "WIDTH" : "1", place(p, input).text,
                  is_wide(p, input) ? inner_stride(p, input).text : "0");
}

/* ---- Values ---- */

ty_phrase ty_value_text(const ty_printer *p, int value)
{
    ty_phrase phrase;
    const ty_trait *trait = &p->trait[value];
    bool array = !trait->moving && (trait->wide || ty_is_reduction(p->code[value].opcode));
    return PHRASE("v%d%s", value, !array ? "" : trait->wide ? "[e]" : "[0]");
}

/* An indirect load whose offset is the same for the whole slot reads it as one vector where it can. */
static bool gathers_slot(const ty_printer *p, const ty_instruction *at)
{
    return at->opcode == TY_LOAD_AT && is_vector(p, at->index) && !p->trait[at->a].wide;
}

static ty_phrase load_text(ty_printer *p, int value)
{
    const ty_instruction *at = &p->code[value];
    const char *type = ty_type_text(at->type);
    int input = at->index;
    ty_phrase phrase, within = {""};
    if (p->schedule->operand[input].kind == TY_NUMBER)
        return ty_argument_text(p, TY_ARGUMENT_NUMBER, input, at->type);
    if (gathers_slot(p, at))
        return PHRASE("y%d.as<%s>(e)", value, type);
    if (is_wide(p, input))
        within = PHRASE(" + e * %.40s", inner_stride(p, input).text);
    if (at->opcode == TY_LOAD_AT)
        return PHRASE("convert<%s>(%s(%.40s%.50s + %.20s))", type,
                      p->schedule->operand[input].kind == TY_POSITION ? "" : "*", place(p, input).text,
                      within.text, ty_value_text(p, at->a).text);
    if (p->schedule->operand[input].kind == TY_POSITION)
        return PHRASE("(%s)(%.40s%.50s)", type, place(p, input).text, within.text);
    if (p->trait[value].moving)
        return PHRASE("x%d[u].as<%s>(%s)", input, type, is_wide(p, input) ? "e" : "0");
    if (is_vector(p, input))
        return PHRASE("y%d.as<%s>(e)", value, type);
    return PHRASE("convert<%s>(*(%.40s%.50s))", type, place(p, input).text, within.text);
}

static const char *function_prefix(const ty_printer *p, int value)
{
    int opcode = p->code[value].opcode;
    if (p->trait[value].fast && (opcode == TY_EXP || opcode == TY_DIV))
        return "fast_";
    return p->trait[value].rounded && opcode == TY_MUL ? "rounded_" : "op_";
}

/* A call that does all the work of a common float32 formula in a fraction of the instructions, or nothing. */
static ty_phrase whole_formula(const ty_printer *p, int value)
{
    const ty_instruction *at = &p->code[value];
    const ty_program *program = p->schedule->program;
    ty_phrase phrase;
    int found[TY_MOST_MATCHED];
    if (at->opcode != TY_MUL || at->type != TY_FLOAT32 || program->stages)
        return (ty_phrase){""};
    if (p->code[at->b].opcode == TY_ERFC && ty_matches(program, value, "x", TY_NORMAL_CDF, found))
        return PHRASE("normal_cdf(%.20s)", ty_value_text(p, found[0]).text);
    if (p->code[at->b].opcode == TY_COS && ty_matches(program, value, "u v",
                                                      "sqrt(-2 * log(1 - u * 5.9604644775390625e-8)) * "
                                                      "cos(6.283185307179586 * (v * 5.9604644775390625e-8))",
                                                      found))
        return PHRASE("box_muller(%.20s * 0x1p-24F, %.20s * 0x1p-24F)", ty_value_text(p, found[0]).text,
                      ty_value_text(p, found[1]).text);
    return (ty_phrase){""};
}

/* Whether a position is the one that is sought, such as a label's, takes 64 bits just once a slot. */
static ty_phrase search_text(const ty_printer *p, const ty_instruction *at)
{
    ty_phrase phrase;
    for (int side = 0; at->type == TY_INT64 && side < 2; side++) {
        const ty_instruction *position = &p->code[side ? at->b : at->a];
        int sought = side ? at->a : at->b;
        if (position->opcode == TY_LOAD && p->schedule->operand[position->index].kind == TY_POSITION &&
            is_vector(p, position->index) && !p->trait[sought].wide)
            return PHRASE("e == place_in_slot(%.20s, %.40s)", ty_value_text(p, sought).text,
                          place(p, position->index).text);
    }
    return (ty_phrase){""};
}

static ty_phrase expression(ty_printer *p, int value)
{
    const ty_instruction *at = &p->code[value];
    const char *type = ty_type_text(at->type);
    char operands[64] = "";
    const int operand[] = {at->a, at->b, at->c};
    for (int k = 0; k < 3 && operand[k] >= 0; k++)
        snprintf(operands + strlen(operands), 20, "%s%.16s", k ? ", " : "",
                 ty_value_text(p, operand[k]).text);
    ty_phrase phrase = at->opcode == TY_EQ ? search_text(p, at) : whole_formula(p, value);
    if (phrase.text[0])
        return phrase;
    switch (at->opcode) {
    case TY_CONSTANT:
        return ty_literal(at->type,
                          at->type == TY_INT64 ? ty_integer_value(at->integer) : ty_real_value(at->real));
    case TY_LOAD:
    case TY_LOAD_AT: return load_text(p, value);
    case TY_CONVERT:
        if (p->code[at->a].opcode >= TY_EQ && p->code[at->a].opcode <= TY_LE)
            return PHRASE("(%s)(%s != 0)", type, operands);
        return PHRASE("convert<%s>(%s)", type, operands);
    case TY_NARROW: return PHRASE("narrow<%s>(%s)", ty_type_text(at->index), operands);
    case TY_CHECK:
        return PHRASE("check(%s, %d, live, %.20s)", operands, at->index,
                      ty_argument_text(p, TY_ARGUMENT_FAULTS, 0, 0).text);
    default: return PHRASE("%s%s(%s)", function_prefix(p, value), ty_opcode_name(at->opcode), operands);
    }
}

/* Prints the chosen values that are the same throughout a slot, and the vector loads that the others need. */
static void print_slot_values(ty_printer *p, const bool *chosen)
{
    for (int i = 0; i < p->count; i++) {
        const ty_instruction *at = &p->code[i];
        if (!chosen[i])
            continue;
        if (!p->trait[i].wide)
            ty_print(p, "%s v%d = %s;", ty_type_text(at->type), i, expression(p, i).text);
        else if (ty_is_load(at->opcode) && p->schedule->operand[at->index].kind != TY_MEMORY)
            continue;
        else if (gathers_slot(p, at))
            ty_print(p, "auto y%d = load_anywhere<WIDTH>(%s + %s);", i, place(p, at->index).text,
                     ty_value_text(p, at->a).text);
        else if (at->opcode == TY_LOAD && !p->trait[i].moving && is_vector(p, at->index))
            ty_print(p, "auto y%d = %s;", i, slot_load(p, at->index).text);
    }
}

static void print_element_values(ty_printer *p, const bool *chosen)
{
    for (int i = 0; i < p->count; i++)
        if (chosen[i] && p->trait[i].wide)
            ty_print(p, "%s%s%s = %s;", p->trait[i].moving ? ty_type_text(p->code[i].type) : "",
                     p->trait[i].moving ? " " : "", ty_value_text(p, i).text, expression(p, i).text);
}

void ty_print_group_values(ty_printer *p, int stage, bool uniform)
{
    bool chosen[TY_MAX_INSTRUCTIONS] = {false}, any_wide = false;
    for (int i = 0; i < p->count; i++) {
        const ty_instruction *at = &p->code[i];
        const ty_trait *trait = &p->trait[i];
        chosen[i] = trait->used && !trait->moving && trait->uniform == uniform && at->stage == stage &&
                    !ty_is_reduction(at->opcode) && !ty_is_write(at->opcode);
        if (chosen[i] && trait->wide)
            ty_print(p, "%s v%d[WIDTH];", ty_type_text(at->type), i);
        any_wide |= chosen[i] && trait->wide;
    }
    print_slot_values(p, chosen);
    if (any_wide) {
        ty_print(p, "UNROLLED(e, WIDTH) {");
        print_element_values(p, chosen);
        ty_print(p, "}");
    }
}

/* ---- Writes ---- */

/* A write's elements are gathered in w7, and a put's offsets in at7, since all loads come first. */
static void declare_writes(ty_printer *p, const bool *writes)
{
    for (int i = 0; i < p->count; i++)
        if (p->code[i].opcode == TY_STORE_SUM)
            continue;
        else if (writes[i] && p->code[i].opcode == TY_STORE)
            ty_print(p, "%s w%d[WIDTH];", ty_type_text(p->code[i].type), i);
        else if (writes[i])
            ty_print(p, "%s w%d[WIDTH]; int64_t at%d[WIDTH]; bool ok%d[WIDTH];",
                     ty_type_text(p->code[i].type), i, i, i);
}

static void gather_writes(ty_printer *p, const bool *writes)
{
    for (int i = 0; i < p->count; i++) {
        if (!writes[i])
            continue;
        int opcode = p->code[i].opcode;
        ty_print(p, opcode == TY_STORE_SUM ? "sum%d[u][e] += %s;" : "w%d[e] = %s;", i,
                 ty_value_text(p, p->code[i].a).text);
        if (opcode == TY_STORE || opcode == TY_STORE_SUM)
            continue;
        ty_print(p, "at%d[e] = %s; ok%d[e] = true;", i, ty_value_text(p, p->code[i].b).text, i);
        for (int check = 0; check < p->count; check++)
            if (p->code[check].opcode == TY_CHECK)
                ty_print(p, "ok%d[e] &= %s != 0;", i, ty_value_text(p, check).text);
    }
}

static bool has_wide_check(const ty_printer *p)
{
    for (int i = 0; i < p->count; i++)
        if (p->code[i].opcode == TY_CHECK && p->trait[i].wide)
            return true;
    return false;
}

static void print_writes(ty_printer *p, const bool *writes)
{
    static const char *const combiners[] = {"void", "Sum", "Product", "Max", "Min"};
    for (int i = 0; i < p->count; i++) {
        if (!writes[i] || p->code[i].opcode == TY_STORE_SUM)
            continue;
        const ty_instruction *at = &p->code[i];
        const char *how = ty_is_put(at->opcode) ? combiners[at->opcode - TY_PUT] : NULL;
        int target = target_of(p, at);
        ty_phrase where = place(p, target);
        int replaced = p->schedule->operand[target].replaces - 1;
        if (at->opcode == TY_STORE && is_vector(p, target) && replaced >= 0)
            ty_print(p, "store_changes(%s, w%d, x%d[u]);", where.text, i, replaced);
        else if (at->opcode == TY_STORE && is_vector(p, target))
            ty_print(p, "store%s(%s, w%d);", is_passing(p, target) ? "_passing" : "", where.text, i);
        else if (at->opcode == TY_STORE)
            ty_print(p, "store_strided(%s, %s, w%d);", where.text, inner_stride(p, target).text, i);
        else if (is_vector(p, target) && !p->trait[at->b].wide && !has_wide_check(p))
            ty_print(p, "if (ok%d[0]) put_slot<%s>(%s + at%d[0], w%d);", i, how, where.text, i, i);
        else
            ty_print(p, "UNROLLED(e, WIDTH) if (ok%d[e]) put<%s>(%s + e * %s + at%d[e], w%d[e]);", i, how,
                     where.text, inner_stride(p, target).text, i, i);
    }
}

void ty_print_group_writes(ty_printer *p)
{
    for (int i = 0; i < p->count; i++) {
        const ty_instruction *at = &p->code[i];
        if (!ty_is_write(at->opcode) || !ty_is_group_write(p->schedule, at))
            continue;
        int target = target_of(p, at);
        if (p->trait[at->a].moving)
            ty_note_failure(TY_ERR_ARGUMENT, "%s writes once a group a value that varies within the group",
                            p->plan->task->name);
        ty_print(p, "if (live && lane == 0) {");
        ty_print(p, "%s w[SIDE];", ty_type_text(at->type));
        ty_print(p, "UNROLLED(e, SIDE) w[e] = %s;", ty_value_text(p, at->a).text);
        if (is_vector(p, target))
            ty_print(p, "store(p%d, w);", target);
        else
            ty_print(p, "store_strided(p%d, %s, w);", target, inner_stride(p, target).text);
        ty_print(p, "}");
    }
}

/* ---- Passes ---- */

typedef struct {
    bool reduction[TY_MAX_INSTRUCTIONS], write[TY_MAX_INSTRUCTIONS], value[TY_MAX_INSTRUCTIONS];
    uint32_t loaded; /* the inputs that a trip loads before it computes */
} pass_work;

static uint32_t trip_load(const ty_printer *p, const ty_instruction *at)
{
    bool memory = at->opcode == TY_LOAD && p->schedule->operand[at->index].kind == TY_MEMORY;
    return memory && ty_is_swept(p->schedule, at->index) ? 1U << at->index : 0;
}

static void find_work(const ty_printer *p, int pass, bool writes, pass_work *work)
{
    *work = (pass_work){0};
    for (int i = p->count - 1; i >= 0; i--) {
        const ty_instruction *at = &p->code[i];
        work->reduction[i] = ty_is_reduction(at->opcode) && at->stage == pass + 1;
        work->write[i] = writes && ty_is_write(at->opcode) && !ty_is_group_write(p->schedule, at);
        if (writes && at->opcode == TY_CHECK && p->schedule->program->indirect_outputs)
            work->value[i] |= p->trait[i].moving;
        if (!work->reduction[i] && !work->write[i] && !work->value[i])
            continue;
        work->loaded |= trip_load(p, at);
        const int operands[] = {at->a, at->b, at->c};
        for (int k = 0; k < 3; k++)
            if (operands[k] >= 0)
                work->value[operands[k]] |= p->trait[operands[k]].moving;
    }
}

/* Opens two braces. The compiler drops the offsets that go unused. */
static void open_slots(ty_printer *p, const char *trip)
{
    const ty_schedule *schedule = p->schedule;
    ty_print(p, "UNROLLED(u, UNROLL) {");
    ty_print(p, "index_t slot = (%s * UNROLL + u) * LANES + lane;", trip);
    ty_print(p, p->ragged ? "if (live && slot < slots) {" : "{");
    ty_print_coordinates(p, "slot", schedule->group_rank, schedule->rank);
    for (int i = 0; i < ty_operand_count(schedule->program); i++)
        if (ty_is_swept(schedule, i)) {
            ty_text offset = {0};
            ty_append_offset(p, &offset, i, schedule->group_rank, schedule->rank);
            ty_print(p, "index_t o%d = %s;", i, offset.length ? offset.data + 3 : "0");
            free(offset.data);
        }
}

static void close_slots(ty_printer *p)
{
    ty_print(p, "}");
    ty_print(p, "}");
}

static void print_loads(ty_printer *p, uint32_t inputs, const char *trip)
{
    if (!inputs)
        return;
    for (int i = 0; i < p->schedule->program->input_count; i++)
        if (inputs >> i & 1)
            ty_print(p, "%s x%d[UNROLL];", slot_type(p, i).text, i);
    open_slots(p, trip);
    for (int i = 0; i < p->schedule->program->input_count; i++)
        if ((inputs & p->held & p->schedule->stashed) >> i & 1)
            ty_print(p, "x%d[u] = stash%d[slot];", i, i);
        else if (inputs >> i & 1)
            ty_print(p, "x%d[u] = %s;", i, slot_load(p, i).text);
    close_slots(p);
}

void ty_print_resident_loads(ty_printer *p)
{
    uint32_t inputs = 0;
    for (int i = 0; i < p->count; i++)
        inputs |= trip_load(p, &p->code[i]);
    print_loads(p, inputs, "0");
    p->held = inputs;
}

static void declare_stashes(ty_printer *p, uint32_t inputs)
{
    size_t before = 0;
    for (int i = 0; i < p->schedule->program->input_count; i++) {
        if (inputs >> i & 1)
            ty_print(p, "auto stash%d = (%s *)(dynamic_shared() + (slots + 15) / 16 * 16 * %zu);", i,
                     slot_type(p, i).text, before);
        before += (p->schedule->stashed >> i & 1) * ty_dtype_size(p->schedule->operand[i].dtype) *
                  p->schedule->width;
    }
}

static void print_slots(ty_printer *p, const pass_work *work, const char *trip)
{
    open_slots(p, trip);
    for (int i = 0; i < p->schedule->program->input_count; i++)
        if ((work->loaded & ~p->held & p->schedule->stashed) >> i & 1)
            ty_print(p, "stash%d[slot] = x%d[u];", i, i);
    print_slot_values(p, work->value);
    declare_writes(p, work->write);
    ty_print(p, "UNROLLED(e, WIDTH) {");
    print_element_values(p, work->value);
    for (int i = 0; i < p->count; i++)
        if (work->reduction[i])
            ty_print(p,
                     p->schedule->columns ? "accumulate<reduce_%s>(v%d[e], %s);"
                                          : "accumulate<reduce_%s>(part%d, %s);",
                     ty_opcode_name(p->code[i].opcode), i, ty_value_text(p, p->code[i].a).text);
    gather_writes(p, work->write);
    ty_print(p, "}");
    print_writes(p, work->write);
    close_slots(p);
}

void ty_print_pass(ty_printer *p, int pass, bool writes)
{
    const ty_schedule *schedule = p->schedule;
    pass_work work;
    find_work(p, pass, writes, &work);
    ty_print(p, "{");
    declare_stashes(p, work.loaded & schedule->stashed);
    if (schedule->looped) {
        ty_print(p, "const index_t trips = (slots + UNROLL * LANES - 1) / (UNROLL * LANES);");
        ty_print(p, "ROLLED for (index_t step = split; step < trips; step += splits) {");
        ty_print(p, "const index_t trip = %s;", p->backward ? "trips - 1 - step" : "step");
    }
    const char *trip = schedule->looped ? "trip" : "split";
    print_loads(p, schedule->looped ? work.loaded : work.loaded & ~p->held, trip);
    /* A row's trip is added up on its own, which keeps long sums accurate. */
    for (int i = 0; i < p->count; i++)
        if (work.reduction[i] && !schedule->columns)
            ty_print(p, "auto part%d = reduce_%s::identity<%s>();", i, ty_opcode_name(p->code[i].opcode),
                     ty_type_text(p->code[i].type));
    print_slots(p, &work, trip);
    for (int i = 0; i < p->count; i++)
        if (work.reduction[i] && !schedule->columns)
            ty_print(p, "accumulate<reduce_%s>(v%d[0], part%d);", ty_opcode_name(p->code[i].opcode), i, i);
    if (schedule->looped)
        ty_print(p, "}");
    ty_print(p, "}");
    p->held |= work.loaded;
}
