#include "device/allocator.h"

#include "base/fork.h"
#include "base/text.h"
#include "device/collector.h"

#include <pthread.h>
#include <stdlib.h>

/* Tells AddressSanitizer which bytes of a block are in use, which the cache and the rounding would hide. */
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
static void mark_used(ty_device *device, const ty_block *block, size_t bytes)
{
    if (!ty_is_cpu(device))
        return;
    ASAN_POISON_MEMORY_REGION(block->data, block->bytes);
    ASAN_UNPOISON_MEMORY_REGION(block->data, bytes);
}
#else
#define mark_used(device, block, bytes) ((void)0)
#endif

#define MIB ((size_t)1 << 20)
#define SMALL_BLOCK (MIB / 8)
#define LARGE_BLOCK (32 * MIB)
#define HEADROOM (256 * MIB)

/* Eight classes of 64-byte steps, eight for each doubling up to LARGE_BLOCK, and one list of the rest. */
enum { LARGE_CLASS = 8 + 8 * 16, CLASS_COUNT };

typedef struct ty_allocator {
    pthread_mutex_t lock;
    ty_block *cached[CLASS_COUNT];
    ty_memory_stats stats;
    _Atomic size_t limit;
    _Atomic size_t inline_bytes;                 /* live too, but counted without the lock */
    _Atomic size_t by_purpose[TY_PURPOSE_COUNT]; /* activations are what the others leave of the live bytes */
} ty_allocator;

ty_status ty_allocator_create(ty_device *device)
{
    static ty_allocator allocators[TY_MAX_DEVICES];
    device->allocator = &allocators[device->slot];
    pthread_mutex_init(&device->allocator->lock, NULL);
    ty_hold_across_forks(&device->allocator->lock);
    return TY_OK;
}

/* Rounds *bytes up to its class. */
static int size_class(size_t *bytes)
{
    size_t last = *bytes ? *bytes - 1 : 0;
    if (last >= LARGE_BLOCK) {
        *bytes = (last | (2 * MIB - 1)) + 1;
        return LARGE_CLASS;
    }
    int shift = last < 512 ? 6 : 60 - __builtin_clzll(last);
    *bytes = ((last >> shift) + 1) << shift;
    return (shift - 6) * 8 + (int)(last >> shift);
}

static void count_live(ty_allocator *allocator, size_t bytes)
{
    ty_this_thread()->allocated += bytes;
    allocator->stats.live += bytes;
    allocator->stats.peak = TY_MAX(allocator->stats.peak, allocator->stats.live + allocator->inline_bytes);
}

bool ty_count_inline(ty_device *device, size_t bytes)
{
    if (device->allocator->limit)
        return false;
    ty_this_thread()->allocated += bytes;
    atomic_fetch_add_explicit(&device->allocator->inline_bytes, bytes, memory_order_relaxed);
    return true;
}

void ty_discount_inline(ty_device *device, size_t bytes)
{
    atomic_fetch_sub_explicit(&device->allocator->inline_bytes, bytes, memory_order_relaxed);
}

static ty_block *take_cached(ty_allocator *allocator, int list, size_t bytes, ty_stream *stream)
{
    pthread_mutex_lock(&allocator->lock);
    ty_block **best = NULL;
    for (ty_block **at = &allocator->cached[list]; *at; at = &(*at)->next) {
        size_t held = (*at)->bytes;
        if ((*at)->stream == stream && held >= bytes && held <= bytes + bytes / 8 &&
            (!best || held < (*best)->bytes))
            best = at;
        if (best && (*best)->bytes == bytes)
            break;
    }
    ty_block *block = best ? *best : NULL;
    if (block) {
        *best = block->next;
        allocator->stats.cached -= block->bytes;
        count_live(allocator, block->bytes);
    }
    pthread_mutex_unlock(&allocator->lock);
    return block;
}

static ty_memory_stats block_stats(ty_allocator *allocator)
{
    pthread_mutex_lock(&allocator->lock);
    ty_memory_stats stats = allocator->stats;
    pthread_mutex_unlock(&allocator->lock);
    return stats;
}

