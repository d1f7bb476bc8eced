#include "graph/replay.h"

#include "backend/matmul.h"
#include "base/prefetch.h"

#include <stdlib.h>

#define FEWEST_CAPTURED 3 /* fewer steps start sooner one by one than through staged copies */
#define WORTH_FITTING ((size_t)1 << 20)
#define LARGE_STEP (INT64_C(1) << 30)
#define LIKELY_SCRATCH ((size_t)2 << 30)

ty_device *ty_capturer_of(const ty_graph *graph)
{
    ty_device *device = graph->count >= FEWEST_CAPTURED ? graph->order[0]->task.device : NULL;
    for (int at = 0; device && at < graph->count; at++)
        if (graph->order[at]->task.device != device)
            return NULL;
    return device && device->driver->begin_capture ? device : NULL;
}

static int end_of_run(const ty_graph *graph)
{
    return graph->count - graph->closing;
}

enum { SLOW_TO_COMPILE, QUICK_TO_COMPILE, TIMED, ROUNDS };

/* What a library's algorithms are timed for goes last, so that the other steps' kernels compile meanwhile. */
static int round_of(const ty_task *task)
{
    if ((task->kernel == TY_KERNEL_MATMUL && ty_is_plain_matmul(task)) ||
        (task->kernel >= TY_KERNEL_CONV && task->kernel <= TY_KERNEL_CONV_WEIGHT_GRAD))
        return TIMED;
    return task->kernel == TY_KERNEL_LOOP || task->kernel == TY_KERNEL_EACH ? QUICK_TO_COMPILE
                                                                            : SLOW_TO_COMPILE;
}

/* Buffers without memory stand at address 0, which has every alignment. */
static ty_status warm_up(ty_replay *replay)
{
    ty_device *device = replay->capturer;
    for (int turn = 0, count = end_of_run(&replay->graph); turn < ROUNDS * count; turn++) {
        ty_step *step = replay->graph.order[turn % count];
        ty_execution execution = {device, ty_current_stream(device), .warm_up = true, .replayed = true,
                                  .sizes_vary = replay->graph.sizes_vary};
        if (round_of(&step->task) != turn / count)
            continue;
        if (ty_execute(&step->task, &execution))
            break;
        step->scratch_bytes = execution.scratch_used;
        step->waits = execution.waits;
    }
    if (device->backend->finish_warm_up)
        device->backend->finish_warm_up(device);
    return ty_failure();
}

static void plan_scratch(ty_replay *replay)
{
    size_t bytes[TY_STREAMS] = {0}, *total = &replay->arena_bytes[replay->capturer->slot];
    for (int at = 0; at < replay->graph.count; at++) {
        const ty_step *step = replay->graph.order[at];
        bytes[step->stream] = TY_MAX(bytes[step->stream], step->scratch_bytes);
    }
    replay->scratch_start[0] = *total;
    for (int stream = 0; stream < TY_STREAMS; stream++)
        replay->scratch_start[stream + 1] = *total += bytes[stream];
}

/* At most what the streams' scratch can come to: that of the steps that need most. */
static size_t most_scratch(const ty_graph *graph)
{
    size_t largest[TY_STREAMS] = {0}, total = 0;
    for (int at = 0; at < graph->count; at++) {
        size_t bytes = graph->order[at]->scratch_bytes;
        for (int i = 0; i < TY_STREAMS; i++) {
            size_t larger = TY_MAX(bytes, largest[i]);
            bytes = TY_MIN(bytes, largest[i]);
            largest[i] = larger;
        }
    }
    for (int i = 0; i < TY_STREAMS; i++)
        total += largest[i];
    return total;
}

/* False if there was room anyway. */
static bool fit_into_memory(ty_replay *replay, ty_device *device, ty_packing packing)
{
    const ty_graph *graph = &replay->graph;
    const ty_storage *arena = replay->arena->memory[device->slot];
    size_t unshared = 0, results = 0;
    for (int i = 0; i < graph->buffer_count; i++) {
        const ty_buffer *buffer = graph->buffers[i];
        size_t bytes = buffer->planned && buffer->storage->device == device ? buffer->storage->bytes : 0;
        unshared += buffer->use_count ? bytes : 0;
        results += buffer->is_result ? bytes : 0;
    }
    if (unshared < TY_MAX(arena ? arena->bytes : 0, WORTH_FITTING))
        return false;
    size_t room = ty_room_for_arena(replay->arena, device);
    room -= TY_MIN(room, results + TY_MIN(room / 8, TY_COMMIT_BYTES)); /* allocations are rounded up */
    size_t planned = ty_plan_memory(&replay->graph, device, packing);
    if (planned + (device == replay->capturer ? LIKELY_SCRATCH : 0) <= room)
        return false;
    if (device == replay->capturer && !warm_up(replay))
        room -= TY_MIN(room, most_scratch(graph));
    if (!ty_failure() && planned > room)
        ty_recompute_to_fit(replay, device, room);
    return planned > room;
}

