/* What each thread keeps to itself, and the few settings that all share. */
#ifndef TY_BASE_THREAD_H
#define TY_BASE_THREAD_H

#include "base/random.h"
#include "tycho/tycho.h"

#include <stdatomic.h>

#define TY_MAX_DEVICES 17 /* the CPU and 16 GPUs */
#define TY_SPARE_SIZES 11

typedef struct {
    bool grad;
    ty_dtype autocast; /* TY_NO_DTYPE when off */
    int origin;        /* what the first position or label is called in tensors and messages: 0 or 1 */
    /* What is recorded will be batched or differentiated twice, so layers keep to kernels that can be. */
    bool is_transformed;
    const struct ty_mapping *mapping; /* the innermost running vmap */
} ty_modes;

/* The host language's garbage collector, which the allocator runs to get dead tensors back. */
typedef struct {
    /* Returns the size of the heap that is left. As a last resort, the host drops its caches first. */
    size_t (*collect)(void *context, bool is_last_resort);
    void *context;
    /* Frees only recent tensors, and returns how many slots of the heap it read. May be NULL. */
    size_t (*collect_young)(void *context);
} ty_collector;

typedef struct {
    void *object;
    void (*release)(void *object);
} ty_pooled;

typedef struct {
    ty_status status;
    const char *operator_name; /* the outermost running operator, for messages */
    ty_modes modes;
    ty_collector collector;
    struct ty_recorder *recorder;       /* set while a step is being recorded */
    struct ty_observer *observer;       /* set while a profile or the anomaly mode is on */
    struct ty_task_log *task_log;       /* set inside a checkpointed function */
    struct ty_pass_levels *pass_levels; /* set during a backward pass */
    /* ty_last_storage_id() when the running call from Lua began. Only tasks can have filled a later storage.
     */
    uint64_t last_old_storage;
    size_t allocated; /* a running total of bytes, on all devices */
    ty_pooled *pool;
    int pool_count, pool_capacity;
    int max_threads; /* caps this thread's parallel loops; 0 for no cap */
    ty_generator generator;
    struct ty_stream *stream[TY_MAX_DEVICES]; /* NULL for the device's default */
    void *spares[TY_SPARE_SIZES];             /* lists by size; see spares.h */
    size_t spare_bytes;
    char message[1024];
} ty_thread;

/* This fast model puts all of the library's thread-local variables in a space of about 1 KiB that the C
 * library keeps for modules loaded late: keep them few and small. */
extern _Thread_local ty_thread *ty_thread_state __attribute__((tls_model("initial-exec")));
ty_thread *ty_start_thread_state(void);

static inline ty_thread *ty_this_thread(void)
{
    return ty_thread_state ? ty_thread_state : ty_start_thread_state();
}

static inline int ty_origin(void)
{
    return ty_this_thread()->modes.origin;
}

typedef struct {
    atomic_bool tf32, deterministic;
    atomic_int threads;    /* 0 for one a core */
    atomic_int local_rank; /* among the processes of a job on this machine */
} ty_shared_settings;

extern ty_shared_settings ty_settings;

#endif