static bool passes_limit(ty_allocator *allocator, size_t bytes)
{
    ty_memory_stats stats = block_stats(allocator);
    size_t limit = allocator->limit;
    return limit && stats.live + stats.cached + bytes > limit;
}

static ty_block *take_new(ty_device *device, size_t bytes, ty_stream *stream)
{
    ty_allocator *allocator = device->allocator;
    ty_memory_stats stats = block_stats(allocator);
    if (passes_limit(allocator, bytes))
        return NULL;
    /* Ever-changing sizes would otherwise fill every class. */
    if (stats.cached > 2 * stats.peak + 256 * MIB)
        ty_empty_cache(device);

    ty_block *block = malloc(sizeof *block);
    void *data = block ? device->driver->allocate(device, bytes) : NULL;
    if (!data) {
        free(block);
        return NULL;
    }
    *block = (ty_block){.data = data, .bytes = bytes, .stream = stream};
    pthread_mutex_lock(&allocator->lock);
    count_live(allocator, bytes);
    pthread_mutex_unlock(&allocator->lock);
    return block;
}

/* A GPU's driver and libraries need memory for kernels, graphs and handles, and cannot ask the cache for it.
 * So only live tensors may take the last of it. */
static bool would_crowd_libraries(ty_device *device, size_t bytes)
{
    ty_device_facts facts;
    return !ty_is_cpu(device) && bytes >= MIB && device->driver->describe(device, &facts) == TY_OK &&
           facts.free_bytes < bytes + HEADROOM;
}

/* Garbage in blocks of other sizes would count towards a new peak. And a block that has just died is still in
 * the processor's cache, which on a GPU is worth the host's time only for one that fills a good part of it.
 */
static void collect_early(ty_device *device, size_t bytes)
{
    ty_memory_stats stats = block_stats(device->allocator);
    if (stats.live + bytes > stats.peak || ty_is_cpu(device) || (bytes >= 8 * MIB && bytes <= 32 * MIB))
        ty_collect_young_if_due(stats.live, bytes);
}

static ty_block *take_after_miss(ty_device *device, int list, size_t bytes, ty_stream *stream)
{
    ty_allocator *allocator = device->allocator;
    ty_block *block = NULL;
    if (ty_collect_young_if_due(block_stats(allocator).live, bytes))
        block = take_cached(allocator, list, bytes, stream);
    if (!block && ty_collect_if_due(device, bytes))
        block = take_cached(allocator, list, bytes, stream);
    if (!block && !would_crowd_libraries(device, bytes))
        block = take_new(device, bytes, stream);
    /* Twice, as finalizers can leave more garbage behind. */
    for (int attempt = 0; attempt < 2 && !block; attempt++) {
        ty_collect(device, attempt > 0);
        block = take_cached(allocator, list, bytes, stream);
        if (!block) {
            ty_empty_cache(device);
            block = take_new(device, bytes, stream);
        }
    }
    return block;
}

static void forget_other_stream(ty_device *device, ty_block *block)
{
    if (block->other_done)
        device->driver->destroy_event(device, block->other_done);
    block->other_done = NULL;
}

void ty_set_purpose(ty_device *device, ty_block *block, ty_purpose purpose)
{
    if (!block || block->purpose == purpose)
        return;
    atomic_fetch_sub_explicit(&device->allocator->by_purpose[block->purpose], block->bytes,
                              memory_order_relaxed);
    atomic_fetch_add_explicit(&device->allocator->by_purpose[purpose], block->bytes, memory_order_relaxed);
    block->purpose = purpose;
}

