#include "cpu/loop_plan.h"

#include "backend/kernels.h"
#include "backend/match.h"
#include "backend/special.h"
#include "base/hash.h"

#include <stdlib.h>
#include <string.h>

#define NONE (-1)

/* What is known of one instruction. */
typedef struct {
    uint8_t varies;
    bool needed, absorbed; /* in this pass; a product that its one user computes */
    int uses;
    int step, widened;
} fact;

typedef struct {
    const ty_plan_key *key;
    const ty_instruction *code;
    int count;
    fact facts[TY_MAX_INSTRUCTIONS];
    ty_tile_plan *plan;
    int step_count, step_capacity;
} planner;

static int output_note(const planner *p, int output)
{
    return p->key->operand[p->key->program->input_count + output] / TY_NOTE;
}

static bool is_group_store(const planner *p, const ty_instruction *in)
{
    return in->opcode == TY_STORE && output_note(p, in->index);
}

static bool varies_everywhere(const planner *p, int varies)
{
    int axes = p->key->axes & (TY_ROWS | TY_COLUMNS);
    return (varies & axes) == axes;
}

static int variation_of(const planner *p, const ty_instruction *in)
{
    if (ty_is_reduction(in->opcode) || is_group_store(p, in))
        return (p->key->axes & ~p->key->reduced) | TY_GROUPS;
    if (ty_is_write(in->opcode))
        return p->key->axes | TY_GROUPS;
    int varies = in->opcode == TY_LOAD || in->opcode == TY_LOAD_AT ? p->key->operand[in->index] % TY_NOTE : 0;
    const int operands[] = {in->a, in->b, in->c};
    for (int k = 0; k < 3; k++)
        if (operands[k] != NONE)
            varies |= p->facts[operands[k]].varies;
    return varies;
}

/* Common activations take one step, whose operation goes in `index`, in place
 * of one for each instruction. */
