/* Fitting a graph into less memory by computing values a second time. While the fullest moment is too full,
 * the value that idles through it and is cheapest to make again, for its size, is dropped, and made again
 * before its next use. Steps are repeated as they are, so they draw the same random numbers. */
#include "backend/matmul.h"
#include "graph/passes.h"
#include "graph/replay.h"

#include <stdlib.h>

#define LONGEST_CHAIN 32     /* of values that are no longer there, and must be made first */
#define MOST_WRITERS 4       /* of a value that is made in parts, as by cat */
#define LAUNCH_BYTES 2000000 /* what a GPU could move in the time that it takes to start a kernel */
#define NEVER 1e300
#define ALIKE 1.1 /* a ratio of prices */

/* What is known of a buffer. Copies of one value form a ring. */
typedef struct {
    int first, last; /* uses; last < 0 if it has none */
    int next_copy, mark;
} value;

typedef struct {
    ty_graph *graph;
    const ty_device *device;
    value *values;
    int value_count, value_capacity;
    int mark;
    int near; /* steps that count as the same neighbourhood */
    int tries, most_steps;
    ty_loop group;
} planner;

/* ---- Costs, as the bytes that could be moved in the same time ---- */

static double elements(const ty_operand *x)
{
    return (double)ty_product(x->size, x->rank);
}

static double multiplications(const ty_task *task)
{
    const ty_operand *a = &task->operand[0], *b = &task->operand[1];
    const ty_operand *out = &task->operand[task->input_count];
    switch (task->kernel) {
    case TY_KERNEL_MATMUL:
        return (double)(ty_matmul_rows(task) * b->size[2]) * (double)ty_matmul_length(task);
    case TY_KERNEL_GROUPED_MATMUL: return elements(a) * (double)b->size[2];
    case TY_KERNEL_ATTENTION: return 3 * elements(a) * (double)b->size[2]; /* slower than a matmul's */
    case TY_KERNEL_ATTENTION_GRAD: return 8 * elements(a) * (double)b->size[2];
    case TY_KERNEL_CONV: return elements(out) * elements(b) / (double)b->size[0];
    case TY_KERNEL_CONV_INPUT_GRAD: return elements(a) * elements(b) / (double)b->size[0];
    case TY_KERNEL_CONV_WEIGHT_GRAD: return elements(a) * elements(out) / (double)out->size[0];
    default: return 0;
    }
}

static double launch_cost(const ty_task *task)
{
    return ty_is_cpu(task->device) ? 0 : LAUNCH_BYTES;
}

static double cost_of(const ty_task *task)
{
    double arithmetic = multiplications(task) / (ty_is_cpu(task->device) ? 4 : 100);
    return TY_MAX(arithmetic, (double)ty_traffic(task)) + launch_cost(task);
}

/* ---- Lives ---- */

static int number_of(const planner *p, const ty_buffer *buffer)
{
    return ty_index_get(&p->graph->numbers, buffer->storage);
}

static value *value_of(const planner *p, const ty_buffer *buffer)
{
    return &p->values[number_of(p, buffer)];
}

static void add_values(planner *p)
{
    for (; p->value_count < p->graph->buffer_count; p->value_count++) {
        if (!ty_grow(&p->values, p->value_count, &p->value_capacity, sizeof(value)))
            return;
        p->values[p->value_count] = (value){.last = INT_MAX, .next_copy = p->value_count};
    }
}

static void update_values(planner *p)
{
    add_values(p);
    for (int i = 0; i < p->value_count; i++) {
        const ty_buffer *buffer = p->graph->buffers[i];
        value *v = &p->values[i];
        v->first = INT_MAX, v->last = -1;
        for (int k = 0; k < buffer->use_count; k++) {
            v->first = TY_MIN(v->first, buffer->uses[k].step->position);
            v->last = TY_MAX(v->last, buffer->uses[k].step->position);
        }
        v->last = buffer->kept && v->last >= 0 ? p->graph->count - 1 : v->last;
    }
}

