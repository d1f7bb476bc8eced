/* Bringing two steps together without breaking a dependence. */
#include "graph/graph.h"

#include <stdlib.h>

/* The uses that one search looks at, which keeps long graphs from taking quadratic time. */
#define PATIENCE 20000

typedef struct {
    ty_graph *graph;
    const ty_step *early;
    ty_step **found; /* steps after `early` that the search's start waits for; the start comes first */
    int count, capacity;
    int mark, effort;
    bool blocked; /* one of them, other than the start, waits for `early`; or the search gave up */
} search;

static void reach(search *s, ty_step *step)
{
    if (step == s->early) {
        s->blocked = true;
    } else if (step->mark != s->mark && ty_grow(&s->found, s->count, &s->capacity, sizeof(ty_step *))) {
        step->mark = s->mark;
        s->found[s->count++] = step;
    }
}

/* Calls `reach` for the steps from `first` on, and in front of `step`, that only read the buffer. */
static void reach_readers(search *s, const ty_buffer *buffer, int first, const ty_step *step)
{
    bool by_position = step->position - first < buffer->use_count;
    int count = buffer->use_count == buffer->writer_count ? 0
                : by_position                             ? step->position - first
                                                          : buffer->use_count;
    s->effort += count;
    for (int k = 0; k < count && s->effort <= PATIENCE; k++) {
        const ty_use *use = by_position ? ty_use_by(buffer, s->graph->order[first + k]) : &buffer->uses[k];
        if (use && !use->writes && use->step->position >= first && use->step->position < step->position)
            reach(s, use->step);
    }
}

static void reach_from(search *s, const ty_step *step, bool is_start)
{
    int first = s->early->position + is_start;
    for (int i = 0; i < ty_operands_of(&step->task); i++) {
        const ty_buffer *buffer = step->buffer[i];
        /* Those before the last writer are reached through it. */
        ty_step *writer = buffer ? ty_writer_before(buffer, step->position) : NULL;
        if (writer && writer->position >= first)
            reach(s, writer);
        if (buffer && i >= step->task.input_count)
            reach_readers(s, buffer, writer ? TY_MAX(first, writer->position) : first, step);
        s->blocked |= ++s->effort > PATIENCE;
    }
    /* Collectives keep their order. */
    for (int at = first; step->task.kernel == TY_KERNEL_EXTERNAL && at < step->position; at++)
        if (s->graph->order[at] && s->graph->order[at]->task.kernel == TY_KERNEL_EXTERNAL)
            reach(s, s->graph->order[at]);
}

static search find_ancestors(ty_graph *graph, const ty_step *early, ty_step *late)
{
    search s = {graph, early, .mark = ty_new_mark(graph)};
    reach(&s, late);
    for (int i = 0; i < s.count && !s.blocked; i++)
        reach_from(&s, s.found[i], i == 0);
    free(s.found);
    s.found = NULL;
    return s;
}

bool ty_can_join(ty_graph *graph, const ty_step *early, ty_step *late)
{
    return !find_ancestors(graph, early, late).blocked && !ty_failure();
}

static bool is_awaited_before(const ty_step *step, int position)
{
    for (int i = 0; i < ty_operands_of(&step->task); i++) {
        const ty_buffer *buffer = step->buffer[i];
        if (buffer && ty_written_between(buffer, step->position, position))
            return true;
        if (buffer && i >= step->task.input_count && ty_next_use(buffer, step->position) < position)
            return true;
    }
    return false;
}

/* Moves the marked steps of a range in front of the others. */
static void hoist_marked(ty_graph *graph, int first, int last, int mark)
{
    ty_step **others = ty_calloc((size_t)last - (size_t)first + 1, sizeof(ty_step *));
    if (!others)
        return;
    int count = 0, next = first;
    for (int at = first; at <= last; at++) {
        ty_step *step = graph->order[at];
        if (step && step->mark == mark)
            graph->order[next++] = step;
        else
            others[count++] = step;
    }
    for (int i = 0; i < count; i++)
        graph->order[next++] = others[i];
    for (int at = first; at <= last; at++)
        if (graph->order[at])
            graph->order[at]->position = at;
    free(others);
}

void ty_join(ty_graph *graph, ty_step *early, ty_step *late, ty_step *joined)
{
    if (!joined)
        return;
    search s = find_ancestors(graph, early, late);
    bool rises = s.count == 1;
    bool hoists = !rises && is_awaited_before(early, late->position);
    int first = early->position;
    ty_remove_step(graph, rises ? late : early);
    if (hoists)
        hoist_marked(graph, first, late->position, s.mark);
    ty_replace_step(graph, rises ? early : late, joined);
}
