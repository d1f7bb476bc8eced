/* A recording that asks for the same tasks as an earlier one takes over its compiled graph. */
#include "compile/parts.h"
#include "graph/loops.h"

#include <string.h>

/* ---- The signature: a hash of all that the passes and the backends see of a recording ---- */

static void sign(ty_recording *r, int64_t word)
{
    r->signature[0] = ty_mix(r->signature[0] + TY_RANDOM_STEP + (uint64_t)word);
    r->signature[1] = ty_mix(r->signature[1] ^ r->signature[0]) + (uint64_t)word;
}

static void sign_bytes(ty_recording *r, const void *bytes, size_t length)
{
    for (size_t at = 0; at < length; at += sizeof(int64_t)) {
        int64_t word = 0;
        memcpy(&word, (const char *)bytes + at, TY_MIN(sizeof word, length - at));
        sign(r, word);
    }
}

static void sign_operand(ty_recording *r, const ty_task *task, const ty_operand *operand)
{
    sign(r, operand->kind);
    if (operand->kind == TY_ABSENT)
        return;
    sign(r, operand->dtype);
    if (operand->kind == TY_NUMBER) {
        sign(r, operand->integer);
        return;
    }
    sign(r, operand->kind == TY_MEMORY ? ty_index_get(&r->replay.graph.numbers, operand->storage) : -1);
    sign(r, operand->offset);
    bool is_loop = task->kernel == TY_KERNEL_LOOP;
    int rank = is_loop ? task->as.loop.rank : operand->rank;
    sign(r, rank);
    sign_bytes(r, operand->stride, (size_t)rank * sizeof(int64_t));
    sign_bytes(r, operand->size, is_loop ? 0 : (size_t)rank * sizeof(int64_t));
}

static void sign_task(ty_recording *r, const ty_task *task)
{
    const int64_t head[] = {task->kernel, task->device->slot, (intptr_t)task->name, task->input_count,
                            task->output_count};
    sign_bytes(r, head, sizeof head);
    if (task->kernel == TY_KERNEL_LOOP) {
        sign(r, (intptr_t)task->as.loop.program);
        sign(r, task->as.loop.reduced);
        sign(r, task->as.loop.rank);
        sign_bytes(r, task->as.loop.size, (size_t)task->as.loop.rank * sizeof(int64_t));
    } else {
        sign_bytes(r, &task->as, sizeof task->as); /* padding can only hide a match */
    }
    for (int i = 0; i < ty_operands_of(task); i++)
        sign_operand(r, task, &task->operand[i]);
}

void ty_sign_recording(ty_recording *r)
{
    const ty_graph *graph = &r->replay.graph;
    const int64_t head[] = {r->tf32, r->deterministic, graph->count, graph->buffer_count, graph->may_put_off};
    sign_bytes(r, head, sizeof head);
    for (int i = 0; i < graph->buffer_count; i++) {
        const ty_buffer *buffer = graph->buffers[i];
        const int64_t words[] = {(int64_t)buffer->storage->bytes, buffer->storage->device->slot,
                                 buffer->planned, buffer->kept, buffer->lent};
        sign_bytes(r, words, sizeof words);
    }
    for (int at = 0; at < graph->count; at++) {
        sign_task(r, &graph->order[at]->task);
        r->recorded_traffic += ty_traffic(&graph->order[at]->task);
    }
}

/* ---- Taking over ---- */

static ty_input *input_of(const ty_recording *r, const ty_buffer *buffer)
{
    int number = ty_input_number(r, buffer);
    return number < 0 ? NULL : &r->inputs.at[number];
}

static bool is_captured_anew(const ty_recording *r, const ty_recording *donor, int number)
{
    const ty_buffer *own = r->replay.graph.buffers[number];
    return !own->planned && own->storage != donor->replay.graph.buffers[number]->storage && !input_of(r, own);
}

bool ty_can_take_over(const ty_recording *r, const ty_recording *donor)
{
    if (!donor->is_ready || memcmp(donor->signature, r->signature, sizeof r->signature) != 0)
        return false;
    /* Memory that differs from call to call may have to be copied on each, which must stay a small cost. */
    int64_t bytes = 0;
    for (int i = 0; i < r->replay.graph.buffer_count; i++)
        bytes += is_captured_anew(r, donor, i) ? (int64_t)r->replay.graph.buffers[i]->storage->bytes : 0;
    return bytes <= TY_MAX(1 << 20, r->recorded_traffic / 16);
}