/* Either changes the memory plan a little, and so needs room to spare. */
static void make_opening_and_closing(ty_replay *replay)
{
    ty_graph *graph = &replay->graph;
    int64_t fullest = 0;
    ty_fullest_moment(graph, replay->capturer, TY_FORECAST, &fullest);
    if ((size_t)(fullest + fullest / 4) > ty_room_for_arena(replay->arena, replay->capturer))
        return;
    /* One of many shapes runs too seldom to repay the pass, unless it is large. */
    if (graph->may_put_off && (!graph->sizes_vary || fullest >= LARGE_STEP))
        ty_put_off_gradients(graph);
    if (!graph->sizes_vary) /* such graphs take turns in their arena */
        ty_carry_copies(graph, replay->capturer);
}

ty_status ty_prepare_replay(ty_replay *replay)
{
    ty_packing packing = replay->capturer ? TY_LOOSE : TY_TIGHT;
    bool was_short = false;
    for (int slot = 0; slot < TY_MAX_DEVICES && !ty_failure(); slot++)
        was_short |= ty_opened_device(slot) && fit_into_memory(replay, ty_opened_device(slot), packing);
    TY_TRY(ty_failure());
    if (!was_short && replay->capturer)
        make_opening_and_closing(replay);
    if (!was_short)
        ty_overwrite_in_place(&replay->graph, packing == TY_LOOSE);
    if (replay->capturer)
        TY_TRY(warm_up(replay));
    for (int slot = 0; slot < TY_MAX_DEVICES; slot++)
        if (ty_opened_device(slot))
            replay->arena_bytes[slot] =
                ty_plan_memory(&replay->graph, ty_opened_device(slot), was_short ? TY_TIGHT : packing);
    if (replay->capturer && !ty_failure() && !ty_assign_streams(replay))
        plan_scratch(replay);
    if (replay->graph.closing && !ty_failure())
        replay->debt = ty_debt_of_closing(&replay->graph);
    return ty_failure();
}

static void point_into_arena(ty_replay *replay, const ty_storage *memory)
{
    ty_forget_capture(replay);
    replay->has_carried = false;
    replay->base[memory->device->slot] = memory->data;
    for (int i = 0; i < replay->graph.buffer_count; i++) {
        ty_buffer *buffer = replay->graph.buffers[i];
        if (buffer->offset >= 0 && buffer->storage->device == memory->device)
            buffer->storage->data = (char *)memory->data + buffer->offset;
    }
}

static void take_turn(ty_replay *replay)
{
    if (replay->turn && replay->turn == replay->arena->turns)
        return;
    replay->turn = ++replay->arena->turns;
    replay->has_carried = false;
}

ty_status ty_allocate_replay(ty_replay *replay)
{
    take_turn(replay);
    for (int slot = 0; slot < TY_MAX_DEVICES; slot++) {
        if (!replay->arena_bytes[slot])
            continue;
        TY_TRY(ty_fit_arena(replay->arena, ty_opened_device(slot), replay->arena_bytes[slot]));
        if (replay->arena->memory[slot]->data != replay->base[slot])
            point_into_arena(replay, replay->arena->memory[slot]);
    }
    return TY_OK;
}

static ty_status run_step(const ty_replay *replay, const ty_step *step, ty_stream *stream)
{
    const size_t *start = &replay->scratch_start[step->stream];
    ty_execution execution = {step->task.device, stream, .sizes_vary = replay->graph.sizes_vary};
    execution.replayed = replay->capturer || ty_is_cpu(step->task.device);
    execution.scratch_capacity = start[1] - start[0];
    execution.scratch = execution.scratch_capacity ? replay->base[step->task.device->slot] + start[0] : NULL;
    return ty_execute(&step->task, &execution);
}