static ty_status report_shortage(ty_device *device, size_t bytes)
{
    static const char *const remedies[TY_PURPOSE_COUNT] = {
        [TY_ACTIVATIONS] =
            ("a smaller batch, ty.autocast, ty.no_grad for inference, ty.compile or ty.utils.checkpoint for "
             "training, or dropping tensors that are no longer needed"),
        [TY_WEIGHTS] = "bfloat16 weights, or a smaller model",
        [TY_GRADIENTS] = "nn.lora, or freezing layers",
        [TY_OPTIMISER_STATE] = "nn.lora, freezing layers, or an optimiser with less state, such as SGD"};
    ty_memory_stats stats = ty_read_memory_stats(device);
    size_t held[TY_PURPOSE_COUNT] = {[TY_ACTIVATIONS] = stats.live};
    int largest = TY_ACTIVATIONS;
    for (int purpose = TY_WEIGHTS; purpose < TY_PURPOSE_COUNT; purpose++) {
        held[purpose] = device->allocator->by_purpose[purpose];
        held[TY_ACTIVATIONS] -= TY_MIN(held[TY_ACTIVATIONS], held[purpose]);
    }
    for (int purpose = TY_WEIGHTS; purpose < TY_PURPOSE_COUNT; purpose++)
        largest = held[purpose] > held[largest] + (largest == TY_ACTIVATIONS ? bytes : 0) ? purpose : largest;
    return ty_fail(
        TY_ERR_MEMORY,
        "out of memory on %s: asked for %s, with %s live (%s of weights, %s of gradients, %s of optimiser "
        "state, %s of activations and other tensors) and %s cached; try %s",
        device->name, ty_format_bytes(bytes).text, ty_format_bytes(stats.live).text,
        ty_format_bytes(held[TY_WEIGHTS]).text, ty_format_bytes(held[TY_GRADIENTS]).text,
        ty_format_bytes(held[TY_OPTIMISER_STATE]).text, ty_format_bytes(held[TY_ACTIVATIONS]).text,
        ty_format_bytes(stats.cached).text, remedies[largest]);
}

ty_status ty_allocate(ty_device *device, size_t bytes, ty_block **out)
{
    size_t rounded = TY_MIN(bytes, SIZE_MAX / 4);
    int list = size_class(&rounded);
    ty_stream *stream = ty_current_stream(device);
    if (rounded >= SMALL_BLOCK)
        collect_early(device, rounded);
    else if (!ty_is_cpu(device)) /* or thousands of tiny results would each cost a call of the driver */
        ty_charge_collector(SMALL_BLOCK / 4);
    ty_block *block = take_cached(device->allocator, list, rounded, stream);
    if (!block)
        block = take_after_miss(device, list, rounded, stream);
    *out = block;
    if (!block)
        return report_shortage(device, bytes);
    mark_used(device, block, bytes);
    if (block->other_done) {
        ty_status status = device->driver->stream_wait(device, stream, block->other_done);
        if (status) {
            ty_deallocate(device, block);
            *out = NULL;
            return status;
        }
        forget_other_stream(device, block);
    }
    return TY_OK;
}

static bool commit(ty_device *device, ty_block *block, size_t bytes)
{
    return !passes_limit(device->allocator, bytes) &&
           device->driver->commit(device, (char *)block->data + block->bytes, bytes);
}

bool ty_grow_block(ty_device *device, ty_block *block, size_t bytes)
{
    if (bytes > block->reserved)
        return false;
    if (bytes <= block->bytes)
        return true;
    size_t more = ((bytes - 1) | (TY_COMMIT_BYTES - 1)) + 1 - block->bytes;
    if (would_crowd_libraries(device, more) || !commit(device, block, more)) {
        ty_collect(device, true);
        ty_empty_cache(device);
        if (!commit(device, block, more))
            return false;
    }
    block->bytes += more;
    pthread_mutex_lock(&device->allocator->lock);
    count_live(device->allocator, more);
    pthread_mutex_unlock(&device->allocator->lock);
    return true;
}

bool ty_allocate_growable(ty_device *device, size_t bytes, ty_block **out)
{
    ty_device_facts facts;
    ty_block *block = device->driver->reserve ? calloc(1, sizeof *block) : NULL;
    if (block && device->driver->describe(device, &facts) == TY_OK) {
        block->reserved = facts.total_bytes & ~(TY_COMMIT_BYTES - 1);
        block->stream = ty_current_stream(device);
        block->data = device->driver->reserve(device, block->reserved);
    }
    bool is_made = block && block->data && ty_grow_block(device, block, bytes);
    if (!is_made && block && block->data)
        ty_deallocate(device, block);
    else if (!is_made)
        free(block);
    *out = is_made ? block : NULL;
    return is_made;
}