/* Makes the donor's buffer an input, so that each call can point it at this recording's memory. */
static void supply(ty_recording *r, ty_recording *donor, int number)
{
    ty_buffer *own = r->replay.graph.buffers[number], *theirs = donor->replay.graph.buffers[number];
    ty_input *input = input_of(r, own), *earlier = input_of(donor, theirs);
    if (!input) {
        input = TY_ADD(r->inputs);
        if (!input)
            return;
        *input = (ty_input){own, ty_is_written(own), own->storage, .sole_argument = -1};
        input->pinned = ty_storage_retain(own->storage);
    }
    if (earlier) {
        input->place = earlier->place;
        earlier->place.staging = NULL;
        return;
    }
    ty_storage *before = theirs->storage;
    ty_storage *storage = ty_storage_wrap(before->device, before->data, before->bytes, NULL, NULL);
    ty_rehouse_buffer(&donor->replay.graph, theirs, storage, 0);
    ty_storage_release(storage);
}

static ty_buffer *counterpart(const ty_recording *r, const ty_recording *donor, const ty_buffer *buffer)
{
    return donor->replay.graph.buffers[ty_index_get(&r->replay.graph.numbers, buffer->storage)];
}

ty_status ty_take_over(ty_recording *r, ty_recording *donor)
{
    TY_TRY(ty_vacate_arena(donor));
    donor->is_ready = donor->is_finished = false;
    for (int i = 0; i < r->replay.graph.buffer_count && !ty_failure(); i++)
        if (input_of(r, r->replay.graph.buffers[i]) || is_captured_anew(r, donor, i))
            supply(r, donor, i);
    TY_TRY(ty_failure());
    for (int i = 0; i < r->inputs.count; i++)
        r->inputs.at[i].buffer = counterpart(r, donor, r->inputs.at[i].buffer);
    for (int i = 0; i < r->exports.count; i++)
        r->exports.at[i].buffer = counterpart(r, donor, r->exports.at[i].buffer);
    ty_free_replay(&r->replay);
    r->replay = donor->replay;
    donor->replay = (ty_replay){0};
    return TY_OK;
}

double ty_recording_gain(const ty_recording *r)
{
    const ty_graph *graph = &r->replay.graph;
    if (r->replay.capturer) /* the host's work overlaps the GPU's, so all of that time is to spare */
        return graph->recorded * 4e-6 + (double)r->recorded_traffic / 2e12;
    int64_t saved = r->recorded_traffic;
    for (int at = 0; at < graph->count; at++)
        saved -= ty_traffic(&graph->order[at]->task);
    return (double)saved / 2e10;
}

bool ty_recording_is_general(const ty_recording *r)
{
    return r->replay.capturer && r->replay.graph.sizes_vary;
}

size_t ty_recording_bytes(const ty_recording *r)
{
    const ty_graph *graph = &r->replay.graph;
    const size_t captured_step = 4096; /* the driver's */
    size_t bytes = (size_t)r->guards.count * sizeof(ty_guard) +
                   (size_t)graph->buffer_count * (sizeof(ty_buffer) + sizeof(ty_storage));
    for (int at = 0; at < graph->count; at++)
        bytes += sizeof(ty_step) + (size_t)ty_operands_of(&graph->order[at]->task) * sizeof(ty_operand) +
                 (r->replay.capturer ? captured_step : 0);
    /* Constants that the function made, such as a mask from a Lua table. */
    for (int i = 0; i < graph->buffer_count; i++) {
        const ty_storage *storage = graph->buffers[i]->storage;
        bytes +=
            !graph->buffers[i]->planned && storage->block && storage->references == 1 ? storage->bytes : 0;
    }
    for (int i = 0; i < r->inputs.count; i++) /* a staging copy */
        bytes += r->replay.capturer && r->inputs.at[i].sole_argument >= 0
                     ? r->inputs.at[i].buffer->storage->bytes
                     : 0;
    return bytes;
}

/* Returns the bytes of the storages that were not yet in `seen`. */
static size_t note_captured(const ty_recording *r, ty_index *seen)
{
    size_t bytes = 0;
    for (int i = 0; i < r->guards.count; i++) {
        const ty_guard *guard = &r->guards.at[i];
        if (ty_index_get(seen, guard->view.storage) < 0 && ty_index_put(seen, guard->view.storage, 0))
            bytes += guard->view.storage->bytes * (guard->required_grad ? 2 : 1);
    }
    return bytes;
}

size_t ty_captured_bytes(const ty_recording *r, ty_recording *const *others, int count)
{
    ty_index seen = {0};
    for (int i = 0; i < count; i++)
        note_captured(others[i], &seen);
    size_t bytes = note_captured(r, &seen);
    ty_index_free(&seen);
    return bytes;
}