/* Large operands push the graph itself out of the cache. Each of the next steps gets one more link of the
 * chain that leads to its memory. */
static void prefetch_steps(const ty_graph *graph, int at)
{
    enum { MOST_OPERANDS = 12 };
    ty_step *const *next = graph->order + at;
    if (at + 3 >= graph->count)
        return;
    ty_prefetch(next[3], sizeof(ty_step), TY_FIRST_LEVEL);
    ty_prefetch(next[2]->task.operand,
                TY_MIN(ty_operands_of(&next[2]->task), MOST_OPERANDS) * (int64_t)sizeof(ty_operand),
                TY_FIRST_LEVEL);
    for (int i = 0; i < TY_MIN(ty_operands_of(&next[1]->task), MOST_OPERANDS); i++)
        ty_prefetch(next[1]->task.operand[i].storage, 1, TY_FIRST_LEVEL);
}

static ty_status run_in_turn(const ty_replay *replay)
{
    for (int at = replay->graph.opening; at < end_of_run(&replay->graph); at++) {
        const ty_step *step = replay->graph.order[at];
        prefetch_steps(&replay->graph, at);
        for (int i = step->task.input_count; i < ty_operands_of(&step->task); i++)
            if (step->task.operand[i].kind == TY_MEMORY)
                ty_storage_written(step->task.operand[i].storage);
        TY_TRY(run_step(replay, step, ty_current_stream(step->task.device)));
    }
    return TY_OK;
}

/* ---- Capture ---- */

typedef struct {
    ty_replay *replay;
    ty_device *device;
    ty_stream *streams[TY_STREAMS];
    ty_event *edge;   /* the start, and later the end of each stream */
    ty_event **after; /* for each step that another stream waits for */
} capture;

static ty_status open_capture(capture *c)
{
    const ty_driver *driver = c->device->driver;
    int count = c->replay->graph.count;
    c->after = ty_calloc((size_t)count, sizeof(ty_event *));
    TY_TRY(ty_failure());
    for (int at = 0; at < count; at++)
        for (int stream = 0; stream < TY_STREAMS; stream++) {
            int awaited = c->replay->awaited[at][stream];
            if (awaited >= 0 && !c->after[awaited])
                TY_TRY(driver->create_event(c->device, false, &c->after[awaited]));
            if (!c->streams[stream] && (stream == 0 || stream == c->replay->graph.order[at]->stream))
                TY_TRY(driver->create_stream(c->device, &c->streams[stream]));
        }
    return driver->create_event(c->device, false, &c->edge);
}

static void close_capture(capture *c)
{
    const ty_driver *driver = c->device->driver;
    for (int at = 0; c->after && at < c->replay->graph.count; at++)
        if (c->after[at])
            driver->destroy_event(c->device, c->after[at]);
    if (c->edge)
        driver->destroy_event(c->device, c->edge);
    for (int stream = 0; stream < TY_STREAMS; stream++)
        if (c->streams[stream])
            driver->destroy_stream(c->device, c->streams[stream]);
    free(c->after);
}

static ty_status link_streams(const capture *c, int from, int to)
{
    if (!c->streams[from] || !c->streams[to])
        return TY_OK;
    TY_TRY(c->device->driver->record_event(c->device, c->edge, c->streams[from]));
    return c->device->driver->stream_wait(c->device, c->streams[to], c->edge);
}

/* Steps in front of `first` have finished by the time these start. */
static ty_status queue_steps(const capture *c, int first, int end)
{
    const ty_driver *driver = c->device->driver;
    for (int stream = 1; stream < TY_STREAMS; stream++)
        TY_TRY(link_streams(c, 0, stream));
    for (int at = first; at < end; at++) {
        const ty_step *step = c->replay->graph.order[at];
        ty_stream *own = c->streams[step->stream];
        for (int stream = 0; stream < TY_STREAMS; stream++)
            if (c->replay->awaited[at][stream] >= first)
                TY_TRY(driver->stream_wait(c->device, own, c->after[c->replay->awaited[at][stream]]));
        TY_TRY(run_step(c->replay, step, own));
        if (c->after[at])
            TY_TRY(driver->record_event(c->device, c->after[at], own));
    }
    for (int stream = 1; stream < TY_STREAMS; stream++)
        TY_TRY(link_streams(c, stream, 0));
    return TY_OK;
}

