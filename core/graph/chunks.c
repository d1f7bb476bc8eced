/* Taking a wide product, such as a language model's logits, in chunks.
 *
 * The product's family is all that reads or writes it, or other matrices of its size. Its *sinks* are those
 * members whose results are small: a loss for each row, an input's gradient, a weight's. If they can all work
 * on the same few rows, one sweep over the rows does what the family did, at no extra cost. A sink that needs
 * the whole of another's result gets a later sweep, which makes its chunks of the product again. So does the
 * gradient of a large half-precision weight, whose running sum in float32 would undo the saving: its sweep
 * goes over the columns.
 *
 * Steps are put in order by *level*. A sweep has an odd one, and the other steps an even one. */
#include "graph/chunks.h"

#include "backend/matmul.h"
#include "graph/passes.h"
#include "graph/sweeps.h"

#include <stdlib.h>

#define MOST_CHUNKS 64
#define LONGEST_REACH 4096 /* steps from a family's first to its last */
#define WORTH_REPEATING 6  /* chunks */
#define SPARE_CHUNKS 3
#define SPARE_SHARE 6 /* at most one row in so many */
#define ALIGNED_ROWS 8
enum { ROW_LEVEL = 1, COLUMN_LEVEL = 3, LEVEL_CYCLE = 4 };

/* ---- Sizes ---- */

static int64_t chunk_bytes(const ty_device *device)
{
    const char *kib = getenv("TYCHO_CHUNK_KIB");
    int64_t given = kib ? strtoll(kib, NULL, 10) : 0;
    return given > 0 ? TY_MIN(given, INT64_C(1) << 40) << 10 : ty_is_cpu(device) ? 16 << 20 : 128 << 20;
}

bool ty_is_worth_chunks(const ty_device *device, double bytes)
{
    return bytes >= 2 * (double)chunk_bytes(device);
}

static int64_t multiple_for(int64_t length)
{
    return length >= 1024 ? 256 : length >= 256 ? 64 : length >= 8 ? 8 : 1;
}

int64_t ty_chunk_length(const ty_device *device, int64_t count, int64_t bytes_each, bool adds)
{
    /* Each chunk reads the other factor again, and a running sum, which its arithmetic must hide. */
    int64_t bytes = chunk_bytes(device), fitting = bytes / TY_MAX(bytes_each, 1);
    int64_t shortest = adds ? TY_MIN(TY_MAX(4 * fitting, bytes >> 16), bytes >> 15) : bytes >> 18;
    int64_t chunks = ty_ceil_div(count, TY_MAX(TY_MAX(fitting, shortest), 1));
    int64_t length = ty_ceil_div(count, TY_MAX(TY_MIN(chunks, MOST_CHUNKS), 1));
    return TY_MAX(ty_ceil_div(length, multiple_for(length)), 1) * multiple_for(length);
}

int64_t ty_spare_rows(const ty_device *device, int64_t count, int64_t bytes_each)
{
    int64_t rows = TY_MIN(SPARE_CHUNKS * chunk_bytes(device) / TY_MAX(bytes_each, 1), count / SPARE_SHARE);
    return rows - rows % multiple_for(rows);
}

/* ---- Levels ---- */

typedef struct {
    ty_family family;
    ty_graph *graph;
    int first, end;  /* the positions that the members span */
    ty_step **steps; /* as they stood there */
    int *levels;
    bool *feeds;     /* a member reads what the step writes, or what follows from that */
    bool by_columns; /* the sinks that can go over the columns do */
    int top;         /* level */
} plan;

static const ty_operand *output_of(const ty_member *member)
{
    return &member->work.operand[member->work.task.input_count];
}

static double product_bytes(const plan *p)
{
    return (double)output_of(p->family.members)->storage->bytes;
}

static void mark_feeders(plan *p)
{
    for (int at = p->end - 1; at >= p->first; at--) {
        const ty_step *step = p->steps[at - p->first];
        if (!step || !(p->feeds[at - p->first] || ty_member_for(&p->family, step)))
            continue;
        for (int i = 0; i < step->task.input_count; i++) {
            const ty_step *writer = step->buffer[i] ? ty_writer_before(step->buffer[i], at) : NULL;
            if (writer && writer->position >= p->first)
                p->feeds[writer->position - p->first] = true;
        }
    }
}

