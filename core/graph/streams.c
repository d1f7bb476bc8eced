/* Spreading steps over streams, so that a capture runs independent work side by side. */
#include "graph/loops.h"
#include "graph/replay.h"

#include <stdlib.h>
#include <string.h>

#define MOST_STEPS 8192 /* finding what waits for reused memory takes quadratic time */
/* What could be moved while one kernel of a chain hands over to the next. */
#define LINK_BYTES (INT64_C(4) << 20)

typedef struct {
    int64_t height;       /* a rough cost of the longest chain that starts here */
    int64_t depth;        /* the same for the longest that ends here */
    int heir;             /* the next step on that chain, or -1 */
    int seen[TY_STREAMS]; /* the last step of each stream that has finished when this one has */
} standing;

static int64_t cost_of(const ty_step *step)
{
    return LINK_BYTES + ty_traffic(&step->task);
}

/* Calls `found` for the earlier steps that `step` conflicts with through a buffer. */
static void each_predecessor(const ty_step *step, void (*found)(const ty_step *, const ty_step *, void *),
                             void *context)
{
    for (int i = 0; i < ty_operands_of(&step->task); i++) {
        const ty_buffer *buffer = step->buffer[i];
        for (int k = 0; buffer && k < buffer->use_count; k++)
            if (buffer->uses[k].step->position < step->position &&
                (buffer->uses[k].writes || i >= step->task.input_count))
                found(buffer->uses[k].step, step, context);
    }
}

static void raise_height(const ty_step *before, const ty_step *step, void *context)
{
    standing *all = context, *earlier = &all[before->position];
    if (earlier->heir < 0 || all[step->position].height > all[earlier->heir].height)
        earlier->heir = step->position;
}

static void await(const ty_step *before, const ty_step *step, void *context)
{
    int *awaited = context;
    (void)step;
    awaited[before->stream] = TY_MAX(awaited[before->stream], before->position);
}

/* A buffer's place in the arena, and each stream's last step so far that uses it. */
typedef struct {
    int64_t start, end;
    int last_use[TY_STREAMS];
} tenant;

typedef struct {
    tenant *at;
    int count;
    ty_index numbers; /* by buffer */
} tenancy;

/* A write must also wait for those who used the same bytes as another buffer. */
static void await_earlier_tenants(const tenancy *tenants, const ty_step *step, int *awaited)
{
    for (int i = step->task.input_count; i < ty_operands_of(&step->task); i++) {
        const ty_buffer *buffer = step->buffer[i];
        if (!buffer || buffer->offset < 0)
            continue;
        int64_t start = buffer->offset, end = start + (int64_t)buffer->storage->bytes;
        for (const tenant *other = tenants->at; other < tenants->at + tenants->count; other++)
            if (start < other->end && other->start < end)
                for (int stream = 0; stream < TY_STREAMS; stream++)
                    awaited[stream] = TY_MAX(awaited[stream], other->last_use[stream]);
    }
}

static void note_tenants(tenancy *tenants, const ty_step *step)
{
    for (int i = 0; i < ty_operands_of(&step->task); i++) {
        const ty_buffer *buffer = step->buffer[i];
        if (!buffer || buffer->offset < 0)
            continue;
        int number = ty_index_get(&tenants->numbers, buffer);
        tenant *own = &tenants->at[number < 0 ? tenants->count : number];
        if (number < 0) {
            if (!ty_index_put(&tenants->numbers, buffer, tenants->count))
                return;
            tenants->count++;
            *own = (tenant){buffer->offset, buffer->offset + (int64_t)buffer->storage->bytes};
            memset(own->last_use, -1, sizeof own->last_use);
        }
        own->last_use[step->stream] = step->position;
    }
}

