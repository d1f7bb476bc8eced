#include "tensor/storage.h"

#include "base/spares.h"

#include <stdlib.h>

#define OWN_LINES ty_spare_lines(sizeof(ty_storage))
#ifdef __SANITIZE_ADDRESS__
#define MOST_INLINE_BYTES 0 /* the allocator tells the sanitizer where the elements end */
#else
#define MOST_INLINE_BYTES ((TY_SPARE_SIZES - 1 - OWN_LINES) * TY_SPARE_LINE)
#endif

static _Atomic uint64_t last_id;

static uint64_t next_id(void)
{
    return atomic_fetch_add_explicit(&last_id, 1, memory_order_relaxed) + 1;
}

uint64_t ty_last_storage_id(void)
{
    return atomic_load_explicit(&last_id, memory_order_relaxed);
}

ty_storage *ty_storage_wrap(ty_device *device, void *data, size_t bytes, void (*release)(void *), void *owner)
{
    ty_storage *storage = ty_take_spare(OWN_LINES);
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

ty_storage *ty_storage_create_inline(ty_device *device, size_t bytes)
{
    size_t lines = ty_spare_lines(bytes);
    if (bytes == 0 || bytes > MOST_INLINE_BYTES || !ty_is_cpu(device) ||
        !ty_count_inline(device, lines * TY_SPARE_LINE))
        return NULL;
    ty_storage *storage = ty_take_spare(OWN_LINES + lines);
    if (!storage) {
        ty_discount_inline(device, lines * TY_SPARE_LINE);
        return NULL;
    }
    *storage = (ty_storage){.references = 1,
                            .is_inline = true,
                            .data = (char *)storage + OWN_LINES * TY_SPARE_LINE,
                            .bytes = bytes,
                            .device = device,
                            .id = next_id()};
    return storage;
}

ty_storage *ty_storage_create(ty_device *device, size_t bytes)
{
    ty_storage *small = ty_this_thread()->recorder ? NULL : ty_storage_create_inline(device, bytes);
    if (small)
        return small;
    ty_storage *storage = ty_storage_wrap(device, NULL, bytes, NULL, NULL);
    if (storage && !ty_this_thread()->recorder && ty_storage_allocate(storage)) {
        ty_give_spare(storage, OWN_LINES);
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
    if (!storage || !ty_drop_reference(&storage->references))
        return;
    if (storage->original)
        ty_storage_release(storage->original);
    ty_release_debt(storage->debt);
    if (storage->batch) {
        ty_storage_release(storage->batch->memory);
        free(storage->batch);
    }
    if (storage->is_inline) {
        size_t lines = ty_spare_lines(storage->bytes);
        ty_discount_inline(storage->device, lines * TY_SPARE_LINE);
        ty_give_spare(storage, OWN_LINES + lines);
        return;
    }
    if (storage->block)
        ty_deallocate(storage->device, storage->block);
    if (storage->release)
        storage->release(storage->owner);
    ty_give_spare(storage, OWN_LINES);
}
