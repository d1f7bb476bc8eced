/* A forked child has only the thread that forked, so a lock that another one held would stay locked there. */
#ifndef TY_BASE_FORK_H
#define TY_BASE_FORK_H

#include <pthread.h>

/* Makes fork() wait until no other thread holds `lock`, which must last as long as the process. Call it
 * before the lock is first taken; further calls do nothing. */
void ty_hold_across_forks(pthread_mutex_t *lock);

/* Defines such a lock, at a file's top level. */
#define TY_STATIC_LOCK(name) \
    static pthread_mutex_t name; \
    __attribute__((constructor)) static void hold_##name(void) \
    { \
        ty_hold_across_forks(&(name)); \
    } \
    static pthread_mutex_t name = PTHREAD_MUTEX_INITIALIZER

#endif
