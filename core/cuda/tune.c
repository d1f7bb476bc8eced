#include "cuda/tune.h"

#include "cuda/compiler.h"

#include <math.h>
#include <stdlib.h>

/* Several runs in one graph, so that neither the host's launches nor the clock's grain are measured. */
#define RUNS 4
#define CLEAR_WIN 0.98

typedef struct {
    ty_task task;
    ty_storage *storage;
    ty_stream *stream;
    ty_stream *capturer; /* other threads may be using `stream`, and their work must not be captured */
    ty_event *start, *end;
    ty_cuda_candidate run;
    void *context;
} trial;

/* Small ordinary numbers in every float dtype; zeros where the elements may be positions. */
static ty_status make_operand(trial *t, int i)
{
    ty_operand *operand = &t->task.operand[i];
    ty_storage *storage = &t->storage[i];
    size_t element = ty_dtype_size(operand->dtype);
    operand->offset = (int64_t)((uintptr_t)ty_operand_data(operand) % 256 / element);
    operand->storage = storage;
    storage->device = t->task.device;
    storage->bytes = (size_t)(operand->offset + ty_span(&operand->view)) * element;
    TY_TRY(ty_allocate(storage->device, storage->bytes, &storage->block));
    storage->data = storage->block->data;
    return TY_CU(cuMemsetD8Async, ty_cuda_address(storage->data), ty_is_float(operand->dtype) ? 0x2c : 0,
                 storage->bytes, t->stream->handle);
}

static ty_status set_up(trial *t, const ty_task *task)
{
    int count = task->input_count + task->output_count;
    t->task.operand = ty_calloc((size_t)count, sizeof(ty_operand));
    t->storage = ty_calloc((size_t)count, sizeof(ty_storage));
    TY_TRY(ty_failure());
    TY_TRY(ty_cuda_driver.create_stream(task->device, &t->capturer));
    TY_TRY(ty_cuda_driver.create_event(task->device, true, &t->start));
    TY_TRY(ty_cuda_driver.create_event(task->device, true, &t->end));
    for (int i = 0; i < count; i++) {
        t->task.operand[i] = task->operand[i];
        const ty_operand *x = &task->operand[i];
        /* A weight is read where it lies, or tuning could take more memory than the step. Only the
         * allocator's blocks are sure to be real: a warm-up's scratch has made-up addresses. */
        if (x->kind == TY_MEMORY && !(i < task->input_count && ty_is_float(x->dtype) && x->storage->block))
            TY_TRY(make_operand(t, i));
    }
    return TY_OK;
}

static void tear_down(trial *t)
{
    for (int i = 0; t->storage && i < t->task.input_count + t->task.output_count; i++)
        if (t->storage[i].block)
            ty_deallocate(t->task.device, t->storage[i].block);
    ty_cuda_driver.destroy_event(t->task.device, t->start);
    ty_cuda_driver.destroy_event(t->task.device, t->end);
    if (t->capturer)
        ty_cuda_driver.destroy_stream(t->task.device, t->capturer);
    free(t->storage);
    free(t->task.operand);
}

static ty_status capture(trial *t, ty_execution *execution, int candidate, ty_captured_work **out)
{
    TY_TRY(ty_cuda_driver.begin_capture(execution->device, t->capturer));
    ty_status status = TY_OK;
    for (int i = 0; i < RUNS && !status; i++) {
        execution->scratch_used = 0;
        status = t->run(&t->task, execution, candidate, t->context);
    }
    ty_status ended = ty_cuda_driver.end_capture(execution->device, t->capturer, out);
    return status ? status : ended;
}

/* The better of two replays, after one that warms the caches. */
static ty_status time_replays(trial *t, ty_captured_work *work, double *best)
{
    ty_device *device = t->task.device;
    TY_TRY(ty_cuda_driver.replay(device, work, t->stream));
    for (int i = 0; i < 2; i++) {
        double seconds;
        TY_TRY(ty_cuda_driver.record_event(device, t->start, t->stream));
        TY_TRY(ty_cuda_driver.replay(device, work, t->stream));
        TY_TRY(ty_cuda_driver.record_event(device, t->end, t->stream));
        TY_TRY(ty_cuda_driver.seconds_between(device, t->start, t->end, &seconds));
        *best = fmin(*best, seconds);
    }
    return TY_OK;
}

static double time_candidate(trial *t, int candidate)
{
    ty_device *device = t->task.device;
    ty_execution execution = {.device = device, .stream = t->capturer, .warm_up = true};
    ty_block *scratch = NULL;
    ty_captured_work *work = NULL;
    double seconds = INFINITY;
    if (!t->run(&t->task, &execution, candidate, t->context) &&
        !ty_allocate(device, TY_MAX(execution.scratch_used, 1), &scratch)) {
        execution.warm_up = false;
        execution.scratch = scratch->data;
        execution.scratch_capacity = execution.scratch_used;
        if (!capture(t, &execution, candidate, &work)) {
            pthread_mutex_lock(&ty_cuda_loading);
            if (time_replays(t, work, &seconds))
                seconds = INFINITY;
            pthread_mutex_unlock(&ty_cuda_loading);
        }
        ty_cuda_driver.destroy_capture(device, work);
        ty_deallocate(device, scratch);
    }
    ty_clear_failure();
    return seconds;
}

int ty_cuda_fastest(const ty_task *task, const ty_execution *execution, int count, ty_cuda_candidate run,
                    void *context)
{
    if (count < 2)
        return count - 1;
    if (ty_cuda_is_capturing() || ty_failure())
        return -1;
    trial t = {.task = *task, .stream = ty_current_stream(execution->device), .run = run, .context = context};
    int best = -1;
    double least = INFINITY;
    bool ready = set_up(&t, task) == TY_OK;
    for (int candidate = 0; ready && candidate < count; candidate++) {
        double seconds = time_candidate(&t, candidate);
        if (seconds < CLEAR_WIN * least) {
            least = seconds;
            best = candidate;
        }
    }
    tear_down(&t);
    ty_clear_failure();
    return best;
}