static bool takes_room(const planner *p, int number)
{
    const ty_buffer *buffer = p->graph->buffers[number];
    return buffer->planned && !buffer->lent && buffer->storage->device == p->device &&
           p->values[number].last >= 0;
}

/* ---- What it takes to make a value again ---- */

static ty_buffer *buffer_at(const planner *p, const ty_task *task, int operand)
{
    const ty_operand *x = &task->operand[operand];
    return x->kind == TY_MEMORY ? ty_find_buffer(p->graph, x->storage) : NULL;
}

/* What must be repeated of a step that writes the buffer. It lasts until the next call. */
static const ty_task *work_for(planner *p, const ty_step *step, const ty_buffer *buffer)
{
    if (step->task.kernel != TY_KERNEL_EACH)
        return &step->task;
    ty_group_with(&step->task, ty_use_by(buffer, step)->operand, &p->group);
    return &p->group.task;
}

static bool can_repeat(planner *p, const ty_step *step, const ty_buffer *buffer, int position)
{
    if (step->task.kernel == TY_KERNEL_EXTERNAL || ty_use_by(buffer, step)->reads ||
        (step->task.kernel == TY_KERNEL_EACH && step->task.as.each.program->stages))
        return false;
    const ty_task *task = work_for(p, step, buffer);
    int writes = 0;
    for (int i = 0; i < ty_operands_of(task); i++) {
        const ty_buffer *other = task == &step->task ? step->buffer[i] : buffer_at(p, task, i);
        bool is_changed =
            other && i < task->input_count && ty_written_between(other, step->position - 1, position);
        /* A loop can leave out its other outputs. */
        bool has_effect =
            other && i >= task->input_count && task->kernel != TY_KERNEL_LOOP && !ty_only_writer(other);
        if (is_changed || has_effect)
            return false;
        writes += other == buffer;
    }
    for (int i = step->task.input_count; i < ty_operands_of(&step->task); i++)
        writes -= step->buffer[i] == buffer; /* by other groups too */
    return writes == 0;
}

static bool can_remake(planner *p, const ty_buffer *buffer, int position)
{
    bool can = ty_is_temporary(buffer) && buffer->writer_count > 0 && buffer->writer_count <= MOST_WRITERS &&
               ty_last_writer(buffer)->position < position;
    for (int i = 0; can && i < buffer->writer_count; i++)
        can = can_repeat(p, buffer->writers[i], buffer, position);
    /* Its readers must all have seen it whole. */
    for (int k = 0; can && buffer->writer_count > 1 && k < buffer->use_count; k++)
        can = !buffer->uses[k].reads || buffer->uses[k].step->position > ty_last_writer(buffer)->position;
    return can;
}

/* A copy of the value that is there at `position`, or was a moment before it and since the peak. */
static ty_buffer *copy_at_hand(const planner *p, ty_buffer *buffer, int peak, int position)
{
    if (!buffer->planned || buffer->writer_count == 0)
        return buffer;
    int own = number_of(p, buffer), number = own;
    do {
        ty_buffer *copy = p->graph->buffers[number];
        if (copy->writer_count && (number == own || ty_last_writer(copy)->position < position) &&
            p->values[number].last >= TY_MAX(peak, position - p->near))
            return copy;
        number = p->values[number].next_copy;
    } while (number != own);
    return NULL;
}

typedef struct {
    int peak, position; /* where memory is short, and where the value is wanted again */
    size_t small;       /* a value of up to these bytes is kept rather than made again */
    double cost;
    size_t kept_bytes; /* of values that must now live through the peak */
} estimate;

static bool is_kept_for(planner *p, const estimate *e, const ty_buffer *input, int depth)
{
    return input->storage->bytes <= e->small || depth == LONGEST_CHAIN || !can_remake(p, input, e->position);
}

/* There are several where one loop writes the pieces of a `cat`. */
static ty_outputs outputs_to(const ty_task *loop, const ty_buffer *buffer)
{
    ty_outputs found = 0;
    for (int i = 0; i < loop->output_count; i++)
        found |= (ty_outputs)(loop->operand[loop->input_count + i].storage == buffer->storage) << i;
    return found;
}