/* A stream whose last step this one follows anyway costs nothing, unless that step's own chain needs it. */
static int choose_stream(const standing *all, const int *tail, const int *awaited, int position)
{
    int best = 0;
    int64_t best_rank = INT64_MIN;
    for (int stream = 0; stream < TY_STREAMS; stream++) {
        int last = tail[stream];
        bool is_free = last < 0 || last <= all[position].seen[stream];
        int heir = last < 0 ? -1 : all[last].heir;
        bool is_claimed = heir > position && all[heir].height > all[position].height && !is_free;
        bool is_wanted = heir > position && is_free && last == awaited[stream];
        int64_t kind = heir == position ? 5 : is_wanted ? 2 : is_free ? 3 + (last >= 0) : !is_claimed;
        int64_t rank = (kind << 56) + (kind >= 4 ? all[last].depth : -last);
        if (rank > best_rank) {
            best = stream;
            best_rank = rank;
        }
    }
    return best;
}

static void place_in_stream(ty_replay *replay, standing *all, tenancy *tenants, int *tail, int position)
{
    ty_step *step = replay->graph.order[position];
    int *awaited = replay->awaited[position], *seen = all[position].seen;
    each_predecessor(step, await, awaited);
    await_earlier_tenants(tenants, step, awaited);
    for (int stream = 0; stream < TY_STREAMS; stream++)
        all[position].depth =
            TY_MAX(all[position].depth, awaited[stream] < 0 ? 0 : all[awaited[stream]].depth);
    all[position].depth += cost_of(step);
    for (int stream = 0; stream < TY_STREAMS; stream++)
        for (int other = 0; awaited[stream] >= 0 && other < TY_STREAMS; other++)
            seen[other] = TY_MAX(seen[other], all[awaited[stream]].seen[other]);
    /* Calls of one library handle must not overlap. */
    bool is_serial = step->task.kernel == TY_KERNEL_EXTERNAL || step->task.kernel == TY_KERNEL_LINALG;
    step->stream = is_serial ? 0 : choose_stream(all, tail, awaited, position);
    note_tenants(tenants, step);

    /* Waits that others imply are dropped. */
    int last = tail[step->stream];
    awaited[step->stream] = last;
    for (int stream = 0; stream < TY_STREAMS; stream++) {
        seen[stream] = TY_MAX(seen[stream], last < 0 ? -1 : all[last].seen[stream]);
        for (int other = 0; other < TY_STREAMS && stream != step->stream; other++)
            if (other != stream && awaited[other] >= 0 && all[awaited[other]].seen[stream] >= awaited[stream])
                awaited[stream] = -1;
    }
    awaited[step->stream] = -1;
    seen[step->stream] = tail[step->stream] = position;
}

ty_status ty_assign_streams(ty_replay *replay)
{
    const ty_graph *graph = &replay->graph;
    replay->awaited = ty_calloc((size_t)graph->count, sizeof *replay->awaited);
    standing *all = replay->awaited ? ty_calloc((size_t)graph->count, sizeof *all) : NULL;
    tenancy tenants = {all ? ty_calloc((size_t)graph->buffer_count, sizeof(tenant)) : NULL};
    if (!tenants.at) {
        free(all);
        return ty_failure();
    }
    int tail[TY_STREAMS];
    for (int stream = 0; stream < TY_STREAMS; stream++)
        for (int at = 0; at < graph->count; at++)
            tail[stream] = replay->awaited[at][stream] = all[at].seen[stream] = all[at].heir = -1;
    if (graph->count <= MOST_STEPS && !getenv("TYCHO_ONE_STREAM")) {
        for (int at = graph->count - 1; at >= 0; at--) {
            all[at].height = cost_of(graph->order[at]);
            all[at].height += all[at].heir < 0 ? 0 : all[all[at].heir].height;
            each_predecessor(graph->order[at], raise_height, all);
        }
        for (int at = 0; at < graph->count; at++)
            place_in_stream(replay, all, &tenants, tail, at);
    }
    free(all), free(tenants.at);
    ty_index_free(&tenants.numbers);
    return ty_failure();
}
