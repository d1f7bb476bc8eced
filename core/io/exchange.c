/* Tensors over memory that a host program owns. */
#include "tycho/exchange.h"

#include "io/foreign_memory.h"
#include "tensor/tensor.h"

#include <inttypes.h>
#include <stdlib.h>

typedef struct {
    ty_device *device;
    void (*release)(void *);
    void *owner;
} loan;

/* An event, since a synchronisation would take a kernel's fault from the call that should report it. */
static void wait_quietly(ty_device *device)
{
    ty_status pending = ty_failure();
    ty_event *done = NULL;
    if (!device->driver->create_event(device, false, &done)) {
        if (!device->driver->record_event(device, done, ty_current_stream(device)))
            device->driver->host_wait(device, done);
        device->driver->destroy_event(device, done);
    }
    ty_this_thread()->status = pending;
}

static void give_back(void *owner)
{
    loan *lent = owner;
    if (lent->release && !ty_is_cpu(lent->device))
        wait_quietly(lent->device);
    if (lent->release)
        lent->release(lent->owner);
    free(lent);
}

void *ty_foreign_owner(const ty_storage *storage, void (*release)(void *))
{
    const loan *lent = storage->release == give_back ? storage->owner : NULL;
    return lent && lent->release == release ? lent->owner : NULL;
}

static ty_status read_view(const ty_memory *memory, ty_view *view)
{
    if (!ty_is_dtype(memory->dtype))
        return ty_fail(TY_ERR_DTYPE, "%d is not a dtype", (int)memory->dtype);
    if (memory->rank > 0 && !memory->shape)
        return ty_fail(TY_ERR_ARGUMENT, "the shape is NULL");
    TY_TRY(ty_check_shape(memory->shape, memory->rank));
    *view = (ty_view){.dtype = memory->dtype, .rank = memory->rank};
    ty_row_major_strides(memory->shape, memory->rank, view->stride);
    bool is_empty = ty_product(memory->shape, memory->rank) == 0;
    double reach = 0;
    for (int d = 0; d < view->rank; d++) {
        view->size[d] = memory->shape[d];
        if (memory->strides && view->size[d] > 1 && !is_empty)
            view->stride[d] = memory->strides[d];
        if (view->stride[d] < 0)
            return ty_fail(TY_ERR_UNSUPPORTED, "the stride %" PRId64 " is negative; share a contiguous copy",
                           view->stride[d]);
        reach += (double)view->stride[d] * (double)(view->size[d] - 1);
    }
    if (reach > 0x1p56)
        return ty_fail(TY_ERR_SHAPE, "the strides reach further than any memory");
    if (!is_empty && (!memory->data || (uintptr_t)memory->data % ty_dtype_size(view->dtype)))
        return ty_fail(TY_ERR_ARGUMENT, "%s elements cannot lie at the address 0x%" PRIxPTR,
                       ty_dtype_name(view->dtype), (uintptr_t)memory->data);
    return TY_OK;
}

ty_status ty_tensor_wrap(const ty_memory *memory, ty_tensor **out)
{
    static _Alignas(64) char nothing[64]; /* a storage with no address would count as only planned */
    ty_clear_failure();
    if (out)
        *out = NULL;
    if (!memory || !out)
        return ty_fail(TY_ERR_ARGUMENT, "%s is NULL", memory ? "out" : "the memory");
    if (ty_this_thread()->recorder)
        return ty_fail(TY_ERR_COMPILE,
                       "cannot take in memory inside a compiled function; do it before the call");
    ty_view view;
    ty_device *device = NULL;
    TY_TRY(read_view(memory, &view));
    TY_TRY(ty_find_device(memory->device ? memory->device : "cpu", &device));
    if (!ty_is_cpu(device))
        TY_TRY(device->driver->synchronize(device, NULL));
    loan *lent = ty_calloc(1, sizeof *lent);
    if (!lent)
        return ty_failure();

    int mark = ty_pool_mark();
    size_t bytes = (size_t)ty_span(&view) * ty_dtype_size(view.dtype);
    view.storage = ty_storage_wrap(device, bytes ? memory->data : nothing, bytes, give_back, lent);
    ty_tensor *x = ty_from_view(&view);
    if (view.storage && !ty_failure()) {
        *lent = (loan){device, memory->release, memory->owner};
        view.storage->read_only = memory->read_only;
        *out = ty_retain(x);
    }
    ty_storage_release(view.storage);
    ty_pool_drain(mark);
    return ty_failure();
}