/* Which of a loop's outputs are to be made with the buffer, and which it can start from. */
typedef struct {
    ty_outputs wanted, known;
} outputs;

static outputs sort_outputs(const planner *p, const estimate *e, const ty_task *loop, const ty_buffer *buffer)
{
    outputs sorted = {outputs_to(loop, buffer)};
    for (int i = 0; i < loop->output_count; i++) {
        int operand = loop->input_count + i;
        ty_buffer *output = buffer_at(p, loop, operand);
        bool is_full = ty_only_writer(output) && ty_covers_storage(loop, operand) &&
                       ty_operand_bytes(loop, operand) ==
                           ty_loop_positions(loop) * (int64_t)ty_dtype_size(loop->operand[operand].dtype);
        sorted.known |=
            (ty_outputs)(output != buffer && is_full && copy_at_hand(p, output, e->peak, e->position)) << i;
    }
    return sorted;
}

static void add_cost(planner *p, estimate *e, const ty_buffer *buffer, int depth);

static void add_input_cost(planner *p, estimate *e, ty_buffer *input, int depth)
{
    if (!input || value_of(p, input)->mark == p->mark || copy_at_hand(p, input, e->peak, e->position))
        return;
    value_of(p, input)->mark = p->mark;
    if (!is_kept_for(p, e, input, depth))
        add_cost(p, e, input, depth + 1);
    else if (value_of(p, input)->last < e->peak)
        e->kept_bytes += input->storage->bytes;
}

static void add_cost(planner *p, estimate *e, const ty_buffer *buffer, int depth)
{
    for (int w = 0; w < buffer->writer_count; w++) {
        const ty_step *step = buffer->writers[w];
        const ty_task *task = work_for(p, step, buffer);
        if (task->kernel != TY_KERNEL_LOOP) {
            e->cost += cost_of(task);
            for (int i = 0; i < task->input_count; i++)
                add_input_cost(p, e, step->buffer[i], depth);
            continue;
        }
        outputs sorted = sort_outputs(p, e, task, buffer);
        uint32_t read = ty_operands_to_resume(task, sorted.wanted, sorted.known);
        ty_buffer *inputs[TY_MAX_LOOP_OPERANDS];
        int count = 0;
        e->cost += launch_cost(task);
        for (int i = 0; i < ty_operands_of(task); i++) {
            if ((read | sorted.wanted << task->input_count) >> i & 1)
                e->cost += (double)ty_operand_bytes(task, i);
            if (read >> i & 1)
                inputs[count++] = buffer_at(p, task, i);
        }
        while (count > 0)
            add_input_cost(p, e, inputs[--count], depth);
    }
}

/* ---- Making it again ---- */

static ty_buffer *new_copy(planner *p, const ty_buffer *original)
{
    ty_buffer *copy = ty_new_buffer(p->graph, original->storage->device, original->storage->bytes);
    add_values(p);
    if (ty_failure())
        return NULL;
    value_of(p, copy)->next_copy = value_of(p, original)->next_copy;
    value_of(p, original)->next_copy = number_of(p, copy);
    return copy;
}

/* Has later readers of the value read `copy`, unless they have one of their own that is made much later. */
static void prefer_copy(planner *p, ty_buffer *copy, int position)
{
    int own = number_of(p, copy);
    for (int number = p->values[own].next_copy; number != own; number = p->values[number].next_copy) {
        ty_buffer *other = p->graph->buffers[number];
        if (other->writer_count && !other->kept && ty_last_writer(other)->position < position + p->near)
            ty_redirect(other, copy, 0, TY_MAX(position, ty_last_writer(other)->position + 1));
    }
}

static ty_buffer *remake(planner *p, estimate *e, const ty_buffer *buffer, int depth);

/* The loop for the buffer, and for those of its other outputs that come at no further reads and are still to
 * be used. */