static void find_whole_formulas(const ty_program *program, ty_instruction *code)
{
    static const struct {
        int operation, last, needed; /* opcodes: the formula's last, and one that it cannot do without */
        const char *names, *text;
    } formulas[] = {
        {TY_WHOLE_CLAMP, TY_MIN, TY_MAX, "x low high", "min(max(x, low), high)"},
        {TY_WHOLE_IF_NUMBER, TY_WHERE, TY_EQ, "x yes no", "where(x == x, yes, no)"},
        {TY_WHOLE_SQUARED_GAP, TY_MUL, TY_SUB, "x y", "square(x - y)"},
        {TY_WHOLE_HARDSWISH, TY_DIV, TY_MIN, "x", "x * min(max(x + 3, 0), 6) / 6"},
        {TY_WHOLE_SIGMOID, TY_DIV, TY_EXP, "x", "sigmoid(x)"},
        {TY_WHOLE_NORMAL_CDF, TY_MUL, TY_ERFC, "x", TY_NORMAL_CDF},
        {TY_WHOLE_EXACT_GELU, TY_MUL, TY_ERFC, "x", "x * (" TY_NORMAL_CDF ")"},
        {TY_WHOLE_GELU, TY_MUL, TY_EXP, "x", TY_GELU_TANH},
        {TY_WHOLE_GELU_GRAD, TY_MUL, TY_EXP, "g x", TY_GELU_TANH "; " TY_GELU_TANH_GRAD},
        {TY_WHOLE_LOGISTIC, TY_DIV, TY_EXP, "x top", "top / (1 + exp(x))"},
        {TY_WHOLE_RELU_GRAD, TY_WHERE, TY_LE, "x g", "where(x <= 0, 0, g)"},
    };
    bool seen[UINT8_MAX + 1] = {false};
    for (int i = 0, found[TY_MOST_MATCHED]; i < program->count; seen[code[i++].opcode] = true)
        for (int k = 0; k < TY_COUNT(formulas) && !code[i].index; k++)
            if (code[i].opcode == formulas[k].last && seen[formulas[k].needed] &&
                code[i].type == TY_FLOAT32 &&
                ty_matches(program, i, formulas[k].names, formulas[k].text, found)) {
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

static bool is_place(const ty_instruction *in)
{
    return in->opcode == TY_WHERE && in->type == TY_INT64 && in->index;
}

static int shape_of(const planner *p, int instruction)
{
    return p->facts[instruction].varies & p->key->shape;
}

static bool sums_products_along_rows(const planner *p, const ty_instruction *in)
{
    if (in->opcode != TY_REDUCE_SUM || in->type != TY_FLOAT32 || !(p->key->reduced & TY_COLUMNS))
        return false;
    const ty_instruction *product = &p->code[in->a];
    return product->opcode == TY_MUL && !product->index && p->facts[in->a].uses == 1 &&
           shape_of(p, product->a) == p->key->shape && shape_of(p, product->b) == p->key->shape;
}

static void study(planner *p)
{
    for (int i = 0; i < p->count; i++) {
        const ty_instruction *in = &p->code[i];
        p->facts[i] = (fact){.varies = (uint8_t)variation_of(p, in), .step = NONE, .widened = NONE};
        const int operands[] = {in->a, in->b, in->c};
        for (int k = 0; k < 3; k++)
            if (operands[k] != NONE)
                p->facts[operands[k]].uses++;
    }
    for (int i = 0; i < p->count; i++) {
        const ty_instruction *in = &p->code[i];
        if (sums_products_along_rows(p, in))
            p->facts[in->a].absorbed = true;
        if ((in->opcode != TY_ADD && in->opcode != TY_SUB) || in->type == TY_INT64)
            continue;
        const int terms[] = {in->a, in->b};
        for (int k = 0; k < 2 && !p->facts[in->a].absorbed; k++) {
            fact *term = &p->facts[terms[k]];
            bool as_often = term->varies == p->facts[i].varies || varies_everywhere(p, term->varies);
            term->absorbed =
                p->code[terms[k]].opcode == TY_MUL && !p->code[terms[k]].index && term->uses == 1 && as_often;
        }
    }
}

/* ---- Steps ---- */

/* After a failure, which stays pending, the number is that of an earlier step. */
static int add_step(planner *p, ty_tile_step step)
{
    if (!ty_grow(&p->plan->steps, p->step_count, &p->step_capacity, sizeof step))
        return 0;
    step.a = step.a == NONE ? p->step_count : step.a;
    step.b = step.b == NONE ? step.a : step.b;
    step.c = step.c == NONE ? step.a : step.c;
    step.output = NONE;
    p->plan->steps[p->step_count] = step;
    return p->step_count++;
}

static int step_of(const planner *p, int instruction)
{
    return instruction == NONE ? NONE : p->facts[instruction].step;
}

/* The step that holds an instruction's value in a form that arithmetic of `shape` can read. */
static int operand_for(planner *p, int instruction, int shape)
{
    if (instruction == NONE || !shape_of(p, instruction) || shape_of(p, instruction) == shape)
        return step_of(p, instruction);
    fact *known = &p->facts[instruction];
    if (known->widened == NONE) {
        int rerun = shape_of(p, instruction) == TY_ROWS ? TY_EVERYTHING : known->varies;
        known->widened = add_step(p, (ty_tile_step){NULL, &p->code[instruction], known->step, NONE, NONE,
                                                    .kind = TY_STEP_WIDEN, .type = p->code[instruction].type,
                                                    .shape = (uint8_t)shape, .rerun = (uint8_t)rerun});
    }
    return known->widened;
}

/* The step that holds an instruction's value at every position of the tile, one after another. */
static int dense_operand(planner *p, int instruction)
{
    const ty_instruction *in = &p->code[instruction];
    int source = operand_for(p, instruction, p->key->shape);
    if (shape_of(p, instruction) == p->key->shape)
        return source;
    return add_step(p,
                    (ty_tile_step){ty_tile.arithmetic[TY_COPY][ty_type_slot(in->type)], in, source, NONE,
                                   NONE, .type = in->type, .shape = p->key->shape, .rerun = TY_EVERYTHING});
}

static void describe_arithmetic(planner *p, ty_tile_step *step)
{
    const ty_instruction *in = step->instruction;
    int operation = in->opcode == TY_RANDOM ? TY_DRAW : in->opcode == TY_DETACH ? TY_COPY : in->opcode;
    operation = in->index ? in->index : operation;
    int a = in->a, b = in->b, c = in->c;
    bool first = p->facts[a].absorbed;
    if (first || (b != NONE && p->facts[b].absorbed)) {
        const ty_instruction *product = &p->code[first ? a : b];
        operation = in->opcode == TY_ADD ? TY_MUL_ADD : first ? TY_MUL_SUB : TY_SUB_MUL;
        c = first ? b : a;
        a = product->a;
        b = product->b;
    }
    step->kernel = ty_tile.arithmetic[operation][ty_type_slot(in->type)];
    step->a = operand_for(p, a, step->shape);
    step->b = operand_for(p, b, step->shape);
    step->c = operand_for(p, c, step->shape);
}

static ty_step_kind kind_of(int opcode)
{
    switch (opcode) {
    case TY_CONSTANT: return TY_STEP_CONSTANT;
    case TY_LOAD: return TY_STEP_LOAD;
    case TY_LOAD_AT: return TY_STEP_LOAD_AT;
    case TY_CONVERT: return TY_STEP_CONVERT;
    case TY_NARROW: return TY_STEP_NARROW;
    case TY_CHECK: return TY_STEP_CHECK;
    case TY_STORE: return TY_STEP_STORE;
    case TY_PUT:
    case TY_PUT_ADD:
    case TY_PUT_MUL:
    case TY_PUT_MAX:
    case TY_PUT_MIN: return TY_STEP_PUT;
    default: return ty_is_reduction(opcode) ? TY_STEP_REDUCE : TY_STEP_ARITHMETIC;
    }
}

static void translate(planner *p, int i)
{
    const ty_instruction *in = &p->code[i];
    int varies = p->facts[i].varies;
    ty_tile_step step = {NULL,
                         in,
                         step_of(p, in->a),
                         step_of(p, in->b),
                         step_of(p, in->c),
                         .kind = (uint8_t)kind_of(in->opcode),
                         .type = in->type,
                         .shape = (uint8_t)shape_of(p, i),
                         .rerun = (uint8_t)(varies_everywhere(p, varies) ? TY_EVERYTHING : varies)};
    if (step.kind == TY_STEP_ARITHMETIC)
        describe_arithmetic(p, &step);
    if (is_place(in))
        step.kind = TY_STEP_PLACE;
    step.multiplies = step.kind == TY_STEP_REDUCE && p->facts[in->a].absorbed;
    if (step.multiplies)
        step.a = step_of(p, p->code[in->a].a), step.b = step_of(p, p->code[in->a].b);
    else if (step.kind == TY_STEP_REDUCE)
        step.a = dense_operand(p, in->a);
    if (step.kind == TY_STEP_REDUCE || ty_is_write(in->opcode))
        step.rerun = TY_EVERYTHING;
    p->facts[i].step = add_step(p, step);
}

/* ---- Passes ---- */

/* The stage of the sweep that does the writes: after every other load of what they overwrite. */
static int last_sweep(const planner *p)
{
    int last = p->key->program->stages - 1;
    for (int i = 0; i < p->count; i++) {
        const ty_instruction *in = &p->code[i];
        if (!ty_is_write(in->opcode) || is_group_store(p, in))
            continue;
        last = TY_MAX(last, p->code[in->a].stage);
        if (in->b != NONE)
            last = TY_MAX(last, p->code[in->b].stage);
    }
    return last;
}

static bool is_goal(const planner *p, int i, int pass, int last)
{
    const ty_instruction *in = &p->code[i];
    if (pass == 0)
        return !p->facts[i].varies;
    if (!p->key->swept)
        return ty_is_write(in->opcode);
    if (ty_is_reduction(in->opcode))
        return pass == p->code[in->a].stage + 1;
    return ty_is_write(in->opcode) && pass == (is_group_store(p, in) ? last + 2 : last + 1);
}

/* Each pass makes what it needs afresh, from the operands, the constants and the finished reductions. */
static void add_pass(planner *p, int pass, int last)
{
    for (int i = 0; i < p->count; i++) {
        fact *known = &p->facts[i];
        known->needed = is_goal(p, i, pass, last);
        known->widened = NONE;
        if (known->varies && !ty_is_reduction(p->code[i].opcode))
            known->step = NONE;
    }
    for (int i = p->count - 1; i >= 0; i--) {
        const int operands[] = {p->code[i].a, p->code[i].b, p->code[i].c};
        for (int k = 0; k < 3 && p->facts[i].needed; k++)
            if (operands[k] != NONE && p->facts[operands[k]].step == NONE)
                p->facts[operands[k]].needed = true;
    }
    for (int writes = 0; writes < 2; writes++)
        for (int i = 0; i < p->count; i++)
            if (p->facts[i].needed && !p->facts[i].absorbed && ty_is_write(p->code[i].opcode) == writes)
                translate(p, i);
}

/* ---- Memory ---- */

static bool reads(const ty_tile_step *step, int value)
{
    return step->a == value || step->b == value || step->c == value;
}

static int last_use(const ty_tile_step *steps, int value, int end)
{
    int last = value;
    for (int s = value + 1; s < end; s++)
        if (reads(&steps[s], value))
            last = s;
    return last;
}

static int overwriter_of(const planner *p, const ty_tile_step *step)
{
    bool load = step->kind == TY_STEP_LOAD || step->kind == TY_STEP_LOAD_AT;
    return load ? p->key->operand[step->instruction->index] / TY_NOTE - 1 : NONE;
}

/* Loads point into their operands, and results go straight to the outputs, wherever no write spoils a read.
 */
static void avoid_copies(const planner *p, int first, int end)
{
    ty_tile_step *steps = p->plan->steps;
    int read_until[TY_MAX_LOOP_OPERANDS] = {0};
    for (int s = first; s < end; s++) {
        int output = overwriter_of(p, &steps[s]);
        if (output == NONE)
            continue;
        int last = last_use(steps, s, end);
        steps[s].must_copy = steps[s].rerun != TY_EVERYTHING || ty_is_write(steps[last].instruction->opcode);
        read_until[output] = TY_MAX(read_until[output], last);
    }
    for (int s = first; s < end; s++) {
        if (steps[s].kind != TY_STEP_STORE)
            continue;
        ty_tile_step *source = &steps[steps[s].a];
        int output = steps[s].instruction->index;
        if (steps[s].a >= first && source->rerun == TY_EVERYTHING && source->shape == p->key->shape &&
            steps[s].shape == source->shape && steps[s].a >= read_until[output])
            source->output = (int8_t)output;
    }
}

static int reserve(ty_tile_plan *plan, int shape, size_t size)
{
    size_t at = plan->workspace_bytes;
    plan->workspace_bytes += (shape ? TY_TILE + TY_STRIP : TY_STRIP) * size;
    return (int)at;
}

static bool is_temporary(const ty_tile_step *step)
{
    return step->rerun == TY_EVERYTHING && step->shape && step->kind != TY_STEP_REDUCE;
}

/* Values made for every tile share homes, so that few cache lines are in use. */
static ty_status assign_homes(ty_tile_plan *plan, int count)
{
    struct {
        int home, free_from;
        size_t size;
    } *shared = ty_calloc((size_t)count + 1, sizeof *shared);
    if (!shared)
        return ty_failure();
    int homes = 0;
    for (int s = 0; s < count; s++) {
        ty_tile_step *step = &plan->steps[s];
        size_t size = ty_dtype_size(step->type);
        if (step->kind == TY_STEP_STORE || step->kind == TY_STEP_PUT)
            continue;
        if (step->kind == TY_STEP_REDUCE)
            step->totals = reserve(plan, step->shape, sizeof(double));
        if (!is_temporary(step)) {
            step->home = reserve(plan, step->shape, size);
            continue;
        }
        /* Arithmetic may overwrite an operand that it is the last to read. */
        int now = step->kind == TY_STEP_ARITHMETIC ? s : s - 1, h = 0;
        while (h < homes && (shared[h].size != size || shared[h].free_from > now))
            h++;
        if (h == homes)
            shared[homes++].home = reserve(plan, step->shape, size);
        shared[h].size = size;
        shared[h].free_from = last_use(plan->steps, s, count);
        step->home = shared[h].home;
    }
    free(shared);
    plan->values_at = plan->workspace_bytes;
    plan->workspace_bytes += ((size_t)count * sizeof(ty_strips) + 63) / 64 * 64;
    return TY_OK;
}

static double cost_of(const ty_tile_step *step)
{
    int opcode = step->instruction->opcode;
    bool slow = opcode == TY_POW || opcode == TY_FMOD || opcode == TY_RANDOM || opcode == TY_LOAD_AT ||
                (step->kind == TY_STEP_ARITHMETIC && step->instruction->index > TY_WHOLE_RELU_GRAD) ||
                (opcode >= TY_EXP && opcode < TY_ARITHMETIC_COUNT);
    return !(step->shape & TY_COLUMNS) ? 0.01 : slow ? 0.8 : 0.06;
}

static ty_status build(planner *p)
{
    ty_tile_plan *plan = p->plan;
    study(p);
    int last = last_sweep(p);
    plan->passes = p->key->swept ? last + 3 : 2;
    plan->pass_start = ty_calloc(2 * (size_t)plan->passes + 1, sizeof(int));
    TY_TRY(ty_failure());
    plan->busy_steps = plan->pass_start + plan->passes + 1;
    for (int pass = 0; pass < plan->passes; pass++) {
        add_pass(p, pass, last);
        TY_TRY(ty_failure());
        plan->pass_start[pass + 1] = p->step_count;
        avoid_copies(p, plan->pass_start[pass], p->step_count);
        for (ty_tile_step *step = plan->steps + plan->pass_start[pass]; step < plan->steps + p->step_count;
             step++) {
            step->is_busy = step->kind == TY_STEP_REDUCE ||
                            (step->kind == TY_STEP_ARITHMETIC && step->rerun == TY_EVERYTHING &&
                             step->shape == p->key->shape);
            plan->busy_steps[pass] += step->is_busy;
        }
    }
    for (const ty_tile_step *step = plan->steps; step < plan->steps + p->step_count; step++) {
        plan->nanoseconds += cost_of(step);
        plan->column_steps += step->shape == TY_COLUMNS && !(step->rerun & TY_ROWS) &&
                              (step->kind == TY_STEP_ARITHMETIC || step->kind == TY_STEP_PLACE);
    }
    return assign_homes(plan, p->step_count);
}

static const ty_tile_plan *find_or_build(const ty_plan_key *key)
{
    static ty_table plans = TY_TABLE_INIT;
    const ty_tile_plan *found = ty_table_get(&plans, key, sizeof *key);
    size_t code_bytes = (size_t)key->program->count * sizeof(ty_instruction);
    ty_tile_plan *plan = found ? NULL : ty_calloc(1, sizeof *plan + code_bytes);
    if (!plan)
        return found;
    plan->key = *key;
    find_whole_formulas(key->program, memcpy(plan->code, key->program->code, code_bytes));
    find_places(key->program, plan->code);
    if (!build(&(planner){key, plan->code, key->program->count, .plan = plan}))
        found = ty_table_put(&plans, key, sizeof *key, plan);
    if (found != plan) {
        free(plan->steps);
        free(plan->pass_start);
        free(plan);
    }
    return found;
}

const ty_tile_plan *ty_plan_for(const ty_plan_key *key)
{
    static _Atomic(const ty_tile_plan *) recent[512]; /* spares the table's lock */
    uint64_t operands;
    memcpy(&operands, key->operand, sizeof operands);
    uint64_t hash = ((uintptr_t)key->program + operands * 31 + key->shape + key->swept) * TY_RANDOM_STEP;
    const ty_tile_plan *plan = atomic_load_explicit(&recent[hash >> 55], memory_order_acquire);
    if (plan && !memcmp(&plan->key, key, sizeof *key))
        return plan;
    plan = find_or_build(key);
    atomic_store_explicit(&recent[hash >> 55], plan, memory_order_release);
    return plan;
}
