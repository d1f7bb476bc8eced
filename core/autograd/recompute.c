#include "autograd/recompute.h"

#include "backend/transfer.h"
#include "base/index.h"

#include <stdlib.h>

typedef enum {
    INPUT,  /* only read: the storage itself is kept, and must not change */
    COPIED, /* written in place: a copy of its old values is kept */
    MADE,   /* the tasks give it all the values that matter */
} source;

/* A storage, for as long as nothing but the logged tasks writes it. */
typedef struct {
    source source;
    ty_storage *kept; /* counted: as `source` says, or after recomputing, the result */
    ty_device *device;
    ty_dtype dtype;
    size_t bytes;
    uint64_t version;  /* the original's, after the last logged write */
    atomic_int savers; /* saved tensors that wait for it */
    int last_step;     /* of those that are needed; -1 if none uses it */
} buffer;

typedef struct {
    ty_task task; /* its operands have no storage */
    int *buffer;  /* for each operand; -1 unless it is memory */
} step;

typedef struct {
    ty_node *node; /* counted */
    int index;
} save;

typedef struct ty_region {
    ty_task_log log; /* first, so that the thread's log leads here */
    atomic_int references;
    struct ty_region *outer; /* counted while open; it logs the same tasks */
    const ty_recorder *recorder;
    ty_index numbers; /* of each storage's latest buffer, by id */
    buffer *buffers;
    step *steps;
    save *saves;
    int buffer_count, buffer_capacity, step_count, step_capacity, save_count, save_capacity;
    bool is_recomputed;
} region;

static int operand_count(const ty_task *task)
{
    return task->input_count + task->output_count;
}

static ty_tensor *whole(ty_storage *storage, ty_dtype dtype)
{
    int64_t length = (int64_t)(storage->bytes / ty_dtype_size(dtype));
    return ty_from_view(&(ty_view){storage, 0, dtype, 1, {length}, {1}});
}

/* A new storage like the buffer's, with the values of `from` if that is given. NULL on failure. */
static ty_storage *new_storage(const buffer *b, ty_storage *from)
{
    ty_storage *storage = ty_failure() ? NULL : ty_storage_create(b->device, b->bytes);
    int mark = ty_pool_mark();
    if (storage && from)
        ty_copy_elements(whole(storage, b->dtype), whole(from, b->dtype));
    ty_pool_drain(mark);
    return storage;
}

static void keep(buffer *b, ty_storage *storage)
{
    ty_storage *old = b->kept;
    b->kept = storage;
    ty_storage_release(old);
}

/* ---- Logging ---- */

static const void *key_of(const ty_storage *storage)
{
    return (const void *)(uintptr_t)storage->id; // NOLINT(performance-no-int-to-ptr): never followed
}

static int find_buffer(const region *r, const ty_storage *storage)
{
    int number = ty_index_get(&r->numbers, key_of(storage));
    return number >= 0 && r->buffers[number].version == ty_storage_version(storage) ? number : -1;
}

static int add_buffer(region *r, const ty_operand *operand, source from)
{
    ty_storage *storage = operand->storage;
    if (!ty_grow(&r->buffers, r->buffer_count, &r->buffer_capacity, sizeof(buffer)) ||
        !ty_index_put(&r->numbers, key_of(storage), r->buffer_count))
        return -1;
    r->buffers[r->buffer_count] = (buffer){.source = from,
                                           .kept = from == INPUT ? ty_storage_retain(storage) : NULL,
                                           .device = storage->device,
                                           .dtype = operand->dtype,
                                           .bytes = storage->bytes,
                                           .version = ty_storage_version(storage),
                                           .last_step = -1};
    return r->buffer_count++;
}

static bool overwrites_storage(const ty_task *task, int index)
{
    ty_view view = task->operand[index].view;
    if (task->kernel == TY_KERNEL_LOOP) {
        const ty_loop_parameters *loop = &task->as.loop;
        if (loop->program->indirect_outputs >> (index - task->input_count) & 1)
            return false;
        view.rank = loop->rank;
        for (int d = 0; d < loop->rank; d++)
            view.size[d] = view.stride[d] ? loop->size[d] : 1;
    }
    size_t bytes = (size_t)ty_product(view.size, view.rank) * ty_dtype_size(view.dtype);
    return bytes == view.storage->bytes && ty_is_dense(&view);
}

