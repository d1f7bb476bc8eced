#include "io/staging.h"

#include "backend/transfer.h"
#include "base/fork.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

enum { SMALLEST_BUFFER = 4096, MAX_IDLE_BUFFERS = 64 };

typedef struct pinned {
    ty_device *device;
    void *data;
    size_t bytes;
    ty_event *copied; /* recorded after the last upload from this buffer; NULL before the first */
    struct pinned *next;
} pinned;

/* Pinning takes milliseconds, so buffers are kept. They wait in a queue: the oldest is the likeliest to have
 * been copied by now. */
static struct {
    pinned *idle;
    ty_stream *stream;
    ty_event *uploaded;
} uploads[TY_MAX_DEVICES];

TY_STATIC_LOCK(uploads_lock);

static void wait_until_copied(pinned *buffer)
{
    if (buffer->copied)
        buffer->device->driver->host_wait(buffer->device, buffer->copied);
}

static void destroy_buffer(pinned *buffer)
{
    const ty_driver *driver = buffer->device->driver;
    wait_until_copied(buffer);
    if (buffer->copied)
        driver->destroy_event(buffer->device, buffer->copied);
    driver->release_pinned(buffer->device, buffer->data);
    free(buffer);
}

static void return_buffer(void *owner)
{
    pinned *buffer = owner;
    pthread_mutex_lock(&uploads_lock);
    pinned **link = &uploads[buffer->device->slot].idle;
    while (*link)
        link = &(*link)->next;
    buffer->next = NULL;
    *link = buffer;
    pthread_mutex_unlock(&uploads_lock);
}

/* Takes an idle buffer of this size unless it is the only one: that one's copy has only just been queued.
 * Failing that, takes the oldest of an overlong queue, for the caller to destroy. */
static pinned *take_idle(ty_device *device, size_t bytes)
{
    pthread_mutex_lock(&uploads_lock);
    pinned **first = &uploads[device->slot].idle, **chosen = NULL;
    int count = 0, fitting = 0;
    for (pinned **link = first; *link; link = &(*link)->next, count++)
        if ((*link)->bytes == bytes && fitting++ == 0)
            chosen = link;
    if (fitting < 2)
        chosen = count > MAX_IDLE_BUFFERS ? first : NULL;
    pinned *buffer = chosen ? *chosen : NULL;
    if (buffer)
        *chosen = buffer->next;
    pthread_mutex_unlock(&uploads_lock);
    return buffer;
}

static pinned *take_buffer(ty_device *device, size_t needed)
{
    size_t bytes = SMALLEST_BUFFER;
    while (bytes < needed)
        bytes *= 2;
    pinned *buffer = take_idle(device, bytes);
    if (buffer && buffer->bytes == bytes) {
        wait_until_copied(buffer);
        return buffer;
    }
    if (buffer)
        destroy_buffer(buffer);

    buffer = ty_calloc(1, sizeof *buffer);
    if (!buffer)
        return NULL;
    *buffer =
        (pinned){.device = device, .bytes = bytes, .data = device->driver->allocate_pinned(device, bytes)};
    if (buffer->data)
        return buffer;
    free(buffer);
    ty_note_failure(TY_ERR_MEMORY,
                    "cannot pin %s of host memory for %s; try smaller batches or fewer workers",
                    ty_format_bytes(bytes).text, device->name);
    return NULL;
}

static void dense_strides(const int64_t *order, ty_view *view)
{
    for (int d = 0; d < view->rank; d++) {
        view->stride[d] = 1;
        for (int inner = 0; inner < view->rank; inner++)
            if (order[inner] < order[d] || (order[inner] == order[d] && inner > d))
                view->stride[d] *= TY_MAX(view->size[inner], 1);
    }
}

ty_tensor *ty_staging_tensor(ty_device *destination, ty_dtype dtype, const int64_t *size, int rank,
                             const int64_t *order)
{
    if (ty_is_cpu(destination))
        return ty_empty_ordered(destination, dtype, size, rank, order);
    if (ty_failure() || ty_check_shape(size, rank))
        return ty_placeholder();
    size_t bytes = (size_t)ty_product(size, rank) * ty_dtype_size(dtype);
    pinned *buffer = take_buffer(destination, bytes);
    ty_view view = {.dtype = dtype, .rank = rank};
    view.storage = buffer ? ty_storage_wrap(ty_cpu(), buffer->data, bytes, return_buffer, buffer) : NULL;
    if (!view.storage)
        return ty_placeholder();
    memcpy(view.size, size, (size_t)rank * sizeof *size);
    dense_strides(order, &view);
    ty_tensor *x = ty_from_view(&view);
    ty_storage_release(view.storage);
    return x;
}

