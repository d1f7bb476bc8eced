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

static void reach_from(search *s, const ty_step *step, bool is_start)
{
    int first = s->early->position + is_start;
    for (int i = 0; i < ty_operands_of(&step->task); i++) {
        const ty_buffer *buffer = step->buffer[i];
        if (!buffer || !buffer->ever_written)
            continue;
        s->effort += buffer->use_count;
        s->blocked |= s->effort > PATIENCE;
        for (int k = 0; k < buffer->use_count; k++) {
            ty_step *other = buffer->uses[k].step;
            bool conflicts = buffer->uses[k].writes || i >= step->task.input_count;
            if (conflicts && other->position >= first && other->position < step->position)
                reach(s, other);
        }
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
        for (int k = 0; buffer && k < buffer->use_count; k++) {
            int at = buffer->uses[k].step->position;
            if ((buffer->uses[k].writes || i >= step->task.input_count) && at > step->position &&
                at < position)
                return true;
        }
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
    if (!rises && is_awaited_before(early, late->position))
        hoist_marked(graph, early->position, late->position, s.mark);
    ty_remove_step(graph, rises ? late : early);
    ty_replace_step(graph, rises ? early : late, joined);
}