static int buffer_for(region *r, const ty_task *task, int index)
{
    const ty_operand *operand = &task->operand[index];
    bool writes = index >= task->input_count;
    int number = find_buffer(r, operand->storage);
    if (number < 0) {
        bool is_blank = operand->storage->id > ty_this_thread()->last_old_storage &&
                        ty_storage_version(operand->storage) == 0;
        number =
            add_buffer(r, operand, writes && (is_blank || overwrites_storage(task, index)) ? MADE : INPUT);
    }
    if (number >= 0 && writes && r->buffers[number].source == INPUT) {
        ty_storage *copy = new_storage(&(buffer){.device = task->device,
                                                 .dtype = r->buffers[number].dtype,
                                                 .bytes = operand->storage->bytes},
                                       operand->storage);
        keep(&r->buffers[number], copy);
        r->buffers[number].source = COPIED;
    }
    return number;
}

static void log_step(region *r, const ty_task *task)
{
    int count = operand_count(task);
    ty_operand *operand = ty_calloc((size_t)count, sizeof(ty_operand) + sizeof(int));
    if (!operand)
        return;
    step added = {*task, (int *)(operand + count)};
    added.task.operand = operand;
    for (int i = 0; i < count && !ty_failure(); i++) {
        operand[i] = task->operand[i];
        operand[i].storage = NULL;
        added.buffer[i] = operand[i].kind == TY_MEMORY ? buffer_for(r, task, i) : -1;
    }
    if (ty_failure() || !ty_grow(&r->steps, r->step_count, &r->step_capacity, sizeof(step))) {
        free(operand);
        return;
    }
    r->steps[r->step_count++] = added;
    for (int i = task->input_count; i < count; i++)
        if (added.buffer[i] >= 0)
            r->buffers[added.buffer[i]].version++;
}

/* What a collective, or anything else that is not logged, has written is an input to the tasks that read it.
 */
static ty_status log_task(ty_task_log *log, const ty_task *task)
{
    ty_thread *thread = ty_this_thread();
    thread->task_log = NULL;
    for (region *r = (region *)log; r && task->kernel != TY_KERNEL_EXTERNAL; r = r->outer)
        if (r->recorder == thread->recorder)
            log_step(r, task);
    thread->task_log = log;
    return ty_failure();
}

void ty_note_saved(ty_node *node, int index)
{
    for (region *r = (region *)ty_this_thread()->task_log; r; r = r->outer)
        if (ty_grow(&r->saves, r->save_count, &r->save_capacity, sizeof(save))) {
            atomic_fetch_add_explicit(&node->references, 1, memory_order_relaxed);
            r->saves[r->save_count++] = (save){node, index};
        }
}

/* ---- Opening and closing ---- */

ty_task_log *ty_open_region(void)
{
    region *r = ty_calloc(1, sizeof *r);
    if (!r)
        return NULL;
    r->log.log = log_task;
    r->references = 1;
    r->recorder = ty_this_thread()->recorder;
    r->outer = (region *)ty_this_thread()->task_log;
    if (r->outer)
        r->outer->references++;
    return &r->log;
}

static void stop_logging(region *r)
{
    for (int i = 0; i < r->save_count; i++)
        ty_release_node(r->saves[i].node);
    free(r->saves);
    ty_index_free(&r->numbers);
    ty_release_region((ty_task_log *)r->outer);
    r->saves = NULL;
    r->save_count = r->save_capacity = 0;
    r->outer = NULL;
}

/* Keeps only the steps, and the inputs, that lead to a saved tensor. */
static void prune(region *r)
{
    for (int at = r->step_count - 1; at >= 0; at--) {
        step *s = &r->steps[at];
        bool is_needed = false;
        for (int i = s->task.input_count; i < operand_count(&s->task); i++)
            if (s->buffer[i] >= 0)
                is_needed |= r->buffers[s->buffer[i]].savers > 0 || r->buffers[s->buffer[i]].last_step >= 0;
        for (int i = 0; is_needed && i < operand_count(&s->task); i++)
            if (s->buffer[i] >= 0 && r->buffers[s->buffer[i]].last_step < 0)
                r->buffers[s->buffer[i]].last_step = at;
        if (!is_needed) {
            free(s->task.operand);
            *s = (step){0};
        }
    }
    for (int i = 0; i < r->buffer_count; i++)
        if (r->buffers[i].last_step < 0)
            keep(&r->buffers[i], NULL);
}