static const ty_task *trim_for(planner *p, const estimate *e, const ty_task *loop, const ty_buffer *buffer)
{
    outputs sorted = sort_outputs(p, e, loop, buffer);
    uint32_t read = ty_operands_to_resume(loop, sorted.wanted, sorted.known);
    for (int i = 0; i < loop->output_count; i++) {
        ty_buffer *output = buffer_at(p, loop, loop->input_count + i);
        ty_outputs whole = outputs_to(loop, output);
        if (ty_is_temporary(output) && ty_only_writer(output) && !(sorted.known & whole) &&
            ty_operands_to_resume(loop, sorted.wanted | whole, sorted.known) == read)
            sorted.wanted |= whole;
    }
    ty_loop *trimmed = ty_pool_calloc(1, sizeof *trimmed);
    return trimmed && ty_resume_loop(loop, sorted.wanted, sorted.known, trimmed) ? &trimmed->task : loop;
}

/* Inserts a step that writes to `copy` what `step` wrote to `buffer`. */
static void repeat_step(planner *p, estimate *e, const ty_step *step, const ty_buffer *buffer,
                        ty_buffer *copy, int depth)
{
    const ty_task *work = work_for(p, step, buffer);
    ty_task task = *(work->kernel == TY_KERNEL_LOOP ? trim_for(p, e, work, buffer) : work);
    ty_operand *operand =
        ty_pool_calloc((size_t)ty_operands_of(&task), sizeof(ty_operand) + sizeof(ty_buffer *));
    ty_buffer **others = (ty_buffer **)(operand + ty_operands_of(&task));
    for (int i = 0; i < ty_operands_of(&task) && !ty_failure(); i++) {
        operand[i] = task.operand[i];
        ty_buffer *old = buffer_at(p, &task, i), *now = old;
        if (old && i >= task.input_count) {
            int first = ty_find_output(&task, old->storage);
            now = old == buffer ? copy : first < i ? others[first] : (others[i] = new_copy(p, old));
        } else if (old && !(now = copy_at_hand(p, old, e->peak, e->position))) {
            now = is_kept_for(p, e, old, depth) ? old : remake(p, e, old, depth + 1);
        }
        operand[i].storage = now ? now->storage : NULL;
    }
    task.operand = operand;
    ty_insert_step(p->graph, ty_new_step(p->graph, &task, step, NULL), e->position++);
    for (int i = task.input_count; i < ty_operands_of(&task) && !ty_failure(); i++)
        if (others[i])
            prefer_copy(p, others[i], e->position);
}

static ty_buffer *remake(planner *p, estimate *e, const ty_buffer *buffer, int depth)
{
    ty_buffer *copy = new_copy(p, buffer);
    for (int w = 0; copy && w < buffer->writer_count && !ty_failure(); w++)
        repeat_step(p, e, buffer->writers[w], buffer, copy, depth);
    if (!ty_failure())
        prefer_copy(p, copy, e->position);
    return copy;
}

/* ---- Choosing ---- */

typedef struct {
    int number;
    double price;
} candidate;

/* The cost of dropping a value, for the memory that this frees at the peak. */
static double price_of(planner *p, int number, int peak, estimate *e)
{
    const ty_buffer *buffer = p->graph->buffers[number];
    if (p->values[number].first >= peak || p->values[number].last <= peak || !takes_room(p, number))
        return NEVER;
    size_t bytes = buffer->storage->bytes;
    *e = (estimate){peak, ty_next_use(buffer, peak - 1), bytes / 16};
    if (e->position == peak || e->position == INT_MAX || !can_remake(p, buffer, peak) ||
        !can_remake(p, buffer, e->position))
        return NEVER;
    p->mark++;
    add_cost(p, e, buffer, 0);
    /* One that is wanted again soon only puts the peak off. */
    double relief = ((double)bytes - (double)e->kept_bytes) * TY_MIN(e->position - peak, 2 * p->near);
    return relief > 0 ? e->cost / relief : NEVER;
}

