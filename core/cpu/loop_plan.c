#include "cpu/loop_plan.h"

#include "backend/kernels.h"
#include "base/hash.h"
#include "cpu/chain.h"
#include "cpu/loop_code.h"

#include <stdlib.h>
#include <string.h>

#define NONE (-1)

/* What is known of one instruction. */
typedef struct {
    uint8_t varies;
    bool needed, absorbed; /* in this pass; a product or sum that its one user computes */
    int uses;
    int step, widened;
} fact;

typedef struct {
    const ty_plan_key *key;
    const ty_instruction *code;
    int count;
    fact *facts;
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

/* Whether a gather's offset adds one of each column to one of each row. It is then never made whole. */
static bool gathers_by_rows(const planner *p, const ty_instruction *in)
{
    if (in->opcode != TY_LOAD_AT || p->code[in->a].opcode != TY_ADD || p->facts[in->a].uses != 1)
        return false;
    int of_row = p->facts[p->code[in->a].a].varies, of_column = p->facts[p->code[in->a].b].varies;
    return of_column == TY_COLUMNS && of_row && !(of_row & TY_COLUMNS);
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
        if (sums_products_along_rows(p, in) || gathers_by_rows(p, in))
            p->facts[in->a].absorbed = true;
        if ((in->opcode != TY_ADD && in->opcode != TY_SUB) || !ty_is_float(in->type))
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
    return add_step(p, (ty_tile_step){ty_tile.arithmetic[TY_COPY][ty_type_slot(in->type)], in, source, NONE,
                                      NONE, .type = in->type, .shape = p->key->shape, .operation = TY_COPY,
                                      .rerun = TY_EVERYTHING});
}

/* Offsets that serve many rows are worth searching for runs of neighbours, as padding and cropping have. */
static int runs_in(planner *p, int offsets)
{
    if (p->facts[offsets].varies != TY_COLUMNS || !(p->key->axes & TY_ROWS))
        return NONE;
    return add_step(p, (ty_tile_step){NULL, &p->code[offsets], step_of(p, offsets), NONE, NONE,
                                      .kind = TY_STEP_RUNS, .type = TY_INT64, .shape = TY_COLUMNS,
                                      .rerun = TY_COLUMNS});
}

static bool can_be_link(const planner *p, const ty_tile_step *step)
{
    return step->kind == TY_STEP_ARITHMETIC && step->rerun == TY_EVERYTHING && step->shape == p->key->shape &&
           step->kernel == ty_tile.arithmetic[step->operation][ty_type_slot(ty_link_type(step))] &&
           ty_is_link(step->operation, ty_link_type(step));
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
    step->operation = (uint8_t)operation;
    step->kernel = ty_tile.arithmetic[operation][ty_type_slot(in->type == TY_BOOL ? TY_UINT8 : in->type)];
    /* A chain reads a row's value where it lies. */
    bool reads_rows = can_be_link(p, step) && (in->type == TY_FLOAT32 || p->key->rows != TY_SHORT_ROWS);
    int *const operands[] = {&step->a, &step->b, &step->c};
    const int sources[] = {a, b, c};
    for (int k = 0; k < 3; k++)
        *operands[k] = reads_rows && sources[k] != NONE && shape_of(p, sources[k]) == TY_ROWS
                           ? step_of(p, sources[k])
                           : operand_for(p, sources[k], step->shape);
}

/* Those between float32 and its narrow relatives are arithmetic, and so can join chains. */
static void describe_conversion(const planner *p, ty_tile_step *step)
{
    static const uint8_t
        from[TY_DTYPE_COUNT] = {[TY_BOOL] = TY_FROM_BOOL,
                                [TY_PAIRS] = TY_FROM_PAIRS,
                                [TY_BFLOAT16] = TY_FROM_BFLOAT16,
                                [TY_FLOAT16] = TY_FROM_FLOAT16},
        to[TY_DTYPE_COUNT] =
            {[TY_BOOL] = TY_TO_BOOL, [TY_BFLOAT16] = TY_TO_BFLOAT16, [TY_FLOAT16] = TY_TO_FLOAT16},
        through[TY_DTYPE_COUNT] = {[TY_BFLOAT16] = TY_ROUND_TO_BFLOAT16, [TY_FLOAT16] = TY_ROUND_TO_FLOAT16};
    const ty_instruction *in = step->instruction;
    int source = p->code[in->a].type;
    if (source == TY_FLOAT32)
        step->operation = in->opcode == TY_NARROW ? through[in->index] : to[in->type];
    else if (in->type == TY_FLOAT32)
        step->operation = from[source];
    if (step->operation) {
        step->kind = TY_STEP_ARITHMETIC;
        step->kernel = ty_tile.arithmetic[step->operation][ty_type_slot(TY_FLOAT32)];
    }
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
    else if (step.kind == TY_STEP_CONVERT || step.kind == TY_STEP_NARROW)
        describe_conversion(p, &step);
    if (ty_is_place(in))
        step.kind = TY_STEP_PLACE;
    int offsets = step.kind == TY_STEP_PUT ? in->b : in->a;
    if (step.kind == TY_STEP_LOAD_AT && p->facts[offsets].absorbed) {
        step.b = step_of(p, p->code[offsets].a);
        offsets = p->code[offsets].b;
        step.a = step_of(p, offsets);
    }
    if (step.kind == TY_STEP_LOAD_AT || step.kind == TY_STEP_PUT)
        step.c = runs_in(p, offsets);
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

/* ---- Chains ---- */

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

/* Moves step `from` back to the place `to`. */
static void hoist(planner *p, int from, int to)
{
    ty_tile_step *steps = p->plan->steps, moved = steps[from];
    memmove(steps + to + 1, steps + to, (size_t)(from - to) * sizeof moved);
    steps[to] = moved;
#define RENUMBER(s) ((s) = (s) == from ? to : (s) + ((s) >= to && (s) < from))
    for (int s = to; s < p->step_count; s++)
        RENUMBER(steps[s].a), RENUMBER(steps[s].b), RENUMBER(steps[s].c);
    for (int i = 0; i < p->count; i++)
        RENUMBER(p->facts[i].step);
#undef RENUMBER
}

/* A single step has a kernel already, which serves unless it reads a row's value or every other float, or
 * rows may lie apart. */
static void close_chain(const planner *p, int start, int end)
{
    ty_tile_step *steps = p->plan->steps;
    const ty_tile_step *first = &steps[start];
    bool reads_rows = steps[first->a].shape == TY_ROWS || steps[first->b].shape == TY_ROWS ||
                      steps[first->c].shape == TY_ROWS;
    if (end - start > !(reads_rows || first->operation == TY_FROM_PAIRS || p->key->rows != TY_SHORT_ROWS))
        steps[start].links = end - start;
}

/* A step that does not need the chain before it goes first, and a later link that needs no other step joins
 * it. */
static void form_chains(planner *p, int first)
{
    ty_tile_step *steps = p->plan->steps;
    for (int s = first, start = first; s < p->step_count; s++) {
        bool is_link = can_be_link(p, &steps[s]);
        if (s - start == TY_LONGEST_CHAIN ||
            (is_link && ty_link_type(&steps[s]) != ty_link_type(&steps[start])))
            close_chain(p, start, s), start = s;
        if (is_link)
            continue;
        bool ends = ty_is_write(steps[s].instruction->opcode);
        for (int link = start; link < s; link++)
            ends |= reads(&steps[s], link);
        for (int later = s + 1; ends && start < s && later < p->step_count && s - start < TY_LONGEST_CHAIN;
             later++)
            if (can_be_link(p, &steps[later]) && ty_link_type(&steps[later]) == ty_link_type(&steps[start]) &&
                TY_MAX(steps[later].a, TY_MAX(steps[later].b, steps[later].c)) < s)
                hoist(p, later, s++);
        if (ends)
            close_chain(p, start, s);
        else if (start < s)
            hoist(p, s, start);
        start = ends ? s + 1 : start + 1;
    }
}

static bool takes_gaps(const planner *p, const ty_tile_step *step)
{
    return can_be_link(p, step) || step->kind == TY_STEP_STORE ||
           (step->kind == TY_STEP_REDUCE && !step->multiplies);
}

static void allow_gaps(const planner *p)
{
    ty_tile_step *steps = p->plan->steps;
    for (int s = 0; s < p->step_count; s++) {
        ty_tile_step *step = &steps[s];
        bool is_load = step->kind == TY_STEP_LOAD && step->type != TY_PAIRS && !step->must_copy;
        bool repeats_columns = step->kind == TY_STEP_WIDEN && steps[step->a].shape == TY_COLUMNS;
        bool gathers = step->kind == TY_STEP_LOAD_AT;
        step->has_gaps = step->shape == p->key->shape &&
                         (gathers || (p->key->rows != TY_SHORT_ROWS &&
                                      (is_load || repeats_columns || can_be_link(p, step))));
        for (int reader = s + 1; step->has_gaps && reader < p->step_count; reader++)
            step->has_gaps = !reads(&steps[reader], s) ||
                             (gathers ? steps[reader].kind == TY_STEP_STORE : takes_gaps(p, &steps[reader]));
        int operand = step->instruction->index;
        if (step->kind == TY_STEP_LOAD && step->shape == p->key->shape && !step->has_gaps)
            p->plan->copied |= UINT64_C(1) << operand;
        const ty_tile_step *source = &steps[step->a];
        if (ty_is_write(step->instruction->opcode) &&
            !(source->has_gaps && source->kind != TY_STEP_LOAD && source->kind != TY_STEP_WIDEN &&
              source->output == operand))
            p->plan->copied |= UINT64_C(1) << (p->key->program->input_count + operand);
    }
}

static ty_status compile_chains(ty_tile_plan *plan, int count)
{
    ty_tile_step *steps = plan->steps;
    for (int first = 0; first < count && !ty_failure(); first++) {
        for (int s = first, end = first + steps[first].links; s < end; s++)
            steps[s].is_inner = last_use(steps, s, count) < end;
        steps[first].chain = steps[first].links ? ty_compile_chain(plan, first) : NULL;
    }
    return ty_failure();
}

/* ---- Memory ---- */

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
        steps[s].must_copy = steps[s].shape == TY_ROWS && p->key->rows == TY_SHORT_ROWS; /* see chain.h */
        if (output == NONE)
            continue;
        int last = last_use(steps, s, end);
        steps[s].must_copy |= steps[s].rerun != TY_EVERYTHING || ty_is_write(steps[last].instruction->opcode);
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

/* With room for a last strip, and for what `spread` writes beyond it. */
static size_t bytes_of(const ty_tile_plan *plan, const ty_tile_step *step, size_t size)
{
    bool is_large = step->shape == plan->key.shape || (step->shape == TY_COLUMNS && plan->key.is_wide);
    size_t count = !step->shape ? 0 : is_large ? TY_TILE << plan->key.scale : TY_TILE;
    return count * size + TY_MAX(TY_STRIP * size, 64);
}

static int reserve(ty_tile_plan *plan, size_t bytes)
{
    plan->workspace_bytes += bytes;
    return (int)(plan->workspace_bytes - bytes);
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
        size_t bytes;
        bool is_used; /* even if operands are used where they lie */
    } *shared = ty_calloc((size_t)count + 1, sizeof *shared);
    if (!shared)
        return ty_failure();
    int homes = 0;
    for (int s = 0; s < count; s++) {
        ty_tile_step *step = &plan->steps[s];
        size_t size = ty_dtype_size(step->type), bytes = bytes_of(plan, step, size);
        if (step->kind == TY_STEP_STORE || step->kind == TY_STEP_PUT || step->is_inner ||
            (step->kind == TY_STEP_WIDEN && step->has_gaps))
            continue;
        if (step->kind == TY_STEP_REDUCE)
            step->totals = reserve(plan, bytes_of(plan, step, sizeof(double)));
        if (!is_temporary(step)) {
            step->home = reserve(plan, bytes);
            plan->tile_bytes += step->kind == TY_STEP_WIDEN ? (int)size : 0;
            continue;
        }
        /* Arithmetic may overwrite an operand that it is the last to read. */
        int now = step->kind == TY_STEP_ARITHMETIC ? s : s - 1, h = 0;
        while (h < homes && (shared[h].bytes != bytes || shared[h].free_from > now))
            h++;
        if (h == homes)
            shared[homes++].home = reserve(plan, bytes);
        shared[h].bytes = bytes;
        bool uses = step->shape == plan->key.shape && step->output == NONE &&
                    (step->kind != TY_STEP_LOAD || step->must_copy);
        plan->tile_bytes += uses && !shared[h].is_used ? (int)size : 0;
        shared[h].is_used |= uses;
        shared[h].free_from = last_use(plan->steps, s, count);
        step->home = shared[h].home;
    }
    free(shared);
    plan->values_at = plan->workspace_bytes;
    plan->workspace_bytes += ((size_t)count * sizeof(ty_strips) + 63) / 64 * 64;
    return TY_OK;
}

static double cost_of(const ty_tile_plan *plan, const ty_tile_step *step)
{
    int opcode = step->instruction->opcode;
    bool picks_singly = opcode == TY_LOAD_AT && plan->steps[step->a].shape & TY_COLUMNS;
    bool slow = opcode == TY_POW || opcode == TY_FMOD || opcode == TY_RANDOM || picks_singly ||
                (step->kind == TY_STEP_ARITHMETIC && step->operation >= TY_WHOLE_SIGMOID) ||
                (opcode >= TY_EXP && opcode < TY_ARITHMETIC_COUNT);
    return !(step->shape & TY_COLUMNS) ? 0.01 : slow ? 0.8 : step->is_inner ? 0.02 : 0.06;
}

static ty_status build(planner *p)
{
    ty_tile_plan *plan = p->plan;
    study(p);
    int last = last_sweep(p);
    plan->passes = p->key->swept ? last + 3 : 2;
    plan->pass_start = ty_calloc((size_t)plan->passes + 1, sizeof(int));
    TY_TRY(ty_failure());
    for (int pass = 0; pass < plan->passes; pass++) {
        add_pass(p, pass, last);
        TY_TRY(ty_failure());
        plan->pass_start[pass + 1] = p->step_count;
        form_chains(p, plan->pass_start[pass]);
        avoid_copies(p, plan->pass_start[pass], p->step_count);
    }
    allow_gaps(p);
    TY_TRY(compile_chains(plan, p->step_count));
    for (const ty_tile_step *step = plan->steps; step < plan->steps + p->step_count; step++) {
        plan->nanoseconds += cost_of(plan, step);
        plan->widens_rows |= step->kind == TY_STEP_WIDEN && plan->steps[step->a].shape == TY_ROWS;
        plan->column_steps +=
            step->shape == TY_COLUMNS && !(step->rerun & TY_ROWS) &&
            (step->kind == TY_STEP_ARITHMETIC || step->kind == TY_STEP_PLACE || step->kind == TY_STEP_RUNS);
    }
    return assign_homes(plan, p->step_count);
}

static const ty_tile_plan *find_or_build(const ty_plan_key *key)
{
    static ty_table plans = TY_TABLE_INIT;
    const ty_tile_plan *found = ty_table_get(&plans, key, sizeof *key);
    ty_instruction *code =
        found ? NULL : ty_calloc((size_t)TY_MOST_REWRITTEN(key->program->count), sizeof *code);
    int count = code ? ty_rewrite_code(key, code) : 0;
    ty_tile_plan *plan = code ? ty_calloc(1, sizeof *plan + (size_t)count * sizeof *code) : NULL;
    fact *facts = plan ? ty_calloc((size_t)count + 1, sizeof *facts) : NULL;
    if (!facts) {
        free(code);
        free(plan);
        return found;
    }
    memcpy(plan->code, code, (size_t)count * sizeof *code);
    free(code);
    plan->key = *key;
    if (!build(&(planner){key, plan->code, count, facts, plan}))
        found = ty_table_put(&plans, key, sizeof *key, plan);
    free(facts);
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
    uint64_t operands, dtypes;
    memcpy(&operands, key->operand, sizeof operands);
    memcpy(&dtypes, key->dtype, sizeof dtypes);
    uint64_t tiles = key->shape + 4U * key->swept + 8U * key->scale + 32U * key->rows;
    uint64_t hash = ((uintptr_t)key->program + operands * 31 + dtypes * 1021 + tiles) * TY_RANDOM_STEP;
    const ty_tile_plan *plan = atomic_load_explicit(&recent[hash >> 55], memory_order_acquire);
    if (plan && !memcmp(&plan->key, key, sizeof *key))
        return plan;
    plan = find_or_build(key);
    atomic_store_explicit(&recent[hash >> 55], plan, memory_order_release);
    return plan;
}