ty_tensor *ty_stage(ty_tensor *x, ty_device *destination)
{
    if (ty_failure() || ty_is_cpu(destination) || !ty_is_cpu(x->device))
        return x;
    if (x->storage->release == return_buffer && ty_is_dense(&x->view))
        return x;
    int64_t row_major[TY_MAX_RANK];
    ty_row_major_strides(x->size, x->rank, row_major);
    const int64_t *order = ty_is_dense(&x->view) ? x->stride : row_major;
    ty_tensor *staged = ty_staging_tensor(destination, x->dtype, x->size, x->rank, order);
    if (!ty_failure())
        ty_copy_elements(staged, x);
    return staged;
}

ty_tensor *ty_stage_rows(ty_tensor *x, const int64_t *positions, int64_t count, ty_device *destination)
{
    if (x->rank == 0 || !ty_is_cpu(x->device) || !ty_is_contiguous(&x->view) || x->storage->batch)
        return ty_refuse(TY_ERR_ARGUMENT, "cannot take rows of %s on %s", ty_describe(x).text,
                         x->device->name);
    if (ty_require_unquantized(x->dtype))
        return ty_placeholder();
    int64_t size[TY_MAX_RANK], order[TY_MAX_RANK];
    memcpy(size, x->size, sizeof size);
    size[0] = count;
    ty_row_major_strides(size, x->rank, order);
    ty_tensor *rows = ty_staging_tensor(destination, x->dtype, size, x->rank, order);
    if (ty_failure())
        return rows;

    size_t row_bytes = (size_t)ty_product(size + 1, x->rank - 1) * ty_dtype_size(x->dtype);
    char *to = ty_view_data(&rows->view);
    const char *from = ty_view_data(&x->view);
    for (int64_t i = 0; i < count; i++) {
        uint64_t row = (uint64_t)positions[i] - (uint64_t)ty_origin();
        if (row >= (uint64_t)x->size[0])
            return ty_refuse(TY_ERR_INDEX, "%s has no row %" PRId64, ty_describe(x).text, positions[i]);
        if (row_bytes)
            memcpy(to + (size_t)i * row_bytes, from + row * row_bytes, row_bytes);
    }
    return rows;
}

static ty_status open_upload_stream(ty_device *device)
{
    ty_status status = TY_OK;
    pthread_mutex_lock(&uploads_lock);
    if (!uploads[device->slot].stream)
        status = device->driver->create_stream(device, &uploads[device->slot].stream);
    if (!status && !uploads[device->slot].uploaded)
        status = device->driver->create_event(device, false, &uploads[device->slot].uploaded);
    pthread_mutex_unlock(&uploads_lock);
    return status;
}

static ty_status queue_copy(ty_tensor *to, ty_tensor *staged, ty_stream *stream)
{
    ty_device *device = to->device;
    pinned *buffer = staged->storage->owner;
    if (!buffer->copied)
        TY_TRY(device->driver->create_event(device, false, &buffer->copied));
    TY_TRY(device->driver->copy(device, ty_view_data(&to->view), ty_view_data(&staged->view),
                                (size_t)ty_bytes_for(to->dtype, ty_numel(to)), TY_TO_DEVICE, stream));
    ty_storage_written(to->storage);
    ty_block_used_on(device, to->storage->block, ty_current_stream(device));
    return device->driver->record_event(device, buffer->copied, stream);
}

ty_tensor *ty_start_upload(ty_tensor *x, ty_device *device)
{
    ty_thread *thread = ty_this_thread();
    if (thread->recorder)
        return ty_refuse(TY_ERR_COMPILE,
                         "a loader cannot run inside ty.compile; pass its batches as arguments");
    ty_tensor *staged = ty_stage(x, device);
    if (ty_failure() || open_upload_stream(device))
        return ty_placeholder();

    /* Memory that the copying stream allocates is free for it at once, whatever the computing one is at. */
    ty_stream *computing = thread->stream[device->slot], *copying = uploads[device->slot].stream;
    thread->stream[device->slot] = copying;
    ty_tensor *uploaded = ty_empty_ordered(device, x->dtype, x->size, x->rank, staged->stride);
    thread->stream[device->slot] = computing;
    if (!ty_failure() && ty_numel(x) > 0)
        queue_copy(uploaded, staged, copying);
    return uploaded;
}

ty_status ty_finish_uploads(ty_device *device)
{
    TY_TRY(open_upload_stream(device));
    TY_TRY(
        device->driver->record_event(device, uploads[device->slot].uploaded, uploads[device->slot].stream));
    return device->driver->stream_wait(device, ty_current_stream(device), uploads[device->slot].uploaded);
}
