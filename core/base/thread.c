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

static _Thread_local uint64_t own_seed; /* the one that no program chose */

static void seed_from_entropy(ty_thread *state)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    uint64_t entropy = ty_mix((uint64_t)now.tv_sec * 1000000000U + (uint64_t)now.tv_nsec);
    entropy = ty_mix(ty_mix(entropy ^ (uintptr_t)state) + (uint64_t)getpid());
    own_seed = entropy >> 11; /* exact as a Lua number */
    state->generator = (ty_generator){.seed = own_seed};
}

static void reseed_child(void)
{
    if (ty_thread_state && ty_thread_state->generator.seed == own_seed)
        seed_from_entropy(ty_thread_state);
}

static void set_up(void)
{
    pthread_key_create(&exit_key, end_thread);
    pthread_atfork(NULL, NULL, reseed_child);
}

ty_thread *ty_start_thread_state(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, set_up);
    ty_thread *state = calloc(1, sizeof *state);
    if (!state)
        return &last_resort;
    pthread_setspecific(exit_key, state);
    seed_from_entropy(state);
    state->modes.grad = true;
    ty_thread_state = state;
    return state;
}