/* Whether a member may use an operand in the sweep in which an earlier member does. */
static bool can_share_sweep(const plan *p, const ty_member *early, const ty_member *late, int operand)
{
    if (ty_layout_of(&p->family, &late->work.operand[operand])->pitch)
        return true;
    bool can = early->level % LEVEL_CYCLE == ROW_LEVEL && ty_stays_in_units(&p->family, late, operand);
    for (int i = 0; can && i < ty_operands_of(&early->work.task); i++)
        can =
            early->step->buffer[i] != late->step->buffer[operand] || ty_stays_in_units(&p->family, early, i);
    return can;
}

static int lowest_level(const plan *p, const ty_step *step)
{
    const ty_member *member = ty_member_for(&p->family, step);
    int level = 0;
    for (int i = 0; i < ty_operands_of(&step->task); i++)
        for (int k = 0; step->buffer[i] && k < step->buffer[i]->use_count; k++) {
            const ty_use *use = &step->buffer[i]->uses[k];
            int at = use->step->position;
            if (at < p->first || at >= step->position || (!use->writes && i < step->task.input_count))
                continue;
            const ty_member *other = ty_member_for(&p->family, use->step);
            bool is_level = member && other ? can_share_sweep(p, other, member, i) : !member && !other;
            level = TY_MAX(level, p->levels[at - p->first] + !is_level);
        }
    return level;
}

/* Also notes whether what it writes can be made a few columns at a time. Members are asked in order. */
static bool splits_by_columns(const plan *p, const ty_member *member)
{
    const ty_task *task = &member->work.task;
    bool splits = member->cut[TY_COLUMNS].is_possible;
    for (int i = 0; i < ty_operands_of(task); i++) {
        ty_layout *layout = ty_layout_of(&p->family, &task->operand[i]);
        if (i < task->input_count)
            splits &= !layout->mixes_columns;
        else if (layout->pitch)
            layout->mixes_columns |= !splits;
    }
    return splits;
}

/* The loop that is alone in reading a half-precision result, and makes float32 of it; or NULL. */
static ty_step *widener_of(const ty_member *sink)
{
    const ty_buffer *buffer = sink->step->buffer[sink->work.task.input_count];
    ty_step *reader = buffer->use_count == 2 ? buffer->uses[buffer->uses[0].step == sink->step].step : NULL;
    const ty_task *task = ty_is_loop(reader) ? &reader->task : NULL;
    bool widens = task && ty_is_temporary(buffer) && ty_is_half(output_of(sink)->dtype) &&
                  task->input_count == 1 && task->output_count == 1 && task->operand[1].dtype == TY_FLOAT32;
    return widens ? reader : NULL;
}

static bool only_converts(const ty_step *step)
{
    const ty_task *task = &step->task;
    return ty_program_of(task)->count == 2 && task->as.loop.rank == 1 && ty_covers_storage(task, 0) &&
           ty_covers_storage(task, 1) && ty_only_writer(step->buffer[1]) == step;
}

/* The memory that a sum over chunks of rows takes, beyond what the graph needed anyway. */
static double running_sum_bytes(const ty_member *member)
{
    bool is_extra = member->cut[TY_ROWS].sums && ty_is_half(output_of(member)->dtype) && !widener_of(member);
    return is_extra ? 2 * (double)output_of(member)->storage->bytes : 0;
}

static bool is_worth_repeating(const plan *p)
{
    return product_bytes(p) >= WORTH_REPEATING * (double)chunk_bytes(p->family.members->work.task.device);
}

/* False if neither axis would save much. */
static bool choose_axis(plan *p)
{
    double avoidable = 0, unavoidable = 0;
    for (int at = 0; at < p->end - p->first; at++) {
        const ty_member *member = p->steps[at] ? ty_member_for(&p->family, p->steps[at]) : NULL;
        if (member)
            *(splits_by_columns(p, member) ? &avoidable : &unavoidable) += running_sum_bytes(member);
    }
    p->by_columns = avoidable > product_bytes(p) / 4 && is_worth_repeating(p);
    return unavoidable + (p->by_columns ? 0 : avoidable) <= product_bytes(p) / 2;
}

static bool has_steady_inputs(const plan *p, const ty_member *member)
{
    for (int i = 0; i < member->work.task.input_count; i++)
        if (member->step->buffer[i] && !ty_layout_of(&p->family, &member->work.operand[i])->pitch &&
            ty_written_between(member->step->buffer[i], member->step->position, p->end))
            return false;
    return true;
}

