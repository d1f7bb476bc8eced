/* Fitting a graph into less memory by computing values a second time. While the fullest moment is too full,
 * the value that idles through it and is cheapest to make again, for its size, is dropped, and made again
 * before its next use. Steps are repeated as they are, so they draw the same random numbers. */
#include "backend/matmul.h"
#include "graph/passes.h"
#include "graph/replay.h"

#include <limits.h>
#include <stdlib.h>

#define LONGEST_CHAIN 32     /* of values that are no longer there, and must be made first */
#define MOST_WRITERS 4       /* of a value that is made in parts, as by cat */
#define LAUNCH_BYTES 2000000 /* what a GPU could move in the time that it takes to start a kernel */
#define NEVER 1e300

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

static double cost_of(const ty_task *task)
{
    bool is_cpu = ty_is_cpu(task->device);
    double arithmetic = multiplications(task) / (is_cpu ? 4 : 100);
    return TY_MAX(arithmetic, (double)ty_traffic(task)) + (is_cpu ? 0 : LAUNCH_BYTES);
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

static void update_values(planner *p)
{
    for (; p->value_count < p->graph->buffer_count; p->value_count++) {
        if (!ty_grow(&p->values, p->value_count, &p->value_capacity, sizeof(value)))
            return;
        p->values[p->value_count] = (value){.next_copy = p->value_count};
    }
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

/* The position at which most bytes are live. */
static int find_peak(const planner *p, int64_t *bytes)
{
    int64_t *change = ty_calloc((size_t)p->graph->count + 1, sizeof *change), live = 0;
    int peak = 0;
    *bytes = 0;
    for (int i = 0; change && i < p->value_count; i++)
        if (takes_room(p, i)) {
            change[p->values[i].first] += (int64_t)p->graph->buffers[i]->storage->bytes;
            change[p->values[i].last + 1] -= (int64_t)p->graph->buffers[i]->storage->bytes;
        }
    for (int at = 0; change && at < p->graph->count; at++)
        if ((live += change[at]) > *bytes)
            *bytes = live, peak = at;
    free(change);
    return peak;
}

/* The first use at or after `position`. */
static int next_use(const ty_buffer *buffer, int position)
{
    int next = INT_MAX;
    for (int k = 0; k < buffer->use_count; k++)
        next =
            buffer->uses[k].step->position >= position ? TY_MIN(next, buffer->uses[k].step->position) : next;
    return next;
}

/* ---- What it takes to make a value again ---- */

static int last_write(const ty_buffer *buffer)
{
    return buffer->writers[buffer->writer_count - 1]->position;
}

static bool can_repeat(const ty_step *step, const ty_buffer *buffer, int position)
{
    const ty_task *task = &step->task;
    if (task->kernel == TY_KERNEL_EXTERNAL || task->kernel == TY_KERNEL_EACH ||
        ty_use_by(buffer, step)->reads)
        return false;
    for (int i = 0; i < ty_operands_of(task); i++) {
        const ty_buffer *other = step->buffer[i];
        bool is_changed =
            other && i < task->input_count && ty_written_between(other, step->position - 1, position);
        /* A loop can leave out its other outputs. */
        bool has_effect = other && i >= task->input_count && !ty_is_loop(step) && !ty_only_writer(other);
        if (is_changed || has_effect)
            return false;
    }
    return true;
}

static bool can_remake(const ty_buffer *buffer, int position)
{
    bool can = ty_is_temporary(buffer) && buffer->writer_count > 0 && buffer->writer_count <= MOST_WRITERS &&
               last_write(buffer) < position;
    for (int i = 0; can && i < buffer->writer_count; i++)
        can = can_repeat(buffer->writers[i], buffer, position);
    /* Its readers must all have seen it whole. */
    for (int k = 0; can && buffer->writer_count > 1 && k < buffer->use_count; k++)
        can = !buffer->uses[k].reads || buffer->uses[k].step->position > last_write(buffer);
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
        if (copy->writer_count && (number == own || last_write(copy) < position) &&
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

static bool is_kept_for(const estimate *e, const ty_buffer *input, int depth)
{
    return input->storage->bytes <= e->small || depth == LONGEST_CHAIN || !can_remake(input, e->position);
}

static void add_cost(planner *p, estimate *e, const ty_buffer *buffer, int depth)
{
    for (int w = 0; w < buffer->writer_count; w++) {
        const ty_step *step = buffer->writers[w];
        e->cost += cost_of(&step->task);
        for (int i = 0; i < step->task.input_count; i++) {
            ty_buffer *input = step->buffer[i];
            if (!input || value_of(p, input)->mark == p->mark || copy_at_hand(p, input, e->peak, e->position))
                continue;
            value_of(p, input)->mark = p->mark;
            if (!is_kept_for(e, input, depth))
                add_cost(p, e, input, depth + 1);
            else if (value_of(p, input)->last < e->peak)
                e->kept_bytes += input->storage->bytes;
        }
    }
}

/* ---- Making it again ---- */

static ty_buffer *new_copy(planner *p, const ty_buffer *original)
{
    ty_storage *storage =
        ty_storage_wrap(original->storage->device, NULL, original->storage->bytes, NULL, NULL);
    ty_buffer *copy = storage ? ty_buffer_of(p->graph, storage) : NULL;
    ty_storage_release(storage);
    update_values(p);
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
        if (other->writer_count && !other->kept && last_write(other) < position + p->near)
            ty_redirect(other, copy, 0, TY_MAX(position, last_write(other) + 1));
    }
}

static ty_buffer *remake(planner *p, estimate *e, const ty_buffer *buffer, int depth);

/* Inserts a step that writes to `copy` what `step` wrote to `buffer`. */
static void repeat_step(planner *p, estimate *e, const ty_step *step, const ty_buffer *buffer,
                        ty_buffer *copy, int depth)
{
    ty_task task = step->task;
    ty_loop *trimmed = ty_is_loop(step) ? ty_pool_calloc(1, sizeof *trimmed) : NULL;
    ty_outputs wanted = 0;
    for (int i = task.input_count; trimmed && i < ty_operands_of(&task); i++) {
        const ty_buffer *output = step->buffer[i];
        bool is_useful =
            ty_is_temporary(output) && ty_only_writer(output) && value_of(p, output)->last >= e->position;
        wanted |= (ty_outputs)(output == buffer || is_useful) << (i - task.input_count);
    }
    if (trimmed && ty_trim_loop(&task, wanted, trimmed))
        task = trimmed->task;
    ty_operand *operand =
        ty_pool_calloc((size_t)ty_operands_of(&task), sizeof(ty_operand) + sizeof(ty_buffer *));
    ty_buffer **others = (ty_buffer **)(operand + ty_operands_of(&task));
    for (int i = 0; i < ty_operands_of(&task) && !ty_failure(); i++) {
        operand[i] = task.operand[i];
        ty_buffer *old = operand[i].kind == TY_MEMORY ? ty_find_buffer(p->graph, operand[i].storage) : NULL,
                  *now = old;
        if (old && i >= task.input_count)
            now = old == buffer ? copy : (others[i] = new_copy(p, old));
        else if (old && !(now = copy_at_hand(p, old, e->peak, e->position)))
            now = is_kept_for(e, old, depth) ? old : remake(p, e, old, depth + 1);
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
    update_values(p);
    return copy;
}

/* Drops the best of the values that idle through the peak. False if there is none. */
static bool drop_one(planner *p, int peak)
{
    estimate best = {.cost = NEVER};
    const ty_buffer *chosen = NULL;
    for (int i = 0; i < p->value_count; i++) {
        const ty_buffer *buffer = p->graph->buffers[i];
        if (!takes_room(p, i) || p->values[i].first >= peak || p->values[i].last <= peak)
            continue;
        size_t bytes = buffer->storage->bytes;
        estimate e = {peak, next_use(buffer, peak), bytes / 16};
        if (e.position == peak || e.position == INT_MAX || !can_remake(buffer, peak) ||
            !can_remake(buffer, e.position))
            continue;
        p->mark++;
        add_cost(p, &e, buffer, 0);
        /* One that is wanted again soon only puts the peak off. */
        double relief = ((double)bytes - (double)e.kept_bytes) * TY_MIN(e.position - peak, 2 * p->near);
        if (relief > 0 && (e.cost /= relief) < best.cost)
            best = e, chosen = buffer;
    }
    int mark = ty_pool_mark();
    if (chosen)
        remake(p, &best, chosen, 0);
    ty_pool_drain(mark);
    return chosen && !ty_failure();
}

static double total_cost(const ty_graph *graph)
{
    double cost = 0;
    for (int at = 0; at < graph->count; at++)
        cost += cost_of(&graph->order[at]->task);
    return cost;
}

void ty_recompute_to_fit(ty_replay *replay, ty_device *device, size_t room)
{
    ty_graph *graph = &replay->graph;
    planner p = {graph, device, .near = TY_MAX(graph->count / 32, 4)};
    int steps = graph->count, drops = 0;
    double cost = total_cost(graph);
    size_t needed = ty_plan_memory(graph, device, replay->capturer != NULL), planned = needed;
    for (bool can_go_on = true; planned > room && can_go_on && !ty_failure();) {
        int64_t live = 0;
        update_values(&p);
        int peak = ty_failure() ? 0 : find_peak(&p, &live);
        /* A plan has gaps, so it takes more than what is live. */
        int64_t goal = (int64_t)((double)live * (double)room / (double)planned * 0.99);
        for (; live > goal && can_go_on; peak = ty_failure() ? 0 : find_peak(&p, &live)) {
            can_go_on = drops++ < 2 * steps && graph->count < 4 * steps && drop_one(&p, peak);
            ty_remove_dead_work(graph);
            update_values(&p);
        }
        planned = ty_plan_memory(graph, device, replay->capturer != NULL);
    }
    free(p.values);
    if (planned < needed) {
        replay->bytes_without_recomputing = needed;
        replay->recomputed_share = total_cost(graph) / cost - 1;
    }
}
