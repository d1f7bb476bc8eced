#include "base/pool.h"

#include <pthread.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

_Thread_local ty_thread *ty_thread_state;
ty_shared_settings ty_settings;

static pthread_key_t exit_key;
/* Shared by threads that find no memory for a state of their own. They get as far as reporting that. */
static ty_thread last_resort;

static void end_thread(void *state)
{
    ty_pool_drain(0);
    for (int lines = 0; lines < TY_SPARE_SIZES; lines++)
        for (void **piece = ty_thread_state->spares[lines], **next = NULL; piece; piece = next) {
            next = *piece;
            free(piece);
        }
    free(ty_thread_state->pool);
    free(state);
    ty_thread_state = NULL;
}

static void create_exit_key(void)
{
    pthread_key_create(&exit_key, end_thread);
}

ty_thread *ty_start_thread_state(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, create_exit_key);
    ty_thread *state = calloc(1, sizeof *state);
    if (!state)
        return &last_resort;
    pthread_setspecific(exit_key, state);

    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    uint64_t entropy = ty_mix((uint64_t)now.tv_sec * 1000000000U + (uint64_t)now.tv_nsec);
    entropy = ty_mix(entropy ^ (uintptr_t)state) + (uint64_t)getpid();
    state->generator.seed = entropy >> 11; /* exact as a Lua number */
    state->modes.grad = true;
    ty_thread_state = state;
    return state;
}