static bool assign_levels(plan *p)
{
    int external_level = 0; /* collectives keep their order */
    for (int at = 0; at < p->end - p->first; at++) {
        ty_step *step = p->steps[at];
        if (!step)
            continue;
        if (p->feeds[at] && !ty_member_for(&p->family, step))
            ty_adopt_step(&p->family, step);
        ty_member *member = ty_member_for(&p->family, step);
        int level = lowest_level(p, step);
        if (member && !has_steady_inputs(p, member))
            return false;
        int wanted = member && splits_by_columns(p, member) && p->by_columns ? COLUMN_LEVEL : ROW_LEVEL;
        while (member ? member->is_sink && level % LEVEL_CYCLE != wanted : level % 2)
            level++;
        if (step->task.kernel == TY_KERNEL_EXTERNAL)
            level = external_level = TY_MAX(level, external_level);
        if (member)
            member->level = level;
        p->levels[at] = level;
        p->top = TY_MAX(p->top, level);
    }
    return true;
}

/* ---- Rewriting ---- */

/* Whether the needed sinks can run last, on all rows at once, after the others have run on some at a time. */
static bool can_work_in_bands(const ty_sweeper *sweeper)
{
    const ty_family *family = sweeper->family;
    bool has_met_sink = false;
    for (int at = 0; at < family->count; at++) {
        const ty_member *member = sweeper->order[at];
        if (member->is_needed && has_met_sink && !member->is_sink)
            return false;
        has_met_sink |= member->is_needed && member->is_sink;
    }
    return !ty_layout_of(family, output_of(family->members))->is_read_by_sink;
}

/* A needed weight gradient with a row for each column of the product, which could be made transposed. */
static const ty_operand *find_room(const ty_family *family)
{
    const ty_operand *product = output_of(family->members);
    for (const ty_member *member = family->members; member < family->members + family->count; member++)
        if (member->is_needed && member->work.task.kernel == TY_KERNEL_MATMUL && member->cut[TY_ROWS].sums &&
            output_of(member)->dtype == product->dtype && member->cut[TY_COLUMNS].dim[TY_MATMUL_OUT] == 1 &&
            output_of(member)->size[1] == product->size[2])
            return ty_matmul_has(&family->members->work.task, TY_MATMUL_BIAS) ? NULL : output_of(member);
    return NULL;
}

static void choose_kept_rows(ty_sweeper *sweeper)
{
    const ty_member *first = sweeper->family->members;
    if (first->work.task.kernel != TY_KERNEL_MATMUL || first->step->buffer[TY_MATMUL_OUT]->writer_count > 1 ||
        !ty_mark_needed(sweeper, ROW_LEVEL) || !first->is_needed || !ty_mark_needed(sweeper, COLUMN_LEVEL) ||
        !can_work_in_bands(sweeper))
        return;
    const ty_operand *product = output_of(first), *room = find_room(sweeper->family);
    int64_t left = product->size[1], columns = product->size[2], granule = sweeper->family->granule;
    int64_t step = granule % ALIGNED_ROWS ? ALIGNED_ROWS * granule : granule;
    int64_t rows = room ? TY_MIN(room->size[2], left) / step * step : 0;
    left -= rows;
    if (rows) /* at the end, so that the gradient never overtakes what is read */
        sweeper->kept[sweeper->kept_count++] = (ty_piece){
            {room->storage, columns * (room->size[2] - rows), room->dtype, 2, {rows, columns}, {1, rows}},
            left};
    rows = ty_spare_rows(first->work.task.device, product->size[1],
                         columns * (int64_t)ty_dtype_size(product->dtype));
    rows = TY_MIN(rows, left) / granule * granule;
    if (rows)
        sweeper->kept[sweeper->kept_count++] =
            (ty_piece){{NULL, 0, product->dtype, 2, {rows, columns}, {columns, 1}}, left - rows};
}

static ty_axis axis_of(int level)
{
    return level % LEVEL_CYCLE == COLUMN_LEVEL ? TY_COLUMNS : TY_ROWS;
}

