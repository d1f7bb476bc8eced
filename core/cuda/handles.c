#include "cuda/handles.h"

#include <pthread.h>

/* A thread's handles. Plans outlive the thread that made them, so its handles pass to the next new thread. */
typedef struct handles {
    void *of_device[TY_MAX_DEVICES][TY_HANDLE_KINDS];
    struct handles *next;
} handles;

static pthread_key_t own_handles;
static pthread_mutex_t spare_lock = PTHREAD_MUTEX_INITIALIZER;
static handles *spare;

static void give_up(void *own)
{
    pthread_mutex_lock(&spare_lock);
    ((handles *)own)->next = spare;
    spare = own;
    pthread_mutex_unlock(&spare_lock);
}

static void create_key(void)
{
    pthread_key_create(&own_handles, give_up);
}

static handles *this_threads_handles(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, create_key);
    handles *own = pthread_getspecific(own_handles);
    if (own)
        return own;
    pthread_mutex_lock(&spare_lock);
    own = spare;
    spare = own ? own->next : NULL;
    pthread_mutex_unlock(&spare_lock);
    own = own ? own : ty_calloc(1, sizeof *own);
    pthread_setspecific(own_handles, own);
    return own;
}

ty_status ty_cuda_own_handle(ty_device *device, ty_handle_kind kind, ty_status (*create)(void **),
                             void **handle)
{
    TY_TRY(ty_cuda_enter(device));
    handles *own = this_threads_handles();
    if (!own)
        return TY_ERR_MEMORY;
    *handle = own->of_device[device->slot][kind];
    if (!*handle && create(handle)) {
        ty_clear_failure();
        ty_empty_cache(device); /* it needs device memory of its own */
        TY_TRY(create(handle));
    }
    own->of_device[device->slot][kind] = *handle;
    return TY_OK;
}
