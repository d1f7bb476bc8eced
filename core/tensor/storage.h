/* Counted memory on one device. */
#ifndef TY_TENSOR_STORAGE_H
#define TY_TENSOR_STORAGE_H

#include "device/allocator.h"

#define TY_MAX_LEVELS 6

/* One call of vmap, and its number of samples. */
typedef struct {
    uint32_t id, size;
} ty_level;

typedef struct {
    int count;
    ty_level at[TY_MAX_LEVELS];
} ty_levels;

/* Where the samples lie that a storage stands for inside vmap: see backend/samples.h. */
typedef struct {
    struct ty_storage *memory; /* counted; the first sample starts where it does */
    ty_levels levels;
    int64_t step[TY_MAX_LEVELS]; /* bytes from one sample to the next */
    bool is_borrowed;            /* another storage may stand for the same memory */
} ty_batch;

/* Work that a compiled function has put off, without which some gradients lack their values. */
typedef struct ty_debt {
    atomic_int references;
    ty_status (*settle)(struct ty_debt *); /* does nothing a second time */
    void (*destroy)(struct ty_debt *);
} ty_debt;

typedef struct ty_storage {
    atomic_int references;
    bool read_only;
    bool is_inline;    /* `data` follows the storage itself, in one piece of memory */
    bool is_on_demand; /* it never has `data`, and has the version of `original`: see backend/on_demand.h */
    atomic_bool is_exposed; /* other code has its address, and may write there at any time */
    void *data;             /* NULL while a recording only plans it */
    size_t bytes;
    ty_device *device;
    uint64_t id;                  /* never reused, unlike the address */
    _Atomic uint64_t version;     /* raised by every write */
    ty_block *block;              /* the allocator's, or NULL */
    void (*release)(void *owner); /* for memory that something else owns */
    void *owner;
    /* Of a copy that stands for a view: the storage that it was copied from, counted, and its version then.
     */
    struct ty_storage *original;
    uint64_t original_version;
    ty_batch *batch; /* owned; a storage that has one has no `data` */
    ty_debt *debt;   /* counted; only a gradient that nothing but its owner holds is ever left owing */
} ty_storage;

/* Uninitialised. While the thread records a step, the storage gets no memory yet. NULL on failure. */
ty_storage *ty_storage_create(ty_device *device, size_t bytes);
/* A few bytes on the CPU, held within the storage; otherwise NULL, with no failure. */
ty_storage *ty_storage_create_inline(ty_device *device, size_t bytes);
/* Memory that `owner` holds; `release`, if given, runs when the last user goes, or at once on failure. */
ty_storage *ty_storage_wrap(ty_device *device, void *data, size_t bytes, void (*release)(void *),
                            void *owner);
/* Gives memory to a storage that has none. */
ty_status ty_storage_allocate(ty_storage *storage);
void ty_storage_release(ty_storage *storage);
/* Storages that are made from now on have larger ids. */
uint64_t ty_last_storage_id(void);

static inline void ty_storage_is_for(const ty_storage *storage, ty_purpose purpose)
{
    if (storage)
        ty_set_purpose(storage->device, storage->block, purpose);
}

/* Whether that was the last. A sole owner has nobody to race with, and skips the locked instruction. */
static inline bool ty_drop_reference(atomic_int *references)
{
    return atomic_load_explicit(references, memory_order_acquire) == 1 ||
           atomic_fetch_sub_explicit(references, 1, memory_order_acq_rel) == 1;
}

static inline void ty_release_debt(ty_debt *debt)
{
    if (debt && ty_drop_reference(&debt->references))
        debt->destroy(debt);
}

static inline ty_status ty_settle(const ty_storage *storage)
{
    return storage && storage->debt ? storage->debt->settle(storage->debt) : TY_OK;
}

static inline ty_storage *ty_storage_retain(ty_storage *storage)
{
    if (storage)
        atomic_fetch_add_explicit(&storage->references, 1, memory_order_relaxed);
    return storage;
}

static inline uint64_t ty_storage_version(const ty_storage *storage)
{
    uint64_t before = 0;
    for (; storage->batch; storage = storage->batch->memory)
        before += atomic_load_explicit(&storage->version, memory_order_relaxed);
    while (storage->is_on_demand)
        storage = storage->original;
    return before + atomic_load_explicit(&storage->version, memory_order_relaxed);
}

/* Whether it gets its memory only when the recording that made it runs. */
static inline bool ty_is_planned(const ty_storage *storage)
{
    return !storage->data && !storage->is_on_demand;
}

static inline void ty_storage_written(ty_storage *storage)
{
    atomic_store_explicit(&storage->version, ty_storage_version(storage) + 1, memory_order_relaxed);
}

static inline void ty_storage_exposed(ty_storage *storage)
{
    atomic_store_explicit(&storage->is_exposed, true, memory_order_relaxed);
    ty_storage_written(storage);
}

/* Whether its values stay the same for as long as its version does. */
static inline bool ty_shows_all_writes(const ty_storage *storage)
{
    return storage->block && !atomic_load_explicit(&storage->is_exposed, memory_order_relaxed);
}

#endif