static int cheapest_first(const void *a, const void *b)
{
    const candidate *x = a, *y = b;
    return x->price != y->price ? (x->price > y->price) - (x->price < y->price) : x->number - y->number;
}

/* Drops the cheapest of the values that idle through the peak, and others like it up to `excess` bytes. False
 * if there is none. */
static bool drop_some(planner *p, int peak, int64_t excess)
{
    int mark = ty_pool_mark(), count = 0;
    candidate *all = ty_pool_calloc((size_t)p->value_count, sizeof *all);
    estimate e;
    for (int i = 0; all && i < p->value_count; i++) {
        all[count] = (candidate){i, price_of(p, i, peak, &e)};
        count += all[count].price < NEVER;
    }
    if (count)
        qsort(all, (size_t)count, sizeof *all, cheapest_first);
    for (int i = 0; i < count && excess > 0 && all[i].price <= ALIKE * all[0].price && !ty_failure(); i++) {
        if (price_of(p, all[i].number, peak, &e) > ALIKE * all[0].price)
            continue;
        const ty_buffer *buffer = p->graph->buffers[all[i].number];
        excess -= (int64_t)(buffer->storage->bytes - e.kept_bytes);
        remake(p, &e, buffer, 0);
        update_values(p);
    }
    ty_pool_drain(mark);
    return count && !ty_failure();
}

/* Work on all parameters at once needs its inputs and its new outputs together, which parts of it do not. */
static bool split_step(planner *p, int peak, int64_t live)
{
    ty_step *step = p->graph->order[peak];
    int64_t born = 0;
    for (int i = step->task.input_count;
         step->task.kernel == TY_KERNEL_EACH && i < ty_operands_of(&step->task); i++)
        if (step->buffer[i]->planned && value_of(p, step->buffer[i])->first == peak)
            born += (int64_t)step->buffer[i]->storage->bytes;
    return born > live / 16 && ty_halve_groups(p->graph, step);
}

static double total_cost(const ty_graph *graph)
{
    double cost = 0;
    for (int at = 0; at < graph->count; at++)
        cost += cost_of(&graph->order[at]->task);
    return cost;
}

/* Returns the size of the plan. */
static size_t drop_until(planner *p, size_t room, ty_packing packing)
{
    ty_graph *graph = p->graph;
    size_t planned = ty_plan_memory(graph, p->device, packing);
    for (bool can_go_on = true; planned > room && can_go_on && !ty_failure();) {
        int64_t live = 0;
        int peak = ty_fullest_moment(graph, p->device, packing, &live);
        /* A plan has gaps, which change as values go. So the goal is neared in steps. */
        int64_t goal = live - TY_MIN((int64_t)(planned - room), live) / 2 - live / 128 - 1;
        for (; live > goal && can_go_on; peak = ty_fullest_moment(graph, p->device, packing, &live)) {
            update_values(p);
            can_go_on = !ty_failure() && p->tries-- > 0 && graph->count < p->most_steps &&
                        (split_step(p, peak, live) || drop_some(p, peak, live - goal));
            ty_remove_dead_work(graph);
        }
        planned = ty_plan_memory(graph, p->device, packing);
    }
    return planned;
}

void ty_recompute_to_fit(ty_replay *replay, ty_device *device, size_t room)
{
    ty_graph *graph = &replay->graph;
    planner p = {graph, device, .near = TY_MAX(graph->count / 32, 4), .tries = 2 * graph->count,
                 .most_steps = 4 * graph->count};
    double cost = total_cost(graph);
    size_t needed = ty_plan_memory(graph, device, TY_FORECAST);
    /* What has been overwritten cannot be made again, so that comes late. */
    drop_until(&p, room, TY_FORECAST);
    ty_overwrite_in_place(graph, false);
    p.value_count = 0; /* which were copies of which is forgotten */
    if (drop_until(&p, room, TY_TIGHT) < needed && total_cost(graph) > cost) {
        replay->bytes_without_recomputing = needed;
        replay->recomputed_share = total_cost(graph) / cost - 1;
    }
    free(p.values);
}