static void release_growable(ty_device *device, ty_block *block)
{
    device->driver->release_reserved(device, block->data, block->bytes, block->reserved);
    pthread_mutex_lock(&device->allocator->lock);
    device->allocator->stats.live -= block->bytes;
    pthread_mutex_unlock(&device->allocator->lock);
    free(block);
}

/* Marks the point after which the other stream no longer touches the block. */
static void note_other_stream_done(ty_device *device, ty_block *block)
{
    const ty_driver *driver = device->driver;
    ty_status pending = ty_failure();
    if (driver->create_event(device, false, &block->other_done) ||
        driver->record_event(device, block->other_done, block->other_stream)) {
        forget_other_stream(device, block);
        driver->synchronize(device, NULL);
    }
    block->other_stream = NULL;
    ty_this_thread()->status = pending; /* freeing cannot fail; a broken device shows at its next use */
}

void ty_deallocate(ty_device *device, ty_block *block)
{
    ty_set_purpose(device, block, TY_ACTIVATIONS);
    if (block->reserved) {
        release_growable(device, block);
        return;
    }
    if (block->other_stream)
        note_other_stream_done(device, block);
    mark_used(device, block, 0);
    ty_allocator *allocator = device->allocator;
    size_t bytes = block->bytes;
    int list = size_class(&bytes);
    pthread_mutex_lock(&allocator->lock);
    block->next = allocator->cached[list];
    allocator->cached[list] = block;
    allocator->stats.live -= bytes;
    allocator->stats.cached += bytes;
    pthread_mutex_unlock(&allocator->lock);
}

void ty_block_used_on(ty_device *device, ty_block *block, ty_stream *stream)
{
    if (stream == block->stream || stream == block->other_stream)
        return;
    /* Only one other stream is remembered: the new one takes over by waiting for the old. */
    if (block->other_stream) {
        note_other_stream_done(device, block);
        if (block->other_done)
            device->driver->stream_wait(device, stream, block->other_done);
        forget_other_stream(device, block);
    }
    block->other_stream = stream;
}

void ty_empty_cache(ty_device *device)
{
    ty_allocator *allocator = device->allocator;
    for (int list = 0; list < CLASS_COUNT; list++) {
        pthread_mutex_lock(&allocator->lock);
        ty_block *first = allocator->cached[list];
        allocator->cached[list] = NULL;
        for (ty_block *block = first; block; block = block->next)
            allocator->stats.cached -= block->bytes;
        pthread_mutex_unlock(&allocator->lock);
        for (ty_block *block = first, *next = NULL; block; block = next) {
            next = block->next;
            forget_other_stream(device, block);
            mark_used(device, block, block->bytes);
            device->driver->release(device, block->data, block->bytes);
            free(block);
        }
    }
}

size_t ty_available_memory(ty_device *device)
{
    ty_device_facts facts = {.free_bytes = SIZE_MAX / 2};
    ty_memory_stats stats = block_stats(device->allocator);
    device->driver->describe(device, &facts);
    size_t spare = facts.free_bytes + stats.cached, limit = device->allocator->limit;
    spare -= TY_MIN(spare, HEADROOM);
    return limit ? TY_MIN(spare, limit - TY_MIN(limit, stats.live)) : spare;
}

ty_memory_stats ty_read_memory_stats(ty_device *device)
{
    pthread_mutex_lock(&device->allocator->lock);
    ty_memory_stats stats = device->allocator->stats;
    stats.live += device->allocator->inline_bytes;
    stats.peak = device->allocator->stats.peak = TY_MAX(stats.peak, stats.live);
    pthread_mutex_unlock(&device->allocator->lock);
    return stats;
}

void ty_reset_peak_memory(ty_device *device)
{
    pthread_mutex_lock(&device->allocator->lock);
    device->allocator->stats.peak = device->allocator->stats.live;
    pthread_mutex_unlock(&device->allocator->lock);
}

void ty_set_memory_limit(ty_device *device, size_t bytes)
{
    pthread_mutex_lock(&device->allocator->lock);
    device->allocator->limit = bytes;
    pthread_mutex_unlock(&device->allocator->lock);
    ty_empty_cache(device);
}