void ty_close_region(ty_task_log *log)
{
    region *r = (region *)log;
    for (int i = 0; i < r->save_count; i++) {
        ty_saved *saved = &r->saves[i].node->saved[r->saves[i].index];
        int number = saved->view.storage ? find_buffer(r, saved->view.storage) : -1;
        /* One that was overwritten stays, for backward to refuse. */
        if (number < 0 || r->buffers[number].source == INPUT || r->buffers[number].version != saved->version)
            continue;
        ty_storage_release(saved->view.storage);
        saved->view.storage = NULL;
        saved->region = r;
        saved->buffer = number;
        r->references++;
        r->buffers[number].savers++;
    }
    stop_logging(r);
    prune(r);
}

void ty_release_region(ty_task_log *log)
{
    region *r = (region *)log;
    if (!r || !ty_drop_reference(&r->references))
        return;
    stop_logging(r);
    for (int i = 0; i < r->step_count; i++)
        free(r->steps[i].task.operand);
    for (int i = 0; i < r->buffer_count; i++)
        ty_storage_release(r->buffers[i].kept);
    free(r->steps);
    free(r->buffers);
    free(r);
}

/* ---- Recomputing ---- */

static ty_storage *first_use(const buffer *b)
{
    if (b->source != INPUT)
        return new_storage(b, b->kept); /* a failed attempt must leave the copy as it was */
    if (ty_storage_version(b->kept) == b->version)
        return ty_storage_retain(b->kept);
    ty_note_failure(
        TY_ERR_GRADIENT,
        "a checkpointed function cannot run the second time: an argument or weight of %s was changed in "
        "place after the first; change it after backward, or clone() it",
        ty_describe(whole(b->kept, b->dtype)).text);
    return NULL;
}

static void run_step(const region *r, int at, ty_storage **live)
{
    const step *s = &r->steps[at];
    int count = operand_count(&s->task), mark = ty_pool_mark();
    ty_task task = s->task;
    task.operand = ty_pool_calloc((size_t)count, sizeof(ty_operand));
    for (int i = 0; i < count && !ty_failure(); i++) {
        int number = s->buffer[i];
        if (number >= 0 && !live[number])
            live[number] = first_use(&r->buffers[number]);
        task.operand[i] = s->task.operand[i];
        task.operand[i].storage = number >= 0 ? live[number] : NULL;
    }
    ty_run(&task);
    ty_pool_drain(mark);
    for (int i = 0; i < count; i++) {
        int number = s->buffer[i];
        if (number >= 0 && r->buffers[number].last_step == at && r->buffers[number].savers == 0) {
            ty_storage_release(live[number]);
            live[number] = NULL;
        }
    }
}

static ty_status run_steps(region *r)
{
    ty_storage **live = ty_calloc((size_t)r->buffer_count, sizeof(ty_storage *));
    for (int at = 0; at < r->step_count && !ty_failure(); at++)
        if (r->steps[at].buffer)
            run_step(r, at, live);
    r->is_recomputed = !ty_failure();
    for (int i = 0; live && i < r->buffer_count; i++) {
        if (r->is_recomputed)
            keep(&r->buffers[i], r->buffers[i].savers > 0 ? ty_storage_retain(live[i]) : NULL);
        ty_storage_release(live[i]);
    }
    free(live);
    return ty_failure();
}

ty_status ty_recompute(ty_saved *saved)
{
    region *r = saved->region;
    if (!r->is_recomputed)
        TY_TRY(run_steps(r));
    saved->view.storage = ty_storage_retain(r->buffers[saved->buffer].kept);
    saved->version = ty_storage_version(saved->view.storage);
    ty_leave_region(saved);
    return TY_OK;
}

void ty_leave_region(ty_saved *saved)
{
    region *r = saved->region;
    buffer *b = &r->buffers[saved->buffer];
    saved->region = NULL;
    if (--b->savers == 0 && r->is_recomputed)
        keep(b, NULL);
    ty_release_region(&r->log);
}