static void rewrite(plan *p, ty_sweeper *sweeper)
{
    for (int i = 0; i < p->family.count; i++) {
        ty_member *member = &p->family.members[i];
        ty_step *widener =
            member->is_sink && member->cut[axis_of(member->level)].sums ? widener_of(member) : NULL;
        member->widener =
            widener && only_converts(widener) && !ty_member_for(&p->family, widener) ? widener : NULL;
    }
    choose_kept_rows(sweeper);
    for (int i = 0; i < p->family.count; i++)
        if (p->family.members[i].widener)
            ty_remove_step(p->graph, p->family.members[i].widener);
    for (int at = 0; at < p->end - p->first; at++) {
        ty_step *step = p->graph->order[p->first + at];
        p->steps[at] = step && !ty_member_for(&p->family, step) ? step : NULL;
        if (step)
            ty_remove_step(p->graph, step);
    }
    for (int level = 0; level <= p->top; level++) {
        if (level % 2 && ty_mark_needed(sweeper, level))
            ty_sweep(sweeper, axis_of(level), level < LEVEL_CYCLE ? sweeper->kept_count : 0);
        for (int at = 0; at < p->end - p->first; at++)
            if (p->steps[at] && p->levels[at] == level)
                ty_insert_step(p->graph, p->steps[at], sweeper->position++);
    }
}

static bool find_reach(plan *p)
{
    p->first = p->graph->count;
    for (int i = 0; i < p->family.count; i++) {
        p->first = TY_MIN(p->first, p->family.members[i].step->position);
        p->end = TY_MAX(p->end, p->family.members[i].step->position + 1);
    }
    size_t count = (size_t)(p->end - p->first);
    if (count > LONGEST_REACH)
        return false;
    p->steps = ty_pool_calloc(count, sizeof(ty_step *));
    p->levels = ty_pool_calloc(count, sizeof(int));
    p->feeds = ty_pool_calloc(count, sizeof(bool));
    for (size_t at = 0; at < count && !ty_failure(); at++)
        p->steps[at] = p->graph->order[p->first + at];
    return !ty_failure();
}

/* A layer's hidden values may be several times as wide as its input, but no loss reads those. */
static bool is_wide(const plan *p)
{
    const ty_operand *a = p->family.members->work.operand, *out = output_of(p->family.members);
    bool reduces_rows = false;
    for (int i = 0; i < p->family.count; i++)
        reduces_rows |=
            ty_is_loop(p->family.members[i].step) && !p->family.members[i].cut[TY_COLUMNS].is_possible;
    return out->size[out->rank - 1] >= (reduces_rows ? 4 : 16) * a->size[a->rank - 1];
}

static void take_in_chunks(plan *p)
{
    if (!is_wide(p) || !find_reach(p) || !choose_axis(p))
        return;
    mark_feeders(p);
    ty_member **order =
        assign_levels(p) ? ty_pool_calloc((size_t)p->family.count, sizeof(ty_member *)) : NULL;
    ty_sweeper sweeper = {&p->family, order, p->first};
    if (!order)
        return;
    for (int at = 0; at < p->end - p->first; at++)
        if (p->steps[at] && ty_member_for(&p->family, p->steps[at]))
            *order++ = ty_member_for(&p->family, p->steps[at]);
    int sweeps = 0;
    for (int level = 1; level <= p->top; level += 2)
        sweeps += ty_mark_needed(&sweeper, level) && p->family.members->is_needed;
    sweeper.repeats = sweeps > 1;
    if (sweeps == 1 || (sweeps == 2 && is_worth_repeating(p)))
        rewrite(p, &sweeper);
}

void ty_take_in_chunks(ty_graph *graph)
{
    for (int i = 0, count = graph->buffer_count; i < count && !ty_failure(); i++) {
        const ty_buffer *buffer = graph->buffers[i];
        ty_step *writer = ty_is_temporary(buffer) && buffer->writer_count ? buffer->writers[0] : NULL;
        if (!writer || !ty_is_product(&writer->task) ||
            !ty_is_worth_chunks(writer->task.device, (double)buffer->storage->bytes) ||
            !ty_covers_storage(&writer->task, writer->task.input_count))
            continue;
        int mark = ty_pool_mark();
        plan p = {.graph = graph};
        if (ty_find_family(&p.family, graph, writer))
            take_in_chunks(&p);
        ty_free_family(&p.family);
        ty_pool_drain(mark);
    }
    ty_compact_graph(graph);
}