static void destroy_captures(ty_device *device, ty_captured_work **captures, int count)
{
    for (int i = 0; i < count; i++)
        device->driver->destroy_capture(device, captures[i]);
    free((void *)captures);
}

/* The first step from `at` on that waits for the device, or the end of the run. */
static int next_wait(const ty_graph *graph, int at)
{
    while (at < end_of_run(graph) && !graph->order[at]->waits)
        at++;
    return at;
}

static ty_status capture_runs(const capture *c)
{
    ty_replay *replay = c->replay;
    const ty_driver *driver = c->device->driver;
    for (int first = replay->graph.opening, end = 0, capacity = 0; first < end_of_run(&replay->graph);
         first = end + 1) {
        end = next_wait(&replay->graph, first);
        if (end == first)
            continue;
        if (!ty_grow((void *)&replay->captures, replay->capture_count, &capacity, sizeof(ty_captured_work *)))
            return ty_failure();
        TY_TRY(driver->begin_capture(c->device, c->streams[0]));
        queue_steps(c, first, end);
        driver->end_capture(c->device, c->streams[0], &replay->captures[replay->capture_count++]);
        TY_TRY(ty_failure());
    }
    return TY_OK;
}

/* The old captures go last, so that their kernels stay loaded for the new ones. */
static ty_status capture_steps(ty_replay *replay)
{
    capture c = {replay, replay->capturer};
    ty_captured_work **old = replay->captures;
    int old_count = replay->capture_count;
    replay->captures = NULL;
    replay->capture_count = 0;
    if (!open_capture(&c))
        capture_runs(&c);
    close_capture(&c);
    destroy_captures(c.device, old, old_count);
    replay->is_captured = !ty_failure();
    return ty_failure();
}

/* ---- Running ---- */

/* Versions only rise, so their sum changes with any of them. 0 if that would not show every write. */
static uint64_t version_of_sources(const ty_step *step)
{
    uint64_t sum = 1;
    for (int i = 0; i < step->task.input_count; i++) {
        if (!ty_shows_all_writes(step->buffer[i]->storage))
            return 0;
        sum += ty_storage_version(step->buffer[i]->storage);
    }
    return sum;
}

static ty_status run_opening(ty_replay *replay)
{
    take_turn(replay);
    bool has_carried = (!replay->debt || ty_set_debt_due(replay->debt, false)) && replay->has_carried;
    replay->has_carried = false;
    for (int at = 0; at < replay->graph.opening; at++) {
        const ty_step *step = replay->graph.order[at];
        if (!has_carried || !step->sources_seen || step->sources_seen != version_of_sources(step))
            TY_TRY(run_step(replay, step, ty_current_stream(replay->capturer)));
    }
    return TY_OK;
}

void ty_end_run(ty_replay *replay)
{
    for (int at = 0; at < replay->graph.opening; at++)
        replay->graph.order[at]->sources_seen = version_of_sources(replay->graph.order[at]);
    replay->has_carried = true;
    if (replay->debt)
        ty_set_debt_due(replay->debt, true);
}

ty_status ty_run_replay(ty_replay *replay)
{
    ty_device *device = replay->capturer;
    TY_TRY(run_opening(replay));
    if (!device || ty_this_thread()->observer) /* a profile times each kernel */
        return run_in_turn(replay);
    if (!replay->is_captured)
        TY_TRY(capture_steps(replay));
    ty_stream *stream = ty_current_stream(device);
    ty_captured_work **work = replay->captures;
    for (int first = replay->graph.opening, end = 0; first < end_of_run(&replay->graph); first = end + 1) {
        end = next_wait(&replay->graph, first);
        if (end > first)
            TY_TRY(device->driver->replay(device, *work++, stream));
        if (end < end_of_run(&replay->graph))
            TY_TRY(run_step(replay, replay->graph.order[end], stream));
    }
    return TY_OK;
}

void ty_forget_capture(ty_replay *replay)
{
    replay->is_captured = false;
}

void ty_free_replay(ty_replay *replay)
{
    destroy_captures(replay->capturer, replay->captures, replay->capture_count);
    ty_release_debt(replay->debt);
    ty_free_graph(&replay->graph);
    ty_release_arena(replay->arena);
    free(replay->awaited);
    *replay = (ty_replay){0};
}
