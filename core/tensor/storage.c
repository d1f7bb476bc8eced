#include "tensor/storage.h"

#include <stdlib.h>

static uint64_t next_id(void)
{
    static _Atomic uint64_t last;
    return atomic_fetch_add_explicit(&last, 1, memory_order_relaxed) + 1;
}

ty_storage *ty_storage_wrap(ty_device *device, void *data, size_t bytes, void (*release)(void *), void *owner)
{
    ty_storage *storage = malloc(sizeof *storage);
    if (!storage) {
        ty_note_failure(TY_ERR_MEMORY, "out of host memory for a tensor");
        if (release)
            release(owner);
        return NULL;
    }
    *storage = (ty_storage){.references = 1,
                            .data = data,
                            .bytes = bytes,
                            .device = device,
                            .id = next_id(),
                            .release = release,
                            .owner = owner};
    return storage;
}

ty_storage *ty_storage_create(ty_device *device, size_t bytes)
{
    ty_storage *storage = ty_storage_wrap(device, NULL, bytes, NULL, NULL);
    if (storage && !ty_this_thread()->recorder && ty_storage_allocate(storage)) {
        free(storage);
        return NULL;
    }
    return storage;
}

ty_status ty_storage_allocate(ty_storage *storage)
{
    TY_TRY(ty_allocate(storage->device, storage->bytes, &storage->block));
    storage->data = storage->block->data;
    return TY_OK;
}

void ty_storage_release(ty_storage *storage)
{
    if (!storage || atomic_fetch_sub_explicit(&storage->references, 1, memory_order_acq_rel) > 1)
        return;
    if (storage->block)
        ty_deallocate(storage->device, storage->block);
    if (storage->release)
        storage->release(storage->owner);
    free(storage);
}
