/* The caching allocator, one a device. */
#ifndef TY_DEVICE_ALLOCATOR_H
#define TY_DEVICE_ALLOCATOR_H

#include "device/device.h"

/* What a block holds, for the message when memory runs out. */
typedef enum { TY_ACTIVATIONS, TY_WEIGHTS, TY_GRADIENTS, TY_OPTIMISER_STATE, TY_PURPOSE_COUNT } ty_purpose;

typedef struct ty_block {
    void *data;
    size_t bytes;            /* rounded up to the size class */
    size_t reserved;         /* the bytes that it can grow to where it lies, or 0 */
    ty_stream *stream;       /* where it was last handed out */
    ty_stream *other_stream; /* see ty_block_used_on */
    ty_event *other_done;
    ty_purpose purpose;
    struct ty_block *next;
} ty_block;

typedef struct {
    size_t live, peak, cached;
} ty_memory_stats;

ty_status ty_allocator_create(ty_device *device);
/* A block for use on the calling thread's current stream. May run the collector. */
ty_status ty_allocate(ty_device *device, size_t bytes, ty_block **out);
/* The same for a block that can grow without moving, and is not cached. These fail quietly, returning false.
 */
bool ty_allocate_growable(ty_device *device, size_t bytes, ty_block **out);
bool ty_grow_block(ty_device *device, ty_block *block, size_t bytes);
/* Work already queued on the block's stream may still use it. */
void ty_deallocate(ty_device *device, ty_block *block);
void ty_set_purpose(ty_device *device, ty_block *block, ty_purpose purpose); /* accepts no block */
/* Says that another stream uses the block too, so that reuse waits for that stream. */
void ty_block_used_on(ty_device *device, ty_block *block, ty_stream *stream);

/* Counts as live a few bytes that a storage holds within itself. False, counting nothing, under a limit. */
bool ty_count_inline(ty_device *device, size_t bytes);
void ty_discount_inline(ty_device *device, size_t bytes);

/* The bytes that could be allocated, within the limit, once the cache is emptied. */
size_t ty_available_memory(ty_device *device);
void ty_empty_cache(ty_device *device);
ty_memory_stats ty_read_memory_stats(ty_device *device);
void ty_reset_peak_memory(ty_device *device);
/* Refuses to hold more than `bytes`, live and cached together; 0 lifts the limit. */
void ty_set_memory_limit(ty_device *device, size_t bytes);

#endif
